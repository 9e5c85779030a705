"""How often each bound fails on simulated samples."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from uc_jax import theory
from uc_jax._jax import jit
from uc_jax._keys import identity_key
from uc_jax.theory.simulations.sampling import in_chunks, stream
from uc_jax.theory.simulations.tails import exponential_log_mgf
from uc_jax.theory.simulations.thresholds import threshold_gaps, threshold_radii

# A bound's name, the problem, and whether it failed in each trial.
Outcomes = Iterator[tuple[str, str, np.ndarray]]

# Negative controls: two incorrect bounds, which show that the simulation can catch one.
WRONG_BOUNDS = {
    "without_square_root": "ln(2/δ)/(2n), with no square root, bounds one hypothesis's gap.",
    "chosen_after_the_sample": "One hypothesis's radius covers the best of many on the sample.",
}
_BITS = 6
_RARE = 0.1


def failures(n: int, delta: float, trials: int, seed: int) -> Outcomes:
    """Tests every bound at `delta`, on `trials` samples of size n."""
    for problem in _moments, _fair_coin, _rare_coin, _occupancy, _classes, _thresholds:
        yield from problem(n, delta, trials, stream(seed, problem.__name__))
    table, key = np.array([[1.0, 1.0], [-1.0, -1.0]]), identity_key("signs", seed)
    limits = np.asarray(_upper_limits(jax.random.split(key, trials), table, delta))
    setting = "32 Monte Carlo draws, for the two constants on two points"
    yield "rademacher_upper", setting, limits < float(theory.exact_rademacher(table))


def _moments(n: int, delta: float, trials: int, generator: np.random.Generator) -> Outcomes:
    single = generator.gamma(0.05, size=trials)
    yield "markov", "one Gamma(0.05) variable", single > theory.markov_radius(delta, mean=0.05)
    setting, excess = "the mean of n exponentials", generator.gamma(n, 1 / n, trials) - 1
    yield "chebyshev", setting, abs(excess) > theory.chebyshev_radius(n, delta, variance=1)
    radius = theory.chernoff_radius(n, delta, log_mgf=exponential_log_mgf)
    yield "chernoff", setting, excess > radius
    setting, size = "the mean of n Gaussians", abs(generator.normal(0, n**-0.5, trials))
    radius = theory.chebyshev_lemma_radius(delta, phi=lambda x: x**4, moment=3 / n**2)
    yield "chebyshev_lemma", setting, size > radius
    yield "mill", setting, size > theory.mill_radius(n, delta)


def _fair_coin(n: int, delta: float, trials: int, generator: np.random.Generator) -> Outcomes:
    setting = "one hypothesis with error 1/2"
    gap = generator.binomial(n, 0.5, trials) / n - 0.5
    yield "bernoulli", setting, abs(gap) > theory.bernoulli_radius(n, delta)
    yield "without_square_root", setting, abs(gap) > math.log(2 / delta) / (2 * n)
    radius = theory.hoeffding_radius(n, delta, width=2, two_sided=False)
    yield "hoeffding", "the mean of n fair signs, above", 2 * gap > radius


def _rare_coin(n: int, delta: float, trials: int, generator: np.random.Generator) -> Outcomes:
    p = _RARE
    seen, index = np.unique(generator.binomial(n, p, trials), return_inverse=True)
    mean, budget = seen / n, -math.log(delta) / n
    variance = mean * (1 - mean) * n / (n - 1)
    outcomes = {
        "chernoff_upper": mean > p * (1 + theory.chernoff_upper_radius(n, delta, mean=p)),
        "chernoff_lower": mean < p * (1 - theory.chernoff_lower_radius(n, delta, mean=p)),
        "bernstein": abs(mean - p) > theory.bernstein_radius(n, delta, variance=p * (1 - p)),
        "empirical_bernstein": abs(mean - p)
        > theory.empirical_bernstein_radius(n, delta, sample_variance=variance),
        "kl_inverse": p > theory.kl_inverse(mean, budget),
        "kl_inverse_lower": p < theory.kl_inverse_lower(mean, budget),
        "binomial_upper_bound": p > theory.binomial_upper_bound(seen, n, delta),
    }
    for bound, failed in outcomes.items():
        yield bound, f"one hypothesis with error {p:g}", failed[index]


def _occupancy(n: int, delta: float, trials: int, generator: np.random.Generator) -> Outcomes:
    def occupied(count: int) -> np.ndarray:
        bins = np.zeros((count, n), bool)
        np.put_along_axis(bins, generator.integers(n, size=(count, n)), True, axis=1)
        return bins.mean(axis=1)

    excess = in_chunks(occupied, trials, n) - (1 - (1 - 1 / n) ** n)
    setting = "the share of n bins that n balls occupy"
    yield "mcdiarmid", setting, abs(excess) > theory.mcdiarmid_radius(n, delta)


def _classes(n: int, delta: float, trials: int, generator: np.random.Generator) -> Outcomes:
    size = 2**_BITS
    rank = np.arange(1, size + 1)
    radii = {
        "finite_class": theory.finite_class_radius(n, size, delta),
        "bit_count": theory.bit_count_radius(n, _BITS, delta),
        "countable_class": theory.countable_class_radius(n, 1 / (rank * (rank + 1)), delta),
    }
    single, epsilon = theory.hoeffding_radius(n, delta), 0.1
    # One hypothesis is better than the rest by just over ε, so picking any other is a failure.
    errors = np.where(rank == size, 0.499 - epsilon, 0.5)
    enough = int(theory.pac_sample_size(epsilon, size, delta))

    def draw(count: int) -> np.ndarray:
        gaps = 0.5 - generator.binomial(n, 0.5, (count, size)) / n
        uniform = [(abs(gaps) > radius).any(axis=1) for radius in radii.values()]
        picked = generator.binomial(enough, errors, (count, size)).argmin(axis=1)
        wrong = errors[picked] > errors.min() + epsilon
        return np.stack([*uniform, gaps.max(axis=1) > single, wrong], axis=1)

    *too_large, wrong = in_chunks(draw, trials, size).T
    for bound, failed in zip([*radii, "chosen_after_the_sample"], too_large, strict=True):
        yield bound, f"{size} independent hypotheses with error 1/2", failed
    yield "pac", f"ERM over {size} hypotheses, with ε = {epsilon:g} and {enough} points", wrong


def _thresholds(n: int, delta: float, trials: int, generator: np.random.Generator) -> Outcomes:
    gaps = threshold_gaps(generator, trials, n)
    for bound, radius in threshold_radii(n, delta).items():
        yield bound, "all thresholds, on noisy labels", gaps > radius


@jit("delta")
def _upper_limits(keys: jax.Array, table: np.ndarray, delta: float) -> jax.Array:
    def limit(key: jax.Array) -> jax.Array:
        return theory.empirical_rademacher(key, table, draws=32, delta=delta).upper

    return jax.lax.map(limit, keys, batch_size=min(len(keys), 1000))
