"""A sample of a table's columns as numbers, for the guards that look at one column at a time."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uc_jax.data.inputs import Inputs, row_chunks, to_numpy
from uc_jax.data.recipe import Origin
from uc_jax.data.targets import are_classes

_LEAST_ROWS, _MOST_COLUMNS, _MOST_TARGETS = 4096, 96, 4


class TableSample(NamedTuple):
    """Some rows of a table, in the table's order.

    Attributes:
        origin: the table.
        numbers: numeric inputs, of shape (rows, len(places)).
        places: their positions among the table's inputs.
        cells: the categorical and the dropped columns.
        y: the labels or targets, or None.
        unit: what a row stands for: a "row", or a "group" of which it is the only one here.
    """

    origin: Origin
    numbers: np.ndarray
    places: np.ndarray
    cells: pd.DataFrame
    y: np.ndarray | None
    unit: str = "row"

    def called(self, column: str) -> str:
        """What a message calls a column: its name, or its number if the table has no header."""
        is_position = not self.origin.recipe.named and column.isdecimal()
        return f"column {column}" if is_position else repr(column)


class PooledColumns(NamedTuple):
    """The columns of one or more samples. Text is coded by its rank in sorted order.

    Attributes:
        names: the numeric inputs, and then the other columns.
        values: of shape (len(names), rows), with NaN for an empty cell.
        numeric: how many of them are numeric inputs.
        y: class indices, or None if a sample has no labels. Numbers are cut in two at their median.
    """

    names: list[str]
    values: np.ndarray
    numeric: int
    y: np.ndarray | None

    def peers(self, index: int) -> np.ndarray:
        """The other numeric inputs with about this column's range, as pixels or tokens have."""
        values, own = self.values[: self.numeric], self.values[index]
        low, high = np.nanmin(own), np.nanmax(own)
        ends = np.array([np.fmin.reduce(values, 1) - low, np.fmax.reduce(values, 1) - high])
        return np.setdiff1d(np.flatnonzero(abs(ends).max(axis=0) <= (high - low) / 5), index)


def sample_of(
    x: Any,
    origin: Origin,
    y: np.ndarray | None,
    like: TableSample | None = None,
    among: np.ndarray | None = None,
) -> TableSample:
    """Samples enough rows to hold hundreds of pairs, if each row has a partner in its group.

    Of wide inputs it takes about 96 columns, or those of the training sample `like`. If the rows
    have groups, `among` lists one row of each.
    """
    # The inputs' own dtype is kept, since float32 would merge large numbers.
    stored = x.source if isinstance(x, Inputs) else x

    def read(rows: np.ndarray) -> np.ndarray:
        return to_numpy(stored[rows]).reshape(len(rows), -1)

    n = x.shape[0] if among is None else len(among)
    count = min(n, max(_LEAST_ROWS, 30 * math.isqrt(n)))
    rows = np.sort(np.random.default_rng(0).choice(n, count, replace=False))
    rows, unit = (rows, "row") if among is None else (among[rows], "group")
    parts = row_chunks(x, rows)
    numeric = pd.Index(origin.recipe.numeric)
    if like:
        places = like.places
    else:
        places = _columns_to_examine(
            read(rows[:: max(len(parts), count // 256)])[:, : len(numeric)]
        )
    numbers = np.vstack([read(part)[:, places] for part in parts]).astype(float)
    names = list(numeric[places])
    cells = pd.DataFrame(index=rows) if origin.cells is None else origin.cells.iloc[rows]
    for name in cells.columns.intersection(names):
        numbers[:, names.index(name)] = cells[name].to_numpy(float, na_value=np.nan)
    cells = cells.loc[:, ~cells.columns.isin(numeric)]
    return TableSample(origin, numbers, places, cells, None if y is None else y[rows], unit)


def _columns_to_examine(x: np.ndarray) -> np.ndarray:
    """The outermost columns, those whose range is least like the others', and some of the rest."""
    places, third = np.arange(x.shape[1]), _MOST_COLUMNS // 3
    if len(places) <= _MOST_COLUMNS:
        return places
    ends = np.arcsinh(np.nan_to_num(np.array([np.fmin.reduce(x), np.fmax.reduce(x)], float)))
    oddness = abs(ends - np.median(ends, axis=1, keepdims=True)).sum(axis=0)
    outermost = np.minimum(places, places[::-1]).argsort()[:third]
    return np.unique([*outermost, *oddness.argsort()[-third:], *places[:: len(places) // third]])


def pooled(samples: Sequence[TableSample]) -> PooledColumns:
    """The columns that all the samples have, with the rows of one after those of the other."""
    first = samples[0]
    others = [x for x in first.cells if all(x in sample.cells for sample in samples)]
    coded = (_as_codes(pd.concat([sample.cells[x] for sample in samples])) for x in others)
    values = np.vstack([np.hstack([sample.numbers.T for sample in samples]), *coded])
    labels, y = [sample.y for sample in samples if sample.y is not None], None
    if len(labels) == len(samples) and all(map(are_classes, labels)):
        y = pd.factorize(np.strings.lower(np.concatenate([x.astype(str) for x in labels])))[0]
    elif len(labels) == len(samples):
        y = halves(np.concatenate(labels))
    names = pd.Index(first.origin.recipe.numeric)[first.places]
    return PooledColumns([*names, *others], np.ascontiguousarray(values), len(names), y)


def halves(values: np.ndarray) -> np.ndarray:
    """Whether each value lies above the median, as 0 or 1. Ties go to the smaller side."""
    middle = np.median(values)
    above = (
        values > middle if np.sum(values > middle) >= np.sum(values < middle) else values >= middle
    )
    return above.astype(int)


def by_target(samples: Sequence[TableSample]) -> list[list[TableSample]]:
    """The samples with one target at a time. Of many, those that split the rows most evenly."""
    if (y := samples[0].y) is None or y.ndim == 1:
        return [list(samples)]
    chosen = np.argsort([-halves(x).var() for x in y.T], kind="stable")[:_MOST_TARGETS]
    return [[x if x.y is None else x._replace(y=x.y[:, i]) for x in samples] for i in chosen]


def chance_of_differing(y: np.ndarray) -> float:
    """The chance that two of these class indices, taken at random, differ."""
    counts = np.bincount(y)
    return float(1 - (counts * (counts - 1.0)).sum() / max(len(y) * (len(y) - 1), 1))


def _as_codes(column: pd.Series) -> np.ndarray:
    text = column.astype(str).str.strip().str.lower().where(column.notna().to_numpy())
    codes, distinct = pd.factorize(text, sort=True)
    numbers = np.asarray(pd.to_numeric(distinct.astype(object), errors="coerce"), float)
    exact = (abs(numbers) < 2**53).all()
    return np.append(numbers if exact else np.arange(len(distinct)), np.nan)[codes]
