"""A network's norms as JAX arrays that differentiate. No certificate uses them.

A convolution's spectral norm is a Lanczos estimate, which is never above the true one.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import jit, separate_sums
from uc_jax._sharding import unsharded
from uc_jax.data.several import for_one_example
from uc_jax.graph.affine import Affine, Dense, Diagonal
from uc_jax.graph.chain import require_two_layers
from uc_jax.graph.conv import Axis, Conv
from uc_jax.graph.propagation import log_gains, require_lipschitz, safe_log
from uc_jax.graph.reading import graph_of
from uc_jax.measures import lanczos, operators
from uc_jax.measures.lanczos import euclidean
from uc_jax.networks import ordered_kernels
from uc_jax.networks.function import ApplyFn, of_weights, trace, weight_leaves
from uc_jax.networks.mlp import Params
from uc_jax.networks.traceable import as_traceable

_LANCZOS_STEPS = 48


class LayerNorms(NamedTuple):
    """Measures of the kernels K and initial kernels K0, each of shape (layers,).

    Attributes:
        spectral: ‖K‖₂, from a full eigendecomposition.
        frobenius: ‖K‖_F.
        distance: ‖K - K0‖_F.
        distance_2_1: the l2 norm of K - K0 over inputs, summed over outputs.
        init_spectral: ‖K0‖₂.
    """

    spectral: jax.Array
    frobenius: jax.Array
    distance: jax.Array
    distance_2_1: jax.Array
    init_spectral: jax.Array


class Estimate(NamedTuple):
    """Each layer's `norms` and `log_gains`, and the widths of the `hidden` layers."""

    norms: LayerNorms
    log_gains: jax.Array
    hidden: list[int]


@separate_sums()
def layer_norms(params: Params, init_params: Params) -> LayerNorms:
    """Computes the norms of each dense kernel, as a function that jits and differentiates.

    Args:
        params: the trained tree of a chain of dense layers. Biases are left out.
        init_params: the initial tree.

    Returns:
        Arrays of shape (layers,), in the order of `networks.ordered_kernels`.

    Examples:
        >>> layer_norms([2 * jnp.eye(4)], [jnp.eye(4)]).distance_2_1.tolist()
        [4.0]
    """
    kernels, initial = map(ordered_kernels, unsharded((params, init_params)))
    shapes, init_shapes = [k.shape for k in kernels], [k.shape for k in initial]
    if shapes != init_shapes:
        raise InputError(f"params has kernels of shapes {shapes}, but init_params {init_shapes}")
    layers, starts = ([Dense(kernel=x, bias=np.zeros(1)) for x in z] for z in (kernels, initial))
    return _norms(layers, starts, jnp.stack([*map(_spectral, layers)]), with_initial=True)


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
        is_own = jnp.eye(len(norms.spectral), dtype=bool)
        gains = jnp.where(is_own, 0, safe_log(norms.spectral)[None]).sum(axis=1)
        return Estimate(norms, gains, [x.shape[1] for x in ordered_kernels(params)[:-1]])
    apply_fn, params, init_params = as_traceable(apply_fn, params, init_params, example)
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
    starts = [references[i] for i in graph.listed]
    norms = _norms(graph.layers, starts, spectral[graph.listed], with_initial=two_layers)
    return Estimate(norms, log_gains(graph, spectral), [x.outputs for x in graph.layers[:-1]])


def _norms(layers: Any, starts: Any, spectral: jax.Array, *, with_initial: bool) -> LayerNorms:
    rows = []
    for layer, start in zip(layers, starts, strict=True):
        own, moved = map(_column_norms, (layer, operators.difference(layer, start)))
        at_start = _spectral(start) if with_initial else jnp.nan
        rows.append((euclidean(own), euclidean(moved), moved.sum(), at_start))
    return LayerNorms(spectral, *map(jnp.asarray, zip(*rows, strict=True)))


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
        return _matrix_norm(layer.kernel)
    if layer.taps == layer.groups == 1 and not any(x.before or x.after for x in layer.axes):
        return _matrix_norm(layer.kernel.reshape(layer.kernel.shape[-2:]))
    return _convolution_norm(layer.kernel, layer.axes, layer.groups)


def _matrix_norm(matrix: jax.Array) -> jax.Array:
    """From the smaller Gram matrix: as accurate as an SVD for the largest value, and faster."""
    scale = jax.lax.stop_gradient(jnp.max(jnp.abs(matrix)))
    # LAPACK may print complaints, or not return, when given an infinity.
    usable = jnp.isfinite(matrix).all() & (scale > 0)
    scaled = jnp.where(usable, matrix / jnp.where(usable, scale, 1), 1)
    wide = scaled if scaled.shape[0] <= scaled.shape[1] else scaled.T
    largest = jnp.linalg.eigvalsh(jnp.matmul(wide, wide.T, precision="highest"))[-1]
    return jnp.where(jnp.isfinite(matrix).all(), scale * jnp.sqrt(largest), jnp.nan)


@jit("axes", "groups")
def _convolution_norm(kernel: jax.Array, axes: tuple[Axis, ...], groups: int) -> jax.Array:
    """‖v·A‖ for the top singular vector v. Holding v fixed gives the norm's gradient."""
    layer = Conv(kernel=kernel, bias=np.zeros(1), axes=axes, groups=groups)
    fixed = jax.lax.stop_gradient(kernel)
    fixed = fixed / jnp.maximum(abs(fixed).max(), jnp.finfo(fixed.dtype).tiny)
    scaled = dataclasses.replace(layer, kernel=fixed)
    steps, adjoint = min(_LANCZOS_STEPS, layer.inputs), scaled.adjoint()

    def step(_: jax.Array, state: lanczos.Lanczos) -> lanczos.Lanczos:
        return lanczos.step(state, adjoint.linear(scaled.linear(state.vector[None]))[0])

    first = jax.random.normal(jax.random.key(0, impl="threefry2x32"), (layer.inputs,), jnp.float32)
    state = lanczos.start((first / euclidean(first)).astype(kernel.dtype), steps, steps)
    top = lanczos.top_vector(jax.lax.fori_loop(0, steps, step, state))
    return euclidean(layer.linear(top[None]))
