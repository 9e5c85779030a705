"""The result for any loss, for groups and for a learnt prior: its figures, folder and checks."""

import dataclasses
import json
import math
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

from uc_jax import InputError, bounds, experiments, losses, pac_bayes, theory
from uc_jax.bounds.table import rounded_up
from uc_jax.data import Dataset
from uc_jax.pac_bayes.folder import read_fields
from uc_jax.pac_bayes.monte_carlo import errors_by_point
from uc_jax.pac_bayes.randomised import RandomisedNetwork

KEY, N, DELTA = jax.random.key(0), 300, 0.035
QUICK = {"steps": 60, "prior_steps": 200, "batch_size": 32, "draws": 3000, "candidates": 2}
GENERATOR = np.random.default_rng(0)
X = np.float32(GENERATOR.normal(size=(N, 3)))
VALUES = 1e7 + 10 * X[:, 0].astype(float) + GENERATOR.exponential(2, N)
LABELS = np.array([7, 3, 5])[np.digitize(X[:, 1] + GENERATOR.normal(0, 0.2, N), [0, 1])]
GROUPS = np.sort(GENERATOR.integers(150, size=N))


def certify(y, changes=None, **given):
    settings = pac_bayes.Settings(**QUICK | (changes or {}))
    return pac_bayes.certify(KEY, x=X, y=y, settings=settings, hidden=0, **given)


def kl_limit(errors, n, nats):
    def excess(p):
        return (
            n * (special.rel_entr(errors / n, p) + special.rel_entr(1 - errors / n, 1 - p)) - nats
        )

    return 1 if errors == n else optimize.brentq(excess, errors / n, 1 - 1e-15)


def paid(drawn):
    return drawn.log_ratio + math.log(drawn.candidates) + sum(drawn.charges.values())


def faults(result, y, changes, **given):
    changed = dataclasses.replace(result, drawn=result.drawn._replace(**changes))
    return " ".join(changed.verify(KEY, X, y, **given).faults)


@pytest.fixture(scope="module")
def regression():
    return certify(VALUES, loss="absolute", loss_cap=8, groups=GROUPS)


@pytest.fixture(scope="module")
def learnt():
    changes = {"prior": "learnt", "prior_fraction": 0.5, "design_bits": 2, "attempt": 2}
    return certify(LABELS, changes | {"prior_learning_rate": 0.1})


@pytest.mark.slow
def test_a_regression_on_groups_is_certified_for_the_function_that_predicts(regression):
    rows, drawn = regression.split.bound, regression.drawn
    each = np.minimum(abs(regression.predict(X) - VALUES), 8)[rows]
    means = np.array([each[GROUPS[rows] == x].mean() for x in np.unique(GROUPS[rows])])
    assert (drawn.n, drawn.unit, drawn.loss) == (len(means), "groups", "absolute")
    assert (drawn.train_error, drawn.at_upper) == pytest.approx((means.mean(), np.mean(each == 8)))
    assert drawn.certificate == pytest.approx(theory.betting_bound(means, paid(drawn), DELTA, 8))
    # A linear model's scales are mixed into its density ratio.
    assert not drawn.charges
    assert (drawn.per_class, drawn.balanced, drawn.compared) == (None, None, None)
    np.testing.assert_allclose(regression.predictions["prediction"], regression.predict(X)[rows])
    np.testing.assert_array_equal(regression.predictions["target"], VALUES[rows])
    for words in "absolute error, capped at 8,", "new group", "best constant":
        assert words in repr(regression)
    assert rounded_up(drawn.certificate) in repr(regression).split(". ")[0]


@pytest.mark.slow
def test_the_randomised_predictor_of_a_regression_takes_the_kl_bound_over_groups(regression):
    found, rows = regression.certificate, regression.split.bound
    assert (found.n, found.draws) == (regression.drawn.n, found.n * math.ceil(3000 / len(rows)))
    mean = kl_limit(found.errors, found.draws, -math.log(DELTA * 2 / 7))
    nats = found.kl + sum(found.charges.values()) + math.log(2 * found.n**0.5 / (DELTA * 5 / 7))
    assert found.certificate == pytest.approx(8 * kl_limit(mean * found.n, found.n, nats))


