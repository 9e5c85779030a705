"""Loads a hub model, and turns images, texts and documents into what a model takes."""

import dataclasses
from typing import Any, NamedTuple

from uc_jax import _checks, pretrained
from uc_jax._checks import InputError
from uc_jax.bounds.documents import IDS, MASK, as_tokens, scored_documents
from uc_jax.bounds.image_fit import fitted_format
from uc_jax.data.image_format import ImageFormat
from uc_jax.data.inputs import as_inputs
from uc_jax.data.points import Points
from uc_jax.data.raw import Encoder, Images, Texts
from uc_jax.data.several import packing_of
from uc_jax.measures.context import Samples
from uc_jax.measures.sequences import Padded
from uc_jax.networks.function import MAX_WEIGHTS
from uc_jax.networks.mlp import Params


class Prepared(NamedTuple):
    """A model with its inputs.

    Attributes:
        model: a function or a module.
        samples: the points as it takes them.
        guarded: the points as they were given, with row for row the same test points.
        hub: the Hugging Face model, if it is one.
        encoder: what made the inputs from images or texts, if anything did.
        facts: what a report says of that.
    """

    model: Any
    samples: Samples
    guarded: Samples
    hub: pretrained.HubModel | None
    encoder: Encoder | None
    facts: dict[str, str]


def prepare(
    model: Any,
    params: Params,
    given: Samples,
    *,
    max_tokens: int | None,
    image_format: ImageFormat | None,
    keys: tuple[str, ...],
) -> Prepared:
    """Encodes the points for the model. `keys` are those of a language model's dict of inputs."""
    first, hub, facts = given.first, None, {}
    encoder: Any = None
    is_language, is_text = first.targets == "none", isinstance(first.raw, Texts)
    if max_tokens is not None:
        max_tokens = _checks.whole("max_tokens", max_tokens, 2, 2**30)
        if not (is_text or is_language):
            raise InputError("--max_tokens is for texts, and for --loss=next_token")
    if image_format and (is_text or is_language or packing_of(first.x)):
        raise InputError("--image_size and the other image options are for images")
    if isinstance(model, str | pretrained.HubModel) or (
        first.raw is not None and pretrained.is_hub_model(model)
    ):
        hub = pretrained.load(model, "causal_lm" if is_language else None)
        if hub.task == "causal_lm" and not is_language:
            raise InputError(f"{hub.name} is a language model: give --loss=next_token")
        hub.require_head()
        model, keys = hub.module, (IDS, MASK)
        _checks.at_most("the number of weights", model.num_parameters(), MAX_WEIGHTS)
        facts["model"] = hub.name + (f" at {hub.pin['revision']}" if hub.is_from_hub else "")
        if first.raw is not None or (hub.inputs.takes == "images" and not packing_of(first.x)):
            size = image_format.size if image_format else None
            if image_format not in (None, ImageFormat(size)):
                raise InputError(f"{hub.name} brings its own processor: give only --image_size")
            encoder = hub.encoder(max_tokens, size)
    elif is_text:
        raise InputError(
            "texts need a model that brings a tokenizer: give --model=hf:NAME, or their tokens"
        )
    elif first.raw is not None or image_format:
        images = Images.of_array(first.given)
        encoder, facts["images"] = fitted_format(
            model,
            params,
            images[:1] if first.raw is None else images,
            image_format or ImageFormat(),
            are_counted=not given.train,
        )
    if is_language:
        samples, given, facts["documents"] = _documents(given, encoder, max_tokens, keys)
    else:
        samples = Samples(*(_encoded(x, encoder) if x and encoder else x for x in given))
    if hub and encoder:
        words = pretrained.describe_encoder(encoder.describe())
        facts["inputs"] = " ".join([f"{words}.", *encoder.notes])
    return Prepared(model, samples, given, hub, encoder, facts)


def _encoded(points: Points, encoder: Encoder) -> Points:
    x = encoder(points.given)
    x = Padded.of(x, x[MASK].sum(axis=1)) if isinstance(x, dict) else as_inputs("x", x)
    return dataclasses.replace(points, x=x, raw=None)


def _documents(
    given: Samples, encoder: Encoder | None, max_tokens: int | None, keys: tuple[str, ...]
) -> tuple[Samples, Samples, str]:
    """The documents that are scored, those that the guards see, and a sentence on them."""
    scored, test, counts = {}, given.test, []
    for name, points in zip(("training", "test"), given, strict=True):
        if points:
            tokens = as_tokens("x", encoder(points.raw)) if encoder else points.x[:]
            scored[name], rows = scored_documents(points, tokens[:, :max_tokens], keys)
            test = points.take(rows) if name == "test" else test
            lengths = (scored[name].y >= 0).sum(axis=1)
            span = " to ".join(f"{x:,}" for x in sorted({lengths.min(), lengths.max()}))
            counts.append(
                f"{len(rows):,} {name} documents of {span} tokens"
                + f", without {len(points) - len(rows):,} of under two" * (len(rows) < len(points))
            )
    fact = f"{'; '.join(counts)}. Each token after a document's first is scored"
    fact += f", up to the first {max_tokens:,}" if max_tokens else ""
    return Samples(scored.get("training"), scored.get("test")), given._replace(test=test), fact
