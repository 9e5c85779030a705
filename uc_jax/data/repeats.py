"""Finds duplicate rows, which could break a certificate's assumption of i.i.d. points.

A *twin* is a row whose input the predictor or its prior was also trained on. It takes the loss's
upper limit. A *copy* repeats an earlier row's input and, if the targets are classes, its label. The
i.i.d. sample may be the rows with the copies or those without, so the certificate is the larger of
the two. Where rows come in groups, a whole group is a twin or a copy. docs/guards.md has the
argument.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import sparse, spatial

from uc_jax.data.inputs import Inputs, as_inputs, parts

NATURAL_REPEATS_HELP = (
    "Declares that repeated rows, and repeated runs of values, are independent draws that happen "
    "to be equal, as in discrete data. Without it, duplicates add nothing to a certificate, and a "
    "held-out row that was also trained on counts as an error."
)
LIFT = "--natural_repeats vouches that equal rows are independent draws"
_DIRECTIONS = 8
# Distances that rounding may cause, relative to the columns' spreads, from the largest down.
_TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
# Fewer close rows than this may be chance, and could hardly move a certificate.
_LEAST_ROWS, _MOST_CHECKED = 10, 1000


class Repeats(NamedTuple):
    """The duplicates among the points that a certificate is computed on.

    Attributes:
        twins: boolean, of shape (points,): the input also occurs in data that was trained on.
        copies: boolean, of shape (points,): it repeats an earlier point.
        groups: each point's group, numbered from 0, or None if the points are independent. The
            first two are then true of all of a group's points, or of none.
    """

    twins: np.ndarray
    copies: np.ndarray
    groups: np.ndarray | None = None

    @property
    def units(self) -> int:
        """The least n of a sample: the points, or the groups, that are not copies."""
        return self.count(~self.copies)

    def count(self, rows: np.ndarray) -> int:
        """How many independent units these points are, given by index or as a mask."""
        return len(self.copies[rows] if self.groups is None else np.unique(self.groups[rows]))

    def samples(self) -> list[np.ndarray]:
        """Indices of each candidate i.i.d. sample: all points, and, if any, all but the copies."""
        every = np.arange(len(self.copies))
        return [every, every[~self.copies]] if self.copies.any() else [every]

    def unit_losses(
        self, losses: np.ndarray, upper: float, where: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """For each of `samples()`, each unit's loss in float64: a point's, or a group's mean.

        Args:
            losses: each point's.
            upper: the loss's limit, which twins take.
            where: a mask of the points to count, such as a class's. A group with none is left out.
        """
        counted, found = np.where(self.twins, upper, np.asarray(losses, np.float64)), []
        for sample in self.samples():
            rows = sample if where is None else sample[where[sample]]
            units = counted[rows]
            if self.groups is not None:
                sizes = np.bincount(self.groups[rows])
                totals = np.bincount(self.groups[rows], units)
                units = np.minimum(totals[sizes > 0] / sizes[sizes > 0], upper)
            found.append(units)
        return found

    def largest(self, limit: Callable[[int, int], Any], wrong: np.ndarray) -> float:
        """The largest bound `limit(errors, n)` over `samples()`.

        `wrong` is the mask of misclassified points. Twins count as errors too.
        """
        errors = wrong | self.twins
        return max(float(limit(int(errors[rows].sum()), len(rows))) for rows in self.samples())

    def note(self, points: str, seen: str = "a training point", counted_as: str = "errors") -> str:
        """A sentence for the user on the duplicates found, or an empty string if there are none."""
        total, done = f"of the {self.count(np.ones_like(self.twins)):,}", []
        if self.groups is None:
            total, twin, copy = f"{total} {points}", f"equal {seen}", "are copies of others"
        else:
            total = f"{total} groups of {points}"
            twin, copy = f"share an id or a row with {seen}", "share a row with an earlier group"
        if twins := self.count(self.twins):
            done.append(f"{twins:,} {total} {twin}, and count as {counted_as}")
        if copies := self.count(self.copies):
            larger = "the figure is the larger of those with and without them"
            done.append(f"{copies:,} {total} {copy}, so {larger}")
        return "; ".join([*done, LIFT]) if done else ""


def row_ids(*arrays: Any, natural_repeats: bool = False) -> list[np.ndarray]:
    """Hashes each row of each array to an integer, so that equal rows get equal ids.

    Rows are compared in the coarsest floating-point dtype among the arrays, so a duplicate stored
    in another dtype is found too, and so is one that was rounded, as by a trip through text or
    float16. With `natural_repeats`, every row gets a distinct id.
    """
    inputs = [as_inputs("x", x) for x in arrays]
    ends = np.cumsum([len(x) for x in inputs])
    if natural_repeats:
        return np.split(np.arange(ends[-1]), ends[:-1])
    floats = [x.dtype for x in inputs if jnp.issubdtype(x.dtype, jnp.floating)]
    common = max(floats, key=lambda dtype: float(jnp.finfo(dtype).eps), default=None)
    common = common or np.result_type(*(x.dtype for x in inputs))

    def hashes(batch: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            # Adding 0 turns -0.0 into 0.0.
            rows = np.ascontiguousarray(batch.reshape(len(batch), -1), common) + common.type(0)
        if floats:
            # A missing cell has many bit patterns.
            rows[np.isnan(rows)] = np.nan
        # A hash collision (probability 2^-64 for a pair) could only loosen a certificate.
        return np.fromiter(map(hash, rows.view(f"V{rows[0].nbytes}")[:, 0].tolist()), np.int64)

    ids = np.concatenate([hashes(batch) for x in inputs for batch in parts(x)])
    return np.split(_merge_rounded_copies(inputs, ids), ends[:-1])


def find_repeats(
    ids: np.ndarray,
    y: np.ndarray | None,
    seen: Sequence[int] | np.ndarray = (),
    groups: np.ndarray | None = None,
    seen_groups: Sequence[Any] | np.ndarray = (),
    targets: str | None = None,
) -> Repeats:
    """Finds the twins and the copies among some points.

    Args:
        ids: the points' `row_ids`.
        y: their targets, if they have any.
        seen: the `row_ids` of the data that was trained on.
        groups: each point's group, by any id, if they come in groups.
        seen_groups: the groups of the data that was trained on, by the same ids.
        targets: a loss's kind of targets. By default, a vector of integers holds classes.
    """
    # Replicates of one input never have equal real targets, and are no more independent for that.
    are_labels = y is not None and y.ndim == 1 and y.dtype.kind != "f"
    rows = pd.DataFrame({"x": ids, "y": y if are_labels and targets in ("classes", None) else 0})
    twins = np.isin(ids, np.asarray(seen, ids.dtype))
    if groups is None:
        return Repeats(twins, rows.duplicated().to_numpy())
    twins |= pd.Index(groups).isin(seen_groups)
    # Groups are numbered as they first appear. Within one, rows may depend on each other freely.
    codes = pd.factorize(groups)[0]
    copies = codes > rows.assign(group=codes).groupby(["x", "y"])["group"].transform("min").values
    return Repeats(np.isin(codes, codes[twins]), np.isin(codes, codes[copies]), codes)


def _merge_rounded_copies(inputs: Sequence[Inputs], ids: np.ndarray) -> np.ndarray:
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
    rows[:, np.isnan(rows).all(axis=0)] = 0
    quantile = np.nanquantile if np.isnan(rows).any() else np.quantile
    with np.errstate(all="ignore"):
        # Quartiles, so that an outlier does not make all other rows look alike.
        low, centre, high = quantile(rows, [0.25, 0.5, 0.75], axis=0)
        spread = np.where(high > low, high - low, np.nanmax(rows, axis=0) - np.nanmin(rows, axis=0))
        spread[spread == 0] = spread.max() or 1
        directions = np.random.default_rng(0).normal(size=(len(spread), _DIRECTIONS))
        directions /= spread[:, None] * np.sqrt(directions.size)

        def project(batch: np.ndarray) -> np.ndarray:
            flat = batch.reshape(len(batch), -1).astype(float)
            if np.isnan(found := flat @ directions).any():
                return np.where(np.isnan(flat), centre, flat) @ directions
            return found

        projected = np.concatenate([project(batch) for x in inputs for batch in parts(x)])
        return projected - centre @ directions
