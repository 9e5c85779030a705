"""Tests that a second set of inputs is exchangeable with the training inputs.

It must have their law, and lie no nearer to them than they lie to each other. Both tests compare
counts, which are hypergeometric if the sets are exchangeable: Fisher's exact test. With
Bonferroni's correction, a false alarm has a probability under 1e-6. If the rows have groups, one
row of each is counted.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy import special

from uc_jax.data.sketches import (
    EXCESS,
    LEAST_ROWS,
    NEIGHBOURS,
    Sketch,
    moments,
    nearest,
    nearest_outside,
    standardised,
)
from uc_jax.data.targets import are_classes

FALSE_ALARM = 1e-6
# Each statistic is cut at these quantiles of the two sets together.
_LEVELS = np.r_[1 / 256, 1 / 64, 1 / 16, np.arange(1, 8) / 8, 15 / 16, 63 / 64, 255 / 256]
_MOST_ROWS, _FITTING_ROWS, _ENTRIES, _COLUMN_ENTRIES = 2**13, 1024, 2**22, 2**19
_AXES, _MOST_CLASSES = 8, 32
_CLOSE = np.array([1 / 256, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 7 / 8])
_PROBES = 1024
# Rounding in a sketch moves equal rows apart by less than this share.
_EQUAL = 1e-4


def other_law(
    train: Sketch, other: Sketch, y: np.ndarray, y_other: np.ndarray | None = None
) -> str:
    """Tests that two sets have one law, with false alarms at `FALSE_ALARM`.

    The statistics are each column, each row's mean and length, its places along the principal axes
    and the classes' means, its nearest class, and its label or targets. Each is cut at several
    quantiles. For numeric targets, the quartiles of the first one divide the classes.
    Scales, axes and means come from training rows that are left out of these tests.

    Args:
        train: the training inputs.
        other: the second set.
        y: the labels or targets of all the training inputs.
        y_other: those of the second set, if it has any.

    Returns:
        The statistic in which they differ most, in words, or "" if none differs significantly.
    """
    train, other = train.units(), other.units()
    if len(train.rows) < 3 or not len(other.rows):
        return ""
    most = min(_MOST_ROWS, _ENTRIES // len(train.columns))
    first, second = (x.values(slice(most)) for x in (train, other))
    few = max(_COLUMN_ENTRIES // first.shape[1], 512)
    found = [_test_cuts([f"column {x}" for x in train.columns], first[:few], second[:few])]

    fitted = min(len(first) // 3 + 1, _FITTING_ROWS)
    scaling = moments(first[:fitted])
    first, second = (standardised(x, *scaling) for x in (first, second))
    labels = y[train.rows[:fitted]]
    if not are_classes(y):
        values = labels.reshape(fitted, -1)[:, 0]
        labels = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
    axes, means = _axes_and_means(first[:fitted], labels)
    first = first[fitted:]
    sizes = (np.c_[x.mean(axis=1), np.einsum("ij,ij->i", x, x)] for x in (first, second))
    found.append(_test_cuts(["the rows' means", "the rows' lengths"], *sizes))
    places = [x @ np.c_[axes, means] for x in (first, second)]
    of_target = "the inputs that go with the target"
    likeness, mix = (
        ("the likeness to a class", "the mix of classes") if are_classes(y) else (of_target,) * 2
    )
    names = ["a principal axis"] * axes.shape[1] + [likeness] * means.shape[1]
    found.append(_test_cuts(names, *places))
    likeliest = (np.argmax(x[:, axes.shape[1] :] - (means**2).sum(axis=0) / 2, 1) for x in places)
    found.append(_test_shares(mix, *likeliest))
    if y_other is not None and are_classes(y):
        found.append(_test_shares("the classes' shares", y[train.rows], y_other[other.rows]))
    elif y_other is not None:
        targets = [np.c_[y[train.rows[:_MOST_ROWS]]], np.c_[y_other[other.rows[:_MOST_ROWS]]]]
        found.append(_test_cuts(["the targets"] * targets[0].shape[1], *targets))

    # Each family of statistics has an equal share of the false alarms.
    log_p, name = min(found)
    return name if log_p + math.log(len(found)) < math.log(FALSE_ALARM) else ""


def too_near(train: Sketch, other: Sketch, twins: np.ndarray) -> bool:
    """Tests whether rows of `other` lie nearer to the training rows than those lie to each other.

    A row is close if the nearest training row is within a given share, from 1/256 to 7/8, of the
    distance to about the 16th nearest. Among 1024 rows of each set, those of `other` must have four
    times the odds of being close. With groups, the nearest row is any of another group, and
    the 16th nearest is among one row of each.

    Args:
        train: the training inputs.
        other: the second set.
        twins: a mask of its rows that equal a training row. They have a guard of their own.

    Returns:
        True if many more of its rows are close to a training row, beyond a chance of `FALSE_ALARM`.
    """
    # The independent sample may be that with the equal rows or that without, so both must fail.
    return _has_close_rows(train, other, twins) and _has_close_rows(
        train.distinct(), other.distinct(), twins
    )


def _has_close_rows(train: Sketch, other: Sketch, twins: np.ndarray) -> bool:
    units, other = train.units(), other.units()
    pool = units.points
    if len(pool) <= NEIGHBOURS or not len(other.rows):
        return False

    def close(probes: np.ndarray, itself: int) -> np.ndarray:
        steps = pool[nearest(probes, pool, NEIGHBOURS + itself)] - probes[:, None]
        distances = np.sort(np.sqrt(np.einsum("ijk,ijk->ij", steps, steps)))[:, itself:]
        least, usual = distances[:, :1], distances[:, -1:]
        if train.groups is not None:
            own = train.groups[units.rows[: len(probes)]] if itself else None
            least = nearest_outside(probes, own, train)[:, None]
        return (least > _EQUAL * usual) & (least <= _CLOSE * usual)

    found = close(other.points[:_PROBES], 0)[~twins[other.rows[:_PROBES]]].sum(axis=0)
    probes = min(len(other.rows), _PROBES)

    def excesses(count: int, factor: float) -> Iterator[tuple[int, int, int]]:
        """(close rows, close training rows, training rows), where the odds differ by `factor`."""
        # A close pair of training rows counts twice if both are probed, so fewer are independent.
        own = pool[:count]
        counted = 1 + len(own) / len(pool)
        trials = math.ceil(len(own) / counted)
        for k, j in zip(found, np.ceil(close(own, 1).sum(axis=0) / counted), strict=True):
            # Another mix of classes changes how often rows are close, but less than this.
            if k * (trials - j) > factor * j * (probes - k) and 2 * k * trials > 3 * j * probes:
                yield k, int(j), trials

    # A first look at a few training rows clears most data.
    if not any(k >= LEAST_ROWS for k, _, _ in excesses(_PROBES // 8, 1)):
        return False
    return any(
        _log_tail(k, probes, k + j, probes + trials) < math.log(FALSE_ALARM / len(_CLOSE))
        for k, j, trials in excesses(_PROBES, EXCESS)
    )


def _axes_and_means(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The leading principal axes and the commonest classes' means, as columns."""
    means = np.array([x[y == label].mean(axis=0) for label in _commonest(y)]).T
    x = x - x.mean(axis=0)
    axes = np.random.default_rng(0).standard_normal((x.shape[1], _AXES), np.float32)
    for _ in range(3):
        axes = np.linalg.qr(x.T @ (x @ axes))[0]
    return axes, means


