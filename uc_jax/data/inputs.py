"""Reads inputs a batch at a time from arrays, frames, tensors, sparse matrices or memory maps."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse

from uc_jax._checks import InputError

if TYPE_CHECKING:
    from uc_jax.data.recipe import Origin

_CHUNK_ENTRIES = 2**22
# What pandas, R, SQL, spreadsheets and the UCI repository write for a missing value.
MISSING = re.compile(r"(?i:n[./]?a\.?|nan|nat|null|<na>|#n/a|#[\w/]+[!?])|None|\?+|\\N|\.|--+")
_GAP = re.compile(rf"{MISSING.pattern}|(?i:none|missing|-nan|#na|#nv)|[-\u2013\u2014]?")
WHO_FILLS = "only the built-in network of certify fills missing cells"


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """A lazy view of a user's inputs: indexing reads and converts only the requested rows.

    Attributes:
        source: an array-like of shape (points, ...) that can be indexed by row.
        dtype: the dtype that rows are cast to.
        scale: a factor applied after the cast.
        origin: what is known of the columns, if the inputs came from a table or a frame.
        missing: whether a NaN stands for a missing cell, and is no error.
    """

    source: Any
    dtype: np.dtype
    scale: float = 1.0
    origin: "Origin | None" = None
    missing: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            batch = to_numpy(self.source[rows]).astype(self.dtype, copy=False)
            return batch if self.scale == 1 else batch * self.dtype.type(self.scale)


def to_numpy(values: Any) -> np.ndarray:
    """Converts a list, DataFrame, PyTorch tensor, or sparse or masked array to a NumPy array."""
    if sparse.issparse(values):
        return values.toarray()
    if np.ma.is_masked(values):
        gap: Any = np.nan if values.dtype.kind in "biuf" else None
        return np.where(values.mask, gap, values.data)
    if hasattr(values, "detach"):
        tensor = values.detach().cpu().to_dense()
        # PyTorch cannot convert bfloat16 to NumPy directly.
        half = "bfloat16" in str(tensor.dtype)
        return tensor.float().numpy().astype(jnp.bfloat16) if half else tensor.numpy()
    return np.asarray(values)


def marks_a_gap(cells: np.ndarray) -> np.ndarray:
    """Whether each cell is empty, or holds a usual spelling of a missing value, such as NA."""
    codes, distinct = pd.factorize(cells.ravel().astype(object))
    spelt = [isinstance(x, str) and bool(_GAP.fullmatch(x.strip())) for x in distinct]
    return np.array([*spelt, True])[codes].reshape(cells.shape)


def parsed(cells: np.ndarray) -> np.ndarray:
    """The numbers that text or objects stand for, with NaN for any other cell, such as a date."""
    text = pd.Series(cells.ravel()).astype(str).str.strip().str.lower()
    text = text.replace({"false": "0", "true": "1"})
    return np.asarray(pd.to_numeric(text.astype(object), errors="coerce")).reshape(cells.shape)


def as_inputs(name: str, x: Any, *, missing: bool = False) -> Inputs:
    """Checks that `x` holds numbers of shape (points, ...), and wraps it with a dtype for JAX.

    If an integer would overflow JAX's integer type, all of `x` is read as float32. `name` is what
    error messages call `x`. With `missing`, `batches` lets a NaN through.
    """
    if isinstance(x, Inputs):
        return dataclasses.replace(x, missing=True) if missing and not x.missing else x
    if hasattr(x, "classes_for"):
        raise InputError(f"{name} holds {x.kind}, and must be numbers here: encode them first")
    given = getattr(x, "dtype", None)
    if sparse.issparse(x):
        x = x.tocsr()
    # Memory maps and HDF5 arrays stay on disk. A DataFrame is converted: its [] picks columns.
    elif not isinstance(given, np.dtype) or given.kind == "O" or hasattr(x, "to_numpy"):
        x = _numbers(name, x)
    real = x.dtype.kind in "biuf" or np.can_cast(x.dtype, np.float64)
    if len(x.shape) < 2 or not math.prod(x.shape) or not real:
        raise InputError(
            f"{name} must be numbers of shape (points, ...), not {x.dtype} of shape {x.shape}"
        )
    stored = x.dtype.newbyteorder("=") if x.dtype.itemsize <= 8 else np.dtype(float)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(stored))
    if dtype.kind in "iu" and dtype != stored:
        limits, whole = np.iinfo(dtype), Inputs(x, stored)
        if any(part.min() < limits.min or part.max() > limits.max for part in parts(whole)):
            dtype = np.dtype(np.float32)
    return Inputs(x, dtype, missing=missing)


def batches(name: str, x: Any, size: int) -> Iterator[np.ndarray]:
    """Yields batches of `size` rows of `x` in JAX's dtype. Refuses infinities and stray NaNs."""
    x = as_inputs(name, x)
    for start in range(0, len(x), size):
        batch = x[start : start + size]
        if not (usable := ~np.isinf(batch) if x.missing else np.isfinite(batch)).all():
            place = tuple(np.argwhere(~usable)[0])
            found = "an infinity" if x.missing else "a NaN or an infinity"
            advice = f": {WHO_FILLS}" if np.isnan(batch[place]) else ""
            raise InputError(f"{name} holds {found}, in point {start + place[0]}{advice}")
        yield batch


def require_finite(name: str, x: Inputs) -> None:
    """Refuses what `batches` does, without holding all of `x` in memory."""
    for _ in batches(name, x, chunk_size(x)):
        pass


def in_memory(name: str, x: Any) -> np.ndarray:
    """All of `x` as one batch."""
    x = as_inputs(name, x)
    return next(batches(name, x, len(x)))


def chunk_size(x: Any) -> int:
    """The number of rows of `x` that hold about 4 million entries, to bound the host's memory."""
    return max(_CHUNK_ENTRIES // math.prod(x.shape[1:]), 1)


def parts(x: Inputs) -> Iterator[np.ndarray]:
    """Yields all of `x`, a chunk at a time."""
    size = chunk_size(x)
    return (x[start : start + size] for start in range(0, len(x), size))


def row_chunks(x: Any, rows: np.ndarray) -> list[np.ndarray]:
    """Splits indices of rows of `x` into chunks."""
    return np.split(rows, range(chunk_size(x), len(rows), chunk_size(x)))


def _numbers(name: str, x: Any) -> np.ndarray:
    try:
        array = to_numpy(x)
        # A frame of floats and booleans comes as Python objects, and so does one with pd.NA.
        with contextlib.suppress(TypeError, ValueError):
            return array.astype(np.float64) if array.dtype == object else array
        return np.where(marks_a_gap(array), np.nan, array).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers of shape (points, ...): {error}") from error
