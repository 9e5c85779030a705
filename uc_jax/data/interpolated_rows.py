"""Finds rows that lie on the line between two neighbours, as those of SMOTE and mixup do.

A row is flagged if it lies between two of its 16 neighbours, to within a tolerance for rounding of
at most 2% of the columns' deviations, while others lie off that line. Only columns with many values
count, and at least three must differ.

Independent rows in a plane lie six times as often within six times the tolerance. So straight
triples must be commoner than such near misses, in at least 10 of 256 rows. If the rows have groups,
one row of each is judged, and its two neighbours must not both be of its own group.

An experiment that varies a dose has rows in line too, but it measures their targets. So a numeric
target must look made up as well: it lies on the same line, or equals a neighbour's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uc_jax.data.sketches import LEAST_ROWS, LEAST_SHARE, NEIGHBOURS, Sketch, nearest
from uc_jax.data.targets import are_classes

_PROBES = 256
# The sample sizes tried. If a line holds many rows, only a small sample has neighbours off it.
_POOLS = 2**17, 1024, 128
# How far rounding may move a row off its line, as a share of the columns' deviations.
_TOLERANCES = 1e-6, 1e-5, 1e-4, 3e-4, 1e-3, 3e-3, 6e-3, 1e-2, 2e-2
# In those tolerances: how far off a near miss may be, and how far away a neighbour must be.
_NEAR_MISS, _LEAST_STEP = 6, 8
# In fewer columns, or in columns with fewer values, rows line up by themselves.
_LEAST_COLUMNS, _LEAST_LEVELS = 3, 32
# How far a made-up target may be off its line, in the targets' deviations.
_TARGET_TOLERANCE = 0.02
_MOST_COLUMNS, _MOST_TARGETS, _REFERENCE_ROWS = 64, 8, 1024


def is_interpolated(own: Sketch, others: Sequence[Sketch], y: Sequence[np.ndarray | None]) -> bool:
    """Tests whether rows lie on the line between two of their neighbours.

    Args:
        own: the rows to judge, without exact copies.
        others: further sets in which the neighbours may be.
        y: all the targets of `own` and of each other set, where they have any.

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
    pairs = [(x, z) for x, z in zip((own, *others), y, strict=True) if len(x.rows)]
    targets = [np.c_[z[x.rows]] for x, z in pairs if z is not None and not are_classes(z)]
    targets = targets if len(targets) == len(sets) else []
    return any(_on_lines(sets, size, reference[columns], targets) for size in sorted(sizes))


def _on_lines(
    sets: list[Sketch], size: int, reference: np.ndarray, targets: list[np.ndarray]
) -> bool:
    """The test within the first `size` rows of each set. `reference` holds sorted columns.

    `targets` has each set's numeric targets in the order of its sketch, or is empty.
    """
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
    counted = ~(is_own[:, :, None] & is_own[:, None])
    made_up = (
        _have_made_up_targets(steps, near, np.vstack([y[:size] for y in targets]))
        if targets
        else np.True_
    )
    return _has_straight_triples(steps * usable[..., None], counted, made_up)


def _have_made_up_targets(steps: np.ndarray, near: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row and two of its neighbours, whether its target is theirs or lies between them."""
    y = y[:, :_MOST_TARGETS]
    rises, lengths = y[near] - y[: len(near), None], np.linalg.norm(steps, axis=2, keepdims=True)
    # Whole numbers were rounded after the interpolation.
    slack = _TARGET_TOLERANCE * y.std(axis=0) + (y == np.rint(y)).all(axis=0)
    weighted, span = rises[:, :, None] * lengths[:, None], lengths[:, :, None] + lengths[:, None]
    in_line = (abs(weighted + weighted.swapaxes(1, 2)) <= slack * span).all(axis=3)
    is_copied = (rises == 0).all(axis=2)
    return in_line | is_copied[:, :, None] | is_copied[:, None]


def _has_straight_triples(steps: np.ndarray, counted: np.ndarray, made_up: Any) -> bool:
    """`steps` lead from each row to its neighbours, and have shape (rows, neighbours, columns).

    `counted` masks the pairs of neighbours to look at, and `made_up` those whose targets fit.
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
        pairs &= counted
        exact, nearly = (pairs & (heights <= (x * tolerance) ** 2) for x in (1, _NEAR_MISS))
        exact &= made_up
        many = exact.any(axis=(1, 2)).sum() >= max(LEAST_ROWS, LEAST_SHARE * len(steps))
        if many and 2 * exact.sum() >= nearly.sum():
            return True
    return False
