"""The certificate of one network drawn from a posterior. docs/pac_bayes.md derives it."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from uc_jax import _checks, theory
from uc_jax._tracing import host_only
from uc_jax.bounds.table import rounded_up
from uc_jax.pac_bayes.certificate import (
    ROUND_UP,
    as_text,
    checked_charges,
    claim_of,
    closing_lines,
    describe_charges,
    noun_for,
    rounded,
)

# The candidates for the network that a result keeps, by the names that `network` may have.
NETWORKS = {
    "drawn": "the drawn network",
    "prior": "the prior's own network",
    "pretrained": "the pretrained network",
}
_SOURCES = {
    "drawn": "one network drawn from the posterior",
    "prior": "the learnt prior's mean",
    "pretrained": "the pretrained network itself",
}
_LISTED_CLASSES, _LABEL_LENGTH = 10, 30


class DrawnCertificate(NamedTuple):
    """An upper limit on one fixed network's true loss, false with probability at most `delta`.

    The network is drawn from the posterior, or is a learnt prior's mean or the pretrained network
    if that has a lower limit. Every figure but those of the classes is in the units of `loss`.
    `certificate`, `per_class` and `balanced` each hold alone at `delta`.

    Attributes:
        certificate: the limit.
        train_error: its mean loss on the `n` points, with the upper limit wherever a guard says so.
        log_ratio: ln(dQ/dP) at its weights: the posterior's density over the prior's, in nats. It
            is 0 for the prior's or the pretrained network, whose limit is a hold-out bound.
        candidates: how many draws it is the best of. They cost their logarithm in nats.
        delta: the probability, over the points and the draws, that the limit is false.
        errors: `train_error` times `n`. For the 0-1 loss on points, that is a whole number.
        n: the number of independent points or groups, which the prior did not see.
        charges: further nats, for each choice that was made from those points.
        test_error: its mean loss on the test points, if there are any.
        holdout_certificate: the hold-out bound from the test points, at `delta`.
        notes: remarks, such as what a guard did.
        baseline: the loss of the best constant prediction, on the `n` points.
        loss: the name of the loss.
        loss_words: what it measures, with any cap.
        unit: what `n` counts: "points", or "groups", each of which has equal weight.
        upper: the loss's upper limit.
        at_upper: the share of the rows whose loss reaches it. It is None for a 0-1 loss.
        per_class: a limit on each class's true error, by label. They all hold together. This and
            the next three are None where there are no classes.
        balanced: a limit on the mean of the classes' true errors.
        class_errors: each class's error on the `n` points, or None if it has none of them.
        class_counts: how many of those points or groups hold each class.
        network: which network it is: "drawn", "prior" or "pretrained".
        compared: each candidate's limit by that name, if there were several. They share `delta`
            equally, through the charge for the "choice of network".
    """

    certificate: float
    train_error: float
    log_ratio: float
    candidates: int
    delta: float
    errors: float
    n: int
    charges: dict[str, float]
    test_error: float | None = None
    holdout_certificate: float | None = None
    notes: tuple[str, ...] = ()
    baseline: float | None = None
    loss: str = "zero_one"
    loss_words: str = "error"
    unit: str = "points"
    upper: float = 1.0
    at_upper: float | None = None
    per_class: dict[Any, float] | None = None
    balanced: float | None = None
    class_errors: dict[Any, float | None] | None = None
    class_counts: dict[Any, int] | None = None
    network: str = "drawn"
    compared: dict[str, float] | None = None

    def penalties(self) -> dict[str, float]:
        """Returns the nats that the bound pays, by what they are for."""
        if self.network != "drawn":
            return self.charges | {"confidence": -math.log(self.delta)}
        nats = {"density ratio": self.log_ratio, "candidates": math.log(self.candidates)}
        return nats | self.charges | {"confidence": math.log(2 * math.sqrt(self.n) / self.delta)}

    def lines(self) -> list[tuple[str, str]]:
        """Returns a name and a text for each printed line, with every limit rounded up."""
        is_drawn = self.network == "drawn"
        measured = f"{rounded(self.train_error)} on n = {self.n:,} {self.unit}"
        lines = [
            ("certificate", claim_of(self)),
            ("predictor", f"{_SOURCES[self.network]}, with fixed weights"),
            ("δ", f"{self.delta:g}"),
            (f"{'training' if is_drawn else 'held-out'} {noun_for(self)}", measured),
        ]
        if self.at_upper is not None:
            lines.append(
                ("upper limit", f"{self.upper:.6g}, reached by {self.at_upper:.2%} of rows")
            )
        if is_drawn:
            best = f"the best of {self.candidates:,}, for {math.log(self.candidates):.1f} nats"
            lines += [("density ratio", f"{self.log_ratio:.1f} nats"), ("candidates", best)]
        lines.append(("charges", describe_charges(self.charges)))
        if self.compared:
            limits = (f"{rounded_up(x)} for {NETWORKS[name]}" for name, x in self.compared.items())
            lines.append(("compared", f"{', '.join(limits)}, with δ shared equally"))
        return lines + self._class_lines() + closing_lines(self)

    def __str__(self) -> str:
        return as_text(self.lines())

    def _class_lines(self) -> list[tuple[str, str]]:
        if not self.per_class or self.balanced is None:
            return []
        listed, rest = list(self.per_class.items()), ""
        if len(listed) > _LISTED_CLASSES:
            listed.sort(key=lambda item: -item[1])
            listed, others = listed[: _LISTED_CLASSES // 2], listed[_LISTED_CLASSES // 2 :]
            rest = f", and {rounded_up(others[0][1])} for each of the other {len(others):,}"
        limits = ", ".join(f"{rounded_up(x)} for {_short(label)}" for label, x in listed)
        lines = [("class errors", f"at most {limits}{rest} (a separate claim, at δ)")]
        if self.loss_words != "balanced error":
            lines.append(
                ("balanced error", f"at most {rounded_up(self.balanced)} (a separate claim, at δ)")
            )
        return lines


def _short(label: Any) -> str:
    text = " ".join(label.split()) if isinstance(label, str) else f"class {label}"
    return text if len(text) <= _LABEL_LENGTH else f"{text[: _LABEL_LENGTH - 1]}…"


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
