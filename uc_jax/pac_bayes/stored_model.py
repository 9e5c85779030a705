"""Joins stored weights to the model that they belong to, which is itself never stored."""

from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.fresh import has_weights, untrained

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified


def stored_function(
    result: "Certified", example: Any, *, pretrained: bool
) -> tuple[ApplyFn, Params] | None:
    """The function of a result's own model, and a tree for it. None is the built-in network.

    Args:
        result: with its `model`, if it is for one.
        example: a batch of the inputs that the model takes.
        pretrained: vouches for the model's arrays that are no weights.

    Returns:
        Where the model is a module, the tree holds the initial weights that the seed gives.
    """
    model, design = result.model, result.design
    if (design.hidden is None) != (model is not None):
        which = "a model of your own: name it" if model is None else "the built-in network"
        raise InputError(f"this is a certificate for {which}")
    if model is None:
        return None
    if has_weights(model) or isinstance(model, nn.Module):
        return untrained(design.seeds.key_for("weights"), model, example, pretrained=pretrained)
    if isinstance(model, tuple):
        return model
    if not callable(model):
        raise InputError(f"the model must be a function or a module, not {type(model).__name__}")
    return model, result.prior.mean


def require_fitting(stored: dict[str, Any], weights: dict[str, Any]) -> None:
    if jax.tree.map(np.shape, stored) != jax.tree.map(np.shape, weights):
        raise InputError("the stored weights do not fit the network")
