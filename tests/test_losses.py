"""The 0-1 loss, against counting by hand, and the ties of a drawn network."""

import itertools

import numpy as np

from uc_jax import losses
from uc_jax.data import Dataset
from uc_jax.networks.function import Classifier
from uc_jax.pac_bayes.predictor import indices_of, losses_of

LOGITS = np.float32(list(itertools.product([-1, 0, 1e-30, 2], repeat=3))).repeat(3, axis=0)
Y = np.arange(len(LOGITS), dtype=np.int32) % 3


def test_a_point_is_right_only_if_its_label_has_the_only_largest_logit():
    expected = [any(z[k] >= z[y] for k in {0, 1, 2} - {y}) for z, y in zip(LOGITS, Y, strict=True)]
    np.testing.assert_array_equal(losses.zero_one(LOGITS, Y), expected)


def test_a_single_logit_decides_by_its_sign_and_a_nan_is_an_error():
    logits = np.float32([[-1], [-1], [0], [0], [1], [1], [np.nan], [np.nan]])
    assert losses.zero_one(logits, np.arange(8) % 2).tolist() == [0, 1, 1, 1, 1, 0, 1, 1]


def test_a_drawn_networks_ties_are_counted_as_it_predicts_them():
    classifier = Classifier(lambda w, x: w * x, np.float32(1), LOGITS)
    wrong = indices_of(classifier, LOGITS) != Y
    np.testing.assert_array_equal(losses_of(classifier, Dataset(LOGITS, Y), losses.zero_one), wrong)
