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
    """An upper limit on the true loss of `predictor`, false with probability at most `delta`.

    Every error and limit is in the units of `loss`.

    Attributes:
        certificate: the limit.
        empirical_error: the draws' mean loss, on the `n` points that the prior did not see.
        empirical_error_limit: an upper limit on its expectation, at `delta_monte_carlo`.
        errors: how many of the Monte Carlo draws were wrong. For another loss, or for groups, it
            is the draws' total on a scale from 0 to 1, rounded up.
        draws: the number of draws, each of one point or group, with new weights for each row.
        kl: the posterior's KL divergence from the prior, in nats.
        charges: nats added to `kl`, for each choice of prior that was made from those points.
        n: the number of points, or of groups.
        delta: the sum of `delta_pac_bayes` and `delta_monte_carlo`.
        predictor: what is certified, in words.
        test_error: of the same predictor, if there are test points.
        holdout_certificate: the hold-out bound of one draw on each test point, at `delta`.
        prior_holdout_certificate: that limit for a learnt prior's mean network, on the `n` points.
            It pays the `charges`, but for the prior's scales.
        notes: remarks, such as what a guard did.
        baseline: the loss of the best constant prediction, on the `n` points.
        loss: the name of the loss.
        loss_words: what it measures, with any cap.
        unit: what `n` counts: "points" or "groups".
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
    loss: str = "zero_one"
    loss_words: str = "error"
    unit: str = "points"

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
        noun = noun_for(self)
        lines = [
            ("certificate", claim_of(self)),
            ("predictor", self.predictor),
            ("δ", f"{self.delta:g}: {parts}"),
            (f"empirical {noun}", f"{rounded(self.empirical_error)} on n = {self.n:,} {self.unit}"),
            (
                "Monte Carlo",
                f"at most {rounded_up(self.empirical_error_limit)}, from {self.draws:,} draws",
            ),
            ("KL", f"{self.kl:.1f} nats"),
            ("charges", describe_charges(self.charges)),
            *_measured_lines(self),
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
    lines = _measured_lines(found)
    if (limit := found.holdout_certificate) is not None:
        lines.append(("hold-out bound", f"{rounded_up(limit)} on the test points"))
    return lines + [("note", note) for note in found.notes]


def _measured_lines(found: Any) -> list[tuple[str, str]]:
    noun, lines = noun_for(found), []
    if found.baseline is not None:
        lines.append(
            ("baseline", f"{rounded(found.baseline)}: the {noun} of {constant_for(found)}")
        )
    on_test = "no test points" if found.test_error is None else rounded(found.test_error)
    return [*lines, (f"test {noun}", on_test)]


def noun_for(found: Any) -> str:
    """The short word for what a certificate bounds."""
    return "error" if found.loss_words in ("error", "balanced error") else "loss"


def constant_for(found: Any) -> str:
    """The predictor whose loss is a certificate's `baseline`."""
    if found.loss_words == "error":
        return "always giving the commonest class"
    return "the best constant prediction"


def claim_of(found: Any, subject: str = "") -> str:
    """A certificate as a clause, with `subject` after the name of the loss."""
    words = f"{found.loss_words}{',' * (',' in found.loss_words)}"
    return f"the true {words} {subject}is at most {rounded_up(found.certificate)}"


def rounded(value: float) -> str:
    """A measured loss of any size, to about four digits."""
    if not value or 1e-3 <= abs(value) < 1:
        return f"{value:.4f}"
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:#.4g}"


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


def sentences(notes: Iterable[str]) -> list[str]:
    """Those of the guards' notes that are not empty."""
    return [f"{note[0].upper()}{note[1:]}." for note in notes if note]


def as_text(lines: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{name:16} {text}" for name, text in lines)


def _nats(name: str, value: float) -> float:
    return math.inf if value == math.inf else _checks.real(name, value, 0, allow_low=True)
