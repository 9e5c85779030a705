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
from uc_jax.pac_bayes.leads import Features, Task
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
    n, (bodies, heads) = len(problem.findings.bound.samples()[-1]), law.counts(settings.candidates)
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
    if len(points.y) > most:
        points = points.take(np.sort(np.random.default_rng(0).choice(len(points.y), most, False)))
    x, unit = _head_inputs(network, head, weights, points.x)
    mean, std = head.joined(law.prior.mean), head.joined(law.prior.std)[:, 0]
    # The labels do not depend on the logits' unit, so it is one that suits float32.
    size = max(unit * std[0], std[-1] * bool(head.bias))
    constants = np.ones(int(bool(head.bias)))
    offset = Features(x, unit / size, constants / size).times(mean)
    offset = np.clip(np.nan_to_num(offset), -_LARGEST, _LARGEST).astype(float)
    return Task(Features(x, unit * std[0] / size, constants * std[-1] / size), offset, points.y)


def _head_inputs(
    network: RandomisedNetwork, head: Head, weights: Weights, x: np.ndarray
) -> tuple[np.ndarray, float]:
    """What the head takes from the points, in float32 and in a unit that suits that type."""
    is_linear = network.first_layer() == (head.kernel, head.axis) and x.dtype == np.float32
    if is_linear and 0.01 < max(x.max(), -x.min()) < 100:
        return x.reshape(len(x), -1), 1.0
    found = np.empty((len(x), weights[head.kernel].shape[head.axis]), np.float32)
    size, weights, unit = fixed_network(network, {}).batch_size, jax.device_put(weights), 0.0
    for start in range(0, len(x), size):
        batch = x[np.arange(start, start + size) % len(x)]
        part = np.nan_to_num(_run_body(network, weights, batch)).astype(float)[: len(x) - start]
        unit = unit or float(np.median(np.linalg.norm(part, axis=1))) or 1.0
        found[start : start + size] = np.clip(part / unit, -_LARGEST, _LARGEST)
    return found, unit


def _score_heads(
    law: Law, posterior: CorrelatedGaussian, body: int, count: int, task: Task
) -> tuple[np.ndarray, np.ndarray]:
    """Each head's error on the task, and its ln(dQ/dP)."""
    errors, ratios = np.empty((2, count))
    size = max(_LOGIT_ENTRIES // max(task.offset.size, posterior.mean.size), 1)
    for start in range(0, count, size):
        part = slice(start, start + size)
        heads = law.heads(posterior, body, range(count)[part])
        logits = task.features.times(np.hstack(list(heads))).reshape(len(task.y), len(heads), -1)
        logits += task.offset[:, None]
        labels = logits.argmax(axis=2) if logits.shape[2] > 1 else logits[..., 0] > 0
        errors[part] = np.mean(labels != task.y[:, None], axis=0)
        ratios[part] = posterior.log_ratio(heads)
    return errors, ratios


@jit("network")
def _run_body(network: RandomisedNetwork, weights: Weights, x: Any) -> jax.Array:
    return network.head_inputs(weights, x)
