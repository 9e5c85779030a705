"""The function of a user's model, with initial weights that have seen no data."""

import os
from typing import Any

import jax
import numpy as np

from uc_jax import _checks
from uc_jax.networks import from_onnx
from uc_jax.networks.frameworks import as_function, holds_weights
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.linen import initialised
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.fresh import fresh_weights


def architecture(
    key: jax.Array, model: Any, example: Any, *, pretrained: bool
) -> tuple[ApplyFn, Params]:
    """A linen module is initialised. Any other model's own weights are dropped for fresh ones.

    `model` may be the path of an ONNX file. `pretrained` vouches for arrays that are no weights.
    """
    if isinstance(model, str | os.PathLike):
        apply_fn, params = from_onnx(model, example)
    elif holds_weights(model):
        apply_fn, params, _ = as_function(model, None, None, example)
    else:
        return _from_linen(key, model, example)
    return apply_fn, fresh_weights(key, apply_fn, params, example, pretrained=pretrained)


def _from_linen(key: jax.Array, model: Any, example: Any) -> tuple[ApplyFn, Params]:
    # Zeros, since a model may set its initial weights from the batch that it is given.
    zeros = jax.tree.map(lambda x: np.zeros_like(x[:1]), example)
    try:
        params = initialised(model, key, zeros)
        return as_function(model, params, None, example)[0], params
    except Exception as error:
        raise _checks.InputError(
            "the model must be a module of linen, nnx, Equinox or PyTorch, that takes inputs of "
            f"shape {jax.tree.map(np.shape, zeros)}: {_checks.first_line(error)}"
        ) from error
