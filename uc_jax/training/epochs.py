"""A former name, for callers that have not moved yet."""

from typing import Any

import numpy as np

from uc_jax.training.batches import order_and_key


def epoch_order(key: Any, epoch: int, points: int) -> np.ndarray:
    return np.asarray(order_and_key(key, epoch, points, points, True)[0])
