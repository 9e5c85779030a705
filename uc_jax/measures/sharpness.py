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
)
from uc_jax.measures.measure import Measure, NotApplicable, Value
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

Arrays = dict[str, Any]

_EFFORT = Effort(search=1, least=4, most=8, worst=True)
_STEPS, _STEP_POINTS, _COUNTED_POINTS = 10, 256, 2048


@differentiating()
def _sharpness(relative: bool, context: Context) -> Value:
    if not context.weights:
        raise NotApplicable("it has no weights")
    model, seed = context.classifier, seeds_of(context)[0]
    size = min(model.batch_size, _STEP_POINTS, context.n)
    goal, reach = degradation(context), 1.0
    if model.targets != "values":
        # The scale of the smoothed error. Only points with smaller margins need to change class.
        margins = context.margins if context.has_classes else context.logits
        reach = float(np.quantile(abs(margins), min(goal.before.mean() + 2 * RISE, 1))) or 1.0
    weights = dict(model.trained)
    zeros = jax.device_put({name: np.zeros(x.shape, np.float32) for name, x in weights.items()})
    ends = np.cumsum([x.size for x in weights.values()])

    def ascend(state: Any, alpha: float, length: float, points: Picked) -> Any:
        return model.run(_ascend, np.array([alpha, reach, length, relative], "f4"), state, points)

    def rise(alpha: float, draw: int) -> jax.Array:
        generator = np.random.default_rng([*seed, draw])
        start = np.split(generator.random(ends[-1], np.float32) / 2 - 0.25, ends[:-1])
        state: Any = {x: z.reshape(weights[x].shape) for x, z in zip(weights, start, strict=True)}
        state = state, zeros
        for step in range(_STEPS):
            state = ascend(state, alpha, 2 / (2 + step), some_points(context, generator, size))
        counted = some_points(context, generator, _COUNTED_POINTS)
        box = np.array([alpha, relative], "f4")
        return model.batched(size).run(_rise, box, state[0], counted, loss=goal.loss)

    _, slopes = ascend((zeros, zeros), 0, 0, some_points(context, np.random.default_rng(0), size))
    jax.tree.map(finite, jax.device_get(slopes))
    progress = functools.partial(context.progress, "sharpness: ascents at one α")
    return find_threshold(rise, goal, _EFFORT, "α", progress).inverse_square("α", "a box")


def _in_the_box(model: CheckedModel, alpha: Any, relative: Any, place: Arrays) -> Arrays:
    """The float32 weights at a place in the unit box."""
    wide = {name: x.astype(jnp.float32) for name, x in model.trained.items()}
    return jax.tree.map(
        lambda w, at: w + alpha * jnp.where(relative > 0, abs(w) + FLOOR, 1) * at, wide, place
    )


def _having(model: CheckedModel, weights: Arrays) -> CheckedModel:
    return model.replacing({x: w.astype(model.weights[x].dtype) for x, w in weights.items()})


def _ascend(
    model: CheckedModel, numbers: jax.Array, state: tuple[Arrays, Arrays], points: Picked
) -> tuple[Arrays, Arrays]:
    """A step along the signs of a smoothed error's gradient, from a place and a momentum."""
    (alpha, reach, length, relative), (place, momentum) = numbers, state
    x, y, _ = points.at(points.rows)

    def smoothed_error(weights: Arrays) -> jax.Array:
        moved = _having(model, weights)
        if model.targets == "values":
            return jnp.mean(smooth_losses(moved, x, y))
        if model.targets == "labels":
            return jnp.mean(jax.nn.sigmoid(-2 * label_margins(moved, x, y) / reach))
        own, rivals = own_and_rivals(moved, x, y)
        return jnp.mean(jax.nn.sigmoid(2 * (rivals.max(axis=1) - own) / reach))

    def pushed(before: jax.Array, slope: jax.Array) -> jax.Array:
        # Far outside the threshold the weights may overflow, which only shows that they are.
        return before / 2 + jnp.where(jnp.isfinite(slope) | (alpha == 0), slope, 0)

    gradient = jax.grad(smoothed_error)(_in_the_box(model, alpha, relative, place))
    momentum = jax.tree.map(pushed, momentum, gradient)
    place = jax.tree.map(
        lambda at, to: jnp.clip(at + length * jnp.sign(to), -1, 1), place, momentum
    )
    return place, momentum


def _rise(
    model: CheckedModel, box: jax.Array, place: Arrays, points: Picked, *, loss: Loss
) -> jax.Array:
    moved = _having(model, _in_the_box(model, box[0], box[1], place))
    return points.mean_rise(loss, moved.forward, model.batch_size)


SHARPNESS = tuple(
    Measure(
        name,
        functools.partial(_sharpness, relative),
        formula=rf"$1/\alpha^2$, where the worst change of each weight by at most ${side}$ "
        f"raises the training error by {RISE}. Ascents seek that change, and may fall short",
        cost=f"about 13 ascents of {_STEPS} gradients, each on {_STEP_POINTS} points",
        needs=DIFFERENTIABLE,
        source="after Keskar et al. 2017; Jiang et al. 2020",
    )
    for name, relative, side in [
        ("sharpness", False, r"\alpha"),
        ("sharpness_magnitude_aware", True, r"\alpha(\lvert w_j\rvert + 10^{-3})"),
    ]
)
