"""Errors, margins and entropies."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from uc_jax.losses import zero_one
from uc_jax.measures.context import Context, once
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.parameters import JIANG

_PASS = "a forward pass"


def _train_error(context: Context) -> Value:
    losses = context.losses
    counted = f"{losses.sum():,.0f} of {len(losses):,}; ties are errors"
    return _mean_loss(context, False, counted)


def _test_error(context: Context) -> Value:
    losses = context.test_losses
    return _mean_loss(context, True, f"{losses.sum():,.0f} errors in {len(losses):,} test points")


def _mean_loss(context: Context, on_test: bool, counted: str) -> Value:
    """The note is `counted` for a plain error. Otherwise it says what was averaged."""
    points: Any = context.test_points if on_test else context.points
    loss, mean = context.loss, context.mean_loss(on_test)
    if loss == zero_one and points.groups is None:
        return Value(mean, counted)
    units = "test " * on_test + ("documents" if context.targets == "tokens" else "points")
    note = f"the {loss.words}{',' * (',' in loss.words)} on {len(points):,} {units}"
    if points.groups is not None:
        note += f" in {len(pd.unique(points.groups)):,} groups of equal weight"
    if context.has_classes:
        note += f"; {np.count_nonzero(context.scores(on_test).margins <= 0):,} are misclassified"
    return Value(mean, note)


def _gap(context: Context) -> float:
    return _test_error(context).value - _train_error(context).value


def _quantile(percent: int, on_test: bool, context: Context) -> float:
    return np.quantile(context.test_margins if on_test else context.margins, percent / 100)


@once
def _log_probabilities(context: Context) -> np.ndarray:
    context.require_classes()
    logits = np.pad(context.logits, [(0, 0), (int(context.outputs == 1), 0)])
    return special.log_softmax(logits, axis=1)


def _cross_entropy(context: Context) -> float:
    return -_log_probabilities(context)[np.arange(context.n), context.y].mean()


def _negative_entropy(context: Context) -> float:
    return -special.entr(np.exp(_log_probabilities(context))).sum(axis=1).mean()


TEST_ERROR = Measure(
    "test_error",
    _test_error,
    formula=r"the share of test points with $M \le 0$, or their mean `loss`",
    cost=_PASS,
    needs="test data",
)
TRAIN_ERROR = Measure(
    "train_error",
    _train_error,
    formula=r"the share of training points with $M \le 0$, or their mean `loss`",
    cost=_PASS,
)
GAP = Measure(
    "generalization_gap",
    _gap,
    formula="`test_error` less `train_error`",
    cost=_PASS,
    needs="test data",
)
# The latter stand in for the former where there are no training points.
QUANTILES, TEST_QUANTILES = (
    tuple(
        Measure(
            f"{'test_' * (points == 'test')}margin_q{percent:02}",
            functools.partial(_quantile, percent, points == "test"),
            formula=f"the {percent}% quantile of the {points} margins $M$",
            cost=_PASS,
            source="Bartlett, Foster and Telgarsky 2017",
        )
        for percent in (0, 1, 10, 25, 50, 75, 90)
    )
    for points in ("training", "test")
)
CROSS_ENTROPY = Measure(
    "cross_entropy",
    _cross_entropy,
    formula=r"the mean of $\ell$ over the training points",
    cost=_PASS,
    source=JIANG,
)
NEGATIVE_ENTROPY = Measure(
    "negative_entropy",
    _negative_entropy,
    formula=r"the mean of $\sum_k p_k \ln p_k$ over them, for the logits' softmax $p$",
    cost=_PASS,
    source=JIANG,
)
