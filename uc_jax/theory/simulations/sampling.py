"""Random streams and bounded memory for the simulations."""

from collections.abc import Callable

import numpy as np

_CHUNK_ENTRIES = 2**20


def stream(seed: int, name: str) -> np.random.Generator:
    """The generator of the simulation `name`, independent of the other simulations."""
    return np.random.default_rng([seed, *name.encode()])


def in_chunks(draw: Callable[[int], np.ndarray], trials: int, width: int) -> np.ndarray:
    """Calls `draw(count)` in chunks that total `trials`. A trial needs `width` array entries."""
    size = max(1, _CHUNK_ENTRIES // width)
    return np.concatenate([draw(min(size, trials - done)) for done in range(0, trials, size)])
