"""The drawn network's law, density ratio and error count, and the network certified through it."""

import flax.linen as nn
import jax
import mpmath
import numpy as np
import pytest
from scipy import linalg, stats

from uc_jax import InputError, pac_bayes
from uc_jax.pac_bayes import checkpoints
from uc_jax.pac_bayes.draws import Candidates

KEY, N = jax.random.key(0), 400
SMALL = {"steps": 200, "batch_size": 32, "draws": 2000, "learning_rate": 0.1, "candidates": 32}
MLP = nn.Sequential([nn.Dense(6), nn.relu, nn.Dense(3)])
LABELS = np.array(["a", "b", "c"])


def draw(seed, n=N):
    generator = np.random.default_rng(seed)
    y = generator.integers(3, size=n)
    return np.float32(generator.normal(size=(n, 4)) + 4 * np.eye(4)[y]), LABELS[y]


def dense_covariance(gaussian):
    """Of `U.T.ravel()`."""
    axes = np.kron(np.eye(gaussian.mean.shape[1]), gaussian.axes)
    leading = np.linalg.inv(gaussian.factor @ gaussian.factor.T)
    return np.eye(len(axes)) + axes @ (leading - np.eye(len(leading))) @ axes.T


def log_density(gaussian, u):
    law = stats.multivariate_normal(gaussian.mean.T.ravel(), dense_covariance(gaussian))
    return law.logpdf(u.T.ravel())


def test_a_correlated_gaussian_draws_from_the_law_whose_density_it_gives():
    generator = np.random.default_rng(0)
    root, axes = generator.normal(size=(6, 6)), linalg.orth(generator.normal(size=(5, 2)))
    factor = np.linalg.cholesky(root @ root.T + np.eye(6))
    gaussian = pac_bayes.CorrelatedGaussian(generator.normal(size=(5, 3)), axes, factor)
    images = gaussian.colour(np.eye(15).reshape(15, 5, 3))
    matrix = (images - gaussian.mean).swapaxes(1, 2).reshape(15, 15)
    np.testing.assert_allclose(matrix.T @ matrix, dense_covariance(gaussian), atol=1e-12)
    expected = [log_density(gaussian, u) - stats.norm.logpdf(u).sum() for u in images]
    np.testing.assert_allclose(gaussian.log_ratio(images), expected, rtol=1e-10)


@pytest.mark.parametrize(("errors", "ratio"), [(0, 3.0), (70, 250.0), (70, -40.0), (1000, 1.0)])
def test_the_formula_against_mpmath(errors, ratio):
    found = pac_bayes.finish_drawn_certificate(errors, 1000, ratio, 64, 0.01, {"design": 2.0})
    q, budget = mpmath.mpf(errors) / 1000, (ratio + 2 + mpmath.log(12_800 * 1000**0.5)) / 1000
    low, high = q, mpmath.mpf(1)
    for _ in range(50 * (errors < 1000)):
        p = (low + high) / 2
        kl = (q and q * mpmath.log(q / p)) + (1 - q) * mpmath.log((1 - q) / (1 - p))
        low, high = (p, high) if kl <= budget else (low, p)
    assert low <= found.certificate < high + 1e-8


def own_function(params, x):
    return x @ params["w"]


OWN = own_function, {"w": np.eye(4, 3, dtype=np.float32) + np.float32([0, 0, 0.3])}


def certify(model=MLP, changes=None, **given):
    x, y = draw(0)
    settings = pac_bayes.Settings(**SMALL | (changes or {}))
    return pac_bayes.certify(KEY, model.apply, model.init(KEY, x), x, y, settings, **given)


@pytest.fixture(scope="module")
def found():
    return certify(scale_inputs=True, rotate=True, own_network=OWN, unlabelled=draw(1, 500)[0])


def test_the_density_ratio_is_scipys_at_the_weights_that_the_user_gets(found):
    trees = found.drawn_network.params, *found.prior, *found.posterior
    body, head = (
        [jax.tree.map(np.float64, tree["params"][name]) for tree in trees]
        for name in ("layers_0", "layers_2")
    )
    body[0]["kernel"] = found.transform.rotation.T @ body[0]["kernel"]
    ratio = 0
    for name in "kernel", "bias":
        w, *laws = (tree[name] for tree in body)
        ratio += np.sum(stats.norm.logpdf(w, *laws[2:]) - stats.norm.logpdf(w, *laws[:2]))
    w, mean, std = (np.vstack([tree["kernel"], tree["bias"]]) for tree in head[:3])
    u = (w - mean) / std
    ratio += log_density(found.draw.head_posterior, u) - stats.norm.logpdf(u).sum()
    assert found.drawn.log_ratio == pytest.approx(ratio, abs=1e-3)


def test_the_errors_are_those_of_the_plain_tree_and_of_predict(found):
    (x, y), network = draw(0), found.drawn_network
    labels = LABELS[np.argmax(MLP.apply(network.params, network.transform(x)), axis=1)]
    np.testing.assert_array_equal(network.predict(x), labels)
    assert (found.drawn.errors, found.drawn.n) == (np.sum(labels != y), N)
    assert (found.drawn.candidates, found.drawn.charges) == (32, found.certificate.charges)
    x, y = draw(2, 5000)
    assert np.mean(network.predict(x) != y) < found.drawn.certificate < 0.45
    with pytest.raises(InputError, match="shape"):
        network.predict(x[:, :3])


