"""Finds the training file's input columns in a table that may lack the labels."""

import dataclasses
import functools
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.formats import columns, layouts, tables
from uc_jax.data.options import DataOptions
from uc_jax.data.recipe import Recipe, fitting, origin_of

_LOG = logging.getLogger(__name__)
_WHOLE = r"\s*-?\d+\s*"
_NO_LABEL = {"?", "-1", "na", "nan"}
# From so many rows on, an ordinary input seldom has a different whole number in each.
_TELLING_ROWS = 20


class TrainingFile(NamedTuple):
    """The file that another must match.

    Attributes:
        path: where it is.
        x: its inputs, or an array that only has their shape and dtype.
        y: its labels, if it is a table.
        recipe: how its columns became `x`, if it has any.
    """

    path: Path
    x: Any
    y: np.ndarray | None
    recipe: Recipe | None

    def values(self, name: str) -> pd.Series:
        """One of a table's columns."""
        origin = origin_of(self.x)
        if not origin or name == origin.recipe.label:
            return pd.Series(self.y)
        if origin.cells is not None and name in origin.cells:
            return origin.cells[name]
        return pd.Series(self.x[:, origin.recipe.numeric.index(name)])


def table_inputs(path: Path, options: DataOptions, training: TrainingFile | None) -> np.ndarray:
    """A table's inputs in float32, with the columns of `training` if that has any."""
    known = training.recipe if training else None
    if options.header:
        table, own = _by_name(path, options, known)
    else:
        table, own = _by_position(path, options, training if known else None)
    own.warn_of_others(path, table)
    recipe = known or own.fitted(path, table)
    x = recipe.encode(path, table)
    numeric = x[:, : len(recipe.numeric)]
    # Among a few rows of zeros and ones, an ordinary row may equal the sums.
    if columns.ends_in_sums(numeric) and (abs(numeric[-1]) > abs(numeric[:-1]).max(axis=0)).any():
        raise InputError(f"the last row of {path} holds the sums of the others: remove it")
    return x


def _by_name(path: Path, options: DataOptions, known: Recipe | None) -> tuple[pd.DataFrame, Recipe]:
    label = columns.column_key(options.label_column)
    # A matrix's options are positions, which name nothing here.
    has_names = not known or known.named
    categorical, dropped = (
        [columns.column_key(name) for name in names if has_names]
        for names in (options.categorical, options.drop_columns)
    )

    def find(lines: list[str]) -> layouts.Layout:
        if known and has_names:
            return layouts.with_columns(path, lines, known.inputs)
        return layouts.with_any_header(path, lines, [label, *categorical, *dropped])

    if tables.is_parquet(path):
        table = tables.read_parquet(path, options, index=True)
        index = list(table.attrs["index"])
    else:
        index, layout = [], tables.find_layout(path, options, find)
        others = set(layout.names) - set(known.inputs) if known and has_names else ()
        text = [label, *categorical, *dropped, *others]
        table = tables.read_rows(path, options, layout, text, ragged=True)
    table = columns.without_row_names(path, table)
    if known and has_names:
        return table, known
    if known:
        return known.by_position(path, table.drop(columns=[label, *index], errors="ignore")), known
    for name in sorted(set(dropped) - set(table)):
        _LOG.warning("%s has no column %r to leave out.", path, name)
    present = dataclasses.replace(options, drop_columns=tuple(x for x in dropped if x in table))
    return table, Recipe.of(path, table.columns, tables.without_index(table, present), label)


