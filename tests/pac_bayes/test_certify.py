"""Whole certificates, on tasks whose true error is known."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import stats

from uc_jax import InputError, pac_bayes
from uc_jax.data import Dataset

KEY, N, DIM = jax.random.key(0), 300, 30
ZERO = {"w": np.zeros((DIM, 1), np.float32)}
SMALL = {"steps": 300, "prior_steps": 100, "batch_size": 32, "draws": 10_000, "learning_rate": 0.1}
SMALL["candidates"] = 16


def linear(params, x):
    return x @ params["w"]


def draw(seed, signal, n=N):
    generator = np.random.default_rng(seed)
    x, y = generator.normal(size=(n, DIM)), generator.integers(2, size=n)
    x[:, 0] += signal * (2 * y - 1)
    return Dataset(np.float32(x), np.int32(y))


def true_error(posterior, signal):
    """Given the weights, the margin is normal with mean signal·w₀ and deviation ‖w‖."""
    w = np.random.default_rng(0).normal(posterior.mean["w"].T, posterior.std["w"].T, (20_000, DIM))
    return stats.norm.sf(signal * w[:, 0] / np.linalg.norm(w, axis=1)).mean()


def certified(seed, signal, **changes):
    settings = pac_bayes.Settings(**SMALL | changes, prior_fraction=0.5, pretrained=True)
    return pac_bayes.certify(jax.random.key(seed), linear, ZERO, *draw(seed, signal), settings)


@pytest.mark.parametrize("prior", ["data_free", "learnt"])
@pytest.mark.slow
def test_over_many_samples_it_fails_no_more_often_than_delta_and_is_useful(prior):
    runs = [
        certified(seed, 2, prior=prior, delta=0.1, prior_learning_rate=0.1) for seed in range(20)
    ]
    limits = np.array([run.certificate.certificate for run in runs])
    errors = np.array([true_error(run.posterior, 2) for run in runs])
    assert np.mean(errors > limits) <= 0.1
    assert limits.max() < 0.4
    assert {run.certificate.n for run in runs} == {N // 2 if prior == "learnt" else N}


@pytest.mark.parametrize("prior", ["data_free", "learnt"])
@pytest.mark.slow
def test_on_random_labels_it_is_never_below_chance(prior):
    for seed in range(5):
        found = certified(seed, 0, prior=prior)
        assert min(found.certificate.certificate, found.drawn.certificate) > 0.5


def test_a_nan_in_training_is_an_error():
    with pytest.raises(InputError, match="NaN or an infinity by step"):
        certified(0, 2, learning_rate=1e30)


def test_each_choice_is_charged_once():
    found = certified(0, 2, design_bits=10)
    power = 4 * np.log2(found.prior.std["w"][0, 0])
    k = abs(round(power))
    assert power == pytest.approx(round(power), abs=1e-5)
    charges = {"prior scales": np.log(1.5 * (k + 1) * (k + 2)), "design": np.log(1024)}
    certificate = found.certificate
    assert certificate.charges == pytest.approx(charges)
    nats = pac_bayes.kl_divergence(found.posterior, found.prior) + sum(charges.values())
    exact = pac_bayes.kl_bound(certificate.empirical_error_limit, nats, N, 0.025)
    assert certificate.certificate == pytest.approx(exact, rel=1e-9)
    assert found.history["bound"].iloc[-10:].mean() == pytest.approx(exact, abs=0.03)


@pytest.mark.slow
def test_a_trained_model_is_a_learnt_prior_beside_its_own_hold_out_bound():
    (x, y), test = draw(0, 1.5), draw(1, 1.5, n=20_000)
    trained = {"w": np.float32(x[:100].T @ (2 * y[:100, None] - 1) / 100)}
    settings, split = (
        pac_bayes.Settings(prior="learnt", **SMALL),
        pac_bayes.Split(range(100), range(100, N)),
    )
    labels = np.array(["no", "yes"])
    found = pac_bayes.certify(
        KEY,
        linear,
        ZERO,
        x,
        labels[y],
        settings,
        trained=trained,
        split=split,
        x_test=test.x,
        y_test=labels[test.y],
    )
    np.testing.assert_array_equal(found.prior.mean["w"], trained["w"])
    errors = np.sum((linear(trained, x[100:])[:, 0] > 0) != y[100:])
    certificate = found.certificate
    assert certificate.prior_holdout_certificate == pytest.approx(
        stats.beta.ppf(0.965, errors + 1, 200 - errors)
    )
    assert "hold-out bound is tighter" in str(certificate)
    assert certificate.test_error == pytest.approx(true_error(found.posterior, 1.5), abs=0.01)
    assert certificate.test_error < certificate.holdout_certificate < certificate.certificate


@pytest.mark.slow
def test_a_trained_cnn_with_batchnorm_starts_a_data_free_posterior():
    model = nn.Sequential([nn.Conv(1, (1, 1)), nn.BatchNorm(True), lambda x: x[:, 0, 0]])
    x, y = draw(0, 3)
    x = x.reshape(N, 5, 6, 1)
    initial = jax.device_get(model.init(KEY, x))
    initial["params"]["layers_0"]["kernel"] = np.full((1, 1, 1, 1), -0.1, np.float32)
    trained = jax.tree.map(lambda array: array + 3 * (array < 0) + 0.01, initial)
    found = pac_bayes.certify(
        KEY, model.apply, initial, x, y, pac_bayes.Settings(**SMALL), trained=trained
    )
    assert found.certificate.certificate < 0.3
    assert found.history["error"][0] < 0.4
    assert "the initial ones were used" in str(found.certificate)
    for gaussian in found.prior, found.posterior:
        jax.tree.map(
            np.testing.assert_array_equal, gaussian.mean["batch_stats"], initial["batch_stats"]
        )
        assert not np.any(jax.tree.leaves(gaussian.std["batch_stats"]))
    assert pac_bayes.kl_divergence(found.posterior, found.prior) == pytest.approx(
        found.certificate.kl
    )


@pytest.mark.parametrize(
    ("prior", "changes", "message"),
    [
        ("learnt", {"trained": ZERO}, "which points the trained weights saw"),
        ("learnt", {"split": pac_bayes.Split([0], [N])}, "lists point 300"),
        ("data_free", {"split": pac_bayes.Split([0], [1])}, "for a learnt prior"),
        ("data_free", {"trained": ZERO}, "equal the trained weights"),
        ("data_free", {"trained": {"w": np.zeros(3, np.float32)}}, "in trained"),
    ],
)
def test_what_would_void_the_certificate_is_refused(prior, changes, message):
    with pytest.raises(InputError, match=message):
        pac_bayes.certify(
            KEY, linear, ZERO, *draw(0, 1), pac_bayes.Settings(prior=prior), **changes
        )


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.slow
def test_scaling_and_rotation_keep_the_priors_function_and_the_scaling_is_paid_for(transposed):
    def apply_fn(w, x):
        x = x.reshape(len(x), -1)
        return jax.lax.dot_general(x, w, (([1], [int(transposed)]), ([], [])), precision="highest")

    x, y = draw(0, 2)
    x = np.float32(1e4 * x + 3e5).reshape(N, 5, 6)
    w = np.float32(np.random.default_rng(1).normal(size=(DIM, 2)))
    options = {"scale_inputs": True, "rotate": True}
    found = pac_bayes.certify(
        KEY, apply_fn, w.T if transposed else w, x, y, pac_bayes.Settings(**SMALL), **options
    )
    shift, scale, rotation = found.transform[1:4]
    scaled = (x.reshape(N, -1) - shift) / scale
    np.testing.assert_allclose(
        apply_fn(found.prior.mean, found.transform(x)), scaled @ w, atol=1e-4
    )
    moments = (scaled @ rotation).T @ (scaled @ rotation)
    np.testing.assert_allclose(moments, np.diag(np.diag(moments)), atol=1e-4)
    assert found.certificate.charges["input scaling"] > 0


def test_rotation_is_refused_where_it_would_change_the_prior():
    with pytest.raises(InputError, match="only into one dense layer"):
        pac_bayes.certify(KEY, lambda p, x: linear(p, x) + x[:, :1], ZERO, *draw(0, 2), rotate=True)
