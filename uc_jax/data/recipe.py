"""How a table's columns become inputs. Every further table is read the same way."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.formats import columns
from uc_jax.data.formats.arrays import check_bytes
from uc_jax.data.formats.columns import Where, column_key
from uc_jax.data.inputs import Inputs, marks_a_gap, to_numpy
from uc_jax.data.labels import clean_text
from uc_jax.data.options import DataOptions
from uc_jax.data.several import EXACT, packing_of

_LOG = logging.getLogger(__name__)
_equal = functools.partial(np.array_equal, equal_nan=True)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The columns of a training table, and what becomes of each.

    The inputs are the numeric columns in order, and then a one-hot column for each category, as
    in `pandas.get_dummies`.

    Attributes:
        names: every column, in the table's order.
        named: whether the table had names. If not, `names` are positions from 0.
        label: the labels' column, if it is among them.
        categories: the values of each categorical column, in the order of their inputs.
        dropped: the columns that are left out.
        kept: the columns that the user vouches for, which no guard looks at.
        more_labels: the further columns of a target that is a vector.
        group: the column of the rows' groups, which is among the dropped ones.
        missing: whether an empty cell becomes a NaN, or the category "", and is no error.
    """

    names: tuple[str, ...]
    named: bool = True
    label: str | None = None
    categories: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    dropped: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    more_labels: tuple[str, ...] = ()
    group: str | None = None
    missing: bool = False

    @classmethod
    def of(
        cls,
        where: Where,
        names: Iterable[str] | int,
        options: DataOptions | None = None,
        *labels: str,
    ) -> Self:
        """The recipe that the options give. `fitted` then finds the categories.

        Args:
            where: what messages call the table.
            names: its columns' names, or their number if they have none.
            options: the columns to encode, drop or keep. By default all are numeric inputs.
            labels: the targets' columns, if it has any.
        """
        named = not isinstance(names, int)
        own = tuple(map(str, range(names)) if isinstance(names, int) else names)
        categorical, dropped, kept = (
            tuple(columns.find_columns(where, own, flag, getattr(options, flag, ()), by_name=named))
            for flag in ("categorical", "drop_columns", "keep_columns")
        )
        group = None
        if wanted := getattr(options, "group_column", ""):
            (group,) = columns.find_columns(where, own, "group_column", [wanted], by_name=named)
            dropped = tuple(dict.fromkeys((*dropped, group)))
        for label in set(labels) & {*categorical, *dropped}:
            raise InputError(
                f"{label!r} holds the labels: it can be no category or group, nor dropped"
            )
        categories = {name: () for name in categorical if name not in dropped}
        first, missing = next(iter(labels), None), getattr(options, "missing", False)
        return cls(own, named, first, categories, dropped, kept, labels[1:], group, missing)

    @classmethod
    def read(cls, facts: Mapping[str, Any]) -> Self:
        """Restores a recipe that was stored as the JSON of `dataclasses.asdict`."""
        lists = {name: tuple(x) for name, x in facts.items() if isinstance(x, list)}
        categories = {name: tuple(x) for name, x in facts["categories"].items()}
        return cls(**{**facts, **lists, "categories": categories})

    @property
    def labels(self) -> list[str]:
        return [] if self.label is None else [self.label, *self.more_labels]

    @property
    def ignored(self) -> list[str]:
        return [*self.labels, *self.dropped]

    @property
    def inputs(self) -> list[str]:
        return self.without(self.ignored)

    @property
    def numeric(self) -> list[str]:
        return self.without([*self.ignored, *self.categories])

    @property
    def categorical(self) -> list[str]:
        return [name for name in self.names if name in self.categories]

    @property
    def encoded(self) -> list[str]:
        """A name for each input, as `pandas.get_dummies` gives."""
        dummies = (f"{name}_{x}" for name in self.categorical for x in self.categories[name])
        return [*self.numeric, *dummies]

    def without(self, names: Sequence[Any]) -> list[str]:
        """All columns but these, in order."""
        gone = set(names)
        return [name for name in self.names if name not in gone]

    def fitted(self, where: Where, table: pd.DataFrame) -> Self:
        """The same recipe, with the categories that this training table has."""
        table = _input_columns(where, table, self.inputs)
        found = {name: columns.categories_of(where, table[name]) for name in self.categorical}
        return dataclasses.replace(self, categories=found)

    def encode(self, where: Where, table: pd.DataFrame) -> "TableArray":
        """Turns a table into inputs.

        Args:
            where: what messages call the table.
            table: has the input columns under the recipe's names, in any order, and any others.

        Returns:
            Float32 inputs of shape (rows, len(encoded)). An unknown category gets zeros.
        """
        given, start = _input_columns(where, table, self.inputs), len(self.numeric)
        check_bytes(where, 4 * len(given) * len(self.encoded))
        numbers = columns.as_numbers(where, given[self.numeric], missing=self.missing)
        if not self.missing:
            columns.require_full(where, given[self.categorical])
        x = np.zeros((len(given), len(self.encoded)), np.float32)
        with np.errstate(over="ignore"):
            x[:, :start] = numbers.to_numpy(np.float32, na_value=np.nan)
        rounded = numbers.loc[:, (abs(x[:, :start]) > EXACT).any(axis=0)]
        for name in self.categorical:
            places = _places(where, given[name], self.categories[name])
            x[places >= 0, start + places[places >= 0]] = 1
            start += len(self.categories[name])
            if unknown := np.sum(places < 0):
                message = "%d rows of %s have a %r that no training row has, and get zeros for it"
                _LOG.warning(message, unknown, where, name)
        others = table.columns.isin([*self.categories, *self.dropped]) & ~table.columns.duplicated()
        cells = pd.concat([table.loc[:, others], rounded], axis=1)
        return TableArray.of(x, Origin(str(where), self, cells))

    def by_position(self, where: Where, table: pd.DataFrame) -> pd.DataFrame:
        """Names the columns of a table that lacks the labels, and perhaps the dropped columns."""
        names = names_of_width(where, [self.without(self.labels), self.inputs], table.shape[1])
        return table.set_axis(names, axis=1)

    def arranged(self, where: Where, frame: Any) -> Any:
        """Finds the inputs in a user's frame.

        Args:
            where: what messages call the frame.
            frame: its columns are matched by name, in any order and letter case, and others are
                ignored. If only one of it and the recipe has names, it is returned as it is.

        Returns:
            A frame or an array whose columns are the inputs.
        """
        frame = with_named_columns(frame)
        own = list(map(str, frame.columns))
        has_inputs = {*self.inputs} <= {*own}
        if self.named:
            goes_by_name = has_inputs or any(isinstance(x, str) for x in frame.columns)
        else:
            goes_by_name = has_inputs and {*own} <= {*self.names}
        if not goes_by_name or (own == self.inputs and not self.categories):
            return frame
        if not self.named and self.categories and len(own) == len(self.encoded):
            raise InputError(
                f"{where} has no column names, and may be encoded already: give an array, such as "
                "data.load_unlabelled makes"
            )
        # Letter case counts only where it tells the training columns apart.
        key = column_key if len({*map(column_key, self.names)}) == len({*self.names}) else str
        keys = list(map(key, own))
        has_dummies = {*map(key, self.encoded)} <= {*keys}
        is_encoded = has_dummies and {*keys}.isdisjoint(map(key, self.categories))
        known = {key(name): name for name in (self.encoded if is_encoded else self.names)}
        table = as_pandas(frame).set_axis([known.get(x, x) for x in keys], axis=1)
        table = table.reset_index(drop=True)
        if self.categories and not is_encoded:
            return self.encode(where, table)
        table = _input_columns(where, table, self.encoded)
        return columns.as_numbers(where, table, missing=self.missing)


