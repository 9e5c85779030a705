"""Checks that a model, its weights and a data set fit each other."""

import itertools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError, first_line
from uc_jax._tracing import is_traced
from uc_jax.data import Dataset
from uc_jax.data.inputs import in_memory
from uc_jax.networks.linen import inference_fn
from uc_jax.networks.mlp import MLP, Params, to_layers


def checked_data(model: nn.Module, params: Params, data: Dataset) -> Dataset:
    """The data as arrays, if its labels and the model's weights fit its inputs.

    Of traced data only the shapes are checked. A point whose label is out of range becomes NaN.
    """
    x: Any = data.x
    y: Any = data.y if is_traced(data.y) else np.asarray(data.y)
    if type(model) is MLP:
        x = x.astype(np.float32) if is_traced(x) else np.asarray(x, np.float32)
        if x.ndim != 2 or y.shape != x.shape[:1] or not x.size:
            raise InputError(
                "x and y must have shapes (points, features) and (points,), "
                f"not {x.shape} and {y.shape}"
            )
        _check_mlp(model, params, x.shape[1])
    x = x if is_traced(x) else in_memory("x", x)
    if y.shape != x.shape[:1]:
        raise InputError(f"y must have shape ({len(x)},), one class for each point, not {y.shape}")
    classes = model.outputs if type(model) is MLP else max(_count_logits(model, params, x), 2)
    if not is_traced(y):
        if not np.isin(y, np.arange(classes)).all():
            raise InputError(f"y must hold class indices from 0 to {classes - 1}")
    elif jnp.issubdtype(x.dtype, jnp.floating):
        label = y.astype(np.int32)
        is_class = (label >= 0) & (label < classes) & (label.astype(y.dtype) == y)
        x = jnp.where(jnp.expand_dims(is_class, range(1, x.ndim)), x, jnp.nan)
    return Dataset(x, y.astype(np.int32))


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
    two = jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype)
    try:
        logits = jax.eval_shape(inference_fn(model), params, two)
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
