"""Norms of the matrix that a layer stands for, in float64. A convolution's is its Jacobian."""

from collections.abc import Callable

import numpy as np

from uc_jax import _xp as xp
from uc_jax.graph.affine import Affine, Array, Diagonal
from uc_jax.graph.conv import Conv
from uc_jax.graph.structure import Graph
from uc_jax.measures.convolution import layer_operator_norm, spectral_norm

Norm = Callable[[Affine], float]


def spectral(layer: Affine) -> float:
    if not layer.kernel.any():
        return 0.0
    if isinstance(layer, Diagonal):
        return abs(layer.kernel).max()
    if not isinstance(layer, Conv):
        return spectral_norm(layer.kernel)
    if layer.taps == 1 and not any(axis.before or axis.after for axis in layer.axes):
        return spectral_norm(layer.by_group())
    return layer_operator_norm(layer)


def column_squares(layer: Affine) -> np.ndarray:
    """The sum of the squared weights into each output, without its bias."""
    return layer.having(layer.kernel**2, layer.bias).column_sums()


def frobenius(layer: Affine) -> float:
    return np.sqrt(column_squares(layer).sum())


def norm_2_1(layer: Affine) -> float:
    """The l2 norm over inputs, summed over outputs."""
    return np.sqrt(column_squares(layer)).sum()


def difference(layer: Affine, reference: Affine) -> Affine:
    # A mask may shift by minus infinity.
    with np.errstate(invalid="ignore"):
        return layer.having(layer.kernel - reference.kernel, layer.bias - reference.bias)


def references(graph: Graph, initial: Graph | None) -> list[Affine]:
    """What each layer's distance is measured from, which must not depend on the sample.

    An array that the function closes over, such as BatchNorm's statistics, may well do so.
    """
    return [
        layer.having(_zeros(layer.kernel), _zeros(layer.bias))
        if initial is None or layer.closed_over
        else initial.maps[index]
        for index, layer in enumerate(graph.maps)
    ]


def _zeros(like: Array) -> Array:
    """Zeros that take no memory."""
    return xp.broadcast_to(xp.zeros_like(like, shape=()), like.shape)
