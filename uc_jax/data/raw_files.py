"""Reads images from a folder or from Parquet files, and texts from a table."""

import dataclasses
import json
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.array_files import GROUPS, INPUTS, is_idx_folder
from uc_jax.data.formats import columns, folders, idx, tables, text_tables
from uc_jax.data.formats.arrays import check_bytes, reading
from uc_jax.data.formats.columns import column_key
from uc_jax.data.formats.folders import TEST, TRAIN, VALIDATION, Parts
from uc_jax.data.formats.pictures import is_image_name
from uc_jax.data.options import Reading
from uc_jax.data.raw import NUMBERS, Images, Raw, StoredImage, Texts
from uc_jax.data.spool import Spool
from uc_jax.data.targets import as_targets

_LOG = logging.getLogger(__name__)
# The column that a folder of images has beside its classes.
_SUBFOLDER = "subfolder"
_ROWS_A_BATCH = 16

# A split's inputs and labels, with any groups, by their names in an npz file.
Arrays = dict[str, Any]


class _Unlabelled(InputError):
    """A split has no labels, as a competition's test set has none."""


class _Split(NamedTuple):
    place: Path
    read: Callable[[], Arrays]


def read_raw(path: Path, options: Reading, wanted: str | None = None) -> Arrays | None:
    """The images or texts at `path`, or None if it holds numbers.

    Args:
        path: a folder, a table or an image.
        options: how it is read.
        wanted: the one split to read as `x`, if it is there. Validation points stand in for a
            wanted test split that has no labels. By default, the training and the test points.
    """
    if not (splits := _splits(path, options)):
        if options.text_column:
            raise InputError(f"--text_column is for a table or JSON lines, and {path} is neither")
        return None
    order = (TEST, VALIDATION, TRAIN) if wanted == TEST else (TRAIN, TEST, VALIDATION)
    first, *others = (name for name in order if name in splits)
    has_fallback = first == TEST and VALIDATION in others
    if not (arrays := _if_labelled(splits[first]) if has_fallback else splits[first].read()):
        first, arrays = VALIDATION, splits[VALIDATION].read()
    if others and (wanted or first != TRAIN):
        _LOG.info("Took the %s split of %s.", first, path)
    if wanted or first == VALIDATION:
        return arrays
    if TEST in others:
        arrays |= {f"{name}_test": x for name, x in _if_labelled(splits[TEST]).items()}
    if VALIDATION in others:
        place = splits[VALIDATION].place
        advice = f" If they did not, give --test_data={place if place.is_dir() else path}."
        _LOG.warning(
            "Left out %s, since validation points often helped to choose the model.%s",
            place,
            "" if "x_test" in arrays or first == TEST else advice,
        )
    return arrays


def kind_at(path: Path, options: Reading) -> str:
    """Whether `path` holds "images", "texts" or "numbers". None of them is read."""
    if not _splits(path, options):
        return NUMBERS
    return Texts.kind if options.text_column else Images.kind


def _if_labelled(split: _Split) -> Arrays:
    try:
        return split.read()
    except _Unlabelled:
        _LOG.warning("Left out %s, which has no labels.", split.place)
        return {}


def _splits(path: Path, options: Reading) -> dict[str, _Split]:
    """The splits of images or texts that are at `path`."""

    def suits(table: Path) -> bool:
        is_parquet = tables.is_parquet(table)
        return bool(options.text_column or (is_parquet and _image_column(table, options)))

    shards: Mapping[str, list[Path]] = {TRAIN: [path]} if tables.is_table(path) else {}
    images: Mapping[str, tuple[Path, list[Parts]]] = {}
    if is_idx_folder(path, INPUTS) and not idx.find_idx_files(path):
        files = folders.files_in(path)
        stored = [x for x in files if tables.is_parquet(path.joinpath(*x))]
        # A data set's card may bring a picture, and a folder of images a table.
        shards = folders.shard_splits(path, [x for x in stored if suits(path.joinpath(*x))])
        if not (shards or options.text_column) and (found := folders.images_among(path, files)):
            images = folders.image_splits(path, found)
    elif is_image_name(path) and path.is_file() and not options.text_column:
        images = {TRAIN: (path.parent, [(path.name,)])}
    if images:
        return {k: _Split(x[0], partial(_image_folder, *x, options)) for k, x in images.items()}
    return {k: _Split(x[0], partial(_table, x, options)) for k, x in shards.items() if suits(x[0])}


