"""The guards that look at a table's columns before a certificate counts its rows as independent."""

from typing import Any

import numpy as np
import pandas as pd

from uc_jax.data.groups import require_no_groups, require_no_shared_groups
from uc_jax.data.inputs import Inputs
from uc_jax.data.order import require_no_order_column
from uc_jax.data.points import Points
from uc_jax.data.recipe import Origin, origin_of, recipe_of
from uc_jax.data.sampled_columns import TableSample, sample_of
from uc_jax.data.units import count_units, one_row_each

_LEAST_ROWS = 20


def guard_columns(
    points: Points, test: Points | None = None, unlabelled: Inputs | None = None
) -> None:
    """Refuses points with a column that groups the rows, or that sorts them by label.

    A matrix has columns, and so have several inputs side by side. Of images, only the file's arrays
    beside `x` and `y` are examined. If the points have groups, one random row stands for each.

    Args:
        points: the training points.
        test: the test points, which must share no undeclared group with them.
        unlabelled: further inputs that the certificate counts, which must share none either.

    Raises:
        InputError: with the column's name and the remedy.
    """
    if not (training := training_sample("x", points.x, points.y, points.groups)):
        return
    among = None if len(points.x.shape) == 2 else list(training.cells)
    if among is None:
        require_no_order_column(training)
    require_no_groups(training, among)
    others = [("x_test", test.x, test.y) if test else None, ("unlabelled", unlabelled, None)]
    for name, x, y in filter(None, others):
        rows = None if y is None else _of_new_groups(points, test)
        if x is not None and (rows is None or len(rows)):
            origin = x.origin or Origin(name, training.origin.recipe)
            other = sample_of(x, origin._replace(recipe=training.origin.recipe), y, training, rows)
            require_no_shared_groups(training, other, among)
            if y is not None:
                require_no_groups(other, among)


def _of_new_groups(points: Points, test: Points | None) -> np.ndarray | None:
    """One row of each test group, if any. One that was trained on is left to `data.repeats`."""
    if test is None or test.groups is None or points.groups is None:
        return None
    rows = one_row_each(test.groups)
    return rows[~pd.Index(test.groups[rows]).isin(points.groups)]


def training_sample(
    where: str, x: Any, y: np.ndarray, groups: np.ndarray | None = None
) -> TableSample | None:
    """A sample of the columns of `x`, or None if it has none, or too few units to judge."""
    if not (origin := origin_of(x)) and (recipe := recipe_of(x)):
        origin = Origin(where, recipe)
    if not origin or count_units(len(y), groups) < _LEAST_ROWS:
        return None
    sample = sample_of(x, origin, y, among=None if groups is None else one_row_each(groups))
    # An infinity is refused elsewhere, with the number of its row.
    return None if np.isinf(sample.numbers).any() else sample
