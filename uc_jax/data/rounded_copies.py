"""Finds rows that are the same but for rounding, as after a trip through text or float16."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse, spatial

from uc_jax.data.inputs import Inputs, parts

_DIRECTIONS = 8
# Distances that rounding may cause, relative to the columns' spreads, from the largest down.
_TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
# Fewer close rows than this may be chance, and could hardly move a certificate.
_LEAST_ROWS, _MOST_CHECKED = 10, 1000


def merge_rounded_copies(inputs: Sequence[Inputs], ids: np.ndarray) -> np.ndarray:
    """The `ids` of all the inputs' rows, with one id for rows that differ only by rounding.

    At least 10 rows must lie within a tolerance of another, which is at most 1% of the columns'
    spread. Independent rows in few dimensions do too, but then ten times as many, or more, lie
    within ten times the tolerance. Copies leave that range nearly empty.
    """
    _, first, distinct = np.unique(ids, return_index=True, return_inverse=True)
    points = _projected(inputs)[first]
    if len(points) < _LEAST_ROWS or not np.isfinite(points).all():
        return ids
    tree = spatial.KDTree(points, balanced_tree=False)
    # The wider search below costs more than linear time, and most data has no rows this close.
    near, _ = tree.query(points[tree.indices], k=[2], distance_upper_bound=1.01 * _TOLERANCES[0])
    if np.isfinite(near).sum() < _LEAST_ROWS:
        return ids
    distances, neighbours = tree.query(points, k=[2], distance_upper_bound=10 * _TOLERANCES[0])
    for tolerance in _TOLERANCES:
        close = np.flatnonzero(distances <= tolerance)
        if len(close) < max(_LEAST_ROWS, 2 / 3 * np.sum(distances <= 10 * tolerance)):
            continue
        some = close[:: -(-len(close) // _MOST_CHECKED)]
        pairs = spatial.KDTree(points[some]).count_neighbors(tree, [tolerance, 10 * tolerance])
        if pairs[1] - len(some) <= 1.5 * (pairs[0] - len(some)):
            links = np.ones(len(close)), (close, neighbours[close, 0])
            graph = sparse.coo_array(links, shape=(len(points),) * 2)
            return sparse.csgraph.connected_components(graph, directed=False)[1][distinct]
    return ids


def _projected(inputs: Sequence[Inputs]) -> np.ndarray:
    """Each row on a few random directions, in which a typical pair of rows is about 1 apart."""
    x = inputs[0]
    count = min(len(x), _MOST_CHECKED, max(2**22 // x[:1].size, 8))
    rows = x[np.linspace(0, len(x) - 1, count).astype(int)].reshape(count, -1).astype(float)
    with np.errstate(all="ignore"):
        # Quartiles, so that an outlier does not make all other rows look alike.
        low, centre, high = np.quantile(rows, [0.25, 0.5, 0.75], axis=0)
        spread = np.where(high > low, high - low, np.ptp(rows, axis=0))
        spread[spread == 0] = spread.max() or 1
        directions = np.random.default_rng(0).normal(size=(len(spread), _DIRECTIONS))
        directions /= spread[:, None] * np.sqrt(directions.size)
        batches = (batch.reshape(len(batch), -1) for x in inputs for batch in parts(x))
        return (
            np.concatenate([batch.astype(float) @ directions for batch in batches])
            - centre @ directions
        )
