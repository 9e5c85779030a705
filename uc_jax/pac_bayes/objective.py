"""The chance that Gaussian logits pick the label, which makes the 0-1 loss differentiable."""

import math
from typing import Any

import jax
import jax.numpy as jnp

_FAR = 6.0


def log_chance_right(noise: Any, mean: jax.Array, std: jax.Array, y: jax.Array) -> jax.Array:
    """For (points, outputs) independent normal logits, the logarithm of an unbiased estimate.

    It is exact for two classes. For more, only the label's logit is drawn, as a mirrored pair,
    from each point's standard normal `noise`.
    """
    if mean.shape[1] <= 2:
        lead = mean[:, 0] if mean.shape[1] == 1 else mean[:, 1] - mean[:, 0]
        return log_normal_cdf(jnp.where(y == 1, lead, -lead) / jnp.linalg.norm(std, axis=1))
    own = jax.nn.one_hot(y, mean.shape[1], dtype=bool)
    noise = noise[:, None].astype(mean.dtype)

    def given(noise: jax.Array) -> jax.Array:
        drawn = jnp.sum(mean + std * noise, axis=1, where=own, keepdims=True)
        return jnp.sum(log_normal_cdf((drawn - mean) / std), axis=1, where=~own)

    return jnp.logaddexp(*jax.vmap(given)(jnp.stack([noise, -noise]))) - math.log(2)


def log_normal_cdf(z: jax.Array) -> jax.Array:
    """ln Φ(z), with a flatter tail: there the chance is 0 anyway, and float32 loses the slope."""
    inside = jnp.log(jax.lax.erfc(jnp.clip(z, -_FAR, _FAR) * -math.sqrt(0.5)) / 2)
    # With `log1p`, a CPU takes six times as long over the whole.
    beyond = jnp.log(1 + jax.nn.relu(-_FAR - z))
    return inside - beyond * (_FAR + beyond / 2)


def next_slope_ratio(ratio: jax.Array, error: jax.Array, budget: jax.Array) -> jax.Array:
    """A Newton step toward the kl bound's slope in the error, over its slope in the budget.

    That ratio is the log odds of the bound less those of the error. The gradient of
    `ratio * error + budget` is a multiple of the bound's, and does not vanish where the bound is 1.
    """
    q = jnp.clip(error, 1e-4, 0.99)
    total = 1 + q * jnp.expm1(ratio)
    excess, slope = jnp.log(total) - q * ratio - budget, q * jnp.exp(ratio) / total - q
    return jnp.clip(ratio - excess / slope, 0.02, 10)
