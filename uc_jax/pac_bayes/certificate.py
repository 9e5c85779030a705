"""From counts and a KL to a certificate, on the host in float64."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from uc_jax import _checks, theory
from uc_jax._tracing import host_only
from uc_jax.bounds.table import rounded_up
from uc_jax.pac_bayes.inequalities import kl_bound

PREDICTOR = "the randomised one, which draws fresh weights from the posterior for each input"
# Of δ. The rest goes to the Monte Carlo step.
PAC_BAYES_SHARE = 5 / 7
# Covers the rounding of the sums and quotients that go into each inverse.
ROUND_UP = 1 + 1e-12


class Certificate(NamedTuple):
    """An upper limit on the true error of `predictor`, false with probability at most `delta`.

    Attributes:
        certificate: the limit.
        empirical_error: `errors` over `draws`, on the `n` points that the prior did not see.
        empirical_error_limit: an upper limit on its expectation, at `delta_monte_carlo`.
        errors: how many of the Monte Carlo draws were wrong.
        draws: the number of draws, each of one point with weights of its own.
        kl: the posterior's KL divergence from the prior, in nats.
        charges: nats added to `kl`, for each choice of prior that was made from those points.
        n: the number of points.
        delta: the sum of `delta_pac_bayes` and `delta_monte_carlo`.
        predictor: what is certified, in words.
        test_error: of the same predictor, if there are test points.
        holdout_certificate: the exact binomial limit of one draw on each test point, at `delta`.
        prior_holdout_certificate: that limit for a learnt prior's mean network, on the `n` points.
            It pays for no choice.
        notes: remarks, such as what a guard did.
        baseline: the error of always giving the commonest class, on the `n` points.
    """

    certificate: float
    empirical_error: float
    empirical_error_limit: float
    errors: int
    draws: int
    kl: float
    charges: dict[str, float]
    n: int
    delta: float
    delta_pac_bayes: float
    delta_monte_carlo: float
    predictor: str = PREDICTOR
    test_error: float | None = None
    holdout_certificate: float | None = None
    prior_holdout_certificate: float | None = None
    notes: tuple[str, ...] = ()
    baseline: float | None = None

    def noting(self, *notes: str) -> "Certificate":
        """Adds notes.

        Args:
            *notes: sentences, which go before those that it has.

        Returns:
            A copy with them.
        """
        return self._replace(notes=(*notes, *self.notes))

    def lines(self) -> list[tuple[str, str]]:
        """Returns a name and a text for each printed line, with every limit rounded up."""
        parts = f"{self.delta_pac_bayes:.3g} for the bound, {self.delta_monte_carlo:.3g} for draws"
        lines = [
            ("certificate", f"the true error is at most {rounded_up(self.certificate)}"),
            ("predictor", self.predictor),
            ("δ", f"{self.delta:g}: {parts}"),
            ("empirical error", f"{self.empirical_error:.4f} on n = {self.n:,} points"),
            (
                "Monte Carlo",
                f"at most {rounded_up(self.empirical_error_limit)}, from {self.draws:,} draws",
            ),
            ("KL", f"{self.kl:.1f} nats"),
            ("charges", describe_charges(self.charges)),
            *baseline_lines(self.baseline),
            ("test error", describe_test_error(self.test_error)),
        ]
        for limit, about in (
            (self.holdout_certificate, "the same predictor, on the test points"),
            (self.prior_holdout_certificate, "the prior's mean network, on the n points"),
        ):
            if limit is not None:
                lines.append(("hold-out bound", f"{rounded_up(limit)} for {about}"))
        return lines + [("note", note) for note in self.notes]

    def __str__(self) -> str:
        return as_text(self.lines())


def closing_lines(found: Any) -> list[tuple[str, str]]:
    """The baseline, the test error, any hold-out bound, and the notes of a fixed network."""
    lines = [*baseline_lines(found.baseline), ("test error", describe_test_error(found.test_error))]
    if (limit := found.holdout_certificate) is not None:
        lines.append(("hold-out bound", f"{rounded_up(limit)} on the test points"))
    return lines + [("note", note) for note in found.notes]


def baseline_lines(baseline: float | None) -> list[tuple[str, str]]:
    if baseline is None:
        return []
    return [("baseline", f"{baseline:.4f}: the error of always giving the commonest class")]


@host_only("pac_bayes.kl_bound")
def finish_certificate(
    errors: int,
    draws: int,
    kl: float,
    n: int,
    delta: float = 0.035,
    charges: Mapping[str, float] | None = None,
) -> Certificate:
    """Turns Monte Carlo counts and a KL into a certificate.

    It is `kl_bound` at 5/7 of δ, of an upper limit on the empirical error that takes the rest.
    The losses must be drawn after the posterior is fixed, equally many for each point, and each
    with weights of its own.

    Args:
        errors: how many of the 0-1 losses were 1.
        draws: how many were drawn: a multiple of `n`.
        kl: the posterior's KL divergence from the prior, in nats.
        n: the number of i.i.d. points, which the prior has not seen.
        delta: the total failure probability.
        charges: further nats, by name, for choices of prior that looked at the points.

    Returns:
        The certificate, in float64 and rounded up, with its parts.

    Examples:
        >>> print(f"{finish_certificate(6000, 60_000, kl=1000, n=60_000).certificate:.4f}")
        0.1684
    """
    n, delta = _checks.whole("n", n, 1, 2**53), _checks.real("delta", delta, 1e-300, 1)
    draws = _checks.whole("draws", draws, 1, 2**53)
    errors = _checks.whole("errors", errors, 0, draws)
    if draws % n:
        raise _checks.InputError(f"{draws:,} draws are no whole number of passes over {n:,} points")
    kl = _nats("kl", kl)
    paid = checked_charges(charges)
    for_bound, for_draws = (float(f"{delta * share:.15g}") for share in (PAC_BAYES_SHARE, 2 / 7))
    limit = float(theory.kl_inverse(errors / draws, -ROUND_UP * math.log(for_draws) / draws))
    bound = kl_bound(limit, ROUND_UP * (kl + sum(paid.values())), n, for_bound / ROUND_UP)
    return Certificate(
        float(bound), errors / draws, limit, errors, draws, kl, paid, n, delta, for_bound, for_draws
    )


def checked_charges(charges: Mapping[str, float] | None) -> dict[str, float]:
    return {name: _nats(name, nats) for name, nats in (charges or {}).items() if nats != 0}


def describe_charges(charges: Mapping[str, float]) -> str:
    listed = ", ".join(f"{nats:.1f} for the {name}" for name, nats in charges.items())
    return f"in nats, {listed}" if listed else "none"


def describe_test_error(error: float | None) -> str:
    return "no test points" if error is None else f"{error:.4f}"


def sentences(notes: Iterable[str]) -> list[str]:
    """Those of the guards' notes that are not empty."""
    return [f"{note[0].upper()}{note[1:]}." for note in notes if note]


def as_text(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{name:16} {text}" for name, text in lines)


def _nats(name: str, value: float) -> float:
    return math.inf if value == math.inf else _checks.real(name, value, 0, allow_low=True)