def test_your_own_networks_figure_is_two_limits_at_half_of_delta_and_leads(found):
    x, own, drawn = draw(1, 500)[0], found.own_network, found.drawn
    differ = np.sum(found.drawn_network.predict(x) != LABELS[own_function(OWN[1], x).argmax(1)])
    parts = drawn.errors, N, drawn.log_ratio, 32, 0.0175, drawn.charges
    first = pac_bayes.finish_drawn_certificate(*parts).certificate
    assert own.certificate == pytest.approx(
        first + stats.beta.isf(0.0175, differ + 1, 500 - differ)
    )
    assert found.summary().certificate == own.certificate > drawn.certificate
    assert "your own network" in found.summary().headline
    assert "probability 0.965" in found.summary().headline
    assert "a hold-out bound on them is usually tighter" in str(found.summary())


def test_unlabelled_points_change_nothing_else_and_training_rows_among_them_disagree(found):
    leaked = certify(scale_inputs=True, rotate=True, own_network=OWN, unlabelled=draw(0)[0][::-2])
    jax.tree.map(np.testing.assert_array_equal, *(x.drawn_network.params for x in (found, leaked)))
    assert (leaked.own_network.disagreements, leaked.own_network.certificate) == (N // 2, 1)


def test_a_further_attempt_has_fresh_noise_and_pays_for_it(found):
    own = {"own_network": OWN, "unlabelled": draw(1, 500)[0]}
    again = certify(changes={"attempt": 3}, scale_inputs=True, rotate=True, **own)
    differ = again.own_network.disagreements
    limit = stats.beta.isf(0.0175 / 12, differ + 1, 500 - differ)
    assert again.own_network.disagreement_limit == pytest.approx(limit)
    jax.tree.map(np.testing.assert_array_equal, again.posterior, found.posterior)
    assert again.drawn.charges == pytest.approx(found.drawn.charges | {"attempt": np.log(12)})
    first, second = (x.drawn_network.params["params"]["layers_0"]["bias"] for x in (found, again))
    assert (first != second).all()


def test_the_noise_changes_with_either_posterior_so_that_none_can_be_fitted_to_it(problem_of):
    x, y = draw(0)
    problem = problem_of(
        KEY, MLP.apply, MLP.init(KEY, x), x, y, pac_bayes.Settings(pretrained=True)
    )
    prior = pac_bayes.Gaussian(problem.initial, jax.tree.map(np.ones_like, problem.initial))
    bodies, heads = [], []
    for shift in np.float32([0, 1e-3]):
        moved = prior._replace(mean=jax.tree.map(shift.__add__, prior.mean))
        bodies.append(
            Candidates([0], problem, prior, moved, False).body(0)[0]["params/layers_0/kernel"]
        )
        head = pac_bayes.CorrelatedGaussian(np.full((7, 3), shift), np.eye(7), np.eye(21))
        heads.append(Candidates([0], problem, prior, prior, False).head_noise(head, 0)([0]))
    assert min(np.std(first - second) for first, second in (bodies, heads)) > 0.7


def test_maurers_constant_leaves_a_fifth_for_the_prior_that_a_guard_falls_back_on():
    for n in 5, 6, 20, 1000:
        k = np.arange(n + 1)
        assert stats.binom.pmf(k, n, k / n).sum() < 0.8 * 2 * np.sqrt(n)


def test_a_model_with_no_dense_head_is_drawn_whole():
    model = nn.Sequential([lambda x: x[..., None], nn.Conv(3, (4,), padding=0), lambda x: x[:, 0]])
    found = certify(model)
    trees = found.drawn_network.params, *found.prior, *found.posterior
    ratio = sum(
        np.sum(stats.norm.logpdf(w, *laws[2:]) - stats.norm.logpdf(w, *laws[:2]))
        for w, *laws in zip(*map(jax.tree.leaves, trees), strict=True)
    )
    assert found.draw.head_posterior is None
    assert found.summary().certificate == found.drawn.certificate
    assert found.drawn.log_ratio == pytest.approx(ratio, abs=1e-3)
    assert found.drawn.certificate < 0.4


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_posterior_and_another_starts_afresh(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoints, "EVERY_SECONDS", 0)

    def run(stop=None, **changes):
        steps = []

        def progress(stage, done, _):
            steps.extend([done] * (stage != "inputs"))
            if done == stop:
                raise KeyboardInterrupt

        changes |= {"candidates": 0}
        return certify(changes=changes, checkpoints=tmp_path, progress=progress), steps[0]

    with pytest.raises(KeyboardInterrupt):
        run(stop=120)
    (resumed, first), whole = run(), certify(changes={"candidates": 0})
    assert (first, run(learning_rate=0.05)[1]) == (122, 2)
    jax.tree.map(np.testing.assert_array_equal, resumed.posterior, whole.posterior)
    assert resumed.history.equals(whole.history)
    assert resumed.summary().certificate == whole.certificate.certificate


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"own_network": OWN}, "together"),
        ({"own_network": own_function, "unlabelled": draw(1)[0]}, "apply_fn, params"),
        ({"own_network": OWN, "unlabelled": draw(1)[0][:, :3]}, "shape"),
        ({"own_network": (own_function, {"w": np.eye(4)}), "unlabelled": draw(1)[0]}, "4 classes"),
        ({"own_network": OWN, "unlabelled": draw(1)[0], "changes": {"candidates": 0}}, "raise"),
    ],
)
def test_what_cannot_be_compared_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        certify(**given)
