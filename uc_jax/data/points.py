"""`Points`, and the checks that turn a caller's arrays, frames or loaders into them."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.array_files import array_name
from uc_jax.data.formats.columns import column_key, find_columns, is_saved_index
from uc_jax.data.identifiers import require_no_row_numbers
from uc_jax.data.inputs import Inputs, as_inputs, require_finite
from uc_jax.data.loaders import is_loader, read_loader, read_unlabelled_loader
from uc_jax.data.options import listed_names
from uc_jax.data.raw import Encoder, Raw, as_raw, kind_of, require_same_kind
from uc_jax.data.recipe import Origin, Recipe, as_pandas, origin_of, recipe_of, with_named_columns
from uc_jax.data.repeats import LIFT
from uc_jax.data.several import Packed, as_given, is_several, packing_of, take_rows
from uc_jax.data.targets import as_targets
from uc_jax.data.units import as_groups, count_units, split_units


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """Labelled points that have been checked. `as_points` makes them.

    Attributes:
        x: the inputs, read a batch at a time. `x.origin` holds what is known of their columns.
        y: the targets, as `targets.as_targets` gives them. Labels need not be class indices.
        groups: each point's group, of shape (points,), or None if the points are independent.
        targets: the kind of `y`: "classes", "values", "labels", or None if it is still open.
        raw: the images or texts, if the points are those. `x` then holds small stand-ins, which
            are for the guards alone, and a model takes the `encoded` points.
    """

    x: Inputs
    y: np.ndarray
    groups: np.ndarray | None = None
    targets: str | None = "classes"
    raw: Raw | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def units(self) -> int:
        """The number of independent units: the groups if there are any, and else the points."""
        return count_units(len(self), self.groups)

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that puts a frame in the form of `x`, if `x` came from a table."""
        return _recipe_for_frames(self.x)

    def take(self, rows: slice | np.ndarray) -> "Points":
        """The points in these rows, in that order. An index array makes a copy."""
        groups = None if self.groups is None else self.groups[rows]
        raw = None if self.raw is None else self.raw.take(rows)
        return Points(take_rows(self.x, rows), self.y[rows], groups, self.targets, raw)

    @property
    def given(self) -> Any:
        """The inputs as an encoder takes them: images, texts, an array or a dict of arrays."""
        if self.raw is not None:
            return self.raw
        is_plain = self.x.scale == 1 and not packing_of(self.x)
        return self.x.source if is_plain else as_given(self.x, self.x[:])

    def encoded(self, encoder: Encoder) -> "Points":
        """The same points, with the model's inputs as `x`, and no `raw`."""
        x = encoder(self.given)
        x = as_inputs("x", Packed("x", x) if isinstance(x, Mapping) else x)
        return dataclasses.replace(self, x=x, raw=None)

    def with_targets(self, kind: str | None, name: str = "y") -> "Points":
        """The same points, with their targets read as this kind."""
        if kind == self.targets:
            return self
        return dataclasses.replace(self, y=as_targets(name, self.y, kind), targets=kind)


def as_points(
    x: Any,
    y: Any = None,
    groups: Any = None,
    *,
    targets: str | None = "classes",
    missing: bool = False,
    keep_columns: Sequence[str | int] = (),
    names: tuple[str, ...] = ("x", "y", "groups"),
) -> Points:
    """Checks inputs, targets and groups against each other, and refuses a column of row numbers.

    Args:
        x: an array or a frame, a dict or tuple of arrays, or what `raw.as_raw` takes. With no `y`,
            a loader of batches, or `Points`, which are not checked again and keep their kind of
            targets.
        y: a label or a target for each point.
        groups: an id of any type for each point, or the name of the column, the level of the
            frame's index or the dict's entry that holds them. That column is then no input. Nor
            is the one that has a Series' name, unless it is in `keep_columns`.
        targets: the kind of `y`, as `targets.as_targets` takes it. With "none", `y` may be None.
        missing: whether an input may be a NaN, which stands for a missing cell.
        keep_columns: the names of columns that no guard is to refuse, or else their positions.
        names: what error messages call `x`, `y` and `groups`.

    Returns:
        The checked points.
    """
    names, keep = (*names, "groups")[:3], listed_names(keep_columns)
    x, y, groups, column = _with_groups_apart(x, y, groups, names, keep)
    points = _checked_points(x, y, groups, names, targets, missing)
    if points.raw is not None:
        return dataclasses.replace(points, x=_stand_ins(points.raw, keep)) if keep else points
    # Inputs that have an origin were checked when they got it.
    is_checked = (isinstance(x, Points) or points.x.origin is not None) and groups is None
    origin = _origin_for(names[0], x, points.x, keep)
    if origin and column:
        origin = origin._replace(recipe=dataclasses.replace(origin.recipe, group=column))
    if origin is not points.x.origin:
        points = dataclasses.replace(points, x=dataclasses.replace(points.x, origin=origin))
    if isinstance(points.x.source, np.ndarray) and not is_checked:
        require_no_row_numbers(names[0], points.x.source, origin, points.groups)
    return points


