"""A user's labelled data, from an npz file, a folder of npy or IDX files or a table."""

import dataclasses
import functools
import hashlib
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.column_guards import training_sample
from uc_jax.data.formats import columns, tables
from uc_jax.data.formats.arrays import existing, read_npy_folder, read_npz
from uc_jax.data.formats.idx import read_idx_folder
from uc_jax.data.identifiers import require_no_counting_column, require_no_identifier
from uc_jax.data.labels import (
    describe_counts,
    encode_labels,
    find_classes,
    flat_labels,
    require_real_classes,
)
from uc_jax.data.options import DataOptions
from uc_jax.data.order import require_no_order_column
from uc_jax.data.recipe import Origin, Recipe, TableArray, fitting, origin_of
from uc_jax.data.scores import score_recipe

_LOG = logging.getLogger(__name__)
_ARRAYS = ("x", "y", "x_test", "y_test")
_LOGITS = {"logits": "x", "logits_test": "x_test", "test_logits": "x_test"}
_LABELS = {"label": "y", "labels": "y", "labels_test": "y_test"}
Pair = tuple[Any, np.ndarray]


class DataFile(NamedTuple):
    """The contents of a data file, as `load_data` returns them.

    Attributes:
        x: inputs, of shape (points, ...), or a dict of several by their names.
        y: labels as stored, integers or text, of shape (points,). They need not be class indices.
        x_test: test inputs, of shape (test points, ...), or None.
        y_test: test labels, of shape (test points,), or None.
    """

    x: Any
    y: np.ndarray
    x_test: Any = None
    y_test: np.ndarray | None = None

    def digest(self) -> str:
        """Hashes the inputs (as float32), the labels and their order.

        Returns:
            A SHA-256 hex digest, which does not depend on the file's name or format.
        """
        found = hashlib.sha256()
        for x, y in (self.x, self.y), (self.x_test, self.y_test):
            for part in jax.tree.leaves(x):
                found.update(repr((len(part), part[0].size, np.asarray(y).tolist())).encode())
                found.update(np.ascontiguousarray(part, "<f4").data)
        return found.hexdigest()


def load_data(
    path: str | Path,
    *,
    test_path: str | Path | None = None,
    label_column: str | int = "label",
    encoding: str = "utf-8",
    header: bool = True,
    classes: Sequence[Any] | None = None,
    categorical: Sequence[str | int] = (),
    drop_columns: Sequence[str | int] = (),
    keep_columns: Sequence[str | int] = (),
) -> DataFile:
    """Loads labelled training data, and any test data, from a file. Nothing is unpickled.

    docs/files.md describes the formats. The logger `uc_jax.data` reports what was read, and warns
    about what was left out.

    Args:
        path: an npz file with `x` and `y`, a folder with `x.npy` and `y.npy` or with IDX files,
            or a text or Parquet table. An npz file names several inputs `x/<name>`.
        test_path: a second file, whose points replace any test points in the first.
        label_column: the labels' column in a table. Names match in any letter case.
        encoding: a text table's encoding, such as `cp1252` or `utf-16`.
        header: whether a table has a row of names. Without one, and in an npz file, columns are
            given by their positions from 0, and -1 is the last.
        classes: the labels that may occur. Without it, one such as `NA` or `Total` is refused.
        categorical: columns of categories. They become one-hot inputs after the other columns.
        drop_columns: columns to leave out of the inputs, such as an ID.
        keep_columns: columns that are real inputs or ordinary categories, though they seem to
            number, sort or group the rows.

    Returns:
        A `DataFile`. A table's inputs are float32, and tell `bounds.report` and
        `pac_bayes.certify` of its columns. IDX images get the shape (height, width, 1), and are
        divided by 255. An npz file's inputs are left as they are.

    Raises:
        InputError: with the cause, if the file cannot be read or is ambiguous.
    """
    given: dict[str, Any] = {
        "label_column": label_column,
        "classes": classes,
        "categorical": categorical,
        "drop_columns": drop_columns,
        "keep_columns": keep_columns,
    }
    options = DataOptions(encoding=encoding, header=header, **given)
    if options.keep_columns:
        others = other_arrays(existing(path))
        kept = tuple(name for name in options.keep_columns if array_name(name) not in others)
        options = dataclasses.replace(options, keep_columns=kept)
    file = _load(path, test_path, options, {})
    if sample := training_sample(str(path), file.x, file.y):
        require_no_order_column(sample)
    return file


def load_logits(path: str | Path, options: DataOptions) -> DataFile:
    """Like `load_data`, for a model's outputs. An npz file may name them `logits` and `labels`."""
    return _load(path, None, options, _LOGITS | _LABELS)


