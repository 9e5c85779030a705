"""The last layer's margins and fit, and the inputs' transforms, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
from scipy import linalg, optimize, stats

from uc_jax import pac_bayes, theory
from uc_jax._jax import jit
from uc_jax.pac_bayes import head_margins, transforms
from uc_jax.pac_bayes.head_fit import HeadFit


@pytest.mark.parametrize(("outputs", "bias"), [(1, 0), (4, 1)])
def test_the_margins_moments_and_hessian_are_those_of_the_dense_gaussian(
    outputs, bias, monkeypatch
):
    monkeypatch.setattr(head_margins, "_STEP_ENTRIES", 100)
    generator, classes, points, inputs, rank = np.random.default_rng(0), max(outputs, 2), 61, 5, 3
    x, u = generator.normal(size=(points, inputs - bias)), generator.normal(size=(outputs, inputs))
    # One class has no points.
    y, std = generator.integers(min(classes, 3), size=points), np.r_[[1] * 4, 3 if bias else 1]
    axes = linalg.orth(generator.normal(size=(inputs, rank))).T
    covariance = stats.wishart(20, np.eye(outputs * rank) / 40).rvs(random_state=0)
    is_label, curvature = y[:, None] == np.arange(classes), generator.normal(size=(points, classes))
    chosen = ~is_label & (generator.random(is_label.shape) < 0.7)
    tiles = head_margins.tiler(y, classes, rank)(chosen)
    assert tiles.steps > 1

    @jit()
    @jax.default_matmul_precision("highest")
    def compute(x, std, axes, u, covariance, curvature):
        features = head_margins.features_of(x, std, axes)
        return (
            features.gain,
            head_margins.margins_of(features, x, is_label, u),
            head_margins.updated_stds(0 * curvature, features, tiles, covariance),
            head_margins.hessian(features, tiles, curvature, outputs),
        )

    given = map(np.float32, (x, std, axes, u, covariance, curvature))
    gain, margins, stds, hessian = jax.device_get(compute(*given))
    signs = (is_label[:, None] * 1.0 - np.eye(classes))[..., -outputs:]
    rows = gain * np.c_[x, np.ones((points, bias))] * std
    slopes = np.einsum("nco,ni->ncoi", signs, rows).reshape(points, classes, -1)
    onto = np.kron(np.eye(outputs), axes)
    whole = np.eye(u.size) + onto.T @ (covariance - np.eye(len(covariance))) @ onto
    variances = np.einsum("nci,ij,ncj->nc", slopes, whole, slopes)
    second = np.einsum("nc,nci,ncj->ij", chosen * curvature, slopes, slopes)
    np.testing.assert_allclose(margins, slopes @ u.ravel(), atol=1e-5)
    np.testing.assert_allclose(stds**2, chosen * variances, rtol=1e-5)
    np.testing.assert_allclose(hessian, onto @ second @ onto.T, atol=1e-5)


@pytest.mark.parametrize("size", [1, 1e25, 1e-25])
@pytest.mark.slow
def test_the_fit_reaches_scipys_least_bound_whatever_the_inputs_size(size):
    generator, n = np.random.default_rng(0), 2000
    y = generator.integers(2, size=n)
    x = generator.normal(size=(n, 2)) * [1, 3] + np.outer(2 * y - 1, [1.5, 1])

    def bound(mean, factor):
        covariance = np.linalg.inv(factor @ factor.T)
        scores = (2 * y - 1) * (x @ mean) / np.sqrt(np.sum(x @ covariance * x, axis=1))
        kl = (mean @ mean + np.trace(covariance) - 2 - np.linalg.slogdet(covariance)[1]) / 2
        return theory.kl_inverse(stats.norm.sf(scores).mean(), (kl + 8) / n)

    least = optimize.minimize(lambda z: bound(z[:2], np.array([[z[2], 0], z[3:]])), [3, 1, 2, 0, 2])
    prior = pac_bayes.Gaussian(np.zeros((2, 1)), np.full(2, 1 / size))
    start = pac_bayes.CorrelatedGaussian(np.zeros((2, 1)), np.eye(2), np.eye(2))
    inputs = np.float32(size * x)
    found, _ = HeadFit(inputs, y, (2, 1), 2, None)(inputs, prior, start, n, 8.0, lambda *_: None)
    assert bound(found.mean[:, 0], found.factor) == pytest.approx(least.fun, abs=5e-4)


def test_a_scaling_is_numpys_in_float64_and_the_axes_are_the_singular_vectors():
    generator = np.random.default_rng(0)
    x = np.float32(generator.normal(size=(2100, 2, 2)) * [[1, 2], [4, 8]] + 1e4)
    shift, scale = 1e4 + generator.random(4), 1 + generator.random(4)
    scaled = np.float32((x.reshape(-1, 4) - shift) / scale)
    scaling = pac_bayes.InputTransform(shift=shift, scale=scale)
    for found in scaling(x), scaling.scale_and_rotate(jax.device_put(x)):
        np.testing.assert_array_equal(found, scaled.reshape(x.shape))
    for size in np.float32([1e-25, 1e25]):
        axes = transforms.principal_axes(size * scaled)
        assert transforms.is_orthonormal(axes, 4)
        expected = np.linalg.svd(np.float64(scaled), full_matrices=False)[2][::-1]
        np.testing.assert_allclose(abs(expected @ axes), np.eye(4), atol=1e-4)
    rotated = scaling._replace(rotation=axes)(x).reshape(-1, 4)
    np.testing.assert_allclose(rotated, scaled @ axes, atol=1e-5)
