"""Worst-case sharpness: the box around the weights whose worst point raises the error by 0.1."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax.data.inputs import batches
from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    DIFFERENTIABLE,
    Function,
    differentiating,
    finite,
    landscape,
)
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.sample import margins_of
from uc_jax.measures.thresholds import FLOOR, RISE, Effort, find_threshold, seed_of

_EFFORT = Effort(search=1, least=4, most=8, worst=True)
_STEPS, _STEP_POINTS, _COUNTED_POINTS = 10, 256, 2048


@differentiating()
def _sharpness(relative: bool, context: Context) -> Value:
    at, x, y, wrong = landscape(context), context.inputs, context.y, ~(context.margins > 0)
    seed, size = seed_of(context.key), min(context.classifier.batch_size, _STEP_POINTS, len(y))
    # The points that must turn have margins up to this, so the ascent need heed no larger ones.
    reach = np.quantile(abs(context.margins), min(wrong.mean() + 2 * RISE, 1)) or 1.0
    shape = abs(np.asarray(at.vector)) + FLOOR if relative else np.ones(len(at.vector))
    sides = jnp.asarray(shape, jnp.float32)

    zeros = np.zeros(len(sides), np.float32)
    finite(
        at.run(_ascend, sides, np.array([0, reach, 0], "f4"), (zeros, zeros), x[:size], y[:size])[1]
    )

    def rise(alpha: float, draw: int) -> float:
        generator = np.random.default_rng([*seed, draw])

        def some(count: int) -> np.ndarray:
            return np.sort(generator.choice(len(y), min(count, len(y)), replace=False))

        state: Any = generator.random(len(sides), np.float32) / 2 - 0.25, zeros
        for step in range(_STEPS):
            rows, numbers = some(size), np.array([alpha, reach, 2 / (2 + step)], "f4")
            moved, state = at.run(_ascend, sides, numbers, state, x[rows], y[rows])
        rows = some(_COUNTED_POINTS)
        logits = [
            np.asarray(at._replace(vector=moved).run(_logits, part))
            for part in batches("x", x[np.resize(rows, -(-len(rows) // size) * size)], size)
        ]
        margins = margins_of(np.concatenate(logits)[: len(rows)], y[rows])
        return float(np.mean(~(margins > 0)) - wrong[rows].mean())

    progress = functools.partial(context.progress, "sharpness: ascents at one α")
    return find_threshold(rise, _EFFORT, "α", progress).inverse_square("α", "a box")


def _ascend(
    function: Function,
    vector: jax.Array,
    arrays: list[jax.Array],
    sides: jax.Array,
    numbers: np.ndarray,
    state: tuple[jax.Array, jax.Array],
    x: np.ndarray,
    y: np.ndarray,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """A step along the signs of a smoothed error's gradient. The state is in the unit box."""
    (alpha, reach, length), (place, momentum) = numbers, state

    def smoothed_error(w: jax.Array) -> jax.Array:
        logits = function.logits(w, arrays, x)
        own = jax.nn.one_hot(y, logits.shape[1], dtype=bool)
        rival = jnp.max(logits, axis=1, where=~own, initial=-jnp.inf)
        return jnp.mean(jax.nn.sigmoid(2 * (rival - jnp.sum(logits, axis=1, where=own)) / reach))

    # Far outside the threshold the weights may overflow, which only shows that they are.
    gradient = jax.grad(smoothed_error)(vector + alpha * sides * place)
    momentum = momentum / 2 + jnp.where(
        alpha > 0, jnp.nan_to_num(gradient, False, 0, 0, 0), gradient
    )
    place = jnp.clip(place + length * jnp.sign(momentum), -1, 1)
    return vector + alpha * sides * place, (place, momentum)


def _logits(
    function: Function, vector: jax.Array, arrays: list[jax.Array], x: np.ndarray
) -> jax.Array:
    return function.logits(vector, arrays, x)


SHARPNESS = tuple(
    Measure(
        name,
        functools.partial(_sharpness, relative),
        formula=rf"$1/\alpha^2$, where the worst change of each weight by at most ${side}$ "
        f"raises the training error by {RISE}. Ascents seek that change, and may fall short",
        cost=f"about 15 ascents of {_STEPS} gradients, each on {_STEP_POINTS} points",
        needs=DIFFERENTIABLE,
        source="after Keskar et al. 2017; Jiang et al. 2020",
    )
    for name, relative, side in [
        ("sharpness", False, r"\alpha"),
        ("sharpness_magnitude_aware", True, r"\alpha(\lvert w_j\rvert + 10^{-3})"),
    ]
)
