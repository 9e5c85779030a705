"""The network that `certify` trains when it is given no model: dense layers with ReLUs."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import jit
from uc_jax.data.inputs import to_numpy
from uc_jax.networks.mlp import Params, from_layers, to_layers
from uc_jax.pac_bayes.design import Design, FeatureMap

MAX_WEIGHTS = 10**8


def relu_network(params: Params, x: jax.Array) -> jax.Array:
    """The built-in network's outputs, in the full float32 that is certified, on any device."""
    for index, (kernel, bias) in enumerate(to_layers(params)):
        x = jnp.matmul(jax.nn.relu(x) if index else x, kernel, precision="highest") + bias[None]
    return x


def initial_params(design: Design, inputs: int, outputs: int, *, biased: bool) -> Params:
    """Normal hidden kernels that keep an input's length, and a last layer of zeros.

    If `biased`, hidden biases are drawn as their kernels are, so that the units do not all bend at
    the inputs' centre. Otherwise they are 0.
    """
    *shapes, last = itertools.pairwise([inputs, *(design.hidden or ()), outputs])
    _checks.at_most("the number of weights", sum(map(math.prod, [*shapes, last])), MAX_WEIGHTS)
    layers: list[Any] = []
    for index, (rows, units) in enumerate(shapes):
        noise = _normal(design.seeds.key_for(f"layer {index}"), (rows + biased, units))
        drawn = np.float32(math.sqrt(2 / units)) * np.asarray(noise)
        layers.append((drawn[:rows], drawn[rows] if biased else np.zeros_like(drawn[0])))
    layers.append((np.zeros(last, np.float32), np.zeros(outputs, np.float32)))
    return from_layers(layers)


@dataclasses.dataclass(frozen=True)
class Flattened:
    """A feature map whose result for each point is one vector, as the built-in network takes."""

    features: FeatureMap

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return to_numpy(self.features(x)).reshape(len(x), -1)


@jit("shape")
def _normal(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return jax.random.normal(key, shape, "float32")
