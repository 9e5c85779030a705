"""Finds the size of a random perturbation that raises the training error by a fixed amount."""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import paced
from uc_jax.losses import Loss, hamming, squared_error, zero_one
from uc_jax.measures.context import Context, once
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


class Degradation(NamedTuple):
    """What a perturbation must do. It does not depend on the loss that is certified.

    Attributes:
        loss: the loss that it raises.
        before: that of each training point, with no perturbation.
        rise: by how much the mean must rise.
        words: the same, for a note.
    """

    loss: Loss
    before: np.ndarray
    rise: float
    words: str


@once
def degradation(context: Context) -> Degradation:
    """A rise of the error by `RISE`, or for real targets a fall of R² by as much."""
    if context.has_classes:
        return Degradation(zero_one, context.errors, RISE, f"the error by {RISE}")
    context.require_paired_outputs()
    loss, rise, words = hamming, RISE, f"the Hamming loss by {RISE}"
    if context.classifier.targets == "values":
        if not (rise := RISE * context.y.var(axis=0).mean()):
            raise NotApplicable("the targets are all equal")
        # The cap only keeps an overflow finite.
        loss, words = (
            squared_error(1e15),
            f"the mean squared error by {RISE} of the targets' variance",
        )
    return Degradation(loss, loss.evaluate(context.logits, context.y), rise, words)


class Threshold(NamedTuple):
    """The `size`, the relative standard `error` of 1/size², and the `draws` behind them.

    `raised` is the `Degradation`'s words.
    """

    size: float
    error: float
    draws: int
    raised: str

    def inverse_square(self, symbol: str, what: str) -> Value:
        note = (
            f"± {self.error:.0%} (the standard error of {self.draws:,} draws); 1/{symbol}², "
            f"where {what} of {symbol} = {self.size:.3g} raises {self.raised}"
        )
        return Value(self.size**-2, note, uncertainty=self.error * self.size**-2)


def seed_of(key: jax.Array) -> list[int]:
    """Whole numbers that seed NumPy's generator from a key."""
    return np.asarray(jax.random.bits(key, (4,), jnp.uint32)).tolist()


def some_points(context: Context, generator: np.random.Generator, count: int) -> tuple[Any, ...]:
    """The inputs, targets and unperturbed losses of at most `count` random training points."""
    rows = np.sort(generator.choice(context.n, min(count, context.n), replace=False))
    return (
        context.inputs[rows],
        context.y[rows],
        degradation(context).before[rows].astype(np.float32),
    )


def find_threshold(
    rise: Callable[[float, int], jax.Array],
    goal: Degradation,
    effort: Effort,
    symbol: str,
    progress: Callable[[int, int], None],
) -> Threshold:
    """Brackets `goal.rise` between two sizes, and interpolates, drawing until it is precise.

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
    level = bisect.bisect(levels, goal.rise, key=lambda level: pooled(rises(level, effort.search)))
    level = min(max(level, 1), levels[-1])
    while 0 < level < len(levels):
        low, high = rises(level - 1, draws), rises(level, draws)
        if not pooled(low) <= goal.rise < pooled(high):
            level += 1 if pooled(low) <= goal.rise else -1
            continue
        gain, step = pooled(high) - pooled(low), _LOG_SIZES[1] - _LOG_SIZES[0]
        share = (goal.rise - pooled(low)) / gain
        # The delta method: the rise's standard error over its slope in ln size².
        error = np.std(low + share * (high - low), ddof=1) * 2 * step / gain
        error /= 1 if effort.worst else math.sqrt(draws)
        if error <= PRECISION or draws == effort.most:
            size = math.exp(_LOG_SIZES[level - 1] + share * step)
            return Threshold(size, error, draws, goal.words)
        draws = min(math.ceil(draws * min(1.2 * (error / PRECISION) ** 2, 4)), effort.most)
    raise NotApplicable(f"no {symbol} from 1e-6 to 1000 raises {goal.words}, and no more")
