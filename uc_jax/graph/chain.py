"""The view of a graph without branches (a "chain"): layers, with steps between them."""

from typing import NamedTuple

from uc_jax.graph.activations import RELU
from uc_jax.graph.affine import Affine
from uc_jax.graph.propagation import require_lipschitz
from uc_jax.graph.steps import Link, Step
from uc_jax.graph.structure import Graph, StructureError


class Chain(NamedTuple):
    """A sequential network, whose steps all have a Lipschitz constant.

    Attributes:
        layers: the affine layers, from input to output.
        links: `links[i]` is the activation, pooling and so on that follow `layers[i]`.
    """

    layers: tuple[Affine, ...]
    links: tuple[Link, ...]


def require_fixed_steps(graph: Graph) -> None:
    """Refuses a step that has no Lipschitz constant, or that may depend on the sample."""
    require_lipschitz(graph)
    graph.refuse(
        lambda node: isinstance(node.op, Step) and node.op.closed_over,
        "{} takes its indices from an array, which may depend on the sample",
    )


def chain_of(graph: Graph) -> Chain:
    """The graph as a chain. If it is not one, a `StructureError` says why."""
    require_fixed_steps(graph)
    graph.refuse(
        lambda node: len(node.inputs) > 1,
        "it is proved for a chain of layers, and here branches meet at {}",
    )
    links: list[list[Step]] = []
    for node in graph.nodes[1:]:
        if isinstance(node.op, Step):
            links[-1].append(node.op)
        else:
            links.append([])
    return Chain(graph.layers, tuple(map(tuple, links)))


def require_two_layers(graph: Graph) -> None:
    """Allows only two layers with one ReLU between them."""
    if len(graph.layers) != 2:
        raise StructureError(f"it is for two layers, not {len(graph.layers)}")
    if (links := chain_of(graph).links) != ((RELU,), ()):
        names = ", ".join(step.name for link in links for step in link) or "no activation"
        raise StructureError(f"it is for one ReLU between the layers, not {names}")
