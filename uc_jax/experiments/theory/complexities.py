"""True gap <= Rademacher <= growth <= VC bound, for thresholds on noisy labels."""

import math

import numpy as np
import pandas as pd
from scipy import stats

from uc_jax import theory
from uc_jax._keys import identity_key
from uc_jax.experiments.theory import laws
from uc_jax.experiments.theory.config import TheoryConfig

# The Monte Carlo estimate needs the table of all n + 1 thresholds.
_MAX_TABLE_POINTS = 3000


def chain_table(config: TheoryConfig) -> pd.DataFrame:
    """The simulated worst-case gap of threshold classifiers and its bounds, a row for each n."""
    return pd.DataFrame(_row(config, n) for n in config.sizes)


def threshold_radii(n: int, delta: float) -> dict[str, float]:
    """Four uniform bounds on true minus empirical error, for threshold classifiers."""
    complexity = laws.threshold_complexity(n)
    return {
        "rademacher": theory.rademacher_radius(n, complexity, delta),
        "empirical_rademacher": theory.empirical_rademacher_radius(n, complexity, delta),
        "growth": theory.growth_radius(n, theory.log_sauer(n, 1), delta),
        "vc": theory.vc_radius(n, 1, delta),
    }


def threshold_gaps(generator: np.random.Generator, trials: int, n: int) -> np.ndarray:
    """Simulates the largest gap over all thresholds, on `trials` samples of size n."""

    def draw(count: int) -> np.ndarray:
        return laws.largest_threshold_gap(*laws.noisy_thresholds(generator, count, n))

    return laws.in_chunks(draw, trials, n)


def _row(config: TheoryConfig, n: int) -> dict[str, float]:
    generator, trials = config.generator(f"chain {n}"), config.curve_trials
    gaps = threshold_gaps(generator, trials, n)
    # Order statistics give a distribution-free interval for a quantile. A gap lies in [-1, 1].
    ordered = np.concatenate([[-1], np.sort(gaps), [1]])
    low, high = (int(rank) for rank in stats.binom.interval(0.95, trials, 1 - config.delta))
    estimate = stderr = math.nan
    if n <= _MAX_TABLE_POINTS:
        (x,), (y,) = laws.noisy_thresholds(generator, 1, n)
        key = identity_key("chain", config.root_seed, n)
        found = theory.empirical_rademacher(key, theory.threshold_labellings(x) != y)
        estimate, stderr = float(found.value), float(found.stderr)
    return {
        "n": n,
        "gap_mean": gaps.mean(),
        "gap_quantile": np.quantile(gaps, 1 - config.delta, method="inverted_cdf"),
        "gap_quantile_low": ordered[low],
        "gap_quantile_high": ordered[high + 1],
        **threshold_radii(n, config.delta),
        "complexity": laws.threshold_complexity(n),
        "complexity_estimate": estimate,
        "complexity_stderr": stderr,
    }
