"""Lipschitz constants and path norms of a graph, in logarithms.

The Lipschitz constants take NumPy's arrays or JAX's, and have a gradient even where a norm is 0.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from uc_jax import _xp as xp
from uc_jax.graph import steps
from uc_jax.graph.affine import Affine, Array, Embedding, repeated
from uc_jax.graph.structure import Graph, Node


def require_lipschitz(graph: Graph) -> None:
    graph.refuse(lambda node: not node.has_lipschitz, "there is no Lipschitz constant for {}")


def log_lipschitz(graph: Graph, spectral: Array) -> Array:
    """ln of a Lipschitz constant of the whole function, given the spectral norm of each map."""
    ends = steps.lipschitz((*graph.prepare, *graph.after))
    return _from_input(graph, _log_slopes(graph, spectral))[-1] + math.log(ends)


def log_gains(graph: Graph, spectral: Array) -> Array:
    """For each layer, ln of the Lipschitz constant up to its input times that from its output.

    In a chain this is the product of the other layers' norms and of all the steps' constants.
    `spectral` has an entry for each of `graph.maps`.
    """
    slopes = _log_slopes(graph, spectral)
    forward, gains = _from_input(graph, slopes), []
    onward: list[list[Any]] = [[] for _ in graph.nodes]
    onward[-1].append(slopes[0])
    for index, node in reversed(list(enumerate(graph.nodes))):
        backward = log_sum(onward[index])
        for i in node.inputs:
            onward[i].append(backward + slopes[index])
        if isinstance(node.op, Affine):
            gains.append(forward[node.inputs[0]] + backward)
    return xp.stack(gains[::-1])[graph.listed]


def log_path_norm(graph: Graph, power: int) -> float:
    """Runs ones through the network with each weight w replaced by |w|^power."""
    if getattr(graph.nodes[-1].op, "name", "") == "softmax":
        graph = dataclasses.replace(graph, nodes=graph.nodes[:-1])
    graph.refuse(lambda node: not getattr(node.op, "paths", True), "no paths pass through {}")

    def rule(node: Node, *logs: np.ndarray) -> np.ndarray:
        op, top = node.op, max(*(x.max() for x in logs), -1e300)
        values = (np.exp(x - top) for x in logs)
        if isinstance(op, steps.Step):
            return np.log(op.paths(power, *values)) + top if op.paths else np.zeros((1, node.units))
        layer = op.having(abs(op.kernel) ** power, op.bias)
        if isinstance(op, Embedding):
            sums = np.log(layer.column_sums()[None])
        else:
            sums = np.log(layer.linear(*values)) + top
        return np.logaddexp(sums, repeated(power * np.log(abs(op.bias)), op.outputs))

    with np.errstate(divide="ignore", invalid="ignore"):
        logs = graph.propagate(_log_sources(graph), rule)
    return float(np.logaddexp.reduce(logs[0])) / power


def safe_log(value: Array) -> Array:
    """The logarithm, with gradient 0 at 0."""
    zero = value == 0
    return xp.where(zero, -math.inf, xp.log(xp.where(zero, 1, value)))


def log_sum(logs: Sequence[Array] | Array, power: float = 1) -> Array:
    """ln (Σ x^power)^(1/power) from each ln x, with gradient 0 where all x are 0."""
    if len(logs) == 1:
        return logs[0]
    logs = xp.asarray(logs)
    top = xp.where(xp.isneginf(logs).all(), 0, logs.max())
    return top + safe_log(xp.exp(power * (logs - top)).sum()) / power


def _log_sources(graph: Graph) -> np.ndarray:
    """A path starts at each unit of the prepared input, unless that is a zero of padding."""
    unknown = np.full((1, graph.entries or graph.nodes[0].units), np.nan)
    return np.where(np.isnan(graph.prepared(unknown)), 0, -np.inf)


def _log_slopes(graph: Graph, spectral: Array) -> list[Array]:
    """ln of each node's own Lipschitz constant."""
    require_lipschitz(graph)
    layers, zero = iter(safe_log(spectral)), xp.zeros_like(spectral[0])
    return [
        next(layers) if isinstance(node.op, Affine) else zero + math.log(node.op.lipschitz)
        for node in graph.nodes
    ]


def _from_input(graph: Graph, slopes: Sequence[Array]) -> list[Array]:
    """ln of each node's constant as a function of the input. Concatenated parts are orthogonal."""
    found = [slopes[0]]
    for node, slope in zip(graph.nodes[1:], slopes[1:], strict=True):
        power = 2 if node.op is steps.CONCATENATION else 1
        found.append(slope + log_sum([found[i] for i in node.inputs], power))
    return found
