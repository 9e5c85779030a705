"""Reads a text table, JSON lines or a Parquet table into a frame."""

import csv
import dataclasses
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pandas as pd

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax.data.formats import arrays
from uc_jax.data.formats.arrays import check_bytes, reading
from uc_jax.data.formats.columns import column_key, is_saved_index, label_names
from uc_jax.data.formats.layouts import Layout, decoding
from uc_jax.data.formats.text_tables import flattened, is_json_name, read_json
from uc_jax.data.inputs import marks_a_gap
from uc_jax.data.options import DataOptions, Reading

_TEXT_NAME = re.compile(r"\.(csv|tsv|tab|txt|dat|data)(\.(gz|bz2|xz|zst))?$|\.zip$", re.IGNORECASE)
_PARQUET = (".parquet", ".pq")
_FIRST_LINES = 200
_DECIMAL_COMMA = r"[+-]?[\d.]*,\d+(?:[eE][+-]?\d+)?"
_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET and path.is_file()


def is_table(path: Path) -> bool:
    return is_table_name(path) and path.is_file()


def is_table_name(path: Path) -> bool:
    is_text = bool(_TEXT_NAME.search(path.name))
    return is_text or path.suffix.lower() in _PARQUET or is_json_name(path)


def has_types(path: Path) -> bool:
    """Whether the table's format tells its columns and their types, so that it needs no layout."""
    return is_parquet(path) or is_json_name(path)


def read_typed(path: Path, options: DataOptions, *, index: bool = False) -> pd.DataFrame:
    """Reads JSON lines or a Parquet file. `index` is as for `read_parquet`."""
    if is_parquet(path):
        return read_parquet(path, options, index=index)
    return named(flattened(read_json(path, options.encoding)).infer_objects(), options)


def named(table: pd.DataFrame, options: DataOptions) -> pd.DataFrame:
    """The table under its names as `column_key` spells them, or with no header its positions."""
    names = table.columns if options.header else range(table.shape[1])
    return table.set_axis([column_key(name) for name in names], axis=1)


def read_table(
    path: Path,
    options: DataOptions,
    find: Callable[[list[str]], Layout],
    numeric: Callable[[list[str]], Sequence[str]],
    *,
    ragged: bool = False,
) -> pd.DataFrame:
    """Reads a text or Parquet table.

    Args:
        path: the file.
        options: its encoding, and whether it has a header.
        find: gives a text table's layout from its first lines.
        numeric: picks the columns to parse as numbers from its names. The others stay text.
        ragged: whether its first row too may lack its last cells.

    Returns:
        A frame whose columns are named as `column_key` spells them.
    """
    if has_types(path):
        return read_typed(path, options, index=options.header)
    layout = find_layout(path, options, find)
    text = set(layout.names) - set(numeric(layout.names))
    return read_rows(path, options, layout, text, ragged=ragged)


def read_parquet(path: Path, options: DataOptions, *, index: bool = False) -> pd.DataFrame:
    """With `index`, a stored index that may group the rows becomes columns: see `without_index`."""
    # Arrow takes a while to import.
    from pyarrow import ArrowException, parquet

    with reading(path, "a Parquet file", ArrowException), path.open("rb") as file:
        stored = parquet.read_metadata(file)
        check_bytes(path, 4 * stored.num_rows * stored.num_columns)
        table = pd.read_parquet(file)
    levels = map(table.index.get_level_values, range(table.index.nlevels) if index else ())
    found = {column_key(x.name or "index"): x for x in levels if x.name or not x.is_unique}
    table = named(table.reset_index(drop=True), options)
    more = {k: x.to_numpy() for k, x in found.items() if k not in table and not is_saved_index(k)}
    table = pd.concat([table, pd.DataFrame(more)], axis=1) if more else table
    table.attrs = {"index": tuple(more)}
    return table


def without_index(table: pd.DataFrame, options: Reading) -> Reading:
    """The options under which the columns that were a stored frame's index are dropped."""
    labels = label_names(options.label_column, list(table))
    used = map(column_key, (*labels, *options.categorical, *options.drop_columns))
    index = sorted(set(table.attrs.get("index", ())) - set(used))
    return dataclasses.replace(options, drop_columns=(*options.drop_columns, *index))


def find_layout(path: Path, options: DataOptions, find: Callable[[list[str]], Layout]) -> Layout:
    """The layout that `find` sees in a text table's first lines."""
    check_bytes(path, path.stat().st_size)
    whole_lines = {"sep": "\x1f", "quoting": csv.QUOTE_NONE, "skip_blank_lines": False}
    with _reading_text(path):
        lines = _parse(path, options, names=[0], dtype=str, nrows=_FIRST_LINES, **whole_lines)
        layout = find(lines[0].tolist())
    if not layout.first:
        raise InputError(f"{path} has no rows of data")
    return layout


