"""The prior on a backbone's features: its covariance, and which rows it may depend on."""

import dataclasses

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from uc_jax import experiments, pac_bayes
from uc_jax.pac_bayes import Settings, certification, design
from uc_jax.pac_bayes.feature_prior import shaped_to
from uc_jax.pac_bayes.transforms import InputTransform

KEY, N, D = jax.random.key(0), 400, 24
_generator = np.random.default_rng(0)
Y = _generator.integers(2, size=N)
X = np.float32(_generator.normal(size=(N, D)) + 5)
X[:, 0] += 6 * Y


def fitted(rows):
    return shaped_to(InputTransform(), rows)


@pytest.fixture(autouse=True)
def inputs_are_a_backbones_features(monkeypatch):
    def resolve(*arguments, **options):
        return design.resolve_defaults(*arguments, **options | {"backbone": True})

    monkeypatch.setattr(certification, "resolve_defaults", resolve)


@pytest.mark.parametrize("m", [11, 60])
def test_the_covariance_is_that_of_a_discriminant_on_neighbours(m):
    rows = X[:m] - X[:m].mean(axis=0, dtype=float)
    within, identity = np.zeros((D, D)), np.eye(D)
    for index, row in enumerate(rows):
        others = np.delete(rows, index, axis=0)
        cosines = 1 - cdist(row[None], others, "cosine")[0]
        limit = [*sorted(cosines, reverse=True), -1][10]
        for other, cosine in zip(others, cosines, strict=True):
            within += max(cosine - limit, 0) * np.outer(row - other, row - other)
    within = within / np.trace(within) + 4 / max(m, D / 2) * identity
    inverse, total = np.linalg.inv(within), rows.T @ rows
    expected = inverse @ (total + np.trace(inverse @ total) / (8 * m) * within) @ inverse
    transform = fitted(X[:m])
    root = transform.mixing / transform.scale[:, None]
    np.testing.assert_allclose(root @ root.T, m * expected / np.trace(expected @ total), atol=1e-12)


def test_every_row_is_mixed_alike_in_any_batch():
    transform, x = fitted(X[:60]), np.tile(X, (6, 1))
    expected = (x - transform.shift) / transform.scale @ transform.mixing
    np.testing.assert_allclose(transform.scale_and_rotate(x), expected, atol=1e-6)
    np.testing.assert_allclose(transform(x[:3]), expected[:3], atol=1e-6)


def test_rounding_moves_the_prior_little_even_where_neighbours_tie():
    rows = np.vstack([np.eye(D), -np.eye(D), X[:20] - 5])
    moved = rows + 1e-7 * np.random.default_rng(1).normal(size=rows.shape)
    np.testing.assert_allclose(fitted(moved).mixing, fitted(rows).mixing, atol=1e-5)


@pytest.mark.parametrize("rows", [X[:1], X[:2], X[[0] * 20], X[[0, 1] * 20], 1e30 * X[:9]])
def test_no_direction_is_lost_with_few_or_equal_rows(rows):
    assert np.linalg.cond(fitted(rows).mixing) < 100


def test_the_prior_sees_no_label_and_none_of_the_n_points(problem_of):
    first = problem_of(KEY, x=X, y=Y)
    assert (len(first.split.prior), first.units, sum(first.charges.values())) == (60, N - 60, 0)
    x = X.copy()
    x[first.split.bound] *= 2
    second = problem_of(KEY, x=x, y=np.random.default_rng(2).permutation(Y))
    for name in ("shift", "scale", "mixing"):
        np.testing.assert_array_equal(*(getattr(p.transform, name) for p in (first, second)))


@pytest.mark.parametrize("settings", [Settings(scaling_points=0), Settings(prior="learnt")])
def test_other_priors_scale_each_column(problem_of, settings):
    problem = problem_of(KEY, x=X, y=Y, settings=settings)
    assert problem.transform.mixing is None
    assert (problem.charges["input scaling"] > 0) == (settings.prior == "data_free")


@pytest.mark.slow
def test_a_stored_prior_is_verified_against_the_rows(tmp_path):
    settings = Settings(steps=300, draws=2000, candidates=16)
    pac_bayes.certify(KEY, x=X, y=Y, settings=settings).save(tmp_path)
    stored = experiments.load_certificate(tmp_path)
    errors = stored.predict(X) != Y
    assert errors[stored.split.bound].sum() == stored.drawn.errors
    assert not stored.verify(KEY, x=X, y=Y).faults
    peeking = stored.transform._replace(mixing=fitted(X).mixing)
    faults = dataclasses.replace(stored, transform=peeking).verify(KEY, x=X, y=Y).faults
    assert "the inputs' scaling is not the one that the data gives" in faults
