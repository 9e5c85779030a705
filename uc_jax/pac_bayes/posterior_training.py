"""Trains a posterior and the prior's scales against the bound that will be certified.

A weight's mean is the prior's plus `shift` times the prior's deviation, and its deviation is
exp(`log_ratio`) times that one. The KL then does not depend on the scales, which follow the loss.

The 0-1 loss on independent rows follows the PAC-Bayes-kl bound, and any other a `BettingBound`.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

from uc_jax import theory
from uc_jax.pac_bayes import betting, scales, smoothing
from uc_jax.pac_bayes.adapters import is_factor
from uc_jax.pac_bayes.betting import BettingBound, Tally
from uc_jax.pac_bayes.certificate import PAC_BAYES_SHARE
from uc_jax.pac_bayes.descent import Batch, descent, divergence, rate_at, zero_moments
from uc_jax.pac_bayes.gaussians import Gaussian, kl_divergence
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.objective import log_chance_right, next_slope_ratio
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights

_adam = functools.partial(optax.adam, b2=0.99)
# Shares of the steps: the end of the warm-up, and when the scales are rounded and held.
_WARM, _ROUNDED = 0.3, 0.6
# The share by which running means move in a step.
_FRESH = 0.05
# Among frozen weights, LoRA's factors and zero biases have to move far in few steps. Their scales
# start so many powers higher, which is 8 times as wide.
_WIDER = 12


class TrainedPosterior(NamedTuple):
    """The prior with its chosen scales, the posterior, and the estimates over training."""

    prior: Gaussian
    posterior: Gaussian
    history: pd.DataFrame

    def estimated_bound(self) -> float:
        """The bound by the last tenth of the training batches."""
        return self.history["bound"].tail(-(-len(self.history) // 10)).mean()


class _Variables(NamedTuple):
    shift: Weights
    log_ratio: Weights
    # The logarithm of each scale over its usual one.
    log_scale: Weights


class _State(NamedTuple):
    variables: _Variables
    moments: optax.OptState
    # A `Tally`, or else a running mean of the error and the `next_slope_ratio` that follows it.
    running: Any


class _Fixed(NamedTuple):
    mean: Weights
    usual: Weights
    n: float
    overhead: float
    rate: float
    warm_up: float
    bound: BettingBound | None


Training = Callable[[StageProgress], TrainedPosterior]


def posterior_training(
    key: jax.Array, problem: Problem, mean: Weights, checkpoints: Path | None
) -> Training:
    """Starts to compile a training from the prior's `mean`, or from the problem's `start`."""
    bound, problem = BettingBound.of(problem), problem.standardised()
    network, points, settings = problem.network, problem.points, problem.settings
    learnt = settings.prior == "learnt"
    n, overhead = problem.findings.bound.units, sum(problem.charges.values())
    if not bound:
        overhead += math.log(2 * math.sqrt(n) / (PAC_BAYES_SHARE * settings.delta))
    usual = usual_powers(problem, mean)
    deviations = {name: scales.deviation(power, ()) for name, power in usual.items()}
    fixed = _Fixed(mean, deviations, n, overhead, settings.learning_rate, not learnt, None)
    fixed = jax.tree.map(lambda x: np.asarray(x, np.float32), fixed)._replace(bound=bound)
    variables = _initial(mean, deviations, problem.start)
    running = bound.no_tally() if bound else (np.float32(0.5), np.float32(1))
    state = _State(variables, zero_moments(_adam(1.0), variables), running)

    def estimates(rows: np.ndarray) -> pd.DataFrame:
        """The step, the loss, the KL and the bound, for each stretch's row."""
        if bound:
            step, error, limit, kl, _ = rows.T
            error, kl, limit = bound.unit * error, np.maximum(kl, 0), bound.unit * limit
        else:
            step, error, _, kl, charge = np.maximum(rows, 0).T
            error = np.minimum(error, 1)
            limit = theory.kl_inverse(error, (kl + charge + overhead) / n)
        return pd.DataFrame({"step": step.astype(int), "error": error, "kl": kl, "bound": limit})

    descend = descent(
        *(key, _step, network, fixed, state, points, checkpoints),
        steps=(steps := settings.steps),
        batch_size=settings.batch_size,
        units=bound.units if bound else None,
        fingerprint=betting.fingerprint(problem) if bound and checkpoints else None,
    )
    word = "loss" if bound and not bound.counts_errors else "error"

    def train(progress: StageProgress) -> TrainedPosterior:
        def report(rows: np.ndarray) -> None:
            for step, error, kl, limit in estimates(rows).itertuples(index=False):
                stage = f"posterior: {word} {error:.3f}, KL {kl:.0f}, bound {limit:.3f}"
                progress(stage, step, steps)

        last, rows = descend(report)
        return TrainedPosterior(*_gaussians(last.variables, mean, usual, steps), estimates(rows))

    return train


