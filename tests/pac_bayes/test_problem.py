"""What `certify` fixes before training: targets, groups and missing cells, and what they cost."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from uc_jax import losses, pac_bayes
from uc_jax._checks import InputError
from uc_jax.pac_bayes import Settings, built_in, certification
from uc_jax.pac_bayes.guards import ZERO_MEAN_CHARGE

KEY, N = jax.random.key(0), 256
_generator = np.random.default_rng(0)
X = _generator.normal(size=(N, 4)).astype(np.float32)
NOISE = _generator.normal(size=N)
VALUES, LABELS = X[:, 0] + 0.1 * NOISE, (X[:, 0] > 0).astype(int)
GROUPS = _generator.integers(80, size=N)
QUICK = Settings(steps=300, draws=2000, candidates=16)
INDICATORS = "indicators of missing cells"


@pytest.fixture
def built(monkeypatch):
    """Gives the problem of these arguments of `certify`, unrotated, and trains nothing."""

    class BuiltError(Exception):
        pass

    def stop(problems, *_):
        raise BuiltError(problems[0])

    def build(*arguments, **options):
        with pytest.raises(BuiltError) as raised:
            pac_bayes.certify(KEY, *arguments, **{"x": X} | options)
        return raised.value.args[0]

    monkeypatch.setattr(certification, "train_the_best", stop)
    return build


def two_layers(params, x):
    return jax.nn.relu(x @ params["first"]) @ params["last"] + params["bias"][None]


def weights_for(x, y=None):
    """Random weights, with a last layer that is fitted to any `y` by least squares."""
    generator = np.random.default_rng(1)
    first, last = generator.normal(size=(x.shape[1], 48)), generator.normal(size=(48, 1))
    if y is not None:
        last = np.linalg.lstsq(np.maximum(x @ first, 0), y[:, None] - y.mean())[0]
    return jax.tree.map(np.float32, {"first": first, "last": last, "bias": np.zeros(1)})


@pytest.mark.parametrize("prior", ["data_free", "learnt"])
@pytest.mark.parametrize("model", [None, nn.Dense(1)])
def test_no_target_of_the_n_points_shapes_the_prior_or_the_cap(built, prior, model):
    options = {"loss": "absolute", "settings": Settings(prior=prior)}
    first = built(model, y=VALUES + 50, **options)
    y = VALUES + 50
    y[first.split.bound] = 1000 * NOISE[first.split.bound]
    second = built(model, y=y, **options)
    assert first.design == second.design
    assert (first.loss, first.target_scale) == (second.loss, second.target_scale)
    jax.tree.map(np.testing.assert_array_equal, first.initial, second.initial)
    start = first.design.targets.restored(first.network.classifier.logits(first.points.x))
    np.testing.assert_allclose(start, np.median(y[first.split.prior]), rtol=1e-6)
    assert f"cap of {first.loss.cap:g} was taken from the targets of" in " ".join(first.notes)


@pytest.mark.parametrize(
    "loss",
    [
        losses.squared_error(2e-3),
        losses.Loss(lambda z, y: jnp.minimum(abs(z - y).sum(), 0.01), 0.01, "own", 0, "values"),
    ],
)
@pytest.mark.parametrize("sizes", [(1e-3, 1e-3), (1e-3, 1e-5)])
def test_the_standardised_loss_is_the_same_share_of_its_limit(built, loss, sizes):
    problem = built(y=X[:, :2] * np.array(sizes) + 0.01, loss=loss)
    outputs, trained_on = np.asarray(X[problem.split.bound, 2:]), problem.standardised()
    expected = loss.evaluate(problem.design.targets.restored(np.float64(outputs)), problem.points.y)
    found = trained_on.loss(outputs, trained_on.points.y) / trained_on.loss.upper
    np.testing.assert_allclose(found, expected / loss.upper, atol=1e-5)
    np.testing.assert_array_less(abs(np.log(trained_on.points.y.std(axis=0))), 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "absolute", "settings": Settings(scaling_points=0)}, "a default cap must come"),
        ({"loss": losses.absolute_error(1), "settings": Settings(scaling_points=0)}, "centre"),
        ({"loss": "absolute", "classes": [0, 1]}, "classes is for a loss on classes"),
        ({"loss": "balanced", "settings": Settings(candidates=0)}, "only a drawn network"),
        ({"loss": "brier", "own_network": (two_layers, {}), "unlabelled": X}, "not the brier"),
        ({"groups": GROUPS, "own_network": (two_layers, {}), "unlabelled": X}, "have groups"),
        (
            {
                "groups": GROUPS,
                "split": pac_bayes.split_points(KEY, N, 0.5),
                "settings": Settings(prior="learnt"),
            },
            "cuts a group",
        ),
        ({"x": np.where(X > 2, np.nan, X), "apply_fn": nn.Dense(2)}, "NaN|missing"),
        ({"x": np.where(X > 2, np.nan, X), "features": np.tanh}, "NaN|missing"),
        ({"features": lambda x: np.where(x > 2, np.nan, x)}, "features give a NaN"),
        ({"y": np.where(X[:, 0] > 2, np.nan, VALUES), "loss": "absolute"}, "point"),
    ],
)
def test_what_cannot_be_certified_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        pac_bayes.certify(KEY, **{"x": X, "y": LABELS} | options)


@pytest.mark.parametrize("prior", ["data_free", "learnt"])
def test_every_split_keeps_the_groups_whole(built, prior):
    problem = built(y=LABELS, groups=GROUPS, test_fraction=0.25, settings=Settings(prior=prior))
    count = len(set(GROUPS))
    left = count - math.ceil(count / 4)
    taken = round(left * 5 / 6) if prior == "learnt" else left // 4
    assert problem.findings.test.units == count - left
    assert problem.units == problem.findings.bound.units == left - taken
    assert not problem.findings.test.twins.any()


def test_a_group_that_shares_a_row_with_the_prior_is_lost_whole(built):
    options = {"y": VALUES, "loss": "absolute", "groups": GROUPS}
    split, x = built(**options).split, X.copy()
    row = split.bound[np.bincount(GROUPS)[GROUPS[split.bound]].argmax()]
    x[row] = x[split.prior[0]]
    repeats = built(x=x, **options).findings.bound
    for sample in repeats.unit_losses(np.zeros(len(split.bound)), 3.0):
        assert sorted(sample)[-2:] == [0, 3]


def test_indicators_are_free_only_where_the_split_shows_them(built):
    complete, x = built(y=LABELS), X.copy()
    assert complete.transform.indicated is None
    assert INDICATORS not in complete.charges
    x[complete.split.prior[0], 2] = x[complete.split.bound[:9], 2] = np.nan
    free = built(x=x, y=LABELS)
    assert (free.transform.indicated.tolist(), free.charges) == ([2], complete.charges)
    np.testing.assert_allclose(free.transform.shift, np.nanmean(x[free.split.prior], 0), atol=1e-6)
    np.testing.assert_array_equal(np.asarray(free.points.x)[:10, 4] > 0, np.arange(10) < 9)
    np.testing.assert_array_equal(np.asarray(free.points.x)[:9, 2], 0)
    x[complete.split.bound[0], 1] = np.nan
    paid = built(x=x, y=LABELS)
    assert (len(paid.transform.indicated), paid.charges[INDICATORS]) == (4, math.log(5))


@pytest.mark.parametrize(
    "options",
    [
        {"settings": Settings(scaling_points=0)},
        {"settings": Settings(prior="learnt")},
        {"scale_inputs": False},
    ],
)
def test_new_rows_are_filled_as_the_counted_ones_are(built, options):
    x = np.where(X > 1.5, np.nan, X + 100)
    x[:, 3] = np.nan
    problem = built(x=x, y=LABELS, **options)
    found = problem.transform._replace(rotation=None)(x[problem.split.bound])
    assert np.isfinite(found).all()
    np.testing.assert_array_equal(found, problem.points.x)


@pytest.mark.parametrize("y", [NOISE, np.exp(2 * NOISE)], ids=["normal", "skewed"])
def test_weights_that_were_fitted_to_real_targets_are_no_prior(built, y):
    x = np.random.default_rng(2).normal(size=(N, 20)).astype(np.float32)
    options = {"x": x, "y": y, "loss": losses.absolute_error(3)}
    assert ZERO_MEAN_CHARGE not in built(two_layers, weights_for(x), **options).charges
    problem = built(two_layers, weights_for(x, y), **options)
    assert problem.charges[ZERO_MEAN_CHARGE] == math.log(5)
    assert not problem.initial["first"].any()


def test_weights_that_rank_a_rare_class_are_no_prior_for_the_balanced_error(built):
    x = np.random.default_rng(2).normal(size=(N, 20)).astype(np.float32)
    y = (NOISE > 1.3).astype(int)
    params = weights_for(x, y) | {"bias": np.float32([-5])}
    assert (two_layers(params, x) < 0).all()
    assert ZERO_MEAN_CHARGE in built(two_layers, params, x=x, y=y, loss="balanced").charges


@pytest.mark.slow
@pytest.mark.parametrize(("offset", "size"), [(1e9, 1.0), (0.0, 1e-25)])
def test_a_regression_predicts_what_was_counted_in_any_units(offset, size):
    frame, y = pd.DataFrame(X, columns=list("abcd")), offset + size * VALUES
    result = pac_bayes.certify(KEY, x=frame, y=y, loss="squared", hidden=0, settings=QUICK)
    predicted = result.predict(frame.assign(y=y, patient="A").iloc[:, ::-1])
    capped = np.minimum((predicted - y) ** 2, result.design.loss["upper"])[result.split.bound]
    assert result.drawn.train_error == pytest.approx(capped.mean(), rel=1e-9, abs=0)
    # A network that had lost the targets to rounding would be no better than a constant.
    assert capped.mean() < 0.75 * result.drawn.baseline


@pytest.mark.slow
def test_a_label_is_learnt_from_which_cells_are_missing():
    y, x = (NOISE > 0).astype(int), X.copy()
    x[y == 1, 1] = np.nan
    result = pac_bayes.certify(KEY, x=x, y=y, loss="log", hidden=0, settings=QUICK)
    assert np.mean(result.predict(x) != y) < 0.02
    chances = result.predict_proba(x)[np.arange(N), y][result.split.bound]
    assert result.drawn.train_error == pytest.approx(-np.log(chances).mean(), rel=1e-9)


@pytest.mark.slow
def test_several_labels_are_predicted_as_rows_of_zeros_and_ones():
    y = (X[:, :3] > 0).astype(int)
    result = pac_bayes.certify(KEY, x=X, y=y, loss="hamming", hidden=0, settings=QUICK)
    wrong = (result.predict(X) != y)[result.split.bound].mean()
    assert result.drawn.train_error == pytest.approx(wrong, rel=1e-9)
    assert wrong < 0.15


def test_units_on_few_columns_keep_the_variance_of_dense_ones():
    kernel, order = np.random.default_rng(0).normal(size=(2, 6, 8000))
    found = built_in._on_few_columns(kernel, order)
    assert np.bincount((found != 0).sum(axis=0)).tolist() == [0, 4000, 2000, 0, 0, 0, 2000]
    np.testing.assert_allclose(np.mean(found**2, axis=1), 1, atol=0.15)
