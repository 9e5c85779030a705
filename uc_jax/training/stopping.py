"""The stopping rules. The loop on the host and the lanes on a device both decide by this code."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from uc_jax import _checks
from uc_jax.training.evaluation import Evaluation

MAX_EPOCHS = 1_000_000
# Guessing has a loss of ln 2. A huge rate can kill every unit and so leave the weights finite.
DIVERGED_LOSS = 1e3
RUNNING, OK, EPOCH_LIMIT, DIVERGED = range(4)


class Criterion(NamedTuple):
    """A stopping rule as numbers, so that runs with different rules can share a program.

    An epoch's score is the share, or in a lane the count, of watched points that miss `margin`.

    Attributes:
        margin: a point misses if its margin is below this, or is not positive.
        tolerance: training stops at a score of at most this.
        patience: training stops this many epochs after the kept one.
        keeps_latest: whether the latest weights are kept, and not those of the best score.
    """

    margin: Any
    tolerance: Any
    patience: Any
    keeps_latest: Any

    def misses(self, margins: Any) -> Any:
        return ~((margins >= self.margin) & (margins > 0))

    def keeps(self, score: Any, kept_score: Any) -> Any:
        return self.keeps_latest | (score < kept_score)

    def stops(self, score: Any, epochs_since_kept: Any) -> Any:
        return (score <= self.tolerance) | (epochs_since_kept >= self.patience)

    def in_counts(self, watched: int) -> "Criterion":
        """The same rule for scores that are counts, which a device compares exactly."""
        allowed = np.count_nonzero(np.arange(watched + 1) / watched <= self.tolerance) - 1
        numbers = np.float32(self.margin), np.int32(allowed), np.int32(self.patience)
        return Criterion(*numbers, np.bool_(self.keeps_latest))


class _Rule:
    def criterion(self) -> Criterion:
        raise NotImplementedError

    def score(self, watched: Evaluation) -> float:
        """Scores an epoch. Lower is better.

        Args:
            watched: the evaluation of the held-out points, or of the training points if none are.

        Returns:
            The validation error, or the share of margins below the target.
        """
        return float(np.mean(self.criterion().misses(watched.margins)))

    def keeps(self, score: float, kept_score: float) -> bool:
        """Decides whether an epoch's weights replace those kept so far.

        Args:
            score: this epoch's score.
            kept_score: the kept epoch's score.

        Returns:
            True if they do.
        """
        return bool(self.criterion().keeps(score, kept_score))

    def stops(self, score: float, epochs_since_kept: int) -> bool:
        """Decides whether training ends after an epoch.

        Args:
            score: this epoch's score.
            epochs_since_kept: 0 if this epoch's weights were kept.

        Returns:
            True if it ends.
        """
        return bool(self.criterion().stops(score, epochs_since_kept))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ValidationStopping(_Rule):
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

    def criterion(self) -> Criterion:
        """:meta private:"""
        return Criterion(margin=0.0, tolerance=-1.0, patience=self.patience, keeps_latest=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MarginStopping(_Rule):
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

    def criterion(self) -> Criterion:
        """:meta private:"""
        return Criterion(self.margin, self.tolerance, patience=MAX_EPOCHS + 1, keeps_latest=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossStopping(_Rule):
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

    def score(self, watched: Evaluation) -> float:
        """:meta private:"""
        return float(watched.losses.mean(dtype=np.float64))

    def criterion(self) -> Criterion:
        """:meta private:"""
        return Criterion(0.0, self.loss, patience=MAX_EPOCHS + 1, keeps_latest=True)


StoppingRule = ValidationStopping | MarginStopping | LossStopping


def end_of_epoch(
    rule: StoppingRule | Criterion,
    xp: Any,
    *,
    score: Any,
    loss: Any,
    finite: Any,
    epoch: Any,
    kept_epoch: Any,
    kept_score: Any,
    max_epochs: int,
) -> tuple[Any, Any]:
    """Whether to keep this epoch's weights, and the run's status. `xp` is NumPy or `jax.numpy`."""
    sound = xp.asarray(finite & (loss <= DIVERGED_LOSS))
    keeps = sound & rule.keeps(score, kept_score)
    stops = rule.stops(score, xp.where(keeps, 0, epoch - kept_epoch))
    ends = [~sound, xp.asarray(stops), xp.asarray(epoch >= max_epochs)]
    return keeps, xp.select(ends, [DIVERGED, OK, EPOCH_LIMIT], RUNNING)
