"""Loads a user's data from an npz file, a folder of images or of arrays, or a table."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data import array_files, labels
from uc_jax.data.array_files import ARRAYS, GROUPS, INPUTS, array_name, is_idx_folder, read_arrays
from uc_jax.data.column_guards import training_sample
from uc_jax.data.formats import idx
from uc_jax.data.formats.arrays import existing, outline_of
from uc_jax.data.formats.folders import TEST, TRAIN
from uc_jax.data.formats.tables import is_table
from uc_jax.data.identifiers import require_no_row_numbers
from uc_jax.data.inputs import Inputs, require_finite
from uc_jax.data.options import DataOptions, Reading
from uc_jax.data.order import require_no_order_column
from uc_jax.data.raw import Raw, kind_of, require_same_kind
from uc_jax.data.raw_files import kind_at, read_raw
from uc_jax.data.recipe import Origin, Recipe, TableArray, origin_of, recipe_of
from uc_jax.data.table_files import read_labelled_table, read_unlabelled_table
from uc_jax.data.targets import as_targets, describe_targets
from uc_jax.data.units import as_groups, describe_groups

_LOG = logging.getLogger(__name__)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DataFile:
    """The contents of a data file, as `load_data` returns them. It unpacks as its first four.

    Attributes:
        x: inputs, of shape (points, ...), a dict of several by their names, `Images` or `Texts`.
        y: labels as stored, integers or text, of shape (points,). They need not be class indices.
            Numeric targets are float64, of shape (points,) or (points, k).
        x_test: test inputs, of shape (test points, ...), or None.
        y_test: the test points' labels or targets, or None.
        groups: each point's group as text, of shape (points,), or None.
        groups_test: the same for the test points.
    """

    x: Any
    y: np.ndarray
    x_test: Any = None
    y_test: np.ndarray | None = None
    groups: np.ndarray | None = None
    groups_test: np.ndarray | None = None

    def __len__(self) -> int:
        return 4

    def __iter__(self) -> Iterator[Any]:
        return iter((self.x, self.y, self.x_test, self.y_test))

    def __getitem__(self, index: int | slice) -> Any:
        return tuple(self)[index]

    def _replace(self, **changes: Any) -> "DataFile":
        return dataclasses.replace(self, **changes)

    def _asdict(self) -> dict[str, Any]:
        """The fields as arguments of `certify`, with the groups only if there are any."""
        return {k: x for k, x in vars(self).items() if x is not None or "groups" not in k}

    def digest(self) -> str:
        """Hashes the inputs and any fractional targets as float32, the labels, and their order.

        Of images it covers the pixels. Of groups it covers which rows are together, and not what
        they are called.

        Returns:
            A SHA-256 hex digest, which does not depend on the file's name or format.
        """
        found = hashlib.sha256()
        for x, y in (self.x, self.y), (self.x_test, self.y_test):
            if isinstance(x, Raw):
                found.update(repr((x.digest(), _as_hashed(y))).encode())
                continue
            for part in jax.tree.leaves(x):
                found.update(repr((len(part), part[0].size, _as_hashed(y))).encode())
                rows = np.ascontiguousarray(part, "<f4")
                # A NaN has many bit patterns.
                rows = np.where(np.isnan(rows), np.nan, rows) if np.isnan(rows.min()) else rows
                found.update(rows.data)
        if groups := [x for x in (self.groups, self.groups_test) if x is not None]:
            found.update(pd.factorize(np.concatenate(groups))[0].astype("<i8").data)
        return found.hexdigest()


def _as_hashed(y: Any) -> list[Any]:
    """Targets as a list that is the same for 7 and 7.0, and after a trip through text."""
    if (y := np.asarray(y)).dtype.kind != "f":
        return y.tolist()
    with np.errstate(over="ignore"):
        are_whole = ((y == np.rint(y)) & (abs(y) < 2**53)).all()
        return y.astype(np.int64 if are_whole else np.float32).tolist()


def load_data(
    path: str | Path,
    *,
    test_path: str | Path | None = None,
    label_column: str | int | Sequence[str | int] = "label",
    encoding: str = "utf-8",
    header: bool = True,
    classes: Sequence[Any] | None = None,
    categorical: Sequence[str | int] = (),
    drop_columns: Sequence[str | int] = (),
    keep_columns: Sequence[str | int] = (),
    group_column: str | int | None = None,
    text_column: str | int | None = None,
    targets: str | None = "classes",
    missing: bool = False,
) -> DataFile:
    """Loads labelled training data, and any test data, from a file. Nothing is unpickled.

    docs/files.md describes the formats. The logger `uc_jax.data` reports what was read, and warns
    about what was left out.

    Args:
        path: an npz file with `x` and `y`, a folder with `x.npy` and `y.npy` or with IDX files,
            a text table, JSON lines, a Parquet table, a folder with a subfolder of images for each
            class, or a folder of Hugging Face's Parquet files. An npz file names several inputs
            `x/<name>`. A folder may have the splits train and test. A validation split is left
            out, unless it is named as `test_path`.
        test_path: a second file, whose points replace any test points in the first.
        label_column: the labels' column in a table, or several for a vector of targets, as a list
            or as "a,b". Names match in any letter case.
        encoding: a text table's encoding, such as `cp1252` or `utf-16`.
        header: whether a table has a row of names. Without one, and in an npz file, columns are
            given by their positions from 0, and -1 is the last.
        classes: the labels that may occur. Without it, one such as `NA` or `Total` is refused.
        categorical: columns of categories. They become one-hot inputs after the other columns.
        drop_columns: columns to leave out of the inputs, such as an ID.
        keep_columns: columns that are real inputs or ordinary categories, though they seem to
            number, sort or group the rows.
        group_column: the column, or the array beside `x` and `y`, that names each row's group. It
            is no input. The test points' array has the same name, with `_test` added. In a folder
            of images, "subfolder" is the folder below the class's.
        text_column: the column that holds texts. No other column is then an input.
        targets: "classes", "values" for real numbers, or "labels" for a 0 or 1 in each of several
            columns. With None, text is classes and numbers stay as they are. With "none", texts,
            images and arrays need no labels, and `y` is zeros.
        missing: whether an empty cell, or one such as `NA` or `?`, becomes a NaN input, and an
            empty category is one of its own. Only the built-in network of `certify` takes a NaN.

    Returns:
        A `DataFile`. A table's inputs are float32, and tell `bounds.report` and
        `pac_bayes.certify` of its columns. IDX images get the shape (height, width, 1), and are
        divided by 255. An npz file's inputs keep their values, and tell of any further array
        that may group them. Image files give `Images`, each of which has been decoded once to check
        it, and a `text_column` gives `Texts`.

    Raises:
        InputError: with the cause, if the file cannot be read or is ambiguous.
    """
    given: dict[str, Any] = {
        "label_column": label_column,
        "classes": classes,
        "categorical": categorical,
        "drop_columns": drop_columns,
        "keep_columns": keep_columns,
        "group_column": group_column,
        "text_column": text_column,
    }
    options = Reading(encoding=encoding, header=header, targets=targets, missing=missing, **given)
    arrays = _read(existing(path), options, split=TRAIN if test_path else None)
    # `keep_columns` may also name an array beside the inputs and the labels.
    beside = {name for name in arrays if name not in ARRAYS and "/" not in name}
    beside -= {GROUPS, f"{GROUPS}_test"}
    unvouched = beside - set(map(array_name, options.keep_columns))
    kept = tuple(name for name in options.keep_columns if array_name(name) not in beside)
    file = _checked_file(path, arrays, dataclasses.replace(options, keep_columns=kept), test_path)
    if isinstance(file.x, dict | Raw):
        return file
    if sample := training_sample(str(path), file.x, file.y, file.groups):
        require_no_order_column(sample)
    side_arrays = array_files.read_side_arrays(existing(path), unvouched, len(file.y))
    if side_arrays.empty:
        return file
    origin = origin_of(file.x) or Origin(str(path), Recipe.of(path, file.x[0].size))
    cells = pd.concat([origin.cells, side_arrays], axis=1)
    return file._replace(x=TableArray.of(file.x, origin._replace(cells=cells)))


def load_test_points(path: str | Path, options: DataOptions, targets: str | None) -> DataFile:
    """Test points alone, chosen as for `load_data`'s `test_path`. `x` and `y` are None."""
    options = Reading.of(options, targets=targets)
    if arrays := read_raw(existing(path), options, TEST):
        file = _checked_file(path, arrays, options)
    else:
        file = load_data(path, **dataclasses.asdict(options))
    if file.y_test is None:
        file = file._replace(x_test=file.x, y_test=file.y, groups_test=file.groups)
    return file._replace(x=None, y=None, groups=None)


