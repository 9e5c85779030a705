"""Finds the columns whose values show that they are no measure or hyperparameter.

A column restates an outcome if it is the gap or a test error in another unit, monotone form or
rounding. A measure that only follows the gap closely does not, and neither does a chance fit: each
test asks for more agreement than a few rows, or coarse values, can give.
"""

import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

# Agreement to within rounding counts once it is this unlikely by chance, in nats.
_EVIDENCE = 15
# An order with no exception counts once it has this many distinct values, or pairs of seeds.
_LEAST_ORDERED = 20
# Rounding moves a value by at most half a step.
_HALF = 0.501
_MOST_ROWS, _FIRST_ROWS = 2000, 16
_DATE = (
    r"((19|20)\d\d[-/._]\d\d?[-/._]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d|\d\d?/\d\d?/\d\d"
    r"|(19|20)\d\d[01]\d[0-3]\d[-_T ]\d\d:?\d\d)(?![-/.]\d\b).*"
    r"|(?i:.*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b.*\b(19|20)\d\d\b.*)"
)


class _Quantised(NamedTuple):
    """Values that may each be off by half of `step`."""

    values: np.ndarray
    step: float


def is_date(column: pd.Series) -> bool:
    """Whether a column holds dates or times: as such, as text, as 20240131, or as Unix times."""
    # A spreadsheet's count of days looks like any other number.
    if re.search(r"(?i)(?<![a-z])(date|datetime|timestamp)(?![a-z])", str(column.name)):
        return True
    if (cells := column.dropna()).empty or cells.dtype.kind in "bM":
        return cells.dtype.kind == "M"
    if cells.dtype.kind not in "iuf":
        return bool(cells.astype(str).str.fullmatch(_DATE).all())
    low, high = float(cells.min()), float(cells.max())
    if 19_900_000 < low <= high < 21_000_000 and not (cells % 1).any():
        days = pd.to_datetime(cells.astype(int).astype(str), format="%Y%m%d", errors="coerce")
        return bool(days.notna().all())
    # Counts of weights or tokens reach 1e9 too, but are round, or spread more widely.
    in_range = any(low / unit > 1.2e9 and high / unit < 2.2e9 for unit in (1, 1e3, 1e6, 1e9))
    return in_range and 0 < high - low < 0.05 * low and bool((cells % 10**6).any())


def restating(
    columns: Mapping[Hashable, np.ndarray],
    gap: np.ndarray,
    errors: Sequence[np.ndarray],
    settings: pd.DataFrame,
) -> list[Hashable]:
    """Finds the columns that restate an outcome.

    Args:
        columns: the values to judge, as floats of shape (networks,).
        gap: each network's gap.
        errors: other outcomes, such as test errors or accuracies.
        settings: each network's hyperparameters.

    Returns:
        The names of those that restate one, or that give the gap as their difference from another.
    """
    rows = np.random.default_rng(0).permutation(len(gap))[:_MOST_ROWS]
    codes = [pd.factorize(x.iloc[rows], use_na_sentinel=False)[0] for _, x in settings.items()]
    setting = np.unique(np.c_[(0 * rows, *codes)], axis=0, return_inverse=True)[1]
    outcomes = [_rounded(x[rows]) for x in (gap, *errors)]
    # A function of the hyperparameters cannot leak the gap, even if it orders the gaps perfectly.
    free = {
        name: _rounded(x[rows])
        for name, x in columns.items()
        if not any(_is_fixed(x[rows], by) > _is_fixed(gap[rows], by) for by in (setting, *codes))
    }
    paired = _differences(free, outcomes)
    outcomes += [free[name] for name in paired]
    return [
        name
        for name, own in free.items()
        if name in paired or any(_restates(own, outcome, setting) for outcome in outcomes)
    ]


def _rounded(values: np.ndarray) -> _Quantised:
    """Infers the rounding step: the last decimal place in use, or else float32's precision."""
    finite = values[np.isfinite(values)]
    least = 4e-7 * abs(finite).max(initial=1e-30)
    steps = (
        x for x in 10.0 ** -np.arange(8) if np.allclose(finite / x, np.round(finite / x), 0, 1e-4)
    )
    return _Quantised(np.where(np.isfinite(values), values, np.nan), max(next(steps, 0), least))


