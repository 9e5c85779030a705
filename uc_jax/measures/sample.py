"""Passes of a graph over the data: the margins, and the lengths that the certificates need.

A pass runs on the device in float64. Its batch size depends on the architecture alone and the
weights are arguments, so all sample sizes and all networks of one architecture share a program.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import _xp as xp
from uc_jax._jax import accelerator_bytes, float64, paced
from uc_jax._sharding import Spread
from uc_jax.graph.activations import RELU
from uc_jax.graph.affine import Affine, Array
from uc_jax.graph.structure import Graph
from uc_jax.networks.function import NotFinite, filled

# The most points in a batch, and entries in a node. A CPU is fastest within its cache.
_CPU_BATCH, _ACCELERATOR_BATCH = (256, 2**21), (2048, 2**26)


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


def margins_of(logits: Array, y: Array) -> Array:
    """The label's logit less the largest other. One logit's sign is the class."""
    if logits.shape[1] == 1:
        return xp.where(y == 1, logits[:, 0], -logits[:, 0])
    is_label = np.arange(logits.shape[1], dtype=np.int32)[None] == y.astype(np.int32)[:, None]
    own, other = (xp.where(x, logits, -math.inf).max(axis=1) for x in (is_label, ~is_label))
    with np.errstate(invalid="ignore"):
        return own - other


def squared_lengths(rows: Array) -> Array:
    return xp.einsum("ij,ij->i", rows, rows)


def measure_points(
    graph: Graph, x: Array, y: Array, reference: Affine | None = None
) -> tuple[Array, Array, Array]:
    """The arrays of `Sample` for one batch. Trace it under `_jax.float64()`."""
    inputs = graph.prepared(x)
    squares = squared_lengths(inputs)
    margins = margins_of(graph.logits(inputs), y)
    if reference is None:
        return margins, squares, squares * math.nan
    return margins, squares, squared_lengths(RELU.apply(reference.apply(inputs)))


def measure_sample(
    graph: Graph, x: Iterable[np.ndarray], y: np.ndarray, reference: Affine | None = None
) -> Sample:
    """Runs the graph, and its first layer's `reference`, on the batches `x`."""
    measure = functools.partial(measure_points, graph, reference=reference)
    margins, *squares = _over_points(measure, graph.widest, x, [y.astype(np.int32)])
    if not (finite := np.isfinite(margins)).all():
        raise NotFinite(f"the model gives a NaN or an infinity at point {finite.argmin()} of x")
    return Sample(margins, graph.nodes[-1].units, *squares)


def input_squares(graph: Graph, x: Iterable[np.ndarray]) -> np.ndarray:
    """`Sample.squares` alone, for the batches `x`."""
    widest = max(graph.entries, graph.nodes[0].units)
    return _over_points(lambda x: squared_lengths(graph.prepared(x)), widest, x)


def _over_points(function: Callable[..., Any], widest: int, *streams: Iterable[np.ndarray]) -> Any:
    """Joins a function's results for all rows of the streams. `widest` is as in `Graph`."""
    points, entries = _ACCELERATOR_BATCH if accelerator_bytes() else _CPU_BATCH
    size = max(1, min(points, entries // widest))
    counts = list[int]()

    def batches() -> Iterator[list[np.ndarray]]:
        for parts in zip(*(_rebatched(x, size) for x in streams), strict=True):
            counts.append(len(parts[0]))
            yield [filled(x, size) for x in parts]

    with float64():
        spread = Spread.available()
    # The streams are read outside float64, since they give their batches in JAX's current dtype.
    spread, calls = spread.over(batches())
    run = float64()(spread.jit(lambda _, rows: function(*rows)))
    results = jax.device_get([*paced(run(None, rows) for rows in calls)])
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: sum(counts)], *results)


def _rebatched(batches: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """The same rows in batches of `size`. The last may have fewer."""
    rest: Any = ()
    for batch in batches:
        rest = np.concatenate([rest, batch]) if len(rest) else batch
        while len(rest) >= size:
            yield rest[:size]
            rest = rest[size:]
    if len(rest):
        yield rest