def _load(
    path: str | Path, test_path: str | Path | None, options: DataOptions, aliases: dict[str, str]
) -> DataFile:
    if not (train := _pair(path, arrays := _read(existing(path), options, aliases), "", options)):
        raise InputError(f"{path} needs arrays x and y, and has {', '.join(arrays) or 'none'}")
    require_no_row_numbers(path, train[0])
    like = recipe_of(train[0])
    test = _pair(path, arrays, "_test", options, like)
    if test_path:
        others = _read(existing(test_path), options, aliases, like)
        ending = "_test" if others.keys() & {"x_test", "y_test"} else ""
        if (test := _pair(test_path, others, ending, options, like)) is None:
            raise InputError(f"{test_path} needs arrays x and y")
    if test and point_shape(test[0]) != point_shape(train[0]):
        shapes = f"{point_shape(train[0])}, but a test point {point_shape(test[0])}"
        raise InputError(f"a training point has shape {shapes}")
    _describe(path, "rows", train)
    if test:
        _describe(test_path or path, "test rows", test)
    return DataFile(*train, *(test or ()))


def recipe_of(x: Any) -> Recipe | None:
    """How a file's inputs were made from its columns, if they have any."""
    if origin := origin_of(x):
        return origin.recipe
    return Recipe.of("", x.shape[1], DataOptions()) if getattr(x, "ndim", 0) == 2 else None


def require_no_row_numbers(path: str | Path, x: Any) -> None:
    if origin := origin_of(x):
        require_no_identifier(x, origin)
    elif not isinstance(x, dict):
        require_no_counting_column(str(path), x)


def point_shape(x: Any) -> Any:
    return jax.tree.map(lambda part: part.shape[1:], x)


def _read(
    path: Path, options: DataOptions, aliases: dict[str, str], like: Recipe | None = None
) -> dict[str, Any]:
    """Reads a file into a dict with keys from `_ARRAYS`. `like` is the training file's recipe."""
    if tables.is_table(path):
        x, y = read_labelled_table(path, options, like, logits=bool(aliases))
        return {"x": x, "y": y}
    arrays = read_idx_folder(path) if is_idx_folder(path) else read_arrays(path, aliases)
    for name in arrays.keys() & {"x", "x_test"}:
        if aliases and np.ndim(arrays[name]) == 1:
            arrays[name] = arrays[name][:, None]
    return arrays


def read_labelled_table(
    path: Path,
    options: DataOptions,
    like: Recipe | None = None,
    *,
    quiet: bool = False,
    logits: bool = False,
) -> tuple[TableArray, np.ndarray]:
    """A table's inputs or `logits`, and its labels, by the recipe `like` or else by its own."""
    if like and (like.named or like.label is None):
        options = _for_second_table(path, options, like)
    table = tables.read_table(path, options)
    options = tables.without_index(table, options)
    label = columns.find_roles(path, list(table.columns), options).label
    table = columns.without_row_names(path, table, quiet=quiet)
    columns.require_distinct_names(path, table.loc[:, table.columns == label])
    columns.require_full(path, table[[label]])
    names = list(table.columns) if options.header else table.shape[1]
    labels = table.pop(label).to_numpy()
    if options.header and not label.isdigit():
        columns.refuse_a_header_of_data(path, table, labels, label)
    if like is None:
        like = Recipe.of(path, names, options, label)
        if logits and like.named:
            like = score_recipe(str(path), like, table, labels, options.classes or None)
        like = like.fitted(path, table)
    elif like.named:
        like.warn_of_others(path, table)
    elif like.label is None:
        table = like.by_position(path, table.drop(columns=list(table.attrs.get("index", ()))))
    else:
        fitting(path, [list(like.names)], table.shape[1] + 1)
    x = like.encode(path, table)
    if not options.classes:
        columns.refuse_a_row_of_sums(path, x[:, : len(like.numeric)], labels)
    return x, labels


def _for_second_table(path: Path, options: DataOptions, like: Recipe) -> DataOptions:
    """The options under which every column that is no numeric input of `like` is read as text."""
    plain = dataclasses.replace(options, categorical=(), drop_columns=(), keep_columns=())
    if not like.named:
        return plain
    others = set(tables.read_names(path, plain)) - {*like.numeric, like.label, ""}
    return dataclasses.replace(plain, drop_columns=tuple(others))


def is_idx_folder(path: Path, inputs: Sequence[str] = ("x",)) -> bool:
    """Any folder is taken for one, unless it has an npy file of `inputs`."""
    return path.is_dir() and not any(array_name(x.stem) in inputs for x in path.glob("*.npy"))


