"""The real-valued complexity of a norm ball, against suprema that are known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from uc_jax import InputError, theory
from uc_jax.theory import NormBall, rademacher

KEY, RANDOM, DRAWS = jax.random.key(0), np.random.default_rng(0), 4
X, W = np.float32(RANDOM.normal(size=(30, 5))), np.float32(RANDOM.normal(size=5))


def linear(w, x):
    return x @ w


def fit(model, params, x, ball, **options):
    options = {"draws": DRAWS, "steps": 100} | options
    return theory.fitted_rademacher(KEY, model, params, x, project=ball, **options)


@pytest.fixture(scope="module")
def signs():
    each = jax.vmap(lambda draw: rademacher.signs_of_draw(KEY, X.T.shape, DRAWS, draw))
    return np.float64(jax.jit(each)(np.arange(DRAWS)))


@pytest.mark.parametrize(("norm", "p", "dual"), [("l2", 2, 2), ("l1", 1, np.inf)])
def test_a_linear_class_reaches_the_dual_norm_at_any_scale(signs, norm, p, dual):
    suprema = np.linalg.norm(signs @ X, dual, axis=1) / len(X)
    exact = np.array([suprema.mean(), suprema.std(ddof=1) / DRAWS**0.5])
    np.testing.assert_allclose(theory.linear_rademacher(KEY, X, p=p, draws=DRAWS)[:2], exact, 1e-5)
    for scale, radius in (1, 1), (1e-14, 1e-9), (1e10, 1e12), (1e-25, 1e25):
        found = fit(linear, W, scale * X, NormBall(radius, norm), batch_size=8)
        np.testing.assert_allclose(found, scale * radius * exact, rtol=1e-4)
        assert found.lower_estimate <= scale * radius * exact[0] * (1 + 1e-6)


@pytest.mark.slow
def test_a_ball_around_the_weights_has_the_same_complexity_and_a_slope_in_its_radius(signs):
    def estimate(radius):
        return fit(linear, 5 * W, X, NormBall(radius, around="params")).lower_estimate

    exact = np.linalg.norm(signs @ X, axis=1).mean() / len(X)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(estimate)))(np.float32([0.5, 3, -1]))
    np.testing.assert_allclose(values, [0.5 * exact, 3 * exact, np.nan], rtol=1e-4)
    np.testing.assert_allclose(slopes[:2], exact, rtol=1e-4)


@pytest.mark.slow
def test_a_spectral_ball_reaches_the_nuclear_norm(signs):
    x = np.float32(RANDOM.normal(size=(30, 2, 3)))
    found = fit(lambda w, x: (x * w[None]).sum((1, 2)), x[0], x, NormBall(2, "spectral"))
    exact = 2 * np.linalg.norm(np.tensordot(signs, x, 1), "nuc", (1, 2)).mean() / len(x)
    assert found.lower_estimate == pytest.approx(exact, rel=1e-5)


def test_any_projection_gives_a_real_valued_class(signs):
    found = fit(linear, W, X, lambda w: jnp.clip(w, -1e-3, 1e-3), real_valued=True)
    assert found.lower_estimate == pytest.approx(1e-3 * abs(signs @ X).sum(1).mean() / 30, rel=1e-4)


@pytest.mark.slow
def test_a_relu_network_nears_its_best_single_unit_and_stays_below_the_frobenius_bound(signs):
    """With both Frobenius norms at most B, the supremum is B² times that of one unit."""
    x, params = X[:, :2], [np.zeros((2, 32), "f"), np.zeros(32, "f")]
    angles = np.linspace(0, 2 * np.pi, 10**4)
    exact = 9 * abs(signs @ np.maximum(x @ [np.cos(angles), np.sin(angles)], 0)).max(1).mean() / 30
    ball = NormBall(3, "frobenius")
    found = fit(lambda w, x: jax.nn.relu(x @ w[0]) @ w[1], params, x, ball, steps=500)
    assert 0.95 * exact < found.lower_estimate < 1.001 * exact
    # Golowich, Rakhlin and Shamir, for depth 2.
    assert found.lower_estimate < 9 * (np.sqrt(4 * np.log(2)) + 1) * np.linalg.norm(x) / 30


@pytest.mark.slow
@pytest.mark.usefixtures("numpy_semantics")
@pytest.mark.parametrize("framework", ["linen", "nnx", "equinox", "torch"])
def test_a_module_of_any_framework_is_a_class(signs, framework):
    equinox, torch = map(pytest.importorskip, ("equinox", "torch"))
    from flax import linen, nnx

    model, params = {
        "linen": lambda: (linen.Dense(1), linen.Dense(1).init(KEY, X)),
        "nnx": lambda: (nnx.Linear(5, 1, rngs=nnx.Rngs(0)), None),
        "equinox": lambda: (equinox.nn.MLP(5, 1, 1, 0, key=KEY), None),
        "torch": lambda: (torch.nn.Linear(5, 1), None),
    }[framework]()
    exact = np.linalg.norm(signs @ np.c_[X, np.ones(30)], axis=1).mean() / 30
    found = fit(model, params, X, NormBall(1), optimizer=optax.sgd(10.0))
    assert found.lower_estimate == pytest.approx(exact, rel=1e-4)
    found = fit(model, params, X, NormBall(1), optimizer=optax.polyak_sgd(10.0, f_min=-9))
    assert found.lower_estimate == pytest.approx(exact, rel=1e-4)
    assert fit(model, params, X[:5], NormBall(100), real_valued=False, steps=2000)[0] == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: NormBall(0), "radius must"),
        (lambda: NormBall(1, "nuclear"), "norm must"),
        (lambda: fit(linear, W, X, None, real_valued=True), "needs one"),
        (lambda: fit(linear, W, X * np.nan, NormBall(1)), "finite"),
        (lambda: fit(linear, np.ones((2, 5, 2)), X, NormBall(1, "spectral")), "no matrix"),
    ],
)
def test_an_unusable_class_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
