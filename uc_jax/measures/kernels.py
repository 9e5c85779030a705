"""Norms of a dense network's kernels, and their distances from initialization."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from uc_jax._checks import InputError
from uc_jax._jax import separate_sums
from uc_jax._sharding import unsharded
from uc_jax.networks import ordered_kernels
from uc_jax.networks.mlp import Params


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
    layers = [
        (
            matrix_norm(kernel),
            euclidean(kernel),
            euclidean(kernel - start),
            euclidean(kernel - start, axis=0).sum(),
            matrix_norm(start),
        )
        for kernel, start in zip(kernels, initial, strict=True)
    ]
    return LayerNorms(*(jnp.stack(column) for column in zip(*layers, strict=True)))


def matrix_norm(matrix: jax.Array) -> jax.Array:
    """From the smaller Gram matrix: as accurate as an SVD for the largest value, and faster."""
    scale = jax.lax.stop_gradient(jnp.max(jnp.abs(matrix)))
    # LAPACK may print complaints, or not return, when given an infinity.
    usable = jnp.isfinite(matrix).all() & (scale > 0)
    scaled = jnp.where(usable, matrix / jnp.where(usable, scale, 1), 1)
    wide = scaled if scaled.shape[0] <= scaled.shape[1] else scaled.T
    largest = jnp.linalg.eigvalsh(jnp.matmul(wide, wide.T, precision="highest"))[-1]
    return jnp.where(jnp.isfinite(matrix).all(), scale * jnp.sqrt(largest), jnp.nan)


def euclidean(array: jax.Array, axis: int | None = None) -> jax.Array:
    """The l2 norm, with gradient 0 at 0, scaled so that the squares stay in range."""
    scale = jax.lax.stop_gradient(jnp.max(jnp.abs(array), axis, keepdims=True))
    zero = scale == 0
    scaled = jnp.where(zero, 1, array / jnp.where(zero, 1, scale))
    return jnp.squeeze(scale * jnp.linalg.norm(scaled, axis=axis, keepdims=True), axis)
