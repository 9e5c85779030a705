"""Recovers a network's graph from its jaxpr.

The function is traced on a batch of one, so no operation can mix examples. Whatever does not depend
on that example is computed, and becomes the weights. The structure never depends on their values.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from uc_jax.graph.flow import Builder, Constant, Flow, Operand, origin
from uc_jax.graph.folding import folded
from uc_jax.graph.normalisers import Recogniser
from uc_jax.graph.program import Operation, flatten
from uc_jax.graph.rules import ON_HOST, follow, on_host
from uc_jax.graph.steps import Step
from uc_jax.graph.structure import Graph, Node, StructureError, ancestors, list_nodes, renumbered
from uc_jax.networks.function import CheckedModel, is_float
from uc_jax.networks.importing.program import numpy_semantics
from uc_jax.networks.statistics import without_box

# The check runs on examples with this many units in all, or on a few if some node is opaque.
_CHECKED_UNITS, _FEW = 2**24, 16
# It takes them in parts whose widest node has about this many entries.
_PART_ENTRIES = 2**21


def read_graph(classifier: CheckedModel, x: np.ndarray) -> Graph:
    """Recovers a model's graph, in float64, and checks it against the model's own logits.

    Args:
        classifier: the model.
        x: a batch of inputs to check on.

    Returns:
        The `Graph` that the model computes.

    Raises:
        StructureError: if it has no layer, or fails the check.
    """
    graph = graph_of(classifier.trace(x[:1]), classifier.weights)
    opaque = not all(node.has_lipschitz for node in graph.nodes)
    count = max(2, _CHECKED_UNITS // sum(node.units for node in graph.nodes))
    x = x[: min(count, _FEW) if opaque else count]
    parts = np.array_split(x, min(len(x), 1 + len(x) * graph.widest // _PART_ENTRIES))
    with np.errstate(all="ignore"):
        rebuilt = np.concatenate([graph.logits(graph.prepared(part)) for part in parts])
        given = classifier.logits(x)
        # An offset shared by all logits changes no margin: remove it, but allow for its rounding.
        lost = classifier.tolerance / 100 * max(abs(rebuilt).max(), abs(given).max())
        if given.shape[1] > 1:
            rebuilt, given = (z - z.mean(axis=1, keepdims=True) for z in (rebuilt, given))
        # An opaque operation may jump, as `argmax` does, where the two round differently.
        error = np.quantile(abs(rebuilt - given).max(axis=1), 0.75 if opaque else 1)
    if not error <= classifier.tolerance * abs(rebuilt).max() + lost:
        raise StructureError("the layers that were read give other outputs than the function does")
    return graph


def graph_of(
    traced_function: ClosedJaxpr, weights: Mapping[str, Any], traced: bool = False
) -> Graph:
    """The unchecked graph of a function of the weights and one example.

    If `traced`, the layers hold JAX arrays, and the weights may be tracers.
    """
    nodes = read_nodes(traced_function, weights, traced)
    with numpy_semantics():
        graph = folded(nodes)
    if not graph.layers:
        holders = [node for node in graph.nodes if isinstance(node.op, Step) and node.op.weights]
        inside = f", outside {list_nodes(holders)}" if holders else ""
        raise StructureError(f"it has no layer with weights{inside}")
    return graph


def read_nodes(
    traced_function: ClosedJaxpr, weights: Mapping[str, Any], traced: bool = False
) -> list[Node]:
    """The nodes that lead to the output, before any is folded into another."""
    program = flatten(traced_function, unroll=True)
    builder = Builder(traced_function.in_avals[-1].shape, traced=traced)
    arguments = [Constant(array, (without_box(name),)) for name, array in weights.items()]
    values: dict[int, Operand] = dict(enumerate([*arguments, builder.example]))
    for number, array in program.constants.items():
        values[number] = Constant(array, closed_over=number in program.closed_over)
    recogniser = Recogniser(values, {i: x for x in program.operations for i in x.outputs})
    with numpy_semantics():
        for operation in program.operations:
            operands, builder.scope = [values[i] for i in operation.inputs], operation.scope
            constants = [x for x in operands if isinstance(x, Constant)]
            results: Sequence[Operand]
            if len(constants) == len(operands):
                results = _computed(operation, constants)
            elif (flow := recogniser.normalised(builder, operation)) is not None:
                results = [flow]
            else:
                results = follow(builder, operation, operands)
            values.update(zip(operation.outputs, results, strict=True))
    if not isinstance(output := values[program.output], Flow):
        raise StructureError("it ignores x")
    last = builder.in_order(output).node
    return renumbered(builder.nodes, ancestors(builder.nodes[: last + 1]))


def _computed(operation: Operation, operands: Sequence[Constant]) -> list[Constant]:
    values = [x.value for x in operands]
    concrete = not any(isinstance(x, jax.core.Tracer) for x in values)
    is_plain = operation.name in ON_HOST and len(operation.outputs) == 1
    if concrete and is_plain and all(x.size and is_float(x) for x in operation.avals):
        # Such as BatchNorm's scales, for which JAX would compile a program for each step and shape.
        arrays = map(np.asarray, values, (aval.dtype for aval in operation.avals))
        results = [np.asarray(on_host(operation, *arrays), operation.result.dtype)]
    else:
        # The code's own numbers decide the structure, so they must be known even under `jit`.
        known = concrete and not any(x.weights for x in operands)
        with jax.ensure_compile_time_eval() if known else contextlib.nullcontext():
            results = operation.run(*values)
    return [Constant(result, **origin(operands)) for result in results]
