"""Loads a parameter tree from a weights file or a checkpoint. None of its code runs."""

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util

from uc_jax._checks import InputError
from uc_jax.data.formats.arrays import check_bytes, existing, read_npz, reading
from uc_jax.networks.importing.torch_files import is_torch_file, read_checkpoint
from uc_jax.networks.mlp import Params
from uc_jax.networks.stored import Stored
from uc_jax.networks.weight_files import shards_of
from uc_jax.pretrained.files import open_arrays, part_of, safetensors_arrays
from uc_jax.runs.checkpoints import linen_variables, without_extras, without_optimizer
from uc_jax.runs.folder import PathLike, read_run_file

# A run of a user's model keeps all its variables under this name. An `MLP`'s has only its params.
OWN_MODEL = "variables"
_UNFINISHED = ".orbax-checkpoint-tmp"
# Formats that are not read, by their names' endings and by their first bytes.
_OTHER_FORMATS = {
    "an ONNX model": ((".onnx",), ()),
    "arrays without names, as Equinox and np.save write": ((".eqx",), (b"\x93NUMPY",)),
    "an HDF5 or Keras file": ((".keras",), (b"\x89HDF",)),
    "a GGUF file": ((), (b"GGUF",)),
    "a zip archive, or an npz file by another name": ((), (b"PK\x03\x04",)),
    "a pickle, which could run code": (
        (".joblib", ".pickle", ".pkl"),
        tuple(bytes([0x80, protocol]) for protocol in range(2, 6)),
    ),
}


def load_weights(path: PathLike, subtree: str = "") -> Params:
    """Loads a parameter tree from a weights file or a checkpoint. None of its code runs.

    Optimizer state, as in a `TrainState`, is left out unless `subtree` leads into it.

    Args:
        path: a folder with one Orbax checkpoint; an `.npz` or a `.safetensors` file, where `/` and
            `.` in an array's name separate the levels of the tree; a run file of the sweep, which
            gives its trained weights; a file of `torch.save`, which PyTorch's `weights_only` loader
            reads, and which gives the `state_dict` in it; or else a Flax msgpack file. Shards are
            named by their folder, their index or any one of them.
        subtree: the path of the part to return, such as `state/params`. By default, everything.
            `/` gives all of a PyTorch file.

    Returns:
        Nested dicts of NumPy arrays. Float8 arrays from PyTorch or safetensors become float32.

    Raises:
        InputError: if the file is missing, damaged, a pickle or in another unsupported format, or
            if it has no such subtree, no arrays, or several states.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.savez(f"{folder}/net.npz", **{"dense/kernel": np.ones((3, 2))})
        ...     params = load_weights(f"{folder}/net.npz")
        >>> params["dense"]["kernel"].shape
        (3, 2)
    """
    return _weights(path, _follow(path, subtree)[-1])


def open_weights(path: str, subtree: str = "") -> Params:
    """The weights for a report with no data. Only msgpack and Orbax are read at once."""
    if (arrays := open_arrays(path, subtree)) is not None:
        return arrays
    if (file := existing(path)).suffix.lower() != ".npz" or is_run_file(file):
        return without_extras(load_weights(file, subtree))

    def read(name: str) -> np.ndarray:
        return read_npz(file, name.__eq__)[name]

    outlines = read_npz(file, outline=True).items()
    found = {k: Stored(x.shape, x.dtype.name, functools.partial(read, k)) for k, x in outlines}
    return part_of(file, found, subtree)


def load_variables(path: PathLike, subtree: str = "") -> Params:
    """Like `load_weights`, but returns linen's variables: `params`, with any `batch_stats`."""
    *above, tree = _follow(path, subtree)
    found = linen_variables(tree, above[-1] if above else {})
    if found is None:
        raise InputError(f"{path} holds the params of several networks: pick one with --subtree")
    return _weights(path, found)


def _follow(path: PathLike, subtree: str) -> list[Any]:
    """The file's whole tree, and each part of it on the way to `subtree`."""
    if is_torch_file(found := existing(Path(path))):
        tensors = read_checkpoint(found, subtree).only_state()
        check_bytes(found, sum(x.nbytes for x in tensors.values()))
        return [_nested(found, {name: _copied(x) for name, x in tensors.items()})]
    trail = [_read(found)]
    for key in filter(None, subtree.split("/")):
        tree = dict(enumerate(trail[-1])) if isinstance(trail[-1], list) else trail[-1]
        parts = {str(name): x for name, x in tree.items()} if isinstance(tree, Mapping) else {}
        if key not in parts:
            raise InputError(f"{path} has no {key!r} where it has {', '.join(parts) or 'no names'}")
        trail.append(parts[key])
    return trail


def _copied(tensor: Any) -> np.ndarray:
    """An array that stays as it is when training writes the file again."""
    kind = str(tensor.dtype).removeprefix("torch.")
    wide = tensor.float() if kind.startswith(("bfloat", "float8")) else tensor
    array = wide.numpy(force=True)
    return array.astype(jnp.bfloat16) if kind == "bfloat16" else array.copy()


