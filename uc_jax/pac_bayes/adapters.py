"""Returns a LoRA adapter to its state before training, since it may have seen the points."""

import math
import re
from typing import Any

import numpy as np

from uc_jax._checks import InputError

# The names of peft, and those of `nnx.LoRA`.
_FACTOR = re.compile(r"(?:^|[./])lora_(embedding_)?([ABab])(?:$|[./])")
_MAGNITUDE = re.compile(r"\.lora_magnitude_vector\..*")
_SAVED = re.compile(r"\.modules_to_save\.[^.]+\.")
# The initialisations that leave the base weights as they are.
_PLAIN = (True, False, "gaussian", "eva", "orthogonal")


def is_factor(name: str) -> bool:
    return bool(_FACTOR.search(name))


def in_adapter(name: str) -> bool:
    return is_factor(name) or bool(_MAGNITUDE.search(name) or _SAVED.search(name))


def original(name: str) -> str:
    """The base model's weight that a saved module's is a copy of. Any other name is unchanged."""
    return _SAVED.sub(".original_module.", name)


def fresh_adapter(
    generator: np.random.Generator, model: Any, weights: dict[str, Any]
) -> dict[str, np.ndarray]:
    """New values for all the adapter's weights, with which the model is its base model.

    A is normal, B is 0, DoRA's magnitudes are the base kernel's norms, and a module that was saved
    whole is the original one. Of the adapter's own arrays, only the shapes enter.
    """
    factors = {name: found for name in sorted(weights) if (found := _FACTOR.search(name))}
    is_trained = any(x[2] in "Bb" and np.any(weights[name]) for name, x in factors.items())
    layers = dict(model.named_modules()) if hasattr(model, "named_modules") else {}
    _require_base_unchanged(layers, weights, is_trained)
    fresh = {}
    for name, found in factors.items():
        shape = np.shape(weights[name])
        inputs = 1 if found[1] else math.prod(shape) // min(shape[:2], default=1)
        fresh[name] = generator.normal(0, inputs**-0.5, shape) * (found[2] in "Aa")
    for name in weights:
        if _SAVED.search(name):
            fresh[name] = _base(weights, original(name), name)
        elif (layer := _MAGNITUDE.sub("", name)) != name:
            kernel = _base(weights, f"{layer}.base_layer.weight", name).astype(float)
            is_turned = getattr(layers.get(layer), "fan_in_fan_out", False)
            is_turned |= any(x.startswith(f"{layer}.lora_embedding") for x in factors)
            rows = kernel.T if is_turned else kernel.reshape(len(kernel), -1)
            fresh[name] = np.linalg.norm(rows, axis=1).reshape(np.shape(weights[name]))
    return fresh


def _base(weights: dict[str, Any], name: str, needed_for: str) -> np.ndarray:
    if name not in weights:
        raise cannot_reset(f"{needed_for!r} has no base weight {name!r} to start from")
    return np.asarray(weights[name])


def _require_base_unchanged(layers: dict[str, Any], weights: dict[str, Any], trained: bool) -> None:
    """Refuses an adapter that has changed a weight which cannot be restored."""
    if any(getattr(layer, "merged_adapters", None) for layer in layers.values()):
        raise cannot_reset("it is merged into the base weights")
    for config in (
        x for layer in layers.values() for x in getattr(layer, "peft_config", {}).values()
    ):
        if (start := getattr(config, "init_lora_weights", True)) not in _PLAIN:
            raise cannot_reset(f"init_lora_weights={start!r} changes the base weights")
        if trained and getattr(config, "bias", "none") != "none":
            raise cannot_reset(f"with bias={config.bias!r}, its training changed the base's biases")
    for name in weights:
        if trained and "trainable_tokens" in name:
            raise cannot_reset(f"its training changed {name!r}")


def cannot_reset(why: str) -> InputError:
    return InputError(
        f"the adapter may have seen the points, and cannot be drawn afresh: {why}. Give the base "
        "model with a new adapter, from get_peft_model with the default init_lora_weights"
    )
