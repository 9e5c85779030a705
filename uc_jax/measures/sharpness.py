"""Worst-case sharpness: the box around the weights whose worst point raises the error by 0.1."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax.losses import Loss
from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    DIFFERENTIABLE,
    differentiating,
    finite,
    label_margins,
    own_and_rivals,
    smooth_losses,
    weight_vector,
    with_vector,
)
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.thresholds import (
    FLOOR,
    RISE,
    Effort,
    Picked,
    degradation,
    find_threshold,
    seeds_of,
    some_points,
)
from uc_jax.networks.function import CheckedModel

_EFFORT = Effort(search=1, least=4, most=8, worst=True)
_STEPS, _STEP_POINTS, _COUNTED_POINTS = 10, 256, 2048


@differentiating()
def _sharpness(relative: bool, context: Context) -> Value:
    model, vector, seed = context.classifier, weight_vector(context), seeds_of(context)[0]
    size = min(model.batch_size, _STEP_POINTS, context.n)
    goal, reach = degradation(context), 1.0
    if model.targets != "values":
        # The scale of the smoothed error. Only points with smaller margins need to change class.
        margins = context.margins if context.has_classes else context.logits
        reach = float(np.quantile(abs(margins), min(goal.before.mean() + 2 * RISE, 1))) or 1.0
    zeros = jax.device_put(np.zeros(len(vector), np.float32))

    def ascend(state: Any, alpha: float, length: float, points: Picked) -> Any:
        numbers = np.array([alpha, reach, length, relative], np.float32)
        return model.run(_ascend, vector, numbers, state, points)

    def rise(alpha: float, draw: int) -> jax.Array:
        generator = np.random.default_rng([*seed, draw])
        state: Any = generator.random(len(vector), np.float32) / 2 - 0.25, zeros
        for step in range(_STEPS):
            moved, state = ascend(
                state, alpha, 2 / (2 + step), some_points(context, generator, size)
            )
        counted = some_points(context, generator, _COUNTED_POINTS)
        return model.batched(size).run(_rise, moved, counted, loss=goal.loss)

    finite(ascend((zeros, zeros), 0, 0, some_points(context, np.random.default_rng(0), size))[1])
    progress = functools.partial(context.progress, "sharpness: ascents at one α")
    return find_threshold(rise, goal, _EFFORT, "α", progress).inverse_square("α", "a box")


def _ascend(
    model: CheckedModel,
    vector: jax.Array,
    numbers: jax.Array,
    state: tuple[jax.Array, jax.Array],
    points: Picked,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """A step along the signs of a smoothed error's gradient. The state is in the unit box."""
    (alpha, reach, length, relative), (place, momentum) = numbers, state
    (x, y, _), sides = points.at(points.rows), jnp.where(relative > 0, abs(vector) + FLOOR, 1)

    def smoothed_error(w: jax.Array) -> jax.Array:
        moved = with_vector(model, w)
        if model.targets == "values":
            return jnp.mean(smooth_losses(moved, x, y))
        if model.targets == "labels":
            return jnp.mean(jax.nn.sigmoid(-2 * label_margins(moved, x, y) / reach))
        own, rivals = own_and_rivals(moved, x, y)
        return jnp.mean(jax.nn.sigmoid(2 * (rivals.max(axis=1) - own) / reach))

    # Far outside the threshold the weights may overflow, which only shows that they are.
    gradient = jax.grad(smoothed_error)(vector + alpha * sides * place)
    gradient = jnp.where(alpha > 0, jnp.nan_to_num(gradient, nan=0, posinf=0, neginf=0), gradient)
    momentum = momentum / 2 + gradient
    place = jnp.clip(place + length * jnp.sign(momentum), -1, 1)
    return vector + alpha * sides * place, (place, momentum)


def _rise(model: CheckedModel, vector: jax.Array, points: Picked, *, loss: Loss) -> jax.Array:
    return points.mean_rise(loss, with_vector(model, vector).forward, model.batch_size)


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
