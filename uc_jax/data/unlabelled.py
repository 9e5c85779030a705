"""A file of inputs that need no labels, read in the form of the training file's inputs."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.data import files
from uc_jax.data.formats import idx, tables
from uc_jax.data.formats.arrays import existing, outline_of, read_npy
from uc_jax.data.options import DataOptions
from uc_jax.data.unlabelled_tables import TrainingFile, table_inputs

_LOG = logging.getLogger(__name__)
_INPUTS = ("x", "x_test")


def load_unlabelled(
    path: str | Path,
    like: str | Path | None = None,
    *,
    label_column: str | int = "label",
    encoding: str = "utf-8",
    header: bool = True,
    classes: Sequence[Any] | None = None,
    categorical: Sequence[str | int] = (),
    drop_columns: Sequence[str | int] = (),
    keep_columns: Sequence[str | int] = (),
) -> Any:
    """Loads inputs from a file that needs no labels. Any labels in it are ignored.

    The options are those with which `load_data` reads `like`. docs/files.md gives the rules by
    which columns are matched. The logger `uc_jax.data` reports what was read from `path`.

    Args:
        path: a file in any format of `load_data`, or an npy file. Of the arrays `x` and `x_test`
            it gives `x`, unless it has only `x_test`, or has both and is the file `like`.
        like: the labelled training file. Without one, `path` is read alone.
        label_column: the labels' column in the training table, which `path` may lack.
        encoding: a text table's encoding.
        header: whether the tables have a row of names. If not, positions are those in `like`.
        classes: has no effect, and is taken so that one set of options serves both functions.
        categorical: columns of categories. They get the one-hot columns of the training file.
        drop_columns: columns to leave out of the inputs, which `path` may lack.
        keep_columns: columns that are real inputs, though they seem to number the rows.

    Returns:
        Inputs in the form of `load_data(like).x`: an array of shape (points, ...), or a dict of
        several.

    Raises:
        InputError: with the cause, if the file cannot be read, is ambiguous or empty, holds a NaN,
            or has points of another shape than `like`.
    """
    given: dict[str, Any] = {
        "categorical": categorical,
        "drop_columns": drop_columns,
        "keep_columns": keep_columns,
    }
    options = DataOptions(label_column=str(label_column), encoding=encoding, header=header, **given)
    path = existing(path)
    return read_unlabelled(path, options, training_file(existing(like), options) if like else None)


def training_file(path: Path, options: DataOptions) -> TrainingFile:
    """Reads what a second file must match. Of plain arrays, that is only their outline."""
    x: Any
    y = None
    if tables.is_table(path):
        x, y = files.read_labelled_table(path, options, quiet=True)
    elif files.is_idx_folder(path):
        images = idx.find_idx_files(path).get("x")
        x = images and outline_of((*idx.read_idx(images, outline=True).shape, 1), np.float32)
    else:
        outline = not (options.categorical or options.drop_columns)
        x = files.read_arrays(path, {}, ["x"], outline=outline).get("x")
    if x is None:
        raise InputError(f"{path} has no training inputs x")
    x = files.by_position(path, x, options)
    return TrainingFile(path, x, y, files.recipe_of(x))


def read_unlabelled(path: Path, options: DataOptions, training: TrainingFile | None) -> Any:
    """Does the work of `load_unlabelled`, beside a training file that has been read."""
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty")
    if tables.is_table(path):
        x = table_inputs(path, options, training)
    else:
        x = _array_inputs(path, options, training)
    if training:
        _require_shape(path, x, files.point_shape(training.x))
    else:
        files.require_no_row_numbers(path, x)
    for what, part in _parts(path, x).items():
        files.require_finite(what, part)
    rows = len(jax.tree.leaves(x)[0])
    _LOG.info(f"Read {rows:,} unlabelled rows of %s from %s.", files.describe_inputs(x), path)
    return x


def _array_inputs(path: Path, options: DataOptions, training: TrainingFile | None) -> Any:
    is_idx = files.is_idx_folder(path, _INPUTS)
    x = _stored_inputs(path, training, is_idx=is_idx)
    _require_points(path, x)
    if not training:
        return files.by_position(path, idx.as_images(x) if is_idx else x, options)
    if files.is_idx_folder(training.path) and not isinstance(x, dict):
        return _as_idx_images(path, x)
    x = files.by_position(path, _from_idx(x, training) if is_idx else x, options, training.recipe)
    if isinstance(x, dict) or not tables.is_table(training.path):
        return x
    with np.errstate(over="ignore"):
        return x.astype(np.float32, copy=False)


def _stored_inputs(path: Path, training: TrainingFile | None, *, is_idx: bool) -> Any:
    """The one array of inputs that is meant, or the dict of several. No other is read."""
    if path.suffix.lower() == ".npy" and path.is_file():
        return read_npy(path)
    stored = idx.find_idx_files(path) if is_idx else files.read_arrays(path, {}, ())
    names = [name for name in _INPUTS if name in stored or f"{name}/" in stored]
    if not names:
        needs = "x.npy or IDX images" if is_idx else "an array x"
        raise InputError(f"{path} needs {needs}, and has {', '.join(stored) or 'none'}")
    is_training = training is not None and path.samefile(training.path)
    if is_idx and training and files.is_idx_folder(training.path) and "x" in stored:
        # Several folders, one inside the other, lead to the same IDX files.
        is_training = stored["x"].samefile(idx.find_idx_files(training.path).get("x", path))
    name = names[-1 if is_training else 0]
    if names != ["x"]:
        taken = stored[name].name if is_idx else name
        _LOG.info("Took %s in %s for the unlabelled points.", taken, path)
    return idx.read_idx(stored[name]) if is_idx else files.read_arrays(path, {}, [name])[name]


def _from_idx(pixels: np.ndarray, training: TrainingFile) -> np.ndarray:
    """IDX images as `load_data` scales them, unless the training file holds bytes too."""
    if isinstance(training.x, dict):
        return pixels
    x = pixels[..., None] if training.x.dtype.kind in "iu" else idx.as_images(pixels)
    if x.ndim > training.x.ndim:
        return x[..., 0]
    return np.moveaxis(x, 3, 1) if training.x.shape[1] == 1 else x


def _as_idx_images(path: Path, x: np.ndarray) -> np.ndarray:
    """Images in the form of an IDX training folder's: whole numbers are bytes, and are scaled."""
    is_bytes = x.dtype.kind in "iu"
    if x.min() < 0 or x.max() > (255 if is_bytes else 1):
        raise InputError(
            f"{path} has values from {x.min()} to {x.max()}, but the training images lie in "
            "[0, 1]: save it in that range, or as bytes from 0 to 255"
        )
    if x.ndim == 4 and 1 in (x.shape[1], x.shape[3]):
        x = x[..., 0] if x.shape[3] == 1 else x[:, 0]
    return idx.as_images(x) if is_bytes else x[..., None].astype(np.float32)


def _parts(path: Path, x: Any) -> dict[str, np.ndarray]:
    """Each array, by what error messages call it."""
    if isinstance(x, dict):
        return {f"the input {name!r} in {path}": part for name, part in x.items()}
    return {str(path): x}


def _require_points(path: Path, x: Any) -> None:
    parts = _parts(path, x)
    for what, part in parts.items():
        if not part.size:
            raise InputError(f"{what} is empty: it has shape {part.shape}")
        if part.ndim < 2 - isinstance(x, dict) or not np.can_cast(part.dtype, np.float64):
            raise InputError(
                f"{what} must hold numbers of shape (points, ...), "
                f"not {part.dtype} of shape {part.shape}"
            )
    if len(counts := {len(part) for part in parts.values()}) > 1:
        raise InputError(f"the inputs in {path} must have as many points each: {sorted(counts)}")


def _require_shape(path: Path, x: Any, shape: Any) -> None:
    if (own := files.point_shape(x)) != shape:
        raise InputError(f"a training point has shape {shape}, but a point of {path} {own}")
