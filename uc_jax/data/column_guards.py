"""The guards that look at a table's columns before a certificate counts its rows as independent."""

from typing import Any

import numpy as np

from uc_jax.data.groups import require_no_groups, require_no_shared_groups
from uc_jax.data.inputs import Inputs
from uc_jax.data.order import require_no_order_column
from uc_jax.data.points import Points
from uc_jax.data.recipe import Origin, origin_of, plain_recipe
from uc_jax.data.sampled_columns import Sample, sample_of

_LEAST_ROWS = 20


def guard_columns(
    points: Points, test: Points | None = None, unlabelled: Inputs | None = None
) -> None:
    """Refuses points with a column that groups the rows, or that sorts them by label."""
    require_sound_columns(points.x, points.y, (test.x, test.y) if test else None, unlabelled)


def require_sound_columns(
    x: Any, y: np.ndarray, test: tuple[Any, Any] | None = None, unlabelled: Any = None
) -> None:
    """Refuses points with a column that groups the rows, or that sorts them by label.

    Args:
        x: the training inputs, from `checked_points` or `load_data`. A matrix has columns, and so
            have several inputs side by side.
        y: their labels.
        test: the test inputs and their labels, in the same form.
        unlabelled: further inputs that the certificate counts.

    Raises:
        InputError: with the column's name and the remedy.
    """
    if not (training := training_sample("x", x, y)):
        return
    require_no_order_column(training)
    require_no_groups(training)
    others = {"x_test": test or (None, None), "unlabelled": (unlabelled, None)}
    for name, (inputs, labels) in others.items():
        if inputs is not None:
            own = origin_of(inputs) or Origin(name, training.origin.recipe)
            own = own._replace(recipe=training.origin.recipe)
            other = sample_of(_stored(inputs), own, labels, training)
            require_no_shared_groups(training, other)
            if labels is not None:
                require_no_groups(other)


def training_sample(where: str, x: Any, y: np.ndarray) -> Sample | None:
    """A sample of the columns of `x`, or None if it has none, or too few rows to judge."""
    stored = _stored(x)
    if isinstance(stored, dict) or len(stored.shape) != 2 or len(y) < _LEAST_ROWS:
        return None
    origin = origin_of(x) or Origin(where, plain_recipe(stored))
    sample = sample_of(stored, origin, y)
    # A NaN is refused elsewhere, by its place.
    return sample if np.isfinite(sample.numbers).all() else None


def _stored(x: Any) -> Any:
    """The inputs in their own dtype: float32 would merge large numbers."""
    return x.source if isinstance(x, Inputs) else x
