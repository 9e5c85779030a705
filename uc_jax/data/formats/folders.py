"""Finds a folder's images with their classes, or its Parquet shards, and its splits."""

import logging
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from uc_jax._checks import InputError
from uc_jax.data.formats.pictures import is_image_file, is_image_name

_LOG = logging.getLogger(__name__)
TRAIN, TEST, VALIDATION = "train", "test", "validation"
_SPLITS = {TRAIN: "train(ing)?", TEST: "test(ing)?", VALIDATION: "val|valid|validation|dev|eval"}
# What macOS, Windows, Synology and Python leave in folders, besides names that start with a dot.
_JUNK = {"__macosx", "$recycle.bin", "@eadir", "__pycache__", "thumbs.db", "desktop.ini"}
_SHARD = re.compile(r"(.*)-\d+-of-(\d+)")

# A file's or a folder's path from the data's folder.
Parts = tuple[str, ...]


def files_in(folder: Path) -> list[Parts]:
    """Every file at any depth, but for hidden ones, sorted by name. Links are followed."""
    return list(_walk(folder, (), ()))


def _walk(folder: Path, parts: Parts, above: tuple[Path, ...]) -> Iterator[Parts]:
    # A link to a folder that holds it would lead round in a circle.
    if any(x.is_relative_to(folder.resolve()) for x in above):
        return
    above = *above, folder.resolve()
    for entry in _entries(folder):
        if os.path.isdir(entry):  # noqa: PTH112
            yield from _walk(folder / entry.name, (*parts, entry.name), above)
        # A broken link is kept, so that it is named if it stands for an image.
        elif os.path.isfile(entry) or not os.path.exists(entry):  # noqa: PTH110, PTH113
            yield *parts, entry.name


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        found = [x for x in entries if x.name[0] != "." and x.name.lower() not in _JUNK]
    return sorted(found, key=lambda x: (unicodedata.normalize("NFC", x.name), x.name))


def subfolders(folder: Path) -> list[str]:
    """The names of those that are not hidden, in the order of torchvision's `ImageFolder`."""
    return [x.name for x in _entries(folder) if os.path.isdir(x)]  # noqa: PTH112


def images_among(folder: Path, files: list[Parts]) -> list[Parts]:
    """The images, of which some may be broken. Any other file is reported."""
    found = [x for x in files if is_image_name(x[-1]) or is_image_file(folder.joinpath(*x))]
    if found:
        _report("that hold no image", folder, sorted(set(files) - set(found)), logging.INFO)
    return found


def _report(why: str, folder: Path, files: Sequence[Parts], level: int = logging.WARNING) -> None:
    if files:
        example = "/".join(files[0])
        _LOG.log(
            level, "Left out files of %s %s: %d, such as %s.", folder, why, len(files), example
        )


def split_named(name: str, *, loosely: bool = False) -> str | None:
    """The split that a name such as Train stands for, or `loosely` one such as seg_train."""
    form = r"(.*[ _.-])?({})([ _.-].*|\d+|set|data)?" if loosely else "{}"
    found = [k for k, x in _SPLITS.items() if re.fullmatch(form.format(x), name, re.IGNORECASE)]
    return found[0] if len(found) == 1 else None


def image_splits(folder: Path, images: list[Parts]) -> dict[str, tuple[Path, list[Parts]]]:
    """Each split's folder, and its images from there. A folder with no splits is for training."""
    below: dict[str, list[Parts]] = {}
    for parts in images:
        if len(parts) > 1:
            below.setdefault(parts[0], []).append(parts[1:])
    nested = [name for name, found in below.items() if max(map(len, found)) > 1]
    # A folder of images alone that is called train may be the class of trains.
    is_split = any(split_named(name, loosely=True) for name in nested)
    if not (is_split or (below and all(map(split_named, below)))):
        inner = below[nested[0]] if len(below) == len(nested) == 1 else []
        if 2 * len(inner) > len(images) and min(map(len, inner)) > 1:
            # An archive often unpacks into a folder of its own.
            _report("outside its one subfolder", folder, [x for x in images if len(x) == 1])
            return image_splits(folder / nested[0], inner)
        return {TRAIN: (folder, images)}
    names: dict[str, str] = {}
    for name in below:
        if (split := split_named(name, loosely=True)) and names.setdefault(split, name) != name:
            raise InputError(f"{folder} holds both {names[split]} and {name}: name one of them")
    if len(names) == 1 < len(below):
        (name,) = names.values()
        raise InputError(
            f"{folder / name} may be a split or a class: name that folder itself if it holds the "
            "classes, and else rename it"
        )
    _report("outside its splits", folder, [x for x in images if x[0] not in names.values()])
    return {split: (folder / name, below[name]) for split, name in names.items()}


def in_classes(folder: Path, images: list[Parts]) -> list[Parts]:
    """The images that lie in a class's subfolder, at any depth."""
    found, loose = [x for x in images if len(x) > 1], [x for x in images if len(x) == 1]
    if len(loose) >= len(found):
        raise InputError(
            f"{folder} has images with no class, such as {loose[0][0]}: put each class's images "
            "in a subfolder of its own"
        )
    inner = {x[:2] for x in found if len(x) > 2 and split_named(x[1])}
    if len({split_named(x[1]) for x in inner}) > 1:
        raise InputError(
            f"{folder} has splits inside its classes, such as {'/'.join(min(inner))}: put the "
            "classes inside train and test instead"
        )
    _report("that lie in no class's subfolder", folder, loose)
    return found


def shard_splits(folder: Path, shards: Collection[Parts]) -> dict[str, list[Path]]:
    """Each split's Parquet files, by their names or their folder's, as Hugging Face writes them."""
    sets: dict[str | None, dict[Parts, list[Parts]]] = {}
    for parts in shards:
        stem = parts[-1].rpartition(".")[0]
        named = (split_named(x, loosely=True) for x in (stem, *reversed(parts[:-1])))
        series = *parts[:-1], match[1] if (match := _SHARD.match(stem)) else ""
        sets.setdefault(next(filter(None, named), None), {}).setdefault(series, []).append(parts)
    if len(sets) > 1:
        unnamed = [x for files in sets.pop(None, {}).values() for x in files]
        _report("that name no split", folder, unnamed)
    found = {}
    for split, (files, *others) in ((k, list(x.values())) for k, x in sets.items()):
        if others:
            both = " and ".join("/".join(x[0]) for x in (files, others[0]))
            raise InputError(f"{folder} holds both {both}: name a folder with one data set")
        if (match := _SHARD.match(files[0][-1])) and int(match[2]) != len(files):
            message = "%s has %d of the %d shards of %s."
            _LOG.warning(message, folder, len(files), int(match[2]), match[1])
        found[split or TRAIN] = [folder.joinpath(*parts) for parts in files]
    return found
