"""Training, and the rules that stop it."""

from uc_jax.training.evaluation import Evaluation, evaluate
from uc_jax.training.loop import train, train_epoch, uses_blocked_form
from uc_jax.training.snapshots import History, TrainResult
from uc_jax.training.stopping import (
    Decision,
    EpochStopping,
    LossStopping,
    MarginStopping,
    Progress,
    StoppingRule,
    ValidationStopping,
)

__all__ = [
    "Decision",
    "EpochStopping",
    "Evaluation",
    "History",
    "LossStopping",
    "MarginStopping",
    "Progress",
    "StoppingRule",
    "TrainResult",
    "ValidationStopping",
    "evaluate",
    "train",
    "train_epoch",
    "uses_blocked_form",
]
