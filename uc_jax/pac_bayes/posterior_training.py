"""Trains a posterior and the prior's scales against the PAC-Bayes-kl bound.

A weight's mean is the prior's plus `shift` times the prior's deviation, and its deviation is
exp(`log_ratio`) times that one. The KL then does not depend on the scales, which follow the error.
"""

import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from uc_jax import theory
from uc_jax.data import Dataset
from uc_jax.pac_bayes import scales
from uc_jax.pac_bayes.descent import descend, divergence, rate_at, zero_moments
from uc_jax.pac_bayes.gaussians import Gaussian, kl_divergence
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.objective import log_chance_right, next_slope_ratio
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.settings import Settings

_adam = functools.partial(optax.adam, b2=0.99)
# Shares of the steps: the end of the warm-up, and when the scales are rounded and held.
_WARM, _ROUNDED = 0.3, 0.6


class TrainedPosterior(NamedTuple):
    """The prior with its chosen scales, the posterior, and the estimates over training."""

    prior: Gaussian
    posterior: Gaussian
    history: pd.DataFrame


class _Variables(NamedTuple):
    shift: Weights
    log_ratio: Weights
    # The logarithm of each scale over its usual one.
    log_scale: Weights


class _State(NamedTuple):
    variables: _Variables
    moments: optax.OptState
    # A running mean of the error, and the `next_slope_ratio` that follows it.
    error: Any
    slope_ratio: Any


class _Fixed(NamedTuple):
    mean: Weights
    usual: Weights
    n: float
    overhead: float
    rate: float
    warm_up: float


def train_posterior(
    key: jax.Array,
    network: RandomisedNetwork,
    mean: Weights,
    start: Weights | None,
    points: Dataset,
    settings: Settings,
    n: int,
    overhead: float,
    progress: StageProgress | None,
    checkpoints: Path | None,
) -> TrainedPosterior:
    """Trains against the bound for `n` points, with `overhead` nats besides the KL and the scales.

    `mean` is the prior's, and the posterior's starts there or at `start`.
    """
    learnt = settings.prior == "learnt"
    usual = scales.usual_powers(mean, network.last, learnt=learnt)
    deviations = {name: scales.deviation(power, ()) for name, power in usual.items()}
    fixed = _Fixed(mean, deviations, float(n), overhead, settings.learning_rate, float(not learnt))
    fixed = jax.tree.map(lambda x: np.asarray(x, np.float32), fixed)
    variables = _initial(mean, deviations, start)
    state = _State(variables, zero_moments(_adam(1.0), variables), np.float32(0.5), np.float32(1))

    def estimates(figures: np.ndarray) -> tuple[Any, Any, Any]:
        """The error, the KL and the bound, from the figures of one stretch or of each."""
        error, _, kl, charge = np.maximum(figures, 0).T
        error = np.minimum(error, 1)
        return error, kl, theory.kl_inverse(error, (kl + charge + overhead) / n)

    def report(done: int, figures: np.ndarray) -> None:
        if progress:
            stage = "posterior: error {:.3f}, KL {:.0f}, bound {:.3f}".format(*estimates(figures))
            progress(stage, done, settings.steps)

    sizes = {"steps": settings.steps, "batch_size": settings.batch_size}
    state, rows = descend(key, _step, network, fixed, state, points, report, checkpoints, **sizes)
    error, kl, bound = estimates(rows[:, 1:])
    history = pd.DataFrame(
        {"step": rows[:, 0].astype(int), "error": error, "kl": kl, "bound": bound}
    )

    found = jax.device_get(state.variables)
    powers = {x: usual[x] + round(log / scales.LOG_RATIO) for x, log in found.log_scale.items()}
    if not all(map(scales.fits_float32, powers.values())):
        raise divergence(settings.steps)
    std = {name: scales.deviation(power, np.shape(mean[name])) for name, power in powers.items()}
    with np.errstate(over="ignore"):
        posterior = Gaussian(
            {name: np.float32(mean[name] + std[name] * found.shift[name]) for name in std},
            {name: std[name] * np.exp(found.log_ratio[name]) for name in std},
        )
    finite = all(np.isfinite(array).all() for array in jax.tree.leaves(posterior))
    if not finite or kl_divergence(posterior, Gaussian(mean, std)) == math.inf:
        raise divergence(settings.steps)
    return TrainedPosterior(Gaussian(mean, std), posterior, history)


