"""A network that is no better than chance is said to be so first, with the likely cause."""

import numpy as np
import pytest

from uc_jax import bounds

GENERATOR = np.random.default_rng(0)
Y = np.arange(400) % 4
MEANS = GENERATOR.random((4, 6, 6, 3))
X = np.float32(MEANS[Y] + GENERATOR.normal(0, 0.3, (400, 6, 6, 3)))
NEAREST_MEAN = np.float32(MEANS.reshape(4, -1).T), np.float32(-(MEANS**2).sum((1, 2, 3))[None] / 2)
NAMES = np.array(["top", "shoe", "bag", "coat"])


def report(x=X, y=Y, params=NEAREST_MEAN, **options):
    def model(p, x):
        return x.reshape(len(x), -1) @ p[0] + p[1]

    return bounds.report(model, params, x, y, measures=["train_error"], **options)


@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        ({"y": NAMES[Y]}, "--classes=top,shoe,bag,coat"),
        ({"y": np.array([1, 0, 2, 3])[Y]}, "--classes=1,0,2,3"),
        ({"x": X.transpose(0, 3, 1, 2).reshape(X.shape)}, "channel axis"),
        ({"x": X / 255}, "--input_scale=255"),
        ({"params": (NEAREST_MEAN[0] * 0, NEAREST_MEAN[1])}, "--params"),
    ],
)
def test_the_first_line_names_the_cause(slip, cause):
    found = report(**slip)
    assert str(found).startswith("warning: THE TRAINING ERROR OF")
    assert cause in found.facts["warning"]


@pytest.mark.parametrize("noise", [0, 0.3, 0.6])
def test_a_network_that_has_learnt_gets_no_warning(noise):
    y = np.where(GENERATOR.random(400) < noise, GENERATOR.integers(4, size=400), Y)
    assert "warning" not in report(y=y).facts


def test_the_constant_predictor_stands_beside_the_errors():
    found = report(x_test=X[:10] + 1, y_test=[0] * 9 + [1])
    assert "0.7500 of the points, and 0.1000 of the test points" in found.facts["baseline"]
