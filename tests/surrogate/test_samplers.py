import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from uc_jax import InputError, _jax, experiments, surrogate
from uc_jax.surrogate import Setting, Trials, noise
from uc_jax.surrogate.chi_square import draw_chi_square
from uc_jax.surrogate.direct import Tiling, choose_tiling, direct_trial
from uc_jax.surrogate.trials import Scalars

KEY = jax.random.key(0)
TRIALS = 20_000
# D above and below m, with every error rate well inside (0, 1).
SETTINGS = [Setting(m=12, noise_dim=30, k1=2, k2_squared=3), Setting(9, 3, k1=2, k2_squared=3)]
# About 80 comparisons use this level, so all pass by chance with probability above 0.99.
LEVEL = 1e-4
tiled_trial = jax.jit(direct_trial, static_argnames=("tiling", "signal_dim"))


@functools.cache
def brute_force(setting):
    """The model from its definition, in NumPy float64, with the dense reflection."""
    m, dim, j = setting.m, setting.noise_dim, surrogate.reflected_points(setting)
    generator, std = np.random.default_rng(0), (setting.k2_squared / dim) ** 0.5
    target = np.where(np.arange(m) < j, -((m / j) ** 0.5), 0)
    v = 1 - target
    mixing = np.eye(m) - 2 * np.outer(v, v) / (v @ v)
    np.testing.assert_allclose(mixing @ np.ones(m), target, atol=1e-12)

    rows = generator.normal(0, std, (TRIALS, m, dim))
    w, signal = rows.sum(axis=1), setting.k1**2
    own = np.einsum("tmd,td->tm", rows, w)
    cross = own - (rows**2).sum(axis=2)
    return Trials(
        cross_term=cross[:, 0],
        max_cross_term=np.abs(cross).max(axis=1),
        test_term=(generator.normal(0, std, w.shape) * w).sum(axis=1),
        negated_margin=(signal - own).mean(axis=1),
        train_error=(signal + own <= 0).mean(axis=1),
        test_error=stats.norm.cdf(-signal / (std * np.linalg.norm(w, axis=1))),
        negated_error=(signal - own <= 0).mean(axis=1),
        reflected_error=(signal + np.einsum("tmd,td->tm", mixing @ rows, w) <= 0).mean(axis=1),
    )


def assert_same_law(found, expected, name):
    if name.endswith("_error"):
        found, expected = np.round(np.asarray(found, float), 5), np.round(expected, 5)
    assert stats.ks_2samp(found, expected, method="asymp").pvalue > LEVEL, name


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("sampler", ["direct", "exact"])
@pytest.mark.slow
def test_each_sampler_has_the_law_of_brute_force(sampler, setting):
    found = jax.device_get(surrogate.simulate(KEY, setting, trials=TRIALS, sampler=sampler))
    expected = brute_force(setting)
    for name, ours, theirs in zip(Trials._fields, found, expected, strict=True):
        assert ours.shape == (TRIALS,)
        assert_same_law(ours, theirs, name)
    np.testing.assert_allclose(np.corrcoef(found), np.corrcoef(expected), atol=0.06)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.slow
def test_the_draw_of_all_margins_has_the_law_of_brute_force(setting):
    draw = jax.vmap(lambda key: surrogate.sample_margins(key, setting))
    found, expected = jax.device_get(draw(jax.random.split(KEY, TRIALS))), brute_force(setting)
    for sample in "train", "negated", "reflected":
        name = f"{sample}_error"
        assert_same_law((getattr(found, sample) <= 0).mean(axis=1), getattr(expected, name), name)
    assert_same_law(found.negated.mean(axis=1), expected.negated_margin, "negated_margin")
    assert_same_law(found.test_error, expected.test_error, "test_error")


