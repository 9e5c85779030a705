"""Distributions of the noise's entries, and checks of a user's."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError, first_line
from uc_jax._jax import is_outermost
from uc_jax.surrogate.noise import as_philox

Noise = Callable[[jax.Array, tuple[int, ...]], jax.Array]

# A check looks at this many draws, and objects to a statistic that is this many deviations off.
_PROBE_SHAPE, _DEVIATIONS = (512, 256), 6


def uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return math.sqrt(3) * jax.random.uniform(as_philox(key), shape, jnp.float32, -1, 1)


def rademacher(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.where(uniform(key, shape) < 0, jnp.float32(-1), jnp.float32(1))


def laplace(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jax.random.laplace(as_philox(key), shape, jnp.float32) / math.sqrt(2)


def student(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Student's t with 5 degrees of freedom, by Bailey's polar method, which rejects no draw."""
    u, v = jax.random.uniform(as_philox(key), (2, *shape), jnp.float32)
    return jnp.sqrt(3 * jnp.expm1(-0.4 * jnp.log1p(-u))) * jnp.cos(math.pi * v)


#: Symmetric distributions with mean 0 and variance 1, by name, for `Setting.noise`.
NOISES: dict[str, Noise] = {"gaussian": jax.random.normal} | {
    noise.__name__: noise for noise in (rademacher, uniform, laplace, student)
}


def require_standardised(noise: Noise) -> None:
    """Refuses noise whose draws show that its mean is not 0, or its variance not 1."""
    if (z := _probe(noise)) is None:
        return
    slack = _DEVIATIONS / math.sqrt(z.size)
    # Heavy tails make a sample's variance unreliable. Capped squares still limit it from below.
    squares, capped = z**2, np.minimum(z**2, 100)
    too_wide = capped.mean() - slack * capped.std() > 1.01
    too_narrow = squares.mean() + slack * squares.std() < 0.9
    if abs(z.mean()) > slack or too_wide or too_narrow:
        raise InputError(
            f"noise must have mean 0 and variance 1, but its draws have {z.mean():.2f} and "
            f"{z.var():.2f}: shift and scale it"
        )


def is_symmetric(noise: Noise) -> bool:
    """False if the draws z and -z differ in distribution, by a Kolmogorov-Smirnov statistic."""
    if (z := _probe(noise)) is None:
        return True
    # Under symmetry this count is a random walk of at most z.size steps.
    excess = np.searchsorted(z, z, "right") - np.searchsorted(-z[::-1], z, "right")
    return bool(np.abs(excess).max() <= _DEVIATIONS * math.sqrt(z.size))


def _probe(noise: Noise) -> np.ndarray | None:
    """Sorted draws. None for a built-in noise, and for one that closes over a traced value."""
    if any(noise is known for known in NOISES.values()):
        return None
    if not callable(noise):
        raise InputError(
            f"noise must be a function of (key, shape), such as one of NOISES, not {noise!r}"
        )
    try:
        with jax.core.eval_context():
            key = jax.random.key(0, impl="threefry2x32")
            # Tracing refuses NumPy's generators that read the key.
            jax.eval_shape(lambda key: noise(key, _PROBE_SHAPE), key)
            z, again = (np.asarray(noise(key, _PROBE_SHAPE), float) for _ in range(2))
    except (jax.errors.UnexpectedTracerError, jax.errors.TracerArrayConversionError) as error:
        if not is_outermost():
            return None
        raise InputError(f"noise must be written in JAX: {first_line(error)}") from error
    except Exception as error:
        raise InputError(f"noise(key, shape) fails with {first_line(error)}") from error
    if z.shape != _PROBE_SHAPE or not np.isfinite(z).all():
        raise InputError("noise(key, shape) must give finite numbers, in an array of that shape")
    if not np.array_equal(z, again):
        raise InputError("noise must draw from its key with jax.random, or all trials share draws")
    return np.sort(z, axis=None)
