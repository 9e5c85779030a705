"""`Points`, and the checks that turn a caller's arrays, frames or loaders into them."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.array_files import array_name
from uc_jax.data.formats.columns import column_key, find_columns, is_saved_index
from uc_jax.data.identifiers import require_no_row_numbers
from uc_jax.data.inputs import Inputs, as_inputs, require_finite
from uc_jax.data.labels import flat_labels
from uc_jax.data.loaders import is_loader, read_loader, read_unlabelled_loader
from uc_jax.data.options import listed_names
from uc_jax.data.recipe import Origin, Recipe, origin_of, recipe_of, with_named_columns
from uc_jax.data.repeats import LIFT
from uc_jax.data.several import Packed, is_several, packing_of, take_rows


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """Labelled points that have been checked. `as_points` makes them.

    Attributes:
        x: the inputs, read a batch at a time. `x.origin` holds what is known of their columns.
        y: the targets as given, of shape (points,). Labels need not be class indices.
        groups: each point's group, of shape (points,), or None if the points are independent.
    """

    x: Inputs
    y: np.ndarray
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that puts a frame in the form of `x`, if `x` came from a table."""
        return _recipe_for_frames(self.x)

    def take(self, rows: slice | np.ndarray) -> "Points":
        """The points in these rows, in that order. An index array makes a copy."""
        groups = None if self.groups is None else self.groups[rows]
        return Points(take_rows(self.x, rows), self.y[rows], groups)


def as_points(
    x: Any,
    y: Any = None,
    *,
    keep_columns: Sequence[str | int] = (),
    names: tuple[str, str] = ("x", "y"),
) -> Points:
    """Checks inputs and labels against each other, and refuses a column that numbers the rows.

    Args:
        x: an array or a frame, or a dict or tuple of arrays. With no `y`, a loader of batches, or
            `Points`, which are not checked again.
        y: a label for each point.
        keep_columns: the names of columns that no guard is to refuse, or else their positions.
        names: what error messages call `x` and `y`.

    Returns:
        The checked points.
    """
    name, keep = names[0], listed_names(keep_columns)
    x = with_named_columns(x) if hasattr(x, "columns") else x
    points = _checked_pair(x, y, names)
    # Inputs that have an origin were checked when they got it.
    is_checked = points is x or points.x.origin is not None
    if (origin := _origin_for(name, x, points.x, keep)) is not points.x.origin:
        points = dataclasses.replace(points, x=dataclasses.replace(points.x, origin=origin))
    if isinstance(points.x.source, np.ndarray) and not is_checked:
        require_no_row_numbers(name, points.x.source, origin)
    return points


def _checked_pair(x: Any, y: Any, names: tuple[str, str]) -> Points:
    name, label_name = names
    if isinstance(x, Points):
        if y is not None:
            raise InputError(f"{name} holds its own labels: leave out {label_name}")
        return x
    if y is None and is_loader(x):
        x, y = read_loader(name, x)
    labels = flat_labels(label_name, y)
    x = _as_inputs(name, Packed(name, x) if is_several(x, len(labels)) else x)
    if len(labels) != len(x):
        raise InputError(f"{name} has {len(x):,} points, but {label_name} has {len(labels):,}")
    return Points(x, labels)


def _as_inputs(name: str, x: Any) -> Inputs:
    """`as_inputs`, with the origin of an array from `load_data`."""
    x = as_inputs(name, x)
    if origin := origin_of(x.source):
        return Inputs(np.asarray(x.source), x.dtype, x.scale, origin)
    return x


def _origin_for(name: str, given: Any, x: Inputs, keep: tuple[str, ...]) -> Origin | None:
    """What is known of the columns of `x`, as read from `given`, with those in `keep` as kept."""
    origin, names = x.origin, tuple(getattr(given, "columns", ()))
    if not origin and any(isinstance(column, str) for column in names):
        cells = _index_of(given)
        dropped = () if cells is None else tuple(cells)
        origin = Origin(name, Recipe((*map(str, names), *dropped), dropped=dropped), cells)
    elif not origin and (names or keep):
        if not (recipe := recipe_of(x)):
            raise InputError(f"keep_columns is for a table, and {name} has no columns")
        origin = Origin(name, recipe)
    if origin and keep:
        origin = _with_kept(origin, keep)
    for column in filter(is_saved_index, names):
        if origin and column not in origin.recipe.kept:
            raise InputError(f"{column!r} in {name} numbers the rows, and is no input: drop it")
    return origin


