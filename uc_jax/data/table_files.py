"""Reads a table's inputs: by its own recipe, or by that of the training table."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data import headerless
from uc_jax.data.formats import columns, layouts, tables
from uc_jax.data.options import DataOptions, Reading
from uc_jax.data.prediction_columns import numeric_columns, prediction_recipe
from uc_jax.data.recipe import Recipe, TableArray, names_of_width
from uc_jax.data.scores import score_recipe
from uc_jax.data.targets import as_targets
from uc_jax.data.units import as_groups

_LOG = logging.getLogger(__name__)


def read_labelled_table(
    path: Path,
    options: DataOptions,
    like: Recipe | None = None,
    *,
    quiet: bool = False,
    logits: bool = False,
) -> tuple[TableArray, np.ndarray, np.ndarray | None]:
    """Reads a table that has a column of labels, or columns of numeric targets.

    Args:
        path: a text or Parquet table.
        options: how it is read, and what becomes of its columns.
        like: the training file's recipe, if this is a test file.
        quiet: whether to say nothing of the columns that are left out or empty.
        logits: whether the inputs are a model's outputs, one column for each class or value.

    Returns:
        The inputs, the targets, and the groups or None. Classes are as they are stored.
    """
    reading = Reading.of(options)
    # The options name the training file's columns. Only a headerless table must have the same.
    if like and (like.named or like.label is None):
        reading = dataclasses.replace(reading, categorical=(), drop_columns=(), keep_columns=())

    def numeric(names: list[str]) -> list[str]:
        own = _labelled_recipe(path, names, reading)
        are_numbers = reading.targets != "classes" and not reading.classes
        return (like if like and like.named else own).numeric + own.labels * are_numbers

    find = functools.partial(layouts.without_header, path)
    if reading.header:
        find = functools.partial(layouts.with_header, path, label_column=reading.label_column)
    table = tables.read_table(path, reading, find, numeric)
    table = columns.without_row_names(path, table, quiet=quiet)
    own = _labelled_recipe(path, list(table.columns), tables.without_index(table, reading))
    label = str(own.label)
    columns.require_distinct_names(path, table.loc[:, table.columns.isin([*own.labels, own.group])])
    targets, table = table[own.labels], table.drop(columns=own.labels)
    columns.require_full(path, targets, are_inputs=False)
    if reading.header and not label.isdigit():
        columns.refuse_a_header_of_data(path, table, targets[label].to_numpy(), label)
    if reading.targets != "classes" and not reading.classes:
        y = as_targets(str(path), targets, reading.targets, from_table=True)
    elif own.more_labels:
        y = as_targets(str(path), targets, None, from_table=True)
    else:
        y = targets[label].to_numpy()
    groups = None
    if own.group:
        groups = as_groups(f"{own.group!r} in {path}", table[own.group], len(y), from_table=True)
    if like is None:
        if logits and own.named:
            own = _recipe_of_outputs(str(path), own, table, y, reading)
        like = own.fitted(path, table)
    elif like.named or like.label is None:
        table = _matched(path, table, like, [own.group])
    else:
        names_of_width(path, [list(like.names)], len(own.names))
    x = like.encode(path, table)
    if logits and reading.targets == "values" and x.origin and not like.categories:
        # In float32, large predictions could round toward their targets.
        x = TableArray.of(columns.as_numbers(path, table[like.numeric]).to_numpy(float), x.origin)
    numbers = np.asarray(x)[:, : len(like.numeric)]
    if not reading.classes:
        _refuse_a_footer(path, table[like.inputs], numbers, y)
    for index in () if quiet or not like.missing else np.flatnonzero(np.isnan(numbers).all(axis=0)):
        _LOG.warning("The column %r of %s has no value in any row.", like.numeric[index], path)
    return x, y, groups


def read_unlabelled_table(
    path: Path, options: Reading, like: Recipe | None, training: headerless.Column | None
) -> TableArray:
    """Reads a table that may lack the labels.

    Args:
        path: a text or Parquet table.
        options: those of the training file.
        like: the training file's recipe, or None to read this table alone.
        training: gives a column of the training file by its name, if that file is a table.

    Returns:
        The inputs.
    """
    if options.header:
        table, own = _read_by_name(path, options, like)
    else:
        table, own = headerless.read_by_position(path, options, like, training)
    recipe = like or own.fitted(path, table)
    x = recipe.encode(path, table)
    numeric = x[:, : len(recipe.numeric)]
    # Among a few rows of zeros and ones, an ordinary row may equal the sums.
    if columns.ends_in_sums(numeric) and (abs(numeric[-1]) > abs(numeric[:-1]).max(axis=0)).any():
        raise InputError(f"the last row of {path} holds the sums of the others: remove it")
    return x


def _recipe_of_outputs(
    where: str, own: Recipe, table: pd.DataFrame, y: np.ndarray, reading: Reading
) -> Recipe:
    """Drops all but a model's outputs. While the kind of targets is open, it drops only text."""
    if reading.targets == "classes":
        return score_recipe(where, own, table, y, reading.classes or None)
    if reading.targets:
        return prediction_recipe(where, own, table, y, own.labels)
    text = own.without([*own.ignored, *numeric_columns(table)])
    return dataclasses.replace(own, categories={}, dropped=(*own.dropped, *text))


