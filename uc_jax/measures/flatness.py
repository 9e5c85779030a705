"""PAC-Bayes flatness: how much Gaussian noise the weights tolerate, after Jiang et al. (2020)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import float64, jit_by_jaxpr, unfused
from uc_jax.losses import Loss
from uc_jax.measures.context import Context
from uc_jax.measures.folded_noise import Folding, folding_of, has_folds, noisy_graph
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.parameters import JIANG
from uc_jax.measures.thresholds import (
    FLOOR,
    PRECISION,
    RISE,
    Effort,
    Picked,
    Threshold,
    degradation,
    find_threshold,
    seeds_of,
    some_points,
)
from uc_jax.networks.function import CheckedModel

# The noise varies more between draws than between points, so a draw gets few of them.
_POINTS = 256
_EFFORT = Effort(search=4, least=32, most=4096)


def noise_scale(context: Context, *, relative: bool, folded: bool = False) -> Threshold:
    """The σ at which noise causes the `degradation`, such as an error that is higher by `RISE`.

    A weight's deviation is σ, or with `relative`, sqrt(σ²w² + FLOOR²). With `folded`, that holds
    for the weights with BatchNorm folded in.
    """
    return context.cached(_noise_scale, relative, folded and has_folds(context))


def _noise_scale(context: Context, relative: bool, folds: bool) -> Threshold:
    (_, seed, key), goal = seeds_of(context), degradation(context)
    folding = context.cached(folding_of) if folds else None

    @jit_by_jaxpr
    def rise_on_graph(draw: int, sigma: float, points: Picked) -> jax.Array:
        deviation = functools.partial(_deviation, sigma, relative)
        graph = noisy_graph(jax.random.fold_in(key, draw), context.graph, deviation)
        return points.mean_rise(goal.loss, lambda x: graph.logits(graph.prepared(x)), _POINTS)

    def rise(sigma: float, draw: int) -> jax.Array:
        points = some_points(context, np.random.default_rng([*seed, draw]), _POINTS)
        if folds and not folding:
            with float64():
                return rise_on_graph(draw, sigma, points)
        arguments = key, draw, np.float32(sigma), relative, folding, points
        return context.classifier.run(_rise, *arguments, loss=goal.loss)

    progress = functools.partial(context.progress, "flatness: draws at one σ")
    return find_threshold(rise, goal, _EFFORT, "σ", progress)


def _deviation(sigma: Any, relative: Any, weights: Any) -> jax.Array:
    return jnp.where(relative, jnp.hypot(sigma * weights, FLOOR), sigma)


def _rise(
    model: CheckedModel,
    key: jax.Array,
    draw: int,
    sigma: jax.Array,
    relative: jax.Array,
    folding: Folding | None,
    points: Picked,
    *,
    loss: Loss,
) -> jax.Array:
    """How much one draw of the noise raises the mean loss of `some_points`."""
    weights, noisy = dict(sorted(model.trained.items())), {}
    # One generator for all arrays, since each one more is compiled anew.
    ends = np.cumsum([0, *(array.size for array in weights.values())])
    noise = unfused(lambda: jax.random.normal(jax.random.fold_in(key, draw), [ends[-1]], "f4"))
    for start, (name, array) in zip(ends, weights.items(), strict=False):
        exact = array.astype(jnp.float32)
        size, step = folding[name] if folding else (exact, 1)
        own = noise[start : start + array.size].reshape(array.shape)
        noisy[name] = (exact + step * _deviation(sigma, relative, size) * own).astype(array.dtype)
    return points.mean_rise(loss, model.replacing(noisy).forward, model.batch_size)


def _flatness(relative: bool, context: Context) -> Value:
    return noise_scale(context, relative=relative).inverse_square("σ", "noise")


COST = (
    f"passes of {_POINTS} points, until the standard error is {PRECISION:.0%} or there are "
    f"{_EFFORT.most} draws"
)
FLATNESS = tuple(
    Measure(
        name,
        functools.partial(_flatness, relative),
        formula=rf"$1/\sigma^2$, where Gaussian noise of deviation ${deviation}$ on each weight "
        f"raises the training error by {RISE}",
        cost=COST,
        source=JIANG,
    )
    for name, relative, deviation in [
        ("flatness", False, r"\sigma"),
        ("flatness_magnitude_aware", True, r"\sqrt{\sigma^2 w_j^2 + 10^{-6}}"),
    ]
)
