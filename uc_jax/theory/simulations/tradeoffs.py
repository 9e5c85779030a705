"""Two U-shaped curves: bias against variance, and approximation against estimation error."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import theory
from uc_jax._jax import jit
from uc_jax._keys import identity_key
from uc_jax.theory.simulations.sampling import in_chunks, stream

# The inputs are fixed, so that a least-squares fit has an exact bias and variance.
DESIGN, NOISE_STD = np.linspace(-1, 1, 25), 0.4
_TEST_INPUTS = np.linspace(-1, 1, 101)
DEGREES = range(17)
# Independent batches of trials, whose spread gives the intervals.
_BATCHES = 20
BINS = [2**power for power in range(9)]
_AMPLITUDE, _FREQUENCY = 0.4, 2 * math.pi * 1.3


def polynomial_fits(trials: int, seed: int) -> theory.BiasVariance:
    """Fits polynomials to sin(πx). Each term has shape (batches of trials, degrees)."""
    keys = jax.random.split(identity_key("bias_variance", seed), _BATCHES)
    batches = jax.device_get(_batches(keys, math.ceil(trials / _BATCHES)))
    return theory.BiasVariance(*(term.mean(axis=-1) for term in batches))


def histogram_fits(bins: int, n: int, trials: int, seed: int) -> theory.ErrorDecomposition:
    """The estimation and approximation error of ERM over histograms, in each trial."""
    positive = _positive_share(np.linspace(0, 1, bins + 1))
    cells, generator = np.concatenate([positive, 1 - positive]) / bins, stream(seed, f"bins {bins}")

    def errors(count: int) -> np.ndarray:
        ones, zeros = np.split(generator.multinomial(n, cells, count), 2, axis=1)
        return np.where(ones > zeros, 1 - positive, positive).mean(axis=1)

    best = np.minimum(positive, 1 - positive).mean()
    return theory.error_decomposition(in_chunks(errors, trials, 2 * bins), best, bayes_error())


@jit("trials")
def _batches(keys: jax.Array, trials: int) -> theory.BiasVariance:
    # JAX remembers its cast of a NumPy array, even when jax_enable_x64 changes.
    design, test = jnp.array(DESIGN.tolist()), jnp.array(_TEST_INPUTS.tolist())
    x = jnp.tile(test, (len(DEGREES), 1))
    problem = _fit_every_degree, lambda key, n: design, _noisy_sine, x
    return jax.lax.map(
        lambda key: theory.bias_variance(key, *problem, n=len(DESIGN), trials=trials), keys
    )


def _noisy_sine(key: jax.Array, x: jax.Array) -> jax.Array:
    noise = jax.random.normal(key, x.shape, jnp.float32).astype(x.dtype)
    return jnp.sin(jnp.pi * x) + NOISE_STD * noise


def _fit_every_degree(
    key: jax.Array, x_train: jax.Array, y_train: jax.Array, x: jax.Array
) -> jax.Array:
    """Row k is the fit of degree k: the first k + 1 terms in an orthonormal basis."""

    def chebyshev(inputs: jax.Array) -> jax.Array:
        return jnp.cos(jnp.outer(jnp.arccos(inputs), jnp.asarray(DEGREES, float)))

    q, r = jnp.linalg.qr(chebyshev(x_train))
    basis = jax.scipy.linalg.solve_triangular(r, chebyshev(x[0]).T, trans="T")
    return jnp.cumsum(basis * jnp.matmul(y_train, q, precision="highest")[:, None], axis=0)


def exact_bias_variance(degree: int) -> theory.BiasVariance:
    """The exact terms that `polynomial_fits` estimates."""
    at_test, at_design = (
        np.polynomial.legendre.legvander(x, degree) for x in (_TEST_INPUTS, DESIGN)
    )
    hat = at_test @ np.linalg.pinv(at_design)
    bias = hat @ np.sin(np.pi * DESIGN) - np.sin(np.pi * _TEST_INPUTS)
    parts = np.mean(bias**2), NOISE_STD**2 * np.mean(np.sum(hat**2, axis=1)), NOISE_STD**2
    return theory.BiasVariance(*np.append(parts, sum(parts)))


def _positive_share(edges: np.ndarray) -> np.ndarray:
    """The mean of P(y = 1 | x) = 1/2 + amplitude·sin(frequency·x) between the edges."""
    return 0.5 - _AMPLITUDE * np.diff(np.cos(_FREQUENCY * edges)) / (_FREQUENCY * np.diff(edges))


def bayes_error() -> float:
    """The least error that any classifier has on the histograms' problem."""
    edges = np.append(np.arange(0, 1, math.pi / _FREQUENCY), 1)
    positive = _positive_share(edges)
    return np.diff(edges) @ np.minimum(positive, 1 - positive)
