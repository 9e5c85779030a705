"""Which of a run's certificates to quote, and all of them as text."""

from decimal import Decimal
from typing import Any, NamedTuple

from uc_jax.pac_bayes.certificate import (
    Certificate,
    as_text,
    claim_of,
    constant_for,
    noun_for,
    rounded,
    sentences,
)
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import NETWORKS, DrawnCertificate

_ASSUMED = (
    "That assumes what the data cannot show: the {unit} are independent draws from one law, with "
    "no {hidden} groups or noisy copies, and nothing but what is charged for was chosen by looking "
    "at them, in scaling or selecting the inputs or in designing the network. It also assumes "
    "whatever an option vouches for."
)
_KEPT = (
    "The pretrained weights cost no nats, so the certificate is false if they were trained, tuned "
    "or picked on these {unit}, which no test can show. If you tried up to 2^bits backbones, "
    "models or patterns of trainable weights on them, give --design_bits=bits."
)
_VOUCHED = "It assumes that the pretrained weights never saw these {unit}, as {who}."
_SEVERAL = (
    "Each certificate below holds alone at its δ. The least of them holds only at the sum, so the "
    "one above was chosen beforehand."
)
_CLASSES = (
    "The overall figure, the classes' limits and the balanced error's each hold alone at δ; the "
    "classes' limits hold together."
)
_GROUPS = "That is for a new group, not a new row: each group has equal weight, whatever its size."
_DEFAULT_CAP = "No cap was given, so it was taken from rows that do not count in n."
_MAIN_PARTS = (
    *(f"{x} {y}" for x in ("training", "held-out", "empirical") for y in ("error", "loss")),
    "upper limit",
    "class errors",
    "balanced error",
    "density ratio",
    "KL",
    "drawn network",
    "disagreement",
    "hold-out bound",
)
# A training error within this share of the baseline's is the same but for noise.
_NOISE = 0.05


class Summary(NamedTuple):
    """A run's certificates, with the one to quote first.

    Attributes:
        certificate: the figure to quote. It is the given network's if there is one, or else that of
            the network that `predict` runs, or else the randomised predictor's. Their sizes play
            no part.
        headline: which loss and predictor it covers, with what probability, and how it compares
            with the best constant prediction.
        caution: what it assumes, and why any others may not be picked from.
        sections: each certificate's lines, by its title.
    """

    certificate: float
    headline: str
    caution: str
    sections: dict[str, list[tuple[str, str]]]

    def details(self) -> str:
        """Returns the sections as text."""
        return "\n\n".join(f"{title}\n{as_text(lines)}" for title, lines in self.sections.items())

    def brief(self) -> str:
        """Returns the headline, and the main parts of the certificate that it quotes."""
        first = next(iter(self.sections.values()))
        parts = as_text(line for line in first if line[0] in _MAIN_PARTS)
        return f"{self.headline}\n{parts}\n`summary()` has all the parts, and the assumptions."

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self.headline, self.caution, self.details()]))


def summarise(
    randomised: Certificate | None,
    drawn: DrawnCertificate | None,
    own: OwnNetworkCertificate | None,
    *,
    default_cap: bool = False,
    vouched_by: str = "",
) -> Summary:
    kept = NETWORKS[drawn.network if drawn else "drawn"]
    kinds: list[tuple[str, Any, str]] = [
        ("Your own network", own, "your own network, as it was given,"),
        (kept.capitalize(), drawn, f"{kept}, whose weights are fixed,"),
        (
            "The randomised predictor",
            randomised,
            "the randomised predictor, with new weights for each input,",
        ),
    ]
    present = [(title, found, words) for title, found, words in kinds if found]
    sections, said = {}, set[tuple[str, str]]()
    for title, found, _ in present:
        sections[title] = [line for line in found.lines() if line not in said]
        # A note on the data stands once. One on a certificate stays with each.
        said |= {x for x in sections[title] if x[0] == "note" and "--" in x[1]}
    _, first, words = present[0]
    unit = "points" if own else first.unit
    claim = (
        f"{claim_of(first, f'of {words} ')}, with probability "
        f"{1 - Decimal(repr(first.delta))} over the {unit} and the draws"
    )
    headline = sentences([own.warning if own else "", claim])
    headline += [_GROUPS] * (unit == "groups") + [_DEFAULT_CAP] * default_cap
    error = None if own else drawn.train_error if drawn else first.empirical_error
    headline += _beside_the_baseline(first, error)
    caution = [_ASSUMED.format(unit=unit, hidden="larger" if unit == "groups" else "hidden")]
    if vouched_by:
        who = (
            "you vouched with --pretrained"
            if vouched_by == "user"
            else f"naming {vouched_by} on the hub implies"
        )
        headline.append(_VOUCHED.format(unit=unit, who=who))
        caution.append(_KEPT.format(unit=unit))
    caution += [_SEVERAL] * (len(present) > 1) + [_CLASSES] * bool(drawn and drawn.per_class)
    return Summary(first.certificate, " ".join(headline), " ".join(caution), sections)


def _beside_the_baseline(found: Any, train_error: float | None) -> list[str]:
    """A folder may hold no baseline."""
    if found.baseline is None:
        return []
    size = rounded(found.baseline)
    if found.loss_words == "error" and getattr(found, "unit", "points") == "points":
        constant = f"{constant_for(found)}, which errs on {size} of the points"
    else:
        noun = found.loss_words if noun_for(found) == "error" else "loss"
        constant = f"{constant_for(found)}, whose {noun} is {size}"
    if found.certificate < found.baseline:
        return [f"That beats {constant}."]
    if train_error is not None and found.baseline - train_error <= _NOISE * abs(found.baseline):
        return [f"The network is NO BETTER than {constant}."]
    return [f"The certificate is no better than {constant}."]
