"""A network's margins and losses on a data set, in bounded memory."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from uc_jax._jax import jit
from uc_jax._sharding import on_one_device
from uc_jax.data import Dataset
from uc_jax.networks import margin, sigmoid_loss
from uc_jax.networks.linen import inference_fn
from uc_jax.networks.logits import Loss
from uc_jax.networks.mlp import Params
from uc_jax.training import native
from uc_jax.training.chunks import TILE, Chunk, checked_data, to_chunks
from uc_jax.training.steps import Recipe, each_example


class Evaluation(NamedTuple):
    """A network's results on a data set.

    Attributes:
        margins: each example's margin, of shape (points,).
        losses: each example's loss, of shape (points,).
    """

    margins: NDArray[np.float32]
    losses: NDArray[np.float32]

    @property
    def errors(self) -> int:
        """The number of margins that are not positive. Ties and NaNs are errors."""
        return int(np.count_nonzero(~(self.margins > 0)))

    @property
    def error(self) -> float:
        """The share of errors."""
        return self.errors / len(self.margins)


@on_one_device
def evaluate(
    model: nn.Module, params: Params, data: Dataset, *, loss: Loss = sigmoid_loss
) -> Evaluation:
    """Runs a network on every example, in inference mode.

    Args:
        model: any linen module from a batch to logits.
        params: its variables.
        data: inputs of shape (points, ...), and class indices.
        loss: a function of one example's logits and label.

    Returns:
        The margins and losses, from which the error follows.
    """
    return evaluate_chunks(model, params, to_chunks(checked_data(model, params, data)), loss)


def evaluate_on_host(model: nn.Module, params: Params, data: Dataset) -> Evaluation:
    """The same by the CPU kernel if it suits, so that a busy accelerator is not waited for."""
    if not native.suits(model, sigmoid_loss, params):
        return evaluate(model, params, data)
    x, y = checked_data(model, params, data)
    return Evaluation(*native.scores(params, [Chunk(x, y, len(y))], sigmoid_loss)[0])


def evaluate_chunks(
    model: nn.Module, params: Params, chunks: list[Chunk], loss: Loss
) -> Evaluation:
    if native.replaces_xla(model, loss, params):
        return Evaluation(*np.hstack(native.scores(params, chunks, loss)))
    pending = [evaluate_chunk(Recipe(model, loss=loss), params, chunk) for chunk in chunks]
    parts = [np.asarray(part)[:, : chunk.size] for part, chunk in zip(pending, chunks, strict=True)]
    return Evaluation(*np.hstack(parts))


@jit("recipe")
def evaluate_chunk(recipe: Recipe, params: Params, chunk: Chunk) -> jax.Array:
    apply_fn = inference_fn(recipe.model)

    def tile(index: jax.Array, logits: jax.Array) -> jax.Array:
        x = jax.lax.dynamic_slice_in_dim(chunk.x, index * TILE, TILE)
        new = jnp.asarray(apply_fn(params, x), logits.dtype).reshape(TILE, -1)
        return jax.lax.dynamic_update_slice_in_dim(logits, new, index * TILE, axis=0)

    outputs = jax.eval_shape(apply_fn, params, chunk.x[:1]).size
    empty = jnp.zeros((len(chunk.y), outputs), jnp.float32)
    logits = jax.lax.fori_loop(0, -(-chunk.size // TILE), tile, empty)
    return jnp.stack([each_example(read, logits, chunk.y) for read in (margin, recipe.loss)])
