"""The two factors of the measure that won the PGDL competition of 2020."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import distance

from uc_jax._jax import float64, folded, jit_by_jaxpr
from uc_jax.data.several import packing_of
from uc_jax.graph.affine import Affine, Diagonal
from uc_jax.graph.conv import Conv
from uc_jax.graph.steps import Step
from uc_jax.graph.structure import Graph, Node
from uc_jax.losses import zero_one
from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import PaddedBatch, padded_batches
from uc_jax.measures.measure import Measure, NotApplicable, Value
from uc_jax.measures.thresholds import generator_of
from uc_jax.networks.function import batch_entries

_SOURCE = "Natekar and Sharma 2020"
_POOL, _PAIRS = 4, 8192


def _first_layer(graph: Graph) -> tuple[Graph, Affine]:
    """The graph up to its first matrix and that one's activation, and the matrix."""
    layer = next((x for x in graph.layers if not isinstance(x, Diagonal)), graph.layers[0])
    end = next(index for index, node in enumerate(graph.nodes) if node.op is layer)
    nodes = *graph.nodes[: end + 1], *_to_the_activation(graph, end)
    return dataclasses.replace(graph, nodes=nodes), layer


def _to_the_activation(graph: Graph, layer: int) -> list[Node]:
    """The nodes from a layer to its activation, if it has one, without any pooling between."""
    kept: list[Node] = []
    for index, node in enumerate(graph.nodes[layer + 1 :], layer):
        if node.inputs != (index,) or not isinstance(op := node.op, Step | Diagonal):
            break
        in_place = node.units == graph.nodes[index].units and getattr(op, "index", None) is None
        activates = in_place and isinstance(op, Step) and op.kind in ("hinge", "other")
        if activates or (in_place and index == layer + len(kept)):
            kept.append(Node(op, (layer + len(kept),), graph.nodes[layer].units))
        if activates:
            return [] if "softmax" in op.name else kept
    return []


def _pooled(features: jax.Array, layer: Affine) -> jax.Array:
    if not isinstance(layer, Conv):
        return features
    maps = features.reshape(len(features), *(axis.outputs for axis in layer.axes), -1)
    window = 1, *(min(_POOL, axis.outputs) for axis in layer.axes), 1
    pooled = jax.lax.reduce_window(maps, -math.inf, jax.lax.max, window, window, "VALID")
    return pooled.reshape(len(features), -1)


def _davies_bouldin(context: Context) -> float:
    context.require_classes()
    counts = np.bincount(context.y)
    if np.count_nonzero(counts) < 2:
        raise NotApplicable("the points have one class")
    graph, layer = _first_layer(context.graph)
    size = min(max(batch_entries() // 2 // graph.widest, 1), context.batch_size)
    inverses = 1 / np.maximum(counts, 1)

    @jit_by_jaxpr
    def class_means(centres: jax.Array, so_far: list[Any], batch: PaddedBatch) -> list[jax.Array]:
        """Adds the batch's parts of each class's mean features, and distance from its centre."""
        features = _pooled(graph.logits(graph.prepared(batch.x)), layer)
        shares = jnp.where(batch.share > 0, jnp.asarray(inverses)[batch.y], 0)
        parts = (
            features * shares[:, None],
            jnp.linalg.norm(features - centres[batch.y], axis=1) * shares,
        )
        return [x.at[batch.y].add(part) for x, part in zip(so_far, parts, strict=True)]

    with float64():
        one = jax.ShapeDtypeStruct((1, graph.nodes[-1].units), float)
        centres = np.zeros((len(counts), jax.eval_shape(lambda x: _pooled(x, layer), one).size))
        # The first pass finds the centres, and the second the distances from them.
        for _ in range(2):
            zeros: list[Any] = [np.zeros(centres.shape), np.zeros(len(counts))]
            add = functools.partial(class_means, centres)
            centres, spreads = folded(add, padded_batches(context, size), zeros)
    centres, spreads = jax.device_get([centres, spreads])
    centres, spreads = centres[counts > 0], spreads[counts > 0]
    apart = distance.cdist(centres, centres) + np.diag(np.full(len(centres), np.inf))
    if not apart.all():
        raise NotApplicable("two classes have the same centre")
    return np.mean(((spreads + spreads[:, None]) / apart).max(axis=1))


def _mixup_error(context: Context) -> Value:
    context.require_classes()
    x, counts, classifier = context.inputs, np.bincount(context.y), context.classifier
    if packing_of(x) or x.dtype.kind in "iub":
        raise NotApplicable("only one array of floats has midpoints")
    if counts.max() < 2:
        raise NotApplicable("no class has two points")
    generator = generator_of(context)
    y = generator.choice(np.flatnonzero(counts > 1), _PAIRS)
    first = generator.integers(counts[y])
    second = (first + generator.integers(1, counts[y])) % counts[y]
    pairs = np.argsort(context.y, kind="stable")[(np.cumsum(counts) - counts)[y] + [first, second]]
    size = classifier.batch_size

    def midpoints(part: np.ndarray) -> np.ndarray:
        # An array on disk takes its rows in rising order.
        rows, places = np.unique(part, return_inverse=True)
        ends = x[rows][places.reshape(part.shape)]
        return ends[0] / 2 + ends[1] / 2

    mixed = map(midpoints, np.split(pairs, range(size, _PAIRS, size), axis=1))
    error = float(classifier.per_point(mixed, zero_one, y).mean(dtype=float))
    # With no error among the pairs, the estimate is still not exact.
    spread = math.sqrt(max(error * (1 - error), 1 / _PAIRS) / _PAIRS)
    return Value(error, f"on {_PAIRS:,} random pairs", uncertainty=spread)


REPRESENTATIONS = (
    Measure(
        "davies_bouldin",
        _davies_bouldin,
        formula="the Davies-Bouldin index of the classes in the first layer's outputs, after its "
        f"activation. A convolution's are max-pooled by {_POOL} along each axis",
        cost="two passes of the first layer",
        needs="a layer",
        source=_SOURCE,
    ),
    Measure(
        "mixup_error",
        _mixup_error,
        formula="the error at the midpoint of two training points of one class, with each class "
        "weighted equally",
        cost=f"a forward pass of {_PAIRS:,} points",
        needs="inputs that are floats",
        source=_SOURCE,
    ),
)
