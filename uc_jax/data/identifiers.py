"""Refuses a column that numbers the rows.

If the rows were ever sorted by label, such a column gives the label away. It holds whole numbers
that repeat less than independent draws from their range would, at a significance level of 1e-6. A
column named like an ID needs only to have mostly different values.
"""

import math
import re

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data.recipe import Origin
from uc_jax.data.units import one_row_each

_LEAST_ROWS = 20
_NAME = re.compile(r"(.*[ _.-])?id|idx|index|level_0|row([ _.]?(id|no|num|number|names))?|#")


def require_no_row_numbers(
    where: str, x: np.ndarray, origin: Origin | None, groups: np.ndarray | None = None
) -> None:
    """Refuses inputs with such a column, or one that numbers the `groups`, unless it is kept."""
    _require_no_numbers(where, x, origin, slice(None), "rows")
    if groups is not None:
        _require_no_numbers(where, x, origin, one_row_each(groups), "groups")


def _require_no_numbers(
    where: str, x: np.ndarray, origin: Origin | None, rows: slice | np.ndarray, units: str
) -> None:
    kept = origin.recipe.kept if origin else ()
    if origin and (origin.recipe.named or origin.cells is not None):
        for index, name in enumerate(origin.recipe.numeric):
            exact = origin.cells is not None and name in origin.cells
            column = np.asarray(origin.column(x, name) if exact else x[:, index], float)[rows]
            if name not in kept and _is_identifier(column, name.strip().lower()):
                raise _refusal(f"{name!r} in {where}", units)
    elif x.ndim == 2 and x.dtype.kind in "iuf" and len(x := x[rows]) >= _LEAST_ROWS:
        with np.errstate(invalid="ignore"):
            spans = np.fmax.reduce(x).astype(float) - np.fmin.reduce(x) + 1
            suspects = np.flatnonzero((spans >= len(x) / 2) & (spans % 1 == 0))
        counting = [index for index in suspects if _is_identifier(x[:, index].astype(float), "")]
        refused = [index for index in counting if str(index) not in kept]
        # A matrix whose columns all count is a grid.
        if refused and len(counting) < x.shape[1]:
            raise _refusal(f"column {refused[0]} of {where}", units)


def _refusal(what: str, units: str) -> InputError:
    return InputError(
        f"{what} numbers the {units}: leave it out, as --drop_columns does, or list it in "
        "--keep_columns if it is a real input"
    )


def _is_identifier(column: np.ndarray, name: str) -> bool:
    """Whether it holds whole numbers that are too seldom equal for independent draws."""
    n = len(column := column[~np.isnan(column)])
    if n < _LEAST_ROWS or not (abs(column) < 2**53).all() or (column != np.rint(column)).any():
        return False
    offsets = (column - column.min()).astype(np.int64)
    step = max(int(np.gcd.reduce(offsets)), 1) if name else 1
    span, distinct = offsets.max() // step + 1, len(pd.unique(offsets))
    # An ID may stand in a few rows each, or be drawn from a wide range.
    share = 0.4 if _NAME.fullmatch(name) else 0.9 if name.endswith("id") else math.inf
    named = distinct >= max(share * n, _LEAST_ROWS)
    return named or _log_chance(distinct, n, span) < math.log(1e-6)


def _log_chance(distinct: int, n: int, span: int) -> float:
    """Bounds the chance that n independent draws from `span` values give so many different ones."""
    if distinct == n:
        return np.log1p(-np.arange(n) / span).sum()
    # The uniform law gives the most, and one draw moves the count by at most 1 (McDiarmid).
    expected = -span * math.expm1(n * math.log1p(-1 / span)) if span > 1 else 1
    return -2 * max(distinct - expected, 0) ** 2 / n
