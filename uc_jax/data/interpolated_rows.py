"""Finds rows that lie on the line between two neighbours, as those of SMOTE and mixup do.

A row is flagged if it lies between two of its 16 neighbours, to within a tolerance for rounding of
at most 2% of the columns' deviations, while others lie off that line. Only columns with many values
count, and at least three must differ.

Independent rows in a plane lie six times as often within six times the tolerance. So straight
triples must be commoner than such near misses, in at least 10 of 256 rows. If the rows have groups,
one row of each is judged, and its two neighbours must not both be of its own group.
"""

from collections.abc import Sequence

import numpy as np

from uc_jax.data.sketches import LEAST_ROWS, LEAST_SHARE, NEIGHBOURS, Sketch, nearest

_PROBES = 256
# The sample sizes tried. If a line holds many rows, only a small sample has neighbours off it.
_POOLS = 2**17, 1024, 128
# How far rounding may move a row off its line, as a share of the columns' deviations.
_TOLERANCES = 1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 6e-3, 1e-2, 2e-2
# In those tolerances: how far off a near miss may be, and how far away a neighbour must be.
_NEAR_MISS, _LEAST_STEP = 6, 8
# In fewer columns, or in columns with fewer values, rows line up by themselves.
_LEAST_COLUMNS, _LEAST_LEVELS = 3, 32
_MOST_COLUMNS, _REFERENCE_ROWS = 64, 1024


def is_interpolated(own: Sketch, others: Sequence[Sketch] = ()) -> bool:
    """Tests whether rows lie on the line between two of their neighbours.

    Args:
        own: the rows to judge, without exact copies.
        others: further sets in which the neighbours may be.

    Returns:
        True if many rows of a sample do, and more often than they nearly do.
    """
    sets = [x for x in (own, *others) if len(x.rows)]
    if len(own.rows) < LEAST_ROWS or sum(len(x.rows) for x in sets) <= 2 * NEIGHBOURS:
        return False
    reference = np.sort(np.concatenate([x.values(slice(_REFERENCE_ROWS)) for x in sets]).T)
    levels = 1 + (reference[:, 1:] != reference[:, :-1]).sum(axis=1)
    # SMOTE rounds an integer column, and picks a category by vote.
    real = (levels >= _LEAST_LEVELS) & (reference != np.rint(reference)).any(axis=1)
    real |= levels > reference.shape[1] / 2
    columns = np.argsort(-levels * real, kind="stable")[: min(real.sum(), _MOST_COLUMNS)]
    if len(columns) < _LEAST_COLUMNS:
        return False
    sets = [x._replace(columns=x.columns[columns], spread=x.spread[columns]) for x in sets]
    sizes = {min(size, max(len(x.rows) for x in sets)) for size in _POOLS}
    return any(_on_lines(sets, size, reference[columns]) for size in sorted(sizes))


def _on_lines(sets: list[Sketch], size: int, reference: np.ndarray) -> bool:
    """The test within the first `size` rows of each set. `reference` holds sorted columns."""
    pools = [x.points[:size] for x in sets]
    probes = sets[0].values(slice(min(size, _PROBES, len(sets[0].units().rows)))).astype(float)
    near = nearest(pools[0][: len(probes)], np.concatenate(pools), NEIGHBOURS + 1)
    steps, start = np.empty((*near.shape, probes.shape[1])), 0
    for x, pool in zip(sets, pools, strict=True):
        if (within := (start <= near) & (near < (end := start + len(pool)))).any():
            steps[within] = x.values(near[within] - start)
        start = end
    steps = (steps - probes[:, None]) / sets[0].spread

    # Rounded measurements lie on a grid, where rows line up by chance. So only rare values count.
    counts = (
        np.searchsorted(column, x, "right") - np.searchsorted(column, x)
        for column, x in zip(reference, probes.T, strict=True)
    )
    rare = np.stack([count <= 1 + reference.shape[1] // 256 for count in counts], axis=1)
    usable = ((steps != 0) & rare[:, None]).sum(axis=2) >= _LEAST_COLUMNS
    is_own = np.zeros(near.shape, bool)
    if (groups := sets[0].groups) is not None:
        ids = np.append(groups[sets[0].rows[:size]], -1)
        is_own = ids[near.clip(max=len(ids) - 1)] == ids[: len(probes), None]
    return _has_straight_triples(steps * usable[..., None], is_own)


def _has_straight_triples(steps: np.ndarray, is_own: np.ndarray) -> bool:
    """`steps` lead from each row to its neighbours, and have shape (rows, neighbours, columns).

    `is_own` marks the neighbours of the row's own group.
    """
    products = steps @ steps.transpose(0, 2, 1) / steps.shape[2]
    squares = np.einsum("ijj->ij", products)
    both, span = squares[:, :, None] * squares[:, None], squares[:, :, None] + squares[:, None]
    # A row's squared distance from the line through two neighbours on its opposite sides.
    heights = np.full(products.shape, np.inf)
    np.divide(both - products**2, span - 2 * products, out=heights, where=products < 0)
    aside = products**2 < 0.8 * both
    for tolerance in _TOLERANCES:
        far = squares >= (_LEAST_STEP * tolerance) ** 2
        pairs = far[:, :, None] & far[:, None]
        # On a smooth curve every neighbour is nearly in line.
        pairs &= (aside & pairs).sum(axis=2, keepdims=True) >= NEIGHBOURS // 4
        pairs &= ~(is_own[:, :, None] & is_own[:, None])
        exact, nearly = (pairs & (heights <= (x * tolerance) ** 2) for x in (1, _NEAR_MISS))
        many = exact.any(axis=(1, 2)).sum() >= max(LEAST_ROWS, LEAST_SHARE * len(steps))
        if many and 2 * exact.sum() >= nearly.sum():
            return True
    return False
