"""A network as a directed graph of layers and steps."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import _xp as xp
from uc_jax._checks import InputError
from uc_jax.graph.activations import RELU
from uc_jax.graph.affine import Affine, Array, Dense, Diagonal, Embedding
from uc_jax.graph.steps import Link, Step, select, through
from uc_jax.networks.mlp import Params, to_layers

SOURCE = select(np.zeros(0, int))
_LONGEST_LISTED = 24


class StructureError(InputError):
    """The network lacks the structure that is asked for. The message names the operation."""


class Node(NamedTuple):
    """A layer or a step, and the nodes that feed it.

    Attributes:
        op: what it computes, on flat vectors of units.
        inputs: the indices of the earlier nodes that it takes.
        units: the length of its output.
        scope: where it stands in the user's model, if that has named scopes.
    """

    op: Affine | Step
    inputs: tuple[int, ...]
    units: int
    scope: str = ""

    @property
    def has_lipschitz(self) -> bool:
        if isinstance(self.op, Step):
            return self.op.lipschitz < math.inf
        return not isinstance(self.op, Embedding)

    def describe(self) -> str:
        return self.op.name if isinstance(self.op, Step) else self.op.describe()

    def place(self) -> str:
        """Its name and its scope, for a message."""
        name = "an embedding" if isinstance(self.op, Embedding) else self.describe()
        return f"{name} in {self.scope}" if self.scope else name


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A network's layers, with the steps and joins between them.

    Attributes:
        nodes: in an order in which they can be computed. The first stands for the prepared input,
            and the last gives the logits.
        prepare: the parameter-free preprocessing of the flattened inputs.
        after: a final log-softmax. It changes no margin, so the logits are taken before it.
        entries: the size of one example, if `prepare` may change it.
    """

    nodes: tuple[Node, ...]
    prepare: Link = ()
    after: Link = ()
    entries: int = 0

    @functools.cached_property
    def maps(self) -> tuple[Affine, ...]:
        """All affine maps, in order, including those that are no `layers`. Certificates use all."""
        return tuple(node.op for node in self.nodes if isinstance(node.op, Affine))

    @functools.cached_property
    def listed(self) -> np.ndarray:
        """The indices of the `layers` among `maps`.

        A bare shift, such as a class token, has no matrix to measure, and a mask or an
        interpolation is not learnt. In a chain, whose theorems count them, they are layers too.
        """
        is_chain = not self.has_branches and all(node.has_lipschitz for node in self.nodes)
        return np.flatnonzero([is_chain or _has_own_matrix(op) for op in self.maps])

    @functools.cached_property
    def layers(self) -> tuple[Affine, ...]:
        """The layers that a report has rows for. Weights that are used twice give two."""
        return tuple(self.maps[index] for index in self.listed)

    @functools.cached_property
    def first_uses(self) -> np.ndarray:
        """Whether each of `layers` is the first with its matrix, as in a recurrent network.

        A later use comes from the same parameters, and may be transposed or scaled.
        """
        seen: dict[Any, list[np.ndarray]] = collections.defaultdict(list)
        firsts = np.ones(len(self.layers), bool)
        for index, layer in enumerate(self.layers):
            if layer.weights or layer.closed_over:
                earlier, own = seen[layer.weights, layer.kernel.size], _signature(layer.kernel)
                firsts[index] = not earlier or abs(np.array(earlier) - own).max(axis=1).min() > 1e-9
                earlier += [own] * int(firsts[index])
        return firsts

    @property
    def has_branches(self) -> bool:
        return any(len(node.inputs) > 1 for node in self.nodes)

    @property
    def widest(self) -> int:
        """The most entries that one point needs in a node. A convolution holds all its patches."""
        layers = (max(x.shape) * getattr(x, "taps", 1) for x in self.maps)
        return max(self.entries, *layers, *(node.units for node in self.nodes))

    def prepared(self, x: Array) -> Array:
        """Flattens and preprocesses a batch, in float64. Trace it under `_jax.float64()`."""
        return through(self.prepare, xp.asarray(x, np.float64).reshape(len(x), -1))

    def logits(self, prepared: Array) -> Array:
        """The logits, of shape (points, outputs), for the result of `prepared`."""
        return self.propagate(prepared, lambda node, *values: node.op.apply(*values))

    def propagate(self, start: Any, rule: Callable[..., Any]) -> Any:
        """The last node's value, where the first has `start` and others `rule(node, *inputs)`."""
        last_use = {i: index for index, node in enumerate(self.nodes) for i in node.inputs}
        values = {0: start}
        for index, node in enumerate(self.nodes[1:], 1):
            values[index] = rule(node, *(values[i] for i in node.inputs))
            for i in set(node.inputs):
                if last_use[i] == index:
                    del values[i]
        return values[len(self.nodes) - 1]

    def refuse(self, is_obstacle: Callable[[Node], bool], template: str) -> None:
        """Raises a `StructureError` that names the obstacles in place of `{}`, if there are any."""
        if found := [self.nodes[i] for i in self._past_embeddings() if is_obstacle(self.nodes[i])]:
            raise StructureError(template.format(list_nodes(found)))

    def describe(self) -> str:
        """Each node of a short sequence, or else how many there are of each kind."""
        names = [*(step.name for step in self.prepare), *(x.describe() for x in self.nodes[1:])]
        if len(names) <= _LONGEST_LISTED and not self.has_branches:
            return "; ".join(names)
        reached = (self.nodes[i].op for i in self._past_embeddings())
        kinds = (op for op in reached if isinstance(op, Step) and op.index is None)
        counts = collections.Counter(step.name for step in kinds)
        steps = ", ".join(f"{name} ×{count}" for name, count in counts.items())
        return f"{len(self.layers)} layers, with {steps or 'no activation'}"

    def _past_embeddings(self) -> list[int]:
        """The indices of all nodes, except those that only compute an embedding's token ids."""
        return ancestors(self.nodes, lambda node: not isinstance(node.op, Embedding))


