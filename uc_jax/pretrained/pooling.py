"""Runs a base model on a batch, and pools its hidden states into one vector for each point."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from uc_jax._checks import InputError
from uc_jax._extras import require
from uc_jax.pretrained.preprocessing import InputFiles

# sentence-transformers' modes, in the order in which it joins them, with the older key of each.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}


def of_images(base: Any, pixels: Any) -> Any:
    """The class token beside the patches' mean, a convolutional model's pooling, or CLIP's."""
    is_dual = hasattr(base, "get_text_features")
    forward = base.get_image_features if is_dual else base.forward
    interpolates = {"interpolate_pos_encoding"} & inspect.signature(forward).parameters.keys()
    output = forward(pixel_values=pixels, **dict.fromkeys(interpolates, True))
    if is_dual:
        return getattr(output, "pooler_output", output)
    hidden, embeddings = output.last_hidden_state, getattr(base, "embeddings", None)
    if hidden.ndim == 3 and any(hasattr(embeddings, x) for x in ("cls_token", "class_embedding")):
        others = getattr(base.config, "num_register_tokens", 0)
        patches = hidden[:, 1 + others + hasattr(embeddings, "distillation_token") :]
        return require("torch", "a backbone").cat([hidden[:, 0], patches.mean(1)], 1)
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    return hidden.mean(1) if hidden.ndim == 3 else hidden.flatten(2).mean(2)


def of_texts(base: Any, steps: list[Callable[..., Any]], tokens: dict[str, Any]) -> Any:
    """The `text_steps` of the last hidden states, or CLIP's embedding."""
    if hasattr(base, "get_text_features"):
        output = base.get_text_features(**tokens)
        return getattr(output, "pooler_output", output)
    encoder = base.encoder if hasattr(base, "encoder") and hasattr(base, "decoder") else base
    features = steps[0](encoder(**tokens).last_hidden_state, tokens["attention_mask"])
    return functools.reduce(lambda x, step: step(x), steps[1:], features)


def text_steps(files: InputFiles) -> list[Callable[..., Any]]:
    """A sentence-transformers model's pooling and later modules. Others take the mean."""
    torch = require("torch", "a backbone")
    steps: list[Callable[..., Any]] = []
    for module in files.read("modules.json") or ():
        kind, path = module["type"].rpartition(".")[2], module["path"]
        config = files.read(f"{path}/config.json") if path else {}
        if kind == "Transformer" and not path:
            continue
        older = [mode for mode, key in _MODES.items() if config.get(f"pooling_mode_{key}")]
        modes = config.get("pooling_mode") or older
        modes = [modes] if isinstance(modes, str) else modes
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        weights = files.source.files([f"{path}/model.safetensors"]) if files.source and path else []
        if kind == "Pooling" and not steps and modes and set(modes) <= _MODES.keys():
            steps.append(functools.partial(_pooled, modes))
        elif kind == "Normalize" and steps:
            steps.append(torch.nn.functional.normalize)
        elif kind == "Dense" and steps and weights and activation in ("Identity", "Tanh", "ReLU"):
            state = require("safetensors.torch", "a backbone").load_file(weights[0])
            steps += [functools.partial(_dense, state), getattr(torch.nn, activation)()]
        else:
            raise InputError(
                f"{files.name} has a sentence-transformers module, {kind} in {path!r}, that cannot "
                "be run here: choose another model, or give its embeddings as the data"
            )
    return steps or [functools.partial(_pooled, ["mean"])]


def _dense(state: dict[str, Any], x: Any) -> Any:
    x = x @ state["linear.weight"].to(x).T
    return x + state["linear.bias"].to(x) if "linear.bias" in state else x


def _pooled(modes: list[str], hidden: Any, mask: Any) -> Any:
    torch, is_padding = require("torch", "a backbone"), mask[..., None] == 0
    hidden, length = hidden.masked_fill(is_padding, 0), mask.sum(1, keepdim=True).clamp(min=1)
    pooled = {
        "cls": lambda: hidden[:, 0],
        "max": lambda: hidden.masked_fill(is_padding, -torch.inf).amax(1).nan_to_num(neginf=0),
        "mean": lambda: hidden.sum(1) / length,
        "mean_sqrt_len_tokens": lambda: hidden.sum(1) / length.sqrt(),
        "weightedmean": lambda: (
            (hidden * mask.cumsum(1)[..., None]).sum(1) / (length * (length + 1) / 2)
        ),
        "lasttoken": lambda: hidden.take_along_dim(length[..., None] - 1, 1)[:, 0],
    }
    return torch.cat([pooled[mode]() for mode in modes], 1)
