"""Finds a text table's separator, header and first row of data, from its first lines."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from uc_jax._checks import InputError
from uc_jax.data.formats.columns import column_key, label_names

_TITLE_LINES, _LONGEST_CELL = 50, 10_000
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
# A separator for a single column, which leaves the comma free to be the decimal sign.
_ONE_COLUMN = "\t"

Rows = list[list[str]]
# A row that may be the header: its index, a separator, and its cells as names.
_Header = tuple[int, str, list[str]]


class Layout(NamedTuple):
    """The `separator`, each column's name, the rows to `skip`, and the `first` rows of data."""

    separator: str
    names: list[str]
    skip: int
    first: Rows

    @property
    def width(self) -> int:
        """The number of columns, with any empty ones at the end."""
        return max([len(self.names), *map(len, self.first)])


def _rows(lines: list[str], separator: str) -> Rows:
    """The cells of each row. A quoted cell may span lines."""
    if separator == " ":
        lines = [" ".join(line.removeprefix("# ").split()) for line in lines]
    # Under the wrong separator a wide row is one cell, which would pass the csv module's limit.
    lines = [line if separator in line else line[:_LONGEST_CELL] for line in lines]
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in reader]


def _from(separator: str, names: list[str], rows: Rows, start: int) -> Layout:
    filled = [index for index in range(start, len(rows)) if any(rows[index])]
    return Layout(separator, names, min(filled, default=start), [rows[i] for i in filled])


def with_header(path: Path, lines: list[str], label_column: str) -> Layout:
    """The header is the first row that names the label column and another."""
    label = column_key(label_column)
    if header := _first_naming(lines, {label, *map(column_key, label_names(label))}):
        return _below(path, lines, header)
    problem = (
        f"with a column {label!r} and another: name the labels' column with --label_column, give "
        "--noheader and its position"
    )
    raise _no_header(path, lines, problem)


def with_columns(path: Path, lines: list[str], wanted: Sequence[str]) -> Layout:
    """The header is the first row that names the most of the `wanted` columns."""
    keys = set(wanted)
    if headers := [header for header in _headers(lines) if keys.intersection(header[2])]:
        return _below(path, lines, max(headers, key=lambda x: len(keys.intersection(x[2]))))
    raise _no_header(path, lines, f"with the column {wanted[0]!r}: give it a row of names")


def header_naming(path: Path, lines: list[str], column: str) -> tuple[int, str]:
    """The index and the separator of the first line that names this column, alone or not."""
    for index, line in enumerate(lines[:_TITLE_LINES]):
        for separator in "\t,;|":
            if column_key(column) in map(column_key, _rows([line.strip("\r\n")], separator)[0]):
                return index, separator
    raise _no_header(path, lines, f"with the column {column!r}: mend --text_column")


