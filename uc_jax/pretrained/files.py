"""Opens safetensors and PyTorch's files of any size, without reading their arrays yet."""

import dataclasses
import functools
import json
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from uc_jax._checks import InputError
from uc_jax.data.formats.arrays import existing, reading
from uc_jax.networks.importing.torch_files import is_torch_file, read_checkpoint, under
from uc_jax.networks.stored import Stored, onnx_arrays, stored_arrays
from uc_jax.networks.weight_files import shards_of
from uc_jax.pretrained.source import is_hub_name, locate

_MAPPED_BYTES = 2**27
_TYPES = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BOOL": bool,
    "C64": "<c8",
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
}


def open_arrays(name: str | os.PathLike[str], subtree: str = "") -> dict[str, Stored] | None:
    """The arrays of `hf:NAME`, of ONNX, safetensors or `torch.save`, or None for another format."""
    if is_hub_name(name):
        if not (files := locate(str(name)).weight_files):
            raise InputError(f"{name} has no model.safetensors or pytorch_model.bin: name a file")
        name = files[0]
    if is_torch_file(path := existing(Path(name))):
        return _torch_arrays(path, subtree)
    if path.suffix.lower() == ".onnx":
        return part_of(path, onnx_arrays(path), subtree)
    if not (shards := shards_of(path)):
        return None
    found = {key: x for shard in shards for key, x in safetensors_arrays(shard).items()}
    return part_of(path, dict(sorted(found.items())), subtree)


def _torch_arrays(path: Path, subtree: str) -> dict[str, Stored]:
    """What was read of a mapped file stays in memory, so it is mapped afresh now and then."""
    arrays, used = stored_arrays(read_checkpoint(path, subtree).only_state()), 0
    if not zipfile.is_zipfile(next(iter(shards_of(path)), path)):
        return arrays

    def read(name: str) -> np.ndarray:
        nonlocal arrays, used
        if used > _MAPPED_BYTES:
            state = read_checkpoint(path, subtree, checksums=False).only_state()
            arrays, used = stored_arrays(state), 0
        used += (array := arrays[name].read()).nbytes
        return array

    return {k: dataclasses.replace(x, read=functools.partial(read, k)) for k, x in arrays.items()}


def part_of(path: Path, arrays: dict[str, Any], subtree: str) -> dict[str, Any]:
    """The arrays under `subtree`, by the rest of their names."""
    if not (found := under(arrays, f"{subtree}/".replace("//", "/").lstrip("/"))):
        tops = dict.fromkeys(name.replace("/", ".").partition(".")[0] for name in arrays)
        raise InputError(f"{path} has no weights under {subtree!r}: it has {[*tops][:6]}")
    return found


def safetensors_arrays(path: Path) -> dict[str, Stored]:
    """The library checks the header. Its readers lack float8, or panic when memory runs out."""
    checked = functools.partial(reading, path, "a safetensors file", safetensors.SafetensorError)
    with checked(), path.open("rb") as file:
        names = safetensors.safe_open(path, "numpy").keys()
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()

    def read(dtype: Any, shape: tuple[int, ...], offset: int) -> np.ndarray:
        with checked():
            content = np.fromfile(path, np.uint8, math.prod(shape) * dtype.itemsize, offset=offset)
            return content.view(dtype).reshape(shape)

    arrays = {}
    for name in sorted(names):
        if (kind := header[name]["dtype"]) not in _TYPES:
            raise InputError(f"{name!r} in {path} has the type {kind}: save it as float32")
        dtype, shape = np.dtype(_TYPES[kind]), tuple(header[name]["shape"])
        offset = start + header[name]["data_offsets"][0]
        arrays[name] = Stored(shape, dtype.name, functools.partial(read, dtype, shape, offset))
    return arrays
