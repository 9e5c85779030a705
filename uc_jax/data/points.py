"""Checks the arrays of points that a caller passes."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.column_guards import plain_recipe
from uc_jax.data.formats.columns import column_key, find_columns, is_saved_index
from uc_jax.data.identifiers import require_no_counting_column, require_no_identifier
from uc_jax.data.inputs import Inputs, as_inputs, batches
from uc_jax.data.labels import flat_labels
from uc_jax.data.loaders import LABEL_KEYS, is_loader, read_loader
from uc_jax.data.options import listed_names
from uc_jax.data.recipe import Origin, Recipe, origin_of, with_named_columns
from uc_jax.data.repeats import LIFT
from uc_jax.data.several import Packed, is_several, packing_of

_CHECKED_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class TableInputs(Inputs):
    """Checked inputs that came from a table, or whose columns the user has said something of."""

    origin: Origin | None = None


def checked_points(
    name: str, x: Any, label_name: str, y: Any, keep_columns: Sequence[str | int] = ()
) -> tuple[Inputs, np.ndarray]:
    """Checks inputs and labels against each other, and refuses a column that numbers the rows.

    Args:
        name: what error messages call `x`.
        x: an array or a frame, a dict or tuple of arrays or, with no `y`, a loader of batches.
        label_name: what they call `y`.
        y: a label for each point.
        keep_columns: the names of columns that no guard is to refuse, or else their positions.

    Returns:
        The inputs, which pass a second check at no cost if they have columns, and the labels.
    """
    x = with_named_columns(x) if hasattr(x, "columns") else x
    is_checked = bool(origin_of(x) or origin_of(getattr(x, "source", None)))
    inputs, labels = _paired(name, x, label_name, y)
    if origin := _origin(name, x, inputs, listed_names(keep_columns)):
        inputs = TableInputs(inputs.source, inputs.dtype, inputs.scale, origin)
    if isinstance(inputs.source, np.ndarray) and not is_checked:
        if origin:
            require_no_identifier(inputs.source, origin)
        require_no_counting_column(name, inputs.source, _kept_places(origin))
    return inputs, labels


def _paired(name: str, x: Any, label_name: str, y: Any) -> tuple[Inputs, np.ndarray]:
    if y is None and is_loader(x):
        x, y = read_loader(name, x)
    labels = flat_labels(label_name, y)
    x = _as_inputs(name, Packed(name, x) if is_several(x, len(labels)) else x)
    if len(labels) != len(x):
        raise InputError(f"{name} has {len(x):,} points, but {label_name} has {len(labels):,}")
    return x, labels


def _as_inputs(name: str, x: Any) -> Inputs:
    """Like `as_inputs`, and it keeps the origin of an array from `load_data`."""
    x = as_inputs(name, x)
    if origin := origin_of(x.source):
        return TableInputs(np.asarray(x.source), x.dtype, x.scale, origin)
    return x


def _origin(name: str, given: Any, x: Inputs, keep: tuple[str, ...]) -> Origin | None:
    """What is known of the columns of `x`, with those in `keep` as kept."""
    origin, names = origin_of(x), tuple(getattr(given, "columns", ()))
    if not origin and keep and packing_of(x):
        origin = Origin(name, plain_recipe(x.source))
    if not origin and (names or keep):
        if len(x.shape) != 2:
            raise InputError(f"keep_columns is for a table, and {name} has no columns")
        named = any(isinstance(column, str) for column in names)
        own = tuple(map(str, names if named else range(x.shape[1])))
        cells = _index_of(given) if named else None
        dropped = () if cells is None else tuple(cells)
        origin = Origin(name, Recipe(own + dropped, named, dropped=dropped), cells)
    if origin and keep:
        recipe = origin.recipe
        keys = list(map(column_key, recipe.names))
        found = find_columns(origin.where, keys, "keep_columns", keep, by_name=recipe.named)
        kept = (x for x, key in zip(recipe.names, keys, strict=True) if key in found)
        origin = origin._replace(recipe=dataclasses.replace(recipe, kept=(*recipe.kept, *kept)))
    for column in filter(is_saved_index, names):
        if origin and column not in origin.recipe.kept:
            raise InputError(f"{column!r} in {name} numbers the rows, and is no input: drop it")
    return origin


def _index_of(frame: Any) -> pd.DataFrame | None:
    """The levels of a frame's index that repeat, and so may group the rows."""
    if not isinstance(index := getattr(frame, "index", None), pd.Index):
        return None
    levels = map(index.get_level_values, range(index.nlevels))
    named = {str(x.name or "index"): x.to_numpy() for x in levels if not x.is_unique}
    named = {name: x for name, x in named.items() if name not in frame.columns}
    return pd.DataFrame(named) if named else None


def _kept_places(origin: Origin | None) -> list[str]:
    names, kept = (origin.recipe.names, origin.recipe.kept) if origin else ((), ())
    return [str(place) for place, name in enumerate(names) if name in kept]


def frame_recipe(x: Inputs) -> Recipe | None:
    """The recipe that puts a frame in the form of the checked inputs `x`, if there is one."""
    if not (origin := origin_of(x)) or not origin.changed:
        return origin.recipe if origin else None
    # Its one-hot columns may no longer hold 0 and 1.
    return Recipe(tuple(origin.recipe.encoded)) if origin.recipe.named else None


def arranged(name: str, x: Any, like: Inputs) -> Any:
    """A frame by the recipe of the training inputs `like`. Anything else stays as it is."""
    if not (recipe := frame_recipe(like)) or not hasattr(x, "columns"):
        return x
    found = _as_inputs(name, recipe.arranged(name, x))
    # A few rows of a column of fractions may all be whole numbers.
    return dataclasses.replace(found, dtype=like.dtype) if like.dtype.kind == "f" else found


def checked_inputs(name: str, x: Any, like: Inputs) -> Inputs:
    """Checks inputs that have no labels against the training inputs.

    Args:
        name: what error messages call `x`.
        x: one point or more, in any form that `checked_points` takes. A loader's batches may have
            labels, which are ignored. If the training inputs came from a table, a frame is
            read by its recipe.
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
    x = _as_inputs(name, arranged(name, x, like))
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


def _has_other_names(frame: Any, recipe: Recipe) -> bool:
    """Whether a frame is as wide as the inputs, and no name of theirs is in another place."""
    own, wanted = (list(map(column_key, x)) for x in (frame.columns, recipe.encoded))
    moved = (key in wanted and key != other for key, other in zip(own, wanted, strict=False))
    return len(own) == len(wanted) and not recipe.categories and not any(moved)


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
    recipe = frame_recipe(x)
    if recipe and hasattr(x_test, "columns") and not _has_other_names(x_test, recipe):
        x_test = arranged("x_test", x_test, x)
    x_test, y_test = _paired("x_test", x_test, "y_test", y_test)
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
