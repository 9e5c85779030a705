"""Each tail bound beside the exact tail probability of a distribution that it applies to."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

from uc_jax import theory

# A distribution's name, the deviations ε, the exact tails, and each bound by its name in `theory`.
Case = tuple[str, np.ndarray, np.ndarray, dict[str, np.ndarray]]

_POINTS = 60
_STANDARD_DEVIATIONS = 7
_RARE, _UNCOMMON = 0.05, 0.3


def tail_table(n: int) -> pd.DataFrame:
    """A row for each distribution, bound and deviation ε, at sample size n."""
    coins = _fair_coin(n), _coin(n, _RARE, 1), _coin(n, _UNCOMMON, -1)
    curves = [
        {"law": law, "bound": name, "n": n, "epsilon": eps, "tail": tail, "exact": exact}
        for law, eps, exact, bounds in (*coins, _gaussian(n), _exponential(n), _occupancy(n))
        for name, tail in bounds.items()
    ]
    return pd.concat(map(pd.DataFrame, curves), ignore_index=True)


def exponential_log_mgf(lam: jax.Array) -> jax.Array:
    return -jnp.log1p(-lam)


def occupancy_law(n: int) -> np.ndarray:
    """The probability that n balls, thrown into n bins, occupy 0, 1, ..., n of them."""
    law, share = np.eye(1, n + 1)[0], np.arange(n + 1) / n
    for _ in range(n):
        law = law * share + np.roll(law * (1 - share), 1)
    return law


def _counts(n: int, mean: float, variance: float, side: int) -> np.ndarray:
    """Integers above (`side=1`) or below the mean: a discrete tail is nearest its bound there."""
    furthest = mean + side * _STANDARD_DEVIATIONS * math.sqrt(variance)
    counts = np.unique(np.round(np.linspace(mean, np.clip(furthest, 0, n), _POINTS)))
    return counts[side * (counts - mean) >= 0][::side]


def _fair_coin(n: int) -> Case:
    heads = _counts(n, n / 2, n / 4, 1)
    eps = heads / n - 0.5
    bounds = {
        "chebyshev": theory.chebyshev_tail(n, eps, variance=0.25),
        "bernstein": theory.bernstein_tail(n, eps, variance=0.25, width=0.5),
        "bernoulli": theory.bernoulli_tail(n, eps),
    }
    exact = np.minimum(2 * stats.binom.sf(heads - 1, n, 0.5), 1)
    return "Fair coins, both sides", eps, exact, bounds


def _coin(n: int, p: float, side: int) -> Case:
    def log_mgf(lam: jax.Array) -> jax.Array:
        return jnp.logaddexp(math.log1p(-p), math.log(p) + side * lam)

    variance = p * (1 - p)
    heads = _counts(n, n * p, n * variance, side)
    eps = abs(heads / n - p)
    width = 1 - p if side > 0 else p
    bounds = {
        "hoeffding": theory.hoeffding_tail(n, eps, two_sided=False),
        "bernstein": theory.bernstein_tail(n, eps, variance=variance, two_sided=False, width=width),
        "chernoff": theory.chernoff_tail(n, eps, log_mgf=log_mgf),
    }
    if side < 0:
        bounds["chernoff_lower"] = theory.chernoff_lower_tail(n, eps / p, mean=p)
        return f"Coins with p = {p:g}, below", eps, stats.binom.cdf(heads, n, p), bounds
    bounds["chernoff_upper"] = theory.chernoff_upper_tail(n, eps / p, mean=p)
    bounds["markov"] = theory.markov_tail(p + eps, mean=p)
    return f"Coins with p = {p:g}, above", eps, stats.binom.sf(heads - 1, n, p), bounds


def _gaussian(n: int) -> Case:
    eps = np.linspace(0, _STANDARD_DEVIATIONS / math.sqrt(n), _POINTS)
    bounds = {
        "chebyshev": theory.chebyshev_tail(n, eps, variance=1),
        "chebyshev_lemma": theory.chebyshev_lemma_tail(eps, phi=lambda x: x**4, moment=3 / n**2),
        "chernoff": np.minimum(2 * theory.chernoff_tail(n, eps, log_mgf=lambda t: t**2 / 2), 1),
        "mill": theory.mill_tail(n, eps),
    }
    return "Gaussians, both sides", eps, 2 * stats.norm.sf(eps * math.sqrt(n)), bounds


def _exponential(n: int) -> Case:
    eps = np.linspace(0, _STANDARD_DEVIATIONS / math.sqrt(n), _POINTS)
    bounds = {
        "markov": theory.markov_tail(1 + eps, mean=1),
        "chebyshev": theory.chebyshev_tail(n, eps, variance=1),
        "chernoff": theory.chernoff_tail(n, eps, log_mgf=exponential_log_mgf),
    }
    return "Exponentials, above", eps, stats.gamma.sf(n * (1 + eps), n), bounds


def _occupancy(n: int) -> Case:
    law, every = occupancy_law(n), np.arange(n + 1)
    mean = law @ every
    counts = _counts(n, mean, law @ (every - mean) ** 2, 1)
    eps = (counts - mean) / n
    bounds = {"mcdiarmid": theory.mcdiarmid_tail(n, eps, two_sided=False)}
    return "Bins that n balls occupy, above", eps, (every >= counts[:, None]) @ law, bounds