@contextlib.contextmanager
def decoding(path: Path, encoding: str) -> Iterator[None]:
    """Names the remedy if a file cannot be unpacked or decoded."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text: name its encoding, such as "
            "--encoding=cp1252 or --encoding=utf-16 for a file from Excel"
        ) from error
    except ImportError as error:
        raise InputError(f"cannot unpack {path}: {error}") from error


def with_any_header(path: Path, lines: list[str], likely: Sequence[str]) -> Layout:
    """The header names a `likely` column, or else is the row of words just above the numbers."""
    if header := _first_naming(lines, set(map(column_key, likely))):
        return _below(path, lines, header)
    separator = _any_separator(lines)
    rows = _rows(lines, separator)
    filled = [index for index, row in enumerate(rows) if any(row)]
    for index, below in itertools.pairwise(filled[: _TITLE_LINES + 1]):
        names = [column_key(cell) for cell in rows[index]]
        is_words = not any(map(_NUMBER.fullmatch, names)) or _are_positions(names)
        if is_words and any(map(_NUMBER.fullmatch, rows[below])):
            return _below(path, lines, (index, separator, names))
    raise _no_header(path, lines, "above rows of numbers: give --noheader")


def _no_header(path: Path, lines: list[str], problem: str) -> InputError:
    start = next(filter(None, map(str.strip, lines)), "")[:100]
    return InputError(f"{path} has no header {problem}, or set --encoding. It starts {start!r}")


def _headers(lines: list[str]) -> Iterator[_Header]:
    """Each row that may be the header, under each separator."""
    split = {separator: _rows(lines, separator) for separator in ",;\t| "}
    # A title has spaces too, so they come last.
    for separators in ",;\t|", " ":
        for index, separator in itertools.product(range(_TITLE_LINES), separators):
            if index < len(split[separator]):
                yield index, separator, [column_key(cell) for cell in split[separator][index]]


def _first_naming(lines: list[str], keys: set[str]) -> _Header | None:
    """The first row with two names or more, of which one is among the `keys`."""
    found = (x for x in _headers(lines) if keys.intersection(x[2]) and sum(map(bool, x[2])) > 1)
    return next(found, None)


def _below(path: Path, lines: list[str], header: _Header) -> Layout:
    """The layout of the rows below this header."""
    index, separator, names = header
    rows = _rows(lines, separator)
    if any(map(_is_data, rows[:index])) or (_is_data(names) and not _are_positions(names)):
        raise InputError(
            f"{path} starts with a row of numbers, which is taken for data: give --noheader "
            "and the labels' position, or if it is a header, give the columns names"
        )
    if len(names) == 1:
        return _from(_ONE_COLUMN, names, _rows(lines, _ONE_COLUMN), index + 1)
    layout = _from(separator, names, rows, index + 1)
    if not layout.first:
        return layout
    if all(len(row) == 1 for row in layout.first):
        # `np.savetxt` writes the header as given, and the numbers with spaces.
        layout = _from(" ", names, _rows(lines, " "), index + 1)
    # R's `write.table` gives its row names no cell in the header.
    if all(len(row) == len(names) + 1 and row[-1] for row in layout.first) and _are_row_names(
        [row[0] for row in layout.first], quoted=lines[layout.skip].startswith('"')
    ):
        return layout._replace(names=["", *names])
    return layout


def _are_positions(names: list[str]) -> bool:
    """Whether the names are 0, 1, 2, as pandas writes for a frame that has none."""
    numbered = [name for name in names if name and not re.match("unnamed: ", name)]
    return numbered == [str(number) for number in range(len(numbered))]


def without_header(path: Path, lines: list[str]) -> Layout:
    """The columns are named by their positions."""
    if not _separator(lines):
        raise InputError(f"{path} has no rows of two columns or more: is --encoding right?")
    return of_any_width(lines, titled=True)


def of_any_width(lines: list[str], *, titled: bool) -> Layout:
    """`without_header` for short rows or a single column. If `titled`, a title is skipped."""
    separator = _any_separator(lines)
    rows = _rows(_without_comments(lines), separator)
    titles = itertools.takewhile(lambda row: _is_title(separator, row), rows)
    layout = _from(separator, [], rows, len(list(titles)) if titled else 0)
    filled = (index for row in layout.first for index, cell in enumerate(row) if cell)
    return layout._replace(names=[str(i) for i in range(max(filled, default=0) + 1)])


def _separator(lines: list[str]) -> str | None:
    """The separator that splits the last row, if any does."""
    # The comma comes after those that leave it free to be the decimal sign.
    for separator in ";\t|, ":
        if len(next(filter(any, reversed(_rows(_without_comments(lines), separator))), [])) > 1:
            return separator
    return None


def _any_separator(lines: list[str]) -> str:
    """The last row may be a single cell, so any row with a digit shows the separator."""
    others = (_separator([line]) for line in reversed(lines) if re.search(r"\d", line))
    return _separator(lines) or next(filter(None, others), _ONE_COLUMN)


def _without_comments(lines: list[str]) -> list[str]:
    return ["" if line.startswith("# ") else line for line in lines]


def _are_row_names(cells: list[str], *, quoted: bool) -> bool:
    """Whether the first cells name the rows. If not, the extra cell may be each row's last."""
    if quoted or not any(map(_NUMBER.fullmatch, cells)):
        return True
    numbers = [int(cell) for cell in cells if cell.isdecimal()]
    counts = numbers in (list(range(start, start + len(cells))) for start in (0, 1))
    return counts or len(set(numbers)) == len(cells) >= 20


def _is_data(row: list[str]) -> bool:
    cells = list(filter(None, row))
    return len(cells) > 1 and all(map(_NUMBER.fullmatch, cells))


def _is_title(separator: str, row: list[str]) -> bool:
    return separator != " " and not any(row[1:]) and not any(map(_NUMBER.fullmatch, row))
