"""Finds a model's files, on the hub or in a folder, and hashes them, without PyTorch."""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from uc_jax._checks import InputError, first_line
from uc_jax._extras import require
from uc_jax._files import digest_of, file_digest

# Stored certificates hold hashes of the files that these patterns match, so none may change.
TOKENIZER = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model", "*.spm")
PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_PREPROCESSING = (
    *TOKENIZER,
    *PROCESSOR,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    *("bpe.codes", "modules.json", "sentence_bert_config.json", "[0-9]_*/config.json"),
    "[0-9]_*/model.safetensors",
)
_CONFIGS = ("config.json", "adapter_config.json")
# In the order in which transformers and peft prefer them.
_WEIGHTS = (
    ("model.safetensors", "adapter_model.safetensors"),
    ("model.safetensors.index.json", "model-*-of-*.safetensors"),
    ("pytorch_model.bin", "adapter_model.bin"),
    ("pytorch_model.bin.index.json", "pytorch_model-*-of-*.bin"),
)


def is_hub_name(model: Any) -> bool:
    """Whether it is `hf:NAME`, where NAME is a model on the hub or a folder."""
    return isinstance(model, str) and model.startswith("hf:")


@dataclasses.dataclass(frozen=True)
class Source:
    """The files of a model, or of a peft adapter and its base.

    Attributes:
        name: the name on the hub, or the folder's absolute path.
        revision: the commit on the hub, or None for a folder.
        folder: where the files lie.
        base: the model that an adapter is applied to.
    """

    name: str
    revision: str | None
    folder: Path
    base: "Source | None" = None
    _hashed_at: dict[Path, int] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def files(self, patterns: Iterable[str]) -> list[Path]:
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern)})

    def read(self, name: str) -> Any:
        """The contents of a JSON file, or {} if there is none."""
        with reading(f"{name} of {self.name}"):
            path = self.folder / name
            return json.loads(path.read_bytes()) if path.exists() else {}

    @property
    def weight_files(self) -> list[Path]:
        return next((found for each in _WEIGHTS if (found := self.files(each))), [])

    @property
    def of_inputs(self) -> "Source":
        """Where the tokenizer or processor is: an adapter seldom brings its own."""
        return self.base if self.base and not self.files(TOKENIZER + PROCESSOR) else self

    @functools.cached_property
    def weights_digest(self) -> str:
        """A hash of the configs and the weights. A hub model's edited copy is refused."""
        hashes = self._hashes([*self.files(_CONFIGS), *self.weight_files])
        # The hub's cache names a large file by its SHA-256, except where it has no links.
        blobs = {x.name for x in self.folder.glob("../../blobs/" + "?" * 64) if self.revision}
        if blobs and {hashes[x.name] for x in self.weight_files if x.suffix != ".json"} - blobs:
            raise InputError(
                f"the cached weights of {self.name} are not those that the hub sent: delete "
                f"{self.folder.parents[1]}, or name {self.folder} as a folder"
            )
        return digest_of([json.dumps(hashes), self.base.weights_digest if self.base else ""])

    @functools.cached_property
    def preprocessing_digest(self) -> str:
        return digest_of([json.dumps(self._hashes(self.files(_PREPROCESSING)))])

    def require_unchanged(self) -> None:
        """Refuses files that were written since they were hashed, as by a training loop."""
        _ = self.weights_digest
        for source in filter(None, (self, self.base)):
            for path, time in source._hashed_at.items():
                if not path.exists() or path.stat().st_mtime_ns != time:
                    raise InputError(f"{path} has changed since it was pinned: load it again")

    def _hashes(self, paths: list[Path]) -> dict[str, str]:
        hashes = {}
        for path in paths:
            with reading(str(path)):
                self._hashed_at[path] = path.stat().st_mtime_ns
                hashes[path.relative_to(self.folder).as_posix()] = file_digest(path)
        return dict(sorted(hashes.items()))


