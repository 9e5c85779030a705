"""Limits by class and by group, and the best constant, against brute force."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

from uc_jax import losses, theory
from uc_jax.bounds.classes import class_limits, joint_limit
from uc_jax.bounds.holdout import drawn_limit, hold_out
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.theory.betting import fixed_bets_bound

GENERATOR = np.random.default_rng(0)
Y = GENERATOR.choice(3, 300, p=[0.7, 0.2, 0.1])
WRONG, GROUPS = GENERATOR.random(300) < 0.2, GENERATOR.geometric(0.03, 300)
DISTINCT = find_repeats(np.arange(300), Y)
GROUPED = find_repeats(np.arange(300), Y, groups=GROUPS)


def kl(q, p):
    return special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p)


@pytest.mark.parametrize(
    ("errors", "counts", "nats"),
    [
        ([300, 40], [2000, 100], 30),
        ([0, 0], [5000, 20], 5),
        ([0, 3], [40, 3], 5),
        ([10, 1], [1000, 2], 200),
        ([3, 7], [10, 50], -50),
    ],
)
def test_the_joint_limit_is_the_largest_mean_that_the_budget_allows(errors, counts, nats):
    errors, n = np.array(errors), np.array(counts)
    budget, q = max(nats + np.log(4 * np.sqrt(n.prod()) / 0.05), 0), errors / n
    shares = np.linspace(0, 1, 4001)
    means = theory.kl_inverse(q, budget * np.c_[shares, 1 - shares] / n).mean(axis=1)
    found = joint_limit(errors, n, 0.05, nats)
    assert means.max() - 1e-13 <= found <= means.max() + 1e-7
    with_an_empty_class = joint_limit(np.r_[errors, 0], np.r_[n, 0], 0.05, nats)
    assert with_an_empty_class == pytest.approx((2 * found + 1) / 3)


def test_each_class_pays_all_the_nats_and_its_share_of_delta():
    n, k = np.bincount(Y), np.bincount(Y, WRONG)
    held_out, drawn = (class_limits(WRONG, Y, 4, DISTINCT, 0.05, nats) for nats in (None, 7.0))
    np.testing.assert_allclose(held_out.per_class, [*stats.beta.isf(0.05 / 4, k + 1, n - k), 1])
    assert held_out.balanced == pytest.approx(held_out.per_class.mean())
    np.testing.assert_allclose(n * kl(k / n, drawn.per_class[:3]), 7 + np.log(160 * np.sqrt(n)))
    assert drawn.balanced < drawn.per_class.mean()


def test_with_groups_a_class_counts_the_groups_that_hold_it():
    cells = pd.Series(WRONG).groupby([Y, GROUPS]).mean()
    expected = [theory.betting_bound(cells[label].values, 7, 0.05 / 3) for label in range(3)]
    found = class_limits(WRONG, Y, 3, GROUPED, 0.05, 7.0)
    np.testing.assert_allclose([*found.per_class, found.balanced], [*expected, np.mean(expected)])
    measured = losses.mean_loss(WRONG, losses.balanced, Y, GROUPS)
    assert measured == pytest.approx(cells.groupby(level=0).mean().mean())
    figure = drawn_limit(WRONG, GROUPED, 7.0, 0.05, losses.balanced, Y, 3)
    assert figure == pytest.approx((found.balanced, measured, len(set(GROUPS))))


def test_each_figure_is_the_larger_with_and_without_copies():
    # Copies of right points flatter one class, and copies of wrong ones harm the other.
    rows = np.r_[np.arange(300), np.tile(np.flatnonzero(np.where(Y == 0, ~WRONG, WRONG)), 3)]
    found = class_limits(WRONG[rows], Y[rows], 3, find_repeats(rows, Y[rows]), 0.05, 2.0)
    without = class_limits(WRONG, Y, 3, DISTINCT, 0.05, 2.0)
    assert found.per_class[0] == without.per_class[0]
    assert found.per_class[1] > without.per_class[1]


def test_a_real_target_does_not_tell_copies_apart():
    ids, y = np.array([5, 5, 6]), np.array([0, 1, 0])
    assert find_repeats(ids, y).units == 3
    for repeats in find_repeats(ids, y + 0.5), find_repeats(ids, y, targets="values"):
        assert repeats.copies.tolist() == [False, True, False]
    assert find_repeats(ids, np.eye(3, dtype=int)).units == 2


def test_groups_are_twins_and_copies_as_a_whole():
    groups, ids = np.array(list("babbccddee")), np.array([1, 2, 2, 1, 3, 4, 5, 6, 7, 7])
    repeats = find_repeats(ids, None, [4], groups, ["d"])
    assert ("".join(groups[repeats.twins]), "".join(groups[repeats.copies])) == ("ccdd", "a")
    every, without = repeats.unit_losses(np.arange(10), 20)
    assert (every.tolist(), without.tolist()) == ([5 / 3, 1, 20, 20, 8.5], [5 / 3, 20, 20, 8.5])
    assert repeats.units == 4
    assert "2 of the 5 groups" in repeats.note("points")


def test_missing_cells_hide_no_copy():
    x = GENERATOR.normal(size=(100, 12)).astype(np.float32)
    x[::3, 0], x[:, 1] = np.nan, np.nan
    for other in np.where(np.isnan(x), -x, x), x.round(4):
        np.testing.assert_array_equal(*row_ids(x, other))


def test_the_form_of_a_hold_out_follows_the_declaration_and_not_the_values():
    exact = stats.beta.isf(0.05, WRONG.sum() + 1, 300 - WRONG.sum())
    assert hold_out(WRONG, DISTINCT, 0.05, loss=losses.top_k(2)).limit == pytest.approx(exact)
    assert hold_out(WRONG, DISTINCT, 0.05, loss=losses.hamming).limit > exact + 0.005
    tiny = hold_out(WRONG, DISTINCT, np.exp(-700)).limit
    assert 300 * kl(WRONG.mean(), tiny) == pytest.approx(700)


def test_a_hold_out_bound_is_in_the_losss_units_and_twins_take_its_upper_limit():
    repeats = find_repeats(np.arange(200), None, np.arange(10))
    found = hold_out(np.full(200, 0.5), repeats, 0.05, loss=losses.absolute_error(4))
    shares = np.where(np.arange(200) < 10, 1, 0.5 / 4)
    assert found.limit == pytest.approx(4 * fixed_bets_bound(shares, 0.05, 1.0))
    assert "count as the loss's upper limit, 4" in found.note


@pytest.mark.parametrize("repeats", [DISTINCT, GROUPED], ids=["rows", "groups"])
@pytest.mark.parametrize(
    "loss", [losses.balanced, losses.hamming, losses.Loss(jnp.subtract, 1, "no lower limit")]
)
def test_test_points_refute_a_certificate_far_below_their_loss(loss, repeats):
    found = hold_out(~WRONG, repeats, 0.05, loss=loss, y=Y, classes=3)
    assert found.settled(0.7) == (0.7, "")
    assert found.settled(0.05)[0] == found.limit > 0.8


VALUES = np.r_[GENERATOR.normal(size=200), 6 + GENERATOR.normal(size=99) / 2, 1e12]


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["rows", "groups"])
@pytest.mark.parametrize("cap", [0.3, 2, 50])
def test_the_best_constant_of_a_regression(cap, groups):
    distances = np.minimum(abs(VALUES[None] - np.linspace(-2, 8, 5001)[:, None]), cap)
    weights = None if groups is None else 1 / np.bincount(groups)[groups]
    for power, loss in (1, losses.absolute_error(cap)), (2, losses.squared_error(cap)):
        least = np.average(distances**power, 1, weights).min()
        assert least - 1e-4 <= losses.baseline_of(VALUES, loss, groups) <= least + 1e-12


def test_the_best_constant_for_classes_and_labels():
    shares = np.bincount(Y) / 300
    assert losses.baseline_of(Y, losses.balanced, GROUPS) == pytest.approx(2 / 3)
    assert losses.baseline_of(Y, losses.top_k(2)) == pytest.approx(shares[2])
    assert losses.baseline_of(Y, losses.brier) == pytest.approx(
        ((np.eye(3)[Y] - shares) ** 2).sum(axis=1).mean()
    )
    labels = np.c_[Y == 0, Y == 1]
    assert losses.baseline_of(labels, losses.hamming) == pytest.approx(
        1 / 2 - np.ptp(shares[:2]) / 2
    )
    for smoothing in 0.01, 0.6:

        def nats(z, smoothing=smoothing):
            return -shares @ np.log((1 - smoothing) * special.softmax(z)[:3] + smoothing / 4)

        found = losses.baseline_of(Y, losses.log_loss(smoothing, 4))
        assert found == pytest.approx(optimize.minimize(nats, np.zeros(4)).fun, abs=1e-4)


@pytest.mark.parametrize(
    ("loss", "y", "outputs"),
    [
        (losses.squared_error(4), VALUES[:-1], None),
        (losses.brier, Y, 3),
        (losses.zero_one, Y % 2, 1),
        (losses.hamming, np.int32(np.c_[Y == 0, Y == 1]), 2),
    ],
)
def test_the_best_constant_of_a_users_loss_is_searched_for(loss, y, outputs):
    own = dataclasses.replace(loss, function=jax.tree_util.Partial(loss.function))
    found = losses.baseline_of(y, own, outputs=outputs)
    assert found == pytest.approx(losses.baseline_of(y, loss), rel=1e-4)
