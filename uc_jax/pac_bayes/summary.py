"""Which of a run's certificates to quote, and all of them as text."""

from decimal import Decimal
from typing import Any, NamedTuple

from uc_jax.bounds.table import rounded_up
from uc_jax.pac_bayes.certificate import Certificate, as_text, sentences
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate

_ASSUMED = (
    "That assumes what the data cannot show: the points are independent draws from one law, with "
    "no hidden groups or noisy copies, and nothing but what is charged for was chosen by looking "
    "at them, in scaling or selecting the inputs or in designing the network. It also assumes "
    "whatever an option vouches for."
)
_SEVERAL = (
    "Each certificate below holds alone at its δ. The least of them holds only at the sum, so the "
    "one above was chosen beforehand."
)
_MAIN_PARTS = (
    "training error",
    "empirical error",
    "density ratio",
    "KL",
    "drawn network",
    "disagreement",
    "hold-out bound",
)
# A training error within this share of the baseline's is the same but for noise.
_NO_BETTER = 0.95


class Summary(NamedTuple):
    """A run's certificates, with the one to quote first.

    Attributes:
        certificate: the figure to quote. It is the given network's if there is one, or else the
            drawn network's, or else the randomised predictor's. Their sizes play no part.
        headline: which predictor it covers, with what probability, and how it compares with
            always giving the commonest class.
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
    randomised: Certificate, drawn: DrawnCertificate | None, own: OwnNetworkCertificate | None
) -> Summary:
    kinds = [
        ("Your own network", own, "your own network, as it was given,"),
        ("The drawn network", drawn, "the drawn network, whose weights are fixed,"),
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
    headline = (
        f"The true error of {words} is at most {rounded_up(first.certificate)}, with probability "
        f"{1 - Decimal(repr(first.delta))} over the points and the draws."
    )
    warning = sentences([own.warning]) if own else []
    error = None if own else drawn.train_error if drawn else randomised.empirical_error
    headline = " ".join([*warning, headline, *_beside_the_baseline(first, error)])
    caution = " ".join([_ASSUMED, *[_SEVERAL] * (len(present) > 1)])
    return Summary(first.certificate, headline, caution, sections)


def _beside_the_baseline(found: Any, train_error: float | None) -> list[str]:
    """A folder may hold no baseline."""
    if found.baseline is None:
        return []
    constant = (
        f"always giving the commonest class, which errs on {found.baseline:.4f} of the points"
    )
    if found.certificate < found.baseline:
        return [f"That beats {constant}."]
    if train_error is not None and train_error >= _NO_BETTER * found.baseline:
        return [f"The network is NO BETTER than {constant}."]
    return [f"The certificate is no better than {constant}."]
