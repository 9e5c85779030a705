"""A report with no training points."""

import math

import numpy as np
import pytest
from scipy import stats

from uc_jax import InputError, bounds, measures

GENERATOR = np.random.default_rng(0)
X, W = (np.float32(GENERATOR.normal(size=shape)) for shape in [(200, 6), (6, 3)])
Y = (X @ W + GENERATOR.normal(size=(200, 3))).argmax(axis=1)


def linear(w, x):
    return x @ w


def test_they_give_the_binomial_limit_and_all_that_needs_no_training_point():
    found = bounds.report(linear, W, x_test=X, y_test=Y)
    errors = np.sum((X @ W).argmax(axis=1) != Y)
    limit = stats.beta.ppf(0.95, errors + 1, 200 - errors)
    assert found["holdout_certificate"].value == pytest.approx(limit)
    assert found["layer1_spectral"].value == pytest.approx(np.linalg.norm(W, 2), rel=1e-5)
    assert (len(found.per_class), len(found.margins)) == (3, 200)
    assert "never saw the test points" in found.headline()
    for name in "train_error", "flatness", "covering_certificate", "covering_term":
        assert "needs the training points" in found[name].note


def test_every_measure_gives_a_value_or_a_reason():
    found = bounds.report(linear, W, x_test=X, y_test=Y, measures=measures.ALL)
    assert all("does not apply" in row.note for row in found.rows if math.isnan(row.value))


def test_copies_groups_and_dependent_rows_are_guarded():
    def holdout(x, y, **options):
        wanted = ["holdout_certificate"]
        return bounds.report(linear, W, x_test=x, y_test=y, measures=wanted, **options)

    assert holdout(np.tile(X[:50], (4, 1)), np.tile(Y[:50], 4)).n == 50
    assert holdout(X, Y, groups_test=np.arange(200) // 5).n == 40
    windows = np.lib.stride_tricks.sliding_window_view(X.ravel()[:205], 6)
    assert "many test points hold other" in holdout(windows, Y)["holdout_certificate"].note


def test_a_cap_is_never_taken_from_them():
    given = {"x_test": X, "y_test": X @ W + 0.5, "loss": "absolute"}
    with pytest.raises(InputError, match="give --loss_cap"):
        bounds.report(linear, W, **given)
    found = bounds.report(linear, W, loss_cap=2, **given)
    assert found["test_error"].value == pytest.approx(0.5)
    assert found.predictions.points == "test"


def test_a_model_at_chance_is_warned_of():
    found = bounds.report(linear, W, x_test=X, y_test=(Y + 1) % 3, measures=["test_error"])
    assert "TEST ERROR" in found.facts["warning"]
    assert "--classes=1,2,0" in found.facts["warning"]
