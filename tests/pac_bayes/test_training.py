"""What training follows beyond the 0-1 loss, against exact laws and the certified bounds."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from uc_jax import losses, pac_bayes, theory
from uc_jax._jax import jit_by_jaxpr
from uc_jax.bounds.holdout import drawn_limit
from uc_jax.data.repeats import Repeats
from uc_jax.pac_bayes import scales, smoothing
from uc_jax.pac_bayes.betting import BettingBound
from uc_jax.pac_bayes.deterministic import candidates_of
from uc_jax.pac_bayes.draws import Draw
from uc_jax.pac_bayes.posterior_training import usual_powers
from uc_jax.pac_bayes.units import Units


def test_a_step_function_gets_the_gradients_of_its_normal_probability():
    def chance(mean, std):
        mean, std = jnp.full((4000, 1), mean, "float32"), jnp.full((4000, 1), std, "float32")
        noise = smoothing.mirrored_noise(jax.random.key(0), mean.shape, 32)
        values = jnp.float32(smoothing.drawn(mean, std, noise)[..., 0] > 0)
        return smoothing.smoothed(values, mean, std, noise).mean()

    value, slopes = jit_by_jaxpr(jax.value_and_grad(chance, (0, 1)))(*np.float32([1, 2]))
    expected = stats.norm.cdf(0.5), stats.norm.pdf(0.5) / 2, -stats.norm.pdf(0.5) / 4
    np.testing.assert_allclose([value, *slopes], expected, atol=3e-3)


def test_a_batch_weighs_strata_equally_and_groups_equally_within_them():
    groups, strata = np.repeat([0, 1, 2, 2], [1, 30, 4, 1]), np.repeat([0, 1], [35, 1])
    units = jax.device_put(Units.of(strata, groups))
    rows, batch = jax.device_get(
        jit_by_jaxpr(lambda x: x.batch(jax.random.key(0), 2**16, 2))(units)
    )
    weights = np.bincount(rows, batch.share) / len(batch.strata)
    expected = np.repeat([1 / 6, 1 / 180, 1 / 24, 1 / 2], [1, 30, 4, 1])
    np.testing.assert_allclose(weights, expected, rtol=0.2)


@pytest.mark.parametrize("case", ["skewed", "groups", "balanced"])
def test_the_bound_that_training_follows_is_the_certified_one(case):
    generator, rows, nats, delta = np.random.default_rng(0), 600, 20.0, 0.05
    y, groups = np.int32(generator.random(rows) < 0.1), np.arange(rows)
    if case == "balanced":
        loss, values, strata = losses.balanced, generator.random(rows) < 0.1 + 0.2 * y, y
    else:
        loss, values = losses.absolute_error(8), np.minimum(generator.exponential(size=rows), 8)
        strata = 0 * y
    if case == "groups":
        groups = np.unique(generator.geometric(0.01, rows), return_inverse=True)[1]
    units, none = Units.of(strata, groups), np.zeros(rows, bool)
    n = np.bincount(units.strata)
    numbers = map(np.float32, (n, 1, np.log(2 * np.sqrt(n)).sum() - math.log(delta)))
    bound = BettingBound(units, *numbers, 1.0, loss, True)

    def limits(bound, gains):
        bets, limit = bound.best_bets(gains, jnp.float32(nats))
        return limit, loss.upper + bound.limits(bets, gains, jnp.full(1, nats, "float32"))[0]

    found = jit_by_jaxpr(limits)(bound, np.float32(loss.upper - values[:, None]))
    repeats = Repeats(none, none, groups if case == "groups" else None)
    certified = drawn_limit(np.float64(values), repeats, nats, delta, loss, y, 2).limit
    np.testing.assert_allclose(found, certified, rtol=5e-3)


@pytest.mark.parametrize("body", [0, 1])
def test_the_density_ratio_is_scipys_under_the_mixture_of_scales(body, problem_of):
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(60, 2)), generator.normal(size=60)
    problem = problem_of(jax.random.key(0), x=x, y=y, loss="absolute", hidden=3, rotate=False)
    mean, usual = problem.initial, usual_powers(problem, problem.initial)
    std = {name: scales.deviation(usual[name] + 3, w.shape) for name, w in mean.items()}
    moved = pac_bayes.Gaussian(
        {name: w + std[name] for name, w in mean.items()}, {name: std[name] / 2 for name in std}
    )
    candidates = candidates_of(problem, pac_bayes.Gaussian(mean, std), moved)
    fitted = pac_bayes.CorrelatedGaussian(np.full((4, 1), 5.0), np.eye(4), np.eye(4) / 4)
    weights, found = candidates.network(Draw(body, 0, fitted))
    expected, steps = 0.0, np.arange(-60, 61)
    for name, w in weights.items():
        if name in problem.network.last:
            law = mean[name] + 5 * std[name], 4 * std[name]
        elif body:
            law = moved.mean[name], moved.std[name]
        else:
            law = mean[name], 2 ** (usual[name] / 4)
        each = stats.norm.logpdf(
            (w - mean[name]).reshape(-1, 1), 0, 2 ** ((usual[name] + steps) / 4)
        )
        shares = 1 / (1.5 * (abs(steps) + 1) * (abs(steps) + 2))
        expected += stats.norm.logpdf(w, *law).sum() - special.logsumexp(each.sum(0), b=shares)
    assert found == pytest.approx(expected, abs=1e-3)
    assert candidates.scale_charge == 0


def certified(x, y, loss):
    settings = pac_bayes.Settings(steps=600, draws=1000)
    return pac_bayes.certify(jax.random.key(0), x=x, y=y, settings=settings, loss=loss, hidden=0)


@pytest.mark.slow
def test_a_narrow_cap_is_trained_for_in_any_units():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1000, 3))
    y = x @ [3, -4, 1] + 0.05 * generator.normal(size=1000)
    found = [
        certified(x, unit * y, losses.absolute_error(0.5 * unit)).drawn.certificate / unit
        for unit in (1, 2.0**-40)
    ]
    # The best line, if it cost 60 nats.
    best = theory.betting_bound(abs(y - x @ [3, -4, 1]), 60, 0.035, 0.5)
    assert found[0] < best
    assert found[1] == pytest.approx(found[0], rel=0.1)


@pytest.mark.slow
def test_a_cost_on_the_argmax_moves_the_decision_to_its_own_threshold():
    def cost(logits, label):
        return jnp.array([[0.0, 1.0], [9.0, 0.0]], "float32")[label, jnp.argmax(logits)]

    generator = np.random.default_rng(0)
    y = generator.integers(2, size=4000)
    x = generator.normal(size=(4000, 2)) + np.outer(2 * y - 1, [1, 0])
    found = certified(x, y, losses.Loss(cost, 9.0, "cost", targets="classes"))
    # The cheapest threshold is -ln(9)/2 = -1.1, where the 0-1 loss has 0.
    assert found.predict(np.array([[-1.6, 0], [-0.5, 0]])).tolist() == [0, 1]
    # The best constant costs 0.5, and the threshold 0 costs 0.79.
    assert found.drawn.certificate < 0.5