@pytest.mark.slow
def test_a_regression_is_stored_without_its_targets_and_verified(regression, tmp_path):
    stored = experiments.load_certificate(regression.save(tmp_path))
    assert json.loads((tmp_path / "certificate.json").read_text())["format_version"] == 2
    assert (stored.drawn, stored.certificate) == (regression.drawn, regression.certificate)
    assert (stored.loss, stored.predictions) == (losses.absolute_error(8), None)
    np.testing.assert_array_equal(stored.predict(X), regression.predict(X))
    assert not stored.verify(KEY, X, VALUES, groups=GROUPS).faults
    with pytest.raises(InputError, match="other points"):
        stored.verify(KEY, X, VALUES)
    low = {"certificate": 0.99 * stored.drawn.certificate, "upper": 9.0}
    found = faults(stored, VALUES, low, groups=GROUPS)
    assert "less than its parts give" in found
    assert "loss or cap" in found
    targets = stored.design.targets._replace(shift=(VALUES.mean(),))
    moved = dataclasses.replace(stored, design=dataclasses.replace(stored.design, targets=targets))
    assert "centre and scale" in faults(moved, VALUES, {}, groups=GROUPS)


@pytest.mark.slow
def test_targets_that_were_rounded_on_their_way_through_text_still_verify(regression):
    assert not regression.verify(KEY, X, np.nextafter(VALUES, 0), groups=GROUPS).faults


@pytest.mark.slow
def test_no_stored_setting_lets_a_groups_rows_count_as_independent(regression):
    found, rows = regression.certificate, len(regression.split.bound)
    draws = found.draws // found.n * rows
    counted = round(found.errors / found.draws * draws), draws
    by_rows = pac_bayes.finish_certificate(*counted, found.kl, rows, DELTA, found.charges)
    changed = dataclasses.replace(
        regression,
        design=dataclasses.replace(regression.design, guarded=False),
        certificate=found._replace(
            certificate=8.0001 * by_rows.certificate, n=rows, errors=counted[0], draws=draws
        ),
    )
    assert "n, δ or the draws" in faults(changed, VALUES, {}, groups=GROUPS)


@pytest.mark.slow
def test_invented_side_figures_are_rejected():
    # With so low a cap, many rows reach it, whichever network is drawn.
    regression = certify(VALUES, loss=losses.absolute_error(1), groups=GROUPS)
    limit = regression.certificate._replace(prior_holdout_certificate=0.01)
    changed = dataclasses.replace(regression, certificate=limit)
    assert regression.drawn.at_upper > 0.1
    found = faults(changed, VALUES, {"at_upper": 0.0}, groups=GROUPS)
    assert "has no hold-out bound" in found
    assert "reach the upper limit" in found


@pytest.mark.slow
def test_a_folder_with_no_number_in_a_numbers_place_is_refused(regression, tmp_path):
    path = regression.save(tmp_path) / "certificate.json"
    stored = json.loads(path.read_text())
    for part, change in [
        ("drawn", {"certificate": None}),
        ("design", {"targets": ["values", [], ["low"], [1]]}),
    ]:
        path.write_text(json.dumps(stored | {part: stored[part] | change}))
        with pytest.raises(InputError, match="damaged"):
            experiments.load_certificate(tmp_path)


def test_a_loss_that_may_expect_probabilities_never_gets_their_logits_unasked():
    def model(w, x):
        return jax.nn.softmax(x @ w)

    loss = losses.Loss(lambda p, y: jnp.minimum(1 - p[y], 1), 1, "doubt")
    w, y = np.eye(3, dtype=np.float32), X.argmax(axis=1)
    for call in (
        lambda: pac_bayes.certify(KEY, model, 0 * w, X, y, loss=loss),
        lambda: bounds.report(model, w, X, y, loss=loss),
        lambda: bounds.report_logits(logits_test=special.softmax(X, 1), y_test=y, loss=loss),
    ):
        with pytest.raises(InputError, match="would get their logits"):
            call()


