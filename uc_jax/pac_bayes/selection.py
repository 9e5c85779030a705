"""Picks the drawn network: the best of some bodies, then the best of the heads fitted to it.

The bound holds for all candidates at once, so the scores here may be rough.
"""

import math
from typing import Any

import jax
import numpy as np

from uc_jax import theory
from uc_jax._jax import jit
from uc_jax.data import Dataset
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.draws import Draw, Law
from uc_jax.pac_bayes.head_training import MAX_ROUNDS, fit_head
from uc_jax.pac_bayes.leads import Task
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.predictor import fixed_network, indices_of
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import Head, RandomisedNetwork, Weights
from uc_jax.pac_bayes.settings import Settings

# The head is fitted on as many points as keep its inputs, and its logits, within these sizes.
_FEATURE_ENTRIES, _LOGIT_ENTRIES = 2**27, 2**22
# Float32 can square and sum features up to this.
_LARGEST = 1e12


def pick(
    problem: Problem, law: Law, settings: Settings, charges: float, progress: StageProgress
) -> Draw:
    """The candidate with the least bound, given the nats of all its `charges`."""
    network, points = problem.network, problem.bound_points()
    n, (bodies, heads) = len(problem.overlap.bound.samples()[-1]), law.counts(settings.candidates)
    overhead = charges + math.log(bodies * heads * 2 * math.sqrt(n) / settings.delta)
    errors, ratios = np.zeros((2, bodies))
    for index in range(bodies * (bodies > 1)):
        values, ratios[index] = law.body(index)
        labels = indices_of(fixed_network(network, law.weights(values)), points.x)
        errors[index] = np.mean(labels != points.y)
        progress("drawing networks", index + 1, bodies)
    values, _ = law.body(0)
    head_nats = np.sum(law.head.joined(values) ** 2) / 2 if law.head else 0
    body = _best(errors, ratios + head_nats + overhead, n)
    if not law.head:
        return Draw(body, 0, None)

    values, ratio = law.body(body)
    task, least = _task(network, law, law.head, law.weights(values), points), math.inf
    for done, fit in enumerate(fit_head(task, law.start_of(law.head), n, overhead + ratio), 1):
        if fit.bound <= least:
            posterior, least = fit.posterior, fit.bound
        progress(f"last layer: error {fit.error:.3f}, bound {fit.bound:.3f}", done, MAX_ROUNDS)
    # It is stored in float32.
    posterior = posterior._replace(factor=posterior.factor.astype(np.float32).astype(float))
    errors, ratios = _score_heads(law, posterior, body, heads, task)
    return Draw(body, _best(errors, ratios + ratio + overhead, n), posterior)


def _best(errors: np.ndarray, nats: np.ndarray, n: int) -> int:
    bounds = theory.kl_inverse(np.clip(errors, 0, 1), np.maximum(nats, 0) / n)
    return int(np.lexsort([errors, bounds])[0])


def _task(
    network: RandomisedNetwork, law: Law, head: Head, weights: Weights, points: Dataset
) -> Task:
    inputs, outputs = law.head_shape
    most = min(_FEATURE_ENTRIES // inputs, _LOGIT_ENTRIES // outputs)
    rows = np.arange(len(points.y))
    if len(rows) > most:
        rows = np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
    mean, std = head.joined(law.prior.mean), head.joined(law.prior.std)[:, 0]
    features, offset = np.empty((len(rows), inputs), np.float32), np.empty((len(rows), outputs))
    size, unit = fixed_network(network, {}).batch_size, 0.0
    weights = jax.device_put(weights)
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        found = np.asarray(_head_inputs(network, weights, points.x[np.resize(part, size)]), "f8")
        found = np.pad(found[: len(part)], [(0, 0), (0, bool(head.bias))], constant_values=1)
        # The labels do not depend on the logits' unit, so it is one that suits float32.
        unit = unit or float(np.median(np.linalg.norm(found * std, axis=1))) or float(std.max())
        for array, own in (features, found * std), (offset, found @ mean):
            array[start : start + size] = np.clip(np.nan_to_num(own / unit), -_LARGEST, _LARGEST)
    every = np.arange(len(rows))
    return Task(features, offset, every, points.y[rows], np.full(len(rows), 1 / len(rows)))


def _score_heads(
    law: Law, posterior: CorrelatedGaussian, body: int, count: int, task: Task
) -> tuple[np.ndarray, np.ndarray]:
    """Each head's error on the task, and its ln(dQ/dP)."""
    errors, ratios = np.empty((2, count))
    size = max(_LOGIT_ENTRIES // max(task.offset.size, posterior.mean.size), 1)
    for start in range(0, count, size):
        part = slice(start, start + size)
        heads = law.heads(posterior, body, range(count)[part])
        logits = np.tensordot(task.features, np.float32(heads), (1, 1)) + task.offset[:, None]
        labels = logits.argmax(axis=2) if logits.shape[2] > 1 else logits[..., 0] > 0
        errors[part] = task.weights @ (labels[task.rows] != task.y[:, None])
        ratios[part] = posterior.log_ratio(heads)
    return errors, ratios


@jit("network")
def _head_inputs(network: RandomisedNetwork, weights: Weights, x: Any) -> jax.Array:
    return network.head_inputs(weights, x)