def usual_powers(problem: Problem, mean: Weights) -> dict[str, int]:
    """The prior's scales that cost least, for this mean."""
    has_values, learnt = problem.loss.targets == "values", problem.settings.prior == "learnt"
    scale = problem.standardised().target_scale if has_values else None
    powers = scales.usual_powers(mean, problem.network.last, learnt=learnt, target_scale=scale)
    if problem.design.trainable and not learnt:
        for name in powers.keys() - problem.network.last:
            powers[name] += _WIDER * (is_factor(name) or not np.any(mean[name]))
    return powers


def _initial(mean: Weights, usual: Weights, start: Weights | None) -> _Variables:
    variables = _Variables({}, {}, {})
    for name, centre in mean.items():
        moved = np.asarray((start or mean)[name], np.float64) - centre
        scale = math.sqrt(np.mean(moved**2)) or usual[name]
        variables.shift[name] = moved / scale
        variables.log_ratio[name] = np.zeros(moved.shape)
        variables.log_scale[name] = math.log(scale / usual[name])
    return jax.tree.map(lambda x: np.asarray(x, np.float32), variables)


def _gaussians(
    found: _Variables, mean: Weights, usual: dict[str, int], steps: int
) -> tuple[Gaussian, Gaussian]:
    """The prior and the posterior that training ended at."""
    powers = {x: usual[x] + round(log / scales.LOG_RATIO) for x, log in found.log_scale.items()}
    if not all(map(scales.fits_float32, powers.values())):
        raise divergence(steps)
    std = {name: scales.deviation(power, np.shape(mean[name])) for name, power in powers.items()}
    with np.errstate(over="ignore"):
        posterior = Gaussian(
            {name: np.float32(mean[name] + std[name] * found.shift[name]) for name in std},
            {name: std[name] * np.exp(found.log_ratio[name]) for name in std},
        )
    finite = all(np.isfinite(array).all() for array in jax.tree.leaves(posterior))
    if not finite or kl_divergence(posterior, Gaussian(mean, std)) == math.inf:
        raise divergence(steps)
    return Gaussian(mean, std), posterior


def _step(
    network: RandomisedNetwork,
    fixed: _Fixed,
    state: _State,
    batch: Batch,
    share: jax.Array,
) -> tuple[_State, list[jax.Array]]:
    # At the prior the bound is infinitely steep in the KL, and the loss may be flat. So the
    # warm-up weighs the KL less, and starts from a loss that has a slope everywhere.
    cold, held = fixed.warm_up * jnp.maximum(1 - share / _WARM, 0), share >= _ROUNDED
    of_bound = _betting_gradient if fixed.bound else _kl_gradient
    gradient, running, figures = of_bound(network, fixed, state, batch, cold)
    with jax.numpy_dtype_promotion("standard"):
        updates, moments = _adam(fixed.rate * rate_at(share)).update(gradient, state.moments)
    moved = optax.apply_updates(state.variables, updates)
    log_scale = jax.tree.map(
        lambda old, new: jnp.where(held, jnp.round(old / scales.LOG_RATIO) * scales.LOG_RATIO, new),
        state.variables.log_scale,
        moved.log_scale,
    )
    return _State(moved._replace(log_scale=log_scale), moments, running), figures


