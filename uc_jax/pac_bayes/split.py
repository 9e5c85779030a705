"""Which points a prior saw, and which are left to certify on."""

import dataclasses
from typing import Any

import jax
import numpy as np

from uc_jax import _checks
from uc_jax._tracing import host_only
from uc_jax.data.units import as_groups, count_units, split_units


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """A division of the points between a learnt prior and the bound.

    The choice must not depend on the points. A point that is listed twice is refused, and so is a
    group of which only some rows are in `bound`.

    Attributes:
        prior: the indices of the points that the prior saw.
        bound: the indices of the n others, which the certificate is computed on.
    """

    prior: np.ndarray
    bound: np.ndarray

    def __post_init__(self) -> None:
        parts = {"prior": np.asarray(self.prior), "bound": np.asarray(self.bound)}
        for name, part in parts.items():
            if part.ndim != 1 or (part.size and (part.dtype.kind not in "iu" or part.min() < 0)):
                raise _checks.InputError(f"the split's {name} must be a list of indices from 0")
        _checks.assign(self, **{name: part.astype(np.int64) for name, part in parts.items()})
        points, counts = np.unique(np.append(self.prior, self.bound), return_counts=True)
        if (counts > 1).any():
            raise _checks.InputError(
                f"the split overlaps: it lists point {points[counts.argmax()]} twice"
            )
        if not len(self.bound):
            raise _checks.InputError("the split leaves no point to certify on")

    def require_fitting(self, points: int, groups: np.ndarray | None) -> None:
        """:meta private:"""
        if (last := max(self.bound.max(), self.prior.max(initial=0))) >= points:
            raise _checks.InputError(f"the split lists point {last}, but there are {points:,}")
        if groups is None:
            return
        listed = np.isin(groups, groups[self.bound])
        listed[self.bound] = False
        if listed.any():
            raise _checks.InputError(
                f"the split cuts a group: its bound lacks point {listed.argmax()}, but has others "
                "of that group. Give the groups to split_points"
            )


@host_only()
def split_points(key: jax.Array, points: int, prior_fraction: float, groups: Any = None) -> Split:
    """Splits points at random, since a file may be sorted by label.

    Args:
        key: a random key.
        points: how many there are.
        prior_fraction: the share that the prior gets.
        groups: each point's group. Whole groups are then split, and the share is of them.

    Returns:
        The two sets of indices, each in increasing order.

    Examples:
        >>> len(split_points(jax.random.key(0), 60_000, 0.5).bound)
        30000
    """
    points = _checks.whole("points", points, 1, 2**31 - 1)
    groups = None if groups is None else as_groups("groups", groups, points)
    prior_fraction = _checks.real("prior_fraction", prior_fraction, 0, 1, allow_low=True)
    taken = round(count_units(points, groups) * prior_fraction)
    if prior_fraction and not taken:
        raise _checks.InputError("the split leaves no point to train the prior on")
    seed = np.asarray(jax.random.bits(key, (4,), np.uint32)) if taken else np.zeros(4, np.uint32)
    return split_by(seed, points, taken, groups)


def split_by(seed: np.ndarray, points: int, taken: int, groups: np.ndarray | None = None) -> Split:
    """The split that these random words give, with so many units `taken` by the prior."""
    return Split(*split_units(np.random.default_rng(seed), points, groups, taken))