@pytest.mark.parametrize("setting", [*SETTINGS, Setting(m=1, noise_dim=4, k1=2, k2_squared=3)])
def test_the_exact_laws_match_brute_force(setting):
    laws, draws = surrogate.exact_laws(setting), brute_force(setting)
    negated = draws.negated_margin
    means = [
        (laws.cross_term_rms**2, draws.cross_term**2),
        (laws.test_term_rms**2, draws.test_term**2),
        (laws.negated_margin, negated),
        (laws.negated_margin_std**2, (negated - negated.mean()) ** 2),
        (0.025, negated < laws.negated_margin_low),
        (0.025, negated > laws.negated_margin_high),
        *((getattr(laws, n), getattr(draws, n)) for n in Trials._fields if n.endswith("_error")),
    ]
    for exact, values in means:
        assert exact == pytest.approx(values.mean(), abs=4 * stats.sem(values.astype(float)) + 1e-9)
    assert np.mean(draws.max_cross_term > laws.max_cross_term_limit + 1e-9) <= 0.05


def test_the_gradient_step_adds_up_the_signed_points():
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(5, 7)).astype(np.float32), np.float32([1, -1, -1, 1, 1])
    np.testing.assert_allclose(jax.jit(surrogate.one_step)(x, y), y @ x, atol=1e-6)


def test_the_random_words_are_jaxs_philox():
    philox = pytest.importorskip("jax._src.random.philox2x32").philox2x32_p
    seed, index = np.uint32([0x13198A2E, 0x85A308D3]), np.uint32([0, 1, 0x243F6A88, 2**32 - 1])
    expected = philox.bind(np.full(4, seed[0]), index, np.full(4, seed[1]))
    found = noise.random_words(jnp.asarray(seed), jnp.asarray(index))
    np.testing.assert_array_equal(found, expected)


def test_the_normals_are_box_and_mullers_and_independent():
    seed, index = jnp.uint32([1, 2]), jnp.arange(500_000)
    found = np.array(jax.jit(noise.normal_pairs)(seed, index))
    first, second = np.array(noise.random_words(seed, index)).view(np.int32).astype(float)
    pairs = np.sqrt(-2 * np.log((abs(first) + 0.5) / 2**31)) * np.exp(2j * np.pi * second / 2**32)
    away_from_0 = abs(pairs) > 0.05
    np.testing.assert_allclose((found[0] + 1j * found[1])[away_from_0], pairs[away_from_0], 3e-5)
    assert stats.kstest(found.ravel(), stats.norm.cdf).pvalue > LEVEL
    neighbours = np.vstack([found[:, 1:], found[:, :-1]])
    products = np.corrcoef(np.vstack([neighbours, neighbours**2]))
    np.testing.assert_allclose(products, np.eye(8), atol=0.008)


