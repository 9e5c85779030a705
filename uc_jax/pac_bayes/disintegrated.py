"""The certificate of one network drawn from a posterior. docs/pac_bayes.md derives it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from uc_jax import _checks, theory
from uc_jax._tracing import host_only
from uc_jax.bounds.table import rounded_up
from uc_jax.pac_bayes.certificate import (
    ROUND_UP,
    as_text,
    checked_charges,
    closing_lines,
    describe_charges,
)


class DrawnCertificate(NamedTuple):
    """An upper limit on one drawn network's true error, false with probability at most `delta`.

    Attributes:
        certificate: the limit.
        train_error: `errors` over `n`.
        log_ratio: ln(dQ/dP) at its weights: the posterior's density over the prior's, in nats.
        candidates: how many draws it is the best of. They cost their logarithm in nats.
        delta: the probability, over the points and the draws, that the limit is false.
        errors: how many of the `n` points it gets wrong, with any that a guard counts as wrong.
        n: the number of points, which the prior did not see.
        charges: further nats, for each choice that was made from those points.
        test_error: its error on the test points, if there are any.
        holdout_certificate: the exact binomial limit from the test points, at `delta`.
        notes: remarks, such as what a guard did.
        baseline: the error of always giving the commonest class, on the `n` points.
    """

    certificate: float
    train_error: float
    log_ratio: float
    candidates: int
    delta: float
    errors: int
    n: int
    charges: dict[str, float]
    test_error: float | None = None
    holdout_certificate: float | None = None
    notes: tuple[str, ...] = ()
    baseline: float | None = None

    def lines(self) -> list[tuple[str, str]]:
        """Returns a name and a text for each printed line, with every limit rounded up."""
        lines = [
            ("certificate", f"the true error is at most {rounded_up(self.certificate)}"),
            ("predictor", "one network drawn from the posterior, with fixed weights"),
            ("δ", f"{self.delta:g}"),
            ("training error", f"{self.train_error:.4f} on n = {self.n:,} points"),
            ("density ratio", f"{self.log_ratio:.1f} nats"),
            (
                "candidates",
                f"the best of {self.candidates:,}, for {math.log(self.candidates):.1f} nats",
            ),
            ("charges", describe_charges(self.charges)),
        ]
        return lines + closing_lines(self)

    def __str__(self) -> str:
        return as_text(self.lines())


@host_only()
def finish_drawn_certificate(
    errors: int,
    n: int,
    log_ratio: float,
    candidates: int = 1,
    delta: float = 0.035,
    charges: Mapping[str, float] | None = None,
) -> DrawnCertificate:
    r"""Turns a drawn network's errors and density ratio into the disintegrated PAC-Bayes bound.

    .. math::
        \mathrm{kl}^{-1}\left(\frac{k}{n},
        \frac{\max(0, \ln\frac{dQ}{dP}(h) + \ln K + C + \ln(2\sqrt n/\delta))}{n}\right)

    The network :math:`h` must be drawn from the posterior :math:`Q`, with noise that had no part
    in choosing :math:`Q`. The posterior's mean is not covered.

    Args:
        errors: how many of the points it gets wrong, :math:`k`.
        n: the number of i.i.d. points, which the prior :math:`P` has not seen.
        log_ratio: :math:`\ln(dQ/dP)` at its weights, in nats. It may be negative.
        candidates: the number of draws :math:`K` that it was picked from, fixed beforehand.
        delta: the failure probability, over the points and the draws.
        charges: further nats :math:`C`, by name, for choices that looked at the points.

    Returns:
        The certificate, in float64 and rounded up, with its parts.

    References:
        Blanchard and Fleuret, "Occam's hammer", 2007. Rivasplata et al., "PAC-Bayes analysis
        beyond the usual bounds", 2020, arXiv:2006.13057.

    Examples:
        >>> print(f"{finish_drawn_certificate(6000, 60_000, 1000, 64).certificate:.4f}")
        0.1639
    """
    n, delta = _checks.whole("n", n, 1, 2**53), _checks.real("delta", delta, 1e-300, 1)
    errors = _checks.whole("errors", errors, 0, n)
    candidates = _checks.whole("candidates", candidates, 1, 2**53)
    log_ratio, paid = _checks.real("log_ratio", log_ratio, -math.inf), checked_charges(charges)
    terms = [log_ratio, math.log(candidates), math.log(2 * math.sqrt(n) / delta), *paid.values()]
    nats = sum(terms) + (ROUND_UP - 1) * sum(map(abs, terms))
    limit = float(theory.kl_inverse(errors / n, max(nats, 0) / n))
    return DrawnCertificate(limit, errors / n, log_ratio, candidates, delta, errors, n, paid)
