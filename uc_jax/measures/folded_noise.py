"""Noise on a network's layers with BatchNorm folded in.

Where it can, it goes through the model's own arrays, which is fast. Otherwise it goes on the graph.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit_by_jaxpr
from uc_jax.graph.reading import graph_of
from uc_jax.graph.structure import Graph
from uc_jax.measures.context import Context
from uc_jax.networks.statistics import without_box

# For each array: the folded weight that each entry stands for, and its step for a unit of that.
Folding = dict[str, tuple[jax.Array, jax.Array]]


def has_folds(context: Context) -> bool:
    statistics = context.classifier.statistics
    return bool(statistics) or any(layer.closed_over for layer in context.graph.layers)


def noisy_graph(key: jax.Array, graph: Graph, deviation: Callable[[Any], jax.Array]) -> Graph:
    """The graph with Gaussian noise on each layer's kernel, and on its bias if it has one."""
    keys = iter(jax.random.split(key, 2 * len(graph.layers)))

    def noisy(array: np.ndarray) -> jax.Array:
        return array + deviation(array) * jax.random.normal(next(keys), array.shape, array.dtype)

    def moved(op: Any) -> Any:
        if not (op in graph.layers and op.weights):
            return op
        return op.having(noisy(op.kernel), noisy(op.bias) if op.bias.any() else op.bias)

    return dataclasses.replace(graph, nodes=tuple(x._replace(op=moved(x.op)) for x in graph.nodes))


def folding_of(context: Context) -> Folding | None:
    """Maps noise on the folded layers to the model's arrays. None if BatchNorm precedes a layer.

    Folding is linear in a kernel, and in the shift that is added last. So the gradients of the
    folded weights' sum, and of their squares, say what each entry becomes, whatever its layout.
    """
    classifier = context.classifier
    kernels = {name for layer in context.graph.layers for name in layer.weights}
    traced = classifier.trace(context.inputs[:1])

    @jit_by_jaxpr
    def gradients(trained: dict[str, jax.Array]) -> list[Any]:
        def totals(trained: dict[str, jax.Array]) -> list[Any]:
            maps = graph_of(traced, classifier.weights | trained, traced=True).maps
            parts = [x.kernel for x in maps], [jnp.nan_to_num(x.bias, neginf=0) for x in maps]
            return [sum(jnp.sum(x**k) / k for x in part) for part in parts for k in (1, 2)]

        return jax.jacrev(totals)(trained)

    found, folding = jax.device_get(gradients(context.weights)), {}
    for name, array in jax.device_get(context.weights).items():
        raw = np.asarray(array, float)
        in_kernels, kernel_squares, in_biases, bias_squares = (
            np.asarray(x[name], float) for x in found
        )
        if without_box(name) in kernels:
            size = _ratio(kernel_squares, in_kernels)
            step = np.where(size == 0, _ratio(1, in_kernels), _ratio(raw, size))
        elif in_kernels.any() or not np.isin(in_biases, round(in_biases.max(initial=0))).all():
            # A scale is part of its kernel, and a bias before it part of the shift after it.
            size = step = np.zeros_like(raw)
        else:
            size = _ratio(bias_squares, in_biases) if in_biases.any() else raw
            step = np.ones_like(raw)
        folding[name] = jnp.asarray(size, jnp.float32), jnp.asarray(step, jnp.float32)
    return folding if _moves_each_weight_by_one(context, folding) else None


def _moves_each_weight_by_one(context: Context, folding: Folding) -> bool:
    generator, classifier = np.random.default_rng(0), context.classifier
    moved = {
        name: (
            array + np.asarray(folding[name][1]) * generator.choice([-1, 1], array.shape)
        ).astype(array.dtype)
        for name, array in jax.device_get(context.weights).items()
    }
    after = graph_of(classifier.trace(context.inputs[:1]), classifier.weights | moved)
    return all(
        np.allclose(abs(new - old), 1, atol=0.01) or not (new.any() or old.any())
        for first, second in zip(context.graph.layers, after.layers, strict=True)
        for old, new in [(first.kernel, second.kernel), (first.bias, second.bias)]
    )


def _ratio(above: Any, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(below), where=below != 0)
