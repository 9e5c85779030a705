"""The stopping rules, which the device applies after each epoch."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks

MAX_EPOCHS = 1_000_000


class Criterion(NamedTuple):
    """A stopping rule as a pytree of numbers, so that runs with different rules share a program.

    A rule watches the points that it holds out, or the training points if it holds out none.

    Attributes:
        margin: a point misses if its margin is below this, or is not positive.
        tolerance: training stops at a score of at most this.
        patience: training stops this many epochs after the kept one.
        keeps_latest: whether the latest weights are kept, and not those of the lowest score.
        on_loss: whether an epoch's score is the mean loss, and not the number of misses. A number
            is compared exactly, where a share would be rounded.
    """

    margin: Any = np.float32(0)
    tolerance: Any = np.float32(-1)
    patience: Any = np.int32(MAX_EPOCHS + 1)
    keeps_latest: Any = np.True_
    on_loss: Any = np.False_

    def misses(self, margins: jax.Array) -> jax.Array:
        return ~((margins >= self.margin) & (margins > 0))

    def score(self, misses: jax.Array, loss: jax.Array) -> jax.Array:
        return jnp.where(self.on_loss, loss, misses)

    def keeps(self, score: jax.Array, kept_score: jax.Array) -> jax.Array:
        return self.keeps_latest | (score < kept_score)

    def stops(self, score: jax.Array, epochs_since_kept: jax.Array) -> jax.Array:
        return (score <= self.tolerance) | (epochs_since_kept >= self.patience)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidationStopping:
    """Early stopping, the paper's rule: keep the weights of the lowest validation error.

    Attributes:
        fraction: the share of the sample, from its end, that is held out.
        patience: stop after this many epochs without a strictly lower validation error.
    """

    fraction: float = 0.2
    patience: int = 5

    def __post_init__(self) -> None:
        _checks.real("validation_fraction", self.fraction, 0, 1)
        _checks.whole("patience", self.patience, 1, MAX_EPOCHS)

    def held_out(self, m: int) -> int:
        """Counts the validation points.

        Args:
            m: the size of the sample.

        Returns:
            How many points, from its end, are held out.
        """
        count = round(self.fraction * m)
        if not 0 < count < m:
            raise _checks.InputError(
                f"a validation fraction of {self.fraction} of {m} points leaves one side empty"
            )
        return count

    def criterion(self, watched: int) -> Criterion:
        """:meta private:"""
        return Criterion(patience=np.int32(self.patience), keeps_latest=np.False_)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MarginStopping:
    """Nagarajan and Kolter's rule: train on every point until nearly all have a large margin.

    Attributes:
        margin: the margin to reach.
        tolerance: the share of training points that may stay below it.
    """

    margin: float = 4.0
    tolerance: float = 0.01

    def __post_init__(self) -> None:
        _checks.real("margin", self.margin, 0)
        _checks.real("margin_tolerance", self.tolerance, 0, 1, allow_low=True)

    def held_out(self, m: int) -> int:
        """Counts the validation points.

        Args:
            m: the size of the sample.

        Returns:
            0, since this rule trains on every point.
        """
        return 0

    def criterion(self, watched: int) -> Criterion:
        """:meta private:"""
        allowed = np.count_nonzero(np.arange(watched + 1) / watched <= self.tolerance) - 1
        return Criterion(margin=np.float32(self.margin), tolerance=np.float32(allowed))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossStopping:
    """The rule of Jiang et al. (2020): train on every point until their mean loss is small.

    Attributes:
        loss: the mean loss to reach, in inference mode.
    """

    loss: float = 0.01

    def __post_init__(self) -> None:
        _checks.real("loss", self.loss, 0)

    def held_out(self, m: int) -> int:
        """:meta private:"""
        return 0

    def criterion(self, watched: int) -> Criterion:
        """:meta private:"""
        return Criterion(tolerance=np.float32(self.loss), on_loss=np.True_)


StoppingRule = ValidationStopping | MarginStopping | LossStopping
