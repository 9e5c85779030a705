"""Fits the last layer's posterior to fixed features, against the PAC-Bayes-kl bound.

The lead of the label's logit over each rival's is Gaussian, so the chance of an error is smooth.
Each round moves the mean by L-BFGS, and the precision by a damped natural-gradient step. Nothing
here needs to be exact: the bound holds for any posterior.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize, special

from uc_jax import theory
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.leads import Leads, Task

# The side of the precision matrix: the number of leading axes, times the outputs.
MAX_CORRELATED = 2560
MAX_ROUNDS, _MEAN_STEPS, _DAMPING = 20, 8, 0.5
# Training ends when a round moves the bound by less than this.
_SETTLED = 1e-4
# A lead of this many deviations is safe, and its point adds no curvature.
_SAFE = 4.0


class Fit(NamedTuple):
    """A posterior, with estimates of its error and of its bound."""

    posterior: CorrelatedGaussian
    error: float
    bound: float


class Start(NamedTuple):
    """A diagonal posterior: `mean + basis @ (spread * noise)`, for an orthogonal `basis`."""

    mean: np.ndarray
    basis: np.ndarray
    spread: np.ndarray


def fit_head(task: Task, start: Start, n: int, overhead: float) -> Iterator[Fit]:
    """Yields the fit at the `start`, and after each round.

    The bound is for `n` points, and `overhead` nats besides the head's KL.
    """
    inputs, outputs = start.mean.shape
    rank = min(inputs, MAX_CORRELATED // outputs)
    axes = task.features.leading_axes(rank)
    turned, spreads = start.basis.T @ axes, np.clip(start.spread.T, 1e-4, 1)
    precision = linalg.block_diag(*((turned.T / spread**2) @ turned for spread in spreads))
    posterior = CorrelatedGaussian(start.mean, axes, linalg.cholesky(precision, lower=True))
    leads, last = Leads(task, axes), math.inf
    for _ in range(MAX_ROUNDS):
        std, kl = _deviations_and_kl(posterior, leads)
        error = np.clip(_loss(leads.means(posterior.mean) / std)[0], 0.1 / n, 0.99)
        bound = float(theory.kl_inverse(error, max(kl + overhead, 0) / n))
        yield Fit(posterior, float(error), bound)
        if abs(last - bound) < _SETTLED and bound < 0.99:
            return
        # The bound's slope in the error, over its slope in the nats.
        weight = n * float(np.clip(special.logit(bound) - special.logit(error), 0.02, 10))
        posterior, last = _move_mean(posterior, leads, std, weight), bound
        scores = leads.means(posterior.mean) / std
        near = np.where(abs(scores) < _SAFE, scores, 0)
        curvature = -weight * _loss(scores)[1] * near / std**2
        precision = _toward(precision, leads.precision(curvature))
        posterior = posterior._replace(factor=linalg.cholesky(precision, lower=True))


def _deviations_and_kl(posterior: CorrelatedGaussian, leads: Leads) -> tuple[np.ndarray, float]:
    lower = linalg.lapack.dpotri(posterior.factor, lower=True)[0].astype(np.float32)
    covariance = lower + np.tril(lower, -1).T
    return leads.deviations(covariance), posterior.kl_divergence(np.trace(lower, dtype=float))


def _move_mean(
    posterior: CorrelatedGaussian, leads: Leads, std: np.ndarray, weight: float
) -> CorrelatedGaussian:
    """A few steps on the mean, in the coordinates that the covariance makes round."""
    shape = (1, *posterior.mean.shape)

    def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
        mean = posterior.colour(step.reshape(shape))[0]
        loss, slopes = _loss(leads.means(mean) / std)
        gradient = mean + weight * leads.pull_back(slopes / std)
        gradient = posterior.spread(gradient[None], transposed=True)
        return np.sum(mean**2) / 2 + weight * loss, gradient.ravel()

    options = {"maxiter": _MEAN_STEPS, "maxfun": 2 * _MEAN_STEPS}
    start = np.zeros(math.prod(shape))
    step = optimize.minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x
    return posterior._replace(mean=posterior.colour(step.reshape(shape))[0])


def _loss(scores: np.ndarray) -> tuple[float, np.ndarray]:
    """The chance of losing to some rival, as if the leads were independent, and its slopes."""
    near = scores < 6
    close = np.maximum(scores[near], -1e4)
    logs, hazards = np.zeros(scores.shape), np.zeros(scores.shape)
    logs[near] = special.log_ndtr(close)
    hazards[near] = np.exp(-(close**2) / 2 - logs[near]) / math.sqrt(2 * math.pi)
    # The floor keeps the slopes from the subnormal numbers, which are slow.
    right = np.exp(np.maximum(logs.sum(axis=1), -30))
    return float(1 - right.mean()), -right[:, None] / len(right) * hazards


def _toward(precision: np.ndarray, change: np.ndarray) -> np.ndarray:
    """A step toward I + `change`, which is overwritten, that about doubles a variance at most."""
    change[np.diag_indices_from(change)] += 1
    change -= precision
    change *= _DAMPING
    for _ in range(20):
        # The matrices are symmetric, and LAPACK takes a transposed one without a copy.
        if not linalg.lapack.dpotrf((0.55 * precision + change).T, overwrite_a=True)[1]:
            return np.add(precision, change, out=change)
        change /= 2
    return precision
