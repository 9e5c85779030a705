"""A table's settings, the pairs of them that differ in one hyperparameter, and resampled seeds."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uc_jax import _checks

MAX_NEIGHBOURS = 20_000_000


class Neighbours(NamedTuple):
    """The pairs of settings that differ only in one hyperparameter.

    A `line` is a set of settings that agree in all the others. The pairs are sorted by it.
    """

    first: np.ndarray
    second: np.ndarray
    line: np.ndarray


class SettingGrid:
    """Networks that are sorted by their setting.

    Args:
        codes: of shape (networks, hyperparameters): the index of each one's value.

    Attributes:
        codes: the same.
        starts: the first network of each setting.
        seeds: each setting's number of networks.
        neighbours: those along each hyperparameter.
    """

    def __init__(self, codes: np.ndarray) -> None:
        self.codes = codes
        _, self.starts, self.seeds = np.unique(groups(codes), True, return_counts=True)
        lines = [groups(np.delete(codes[self.starts], x, axis=1)) for x in range(codes.shape[1])]
        count = sum(int(np.sum(x * (x - 1) // 2)) for x in map(np.bincount, lines))
        what = "the number of pairs of settings that differ in one hyperparameter"
        _checks.at_most(what, count, MAX_NEIGHBOURS, ": round those that have many values")
        self.neighbours = [_neighbours(line) for line in lines]

    def weights(self, generator: np.random.Generator, resamples: int) -> np.ndarray:
        """Each network's bootstrap weight, of shape (networks, 1 + resamples). Column 0 is ones.

        A resample takes k - 1 of a setting's k seeds, with replacement and scaled up, which gives
        a mean its right variance (Rao and Wu 1988). With single seeds there are no resamples.
        """
        resamples *= self.seeds.max() > 1
        taken = np.maximum(self.seeds - 1, 1)
        starts, seeds = np.repeat(self.starts, taken), np.repeat(self.seeds, taken)
        weights = np.ones((len(self.codes), 1 + resamples), np.float32)
        for column in weights.T[1:]:
            counts = np.bincount(starts + generator.integers(seeds), minlength=len(column))
            column[:] = counts * np.repeat(self.seeds / taken, self.seeds)
        return weights


def groups(codes: np.ndarray) -> np.ndarray:
    """Each row's index among the sorted distinct rows."""
    found = np.zeros(len(codes), np.int64)
    for column in codes.T:
        found = np.unique(found * (column.max() + 1) + column, return_inverse=True)[1]
    return found


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, one after another."""
    return np.repeat(starts - offsets(counts), counts) + np.arange(counts.sum())


def offsets(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts


def slices(sizes: np.ndarray, room: int) -> Iterator[slice]:
    """Splits items into consecutive batches, each under `room` in size without its last item."""
    edges = np.flatnonzero(np.diff(offsets(sizes) // room, prepend=-1))
    return itertools.starmap(slice, itertools.pairwise([*edges, len(sizes)]))


def _neighbours(line: np.ndarray) -> Neighbours:
    order, places = np.argsort(line, kind="stable").astype(np.int32), np.arange(len(line))
    later = np.cumsum(np.bincount(line))[line[order]] - places - 1
    first = np.repeat(order, later)
    return Neighbours(first, order[ranges(places + 1, later)], line.astype(np.int32)[first])
