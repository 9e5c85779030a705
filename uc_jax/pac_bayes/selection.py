"""Picks the drawn network: the best of some bodies, then the best of the heads fitted to it.

The bound holds for all candidates at once, so the scores here may be rough.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import threadpool_limits

from uc_jax import theory
from uc_jax._jax import compile_ahead, float64, jit_by_jaxpr
from uc_jax.losses import Loss
from uc_jax.pac_bayes import correlated
from uc_jax.pac_bayes.betting import BettingBound, gains_of
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.draws import Candidates, Draw
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.head_fit import HeadFit
from uc_jax.pac_bayes.head_margins import affine
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import Head, RandomisedNetwork, Weights

# Candidates are scored on as many points as keep the head's inputs and outputs within these sizes.
_INPUT_ENTRIES, _OUTPUT_ENTRIES = 2**27, 2**22
# The most outputs of heads at once, and of all heads if scoring is to take less than its compiling.
_SCORED_ENTRIES, _FEW_OUTPUTS = 2**24, 2**25


class Selection:
    """The choice among a problem's candidates. Its programs start to compile at once.

    Args:
        problem: with the points as they are before any rotation.
        like: the candidates of any posterior, for their shapes and their number.
    """

    def __init__(self, problem: Problem, like: Candidates) -> None:
        standardised, network, head = problem.standardised(), problem.network, like.head
        points, loss, self._problem = standardised.points, standardised.loss, problem
        self._bodies, self._heads = like.counts(problem.settings.candidates)
        x, y = jax.device_put(points.x), np.asarray(points.y)
        rows = _batches_of_rows(len(y), network.batch_size, like)
        self._bound = self._head_bound = BettingBound.of(problem, rows.ravel())
        brief = network.is_brief(self._bodies * rows.size)
        run = jit_by_jaxpr(functools.partial(_run_body, network, loss, bool(head)), brief=brief)
        self._run, self._x = lambda weights: run(weights, x, y, rows), x
        # The head of a linear model takes the points themselves, and needs no copy of them.
        is_whole = x.dtype == np.float32 and rows.size >= len(y)
        self._is_linear = bool(head and network.is_first(head) and is_whole)
        inputs, targets = x, y
        if self._bodies > 1 or not self._is_linear:
            _, features = compile_ahead(run, problem.initial, x, y, rows)
        if self._is_linear:
            self._head_bound = BettingBound.of(problem)
        else:
            inputs, targets = features, y[rows.ravel()]
        if head:
            self._fit = HeadFit(inputs, targets, like.head_shape, like.rank, self._head_bound)
            self._prepare_scoring(loss, inputs, targets, like)

    def _prepare_scoring(self, loss: Loss, x: Any, y: np.ndarray, like: Candidates) -> None:
        inputs, outputs = shape = like.head_shape
        most = _SCORED_ENTRIES // (max(len(y), inputs) * outputs)
        self._parts = _in_batches(np.arange(self._heads), most)
        if self._head_bound:
            # Head 0 leads each batch, so that all are scored at the same bets.
            self._parts = np.pad(self._parts, [(0, 0), (1, 0)])
        brief = self._heads * len(y) * outputs < _FEW_OUTPUTS
        self._score = jit_by_jaxpr(functools.partial(_score_heads, loss), brief=brief)
        self._targets = jax.device_put((y, self._head_bound))

        def shapes(dtype: type) -> tuple[Any, ...]:
            sizes = shape, (inputs, like.rank), 2 * (like.rank * outputs,), (inputs,)
            types: list[Any] = [jax.ShapeDtypeStruct(size, dtype) for size in sizes]
            *posterior, std = types
            return Gaussian(posterior[0], std), CorrelatedGaussian(*posterior)

        noise = jax.ShapeDtypeStruct((self._parts.shape[1], *shape), np.float32)
        compile_ahead(self._score, *shapes(np.float32), x, *self._targets, np.float32(0), noise)
        with float64():
            compile_ahead(correlated.draw, shapes(np.float64)[1], np.zeros((1, *shape)))

    def __call__(
        self, candidates: Candidates, charges: float, progress: StageProgress
    ) -> tuple[Draw, float]:
        """The candidate with the least bound, given the nats of all its `charges`, and its score.

        The score is that bound up to a constant, so it ranks the draws of several architectures.
        """
        head, bound, bodies = candidates.head, self._bound, self._bodies
        n = self._problem.findings.bound.units
        constant = 1 if bound else 2 * math.sqrt(n) / self._problem.settings.delta
        overhead = charges + math.log(bodies * self._heads * constant)

        body, first = 0, int(candidates.has_random_features)
        if bodies > 1 or not head:
            losses, ratios = [], np.zeros(bodies - first)
            for index in range(first, bodies):
                values, ratios[index - first] = candidates.body(index)
                losses.append(self._run(candidates.weights(values))[0])
                progress("drawing networks", index + 1, bodies)
            head_nats = np.sum(head.joined(values) ** 2) / 2 if head else 0
            nats, found = ratios + head_nats + overhead, np.stack(jax.device_get(losses), 1)
            if bound:
                limits = jit_by_jaxpr(_betting_limits, brief=True)(bound, found, np.float32(nats))
                body, least = _least(np.asarray(limits))
            else:
                body, least = _least_kl_bound(found.mean(axis=0), nats, n)
            body += first
        if not head:
            return Draw(body, 0, None), least
        kept = [body, 0] if candidates.has_random_features else [body]
        scored = (self._with_head(candidates, head, x, n, overhead, progress) for x in kept)
        return min(scored, key=lambda found: found[1])

    def _with_head(
        self,
        candidates: Candidates,
        head: Head,
        body: int,
        n: int,
        overhead: float,
        progress: StageProgress,
    ) -> tuple[Draw, float]:
        """Fits a head to this body's outputs, and picks the best of the heads drawn from it."""
        values, ratio = candidates.body(body)
        x = self._x if self._is_linear else self._run(candidates.weights(values))[1]
        mean, std = map(head.joined, candidates.prior)
        prior, start = Gaussian(mean, std[:, 0]), candidates.diagonal_head(head, x)
        # LAPACK's threads would spin against XLA's.
        with threadpool_limits(1):
            fitted, width = self._fit(x, prior, start, n, overhead := overhead + ratio, progress)

        # It is kept in units of the trained prior, and scored in its own.
        arrays = (np.float32(z).astype(float) for z in (fitted.mean * width, fitted.factor / width))
        posterior = fitted._replace(**dict(zip(("mean", "factor"), arrays, strict=True)))
        prior = prior._replace(std=width * prior.std)
        given = *jax.device_put(jax.tree.map(np.float32, (prior, fitted))), x, *self._targets
        noise = candidates.head_noise(posterior, body)
        nats = np.float32(overhead + candidates.head_charge(width))
        # Each batch's noise is made while the device scores the one before.
        scored = [self._score(*given, nats, np.float32(noise(part))) for part in self._parts]
        scores, ratios = np.hstack(jax.device_get(scored)).astype(float)
        best, least = (
            _least(scores) if self._bound else _least_kl_bound(scores, ratios + overhead, n)
        )
        return Draw(body, int(self._parts.flat[best]), posterior), least


