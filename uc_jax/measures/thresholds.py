"""Finds the size of a random perturbation that raises the training error by a fixed amount."""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit, paced
from uc_jax.losses import Loss, hamming, squared_error, zero_one
from uc_jax.measures.context import Context, once
from uc_jax.measures.measure import NotApplicable, Value
from uc_jax.networks.function import batch_entries, filled

RISE = 0.1
# What keeps a magnitude-aware perturbation of a tiny weight from vanishing.
FLOOR = 1e-3
# The relative standard error of 1/size² at which drawing stops.
PRECISION = 0.05
_LEAST_POOL = 2048
_LOG_SIZES = np.linspace(math.log(1e-6), math.log(1e3), 121)
_LOG_STEP = _LOG_SIZES[1] - _LOG_SIZES[0]
_GUESSES, _LEAP = 6, 16


class Effort(NamedTuple):
    """The draws at each size: during the `search`, and the `least` and `most` after it.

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


@once
def seeds_of(context: Context) -> tuple[list[int], list[int], jax.Array]:
    """From the context's key: a seed for NumPy, and a second seed with a key apart from it."""
    first, second, key = _seeds(context.key)
    return np.asarray(first).tolist(), np.asarray(second).tolist(), key


def generator_of(context: Context) -> np.random.Generator:
    return np.random.default_rng(seeds_of(context)[0])


@jit(brief=True)
def _seeds(key: jax.Array) -> tuple[jax.Array, ...]:
    left, right = jax.random.split(key)
    return *(jax.random.bits(x, (4,), jnp.uint32) for x in (key, left)), right


class Picked(NamedTuple):
    """Some training points: the first `count` of these `rows` of a `pool`.

    The pool has the inputs, the targets and the unperturbed losses.
    """

    pool: tuple[Any, Any, Any]
    rows: Any
    count: Any

    def at(self, rows: Any) -> list[jax.Array]:
        return [jnp.asarray(x).at[rows].get(mode="promise_in_bounds") for x in self.pool]

    def mean_rise(self, loss: Loss, outputs: Callable[[Any], Any], batch_size: int) -> jax.Array:
        """How much higher their mean loss is under a perturbed function, `outputs`."""
        size = min(batch_size, len(self.rows))

        def add(number: Any, total: jax.Array) -> jax.Array:
            places = jnp.int32(number) * size + jnp.arange(size, dtype="int32")
            x, y, before = self.at(self.rows[jnp.minimum(places, self.count - 1)])
            rises = loss(outputs(x), y).astype(before.dtype) - before
            return total + rises.sum(where=places < self.count)

        batches = 1 if size == len(self.rows) else (self.count + size - 1) // size
        return jax.lax.fori_loop(0, batches, add, jnp.float32(0)) / self.count.astype("float32")


def some_points(context: Context, generator: np.random.Generator, most: int) -> Picked:
    """At most so many random training points. A small sample stays on the device."""
    count = np.int32(min(most, context.n))
    rows = np.sort(generator.choice(context.n, count, replace=False))
    if placed := context.cached(_placed_pool):
        return Picked(placed, np.resize(rows, most).astype(np.int32), count)
    return Picked(_pool(context, rows), np.arange(count, dtype=np.int32), count)


def _pool(context: Context, rows: np.ndarray) -> tuple[Any, Any, Any]:
    before = degradation(context).before[rows].astype(np.float32)
    return context.inputs[rows], context.y[rows], before


def _placed_pool(context: Context) -> tuple[Any, Any, Any] | None:
    """All the points, filled up to a length that many sample sizes share, if that is small."""
    length = max(1 << (context.n - 1).bit_length(), _LEAST_POOL)
    if length * math.prod(context.inputs.shape[1:]) > batch_entries():
        return None
    return jax.device_put(tuple(filled(x, length) for x in _pool(context, np.arange(context.n))))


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

    def rises(draws: int, *levels: int) -> np.ndarray:
        for level in levels:
            found, size = known.setdefault(level, []), math.exp(_LOG_SIZES[level])
            for result in paced(rise(size, draw) for draw in range(len(found), draws)):
                progress(len(found), draws)
                found.append(result)
        return np.array(jax.device_get([known[level][:draws] for level in levels]), float)

    pooled: Any = np.max if effort.worst else np.mean
    level = _crossing(lambda level: pooled(rises(effort.search, level)) / goal.rise)
    level, draws = min(max(level, 1), len(_LOG_SIZES) - 1), effort.least
    while 0 < level < len(_LOG_SIZES):
        low, high = rises(draws, level - 1, level)
        if not pooled(low) <= goal.rise < pooled(high):
            level += 1 if pooled(low) <= goal.rise else -1
            continue
        gain = pooled(high) - pooled(low)
        share = (goal.rise - pooled(low)) / gain
        # The delta method: the rise's standard error over its slope in ln size².
        error = np.std(low + share * (high - low), ddof=1) * 2 * _LOG_STEP / gain
        error /= 1 if effort.worst else math.sqrt(draws)
        if error <= PRECISION or draws == effort.most:
            size = math.exp(_LOG_SIZES[level - 1] + share * _LOG_STEP)
            return Threshold(size, error, draws, goal.words)
        draws = min(math.ceil(draws * min(1.2 * (error / PRECISION) ** 2, 4)), effort.most)
    raise NotApplicable(f"no {symbol} from 1e-6 to 1000 raises {goal.words}, and no more")


def _crossing(ratio_at: Callable[[int], float]) -> int:
    """The first level at which the rise exceeds its goal, given their ratio at any level.

    Near the goal a rise grows about as the size squared, which guesses the level in fewer tries
    than a bisection. That takes over if the guesses fail.
    """
    low, high = 0, len(_LOG_SIZES)
    level = high // 2
    for _ in range(_GUESSES):
        is_below = (ratio := ratio_at(level)) <= 1
        low, high = (level + 1, high) if is_below else (low, level)
        if low == high:
            break
        # A rise near zero, or an error near chance, shows only which way to go.
        levels = abs(math.log(ratio)) / (2 * _LOG_STEP) if 0.05 < ratio < 7 else _LEAP
        level += max(round(levels), 1) * (1 if is_below else -1)
        level = level if low <= level < high else (low + high) // 2
    return bisect.bisect(range(len(_LOG_SIZES)), 1.0, low, high, key=ratio_at)
