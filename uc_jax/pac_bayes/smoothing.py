"""The mean of any function of Gaussian outputs, with gradients from its values alone.

By Stein's identity, E f(μ + σz) has the slope E[f z]/σ in μ, and E[f (z² - 1)]/σ in σ. So a loss
may be flat, or jump, and still be trained for.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

# The mirrored pairs of draws for a row in a training step.
PAIRS = 4
# On a whole sample, the most entries in an array of draws, and the most pairs.
_ENTRIES, _MOST_PAIRS = 2**21, 32


def pairs_for(shape: tuple[int, ...]) -> int:
    """As many mirrored pairs of draws, for outputs of this shape, as fit a fixed budget."""
    pairs = 2 ** (max(_ENTRIES // (2 * math.prod(shape)), 1).bit_length() - 1)
    return min(max(pairs, PAIRS), _MOST_PAIRS)


def stratified(key: jax.Array, shape: tuple[int, ...], pairs: int) -> jax.Array:
    """Uniform numbers of shape (rows, pairs, outputs), for a power of two of `pairs`.

    Each row has a lattice with a random shift, so each output covers the unit interval evenly.
    """
    rows, outputs = shape
    lattice = np.outer(np.arange(pairs), 2 * np.arange(outputs) + 1) % pairs / pairs
    shift = jax.random.uniform(key, (rows, 1, outputs), jnp.float32)
    return (shift + np.float32(lattice[None])) % 1


def mirrored_noise(key: jax.Array, shape: tuple[int, ...], pairs: int) -> jax.Array:
    """Standard normal noise of shape (rows, 2 pairs, outputs), from `stratified` numbers."""
    centred = jnp.clip(2 * stratified(key, shape, pairs) - 1, -1 + 1e-6, 1 - 1e-6)
    noise = math.sqrt(2) * jax.lax.erf_inv(centred)
    return jnp.concatenate([noise, -noise], axis=1)


def successes(key: jax.Array, log_chances: jax.Array, draws: int) -> jax.Array:
    """Ones with each row's chance and zeros otherwise, of shape (rows, draws)."""
    uniform = stratified(key, (len(log_chances), 1), draws)[..., 0]
    return jnp.float32(uniform < jnp.exp(log_chances)[:, None])


def blur(targets: str | None) -> float:
    """The noise that smooths outputs with none of their own, relative to their scale."""
    return 0.05 if targets == "values" else 0.5


def drawn(mean: jax.Array, std: jax.Array, noise: jax.Array) -> jax.Array:
    """The outputs at this noise. No gradient passes, so a loss needs no derivative."""
    return jax.lax.stop_gradient(mean[:, None] + std[:, None] * noise)


def smoothed(values: jax.Array, mean: jax.Array, std: jax.Array, noise: jax.Array) -> jax.Array:
    """Each row's mean of the (rows, draws) `values`, which a function took at the `drawn` outputs.

    It has Stein's gradients in `mean` and `std`.
    """
    fixed = jax.lax.stop_gradient
    average = fixed(values).mean(axis=1)
    excess = (fixed(values) - average[:, None])[..., None]
    slopes = (excess * noise).mean(axis=1), (excess * noise**2).mean(axis=1)
    change = slopes[0] * (mean - fixed(mean)) + slopes[1] * (std - fixed(std))
    return average + (change / fixed(std)).sum(axis=1)


def convex_loss(
    targets: str | None, outputs: jax.Array, y: jax.Array, scale: jax.Array
) -> jax.Array:
    """Each row's usual training loss for this kind of target, which has a slope everywhere.

    It leads the first steps, since a capped or flat loss gives no sign of a distant target. It is
    0 where the outputs are not one for each entry of the target.
    """
    if targets == "classes":
        logits = jnp.pad(outputs, [(0, 0), (int(outputs.shape[1] == 1), 0)])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y)
    if outputs.size != y.size:
        return jnp.zeros(len(y), outputs.dtype)
    y = y.reshape(outputs.shape).astype(outputs.dtype)
    if targets == "labels":
        return optax.sigmoid_binary_cross_entropy(outputs, y).mean(axis=1)
    return abs(outputs - y).mean(axis=1) / scale.astype(outputs.dtype)
