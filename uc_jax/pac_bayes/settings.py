"""How a posterior is trained and certified."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

from uc_jax import _checks
from uc_jax._options import option
from uc_jax.bounds.reference import PRETRAINED_HELP
from uc_jax.data.repeats import NATURAL_REPEATS_HELP

_DESIGN_BITS_HELP = (
    "If you tried up to 2^bits priors on this data, adds bits × ln 2 to the KL (a union bound). "
    "The choices that uc_jax makes are charged without it."
)
SCALING_POINTS_HELP = (
    "How many random points, or groups, a data-free prior sets aside to standardise the columns "
    "and a numeric target. They do not count in n. -1 takes about √n for a table or a regression, "
    "and 3√n for a backbone. 0 scales the columns on all the points, and adds a charge to the KL."
)
PRIORS = ("data_free", "learnt")
MAX_STEPS, MAX_DRAWS, MAX_CANDIDATES = 10**8, 10**10, 2**20
# The default and the limit of each size. A costly trainable part has lower defaults.
_SIZES = {
    "steps": (5000, MAX_STEPS),
    "batch_size": (256, 2**16),
    "draws": (1_000_000, MAX_DRAWS),
    "prior_steps": (6000, MAX_STEPS),
}


def _size_option(name: str, help: str) -> Any:
    default = f"By default {_SIZES[name][0]:,}, or fewer for a costly --trainable part."
    return option(None, f"{help} {default}", before=_SIZES[name][0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `certify`. docs/pac_bayes.md says which of them may be tuned for free.

    Where `scaling_points` is None, it is -1 for the built-in network or a regression, and else 0.
    `steps`, `batch_size`, `draws` and `prior_steps` are None until `certify` resolves them.
    """

    prior: str = option("data_free", "data_free, or learnt: trained on a split of the points.")
    delta: float = option(0.035, "The probability with which the certificate may be false.")
    design_bits: float = option(0.0, _DESIGN_BITS_HELP)
    steps: int = _size_option("steps", "Training steps of the posterior.")
    batch_size: int = _size_option("batch_size", "Examples in a step.")
    learning_rate: float = option(0.03, "Adam's peak rate, in units of the prior's deviation.")
    draws: int = _size_option(
        "draws", "Monte Carlo draws, rounded up to whole passes over the points."
    )
    prior_fraction: float = option(5 / 6, "The share of the points that a learnt prior takes.")
    prior_steps: int = _size_option("prior_steps", "Training steps of a learnt prior.")
    prior_learning_rate: float = option(0.001, "AdamW's peak rate for a learnt prior.")
    natural_repeats: bool = option(False, NATURAL_REPEATS_HELP, before=True)
    pretrained: bool = option(False, PRETRAINED_HELP, before=True)
    candidates: int = option(
        -1,
        "How many networks to draw from the posterior. The best is kept, which adds ln(candidates) "
        "to the KL. -1 takes 8 to 4096, by the problem's size. 0 draws none.",
        before=0,
    )
    attempt: int = option(
        0,
        "If you will run this several times and keep the best result, number the runs from 1. "
        "Run r uses fresh noise, and adds ln(r(r+1)) to the KL.",
    )
    scaling_points: int | None = option(None, SCALING_POINTS_HELP, before=0)

    def __post_init__(self) -> None:
        _checks.assign(
            self,
            prior=_checks.one_of("prior", self.prior, PRIORS),
            delta=_checks.real("delta", self.delta, 1e-100, 1),
            design_bits=_checks.real("design_bits", self.design_bits, 0, 1e9, allow_low=True),
            learning_rate=_checks.real("learning_rate", self.learning_rate, 0),
            prior_fraction=_checks.real("prior_fraction", self.prior_fraction, 0, 1),
            prior_learning_rate=_checks.real("prior_learning_rate", self.prior_learning_rate, 0),
            candidates=_checks.whole("candidates", self.candidates, -1, MAX_CANDIDATES),
            attempt=_checks.whole("attempt", self.attempt, 0, 2**30),
        )
        for name, (_, most) in _SIZES.items():
            if (size := getattr(self, name)) is not None:
                _checks.assign(self, **{name: _checks.whole(name, size, 1, most)})
        if self.scaling_points is not None:
            count = _checks.whole("scaling_points", self.scaling_points, -1, 2**31)
            _checks.assign(self, scaling_points=count)

    def with_sizes(self, adapt: Callable[[dict[str, int]], Mapping[str, int]] = dict) -> Self:
        """Fills in the sizes that are None, with what `adapt` makes of the usual ones.

        :meta private:
        """
        defaults = adapt({name: usual for name, (usual, _) in _SIZES.items()})
        sizes: dict[str, Any] = {name: getattr(self, name) or defaults[name] for name in _SIZES}
        return dataclasses.replace(self, **sizes)

    def prior_share(self, points: int) -> float:
        """The share of the points that a learnt prior, or a resolved `scaling_points`, takes.

        :meta private:
        """
        learnt = self.prior == "learnt"
        return self.prior_fraction if learnt else max(self.scaling_points or 0, 0) / points
