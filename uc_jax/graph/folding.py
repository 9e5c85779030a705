"""Folds biases, BatchNorm and constant factors into the layers beside them."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from uc_jax.graph import steps
from uc_jax.graph.affine import Affine, Array, Dense, Diagonal, repeated
from uc_jax.graph.conv import Conv
from uc_jax.graph.structure import SOURCE, Graph, Node, ancestors, renumbered


def folded(nodes: Sequence[Node]) -> Graph:
    """The graph of these nodes, which all lead to the last.

    A scale or shift joins the layer before it, or else the one after, if nothing else reads the
    value between them. Two kinds stay apart, so that a layer's norms are those of the user's
    kernel: the scale of a LayerNorm, and the constant factor of attention's queries.
    """
    nodes, scores = list(nodes), _before_attention(nodes)
    readers = collections.Counter(i for node in nodes for i in node.inputs)
    for index, node in enumerate(nodes):
        if len(node.inputs) != 1 or readers[node.inputs[0]] > 1:
            continue
        before, op = nodes[node.inputs[0]], node.op
        if not isinstance(before.op, Affine):
            continue
        normalised = getattr(nodes[before.inputs[0]].op, "kind", "") == "normaliser"
        if normalised and isinstance(before.op, Diagonal) and isinstance(op, Dense | Conv):
            continue
        if isinstance(op, steps.Step):
            if not steps.is_rescale(op) or index in scores:
                continue
            shift, at_one = op.apply(np.array([[0.0], [1.0]]))
            tied = np.zeros(1, int)
            op = Diagonal(kernel=at_one - shift, bias=shift, units=node.units, ties=tied)
        if both := _composed(before.op, op):
            scope = before.scope if isinstance(op, Diagonal) else node.scope
            nodes[index] = Node(both, before.inputs, node.units, scope)
            # It is no longer needed, and its kernel may be large.
            nodes[node.inputs[0]] = before._replace(op=SOURCE)
    return _without_ends(renumbered(nodes, ancestors(nodes)))


def _before_attention(nodes: Sequence[Node]) -> set[int]:
    """The nodes from which only linear steps lead to a product of two branches."""
    found: set[int] = set()
    for index, node in reversed(list(enumerate(nodes))):
        kind = getattr(node.op, "kind", "")
        is_attention = kind == "product" and node.op is not steps.GATE
        if is_attention or (index in found and kind == "linear"):
            found.update(node.inputs)
    return found


def _without_ends(nodes: list[Node]) -> Graph:
    """Moves the preprocessing into `Graph.prepare`, and a final log-softmax into `Graph.after`."""
    after: steps.Link = ()
    if isinstance(last := nodes[-1].op, steps.Step) and last.name == "log-softmax":
        after, nodes = (last,), nodes[:-1]
    readers = collections.Counter(i for node in nodes for i in node.inputs)
    prepare: list[steps.Step] = []
    for index, node in enumerate(nodes[1:]):
        op = node.op
        if isinstance(op, Affine) or readers[index] > 1 or not node.has_lipschitz or op.closed_over:
            break
        prepare.append(op)
    start, entries = len(prepare), nodes[0].units
    nodes[start] = Node(SOURCE, (), nodes[start].units)
    return Graph(tuple(renumbered(nodes, range(start, len(nodes)))), tuple(prepare), after, entries)


def _composed(first: Affine, second: Affine) -> Affine | None:
    """One layer for two in a row, if one is diagonal and fits into the other's kernel."""
    closed_over = first.closed_over or second.closed_over
    if isinstance(second, Diagonal):
        length = math.lcm(len(first.bias), len(second.kernel), len(second.bias))
        shift, scale, bias = (repeated(x, length) for x in (first.bias, second.kernel, second.bias))
        kept, bias = _outputs_scaled(first, second), shift * scale + bias
    elif isinstance(first, Diagonal) and isinstance(second, Dense | Conv):
        kept = _inputs_scaled(first, second)
        bias = second.apply(repeated(first.bias, first.units)[None])[0]
    else:
        return None
    return kept and dataclasses.replace(kept, bias=bias, closed_over=closed_over)


def _outputs_scaled(layer: Affine, diagonal: Diagonal) -> Affine | None:
    if isinstance(layer, Diagonal):
        return _product(layer, diagonal)
    if diagonal.ties is None:
        return layer
    scale = _per_channel(diagonal, diagonal.ties, layer.kernel.shape[-1])
    return None if scale is None else layer.having(layer.kernel * scale, layer.bias)


def _inputs_scaled(diagonal: Diagonal, layer: Dense | Conv) -> Affine | None:
    if diagonal.ties is None:
        return layer
    groups, (inputs, outputs) = getattr(layer, "groups", 1), layer.kernel.shape[-2:]
    if (scale := _per_channel(diagonal, diagonal.ties, groups * inputs)) is None:
        return None
    scale = scale.reshape(groups, inputs).T.repeat(outputs // groups if groups > 1 else 1, axis=1)
    return layer.having(layer.kernel * scale, layer.bias)


def _product(first: Diagonal, second: Diagonal) -> Diagonal:
    """Multiplies two diagonal layers. The result is named after a scale, or else after a shift."""
    named = sorted((x for x in (first, second) if x.weights), key=lambda x: x.ties is None)
    length, ties = math.lcm(len(first.kernel), len(second.kernel)), None
    if scales := [repeated(x.ties, length) for x in (first, second) if x.ties is not None]:
        pairs = scales[0].astype(np.int64) * (scales[-1].max() + 1) + scales[-1]
        ties = np.unique(pairs, return_inverse=True)[1]
    kernel = repeated(first.kernel, length) * repeated(second.kernel, length)
    weights = named[0].weights if named else ()
    return dataclasses.replace(first, kernel=kernel, ties=ties, weights=weights)


def _per_channel(layer: Diagonal, ties: np.ndarray, channels: int) -> Array | None:
    """The layer's scale for each channel, or None if it is not shared across positions."""
    length = math.lcm(len(ties), channels)
    rows = repeated(ties, length).reshape(-1, channels)
    return repeated(layer.kernel, length)[:channels] if (rows == rows[0]).all() else None
