"""A model's own tokenizer or image processor, as an encoder from raw points to its inputs."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._extras import require
from uc_jax._files import digest_of
from uc_jax._options import option
from uc_jax.data import image_format
from uc_jax.data.formats.pictures import pillow
from uc_jax.data.raw import Images, Raw, Texts, as_raw
from uc_jax.pretrained.source import PROCESSOR, TOKENIZER, Source, locate, reading

_USUAL_TOKENS, _MAX_TOKENS, _TEXTS_A_BATCH = 512, 2**20, 256
# These count positions from after the padding token's, which costs them two.
_OFFSET_POSITIONS = re.compile(r"roberta|camembert|mpnet|longformer|luke|xmod|ibert|data2vec-text")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HubOptions:
    """The flags of a model that brings its own tokenizer."""

    max_tokens: int = option(
        0,
        "Texts are cut to this many tokens. With 0, to the model's own limit, or to "
        f"{_USUAL_TOKENS} if that is less and it is no language model.",
    )

    def __post_init__(self) -> None:
        _checks.whole("max_tokens", self.max_tokens, 0, _MAX_TOKENS)


class InputFiles:
    """What decides a model's inputs. The tokenizer or processor is loaded on first use.

    Args:
        name: what messages call the model.
        origin: where they are, as a `Source`, a name or a folder, or the object itself.
        config: the model's config.json.
        takes: "text" or "images". By default, what the files are for.
    """

    def __init__(self, name: str, origin: Any, config: Mapping[str, Any], takes: str = "") -> None:
        if isinstance(origin, str | Path):
            if not origin:
                raise InputError(
                    f"this {name} was not loaded from files, so its tokenizer or processor is "
                    "unknown: give pretrained.of(module, tokenizer_or_processor)"
                )
            origin = locate(origin, weights=False)
            if adapter := origin.read("adapter_config.json"):
                base = locate(adapter["base_model_name_or_path"], weights=False)
                origin = dataclasses.replace(origin, base=base).of_inputs
        self.name, self.config, self.kinds = name, config, [takes]
        self.source = origin if isinstance(origin, Source) else None
        self._given: Any = None if self.source else origin
        if self.source:
            files = {"images": PROCESSOR, "text": TOKENIZER}
            self.kinds = [kind for kind in files if origin.files(files[kind])]
            if not self.kinds:
                raise InputError(
                    f"{origin.name} has no tokenizer or image processor: put it beside the "
                    "model, with its own save_pretrained"
                )
        self.takes = takes or self.kinds[0]

    def read(self, name: str) -> Any:
        return self.source.read(name) if self.source else {}

    @functools.cached_property
    def digest(self) -> str:
        return self.source.preprocessing_digest if self.source else self.behaviour

    @property
    def behaviour(self) -> str:
        """A hash of what it does. Its saved form changes with the library's release."""
        if self.takes == "text":
            sample = self.tokenizer("Café's HALF-price, 12.5% off!")["input_ids"]
            return digest_of([json.dumps([sorted(self.tokenizer.get_vocab().items()), sample])])
        sample = np.arange(40 * 56 * 3).reshape(40, 56, 3).astype(np.uint8)
        return digest_of([self.pixels(pillow().fromarray(sample)).round(2)])

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._loaded("AutoTokenizer")

    @functools.cached_property
    def processor(self) -> Any:
        pillow()
        # Pillow's pixels are the same whether torchvision is installed or not.
        return self._loaded("AutoImageProcessor", backend="pil")

    @property
    def pad_token(self) -> int:
        """The model's own, since some find a text's end by it. GPT-2 has none."""
        own = self.config.get("pad_token_id"), self.tokenizer.pad_token_id
        return next(x for x in (*own, self.tokenizer.eos_token_id, 0) if x is not None and x >= 0)

    def pixels(self, image: Any) -> np.ndarray:
        """The processor's output for one image, of shape (height, width, 3)."""
        return np.moveaxis(np.asarray(self.processor(image)["pixel_values"][0]), 0, -1)

    def token_limit(self, asked: int | None, *, is_lm: bool) -> int:
        """The checked `asked`, or the default."""
        config = self.config.get("text_config") or self.config
        limit = config.get("max_position_embeddings") or config.get("n_positions") or -1
        limit -= 2 * bool(_OFFSET_POSITIONS.search(config.get("model_type", "")))
        limit = limit if limit > 0 else _MAX_TOKENS
        if asked:
            return _checks.whole(f"max_tokens for {self.name}", asked, 1 + is_lm, limit)
        usual = (
            self.read("sentence_bert_config.json").get("max_seq_length")
            or self.read("tokenizer_config.json").get("model_max_length")
            or getattr(self._given, "model_max_length", limit)
        )
        return int(min(usual, limit, limit if is_lm else _USUAL_TOKENS))

    def _loaded(self, auto: str, **options: Any) -> Any:
        if not self.source:
            return self._given
        transformers = require("transformers", f"the model {self.name}")
        with reading(f"the tokenizer or processor of {self.name}"):
            return getattr(transformers, auto).from_pretrained(
                self.source.folder, trust_remote_code=False, **options
            )


