"""The names and the shards of weights, as PyTorch and Hugging Face save them."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from uc_jax._checks import InputError

# What `torch.compile` and `DataParallel` add to a name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_SHARD = re.compile(r"(.+)-\d+-of-(\d+)(\.safetensors|\.bin)")
_INDEXES = (".safetensors.index.json", ".bin.index.json")
# What a folder is searched for, in turn. A trainer leaves other .bin files beside the weights.
_IN_FOLDER = (
    f"*{_INDEXES[0]}",
    "*.safetensors",
    f"*{_INDEXES[1]}",
    "pytorch_model*.bin",
    "adapter_model.bin",
)


def renamed(arrays: Mapping[str, Any], wanted: Collection[str] | None = None) -> dict[str, Any]:
    """The arrays, under the `wanted` names where those differ only by a wrapper's prefix.

    By default, the names without any such prefix are wanted.
    """
    wanted = [_WRAPPERS.sub("", name) for name in arrays] if wanted is None else wanted
    plain = {_WRAPPERS.sub("", name): name for name in wanted}
    found = {plain.get(_WRAPPERS.sub("", name), name): x for name, x in arrays.items()}
    # A model may have a layer that is called `module`.
    return found if len(plain) == len(wanted) and len(found) == len(arrays) else dict(arrays)


def unpruned(
    arrays: Mapping[str, Any], wanted: Collection[str], ones_like: Callable[[Any], Any]
) -> dict[str, Any]:
    """Gives weights from before `torch.nn.utils.prune` the `wanted` names, with masks of ones."""
    found = dict(arrays)
    for name in arrays:
        if name not in wanted and f"{name}_mask" in wanted and f"{name}_orig" not in arrays:
            found |= {f"{name}_mask": ones_like(arrays[name]), f"{name}_orig": found.pop(name)}
    return found


def shards_of(path: Path) -> list[Path]:
    """All the files of one set of weights, or none if `path` is not safetensors or in shards.

    Args:
        path: a file, one of its shards, their index, or a folder that holds one such set.
    """
    if path.is_dir():
        files = next(filter(None, (sorted(path.glob(x)) for x in _IN_FOLDER)), [])
        sets = {tuple(shards_of(file) or [file]) for file in files if file.is_file()}
        if len(sets) > 1:
            raise InputError(f"{path} holds several sets of weights: name one, as {files[0]}")
        return list(next(iter(sets), ()))
    if path.name.lower().endswith(_INDEXES):
        try:
            names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            shards = [path.with_name(name) for name in names]
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is no index of shards: save it again") from error
    elif match := _SHARD.fullmatch(path.name):
        stem, count = match[1], match[2][-6:]
        numbers = (str(i + 1).zfill(len(count)) for i in range(int(count)))
        shards = [path.with_name(f"{stem}-{i}-of-{count}{match[3]}") for i in numbers]
    else:
        return [path] if path.suffix.lower() == ".safetensors" else []
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise InputError(f"the shard {missing[0]} is missing beside {path}: copy it there")
    return shards
