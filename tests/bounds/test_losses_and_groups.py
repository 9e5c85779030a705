"""Reports under other losses, for regressions, for each class and for groups of rows."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from uc_jax import InputError, bounds, figures, losses, measures

GENERATOR = np.random.default_rng(0)
X, X_TEST = np.float32(GENERATOR.normal(size=(2, 200, 3)))
W, V = np.float32([[10], [-20], [5]]), np.float32(GENERATOR.normal(size=(3, 3)))
Y, Y_TEST = ((x @ W)[:, 0] + 3 * GENERATOR.standard_t(3, 200) for x in (X, X_TEST))
LABELS, LABELS_TEST = ((x @ V + GENERATOR.normal(0, 0.4, x.shape)).argmax(1) for x in (X, X_TEST))
ERRORS = ["holdout_certificate", "train_error", "test_error"]
BY_CLASS = [*ERRORS, "balanced_certificate", "worst_class_certificate"]
RESIDUALS = abs(np.float64(X_TEST) @ W[:, 0] - Y_TEST)
WRONG = (X_TEST @ V).argmax(1) != LABELS_TEST
# Groups of 1 to 19 rows, and a last one of 10.
GROUPS = np.repeat(np.arange(20), np.arange(1, 21))[:200]


def linear(w, x):
    return jnp.matmul(x, w, precision="highest")


def regression(apply_fn=linear, y=Y, **options):
    defaults = {"x_test": X_TEST, "y_test": Y_TEST, "loss": "absolute", "measures": ERRORS}
    return bounds.report(apply_fn, W, X, y, **defaults | options)


def classification(**options):
    defaults = {"x_test": X_TEST, "y_test": LABELS_TEST, "measures": BY_CLASS}
    return bounds.report(linear, V, X, LABELS, **defaults | options)


def hoeffding(values, upper):
    return values.mean() + upper * math.sqrt(math.log(20) / (2 * len(values)))


def test_a_regression_is_certified_in_its_own_units():
    found, capped = regression(loss_cap=8), np.minimum(RESIDUALS, 8)
    row = found["holdout_certificate"]
    assert found["test_error"].value == pytest.approx(capped.mean(), rel=1e-5)
    assert 1 < capped.mean() < row.value < hoeffding(capped, 8)
    assert row.vacuous is False
    assert row.value <= float(found.formatted()["value"][0]) < row.value + 1e-3
    assert found.at_upper == np.mean(RESIDUALS >= 8) > 0
    best = min(np.minimum(abs(Y_TEST - constant), 8).mean() for constant in Y_TEST)
    assert found.baseline == pytest.approx(best)
    for words in "absolute error, capped at 8", f"{100 * found.at_upper:g}% of", f"{best:.4g}":
        assert words in found.headline()
    assert "capped at 8" in str(found)
    assert "NOT" not in found.headline()
    flat = regression(lambda w, x: linear(w, x)[:, 0], Y[:, None], loss_cap=8)
    assert flat["holdout_certificate"].value == row.value


def test_a_test_input_that_was_trained_on_takes_the_cap_whatever_its_target():
    x_test, y_test = (
        np.concatenate([X_TEST[:150], X[50:100]]),
        np.append(Y_TEST[:150], np.zeros(50)),
    )
    twins = regression(loss_cap=8, x_test=x_test, y_test=y_test)
    missed = regression(loss_cap=8, y_test=np.append(Y_TEST[:150], np.full(50, 1e3)))
    assert twins[ERRORS[0]].value == pytest.approx(missed[ERRORS[0]].value)


def test_a_default_cap_ignores_the_test_points():
    near, far = regression(), regression(y_test=Y_TEST + 1e4)
    assert near.loss.cap == far.loss.cap == losses.default_cap(Y)
    assert "taken from the training targets" in near.facts["loss"]
    assert (far["holdout_certificate"].value, far.at_upper) == (far.loss.cap, 1)
    assert far["holdout_certificate"].vacuous
    assert f"to less than {far.loss.cap:g}" in far.headline()
    with pytest.raises(InputError, match="give --loss_cap"):
        bounds.report_logits(logits_test=X_TEST @ W, y_test=Y_TEST, loss="absolute")


def test_a_last_sigmoid_is_scored_and_wrong_units_are_named():
    found = regression(lambda w, x: jax.nn.sigmoid(linear(w, x)), loss="squared", loss_cap=100)
    exact = np.minimum(abs(special.expit(X_TEST @ W)[:, 0] - Y_TEST), 100) ** 2
    assert found["test_error"].value == pytest.approx(exact.mean(), rel=1e-5)
    assert "NO BETTER THAN A CONSTANT" in regression(y=Y / 100).facts["warning"]


@pytest.mark.slow
def test_a_regression_has_every_measure_that_needs_no_classes():
    found = regression(measures=[*measures.ALL, "vc_certificate", *BY_CLASS])
    for name in "margin_q50", "cross_entropy", "mixup_error", "vc_certificate", *BY_CLASS[3:]:
        assert "does not apply: it needs classes" in found[name].note
    lacking = {row.note for row in found.rows if math.isnan(row.value)}
    assert all("classes" in x or "layer" in x or "eigenvalues" in x for x in lacking), lacking
    x = np.float64(X)
    hessian, slopes = 2 * x.T @ x / 200, 2 * (x @ W - Y[:, None]) * x
    exact = {
        "hessian_top_eigenvalue": np.linalg.eigvalsh(hessian)[-1],
        "gradient_noise": slopes.var(axis=0).sum(),
        "fisher_rao": math.sqrt(np.mean((slopes @ W) ** 2)),
        "layer1_spectral": np.linalg.norm(W),
    }
    assert {name: found[name].value for name in exact} == pytest.approx(exact, rel=1e-3)
    assert "squared error" in found["hessian_trace"].note
    # Noise of deviation σ raises the mean squared error by σ² times the mean of |x|².
    flatness = np.trace(hessian) / 2 / (0.1 * Y.var())
    assert found["flatness"].value == pytest.approx(flatness, rel=0.2)
    assert found["sharpness"].value == pytest.approx(flatness, rel=0.5)


def test_several_labels_are_counted_by_their_signs():
    y, y_test = (x @ V + GENERATOR.normal(0, 0.4, x.shape) > 0 for x in (X, X_TEST))
    names = [*ERRORS, "gradient_noise", "flatness", "sharpness", "margin_q50"]
    given = {"x_test": X_TEST, "y_test": y_test, "loss": "hamming", "measures": names}
    found = bounds.report(lambda w, x: jax.nn.sigmoid(linear(w, x)), V, X, y, **given)
    shares = ((X_TEST @ V > 0) != y_test).mean(axis=1)
    assert found["test_error"].value == pytest.approx(shares.mean())
    assert shares.mean() < found["holdout_certificate"].value < hoeffding(shares, 1)
    slopes = X[:, :, None] * (special.expit(X @ V) - y)[:, None] / 3
    assert found["gradient_noise"].value == pytest.approx(slopes.var(axis=0).sum(), rel=1e-3)
    assert found["sharpness"].value > found["flatness"].value > 0
    assert "sets of labels" in found["margin_q50"].note
    with pytest.raises(InputError, match="subtract the threshold"):
        bounds.report_logits(special.expit(X @ V), y, loss="hamming")


def test_your_own_loss_may_be_negative_and_must_keep_its_limit():
    def own(function, upper):
        return regression(loss=losses.Loss(lambda z, y: function(abs(z[0] - y)), upper, "own"))

    found = own(lambda error: jnp.minimum(error, 8) - 10, -2)
    shifted = regression(loss_cap=8)["holdout_certificate"].value - 10
    assert found["holdout_certificate"].value == pytest.approx(shifted)
    assert "at most -" in str(found)
    with pytest.raises(InputError, match="cap it at its upper limit"):
        own(lambda error: error, 8)
    with pytest.raises(InputError, match="NaN"):
        own(lambda error: jnp.sqrt(-error), 8)


@pytest.mark.parametrize("loss", ["zero_one", "balanced", "log"])
def test_each_class_has_its_binomial_limit_under_any_loss(loss):
    found = classification(loss=loss, measures=[*BY_CLASS, "frobenius_certificate"])
    counts, errors = np.bincount(LABELS_TEST), np.bincount(LABELS_TEST, WRONG)
    exact = stats.beta.ppf(1 - 0.05 / 3, errors + 1, counts - errors)
    assert found.per_class == pytest.approx(dict(enumerate(exact)))
    assert found.class_counts == dict(enumerate(counts))
    assert found["worst_class_certificate"].value == max(found.per_class.values())
    assert np.mean(errors / counts) < found.balanced <= exact.mean() + 1e-9
    assert (found["holdout_certificate"].value == found.balanced) == (loss == "balanced")
    assert ("bounds the 0-1 error" in found["frobenius_certificate"].note) == (loss != "zero_one")
    smoothed = 0.99 * special.softmax(X_TEST @ V, axis=1)[range(200), LABELS_TEST] + 0.01 / 3
    means = {"zero_one": WRONG, "balanced": errors / counts, "log": -np.log(smoothed)}
    assert found["test_error"].value == pytest.approx(means[loss].mean(), rel=1e-5)


def test_a_thousand_classes_take_two_rows():
    y = np.arange(3000) % 999
    logits = np.float32(GENERATOR.normal(size=(3000, 1000))) + 9 * np.eye(1000, dtype="f4")[y]
    found = bounds.report_logits(logits_test=logits, y_test=y)
    assert (len(found.per_class), found.per_class[999], found.class_errors[999]) == (1000, 1, None)
    assert len(str(found).splitlines()) < 40
    assert "holdout_certificate" in found.headline()


def test_a_group_is_one_point_and_one_that_was_trained_on_takes_the_limit():
    names = [*BY_CLASS, "frobenius_certificate"]
    found = classification(groups=GROUPS, groups_test=GROUPS + 100, measures=names)
    means = np.bincount(GROUPS, WRONG) / np.bincount(GROUPS)
    assert (found.n, found.unit) == (20, "groups")
    assert found["test_error"].value == pytest.approx(means.mean())
    # No valid limit from 20 points is below this.
    assert max(means.mean(), 1 - 0.05 ** (1 / 20)) < found["holdout_certificate"].value < 0.5
    assert "on a new group" in found.headline()
    assert "come in groups" in found["frobenius_certificate"].note
    assert found.class_counts == {c: len(set(GROUPS[c == LABELS_TEST])) for c in range(3)}
    assert classification(groups=GROUPS, groups_test=GROUPS)["holdout_certificate"].value == 1
    x_test = np.concatenate([X_TEST[:-1], X[:1]])
    shared = classification(groups=GROUPS, groups_test=GROUPS + 100, x_test=x_test)
    assert "1 of the 20 groups" in shared["holdout_certificate"].note
    assert shared["holdout_certificate"].value > found["holdout_certificate"].value
    for side in "groups", "groups_test":
        with pytest.raises(InputError, match="groups"):
            classification(**{side: GROUPS})


def test_saved_predictions_give_the_same_certificate():
    expected = regression(loss_cap=8, groups=GROUPS, groups_test=GROUPS + 100)
    frame = pd.DataFrame({"age": X_TEST[:, 0], "Pred": (X_TEST @ W)[:, 0], "who": GROUPS})
    given = {"y_test": Y_TEST, "loss": "absolute", "loss_cap": 8}
    found = bounds.report_logits(logits_test=frame, groups_test="who", **given)
    assert found[ERRORS[0]].value == pytest.approx(expected[ERRORS[0]].value, rel=1e-5)
    with pytest.raises(InputError, match="2 columns that may be predictions"):
        bounds.report_logits(logits_test=frame.drop(columns="Pred"), **given)
    with pytest.raises(InputError, match="repeats the target"):
        bounds.report_logits(logits_test=pd.DataFrame({"target": Y_TEST}), **given)
    targets = pd.DataFrame({"a": Y_TEST, "b": -Y_TEST})
    swapped = (targets[["b", "a"]] + 1).add_prefix("pred_")
    found = bounds.report_logits(logits_test=swapped, **given | {"y_test": targets})
    assert found["test_error"].value == pytest.approx(1)


@pytest.mark.slow
def test_the_page_and_the_json_follow_the_loss(tmp_path):
    names = np.array(["<b>", "$x_", "c"])
    found = bounds.report_logits(logits_test=X_TEST @ V, y_test=names[LABELS_TEST], classes=names)
    page = figures.write_bounds_report(found, tmp_path).read_text()
    assert "<td>&lt;b&gt;</td>" in page
    assert json.loads((tmp_path / "bounds.json").read_text())["per_class"] == found.per_class
    assert (tmp_path / "classes.png").exists()
    found = regression(loss_cap=8)
    assert "capped at 8" in figures.write_bounds_report(found, tmp_path).read_text()
    assert {path.name for path in tmp_path.glob("*.png")} == {"predictions.png"}
    stored = json.loads((tmp_path / "bounds.json").read_text())
    assert (stored[ERRORS[0]], stored["upper"]) == (found[ERRORS[0]].value, 8)