class Preprocessor:
    """The encoder of a hub model: see `HubModel.encoder`.

    Texts give `input_ids` and `attention_mask`, padded on the right to the longest. Images give
    `Pixels`, whose bytes lie in a temporary file.

    Attributes:
        takes: "text" or "images".
        max_tokens: the length that texts are cut to.
        image_size: the (height, width) that whole images are resized to, with no crop. With None,
            the processor resizes and crops in its own way.
        notes: a sentence for each call that cut some texts.
    """

    def __init__(
        self, files: InputFiles, max_tokens: int | None, image_size: Any, *, is_lm: bool = False
    ) -> None:
        self.files, self.takes = files, files.takes
        self.image_size = image_format.image_size(image_size or None)
        self.notes: list[str] = []
        for flag, value, kind in (
            ("max_tokens", max_tokens, "text"),
            ("image_size", self.image_size, "images"),
        ):
            if value and kind not in files.kinds:
                raise InputError(f"--{flag} is for {kind}, and {files.name} takes {self.takes}")
        self.max_tokens = files.token_limit(max_tokens, is_lm=is_lm) * ("text" in files.kinds)

    def __call__(self, x: Any, progress: Callable[[int, int], None] | None = None) -> Any:
        """The model's inputs. `progress` is accepted as by `Backbone`, and never called."""
        if isinstance(raw := self.checked(x), Images):
            return image_format.Pixels(raw, self.image_form, self.prepared)
        tokens, is_cut = self.tokens(raw)
        self.note_cut(int(is_cut.sum()), len(raw))
        return self.padded(tokens)

    def describe(self) -> dict[str, Any]:
        """JSON values, from which `encoder_from` builds it again."""
        source = self.files.source
        pin = {"name": source.name if source else self.files.name}
        pin |= {"origin": "memory" if not source else "hub" if source.revision else "folder"}
        return {
            "kind": "preprocessor",
            "pin": pin
            | {"revision": source and source.revision, "preprocessing": self.files.digest},
            "config": {
                name: self.files.config.get(name) for name in ("pad_token_id", "vocab_size")
            },
            "max_tokens": self.max_tokens or None,
            "image_size": self.image_size and list(self.image_size),
        }

    def checked(self, x: Any) -> Raw:
        """`x` as `Texts` or `Images`, if the model takes that kind."""
        raw, name = as_raw(x), self.files.name
        if isinstance(raw, Texts):
            if "text" not in self.files.kinds:
                raise InputError(f"{name} takes images, and these points are texts")
        elif "images" not in self.files.kinds:
            raise InputError(
                f"{name} takes text, and these points are {getattr(raw, 'kind', 'numbers')}: "
                "give strings, or name the column of texts with --text_column"
            )
        return Images.of_array(x) if raw is None else raw

    def tokens(self, texts: Raw) -> tuple[list[np.ndarray], np.ndarray]:
        """Each text's tokens, and whether it was cut."""
        tokenizer, limit = self.files.tokenizer, self.max_tokens
        if limit <= tokenizer.num_special_tokens_to_add():
            raise InputError(f"max_tokens = {limit} leaves no room beside the special tokens")
        lower = self.files.read("sentence_bert_config.json").get("do_lower_case")
        encode = functools.partial(tokenizer, truncation=True, return_attention_mask=False)
        rows, is_cut = [], []
        for batch in texts.batches(_TEXTS_A_BATCH, str.lower if lower else None):
            # One more token shows which are too long. The tokenizer knows how to end those.
            found = encode(batch, max_length=limit + 1)["input_ids"]
            is_cut += [len(ids) > limit for ids in found]
            if long := [row for row, ids in enumerate(found) if len(ids) > limit]:
                again = encode([batch[row] for row in long], max_length=limit)["input_ids"]
                for row, ids in zip(long, again, strict=True):
                    found[row] = ids
            rows += [np.array(ids, np.int32) for ids in found]
        # JAX would clamp an index that is out of range, and say nothing.
        known = self.files.config.get("vocab_size")
        if known and any(ids.max(initial=0) >= known for ids in rows):
            raise InputError(f"the tokenizer of {self.files.name} has tokens that the model lacks")
        return rows, np.array(is_cut, bool)

    def padded(self, tokens: list[np.ndarray], width: int = 1) -> dict[str, np.ndarray]:
        lengths = np.array([len(ids) for ids in tokens], int)
        mask = np.arange(lengths.max(initial=width)) < lengths[:, None]
        ids = np.full(mask.shape, self.files.pad_token, np.int32)
        ids[mask] = np.concatenate([np.zeros(0, np.int32), *tokens])
        return {"input_ids": ids, "attention_mask": mask.astype(np.int32)}

    def note_cut(self, cut: int, count: int) -> None:
        if cut:
            self.notes.append(f"{cut:,} of {count:,} texts were cut to {self.max_tokens} tokens.")

    @property
    def image_form(self) -> image_format.ImageFormat:
        """The size of the `prepared` images, and what turns their bytes into the model's inputs."""
        return self._calibration[0]

    def prepared(self, image: Any) -> Any:
        """An RGB image, resized and cropped for the model, and still in bytes."""
        form, is_reversed = self._calibration
        if self.image_size:
            resample = getattr(self.files.processor, "resample", None)
            image = image.resize(form.size[::-1], 2 if resample is None else int(resample))
            return pillow().merge("RGB", image.split()[::-1]) if is_reversed else image
        if (values := self.files.pixels(image)).shape[:2] != form.size:
            raise InputError(f"{self.files.name} keeps each image's shape: give --image_size")
        return pillow().fromarray(_bytes(values, form))

    @functools.cached_property
    def _calibration(self) -> tuple[image_format.ImageFormat, bool]:
        """Reads the scaling and the order of channels off plain images, for any processor."""
        colour = [200, 90, 30]
        with reading(f"the processor of {self.files.name}"):
            plain = [pillow().new("RGB", (64, 64), x) for x in ("black", "white", tuple(colour))]
            outputs = [self.files.pixels(image) for image in plain]
            black, white, third = (x[len(x) // 2, x.shape[1] // 2].astype(float) for x in outputs)
            mean, std = (-black / (white - black)).round(6), (1 / (white - black)).round(6)
            size = self.image_size or outputs[0].shape[:2]
            form = image_format.ImageFormat(size, image_format.FIRST, mean, std, grey=False)
        if (found := _bytes(third, form).tolist()) not in (colour, colour[::-1]):
            raise InputError(f"the processor of {self.files.name} does more than resize and scale")
        return form, found != colour


def _bytes(values: np.ndarray, form: image_format.ImageFormat) -> np.ndarray:
    scaled = values * np.float32(255 * np.array(form.std)) + np.float32(255 * np.array(form.mean))
    return scaled.round().clip(0, 255).astype(np.uint8)
