"""The scores that change one hyperparameter at a time: granulated τ, and the sign error."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uc_jax.study.dominance import by_group
from uc_jax.study.grid import Neighbours, SettingGrid, ranges, slices

# An environment is two settings that differ in one hyperparameter. It is kept if its weighted pairs
# of networks have at least this effective sample size.
LEAST_PAIRS = 12
_ENTRIES = 2**22
# Two means that are this close, relative to their size, tie.
_ROUNDING = 1e-13


def granulated(
    grid: SettingGrid, measures: np.ndarray, gap: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """τ along each hyperparameter, of shape (hyperparameters, measures, columns of `weights`)."""
    values, setting = np.c_[gap, measures], np.repeat(np.arange(len(grid.seeds)), grid.seeds)
    # From each setting's least value, so that equal values keep an equal mean under any weights.
    least = np.minimum.reduceat(values, grid.starts)
    above, shares = values - least[setting], [_shares(pairs) for pairs in grid.neighbours]
    taus = np.full((len(shares), measures.shape[1], weights.shape[1]), np.nan)
    for resample, column in enumerate(weights.T):
        sums = by_group(setting, len(least), column[:, None] * above)
        means = least + sums / grid.seeds[:, None]
        for axis, (first, second, _) in enumerate(grid.neighbours):
            total, size = np.zeros(measures.shape[1]), max(_ENTRIES // values.shape[1], 1)
            for part in (slice(start, start + size) for start in range(0, len(first), size)):
                change = (own := means[first[part]]) - means[second[part]]
                signs = np.sign(change) * (abs(change) > _ROUNDING * abs(own))
                total += (shares[axis][part] * signs[:, 0]) @ signs[:, 1:]
            taus[axis, :, resample] = np.clip(total, -1, 1) if len(first) else np.nan
    return taus


def _shares(pairs: Neighbours) -> np.ndarray:
    """Each pair's weight in the mean over lines of the mean over a line's pairs."""
    counts = np.bincount(pairs.line)
    return 1 / (counts[pairs.line] * np.count_nonzero(counts))


class SignErrors(NamedTuple):
    """The environments that are kept.

    Attributes:
        axes: the hyperparameter that changes in each.
        errors: of shape (environments, measures).
        influence: of shape (networks, measures): the slope of the mean error in a network's weight.
    """

    axes: np.ndarray
    errors: np.ndarray
    influence: np.ndarray


def sign_errors(
    grid: SettingGrid, measures: np.ndarray, gap: np.ndarray, test_size: int
) -> SignErrors:
    ranks = np.array(
        [np.unique(x, return_inverse=True)[1] for x in measures.T], np.float32
    ).T.copy()
    axes, errors, influence = list[int](), [np.zeros((0, ranks.shape[1]))], np.zeros(ranks.shape)
    for axis, ends in _candidates(grid, _ENTRIES // ranks.shape[1]):
        # A row is a network of either setting, against all the networks of the other.
        own, others, count = ends.ravel(), ends[::-1].ravel(), ends.shape[1]
        networks, seeds = ranges(grid.starts[own], grid.seeds[own]), grid.seeds[own]
        environment = np.repeat(np.tile(np.arange(count), 2), seeds)
        sums = _row_sums(grid, networks, np.repeat(others, seeds), ranks, gap, test_size)
        # Each pair is in two rows.
        totals = by_group(environment, count, sums) / 2
        kept = (totals[:, 0] > 0) & (totals[:, 0] ** 2 >= (LEAST_PAIRS - 1e-9) * totals[:, 1])
        inverse = np.divide(1, totals[:, :1], out=np.zeros((count, 1)), where=kept[:, None])
        means = totals[:, 2:] * inverse
        slopes = (sums[:, 2:] - sums[:, :1] * means[environment]) * inverse[environment]
        np.add.at(influence, networks, slopes)
        errors.append(np.clip(means[kept], 0, 1))
        axes += [axis] * kept.sum()
    return SignErrors(np.array(axes, int), np.vstack(errors), influence / max(len(axes), 1))


def _candidates(grid: SettingGrid, room: int) -> Iterator[tuple[int, np.ndarray]]:
    """Batches of the pairs of settings that have enough seeds, of shape (2, pairs)."""
    for axis, (first, second, _) in enumerate(grid.neighbours):
        enough = grid.seeds[first] * grid.seeds[second] >= LEAST_PAIRS
        ends = np.array([first[enough], second[enough]])
        yield from ((axis, ends[:, x]) for x in slices(grid.seeds[ends].sum(axis=0), room // 4 + 1))


def _row_sums(
    grid: SettingGrid,
    networks: np.ndarray,
    settings: np.ndarray,
    ranks: np.ndarray,
    gap: np.ndarray,
    test_size: int,
) -> np.ndarray:
    """For each network against a setting's: the sums of the weights, their squares, and errors."""
    sums, seeds = np.empty((len(networks), 2 + ranks.shape[1])), grid.seeds[settings]
    for part in slices(seeds, _ENTRIES // ranks.shape[1] // 4 + 1):
        row = np.repeat(np.arange(len(seeds[part])), seeds[part])
        first, second = networks[part][row], ranges(grid.starts[settings[part]], seeds[part])
        change = gap[first] - gap[second]
        # By Hoeffding's inequality, the chance that the test set gives ΔG its true sign.
        sure = np.maximum(1 - 2 * np.exp(-test_size * np.minimum(abs(change), 1e100) ** 2 / 2), 0)
        weight = np.maximum(sure**2 - 0.5, 0)
        agreement = np.sign(ranks[first] - ranks[second]) * (weight * np.sign(change))[:, None]
        sums[part, :2] = by_group(row, row[-1] + 1, np.c_[weight, weight**2])
        sums[part, 2:] = (sums[part, :1] - by_group(row, row[-1] + 1, agreement)) / 2
    return sums
