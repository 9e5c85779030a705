"""Former names, for callers that have not moved yet."""

from uc_jax.training.checks import checked_data

__all__ = ["CHUNK", "checked_data"]
CHUNK = 2048