def _by_position(
    path: Path, options: DataOptions, training: TrainingFile | None
) -> tuple[pd.DataFrame, Recipe]:
    known = training.recipe if training else None
    # A matrix has no column of labels.
    training = training if known and known.label else None
    layout = None
    if tables.is_parquet(path):
        table = tables.read_parquet(path, options)
        filled = width = table.shape[1]
    else:
        # A row that holds just a category looks like a title.
        titled = not (known and len(known.inputs) == 1 and known.categorical)
        find = functools.partial(layouts.of_any_width, titled=titled)
        layout = tables.find_layout(path, options, find)
        filled, width = len(layout.names), layout.width
        table = pd.DataFrame([row + [""] * (width - len(row)) for row in layout.first])
    if known:
        own = known if training else _with_labels(path, known, options)
        choices = [own.without(gone) for gone in ([], [own.label], own.dropped, own.ignored)]
        names = fitting(path, choices, filled, width)
    else:
        own = _alone(path, table, filled, options)
        names = list(own.names)
    if layout:
        text = own.ignored + own.categorical
        table = tables.read_rows(path, options, layout._replace(names=names), text, ragged=True)
    table = table.set_axis(names + [""] * (table.shape[1] - len(names)), axis=1)
    table = columns.without_row_names(path, table)
    if own.label in names:
        _require_labels(path, table, str(own.label), training)
        _LOG.info("Took column %d of %s for labels, and left it out.", names.index(own.label), path)
    elif training and len(own.dropped) == 1 and names != own.inputs:
        _require_no_labels(path, table, own, training)
    return table, own


def _label_position(path: Path, width: int, options: DataOptions) -> int | None:
    """Where the labels are among `width` columns, or None if the options give no position."""
    if not re.fullmatch(_WHOLE, options.label_column):
        return None
    names = [str(position) for position in range(width)]
    return int(
        columns.find_columns(path, names, "label_column", [options.label_column], by_name=False)[0]
    )


def _with_labels(path: Path, matrix: Recipe, options: DataOptions) -> Recipe:
    """A matrix's columns, with one for the labels where a table would have them."""
    if (place := _label_position(path, len(matrix.names) + 1, options)) is None:
        return matrix
    names = (*matrix.names[:place], "label", *matrix.names[place:])
    return dataclasses.replace(matrix, names=names, label="label")


def _alone(path: Path, first: pd.DataFrame, filled: int, options: DataOptions) -> Recipe:
    """With no training file to count against, a position in the options says there are labels."""
    width = filled
    if first.shape[1] > filled and options.label_column.strip() in ("-1", str(filled)):
        if options.label_column.strip() == "-1" and not _fraction(first[filled - 1]):
            raise InputError(
                f"the rows of {path} end in an empty cell, so the labels may be column "
                f"{filled - 1} or {filled}: give --label_column that position"
            )
        width += 1
    place = _label_position(path, width, options)
    return Recipe.of(path, width, options, None if place is None else str(place))


def _require_labels(
    path: Path, table: pd.DataFrame, label: str, training: TrainingFile | None
) -> None:
    """Refuses inputs in the labels' place, where a column too many would have pushed them."""
    example = _fraction(table[label])
    if not example and training and len(found := _values(table[label])) > 2:
        known = _values(training.values(label))
        numbers = sorted(x for x in found - known if re.fullmatch(_WHOLE, x))
        example = numbers[0] if len(numbers) > len(known) else None
    if example:
        raise InputError(
            f"{path} has {example!r} in column {list(table).index(label)}, where the labels would "
            "be: remove any column that the training file lacks, or mend --label_column"
        )


def _require_no_labels(
    path: Path, table: pd.DataFrame, own: Recipe, training: TrainingFile
) -> None:
    """A table with a column fewer may lack the dropped column, and have labels after all."""
    label, dropped = str(own.label), own.dropped[0]
    place = own.without([dropped]).index(label)
    if (name := table.columns[place]) == dropped:
        return
    labels = _values(training.values(label)) | _NO_LABEL
    if not _values(table[name]) <= labels:
        return
    # An input may take the labels' values too, and then the IDs settle it.
    is_alike = _values(training.values(name)) <= labels
    if columns.are_row_names(table[dropped]) and (is_alike or len(table) >= _TELLING_ROWS):
        rival = own.without([dropped])[list(table).index(dropped)]
        if not columns.are_row_names(training.values(rival)):
            return
    raise InputError(
        f"{path} has a column fewer than the training file, and may lack the labels or the dropped "
        f"column {dropped}: its column {place} looks like labels. Give it both columns, or neither"
    )


def _values(column: Any) -> set[str]:
    """The different values in a column, spelt in one way."""
    cells = (str(cell).strip() for cell in column.dropna().unique())
    return set(columns.category_keys(filter(None, cells)))


def _fraction(column: Any) -> str | None:
    """A value that is a number but not a whole one, and so can be no label."""
    cells = pd.Series(sorted(_values(column)), dtype=object)
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    return next(iter(cells[numbers % 1 > 0]), None)