def _with_kept(origin: Origin, keep: Sequence[str]) -> Origin:
    recipe, cells = origin.recipe, origin.cells
    if cells is not None:
        # A file's array beside `x` and `y` is no column of the recipe, and is just forgotten.
        beside = cells.columns.difference(recipe.names).intersection(list(map(array_name, keep)))
        cells, keep = cells.drop(columns=beside), [x for x in keep if array_name(x) not in beside]
    keys = list(map(column_key, recipe.names))
    found = find_columns(origin.where, keys, "keep_columns", keep, by_name=recipe.named)
    kept = (x for x, key in zip(recipe.names, keys, strict=True) if key in found)
    recipe = dataclasses.replace(recipe, kept=(*recipe.kept, *kept))
    return origin._replace(recipe=recipe, cells=cells)


def _index_of(frame: Any) -> pd.DataFrame | None:
    """The levels of a frame's index that repeat, and so may group the rows."""
    if not isinstance(index := getattr(frame, "index", None), pd.Index):
        return None
    levels = map(index.get_level_values, range(index.nlevels))
    named = {str(x.name or "index"): x.to_numpy() for x in levels if not x.is_unique}
    named = {name: x for name, x in named.items() if name not in frame.columns}
    return pd.DataFrame(named) if named else None


def _recipe_for_frames(x: Inputs) -> Recipe | None:
    """The recipe that puts a frame in the form of the checked inputs `x`, if there is one."""
    if not x.origin or not (recipe := recipe_of(x)):
        return None
    if not x.origin.changed:
        return recipe
    # After arithmetic, its one-hot columns may no longer hold 0 and 1.
    return Recipe(tuple(recipe.encoded)) if recipe.named else None


def _by_recipe(name: str, x: Any, like: Inputs) -> Any:
    """Reads a frame by the recipe of the training inputs `like`. Anything else stays as it is."""
    if not (recipe := _recipe_for_frames(like)) or not hasattr(x, "columns"):
        return x
    found = _as_inputs(name, recipe.arranged(name, x))
    # A few rows of a column of fractions may all be whole numbers.
    return dataclasses.replace(found, dtype=like.dtype) if like.dtype.kind == "f" else found


def checked_inputs(name: str, x: Any, like: Inputs) -> Inputs:
    """Checks inputs that have no labels against the training inputs.

    Args:
        name: what error messages call `x`.
        x: one point or more, in any form that `as_points` takes. A loader's batches may have
            labels, which are ignored. If the training inputs came from a table, a frame is
            read by its recipe.
        like: the checked training inputs, or some rows of them.

    Returns:
        The inputs, packed as `like` is if there are several.

    Raises:
        InputError: if a point has another shape or other columns, a NaN or an infinity.
    """
    if is_loader(x) and not isinstance(x, list | tuple):
        x = read_unlabelled_loader(name, x, packing_of(like))
    if isinstance(x, Mapping) or (packing_of(like) and is_several(x)):
        x = Packed(name, x)
    x = _as_inputs(name, _by_recipe(name, x, like))
    _require_same_form(name, x, like)
    require_finite(name, x)
    return x


def _goes_by_position(frame: Any, recipe: Recipe) -> bool:
    """Whether a test frame is as wide as the inputs, and has none of their names out of place."""
    own, wanted = (list(map(column_key, x)) for x in (frame.columns, recipe.encoded))
    moved = (key in wanted and key != other for key, other in zip(own, wanted, strict=False))
    return len(own) == len(wanted) and not recipe.categories and not any(moved)


def _require_same_form(name: str, x: Inputs, like: Inputs) -> None:
    if (own := describe_point(like)) != (other := describe_point(x)):
        raise InputError(f"a point of x has shape {own}, but of {name} {other}")
    if packing_of(like) and like.dtype != x.dtype:
        raise InputError(f"x and {name} must have the same dtypes")


def as_test_points(
    train: Points, x_test: Any, y_test: Any = None, *, natural_repeats: bool = False
) -> Points | None:
    """Checks an optional test set, and refuses one that is evidently the training set.

    Args:
        train: the training points. If they came from a table, a frame is read by its recipe.
        x_test: the test inputs, in any form that `as_points` takes, or None.
        y_test: their labels.
        natural_repeats: vouches that equal rows are independent draws.

    Returns:
        The checked test points, or None if there are none.
    """
    if x_test is None and y_test is None:
        return None
    if x_test is None or (y_test is None and not (isinstance(x_test, Points) or is_loader(x_test))):
        raise InputError("x_test and y_test must be given together")
    x = train.x
    if hasattr(x_test, "columns") and train.recipe and not _goes_by_position(x_test, train.recipe):
        x_test = _by_recipe("x_test", x_test, x)
    test = _checked_pair(x_test, y_test, ("x_test", "y_test"))
    _require_same_form("x_test", test.x, x)
    count = min(len(x), len(test), 1000)
    # The same rows in the same order are the training set, passed twice.
    same = (np.array_equal(x[ends], test.x[ends]) for ends in (slice(count), slice(-count, None)))
    if not natural_repeats and count >= 20 and any(same):
        raise InputError(
            f"x_test repeats points of x, and a hold-out bound needs ones never trained on: {LIFT}"
        )
    return test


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
