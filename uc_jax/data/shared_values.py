"""Finds rows that hold another row's values in another place or order.

Flipped, turned or shifted images do, and so do overlapping windows of one series. Coarse data does
by chance, but then it matches as often when one value is moved to its next level.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from uc_jax.data.sketches import EXCESS, LEAST_ROWS, LEAST_SHARE, Sketch, read_rows

_SAMPLED_ENTRIES, _LEAST_SAMPLED, _MOST_SAMPLED = 2**19, 128, 4096
# Only the middle of a large image or a long vector is read.
_LONGEST_SIDE, _LONGEST_VECTOR = 40, 4096
# Whole numbers in a vector may be tokens, whose short runs recur in independent texts.
_SHORTEST_RUN, _LONGEST_RUN, _RUN_OF_TOKENS = 3, 8, 32
# A value that fills a larger share of the entries, as a one-hot column's does, says nothing.
_COMMON = 1 / 16
# About so many runs along each axis are kept from a wide row.
_RUNS_PER_ROW = 24
# A row has the sign if this share of its runs stand elsewhere.
_SHARE = 1 / 4
_WEIGHTS = np.random.PCG64(0).random_raw(_RUN_OF_TOKENS).astype(np.uint32) | 1


class _Marks(NamedTuple):
    """The `hashes` of groups of values, each with the row and the place where it stands."""

    hashes: np.ndarray
    rows: np.ndarray
    places: np.ndarray


def shares_values(own: Sketch, others: Sequence[Sketch] = ()) -> bool:
    """Tests whether rows hold another row's rare values, in another place or order.

    Args:
        own: the rows to judge, without exact copies.
        others: further sets in which that other row may be.

    Returns:
        True if many rows of a sample do, and far more than nearly do.
    """
    shape, sets = own.x.shape[1:], [x for x in (own, *others) if len(x.rows)]
    longest = _LONGEST_VECTOR if sum(side > 4 for side in shape) < 2 else _LONGEST_SIDE
    middle = [slice(max(side - longest, 0) // 2, (side + longest) // 2) for side in shape]
    width, total = math.prod(min(side, longest) for side in shape), sum(len(x.x) for x in sets)
    # Among c√n of n rows, about c² meet the row that they were made from.
    count = max(_SAMPLED_ENTRIES // width, 6 * math.isqrt(total), _LEAST_SAMPLED)
    count = min(count, _MOST_SAMPLED)
    if (judged := min(count, len(own.rows))) < LEAST_ROWS:
        return False
    batches = ((x.x, rows) for x in sets for rows in _batches(x.rows[:count], math.prod(shape)))
    values = np.concatenate([read_rows(*batch)[:, *middle].copy() for batch in batches])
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
        table = _Marks(*map(np.concatenate, zip(*(x for x, _ in families), strict=True)))
        exact, moved = zip(*families, strict=True)
        found = _sharing(exact, table, len(codes), _SHARE)[:judged].sum()
        # Near misses are rarer than matches even by chance, so fewer of them are asked for.
        by_chance = _sharing(moved, table, len(codes), _SHARE / EXCESS)[:judged].sum()
        if found >= max(least, EXCESS * (by_chance + 1)):
            return True
    return False


def _batches(rows: np.ndarray, width: int) -> Iterator[np.ndarray]:
    size = max(2**22 // width, 1)
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _runs(codes: np.ndarray, rare: np.ndarray, are_tokens: bool) -> Iterator[list[_Marks]]:
    """For each long axis: runs of mostly rare values, and the same with the middle value moved."""
    cells: np.ndarray = np.arange(codes[0].size).reshape(codes.shape[1:])
    # A choice by hash keeps the same runs in every row.
    kept = np.uint32(2**32 // max(cells.size // _RUNS_PER_ROW, 1) - 1)
    for axis, side in enumerate(cells.shape):
        length = min(max(side // 2, _SHORTEST_RUN), _LONGEST_RUN)
        length = _RUN_OF_TOKENS if are_tokens else length
        if side < length + 2:
            continue
        changes = rare & (np.diff(codes, axis=axis + 1, prepend=np.uint32(0)) != 0)
        runs, telling = (
            sliding_window_view(x, length, axis + 1) for x in (codes, changes.view("u1"))
        )
        is_telling = sum(telling[..., i] for i in range(1, length)) >= math.ceil(0.7 * (length - 1))
        orders = _WEIGHTS[:length], _WEIGHTS[:length][::-1]
        sums = [sum(runs[..., i] * w for i, w in enumerate(weights)) for weights in orders]
        marks = []
        for move in 0, 1:
            # The lesser of the two directions is the same for a flipped run.
            both = (x + np.uint32(move) * w[length // 2] for x, w in zip(sums, orders, strict=True))
            hashes = np.minimum(*both) * _WEIGHTS[0]
            rows, *start = where = np.nonzero((hashes <= kept) & is_telling)
            marks.append(_Marks(hashes[where], rows, cells[*start] * cells.ndim + axis))
        yield marks


def _multisets(codes: np.ndarray, are_tokens: bool) -> list[_Marks]:
    """Each varied row's sorted values, and the same with one moved. Its order is its place."""
    codes = codes.reshape(len(codes), -1)
    ordered, weights = np.sort(codes), np.random.PCG64(1).random_raw(codes.shape[1])
    distinct = 1 + (ordered[:, 1:] != ordered[:, :-1]).sum(axis=1)
    rows = np.flatnonzero(distinct >= (_RUN_OF_TOKENS if are_tokens else _LONGEST_RUN))
    hashes, places = (ordered @ weights)[rows], (codes @ weights)[rows]
    return [_Marks(x, rows, places) for x in (hashes, hashes + weights[-1])]


def _sharing(families: Sequence[_Marks], table: _Marks, count: int, share: float) -> np.ndarray:
    """Whether this share of a row's marks, of each family, stand in other rows and places."""
    order = np.argsort(table.hashes)
    hashes, starts, sizes = np.unique(table.hashes[order], return_index=True, return_counts=True)
    ends = [[x.reduceat(z[order], starts) for x in (np.minimum, np.maximum)] for z in table[1:]]
    some, enough = np.zeros(count, bool), np.ones(count, bool)
    for asked in families:
        group = np.minimum(np.searchsorted(hashes, asked.hashes), len(hashes) - 1)
        # What most rows have is part of the data's form.
        shared = (hashes[group] == asked.hashes) & (sizes[group] <= count / 2)
        for own, (low, high) in zip(asked[1:], ends, strict=True):
            shared &= (low[group] != own) | (high[group] != own)
        hits, marks = (np.bincount(x, minlength=count) for x in (asked.rows[shared], asked.rows))
        some, enough = some | (hits > 0), enough & (hits >= share * marks)
    return some & enough