def load_logits(
    path: str | Path, options: DataOptions, targets: str | None = "classes"
) -> DataFile:
    """Like `load_data`, for a model's outputs. An npz file may name them `logits` and `labels`."""
    options = Reading.of(options, targets=targets)
    arrays = _read(existing(path), options, logits=True)
    for name in arrays.keys() & INPUTS:
        if np.ndim(arrays[name]) == 1:
            arrays[name] = arrays[name][:, None]
    return _checked_file(path, arrays, options)


def load_unlabelled(
    path: str | Path,
    like: str | Path | None = None,
    *,
    label_column: str | int | Sequence[str | int] = "label",
    encoding: str = "utf-8",
    header: bool = True,
    classes: Sequence[Any] | None = None,
    categorical: Sequence[str | int] = (),
    drop_columns: Sequence[str | int] = (),
    keep_columns: Sequence[str | int] = (),
    group_column: str | int | None = None,
    text_column: str | int | None = None,
    targets: str | None = "classes",
    missing: bool = False,
) -> Any:
    """Loads inputs from a file that needs no labels. Any labels in it are ignored.

    The options are those with which `load_data` reads `like`. The logger `uc_jax.data` reports
    what was read from `path`.

    - A table with a header is matched to `like` by its columns' names. The labels and the dropped
      columns may be absent, and any other column is left out.
    - A table with no header has all the columns of `like`, or lacks the labels, the dropped columns
      or both. One column fewer means no labels, and is refused if the values suggest that a dropped
      column is missing instead. With no `like`, it has labels only if `label_column` is a position.
    - Of the arrays `x` and `x_test`, `x` is taken, unless there is only `x_test`, or the file is
      `like` itself. An IDX folder's `train` and `t10k` images follow the same rule.
    - If `like` is an IDX folder, images of whole numbers are divided by 255, and images of floats
      must lie in [0, 1].
    - A folder's images need no subfolders. They come sorted by path, as `Images.names` lists them.

    Args:
        path: a file in any format of `load_data`, or an npy file.
        like: the labelled training file. Without one, `path` is read alone.
        label_column: the labels' column in the training table, which `path` may lack.
        encoding: a text table's encoding.
        header: whether the tables have a row of names. If not, positions are those in `like`.
        classes: has no effect, and is taken so that one set of options serves both functions.
        categorical: columns of categories. They get the one-hot columns of the training file.
        drop_columns: columns to leave out of the inputs, which `path` may lack.
        keep_columns: columns that are real inputs, though they seem to number the rows.
        group_column: the groups' column, which is left out, and which `path` may lack.
        text_column: the column that holds texts.
        targets: the kind of the training file's targets.
        missing: whether an empty cell becomes a NaN.

    Returns:
        Inputs in the form of `load_data(like).x`: an array of shape (points, ...), a dict of
        several, `Images` or `Texts`.

    Raises:
        InputError: with the cause, if the file cannot be read, is ambiguous or empty, holds a NaN,
            or has points of another shape than `like`.
    """
    given: dict[str, Any] = {
        "categorical": categorical,
        "drop_columns": drop_columns,
        "keep_columns": keep_columns,
        "label_column": label_column,
        "group_column": group_column,
        "text_column": text_column,
    }
    options = Reading(encoding=encoding, header=header, targets=targets, missing=missing, **given)
    return read_unlabelled(path, options, like)


