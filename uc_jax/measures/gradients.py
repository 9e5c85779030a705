"""Measures from each point's gradient."""

import functools
import math
from collections.abc import Callable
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
    return Value(math.sqrt(finite(float(sum_over_batches(context, _radial_squares, ())))), note)


@differentiating()
def _gradient_noise(context: Context) -> Value:
    model, vector, note = context.classifier, weight_vector(context), smooth_note(context)
    size = min(max(2 * batch_entries() // len(vector), 1), model.batch_size)
    each = context.tracked("gradients", padded_batches(context, size), -(-context.n // size))
    moments = total(model, _moments, [vector.shape, ()], each, vector)
    mean, square = (np.asarray(x, float) for x in moments)
    return Value(max(finite(square - mean @ mean), 0), note)


def _radial_squares(model: CheckedModel, batch: PaddedBatch, vector: jax.Array) -> jax.Array:
    """The batch's part of the mean of ⟨w, ∇ℓ⟩²."""
    x, y = batch.x, batch.y
    _, slopes = jax.jvp(lambda w: smooth_losses(with_vector(model, w), x, y), [vector], [vector])
    return jnp.sum(batch.share * slopes**2)


def _moments(model: CheckedModel, batch: PaddedBatch, vector: jax.Array) -> list[jax.Array]:
    """The batch's parts of the mean gradient, and of the mean of its squared length."""

    def gradient(x: jax.Array, y: jax.Array) -> Any:
        point = x[None], y[None]
        return jax.grad(lambda w: smooth_losses(model.replacing(w), *point)[0])(model.trained)

    squares = jax.vmap(functools.partial(_squared_length, gradient))(batch.x, batch.y)
    return [jax.grad(batch_loss, 2)(model, batch, vector), jnp.sum(batch.share * squares)]


def _squared_length(function: Callable[..., Any], *arguments: Any) -> Any:
    """That of a function's arrays. An outer product's is the product of its factors'.

    One point's gradient in a dense layer is such a product, and so is never formed.
    """
    closed = jax.make_jaxpr(function)(*arguments)
    made_by: dict[Any, Any] = {id(x.outvars[0]): x for x in closed.jaxpr.eqns if x.outvars}

    def factors(array: Any) -> list[Any]:
        step = made_by.get(id(array))
        if step and step.primitive.name in ("transpose", "reshape"):
            return factors(step.invars[0])
        if step and step.primitive.name == "dot_general":
            (summed, _), (shared, _) = step.params["dimension_numbers"]
            if all(step.invars[0].aval.shape[axis] == 1 for axis in (*summed, *shared)):
                return step.invars
        return [array]

    wanted, tree = jax.tree.flatten([*map(factors, closed.jaxpr.outvars)])
    found = jax.core.eval_jaxpr(closed.jaxpr.replace(outvars=wanted), closed.consts, *arguments)
    squares = [jnp.sum(jnp.square(jnp.asarray(x, jnp.float32))) for x in found]
    return sum(map(math.prod, jax.tree.unflatten(tree, squares)))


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
