"""Random numbers by their index, so that a matrix is the same in whichever tiles it is drawn.

`jax.random` has no way to start inside a stream, and its normals cost twice as much on a CPU.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

_ROUNDS, _MULTIPLIER, _KEY_STEP = 10, np.uint32(0xD256D193), np.uint32(0x9E3779B9)
# The Taylor series of sin(πx), in x², which is right to float32's precision for |x| ≤ ½.
_SINE = [(-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in range(11, 0, -2)]


def as_philox(key: jax.Array) -> jax.Array:
    """A key of JAX's Philox, which both runs and compiles faster than its default generator."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="philox4x32")


def random_words(seed: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Philox2x32-10 (Salmon et al. 2011), of key `seed[0]` and counter `(index, seed[1])`."""
    key, left, right = seed[0], index.astype(jnp.uint32), seed[1]
    for _ in range(_ROUNDS):
        left, right = jax.lax.mulhi(left, _MULTIPLIER) ^ key ^ right, left * _MULTIPLIER
        key += _KEY_STEP
    return left, right


def normal_pairs(seed: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two independent standard normals for each index, by Box and Muller's method."""
    first, second = (
        jax.lax.bitcast_convert_type(word, jnp.int32).astype(jnp.float32)
        for word in random_words(seed, index)
    )
    radius = jnp.sqrt(jnp.maximum(-2 * jnp.log((jnp.abs(first) + 0.5) * 2.0**-31), 0))
    turns = second * 2.0**-32
    sine, cosine = _sin_pi(turns), _sin_pi(0.5 - jnp.abs(turns))
    # Those are of half the angle.
    return radius * (cosine**2 - sine**2), radius * 2 * sine * cosine


def _sin_pi(x: jax.Array) -> jax.Array:
    """XLA's own sine is not vectorised on a CPU."""
    return x * functools.reduce(lambda total, term: total * x**2 + term, _SINE)
