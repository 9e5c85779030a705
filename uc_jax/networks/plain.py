"""Rebuilds an MLP's forward function from a parameter tree that came without its code."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import separate_sums
from uc_jax.networks.layers import (
    Leaf,
    in_order,
    kernels_and_biases,
    laid_out,
    layer_of,
    named_layout,
)
from uc_jax.networks.mlp import Params

ACTIVATIONS = ("relu", "leaky_relu", "tanh", "sigmoid", "gelu", "silu", "elu", "softplus")
LAYOUTS = {"in_out": "(in, out)", "out_in": "(out, in)"}


def plain_mlp(
    params: Params, activation: str, layout: str = "auto"
) -> tuple[Callable[[Params, jax.Array], jax.Array], str]:
    """Builds an MLP's forward function from its weights.

    The layers' order is inferred as in `ordered_kernels`. The function flattens each example, and
    applies no activation after the last layer.

    Args:
        params: a pytree of dense kernels and, optionally, their biases.
        activation: `relu`, `leaky_relu`, `tanh`, `sigmoid`, `gelu`, `silu`, `elu` or `softplus`,
            as `jax.nn` defines them.
        layout: `in_out` for (in, out) matrices, `out_in` for (out, in), or `auto`, which goes by
            the names (`kernel` is `in_out`, `weight` is `out_in`), or else by the shapes.

    Returns:
        `(apply_fn, description)`. `apply_fn(params, x)` maps a batch of shape (points, ...) to
        logits of shape (points, outputs). The description names the inferred order and layout.

    Raises:
        InputError: if the arrays fit neither layout, or both.

    Examples:
        >>> params = [{"kernel": jnp.ones((3, 8))}, {"kernel": jnp.ones((8, 2))}]
        >>> apply_fn, description = plain_mlp(params, "relu")
        >>> apply_fn(params, jnp.ones((5, 3))).shape
        (5, 2)
        >>> description
        "'0/kernel', '1/kernel' as (in, out) matrices, with relu between them"
    """
    function = getattr(jax.nn, _checks.one_of("mlp", activation, ACTIVATIONS))
    kernels, biases = kernels_and_biases(params)
    if _checks.one_of("mlp_layout", layout, ["auto", *LAYOUTS]) == "auto":
        layout = named_layout(kernels) or layout
    fitting, errors = {}, []
    for choice in LAYOUTS if layout == "auto" else [layout]:
        try:
            fitting[choice] = _layers(laid_out(kernels, choice), biases)
        except _checks.InputError as error:
            errors.append(f"as {LAYOUTS[choice]} matrices, {error}")
    if len(fitting) != 1:
        problem = "the shapes fit both layouts" if fitting else "; ".join(errors)
        raise _checks.InputError(f"{problem}. Set mlp_layout, or give the model's own function")
    ((layout, layers),) = fitting.items()

    @separate_sums()
    def apply_fn(params: Params, x: jax.Array) -> jax.Array:
        arrays = {
            leaf.name: jnp.asarray(leaf.array, float)
            for leaf in itertools.chain(*kernels_and_biases(params))
        }
        x = x.reshape(len(x), -1).astype(float)
        for index, (kernel, bias) in enumerate(layers):
            matrix = arrays[kernel].T if layout == "out_in" else arrays[kernel]
            x = jnp.matmul(function(x) if index else x, matrix, precision="highest")
            x = x + arrays[bias].reshape(1, -1) if bias else x
        return x

    names = ", ".join(repr(kernel) for kernel, _ in layers)
    return apply_fn, f"{names} as {LAYOUTS[layout]} matrices, with {activation} between them"


def _layers(kernels: list[Leaf], biases: list[Leaf]) -> list[tuple[str, str | None]]:
    """The names of each kernel and its bias."""
    unused = {layer_of(bias): bias for bias in biases}
    layers = []
    for kernel in in_order(kernels):
        bias = unused.pop(layer_of(kernel), None)
        if bias and np.size(bias.array) != kernel.array.shape[1]:
            raise _checks.InputError(f"{bias.name!r} does not have the length of its layer")
        layers.append((kernel.name, bias.name if bias else None))
    if stray := {bias.name for bias in biases} - {bias for _, bias in layers}:
        raise _checks.InputError(f"{min(stray)!r} belongs to no kernel")
    return layers
