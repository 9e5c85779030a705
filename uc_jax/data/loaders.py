"""Reads a loader of batches once, into temporary memory maps.

A report passes over its points several times, and must get the same ones each time. A loader that
shuffles, augments or runs out would not give them.
"""

import contextlib
import tempfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

import jax
import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax.data.inputs import to_numpy
from uc_jax.data.several import Packing

MAX_BYTES, MAX_BATCHES = 2**35, 10**6
_LABEL_KEYS = ("label", "labels", "y")


def is_loader(x: Any) -> bool:
    return isinstance(x, Iterable) and not (hasattr(x, "shape") or isinstance(x, Mapping | str))


def read_loader(name: str, loader: Iterable[Any]) -> tuple[Any, np.ndarray]:
    """The inputs, as a memory map or a dict or tuple of them, and the labels."""
    labels: list[np.ndarray] = []
    files: list[IO[bytes]] = []
    with contextlib.ExitStack() as stack:
        for index, batch in enumerate(loader):
            advice = ": it must end, and larger data must be a memory map"
            _checks.at_most(f"the number of batches in {name}", index + 1, MAX_BATCHES, advice)
            x, y = _inputs_and_labels(name, batch)
            arrays, structure = jax.tree.flatten(x)
            form = structure, [(array.shape[1:], array.dtype) for array in arrays]
            if not index:
                first = form
                files = [stack.enter_context(tempfile.TemporaryFile()) for _ in arrays]
            if form != first or any(array.shape[:1] != y.shape[:1] for array in arrays):
                raise InputError(
                    f"batch {index} of {name} has shapes {[array.shape for array in arrays]} for "
                    f"{len(y)} labels: give a label for each point, and pad all to one shape"
                )
            labels.append(y)
            for file, array in zip(files, arrays, strict=True):
                file.write(array.tobytes())
            size = sum(file.tell() for file in files)
            _checks.at_most(f"the size of {name} in bytes", size, MAX_BYTES, advice)
        if not (points := sum(map(len, labels))):
            raise InputError(f"{name} gives no batch: a generator can be read only once")
        for file in files:
            file.flush()
        maps = [
            np.memmap(file, dtype, "r", shape=(points, *shape))
            for file, (shape, dtype) in zip(files, first[1], strict=True)
        ]
    return jax.tree.unflatten(structure, maps), np.concatenate(labels)


def read_unlabelled_loader(name: str, loader: Iterable[Any], packing: Packing | None) -> Any:
    """The inputs alone. The training inputs' `packing` says which entries of a batch they are."""

    def with_blank_labels(batch: Any) -> tuple[Any, np.ndarray]:
        if isinstance(batch, tuple | list):
            is_flat = not isinstance(batch[0], tuple | list | Mapping)
            batch = batch[: len(packing.shapes)] if packing and is_flat else batch[0]
        if isinstance(batch, Mapping):
            kept = (packing.names or ()) if packing else ()
            batch = {k: x for k, x in batch.items() if k in kept or k not in _LABEL_KEYS}
            batch = next(iter(batch.values())) if len(batch) == 1 and not packing else batch
        elif packing and isinstance(batch, list):
            batch = tuple(batch)
        arrays = batch.values() if isinstance(batch, Mapping) else batch if packing else [batch]
        return batch, np.zeros(len(next(iter(arrays), ())))

    return read_loader(name, map(with_blank_labels, loader))[0]


def _inputs_and_labels(name: str, batch: Any) -> tuple[Any, np.ndarray]:
    if isinstance(batch, Mapping) and len(keys := batch.keys() & _LABEL_KEYS) == 1:
        rest = {key: value for key, value in batch.items() if key not in keys}
        batch = rest if len(rest) > 1 else next(iter(rest.values()), None), batch[keys.pop()]
    if not isinstance(batch, tuple | list) or len(batch) < 2 or not np.ndim(batch[-1]):
        raise InputError(
            f"{name} has no labels beside it, so it must give batches (inputs, labels), "
            f"or dicts with one of the keys {', '.join(_LABEL_KEYS)}"
        )
    x = batch[0] if len(batch) == 2 else tuple(batch[:-1])
    if isinstance(x, Mapping):
        x = {key: _numbers(name, part) for key, part in x.items()}
    elif isinstance(x, tuple) or (isinstance(x, list) and hasattr(x[0], "detach")):
        x = tuple(_numbers(name, part) for part in x)
    else:
        x = _numbers(name, x)
    return x, to_numpy(batch[-1]).copy()


def _numbers(name: str, values: Any) -> np.ndarray:
    if (array := to_numpy(values)).dtype.kind in "OSU":
        raise InputError(f"the inputs in {name} must be numbers, not {array.dtype}")
    return array