def _input_columns(where: Where, table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """These columns of the table. Each must be there once."""
    if missing := [name for name in names if name not in table]:
        listed = ", ".join(map(repr, table.columns[:30]))
        raise InputError(f"{where} lacks the input column {missing[0]!r}: it has {listed}")
    table = table[names]
    if table.empty:
        raise InputError(f"{where} has no {'input columns' if len(table) else 'rows of data'}")
    columns.require_distinct_names(where, table)
    return table


class Origin(NamedTuple):
    """The table or file that some inputs came from.

    Attributes:
        where: what messages call it.
        recipe: how its columns became the inputs.
        cells: row for row, the columns that the inputs do not hold exactly: the dropped ones, the
            categorical ones, those of large numbers, and a file's arrays beside `x` and `y`.
        changed: whether the inputs may hold other values by now, after a copy or arithmetic.
    """

    where: str
    recipe: Recipe
    cells: pd.DataFrame | None = None
    changed: bool = False

    def column(self, x: np.ndarray, name: str) -> Any:
        """One column's exact values, given the inputs `x`."""
        if self.cells is not None and name in self.cells:
            return self.cells[name]
        return x[:, self.recipe.numeric.index(name)]


class TableArray(np.ndarray):
    """An array of inputs that keeps its `origin` through row selection, copies and arithmetic.

    So `certify(key, x=file.x, y=file.y)` sees the file's columns, the dropped ones too.
    """

    _origin: Origin | None = None
    # Each row's index in the file.
    _rows: np.ndarray
    # The file's three most varied inputs, by position. They identify rows that NumPy has moved.
    _keys: dict[int, np.ndarray]

    @classmethod
    def of(cls, x: np.ndarray, origin: Origin) -> Self:
        """The inputs `x`, which are row for row those of `origin`."""
        array, x = x.view(cls), np.asarray(x)
        array._origin, array._rows, array._keys = origin, np.arange(len(x)), {}
        if origin.cells is not None:
            ordered = np.sort(x[:: 1 + len(x) // 256], axis=0)
            variety = (ordered[1:] > ordered[:-1]).sum(axis=0).ravel()
            array._keys = {place: _input(x, place) for place in variety.argsort()[-3:].tolist()}
        return array

    @property
    def origin(self) -> Origin | None:
        """The origin, with the cells of the rows that the array holds now."""
        if not (origin := self._origin) or origin.cells is None:
            return origin
        x = np.asarray(self)
        now = {place: _input(x, place) for place in self._keys}
        if (rows := _rows_in_file(now, self._keys, self._rows)) is None:
            return origin._replace(cells=None, changed=True)
        cells, places = origin.cells.iloc[rows], pd.Index(origin.recipe.numeric)
        rewritten = [
            name
            for name in places.intersection(cells.columns)
            if not _equal(
                cells[name].to_numpy(np.float32, na_value=np.nan), _input(x, places.get_loc(name))
            )
        ]
        same = all(_equal(now[place], key[rows]) for place, key in self._keys.items())
        changed = origin.changed or bool(rewritten) or not same
        return origin._replace(cells=cells.drop(columns=rewritten), changed=changed)

    def __getitem__(self, index: Any) -> Any:
        part = np.asarray(self)[index]
        rows, *rest = index if isinstance(index, tuple) and index else (index,)
        whole = all(x is ... or (isinstance(x, slice) and x == slice(None)) for x in rest)
        if not (self._origin and whole and np.shape(part)[1:] == self.shape[1:]):
            return part
        part = part.view(TableArray)
        vars(part).update(vars(self), _rows=self._rows[rows])
        return part

    def __array_finalize__(self, source: Any) -> None:
        if isinstance(source, TableArray) and source._origin and source.shape == self.shape:
            vars(self).update(vars(source), _origin=source._origin._replace(changed=True))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if self._origin and array.shape == self.shape and array.dtype.kind == "f":
            array = array if array is self else array.view(TableArray)
            array.__array_finalize__(self)
            return array
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _input(x: np.ndarray, place: int) -> np.ndarray:
    """A copy of one entry of each flattened row."""
    entry: Any = np.unravel_index(place, x.shape[1:])
    return x[(slice(None), *entry)].astype(float)


def _rows_in_file(
    now: dict[int, np.ndarray], keys: dict[int, np.ndarray], expected: np.ndarray
) -> np.ndarray | None:
    """Each row's index in the file, or None if the rows were both moved and changed.

    Args:
        now: a few inputs, by position, as the array holds them.
        keys: the same inputs as the file held them.
        expected: the indices, if no row has moved.
    """

    def has_same_order(after: np.ndarray, before: np.ndarray) -> bool:
        if _equal(after, before):
            return True
        # Scaling keeps a column's order.
        steps = np.diff(after[before.argsort()[: np.sum(~np.isnan(before))]])
        return bool((steps >= 0).all() and steps.any())

    if 2 * sum(has_same_order(now[place], keys[place][expected]) for place in keys) > len(keys):
        return expected
    if (table := pd.MultiIndex.from_arrays(list(keys.values()))).has_duplicates:
        return None
    found = table.get_indexer(pd.MultiIndex.from_arrays(list(now.values())))
    return found if (found >= 0).all() else None


def origin_of(x: Any) -> Origin | None:
    """The origin of a `TableArray` or of checked inputs, if they have one."""
    origin = getattr(x, "origin", None)
    return origin if isinstance(origin, Origin) else None


def recipe_of(x: Any) -> Recipe | None:
    """The recipe of a table, of a plain matrix or of several packed inputs. Images have none."""
    if len(getattr(x, "shape", ())) != 2:
        return None
    if origin := origin_of(x):
        return origin.recipe
    packing = packing_of(x) if isinstance(x, Inputs) else None
    return Recipe.of("x", packing.column_names() if packing else x.shape[1])


def names_of_width(where: Where, choices: list[list[str]], least: int, most: int = 0) -> list[str]:
    """The first of the `choices` that fits a table with `least` filled columns of `most` in all."""
    for names in choices:
        if least <= len(names) <= max(least, most):
            return names
    widths = " or ".join(map(str, sorted(set(map(len, choices)))))
    raise InputError(
        f"a point of {where} has {least} columns, but to match the training file it needs {widths}"
    )


def with_named_columns(frame: Any) -> Any:
    """Converts an Arrow table to pandas, since its `columns` are arrays and not names."""
    return frame.to_pandas() if hasattr(frame, "column_names") else frame


def as_pandas(frame: Any) -> pd.DataFrame:
    if isinstance(frame, pd.DataFrame):
        return frame
    return pd.DataFrame({name: to_numpy(frame[name]) for name in frame.columns})


def _places(where: Where, column: pd.Series, categories: Sequence[str]) -> np.ndarray:
    """Each cell's index in `categories`, or -1. pandas reads NA as empty, so either may match."""
    gaps = np.flatnonzero(marks_a_gap(np.array(categories, object)))
    places, is_filled = np.full(len(column), -1), column.notna().to_numpy()
    if is_filled.any():
        places[is_filled] = _places_of_values(where, column[is_filled], categories)
    if gaps.size:
        unknown = np.flatnonzero(places < 0)
        gap = categories.index("") if "" in categories else gaps[0]
        places[unknown[marks_a_gap(column.to_numpy()[unknown])]] = gap
    return places


def _places_of_values(where: Where, column: pd.Series, categories: Sequence[str]) -> np.ndarray:
    # pandas may have read the category "07" as the number 7.
    spelt = categories[:-1] if categories[-1] == "" else categories
    numbers = pd.Index(pd.to_numeric(np.array(spelt, object), errors="coerce"))
    if column.dtype.kind in "iuf" and numbers.is_unique and not numbers.hasnans:
        places = numbers.get_indexer(column)
        if (places >= 0).all():
            return places
    codes, distinct = pd.factorize(clean_text(f"{column.name!r} in {where}", column.to_numpy()))
    known = pd.Index(columns.category_keys(categories))
    return known.get_indexer(columns.category_keys(distinct))[codes]