def read_unlabelled(
    path: str | Path,
    options: DataOptions,
    like: str | Path | None = None,
    file: DataFile | None = None,
) -> Any:
    """`load_unlabelled` with its options in one value. `file` saves reading `like` again."""
    path, like, options = existing(path), existing(like) if like else None, Reading.of(options)
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty")
    if like:
        training = kind_of(file.x) if file else kind_at(like, options)
        require_same_kind(str(path), kind_at(path, options), training)
    unlabelled = dataclasses.replace(options, targets="none", classes=(), group_column="")
    if raw := read_raw(path, unlabelled, TEST if like and path.samefile(like) else TRAIN):
        _LOG.info("Read %s from %s.", _described(_surveyed(raw["x"]), "unlabelled rows"), path)
        return raw["x"]
    if like:
        # Only the training file is searched for row numbers.
        options = dataclasses.replace(options, keep_columns=())
    file = (file or _read_training_file(like, options)) if like else None
    if is_table(path):
        column = functools.partial(_column, file) if file and like and is_table(like) else None
        x = read_unlabelled_table(path, options, recipe_of(file.x) if file else None, column)
    else:
        x = _unlabelled_arrays(path, options, like, file.x if file else None)
    if file:
        _require_same_shape(f"a point of {path}", x, file.x)
    elif not isinstance(x, dict):
        require_no_row_numbers(str(path), x, origin_of(x))
    _require_finite("x", path, x, options)
    _LOG.info("Read %s from %s.", _described(x, "unlabelled rows"), path)
    return x


