"""Limits on a fixed network's loss, and what held-out points show about another certificate."""

import math
from typing import NamedTuple

import numpy as np

from uc_jax import _checks, theory
from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.bounds.classes import class_limits
from uc_jax.bounds.limits import binary_limit, real_limit
from uc_jax.data.independence import NO_EVIDENCE, Evidence
from uc_jax.data.repeats import Repeats
from uc_jax.losses import Loss, zero_one
from uc_jax.measures.measure import joined

# The chance that test points of the same law, or fresh draws, seem to contradict a true figure.
FALSE_ALARM = 1e-6


class LossLimit(NamedTuple):
    """An upper `limit` on a true loss, from its `mean` on `n` units, with twins at their worst."""

    limit: float
    mean: float
    n: int


class HeldOut(NamedTuple):
    """What test points show of the true loss.

    Attributes:
        limit: the loss is at most this, at δ. It is None if the points are not independent.
        least: the loss is all but surely at least this.
        note: what the guards did.
        same_law: whether the points pass for draws from the training points' law.
        upper: the loss's upper limit.
    """

    limit: float | None
    least: float
    note: str
    same_law: bool
    upper: float = 1.0

    def tighter_than(self, certificate: float) -> bool:
        """Whether `limit` says more than `certificate` about the same loss."""
        return self.same_law and self.limit is not None and self.limit < certificate

    def settled(self, certificate: float) -> tuple[float, str]:
        """`certificate` or, if these points refute it, the larger figure for it, with a note."""
        if not certificate < self.least:
            return certificate, ""
        instead = f"{self.upper:g} is" if self.limit is None else "the hold-out bound is"
        return self.upper if self.limit is None else max(self.limit, certificate), (
            f"THE TEST POINTS CONTRADICT THE BOUND, so {instead} given in its place: the training "
            "points are not independent, the reference or the prior saw them, or the test points "
            "have another law, and should be left out"
        )


def drawn_limit(
    losses: np.ndarray,
    repeats: Repeats,
    nats: float | None,
    delta: float,
    loss: Loss = zero_one,
    y: np.ndarray | None = None,
    classes: int | None = None,
) -> LossLimit:
    """Bounds one fixed network's true loss: the largest limit over the candidate samples.

    Args:
        losses: its loss on each point. Never an average over a posterior.
        repeats: the twins, copies and groups among the points.
        nats: its log density ratio, with ln K and the charges, but without ln(2√n/δ). None makes
            it a hold-out bound, for a network that never saw the points.
        delta: the failure probability.
        loss: the loss, with a finite `upper`.
        y: each point's class index. Only the balanced error needs it.
        classes: the number of classes, likewise.
    """
    if loss.upper == math.inf:
        raise InputError("the log loss has no upper limit without the number of classes")
    if loss.is_balanced:
        if y is None or classes is None:
            raise InputError("the balanced error needs the labels, and the number of classes")
        found = class_limits(losses, y, classes, repeats, delta, nats)
        return LossLimit(found.balanced, float(np.nanmean(found.errors)), found.n)

    def from_sample(units: np.ndarray) -> LossLimit:
        if loss.is_zero_one and repeats.groups is None:
            limit = binary_limit(units.sum(), np.array(len(units)), delta, nats)
        else:
            limit = real_limit(units, delta, nats, loss.upper)
        return LossLimit(float(limit), float(units.mean()), len(units))

    samples = repeats.unit_losses(loss.checked(losses), loss.upper)
    return max(map(from_sample, samples), key=lambda figure: figure.limit)


def hold_out(
    losses: np.ndarray,
    repeats: Repeats,
    delta: float,
    evidence: Evidence = NO_EVIDENCE,
    loss: Loss = zero_one,
    y: np.ndarray | None = None,
    classes: int | None = None,
) -> HeldOut:
    """Bounds the true loss from each held-out point's, allowing for what the guards found.

    A declared 0-1 loss with no groups gets the exact binomial limit, and any other a bound by
    betting. `evidence` is what speaks against the points, and the rest is as for `drawn_limit`.
    """
    limit = drawn_limit(losses, repeats, None, delta, loss, y, classes).limit
    # A twin's own loss is a fair one here, since training on it can only have lowered it.
    measured, values = repeats._replace(twins=np.zeros_like(repeats.twins)), loss.checked(losses)
    if loss.is_balanced and y is not None and classes:
        # The limits on the classes' accuracies give one on the balanced error from below.
        least = 1 - class_limits(1 - values, y, classes, measured, FALSE_ALARM).balanced
    else:
        least = min(
            _lower_limit(x, loss, repeats) for x in measured.unit_losses(values, loss.upper)
        )
    if evidence.dependent:
        note = f"there is no hold-out bound: {evidence.dependent}"
        return HeldOut(None, least, note, False, loss.upper)
    law = evidence.other_law and f"{evidence.other_law}, so the hold-out bound is for their law"
    note = joined(law, repeats.note("test points", counted_as=worst_case(loss)))
    return HeldOut(limit, least, note, not law, loss.upper)


def _lower_limit(units: np.ndarray, loss: Loss, repeats: Repeats) -> float:
    if loss.is_zero_one and repeats.groups is None:
        return float(theory.kl_inverse_lower(units.mean(), -math.log(FALSE_ALARM) / len(units)))
    # With no lower limit, no sample bounds a mean from below, so one is assumed: twice as far from
    # the upper limit as any loss seen. A false alarm can only loosen a certificate.
    lower = 2 * units.min() - loss.upper if loss.lower is None else loss.lower
    return -float(real_limit(np.minimum(-units, -lower), FALSE_ALARM, None, -lower))


def worst_case(loss: Loss) -> str:
    """What twins count as, in the words of `Repeats.note`."""
    return "errors" if loss.is_zero_one else f"the loss's upper limit, {loss.upper:g}"


@host_only()
def checkpoint_certificate(errors: int, n: int, *, epoch: int, delta: float = 0.05) -> float:
    r"""Bounds the true error of the weights that early stopping kept.

    It is the exact binomial limit at the failure probability :math:`\delta/(e(e + 1))`, for epoch
    :math:`e`. These sum to :math:`\delta`, so the limit holds for every epoch at once, and hence
    for one chosen on the same points.

    Args:
        errors: those weights' errors on the validation points.
        n: the number of validation points, which no gradient step saw.
        epoch: the kept epoch, counted from 1.
        delta: the failure probability.

    Returns:
        An upper limit on the true error.

    Examples:
        >>> print(f"{checkpoint_certificate(30, 1000, epoch=4):.4f}")
        0.0485
    """
    epoch = _checks.whole("epoch", epoch, 1, 10**12)
    delta = _checks.real("delta", delta, 0, 1)
    return float(theory.binomial_upper_bound(errors, n, delta / (epoch * (epoch + 1))))
