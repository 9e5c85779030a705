"""Which of a table's rows and columns are scored."""

import difflib
import math
import re
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax.study.restating import is_date, restating

UNFINISHED = ("epoch_limit", "diverged")
MAX_NETWORKS, MAX_MEASURES, MAX_HYPERPARAMETERS = 1_000_000, 2000, 32
_FROM_TESTS = re.compile(
    r"\b(test(ing|set)?|val|valid|validation|eval|ho?e?ld ?out)\d*(acc\w*|err\w*|loss)?\b"
    r"|((?<!la)test|\bdev) ?(acc|err|loss)|\b(gen|generali[sz]ation) ?(gap|err\w*)\b"
    r"|(?<!spectral )(?<!eigen )\bgap\b"
)
_ERROR = re.compile(r"acc|err|loss|gap")
_SEED = re.compile(r"\bseed\b|^(random state|rep|repeat|replicate|trial)$")
_ID = re.compile(r"^((\w+ )?id|run|index)$")
_NO_MEASURE = re.compile(rf"{_SEED.pattern}|{_ID.pattern}|\bstderr$|^(unnamed\b.*|layer ?\d+ .*|)$")
_OUTCOME = re.compile(
    r"\b(acc|accuracy|error|runtime|duration)\b|^((run )?name|notes?|status|(train\w*|final) loss)$"
)
# Means of values as large as this cannot overflow.
_HUGE = 1e290


class Columns(NamedTuple):
    """The networks that are scored.

    Attributes:
        hyperparameters: their values as given, for those that vary.
        gap: of shape (networks,).
        measures: floats, with NaN where a value is missing.
        notes: sentences on what was left out.
        rows: the number of networks in the table, with those that were left out.
    """

    hyperparameters: pd.DataFrame
    gap: np.ndarray
    measures: pd.DataFrame
    notes: list[str]
    rows: int


def select(table: Any, hyperparameters: Any, gap: Hashable, measures: Any) -> Columns:
    """Checks the arguments of `study.score`, and picks the rows and columns to score."""
    table = pd.DataFrame(table).reset_index(drop=True)
    _checks.at_most("the number of networks", len(table), MAX_NETWORKS)
    if table.columns.has_duplicates:
        raise InputError(f"two columns are named {table.columns[table.columns.duplicated()][0]!r}")
    axes, (gap,) = _named(table, hyperparameters), _named(table, [gap])
    _checks.whole("the number of hyperparameters", len(axes), 1, MAX_HYPERPARAMETERS)
    if seeds := [name for name in axes if is_seed(name)]:
        raise InputError(
            f"{seeds[0]!r} is no hyperparameter: rows that differ only in it are seeds"
        )
    if gap in axes:
        raise InputError(f"{gap!r} cannot be both the gap and a hyperparameter")
    names, notes = _measure_names(table, [*axes, gap], measures)
    if (stamps := [name for name in axes if _is_stamp(table[name])]) and stamps != axes:
        axes = [name for name in axes if name not in stamps]
        notes.append(f"No hyperparameter, since they are dates or IDs: {_listed(stamps)}.")
    gaps = _numbers(table[gap])
    status = table.get("status", pd.Series("", table.index))
    blank = table[axes].isna().all(axis=1).to_numpy()
    is_footer = blank & (table.index == len(table) - 1) & (blank.sum() == 1)
    reasons = {
        "did not reach the target loss": status.isin(UNFINISHED).to_numpy(),
        "have no gap": ~np.isfinite(gaps),
        "have none of the hyperparameters, like a last row of averages": is_footer,
    }
    kept = np.ones(len(table), bool)
    for reason, rows in reasons.items():
        if count := np.sum(rows & kept):
            notes.append(f"{count:,} of {len(table):,} networks {reason}, and are left out.")
        kept &= ~rows
    if np.any(abs(gaps[kept]) > 1):
        notes.append("Some gaps exceed 1, but sign errors take them for fractions of the test set.")
    values = {name: np.clip(_numbers(table[name][kept]), -_HUGE, _HUGE) for name in names}
    settings = table.loc[kept, axes].reset_index(drop=True)
    settings = settings.apply(
        lambda x: x.astype(object).map(composed) if x.dtype.kind == "O" else x
    )
    try:
        varied = [name for name in axes if settings[name].nunique(dropna=False) > 1]
    except TypeError as error:
        raise InputError(f"hyperparameters must be numbers, texts or tuples: {error}") from error
    if measures is None and kept.any():
        found = restating(values, gaps[kept], _test_errors(table[kept], gap), settings)
        if outcomes := [name for name in found if "train" not in _words(name)]:
            notes.append(
                "Not ranked, since their values restate the gap or an error: "
                f"{_listed(outcomes)}. List a column in measures to rank it."
            )
            values = {name: x for name, x in values.items() if name not in outcomes}
        if not values:
            raise InputError(f"the table has no measure. {notes[-1]}")
    return Columns(settings[varied], gaps[kept], pd.DataFrame(values), notes, len(table))


def composed(value: Any) -> Any:
    """Text in Unicode's composed form, so that an é is one value however it was typed."""
    if isinstance(value, tuple):
        return tuple(map(composed, value))
    return unicodedata.normalize("NFC", value) if isinstance(value, str) else value


