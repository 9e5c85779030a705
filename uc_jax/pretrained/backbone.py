"""`Backbone`: a frozen model's features, computed once in PyTorch and kept on disk."""

import contextlib
import copy
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import pandas as pd

from uc_jax._checks import InputError, first_line, is_out_of_memory
from uc_jax._extras import require
from uc_jax._files import digest_of
from uc_jax.data.raw import Raw, Texts, as_raw
from uc_jax.pretrained import pooling, store
from uc_jax.pretrained.model import HubModel, load
from uc_jax.pretrained.preprocessing import Preprocessor

# Raise it whenever the same model would give other features, so that none of the old are read.
_STORE_VERSION = 1
# Points are kept this many to a file, so an interrupted run loses no more. A few are not kept.
_CHUNK, _FEWEST_KEPT = 2048, 16
_CHECKED_ROWS = 32
# What a batch holds on a CPU, where it should stay in the cache. An accelerator gets more.
_PIXELS_A_BATCH, _TOKENS_A_BATCH, _ACCELERATED = 64 * 56**2, 1024, 32


def leave_gpu_memory() -> None:
    """Keeps JAX from taking 75% of a GPU's memory when it starts, unless the user has chosen."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Backbone:
    """An encoder from texts or images to a frozen model's features, of shape (points, width).

    A sentence-transformers model pools in its own way, and another text model takes the mean of
    its tokens. A vision transformer gives its class token beside its patches' mean, a
    convolutional model its pooled features, and CLIP its embedding of the image or the text.

    The model runs in float32 at full precision, on a GPU if there is one. If JAX has started and
    holds that memory, the batches shrink, and at worst the model runs on the CPU.

    Args:
        model: anything that `load` takes. A module in memory is copied.
        max_tokens: the length that texts are cut to. By default the model's own, at most 512.
        image_size: what whole images are resized to. By default the processor's own steps apply.

    Attributes:
        pin: as for `HubModel`.
        is_from_hub: likewise.
        notes: a sentence for each call that cut some texts.
    """

    def __init__(self, model: Any, max_tokens: int | None = None, image_size: Any = None) -> None:
        leave_gpu_memory()
        found = load(model)
        self.name, self.is_from_hub = found.name, found.is_from_hub
        if not self.is_from_hub and found.is_loaded:
            # Its weights may have changed since they were read, and may change again.
            found = HubModel(None, found.inputs, found.task, given=copy.deepcopy(found.module))
        elif found.source:
            task = found.task if found.source.base else "encoder"
            outputs = found.outputs if found.source.base else None
            found = HubModel(found.source, found.inputs, task, outputs)
        self._model, self.pin = found, found.pin
        # No hash covers all that a module in memory does, such as its hooks.
        self._keeps, self._checks = True, found.source is None
        self._inputs = Preprocessor(found.inputs, max_tokens, image_size)
        self.notes = self._inputs.notes

    def __call__(self, x: Any, progress: Callable[[int, int], None] | None = None) -> np.ndarray:
        """The features of `x`. Each distinct point is run once, or read from the store.

        Args:
            x: `Texts`, `Images`, a list of either, or an array of images.
            progress: called with the number of points done, and of all.
        """
        raw = self._inputs.checked(x)
        if not len(raw):
            raise InputError("there are no points to compute features of")
        hashes = _row_hashes(x) if as_raw(x) is None else raw.facts()["hash"].tolist()
        inverse, distinct = pd.factorize(np.array(hashes, object))
        first, copies = np.unique(inverse, return_index=True, return_counts=True)[1:]
        features, cut = np.zeros(0, np.float32), 0

        def report(start: int, done: int) -> None:
            if progress:
                progress(start + done, len(first))

        with contextlib.ExitStack() as stack:
            # The model is loaded only if the store lacks something.
            runner = functools.cache(lambda: stack.enter_context(self._running()))
            for start in range(0, len(first), _CHUNK):
                rows = slice(start, start + _CHUNK)
                part, key = raw.take(first[rows]), self._key(raw.kind, b"".join(distinct[rows]))
                kept = store.read(key)
                if kept and self._checks:
                    count = max(_CHECKED_ROWS * len(part) // len(first), 4)
                    some = np.random.default_rng().permutation(len(part))[:count]
                    if not _are_close(
                        runner()(part.take(some))["features"], kept["features"][some]
                    ):
                        store.remove(key)
                        kept = None
                if kept is None:
                    kept = runner()(part, functools.partial(report, start))
                    if self._keeps and len(first) >= _FEWEST_KEPT:
                        store.write(key, kept)
                if not start:
                    features = np.empty((len(first), kept["features"].shape[1]), np.float32)
                features[rows], cut = kept["features"], cut + int(kept["is_cut"] @ copies[rows])
        self._inputs.note_cut(cut, len(raw))
        return features if len(first) == len(raw) else features[inverse]

    def using_store(self, *, keep: bool = True, check: bool = False) -> Self:
        """A copy that shares the model.

        Args:
            keep: whether it writes to the store. Predictions should not.
            check: whether it runs the model on a few random rows of each file that it reads. A
                file that fails is deleted and computed again.
        """
        other = copy.copy(self)
        other._keeps, other._checks = keep, check or self._checks
        return other

    def describe(self) -> dict[str, Any]:
        """JSON values, from which `encoder_from` builds it again."""
        sizes = {name: self._inputs.describe()[name] for name in ("max_tokens", "image_size")}
        return {"kind": "backbone", "pin": self.pin, **sizes}

    def _key(self, kind: str, hashes: bytes) -> str:
        inputs, pin = self._inputs, self.pin
        size = inputs.max_tokens if kind == "texts" else inputs.image_size
        # A folder's config is in the hash of its weights.
        config = inputs.files.config if pin["origin"] == "memory" else None
        settings = [_STORE_VERSION, pin["weights"], pin["preprocessing"], config, kind, size]
        return digest_of([json.dumps(settings, sort_keys=True), np.frombuffer(hashes, np.uint8)])

    @contextlib.contextmanager
    def _running(self) -> Iterator["_Runner"]:
        """The model on the fastest device. Afterwards JAX can have that memory."""
        torch, module = require("torch", "a backbone"), self._model.module
        module = module.get_base_model() if hasattr(module, "get_base_model") else module
        base, backends = module.base_model.float().eval(), torch.backends
        device = "cuda" if torch.cuda.is_available() else "cpu"
        device = "mps" if backends.mps.is_available() else device
        with contextlib.ExitStack() as undo:
            for backend in backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul:
                undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                backend.fp32_precision = "ieee"
            undo.callback(torch.cuda.empty_cache)
            undo.callback(base.to, "cpu")
            yield _Runner(base, self._inputs, device, undo.enter_context(ThreadPoolExecutor(1)))


class _Runner:
    """Runs batches, of a size that halves whenever memory runs out."""

    def __init__(
        self, base: Any, inputs: Preprocessor, device: str, thread: ThreadPoolExecutor
    ) -> None:
        self.torch = require("torch", "a backbone")
        self.base, self.inputs, self.device, self.thread = base, inputs, device, thread
        self.placed, self.most_rows = "", 2**31
        self.scale = 1 if device == "cpu" else _ACCELERATED

    def __call__(self, raw: Raw, progress: Any = None) -> dict[str, np.ndarray]:
        order, is_cut = np.arange(len(raw)), np.zeros(len(raw), bool)
        if isinstance(raw, Texts):
            tokens, is_cut = self.inputs.tokens(raw)
            order = np.argsort([-len(ids) for ids in tokens], kind="stable")
            batches = self._text_batches([tokens[row] for row in order])
        else:
            batches = self._image_batches(raw)
        parts = []
        for batch in batches:
            parts.append(self._features(batch))
            if progress:
                progress(sum(map(len, parts)))
        features = np.concatenate(parts)[np.argsort(order)]
        if not np.isfinite(features).all():
            raise InputError(f"{self.inputs.files.name} gives features that are not finite")
        return {"features": features, "is_cut": is_cut}

    def _image_batches(self, images: Raw) -> Iterator[dict[str, np.ndarray]]:
        """The next batch is decoded while the model runs on this one."""
        height, width = self.inputs.image_form.size
        size = min(max(self.scale * _PIXELS_A_BATCH // (height * width), 4), 512)
        lists = images.batches(size, lambda image: np.asarray(self.inputs.prepared(image)))
        ahead = self.thread.submit(next, lists, None)
        while (batch := ahead.result()) is not None:
            ahead = self.thread.submit(next, lists, None)
            yield {"pixels": np.stack(batch)}

    def _text_batches(self, tokens: list[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        """`tokens` are sorted, with the longest first."""
        # A point's features must not depend on its neighbours, as they do if padding leaks in.
        shortest = next((ids for ids in tokens[::-1] if len(ids)), tokens[0])
        alone, padded = (self.inputs.padded([shortest], width) for width in (1, len(tokens[0])))
        is_masked = len(tokens) > 1 and _are_close(*map(self._features, (alone, padded)))
        for _, group in itertools.groupby(tokens, lambda ids: is_masked or len(ids)):
            rest = list(group)
            while rest:
                size = max(self.scale * _TOKENS_A_BATCH // max(len(rest[0]), 1), 1)
                yield self.inputs.padded(rest[:size])
                rest = rest[size:]

    def _features(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        count, parts = len(next(iter(batch.values()))), list[np.ndarray]()
        while (done := sum(len(part) for part in parts)) < count:
            size = min(self.most_rows, count - done)
            try:
                parts.append(self._forward({k: x[done : done + size] for k, x in batch.items()}))
            except InputError:
                raise
            except Exception as error:
                if not is_out_of_memory(error):
                    raise InputError(
                        f"{self.inputs.files.name} fails on these points: {first_line(error)}"
                    ) from error
                if size == 1 and self.device == "cpu":
                    raise
                self.most_rows = size // 2 or 16
                self.device = self.device if size > 1 else "cpu"
        return np.concatenate(parts)

    def _forward(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        torch, device = self.torch, self.device
        if self.placed != device:
            self.base.to(device)
            self.placed = device
        with torch.inference_mode(), torch.autocast(device, enabled=False):
            given = {name: torch.from_numpy(x).to(device) for name, x in batch.items()}
            if "pixels" not in given:
                tokens = {name: x.long() for name, x in given.items()}
                return pooling.of_texts(self.base, self._steps, tokens).cpu().numpy()
            form = self.inputs.image_form
            mean, std = (torch.tensor(x, device=device).float() for x in (form.mean, form.std))
            pixels = ((given["pixels"] / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
            # The copy frees the hidden states, of which the features may be a view.
            return pooling.of_images(self.base, pixels).cpu().numpy().copy()

    @functools.cached_property
    def _steps(self) -> list[Callable[..., Any]]:
        return pooling.text_steps(self.inputs.files)


def _row_hashes(x: Any) -> list[bytes]:
    """Hashing an array's rows is far quicker than making an image of each."""
    array = np.asarray(x)
    form = repr((array.shape[1:], array.dtype.str)).encode()
    return [hashlib.sha256(form + row.tobytes()).digest() for row in array]


def _are_close(features: np.ndarray, others: np.ndarray) -> bool:
    """Whether they differ by no more than two devices' rounding."""
    if features.shape != others.shape:
        return False
    return bool((abs(features - others) <= 1e-3 * abs(features).max(1, keepdims=True)).all())
