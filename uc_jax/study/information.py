"""Kendall's τ and the conditional mutual information, from the counts of each pair of signs."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from uc_jax.study.dominance import by_group, dominated_sums, lower_sums
from uc_jax.study.grid import groups, offsets, slices

# A set of hyperparameters with more combinations of values than this is not conditioned on.
MAX_GROUPS = 512
_ENTRIES = 2**22


class Partition(NamedTuple):
    """Each network's `group`, the number of groups, and each network's bootstrap weight."""

    group: np.ndarray
    size: int
    weights: np.ndarray


def conditions(codes: np.ndarray) -> tuple[list[Partition], int]:
    """The partitions by each set of at most two hyperparameters, and how many were too fine."""
    sets = (x for size in range(3) for x in itertools.combinations(range(codes.shape[1]), size))
    ones = np.ones(len(codes), np.float32)
    found = [Partition(x := groups(codes[:, list(each)]), x.max() + 1, ones) for each in sets]
    kept = [partition for partition in found if partition.size <= MAX_GROUPS]
    return kept, len(found) - len(kept)


def kendall_and_cmi(
    measure: np.ndarray, gap: np.ndarray, given: list[Partition], weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Kendall's τ and the CMI, for each column of bootstrap `weights`.

    The CMI is a minimum over the partitions `given`. Resamples reuse the partition that attains it
    on the table itself.
    """
    ratios = np.array([*map(_information_share, _sign_counts(measure, gap, given))])
    least = given[np.nan_to_num(ratios, nan=np.inf).argmin()]
    runs = slices(np.ones(weights.shape[1], int), max(_ENTRIES // len(gap), 1))
    taus = np.concatenate([_taus(measure, gap, weights[:, run]) for run in runs])
    # The work grows with the groups, so a fine partition gets fewer resamples.
    some = weights[:, 1 : 1 + max(400 // least.size, 20 * (least.size <= 64))]
    shares = map(_information_share, _sign_counts(measure, gap, _weighted(least, some)))
    return taus, np.array([np.fmin.reduce(ratios), *shares])


def _weighted(partition: Partition, weights: np.ndarray) -> list[Partition]:
    return [partition._replace(weights=column) for column in weights.T]


def _sign_counts(
    measure: np.ndarray, gap: np.ndarray, partitions: list[Partition]
) -> Iterator[np.ndarray]:
    """For each partition, the ordered pairs by [sign ΔC + 1, sign ΔG + 1, group, other group]."""
    sizes, rows = np.array([x.size for x in partitions], int), np.arange(len(gap))
    for run in slices(sizes, max(_ENTRIES // len(gap), 1)):
        starts = offsets(sizes[run])
        members = np.zeros((len(gap), sizes[run].sum()), np.float32)
        for start, (group, _, weights) in zip(starts, partitions[run], strict=True):
            members[rows, start + group] = weights
        sums = [dominated_sums(measure, sign * gap, members) for sign in (1, -1)]
        sums += [lower_sums(key, members) for key in (measure, gap)]
        for start, partition in zip(starts, partitions[run], strict=True):
            yield _table(partition, [x[:, start : start + partition.size] for x in sums])


def _table(partition: Partition, sums: list[np.ndarray]) -> np.ndarray:
    group, count, weights = partition.group, partition.size, partition.weights.astype(float)
    agree, oppose, measure, gap = np.hsplit(
        by_group(group, count, weights[:, None] * np.hstack(sums)), 4
    )
    gap_ties, measure_ties = measure - agree - oppose, gap - agree - oppose.T
    table = np.array(
        [
            [agree.T, gap_ties.T, oppose.T],
            [measure_ties.T, 0 * agree, measure_ties],
            [oppose, gap_ties, agree],
        ]
    )
    totals, squares = (np.bincount(group, weights**power, count) for power in (1, 2))
    table[1, 1] = np.outer(totals, totals) - np.diag(squares) - table.sum(axis=(0, 1))
    # With fractional weights, rounding leaves small counts where there is no pair.
    return np.where(table > 0.5, table, 0)


def _taus(measure: np.ndarray, gap: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Kendall's τ for each column of weights, or NaN where that leaves no pair."""
    weights = weights.astype(float)
    agree, oppose = (dominated_sums(measure, sign * gap, weights) for sign in (1, -1))
    pairs = weights.sum(axis=0) ** 2 - (weights**2).sum(axis=0)
    return 2 * (weights * (agree - oppose)).sum(axis=0) / np.where(pairs > 0.5, pairs, np.nan)


def _information_share(table: np.ndarray) -> float:
    """I(sign ΔC; sign ΔG) over H(sign ΔG), each averaged over the cells that hold a pair."""
    joint = table / np.maximum(table.sum(axis=(0, 1)), 0.5)
    of_gap, of_measure, of_both = (
        special.entr(x).sum() for x in (joint.sum(axis=0), joint.sum(axis=1), joint)
    )
    return np.clip((of_gap + of_measure - of_both) / of_gap, 0, 1) if of_gap > 1e-9 else np.nan