def _image_folder(folder: Path, images: list[Parts], options: Reading) -> Arrays:
    if options.categorical or options.drop_columns:
        raise InputError(f"{folder} holds images, and so no columns to encode or drop")
    if options.targets == "none":
        x = Images((folder.joinpath(*parts) for parts in images), str(folder))
        return {"x": x, "y": np.zeros(len(x), int)}
    try:
        images = folders.in_classes(folder, images)
    except InputError as error:
        raise (_Unlabelled(str(error)) if max(map(len, images)) == 1 else error) from None
    x = Images((folder.joinpath(*parts) for parts in images), str(folder))
    y, names = np.array([parts[0] for parts in images]), folders.subfolders(folder)
    if empty := sorted(set(names) - set(y.tolist())):
        _LOG.warning("These subfolders of %s hold no image: %s.", folder, ", ".join(empty))
    x.classes, x.empty_folders = tuple(names), frozenset(empty)
    # A class's subfolders are often its patients, or the videos that the frames came from.
    beside = pd.DataFrame({_SUBFOLDER: [parts[1] if len(parts) > 2 else None for parts in images]})
    return _with_groups({"x": x, "y": y}, beside, options)


def _table(paths: list[Path], options: Reading) -> Arrays:
    """One split, from a text table, JSON lines or Parquet files."""
    path, names = paths[0], dict[str, list[str]]()
    if options.categorical:
        raise InputError("--categorical has no meaning for texts or images, the only input")
    if tables.is_parquet(path):
        table, names = _parquet(paths, options)
    elif text_tables.is_json_name(path):
        table = tables.named(text_tables.read_json(path, options.encoding), options)
    else:
        column = options.text_column
        table = text_tables.read_cells(path, options.encoding, column, header=options.header)
    if table.empty:
        raise InputError(f"{path} has no rows of data")
    if options.text_column:
        (own,) = _found(path, table, "text_column", [options.text_column], options)
        x: Raw = _texts(path, table[own])
    else:
        own = column_key(_image_column(path, options))
        x = Images(table[own], str(path))
    labels, y = [], np.zeros(len(x), int)
    if options.targets != "none":
        wanted = columns.label_names(options.label_column, list(table))
        if own in (labels := _found(path, table, "label_column", wanted, options)):
            raise InputError(f"{own!r} in {path} cannot hold both the inputs and the labels")
        y, x.classes = _labels(path, table[labels], names, options)
    beside = text_tables.flattened(table.drop(columns=[own, *labels]))
    if options.group_column and not options.header:
        (group,) = _found(path, table, "group_column", [options.group_column], options)
        beside = beside.rename(columns={group: options.group_column})
    # A column that the file declares to hold classes is a category, and shows no groups.
    options = dataclasses.replace(options, keep_columns=(*options.keep_columns, *names))
    return _with_groups({"x": x, "y": y}, beside, options)


def _found(
    path: Path, table: pd.DataFrame, flag: str, wanted: list[str], options: Reading
) -> list[str]:
    found = columns.find_columns(path, list(table), flag, wanted, by_name=options.header)
    columns.require_distinct_names(path, table.loc[:, table.columns.isin(found)])
    return found


def _texts(path: Path, column: pd.Series) -> Texts:
    cells, empty = column.to_numpy(object, copy=True), column.isna().to_numpy()
    cells[empty] = ""
    for row, cell in enumerate(cells):
        if not isinstance(cell, str | int | float):
            raise InputError(f"{path} has {cell!r:.50} in data row {row + 1}, which is no text")
    texts = Texts(map(str, cells), str(path))
    if len(blank := np.flatnonzero([not text.strip() for text in texts])) == len(texts):
        raise InputError(f"the column {column.name!r} of {path} has no text in any row")
    if len(blank):
        message = "%s has empty texts, which are kept: %d, the first in data row %d."
        _LOG.warning(message, path, len(blank), blank[0] + 1)
    return texts


