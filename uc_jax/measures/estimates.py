"""A network's norms as JAX arrays that differentiate. No certificate uses them.

A convolution's spectral norm is a Lanczos estimate, which is never above the true one.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax._sharding import unsharded
from uc_jax.data.several import for_one_example
from uc_jax.graph.affine import Affine, Diagonal
from uc_jax.graph.chain import require_two_layers
from uc_jax.graph.conv import Axis, Conv
from uc_jax.graph.propagation import log_gains, require_lipschitz, safe_log
from uc_jax.graph.reading import graph_of
from uc_jax.measures import lanczos, operators
from uc_jax.measures.kernels import LayerNorms, euclidean, layer_norms, matrix_norm
from uc_jax.networks import ordered_kernels
from uc_jax.networks.frameworks import as_function
from uc_jax.networks.function import ApplyFn, of_weights, trace, weight_leaves
from uc_jax.networks.mlp import Params

_LANCZOS_STEPS = 48


class Estimate(NamedTuple):
    """Each layer's `norms` and `log_gains`, and the widths of the `hidden` layers."""

    norms: LayerNorms
    log_gains: jax.Array
    hidden: list[int]


def estimate_network(
    params: Params,
    init_params: Params,
    apply_fn: ApplyFn | None,
    example: Any,
    *,
    two_layers: bool = False,
) -> Estimate:
    """Reads the layers from `apply_fn`, or else takes the tree for a chain of dense layers."""
    if (apply_fn is None) != (example is None):
        raise InputError("apply_fn and example must be given together")
    params, init_params, example = unsharded((params, init_params, example))
    if apply_fn is None:
        norms = layer_norms(params, init_params)
        others = jnp.where(
            jnp.eye(len(norms.spectral), dtype=bool), 0, safe_log(norms.spectral)[None]
        )
        return Estimate(
            norms, others.sum(axis=1), [x.shape[1] for x in ordered_kernels(params)[:-1]]
        )
    apply_fn, params, init_params = as_function(apply_fn, params, init_params, example)
    apply_fn, one = for_one_example(apply_fn, example)
    weights = weight_leaves(params)
    traced = trace(of_weights(apply_fn, params), weights, one)
    graph, initial = graph_of(traced, weights, traced=True), None
    require_lipschitz(graph)
    if two_layers:
        require_two_layers(graph)
    if init_params is not None:
        start = weight_leaves(init_params)
        if jax.tree.map(np.shape, start) != jax.tree.map(np.shape, weights):
            raise InputError("init_params must have the names and shapes of params")
        initial = graph_of(traced, {name: start[name] for name in weights}, traced=True)
    spectral = jnp.stack([_spectral(op) for op in graph.maps])
    references = operators.references(graph, initial)
    rows = [
        _other_norms(graph.maps[i], references[i], with_initial=two_layers) for i in graph.listed
    ]
    norms = LayerNorms(spectral[graph.listed], *map(jnp.asarray, zip(*rows, strict=True)))
    return Estimate(norms, log_gains(graph, spectral), [x.outputs for x in graph.layers[:-1]])


def _other_norms(layer: Affine, start: Affine, *, with_initial: bool) -> tuple[Any, ...]:
    """The fields of `LayerNorms` after the first."""
    own, moved = map(_column_norms, (layer, operators.difference(layer, start)))
    at_start = _spectral(start) if with_initial else jnp.nan
    return euclidean(own), euclidean(moved), moved.sum(), at_start


@jax.default_matmul_precision("highest")
def _column_norms(layer: Affine) -> jax.Array:
    """They have gradient 0 at 0, and are scaled so that the squares stay in range."""
    scale = jax.lax.stop_gradient(abs(layer.kernel).max())
    scale = jnp.where(scale == 0, 1, scale)
    squares = operators.column_squares(layer.having(layer.kernel / scale, layer.bias))
    return scale * jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0 * squares)


def _spectral(layer: Affine) -> jax.Array:
    if isinstance(layer, Diagonal):
        return abs(layer.kernel).max()
    if not isinstance(layer, Conv):
        return matrix_norm(layer.kernel)
    if layer.taps == layer.groups == 1 and not any(x.before or x.after for x in layer.axes):
        return matrix_norm(layer.kernel.reshape(layer.kernel.shape[-2:]))
    return _convolution_norm(layer.kernel, layer.axes, layer.groups)


@jit("axes", "groups")
def _convolution_norm(kernel: jax.Array, axes: tuple[Axis, ...], groups: int) -> jax.Array:
    """‖v·A‖ for the top singular vector v. Holding v fixed gives the norm's gradient."""
    layer = Conv(kernel=kernel, bias=np.zeros(1), axes=axes, groups=groups)
    fixed = jax.lax.stop_gradient(kernel)
    fixed = fixed / jnp.maximum(abs(fixed).max(), jnp.finfo(fixed.dtype).tiny)
    return euclidean(layer.linear(_top_vector(dataclasses.replace(layer, kernel=fixed))[None]))


def _top_vector(layer: Conv) -> jax.Array:
    """The top eigenvector of A·Aᵀ."""
    steps, adjoint = min(_LANCZOS_STEPS, layer.inputs), layer.adjoint()

    def step(_: jax.Array, state: lanczos.Lanczos) -> lanczos.Lanczos:
        return lanczos.step(state, adjoint.linear(layer.linear(state.vector[None]))[0])

    first = jax.random.normal(jax.random.key(0, impl="threefry2x32"), (layer.inputs,), jnp.float32)
    state = lanczos.start((first / euclidean(first)).astype(layer.kernel.dtype), steps, steps)
    return lanczos.top_vector(jax.lax.fori_loop(0, steps, step, state))