def read_arrays(
    path: Path, aliases: dict[str, str], wanted: Sequence[str] = _ARRAYS, *, outline: bool = False
) -> dict[str, Any]:
    """The arrays of an npz file or a folder. Those named `x/<name>` are gathered in a dict.

    One that is not `wanted` is None. With `outline`, only the shapes and dtypes can be relied on.
    """
    if not path.is_dir() and path.suffix.lower() != ".npz":
        raise InputError(
            f"{path} is none of the data formats: .npz, .csv, .parquet, "
            "or a folder of npy or IDX files"
        )

    def role(name: str) -> tuple[str, ...]:
        first, slash, part = name.partition("/")
        first = aliases.get(first.lower()) or array_name(first)
        return (first, part) if slash else (first,)

    def is_wanted(name: str) -> bool:
        return role(name)[0] in wanted and ("/" not in name or role(name)[0] in ("x", "x_test"))

    read = read_npy_folder if path.is_dir() else functools.partial(read_npz, outline=outline)
    stored = read(path, is_wanted)
    roles = {role(name): array for name, array in stored.items()}
    if len(roles) < len(stored):
        raise InputError(f"{path} has two names for one array: {', '.join(stored)}")
    several: dict[str, Any] = {}
    for (first, *part), array in roles.items():
        if part:
            several.setdefault(first if array is not None else f"{first}/", {})[part[0]] = array
    return several | {first: array for (first, *part), array in roles.items() if not part}


def other_arrays(path: Path) -> set[str]:
    """The names of the arrays in an npz file or a folder that are neither inputs nor labels."""
    if tables.is_table(path) or is_idx_folder(path):
        return set()
    return {name for name in read_arrays(path, {}, ()) if name not in _ARRAYS and "/" not in name}


def array_name(name: str) -> str:
    """Normalises an npz key: `X_train` and MedMNIST's `train_images` both become `x`."""
    name = name.lower()
    if not (match := re.fullmatch(r"(train|test)_(x|y|images|labels)", name)):
        return name.removesuffix("_train")
    return ("x" if match[2] in ("x", "images") else "y") + "_test" * (match[1] == "test")


def by_position(path: Path, x: Any, options: DataOptions, like: Recipe | None = None) -> Any:
    """Applies the training file's recipe, or else the column options, to an array."""
    changes = bool(options.categorical or options.drop_columns)
    if origin_of(x) or not (changes or options.keep_columns):
        return x
    if isinstance(x, dict):
        raise InputError(f"{path} has several inputs, and so no columns")
    if x.ndim != 2:
        raise InputError(f"the inputs in {path} have shape {x.shape}, and so no columns")
    recipe = like or Recipe.of(path, x.shape[1], options)
    if not changes:
        return TableArray.of(x, Origin(str(path), recipe))
    table = recipe.by_position(path, pd.DataFrame(x))
    return (like or recipe.fitted(path, table)).encode(path, table)


def _pair(
    path: str | Path,
    arrays: dict[str, Any],
    ending: str,
    options: DataOptions,
    like: Recipe | None = None,
) -> Pair | None:
    """The checked arrays `x{ending}` and `y{ending}`, or None if both are absent."""
    names = f"x{ending}", f"y{ending}"
    if not (present := arrays.keys() & names):
        return None
    if len(present) < 2:
        raise InputError(f"{path} needs both {' and '.join(names)}, and has {', '.join(arrays)}")
    x, y = arrays[names[0]], flat_labels(f"{names[1]} in {path}", arrays[names[1]])
    if options.classes:
        encode_labels(y, find_classes([], None, options.classes))
    else:
        require_real_classes(str(path), y)
    x = by_position(Path(path), x, options, like)
    for name, part in x.items() if isinstance(x, dict) else [("", x)]:
        _require_points(
            f"{names[0]}{'/' * bool(name)}{name} in {path}", part, len(y), 2 - bool(name)
        )
    return x, y


def _require_points(what: str, x: np.ndarray, count: int, least_axes: int) -> None:
    is_real = np.can_cast(x.dtype, np.float64)
    if x.ndim < least_axes or not x.size or len(x) != count or not is_real:
        raise InputError(
            f"{what} must be numbers of shape ({count}, ...) for its {count} labels, "
            f"not {x.dtype} of shape {x.shape}"
        )
    require_finite(what, x)


def require_finite(what: str, x: np.ndarray) -> None:
    if not math.isfinite(float(x.min()) + float(x.max())):
        point = np.argwhere(~np.isfinite(x))[0, 0]
        raise InputError(f"{what} holds a NaN or an infinity, in point {point}")


def _describe(path: str | Path, rows: str, pair: Pair) -> None:
    x, y = pair
    shape = describe_inputs(x)
    _LOG.info(f"Read {len(y):,} {rows} of %s from %s. Classes: %s", shape, path, describe_counts(y))


def describe_inputs(x: Any) -> str:
    is_table = getattr(x, "ndim", 0) == 2
    return f"{x.shape[1]:,} input columns" if is_table else f"shape {point_shape(x)}"
