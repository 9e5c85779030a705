"""Finds the size of a random perturbation that raises the training error by a fixed amount."""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import paced
from uc_jax.measures.context import Context
from uc_jax.measures.measure import NotApplicable, Value

RISE = 0.1
# What keeps a magnitude-aware perturbation of a tiny weight from vanishing.
FLOOR = 1e-3
# The relative standard error of 1/size² at which drawing stops.
PRECISION = 0.05
_LOG_SIZES = np.linspace(math.log(1e-6), math.log(1e3), 121)


class Effort(NamedTuple):
    """The draws at each size: during the bisection `search`, and the `least` and `most` after it.

    With `worst`, a size's rise is the largest of its draws', and its error is their deviation.
    """

    search: int
    least: int
    most: int
    worst: bool = False


class Threshold(NamedTuple):
    """The `size`, the relative standard `error` of 1/size², and the `draws` behind them."""

    size: float
    error: float
    draws: int

    def inverse_square(self, symbol: str, what: str) -> Value:
        note = (
            f"± {self.error:.0%} (the standard error of {self.draws:,} draws); 1/{symbol}², "
            f"where {what} of {symbol} = {self.size:.3g} raises the error by {RISE}"
        )
        return Value(self.size**-2, note, uncertainty=self.error * self.size**-2)


def seed_of(key: jax.Array) -> list[int]:
    """Whole numbers that seed NumPy's generator from a key."""
    return np.asarray(jax.random.bits(key, (4,), jnp.uint32)).tolist()


def some_points(context: Context, generator: np.random.Generator, count: int) -> tuple[Any, ...]:
    """The inputs, class indices and losses of at most `count` random training points."""
    rows = np.sort(generator.choice(context.n, min(count, context.n), replace=False))
    return context.inputs[rows], context.y[rows], context.losses[rows].astype(np.float32)


def find_threshold(
    rise: Callable[[float, int], jax.Array],
    effort: Effort,
    symbol: str,
    progress: Callable[[int, int], None],
) -> Threshold:
    """Brackets `RISE` between two sizes, and interpolates, with more draws until it is precise.

    `rise(size, draw)` is the rise in the error, on the device. Each draw serves every size that is
    tried.
    """
    known: dict[int, list[jax.Array]] = {}

    def rises(level: int, draws: int) -> np.ndarray:
        found = known.setdefault(level, [])
        for result in paced(rise(math.exp(_LOG_SIZES[level]), i) for i in range(len(found), draws)):
            progress(len(found), draws)
            found.append(result)
        return np.array(jax.device_get(found[:draws]), float)

    levels, draws = range(len(_LOG_SIZES)), effort.least
    pooled: Any = np.max if effort.worst else np.mean
    level = bisect.bisect(levels, RISE, key=lambda level: pooled(rises(level, effort.search)))
    level = min(max(level, 1), levels[-1])
    while 0 < level < len(levels):
        low, high = rises(level - 1, draws), rises(level, draws)
        if not pooled(low) <= RISE < pooled(high):
            level += 1 if pooled(low) <= RISE else -1
            continue
        gain, step = pooled(high) - pooled(low), _LOG_SIZES[1] - _LOG_SIZES[0]
        share = (RISE - pooled(low)) / gain
        # The delta method: the rise's standard error over its slope in ln size².
        error = np.std(low + share * (high - low), ddof=1) * 2 * step / gain
        error /= 1 if effort.worst else math.sqrt(draws)
        if error <= PRECISION or draws == effort.most:
            return Threshold(math.exp(_LOG_SIZES[level - 1] + share * step), error, draws)
        draws = min(math.ceil(draws * min(1.2 * (error / PRECISION) ** 2, 4)), effort.most)
    raise NotApplicable(f"no {symbol} from 1e-6 to 1000 raises the error by just {RISE}")