def read_rows(
    path: Path, options: DataOptions, layout: Layout, text: Collection[str], *, ragged: bool = False
) -> pd.DataFrame:
    """A text table as a frame. A column with no name has the name "".

    The columns named in `text` stay text. If `ragged`, the first row too may lack its last cells.
    """
    as_text = [index for index, name in enumerate(layout.names) if not name or name in text]
    most = arrays.MAX_BYTES // (4 * len(layout.names))

    def with_decimal(sign: str, more_text: Sequence[int] = ()) -> pd.DataFrame:
        return _parse(
            path,
            options,
            names=range(layout.width) if ragged else None,
            sep=r"\s+" if layout.separator == " " else layout.separator,
            decimal=sign,
            skiprows=layout.skip,
            nrows=most + 1,
            dtype=dict.fromkeys([*as_text, *more_text], str),
            na_values=[""],
            skipinitialspace=True,
            low_memory=False,
        )

    with _reading_text(path):
        table = _with_its_decimal_sign(path, with_decimal, layout, as_text)
    _checks.at_most(f"the number of rows in {path}", len(table), most)
    table = table.dropna(how="all").reset_index(drop=True)
    if layout.separator == " " and isinstance(options, Reading) and options.missing:
        _require_equal_rows(path, table)
    table = table.reindex(columns=range(max(len(layout.names), table.shape[1])))
    return table.set_axis(layout.names + [""] * (table.shape[1] - len(layout.names)), axis=1)


def _require_equal_rows(path: Path, table: pd.DataFrame) -> None:
    if (short := table.dropna(axis=1, how="all").iloc[:, -1].isna()).any():
        raise InputError(
            f"data row {short.argmax() + 1} of {path} is short, and spaces do not show which cell "
            "is missing: write NA in it"
        )


def _reading_text(path: Path) -> AbstractContextManager[None]:
    damage = csv.Error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile
    return reading(path, "a table with the same columns in each row", *damage)


def _parse(path: Path, options: DataOptions, **how: Any) -> pd.DataFrame:
    with decoding(path, options.encoding):
        return pd.read_csv(
            path, encoding=options.encoding, header=None, keep_default_na=False, **how
        )


def _with_its_decimal_sign(
    path: Path, parse: Callable[..., pd.DataFrame], layout: Layout, as_text: list[int]
) -> pd.DataFrame:
    """Parses with the file's decimal sign, and refuses what may be a thousands separator."""
    table = parse(".")
    if layout.separator == ",":
        return table

    def matching(frame: pd.DataFrame, pattern: str) -> Any:
        for index in frame.select_dtypes(exclude=["number", "bool"]).columns.difference(as_text):
            cells = frame[index].dropna().astype(str).str.strip()
            yield from cells[cells.str.fullmatch(pattern)]

    if (example := next(matching(table, _DECIMAL_COMMA), None)) is None:
        gapped = table.select_dtypes(exclude=["number", "bool"]).columns.difference(as_text)
        numbers = table.copy(deep=False)
        for index in gapped:
            numbers[index] = pd.to_numeric(table[index], errors="coerce")
        _refuse_points_as_thousands(path, numbers, parse, layout.separator)
        return table
    # Spreadsheets separate with semicolons just where the comma is the decimal sign.
    could_be_thousands = (re.fullmatch(_THOUSANDS, x) for x in matching(table, _DECIMAL_COMMA))
    if layout.separator != ";" and all(could_be_thousands):
        raise _ambiguous(path, example)
    table = parse(",")
    for cell in matching(table, r"[+-]?[\d,]*\.[\d.,]+(?:[eE][+-]?\d+)?"):
        raise InputError(
            f"{path} has the decimal comma of {example!r}, and then {cell!r} is not a number: "
            "save it with one decimal sign, and no thousands separators"
        )
    for index in table.select_dtypes(exclude=["number", "bool"]):
        spelt = r"^(\s*[+-]?\d*),(\d+(?:[eE][+-]?\d+)?\s*)$"
        table[index] = table[index].replace(spelt, r"\1.\2", regex=True)
    return table


def _refuse_points_as_thousands(
    path: Path, table: pd.DataFrame, parse: Callable[..., pd.DataFrame], separator: str
) -> None:
    """Refuses a column with both 950 and 1.200. Fractions would be written 950.000, or 1.2."""
    floats = table.select_dtypes("float")
    in_thousandths = (abs((floats * 1000).round() - floats * 1000) < 1e-6) | floats.isna()
    fractions = (floats % 1 > 0) & (abs(floats) < 1)
    suspects = floats.columns[in_thousandths.all() & ~fractions.any() & (floats % 1 == 0).any()]
    for _, column in (parse(".", list(suspects))[suspects] if len(suspects) else table[[]]).items():
        cells = column[~marks_a_gap(column.to_numpy())].str.strip()
        has_point = cells.str.contains(".", regex=False)
        pointed, whole = cells[has_point], cells[~has_point]
        if len(pointed) and len(whole) and pointed.str.fullmatch(_THOUSANDS).all():
            # Semicolons come from the countries that separate thousands with a point.
            hundreds = separator == ";" and (whole.str.len() == 3).any()
            if hundreds or pointed.str.endswith("0").any():
                raise _ambiguous(path, pointed.iloc[0])


def _ambiguous(path: Path, cell: str) -> InputError:
    return InputError(
        f"{path} has {cell!r}, which may be thousands or a fraction: "
        "save it with decimal points, and no thousands separators"
    )
