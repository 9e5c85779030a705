"""A former name, for callers that have not moved yet."""

from uc_jax.training.batches import tick_rows


def trained_rows(batch_size: int) -> int:
    return tick_rows(batch_size)
