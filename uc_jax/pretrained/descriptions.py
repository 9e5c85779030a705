"""Rebuilds an encoder from its stored description, and puts one into words."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uc_jax._checks import InputError
from uc_jax.data.image_format import ImageFormat
from uc_jax.pretrained.backbone import Backbone
from uc_jax.pretrained.model import load, of, require_findable, require_pin
from uc_jax.pretrained.preprocessing import InputFiles, Preprocessor
from uc_jax.pretrained.source import locate


def encoder_from(description: Mapping[str, Any], model: Any = None) -> Any:
    """The encoder whose `describe` gave this. Other weights or preprocessing are refused.

    Args:
        description: the stored JSON values. They never name code to import.
        model: the same model again, as for `load`, if its folder has moved or it was in memory.

    Returns:
        An `ImageFormat`, a `Preprocessor`, or a `Backbone` that adds nothing to the store.
    """
    if (kind := description.get("kind")) == "image_format":
        return ImageFormat.read(description)
    if kind not in ("backbone", "preprocessor"):
        raise InputError(f"the encoder {kind!r} is unknown: upgrade uc_jax")
    pin, sizes = description["pin"], (description["max_tokens"], description["image_size"])
    if kind == "backbone":
        if pin["origin"] == "memory" and isinstance(model, str | Path):
            # Its tensors were hashed, since it had no files.
            model = of(load(model).module, model)
        elif pin["origin"] != "memory" and model is not None and not load(model).source:
            raise InputError(f"{pin['name']} is pinned by its files: give a folder, not a module")
        backbone = Backbone(pin if model is None else model, *sizes)
        require_pin(backbone.pin, pin)
        return backbone.using_store(keep=False)
    if model is None:
        require_findable(pin)
        source = locate(pin["name"], pin["revision"], weights=False)
        files = InputFiles(pin["name"], source, description["config"])
    else:
        files = load(model).inputs
    require_pin({"name": files.name, "preprocessing": files.digest}, pin)
    return Preprocessor(files, *sizes)


def describe_encoder(description: Mapping[str, Any]) -> str:
    """A phrase for a summary, such as "the features of owner/model at 1110a24, on 256 tokens"."""
    size = description.get("image_size") or description.get("size")
    parts = [f"{size[0]}×{size[1]} pixels"] if size else []
    if description["kind"] == "image_format":
        return f"images of {parts[0]}" if parts else "images"
    parts += [f"up to {limit} tokens"] if (limit := description["max_tokens"]) else []
    pin = description["pin"]
    what = "features" if description["kind"] == "backbone" else "own preprocessing"
    where = {"hub": f" at revision {(pin['revision'] or '')[:7]}", "memory": " in memory"}
    on = f", on {' or '.join(parts)}" if parts else ""
    return f"the {what} of {pin['name']}{where.get(pin['origin'], '')}{on}"
