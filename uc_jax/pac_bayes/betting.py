"""The drawn network's bound on any loss, in a form that training can follow.

Call Y = upper - loss a unit's *gain*, and m the mean gain. The betting bound with N nats on n
units is, by its dual, the least over bets a in (0, 1) of

    upper - m + m (1 - exp(-(mean φ + N/n))) / a,    φ = -ln(1 - a + a Y/m).

At a fixed bet this rises with Σ φ + N. That sum is in nats, whatever the loss's units are, and it
is linear in the posterior. So training lowers it, while the bet follows the best one on a grid.

The balanced error is the mean of such a bound for each class. With groups each class pays all of
N. Without, the joint bound is the largest mean over the ways to share N out, where all classes
have one slope in their nats.

All of this only guides the posterior and the choice among draws. No certificate rests on it.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit_by_jaxpr
from uc_jax.losses import Loss, zero_one
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.units import Units

_BETS = 1 / (1 + np.exp(-np.linspace(-6, 6, 37, dtype=np.float32)))
# No stratum's mean gain or share of the nats falls under this part of the largest: 0 would stay.
_LEAST = 1e-3


class Tally(NamedTuple):
    """Running means over each stratum's units, from which the `Bets` follow.

    Attributes:
        count: the weight of the units that were seen.
        gain: their mean gain.
        spread: the mean of φ less its linear part, for each bet on the grid.
        share: the stratum's share of the nats.
    """

    count: Any
    gain: Any
    spread: Any
    share: Any


class Bets(NamedTuple):
    """For each stratum, the bet a, the gain m, its share of the nats, and the weight of its φ."""

    size: Any
    gain: Any
    share: Any
    weight: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BettingBound:
    """The bound on one sample. Arrays of gains have the shape (rows, draws).

    Attributes:
        units: of the rows that training sees.
        n: the number of independent units that the bound counts in each stratum.
        scale: the size of a typical output.
        overhead: the nats that δ and the bound's constant cost.
        unit: what a loss of 1 here is in the user's units.
        loss: what is certified, as `Problem.standardised` has it.
        is_joint: whether the strata share the nats.
    """

    units: Units
    n: Any
    scale: Any
    overhead: Any
    unit: float = dataclasses.field(metadata={"static": True})
    loss: Loss = dataclasses.field(metadata={"static": True})
    is_joint: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, problem: Problem, rows: Any = slice(None)) -> "BettingBound | None":
        """The problem's bound, estimated on these rows. None where it is the kl bound."""
        if has_kl_bound(problem):
            return None
        upper, problem = problem.loss.upper, problem.standardised()
        loss, repeats, y = problem.loss, problem.findings.bound, np.asarray(problem.points.y)
        strata = y if loss.is_balanced else np.zeros(len(y), np.int32)
        groups = np.arange(len(y)) if repeats.groups is None else repeats.groups
        kept, (present, seen) = repeats.samples()[-1], np.unique(strata[rows], return_inverse=True)
        counted = Units.of(strata[kept], groups[kept]).strata
        n = np.maximum(np.bincount(counted, minlength=present[-1] + 1)[present], 1)
        is_joint, constants = repeats.groups is None, np.log(2 * np.sqrt(n))
        overhead = constants.sum() if is_joint else constants.max() + math.log(len(n))
        overhead -= math.log(problem.settings.delta)
        numbers = np.float32(n), np.float32(problem.target_scale), np.float32(overhead)
        unit = upper / loss.upper if upper else 1.0
        return cls(Units.of(seen, groups[rows]), *numbers, unit, loss, is_joint)

    @property
    def counts_errors(self) -> bool:
        """Whether a row's loss is the 0-1 loss, whose mean over Gaussian logits is known."""
        return self.loss.function is zero_one.function

    def no_tally(self) -> Tally:
        zeros = np.zeros(len(self.n), np.float32)
        share = 1 / len(zeros) if self.is_joint else 1
        return Tally(zeros, zeros, np.zeros((len(zeros), len(_BETS)), np.float32), zeros + share)

    def tallied(self, tally: Tally, units: Units, gains: jax.Array, decay: float = 0) -> Tally:
        """Adds these rows' gains to a tally, whose earlier ones lose weight by the `decay`."""
        gains, member = units.means(gains), self._members(units)
        count = decay * tally.count + member.sum(axis=1)

        def running(mean: jax.Array, new: jax.Array) -> jax.Array:
            added = jnp.matmul(member, new - mean[units.strata], precision="highest")
            return mean + added / jnp.maximum(count, 1)[:, None]

        gain = running(tally.gain[:, None], gains.mean(axis=1, keepdims=True))[:, 0]
        returns = _returns(gains, _floored(gain)[units.strata])[..., None] * _BETS[None, None]
        spread = running(tally.spread, (returns - jnp.log1p(returns)).mean(axis=1))
        return Tally(count, gain, spread, tally.share)

    def bets(self, tally: Tally, nats: jax.Array) -> tuple[Bets, jax.Array]:
        """The best bets, with shares that are a step nearer the joint bound's, and the bound."""
        budgets = tally.share * jnp.maximum(nats + self.overhead, 1) / self.n
        exponents = tally.spread + budgets[:, None]
        slacks = -jnp.expm1(-exponents) / _BETS[None]
        size, slack = jnp.asarray(_BETS)[slacks.argmin(axis=1)], slacks.min(axis=1)
        gain = _floored(tally.gain)
        # The bound's slope in a stratum's nats, up to a common factor.
        slope = gain / gain.max() * jnp.maximum(1 - size * slack, _LEAST) / (size * self.n)
        weight = slope / jnp.sum(tally.share * slope)
        share = (
            jnp.maximum(tally.share * weight, _LEAST / len(size)) if self.is_joint else tally.share
        )
        limit = self.loss.upper - jnp.mean(tally.gain * jnp.maximum(1 - slack, 0))
        return Bets(size, gain, share, weight), limit

    def best_bets(self, gains: jax.Array, nats: jax.Array) -> tuple[Bets, jax.Array]:
        """`bets` for the gains on all rows."""
        tally = self.tallied(jax.tree.map(jnp.asarray, self.no_tally()), self.units, gains)

        def shared(_: int, tally: Tally) -> Tally:
            return tally._replace(share=self.bets(tally, nats)[0].share)

        return self.bets(jax.lax.fori_loop(0, 8 * (len(self.n) > 1), shared, tally), nats)

    def row_nats(self, bets: Bets, units: Units, gains: jax.Array, own: jax.Array) -> jax.Array:
        """Each row's part of the weighted Σ φ, if its gain is `own` and its unit's others' `gains`.

        Over a row's own noise, its mean has the same gradient as the whole sum's.
        """
        member, strata = self._members(units), units.strata[units.of_row]
        weight = bets.weight * self.n / jnp.maximum(member.sum(axis=1), 1)
        if len(units.strata) < len(units.rows):
            whole = units.means(gains)[units.of_row]
            own = jnp.maximum(whole + units.share[:, None] * (own - gains), 0)
        returns = bets.size[strata][:, None] * _returns(own, bets.gain[strata])
        return -weight[strata][:, None] * jnp.log1p(returns)

    def error_nats(self, bets: Bets, units: Units, gains: jax.Array) -> jax.Array:
        """What an error on each row adds to its `row_nats`, for the 0-1 loss."""
        wrong, right = (self.row_nats(bets, units, gains, jnp.full_like(gains, x)) for x in (0, 1))
        return (wrong - right).mean(axis=1)

    def limits(self, bets: Bets, gains: jax.Array, nats: jax.Array) -> jax.Array:
        """Each draw's bound less `upper`, at these bets and with its own `nats`."""
        member, strata = self._members(self.units), self.units.strata
        returns = bets.size[strata][:, None] * _returns(self.units.means(gains), bets.gain[strata])
        member /= member.sum(axis=1, keepdims=True)
        exponents = -jnp.matmul(member, jnp.log1p(returns), precision="highest")
        exponents += (bets.share / self.n)[:, None] * jnp.maximum(nats + self.overhead, 0)[None]
        slacks = -jnp.expm1(-exponents) / bets.size[:, None]
        return jnp.mean(bets.gain[:, None] * (slacks - 1), axis=0)

    def _members(self, units: Units) -> jax.Array:
        return jax.nn.one_hot(units.strata, len(self.n), dtype="float32", axis=0)


