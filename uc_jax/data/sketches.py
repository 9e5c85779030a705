"""Random projections of a set of inputs, on which the guards find neighbours in linear time.

A sketch holds at most 131,072 rows, and uses at most 4096 columns. It is computed with NumPy: on a
CPU, compiling the same products would take longer than computing them.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uc_jax.data.inputs import Inputs, row_chunks
from uc_jax.data.units import one_row_each

NEIGHBOURS = 16
# Fewer dependent rows, or a smaller share of them, could hardly move a certificate.
LEAST_ROWS, LEAST_SHARE = 10, 0.02
# A pattern counts as dependence if it is this many times as common as in its control.
EXCESS = 4
_MOST_ROWS, _LEAST_ROWS, _MOST_COLUMNS, _LEAST_DIRECTIONS = 2**17, 256, 4096, 32
# How many entries are read from a set, and held in a sketch.
_READ_ENTRIES, _SKETCH_ENTRIES = 2**28, 2**16
_SCALING_ROWS, _BLOCKS = 512, 128
# In standard deviations. An outlier's square must fit float32.
_FARTHEST, _FAR_CENTRE = 1e9, 10


class Sketch(NamedTuple):
    """Some of a set's rows, with standardised columns, projected on a few random directions.

    Attributes:
        x: the whole set.
        rows: the indices of the sketched rows, in random order. With groups, one of each is first.
        points: their projections, of shape (rows, directions).
        columns: the entries of a flattened row that are used: all, or a random choice of them.
        spread: those columns' standard deviations.
        fill: what stands for a missing cell: its column's mean, in the shape of a row.
        groups: the group of each row of the whole set, or None.
    """

    x: Inputs
    rows: np.ndarray
    points: np.ndarray
    columns: np.ndarray
    spread: np.ndarray
    fill: np.ndarray | float
    groups: np.ndarray | None

    def values(self, places: slice | np.ndarray) -> np.ndarray:
        """The `columns` of the rows at these places in the sketch, as they are stored."""
        return _columns_of(self.x, self.rows[places], self.columns, self.fill)

    def without(self, left_out: np.ndarray) -> "Sketch":
        """The sketch of the other rows. `left_out` is a mask over the whole set."""
        kept = ~left_out[self.rows]
        return self._replace(rows=self.rows[kept], points=self.points[kept])

    def units(self) -> "Sketch":
        """The sketch with one row of each group, if there are groups."""
        if self.groups is None:
            return self
        kept = ~pd.Index(self.groups[self.rows]).duplicated()
        return self._replace(rows=self.rows[kept], points=self.points[kept])

    def distinct(self) -> "Sketch":
        """The sketch with one row for each different point."""
        whole_rows = np.ascontiguousarray(self.points).view(f"V{4 * self.points.shape[1]}")
        kept = np.sort(np.unique(whole_rows, return_index=True)[1])
        return self._replace(rows=self.rows[kept], points=self.points[kept])


def sketch(
    sets: Sequence[Inputs],
    groups: Sequence[np.ndarray | None] = (),
    *,
    standardise_each: bool = False,
) -> list[Sketch]:
    """Sketches sets of inputs of one shape, with the same columns and directions.

    Args:
        sets: the inputs. The first decides the number of directions.
        groups: for each set, its rows' groups or None. By default no set has any.
        standardise_each: whether each set gets its own means and deviations, and not the pooled.

    Returns:
        A sketch of each set. Equal sets give equal sketches.
    """
    generator, width = np.random.default_rng(0), math.prod(sets[0].shape[1:])
    columns = np.sort(generator.choice(width, min(width, _MOST_COLUMNS), replace=False))
    most = int(np.clip(_READ_ENTRIES // width, _LEAST_ROWS, _MOST_ROWS))
    orders = [generator.choice(len(x), min(len(x), most), replace=False) for x in sets]
    groups = groups or [None] * len(sets)
    for index, ids in enumerate(groups):
        if ids is not None:
            # A sample of rows would favour the large groups, and more so in a larger set.
            first = generator.permutation(one_row_each(ids))
            orders[index] = pd.unique(np.append(first, orders[index]))[:most]
    count = max(_SKETCH_ENTRIES // len(orders[0]), _LEAST_DIRECTIONS)
    directions = None
    if len(columns) > 2 * count:
        directions = generator.standard_normal((len(columns), count), np.float32)
    scaling_rows = [
        _columns_of(x, rows[:_SCALING_ROWS], columns, np.nan)
        for x, rows in zip(sets, orders, strict=True)
    ]

    def sketched(x: Inputs, rows: np.ndarray, own: np.ndarray, ids: np.ndarray | None) -> Sketch:
        values = own if standardise_each else np.concatenate(scaling_rows)
        fill: np.ndarray | float = 0.0
        if (gaps := np.isnan(values)).any():
            means = np.nansum(values, axis=0, dtype=float) / (~gaps).sum(axis=0).clip(min=1)
            values, fill = np.where(gaps, means, values), np.zeros(x.shape[1:])
            np.put(fill, columns, means)
        centre, spread = moments(values)
        points = np.empty((len(rows), len(columns) if directions is None else count), np.float32)
        # The standardisation is folded into the product, unless that would lose precision.
        folds = directions is not None and (abs(centre) < _FAR_CENTRE * spread).all()
        with np.errstate(all="ignore"):
            scaled = np.float32(directions / spread[:, None]) if folds else None
            for places in row_chunks(x, np.argsort(rows)):
                batch = _columns_of(x, rows[places], columns, fill)
                if scaled is not None:
                    points[places] = batch @ scaled - centre @ scaled
                else:
                    batch = standardised(batch, centre, spread)
                    points[places] = batch if directions is None else batch @ directions
        np.clip(np.nan_to_num(points, copy=False), -_FARTHEST, _FARTHEST, out=points)
        return Sketch(x, rows, points, columns, spread, fill, ids)

    return list(map(sketched, sets, orders, scaling_rows, groups))


def moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and standard deviation. A constant column gets the largest deviation."""
    spread = values.std(axis=0, dtype=float)
    return values.mean(axis=0, dtype=float), np.where(spread > 0, spread, spread.max() or 1)


