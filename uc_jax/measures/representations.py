"""The two factors of the measure that won the PGDL competition of 2020."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from scipy.spatial import distance

from uc_jax.data.inputs import batches
from uc_jax.data.several import packing_of
from uc_jax.graph.affine import Diagonal
from uc_jax.graph.conv import Conv
from uc_jax.graph.steps import Step
from uc_jax.graph.structure import Graph, Node
from uc_jax.measures.context import Context
from uc_jax.measures.measure import Measure, NotApplicable, Value
from uc_jax.measures.sample import margins_of
from uc_jax.measures.thresholds import seed_of

_SOURCE = "Natekar and Sharma 2020"
_POOL, _PAIRS, _ENTRIES = 4, 8192, 2**22


def _first_features(context: Context) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of the first matrix's outputs, activated and pooled, with their classes."""
    graph = context.graph
    layer = next((x for x in graph.layers if not isinstance(x, Diagonal)), graph.layers[0])
    end = next(index for index, node in enumerate(graph.nodes) if node.op is layer)
    first = dataclasses.replace(
        graph, nodes=(*graph.nodes[: end + 1], *_to_the_activation(graph, end))
    )
    size = max(_ENTRIES // max(layer.outputs, layer.inputs), 1)
    for index, x in enumerate(batches("x", context.inputs, size)):
        features = first.logits(graph.prepared(x))
        if isinstance(layer, Conv):
            features = _pooled(features.reshape(len(x), *(a.outputs for a in layer.axes), -1))
        yield features.reshape(len(x), -1), context.y[index * size :][:size]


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


def _pooled(maps: np.ndarray) -> np.ndarray:
    for axis in range(1, maps.ndim - 1):
        window, maps = min(_POOL, maps.shape[axis]), np.moveaxis(maps, axis, 0)
        whole = maps[: len(maps) // window * window]
        maps = np.moveaxis(whole.reshape(-1, window, *maps.shape[1:]).max(axis=1), 0, axis)
    return maps


def _davies_bouldin(context: Context) -> float:
    counts = np.bincount(context.y)
    if np.count_nonzero(counts) < 2:
        raise NotApplicable("the points have one class")
    centres, spreads, shares = np.zeros((0, 0)), np.zeros(len(counts)), 1 / np.maximum(counts, 1)
    for features, y in _first_features(context):
        centres = centres if centres.size else np.zeros((len(counts), features.shape[1]))
        np.add.at(centres, y, features * shares[y, None])
    for features, y in _first_features(context):
        np.add.at(spreads, y, np.linalg.norm(features - centres[y], axis=1) * shares[y])
    centres, spreads = centres[counts > 0], spreads[counts > 0]
    apart = distance.cdist(centres, centres) + np.diag(np.full(len(centres), np.inf))
    if not apart.all():
        raise NotApplicable("two classes have the same centre")
    return np.mean(((spreads + spreads[:, None]) / apart).max(axis=1))


def _mixup_error(context: Context) -> Value:
    x, counts, classifier = context.inputs, np.bincount(context.y), context.classifier
    if packing_of(x) or x.dtype.kind in "iub":
        raise NotApplicable("only one array of floats has midpoints")
    if counts.max() < 2:
        raise NotApplicable("no class has two points")
    generator = np.random.default_rng(seed_of(context.key))
    y = generator.choice(np.flatnonzero(counts > 1), _PAIRS)
    first = generator.integers(counts[y])
    second = (first + generator.integers(1, counts[y])) % counts[y]
    pairs = np.argsort(context.y, kind="stable")[(np.cumsum(counts) - counts)[y] + [first, second]]
    logits = []
    for part in np.split(
        pairs, range(classifier.batch_size, _PAIRS, classifier.batch_size), axis=1
    ):
        # An array on disk takes its rows in rising order.
        rows, places = np.unique(part, return_inverse=True)
        ends = x[rows][places.reshape(part.shape)]
        logits.append(classifier.logits(ends[0] / 2 + ends[1] / 2))
    error = float(np.mean(~(margins_of(np.concatenate(logits), y) > 0)))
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
