import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from uc_jax import InputError, surrogate
from uc_jax.surrogate import Setting

KEY = jax.random.key(0)


def points(rows, columns, seed=0):
    generator = np.random.default_rng(seed)
    x = generator.standard_normal((rows, columns), np.float32)
    return x, generator.choice(np.float32([-1, 1]), rows)


def pinv(x, y, rtol=1e-13):
    return (np.linalg.pinv(np.float64(x), rtol=rtol) @ np.float64(y)[..., None])[..., 0]


def assert_near(found, expected, tolerance):
    distance = np.linalg.norm(np.float64(found) - expected, axis=-1)
    assert (distance <= tolerance * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.slow
def test_min_norm_is_numpys_in_every_trial_at_the_peak():
    setting = Setting(100, 99, k1=5, k2_squared=9, label_noise=0.1)
    x, y = jax.vmap(surrogate.sample, (0, None))(jax.random.split(KEY, 100), setting)
    assert_near(jax.vmap(surrogate.min_norm)(x, y), pinv(x, y), 1e-5)


@pytest.mark.parametrize("shape", [(12, 20), pytest.param((20, 12), marks=pytest.mark.slow)])
def test_min_norm_drops_the_directions_that_are_rounding_and_no_others(shape):
    x, y = points(*shape)
    u, _, vt = np.linalg.svd(np.float64(x), full_matrices=False)
    kept = [
        x * np.float32(1e-25),
        x * np.float32(0.3) ** np.arange(shape[1], dtype=np.float32),
        np.float32(u * np.geomspace(1, 3e-6, 12) @ vt),
        np.tile(x[:4], (shape[0] // 4, 1)),
        x * (np.arange(shape[1]) < 5),
        0 * x,
    ]
    for matrix in kept:
        assert_near(surrogate.min_norm(matrix, y), pinv(matrix, y), 1e-5)
    rounded = x[:, :5] @ points(5, shape[1], seed=1)[0]
    assert_near(surrogate.min_norm(rounded, y), pinv(rounded, y, rtol=1e-5), 1e-5)
    assert np.isnan(surrogate.min_norm(np.where(x > 2, np.nan, x), y)).all()


@pytest.mark.slow
def test_min_norm_keeps_float64_and_maps_over_any_argument():
    x, y = points(6, 4)
    targets = np.stack([y, x[:, 0], y * x[:, 1]], axis=1)
    found = jax.vmap(jax.jit(surrogate.min_norm), (None, 1))(x, targets)
    assert_near(found, pinv(x, targets.T), 1e-6)
    with jax.enable_x64(True):
        assert_near(surrogate.min_norm(np.float64(x), y), pinv(x, y), 1e-13)


@pytest.mark.parametrize("noise_dim", [3, 12])
@pytest.mark.slow
def test_min_norms_gradient_is_the_finite_difference_at_constant_rank(noise_dim):
    (x, y), (change, _) = points(8, 2 + noise_dim), points(8, 2 + noise_dim, seed=1)
    x[:, 0], change[:, 0] = x[:, 1], change[:, 1]
    gradient = jax.jit(jax.grad(lambda x: jnp.sin(surrogate.min_norm(x, y)).sum()))(x)
    ahead, behind = (np.sin(pinv(x + h * np.float64(change), y)).sum() for h in (1e-6, -1e-6))
    assert np.sum(np.array(gradient) * change) == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


def logistic_descent(x, y, steps, rate):
    signed, w = np.float64(y[:, None] * x), np.zeros(x.shape[1])
    for _ in range(steps):
        w += rate * special.expit(-signed @ w) @ signed
    return w


@pytest.mark.parametrize("shape", [(12, 20), (20, 3)])
def test_gradient_descent_is_a_numpy_loop_on_the_summed_loss(shape):
    x, y = points(*shape)
    learner = surrogate.gradient_descent(lambda margin: jnp.logaddexp(0, -margin), 30, 0.05)
    assert_near(jax.jit(learner)(x, y), logistic_descent(x, y, 30, 0.05), 1e-5)
    rate = 4 / np.linalg.norm(x @ x.T)
    assert_near(surrogate.logistic(x, y), logistic_descent(x, y, 500, rate), 1e-4)


def test_one_step_is_descent_on_the_linear_loss_and_the_rate_can_be_differentiated():
    x, y = points(12, 20)
    by_rate = jax.jacrev(lambda rate: surrogate.gradient_descent(jnp.negative, 1, rate)(x, y))
    assert_near(jax.jit(by_rate)(1.0), np.float64(y @ x), 1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: surrogate.gradient_descent("hinge", 1, 1), "loss must be a function"),
        (lambda: surrogate.gradient_descent(jnp.negative, 0, 1), "steps must"),
        (lambda: surrogate.gradient_descent(jnp.negative, 1, -1), "rate must"),
        (lambda: surrogate.min_norm(np.ones((3, 2)), np.ones(2)), "x and y must have shapes"),
    ],
)
def test_unusable_arguments_are_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_an_edit_reaches_a_learner_that_jax_has_compiled():
    knobs, setting = {"sign": 1.0}, surrogate.Setting(m=4, noise_dim=3)
    learner = jax.jit(lambda x, y: knobs["sign"] * (y @ x))
    errors = []
    for knobs["sign"] in 1.0, -1.0:
        found = surrogate.simulate(jax.random.key(0), setting, trials=1, learner=learner)
        errors.append(found.test_error[0])
    assert errors[0] < 0.5
    assert sum(errors) == pytest.approx(1)
