"""Measures from each point's gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    DIFFERENTIABLE,
    Batch,
    Function,
    differentiating,
    finite,
    landscape,
    one_pass,
)
from uc_jax.measures.measure import Measure
from uc_jax.measures.parameters import JIANG

# The entries of the gradients that are held at once.
_ENTRIES = 2**24


@differentiating()
def _fisher_rao(context: Context) -> float:
    slopes = ((x, landscape(context).run(_radial_slopes, x)) for x in one_pass(context))
    return math.sqrt(finite(sum(x.share @ np.square(z, dtype=float) for x, z in slopes)))


@differentiating()
def _gradient_noise(context: Context) -> float:
    at = landscape(context)
    size = min(max(_ENTRIES // len(at.vector), 1), context.classifier.batch_size)
    mean, square = np.zeros(len(at.vector)), 0.0
    for batch in context.tracked("gradients", one_pass(context, size), -(-context.n // size)):
        part, squares = jax.device_get(at.run(_moments, batch))
        mean, square = mean + part, square + batch.share @ squares.astype(float)
    return max(finite(square - mean @ mean), 0)


def _radial_slopes(
    function: Function, vector: jax.Array, arrays: list[jax.Array], batch: Batch
) -> jax.Array:
    return jax.jvp(lambda w: function.losses(w, arrays, batch), (vector,), (vector,))[1]


def _moments(
    function: Function, vector: jax.Array, arrays: list[jax.Array], batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """The batch's part of the mean gradient, and the squared length of each point's."""

    def square(point: Batch) -> Any:
        def loss(moved: dict[int, jax.Array]) -> jax.Array:
            own = [moved.get(index, array) for index, array in enumerate(arrays)]
            return function._replace(trained=()).losses(vector[:0], own, point)[0]

        # Array by array, a dense layer's gradient is summed without being stored.
        gradient = jax.grad(loss)({index: arrays[index] for index in function.trained})
        return sum(jnp.sum(jnp.square(x.astype(jnp.float32))) for x in gradient.values())

    mean = jax.grad(lambda w: jnp.sum(batch.share * function.losses(w, arrays, batch)))(vector)
    return mean, jax.vmap(square)(jax.tree.map(lambda x: x[:, None], batch))


GRADIENTS = (
    Measure(
        "fisher_rao",
        _fisher_rao,
        formula=r"the root mean square of $\langle w, \nabla \ell\rangle$ over the training points",
        cost="two forward passes",
        needs=DIFFERENTIABLE,
        source="Liang, Poggio, Rakhlin and Stokes 2019",
    ),
    Measure(
        "gradient_noise",
        _gradient_noise,
        formula=r"the variance of $\nabla \ell$ over the training points, summed over the weights",
        cost="a gradient for each point",
        needs=DIFFERENTIABLE,
        source=JIANG,
    ),
)
