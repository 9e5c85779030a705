"""Limits on each class's error, and on the balanced error. docs/pac_bayes.md derives them."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from uc_jax import theory
from uc_jax.bounds.limits import ROUND_UP, binary_limit, budget, real_limit
from uc_jax.data.repeats import Repeats
from uc_jax.losses import zero_one

# Any multiplier of the dual is valid, but a larger one than these would magnify rounding errors.
_LOG_MULTIPLIERS, _HALVINGS = (-60.0, 20.0), 32


class ClassLimits(NamedTuple):
    """Upper limits on a fixed network's errors, class by class.

    Attributes:
        per_class: a limit for each class index. All hold together at δ. An absent class has 1.
        balanced: a limit on the mean of the classes' errors, which holds alone at δ.
        errors: each class's measured error, with twins as errors. An absent class has NaN.
        counts: each class's points, or the groups that hold it.
        n: all the points or groups. Where there are copies, the last three are those of the
            sample that gives `balanced`.
    """

    per_class: np.ndarray
    balanced: float
    errors: np.ndarray
    counts: np.ndarray
    n: int


def class_limits(
    errors: np.ndarray,
    y: np.ndarray,
    classes: int,
    repeats: Repeats,
    delta: float,
    nats: float | None = None,
) -> ClassLimits:
    """Bounds each class's true error and their mean, allowing for what the guards found.

    Args:
        errors: one fixed network's 0-1 loss on each point.
        y: each point's class index.
        classes: how many there are, whether or not each occurs.
        repeats: the twins, copies and groups among the points.
        delta: the failure probability.
        nats: a drawn network's log density ratio with its charges, or None for a hold-out.
    """
    wrong, share = zero_one.checked(errors), delta / classes
    sizes = [repeats.count(rows) for rows in repeats.samples()]
    totals, counts = np.zeros((2, len(sizes), classes))
    if repeats.groups is None:
        for sample, rows in enumerate(repeats.samples()):
            totals[sample] = np.bincount(y[rows], np.maximum(wrong, repeats.twins)[rows], classes)
            counts[sample] = np.bincount(y[rows], minlength=classes)
        limits = np.where(counts, binary_limit(totals, np.maximum(counts, 1), share, nats), 1)
    else:
        limits = np.ones_like(totals)
        for label in np.unique(y):
            for sample, units in enumerate(repeats.unit_losses(wrong, 1.0, y == label)):
                if len(units):
                    limits[sample, label] = real_limit(units, share, nats, 1.0)
                    totals[sample, label], counts[sample, label] = units.sum(), len(units)
    # A group may hold several classes, which are then dependent, so the joint bound is false. For
    # a hold-out it holds, but its factors 2√n cost more than it gains.
    if nats is None or repeats.groups is not None:
        means = limits.mean(axis=1)
    else:
        means = np.array([joint_limit(*x, delta, nats) for x in zip(totals, counts, strict=True)])
    worst = means.argmax()
    return ClassLimits(
        limits.max(axis=0),
        min(float(means[worst]) * ROUND_UP, 1.0),
        totals[worst] / np.where(counts[worst], counts[worst], np.nan),
        counts[worst].astype(int),
        sizes[worst],
    )


def joint_limit(errors: np.ndarray, counts: np.ndarray, delta: float, nats: float) -> float:
    """The largest mean of p with Σ n·kl(errors/n ‖ p) ≤ nats + Σ ln(2√n) + ln(1/δ).

    It is the Lagrange dual's value, which is above that mean at every multiplier. A solver's
    feasible point would be below it.
    """
    n = counts[counts > 0]
    q = errors[counts > 0] / n
    allowed = budget(nats, np.log(2 * np.sqrt(n)).sum() - math.log(delta))

    def maximiser(multiplier: float) -> np.ndarray:
        """The p that maximises Σ p - multiplier·Σ n·kl: the root of p² + (k - 1)p = kq."""
        k = multiplier * n
        larger = (np.sqrt((1 - k) ** 2 + 4 * k * q) + abs(1 - k)) / 2
        p = np.where(k > 1, k * q / np.where(k > 1, larger, 1), larger)
        # At 1 the divergence is infinite.
        return np.maximum(np.minimum(p, np.nextafter(1, 0)), q)

    low, high = _LOG_MULTIPLIERS
    for _ in range(_HALVINGS):
        p = maximiser(math.exp(middle := (low + high) / 2))
        spent = n @ (special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p))
        low, high = (low, middle) if spent <= allowed else (middle, high)
    p = maximiser(multiplier := math.exp(high))
    total = p.sum() + multiplier * (allowed - n @ theory.binary_kl(q, p)) + len(counts) - len(n)
    return min(float(total) / len(counts), 1.0)
