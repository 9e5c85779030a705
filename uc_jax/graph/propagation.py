"""Lipschitz constants and path norms of a graph, in logarithms.

They take NumPy's arrays or JAX's, and have a gradient even where a norm is 0.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import _xp as xp
from uc_jax.graph import steps
from uc_jax.graph.affine import Affine, Array, Embedding, repeated
from uc_jax.graph.structure import Graph, Node

# Stands for the logarithm of 0, where differences of logarithms must be numbers.
_NOTHING = -1e30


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


def log_path_norm(graph: Graph, power: int) -> Array:
    """Runs ones through the network with each weight w replaced by |w|^power."""
    if getattr(graph.nodes[-1].op, "name", "") == "softmax":
        graph = dataclasses.replace(graph, nodes=graph.nodes[:-1])
    graph.refuse(lambda node: not getattr(node.op, "paths", True), "no paths pass through {}")

    def rule(node: Node, *inputs: _Scaled) -> _Scaled:
        op, (values, log_scale) = node.op, _on_one_scale(*inputs)
        if isinstance(op, steps.Step):
            if op.paths is None:
                return _Scaled(np.ones((1, node.units)), 0.0)
            return _rescaled(op.paths(power, *values), log_scale)
        kernel, bias = _powers(op.kernel, power), _powers(repeated(op.bias, op.outputs), power)
        layer = op.having(kernel.values, op.bias)
        if isinstance(op, Embedding):
            sums = _rescaled(layer.column_sums()[None], kernel.log_scale)
        else:
            sums = _rescaled(layer.linear(*values), log_scale + kernel.log_scale)
        (through, starting), log_scale = _on_one_scale(sums, _rescaled(*bias))
        return _Scaled(through + starting[None], log_scale)

    with np.errstate(divide="ignore", invalid="ignore"), jax.default_matmul_precision("highest"):
        values, log_scale = graph.propagate(_Scaled(_sources(graph), 0.0), rule)
        return (safe_log(values.sum()) + log_scale) / power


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


class _Scaled(NamedTuple):
    """The numbers `values` · exp(`log_scale`), which may lie outside their type's range."""

    values: Array
    log_scale: Array


def _rescaled(values: Array, log_scale: Array) -> _Scaled:
    """The same numbers, with 1 as the largest value. The scale has no derivative."""
    top = (jax.lax.stop_gradient(values) if isinstance(values, jax.Array) else values).max()
    divisor = xp.where((top > 0) & (top < math.inf), top, 1)
    return _Scaled(values / divisor, xp.where(top == 0, _NOTHING, log_scale + xp.log(divisor)))


def _on_one_scale(*parts: _Scaled) -> tuple[list[Array], Array]:
    if len(parts) == 1:
        return [parts[0].values], parts[0].log_scale
    top = functools.reduce(xp.maximum, (part.log_scale for part in parts))
    return [part.values * xp.exp(part.log_scale - top) for part in parts], top


def _powers(weights: Array, power: int) -> _Scaled:
    """|w|^power, with derivative 0 at 0. On the host, float64 has the range for it."""
    if not isinstance(weights, jax.Array):
        return _Scaled(abs(weights) ** power, 0.0)
    sizes, log_scale = _rescaled(weights * xp.sign(weights), 0.0)
    return _Scaled(sizes**power, power * log_scale)


def _sources(graph: Graph) -> np.ndarray:
    """A path starts at each unit of the prepared input, unless that is a zero of padding."""
    unknown = np.full((1, graph.entries or graph.nodes[0].units), np.nan)
    return np.isnan(graph.prepared(unknown)).astype(float)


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