def list_nodes(nodes: Sequence[Node]) -> str:
    """Names the first node of each of up to three kinds. Opaque ones come last."""
    first: dict[str, Node] = {}
    for node in sorted(nodes, key=lambda node: getattr(node.op, "kind", "") == "opaque"):
        first.setdefault(node._replace(scope="").place(), node)
    more = f", and {len(first) - 3} more" * (len(first) > 3)
    return ", ".join(node.place() for node in list(first.values())[:3]) + more


def ancestors(nodes: Sequence[Node], passes: Callable[[Node], bool] = bool) -> list[int]:
    """The sorted indices of the last node and its ancestors, stopping where `passes` is False."""
    reached = {len(nodes) - 1}
    for index in reversed(range(len(nodes))):
        if index in reached and passes(nodes[index]):
            reached.update(nodes[index].inputs)
    return sorted(reached)


def renumbered(nodes: Sequence[Node], kept: Sequence[int]) -> list[Node]:
    """The `kept` nodes, with their inputs renumbered. Those inputs must be kept too."""
    place = {index: new for new, index in enumerate(kept)}
    return [nodes[i]._replace(inputs=tuple(place[j] for j in nodes[i].inputs)) for i in kept]


def mlp_graph(params: Params) -> Graph:
    """The graph of a `networks.MLP`, built from its parameters without tracing."""
    layers = [Dense(kernel=_float64(k), bias=_float64(b)) for k, b in to_layers(params)]
    nodes = [Node(SOURCE, (), layers[0].inputs)]
    for layer in layers:
        for op in layer, RELU:
            nodes.append(Node(op, (len(nodes) - 1,), layer.outputs))
    return Graph(tuple(nodes[:-1]))


def _float64(array: Array) -> Array:
    return array.astype(float) if isinstance(array, jax.core.Tracer) else np.asarray(array, float)


def _has_own_matrix(op: Affine) -> bool:
    if isinstance(op, Diagonal):
        return op.ties is not None and bool(op.weights)
    return bool(op.weights) or op.closed_over


def _signature(kernel: np.ndarray) -> np.ndarray:
    """Moments of a kernel's entries, which stay the same if it is transposed or scaled."""
    entries = kernel.ravel() / (abs(kernel).max() or 1)
    return np.array([abs(entries.mean()), abs(entries).mean(), entries @ entries / len(entries)])