def has_kl_bound(problem: Problem) -> bool:
    """Whether the loss is the error on independent rows, whose betting bound is the kl bound."""
    return problem.loss == zero_one and problem.findings.bound.groups is None


def gains_of(loss: Loss, losses: jax.Array) -> jax.Array:
    """A loss that is NaN or too large gains nothing here. It is refused where it is certified."""
    return jnp.maximum(jnp.nan_to_num(loss.upper - losses.astype("float32"), posinf=0), 0)


def gains_at(loss: Loss, outputs: jax.Array, y: jax.Array) -> jax.Array:
    """The gains of (rows, draws, outputs) outputs."""
    return gains_of(loss, jax.vmap(loss, (1, None), 1)(outputs, y))


def fingerprint(problem: Problem) -> np.ndarray:
    """Numbers that change with the loss's function: its gains at fixed random outputs."""
    loss, y = problem.loss, np.asarray(problem.points.y)[:256]
    shape = len(y), 8, problem.network.classifier.outputs
    noise = np.float32(problem.target_scale * np.random.default_rng(0).normal(size=shape))
    centre = np.float32(np.mean(y) if loss.targets == "values" else 0)
    return np.asarray(jit_by_jaxpr(lambda *x: gains_at(loss, *x))(centre + noise, y))


def _floored(gain: jax.Array) -> jax.Array:
    return jnp.maximum(gain, _LEAST * gain.max()) + 1e-30


def _returns(gains: jax.Array, mean: jax.Array) -> jax.Array:
    return jnp.clip(gains / mean[:, None] - 1, -1, 1e6)
