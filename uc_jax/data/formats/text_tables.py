"""Reads JSON lines, and text tables whose cells must stay exactly as they were written."""

import contextlib
import csv
import itertools
import json
import lzma
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from uc_jax._checks import InputError
from uc_jax.data.formats import layouts
from uc_jax.data.formats.arrays import check_bytes, reading
from uc_jax.data.formats.columns import column_key

_JSON_NAME = re.compile(r"\.(jsonl|ndjson|json|jsonlines)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE)
_FIRST_LINES = 200


def is_json_name(path: Path) -> bool:
    return bool(_JSON_NAME.search(path.name))


def read_json(path: Path, encoding: str) -> pd.DataFrame:
    """A frame of Python objects, from a record on each line, or from one array of records.

    The columns come in the order in which their keys first appear.
    """
    lines = _lines(path, encoding)
    pieces = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    # An array of records may span many lines, or lie on a single one.
    if is_array := bool(pieces and re.match(r"\s*\[\s*(\{|$)", pieces[0][1])):
        pieces = [(1, "".join(lines))]
    records: list[Any] = []
    for number, piece in pieces:
        try:
            # Files that were joined bring a byte-order mark each.
            value = json.loads(piece.lstrip("\ufeff").rstrip(), strict=False)
        except json.JSONDecodeError as error:
            raise _bad_line(
                path, number + error.lineno - 1, f"{error.msg}, at column {error.colno}"
            ) from error
        for record in value if is_array else [value]:
            records.append(record)
            if not isinstance(record, dict | list) or type(record) is not type(records[0]):
                raise _bad_line(path, number, f"it holds {record!r:.50}")
    if not records:
        raise InputError(f"{path} has no rows of data")
    return pd.DataFrame(records, dtype=object)


def flattened(table: pd.DataFrame) -> pd.DataFrame:
    """The table with each list or object as text, which is dropped or refused like any word."""
    spell = np.frompyfunc(lambda x: str(x) if isinstance(x, list | dict) else x, 1, 1)
    return pd.DataFrame(spell(table.to_numpy(object)), columns=table.columns, dtype=object)


def _bad_line(path: Path, number: int, problem: str) -> InputError:
    return InputError(
        f"line {number} of {path} is no JSON record ({problem}): write one object on each line"
    )


def read_cells(path: Path, encoding: str, column: str, *, header: bool) -> pd.DataFrame:
    """A text table with every cell as a string, or None if it is empty. `column` is the texts'."""
    lines = _lines(path, encoding)
    skip, separator = 0, _separator(lines[:_FIRST_LINES])
    if header:
        skip, separator = layouts.header_naming(path, lines[:_FIRST_LINES], column)
    # A space after each separator is padding only if the header has it too.
    padded = header and f"{separator} " in lines[skip]
    fault = None
    try:
        rows = _rows(lines, skip, delimiter=separator, skipinitialspace=padded)
    except InputError as error:
        rows, fault = [], error
    filled = [line for line in lines[skip:] if line.strip("\r\n")]
    # Many a file of tab-separated text has no quoting, and a quote in it is part of the text.
    is_even = separator == "\t" and len({line.count("\t") for line in filled}) == 1
    if is_even and len(rows) < sum(bool(line.strip()) for line in filled) and "\t" in filled[0]:
        rows = _rows(lines, skip, delimiter=separator, quoting=csv.QUOTE_NONE)
    elif fault:
        raise InputError(f"{path} is no table: {fault}")
    if len(rows) <= header:
        raise InputError(f"{path} has no rows of data")
    names = rows[0][1] if header else list(map(str, range(len(rows[0][1]))))
    width = max(index for index, name in enumerate(names) if name.strip()) + 1
    # Empty cells at a row's end may be left off, but a row that ends before the text is broken.
    keys = list(map(column_key, names[:width]))
    least = max(keys.index(column_key(column)) + 1, min(width, 2)) if header else width
    for number, row in rows[header:]:
        if header and row == names:
            raise InputError(f"line {number} of {path} repeats the header: remove it")
        if len(row) < least or any(row[width:]):
            raise InputError(
                f"line {number} of {path} has {len(row)} cells for {width} columns: put a "
                "text in double quotes if it holds the separator or a line break"
            )
    cells = [[x or None for x in row[:width]] + [None] * (width - len(row)) for _, row in rows]
    return pd.DataFrame(cells[header:], columns=keys, dtype=object)


def _rows(lines: list[str], skip: int = 0, **dialect: Any) -> list[tuple[int, list[str]]]:
    """The rows that have a filled cell, each after the number of the line that it starts on."""
    reader, found, start = csv.reader(lines[skip:], strict=True, **dialect), [], skip + 1
    limit = csv.field_size_limit(2**31 - 1)
    try:
        for row in reader:
            if any(map(str.strip, row)):
                found.append((start, row))
            start = skip + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"the row at line {start} has a stray quote ({error})") from error
    finally:
        csv.field_size_limit(limit)
    return found


def _separator(lines: Iterable[str]) -> str:
    """With no header, the first separator that cuts the first rows into equally many cells."""
    for separator in "\t,;|":
        with contextlib.suppress(csv.Error):
            rows = itertools.islice(filter(None, csv.reader(lines, delimiter=separator)), 20)
            if len(widths := set(map(len, rows))) == 1 and widths != {1}:
                return separator
    return "\t"


def _lines(path: Path, encoding: str) -> list[str]:
    """The file's lines with their endings, unpacked, and without a byte-order mark."""

    def counted(file: IO[str]) -> Iterator[str]:
        size = 0
        for line in file:
            check_bytes(path, size := size + len(line))
            yield line

    check_bytes(path, path.stat().st_size)
    with (
        reading(path, "text", lzma.LZMAError, zipfile.BadZipFile),
        layouts.decoding(path, encoding),
        get_handle(path, "r", encoding=encoding, compression="infer") as file,
    ):
        lines = list(counted(file.handle))
    return [lines[0].removeprefix("\ufeff"), *lines[1:]] if lines else [""]