@pytest.mark.parametrize(("m", "noise_dim"), [(1, 1), (7, 9), (8, 12), (12, 31)])
def test_any_tiling_gives_the_trial_of_the_whole_matrix(m, noise_dim):
    setting, key = Setting(m, noise_dim, 2, 3), jax.random.key(5, impl="philox4x32")
    seed, index = jax.random.key_data(key), jnp.arange(13 * 32)
    grid = np.arange((m + 1) * (noise_dim + 1)).reshape(m + 1, -1)
    y = 2.0 * (np.array(noise.random_words(seed, index)[0])[grid[:, -1]] & 1) - 1
    pairs = np.array(noise.normal_pairs(seed, index), float).T[grid[:, :-1:2]]
    rows = y[:, None] * pairs.reshape(m + 1, -1)[:, :noise_dim] * (3 / noise_dim) ** 0.5
    w = rows[:m].sum(axis=0)
    own = rows[:m] @ w
    cross = own - (rows[:m] ** 2).sum(axis=1)
    test_error = stats.norm.cdf(-4 / ((3 / noise_dim) ** 0.5 * np.linalg.norm(w)))
    expected = cross[0], abs(cross).max(), rows[m] @ w, (4 - own).mean()
    expected += (4 + own <= 0).mean(), test_error, (4 - own <= 0).mean()
    found = [
        tiled_trial(key, Scalars.of(setting, 0.05), tiling=tiling, signal_dim=10)
        for tiling in (Tiling(3, 4, 6), Tiling(1, 12, 32))
    ]
    np.testing.assert_allclose(found[0][:-1], expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(found[0], found[1], rtol=1e-4, atol=1e-5)


def test_the_papers_settings_share_one_tiling_and_a_poor_fit_gets_its_own():
    config = experiments.SurrogateConfig()
    settings = [x for curve in config.series().values() for x in curve]
    assert len({choose_tiling(x.m, x.noise_dim, config.trials) for x in settings}) == 1
    assert choose_tiling(10, 10, 200, signal_dim=10_000).rows == 10
    for m, noise_dim, trials in (12, 30, TRIALS), (501, 1001, 1), (10**6, 101, 1), (3, 10**6, 200):
        tiles, rows, columns = choose_tiling(m, noise_dim, trials)
        assert tiles * rows == m
        assert columns % 2 == 0
        assert -(-noise_dim // columns) * columns < 1.05 * noise_dim


@pytest.mark.parametrize("dof", [1, 2, 3, 50, 1e6, 1e10])
def test_chi_square_draws_have_their_law_at_any_size(dof):
    value, excess = jax.device_get(jax.jit(draw_chi_square)(KEY, jnp.full(TRIALS, float(dof))))
    assert stats.kstest(excess.astype(float) + dof, stats.chi2(dof).cdf).pvalue > LEVEL
    np.testing.assert_allclose(value, excess.astype(float) + dof, rtol=1e-5, atol=1e-5)


def test_a_margin_near_zero_is_still_continuous_at_the_largest_dimension():
    setting = Setting(m=12, noise_dim=10**10, k1=4, k2_squared=16)
    margins = surrogate.simulate(KEY, setting, trials=TRIALS, sampler="exact").negated_margin
    assert len(np.unique(margins)) > 0.99 * TRIALS
    assert stats.kstest(margins, stats.norm(0, 16 * (2 / 1e10) ** 0.5).cdf).pvalue > LEVEL


def test_a_trial_does_not_depend_on_how_many_are_run():
    few, many = (surrogate.simulate(KEY, SETTINGS[1], trials=count) for count in (1, TRIALS))
    np.testing.assert_allclose(np.array(few), np.array(many)[:, :1], rtol=1e-4, atol=1e-5)


def test_memory_does_not_grow_with_the_trials(monkeypatch):
    def scratch_bytes(trials):
        run = jax.jit(lambda key: surrogate.simulate(key, Setting(), trials=trials).cross_term)
        return run.lower(KEY).compile().memory_analysis().temp_size_in_bytes

    if jax.default_backend() != "cpu":
        # Chunks follow an accelerator's memory. This much holds a chunk of two trials.
        monkeypatch.setattr(_jax, "accelerator_bytes", lambda: 2**25)
    # All 100,000 samples at once would be 40 GB. cuBLAS may take a workspace of 32 MiB.
    assert scratch_bytes(100_000) < (20e6 if jax.default_backend() == "cpu" else 60e6)


def test_auto_is_direct_for_small_matrices_and_those_that_are_not_wide():
    for m, widest in (10, 10_000), (100, 1000), (200, 2000), (500, 2000):
        assert surrogate.choose_sampler(Setting(m, widest)) == "direct"
        assert surrogate.choose_sampler(Setting(m, widest + 1)) == "exact"
    assert surrogate.choose_sampler(Setting(m=100, noise_dim=10**5), "direct") == "direct"


def test_each_of_the_papers_curves_in_m_or_d_has_settings_that_are_drawn_directly():
    series = experiments.SurrogateConfig().series()
    del series["vary_ratio"]
    for curve in series.values():
        assert sum(surrogate.choose_sampler(setting) == "direct" for setting in curve) >= 3


@pytest.mark.parametrize(
    ("setting", "sampler", "advice"),
    [
        (Setting(m=50_000, noise_dim=50_000), "direct", "2,500,500,000.*the exact sampler"),
        (Setting(m=50_000, noise_dim=50_000), "auto", "2,500,000,000.*sample_margins"),
        (Setting(), "fast", "sampler must be one of"),
    ],
)
def test_what_would_not_fit_is_refused_with_advice(setting, sampler, advice):
    with pytest.raises(InputError, match=advice):
        surrogate.simulate(KEY, setting, trials=1, sampler=sampler)


@pytest.mark.parametrize("bad", [{"m": 0}, {"noise_dim": 1e12}, {"k1": np.nan}, {"m": 2.5}])
def test_a_bad_setting_is_named(bad):
    with pytest.raises(InputError, match=f"^{next(iter(bad))} must"):
        Setting(**bad)
