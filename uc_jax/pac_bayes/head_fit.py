"""Fits the last layer's posterior to fixed inputs, against the PAC-Bayes-kl bound on its error.

Each margin is Gaussian, so the chance of an error is a smooth function of the *scores*: the
margins' means over their standard deviations. A round moves the precision by a damped
natural-gradient step, and the mean by preconditioned conjugate gradients. All of it is in float32,
and none of it needs to be exact, since the bound holds for any posterior.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import theory
from uc_jax._jax import jit
from uc_jax.pac_bayes import head_margins
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.head_margins import Features, Tiles
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.objective import log_normal_cdf, next_slope_ratio

_MAX_ROUNDS, _MEAN_STEPS, _DAMPING = 20, 6, 0.5
# The fit ends when a round moves the bound by less than this.
_SETTLED = 1e-4
# Most points are far from most rivals. A score beyond the first limit adds no curvature, and one
# beyond the second has its standard deviation updated only once in so many rounds.
_FLAT, _FAR, _FAR_EVERY = 4, 6, 5
# The multiples of a Newton step that the line search tries.
_STEP_SIZES = np.array([0, 0.1, 0.5, 1, 2, 4], np.float32)


class _Objective(NamedTuple):
    """What stays fixed. Matrices are (outputs, inputs), in units of the prior's deviation."""

    x: Any
    is_label: Any
    features: Features
    axes: Any
    prior_mean: Any
    n: Any
    overhead: Any


class _Iterate(NamedTuple):
    """The posterior's `mean` and `precision`, then each margin's `std` and `curvature` under it."""

    mean: Any
    precision: Any
    std: Any
    curvature: Any


def fit_head(
    x: Any,
    y: np.ndarray,
    prior: Gaussian,
    start: CorrelatedGaussian,
    n: int,
    overhead: float,
    progress: StageProgress,
) -> CorrelatedGaussian:
    """The posterior with the least estimated bound, on the axes of `start`.

    Args:
        x: the layer's inputs, in float32.
        y: each point's class.
        prior: over the layer's matrix. Its `std` is a vector, with an entry for each row.
        start: the posterior to start from, whose `factor` is diagonal.
        n: the number of points that the bound is for.
        overhead: the bound's nats besides this posterior's KL.
        progress: is told of each round.
    """
    classes, axes = max(start.mean.shape[1], 2), start.axes.T.astype(np.float32)
    is_label, zeros = y[:, None] == np.arange(classes), np.zeros((len(y), classes), np.float32)
    std = np.float32(np.clip(prior.std / prior.std[0], 1e-30, 1e30))
    features = head_margins.features_of(x, std, axes)
    numbers = map(np.float32, (prior.mean.T / prior.std, n, overhead))
    objective = jax.device_put(_Objective(x, is_label, features, axes, *numbers))
    state = _Iterate(np.float32(start.mean.T), np.float32(start.factor) ** 2, zeros + 1, zeros)
    tiles_of, distance = head_margins.tiler(y, classes, len(axes)), zeros + np.inf
    best, least, last = (state.mean, start.factor), math.inf, math.inf
    for done in range(_MAX_ROUNDS):
        tiles = tiles_of(distance < _FLAT), tiles_of(distance < _FAR if done % _FAR_EVERY else True)
        state, factor, figures = _round(objective, state, *tiles, np.float32(_DAMPING * (done > 0)))
        error, kl, distance = jax.device_get(figures)
        if not math.isfinite(error + kl):
            break
        bound = float(theory.kl_inverse(min(float(error), 1), max(float(kl) + overhead, 0) / n))
        progress(f"last layer: error {error:.3f}, bound {bound:.3f}", done + 1, _MAX_ROUNDS)
        if bound <= least:
            best, least = (state.mean, factor), bound
        if abs(last - bound) < _SETTLED and bound < 0.99:
            break
        last = bound
    # The factor is stored in float32.
    mean, factor = (np.asarray(array, np.float32).astype(float) for array in best)
    return CorrelatedGaussian(mean.T.copy(), start.axes, factor)