def _read(
    path: Path,
    options: Reading,
    like: Recipe | None = None,
    *,
    logits: bool = False,
    split: str | None = None,
) -> dict[str, Any]:
    """A labelled file's arrays by their names. `like` is the training file's recipe.

    Of a folder of images or texts, only the `split` is read, if one is given.
    """
    if not logits and (raw := read_raw(path, options, split)):
        return raw
    if is_table(path):
        if options.targets == "none":
            raise InputError(
                f"{path} is a table: name its texts with --text_column, or give tokens as the "
                "array x of an npz file"
            )
        x, y, groups = read_labelled_table(path, options, like, logits=logits)
        return {"x": x, "y": y} | ({} if groups is None else {GROUPS: groups})
    arrays = idx.read_idx_folder(path) if is_idx_folder(path) else read_arrays(path, logits=logits)
    if options.group_column:
        for ending, groups in array_files.read_groups(path, arrays, options.group_column).items():
            arrays[GROUPS + ending] = groups
    return arrays


def _checked_file(
    path: str | Path,
    arrays: dict[str, Any],
    options: Reading,
    test_path: str | Path | None = None,
) -> DataFile:
    """The points in a file's `arrays`, with the test points of `test_path` if that is given."""
    if not (train := _checked_part(path, arrays, "", options)):
        raise InputError(f"{path} needs arrays x and y, and has {', '.join(arrays) or 'none'}")
    if not isinstance(x := train.x, dict | Raw):
        require_no_row_numbers(str(path), x, origin_of(x), train.groups)
    like = recipe_of(x)
    test = _checked_part(path, arrays, "_test", options, like)
    if test_path:
        others = _read(existing(test_path), options, like, split=TEST)
        ending = "_test" if others.keys() & {"x_test", "y_test"} else ""
        if not (test := _checked_part(test_path, others, ending, options, like)):
            raise InputError(f"{test_path} needs arrays x and y")
    if test:
        require_same_kind(str(test_path or path), kind_of(test.x), kind_of(x))
        if not isinstance(x, Raw):
            _require_same_shape("a test point", test.x, x)
        _require_same_shape("a test target", test.y, train.y, "target")
    for where, rows, part in (path, "rows", train), (test_path or path, "test rows", test):
        if part:
            facts = [describe_targets(part.y, options.targets)]
            facts += [] if part.groups is None else [describe_groups(part.groups)]
            _LOG.info("Read %s from %s. %s", _described(part.x, rows), where, ". ".join(facts))
    return train._replace(x_test=test.x, y_test=test.y, groups_test=test.groups) if test else train


