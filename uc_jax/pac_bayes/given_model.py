"""The model that `certify` is given, and what turns raw images or text into its inputs."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from uc_jax import pretrained
from uc_jax._checks import InputError
from uc_jax.bounds.image_fit import fitted_format
from uc_jax.data.formats.columns import column_key
from uc_jax.data.image_format import FIRST, LAST, ImageFormat, image_size
from uc_jax.data.labels import find_classes
from uc_jax.data.points import Points
from uc_jax.data.raw import Images, Texts, as_raw
from uc_jax.networks.frameworks import holds_weights
from uc_jax.networks.importing import is_torch_module
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.design import Design
from uc_jax.pac_bayes.given_data import GivenData
from uc_jax.pac_bayes.trainable import Frozen, freeze, refusal

# The side to which the built-in network's images are resized, unless a size is given.
SIDE = 32


class FullWidth(pretrained.Preprocessor):
    """Pads every text to `max_tokens`, so that the network does not depend on the longest one."""

    def padded(self, tokens: list[np.ndarray], width: int = 1) -> dict[str, np.ndarray]:
        return super().padded(tokens, self.max_tokens)


class GivenModel(NamedTuple):
    """What a certificate takes from outside its points. A folder pins it, and never holds it.

    Attributes:
        model: as it was given, or a `HubModel`. None is the built-in network.
        encoder: what turns raw inputs into the model's, if anything. It may be a `Backbone`.
        frozen: the model as a frozen prefix and a trainable tail, if its own weights are kept.
        lengths: how many values of `max_tokens` the encoder's was picked from.
        image_formats: how many formats the encoder was picked from, by the images.
    """

    model: Any = None
    encoder: Any = None
    frozen: Frozen | None = None
    lengths: int = 1
    image_formats: int = 1

    @property
    def hub(self) -> pretrained.HubModel | None:
        return self.model if isinstance(self.model, pretrained.HubModel) else None

    @property
    def module(self) -> Any:
        return self.hub.module if self.hub else self.model

    @property
    def backbone(self) -> pretrained.Backbone | None:
        return self.encoder if isinstance(self.encoder, pretrained.Backbone) else None

    def require_vouched(self, by_user: bool) -> None:
        """Refuses kept weights that may have seen the points."""
        if self.frozen and self.frozen.vouched_by == "user" and not by_user:
            raise refusal("the model's own weights")
        if self.backbone and not (by_user or self.backbone.is_from_hub):
            raise refusal(f"the weights of the backbone {self.backbone.name}")

    def keeping(
        self,
        key: jax.Array,
        params: Params,
        data: GivenData,
        patterns: Sequence[str],
        by_user: bool,
        max_tokens: int | None,
    ) -> "GivenModel":
        """The same with its weights frozen, but for those that the `patterns` name."""
        x, count = data.with_encoder(self.encoder, built_in=False).sample.x, len(data.train)

        def longest() -> int:
            return max(map(len, self.encoder.tokens(data.train.raw)[0]))

        picks = longest if self.encoder and not max_tokens else None
        frozen = freeze(
            key, self.model, params, x, patterns, points=count, pretrained=by_user, longest=picks
        )
        if not (lengths := frozen.layers.lengths):
            return self._replace(frozen=frozen)
        encoder = FullWidth(self.encoder.files, frozen.layers.tokens, None)
        return self._replace(encoder=encoder, frozen=frozen, lengths=len(lengths))

    def described(self) -> dict[str, Any]:
        """The fields of a `Design` that pin these parts."""
        found = {"encoder": self.encoder and self.encoder.describe()}
        found["hub_model"] = self.hub and self.hub.pin
        if backbone := self.backbone:
            found["vouched_by"] = backbone.pin["name"] if backbone.is_from_hub else "user"
        if frozen := self.frozen:
            found |= {"frozen_digest": frozen.digest, "vouched_by": frozen.vouched_by}
            found["pretrained_candidate"] = frozen.is_pretrained
        return found

    def for_targets(
        self, parts: Sequence[Points], classes: Any, *, kept: bool
    ) -> tuple["GivenModel", Any]:
        """A hub model with a head that fits the targets, and any label of each of its logits.

        The names of its classes count only if its weights are `kept`.
        """
        labels, has_classes = [part.y for part in parts], parts[0].targets == "classes"
        if not (hub := self.hub):
            if kept and has_classes and pretrained.is_hub_model(self.model):
                # It takes numbers, so it needs no tokenizer.
                named = pretrained.of(self.model, preprocessor=())
                classes = named.classes_for(np.concatenate(labels), classes, new_head=True)
            return self, classes
        if has_classes and (kept or hub.source):
            if kept:
                found = hub.classes_for(np.concatenate(labels), classes, new_head=True)
            else:
                found = find_classes(labels, None, classes)
            return self._replace(model=hub.with_outputs(len(found))), found
        outputs = math.prod(parts[0].y.shape[1:])
        if hub.source and outputs != len(hub.labels):
            hub = hub.with_outputs(outputs)
        return self._replace(model=hub), classes


def refuse_conflicts(model: Any, *, backbone: Any, trainable: Any, **others: Any) -> None:
    """Refuses what does not go with a backbone or `trainable`. `others` say which are given."""
    if backbone is not None and (trainable or pretrained.is_hub_model(model)):
        raise InputError(
            "a backbone is frozen whole, under a new head: to train a part of that model, give it "
            "as --model=hf:NAME with --trainable, and no --backbone"
        )
    if trainable and model is None:
        raise InputError("trainable names weights of your model: give that as --model")
    reasons = {
        "features": "the frozen weights give the features",
        "unlabelled": "your own network is certified only beside a network trained afresh",
    }
    if trainable:
        reasons |= dict.fromkeys(("scale_inputs", "trained"), "the model's own weights are kept")
        reasons["statistics"] = "all weights that it does not name are fixed"
    for name, reason in reasons.items():
        if others.get(name) and (trainable or backbone is not None):
            which = "trainable" if trainable else "backbone"
            raise InputError(f"{name} does not go with {which}, since {reason}: leave one out")


def choose_encoder(
    model: Any,
    params: Params,
    points: Points,
    *,
    backbone: Any,
    max_tokens: int | None,
    size: Any,
    image_format: ImageFormat | None,
) -> GivenModel:
    """The model with its encoder, for these arguments of `certify`. Nothing is encoded yet."""
    form = image_format or ImageFormat()
    if size := image_size(size):
        if form.size not in (None, size):
            raise InputError(f"image_size is {size}, but image_format has the size {form.size}")
        form = dataclasses.replace(form, size=size)
    is_raw = points.raw is not None or form != ImageFormat()
    # A module in memory takes numbers as they are, like any other.
    is_hub = pretrained.is_hub_model(model) and (is_raw or not is_torch_module(model))
    hub = pretrained.load(model) if is_hub else None
    if backbone is not None or (hub and (is_raw or len(points.x.shape) > 2)):
        if form != ImageFormat(form.size):
            raise InputError(
                "a Hugging Face model's processor sets the layout, the channels, the mean and the "
                "deviation: give only --image_size"
            )
        if hub:
            encoder: Any = FullWidth(hub.inputs, max_tokens, form.size)
        else:
            encoder = pretrained.Backbone(backbone, max_tokens=max_tokens, image_size=form.size)
        return GivenModel(hub or model, encoder)
    if isinstance(points.raw, Texts):
        raise InputError(
            "text needs a model that brings a tokenizer: add --backbone=NAME, such as "
            "sentence-transformers/all-MiniLM-L6-v2, or --model=hf:NAME"
        )
    if max_tokens:
        raise InputError("max_tokens is for text: give --text_column, and a --backbone")
    if not is_raw:
        return GivenModel(hub or model)
    # Files may all be grey or not, and may all have one size or not. An array has a single form.
    is_open = (form.grey is None, form.size is None and model is not None)
    formats = 1 if points.raw is None else 2 ** sum(is_open)
    return GivenModel(model, _format_for(model, params, points, form), image_formats=formats)


def _format_for(model: Any, params: Params, points: Points, form: ImageFormat) -> ImageFormat:
    """`form`, with what it leaves open chosen to suit the images and the model."""
    if model is None:
        return dataclasses.replace(form, size=form.size or SIDE).fitted(points.given)
    # An array's images all have one form.
    images = Images.of_array(points.take(slice(1)).given) if points.raw is None else points.raw
    if isinstance(model, str | os.PathLike) or (params is None and not holds_weights(model)):
        # An ONNX file and a linen module run only once their inputs are known.
        return form.fitted(images, FIRST if isinstance(model, str | os.PathLike) else LAST)
    return fitted_format(model, params, cast(Images, images), form, are_counted=True)[0]


def column_of(name: str, x: Any, column: str = "") -> Any:
    """A frame's column of texts or of images' paths. Anything else stays as it is."""
    if not hasattr(x, "columns"):
        return x
    names = [own for own in x.columns if column and column_key(own) == column_key(column)]
    if len(names := names or list(x.columns)) != 1:
        lacks = f", and none is {column!r}" if column else ""
        raise InputError(
            f"{name} has {len(names)} columns{lacks}: give the one of texts or images, as "
            "frame['name'], or --text_column"
        )
    return x[names[0]]


def new_inputs(encoder: Any, x: Any, kind: str, column: str) -> Any:
    """The model's inputs for new raw ones of this `kind`, of which there may be a single one."""
    name = "the new data"
    if kind == "images" and isinstance(x, str | Path) and Path(x).is_dir():
        raise InputError(f"{x} is a folder: give data.load_unlabelled(folder), or its paths")
    x = [x] if isinstance(x, str | Path) or hasattr(x, "getpixel") else x
    # Such an array is one image with its channels, and no batch of very narrow ones.
    x = x[None] if getattr(x, "ndim", 0) == 3 and x.shape[-1] <= 4 else x
    raw = as_raw(x := column_of(name, x, column), name)
    # The certificate tells a text from a path better than the string's ending does.
    if raw is not None and raw is not x and isinstance(next(iter(x)), str):
        raw = (Texts if kind == "texts" else Images)(x, name)
    if getattr(raw, "kind", "images") != kind:
        raise InputError(f"this network was certified on {kind}: give a list of those")
    if isinstance(encoder, pretrained.Backbone):
        encoder = encoder.using_store(keep=False)
    return encoder(x if raw is None else raw)


def describe_sources(design: Design) -> list[tuple[str, str]]:
    """A summary's lines on the preprocessing, and on what pins the kept weights."""
    encoder = design.encoder or {}
    lines = [("inputs", pretrained.describe_encoder(encoder))] if encoder else []
    if encoder.get("kind") == "image_format":
        form = ImageFormat.read(encoder)
        scaling = f"in [0, 1], less {list(form.mean)} and divided by {list(form.std)}"
        layout = str(form.layout) + ", flattened" * form.flat
        lines.append(("pixels", f"{'grey' if form.grey else 'RGB'}, {layout}, {scaling}"))
    for name, pin in ("backbone", encoder.get("pin")), ("model", design.hub_model):
        if pin and "weights" in pin:
            revision = f" at revision {pin['revision']}" if pin["revision"] else ""
            lines.append((name, f"{pin['name']}{revision}, with SHA-256 {pin['weights'][:16]}"))
    if design.trainable:
        kept = f"the others are frozen, with SHA-256 {design.frozen_digest[:16]}"
        lines.append(("trainable", f"{', '.join(design.trainable)}; {kept}"))
    return lines
