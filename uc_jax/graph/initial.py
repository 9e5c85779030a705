"""Draws a network's weights afresh, each by its role in the graph: kernel, scale or shift."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr

from uc_jax.graph.affine import Diagonal, Embedding
from uc_jax.graph.reading import read_nodes
from uc_jax.graph.steps import Step
from uc_jax.networks.statistics import without_box


def draw_weights(
    generator: np.random.Generator, traced_function: ClosedJaxpr, weights: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """New arrays that depend on the function and the shapes, and on no value in `weights`.

    As in Flax, a kernel is normal with variance 1/fan-in, an embedding with 1/features, a scale or
    a variance is 1, and a shift or a mean is 0.
    """
    blank = {name: np.ones(x.shape, x.dtype) for name, x in weights.items()}
    fans: dict[str, int | None] = {}
    scales: set[str] = set()
    for node in read_nodes(traced_function, blank):
        op = node.op
        if isinstance(op, Diagonal):
            scales.update(op.weights if op.ties is not None else ())
        elif isinstance(op, Step):
            fans |= {name: None for name in op.weights if name not in fans}
        else:
            *inputs, outputs = op.kernel.shape
            fan = outputs if isinstance(op, Embedding) else math.prod(inputs)
            fans |= dict.fromkeys(op.weights, fan)
            # A vector beside a matrix is its gain, as in weight normalisation.
            scales.update(op.weights if len(op.weights) > 1 else ())

    def drawn(name: str, shape: tuple[int, ...]) -> np.ndarray:
        is_vector = sum(size > 1 for size in shape) <= 1
        if name in fans and not (is_vector and name in scales):
            return generator.normal(0, (fans[name] or max(shape, default=1)) ** -0.5, shape)
        return np.full(shape, float(name in scales))

    return {name: drawn(without_box(name), x.shape).astype(x.dtype) for name, x in blank.items()}
