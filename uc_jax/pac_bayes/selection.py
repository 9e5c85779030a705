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
) -> Draw:
    """The candidate with the least bound, given the nats of all its `charges`."""
    network, head, points, loss = problem.network, candidates.head, problem.points, problem.loss
    n = len(problem.findings.bound.samples()[-1])
    bodies, heads = candidates.counts(settings.candidates)
    overhead = charges + math.log(bodies * heads * 2 * math.sqrt(n) / settings.delta)
    x, y = jax.device_put(points.x), np.asarray(points.y)
    rows = _batches_of_rows(len(y), network.batch_size, candidates)
    run = jit_by_jaxpr(functools.partial(_run_body, network, loss, bool(head)))

    body, (values, ratio) = 0, candidates.body(0)
    if bodies > 1:
        losses, ratios = [], np.zeros(bodies)
        for index in range(bodies):
            values, ratios[index] = candidates.body(index)
            losses.append(run(candidates.weights(values), x, y, rows)[0])
            progress("drawing networks", index + 1, bodies)
        head_nats = np.sum(head.joined(values) ** 2) / 2 if head else 0
        body = _least_bound(np.array(losses) / loss.upper, ratios + head_nats + overhead, n)
        values, ratio = candidates.body(body)
    if not head:
        return Draw(body, 0, None)

    # The head of a linear model takes the points themselves, and needs no copy of them.
    if not (network.is_first(head) and x.dtype == np.float32 and rows.size >= len(y)):
        x, y = run(candidates.weights(values), x, y, rows)[1], y[rows.ravel()]
    prior = Gaussian(head.joined(candidates.prior.mean), head.joined(candidates.prior.std)[:, 0])
    start = candidates.diagonal_head(head, x)
    # LAPACK's threads would spin against XLA's.
    with threadpool_limits(1):
        posterior = fit_head(x, y, prior, start, n, overhead + ratio, progress)

    score = jit_by_jaxpr(functools.partial(_score_heads, loss))
    given = *jax.device_put(jax.tree.map(np.float32, (prior, posterior))), x, jax.device_put(y)
    most = _OUTPUT_ENTRIES // (max(len(y), len(prior.mean)) * prior.mean.shape[1])
    noise = candidates.head_noise(posterior, body)
    # Each batch's noise is made while the device scores the one before.
    scored = [
        score(*given, np.float32(noise(part))) for part in _in_batches(np.arange(heads), most)
    ]
    losses, ratios = np.hstack(jax.device_get(scored))[:, :heads].astype(float)
    return Draw(body, _least_bound(losses / loss.upper, ratios + ratio + overhead, n), posterior)


def _least_bound(losses: np.ndarray, nats: np.ndarray, n: int) -> int:
    bounds = theory.kl_inverse(np.clip(losses, 0, 1), np.maximum(nats, 0) / n)
    return int(np.lexsort([losses, bounds])[0])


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
    """The mean loss of these weights on the batches of `rows`, and what any head takes there."""

    def on_batch(rows: jax.Array) -> tuple[jax.Array, Any]:
        outputs, inputs = network.outputs_and_head_inputs(weights, x[rows])
        return loss(outputs, y[rows]), jnp.nan_to_num(
            inputs.astype("float32")
        ) if has_head else None

    losses, inputs = jax.lax.map(on_batch, rows)
    return losses.mean(), inputs.reshape(rows.size, -1) if has_head else None


def _score_heads(
    loss: Loss, prior: Gaussian, posterior: CorrelatedGaussian, x: Any, y: Any, noise: Any
) -> jax.Array:
    """The mean loss and ln(dQ/dP) of the heads with this noise, as two rows."""
    heads, ratios = correlated.draw(posterior, noise)
    weights = prior.mean[None] + prior.std[None, :, None] * heads
    outputs = affine(x, weights.mT.reshape(-1, len(prior.mean))).reshape(len(x), len(heads), -1)
    return jnp.stack([jax.vmap(loss, (1, None))(outputs, y).mean(axis=1).astype("float32"), ratios])
