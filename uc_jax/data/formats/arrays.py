"""Files of named arrays, read with no pickle."""

import contextlib
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import jax.numpy as jnp
import numpy as np
from numpy.lib import format as npy

from uc_jax import _checks
from uc_jax._checks import InputError

MAX_BYTES = 2**32


def existing(path: str | Path) -> Path:
    found = Path(path).expanduser()
    if not str(path) or not found.exists():
        raise InputError(f"there is no file or folder {str(path)!r}")
    return found


def check_bytes(path: Path | str, size: int) -> None:
    _checks.at_most(f"the size of {path} in bytes", size, MAX_BYTES)


@contextlib.contextmanager
def reading(path: Path, kind: str, *errors: type[Exception]) -> Iterator[None]:
    """Turns a library's error into a message that names the file."""
    complaints: tuple[type[Exception], ...] = EOFError, OSError, ValueError, zlib.error, *errors
    try:
        yield
    except (InputError, PermissionError):
        raise
    except Exception as error:
        if _checks.is_out_of_memory(error, ignoring=str(path)):
            raise MemoryError(f"out of memory while reading {path}") from error
        if not isinstance(error, complaints):
            raise
        raise InputError(f"{path} is cut short, damaged or not {kind} ({error})") from error


def outline_of(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Zeros that take no memory, to stand for an array whose values are not needed."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def read_npz(
    path: Path, wanted: Callable[[str], bool] = lambda name: True, *, outline: bool = False
) -> dict[str, Any]:
    """Each array by its name, checked against the archive's CRC. One not `wanted` is None.

    With `outline`, only the shapes and dtypes are read.
    """
    with path.open("rb") as file, reading(path, "an npz file of plain arrays", Exception):
        archive = zipfile.ZipFile(file)
        members = {x.filename.removesuffix(".npy"): x for x in archive.infolist()}
        # A damaged index can hide members, and its last record still counts them.
        file.seek(-12 - len(archive.comment), os.SEEK_END)
        if len(members) < int.from_bytes(file.read(2), "little") < 0xFFFF:
            raise ValueError("its index lacks some arrays")
        check_bytes(path, sum(x.file_size for name, x in members.items() if wanted(name)))
        arrays = {}
        for name, member in members.items():
            with archive.open(member) as stream:
                if name != member.filename:
                    arrays[name] = (
                        _read_array(path, name, stream, outline) if wanted(name) else None
                    )
    return arrays


def read_npy(path: Path) -> np.ndarray:
    """The array as a memory map, which may be of any size."""
    with reading(path, "an npy file of a plain array"):
        return npy.open_memmap(path, "r")


def _read_array(path: Path, name: str, stream: IO[bytes], outline: bool) -> np.ndarray:
    short = npy.read_magic(stream) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise InputError(
            f"{name!r} in {path} holds Python objects, such as pandas' strings, which need pickle: "
            "save plain arrays, with .astype(str) or .astype(float) on a NumPy array"
        )
    if dtype.str == "|V1":
        raise InputError(
            f"{name!r} in {path} holds raw bytes, as NumPy saves float8: save it as float32"
        )
    check_bytes(path, math.prod(shape) * dtype.itemsize)
    if outline:
        return outline_of(shape, dtype)
    stream.seek(0)
    array = npy.read_array(stream, allow_pickle=False)
    # The CRC is compared only at a member's end.
    if stream.read(1):
        raise ValueError(f"{name} is longer than its shape")
    # NumPy has no name for bfloat16, and stores it as two raw bytes.
    if dtype.str == "|V2":
        return array.view(jnp.bfloat16)
    return array.astype(dtype.newbyteorder("="), copy=False)