def _kl_gradient(
    network: RandomisedNetwork,
    fixed: _Fixed,
    state: _State,
    batch: Batch,
    cold: jax.Array,
) -> tuple[_Variables, Any, list[jax.Array]]:
    """A multiple of the kl bound's gradient, the next running means, and the step's figures."""
    average, ratio = state.running
    kl_weight = 1 / jnp.maximum(ratio, 3 * cold) / fixed.n

    def objective(variables: _Variables) -> tuple[jax.Array, Any]:
        log_right = _log_chances(network, _posterior(fixed, variables), batch)
        cost, bend = _cost(variables), _bend(cold)
        loss = -jnp.expm1(bend * log_right).mean() / bend
        return loss + kl_weight * cost.sum(), (-jnp.expm1(log_right).mean(), cost)

    gradient, (error, cost) = jax.grad(objective, has_aux=True)(state.variables)
    average += _FRESH * (error - average)
    ratio = next_slope_ratio(ratio, average, (cost.sum() + fixed.overhead) / fixed.n)
    return gradient, (average, ratio), [error, ratio, *cost]


def _betting_gradient(
    network: RandomisedNetwork,
    fixed: _Fixed,
    state: _State,
    batch: Batch,
    cold: jax.Array,
) -> tuple[_Variables, Tally, list[jax.Array]]:
    """As `_kl_gradient`, for the betting bound at the running bets."""
    bound, units = fixed.bound, batch.units
    assert bound
    assert units
    # In the warm-up a row weighs as if the strata had equal sizes, at their geometric mean.
    n = len(bound.n) * jnp.exp(jnp.log(bound.n).mean())
    warm_weight = cold * n * units.share / len(units.strata)

    def objective(variables: _Variables) -> tuple[jax.Array, Any]:
        posterior, cost = _posterior(fixed, variables), _cost(variables)
        if bound.counts_errors:
            log_right = _log_chances(network, posterior, batch)
            gains = smoothing.successes(batch.key, log_right, 1)
        else:
            mean, std = map(jnp.float32, network.last_layer(batch.noise, posterior, batch.x))
            std += bound.scale * (1e-4 if network.last else smoothing.blur(bound.loss.targets))
            noise = smoothing.mirrored_noise(batch.key, mean.shape, smoothing.PAIRS)
            gains = betting.gains_at(bound.loss, smoothing.drawn(mean, std, noise), batch.y)
        tally = bound.tallied(state.running, units, gains[:, :1], 1 - _FRESH)
        bets, limit = bound.bets(tally, jax.lax.stop_gradient(cost.sum()) + fixed.overhead)
        if bound.counts_errors:
            weight = jnp.maximum(bound.error_nats(bets, units, gains), 3 * warm_weight)
            nats = -weight * jnp.expm1(_bend(cold) * log_right) / _bend(cold)
        else:
            nats = smoothing.smoothed(bound.row_nats(bets, units, gains, gains), mean, std, noise)
            outputs = mean + std * noise[:, 0]
            convex = smoothing.convex_loss(bound.loss.targets, outputs, batch.y, bound.scale)
            nats += warm_weight * convex
        figures = [bound.loss.upper - tally.gain.mean(), limit, *cost]
        return (nats.sum() + cost.sum()) / n, (tally._replace(share=bets.share), figures)

    gradient, (tally, figures) = jax.grad(objective, has_aux=True)(state.variables)
    return gradient, tally, figures


def _bend(cold: jax.Array) -> jax.Array:
    """The power of the chance to be right. It bends a nearly logarithmic loss into the 0-1 loss."""
    return 1 - 0.9 * cold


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


def _log_chances(network: RandomisedNetwork, posterior: Gaussian, batch: Batch) -> jax.Array:
    mean, std = network.last_layer(batch.noise, posterior, batch.x)
    # Where the last layer's law is not known, noise of size 1 smooths the loss.
    std = std + (1e-12 if network.last else 1.0)
    return jnp.float32(log_chance_right(batch.noise[-len(mean) :], mean, std, batch.y))
