import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from uc_jax import InputError, theory
from uc_jax.theory import rademacher

KEY = jax.random.key(0)
TABLE = np.random.default_rng(0).normal(size=(7, 10))
SIGNS = np.array(list(itertools.product([-1, 1], repeat=10)))
SUPREMA = (SIGNS @ TABLE.T).max(axis=1) / 10


def test_enumeration_against_brute_force_with_its_gradient():
    value, slopes = jax.value_and_grad(theory.exact_rademacher)(jnp.asarray(TABLE))
    assert float(value) == pytest.approx(SUPREMA.mean(), rel=1e-6)
    winners = np.eye(7)[(SIGNS @ TABLE.T).argmax(axis=1)]
    np.testing.assert_allclose(slopes, winners.T @ SIGNS / SIGNS.size, atol=1e-7)
    assert theory.exact_rademacher(TABLE[:1]) == 0
    assert theory.exact_rademacher(SIGNS) == pytest.approx(1)


def test_enumeration_in_chunks_against_the_law_of_a_random_walk():
    heads = np.arange(21)
    exact = stats.binom.pmf(heads, 20, 0.5) @ abs(2 * heads - 20) / 20
    table = np.array([[1], [-1]]) * np.ones(20)
    assert float(theory.exact_rademacher(table)) == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("shape", [(2, 25), (10_000, 24)])
def test_a_large_enumeration_is_refused_with_the_estimator_named(shape):
    with pytest.raises(InputError, match="empirical_rademacher"):
        theory.exact_rademacher(np.zeros(shape))


def test_monte_carlo_is_unbiased_with_a_true_standard_error_and_a_valid_upper_limit():
    def estimate(key):
        return theory.empirical_rademacher(key, TABLE, draws=50, delta=0.2)

    found = jax.device_get(jax.jit(jax.vmap(estimate))(jax.random.split(KEY, 2000)))
    stderr = SUPREMA.std() / math.sqrt(50)
    assert abs(found.value.mean() - SUPREMA.mean()) < 4 * stderr / math.sqrt(2000)
    assert found.value.std() == pytest.approx(stderr, rel=0.06)
    assert np.mean(found.stderr**2) == pytest.approx(stderr**2, rel=0.02)
    assert np.mean(found.upper < SUPREMA.mean()) <= 0.2 < np.mean(found.value < SUPREMA.mean())
    moves = 2 * abs(TABLE).max(axis=0) / 500
    sensitivity = math.sqrt(500 * 50 * moves @ moves)
    slack = theory.mcdiarmid_radius(500, 0.2, sensitivity=sensitivity, two_sided=False)
    np.testing.assert_allclose(found.upper - found.value, slack, rtol=1e-5)


def test_chunks_draw_independent_signs(monkeypatch):
    monkeypatch.setattr(rademacher, "_CHUNK_ENTRIES", 70)
    found = theory.empirical_rademacher(KEY, TABLE, draws=20_001)
    assert float(found.stderr) == pytest.approx(SUPREMA.std() / math.sqrt(20_001), rel=0.02)
    assert abs(found.value - SUPREMA.mean()) < 4 * found.stderr


def test_memory_does_not_grow_with_the_draws():
    def scratch_bytes(draws):
        estimate = jax.jit(lambda table: theory.empirical_rademacher(KEY, table, draws=draws))
        compiled = estimate.lower(jax.ShapeDtypeStruct((1000, 10_000), jnp.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch_bytes(100_000) < 100e6


@pytest.mark.parametrize(("p", "dual"), [(1, math.inf), (2, 2), (3, 1.5), (math.inf, 1)])
def test_linear_classes_against_brute_force(p, dual):
    suprema = 3 * np.linalg.norm(SIGNS @ TABLE.T, dual, axis=1) / 10
    found = theory.linear_rademacher(KEY, TABLE.T, norm_bound=3, p=p, draws=4000)
    assert abs(found.value - suprema.mean()) < 4 * found.stderr < 0.03 * suprema.mean()
    assert found.upper > suprema.mean()


def test_the_l1_ball_is_the_table_of_its_corners():
    of_corners = theory.empirical_rademacher(KEY, np.vstack([TABLE[:3], -TABLE[:3]]))
    np.testing.assert_allclose(theory.linear_rademacher(KEY, TABLE[:3].T, p=1), of_corners, 1e-5)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, jnp.bfloat16])
def test_any_numeric_type_is_a_table(dtype):
    assert theory.exact_rademacher(np.eye(2).astype(dtype)) == 0.25


@pytest.mark.parametrize(
    "table", [[1, 2], [[]], [["a"]], [[1j]], [[math.nan]], [[math.inf]], [[1e60]]]
)
def test_a_bad_table_is_refused(table):
    with pytest.raises(InputError, match="predictions must be"):
        theory.empirical_rademacher(KEY, table)


def test_traced_bad_values_give_nan_and_an_estimate_is_no_complexity():
    def estimate(table, delta):
        return theory.empirical_rademacher(KEY, table, draws=2, delta=delta)

    assert np.isnan(jax.jit(estimate)(np.array([[1, -math.inf], [1, 1]]), 0.1)).all()
    found = jax.jit(estimate)(np.ones((2, 2)), 2.0)
    assert np.isnan(found.upper)
    for result in found, theory.FittedRademacher(0.1, 0.01):
        with pytest.raises(InputError, match="complexity must be"):
            theory.empirical_rademacher_radius(10, result, 0.05)


def test_fitting_a_linear_model_stays_under_the_complexity_of_half_spaces():
    x, model = np.random.default_rng(0).normal(size=(12, 2)), nn.Dense(1)
    exact = theory.exact_rademacher(2 * theory.halfspace_labellings(x) - 1)
    found = theory.fitted_rademacher(KEY, model.apply, model.init(KEY, x), x, draws=200, steps=200)
    assert 0.5 * exact < found.lower_estimate < exact - 3 * found.stderr


def test_a_wide_network_fits_every_labelling_unless_it_is_constrained_or_diverges():
    x = np.random.default_rng(0).normal(size=(20, 8))
    model = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(3)])
    params = model.init(KEY, x)

    def fit(**options):
        return theory.fitted_rademacher(KEY, model.apply, params, x, batch_size=8, **options)

    assert fit().lower_estimate == 1
    assert fit(optimizer=optax.polyak_sgd(10.0)).lower_estimate == 1
    assert abs(fit(project=lambda _: params).lower_estimate) < 0.3
    assert np.isnan(fit(optimizer=optax.sgd(1e30)).lower_estimate)


@pytest.mark.usefixtures("numpy_semantics")
def test_a_fit_leaves_running_statistics_and_counters_alone():
    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True), nn.Dense(1)])
    x = np.float32(np.random.default_rng(0).normal(size=(16, 3)))
    variables = model.init(KEY, x) | {"counters": {"step": np.int32(7)}}
    options = {"draws": 2, "steps": 100, "optimizer": optax.adamw(0.1, weight_decay=0.5)}
    found = theory.fitted_rademacher(KEY, model.apply, variables, x, **options)

    def closed(params, batch):
        return model.apply(variables | {"params": params}, batch)

    expected = theory.fitted_rademacher(KEY, closed, variables["params"], x, **options)
    assert 0 < found.lower_estimate == expected.lower_estimate
