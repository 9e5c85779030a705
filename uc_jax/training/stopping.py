"""Stopping rules: what one sees after an epoch, what it answers, and the built-in ones."""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from uc_jax import _checks
from uc_jax.networks.mlp import Params

MAX_EPOCHS = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Progress:
    """What a `StoppingRule` sees after an epoch.

    The *watched* points are those that the rule holds out, or the training points if it holds out
    none. They are scored in inference mode.

    Attributes:
        epoch: the number of epochs done, from 1.
        params: the variables after this epoch, as `model.apply` takes them.
        initial_params: the variables before the first epoch.
        loss: the mean training loss of the watched points.
        kept_epoch: the epoch whose variables are kept so far. It is 0 in the first epoch.
        kept_score: the `Decision.score` of that epoch. It is infinite in the first epoch.
        points: the number of watched points, a Python int.
        max_epochs: the run's epoch limit, a Python int.
    """

    epoch: jax.Array
    params: Params
    initial_params: Params
    loss: jax.Array
    kept_epoch: jax.Array
    kept_score: jax.Array
    points: int
    max_epochs: int
    _errors: jax.Array
    _margins: jax.Array

    @property
    def error(self) -> jax.Array:
        """The share of the watched points that are misclassified."""
        return self._errors / self.points

    @property
    def margins(self) -> jax.Array:
        """The watched points' margins, of shape (points,).

        A rule that reads them is compiled once for each sample size, which `count_below` avoids.
        """
        return self._margins[: self.points]

    def count_below(self, margin: ArrayLike) -> jax.Array:
        """Counts the watched points whose margin is too small.

        Args:
            margin: the margin to reach. Errors always count, so 0 counts them alone.

        Returns:
            The count, an int32 scalar.
        """
        return jnp.sum(~((self._margins >= margin) & (self._margins > 0)), dtype="int32")


class Decision(NamedTuple):
    """A `StoppingRule`'s answer. A bare boolean stands for `Decision(stop)`.

    Attributes:
        stop: whether training ends here, with the status `ok`.
        keep: whether this epoch's variables replace those that are kept for the result. The first
            epoch's always do.
        score: a number for the run's history, by default the loss. That of the kept epoch comes
            back as `Progress.kept_score`.
        out_of: a Python number by which the history divides `score`. So a count is compared
            exactly, and recorded as a share.
    """

    stop: ArrayLike
    keep: ArrayLike = True
    score: ArrayLike | None = None
    out_of: float = 1


class StoppingRule(Protocol):
    """Any function from a `Progress` to whether to stop, or to a `Decision`.

    It is called after each epoch, inside the compiled loop. So it is a pure function, written with
    `jax.numpy`, as under `jax.jit`. It is traced anew for each run, with whatever it closes over.

    To hold points out, give it a method `held_out(m)` that returns how many of a sample's m points,
    from the end, are not trained on. A rule can only end the run and choose among its epochs. The
    weights of an epoch never depend on those points, as `bounds.checkpoint_certificate` requires.

    Examples:
        Stop once the weights have moved a distance of 5, and record that distance:

        >>> import optax
        >>> def far_enough(progress):
        ...     moved = optax.tree.sub(progress.params, progress.initial_params)
        ...     distance = optax.tree.norm(moved)
        ...     return Decision(stop=distance >= 5, score=distance)

        Keep the weights of the lowest loss on a tenth of the points, with a patience of 3:

        >>> class LowestLoss:
        ...     def held_out(self, m):
        ...         return m // 10
        ...
        ...     def __call__(self, progress):
        ...         better = progress.loss < progress.kept_score
        ...         waited = progress.epoch - progress.kept_epoch
        ...         return Decision(stop=~better & (waited >= 3), keep=better)
    """

    def __call__(self, progress: Progress, /) -> Decision | ArrayLike:
        """Decides whether to stop after this epoch, and whether to keep its variables."""


def held_out(rule: StoppingRule, m: int) -> int:
    """How many of m points a rule holds out."""
    if isinstance(rule, type) or not callable(rule):
        raise _checks.InputError(
            "a stopping rule is a function of a training.Progress, or an instance such as "
            f"training.MarginStopping(), and not {rule!r}"
        )
    count: Any = getattr(rule, "held_out", lambda m: 0)
    if not callable(count):
        raise _checks.InputError(f"a stopping rule's held_out is a function of m, not {count!r}")
    return _checks.whole(f"the stopping rule's held_out({m})", count(m), 0, m - 1)


def _by_thresholds(
    progress: Progress,
    *,
    margin: float | None = None,
    tolerance: float = -np.inf,
    patience: int = 0,
    epochs: int = MAX_EPOCHS + 1,
) -> Decision:
    """The built-in rules differ only in these numbers, so they share one compiled program.

    The score is the count below `margin`, or the loss if that is None. With a `patience`, the
    lowest score is kept, and without one the latest.
    """
    count = progress.count_below(np.float32(margin or 0)).astype("float32")
    score = jax.lax.select(margin is None, progress.loss, count)
    keep = (score < progress.kept_score) | (not patience)
    waited = ~keep & (progress.epoch - progress.kept_epoch >= np.int32(patience))
    stop = (score <= np.float32(tolerance)) | waited | (progress.epoch >= np.int32(epochs))
    return Decision(stop, keep, score, 1 if margin is None else progress.points)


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
        _checks.assign(
            self,
            fraction=_checks.real("validation_fraction", self.fraction, 0, 1),
            patience=_checks.whole("patience", self.patience, 1, MAX_EPOCHS),
        )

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

    def __call__(self, progress: Progress) -> Decision:
        """:meta private:"""
        return _by_thresholds(progress, margin=0, patience=self.patience)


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
        _checks.assign(
            self,
            margin=_checks.real("margin", self.margin, 0),
            tolerance=_checks.real("margin_tolerance", self.tolerance, 0, 1, allow_low=True),
        )

    def held_out(self, m: int) -> int:
        """Counts the validation points.

        Args:
            m: the size of the sample.

        Returns:
            0, since this rule trains on every point.
        """
        return 0

    def __call__(self, progress: Progress) -> Decision:
        """:meta private:"""
        shares = np.arange(progress.points + 1) / progress.points
        allowed = int(np.count_nonzero(shares <= self.tolerance)) - 1
        return _by_thresholds(progress, margin=self.margin, tolerance=allowed)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossStopping:
    """The rule of Jiang et al. (2020): train on every point until their mean loss is small.

    Attributes:
        loss: the mean loss to reach, in inference mode.
    """

    loss: float = 0.01

    def __post_init__(self) -> None:
        _checks.assign(self, loss=_checks.real("loss", self.loss, 0))

    def held_out(self, m: int) -> int:
        """:meta private:"""
        return 0

    def __call__(self, progress: Progress) -> Decision:
        """:meta private:"""
        return _by_thresholds(progress, tolerance=self.loss)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EpochStopping:
    """Train on every point for a fixed number of epochs. Such a run ends with the status `ok`.

    Attributes:
        epochs: how many. By default, the run's `max_epochs`.
    """

    epochs: int | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None:
            _checks.assign(self, epochs=_checks.whole("epochs", self.epochs, 1, MAX_EPOCHS))

    def held_out(self, m: int) -> int:
        """:meta private:"""
        return 0

    def __call__(self, progress: Progress) -> Decision:
        """:meta private:"""
        return _by_thresholds(progress, epochs=self.epochs or progress.max_epochs)


BUILT_IN = ValidationStopping, MarginStopping, LossStopping, EpochStopping