def _with_groups_apart(
    x: Any, y: Any, groups: Any, names: tuple[str, ...], keep: Sequence[str] = ()
) -> tuple[Any, Any, Any, str | None]:
    """Reads a loader, and takes the groups out of `x`. Last comes the name that they had there."""
    if isinstance(x, str | os.PathLike):
        raise InputError(
            f"{names[0]} must hold the points: data.load_data reads a file or a folder"
        )
    if (raw := as_raw(x, names[0])) is not None:
        x = raw
    elif y is None and is_loader(x):
        # PyTorch's loaders tell their order by their sampler.
        sampler = type(getattr(x, "sampler", None)).__name__
        if np.ndim(groups) and not (isinstance(x, list | tuple) or sampler == "SequentialSampler"):
            raise InputError(
                f"{names[0]} may give its points in another order than {names[2]}: yield dicts "
                "with each point's group as a number, and give that key as groups"
            )
        x, y = read_loader(names[0], x)
    x = with_named_columns(x) if hasattr(x, "columns") else x
    if not isinstance(groups, str | int):
        own = getattr(groups, "name", None)
        is_column = isinstance(own, str) and own in getattr(x, "columns", ())
        if is_column and column_key(own) not in map(column_key, keep):
            return as_pandas(x).drop(columns=own), y, groups, own
        return x, y, groups, None
    if isinstance(x, Mapping) and groups in x:
        rest = {key: part for key, part in x.items() if key != groups}
        return next(iter(rest.values())) if len(rest) == 1 else rest, y, x[groups], None
    origin = origin_of(x) if raw is None else _stand_ins(raw).origin
    beside = origin.cells if origin and origin.cells is not None else pd.DataFrame()
    beside = beside.drop(columns=origin.recipe.inputs if origin else [], errors="ignore")
    if hasattr(x, "columns"):
        x = as_pandas(x)
        beside = pd.concat([x, x.index.to_frame()[[n for n in x.index.names if n]]], axis=1)
    found = [own for own in beside if own == groups]
    if not (found := found or [own for own in beside if column_key(own) == column_key(groups)]):
        raise InputError(
            f"{names[0]} has no column {groups!r} for {names[2]}: give an id for each point, or "
            "read the file with load_data(group_column=...)"
        )
    ids = beside.iloc[:, list(beside).index(found[0])]
    x = x.drop(columns=found[0], errors="ignore") if hasattr(x, "columns") else x
    return x, y, ids, str(found[0])


def _checked_points(
    x: Any, y: Any, groups: Any, names: tuple[str, ...], targets: str | None, missing: bool
) -> Points:
    name, label_name, group_name = names
    if isinstance(points := x, Points):
        if y is not None:
            raise InputError(f"{name} holds its own labels: leave out {label_name}")
    else:
        raw = x if isinstance(x, Raw) else None
        if y is None and targets == "none":
            y = np.zeros(len(next(iter(x.values())) if isinstance(x, Mapping) else x))
        elif y is None and raw is not None:
            raise InputError(f"{name} holds {raw.kind}: give their labels as {label_name}")
        y = as_targets(label_name, y, targets)
        x = _as_inputs(name, Packed(name, x) if is_several(x, len(y)) else x, missing)
        if len(y) != len(x):
            raise InputError(f"{name} has {len(x):,} points, but {label_name} has {len(y):,}")
        points = Points(x, y, None, targets, raw)
    if groups is None:
        return points
    return dataclasses.replace(points, groups=as_groups(group_name, groups, len(points)))


def _as_inputs(name: str, x: Any, missing: bool) -> Inputs:
    """`as_inputs`, with the origin of an array from `load_data`, or stand-ins for raw inputs."""
    if isinstance(x, Raw):
        return _stand_ins(x)
    x = as_inputs(name, x, missing=missing)
    if origin := origin_of(x.source):
        return dataclasses.replace(x, source=np.asarray(x.source), origin=origin)
    return x


def _stand_ins(raw: Raw, keep: Sequence[str] = ()) -> Inputs:
    """The stand-ins, with the file's other columns beside them, but for those in `keep`."""
    x = as_inputs(raw.where, raw.facts()["stand_in"])
    if raw.cells is None or raw.cells.empty:
        return x
    recipe = Recipe.of(raw.where, math.prod(x.shape[1:]))
    cells = raw.cells.drop(columns=list(map(column_key, keep)), errors="ignore")
    return dataclasses.replace(x, origin=Origin(raw.where, recipe, cells))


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
        return dataclasses.replace(recipe, missing=x.missing)
    # After arithmetic, its one-hot columns may no longer hold 0 and 1.
    return Recipe(tuple(recipe.encoded), missing=x.missing) if recipe.named else None


def _by_recipe(name: str, x: Any, like: Inputs) -> Any:
    """Reads a frame by the recipe of the training inputs `like`. Anything else stays as it is."""
    if not (recipe := _recipe_for_frames(like)) or not hasattr(x, "columns"):
        return x
    found = _as_inputs(name, recipe.arranged(name, x), like.missing)
    # A few rows of a column of fractions may all be whole numbers.
    return dataclasses.replace(found, dtype=like.dtype) if like.dtype.kind == "f" else found


