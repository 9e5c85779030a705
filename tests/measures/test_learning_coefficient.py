"""The local learning coefficient against the exact values of linear and deep linear models."""

import math

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from scipy import special

from uc_jax import bounds, figures, measures, networks, training
from uc_jax._checks import InputError
from uc_jax.data import Dataset
from uc_jax.measures.learning_coefficient import LearningCoefficient

N = 6000
N_BETA = N / math.log(N)
X = np.random.default_rng(0).normal(size=(N, 20))


def product(layers, x):
    for layer in layers:
        x = x @ layer
    return x


def context(layers, x, y):
    loss = {"loss": "squared", "loss_cap": 1e-3} if y.dtype == float else {}
    return measures.Context(product, [np.float32(w) for w in layers], np.float32(x), y, **loss)


def of_gaussian(curvatures, gamma):
    return np.sum(curvatures / (curvatures + gamma)) / 2


@pytest.fixture(scope="module")
def logistic():
    """Labels, their maximum-likelihood weights by Newton's method, and the Hessian's spectrum."""
    generator, w = np.random.default_rng(1), np.zeros(20)
    y = generator.binomial(1, special.expit(X @ generator.normal(size=20) * 0.3))
    for _ in range(10):
        p = special.expit(X @ w)
        hessian = X.T * p * (1 - p) @ X / N
        w -= np.linalg.solve(hessian, X.T @ (p - y) / N)
    return y, w[:, None], N_BETA * np.linalg.eigvalsh(hessian)


@pytest.fixture(scope="module")
def linear():
    """Correlated inputs, two targets in large units, and their least-squares weights."""
    x = X[:200, :3] + X[:200, 3:4]
    y = 1e3 * (x[:, :2] + X[:200, 4:6])
    return x, y, np.linalg.lstsq(x, y)[0]


@pytest.mark.parametrize("gamma", [1e-6, 1e-5, 1e-4])
def test_a_linear_regression_has_its_exact_value_at_each_gamma(linear, gamma):
    x, y, w = linear
    curvatures = np.linalg.eigvalsh(x.T @ x) / math.log(200) / y.var(0).mean()
    found = LearningCoefficient(gamma=gamma)(context([w], x, y))
    assert found.value == pytest.approx(2 * of_gaussian(curvatures, gamma), rel=0.05)
    assert 0 < found.uncertainty < 0.03 * found.value
    assert f"variance, {y.var(0).mean():.3g}" in found.note


def test_a_stated_step_near_the_limit_of_stability_has_no_bias(linear):
    x, y, w = linear
    curvatures = np.linalg.eigvalsh(x.T @ x) / math.log(200) / y.var(0).mean()
    step = 3 / curvatures.max()
    found = LearningCoefficient(step, 1e-7)(context([w], x, y))
    assert found.value == pytest.approx(2 * of_gaussian(curvatures, 1e-7), rel=0.05)
    assert f"γ = 1e-07, step size {step:.2g};" in found.note


@pytest.mark.parametrize(
    ("settings", "shrunk", "reason"),
    [
        ({"step_size": 1e9}, 1, "diverge.*smaller step_size"),
        ({"step_size": 1e-2, "gamma": 1e-7}, 1, "not mixed.*more steps"),
        ({}, 0.2, "not at a local minimum.*train further"),
    ],
)
def test_bad_chains_give_no_value(linear, settings, shrunk, reason):
    x, y, w = linear
    with pytest.raises(measures.NotApplicable, match=reason):
        LearningCoefficient(**settings)(context([shrunk * w], x, y))


@pytest.mark.parametrize("setting", ["gamma=0", "step_size=-1", "steps=10", "chains=1"])
def test_unusable_settings_are_refused(linear, setting):
    x, y, w = linear
    with pytest.raises(InputError, match=setting.split("=")[0]):
        bounds.report(product, [w], x, y, measures=[f"learning_coefficient:{setting}"])


@pytest.mark.slow
def test_a_regular_model_has_half_its_weights_and_a_figure(logistic):
    y, w, _ = logistic
    report = bounds.report(product, [np.float32(w)], X, y, measures=["learning_coefficient"])
    found = report.results["learning_coefficient"]
    assert found.value == pytest.approx(10, abs=0.7)
    assert "levelled" not in found.note
    assert f"γ = {report.results['learning_coefficient_gamma'].value:g}," in found.note
    assert len(figures.figures_of(report)["learning_coefficient"].axes[0].lines) == 5


@pytest.mark.slow
@pytest.mark.parametrize("gamma", [1, 10, 100])
def test_a_logistic_regression_follows_laplace_at_each_gamma(logistic, gamma):
    y, w, curvatures = logistic
    found = LearningCoefficient(gamma=gamma)(context([w], X, y))
    assert found.value == pytest.approx(of_gaussian(curvatures, gamma), rel=0.06)


@pytest.mark.slow
def test_a_burn_in_that_overheats_does_not_set_the_step():
    """An exact fit is flat where the chains start, so their first step is far too long."""
    x, y = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    x, y = np.float32(x[:1200] / 16), y[:1200]
    model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
    start, rule = model.init(jax.random.key(0), x), training.EpochStopping()
    whole = {"max_epochs": 400, "loss": networks.softmax_loss, "batch_size": len(y)}
    params = training.train(model, optax.adam(0.02), start, Dataset(x, y), rule, **whole).params
    fitted = measures.Context(model.apply, params, x, y)
    found, slow = (LearningCoefficient(size, 100)(fitted).value for size in (None, 1e-3))
    assert found == pytest.approx(slow, rel=0.1)


@pytest.mark.slow
def test_redundant_weights_and_the_units_of_inputs_do_not_count(logistic):
    y, w, _ = logistic
    units = np.repeat([30, 0.03], 10)
    softmax = np.hstack([-w, w]) / 2 / units[:, None]
    assert LearningCoefficient()(context([softmax], X * units, y)).value == pytest.approx(
        10, abs=0.7
    )


@pytest.mark.slow
def test_a_deep_linear_network_has_aoyagis_value_and_a_saddle_has_none():
    # A map of rank 1 from 4 inputs to 4 outputs has 7 dimensions. What is left is a product of
    # 3×2, 2×2 and 2×3 matrices at 0, with coefficient 2. A regular model would have 33/2.
    layers = [np.eye(*shape) * (np.arange(shape[1]) < 1) for shape in [(4, 3), (3, 3), (3, 4)]]
    x, y = X[:, :4], product(layers, X[:, :4])
    found = LearningCoefficient(chains=12)(context(layers, x, y))
    assert found.value == pytest.approx(7 / 2 + 2, rel=0.15)
    with pytest.raises(measures.NotApplicable, match="not at a local minimum"):
        LearningCoefficient(chains=12)(context([0 * w for w in layers], x, y))
