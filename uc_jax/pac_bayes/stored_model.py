"""Joins stored weights to the model that they belong to, which is itself never stored."""

import dataclasses
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import numpy as np

from uc_jax import pretrained
from uc_jax._checks import InputError
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.fresh import has_weights, untrained
from uc_jax.pac_bayes.given_model import FullWidth, GivenModel
from uc_jax.pac_bayes.trainable import freeze
from uc_jax.pretrained.model import require_pin

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified


def find_model(result: "Certified") -> GivenModel:
    """The model and the encoder of a loaded certificate. Any that differ from its pins are refused.

    What its `model` and `backbone` do not give is fetched by its pin, which runs no code.
    """
    design, model, backbone = result.design, result.model, result.backbone
    if design.features == "backbone":
        if design.hidden is not None and backbone is None:
            model, backbone = None, model
    elif backbone is not None:
        raise InputError("this certificate has no backbone")
    if design.hub_model:
        model = backbone = _hub_model(design.hub_model, model, kept=bool(design.trainable))
    encoder = design.encoder and pretrained.encoder_from(design.encoder, backbone)
    if isinstance(encoder, pretrained.Preprocessor):
        encoder = FullWidth(encoder.files, encoder.max_tokens, encoder.image_size)
    given = GivenModel(model, encoder)
    if not design.trainable:
        return given
    if model is None:
        raise InputError("this is a certificate for a model of your own: name it, with its weights")
    model, params = model if isinstance(model, tuple) and not has_weights(model) else (model, None)
    # Only verification asks who vouches. Without a voucher, a local adapter was drawn afresh.
    is_public = given.hub and (given.hub.is_from_hub or given.hub.base_name)
    frozen = freeze(
        design.seeds.key_for("weights"),
        model,
        params,
        result.form.probes(),
        design.trainable,
        points=len(result.split.prior) + len(result.split.bound),
        pretrained=result.config.pretrained or not is_public,
    )
    if frozen.digest != design.frozen_digest:
        raise InputError(
            "this model has other weights than those that were certified: give it with the same "
            "weights, as --params if they came from a file"
        )
    return GivenModel(model, encoder, frozen)


def _hub_model(pin: dict[str, Any], given: Any, *, kept: bool) -> pretrained.HubModel:
    hub = pretrained.load(pin if given is None else given)
    if hub.source:
        hub = dataclasses.replace(hub, task=pin["task"], outputs=pin["outputs"])
    # A module's weights are hashed otherwise than files are. `frozen_digest` covers both.
    if kept and hub.source and pin["origin"] != "memory":
        require_pin(hub.pin, pin)
    return hub


def stored_function(
    result: "Certified", given: GivenModel, example: Any, *, pretrained: bool
) -> tuple[ApplyFn, Params] | None:
    """The function of a result's own model, and a tree for it. None is the built-in network.

    Args:
        result: the certificate.
        given: its model, if it is for one.
        example: a batch of the inputs that the model takes.
        pretrained: vouches for the model's arrays that are no weights.

    Returns:
        Where the model is a module, the tree holds the initial weights that the seed gives.
    """
    if given.frozen:
        return given.frozen.apply_fn, given.frozen.params
    model, design = result.model if result.given_model else given.module, result.design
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
