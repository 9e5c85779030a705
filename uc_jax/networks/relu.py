"""A study's built-in networks."""

import flax.linen as nn
import jax
import jax.numpy as jnp

# The collection in which a network finds its dropout rate, so that one program serves all rates.
RATES = "rates"
_HE, _EXACT = nn.initializers.he_normal(), jax.lax.Precision.HIGHEST
_SMALLEST_SIDE = 4


class ReluNetwork(nn.Module):
    """`depth - 1` hidden ReLU layers, each followed by dropout, and a dense layer.

    Convolutions are 3 × 3, and have a stride of 2 while the image's sides exceed 4.
    """

    width: int
    depth: int
    classes: int
    convolutional: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(*x.shape[:3], -1) if self.convolutional else x.reshape(len(x), -1)
        for _ in range(self.depth - 1):
            if self.convolutional:
                stride = 1 + (min(x.shape[1:3]) > _SMALLEST_SIDE)
                x = nn.relu(
                    nn.Conv(self.width, (3, 3), stride, kernel_init=_HE, precision=_EXACT)(x)
                )
            else:
                x = nn.relu(nn.Dense(self.width, kernel_init=_HE, precision=_EXACT)(x))
            if train and self.has_variable(RATES, "dropout"):
                x = _dropped(self.make_rng("dropout"), self.get_variable(RATES, "dropout"), x)
        return nn.Dense(self.classes, precision=_EXACT)(x.reshape(len(x), -1))


def _dropped(key: jax.Array, rate: jax.Array, x: jax.Array) -> jax.Array:
    kept = jax.lax.cond(
        rate > 0,
        lambda: jax.random.bernoulli(key, 1 - rate, x.shape),
        lambda: jnp.ones(x.shape, bool),
    )
    return jnp.where(kept, x / (1 - rate), 0)