def _labels(
    path: Path, table: pd.DataFrame, names: Mapping[str, list[str]], options: Reading
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The targets, and the classes in order if the file names them."""
    known, cells = names.get(table.columns[0], []), table.iloc[:, 0]
    if rows := [row for row, x in enumerate(cells) if isinstance(x, list | dict | np.ndarray)]:
        raise InputError(
            f"{path} has {cells.iloc[rows[0]]!r:.50} for a label in data row {rows[0] + 1}: give "
            "each target a column of its own"
        )
    if cells.isna().all() or (known and (cells == -1).all()):
        raise _Unlabelled(f"{path} has no labels in its column {table.columns[0]!r}")
    columns.require_full(path, table.mask(table == -1) if known else table, are_inputs=False)
    kind = "classes" if options.classes else options.targets
    if table.shape[1] > 1 or kind not in ("classes", None):
        table = table.infer_objects()
        return as_targets(
            str(path), table, None if kind == "classes" else kind, from_table=True
        ), ()
    # --classes may list the numbers, and not the names.
    if not known or {*options.classes} == {*map(str, range(len(known)))} != {*known}:
        return cells.infer_objects().to_numpy(), ()
    if not cells.isin(range(len(known))).all():
        raise InputError(f"{path} has labels past the {len(known)} classes that it names")
    return np.array(known)[cells.to_numpy(int)], tuple(known)


def _with_groups(arrays: Arrays, beside: pd.DataFrame, options: Reading) -> Arrays:
    """Adds the groups, and leaves the other columns `beside` the inputs, for the guards."""
    x, beside = arrays["x"], beside.loc[:, ~beside.columns.duplicated()]
    if wanted := options.group_column:
        (own,) = columns.find_columns(x.where, list(beside), "group_column", [wanted], by_name=True)
        arrays[GROUPS] = beside[own].to_numpy()
    vouched = ["", *map(column_key, options.keep_columns)]
    x.cells = beside.drop(columns=vouched, errors="ignore").dropna(axis=1, how="all")
    return arrays


def _image_column(path: Path, options: Reading) -> str | None:
    """The column of a Parquet file that holds images, as the `datasets` package writes them."""
    from pyarrow import ArrowException, parquet, types

    with reading(path, "a Parquet file", ArrowException):
        fields = [x for x in parquet.read_schema(path) if types.is_struct(x.type)]
    found = [x.name for x in fields if x.type.get_field_index("bytes") >= 0]
    found = [x for x in found if column_key(x) not in map(column_key, options.drop_columns)]
    if len(found) > 1:
        raise InputError(f"{path} has images in {', '.join(found)}: --drop_columns all but one")
    return next(iter(found), None)


def _parquet(paths: list[Path], options: Reading) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """The plain columns and any images, and the names of each `ClassLabel` column's classes."""
    from pyarrow import ArrowException, parquet, types

    frames, spool, size, first = [], Spool(f"the images in {paths[0]}"), 0, None
    for path in paths:
        images = None if options.text_column else _image_column(path, options)
        with (
            reading(path, "a Parquet file", ArrowException),
            parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
        ):
            schema = file.schema_arrow
            form = schema.names, _class_names(schema.metadata or {})
            if form != (first := first or form):
                raise InputError(f"{path} has other columns or classes than {paths[0]}")
            used = {column_key(options.text_column), column_key(options.label_column)} - {images}
            plain = [x for x in schema if not types.is_nested(x.type) or column_key(x.name) in used]
            check_bytes(path, size := size + (0 if images else path.stat().st_size))
            frames.append(file.read([x.name for x in plain]).to_pandas(ignore_metadata=True))
            if images:
                batches = file.iter_batches(_ROWS_A_BATCH, columns=[images], use_threads=False)
                cells = (cell for batch in batches for cell in batch[0].to_pylist())
                stored = (_stored(path, row, cell, spool) for row, cell in enumerate(cells))
                frames[-1] = frames[-1].assign(**{images: np.fromiter(stored, object)})
    assert first
    return tables.named(pd.concat(frames, ignore_index=True), options), first[1]


def _stored(path: Path, row: int, cell: Any, spool: Spool) -> StoredImage | Path:
    """Copies an image to the `spool`, where it is read by row without the rest of its row group."""
    name, cell = f"the image in data row {row + 1} of {path}", cell or {}
    if cell.get("bytes"):
        name += f" ({cell['path']})" if cell.get("path") else ""
        return StoredImage(name, spool.read, spool.append(cell["bytes"]))
    if not cell.get("path"):
        raise InputError(f"{name} is missing: remove that row")
    return path.parent / cell["path"]


def _class_names(metadata: Mapping[bytes, bytes]) -> dict[str, list[str]]:
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    named = {k: x.get("names") for k, x in features.items() if isinstance(x, dict)}
    return {column_key(k): list(map(str, x)) for k, x in named.items() if isinstance(x, list)}
