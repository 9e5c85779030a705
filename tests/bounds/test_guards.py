"""`bounds.report` where the data shows that an assumption fails. Labels are from a fair coin."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from uc_jax import InputError, bounds, measures
from uc_jax.bounds import reference
from uc_jax.data.inputs import as_inputs
from uc_jax.data.repeats import row_ids
from uc_jax.networks.function import Classifier

GENERATOR = np.random.default_rng(0)
X, FRESH = np.float32(GENERATOR.normal(size=(2, 400, 800)))
Y, FRESH_Y = GENERATOR.integers(2, size=(2, 400))
MEMORISED = np.float32(np.linalg.lstsq(X, 2.0 * Y[:, None] - 1)[0])


def report(x=X, y=Y, params=MEMORISED, apply_fn=lambda w, x: x.astype(float) @ w, **options):
    return bounds.report(apply_fn, params, x, y, flatness=False, **options)


def binomial_limit(errors, n):
    return pytest.approx(stats.beta.ppf(0.95, errors + 1, n - errors))


@pytest.mark.parametrize(
    "rows", [slice(100, 200), slice(None, None, 4), GENERATOR.permutation(400)]
)
@pytest.mark.parametrize("stored", [np.float32, np.float64, np.float16, jnp.bfloat16, pd.DataFrame])
def test_test_rows_among_the_training_rows_count_as_errors(rows, stored):
    row = report(x_test=stored(X[rows]), y_test=Y[rows])["holdout_certificate"]
    assert row.value == 1
    assert f"{len(Y[rows])} of the {len(Y[rows])} test points equal a training point" in row.note
    assert "natural_repeats" in row.note


def test_a_few_natural_repeats_cost_just_those_rows_and_the_option_lifts_that():
    y = (FRESH @ MEMORISED)[:, 0] > 0
    test = {"x_test": np.r_[FRESH, X[5:8]], "y_test": np.r_[y, Y[5:8]]}
    guarded, lifted = (report(**test, natural_repeats=lift) for lift in (False, True))
    assert guarded["holdout_certificate"].value == binomial_limit(3, 403)
    assert lifted["holdout_certificate"].value == binomial_limit(0, 403)
    assert guarded["test_error"].value == 0


def test_the_training_set_passed_twice_is_refused_unless_vouched_for():
    with pytest.raises(InputError, match="natural_repeats"):
        report(x_test=X, y_test=Y)
    assert report(x_test=X, y_test=Y, natural_repeats=True)["test_error"].value == 0


@pytest.mark.parametrize(
    ("copies", "errors", "n"), [([300] * 6, 1, 6), ([900] + [1] * 5, 900, 905)]
)
def test_copies_give_the_larger_of_the_figures_with_and_without_them(copies, errors, n):
    y = ((FRESH[:6] @ MEMORISED)[:, 0] > 0) ^ (np.arange(6) == 0)
    found = report(x_test=FRESH[:6].repeat(copies, axis=0), y_test=y.repeat(copies))
    assert found["holdout_certificate"].value == binomial_limit(errors, n)
    assert "are copies" in found["holdout_certificate"].note


def test_copies_of_training_rows_do_not_lower_a_norm_certificate():
    plain, copied = report(X[:20], Y[:20]), report(X[:20].repeat(50, axis=0), Y[:20].repeat(50))
    for name in "covering", "pac_bayes", "frobenius", "vc":
        row = copied[f"{name}_certificate"]
        assert row.log10 == pytest.approx(plain[row.name].log10)
        assert "980 of the 1,000 training points are copies" in row.note


@pytest.mark.parametrize("share", [0.9999, 0.5])
def test_a_checkpoint_from_training_is_no_reference_unless_vouched_for(share):
    start = np.float32(share * MEMORISED + (1 - share) * 0.03 * GENERATOR.normal(size=(800, 1)))
    found, from_zero = report(init_params=start), report()
    for name in "covering_certificate", "pac_bayes_certificate":
        assert found[name].log10 == from_zero[name].log10
        assert "already classify" in found[name].note
    assert found["distance_from_init"].value == pytest.approx(np.linalg.norm(MEMORISED - start))
    vouched = report(init_params=start, pretrained=True)
    assert vouched["pac_bayes_certificate"].log10 < from_zero["pac_bayes_certificate"].log10


def test_a_random_start_that_is_lucky_on_easy_data_stays_the_reference():
    x = np.float32(GENERATOR.normal(size=(400, 2)) + 4 * (2 * Y[:, None] - 1))
    found = report(x, params=np.float32([[2], [2]]), init_params=np.float32([[0.3], [0.8]]))
    assert "reference is zero" not in found["covering_certificate"].note


def test_trained_statistics_in_the_initial_weights_are_no_reference():
    model, x = nn.Sequential([nn.Dense(4), nn.BatchNorm(True), nn.relu, nn.Dense(2)]), X[:, :5]
    initial = model.init(jax.random.key(0), x)
    trained = {
        "params": jax.tree.map(lambda w: 1.001 * w, initial["params"]),
        "batch_stats": jax.tree.map(lambda value: 0 * value + 0.01, initial["batch_stats"]),
    }
    mixed = initial | {"batch_stats": trained["batch_stats"]}
    honest, guarded, vouched = (
        report(x, Y, trained, model.apply, init_params=start, pretrained=lift)[
            "covering_certificate"
        ]
        for start, lift in [(initial, False), (mixed, False), (mixed, True)]
    )
    assert guarded.log10 == honest.log10 > vouched.log10 + 0.5
    assert "running statistics" in guarded.note


def test_a_certificate_that_the_test_points_refute_gives_way_to_the_hold_out_bound():
    found = report(init_params=0.9999 * MEMORISED, pretrained=True, x_test=FRESH, y_test=FRESH_Y)
    assert found["pac_bayes_certificate"].value == found["holdout_certificate"].value > 0.5
    assert "CONTRADICT" in found["pac_bayes_certificate"].note


@pytest.mark.parametrize(
    "rounded", [lambda x: x.round(3), lambda x: np.float32(np.float16(x)), lambda x: x / 3 * 3]
)
def test_a_twin_that_was_rounded_is_a_twin(rounded):
    assert report(x_test=rounded(X[::4]), y_test=Y[::4])["holdout_certificate"].value == 1


@pytest.mark.parametrize("dimension", [1, 2, 3])
@pytest.mark.parametrize("n", [100, 3000, 30_000])
def test_independent_rows_that_lie_close_together_are_no_twins(dimension, n):
    x = np.random.default_rng(n).standard_cauchy(size=(n, dimension))
    assert len(np.unique(row_ids(x)[0])) == len(np.unique(np.float32(x), axis=0))


@pytest.mark.parametrize("head", [[[-1, 1], [1, -1]], [[0, 0], [0, 0]], [[0.3, 0.2], [0.4, 0.1]]])
def test_a_trained_body_under_another_last_layer_is_no_reference(head):
    body = np.c_[-MEMORISED, MEMORISED]
    found = report(
        params=[body, np.eye(2, dtype=np.float32)],
        apply_fn=lambda p, x: nn.relu(x @ p[0]) @ p[1],
        init_params=[body, np.float32(head)],
    )
    assert "features trained on them" in found["pac_bayes_certificate"].note


def test_random_weights_are_not_taken_for_trained_ones_on_easy_data():
    x = np.float32(GENERATOR.normal(size=(400, 10)) + 2 * Y[:, None] - 1)
    params = [np.zeros((10, 16), np.float32), np.zeros((16, 2), np.float32)]
    classifier = Classifier(lambda p, x: nn.relu(x @ p[0]) @ p[1], params, x)
    draws = (
        {name: np.float32(GENERATOR.normal(size=w.shape)) for name, w in classifier.weights.items()}
        for _ in range(150)
    )
    assert (
        sum(reference._predicts(classifier.replacing(w), as_inputs("x", x), Y) for w in draws) <= 1
    )


@pytest.mark.parametrize("name", ["id", "PassengerId"])
def test_a_frame_with_an_identifier_is_refused(name):
    frame = pd.DataFrame(X[:, :2]).assign(**{name: GENERATOR.choice(10**6, 400)})
    with pytest.raises(InputError, match="numbers the rows"):
        report(frame, params=MEMORISED[:3])


def test_a_matrix_with_one_counting_column_is_refused_and_a_grid_is_not():
    with pytest.raises(InputError, match="column 2 of x numbers the rows"):
        report(np.c_[X[:, :2], GENERATOR.permutation(500)[:400]], params=MEMORISED[:3])
    grid = np.arange(800).reshape(400, 2)
    assert report(grid, params=np.float32([[1], [1]]))["train_error"].value == np.mean(Y == 0)


def test_test_rows_that_are_noisy_copies_give_no_hold_out_bound():
    noisy = X + np.float32(GENERATOR.normal(0, 0.02, X.shape))
    found = report(x_test=noisy, y_test=Y)
    assert np.isnan(found["holdout_certificate"].value)
    assert "lie nearer" in found["holdout_certificate"].note
    assert found["test_error"].value == 0


def test_test_rows_of_another_law_keep_a_hold_out_bound_for_that_law():
    found = report(x_test=255 * FRESH, y_test=FRESH_Y)
    errors = round(400 * found["test_error"].value)
    assert found["holdout_certificate"].value == binomial_limit(errors, 400)
    assert "for their law" in found["holdout_certificate"].note


def test_augmented_training_rows_keep_their_measures_and_a_clean_hold_out_bound():
    x, x_test = np.float32(GENERATOR.normal(size=(2, 2000, 10)))
    x, w = np.r_[x, x[:, ::-1]], np.ones((10, 1), np.float32)
    test = {"x_test": x_test, "y_test": x_test.sum(axis=1) > 0}
    found = report(x, x.sum(axis=1) > 0, w, **test)
    assert found["holdout_certificate"].value == binomial_limit(0, 2000)
    assert found["parameter_norm"].value == pytest.approx(10**0.5)
    assert "not independent" in found["vc_certificate"].note
    certificates = found.to_frame().query("kind == 'certificate'")["value"][3:]
    assert not (certificates < 1).any()


def test_a_guard_on_the_reference_never_lowers_a_certificate():
    """It reads the labels, so picking the smaller figure by it would add to δ."""
    far = 5 * MEMORISED
    guarded, given = (report(init_params=far, pretrained=vouched) for vouched in (False, True))
    for name in "covering_certificate", "pac_bayes_certificate":
        assert "already classify" in guarded[name].note
        assert guarded[name].log10 == given[name].log10 > report()[name].log10


def test_latex_keeps_an_estimates_uncertainty():
    estimate = measures.Measure("estimate", lambda context: measures.Value(3.0, "", 0.25))
    assert r"3 ${\pm}$ 0.25" in report(measures=[estimate, "train_error"]).to_latex()


def test_weights_written_out_as_numbers_get_no_norm_certificate():
    def written_out(p, x):
        return sum(x[:, i : i + 1] * float(w) for i, w in enumerate(MEMORISED[:20, 0])) @ p

    row = report(params=np.float32([[1]]), apply_fn=written_out)["pac_bayes_certificate"]
    assert np.isnan(row.value)
    assert "numbers that no norm counts" in row.note