def checked_inputs(name: str, x: Any, like: Inputs, *, missing: bool = False) -> Inputs:
    """Checks inputs that have no labels against the training inputs.

    Args:
        name: what error messages call `x`.
        x: one point or more, in any form that `as_points` takes. A loader's batches may have
            labels, which are ignored. If the training inputs came from a table, a frame is
            read by its recipe.
        like: the checked training inputs, or some rows of them.
        missing: whether `x` may have missing cells. It also may if `like` does.

    Returns:
        The inputs, packed as `like` is if there are several.

    Raises:
        InputError: if a point has another shape or other columns, an infinity or a stray NaN.
    """
    like = as_inputs("x", like, missing=missing)
    if (raw := as_raw(x, name)) is not None:
        x = raw
    elif is_loader(x) and not isinstance(x, list | tuple):
        x = read_unlabelled_loader(name, x, packing_of(like))
    if isinstance(x, Mapping) or (packing_of(like) and is_several(x)):
        x = Packed(name, x)
    x = _as_inputs(name, _by_recipe(name, x, like), like.missing)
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
    train: Points,
    x_test: Any,
    y_test: Any = None,
    groups_test: Any = None,
    *,
    natural_repeats: bool = False,
) -> Points | None:
    """Checks an optional test set, and refuses one that is evidently the training set.

    Args:
        train: the training points. If they came from a table, a frame is read by its recipe. They
            also decide the kind of targets, and whether cells may be missing.
        x_test: the test inputs, in any form that `as_points` takes, or None.
        y_test: their labels or targets.
        groups_test: their groups, just if `train` has groups. By default, the test frame's column
            of the name that the training groups had.
        natural_repeats: vouches that equal rows are independent draws.

    Returns:
        The checked test points, or None if there are none.
    """
    if x_test is None and y_test is None:
        if groups_test is not None:
            raise InputError("groups_test needs x_test and y_test")
        return None
    has_labels = y_test is not None or isinstance(x_test, Points) or is_loader(x_test)
    if x_test is None or not (has_labels or train.targets == "none"):
        raise InputError("x_test and y_test must be given together")
    x, recipe, names = train.x, train.recipe, ("x_test", "y_test", "groups_test")
    is_frame, column = hasattr(x_test, "columns"), recipe and recipe.group
    if groups_test is None and train.groups is not None and is_frame and column:
        groups_test = column
    # The training inputs may have kept the column of their groups.
    kept = recipe.inputs if recipe else ()
    x_test, y_test, groups_test, _ = _with_groups_apart(x_test, y_test, groups_test, names, kept)
    if is_frame and recipe and not _goes_by_position(x_test, recipe):
        x_test = _by_recipe("x_test", x_test, x)
    test = _checked_points(x_test, y_test, groups_test, names, train.targets, x.missing)
    test = test.with_targets(train.targets, "y_test")
    require_same_kind("x_test", kind_of(test.raw), kind_of(train.raw))
    _require_same_form("x_test", test.x, x)
    if (own := train.y.shape[1:]) != (other := test.y.shape[1:]):
        raise InputError(f"a target in y has shape {own}, but in y_test {other}")
    if (train.groups is None) != (test.groups is None):
        raise InputError(
            "give both groups and groups_test, so that a test group that was also trained on shows"
        )
    count = min(len(x), len(test), 1000)
    # The same rows in the same order are the training set, passed twice.
    both_ends = slice(count), slice(-count, None)
    same = (np.array_equal(x[ends], test.x[ends], equal_nan=x.missing) for ends in both_ends)
    if not natural_repeats and count >= 20 and any(same):
        raise InputError(
            f"x_test repeats points of x, and a hold-out bound needs ones never trained on: {LIFT}"
        )
    return test


def describe_point(x: Inputs) -> str:
    """The shape of one point, or of each of its parts."""
    return packing.describe() if (packing := packing_of(x)) else str(x.shape[1:])


def held_out_count(points: int, test_fraction: float, unit: str = "points") -> int:
    """The size of the test split: `points * test_fraction`, rounded up."""
    # 0.2 × 15 is more than 3 in floating point.
    count = math.ceil(round(points * test_fraction, 9))
    if not 0 < count < points:
        raise InputError(
            f"test_fraction={test_fraction:g} of {points:,} {unit} leaves a part empty"
        )
    return count


def split_test_rows(
    generator: np.random.Generator, points: Points, test_fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `test_fraction` holds out, and the rest. Groups are held out whole."""
    count = held_out_count(
        points.units, test_fraction, "points" if points.groups is None else "groups"
    )
    return split_units(generator, len(points), points.groups, count)


def refuse_a_second_test_set(y_test: np.ndarray | None) -> None:
    if y_test is not None:
        raise InputError("test_fraction is for data with no test set, and this has one")
