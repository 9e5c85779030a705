"""Hold-out bounds, and what held-out points show about another certificate."""

import math
from typing import NamedTuple

import numpy as np

from uc_jax import _checks, theory
from uc_jax._tracing import host_only
from uc_jax.data.independence import NO_EVIDENCE, Evidence
from uc_jax.data.repeats import Repeats
from uc_jax.losses import Loss, zero_one
from uc_jax.measures.measure import joined

# The chance that test points of the same law seem to contradict a true certificate.
_FALSE_ALARM = 1e-6


class HeldOut(NamedTuple):
    """What test points show of the true error.

    Attributes:
        limit: the error is at most this, at δ. It is None if the points are not independent.
        least: the error is all but surely at least this.
        note: what the guards did.
        same_law: whether the points pass for draws from the training points' law.
    """

    limit: float | None
    least: float
    note: str
    same_law: bool

    def tighter_than(self, certificate: float) -> bool:
        """Whether `limit` says more than `certificate` about the same error."""
        return self.same_law and self.limit is not None and self.limit < certificate

    def settled(self, certificate: float) -> tuple[float, str]:
        """`certificate` or, if these points refute it, the larger figure for it, with a note."""
        if not certificate < self.least:
            return certificate, ""
        instead = "1 is" if self.limit is None else "the hold-out bound is"
        return self.limit or 1.0, (
            f"THE TEST POINTS CONTRADICT THE BOUND, so {instead} given in its place: the training "
            "points are not independent, the reference or the prior saw them, or the test points "
            "have another law, and should be left out"
        )


def hold_out(
    losses: np.ndarray,
    repeats: Repeats,
    delta: float,
    evidence: Evidence = NO_EVIDENCE,
    loss: Loss = zero_one,
) -> HeldOut:
    """Bounds the true loss from each held-out point's, allowing for what the guards found.

    The 0-1 loss gets the exact binomial limit. Any other gets the kl bound of its positive part.
    A point that was also trained on takes the loss's upper limit.
    """
    shares, samples = np.maximum(losses, 0, dtype=float) / loss.upper, repeats.samples()
    least = loss.upper * min(
        float(theory.kl_inverse_lower(shares[rows].mean(), -math.log(_FALSE_ALARM) / len(rows)))
        for rows in samples
    )
    if evidence.dependent:
        return HeldOut(None, least, f"there is no hold-out bound: {evidence.dependent}", False)

    def upper(rows: np.ndarray) -> float:
        total, n = np.where(repeats.twins, 1, shares)[rows].sum(), len(rows)
        if loss == zero_one:
            return float(theory.binomial_upper_bound(int(total), n, delta))
        return loss.upper * float(theory.kl_inverse(total / n, -math.log(delta) / n))

    law = evidence.other_law and f"{evidence.other_law}, so the hold-out bound is for their law"
    note = joined(law, repeats.note("test points"))
    return HeldOut(max(map(upper, samples)), least, note, not law)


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
