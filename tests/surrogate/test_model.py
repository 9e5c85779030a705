"""The surrogate with any law and any learner."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from uc_jax import InputError, surrogate
from uc_jax.surrogate import NOISES, Setting

KEY = jax.random.key(0)
SMALL = Setting(m=12, noise_dim=7, k1=2, k2_squared=3, signal_dim=2, label_noise=0.2, decay=1)
W = np.float32([1, 0.5, 0.3, -0.6, 0.9, 0.1, -0.4, 0.8, 0.2])


def changed(**changes):
    return dataclasses.replace(SMALL, **changes)


def skewed(key, shape):
    return jax.random.exponential(key, shape) - 1


def variances(k2_squared, decay):
    shape = np.arange(1.0, 8) ** -decay
    return k2_squared * shape / shape.sum()


def gaussian_error(k1, k2_squared, label_noise, decay):
    w = np.float64(W)
    std = np.sqrt(variances(k2_squared, decay) @ w[2:] ** 2)
    return label_noise + (1 - 2 * label_noise) * special.ndtr(-k1 * w[:2].sum() / 24**0.5 / std)


def test_a_setting_is_a_pytree_of_its_real_numbers_and_still_hashes():
    leaves, tree = jax.tree.flatten(SMALL)
    assert leaves == [2, 3, 0.2, 1]
    assert {jax.tree.unflatten(tree, leaves), changed(k1=jnp.float32(2))} == {SMALL}
    assert jax.tree.map(jnp.shape, changed(k1=[1, 2, 3])).decay == (3,)


def test_a_sample_has_the_law_of_its_setting():
    setting = changed(m=40_000)
    x, y = map(np.float64, surrogate.sample(KEY, setting))
    true, z = np.sign(x[:, 0]), x[:, 2:] / np.sqrt(variances(3, 1))
    np.testing.assert_allclose(np.linalg.norm(x[:, :2], axis=1), 2 / 200, rtol=1e-6)
    assert set(y) == {-1, 1}
    assert (np.mean(y != true), true.mean()) == pytest.approx((0.2, 0), abs=0.015)
    assert stats.kstest(z.ravel(), stats.norm.cdf).pvalue > 1e-4
    np.testing.assert_allclose(np.cov([*z.T, true, (y * true) / 0.8]), np.eye(9), atol=0.03)


@pytest.mark.slow
def test_the_built_in_noises_have_their_laws_with_variance_1():
    laws = {
        "uniform": stats.uniform(-(3**0.5), 12**0.5),
        "laplace": stats.laplace(scale=0.5**0.5),
        "student": stats.t(5, scale=0.6**0.5),
    }
    for name, law in laws.items():
        assert law.var() == pytest.approx(1)
        assert stats.kstest(NOISES[name](KEY, (100_000,)), law.cdf).pvalue > 1e-4


def test_the_true_error_and_its_gradient_follow_the_formula_over_a_batch_of_settings():
    batch = changed(k1=[2, 4], decay=[1, 0])
    both = jax.jit(jax.vmap(jax.value_and_grad(surrogate.true_error, 1), (None, 0)))
    values, gradients = both(1e30 * W, batch)
    for row, at in enumerate(np.transpose(jax.tree.leaves(batch))):
        slopes = [
            (gaussian_error(*at + h) - gaussian_error(*at - h)) / 2e-6 for h in 1e-6 * np.eye(4)
        ]
        assert values[row] == pytest.approx(gaussian_error(*at), rel=1e-5)
        np.testing.assert_allclose(np.array(jax.tree.leaves(gradients))[:, row], slopes, atol=1e-5)


def test_a_tie_is_an_error_and_weights_that_are_not_finite_have_none():
    signal = W * (np.arange(9) < 2)
    weights = np.stack([signal, -signal, 0 * W, W * np.inf])
    found = jax.jit(jax.vmap(surrogate.true_error, (0, None)))(weights, SMALL)
    np.testing.assert_allclose(found, [0.2, 0.8, 1, np.nan])


def test_other_noise_is_counted_and_not_given_the_gaussian_formula():
    signs = np.array([*itertools.product([-1, 1], repeat=7)])
    w, setting = W * np.float32([1, 1, 2, *[0.5] * 6]), changed(decay=4, noise=NOISES["rademacher"])
    margins = 2 * w[:2].sum() / 24**0.5 + signs * np.sqrt(variances(3, 4)) @ w[2:]
    found = jax.jit(surrogate.true_error)(w, setting)
    assert found == pytest.approx(0.2 + 0.6 * np.mean(margins <= 0), abs=0.005)
    assert abs(found - jax.jit(surrogate.true_error)(w, changed(decay=4))) > 0.03


@pytest.mark.slow
def test_the_smoothed_gradient_of_a_count_is_close_to_the_exact_one():
    counted = changed(noise=lambda key, shape: jax.random.normal(key, shape))
    found, exact = (jax.jit(jax.grad(surrogate.true_error))(W, law) for law in (counted, SMALL))
    np.testing.assert_allclose(found, exact, atol=0.01)


@pytest.mark.slow
def test_the_bad_samples_are_those_of_their_definitions_with_a_traced_setting_too():
    setting = changed(noise_dim=500, k2_squared=3.5)
    x, y = map(np.array, surrogate.sample(KEY, setting))
    j = surrogate.reflected_points(Setting(12, 500, 2, 3.5))
    v = 1 + (np.arange(12) < j) * (12 / j) ** 0.5
    mixing = np.outer(y, y) * (np.eye(12) - 2 * np.outer(v, v) / (v @ v))
    assert j > 1
    for reflect in surrogate.reflect, jax.jit(surrogate.reflect):
        expected = np.c_[x[:, :2], mixing @ x[:, 2:]]
        np.testing.assert_allclose(reflect(x, y, setting), expected, atol=1e-6)
    np.testing.assert_array_equal(jax.jit(surrogate.negate)(x, setting), np.c_[x[:, :2], -x[:, 2:]])

    def square(setting):
        return jnp.sum(surrogate.reflect(*surrogate.sample(KEY, setting), setting) ** 2)

    slope = jax.jit(jax.grad(square))(setting).k2_squared
    assert slope == pytest.approx(np.sum(x[:, 2:] ** 2) / 3.5, rel=1e-4)


@pytest.mark.slow
def test_the_fast_path_gives_the_trials_of_the_pure_functions():
    setting = changed(label_noise=0, decay=0)
    fast = surrogate.simulate(KEY, setting, trials=20)
    traced = jax.jit(lambda setting: surrogate.simulate(KEY, setting, trials=20))(setting)
    in_numpy = surrogate.simulate(KEY, setting, trials=3, learner=lambda x, y: np.dot(y, x))
    np.testing.assert_allclose(traced, fast, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(in_numpy, np.array(fast)[:, :3], rtol=1e-4, atol=1e-5)


# Means from NumPy in float64, each to within 0.002.
@pytest.mark.parametrize(
    ("noise_dim", "decay", "expected"),
    [(50, 0, 0.176), (99, 0, 0.466), (1000, 1, 0.130)],
)
@pytest.mark.slow
def test_the_mean_true_errors_of_min_norm_are_the_reference_values(noise_dim, decay, expected):
    setting = Setting(100, noise_dim, k1=5, k2_squared=9, label_noise=0.1, decay=decay)
    errors = surrogate.simulate(KEY, setting, trials=300, learner=surrogate.min_norm).test_error
    assert errors.mean() == pytest.approx(expected, abs=0.002 + 3 * float(stats.sem(errors)))


@pytest.mark.slow
def test_a_learner_that_has_changed_is_traced_again_and_undefined_errors_are_nan():
    sign, setting = np.ones(9, np.float32), changed(noise=skewed, k1=50, label_noise=0)

    def learner(x, y):
        return sign * (y @ x)

    before = surrogate.simulate(KEY, setting, trials=4, learner=learner)
    sign *= -1
    after = surrogate.simulate(KEY, setting, trials=4, learner=learner)
    assert (before.test_error.max(), after.test_error.min()) == pytest.approx((0, 1), abs=0.01)
    assert np.isnan([after.negated_margin, after.negated_error, after.reflected_error]).all()


X = np.ones((12, 9))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: changed(label_noise=1), "label_noise must"),
        (lambda: changed(decay=[0, -1]), "decay must"),
        (lambda: changed(k1=[1, 2], decay=[0, 1, 2]), "must broadcast"),
        (lambda: changed(noise="laplace"), "function of"),
        (lambda: changed(noise=jax.random.uniform), "mean 0 and variance 1"),
        (lambda: changed(noise=jax.random.laplace), "mean 0 and variance 1"),
        (lambda: changed(noise=lambda _, shape: np.random.default_rng().normal(size=shape)), "key"),
        (lambda: surrogate.sample(KEY, changed(k1=[1, 2])), "jax.vmap"),
        (lambda: surrogate.sample(KEY, changed(noise_dim=10**9)), "past the limit"),
        (lambda: surrogate.true_error(W[1:], SMALL), r"shape \(9,\)"),
        (lambda: surrogate.negate(X, changed(noise=skewed)), "symmetric"),
        (lambda: surrogate.reflect(X, X[:, 0], changed(noise=NOISES["uniform"])), "Gaussian"),
        (lambda: surrogate.exact_laws(SMALL), "label_noise=0.2 and decay=1"),
        (lambda: surrogate.gap_bounds(Setting(noise=NOISES["uniform"])), "not Gaussian"),
        (lambda: surrogate.sample_margins(KEY, SMALL), "paper's law"),
        (lambda: surrogate.simulate(KEY, SMALL, trials=1, sampler="exact"), "paper's law"),
        (lambda: surrogate.choose_sampler(Setting(), "exact", surrogate.min_norm), "one_step"),
        (lambda: surrogate.simulate(KEY, SMALL, trials=1, learner=lambda x, y: y), r"\(9,\)"),
    ],
)
def test_what_does_not_hold_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
