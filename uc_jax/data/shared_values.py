"""Finds rows that hold another row's values in another position or order.

Flipped, turned or shifted images do, and so do overlapping windows of one series. Runs of 3 to 8
values along each axis are hashed, the same forwards and backwards, and so are each row's sorted
values. A row is flagged if, along each axis, a quarter of its runs occur elsewhere in another row.

Coarse data matches by chance, but then it matches as often with one value moved to its next level.
So flagged rows must be four times as common as in that control, and be at least 10 rows and 2%.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from uc_jax.data.inputs import row_chunks
from uc_jax.data.sketches import EXCESS, LEAST_ROWS, LEAST_SHARE, Sketch, float_rows
from uc_jax.data.units import count_units

_SAMPLED_ENTRIES, _LEAST_SAMPLED, _MOST_SAMPLED = 2**19, 128, 4096
# Only the middle of a large image or a long vector is read.
_LONGEST_SIDE, _LONGEST_VECTOR = 40, 4096
# Whole numbers in a vector may be tokens, whose short runs recur in independent texts.
_SHORTEST_RUN, _LONGEST_RUN, _RUN_OF_TOKENS = 3, 8, 32
# A value that fills a larger share of the entries, as a one-hot column's does, is ignored.
_COMMON = 1 / 16
# About this many runs along each axis are kept from a wide row.
_RUNS_PER_ROW = 24
# A row is flagged if this share of its runs occur elsewhere.
_SHARE = 1 / 4
_WEIGHTS = np.random.PCG64(0).random_raw(_RUN_OF_TOKENS).astype(np.uint32) | 1


class _Hashed(NamedTuple):
    """The `hashes` of groups of values, each with its row and its place in that row."""

    hashes: np.ndarray
    rows: np.ndarray
    places: np.ndarray


def shares_values(own: Sketch, others: Sequence[Sketch] = ()) -> bool:
    """Tests whether rows hold another row's rare values, in another place or order.

    Args:
        own: the rows to judge, without exact copies. Of each group, one is taken.
        others: further sets in which that other row may be.

    Returns:
        True if many rows of a sample do, and far more than in the control.
    """
    shape, sets = own.x.shape[1:], [x.units() for x in (own, *others) if len(x.rows)]
    longest = _LONGEST_VECTOR if sum(side > 4 for side in shape) < 2 else _LONGEST_SIDE
    middle = [slice(max(side - longest, 0) // 2, (side + longest) // 2) for side in shape]
    width, total = (
        math.prod(min(side, longest) for side in shape),
        sum(count_units(len(x.x), x.groups) for x in sets),
    )
    # A sample of c√n of n rows holds about c² pairs of a row and one that was made from it.
    count = max(_SAMPLED_ENTRIES // width, 6 * math.isqrt(total), _LEAST_SAMPLED)
    count = min(count, _MOST_SAMPLED)
    if (judged := min(count, len(own.units().rows))) < LEAST_ROWS:
        return False
    chunks = (float_rows(x.x, rows) for x in sets for rows in row_chunks(x.x, x.rows[:count]))
    values = np.concatenate([chunk[:, *middle].copy() for chunk in chunks])
    least = max(LEAST_ROWS, LEAST_SHARE * judged * len(values) / total)

    codes, levels = pd.factorize(values.ravel(), sort=True)
    codes = codes.reshape(values.shape)
    rare = (np.bincount(codes.ravel()) <= _COMMON * codes.size)[codes]
    are_tokens = len(shape) == 1 and bool((levels == np.rint(levels)).all())
    codes = codes.astype(np.uint32)
    # A sequence of embeddings shares values along one axis, and a shifted image along each.
    for families in _runs(codes, rare, are_tokens), [_multisets(codes, are_tokens)]:
        families = [marks for marks in families if len(marks[0].hashes)]
        if not families:
            continue
        found, by_chance = (mask[:judged].sum() for mask in _flagged(families, len(codes)))
        if found >= max(least, EXCESS * (by_chance + 1)):
            return True
    return False


def _runs(codes: np.ndarray, rare: np.ndarray, are_tokens: bool) -> Iterator[list[_Hashed]]:
    """For each long axis: runs of mostly rare values, and the same with the middle value moved."""
    cells: np.ndarray = np.arange(codes[0].size).reshape(codes.shape[1:])
    # Runs are subsampled by their hashes, so that equal runs are kept in every row or in none.
    kept = np.uint32(2**32 // max(cells.size // _RUNS_PER_ROW, 1) - 1)
    for axis, side in enumerate(cells.shape):
        length = min(max(side // 2, _SHORTEST_RUN), _LONGEST_RUN)
        length = _RUN_OF_TOKENS if are_tokens else length
        if side < length + 2:
            continue
        changes = rare & (np.diff(codes, axis=axis + 1, prepend=np.uint32(0)) != 0)
        runs, informative = (
            sliding_window_view(x, length, axis + 1) for x in (codes, changes.view("u1"))
        )
        is_informative = sum(informative[..., i] for i in range(1, length)) >= math.ceil(
            0.7 * (length - 1)
        )
        orders = _WEIGHTS[:length], _WEIGHTS[:length][::-1]
        sums = [sum(runs[..., i] * w for i, w in enumerate(weights)) for weights in orders]
        marks = []
        for move in 0, 1:
            # The smaller of the two directions' hashes does not change when a run is flipped.
            both = (x + np.uint32(move) * w[length // 2] for x, w in zip(sums, orders, strict=True))
            hashes = np.minimum(*both) * _WEIGHTS[0]
            rows, *start = where = np.nonzero((hashes <= kept) & is_informative)
            marks.append(_Hashed(hashes[where], rows, cells[*start] * cells.ndim + axis))
        yield marks


def _multisets(codes: np.ndarray, are_tokens: bool) -> list[_Hashed]:
    """Hashes each row's sorted values, and the same with one moved. `places` hash their order."""
    codes = codes.reshape(len(codes), -1)
    ordered, weights = np.sort(codes), np.random.PCG64(1).random_raw(codes.shape[1])
    distinct = 1 + (ordered[:, 1:] != ordered[:, :-1]).sum(axis=1)
    rows = np.flatnonzero(distinct >= (_RUN_OF_TOKENS if are_tokens else _LONGEST_RUN))
    hashes, places = (ordered @ weights)[rows], (codes @ weights)[rows]
    return [_Hashed(x, rows, places) for x in (hashes, hashes + weights[-1])]