def _initial(mean: Weights, usual: Weights, start: Weights | None) -> _Variables:
    variables = _Variables({}, {}, {})
    for name, centre in mean.items():
        moved = np.asarray((start or mean)[name], np.float64) - centre
        scale = math.sqrt(np.mean(moved**2)) or usual[name]
        variables.shift[name] = moved / scale
        variables.log_ratio[name] = np.zeros(moved.shape)
        variables.log_scale[name] = math.log(scale / usual[name])
    return jax.tree.map(lambda x: np.asarray(x, np.float32), variables)


def _step(
    network: RandomisedNetwork,
    fixed: _Fixed,
    state: _State,
    key: jax.Array,
    batch: Dataset,
    share: jax.Array,
) -> tuple[_State, list[jax.Array]]:
    # At the prior the bound is infinitely steep in the KL, and the 0-1 loss may be flat. So the
    # warm-up weighs the KL less, and bends the loss from a logarithmic one into the 0-1 loss.
    cold = fixed.warm_up * jnp.maximum(1 - share / _WARM, 0)
    bend, held = 1 - 0.9 * cold, share >= _ROUNDED
    kl_weight = 1 / jnp.maximum(state.slope_ratio, 3 * cold) / fixed.n

    def objective(variables: _Variables) -> tuple[jax.Array, Any]:
        log_right = _log_chances(key, network, _posterior(fixed, variables), batch)
        cost = _cost(variables)
        loss = -jnp.expm1(bend * log_right).mean() / bend
        return loss + kl_weight * cost.sum(), (-jnp.expm1(log_right).mean(), cost)

    gradient, (error, cost) = jax.grad(objective, has_aux=True)(state.variables)
    with jax.numpy_dtype_promotion("standard"):
        updates, moments = _adam(fixed.rate * rate_at(share)).update(gradient, state.moments)
    moved = optax.apply_updates(state.variables, updates)
    log_scale = jax.tree.map(
        lambda old, new: jnp.where(held, jnp.round(old / scales.LOG_RATIO) * scales.LOG_RATIO, new),
        state.variables.log_scale,
        moved.log_scale,
    )
    average = state.error + 0.05 * (error - state.error)
    ratio = next_slope_ratio(state.slope_ratio, average, (cost.sum() + fixed.overhead) / fixed.n)
    return _State(moved._replace(log_scale=log_scale), moments, average, ratio), [
        error,
        ratio,
        *cost,
    ]


def _posterior(fixed: _Fixed, variables: _Variables) -> Gaussian:
    scale = jax.tree.map(lambda usual, log: usual * jnp.exp(log), fixed.usual, variables.log_scale)
    return Gaussian(
        jax.tree.map(lambda mean, s, shift: mean + s * shift, fixed.mean, scale, variables.shift),
        jax.tree.map(lambda s, log_ratio: s * jnp.exp(log_ratio), scale, variables.log_ratio),
    )


def _cost(variables: _Variables) -> jax.Array:
    """The KL, and the scales' charge."""
    kl = sum(
        jnp.sum(variables.shift[name] ** 2 + jnp.exp(log) ** 2 - 1 - 2 * log) / 2
        for name, log in variables.log_ratio.items()
    )
    charge = sum(scales.charge(log / scales.LOG_RATIO) for log in variables.log_scale.values())
    return jnp.array([kl, charge])


def _log_chances(
    key: jax.Array, network: RandomisedNetwork, posterior: Gaussian, batch: Dataset
) -> jax.Array:
    for_layers, for_label = jax.random.split(key)
    mean, std = network.last_layer(for_layers, posterior, jnp.asarray(batch.x))
    # Where the last layer's law is not known, noise of size 1 smooths the loss.
    std = std + (1e-12 if network.last else 1.0)
    return jnp.float32(log_chance_right(for_label, mean, std, jnp.asarray(batch.y)))
