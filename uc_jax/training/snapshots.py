"""A run between two epochs, which is all that is needed to go on from there."""

import math
from typing import Literal, NamedTuple

import numpy as np
import optax
from numpy.typing import NDArray

from uc_jax._optax import initial_state
from uc_jax.networks.mlp import Params
from uc_jax.training.steps import State, trained_part, widened

Status = Literal["ok", "epoch_limit", "diverged"]


class History(NamedTuple):
    """One entry an epoch, on the points that the rule watches: validation or training.

    Attributes:
        score: the rule's score.
        error: the share of errors.
        loss: the mean loss.
    """

    score: NDArray[np.float64]
    error: NDArray[np.float64]
    loss: NDArray[np.float64]


class TrainResult(NamedTuple):
    """The outcome of `train`.

    Attributes:
        params: the variables that the rule kept: the weights, and any running statistics.
        status: `ok` if the rule stopped the run; else `epoch_limit` or `diverged`.
        n_train: training used this many points, from the start of the data.
        epochs: the number of epochs run.
        best_epoch: the epoch of `params`, from 1; 0 if the first epoch diverged.
        history: each epoch's score, error and loss.
    """

    params: Params
    status: Status
    n_train: int
    epochs: int
    best_epoch: int
    history: History


class Snapshot(NamedTuple):
    """A run at the end of an epoch: all that it needs to go on.

    Attributes:
        state: the latest variables, and the optimizer's state.
        kept: the variables that the rule has kept. It sees each epoch's in the precision of these.
        kept_epoch: the epoch of `kept`.
        records: the fields of `History` for each epoch. A run's snapshots share this list.
        status: None until the run ends.
    """

    state: State
    kept: Params
    kept_epoch: int
    records: list[tuple[float, float, float]]
    status: Status | None = None

    @classmethod
    def initial(cls, optimizer: optax.GradientTransformation, params: Params) -> "Snapshot":
        wide = widened(params)
        return cls((wide, initial_state(optimizer, trained_part(wide))), params, 0, [])

    @property
    def epoch(self) -> int:
        return len(self.records)

    @property
    def kept_score(self) -> float:
        return self.records[self.kept_epoch - 1][0] if self.kept_epoch else math.inf

    def result(self, n_train: int) -> TrainResult:
        assert self.status, "the run has not ended"
        history = History(*np.array(self.records).T)
        return TrainResult(self.kept, self.status, n_train, self.epoch, self.kept_epoch, history)