def locate(given: str | Path, revision: str | None = None, *, weights: bool = True) -> Source:
    """Finds `hf:NAME`, `NAME`, `NAME@revision` or a folder, and downloads what is needed.

    A name that is also a folder is that folder, unless `revision` is given.
    """
    name = str(given).removeprefix("hf:")
    path = Path(name).expanduser()
    if name and not revision and path.is_dir():
        return Source(str(path.resolve()), None, path.resolve())
    if isinstance(given, Path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@.+)?", name):
        raise InputError(f"{name!r} is neither a folder nor a model's name, such as owner/model")
    name, _, named = name.partition("@")
    folder = _download(name, revision or named or None, _CONFIGS + _PREPROCESSING)
    source = Source(name, folder.name, folder)
    for patterns in _WEIGHTS if weights else ():
        _download(name, source.revision, patterns)
        if source.files(patterns):
            break
    return source


def find_model(given: str | Path, revision: str | None = None, base: str | None = None) -> Source:
    """`locate`, with a check of the files, and an adapter's base at the revision `base`."""
    source = locate(given, revision)
    name, adapter = source.name, source.read("adapter_config.json")
    if not (source.files(_CONFIGS) and source.weight_files):
        raise InputError(
            f"{name} lacks config.json, or weights in model.safetensors or pytorch_model.bin: "
            "give a model that save_pretrained wrote"
        )
    if "pretrained_cfg" in source.read("config.json"):
        raise InputError(
            f"{name} is a timm model: name a transformers one, such as microsoft/resnet-50, or "
            "build it in a file and give --model=file.py:name"
        )
    names = [path.name for path in source.weight_files]
    if any(x.startswith("adapter") != bool(adapter) for x in names) or (
        adapter and source.files(["model*.safetensors", "pytorch_model*.bin"])
    ):
        raise InputError(f"{name} holds both a model and an adapter: save them in two folders")
    for index in (x for x in names if x.endswith(".json")):
        if missing := set(source.read(index).get("weight_map", {}).values()) - set(names):
            raise InputError(f"{name} lacks the shard {min(missing)}: save the model again")
    if not adapter:
        return source
    if not (base_name := adapter.get("base_model_name_or_path")):
        raise InputError(f"set base_model_name_or_path in the adapter_config.json of {name}")
    under = find_model(base_name, base or adapter.get("revision"))
    if under.base:
        raise InputError(f"the base of the adapter {name} is an adapter too: merge that one")
    return dataclasses.replace(source, base=under)


def _download(name: str, revision: str | None, patterns: Iterable[str]) -> Path:
    hub, utils = (require(f"huggingface_hub{x}", f"the model {name}") for x in ("", ".utils"))
    try:
        with _quiet(), utils.disable_progress_bars():
            return Path(hub.snapshot_download(name, revision=revision, allow_patterns=[*patterns]))
    except Exception as error:
        cause: Any = error.__cause__ or error
        kinds = {type(error).__name__, type(cause).__name__}
        if "GatedRepoError" in kinds:
            fault = "is gated: accept its terms on the hub, and run hf auth login"
        elif "RevisionNotFoundError" in kinds:
            fault = f"has no revision {revision}"
        elif "RepositoryNotFoundError" in kinds or any(
            getattr(getattr(x, "response", None), "status_code", 0) in (401, 403, 404)
            for x in (error, cause)
        ):
            at = f" at {revision}" if revision else ""
            fault = f"is no folder, and the hub does not give it{at}: check the name, and if it is "
            fault += "private, run hf auth login"
        else:
            fault = f"is not cached, and cannot be downloaded ({first_line(cause)}): check the "
            fault += "network and HF_HUB_OFFLINE, or give a folder"
        raise InputError(f"{name} {fault}") from error


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Silences the libraries, and turns their errors into one line about `what`."""
    try:
        with _quiet():
            yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        if "weights_only" in str(error):
            raise InputError(
                f"{what} holds a pickle with more than tensors, which could run code. If you "
                "trust it, load it yourself and call save_pretrained"
            ) from error
        raise InputError(f"cannot load {what}: {first_line(error)}") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
