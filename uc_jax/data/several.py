"""Several inputs of one model, such as tokens and a mask, packed side by side into one array.

Everything that handles points then sees one row for each, and the model gets its parts back.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax.data.inputs import Inputs, as_inputs, parts, to_numpy
from uc_jax.data.raw import require_numbers

Function = Callable[[Any, Any], Any]
# Whole numbers up to this are exact in float32.
EXACT = 2**24
# The scope of the casts back from a packed row, which change no value.
UNPACKING = "uc_jax.unpacking"


class Packing(NamedTuple):
    """The `names` of a dict's parts (None for a tuple), and a point's shape and dtype in each."""

    names: tuple[str, ...] | None
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @property
    def width(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype(self) -> np.dtype:
        """That of a packed row."""
        floats = [x for x in self.dtypes if jnp.issubdtype(x, jnp.floating)]
        return np.result_type(np.float32, *floats) if floats else np.dtype(np.int32)

    def unpacked(self, batch: Any) -> Any:
        """The dict or tuple that a packed batch stands for."""
        ends = np.cumsum([0, *map(math.prod, self.shapes)])
        arrays = tuple(
            batch[:, start:end].reshape(len(batch), *shape).astype(dtype)
            for start, end, shape, dtype in zip(ends, ends[1:], *self[1:], strict=False)
        )
        return arrays if self.names is None else dict(zip(self.names, arrays, strict=True))

    def column_names(self) -> list[str]:
        """A name for each entry of a packed row: its part's, with an index if that has several."""
        sizes = zip(self.names or range(len(self.shapes)), map(math.prod, self.shapes), strict=True)
        return [f"{x}[{i}]" if size > 1 else str(x) for x, size in sizes for i in range(size)]

    def describe(self) -> str:
        names = self.names or range(len(self.shapes))
        return ", ".join(f"{x} {shape}" for x, shape in zip(names, self.shapes, strict=True))

    def wrapping(self, apply_fn: Function) -> Function:
        """The same model, for packed batches."""

        def apply(params: Any, batch: Any) -> Any:
            with jax.named_scope(UNPACKING):
                x = self.unpacked(batch)
            return apply_fn(params, x)

        return apply


class Packed:
    """A dict or tuple of arrays as one array, whose rows are put together as they are read."""

    def __init__(self, name: str, x: Mapping[str, Any] | tuple[Any, ...]) -> None:
        names, arrays = _named_parts(name, x)
        labels = [f"{name}[{key!r}]" for key in names or range(len(arrays))]
        self.parts = {
            label: as_inputs(label, to_numpy(array)[:, None] if np.ndim(array) == 1 else array)
            for label, array in zip(labels, arrays, strict=True)
        }
        if len(lengths := set(map(len, self.parts.values()))) > 1:
            counts = (f"{label} has {len(part):,}" for label, part in self.parts.items())
            raise InputError(f"the inputs must have as many points each, but {', '.join(counts)}")
        shapes = tuple(tuple(np.shape(array)[1:]) for array in arrays)
        self.packing = Packing(names, shapes, tuple(part.dtype for part in self.parts.values()))
        self.shape, self.dtype = (lengths.pop(), self.packing.width), self.packing.dtype
        largest = 2**31 - 1 if self.dtype.kind == "i" else EXACT
        for label, part in self.parts.items():
            sizes = (abs(chunk.astype(float)).max() for chunk in parts(part))
            if part.dtype.kind in "iu" and max(sizes) > largest:
                raise InputError(f"{label} holds whole numbers past {largest:,}: renumber them")

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        batches = [part[rows] for part in self.parts.values()]
        return np.hstack([x.reshape(len(x), -1).astype(self.dtype) for x in batches])


def is_several(x: Any, points: int | None = None) -> bool:
    """Whether `x` is several inputs. A tuple that can be `points` rows is taken for rows."""
    if not isinstance(x, tuple):
        return isinstance(x, Mapping)
    shapes = {tuple(getattr(part, "shape", ())) for part in x}
    return all(shapes) and not (len(x) == points and len(shapes) == 1)


def packing_of(x: Inputs) -> Packing | None:
    return x.source.packing if isinstance(x.source, Packed) else None


def for_rows(apply_fn: Function, x: Inputs) -> Function:
    """The model's function for batches of `x`."""
    return packing.wrapping(apply_fn) if (packing := packing_of(x)) else apply_fn


def as_given(x: Inputs, batch: np.ndarray) -> Any:
    """A batch of `x` in the form that the model takes."""
    return packing.unpacked(batch) if (packing := packing_of(x)) else batch


def as_stored(x: Inputs, rows: np.ndarray) -> Any:
    """These rows in the form that the model takes, with 64-bit values kept at 64 bits."""
    if packing := packing_of(x):
        pairs = zip(x.source.parts.values(), packing.shapes, strict=True)
        arrays = tuple(as_stored(part, rows).reshape(len(rows), *shape) for part, shape in pairs)
        return arrays if packing.names is None else dict(zip(packing.names, arrays, strict=True))
    kind, size = x.source.dtype.kind, x.source.dtype.itemsize
    wide = np.dtype(float if kind == "f" or x.scale != 1 else f"{kind}8") if size >= 8 else x.dtype
    return Inputs(x.source, wide, x.scale)[rows]


def take_rows(x: Inputs, rows: slice | np.ndarray) -> Inputs:
    """These rows of `x`, with what is known of their columns. An index array makes a copy."""
    if packing_of(x):
        source = Packed("x", as_stored(x, np.arange(len(x))[rows]))
    else:
        source = getattr(x.source, "view_of", x.source.__getitem__)(rows)
    if (origin := x.origin) and origin.cells is not None:
        origin = origin._replace(cells=origin.cells.iloc[rows])
    return dataclasses.replace(x, source=source, origin=origin)


def first_two(x: Inputs) -> Any:
    """A batch of two points in the form that the model takes, as an example."""
    return as_given(x, x[np.arange(2) % len(x)])


def require_one_array(source: Any, x: Any) -> None:
    if isinstance(x, Mapping):
        raise InputError(f"{source} has several inputs ({', '.join(x)}), which need your own model")
    require_numbers(source, x)


def for_one_example(apply_fn: Function, example: Any) -> tuple[Function, jax.ShapeDtypeStruct]:
    """The model for packed rows, and the shape of a batch of one. `example` may hold tracers."""

    def dtype_of(array: Any) -> np.dtype:
        return jnp.result_type(array if isinstance(array, jax.Array) else to_numpy(array[:1]))

    if not is_several(example):
        shape = (1, *np.shape(example)[1:])
        return apply_fn, jax.ShapeDtypeStruct(shape, dtype_of(example))
    names, arrays = _named_parts("example", example)
    packing = Packing(names, tuple(np.shape(x)[1:] for x in arrays), tuple(map(dtype_of, arrays)))
    return packing.wrapping(apply_fn), jax.ShapeDtypeStruct((1, packing.width), packing.dtype)


def _named_parts(name: str, x: Any) -> tuple[tuple[str, ...] | None, list[Any]]:
    if not len(x):
        raise InputError(f"{name} holds no array")
    if isinstance(x, tuple):
        return None, list(x)
    return tuple(sorted(x)), [x[key] for key in sorted(x)]
