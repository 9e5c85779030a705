"""Counts the pairs of networks on which two columns agree, with no matrix of all pairs."""

import math

import numpy as np
from scipy import sparse


def dominated_sums(first: np.ndarray, second: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each point, the sum of the rows of `values` at the points that are lower in both keys.

    Each key's order is cut into blocks. Pairs in two different blocks of both orders come from a
    table of running sums, and those that share a block from small products.
    """
    count, index = len(first), np.arange(len(first))
    # Ties are broken in opposite ways, so that no tied pair is lower in both orders.
    orders = np.lexsort([index, -second, first]), np.lexsort([-index, -first, second])
    size = max(math.isqrt(count), 1)
    ranks = np.empty((2, count), np.int32)
    ranks[0, orders[0]] = ranks[1, orders[1]] = index
    blocks, side = ranks // size, -(-count // size) + 1
    table = by_group((blocks[0] + 1) * side + blocks[1] + 1, side**2, values)
    table = table.reshape(side, side, -1)
    for view in table, table.swapaxes(0, 1):
        for row in range(1, side):
            view[row] += view[row - 1]
    sums, earlier = table[blocks[0], blocks[1]], np.tri(size, k=-1, dtype=bool)
    for start in range(0, count, size):
        for order, key in (orders[0], ranks[1]), (orders[1], blocks[0]):
            rows = order[start : start + size]
            lower = (key[rows] < key[rows, None]) & earlier[: len(rows), : len(rows)]
            sums[rows] += lower.astype(values.dtype) @ values[rows]
    return sums


def lower_sums(key: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each point, the sum of the rows of `values` at the points with a lower key."""
    distinct, ranks = np.unique(key, return_inverse=True)
    return np.cumsum(by_group(ranks + 1, len(distinct) + 1, values), axis=0)[ranks]


def by_group(group: np.ndarray, count: int, values: np.ndarray) -> np.ndarray:
    """The sum of the rows of `values` in each of `count` groups."""
    entries = np.ones(len(group), values.dtype), group, np.arange(len(group) + 1)
    return sparse.csc_array(entries, (count, len(group))) @ values
