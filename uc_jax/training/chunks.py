"""Data in pieces of one shape, so that one compiled program serves every sample size."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from uc_jax._checks import InputError, first_line, whole
from uc_jax.data import Dataset
from uc_jax.data.inputs import in_memory
from uc_jax.networks.linen import inference_fn
from uc_jax.networks.mlp import MLP, Params, to_layers

CHUNK = 2048
# Evaluation takes this many rows at a time: their hidden activations should stay in the cache.
TILE = 256
_CHUNK_ENTRIES = 2**25


class Chunk(NamedTuple):
    """A fixed number of rows, of which the first `size` are data and the rest are zeros."""

    x: Any
    y: Any
    size: int


def checked_data(model: nn.Module, params: Params, data: Dataset) -> Dataset:
    """The data as arrays, if its labels and the model's weights fit its inputs."""
    y = np.asarray(data.y)
    if type(model) is MLP:
        x = np.asarray(data.x, np.float32)
        if x.ndim != 2 or y.shape != x.shape[:1] or not x.size:
            raise InputError(
                "x and y must have shapes (points, features) and (points,), "
                f"not {x.shape} and {y.shape}"
            )
        _check_mlp(model, params, x.shape[1])
    x = in_memory("x", x if type(model) is MLP else data.x)
    if y.shape != x.shape[:1]:
        raise InputError(f"y must have shape ({len(x)},), one class for each point, not {y.shape}")
    classes = model.outputs if type(model) is MLP else max(_count_logits(model, params, x), 2)
    if not np.isin(y, np.arange(classes)).all():
        raise InputError(f"y must hold class indices from 0 to {classes - 1}")
    return Dataset(x, y.astype(np.int32))


def to_chunks(data: Dataset, batch_size: int = 1) -> list[Chunk]:
    """Puts checked data on the default device. No batch spans two chunks."""
    length, rows = chunk_shape(data.x[0].size, whole("batch_size", batch_size, 1, 2**31 - 1))
    parts = [slice(start, start + rows) for start in range(0, len(data.y), rows)]
    x, y = data
    return [Chunk(_padded(x[at], length), _padded(y[at], length), len(y[at])) for at in parts]


def chunk_shape(entries: int, batch_size: int) -> tuple[int, int]:
    """A chunk's rows for points of so many `entries`, and how many of them may be data."""
    # Large inputs, such as images, get less padding.
    length = max(min(CHUNK, _CHUNK_ENTRIES // entries), batch_size)
    length = -(-length // TILE) * TILE
    return length, length - length % batch_size


def _padded(rows: np.ndarray, length: int) -> jax.Array:
    chunk = np.zeros((length, *rows.shape[1:]), rows.dtype)
    chunk[: len(rows)] = rows
    return jax.device_put(chunk)


def _check_mlp(model: MLP, params: Params, inputs: int) -> None:
    """The blocked form never calls the model, so nothing else would refuse wrong weights."""
    widths = [inputs, *[model.width] * (model.depth - 1), model.outputs]
    expected = [((into, out), (out,)) for into, out in itertools.pairwise(widths)]
    try:
        found = [(kernel.shape, bias.shape) for kernel, bias in to_layers(params)]
    except (KeyError, TypeError):
        found = None
    if found != expected:
        raise InputError(f"expected a networks.MLP and its init's parameters, of shapes {expected}")


def _count_logits(model: nn.Module, params: Params, x: np.ndarray) -> int:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a linen module's instance, not {model!r}")
    if not (isinstance(params, Mapping) and "params" in params):
        raise InputError("params must be all that model.init gives: a dict with 'params' in it")
    try:
        logits = jax.eval_shape(inference_fn(model), params, np.resize(x[:2], (2, *x.shape[1:])))
    except Exception as error:
        raise InputError(
            f"the model fails on these weights and inputs of shape {x.shape}: {first_line(error)}"
        ) from error
    if not hasattr(logits, "shape") or logits.shape[:1] != (2,) or logits.ndim > 2:
        shapes = jax.tree.map(np.shape, logits)
        raise InputError(
            f"for 2 points the model must give logits of shape (2, classes), not {shapes}"
        )
    return logits.size // 2