def test_monte_carlo_adds_other_losses_in_float64():
    mean = {"w": np.float32([[1.0]])}
    points = Dataset(np.float32([[1], [2], [3]]), np.array([1.1, 2 + 1e-9, 30]))
    network = RandomisedNetwork(lambda p, x: x @ p["w"], mean, points.x, targets="values")
    fixed = pac_bayes.Gaussian(mean, {"w": 0 * mean["w"]})
    loss = losses.absolute_error(5.1)
    totals, passes = errors_by_point(KEY, network, fixed, points, 30_000, loss=loss)
    np.testing.assert_allclose(totals / passes, [1.1 - 1, 2 + 1e-9 - 2, 5.1], rtol=1e-11)
    too_large = losses.Loss(lambda z, y: abs(z[0] - y), 5, "uncapped", 0, "values")
    with pytest.raises(InputError, match="upper limit"):
        errors_by_point(KEY, network, fixed, points, 3, loss=too_large)


def test_the_priors_own_network_pays_its_share_of_delta_and_the_charges(learnt):
    drawn, rows = learnt.drawn, learnt.split.bound
    assert drawn.network == "prior"
    assert drawn.compared["prior"] == drawn.certificate < drawn.compared["drawn"]
    np.testing.assert_equal(learnt.drawn_params, learnt.prior.mean)
    wrong, level = (learnt.predict(X) != LABELS)[rows], DELTA / 2 / 2**2 / (2 * 3)

    def limit(wrong, level):
        return stats.beta.isf(level, wrong.sum() + 1, len(wrong) - wrong.sum())

    assert drawn.certificate == pytest.approx(limit(wrong, level))
    assert learnt.certificate.prior_holdout_certificate == pytest.approx(limit(wrong, DELTA / 2**2))
    by_class = {x: wrong[LABELS[rows] == x] for x in (3, 5, 7)}
    assert drawn.per_class == pytest.approx({x: limit(z, level / 3) for x, z in by_class.items()})
    assert drawn.class_errors == pytest.approx({x: z.mean() for x, z in by_class.items()})
    assert drawn.class_counts == {x: len(z) for x, z in by_class.items()}
    assert sum(drawn.penalties().values()) == pytest.approx(-math.log(level))
    assert "the prior's own network" in learnt.summary().headline
    assert "each hold alone" in learnt.summary().caution


def test_every_stored_limit_of_a_learnt_prior_is_recomputed(learnt, tmp_path):
    stored = experiments.load_certificate(learnt.save(tmp_path))
    assert json.loads((tmp_path / "certificate.json").read_text())["format_version"] == 2
    drawn = stored.drawn
    assert drawn == learnt.drawn
    assert not faults(stored, LABELS, {})
    low = {
        "per_class": drawn.per_class | {5: drawn.per_class[5] - 1e-3},
        "balanced": drawn.balanced - 1e-3,
        "compared": drawn.compared | {"drawn": drawn.compared["drawn"] - 0.02},
        "charges": {x: nats for x, nats in drawn.charges.items() if x != "choice of network"},
    }
    found = faults(stored, LABELS, low)
    for fault in "a class's limit", "balanced error's limit", "compared network", "charges":
        assert fault in found
    plain = stored.certificate._replace(prior_holdout_certificate=drawn.train_error)
    changed = dataclasses.replace(stored, certificate=plain)
    found = faults(changed, LABELS, {"network": "drawn"})
    assert "the prior's hold-out bound" in found
    assert "are not the draw" in found


def test_the_text_lists_only_the_worst_of_many_classes(learnt):
    limits = {f"class {index}": index / 1024 for index in range(1000)}
    (line,) = (x for x in learnt.drawn._replace(per_class=limits).lines() if "class errors" in x)
    assert len(line[1]) < 200
    assert "0.9756 for class 999" in line[1]
    assert Decimal(line[1].split(", and ")[1].split()[0]) >= limits["class 994"]


