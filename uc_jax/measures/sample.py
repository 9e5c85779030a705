"""One streamed pass over the data: the margins, and the sizes that the certificates need."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from uc_jax._checks import InputError
from uc_jax.graph.activations import RELU
from uc_jax.graph.affine import Affine
from uc_jax.graph.structure import Graph, sequence


class Sample(NamedTuple):
    """A network on n points. The sizes are of the inputs that its first layer sees.

    Attributes:
        outputs: the number of logits.
        squares: each input's squared length.
        reference_squares: the squared length of the first layer's ReLU at its reference, or NaN
            if the pass was given none.
    """

    margins: np.ndarray
    outputs: int
    squares: np.ndarray
    reference_squares: np.ndarray

    @property
    def radius(self) -> float:
        """The largest length of an input."""
        return math.sqrt(self.squares.max())

    def take(self, rows: np.ndarray) -> "Sample":
        sizes = self.squares[rows], self.reference_squares[rows]
        return Sample(self.margins[rows], self.outputs, *sizes)


def margins_of(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The label's logit less the largest other. One logit's sign is the class."""
    if logits.shape[1] == 1:
        return np.where(y == 1, logits[:, 0], -logits[:, 0])
    own = np.arange(logits.shape[1]) == y[:, None]
    with np.errstate(invalid="ignore"):
        return logits[own] - np.where(own, -np.inf, logits).max(axis=1)


def stream_margins(
    logits: Callable[[np.ndarray], np.ndarray], name: str, x: Iterable[np.ndarray], y: np.ndarray
) -> np.ndarray:
    """The margins of the batches `x`, which error messages call `name`."""
    margins, done = np.empty(len(y)), 0
    for batch in x:
        rows = slice(done, done := done + len(batch))
        margins[rows] = margins_of(logits(batch), y[rows])
    if not (finite := np.isfinite(margins)).all():
        raise InputError(
            f"the model gives a NaN or an infinity at point {finite.argmin()} of {name}"
        )
    return margins


def measure_sample(
    graph: Graph, x: Iterable[np.ndarray], y: np.ndarray, reference: Affine | None = None
) -> Sample:
    """Runs the graph, and its first layer's `reference`, on the batches `x` in float64."""
    hidden = sequence([reference, RELU]) if reference else None
    squares, at_reference = [], []

    def logits(batch: np.ndarray) -> np.ndarray:
        inputs = graph.prepared(batch)
        squares.append(squared_lengths(inputs))
        if hidden:
            at_reference.append(squared_lengths(hidden.logits(inputs)))
        return graph.logits(inputs)

    margins = stream_margins(logits, "x", x, y)
    sizes = map(np.concatenate, (squares, at_reference or [np.full(len(y), np.nan)]))
    return Sample(margins, graph.nodes[-1].units, *sizes)


def squared_lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)
