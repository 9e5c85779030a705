"""Losses with an upper limit, which are what a certificate bounds."""

from uc_jax.losses.built_in import (
    absolute_error,
    balanced,
    brier,
    hamming,
    log_loss,
    next_token,
    squared_error,
    top_k,
    zero_one,
)
from uc_jax.losses.loss import Loss
from uc_jax.losses.means import baseline_of as baseline_of
from uc_jax.losses.means import mean_loss as mean_loss
from uc_jax.losses.naming import LossOptions as LossOptions
from uc_jax.losses.naming import describe as describe
from uc_jax.losses.naming import named as named
from uc_jax.losses.naming import needs_cap as needs_cap
from uc_jax.losses.naming import rebuild as rebuild
from uc_jax.losses.targets import declared_targets as declared_targets
from uc_jax.losses.targets import default_cap as default_cap
from uc_jax.losses.targets import for_model as for_model
from uc_jax.losses.targets import kind_of_targets as kind_of_targets

__all__ = [
    "Loss",
    "absolute_error",
    "balanced",
    "brier",
    "hamming",
    "log_loss",
    "next_token",
    "squared_error",
    "top_k",
    "zero_one",
]