def _weights(path: PathLike, tree: Any) -> Params:
    tree = without_optimizer(tree)
    if not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(tree)):
        raise InputError(f"{path} holds no array of weights")
    return tree


def is_run_file(path: PathLike) -> bool:
    found = existing(Path(path))
    return found.suffix.lower() == ".npz" and found.is_file() and _is_run(_names(found))


def is_mlp_run(path: PathLike) -> bool:
    """Whether it is a sweep's run that states its architecture."""
    return is_run_file(path) and "trained/Dense_0/kernel" in _names(existing(Path(path)))


def _names(path: Path) -> dict[str, Any]:
    return read_npz(path, lambda name: False)


def _is_run(arrays: Mapping[str, Any]) -> bool:
    is_own = any(name.startswith(f"{OWN_MODEL}/trained/") for name in arrays)
    return "header" in arrays and (is_own or "trained/Dense_0/kernel" in arrays)


def run_weights(arrays: Mapping[str, Any]) -> tuple[Params, Params]:
    """The trained and the initial variables among the arrays of a sweep's run."""
    tree = traverse_util.unflatten_dict(arrays, sep="/")
    if OWN_MODEL in tree:
        return tree[OWN_MODEL]["trained"], tree[OWN_MODEL]["initial"]
    return {"params": tree["trained"]}, {"params": tree["initial"]}


def _read(path: Path) -> Any:
    if shards := shards_of(path):
        check_bytes(path, sum(shard.stat().st_size for shard in shards))
        return _nested(
            path, {k: x for shard in shards for k, x in _read_safetensors(shard).items()}
        )
    if path.is_dir():
        return _read_orbax(path)
    check_bytes(path, path.stat().st_size)
    suffix = path.suffix.lower()
    if suffix == ".npz":
        if _is_run(_names(path)):
            return run_weights(read_run_file(path)[1].arrays)[0]
        return _nested(path, read_npz(path))
    content = path.read_bytes()
    for kind, (suffixes, starts) in _OTHER_FORMATS.items():
        if suffix in suffixes or content.startswith(starts):
            raise InputError(f"{path} is {kind}: save the weights by name, as safetensors or npz")
    is_named = suffix in (".bin", ".ckpt", ".pt", ".pth")
    with reading(
        path, "a file of torch.save or " * is_named + "Flax's msgpack", KeyError, TypeError
    ):
        return serialization.msgpack_restore(content)


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    """Float8 is widened to float32, because JAX does not promote it implicitly."""
    return {
        name: x.read().astype(np.float32) if x.dtype.startswith("float8") else x.read()
        for name, x in safetensors_arrays(path).items()
    }


def _nested(path: Path, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    flat = {tuple(re.split("[/.]", name)): array for name, array in arrays.items()}
    if len(flat) < len(arrays) or any(key[:end] in flat for key in flat for end in range(len(key))):
        raise InputError(f"the names in {path} do not form a tree")
    return traverse_util.unflatten_dict(flat)


def _read_orbax(folder: Path) -> Any:
    # A CheckpointManager keeps each item of each step in a folder of its own.
    found = [file.parent for depth in range(3) for file in folder.glob("*/" * depth + "_METADATA")]
    items = sorted(path for path in found if _UNFINISHED not in str(path.resolve()))
    if not items and (found or _UNFINISHED in folder.name or any(folder.glob(f"*{_UNFINISHED}*"))):
        raise InputError(f"{folder} holds only a checkpoint that Orbax did not finish writing")
    steps = {path.parent for path in items}
    if len(items) != 1 and not (
        len(steps) == 1 and (steps.pop() / "_CHECKPOINT_METADATA").exists()
    ):
        choices = ", ".join(str(path.relative_to(folder)) for path in items[-10:])
        raise InputError(f"{folder} must hold one Orbax checkpoint, and holds {choices or 'none'}")
    check_bytes(folder, sum(file.stat().st_size for path in items for file in path.rglob("*")))
    trees = {path.name: _read_orbax_item(path.resolve()) for path in items}
    return trees if len(items) > 1 else trees[items[0].name]


def _read_orbax_item(path: Path) -> Any:
    # Orbax takes a second to import.
    import orbax.checkpoint as ocp
    from etils import epath

    # Use the handler directly: a Checkpointer warns that an item lacks its step's metadata file.
    handler = ocp.PyTreeCheckpointHandler()
    with reading(path, "an Orbax checkpoint", Exception):
        # As NumPy arrays, the weights need none of the devices that they were saved from.
        stored = handler.metadata(epath.Path(path)).tree
        # Orbax's reader aborts the process if memory runs out, and NumPy raises a MemoryError.
        arrays = [x for x in jax.tree.leaves(stored) if getattr(x, "dtype", None) is not None]
        np.empty(2 * sum(math.prod(x.shape or ()) * x.dtype.itemsize for x in arrays), np.uint8)
        texts = ocp.metadata.StringMetadata
        on_host = jax.tree.map(
            lambda x: ocp.RestoreArgs(restore_type=str if isinstance(x, texts) else np.ndarray),
            stored,
        )
        return handler.restore(epath.Path(path), restore_args=on_host)
