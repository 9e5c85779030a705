"""Measures from each point's gradient."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    DIFFERENTIABLE,
    PaddedBatch,
    batch_loss,
    differentiating,
    finite,
    padded_batches,
    smooth_losses,
    smooth_note,
    sum_over_batches,
    total,
    weight_vector,
    with_vector,
)
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.parameters import JIANG
from uc_jax.networks.function import CheckedModel, batch_entries


@differentiating()
def _fisher_rao(context: Context) -> Value:
    note = smooth_note(context)
    return Value(math.sqrt(finite(float(sum_over_batches(context, _radial_squares)))), note)


@differentiating()
def _gradient_noise(context: Context) -> Value:
    model, vector, note = context.classifier, weight_vector(context), smooth_note(context)
    size = min(max(2 * batch_entries() // len(vector), 1), model.batch_size)
    each = context.tracked("gradients", padded_batches(context, size), -(-context.n // size))
    moments = total(model.run(_moments, batch, vector) for batch in each)
    mean, square = (np.asarray(x, float) for x in moments)
    return Value(max(finite(square - mean @ mean), 0), note)


def _radial_squares(model: CheckedModel, batch: PaddedBatch, vector: jax.Array) -> jax.Array:
    """The batch's part of the mean of ⟨w, ∇ℓ⟩²."""
    x, y = batch.x, batch.y
    _, slopes = jax.jvp(lambda w: smooth_losses(with_vector(model, w), x, y), [vector], [vector])
    return jnp.sum(batch.share * slopes**2)


def _moments(
    model: CheckedModel, batch: PaddedBatch, vector: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The batch's parts of the mean gradient, and of the mean of its squared length."""

    def square(x: jax.Array, y: jax.Array) -> Any:
        point = x[None], y[None]
        # Array by array, a dense layer's gradient is summed without being stored.
        gradient = jax.grad(lambda w: smooth_losses(model.replacing(w), *point)[0])(model.trained)
        return sum(jnp.sum(jnp.square(x.astype(jnp.float32))) for x in gradient.values())

    mean = jax.grad(batch_loss, 2)(model, batch, vector)
    return mean, jnp.sum(batch.share * jax.vmap(square)(batch.x, batch.y))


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