def _checked_part(
    path: str | Path,
    arrays: dict[str, Any],
    ending: str,
    options: Reading,
    like: Recipe | None = None,
) -> DataFile | None:
    """The checked arrays `x{ending}` and `y{ending}` with any groups, or None if absent."""
    names = f"x{ending}", f"y{ending}"
    if options.targets == "none" and names[0] in arrays:
        arrays = arrays | {names[1]: np.zeros(len(jax.tree.leaves(arrays[names[0]])[0]))}
    if not (present := arrays.keys() & names):
        return None
    if len(present) < 2:
        raise InputError(f"{path} needs both {' and '.join(names)}, and has {', '.join(arrays)}")
    kind = "classes" if options.classes else options.targets
    y = as_targets(f"{names[1]} in {path}", arrays[names[1]], kind)
    if options.classes:
        labels.encode_labels(y, labels.find_classes([], None, options.classes))
    elif not (isinstance(arrays[names[0]], Raw) and arrays[names[0]].classes):
        labels.require_real_classes(str(path), y)
    if isinstance(x := arrays[names[0]], Raw):
        points = len(_surveyed(x))
    else:
        x = _with_column_options(path, x, options, like)
        if (points := _count_points(names[0], path, x)) != len(y):
            raise InputError(
                f"{names[0]} in {path} has {points:,} points for its {len(y):,} labels"
            )
        _require_finite(names[0], path, x, options)
    if not options.group_column:
        return DataFile(x, y)
    wanted, groups = options.group_column + ending, arrays.get(GROUPS + ending)
    if groups is None and (origin := origin_of(x)) and origin.cells is not None:
        groups = origin.cells.get(origin.recipe.group)
    if groups is None:
        listed = ", ".join(name for name in arrays if name.islower())
        raise InputError(f"{path} has no array {wanted!r} for --group_column: it has {listed}")
    return DataFile(x, y, groups=as_groups(f"{wanted!r} in {path}", groups, points))


def _surveyed(x: Raw) -> Raw:
    """Reads every point once, so that a broken image is named before any long work."""
    x.facts()
    return x


def _is_position(name: str) -> bool:
    return name.strip().removeprefix("-").isdecimal()


def _changes_columns(options: Reading) -> bool:
    return bool(options.categorical or options.drop_columns or _is_position(options.group_column))


def _with_column_options(
    path: str | Path, x: Any, options: Reading, like: Recipe | None = None
) -> Any:
    """Applies the training file's recipe, or else the column options, to a matrix."""
    changes = _changes_columns(options)
    if origin_of(x) or not (changes or options.keep_columns):
        return x
    if not _is_position(options.group_column):
        options = dataclasses.replace(options, group_column="")
    if isinstance(x, dict):
        raise InputError(f"{path} has several inputs, and so no columns")
    if x.ndim != 2:
        raise InputError(f"the inputs in {path} have shape {x.shape}, and so no columns")
    recipe = like or Recipe.of(path, x.shape[1], options)
    if not changes:
        return TableArray.of(x, Origin(str(path), recipe))
    table = recipe.by_position(path, pd.DataFrame(x))
    return (like or recipe.fitted(path, table)).encode(path, table)


