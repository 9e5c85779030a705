"""Thresholds on noisy labels, where true gap <= Rademacher bound <= growth bound <= VC bound."""

import math

import numpy as np
from scipy import stats

from uc_jax import theory
from uc_jax._keys import identity_key
from uc_jax.theory.simulations.sampling import in_chunks, stream

# The label of x, uniform on [0, 1], is whether x >= 1/2, flipped with this probability.
FLIP = 0.1
# The Monte Carlo estimate needs the table of all n + 1 thresholds.
_MAX_TABLE_POINTS = 3000


def chain_row(n: int, delta: float, trials: int, seed: int) -> dict[str, float]:
    """The largest gap on `trials` samples of size n, beside its bounds."""
    generator = stream(seed, f"chain {n}")
    gaps = threshold_gaps(generator, trials, n)
    # Order statistics give a distribution-free interval for a quantile. A gap lies in [-1, 1].
    ordered = np.concatenate([[-1], np.sort(gaps), [1]])
    low, high = (int(rank) for rank in stats.binom.interval(0.95, trials, 1 - delta))
    estimate = stderr = math.nan
    if n <= _MAX_TABLE_POINTS:
        (x,), (y,) = noisy_thresholds(generator, 1, n)
        losses = theory.threshold_labellings(x) != y
        found = theory.empirical_rademacher(identity_key("chain", seed, n), losses)
        estimate, stderr = float(found.value), float(found.stderr)
    return {
        "n": n,
        "gap_mean": gaps.mean(),
        "gap_quantile": np.quantile(gaps, 1 - delta, method="inverted_cdf"),
        "gap_quantile_low": ordered[low],
        "gap_quantile_high": ordered[high + 1],
        **threshold_radii(n, delta),
        "complexity": threshold_complexity(n),
        "complexity_estimate": estimate,
        "complexity_stderr": stderr,
    }


def threshold_radii(n: int, delta: float) -> dict[str, float]:
    """Four uniform bounds on true minus empirical error, for threshold classifiers."""
    complexity = threshold_complexity(n)
    return {
        "rademacher": theory.rademacher_radius(n, complexity, delta),
        "empirical_rademacher": theory.empirical_rademacher_radius(n, complexity, delta),
        "growth": theory.growth_radius(n, theory.log_sauer(n, 1), delta),
        "vc": theory.vc_radius(n, 1, delta),
    }


def threshold_gaps(generator: np.random.Generator, trials: int, n: int) -> np.ndarray:
    """Simulates the largest gap over all thresholds, on `trials` samples of size n."""
    return in_chunks(lambda k: largest_threshold_gap(*noisy_thresholds(generator, k, n)), trials, n)


def noisy_thresholds(
    generator: np.random.Generator, trials: int, n: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted inputs and their labels, each of shape (trials, n)."""
    x = np.sort(generator.random((trials, n)), axis=1)
    return x, (x >= 0.5) ^ (generator.random((trials, n)) < FLIP)


def largest_threshold_gap(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The supremum over all t of true minus empirical error, for the rules x >= t.

    Between two neighbouring inputs the empirical error is constant and the true error is convex,
    so the supremum is at one of their ends.
    """
    changes = np.pad(np.cumsum(np.where(y, 1, -1), axis=1), [(0, 0), (1, 0)])
    empirical = (np.sum(~y, axis=1, keepdims=True) + changes) / x.shape[1]
    ends = np.pad(x, [(0, 0), (1, 1)], constant_values=(0, 1))
    true = FLIP + (1 - 2 * FLIP) * abs(ends - 0.5)
    return (np.maximum(true[:, :-1], true[:, 1:]) - empirical).max(axis=1)


def threshold_complexity(n: int) -> float:
    """The Rademacher complexity of the thresholds' 0-1 losses, on any n distinct points.

    It is the expected maximum of a simple random walk of n steps, divided by n. By the reflection
    principle, the maximum reaches r with probability P(S >= r) + P(S > r), for the end point S.
    """
    heads = np.arange(n + 1)
    end = 2 * heads - n
    return float(stats.binom.pmf(heads, n, 0.5) @ np.maximum(2 * end - 1, 0) / n)
