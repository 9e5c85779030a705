"""The losses, against NumPy in float64, and the checks of a user's own."""

import dataclasses
import itertools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from uc_jax import InputError, losses
from uc_jax.data import Dataset
from uc_jax.networks.function import Classifier
from uc_jax.pac_bayes.predictor import errors_of

LOGITS = np.float32(list(itertools.product([-1, 0, 1e-30, 2], repeat=3))).repeat(3, axis=0)
Y = np.arange(len(LOGITS), dtype=np.int32) % 3


def test_a_point_is_right_only_if_its_label_has_the_only_largest_logit():
    expected = [any(z[k] >= z[y] for k in {0, 1, 2} - {y}) for z, y in zip(LOGITS, Y, strict=True)]
    np.testing.assert_array_equal(losses.zero_one(LOGITS, Y), expected)


def test_a_single_logit_decides_by_its_sign_and_a_nan_is_an_error():
    logits = np.float32([[-1], [-1], [0], [0], [1], [1], [np.nan], [np.nan]])
    assert losses.zero_one(logits, np.arange(8) % 2).tolist() == [0, 1, 1, 1, 1, 0, 1, 1]


def test_a_drawn_networks_ties_are_counted_as_it_predicts_them():
    classifier = Classifier(lambda w, x: w * x, np.float32(1), LOGITS)
    wrong = [y != list(z).index(max(z)) for z, y in zip(LOGITS, Y, strict=True)]
    np.testing.assert_array_equal(errors_of(classifier, Dataset(LOGITS, Y)), wrong)


GENERATOR = np.random.default_rng(0)
Z, REALS = np.float32(3 * GENERATOR.normal(size=(40, 4))), 3 * GENERATOR.normal(size=(40, 4))
LABELS = np.arange(40, dtype=np.int32) % 4
P = special.softmax(np.float64(Z), axis=1)
SIGMOID = special.expit(np.float64(Z[:, 0]) * (2 * (LABELS % 2) - 1))
BUILT_IN = {
    "top_2": (losses.top_k(2), Z, LABELS, (Z.argsort()[:, :2] == LABELS[:, None]).any(axis=1)),
    "brier": (losses.brier, Z, LABELS, ((P - np.eye(4)[LABELS]) ** 2).sum(axis=1)),
    "brier, one logit": (losses.brier, Z[:, :1], LABELS % 2, 2 * (1 - SIGMOID) ** 2),
    "log": (losses.log_loss(0.1, 4), Z, LABELS, -np.log(0.9 * P[range(40), LABELS] + 0.025)),
    "log, one logit": (
        losses.log_loss(0.1, 2),
        Z[:, :1],
        LABELS % 2,
        -np.log(0.9 * SIGMOID + 0.05),
    ),
    "hamming": (losses.hamming, Z, np.int32(REALS > 0), (Z * REALS < 0).mean(axis=1)),
    "absolute": (
        losses.absolute_error(4.3),
        Z[:, :1],
        REALS[:, 0],
        np.minimum(abs(Z - REALS), 4.3)[:, 0],
    ),
    "squared": (
        losses.squared_error(0.1),
        Z / 30,
        REALS / 30,
        (np.minimum(abs(Z / 30 - REALS / 30), 0.1) ** 2).mean(axis=1),
    ),
}


@pytest.mark.parametrize(("loss", "z", "y", "expected"), BUILT_IN.values(), ids=BUILT_IN)
def test_a_built_in_loss_has_its_formula_and_keeps_to_its_limits(loss, z, y, expected):
    np.testing.assert_allclose(loss.evaluate(z, y), expected, rtol=1e-12, atol=1e-14)
    extreme = z * np.float32([1e30, 1e4, np.inf, np.nan, 0]).repeat(8)[:, None]
    found = np.float64(jax.jit(loss)(extreme, y))
    assert found.min() >= 0
    assert loss.upper * (1 - 1e-6) <= found[24:32].min() <= found.max() <= loss.upper


@pytest.mark.parametrize("loss", [losses.balanced, *(case[0] for case in BUILT_IN.values())])
def test_a_built_in_loss_is_rebuilt_from_json(loss):
    description = json.loads(json.dumps(losses.describe(loss)))
    assert {losses.rebuild(description), losses.rebuild(description, loss)} == {loss}
    with pytest.raises(InputError, match="give no other loss"):
        losses.rebuild(description, "top_3")


