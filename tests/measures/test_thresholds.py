"""The search for a perturbation's size, on rises whose crossing is known."""

import math

import numpy as np
import pytest

from uc_jax.losses import zero_one
from uc_jax.measures import NotApplicable
from uc_jax.measures.thresholds import RISE, Degradation, Effort, find_threshold

SIZES = np.geomspace(2e-6, 500, 40)
# Each reaches RISE where its argument, the size over the threshold, is 1.
SHAPES = {
    "square": lambda x: min(RISE * x**2, 0.9),
    "steep": lambda x: min(RISE * min(x, 2) ** 8, 0.9),
    "slow": lambda x: RISE * x**0.1,
    "plateaus": lambda x: RISE * (1 + 0.01 * math.tanh(math.log(x))),
    "negative at first": lambda x: max(RISE * (2 * x - 1), -0.01),
}


def search(shape, threshold):
    """The size that is found, and how many were tried."""
    tried = set()

    def rise(size, draw):
        tried.add(size)
        return shape(size / threshold)

    goal, effort = Degradation(zero_one, np.zeros(1), RISE, "the error"), Effort(1, 2, 2)
    return find_threshold(rise, goal, effort, "σ", lambda done, total: None).size, len(tried)


@pytest.mark.parametrize("shape", SHAPES)
def test_any_rising_curve_is_solved_in_a_few_tries(shape):
    found, tries = zip(*(search(SHAPES[shape], size) for size in SIZES), strict=True)
    # A line between two sizes that are 19% apart misses the steepest curve by 3%.
    np.testing.assert_allclose(found, SIZES, rtol=0.03)
    assert max(tries) <= 13


def test_a_square_law_takes_fewer_tries_than_the_seven_of_a_bisection():
    assert np.mean([search(SHAPES["square"], size)[1] for size in SIZES]) < 5.5


@pytest.mark.parametrize("level", [0.0, 0.099, 0.101, 0.9])
def test_a_rise_that_never_crosses_has_no_threshold(level):
    with pytest.raises(NotApplicable, match="no σ from 1e-6 to 1000"):
        search(lambda x: level, 1)