def _read_training_file(path: Path, options: Reading) -> DataFile:
    """As much of it as a second file must match. Of plain arrays, that is their shape and dtype."""
    if is_table(path):
        return DataFile(*read_labelled_table(path, options, quiet=True)[:2])
    if is_idx_folder(path):
        images = idx.find_idx_files(path).get("x")
        x = images and outline_of((*idx.read_idx(images, outline=True).shape, 1), np.float32)
    else:
        outline = not _changes_columns(options)
        x = read_arrays(path, ["x"], outline=outline).get("x")
    if x is None:
        raise InputError(f"{path} has no training inputs x")
    return DataFile(_with_column_options(path, x, options), np.empty(0))


def _column(file: DataFile, name: str) -> pd.Series:
    """A column of the table that `file` was read from."""
    origin = file.x.origin
    if name in (labels := origin.recipe.labels):
        return pd.Series(file.y.reshape(len(file.y), -1)[:, labels.index(name)])
    return pd.Series(origin.column(file.x, name))


def _unlabelled_arrays(path: Path, options: Reading, like: Path | None, training: Any) -> Any:
    """The inputs in a file of arrays, in the form of the `training` inputs of the file `like`."""
    x = array_files.read_unlabelled_arrays(path, like)
    _count_points("x", path, x)
    if like and is_idx_folder(like) and not isinstance(x, dict):
        return idx.as_idx_images(path, x)
    if is_idx_folder(path, INPUTS) and not isinstance(training, dict):
        x = idx.as_training_array(x, training) if like else idx.as_images(x)
    x = _with_column_options(path, x, options, recipe_of(training))
    if like and is_table(like) and not isinstance(x, dict):
        with np.errstate(over="ignore"):
            return x.astype(np.float32, copy=False)
    return x


def _parts(name: str, path: str | Path, x: Any) -> dict[str, np.ndarray]:
    """Each array of the inputs, by what error messages call it."""
    if isinstance(x, dict):
        return {f"{name}/{key} in {path}": part for key, part in x.items()}
    return {f"{name} in {path}": x}


def _count_points(name: str, path: str | Path, x: Any) -> int:
    """The number of points. Refuses inputs that are not numbers of shape (points, ...)."""
    parts, least_axes = _parts(name, path, x), 1 if isinstance(x, dict) else 2
    for what, part in parts.items():
        if not part.size:
            raise InputError(f"{what} is empty: it has shape {part.shape}")
        if part.ndim < least_axes or not np.can_cast(part.dtype, np.float64):
            raise InputError(
                f"{what} must be numbers of shape (points, ...), "
                f"not {part.dtype} of shape {part.shape}"
            )
    if len(counts := {len(part) for part in parts.values()}) > 1:
        raise InputError(f"the inputs in {path} must have as many points each: {sorted(counts)}")
    return counts.pop()


def _require_finite(name: str, path: str | Path, x: Any, options: Reading) -> None:
    for what, part in _parts(name, path, x).items():
        require_finite(what, Inputs(np.asarray(part), part.dtype, missing=options.missing))


def _point_shape(x: Any) -> Any:
    return jax.tree.map(lambda part: part.shape[1:], x)


def _require_same_shape(what: str, x: Any, training: Any, kind: str = "point") -> None:
    if (own := _point_shape(x)) != (wanted := _point_shape(training)):
        raise InputError(f"a training {kind} has shape {wanted}, but {what} {own}")


def _described(x: Any, rows: str) -> str:
    if isinstance(x, Raw):
        return f"{len(x):,} {rows.replace('rows', x.kind)}"
    is_matrix = getattr(x, "ndim", 0) == 2
    form = f"{x.shape[1]:,} input columns" if is_matrix else f"shape {_point_shape(x)}"
    return f"{len(jax.tree.leaves(x)[0]):,} {rows} of {form}"