def standardised(values: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """(values - centre)/spread in float32, with outliers brought within its range."""
    with np.errstate(all="ignore"):
        found = values - centre.astype(values.dtype)
        found /= np.maximum(spread, np.finfo(values.dtype).tiny).astype(values.dtype)
    return np.clip(found, -_FARTHEST, _FARTHEST, out=found).astype(np.float32, copy=False)


def nearest(probes: np.ndarray, pool: np.ndarray, count: int) -> np.ndarray:
    """The indices of each probe's nearest point in the pool, and of `count - 1` that are near.

    A large pool is cut into blocks, of which each gives one candidate. They come in no order.
    """
    # For a probe p, |q|²/2 - p·q orders the points q by distance, and is one matrix product.
    pool = np.c_[-pool, np.einsum("ij,ij->i", pool, pool) / 2]
    probes = np.pad(probes, [(0, 0), (0, 1)], constant_values=1)
    if len(pool) <= 8 * _BLOCKS:
        return np.argpartition(probes @ pool.T, count - 1)[:, :count]
    best, scores = (np.empty((len(probes), _BLOCKS), dtype) for dtype in (int, np.float32))
    ends, each = np.linspace(0, len(pool), _BLOCKS + 1).astype(int), np.arange(len(probes))
    for block, (start, end) in enumerate(itertools.pairwise(ends)):
        found = probes @ pool[start:end].T
        places = found.argmin(axis=1)
        best[:, block], scores[:, block] = start + places, found[each, places]
    return np.take_along_axis(best, np.argpartition(scores, count - 1)[:, :count], 1)


def nearest_outside(probes: np.ndarray, groups: np.ndarray | None, pool: Sketch) -> np.ndarray:
    """Each probe's distance from the nearest row of the `pool` that is not of its group."""
    assert pool.groups is not None
    found, halves = [], np.einsum("ij,ij->i", pool.points, pool.points) / 2
    for part in np.array_split(np.arange(len(probes)), 1 + len(probes) * len(halves) // 2**22):
        scores = halves - probes[part] @ pool.points.T
        if groups is not None:
            scores[groups[part, None] == pool.groups[pool.rows]] = np.inf
        found.append(np.linalg.norm(pool.points[scores.argmin(axis=1)] - probes[part], axis=1))
    return np.concatenate(found)


def float_rows(x: Inputs, rows: np.ndarray, fill: Any = 0.0) -> np.ndarray:
    """`x[rows]` as floats, with `fill` for a NaN."""
    # An HDF5 array takes each index once, and in ascending order.
    distinct, places = np.unique(rows, return_inverse=True)
    is_run = distinct[-1] - distinct[0] + 1 == len(distinct)
    found = x[distinct[0] : distinct[-1] + 1] if is_run else x[distinct]
    found = found.astype(float if found.dtype.itemsize > 4 else np.float32, copy=False)
    if not np.isfinite(found).all():
        # An infinity is refused elsewhere, with the number of its row.
        found = np.nan_to_num(found, nan=fill, posinf=0, neginf=0)
    return found if np.array_equal(distinct, rows) else found[places]


def _columns_of(x: Inputs, rows: np.ndarray, columns: np.ndarray, fill: Any) -> np.ndarray:
    width = math.prod(x.shape[1:])
    if width == len(columns):
        return float_rows(x, rows, fill).reshape(len(rows), width)
    chunks = (float_rows(x, chunk, fill).reshape(-1, width) for chunk in row_chunks(x, rows))
    return np.concatenate([chunk[:, columns] for chunk in chunks])
