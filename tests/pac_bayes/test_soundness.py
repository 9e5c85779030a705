"""How often the certificates of fixed networks fail, on tasks whose true error is known.

Each version with a charge left out must fail more often than δ, or the simulation has no power.
"""

import dataclasses

import jax
import numpy as np
import pytest
from scipy import stats

from uc_jax import pac_bayes
from uc_jax.data import Dataset
from uc_jax.data.inputs import as_inputs
from uc_jax.pac_bayes import deterministic, selection
from uc_jax.pac_bayes.design import Seeds
from uc_jax.pac_bayes.input_form import InputForm

DELTA, RUNS = 0.1, 40
# More failures than this refute a rate of δ, at a significance level of 0.001.
TOO_MANY = stats.binom.isf(0.001, RUNS, DELTA)


def linear(params, x):
    return x @ params["w"]


@pytest.fixture
def posed(problem_of):
    def problem(points, settings, **given):
        zero = {"w": np.zeros((points.x.shape[1], 1), np.float32)}
        return problem_of(jax.random.key(0), linear, zero, *points, settings, **given)

    return problem


def drawn(seed, problem):
    """All that `certify` does after training, from a posterior that is the prior."""
    problem = problem._replace(design=dataclasses.replace(problem.design, seeds=Seeds(seed)))
    prior = pac_bayes.Gaussian(problem.initial, {"w": np.ones_like(problem.initial["w"])})
    candidates = deterministic.candidates_of(problem, prior, prior)
    draw, _ = selection.Selection(problem, candidates)(candidates, 0, lambda *_: None)
    weights, ratio = candidates.network(draw)
    form = InputForm({"": {"shape": problem.points.x.shape[1:], "dtype": "float32"}})
    scored = deterministic.score_networks(problem, candidates, {"drawn": weights}, ratio, form)
    return weights["w"][:, 0], deterministic.certify_networks(problem, scored)


def gaussians(seed, signal, n, dim):
    generator = np.random.default_rng(seed)
    x, y = generator.normal(size=(n, dim)), generator.integers(2, size=n)
    x[:, 0] += signal * (2 * y - 1)
    return Dataset(np.float32(x), np.int32(y))


def failures(posed, signal, n, dim, candidates):
    """How often the whole bound fails, and each version without one of its terms."""
    settings = pac_bayes.Settings(delta=DELTA, candidates=candidates, pretrained=True)
    problem, failed = posed(gaussians(0, signal, n, dim), settings), []
    for seed in range(RUNS):
        points = gaussians(seed, signal, n, dim)
        w, (found, _) = drawn(seed, problem._replace(points=points))
        # The prior was not chosen, so its scale's charge would only hide a fault.
        versions = (found.log_ratio, candidates), (found.log_ratio, 1), (0, candidates)
        limits = [
            pac_bayes.finish_drawn_certificate(found.errors, n, *x, DELTA).certificate
            for x in versions
        ]
        assert found.certificate >= limits[0]
        failed.append(stats.norm.sf(signal * w[0] / np.linalg.norm(w)) > np.array(limits))
    return dict(zip(["whole", "no ln K", "no ratio"], np.sum(failed, axis=0), strict=True))


@pytest.mark.parametrize(
    ("signal", "n", "dim", "candidates", "left_out"),
    [(0, 30, 60, 4096, "no ln K"), (1, 200, 200, 16, "no ratio")],
)
@pytest.mark.slow
def test_the_drawn_network(posed, signal, n, dim, candidates, left_out):
    failed = failures(posed, signal, n, dim, candidates)
    assert failed["whole"] <= DELTA * RUNS
    assert failed[left_out] > TOO_MANY


@pytest.mark.slow
def test_the_better_of_the_drawn_network_and_the_priors_own(posed):
    """On coins, the prior's mean is the best of 2^12 on the very points, and 12 bits say so."""
    settings = pac_bayes.Settings(
        delta=DELTA, candidates=1, prior="learnt", design_bits=12, pretrained=True
    )
    problem, failed = posed(gaussians(0, 0, 200, 60), settings), []
    form = InputForm({"": {"shape": (60,), "dtype": "float32"}})
    means = np.float32(np.random.default_rng(0).normal(size=(2**12, 60)))
    for seed in range(1, RUNS + 1):
        points = gaussians(seed, 0, len(problem.points.y), 60)
        mean = means[((means @ points.x.T > 0) != points.y[None]).sum(axis=1).argmin(), :, None]
        prior = pac_bayes.Gaussian({"w": mean}, {"w": np.full_like(mean, 2**-4)})
        design = dataclasses.replace(problem.design, seeds=Seeds(seed))
        fresh = problem._replace(points=points, design=design)
        candidates = deterministic.candidates_of(fresh, prior, prior)
        draw, _ = selection.Selection(fresh, candidates)(candidates, 0, lambda *_: None)
        weights, ratio = candidates.network(draw)
        both = {"drawn": weights, "prior": prior.mean}
        scored = deterministic.score_networks(fresh, candidates, both, ratio, form)
        assert all(x.charges["choice of network"] == np.log(2) for x in scored.values())
        unpaid = scored["prior"]._replace(charges={"choice of network": np.log(2)})
        versions = scored, scored | {"prior": unpaid}
        failed.append(
            [deterministic.certify_networks(fresh, x)[0].certificate < 0.5 for x in versions]
        )
    whole, without_the_charges = np.sum(failed, axis=0)
    print(whole, without_the_charges)
    assert whole <= DELTA * RUNS
    assert without_the_charges > TOO_MANY


@pytest.mark.slow
def test_your_own_network(posed):
    def draw(generator, n):
        y = generator.integers(2, size=n)
        x = np.c_[(2 * y - 1) * generator.uniform(1, 2, n), generator.normal(size=n)]
        return Dataset(np.float32(x), np.int32(y))

    # It errs on half of one class, and the drawn network on almost nothing.
    own, error = (lambda p, x: x @ p["w"] - 1.5, {"w": np.float32([[1], [0]])}), 0.25
    generator, settings = np.random.default_rng(0), pac_bayes.Settings(delta=DELTA, candidates=4)
    problem = posed(
        draw(generator, 5000), settings, own_network=own, unlabelled=draw(generator, 30).x
    )
    failed = []
    for seed in range(RUNS):
        further = problem.comparison._replace(unlabelled=as_inputs("x", draw(generator, 30).x))
        fresh = problem._replace(points=draw(generator, 5000), comparison=further)
        found = drawn(seed, fresh)[1][1]
        counted = found.drawn_certificate + found.disagreements / found.points
        failed.append([error > found.certificate, error > counted])
    whole, without_the_limit = np.sum(failed, axis=0)
    assert whole <= DELTA * RUNS
    assert without_the_limit > TOO_MANY
