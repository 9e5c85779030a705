"""The optional CPU kernel, `kernel.c`: SGD and scoring for an `MLP` with one hidden layer.

It is called through ctypes, which releases the GIL. A `jax.ffi` handler would need jaxlib at build
time, and would refuse to load in an older jaxlib than it was built with.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from uc_jax._jax import is_outermost
from uc_jax._kernel import instruction_set, library
from uc_jax.networks import MLP, sigmoid_loss, softmax_loss
from uc_jax.networks.logits import Loss
from uc_jax.networks.mlp import Params, from_layers, to_layers
from uc_jax.training.chunks import Chunk

_FLOATS, _LABELS = (np.ctypeslib.ndpointer(x, flags="C") for x in (np.float32, np.int32))


class _Network(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("inputs", "width", "classes", "softmax")),
        *((name, ctypes.c_void_p) for name in ("kernel", "bias", "last_kernel", "last_bias")),
    )


def replaces_xla(model: nn.Module, loss: Loss, params: Params) -> bool:
    """Whether the kernel suits, and no accelerator is there to do the work."""
    return jax.default_backend() == "cpu" and suits(model, loss, params)


def suits(model: nn.Module, loss: Loss, params: Params) -> bool:
    """Whether the kernel is there, and can take this network. It cannot be traced."""
    return (
        type(model) is MLP
        and model.depth == 2
        and loss in (sigmoid_loss, softmax_loss)
        and is_outermost()
        and all(getattr(leaf, "dtype", None) == np.float32 for leaf in jax.tree.leaves(params))
        and instruction_set() != "none"
    )


def steps(params: Params, learning_rate: float, chunks: Sequence[Chunk], loss: Loss) -> Params:
    """Takes one step of plain SGD for each example of the chunks, in order, on NumPy arrays."""
    arrays: list[Any] = [np.array(part, order="C") for layer in to_layers(params) for part in layer]
    for chunk in chunks:
        _call("train", arrays, loss, chunk, learning_rate)
    kernel, bias, last_kernel, last_bias = arrays
    return from_layers([(kernel, bias), (last_kernel, last_bias)])


def scores(params: Params, chunks: Sequence[Chunk], loss: Loss) -> list[np.ndarray]:
    """Each chunk's margins and losses, of shape (2, its size)."""
    arrays = [np.ascontiguousarray(part) for layer in to_layers(params) for part in layer]
    parts = [np.empty((2, chunk.size), np.float32) for chunk in chunks]
    for chunk, part in zip(chunks, parts, strict=True):
        _call("score", arrays, loss, chunk, part)
    return parts


def _call(name: str, arrays: list[np.ndarray], loss: Loss, chunk: Chunk, last: Any) -> None:
    """The caller has checked the weights' shapes against the data, and the labels' range."""
    sizes = *arrays[0].shape, len(arrays[-1]), loss is softmax_loss
    network = _Network(*sizes, *(array.ctypes.data for array in arrays))
    function = _function(instruction_set(), name)
    x, y = np.ascontiguousarray(chunk.x, np.float32), np.ascontiguousarray(chunk.y, np.int32)
    if not function(network, x, y, chunk.size, last):
        raise MemoryError("no memory for a copy of the weights")


@functools.cache
def _function(instructions: str, name: str) -> Any:
    function, last = (
        getattr(library(instructions), name),
        {"train": ctypes.c_float, "score": _FLOATS},
    )
    function.argtypes = ctypes.POINTER(_Network), _FLOATS, _LABELS, ctypes.c_int64, last[name]
    return function
