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
# Up to so many inputs are taken for a table's columns, each with a meaning of its own.
_MOST_COLUMNS = 256


def relu_network(params: Params, x: jax.Array) -> jax.Array:
    """The built-in network's outputs, in the full float32 that is certified, on any device."""
    for index, (kernel, bias) in enumerate(to_layers(params)):
        x = jnp.matmul(jax.nn.relu(x) if index else x, kernel, precision="highest") + bias[None]
    return x


def initial_params(design: Design, inputs: int, outputs: int, *, biased: bool) -> Params:
    """Normal hidden kernels that keep an input's length, and a last layer of zeros.

    If `biased`, hidden biases are drawn as their kernels are, so that the units do not all bend at
    the inputs' centre, and most of a table's first units read few columns. Otherwise they are 0.
    """
    *shapes, last = itertools.pairwise([inputs, *(design.hidden or ()), outputs])
    _checks.at_most("the number of weights", sum(map(math.prod, [*shapes, last])), MAX_WEIGHTS)
    layers: list[Any] = []
    for index, (rows, units) in enumerate(shapes):
        noise = _normal(design.seeds.key_for(f"layer {index}"), (rows + biased, units))
        drawn = np.float32(math.sqrt(2 / units)) * np.asarray(noise)
        kernel = drawn[:rows]
        if biased and not index and design.features == "none" and rows <= _MOST_COLUMNS:
            order = _normal(design.seeds.key_for("columns of units"), drawn.shape)
            kernel = _on_few_columns(kernel, np.asarray(order)[:rows])
        layers.append((kernel, drawn[rows] if biased else np.zeros_like(drawn[0])))
    layers.append((np.zeros(last, np.float32), np.zeros(outputs, np.float32)))
    return from_layers(layers)


def _on_few_columns(kernel: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Half the units read one input, a quarter two, and the rest all, with the same variance.

    A table's target is often near a sum of functions of one or two columns, which then cost few
    nats. Each unit keeps the inputs that are least in its column of `order`.
    """
    rows, units = kernel.shape
    counts = np.resize([1, 1, min(2, rows), rows], units)
    is_kept = order.argsort(axis=0, kind="stable").argsort(axis=0) < counts
    return np.where(is_kept, kernel * np.sqrt(rows / counts), 0).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Flattened:
    """A feature map whose result for each point is one vector, as the built-in network takes."""

    features: FeatureMap

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return to_numpy(self.features(x)).reshape(len(x), -1)


@jit("shape")
def _normal(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    return jax.random.normal(key, shape, "float32")
