"""Recognises a column that records the order of rows that were sorted by label, such as a time.

Along such a column the labels come in a few runs. They also do along a real input that separates
the classes. So the column must look like a time: by its name, by lying far from 0, or by gaps that
are alike from end to end, whereas a measurement's values get sparser towards its extremes. One with
at most 120 values may pass as an age, and a shuffled one in [0, 1] or around 0 as a scaled input.

A numeric target counts as two classes, below and above its median. Even gaps alone then do not
suffice, since many a target is a smooth function of a uniform input.
"""

import re

import numpy as np
import pandas as pd
from scipy import special

from uc_jax._checks import InputError
from uc_jax.data.sampled_columns import (
    PooledColumns,
    TableSample,
    by_target,
    chance_of_differing,
    pooled,
)
from uc_jax.data.targets import are_classes

_CLOCK = re.compile(
    r"(.*[ _.-])?(date|day|week|month|year|time|datetime|timestamp|ts|record|serial)([ _.-].*)?"
    r"|.*ed_?at|.*(date|timestamp)"
)
_LEAST_VALUES = 20
# An age or a percentage has no more values than this.
_FEW_VALUES = 120
_SCREENED_ROWS, _STRETCHES = 512, 4


def require_no_order_column(sample: TableSample) -> None:
    """Refuses a labelled table with an input that may give the label away by the rows' order."""
    for (one,) in by_target([sample]):
        if name := _order_column(one):
            raise InputError(
                f"{sample.called(name)} in {sample.origin.where} sorts the {sample.unit}s by "
                "label, as a time or a record's number would, and gives the label away: leave it "
                "out, as --drop_columns does, or list it in --keep_columns if it is a real input"
            )


def _order_column(sample: TableSample) -> str | None:
    table, recipe = pooled([sample]), sample.origin.recipe
    if (y := table.y) is None or sample.y is None:
        return None
    # All columns are screened on a few rows first. Missing cells are sorted last.
    rows = np.random.default_rng(0).permutation(len(y))[: _SCREENED_ROWS + 8 * y.max()]
    labels = y[rows][table.values[:, rows].argsort(axis=1)]
    filled = (~np.isnan(table.values[:, rows])).sum(axis=1)
    changes = (labels[:, 1:] != labels[:, :-1]) & (np.arange(1, len(rows)) < filled[:, None])
    in_runs = changes.sum(axis=1) < chance_of_differing(y) * filled / 2
    examined = set(recipe.inputs) - set(recipe.kept)
    targets = None if are_classes(sample.y) else sample.y
    for index in np.flatnonzero(in_runs).tolist():
        if table.names[index] in examined and _is_order(table, index, y, targets, in_runs):
            return table.names[index]
    return None


def _is_order(
    table: PooledColumns, index: int, y: np.ndarray, targets: np.ndarray | None, in_runs: np.ndarray
) -> bool:
    """`y` are class indices, or the halves of the numeric `targets`."""
    is_filled = ~np.isnan(table.values[index])
    column, y = table.values[index, is_filled], y[is_filled]
    if len(y) < _LEAST_VALUES or not np.ptp(y):
        return False
    order = np.lexsort((y, column))
    values, labels = column[order], y[order]
    distinct, changes = len(np.unique(values)), np.sum(labels[1:] != labels[:-1])
    low, high = values[0], values[-1]
    # Dates and times lie far from 0: 20240131, or seconds or days since some year.
    is_far, is_named = (
        low > max(10**4, 4 * (high - low)),
        _CLOCK.fullmatch(table.names[index].lower()),
    )
    # Two classes may meet within one value, and a few sorted files may have been joined.
    most = (3 if distinct < len(y) else 1) * y.max() + min(distinct // 200, 4 * y.max())
    if (is_far or is_named) and changes <= most and distinct > 2 * (y.max() + 1):
        return True
    if distinct < _LEAST_VALUES or 3 * changes > chance_of_differing(y) * distinct:
        return False
    # A response time has such a name too, but its gaps are uneven.
    if is_far or (is_named and _has_even_gaps(values, labels)):
        return True
    size, steps = max(-low, high), np.diff(column)
    if changes > most or distinct <= min(_FEW_VALUES, 0.9 * len(y)):
        return False
    if targets is not None and not _is_sorted(values, targets[is_filled][order]):
        return False
    is_scaled = low < 0 < high or size <= 1
    if min(np.mean(steps > 0), np.mean(steps < 0)) > 0.02:
        # The rows are in another order, so only the values can tell.
        is_small = max(size, distinct) <= _FEW_VALUES
        if is_scaled or is_small or not in_runs[table.peers(index)].all():
            return False
    # A scaled column needs many values before its even gaps are evidence.
    return not (is_scaled and distinct <= 2 * _FEW_VALUES) and _has_even_gaps(values, labels)


def _is_sorted(values: np.ndarray, targets: np.ndarray) -> bool:
    """Whether the targets only rise, or only fall, along the sorted values, by erratic steps."""
    apart = np.diff(values) > 0
    slopes = np.diff(targets)[apart] / np.diff(values)[apart]
    if min(np.mean(slopes > 0), np.mean(slopes < 0)) > 0.02:
        return False
    # The logarithm of the ratio of two independent gaps has a median size of ln 3.
    turns = abs(np.diff(np.log(abs(slopes[slopes != 0]))))
    return bool(len(turns) < _LEAST_VALUES or np.median(turns) > 0.5)


def _has_even_gaps(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether, within each class, the gaps between sorted values are alike from end to end.

    It is the Kruskal-Wallis test on a few stretches of each class, so a rare long pause is ignored.
    """
    inside = labels[1:] == labels[:-1]
    gaps = pd.Series(np.diff(values)[inside]).groupby(labels[1:][inside])
    ranks = gaps.rank(pct=True) - 0.5 - 0.5 / gaps.transform("size")
    stretch = gaps.cumcount() * _STRETCHES // gaps.transform("size")
    means = ranks.groupby([labels[1:][inside], stretch]).transform("mean")
    explained = np.square(means).sum() / (np.square(ranks).sum() + 1e-9)
    freedom = (_STRETCHES - 1) * gaps.ngroups
    return bool(explained < 0.03 or special.chdtrc(freedom, explained * len(ranks)) > 1e-3)