@pytest.mark.slow
def test_a_default_cap_fill_values_and_the_hold_out_bound_are_recomputed(tmp_path):
    x = np.where(np.random.default_rng(1).random(X.shape) < 0.2, np.nan, X * [1, 1e-3, 1e6])
    settings = pac_bayes.Settings(**QUICK)
    options = {"loss": "squared", "hidden": 0, "test_fraction": 0.2}
    found = pac_bayes.certify(KEY, x=x, y=VALUES, settings=settings, **options)
    stored = experiments.load_certificate(found.save(tmp_path))
    assert "No cap was given" in repr(stored)
    assert not stored.verify(KEY, x, VALUES).faults
    shift = stored.transform.shift + 1e-4 * np.eye(len(stored.transform.shift))[1]
    changed = dataclasses.replace(
        stored,
        transform=stored.transform._replace(shift=shift),
        design=dataclasses.replace(stored.design, loss=losses.describe(losses.squared_error(99))),
        drawn=stored.drawn._replace(holdout_certificate=0.99 * stored.drawn.holdout_certificate),
    )
    said = " ".join(changed.verify(KEY, x, VALUES).faults)
    for fault in "inputs' scaling", "cap or limit", "hold-out bound":
        assert fault in said


@pytest.mark.slow
def test_a_charge_too_large_for_a_level_still_gives_a_limit():
    found = certify(LABELS, {"prior": "learnt", "prior_fraction": 0.5, "design_bits": 2000})
    assert 0.999 < found.drawn.compared["prior"] <= 1


@pytest.mark.slow
def test_the_balanced_error_has_class_limits_and_no_randomised_certificate(tmp_path):
    found = certify(LABELS, loss="balanced")
    drawn, rows = found.drawn, found.split.bound
    wrong = (found.predict(X) != LABELS)[rows]
    for label, limit in drawn.per_class.items():
        own = wrong[LABELS[rows] == label]
        nats = paid(drawn) + math.log(2 * len(own) ** 0.5 * 3 / DELTA)
        assert limit == pytest.approx(kl_limit(own.sum(), len(own), nats))
    assert found.summary().certificate == drawn.balanced < np.mean(list(drawn.per_class.values()))
    stored = experiments.load_certificate(found.save(tmp_path))
    assert json.loads((tmp_path / "certificate.json").read_text())["certificate"] is None
    assert (stored.certificate, stored.drawn) == (None, drawn)
    assert not stored.verify(KEY, X, LABELS).faults
    assert "randomised predictor has no certificate" in str(stored.summary())


@pytest.mark.slow
def test_test_points_that_refute_the_figure_raise_the_classes_limits_too(learnt):
    x = np.float32(np.random.default_rng(1).normal(size=(600, 3)))
    test = {"x_test": x, "y_test": np.array([3, 5, 7])[np.digitize(x[:, 1], [0, 1])]}
    changes = {"prior": "learnt", "prior_fraction": 0.5, "prior_learning_rate": 0.1}
    found = certify(LABELS, changes, **test)
    drawn = found.drawn
    assert min(drawn.certificate, drawn.balanced, *drawn.per_class.values()) > 0.9
    assert min(drawn.compared.values()) > 0.9
    assert not found.verify(KEY, X, LABELS, **test).faults
    overall = {"certificate": 1.0, "compared": {"drawn": 1.0, "prior": 1.0}}
    assert "contradict the drawn network's" in faults(learnt, LABELS, overall, **test)


@pytest.mark.slow
def test_your_own_loss_is_given_again_and_no_other_passes(tmp_path):
    def shortfall(outputs, target, factor=1.0):
        return jnp.minimum(factor * (target - outputs[0]) + abs(target - outputs[0]), 20)

    own, y = losses.Loss(shortfall, 20, "shortfall", targets="values"), VALUES - 1e7
    found = certify(y, loss=own)
    assert found.certificate is None
    assert "shortfall loss, with an upper limit of 20," in found.summary().headline
    stored = experiments.load_certificate(found.save(tmp_path))
    np.testing.assert_array_equal(stored.predict(X), found.predict(X))
    assert not stored.verify(KEY, X, y, loss=own).faults
    assert read_fields(tmp_path, pac_bayes.Settings, None, own)["loss"] == own
    for loss, cause in [
        (None, "functions are not stored"),
        (dataclasses.replace(own, upper=21), "upper"),
        (dataclasses.replace(own, function=lambda *x: shortfall(*x, 0.99)), "other values"),
    ]:
        with pytest.raises(InputError, match=cause):
            stored.verify(KEY, X, y, loss=loss)
