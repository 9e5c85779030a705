"""Finds a table's columns by name or position, and checks and converts their cells."""

import logging
import re
import shlex
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.inputs import WHO_FILLS, marks_a_gap, parsed
from uc_jax.data.labels import clean_text

_LOG = logging.getLogger(__name__)
# A file, or the name of an argument.
Where = Path | str
_FILLING = f"{WHO_FILLS} (with load_data, give missing=True)"


def column_key(name: Any) -> str:
    """A name without its letter case, its extra spaces, or the # of `np.savetxt`."""
    words = unicodedata.normalize("NFC", str(name)).lower().split()
    return re.sub(r"^#\s*(?=.)", "", " ".join(words))


def is_saved_index(name: Any) -> bool:
    """Whether pandas gave this name to a frame's index, on reading it back from a file."""
    return bool(re.fullmatch(r"unnamed: 0(\.\d+)*", column_key(name)))


def find_columns(
    path: Where, names: Sequence[str], flag: str, wanted: Sequence[str], *, by_name: bool
) -> list[str]:
    """The names of the columns that a flag lists, by their names or by their positions."""
    named, found = list(filter(None, names)), []
    for given in wanted:
        if by_name:
            if column_key(given) not in named:
                listed = ", ".join(map(repr, named[:30]))
                raise InputError(f"{path} has no column {given!r} for --{flag}: it has {listed}")
            found.append(column_key(given))
        elif re.fullmatch(r"-?\d+", given.strip()) and -len(named) <= int(given) < len(named):
            found.append(named[int(given)])
        else:
            raise InputError(
                f"{path} has no column names, so --{flag} takes a position from 0 to "
                f"{len(named) - 1}, or -1 for the last, not {given!r}"
            )
    return found


def label_names(given: str, names: Sequence[str] = ()) -> list[str]:
    """The columns that --label_column lists. A comma may also be part of one of the `names`."""
    return [given] if column_key(given) in names else given.split(",")


def as_numbers(path: Where, table: pd.DataFrame, *, missing: bool = False) -> pd.DataFrame:
    """The table with any text or objects as numbers. With `missing`, a gap such as NA is a NaN."""
    given = table
    table, words, gaps = table.copy(deep=False), dict[str, str](), dict[str, str]()
    for name in [name for name, dtype in table.dtypes.items() if dtype.kind not in "biuf"]:
        cells = table[name].to_numpy(object)
        table[name] = parsed(cells)
        failed = np.flatnonzero(table[name].isna() & pd.notna(cells))
        is_gap = marks_a_gap(cells[failed])
        for found, rows in (words, failed[~is_gap]), (gaps, failed[is_gap]):
            if rows.size:
                found[name] = f"{str(cells[rows[0]])[:100]!r} in data row {rows[0] + 1}, {name!r}"
    if words:
        more = f". The columns with text are {','.join(list(words)[:50])}" * (len(words) > 1)
        if prose := next((name for name in words if _is_prose(given[name])), None):
            more += f". To give a model the texts, use --text_column={shlex.quote(prose)}"
        raise InputError(
            f"{path} has {next(iter(words.values()))}: not a number. Mend it, or list the column "
            f"in --categorical or --drop_columns{more}"
        )
    if gaps and not missing:
        raise InputError(f"{path} has {next(iter(gaps.values()))}: not a number, and {_FILLING}")
    if not missing:
        require_full(path, table)
    return table


def _is_prose(column: pd.Series) -> bool:
    """Whether the cells are mostly different, and of several words or many letters."""
    cells = column.dropna().astype(str)[:1000]
    is_long = (cells.str.count(r"\s+") >= 2) | (cells.str.len() > 50)
    return bool(is_long.mean() > 0.5 and 2 * cells.nunique() > len(cells))


def require_distinct_names(path: Where, table: pd.DataFrame) -> None:
    if table.columns.has_duplicates:
        raise InputError(f"{path} has two columns {table.columns[table.columns.duplicated()][0]!r}")


def require_full(path: Where, table: pd.DataFrame, *, are_inputs: bool = True) -> None:
    if (empty := table.isna().to_numpy()).any():
        row, column = np.argwhere(empty)[0]
        raise InputError(
            f"{path} has an empty cell in data row {row + 1}, {table.columns[column]!r}: "
            + (_FILLING if are_inputs else "a missing label is never filled, so remove that row")
        )


def without_row_names(path: Path, table: pd.DataFrame, *, quiet: bool = False) -> pd.DataFrame:
    """Drops a saved index, and columns with neither a name nor a value."""
    kept = []
    for index, name in enumerate(table.columns):
        column = table.iloc[:, index]
        if name and not is_saved_index(name):
            kept.append(index)
        elif name or (index == 0 and are_row_names(column)):
            level = logging.DEBUG if quiet else logging.WARNING
            _LOG.log(level, "Left out column %d of %s, which only names the rows.", index + 1, path)
        elif column.notna().any():
            raise InputError(f"column {index + 1} of {path} has values but no name in the header")
    return table.iloc[:, kept]


def are_row_names(column: pd.Series) -> bool:
    """Whether every cell is filled and different, and none is a fraction."""
    fractions = (pd.to_numeric(column, errors="coerce") % 1 > 0).any()
    return column.notna().all() and column.is_unique and not fractions


def categories_of(path: Where, column: pd.Series) -> tuple[str, ...]:
    """A column's different values in sorted order, which is by size if all are numbers.

    If it has empty cells, their category "" comes last.
    """
    distinct = np.unique(clean_text(f"{column.name!r} in {path}", column.dropna().to_numpy()))
    if len(set(category_keys(distinct))) < len(distinct):
        raise InputError(
            f"some categories of {column.name!r} in {path} differ only in letter case, or in how a "
            "number is written: unify them"
        )
    numbers = pd.to_numeric(distinct.astype(object), errors="coerce")
    found = (distinct if np.isnan(numbers).any() else distinct[numbers.argsort()]).tolist()
    return (*found, "") if column.hasnans and "" not in found else tuple(found)


def category_keys(categories: Any) -> list[str]:
    """Spellings by which categories are matched: in lower case, and with 7 for 7.0."""
    texts = (unicodedata.normalize("NFC", category).lower() for category in categories)
    return [re.sub(r"^(-?\d+)\.0*$", r"\1", text) for text in texts]


def refuse_a_header_of_data(path: Path, table: pd.DataFrame, y: np.ndarray, label: str) -> None:
    """Refuses a header that is a row of data: it holds numbers, and `label` is one of `y`."""
    numbers = pd.to_numeric(table.columns.astype(object), errors="coerce")
    if not numbers.isna().all() and label in map(column_key, pd.unique(y)):
        raise InputError(
            f"{label!r} is a label in {path}, and names no column: remove a repeated header, or "
            "give --noheader and the labels' position"
        )


def ends_in_sums(numeric: np.ndarray) -> bool:
    """Whether the last row's filled cells hold the sums of the others, which are four or more."""
    numeric = numeric[:, ~np.isnan(numeric[-1])]
    sums, last = np.nansum(numeric[:-1], axis=0, dtype=float), numeric[-1]
    return bool(len(numeric) > 4 and last.any() and np.allclose(sums, last, rtol=1e-4, atol=0))
