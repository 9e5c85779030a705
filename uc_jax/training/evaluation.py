"""A network's margins and losses on a data set, in bounded memory."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from uc_jax._jax import is_outermost, jit
from uc_jax._sharding import on_one_device
from uc_jax._tracing import is_traced
from uc_jax.data import Dataset
from uc_jax.networks import MLP, margin, sigmoid_loss
from uc_jax.networks.linen import inference_fn
from uc_jax.networks.mlp import Params, to_layers
from uc_jax.training.batches import TILE, padded
from uc_jax.training.checks import checked_data
from uc_jax.training.steps import Method, TrainingLoss, each_example, tracing
from uc_jax.training.versions import as_of_now

# `evaluate` puts at most so many rows and entries on the device at a time.
_CHUNK_ROWS, _CHUNK_ENTRIES = 2048, 2**25


class Evaluation(NamedTuple):
    """A network's results on a data set.

    Under a JAX transformation these are JAX arrays, and `jax.vmap` adds its axis in front.

    Attributes:
        margins: each example's margin, of shape (points,).
        losses: each example's loss, of shape (points,).
    """

    margins: NDArray[np.float32]
    losses: NDArray[np.float32]

    @property
    def errors(self) -> int:
        """The number of margins that are not positive. Ties and NaNs are errors."""
        count: Any = (~(self.margins > 0)).sum(axis=-1)
        return count if is_traced(count) or count.ndim else int(count)

    @property
    def error(self) -> float:
        """The share of errors."""
        with jax.numpy_dtype_promotion("standard"):
            return self.errors / self.margins.shape[-1]


@on_one_device
def evaluate(
    model: nn.Module, params: Params, data: Dataset, *, loss: TrainingLoss = sigmoid_loss
) -> Evaluation:
    """Runs a network on every example, in inference mode.

    It works under `jax.jit`, `jax.vmap` and `jax.grad`, in the weights and the data. Traced data
    cannot be checked, so a label that is out of range gives a margin of NaN.

    Args:
        model: any linen module from a batch to logits.
        params: its variables.
        data: inputs of shape (points, ...), and class indices.
        loss: a function of one example's logits and label.

    Returns:
        The margins and losses, from which the error follows.
    """
    data = checked_data(model, params, data)
    method = as_of_now(Method(model, loss=loss), params, data.x)
    if not is_outermost():
        return Evaluation(*_evaluate_all(method, params, data))
    rows = max(min(_CHUNK_ROWS, _CHUNK_ENTRIES // data.x[0].size) // TILE, 1) * TILE
    chunks = map(Dataset, *(np.split(part, range(rows, len(part), rows)) for part in data))
    params = jax.device_put(params)
    pending = [_evaluate(method, params, padded(chunk, rows), len(chunk.y)) for chunk in chunks]
    return Evaluation(*np.hstack(jax.device_get(pending))[:, : len(data.y)])


def logits_of(model: nn.Module, params: Params, x: jax.Array) -> jax.Array:
    """A batch's logits in inference mode, of shape (points, outputs)."""
    if type(model) is not MLP:
        with tracing(model):
            return jnp.asarray(inference_fn(model)(params, x)).reshape(len(x), -1)
    # With a column for each point, a CPU vectorises the narrow last layer too.
    z = x.T
    for index, (kernel, bias) in enumerate(to_layers(params)):
        z = jnp.matmul(kernel.T, jnp.maximum(z, 0) if index else z, precision="highest")
        z += bias[:, None]
    return z.T


@jit("method")
def _evaluate(method: Method, params: Params, chunk: Any, size: int) -> jax.Array:
    """The margins and the losses in the tiles that hold a chunk's first `size` rows."""

    def tile(index: jax.Array, found: jax.Array) -> jax.Array:
        x, y = (jax.lax.dynamic_slice_in_dim(part, index * TILE, TILE) for part in chunk)
        new = _margins_and_losses(method, params, x, y)
        return jax.lax.dynamic_update_slice_in_dim(found, new, index * TILE, 1)

    empty = jnp.zeros((2, len(chunk.y)), "float32")
    return jax.lax.fori_loop(0, (size + TILE - 1) // TILE, tile, empty)


@jit("method")
def _evaluate_all(method: Method, params: Params, data: Any) -> Any:
    """The same for a whole data set, in a loop of known length, which `jax.grad` requires."""
    size = len(data.y)
    tile = min(size, TILE)
    # The last point fills the last tile, since a model's gradient need not be finite at zeros.
    rows = jnp.minimum(jnp.arange(size + -size % tile), size - 1).reshape(-1, tile)
    found = jax.lax.map(
        lambda at: _margins_and_losses(method, params, data.x[at], data.y[at]), rows
    )
    return found.swapaxes(0, 1).reshape(2, -1)[:, :size]


def _margins_and_losses(method: Method, params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
    logits = logits_of(method.model, params, x).astype("float32")
    found = [each_example(read, logits, y) for read in (margin, method.loss)]
    return jnp.stack(found).astype("float32")
