"""Checks the arrays of points that a caller passes."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from uc_jax._checks import InputError
from uc_jax.data.formats.columns import column_key, is_saved_index
from uc_jax.data.identifiers import require_no_counting_column, require_no_identifier
from uc_jax.data.inputs import Inputs, as_inputs, batches
from uc_jax.data.labels import flat_labels
from uc_jax.data.loaders import LABEL_KEYS, is_loader, read_loader
from uc_jax.data.repeats import LIFT
from uc_jax.data.several import Packed, is_several, packing_of

_CHECKED_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class _FromFrame(Inputs):
    """Inputs that came as a frame, with the `names` of its columns."""

    names: tuple[Any, ...] = ()


def checked_points(name: str, x: Any, label_name: str, y: Any) -> tuple[Inputs, np.ndarray]:
    """Checks inputs and labels against each other. The names are for error messages.

    `x` may be a dict or tuple of arrays or, with no `y`, a loader of batches.
    """
    if y is None and is_loader(x):
        x, y = read_loader(name, x)
    labels = flat_labels(label_name, y)
    if is_several(x, len(labels)):
        x = Packed(name, x)
    for column in getattr(x, "columns", ()):
        if is_saved_index(column):
            raise InputError(f"{column!r} in {name} numbers the rows, and is no input: drop it")
    names, x = getattr(x, "columns", ()), as_inputs(name, x)
    if isinstance(x.source, np.ndarray):
        for index, column in enumerate(names):
            if isinstance(column, str):
                values = x.source[:, index].astype(float)
                require_no_identifier(f"{column!r} in {name}", values, column)
        require_no_counting_column(name, x.source)
    if len(labels) != len(x):
        raise InputError(f"{name} has {len(x):,} points, but {label_name} has {len(labels):,}")
    return _FromFrame(x.source, x.dtype, x.scale, tuple(names)) if len(names) else x, labels


def checked_inputs(name: str, x: Any, like: Inputs) -> Inputs:
    """Checks inputs that have no labels against the training inputs.

    Args:
        name: what error messages call `x`.
        x: one point or more, in any form that `checked_points` takes. A loader's batches may have
            labels, which are ignored. If the training inputs were a frame too, a frame's columns
            are matched by name.
        like: the training inputs, as `checked_points` returned them.

    Returns:
        The inputs, packed as `like` is if there are several.

    Raises:
        InputError: if a point has another shape or other columns, a NaN or an infinity.
    """
    if is_loader(x) and not isinstance(x, list | tuple):
        x, _ = read_loader(name, _with_blank_labels(x, like))
    if isinstance(x, Mapping) or (packing_of(like) and is_several(x)):
        x = Packed(name, x)
    elif isinstance(like, _FromFrame) and hasattr(x, "columns"):
        x = _in_order(name, x, like.names)
    x = as_inputs(name, x)
    _require_alike(name, x, like)
    for _ in batches(name, x, max(_CHECKED_ENTRIES // math.prod(x.shape[1:]), 1)):
        pass
    return x


def _with_blank_labels(loader: Iterable[Any], like: Inputs) -> Iterator[tuple[Any, np.ndarray]]:
    """Each batch as (inputs, zeros). `like` says which of a batch's entries are inputs."""
    packing = packing_of(like)
    for batch in loader:
        if isinstance(batch, tuple | list):
            is_flat = not isinstance(batch[0], tuple | list | Mapping)
            batch = batch[: len(packing.shapes)] if packing and is_flat else batch[0]
        if isinstance(batch, Mapping):
            kept = (packing.names or ()) if packing else ()
            batch = {k: x for k, x in batch.items() if k in kept or k not in LABEL_KEYS}
            batch = next(iter(batch.values())) if len(batch) == 1 and not packing else batch
        elif packing and isinstance(batch, list):
            batch = tuple(batch)
        arrays = batch.values() if isinstance(batch, Mapping) else batch if packing else [batch]
        yield batch, np.zeros(len(next(iter(arrays), ())))


def with_columns_of(names: Sequence[Any], name: str, x: Any) -> Any:
    """Matches a frame's columns to `names`, if one of those is in another place. Else it stays."""
    own, wanted = (list(map(column_key, xs)) for xs in (getattr(x, "columns", ()), names))
    moved = any(key in wanted and key != other for key, other in zip(own, wanted, strict=False))
    return _in_order(name, x, names) if moved else x


def _in_order(name: str, frame: Any, names: Sequence[Any]) -> Any:
    """The frame with its columns in the order of `names`. Unnamed columns stay where they are."""
    own = list(frame.columns)
    if own == list(names) or not all(any(isinstance(x, str) for x in xs) for xs in (own, names)):
        return frame
    if set(own) != set(names):
        own, names = list(map(column_key, own)), list(map(column_key, names))
    if differing := set(own) ^ set(names):
        raise InputError(f"just one of x and {name} has the column {min(differing, key=str)!r}")
    if len(set(own)) < max(len(own), len(names)):
        raise InputError(f"the columns of x and {name} cannot be matched: two have the same name")
    columns = dict(zip(own, frame.columns, strict=True))
    return frame[[columns[key] for key in names]]


def _require_alike(name: str, x: Inputs, like: Inputs) -> None:
    if (own := describe_point(like)) != (other := describe_point(x)):
        raise InputError(f"a point of x has shape {own}, but of {name} {other}")
    if packing_of(like) and like.dtype != x.dtype:
        raise InputError(f"x and {name} must have the same dtypes")


def checked_test_points(
    x: Inputs, x_test: Any, y_test: Any, *, natural_repeats: bool
) -> tuple[Inputs, np.ndarray] | None:
    """Checks an optional test set, and refuses one that is evidently the training set `x`."""
    if x_test is None and y_test is None:
        return None
    if x_test is None or (y_test is None and not is_loader(x_test)):
        raise InputError("x_test and y_test must be given together")
    if isinstance(x, _FromFrame):
        x_test = with_columns_of(x.names, "x_test", x_test)
    x_test, y_test = checked_points("x_test", x_test, "y_test", y_test)
    _require_alike("x_test", x_test, x)
    count = min(len(x), len(x_test), 1000)
    # The same rows in the same order are the training set, passed twice.
    same = (np.array_equal(x[ends], x_test[ends]) for ends in (slice(count), slice(-count, None)))
    if not natural_repeats and count >= 20 and any(same):
        raise InputError(
            f"x_test repeats points of x, and a hold-out bound needs ones never trained on: {LIFT}"
        )
    return x_test, y_test


def describe_point(x: Inputs) -> str:
    """The shape of one point, or of each of its parts."""
    return packing.describe() if (packing := packing_of(x)) else str(x.shape[1:])


def held_out_count(points: int, test_fraction: float) -> int:
    """The size of the test split: `points * test_fraction`, rounded up."""
    # 0.2 × 15 is more than 3 in floating point.
    count = math.ceil(round(points * test_fraction, 9))
    if not 0 < count < points:
        raise InputError(
            f"test_fraction={test_fraction:g} of {points:,} points leaves a part empty"
        )
    return count


def refuse_a_second_test_set(y_test: np.ndarray | None) -> None:
    if y_test is not None:
        raise InputError("test_fraction is for data with no test set, and this has one")
