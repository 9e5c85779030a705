"""Upper limits on the mean of one fixed network's losses on i.i.d. units.

`nats` is a drawn network's log density ratio with its charges, or None if the network never saw the
units. Which limit applies follows from what is declared, and never from the values.
"""

import math

import numpy as np

from uc_jax import theory
from uc_jax.theory.betting import fixed_bets_bound

# Covers the rounding of a sum of nats, or of limits.
ROUND_UP = 1 + 1e-12
# Much smaller binomial tails underflow on their way through SciPy.
_LEAST_EXACT_DELTA = 1e-100


def binary_limit(errors: np.ndarray, n: np.ndarray, delta: float, nats: float | None) -> np.ndarray:
    """For a loss that is 0 or 1 on each unit: the exact binomial limit, or the kl bound."""
    if nats is None and delta >= _LEAST_EXACT_DELTA:
        return theory.binomial_upper_bound(errors, n, delta)
    confidence = (0 if nats is None else np.log(2 * np.sqrt(n))) - math.log(delta)
    return theory.kl_inverse(errors / n, budget(nats or 0, confidence) / n)


def real_limit(losses: np.ndarray, delta: float, nats: float | None, upper: float) -> np.ndarray:
    """For any loss that is at most `upper`, of shape (..., units): a bound by betting."""
    if nats is None:
        return fixed_bets_bound(losses, delta, upper)
    return theory.betting_bound(losses, nats, delta, upper)


def budget(nats: float, confidence: float | np.ndarray) -> np.ndarray:
    """max(0, nats + confidence), rounded up."""
    return np.maximum(nats + confidence + (ROUND_UP - 1) * (abs(nats) + confidence), 0)
