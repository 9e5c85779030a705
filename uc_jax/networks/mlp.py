"""The ReLU network of Nagarajan and Kolter (2019)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from uc_jax import _checks
from uc_jax._jax import separate_sums

MAX_DEPTH = 256
MAX_WIDTH = 262_144

Params = Any


def _glorot_bias(key: jax.Array, shape: tuple[int], dtype: Any = jnp.float32) -> jax.Array:
    # Nagarajan and Kolter draw a bias as a (1, out) matrix.
    return nn.initializers.glorot_uniform()(key, (1, *shape), dtype)[0]


class MLP(nn.Module):
    """A fully connected ReLU network, as a Flax linen module.

    It maps inputs of shape (..., features) to logits of shape (..., outputs). Kernels and biases
    are initialised Glorot uniform, and matrix products use the highest precision. The layers are
    named `Dense_0`, `Dense_1` and so on.

    Attributes:
        width: the number of units in each hidden layer.
        depth: the number of dense layers. Depth 2 is one hidden layer. Depth 1 is a linear model,
            which ignores `width`.
        outputs: the number of logits, at least 2.

    References:
        Nagarajan and Kolter, 2019.

    Examples:
        >>> params = MLP(width=8).init(jax.random.key(0), jnp.zeros(3))
        >>> MLP(width=8).apply(params, jnp.zeros((5, 3))).shape
        (5, 2)
    """

    width: int = 1000
    depth: int = 2
    outputs: int = 2

    def __post_init__(self) -> None:
        _checks.whole("width", self.width, 1, MAX_WIDTH)
        _checks.whole("depth", self.depth, 1, MAX_DEPTH)
        _checks.whole("outputs", self.outputs, 2, MAX_WIDTH)
        super().__post_init__()

    @nn.compact
    @separate_sums()
    def __call__(self, x: jax.Array) -> jax.Array:
        for layer, features in enumerate([self.width] * (self.depth - 1) + [self.outputs]):
            x = nn.Dense(
                features,
                kernel_init=nn.initializers.glorot_uniform(),
                bias_init=_glorot_bias,
                precision=jax.lax.Precision.HIGHEST,
            )(nn.relu(x) if layer else x)
        return x


Layer = tuple[jax.Array, jax.Array]


def to_layers(params: Params) -> list[Layer]:
    """An `MLP`'s (kernel, bias) pairs, from input to output."""
    named = params["params"]
    return [(named[f"Dense_{i}"]["kernel"], named[f"Dense_{i}"]["bias"]) for i in range(len(named))]


def from_layers(layers: list[Layer]) -> Params:
    """An `MLP`'s parameter tree, from its (kernel, bias) pairs. The inverse of `to_layers`."""
    named = {
        f"Dense_{i}": {"kernel": kernel, "bias": bias} for i, (kernel, bias) in enumerate(layers)
    }
    return {"params": named}
