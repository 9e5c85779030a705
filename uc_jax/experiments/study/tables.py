"""Reads a user's table of networks, and writes the table of scores."""

import functools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from uc_jax.data.formats import layouts, tables
from uc_jax.data.formats.arrays import existing
from uc_jax.data.formats.columns import column_key, require_distinct_names
from uc_jax.data.options import DataOptions
from uc_jax.storage.files import inert, write_table, write_text
from uc_jax.study import Scores, to_latex
from uc_jax.study.columns import composed

# As R, spreadsheets, databases and Python spell a missing value.
_MISSING = ["", "-", "#n/a", "<na>", "n/a", "na", "nan", "none", "null"]


def read_networks(
    path: str, expected: Sequence[str], encoding: str, verbatim: Sequence[str] = ()
) -> pd.DataFrame:
    """A table whose header has some of the `expected` names, which like all others lose their case.

    Texts that differ only in their case take the first one's, but in the `verbatim` columns.
    """
    file, options = existing(Path(path)), DataOptions(encoding=encoding)
    if tables.is_parquet(file):
        table = tables.read_parquet(file, options)
    else:
        find = functools.partial(layouts.with_columns, file, wanted=list(map(column_key, expected)))
        table = tables.read_rows(file, options, tables.find_layout(file, options, find), verbatim)
    table = table.loc[:, table.columns != ""]
    require_distinct_names(file, table)
    for name in table.select_dtypes(exclude=["number", "bool", "datetime"]):
        cells = table[name].astype(object).map(lambda x: str(x).strip(), na_action="ignore")
        cells = cells if name in verbatim else cells.map(composed)
        lower = cells.map(str.lower, na_action="ignore")
        given = cells.mask(lower.isin(_MISSING))
        if name in verbatim:
            table[name] = given
            continue
        try:
            table[name] = pd.to_numeric(given)
        except ValueError:
            # Among texts, `none` is one more.
            table[name] = cells.groupby(lower).transform("first")
    return table


def write_scores(scores: Scores, folder: Path) -> None:
    write_table(folder / "scores.csv", inert(scores.ranking().reset_index()))
    write_text(folder / "scores.tex", to_latex(scores.ranking()))
