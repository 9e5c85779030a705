"""Fits the last layer's posterior to fixed inputs, against the bound that will be certified.

Each margin is Gaussian, so the chance of an error is a smooth function of the *scores*: the
margins' means over their standard deviations. A round moves the precision by a damped
natural-gradient step, and the mean by preconditioned conjugate gradients. All of it is in float32,
and none of it needs to be exact, since the bound holds for any posterior.

For another loss than the 0-1 loss, the outputs themselves stand for the margins, and `smoothing`
gives the derivatives. They stay independent, in a basis that parts a softmax's contrasts from the
logits' sum.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from uc_jax import theory
from uc_jax._jax import compile_ahead, jit, jit_by_jaxpr
from uc_jax.pac_bayes import betting, head_margins, scales, smoothing
from uc_jax.pac_bayes.betting import BettingBound
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.head_margins import Features, Tiles
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.objective import log_normal_cdf, next_slope_ratio

_MAX_ROUNDS, _MEAN_STEPS, _DAMPING = 20, 6, 0.5
# The fit ends when a round moves the bound by less than this, relative to the mean gain.
_SETTLED = 1e-4
# About the slope of a scale's charge in its logarithm. A smaller gain does not move the prior.
_SCALE_NATS = 3
# Most points are far from most rivals. A score beyond the first limit adds no curvature, and one
# beyond the second has its standard deviation updated only once in so many rounds.
_FLAT, _FAR, _FAR_EVERY = 4, 6, 5
# With fewer margins than this, the fit takes less time than its compiling.
_FEW_MARGINS = 2**15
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
    bound: BettingBound | None
    # For a loss that is smoothed by draws: the targets, the kernel's prior deviation, and the rows
    # of an orthogonal basis of the outputs.
    y: Any = None
    unit: Any = None
    basis: Any = None


class _Tangent(NamedTuple):
    """The bound near some scores. It rises with the KL plus n * `ratio` * `risk`.

    Attributes:
        risk: a function of the scores.
        ratio: a function of its last value, the risk and the mean.
        curvature: from the scores and the slopes in them, the second derivatives, and positive ones
            that size a Newton step.
    """

    risk: Callable[[jax.Array], jax.Array]
    ratio: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    curvature: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class _Iterate(NamedTuple):
    """The posterior's `mean` and `precision`, then each margin's `std` and `curvature` under it."""

    mean: Any
    precision: Any
    std: Any
    curvature: Any


class HeadFit:
    """The fit of a layer to inputs of one shape. Its programs start to compile at once.

    Args:
        x: the shape and type of the layer's inputs, which are float32.
        y: each point's target.
        shape: that of the layer's matrix: (inputs, outputs).
        rank: the number of axes that get a full covariance.
        bound: on these points. None is the kl bound on the 0-1 loss.
    """

    def __init__(
        self, x: Any, y: np.ndarray, shape: tuple[int, ...], rank: int, bound: BettingBound | None
    ) -> None:
        (inputs, outputs), one = shape, np.float32(1)
        labels, classes, smoothed = y, max(outputs, 2), list[Any]()
        if bound and not bound.counts_errors:
            has_logits = bound.loss.targets == "classes"
            basis = linalg.helmert(outputs, full=True) if has_logits else np.eye(outputs)
            labels, classes = np.zeros(len(y), np.int32), outputs + 1
            smoothed = [y, one, np.float32(basis)]
        is_label = labels[:, None] == np.arange(classes)
        self._tiles = head_margins.tiler(labels, classes, rank)
        self._round = jit_by_jaxpr(_round, brief=is_label.size < _FEW_MARGINS)

        sizes = [
            (inputs,),
            (rank, inputs),
            (outputs, inputs),
            2 * (outputs * rank,),
            is_label.shape,
        ]
        std, axes, mean, precision, margins = (jax.ShapeDtypeStruct(z, "float32") for z in sizes)
        features = compile_ahead(head_margins.features_of, x, std, axes)
        self._like = _Objective(x, is_label, features, axes, mean, one, one, bound, *smoothed)
        state, tiles = _Iterate(mean, precision, margins, margins), self._tiles(False)
        compile_ahead(self._round, self._like, state, tiles, tiles, one)

    def __call__(
        self,
        x: Any,
        prior: Gaussian,
        start: CorrelatedGaussian,
        n: int,
        overhead: float,
        progress: StageProgress,
    ) -> tuple[CorrelatedGaussian, float]:
        """The posterior with the least estimated bound, on the axes of `start`.

        Args:
            x: the layer's inputs.
            prior: over the layer's matrix. Its `std` is a vector, with an entry for each row.
            start: the posterior to start from, whose `factor` is diagonal.
            n: the number of points that the bound is for.
            overhead: the bound's nats besides this posterior's KL and `bound`'s own overhead.
            progress: is told of each round.

        Returns:
            The posterior, and the multiple of the prior's deviations that it was fitted under,
            which is its unit. That is 1, unless a smoothed loss has a full covariance in every
            direction.
        """
        bound, smoothed, axes = self._like.bound, self._like.y is not None, np.float32(start.axes.T)
        std = np.float32(np.clip(prior.std / prior.std[0], 1e-30, 1e30))
        objective = self._like._replace(
            x=x,
            features=head_margins.features_of(x, std, axes),
            axes=axes,
            prior_mean=np.float32(prior.mean.T / prior.std),
            n=np.float32(n),
            overhead=np.float32(overhead),
            unit=np.float32(prior.std[0]) if smoothed else None,
        )
        objective, zeros = jax.device_put(objective), np.zeros(objective.is_label.shape, "float32")
        precision = np.diag(np.float32(np.diagonal(start.factor) ** 2))
        state = _Iterate(np.float32(start.mean.T), precision, zeros + 1, zeros)
        width, is_full, distance = 1.0, np.size(axes, 0) == len(start.mean), zeros + np.inf
        best, least, last = (state.mean, start.factor, width), math.inf, math.inf
        for done in range(_MAX_ROUNDS):
            near = distance < _FLAT, distance < _FAR if done % _FAR_EVERY else True
            damping = np.float32(_DAMPING * (done > 0))
            state, factor, figures = self._round(objective, state, *map(self._tiles, near), damping)
            loss, kl, distance, limit, evidence = jax.device_get(figures)
            if not math.isfinite(loss + kl):
                break
            if bound:
                settled = _SETTLED * (bound.loss.upper - limit)
            else:
                limit = float(
                    theory.kl_inverse(min(float(loss), 1), max(float(kl) + overhead, 0) / n)
                )
                settled = _SETTLED * (limit < 0.99)
            word, unit = "loss" if smoothed else "error", bound.unit if bound else 1
            stage = f"last layer: {word} {unit * float(loss):.3f}, bound {unit * float(limit):.3f}"
            progress(stage, done + 1, _MAX_ROUNDS)
            if limit <= least:
                best, least = (state.mean, factor, width), limit
            if smoothed and is_full and done and (change := _widening(*evidence)) != 1:
                width *= change
                objective, state = _widened(objective, state, np.float32(change))
            elif abs(last - limit) < settled:
                break
            last = limit
        # The factor is stored in float32.
        mean, factor = (np.asarray(array, np.float32) for array in best[:2])
        return CorrelatedGaussian(mean.T.copy(), start.axes, factor), best[2]


def _widening(squared_mean: float, determined: float) -> float:
    """MacKay's step in the prior's deviation, on its grid.

    At the best one, the mean's squared length is the number of directions that the points
    determine. The diagonal posterior pays for each weight that it narrows, so its prior is too
    narrow for correlated inputs.
    """
    if abs(squared_mean - determined) < _SCALE_NATS or min(squared_mean, determined) <= 0:
        return 1.0
    powers = round(math.log(squared_mean / determined) / 2 / scales.LOG_RATIO)
    return math.exp(min(max(powers, -4), 4) * scales.LOG_RATIO)


def _widened(objective: _Objective, state: _Iterate, change: Any) -> tuple[_Objective, _Iterate]:
    """The same mean and curvature, under a prior that is so many times as wide."""
    unit, prior_mean, state = _rescaled(objective.unit, objective.prior_mean, state, change)
    return objective._replace(unit=unit, prior_mean=prior_mean), state


@jit()
def _rescaled(
    unit: Any, prior_mean: Any, state: _Iterate, change: Any
) -> tuple[Any, Any, _Iterate]:
    identity = jnp.eye(len(state.precision), dtype="float32")
    precision = identity + change**2 * (state.precision - identity)
    state = _Iterate(state.mean / change, precision, state.std, state.curvature * change**2)
    return unit * change, prior_mean / change, state


@jax.default_matmul_precision("highest")
def _round(
    objective: _Objective, state: _Iterate, curved: Tiles, updated: Tiles, damping: Any
) -> tuple[_Iterate, jax.Array, tuple[Any, ...]]:
    """The next iterate, its Cholesky factor, and figures for the host."""
    x, is_label, features, axes, prior_mean, n, overhead, bound, _, _, basis = objective
    identity = jnp.eye(len(state.precision), dtype="float32")
    hessian = head_margins.hessian(features, curved, state.curvature, len(state.mean))
    hessian = hessian if basis is None else _turned(hessian, basis.T)
    precision = _toward(state.precision, identity + hessian, damping)
    factor = _cholesky(precision)
    covariance = jax.scipy.linalg.cho_solve((factor, True), identity).T
    in_basis = covariance if basis is None else _turned(covariance, basis)
    std = head_margins.updated_stds(state.std, features, updated, in_basis)
    covariance_kl = jnp.sum((jnp.diagonal(covariance) - 1) / 2 + jnp.log(jnp.diagonal(factor)))

    def scores_of(u: jax.Array) -> jax.Array:
        return (
            head_margins.margins_of(features, x, is_label, u if basis is None else basis @ u) / std
        )

    def times_covariance(u: jax.Array) -> jax.Array:
        leading = (u @ axes.T).ravel()
        return u + (covariance @ leading - leading).reshape(len(u), -1) @ axes

    # A label never loses to itself.
    scores = jnp.where(is_label, 100, scores_of(prior_mean + state.mean))
    other_nats = covariance_kl + overhead
    if bound:
        nats = jnp.sum(state.mean**2) / 2 + other_nats
        tangent, _, _ = _betting_tangent(objective, bound, scores, std, nats)
    else:
        tangent = _kl_tangent(n, other_nats)
    found = _fit_mean(state.mean, scores, scores_of, times_covariance, n, tangent)
    loss, kl, limit = found.risk, jnp.sum(found.mean**2) / 2 + covariance_kl, None
    if bound:
        _, loss, limit = _betting_tangent(objective, bound, found.scores, std, kl + overhead)
    # Only an error's curvature is known to vanish far from a score of 0.
    distance = abs(found.scores) if basis is None else jnp.zeros_like(scores)
    evidence = (jnp.sum(found.mean**2), jnp.sum(1 - jnp.diagonal(covariance))) if bound else None
    figures = loss, kl, distance, limit, evidence
    return _Iterate(found.mean, precision, std, found.curvature / std**2), factor, figures


def _kl_tangent(n: jax.Array, overhead: jax.Array) -> _Tangent:
    def ratio(last: jax.Array, error: jax.Array, mean: jax.Array) -> jax.Array:
        budget = (jnp.sum(mean**2) / 2 + overhead) / n
        return jax.lax.fori_loop(0, 5, lambda _, x: next_slope_ratio(x, error, budget), last)

    return _Tangent(lambda scores: _errors(scores).mean(), ratio, _error_curvature)


def _betting_tangent(
    objective: _Objective, bound: BettingBound, scores: jax.Array, std: jax.Array, nats: jax.Array
) -> tuple[_Tangent, jax.Array, jax.Array]:
    """The tangent at the best bets for these scores, with the mean loss and the bound there."""
    # Every round takes the same noise, so that the fit settles.
    key, shape = jax.random.key(0), (len(scores), scores.shape[1] - 1)
    pairs, units, n = smoothing.pairs_for(shape), bound.units, objective.n
    if bound.counts_errors:
        gains = smoothing.successes(key, log_normal_cdf(scores).sum(axis=1), pairs)
        bets, limit = bound.best_bets(gains, nats)
        weights = bound.error_nats(bets, units, gains) / n
        risk, curvature = lambda scores: jnp.sum(weights * _errors(scores)), _error_curvature
    else:
        noise = smoothing.mirrored_noise(key, shape, pairs)
        sizes = -std[:, 1:] * (objective.unit / objective.features.gain)
        one = jnp.ones(shape, "float32")

        def gains_at(scores: jax.Array) -> jax.Array:
            outputs = sizes[:, None] * smoothing.drawn(scores[:, 1:], one, noise)
            return betting.gains_at(bound.loss, outputs @ objective.basis, objective.y)

        gains = gains_at(scores)
        bets, limit = bound.best_bets(gains, nats)

        def risk(scores: jax.Array, spread: jax.Array = one) -> jax.Array:
            values = bound.row_nats(bets, units, gains, gains_at(scores))
            return smoothing.smoothed(values, scores[:, 1:], spread, noise).sum() / n

        def curvature(scores: jax.Array, slopes: jax.Array) -> tuple[jax.Array, jax.Array]:
            # By the heat equation, it is the slope in the standard deviation.
            second = jnp.pad(n * jax.grad(risk, 1)(scores, one), [(0, 0), (1, 0)])
            return second, jnp.maximum(second, slopes**2)

    loss = bound.loss.upper - bets.gain.mean()
    return _Tangent(risk, lambda last, *_: last, curvature), loss, limit


def _turned(matrix: jax.Array, basis: jax.Array) -> jax.Array:
    """A matrix over outputs and axes, for the outputs `basis @ outputs`."""
    blocks = matrix.reshape(2 * (len(basis), len(matrix) // len(basis)))
    return jnp.einsum("ab,bicj,dc->aidj", basis, blocks, basis).reshape(matrix.shape)


class _Search(NamedTuple):
    """A state of `_fit_mean`. `curvature` is the objective's second derivative in each score."""

    mean: jax.Array
    scores: jax.Array
    curvature: jax.Array
    risk: jax.Array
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
    tangent: _Tangent,
) -> _Search:
    """Lowers the bound by Polak and Ribière's conjugate gradients, at a fixed covariance.

    `scores_of` is linear, so the line search needs no pass over the inputs.
    """

    def step(_: int, last: _Search) -> _Search:
        risk, slopes = jax.value_and_grad(tangent.risk)(last.scores)
        ratio = tangent.ratio(last.slope_ratio, risk, last.mean)
        slopes *= n * ratio
        curvature, positive = tangent.curvature(last.scores, slopes)
        gradient = last.mean + jax.linear_transpose(scores_of, mean)(slopes)[0]
        natural = precondition(gradient)
        momentum = jnp.maximum(
            jnp.sum(natural * (gradient - last.gradient)) / last.gradient_norm, 0
        )
        direction = momentum * last.direction - natural
        change, length = scores_of(direction), jnp.sum(direction**2)
        second = length + jnp.sum(positive * change**2) + 1e-30
        sizes = _STEP_SIZES * -jnp.sum(gradient * direction) / second
        risks = jax.lax.map(lambda size: tangent.risk(last.scores + size * change), sizes)
        kls = sizes * jnp.sum(last.mean * direction) + sizes**2 * length / 2
        best = jnp.argmin(kls + n * ratio * risks)
        moved = last.mean + sizes[best] * direction, last.scores + sizes[best] * change
        norm = jnp.sum(natural * gradient) + 1e-30
        return _Search(*moved, curvature, risks[best], ratio, direction, gradient, norm)

    one, zero = jnp.float32(1), jnp.zeros_like(mean)
    first = _Search(mean, scores, scores, one, one, zero, zero, one)
    return jax.lax.fori_loop(0, _MEAN_STEPS, step, first)


def _errors(scores: jax.Array) -> jax.Array:
    """Each point's chance that some margin is negative, as if they were independent."""
    return -jnp.expm1(log_normal_cdf(scores).sum(axis=1))


def _error_curvature(scores: jax.Array, slopes: jax.Array) -> tuple[jax.Array, jax.Array]:
    # At a score of 0 the curvature vanishes, and a true Newton step would be far too long.
    return -slopes * scores, -slopes * jnp.maximum(abs(scores), 1)


def _cholesky(symmetric: jax.Array) -> jax.Array:
    # LAPACK goes by columns, so it is the transpose that needs no copy.
    return jax.lax.linalg.cholesky(symmetric.T, symmetrize_input=False)


def _toward(precision: jax.Array, target: jax.Array, damping: jax.Array) -> jax.Array:
    """A step toward the `target`, which is halved until it about doubles a variance at most."""

    def is_too_long(size: jax.Array) -> jax.Array:
        factor = _cholesky(0.55 * precision + size * (target - precision))
        return (size > 1e-6) & jnp.isnan(factor[-1, -1])

    size = jax.lax.while_loop(is_too_long, lambda size: size / 2, damping)
    return precision + size * (target - precision)
