"""Many products with one Hessian, which share the work that does not depend on the direction."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from uc_jax._jax import accelerator_bytes, map_equations
from uc_jax.graph.roots import replaced_by
from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    PaddedBatch,
    batch_loss,
    padded_batches,
    total,
    weight_vector,
)
from uc_jax.networks.function import CheckedModel, batch_entries

# A CPU is twice as fast where a batch's largest value has at most this many entries.
_IN_CACHE = 2**19


def spare_bytes() -> int:
    """What the batches' kept passes may take, and what the Lanczos vectors may."""
    return (accelerator_bytes() or 2**32) // 4


def multiplier(context: Context, directions: int) -> Callable[[jax.Array], jax.Array]:
    """Gives the Hessian's products with a stack of `directions`, in one pass over the points.

    The forward pass and the first backward pass are kept if they fit. Otherwise each call reads the
    points again.
    """
    model, vector = context.classifier, weight_vector(context)
    fitting = batch_entries() / directions / model.point_entries
    if not accelerator_bytes():
        # Each batch reads all the weights too, so it should outweigh them.
        cached = max(_IN_CACHE / directions, 4 * len(vector)) / model.point_entries
        fitting = min(fitting, max(cached, 16))
    model = model.batched(min(model.batch_size, 2 ** int(math.log2(max(fitting, 1)))))
    batches, kept = functools.partial(padded_batches, context, model.batch_size), []
    for batch in batches():
        kept.append(model.run(_linearised, batch, vector))
        each = sum(array.nbytes for array in jax.tree.leaves(kept[0]))
        if each * math.ceil(context.n / model.batch_size) > spare_bytes():
            return lambda stack: total(model, _products, stack.shape, batches(), vector, stack)
    return lambda stack: total(model, _applied, stack.shape, kept, stack)


def _linearised(model: CheckedModel, batch: PaddedBatch, vector: jax.Array) -> Any:
    """The batch's part of the Hessian, as a function that is a pytree of the arrays it needs."""
    program = jax.make_jaxpr(functools.partial(batch_loss, model, batch))(vector)
    loss = jaxpr_as_fun(map_equations(_with_cheap_derivatives, program))
    return jax.linearize(jax.grad(lambda w: loss(w)[0]), vector)[1]


def _applied(model: CheckedModel, linear: Any, directions: jax.Array) -> jax.Array:
    return jax.vmap(linear)(directions)


def _products(model: CheckedModel, batch: PaddedBatch, vector: Any, directions: Any) -> jax.Array:
    return _applied(model, _linearised(model, batch, vector), directions)


def _with_cheap_derivatives(equation: JaxprEqn) -> JaxprEqn:
    """Rewrites two operations so that more of their work is done once for all directions."""
    name, params = equation.primitive.name, equation.params
    values: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
    if any(getattr(x, "dtype", None) != np.float32 for x in values):
        return equation
    if name == "reduce_window_max" and values[0].size <= 2**24:
        pool = functools.partial(equation.primitive.bind, **params)
        return replaced_by(functools.partial(_gathered, pool), equation)
    if name == "conv_general_dilated":
        channels = values[0].shape[params["dimension_numbers"].lhs_spec[1]]
        if channels <= 3 and params["feature_group_count"] == params["batch_group_count"] == 1:
            return replaced_by(functools.partial(_on_patches, params), equation)
    return equation


def _gathered(pool: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Max pooling that finds its winners once. Float32 holds their places, counted from 1."""
    places = lax.iota(jnp.float32, x.size).reshape(x.shape) + 1
    fixed, winners = jax.jvp(pool, [lax.stop_gradient(x)], [places])
    found = (
        x.ravel().at[winners.astype(jnp.int32) - 1].get(mode="clip", wrap_negative_indices=False)
    )
    # A window in which the padding wins has no place.
    return jnp.where(winners > 0, found, fixed)


def _on_patches(params: dict[str, Any], x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A convolution of an image's few channels, as a product with patches that are cut once."""
    given, of_kernel, result = params["dimension_numbers"]
    kernel, axes = kernel.transpose(of_kernel), tuple(range(x.ndim))
    window = {x: params[x] for x in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
    window["dimension_numbers"] = lax.ConvDimensionNumbers(given, axes, (1, 0, *axes[2:]))
    patches = lax.conv_general_dilated_patches(x, kernel.shape[2:], **window)
    found = kernel.reshape(len(kernel), -1) @ patches.reshape(len(patches), -1)
    return found.reshape(-1, *patches.shape[1:]).swapaxes(0, 1).transpose(np.argsort(result))
