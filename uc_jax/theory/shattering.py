"""The growth function and VC dimension of a finite table of labels, by exhaustive search.

The functions run on the host and cannot be traced.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from uc_jax import _checks
from uc_jax._tracing import host_only

Table = NDArray[np.bool_]

# Limits on a search's worst-case cost, in table entries read. Each subset visited counts as at
# least `_VISIT` entries, for Python's overhead.
_MAX_GROWTH_WORK = 10**9
_MAX_SHATTER_WORK = 2 * 10**10
_VISIT = 1000


@host_only()
def growth_function(labellings: ArrayLike, n: int) -> int:
    r"""The growth function of a class, restricted to the points of a table.

    It is the largest number of distinct labellings of any :math:`n` of those points:

    .. math::
        \Pi(n) = \max_{x_1, \dots, x_n} |\{(h(x_1), \dots, h(x_n)) : h \in H\}|.

    This is a lower bound on the growth function over a larger domain.

    Args:
        labellings: Labels of shape `(hypotheses, points)`, as booleans, 0 and 1, or -1 and 1.
        n: Size of the subsets, from 0 to the number of points.

    Returns:
        The number of labellings.

    Raises:
        InputError: If the search could take more than 1e9 steps. `log_sauer` gives a bound instead.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 3.

    Examples:
        >>> growth_function([[0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 1, 1]], 2)
        3
    """
    table = _table(labellings)
    n = _checks.whole("n", n, 0, table.shape[1])
    table = _essential(table)[0]
    hypotheses, points = table.shape
    if n >= points:
        return hypotheses
    work = math.comb(points, n) * max(hypotheses * n, _VISIT)
    _within_reach(work, _MAX_GROWTH_WORK, f"every {n} of {points} points", "bound it by log_sauer")
    most = 1
    for subset in itertools.combinations(range(points), n) if n else ():
        most = max(most, len(distinct_rows(table[:, subset])))
        if most == min(hypotheses, 2**n):
            break
    return most


@host_only()
def shatters(labellings: ArrayLike, points: Sequence[int] | None = None) -> bool:
    """Tests whether a class shatters a set of points.

    A set of :math:`k` points is shattered if the class gives it all :math:`2^k` labellings.

    Args:
        labellings: Labels of shape `(hypotheses, points)`, as booleans, 0 and 1, or -1 and 1.
        points: Column indices of the set. The default is all columns.

    Returns:
        Whether the set is shattered. The empty set always is.

    Examples:
        >>> shatters([[0, 0], [0, 1], [1, 1]]), shatters([[0, 0], [0, 1], [1, 1]], [0])
        (False, True)
    """
    table = _table(labellings)
    if points is not None:
        last = table.shape[1] - 1
        table = table[:, [_checks.whole("each of points", point, 0, last) for point in points]]
    return not table.size or len(distinct_rows(table)) == 2 ** table.shape[1]


@host_only()
def vc_dimension(labellings: ArrayLike) -> int:
    """The VC dimension of a class, restricted to the points of a table.

    It is the largest :math:`k` such that some :math:`k` of those points get all :math:`2^k`
    labellings, and a lower bound on the VC dimension over a larger domain. `shattered_set` finds
    such points.

    Args:
        labellings: Labels of shape `(hypotheses, points)`, as booleans, 0 and 1, or -1 and 1.

    Returns:
        The dimension.

    Raises:
        InputError: If the search could take more than 2e10 steps. The message gives a lower and an
            upper bound on the dimension.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 3.

    Examples:
        >>> vc_dimension([[0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 1, 1]])
        1
    """
    return len(shattered_set(labellings))


@host_only()
def shattered_set(labellings: ArrayLike) -> tuple[int, ...]:
    """Finds a largest set of points that a class shatters, as a witness of its VC dimension.

    A set of :math:`k` points is shattered if the class gives it all :math:`2^k` labellings.

    Args:
        labellings: Labels of shape `(hypotheses, points)`, as booleans, 0 and 1, or -1 and 1.

    Returns:
        The column indices of the set, in increasing order.

    Raises:
        InputError: If ruling out a larger set could take more than 2e10 steps. The message gives a
            lower and an upper bound on the VC dimension.
    """
    table, columns = _essential(_table(labellings))
    hypotheses, points = table.shape
    most = min(points, hypotheses.bit_length() - 1)
    found = _greedy(table)
    while len(found) < most:
        size = len(found) + 1
        visits = math.comb(points, size - 1)
        _within_reach(
            math.comb(points, size) * hypotheses + 20 * visits * max(hypotheses, _VISIT),
            _MAX_SHATTER_WORK,
            f"every {size} of {points} points",
            f"the VC dimension is from {size - 1} to {most}, and empirical_rademacher "
            "estimates the complexity of a table of any size",
        )
        if (larger := _search(table, np.zeros(1, int), np.arange(points), size)) is None:
            break
        found = larger
    return tuple(sorted(columns[found].tolist()))


def distinct_rows(table: Table) -> NDArray[np.intp]:
    """The index of the first occurrence of each distinct row."""
    packed = np.ascontiguousarray(np.packbits(table, axis=1))
    return np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True)[1]


def _table(labellings: ArrayLike) -> Table:
    table = np.asarray(labellings)
    if table.ndim != 2 or not table.size:
        raise _checks.InputError(
            f"labellings must have shape (hypotheses, points), not {table.shape}"
        )
    if table.dtype == bool:
        return table
    positive = table == 1
    if not any((positive | (table == other)).all() for other in (0, -1)):
        raise _checks.InputError("labellings must be booleans, 0 and 1, or -1 and 1")
    return positive


def _essential(table: Table) -> tuple[Table, NDArray[np.intp]]:
    """Drops duplicate hypotheses, and points that are constant or copy or negate another.

    Returns the reduced table and its columns' original indices.
    """
    relative = table[distinct_rows(table)] ^ table[0]
    columns = np.sort(distinct_rows(relative.T))
    columns = columns[relative.any(axis=0)[columns]]
    return np.ascontiguousarray(relative[:, columns]), columns


def _within_reach(work: int, limit: int, what: str, advice: str) -> None:
    if work > limit:
        raise _checks.InputError(
            f"trying {what} may take about 1e{math.log10(work):.0f} steps, "
            f"past the limit of {limit:.0e}: {advice}"
        )


# The search represents a shattered set by the partition that it induces on the hypotheses. Rows
# with equal labels on the set form a contiguous group, and `starts` has each group's first index.


def _smallest_part(table: Table, starts: np.ndarray) -> np.ndarray:
    """For each point, the size of the smallest group after splitting every group by its label."""
    ones = np.add.reduceat(table, starts, axis=0, dtype=np.int32)
    sizes = np.diff(starts, append=len(table))[:, None]
    return np.minimum(ones, sizes - ones).min(axis=0)


def _split(labels: Table, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Splits every group by one more point's labels. Returns the new row order and starts."""
    ones = np.add.reduceat(labels, starts, dtype=int)
    sizes = np.concatenate([np.diff(starts, append=len(labels)) - ones, ones])
    return np.argsort(labels, kind="stable"), np.cumsum(sizes) - sizes


def _greedy(table: Table) -> list[int]:
    """A shattered set found greedily, which gives a lower bound on the VC dimension."""
    found: list[int] = []
    starts = np.zeros(1, int)
    while (parts := _smallest_part(table, starts)).any():
        found.append(int(parts.argmax()))
        order, starts = _split(table[:, found[-1]], starts)
        table = table[order]
    return found


def _search(table: Table, starts: np.ndarray, points: np.ndarray, more: int) -> list[int] | None:
    """Extends the shattered set by `more` points, by depth-first search, or returns None.

    `points` holds the original index of each of the table's columns.
    """
    usable = np.flatnonzero(_smallest_part(table, starts) >= 2 ** (more - 1))
    if more == 1:
        return [int(points[usable[0]])] if len(usable) else None
    table, points = table.take(usable, axis=1), points[usable]
    for index in range(len(points) - more + 1):
        order, groups = _split(table[:, index], starts)
        if rest := _search(table[order, index + 1 :], groups, points[index + 1 :], more - 1):
            return [int(points[index]), *rest]
    return None
