"""The betting bounds, against their definitions in mpmath."""

import math

import jax
import mpmath as mp
import numpy as np
import pytest

from uc_jax import InputError, theory
from uc_jax.theory import betting


def boundary(is_past, low, high, steps):
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return high


def log_wealth(counts, upper, mean, a):
    return sum(k * mp.log(1 - a + a * (upper - mp.mpf(x)) / (upper - mean)) for x, k in counts)


def mean_of(counts):
    return sum(mp.mpf(x) * k for x, k in counts) / sum(k for _, k in counts)


@mp.workdps(30)
def by_definition(counts, nats, delta, upper):
    budget = max(0, nats + mp.log(2 * mp.sqrt(sum(k for _, k in counts)) / delta))

    def is_ruled_out(mean):
        excess = [((mean - x) / (upper - mean), k) for x, k in counts]
        a = boundary(lambda a: sum(k * r / (1 + a * r) for r, k in excess) < 0, mp.mpf(0), 1, 34)
        return log_wealth(counts, upper, mean, a) > budget

    return boundary(is_ruled_out, mean_of(counts), upper, 66)


def losses_of(counts):
    return np.repeat(*zip(*counts, strict=True)).astype(float)


CASES = [
    ([(1, 17), (0, 552)], 25, 0.035, 1, 0.124155),
    ([(x, 250) for x in (0.1, 0.2, 0.3, 0.4)], 20, 0.05, 1, 0.278299),
    ([(0.25, 1000)], 20, 0.05, 1, 0.270083),
    ([(x, 250) for x in (-1, 0, 0.25, 0.5)], 20, 0.05, 1, 0.060902),
    ([(0, 10_000), (40, 1)], 0, 0.5, 40, None),
    ([(1, 90), (0.3, 10)], 3, 1e-3, 1, None),
    ([(1e6 + 0.1, 7), (1e6 - 3, 2)], -2, 0.1, 1e6 + 1, None),
    ([(-1e5, 1), (-3, 500), (-2.5, 500)], 10, 1e-300, -2, None),
    ([(3e-30, 50), (1e-30, 50)], 1, 0.05, 1e-29, None),
    ([(0.5, 1)], 0, 0.05, 1, None),
]


@pytest.mark.parametrize(("counts", "nats", "delta", "upper", "published"), CASES)
def test_it_is_its_definition_rounded_up(counts, nats, delta, upper, published):
    found = theory.betting_bound(losses_of(counts), nats, delta, upper)
    exact = by_definition(counts, nats, delta, upper)
    assert exact <= found <= exact + 1e-11 * abs(exact)
    assert published is None or found == pytest.approx(published, abs=5e-7)


@pytest.mark.parametrize(("counts", "_", "delta", "upper", "__"), CASES)
@mp.workdps(30)
def test_so_is_the_bound_from_fixed_bets(counts, _, delta, upper, __):
    losses = losses_of(counts)
    bets = [mp.mpf(a) for a in betting._bets(len(losses), -math.log(delta))]

    def is_ruled_out(mean):
        return sum(mp.exp(log_wealth(counts, upper, mean, a)) for a in bets) * delta > len(bets)

    exact = boundary(is_ruled_out, mean_of(counts), upper, 66)
    found = betting.fixed_bets_bound(losses, delta, upper)
    assert exact <= found <= exact + 1e-11 * (upper - exact + abs(exact))


@pytest.mark.parametrize("nats", [-100, 0, 30, 1e4, np.inf])
def test_it_is_the_kl_bound_on_errors_and_never_looser(nats):
    errors = np.arange(200)[None] < np.array([0, 1, 20, 100, 199, 200])[:, None]
    budget = max(nats + np.log(2 * np.sqrt(200) / 0.05), 0) / 200
    expected = theory.kl_inverse(errors.mean(axis=1), budget)
    np.testing.assert_allclose(theory.betting_bound(errors, nats), expected, rtol=1e-11, atol=1e-99)
    spread = np.random.default_rng(0).random((6, 200)) ** np.arange(1, 7)[:, None]
    by_kl = theory.kl_inverse(spread.mean(axis=1), budget)
    assert (theory.betting_bound(spread, nats) <= by_kl + 1e-12).all()


def test_fixed_bets_are_tighter_for_a_hold_out_and_give_the_limit_where_all_losses_reach_it():
    losses = np.random.default_rng(0).random((5, 1000)) ** np.array([[0], [0.1], [1], [5], [50]])
    fixed, best = betting.fixed_bets_bound(losses, 0.05, 1.0), theory.betting_bound(losses)
    assert fixed[0] == best[0] == 1
    assert (fixed[1:] < best[1:]).all()


def test_it_is_traced_and_differentiated():
    losses = np.linspace(-1, 0.9, 20, dtype=np.float32)
    traced = jax.jit(jax.value_and_grad(theory.betting_bound))
    value, slopes = traced(losses, 2.0)
    assert value == pytest.approx(theory.betting_bound(losses, 2), rel=1e-5)
    moved = theory.betting_bound(losses + 1e-6 * np.eye(20), 2) - theory.betting_bound(losses, 2)
    np.testing.assert_allclose(slopes, moved / 1e-6, rtol=1e-3)
    assert np.isnan(traced(losses + 1, 2.0)[0])


@pytest.mark.parametrize(
    "arguments",
    [
        [[]],
        [0.5],
        [[np.nan]],
        [[-np.inf]],
        [[1.001]],
        [[0], np.nan],
        [[0], 0, 1],
        [[0], 0, 0.1, np.inf],
    ],
)
def test_unusable_input_is_refused(arguments):
    with pytest.raises(InputError):
        theory.betting_bound(*arguments)
