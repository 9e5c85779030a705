"""Keeps a certificate safe where the data shows that its assumptions fail (docs/guards.md)."""

import functools
import math
from typing import NamedTuple

import numpy as np

from uc_jax._checks import InputError
from uc_jax.bounds import reference
from uc_jax.data import Dataset
from uc_jax.data.independence import Evidence, Examination, Rows
from uc_jax.data.inputs import as_inputs
from uc_jax.data.repeats import Repeats, find_repeats, row_ids
from uc_jax.losses import Loss, zero_one
from uc_jax.networks.function import CheckedModel
from uc_jax.pac_bayes.given_data import GivenData
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split

# Maurer's 2√n is over 5/4 of the exact constant from n = 5, which leaves room for a second prior.
# Your own model's has a mean of zero, and the built-in network's has indicators of missing cells.
SECOND_PRIOR_NATS = math.log(5)
ZERO_MEAN_CHARGE = "prior of mean zero"
_ONE_HOT_ENTRIES = 2**22
_TEST, _UNLABELLED = "test points", "unlabelled points"


class Findings(NamedTuple):
    """What the guards found among the points.

    Attributes:
        bound: the repeats among the n points.
        test: those among the test points, if there are any.
        unlabelled: those among the unlabelled points, if there are any.
        against_test: what else speaks against the test points.
    """

    bound: Repeats
    test: Repeats | None
    unlabelled: Repeats | None
    against_test: Evidence


def guard_points(
    data: GivenData,
    given: list[Dataset],
    split: Split,
    loss: Loss,
    natural_repeats: bool,
) -> Findings:
    """Finds repeated rows, and refuses training or unlabelled points that break the assumptions.

    `given` holds the data's training points in memory, and then any test points.
    """
    points, test = given[0], next(iter(given[1:]), None)
    x, others = as_inputs("x", points.x, missing=data.train.x.missing), {}
    groups, unlabelled = data.train.groups, data.unlabelled
    # A picture or a text that is filed under two classes is a copy too.
    find = functools.partial(
        find_repeats, targets=loss.targets if data.train.raw is None else "none"
    )
    x_test = [as_inputs("x_test", part.x, missing=x.missing) for part in given[1:]]
    ids, *test_ids = row_ids(x, *x_test, natural_repeats=natural_repeats)
    if test and data.test:
        seen = () if groups is None else groups
        repeats = find(test_ids[0], test.y, ids, data.test.groups, seen)
        others[_TEST] = Rows(x_test[0], repeats, test.y)
    if unlabelled is not None:
        # They are compared apart, so that they have no part in the drawn network's certificate.
        seen, own_ids = row_ids(x, unlabelled, natural_repeats=natural_repeats)
        others[_UNLABELLED] = Rows(unlabelled, find_repeats(own_ids, np.zeros(len(own_ids)), seen))
    train = Rows(x, find(ids, points.y, groups=groups), points.y)
    examination = Examination(train, others, natural_repeats=natural_repeats)
    if examination.dependence:
        raise InputError(examination.dependence)
    own = None if groups is None else groups[split.bound]
    bound = find(ids[split.bound], points.y[split.bound], ids[split.prior], own)
    against = examination.against(_UNLABELLED)
    if against.other_law:
        raise InputError(
            f"{against.other_law}: give points from the same source, with the same scaling, order "
            "of columns and mix of classes"
        )
    if against.dependent:
        raise InputError(against.dependent)
    if examination.is_split_too_near(split.prior, split.bound, bound.twins):
        raise InputError(
            "the split's bound points lie nearer to the prior's points than those lie to each "
            "other, as noisy copies do: give the rows as they were before that"
        )
    test_repeats, unlabelled_repeats = (
        others[name].repeats if name in others else None for name in (_TEST, _UNLABELLED)
    )
    return Findings(bound, test_repeats, unlabelled_repeats, examination.against(_TEST))


def trusted_prior(
    network: RandomisedNetwork, points: Dataset, settings: Settings, loss: Loss
) -> tuple[RandomisedNetwork, list[str], dict[str, float]]:
    """The network with initial weights that have not seen the n `points`, notes, and charges."""
    if settings.pretrained:
        return network, [], {}
    charges = {}
    start, notes = network.classifier.batched(min(network.batch_size, 512)), []
    if changes := reference.initial_statistics(start):
        notes.append(f"The initial weights' trained statistics are not used: {reference.LIFT}.")
    if _has_learnt(start, points, loss):
        changes |= {name: np.zeros_like(array) for name, array in start.trained.items()}
        fit, fits = ("classify", "classifies") if loss.targets == "classes" else ("fit", "fits")
        reason = f"initial weights already {fit} these points, or hold features trained on them"
        if settings.prior == "learnt":
            raise InputError(f"the {reason}: start from random ones, or {reference.LIFT}")
        if _has_learnt(start.replacing(changes), points, loss):
            raise InputError(
                f"the model {fits} these points whatever its weights are, so it holds trained "
                f"arrays: make them weights, or {reference.LIFT}"
            )
        charges[ZERO_MEAN_CHARGE] = SECOND_PRIOR_NATS
        notes.append(
            f"The {reason}, so they are not used, and the prior's mean is zero: {reference.LIFT}."
        )
    return (network.replacing(changes) if changes else network), notes, charges


def _has_learnt(start: CheckedModel, points: Dataset, loss: Loss) -> bool:
    if loss.targets != "classes":
        return reference.has_learnt(start, points.x, points.y.astype(float))
    if (found := reference.has_learnt(start, *points)) or loss == zero_one:
        return found
    # Other losses gain from logits that rank a rare class well, though it is never the largest.
    classes = np.arange(start.outputs) + (start.outputs == 1)
    x, y = (part[:: -(-len(part) * len(classes) // _ONE_HOT_ENTRIES)] for part in points)
    return reference.has_learnt(start, x, (y[:, None] == classes).astype(np.float32))
