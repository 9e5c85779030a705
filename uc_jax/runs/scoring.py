"""Measures a run's network on its padded points, by programs that all sample sizes share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import losses
from uc_jax._jax import accelerator_bytes, float64, jit
from uc_jax.data import Dataset
from uc_jax.data.inputs import as_inputs
from uc_jax.data.points import Points
from uc_jax.graph.structure import Graph, mlp_graph
from uc_jax.measures import Context
from uc_jax.measures.context import once
from uc_jax.measures.sample import Sample, measure_points
from uc_jax.networks.function import NamedWeights
from uc_jax.networks.mlp import MLP, Params, from_layers, to_layers
from uc_jax.runs.grid import RunArrays
from uc_jax.training.batches import TILE, resized
from uc_jax.training.evaluation import logits_of
from uc_jax.training.steps import Method

# An accelerator takes this many points in a batch, unless the network is wider than this.
_LARGE_BATCH, _WIDE = 2048, 2**15


class MLPContext(Context):
    """The context of a run's `MLP`, whose layers are known, so that nothing need be traced."""

    def __init__(self, arrays: RunArrays, params: Params) -> None:
        run, self._padded = arrays.run, arrays.sample
        self.model = run.method.model
        x, y = jax.device_get(self._padded).split(run.n_train)[0]
        (input_dim,) = run.sample.point_shape
        # The law has checked its points.
        points = Points(as_inputs("x", x[:, :input_dim]), y)
        super().__init__(self.model.apply, params, points, None, arrays.initial)

    @property
    def y(self) -> np.ndarray:
        return self.points.y

    @property
    def rounding(self) -> str:
        return ""

    @property
    @once
    def trained_model(self) -> Any:
        return NamedWeights(self.params)

    @property
    def margins(self) -> np.ndarray:
        return self.sample.margins

    @property
    @once
    def graph(self) -> Graph:
        return mlp_graph(self.params)

    @property
    @once
    def init_graph(self) -> Graph:
        return mlp_graph(self.init_params)

    @property
    @once
    def sample(self) -> Sample:
        params, initial = (_for_inputs(self._padded, x) for x in (self.params, self.init_params))
        with float64():
            found = jax.device_get(_in_float64(params, initial, self._padded, self.n))
        margins, *squares = (each[: self.n] for each in found)
        return Sample(margins, self.model.outputs, *squares)


def misclassified(model: Any, params: Params, points: Dataset, start: int, stop: int) -> jax.Array:
    """Marks the errors among the padded points from `start` to `stop`, without waiting."""
    params = _for_inputs(points, params) if type(model) is MLP else params
    return _misclassified(Method(model), params, points, start, stop)


def _for_inputs(points: Dataset, params: Params) -> Params:
    """The weights, with a row of zeros for each column that pads the inputs."""
    (kernel, bias), *rest = to_layers(params)
    padded: Any = resized(kernel, (points.x.shape[1], kernel.shape[1]))
    return from_layers([(padded, bias), *rest])


@jit("method")
def _misclassified(
    method: Method, params: Params, points: Dataset, start: Any, stop: Any
) -> jax.Array:
    def wrong(x: jax.Array, y: jax.Array) -> jax.Array:
        return losses.zero_one(logits_of(method.model, params, x), y) > 0

    width = method.model.width if type(method.model) is MLP else math.inf
    rows = jnp.arange(len(points.y))
    return _in_batches(wrong, width, points, start, stop) & (start <= rows) & (rows < stop)


@jit()
def _in_float64(params: Params, initial: Params, points: Dataset, stop: Any) -> Any:
    graph = mlp_graph(params)
    # Only the certificate for two layers reads the initial first layer's outputs.
    reference = mlp_graph(initial).maps[0] if len(graph.maps) == 2 else None
    measure = functools.partial(measure_points, graph, reference=reference)
    return _in_batches(measure, graph.widest, points, 0, stop)


def _in_batches(
    compute: Callable[..., Any], width: float, points: Dataset, start: Any, stop: Any
) -> Any:
    """Each point's `compute(x, y)`, in the batches that reach from `start` to `stop`, else 0."""
    is_large = accelerator_bytes() and width <= _WIDE
    size = math.gcd(len(points.y), _LARGE_BATCH) if is_large else TILE

    def of_batch(index: Any) -> Any:
        return compute(*(jax.lax.dynamic_slice_in_dim(z, index * size, size) for z in points))

    def add(index: jax.Array, found: Any) -> Any:
        return jax.tree.map(lambda whole, part: whole.at[index].set(part), found, of_batch(index))

    shape = len(points.y) // size, size
    empty = jax.tree.map(lambda x: jnp.zeros(shape, x.dtype), jax.eval_shape(of_batch, 0))
    found = jax.lax.fori_loop(start // size, -(-stop // size), add, empty)
    return jax.tree.map(jnp.ravel, found)
