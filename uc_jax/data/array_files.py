"""Finds the inputs, the labels and any further arrays in an npz file or a folder."""

import contextlib
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.formats import idx
from uc_jax.data.formats.arrays import read_npy, read_npz

_LOG = logging.getLogger(__name__)
INPUTS = ("x", "x_test")
ARRAYS = (*INPUTS, "y", "y_test")
# Where a file's groups stand among its arrays, whose own names are in lower case.
GROUPS = "GROUPS"
_NAMES_FOR_LOGITS = {
    "logits": "x",
    "logits_test": "x_test",
    "test_logits": "x_test",
    "label": "y",
    "labels": "y",
    "labels_test": "y_test",
}


def array_name(name: str) -> str:
    """Normalises an npz key: `X_train` and MedMNIST's `train_images` both become `x`."""
    name = name.lower()
    if not (match := re.fullmatch(r"(train|test)_(x|y|images|labels)", name)):
        return name.removesuffix("_train")
    return ("x" if match[2] in ("x", "images") else "y") + "_test" * (match[1] == "test")


def is_idx_folder(path: Path, inputs: Collection[str] = ("x",)) -> bool:
    """Any folder is taken for one of IDX files, unless it has an npy file of `inputs`."""
    return path.is_dir() and not any(array_name(x.stem) in inputs for x in path.glob("*.npy"))


def read_arrays(
    path: Path, wanted: Collection[str] = ARRAYS, *, logits: bool = False, outline: bool = False
) -> dict[str, Any]:
    """Reads an npz file or a folder of npy files.

    Args:
        path: the file or the folder.
        wanted: the normalised names of the arrays to read. Any other is returned as None.
        logits: whether the inputs and the labels may be named `logits` and `labels`.
        outline: whether only the shapes and dtypes are needed.

    Returns:
        Each array by its normalised name. Those named `x/<name>` are gathered in a dict.
    """
    if not path.is_dir() and path.suffix.lower() != ".npz":
        raise InputError(
            f"{path} is none of the data formats: .npz, .csv, .parquet, .jsonl, "
            "or a folder of images, npy or IDX files"
        )
    aliases = _NAMES_FOR_LOGITS if logits else {}

    def key_of(name: str) -> tuple[str, ...]:
        first, *part = name.split("/", 1)
        return aliases.get(first.lower()) or array_name(first), *part

    def is_wanted(name: str) -> bool:
        first, *part = key_of(name)
        return first in wanted and (not part or first in INPUTS)

    if path.is_dir():
        files = sorted(path.glob("*.npy"))
        stored = {x.stem: read_npy(x) if is_wanted(x.stem) else None for x in files}
    else:
        stored = read_npz(path, is_wanted, outline=outline)
    arrays = {key_of(name): array for name, array in stored.items()}
    if len(arrays) < len(stored):
        raise InputError(f"{path} has two names for one array: {', '.join(stored)}")
    several: dict[str, Any] = {}
    for (first, *part), array in arrays.items():
        if part:
            several.setdefault(first if array is not None else f"{first}/", {})[part[0]] = array
    return several | {first: array for (first, *part), array in arrays.items() if not part}


def read_groups(path: Path, names: Collection[str], wanted: str) -> dict[str, np.ndarray]:
    """The arrays of groups that are among the file's `names`, by their endings "" and "_test"."""
    stem = array_name(wanted).removeprefix("train_")
    if stem in ARRAYS:
        raise InputError(f"{wanted!r} in {path} holds the inputs or the labels, and no groups")
    endings = {stem: "", f"train_{stem}": "", f"{stem}_test": "_test", f"test_{stem}": "_test"}
    return {end: read_arrays(path, [x])[x] for x, end in endings.items() if x in names}


def read_side_arrays(path: Path, names: Collection[str], points: int) -> pd.DataFrame:
    """Those of the named arrays that hold one value for each point, such as an image's patient."""
    found = {}
    for name in sorted(names):
        # An array of Python objects cannot be read without pickle.
        with contextlib.suppress(InputError):
            outline = read_arrays(path, [name], outline=True)[name]
            if outline.shape in ((points,), (points, 1)) and not outline.dtype.names:
                values = np.ravel(read_arrays(path, [name])[name])
                found[name] = values.astype(values.dtype.newbyteorder("="))
    return pd.DataFrame(found)


def read_unlabelled_arrays(path: Path, like: Path | None) -> Any:
    """Reads `x`, or else `x_test`. Of the training file `like` itself, `x_test` comes first."""
    if path.suffix.lower() == ".npy" and path.is_file():
        return read_npy(path)
    is_idx = is_idx_folder(path, INPUTS)
    stored: Mapping[str, Any] = idx.find_idx_files(path) if is_idx else read_arrays(path, ())
    names = [name for name in INPUTS if name in stored or f"{name}/" in stored]
    if not names:
        needs = "x.npy or IDX images" if is_idx else "an array x"
        raise InputError(f"{path} needs {needs}, and has {', '.join(stored) or 'none'}")
    is_training = like is not None and path.samefile(like)
    if is_idx and like and is_idx_folder(like) and "x" in stored:
        # Several folders, one inside the other, lead to the same IDX files.
        is_training = stored["x"].samefile(idx.find_idx_files(like).get("x", path))
    name = names[-1 if is_training else 0]
    if names != ["x"]:
        taken = stored[name].name if is_idx else name
        _LOG.info("Took %s in %s for the unlabelled points.", taken, path)
    return idx.read_idx(stored[name]) if is_idx else read_arrays(path, [name])[name]