@jit()
@jax.default_matmul_precision("highest")
def _round(
    objective: _Objective, state: _Iterate, curved: Tiles, updated: Tiles, damping: Any
) -> tuple[_Iterate, jax.Array, tuple[jax.Array, ...]]:
    """The next iterate, its Cholesky factor, and its error, KL and sizes of the scores."""
    x, is_label, features, axes, prior_mean, n, overhead = objective
    identity = jnp.eye(len(state.precision), dtype="float32")
    hessian = head_margins.hessian(features, curved, state.curvature, len(state.mean))
    precision = _toward(state.precision, identity + hessian, damping)
    factor = jax.lax.linalg.cholesky(precision, symmetrize_input=False)
    covariance = jax.scipy.linalg.cho_solve((factor, True), identity)
    std = head_margins.updated_stds(state.std, features, updated, covariance)
    covariance_kl = jnp.sum((jnp.diagonal(covariance) - 1) / 2 + jnp.log(jnp.diagonal(factor)))

    def scores_of(u: jax.Array) -> jax.Array:
        return head_margins.margins_of(features, x, is_label, u) / std

    def times_covariance(u: jax.Array) -> jax.Array:
        leading = (u @ axes.T).ravel()
        return u + (covariance @ leading - leading).reshape(len(u), -1) @ axes

    # A label never loses to itself.
    scores = jnp.where(is_label, 100, scores_of(prior_mean + state.mean))
    found = _fit_mean(state.mean, scores, scores_of, times_covariance, n, covariance_kl + overhead)
    figures = found.error, jnp.sum(found.mean**2) / 2 + covariance_kl, abs(found.scores)
    return _Iterate(found.mean, precision, std, found.curvature / std**2), factor, figures


class _Search(NamedTuple):
    """A state of `_fit_mean`. `curvature` is the objective's second derivative in each score."""

    mean: jax.Array
    scores: jax.Array
    curvature: jax.Array
    error: jax.Array
    slope_ratio: jax.Array
    direction: jax.Array
    gradient: jax.Array
    gradient_norm: jax.Array


def _fit_mean(
    mean: jax.Array,
    scores: jax.Array,
    scores_of: Callable[[jax.Array], jax.Array],
    precondition: Callable[[jax.Array], jax.Array],
    n: jax.Array,
    overhead: jax.Array,
) -> _Search:
    """Lowers the bound by Polak and Ribière's conjugate gradients, at a fixed covariance.

    `scores_of` is linear, so the line search needs no pass over the inputs.
    """

    def step(_: int, last: _Search) -> _Search:
        error, slopes = jax.value_and_grad(_error)(last.scores)
        budget = (jnp.sum(last.mean**2) / 2 + overhead) / n
        ratio = jax.lax.fori_loop(
            0, 5, lambda _, ratio: next_slope_ratio(ratio, error, budget), last.slope_ratio
        )
        # The objective is the mean's KL, plus n * ratio * error.
        slopes *= n * ratio
        curvature = -slopes * last.scores
        gradient = last.mean + jax.linear_transpose(scores_of, mean)(slopes)[0]
        natural = precondition(gradient)
        momentum = jnp.maximum(
            jnp.sum(natural * (gradient - last.gradient)) / last.gradient_norm, 0
        )
        direction = momentum * last.direction - natural
        change, length = scores_of(direction), jnp.sum(direction**2)
        # At a score of 0 the curvature vanishes, and a true Newton step would be far too long.
        second = length + jnp.sum(-slopes * jnp.maximum(abs(last.scores), 1) * change**2) + 1e-30
        sizes = _STEP_SIZES * -jnp.sum(gradient * direction) / second
        errors = jax.lax.map(lambda size: _error(last.scores + size * change), sizes)
        kls = sizes * jnp.sum(last.mean * direction) + sizes**2 * length / 2
        best = jnp.argmin(kls + n * ratio * errors)
        moved = last.mean + sizes[best] * direction, last.scores + sizes[best] * change
        norm = jnp.sum(natural * gradient) + 1e-30
        return _Search(*moved, curvature, errors[best], ratio, direction, gradient, norm)

    one, zero = jnp.float32(1), jnp.zeros_like(mean)
    first = _Search(mean, scores, scores, one, one, zero, zero, one)
    return jax.lax.fori_loop(0, _MEAN_STEPS, step, first)


def _error(scores: jax.Array) -> jax.Array:
    """The mean chance that some margin of a point is negative, as if they were independent."""
    return -jnp.expm1(log_normal_cdf(scores).sum(axis=1)).mean()


def _toward(precision: jax.Array, target: jax.Array, damping: jax.Array) -> jax.Array:
    """A step toward the `target`, which is halved until it about doubles a variance at most."""

    def is_too_long(size: jax.Array) -> jax.Array:
        limit = 0.55 * precision + size * (target - precision)
        factor = jax.lax.linalg.cholesky(limit, symmetrize_input=False)
        return (size > 1e-6) & jnp.isnan(factor[-1, -1])

    size = jax.lax.while_loop(is_too_long, lambda size: size / 2, damping)
    return precision + size * (target - precision)