def _flagged(families: Sequence[list[_Hashed]], count: int) -> Iterator[np.ndarray]:
    """Yields a mask of the flagged rows among `count`, and then that of the control.

    A row is flagged if enough of its hashes of each family are in other rows and places.
    """
    exact, moved = zip(*families, strict=True)
    every, *where = map(np.concatenate, zip(*exact, strict=True))
    order = np.argsort(every)
    hashes, starts, sizes = np.unique(every[order], return_index=True, return_counts=True)
    # The least and the greatest row, and place, in which each hash occurs.
    ranges = [[x.reduceat(z[order], starts) for x in (np.minimum, np.maximum)] for z in where]
    # Near misses are rarer than matches even by chance, so the control needs a smaller share.
    for searched, share in (exact, _SHARE), (moved, _SHARE / EXCESS):
        some, enough = np.zeros(count, bool), np.ones(count, bool)
        for asked in searched:
            group = np.minimum(np.searchsorted(hashes, asked.hashes), len(hashes) - 1)
            # A run that most rows have, such as a border, is no evidence.
            shared = (hashes[group] == asked.hashes) & (sizes[group] <= count / 2)
            for own, (low, high) in zip(asked[1:], ranges, strict=True):
                shared &= (low[group] != own) | (high[group] != own)
            hits, held = (np.bincount(x, minlength=count) for x in (asked.rows[shared], asked.rows))
            some, enough = some | (hits > 0), enough & (hits >= share * held)
        yield some & enough
