"""Keeps a certificate safe where the data shows that its assumptions fail (docs/guards.md)."""

import math
from typing import NamedTuple

import numpy as np

from uc_jax._checks import InputError
from uc_jax.bounds import reference
from uc_jax.data import Dataset
from uc_jax.data.repeats import Repeats, find_repeats, row_ids
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split

# Maurer's 2√n is over 5/4 of the exact constant from n = 5, which leaves room for a second prior.
_FALLBACK_NATS = math.log(5)


class Overlap(NamedTuple):
    """The repeats among the n points of the `bound`, and among the `test` points."""

    bound: Repeats
    test: Repeats | None


def find_overlap(
    points: Dataset, test: Dataset | None, split: Split, natural_repeats: bool
) -> Overlap:
    ids, *test_ids = row_ids(points.x, *(test or ())[:1], natural_repeats=natural_repeats)
    bound = find_repeats(ids[split.bound], points.y[split.bound], ids[split.prior])
    return Overlap(bound, find_repeats(test_ids[0], test.y, ids) if test else None)


def trusted_prior(
    network: RandomisedNetwork, points: Dataset, settings: Settings
) -> tuple[RandomisedNetwork, list[str], dict[str, float]]:
    """The network with initial weights that have not seen the n `points`, notes, and charges."""
    if settings.pretrained:
        return network, [], {}
    charges = {}
    start, notes = network.classifier.batched(min(network.batch_size, 512)), []
    if changes := reference.initial_statistics(start):
        notes.append(f"The initial weights' trained statistics are not used: {reference.LIFT}.")
    if reference.has_learnt(start, *points):
        changes |= {name: np.zeros_like(array) for name, array in start.trained.items()}
        reason = "initial weights already classify these points, or hold features trained on them"
        if settings.prior == "learnt":
            raise InputError(f"the {reason}: start from random ones, or {reference.LIFT}")
        if reference.has_learnt(start.replacing(changes), *points):
            raise InputError(
                "the model classifies these points whatever its weights are, so it holds trained "
                f"arrays: make them weights, or {reference.LIFT}"
            )
        charges["prior of mean zero"] = _FALLBACK_NATS
        notes.append(
            f"The {reason}, so they are not used, and the prior's mean is zero: {reference.LIFT}."
        )
    return (network.replacing(changes) if changes else network), notes, charges