def hyperparameters_among(table: pd.DataFrame, names: list[str]) -> list[str]:
    """The named columns, less those that only identify a run, such as a date or a run's name."""
    names = [name for name in names if not is_date(table[name])] or names
    counts = {name: table[name].nunique(dropna=False) for name in table}
    repeating = [name for name in names if 1 < counts[name] < len(table)]
    if not repeating:
        return names
    # In a grid that is mostly complete, a column with a value for each row is no axis.
    axes = repeating + [name for name in table if is_seed(name) and counts[name] < len(table)]
    cells = math.prod(counts[x] for x in axes)
    is_grid = not table.duplicated(axes).any() and cells <= 2 * len(table)
    return [x for x in names if counts[x] < len(table) or not (is_grid or _is_text(table[x]))]


def outcomes_among(table: pd.DataFrame, names: list[str], outcomes: pd.DataFrame) -> list[str]:
    """Those of the named columns that restate one of the `outcomes`, whose first is the gap."""
    gap, *errors = (_numbers(outcomes[name]) for name in outcomes)
    numeric = [name for name in names if table[name].dtype.kind in "iuf"]
    # The settings leave out the column under test, or it would count as determined by them.
    return [
        name
        for name in numeric
        if restating({name: _numbers(table[name])}, gap, errors, table[names].drop(columns=name))
    ]


def is_from_tests(name: Hashable) -> bool:
    return bool(_FROM_TESTS.search(_words(name)))


def is_seed(name: Hashable) -> bool:
    return bool(_SEED.search(_words(name)))


def is_bookkeeping(name: Hashable) -> bool:
    """Whether a column's name is that of an ID, a remark or an outcome, and no hyperparameter's."""
    words = _words(name)
    return is_from_tests(name) or bool(_NO_MEASURE.search(words) or _OUTCOME.search(words))


def _measure_names(
    table: pd.DataFrame, others: list[Hashable], given: Any
) -> tuple[list[Hashable], list[str]]:
    names = _named(table, given) if given is not None else list(table.columns.drop(others))
    from_tests = [name for name in names if name == others[-1] or is_from_tests(name)]
    if from_tests and given is not None:
        raise InputError(
            f"{from_tests[0]!r} is not ranked, since its name says that it comes from test data: "
            "rename it if it does not"
        )
    texts, ids, dates = list[Hashable](), list[Hashable](), list[Hashable]()
    if given is None:
        ids = [name for name in names if _ID.search(_words(name))]
        names = [x for x in names if x not in from_tests and not _NO_MEASURE.search(_words(x))]
        dates = [name for name in names if is_date(table[name])]
        texts = [name for name in names if name not in dates and _is_text(table[name])]
        names = [name for name in names if name not in (*dates, *texts)]
    if not names:
        raise InputError("the table has no measure: no other column of numbers, or none was named")
    _checks.at_most("the number of measures", len(names), MAX_MEASURES)
    skipped = {
        "they come from test data": from_tests,
        "they are named as IDs": ids,
        "they are dates": dates,
        "they are not numbers": [name for name in texts if name not in ("status", "note")],
    }
    return names, [
        f"Not ranked, since {why}: {_listed(which)}." for why, which in skipped.items() if which
    ]


def _test_errors(table: pd.DataFrame, gap: Hashable) -> list[np.ndarray]:
    """The columns of numbers that are named as an error, an accuracy or a loss on test data."""
    names = [x for x in table.columns.drop([gap]) if is_from_tests(x) and _ERROR.search(_words(x))]
    return [_numbers(table[name]) for name in names if table[name].dtype.kind in "iuf"]


def _is_stamp(column: pd.Series) -> bool:
    """Whether it is a date or an ID that is unique to most rows. A few dates may be data sets."""
    named = _ID.search(_words(column.name))
    return bool(named or is_date(column)) and 2 * column.astype(str).nunique() > len(column)


def _listed(names: Iterable[Hashable]) -> str:
    return ", ".join(map(str, names))


def _named(table: pd.DataFrame, given: Any) -> list[Hashable]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    names = [getattr(name, "name", name) for name in names]
    for name in names:
        if name not in table.columns:
            known = list(map(str, table.columns))
            near = difflib.get_close_matches(str(name), known, 5, 0.5) or known[:10]
            raise InputError(f"the table has no column {name!r}: it has {', '.join(near)}")
    return list(dict.fromkeys(names))


def _words(name: Hashable) -> str:
    """`valAcc` and `val/acc` both become `val acc`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()
    return " ".join(re.findall(r"[^\W_]+", spaced))


def _is_text(column: pd.Series) -> bool:
    """Whether most cells are not numbers. If only a few are not, `_numbers` refuses them."""
    if column.dtype.kind in "iuf":
        return False
    cells = column.dropna().astype(str)
    numbers = pd.to_numeric(cells, errors="coerce").notna() | cells.str.fullmatch(
        r"-?\d[\d\s,.]*%?"
    )
    return column.dtype.kind in "bMm" or 2 * numbers.sum() < len(cells)


def _numbers(column: pd.Series) -> np.ndarray:
    try:
        return pd.to_numeric(column).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the column {column.name!r} must hold numbers, or empty cells: {error}"
        ) from error