def _is_fixed(values: np.ndarray, groups: np.ndarray) -> bool:
    each = np.empty(len(groups))
    each[groups] = values
    return np.array_equal(each[groups], values, equal_nan=True)


def _as_errors(column: _Quantised) -> Iterator[_Quantised]:
    """The error rates that a column gives if read as an error or an accuracy, also in per cent."""
    known = column.values[~np.isnan(column.values)]
    for unit in 1, 100:
        if len(known) and 0 <= known.min() < known.max() <= unit:
            yield _Quantised(column.values / unit, column.step / unit)
            yield _Quantised(1 - column.values / unit, column.step / unit)


def _is_exact(misfit: np.ndarray, step: float, outcome: np.ndarray, fitted: int = 0) -> bool:
    """Whether the misfit is only rounding, on enough rows, for a fit of so many numbers."""
    # A fitted line is itself a little off.
    most = (0.75 if fitted else _HALF) * step
    if len(misfit) <= fitted or abs(misfit).max() > most or np.ptp(outcome) <= step:
        return False
    return (len(misfit) - fitted) * math.log(np.ptp(outcome) / step) >= _EVIDENCE


def _differences(columns: dict[Hashable, _Quantised], outcomes: list[_Quantised]) -> list[Hashable]:
    """The columns that are a test or a training error, since the gap is the difference of two."""
    gap, named = outcomes[0], [*columns.items(), *((None, x) for x in outcomes[1:])]
    forms = [(name, form) for name, column in named for form in _as_errors(column)]
    heads, found = np.array([x.values[:_FIRST_ROWS] for _, x in forms]), set()
    steps = np.array([x.step for _, x in forms])
    for name, test in forms:
        training = test.values - gap.values
        # The first rows rule out nearly every pair.
        far = abs(heads - training[:_FIRST_ROWS]) > (steps + test.step + gap.step)[:, None]
        for other, own in (forms[index] for index in np.flatnonzero(~far.any(axis=1))):
            rows, step = ~np.isnan(training - own.values), own.step + test.step + gap.step
            misfit = (training - own.values)[rows]
            if all(_is_exact(misfit, step, x.values[rows]) for x in (gap, test, own)):
                found |= {name, other}
    return [name for name in columns if name in found]


def _restates(column: _Quantised, outcome: _Quantised, setting: np.ndarray) -> bool:
    rows = ~np.isnan(column.values + outcome.values)
    own, other = column.values[rows], outcome.values[rows]
    if rows.sum() < 3 or not np.ptp(own) or not np.ptp(other):
        return False
    # A test error is never below the gap, and equals it for each network that interpolates.
    for error in _as_errors(_Quantised(own, column.step)):
        excess, step = error.values - other, error.step + outcome.step
        equal = excess <= _HALF * step
        if equal.mean() >= 0.5 and _is_exact(excess[equal], step, other[equal]):
            return True
    forms = [_Quantised(other, outcome.step)]
    forms += [
        _Quantised(np.log(x), outcome.step / x.min()) for x in (other, 1 - other) if x.min() > 0
    ]
    for values, step in forms:
        x, y = (own - own.mean()) / np.ptp(own), values - values.mean()
        slope = x @ y / (y @ y)
        if _is_exact(x - slope * y, column.step / np.ptp(own) + abs(slope) * step, x, fitted=2):
            return True
    ordered = any((np.diff(x[np.lexsort((x, other))]) >= 0).all() for x in (own, -own))
    return ordered and min(_told_apart(x, setting[rows]) for x in (own, other)) >= _LEAST_ORDERED


def _told_apart(values: np.ndarray, setting: np.ndarray) -> int:
    """The number of distinct values or, if that is more, of pairs of seeds with unequal ones."""
    ties = np.unique(np.c_[setting, values], axis=0, return_counts=True)[1]
    pairs = int(np.sum(np.bincount(setting) ** 2) - np.sum(ties**2)) // 2
    return max(len(np.unique(values)), pairs)
