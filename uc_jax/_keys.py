"""Random keys that depend on a run's identity and on nothing else."""

import hashlib
import json

import jax
import numpy as np


def identity_key(*identity: str | float) -> jax.Array:
    """A PRNG key derived from a hash of `identity`, such as an experiment's name and a seed.

    The PRNG implementation is fixed, so `jax_default_prng_impl` cannot change a result.
    """
    digest = hashlib.sha256(json.dumps(identity).encode()).digest()
    words = jax.device_put(np.frombuffer(digest[:8], "<u4"))
    return jax.random.wrap_key_data(words, impl="philox4x32")


def child_key(key: jax.Array, purpose: str) -> jax.Array:
    """An independent key for each purpose. Unlike `jax.random.split`, it compiles nothing."""
    return identity_key(*np.asarray(jax.random.key_data(key)).tolist(), purpose)


def host_generator(key: jax.Array) -> np.random.Generator:
    """A NumPy generator seeded by `key`, for draws of varying size, which JAX would recompile."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
