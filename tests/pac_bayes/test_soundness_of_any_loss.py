"""How often the limits for any loss, for classes and for groups fail, where the truth is known.

A network is one of `NETWORKS` whose losses are independent draws from one law, so all are equally
good, and whichever fits the sample best does so by chance. The prior is uniform. Each version with
a term left out must fail more often than δ, or the simulation has no power.
"""

import math

import numpy as np
import pytest
from scipy import special, stats

from uc_jax import losses
from uc_jax.bounds.classes import class_limits, joint_limit
from uc_jax.bounds.holdout import drawn_limit, hold_out
from uc_jax.data.repeats import Repeats

pytestmark = pytest.mark.slow

DELTA, NETWORKS = 0.1, 4096
CAPPED = losses.absolute_error(40)


def check(run, times=100):
    """`run(generator)` gives whether each version fails. Those named "whole..." must be sound."""
    generator = np.random.default_rng(0)
    runs = [run(generator) for _ in range(times)]
    failed = {name: sum(bool(outcome[name]) for outcome in runs) for name in runs[0]}
    print(f"failures in {times} runs: {failed}")
    # More failures than this refute a rate of δ, at a significance level of 0.001.
    too_many = stats.binom.isf(0.001, times, DELTA)
    for name, count in failed.items():
        assert count <= DELTA * times if name.startswith("whole") else count > too_many, failed


def rows(n, groups=None):
    return Repeats(*np.zeros((2, n), bool), groups)


def draw(generator, scores):
    """A network from the Gibbs posterior of these scores, and its log density ratio."""
    log_posterior = special.log_softmax(-20 * scores / scores.std())
    chosen = generator.choice(len(scores), p=np.exp(log_posterior))
    return chosen, log_posterior[chosen] + math.log(len(scores))


@pytest.mark.parametrize(
    ("loss", "sample", "truth"),
    [
        (CAPPED, lambda uniform: 40 * (uniform * uniform) ** 2, 8),
        (losses.Loss(np.subtract, 1, "no lower limit"), lambda uniform: 1 + np.log1p(-uniform), 0),
    ],
    ids=["mostly small", "no lower limit"],
)
def test_a_drawn_network_with_a_skewed_loss(loss, sample, truth):
    def run(generator):
        values = sample(generator.random((NETWORKS, 30)))
        chosen, nats = draw(generator, values.mean(axis=1))
        return {
            name: drawn_limit(values[chosen], rows(30), paid, DELTA, loss).limit < truth
            for name, paid in {"whole": nats, "no density ratio": 0.0}.items()
        }

    check(run)


def test_a_hold_out_with_a_rare_large_loss():
    def run(generator):
        values = np.where(generator.random(100) < 0.01, 40, generator.random(100))
        truth, seen = 0.01 * 40 + 0.99 / 2, losses.absolute_error(values.max())
        whole = hold_out(values, rows(100), DELTA, loss=CAPPED)
        assert whole.least < truth
        return {
            "whole": whole.limit < truth,
            "the largest loss seen as the limit": drawn_limit(
                values, rows(100), None, DELTA, seen
            ).limit
            < truth,
        }

    check(run)


def test_a_hold_out_with_a_smooth_skewed_loss():
    def run(generator):
        values = 40 * generator.random(500) ** 4
        return {
            "whole": drawn_limit(values, rows(500), None, DELTA, CAPPED).limit < 8,
            "the mean alone": values.mean() < 8,
        }

    check(run)


def test_each_class_on_a_hold_out():
    truth, shares = np.linspace(0.1, 0.5, 8), np.arange(1, 9) / 36

    def run(generator):
        y = generator.choice(8, 2000, p=shares)
        wrong = generator.random(2000) < truth[y]
        whole, unshared = (class_limits(wrong, y, 8, rows(2000), x) for x in (DELTA, 8 * DELTA))
        return {
            "whole": (whole.per_class < truth).any(),
            "whole, balanced": whole.balanced < truth.mean(),
            "δ not shared": (unshared.per_class < truth).any(),
        }

    # The exact binomial limit leaves little room under δ, so it takes more runs to tell.
    check(run, 400)


def test_each_class_and_the_balanced_error_of_a_drawn_network():
    truth = np.array([0.1, 0.5])

    def run(generator):
        counts = generator.multinomial(600, [0.95, 0.05])
        errors = np.stack(
            [generator.binomial(*x, NETWORKS) for x in zip(counts, truth, strict=True)], axis=1
        )
        chosen, nats = draw(generator, (errors / counts[None]).mean(axis=1))
        y = np.repeat([0, 1], counts)
        wrong = np.concatenate(
            [np.arange(n) < k for n, k in zip(counts, errors[chosen], strict=True)]
        )
        whole, free = (class_limits(wrong, y, 2, rows(600), DELTA, paid) for paid in (nats, 0.0))
        # As if the balanced error were a mean over all the points.
        pooled = np.arange(600) < math.ceil(600 * whole.errors.mean())
        return {
            "whole": (whole.per_class < truth).any(),
            "whole, balanced": whole.balanced < truth.mean(),
            "no density ratio": (free.per_class < truth).any(),
            "n in place of each class's count": drawn_limit(pooled, rows(600), nats, DELTA).limit
            < truth.mean(),
        }

    check(run)


@pytest.mark.parametrize("is_drawn", [False, True], ids=["hold-out", "drawn"])
def test_groups_of_unequal_size(is_drawn):
    """A group's rows share its level. One group in five is large, and those are easy."""
    truth = 0.2 * 1 + 0.8 * 10

    def run(generator):
        is_large = generator.random(60) < 0.2
        groups = np.repeat(np.arange(60), np.where(is_large, 50, generator.integers(1, 5, 60)))
        levels = np.where(is_large, 3, 30) * generator.random((256 if is_drawn else 1, 60)) ** 2
        chosen, nats = draw(generator, levels.mean(axis=1)) if is_drawn else (0, None)
        values = levels[chosen, groups] * generator.uniform(2 / 3, 4 / 3, len(groups))
        return {
            name: drawn_limit(values, rows(len(groups), given), nats, DELTA, CAPPED).limit < truth
            for name, given in {"whole": groups, "rows as the units": None}.items()
        }

    check(run)


def test_groups_that_hold_several_classes():
    """A network is wrong on all of a group's rows or on none, by a fair coin."""

    def run(generator):
        sizes = generator.poisson(2, size=(40, 4))
        groups, y = (index.ravel().repeat(sizes.ravel()) for index in np.indices(sizes.shape))
        wrong = generator.random((NETWORKS, 40)) < 0.5
        chosen, nats = draw(generator, wrong.mean(axis=1))
        whole = class_limits(wrong[chosen, groups], y, 4, rows(len(y), groups), DELTA, nats)
        joint = joint_limit(whole.errors * whole.counts, whole.counts, DELTA, nats)
        return {
            "whole": (whole.per_class < 0.5).any(),
            "whole, balanced": whole.balanced < 0.5,
            "the joint bound": joint < 0.5,
        }

    check(run)