def _commonest(y: np.ndarray) -> np.ndarray:
    labels, counts = np.unique(y, return_counts=True)
    return labels[np.argsort(-counts, kind="stable")[:_MOST_CLASSES]]


def _test_shares(name: str, first: np.ndarray, second: np.ndarray) -> tuple[float, str]:
    """Fisher's exact test of the classes that the second set has more of, by Bonferroni."""
    classes = _commonest(np.concatenate([first, second]))
    own, hits = ((x[:, None] == classes).sum(axis=0) for x in (first, second))
    more = hits * len(first) > own * len(second)
    counts = hits[more].sum(), len(second), (own + hits)[more].sum(), len(first) + len(second)
    return _log_tail(*counts) + len(classes) * math.log(2), name


def _test_cuts(names: list[str], first: np.ndarray, second: np.ndarray) -> tuple[float, str]:
    """Fisher's exact test of how each cut of each column divides the sets, by Bonferroni."""
    pooled = np.sort(np.concatenate([first, second]).T.copy(), axis=1)
    total, drawn = pooled.shape[1], len(second)
    # The last two cuts find sets that do not overlap at all.
    ranks = np.r_[(_LEVELS * total).astype(int), drawn - 1, total - drawn - 1]
    cuts = pooled[:, ranks].T
    below, hits = (np.array([(x <= cut).sum(axis=0) for cut in cuts]) for x in (first, second))
    marked = below + hits
    best = np.unravel_index(_log_pmf(hits, drawn, marked, total).argmin(), hits.shape)
    k, m = hits[best], marked[best]
    log_p = min(_log_tail(k, drawn, m, total), _log_tail(drawn - k, drawn, total - m, total))
    return log_p + math.log(2 * hits.size), names[best[1]]


def _log_tail(hits: int, drawn: int, marked: int, total: int) -> float:
    """The hypergeometric log-probability of at least `hits` marked items among those drawn."""
    outcomes = np.arange(hits, min(drawn, marked) + 1)
    return float(special.logsumexp(_log_pmf(outcomes, drawn, marked, total)))


def _log_pmf(hits: np.ndarray, drawn: int, marked: np.ndarray | int, total: int) -> np.ndarray:
    def log_binomial(n: np.ndarray | int, k: np.ndarray | int) -> np.ndarray:
        return -np.log1p(n) - special.betaln(n - k + 1, k + 1)

    ways = log_binomial(marked, hits) + log_binomial(total - marked, drawn - hits)
    return ways - log_binomial(total, drawn)
