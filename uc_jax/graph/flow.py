"""The abstract values on which a jaxpr is interpreted, and the builder of its graph."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from uc_jax.graph import activations, steps
from uc_jax.graph.activations import INPUT, Expression
from uc_jax.graph.affine import Affine, Array, Diagonal
from uc_jax.graph.structure import SOURCE, Node


@dataclasses.dataclass(frozen=True, eq=False)
class Constant:
    """An intermediate value that does not depend on the input.

    Attributes:
        value: the array. It is a tracer only if it depends on an array that is one.
        weights: the paths of the parameters that it was computed from.
        closed_over: whether it depends on an array from outside the parameter tree.
    """

    value: Any
    weights: tuple[str, ...] = ()
    closed_over: bool = False

    @property
    def is_literal(self) -> bool:
        """Whether the model's code alone determines it."""
        return not (self.weights or self.closed_over)

    @functools.cached_property
    def number(self) -> float | None:
        """Its value if it is a literal whose entries are all equal, or else None."""
        if not (self.is_literal and self.exact.size):
            return None
        first = self.exact.flat[0]
        return float(first) if math.isnan(first) or (self.exact == first).all() else None

    @functools.cached_property
    def exact(self) -> np.ndarray:
        return np.asarray(self.value, np.float64)


def origin(constants: Sequence[Constant]) -> dict[str, Any]:
    """The `weights` and `closed_over` of whatever is computed from these."""
    return {
        "weights": tuple(dict.fromkeys(name for x in constants for name in x.weights)),
        "closed_over": any(x.closed_over for x in constants),
    }


class Flow(NamedTuple):
    """An intermediate tensor that depends on the input.

    Attributes:
        node: the index of the node whose units it holds, each exactly once.
        layout: integers in the tensor's shape: each entry's index among those units.
        expression: elementwise operations applied since that node, which have no node yet.
    """

    node: int
    layout: np.ndarray
    expression: Expression = INPUT


Operand = Flow | Constant


class Builder:
    """Collects the nodes of a graph.

    Attributes:
        nodes: all that were made, including ones that the output will not need.
        scope: where in the model the current operation stands.
        example: the input.
    """

    def __init__(self, shape: Sequence[int], *, traced: bool) -> None:
        self.nodes, self.scope = [Node(SOURCE, (), math.prod(shape))], ""
        self.example, self._traced = Flow(0, row_major(shape)), traced
        self._settled: dict[tuple[int, Expression], int] = {}

    def array(self, constant: Constant) -> Array:
        """A constant's value as layers hold it."""
        return jnp.asarray(constant.value, float) if self._traced else constant.exact

    def add(self, op: Affine | steps.Step, flows: Sequence[Flow], shape: Sequence[int]) -> Flow:
        """Appends a node that takes these tensors' units, and gives a row-major tensor."""
        inputs = [self.settled(flow).node for flow in flows]
        return Flow(self._append(op, inputs, math.prod(shape)), row_major(shape))

    def settled(self, flow: Flow) -> Flow:
        """The same tensor, with its pending `expression` made into nodes."""
        return Flow(self._node_of(flow.node, flow.expression), flow.layout)

    def taken(self, flow: Flow, index: np.ndarray) -> Flow:
        """The tensor whose entries are the flow's units at `index`, or zeros where that is -1."""
        size = flow.layout.size
        if index.size == size and index.min() >= 0 and np.bincount(index.ravel()).max() == 1:
            return flow._replace(layout=index)
        return self.add(steps.select(index.ravel()), [flow], index.shape)

    def arranged(self, flow: Flow, layout: np.ndarray) -> Flow:
        """The flow broadcast to the shape of `layout`, with its units in that order."""
        index = np.empty(layout.size, np.int32)
        index[layout] = flow.layout
        if index.size == flow.layout.size and np.array_equal(index, row_major([index.size])):
            return self.settled(flow)._replace(layout=layout)
        return self.add(steps.select(index), [flow], layout.shape)._replace(layout=layout)

    def in_order(self, flow: Flow, axes: Sequence[int] | None = None) -> Flow:
        """Transposes the tensor to `axes`, and permutes the units so that it is row-major."""
        layout = flow.layout if axes is None else flow.layout.transpose(axes)
        return self.arranged(flow._replace(layout=layout), row_major(layout.shape))

    def diagonal(self, name: str, flow: Flow, constant: Constant, *, first: bool = True) -> Flow:
        """Applies `add`, `sub`, `mul` or `div` to the flow and a constant, or the reverse."""
        array = self.array(constant)
        source = np.empty(flow.layout.size, np.int32)
        source[flow.layout] = row_major(array.shape)
        source = _shortest_period(source)
        values, one, ties = array.ravel()[source], self.array(Constant(np.ones(1))), None
        if name in ("mul", "div"):
            scale, shift, ties = (values if name == "mul" else 1 / values), 0 * one, source
        elif name == "add" or first:
            scale, shift = one, values if name == "add" else -values
        else:
            scale, shift, ties = -one, values, np.zeros(1, int)
        units = flow.layout.size
        layer = Diagonal(kernel=scale, bias=shift, units=units, ties=ties, **origin([constant]))
        return self.add(layer, [flow], [units])._replace(layout=flow.layout)

    def _append(self, op: Affine | steps.Step, inputs: Sequence[int], units: int) -> int:
        self.nodes.append(Node(op, tuple(inputs), units, self.scope))
        return len(self.nodes) - 1

    def _node_of(self, node: int, expression: Expression) -> int:
        if (node, expression) not in self._settled:
            last, units = node, self.nodes[node].units
            link = activations.identify(expression)
            parts = [x for x in expression.operands if isinstance(x, Expression)]
            if link is None and expression.operation == "add" and len(parts) == 2:
                last = self._append(steps.SUM, [self._node_of(node, x) for x in parts], units)
            else:
                for step in (activations.unknown(expression),) if link is None else link:
                    last = self._append(step, [last], units)
                    self.nodes[last] = self.nodes[last]._replace(scope=expression.scope)
            self._settled[node, expression] = last
        return self._settled[node, expression]


def row_major(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _shortest_period(values: np.ndarray) -> np.ndarray:
    """One period of a periodic vector, such as the channel of each unit. Any other stays whole."""
    period = int(np.argmax(values[1:] == values[0])) + 1 if len(values) > 1 else 1
    repeats = not len(values) % period and (values.reshape(-1, period) == values[:period]).all()
    return values[:period].copy() if repeats else values
