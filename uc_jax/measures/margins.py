"""Errors, margins and entropies."""

import functools

import numpy as np
from scipy import special

from uc_jax.measures.context import Context, once
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.parameters import JIANG

_PASS = "a forward pass"


def _train_error(context: Context) -> Value:
    losses = context.losses
    return Value(losses.mean(), f"{losses.sum():,.0f} of {len(losses):,}; ties are errors")


def _test_error(context: Context) -> Value:
    losses = context.test_losses
    return Value(losses.mean(), f"{losses.sum():,.0f} errors in {len(losses):,} test points")


def _gap(context: Context) -> float:
    return _test_error(context).value - _train_error(context).value


def _quantile(percent: int, context: Context) -> float:
    return np.quantile(context.margins, percent / 100)


@once
def _log_probabilities(context: Context) -> np.ndarray:
    logits = np.pad(context.logits, [(0, 0), (int(context.outputs == 1), 0)])
    return special.log_softmax(logits, axis=1)


def _cross_entropy(context: Context) -> float:
    return -_log_probabilities(context)[np.arange(context.n), context.y].mean()


def _negative_entropy(context: Context) -> float:
    return -special.entr(np.exp(_log_probabilities(context))).sum(axis=1).mean()


TEST_ERROR = Measure(
    "test_error",
    _test_error,
    formula=r"the share of test points with $M \le 0$",
    cost=_PASS,
    needs="test data",
)
TRAIN_ERROR = Measure(
    "train_error", _train_error, formula=r"the share of training points with $M \le 0$", cost=_PASS
)
GAP = Measure(
    "generalization_gap",
    _gap,
    formula="`test_error` less `train_error`",
    cost=_PASS,
    needs="test data",
)
QUANTILES = tuple(
    Measure(
        f"margin_q{percent:02}",
        functools.partial(_quantile, percent),
        formula=f"the {percent}% quantile of the training margins $M$",
        cost=_PASS,
        source="Bartlett, Foster and Telgarsky 2017",
    )
    for percent in (0, 1, 10, 25, 50, 75, 90)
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