def own(function, upper=1.0, **more):
    return losses.Loss(function, upper, "absolute", **more)


def test_a_users_loss_must_be_given_again_even_under_a_built_in_name():
    loss = own(lambda z, y: z[0], targets="values")
    description = losses.describe(loss)
    assert losses.rebuild(description, dataclasses.replace(loss, targets=None)) == loss
    for given in None, "absolute", dataclasses.replace(loss, upper=2):
        with pytest.raises(InputError, match="give"):
            losses.rebuild(description, given)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (own(lambda z, y: z[0]), "cap it at its upper limit, 1"),
        (own(lambda z, y: jnp.tanh(jnp.log(z[0]))), "is NaN on a point"),
        (own(lambda z, y: jnp.tanh(z[0]), lower=0), "below its lower limit"),
        (own(lambda z, y: jnp.tanh(z[0]) ** 2, is_zero_one=True), "0 or 1"),
        (own(lambda z, y: jnp.tanh(z)), r"one number an example, not shape \(4,\)"),
    ],
)
def test_a_loss_that_breaks_its_declaration_is_an_error(loss, message):
    with pytest.raises(InputError, match=message):
        loss.evaluate(Z, LABELS)


def test_rounding_past_a_users_limit_is_not():
    loss = own(lambda z, y: jnp.float32([0, 0.1])[y % 2], 0.1)
    assert loss.evaluate(Z, LABELS).tolist() == [0, 0.1] * 20


def test_names_and_their_flags():
    assert losses.named("squared", 3) == losses.squared_error(3.0) != losses.squared_error(4)
    assert losses.named("top_5") == losses.top_k(5)
    assert losses.for_model(losses.named("log"), 1, Y).upper == pytest.approx(np.log(200))
    for wrong in ["absolute"], ["brier", 3], ["absolute", 3, 0.1], ["mse"], [losses.log_loss]:
        with pytest.raises(InputError, match="loss"):
            losses.named(*wrong)
    with pytest.raises(InputError, match="more than 3 classes"):
        losses.for_model(losses.top_k(3), 3, Y)
    with pytest.raises(InputError, match="must be a JAX function of 3 outputs"):
        losses.for_model(own(lambda z, y: float(z[0])), 3, Y)


BY_CLASS = own(lambda z, y: 1 - jax.nn.softmax(z)[y])
FIRST = own(lambda z, y: jnp.tanh(abs(z[0] - y)))


@pytest.mark.parametrize(
    ("loss", "y", "outputs", "kind"),
    [
        (BY_CLASS, Y, None, "classes"),
        (BY_CLASS, ["a", "b"], None, "classes"),
        (own(lambda z, y: (y == 0) & (z.argmax() == 1)), Y % 2, None, "classes"),
        (BY_CLASS, Y + 3, None, None),
        (BY_CLASS, np.eye(3), 3, None),
        (FIRST, Y + 3, None, "values"),
        (FIRST, Y, None, "values"),
        (own(lambda z, y: jnp.tanh(abs(z - y)).mean()), Y, None, "values"),
        (FIRST, Y % 2, 1, "classes"),
        (FIRST, REALS, None, "values"),
        (FIRST, REALS > 0, 4, "labels"),
        ("absolute", Y, None, "values"),
    ],
)
def test_a_function_never_gets_other_numbers_than_were_given(loss, y, outputs, kind):
    if kind:
        assert losses.kind_of_targets(loss, y, outputs) == kind
    else:
        with pytest.raises(InputError, match="does not say what its targets are"):
            losses.kind_of_targets(loss, y, outputs)


def test_the_default_cap_follows_the_spread_and_not_the_centre():
    assert losses.default_cap(1e6 + np.array([-3.2, 0, 0, 3.25])) == 6.5
    assert losses.default_cap(np.array([[0, -1e-3], [0, 1.01e-3]])) == 0.0041
    with pytest.raises(InputError, match="--loss_cap"):
        losses.default_cap(np.ones(5))