def _betting_limits(bound: BettingBound, losses: jax.Array, nats: jax.Array) -> jax.Array:
    """Ranks candidates by their (rows, candidates) losses, at the bets that suit the first."""
    gains = gains_of(bound.loss, losses)
    return bound.limits(bound.best_bets(gains[:, :1], nats[0])[0], gains, nats)


def _least(scores: np.ndarray) -> tuple[int, float]:
    scores = np.nan_to_num(scores, nan=math.inf)
    return int(scores.argmin()), float(scores.min())


def _least_kl_bound(losses: np.ndarray, nats: np.ndarray, n: int) -> tuple[int, float]:
    bounds = theory.kl_inverse(np.clip(losses, 0, 1), np.maximum(nats, 0) / n)
    return int(np.lexsort([losses, bounds])[0]), float(bounds.min())


def _batches_of_rows(points: int, size: int, candidates: Candidates) -> np.ndarray:
    inputs, outputs = candidates.head_shape
    most = min(_INPUT_ENTRIES // inputs, _OUTPUT_ENTRIES // outputs) if candidates.head else points
    return _in_batches(np.sort(np.random.default_rng(0).permutation(points)[:most]), size)


def _in_batches(indices: np.ndarray, most: int) -> np.ndarray:
    """The fewest equal rows of at most this length. The last is filled with the first indices."""
    count = -(-len(indices) // max(most, 1))
    return np.resize(np.int32(indices), (count, -(-len(indices) // count)))


def _run_body(
    network: RandomisedNetwork,
    loss: Loss,
    has_head: bool,
    weights: Weights,
    x: Any,
    y: Any,
    rows: Any,
) -> tuple[jax.Array, Any]:
    """The losses of these weights on the batches of `rows`, and what any head takes there."""

    def on_batch(rows: jax.Array) -> tuple[jax.Array, Any]:
        outputs, inputs = network.outputs_and_head_inputs(weights, x[rows])
        return loss(outputs, y[rows]), jnp.nan_to_num(
            inputs.astype("float32")
        ) if has_head else None

    losses, inputs = jax.lax.map(on_batch, rows)
    return losses.ravel(), inputs.reshape(rows.size, -1) if has_head else None


def _score_heads(
    loss: Loss,
    prior: Gaussian,
    posterior: CorrelatedGaussian,
    x: Any,
    y: Any,
    bound: BettingBound | None,
    overhead: Any,
    noise: Any,
) -> jax.Array:
    """Two rows for the heads with this noise: their `bound` or else their error, and ln(dQ/dP)."""
    heads, ratios = correlated.draw(posterior, noise)
    weights = prior.mean[None] + prior.std[None, :, None] * heads
    outputs = affine(x, weights.mT.reshape(-1, len(prior.mean))).reshape(len(x), len(heads), -1)
    losses = jax.vmap(loss, (1, None))(outputs, y).astype("float32")
    scores = _betting_limits(bound, losses.T, ratios + overhead) if bound else losses.mean(axis=1)
    return jnp.stack([scores, ratios])
