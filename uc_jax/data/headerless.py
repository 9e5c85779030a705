"""Finds which columns an unlabelled table has, when it has no header to say so.

It may have all of the training table's columns, or lack the labels, the dropped columns or both.
Its width decides, and its values are checked wherever another reading would fit that width too.
"""

import dataclasses
import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.formats import columns, layouts, tables
from uc_jax.data.options import DataOptions, Reading
from uc_jax.data.recipe import Recipe, names_of_width

_LOG = logging.getLogger(__name__)
_WHOLE = r"\s*-?\d+\s*"
_NO_LABEL = {"?", "-1", "na", "nan"}
# From this many rows on, an ordinary input seldom has a different whole number in each.
_LEAST_ROWS_FOR_IDS = 20

# Gives a column of the training table by its name.
Column = Callable[[str], pd.Series]


def read_by_position(
    path: Path, options: Reading, like: Recipe | None, training: Column | None
) -> tuple[pd.DataFrame, Recipe]:
    """The table under the column names of `like`, and the recipe of its own columns."""
    layout = None
    if tables.has_types(path):
        table = tables.read_typed(path, options)
        filled = width = table.shape[1]
    else:
        # A row that holds just a category looks like a title.
        titled = not (like and len(like.inputs) == 1 and like.categorical)
        find = functools.partial(layouts.of_any_width, titled=titled)
        layout = tables.find_layout(path, options, find)
        filled, width = len(layout.names), layout.width
        table = pd.DataFrame([row + [""] * (width - len(row)) for row in layout.first])
    if like:
        own = like if training else _with_label_column(path, like, options)
        choices = [own.without(gone) for gone in ([], own.labels, own.dropped, own.ignored)]
        names = names_of_width(path, choices, filled, width)
    else:
        own = _own_recipe(path, table, filled, options)
        names = list(own.names)
    if layout:
        text = own.ignored + own.categorical
        table = tables.read_rows(path, options, layout._replace(names=names), text, ragged=True)
    table = table.set_axis(names + [""] * (table.shape[1] - len(names)), axis=1)
    table = columns.without_row_names(path, table)
    if own.label in names:
        if options.targets in ("classes", "labels"):
            _require_labels(path, table, str(own.label), training)
        _LOG.info("Took column %d of %s for labels, and left it out.", names.index(own.label), path)
    elif training and len(own.dropped) == len(own.labels) == 1 and names != own.inputs:
        _require_no_labels(path, table, own, training)
    return table, own


def _label_position(path: Path, width: int, options: DataOptions) -> int | None:
    """Where the labels are among `width` columns, or None if the options give no position."""
    if not re.fullmatch(_WHOLE, options.label_column):
        return None
    names, wanted = list(map(str, range(width))), [options.label_column]
    return int(columns.find_columns(path, names, "label_column", wanted, by_name=False)[0])


def _with_label_column(path: Path, matrix: Recipe, options: DataOptions) -> Recipe:
    """A matrix's columns, with one for the labels where a table would have them."""
    if (place := _label_position(path, len(matrix.names) + 1, options)) is None:
        return matrix
    names = (*matrix.names[:place], "label", *matrix.names[place:])
    return dataclasses.replace(matrix, names=names, label="label")


def _own_recipe(path: Path, first: pd.DataFrame, filled: int, options: DataOptions) -> Recipe:
    """With no training file, the table has labels only if the options give their position."""
    width = filled
    if first.shape[1] > filled and options.label_column.strip() in ("-1", str(filled)):
        if options.label_column.strip() == "-1" and not _fraction(first[filled - 1]):
            raise InputError(
                f"the rows of {path} end in an empty cell, so the labels may be column "
                f"{filled - 1} or {filled}: give --label_column that position"
            )
        width += 1
    place = _label_position(path, width, options)
    return Recipe.of(path, width, options, *([] if place is None else [str(place)]))


def _require_labels(path: Path, table: pd.DataFrame, label: str, training: Column | None) -> None:
    """Refuses values in the labels' column that can be no labels: an extra column shifted them."""
    example = _fraction(table[label])
    if not example and training and len(found := _values(table[label])) > 2:
        known = _values(training(label))
        numbers = sorted(x for x in found - known if re.fullmatch(_WHOLE, x))
        example = numbers[0] if len(numbers) > len(known) else None
    if example:
        raise InputError(
            f"{path} has {example!r} in column {list(table).index(label)}, where the labels would "
            "be: remove any column that the training file lacks, or mend --label_column"
        )


def _require_no_labels(path: Path, table: pd.DataFrame, own: Recipe, training: Column) -> None:
    """Refuses a table with one column fewer that seems to lack the dropped one, not the labels."""
    label, dropped = str(own.label), own.dropped[0]
    place = own.without([dropped]).index(label)
    if (name := table.columns[place]) == dropped:
        return
    labels = _values(training(label)) | _NO_LABEL
    if not _values(table[name]) <= labels:
        return
    # An input may take the labels' values too, and then the IDs settle it.
    is_alike = _values(training(name)) <= labels
    if columns.are_row_names(table[dropped]) and (is_alike or len(table) >= _LEAST_ROWS_FOR_IDS):
        otherwise = own.without([dropped])[list(table).index(dropped)]
        if not columns.are_row_names(training(otherwise)):
            return
    raise InputError(
        f"{path} has a column fewer than the training file, and may lack the labels or the dropped "
        f"column {dropped}: its column {place} looks like labels. Give it both columns, or neither"
    )


def _values(column: pd.Series) -> set[str]:
    """The different values in a column, spelt in one way."""
    cells = (str(cell).strip() for cell in column.dropna().unique())
    return set(columns.category_keys(filter(None, cells)))


def _fraction(column: pd.Series) -> str | None:
    """A value that is a number but not a whole one, and so can be no label."""
    cells = pd.Series(sorted(_values(column)), dtype=object)
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    return next(iter(cells[numbers % 1 > 0]), None)
