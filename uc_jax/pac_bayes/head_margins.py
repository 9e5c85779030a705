"""The margins of a Gaussian last layer on fixed inputs: their means, variances and curvature.

A *margin* is the label's logit less a rival class's. It is linear in the layer's weights, and so
Gaussian too. Arrays of margins have the shape (points, classes), and a single output is the second
of two logits, whose first is 0. Likewise, if every label is a further class whose logit is 0, the
margins are the outputs, negated. Weights are matrices of shape (outputs, inputs), since a CPU
takes half as long over a gradient in that layout.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit, reduced

# The most entries in an array of one step, tiles in a step, and margins in a tile.
_STEP_ENTRIES, _MAX_TILES, _MAX_TILE = 2**21, 256, 512


class Tiles(NamedTuple):
    """Some of the margins, in tiles. Those of one tile are between the same two classes.

    They then share one covariance, so a tile's work is one product of matrices.

    Attributes:
        margins: flat indices of shape (steps, tiles, size). One past the last margin is padding.
        pairs: each tile's `first * classes + second`, of shape (steps, tiles).
        steps: how many of the steps hold any margin.
    """

    margins: Any
    pairs: Any
    steps: Any


def tiler(y: np.ndarray, classes: int, rank: int) -> Callable[[Any], Tiles]:
    """A function from a mask over the margins to their `Tiles`, whose shapes never change."""
    label, rival = np.broadcast_arrays(
        y.astype(np.int32)[:, None], np.arange(classes, dtype=np.int32)
    )
    pair_of = (np.minimum(label, rival) * classes + np.maximum(label, rival)).ravel()
    order = np.flatnonzero(label != rival)
    order, pairs = order[np.argsort(pair_of[order], kind="stable")], classes * (classes - 1) // 2
    size = min(-(-len(order) // (4 * pairs)), _MAX_TILE)
    most = len(order) // size + pairs
    each = min(max(_STEP_ENTRIES // (rank * max(size, rank)), 1), most, _MAX_TILES)
    shape = -(-most // each), each

    def tiles_of(mask: Any) -> Tiles:
        chosen = order[np.broadcast_to(mask, label.shape).ravel()[order]]
        counts = np.bincount(pair_of[chosen], minlength=classes**2)
        padding = -counts % size
        margins = np.full((*shape, size), label.size, np.int32)
        margins.flat[np.arange(len(chosen)) + np.repeat(padding.cumsum() - padding, counts)] = (
            chosen
        )
        used = np.repeat(np.arange(classes**2, dtype=np.int32), (counts + padding) // size)
        return jax.device_put(
            Tiles(margins, np.resize(used, shape), np.int32(-(-len(used) // each)))
        )

    return tiles_of


def affine(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """A dense layer on the points `x`. A column of `matrix` beyond their size is its bias."""
    x = x.reshape(len(x), -1)
    kernel, bias = jnp.split(matrix, [x.shape[1]], axis=1)
    return jnp.einsum("ni,oi->no", x, kernel, precision="highest") + bias.sum(axis=1)[None]


class Features(NamedTuple):
    """What is computed once from the layer's inputs, for weights in units of the prior's deviation.

    Attributes:
        std: the prior's deviation of each input's weights, over the kernel's.
        gain: a factor for each point's logits, which keeps their squares within float32.
        leading: the features along the axes that have a full covariance, of shape (points, rank).
        rest: the squared length of their remainder, along which the variance is 1.
    """

    std: jax.Array
    gain: jax.Array
    leading: jax.Array
    rest: jax.Array


@jit()
def features_of(x: Any, std: Any, axes: Any) -> Features:
    """The `Features` of the points `x`. `axes` has orthonormal rows."""
    x = x.reshape(len(x), -1)
    bias = std[x.shape[1] :].sum()
    gain = 1 / jnp.maximum(reduced(jnp.maximum, abs(x))[:, None], jnp.maximum(bias, 1e-30))
    leading = gain * affine(x, std[None] * axes)
    lengths = reduced(jnp.add, (gain * x) ** 2)[:, None] + (gain * bias) ** 2
    rest = jnp.maximum(lengths - jnp.sum(leading**2, axis=1, keepdims=True), 0)
    return Features(std, gain, leading, rest)


def margins_of(features: Features, x: jax.Array, is_label: jax.Array, u: jax.Array) -> jax.Array:
    """The margins of the weights `u`. That of a label over itself is 0."""
    logits = features.gain * affine(x, features.std[None] * u)
    logits = jnp.pad(logits, [(0, 0), (is_label.shape[1] - len(u), 0)])
    return jnp.sum(logits, axis=1, where=is_label, keepdims=True) - logits


def updated_stds(
    stds: jax.Array, features: Features, tiles: Tiles, covariance: jax.Array
) -> jax.Array:
    """The margins' standard deviations, with those in `tiles` for this covariance on the axes."""
    classes, rank = stds.shape[1], features.leading.shape[1]
    outputs = len(covariance) // rank
    logits = 1 if classes > outputs else 2
    blocks = jnp.pad(covariance, ((classes - outputs) * rank, 0)).reshape(2 * (classes, rank))

    def update(step: jax.Array, stds: jax.Array) -> jax.Array:
        margins, (a, b) = tiles.margins[step], jnp.divmod(tiles.pairs[step], classes)
        rows, rest = (
            z.at[margins // classes].get(mode="clip") for z in (features.leading, features.rest)
        )
        of_difference = blocks[a, :, a] + blocks[b, :, b] - 2 * blocks[a, :, b]
        variances = jnp.sum(rows @ of_difference * rows, axis=2) + logits * rest[..., 0]
        return stds.at[margins].set(jnp.sqrt(jnp.maximum(variances, 1e-12)), mode="drop")

    return jax.lax.fori_loop(0, tiles.steps, update, stds.ravel()).reshape(stds.shape)


def hessian(features: Features, tiles: Tiles, curvature: jax.Array, outputs: int) -> jax.Array:
    """The Hessian on the axes, of a sum with this second derivative in each margin of `tiles`."""
    classes, rank = curvature.shape[1], features.leading.shape[1]

    def add(step: jax.Array, sums: jax.Array) -> jax.Array:
        margins = tiles.margins[step]
        rows = features.leading.at[margins // classes].get(mode="clip")
        weights = curvature.ravel().at[margins].get(mode="fill", fill_value=0)
        squares, pairs = rows.mT @ (weights[..., None] * rows), tiles.pairs[step]
        # A GPU adds at a repeated index in no fixed order, and another rounding is another draw.
        # So a product gathers each pair's tiles into the first of them.
        same = pairs[:, None] == pairs[None]
        first = jnp.where(jnp.tril(same, -1).any(axis=1), classes**2, pairs)
        return sums.at[first].add(jnp.tensordot(same.astype("float32"), squares, 1), mode="drop")

    sums = jax.lax.fori_loop(0, tiles.steps, add, jnp.zeros((classes**2, rank, rank), "float32"))
    sums = sums.reshape(classes, classes, rank, rank)
    sums += sums.swapaxes(0, 1)
    # The blocks are those of a graph's Laplacian: a margin adds to two logits with opposite signs.
    blocks = jnp.eye(classes, dtype="float32")[..., None, None] * sums.sum(0, keepdims=True) - sums
    return blocks[-outputs:, -outputs:].swapaxes(1, 2).reshape(outputs * rank, outputs * rank)