def _refuse_a_footer(path: Path, inputs: pd.DataFrame, numbers: np.ndarray, y: np.ndarray) -> None:
    """Refuses a last row with a label of its own, if it holds sums or has no input at all."""
    if (y == y[-1]).reshape(len(y), -1).all(axis=1).sum() > 1:
        return
    row, is_blank = f"the last row of {path}, {str(y[-1])!r},", inputs.iloc[-1].isna().all()
    # Only the targets may have been added up.
    if columns.ends_in_sums(np.c_[y] if is_blank and y.dtype.kind == "f" else numbers):
        raise InputError(f"{row} holds the sums of the others: remove it")
    if is_blank and (y.dtype.kind == "O" or inputs.shape[1] > 2):
        raise InputError(f"{row} has no inputs, and is taken for a note or a summary: remove it")


def _labelled_recipe(path: Path, names: Sequence[str], options: DataOptions) -> Recipe:
    wanted = columns.label_names(options.label_column, names)
    labels = columns.find_columns(path, names, "label_column", wanted, by_name=options.header)
    if len(set(labels)) < len(labels):
        raise InputError(f"--label_column names a column twice: {options.label_column}")
    return Recipe.of(path, names if options.header else len(names), options, *labels)


def _read_by_name(path: Path, options: Reading, like: Recipe | None) -> tuple[pd.DataFrame, Recipe]:
    """A table with a header and perhaps no labels, and the recipe that names its columns."""
    given = options.label_column
    labels = [columns.column_key(x) for x in dict.fromkeys([given, *columns.label_names(given)])]
    group = [columns.column_key(options.group_column)] if options.group_column else []
    # Beside a training matrix the options are positions, which name nothing here.
    listed = () if like else (*options.categorical, *options.drop_columns)
    text = [*labels, *group, *map(columns.column_key, listed)]

    def numeric(names: list[str]) -> list[str]:
        return like.numeric if like and like.named else [x for x in names if x not in text]

    find = functools.partial(layouts.with_any_header, path, likely=text)
    if like and like.named:
        find = functools.partial(layouts.with_columns, path, wanted=like.inputs)
    table = tables.read_table(path, options, find, numeric, ragged=True)
    table = columns.without_row_names(path, table)
    if like:
        return _matched(path, table, like, [*labels, *group]), like
    dropped = [columns.column_key(name) for name in options.drop_columns]
    for name in sorted(set(dropped) - set(table)):
        _LOG.warning("%s has no column %r to leave out.", path, name)
    present = tuple(name for name in (*dropped, *group) if name in table and name not in labels)
    options = dataclasses.replace(options, drop_columns=present, group_column="")
    return table, Recipe.of(path, table.columns, tables.without_index(table, options), *labels)


def _matched(
    path: Path, table: pd.DataFrame, like: Recipe, no_inputs: Sequence[str | None]
) -> pd.DataFrame:
    """A second table under the names that the training file's recipe uses."""
    if not like.named:
        others = [*no_inputs, *table.attrs.get("index", ())]
        return like.by_position(path, table.drop(columns=others, errors="ignore"))
    for name in table.columns.difference(like.names):
        _LOG.warning("Left out %r of %s, which the training file does not have.", name, path)
    return table
