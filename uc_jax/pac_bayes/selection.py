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
from uc_jax._jax import jit_by_jaxpr
from uc_jax.losses import Loss
from uc_jax.pac_bayes import correlated
from uc_jax.pac_bayes.betting import BettingBound, gains_of
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.draws import Candidates, Draw
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.head_fit import fit_head
from uc_jax.pac_bayes.head_margins import affine
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.settings import Settings

# Candidates are scored on as many points as keep the head's inputs and outputs within these sizes.
_INPUT_ENTRIES, _OUTPUT_ENTRIES = 2**27, 2**22


def select_draw(
    problem: Problem,
    candidates: Candidates,
    settings: Settings,
    charges: float,
    progress: StageProgress,
) -> tuple[Draw, float]:
    """The candidate with the least bound, given the nats of all its `charges`, and its score.

    The score is that bound up to a constant, so it ranks the draws of several architectures.
    """
    standardised = problem.standardised()
    network, head = problem.network, candidates.head
    points, loss = standardised.points, standardised.loss
    n = problem.findings.bound.units
    bodies, heads = candidates.counts(settings.candidates)
    x, y = jax.device_put(points.x), np.asarray(points.y)
    rows = _batches_of_rows(len(y), network.batch_size, candidates)
    bound = BettingBound.of(problem, rows.ravel())
    constant = 1 if bound else 2 * math.sqrt(n) / settings.delta
    overhead = charges + math.log(bodies * heads * constant)
    run = jit_by_jaxpr(functools.partial(_run_body, network, loss, bool(head)))

    body, first = 0, int(candidates.has_random_features)
    if bodies > 1 or not head:
        losses, ratios = [], np.zeros(bodies - first)
        for index in range(first, bodies):
            values, ratios[index - first] = candidates.body(index)
            losses.append(run(candidates.weights(values), x, y, rows)[0])
            progress("drawing networks", index + 1, bodies)
        head_nats = np.sum(head.joined(values) ** 2) / 2 if head else 0
        nats = ratios + head_nats + overhead
        if bound:
            limits = jit_by_jaxpr(_betting_limits)(bound, jnp.stack(losses, 1), np.float32(nats))
            body, least = _least(np.asarray(limits))
        else:
            body, least = _least_kl_bound(np.mean(jax.device_get(losses), axis=1), nats, n)
        body += first
    if not head:
        return Draw(body, 0, None), least

    # The head of a linear model takes the points themselves, and needs no copy of them.
    if is_linear := network.is_first(head) and x.dtype == np.float32 and rows.size >= len(y):
        bound = BettingBound.of(problem)

    def with_head(body: int) -> tuple[Draw, float]:
        values, ratio = candidates.body(body)
        inputs, targets = x, y
        if not is_linear:
            inputs, targets = run(candidates.weights(values), x, y, rows)[1], y[rows.ravel()]
        given = loss, bound, n, overhead + ratio
        return _select_head(candidates, body, heads, inputs, targets, *given, progress)

    kept = [body, 0] if candidates.has_random_features else [body]
    return min(map(with_head, kept), key=lambda scored: scored[1])


def _select_head(
    candidates: Candidates,
    body: int,
    heads: int,
    x: Any,
    y: np.ndarray,
    loss: Loss,
    bound: BettingBound | None,
    n: int,
    overhead: float,
    progress: StageProgress,
) -> tuple[Draw, float]:
    """Fits a head to a body's outputs `x`, and picks the best of so many `heads` drawn from it."""
    head = candidates.head
    assert head
    prior = Gaussian(head.joined(candidates.prior.mean), head.joined(candidates.prior.std)[:, 0])
    start = candidates.diagonal_head(head, x)
    # LAPACK's threads would spin against XLA's.
    with threadpool_limits(1):
        fitted, width = fit_head(x, y, prior, start, n, overhead, progress, bound)

    # It is kept in units of the trained prior, and scored in its own.
    arrays = (np.float32(x).astype(float) for x in (fitted.mean * width, fitted.factor / width))
    posterior = fitted._replace(**dict(zip(("mean", "factor"), arrays, strict=True)))
    prior = prior._replace(std=width * prior.std)

    score = jit_by_jaxpr(functools.partial(_score_heads, loss))
    given = *jax.device_put(jax.tree.map(np.float32, (prior, fitted))), x, jax.device_put(y)
    most = _OUTPUT_ENTRIES // (max(len(y), len(prior.mean)) * prior.mean.shape[1])
    noise = candidates.head_noise(posterior, body)
    parts = _in_batches(np.arange(heads), most)
    if bound:
        # Head 0 leads each batch, so that all are scored at the same bets.
        given, parts = (*given, jax.device_put(bound)), np.pad(parts, [(0, 0), (1, 0)])
    else:
        given = *given, None
    # Each batch's noise is made while the device scores the one before.
    nats = np.float32(overhead + candidates.head_charge(width))
    scored = [score(*given, nats, np.float32(noise(part))) for part in parts]
    scores, ratios = np.hstack(jax.device_get(scored)).astype(float)
    best, least = _least(scores) if bound else _least_kl_bound(scores, ratios + overhead, n)
    return Draw(body, int(parts.flat[best]), posterior), least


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
