"""Trains the mean of a learnt prior, as one would any network, for the loss that is certified."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uc_jax._checks import InputError
from uc_jax.losses import Loss, zero_one
from uc_jax.pac_bayes import betting, smoothing
from uc_jax.pac_bayes.descent import Batch, descent, rate_at, zero_moments
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.problem import Problem
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.units import Units

_adamw = functools.partial(optax.adamw, weight_decay=0.1)
# Noise in proportion to each weight acts as dropout does, and needs no help from the model.
_NOISE = 0.5
# The share of the steps over which the certified loss takes over from a convex one.
_WARM = 0.5
State = tuple[Weights, optax.OptState]


class _Fixed(NamedTuple):
    """For real targets, the last layer is its `origin` plus their `scale` times what is trained."""

    rate: Any
    scale: Any
    origin: Weights

    def weights(self, trained: Weights) -> Weights:
        moved = self.origin.items()
        return trained | {x: w + self.scale.astype(w.dtype) * trained[x] for x, w in moved}


def train_prior(
    key: jax.Array, problem: Problem, progress: StageProgress, checkpoints: Path | None
) -> Weights:
    """The weights after training on the prior's points, each class or group with its due weight."""
    network, settings, loss = problem.network, problem.settings, problem.loss
    if not (points := problem.prior_points):
        raise InputError("the split leaves no point to train the prior on")
    units, groups = None, problem.prior_groups
    if loss.is_balanced or groups is not None:
        rows = np.arange(len(points.y))
        strata = np.unique(points.y, return_inverse=True)[1] if loss.is_balanced else 0 * rows
        units = Units.of(strata, rows if groups is None else groups)
    origin = {x: problem.initial[x] for x in network.last if loss.targets == "values"}
    initial = problem.initial | jax.tree.map(np.zeros_like, origin)
    fixed = _Fixed(settings.prior_learning_rate, np.float32(problem.target_scale), origin)

    def report(rows: np.ndarray) -> None:
        progress(f"prior: loss {rows[-1, 1]:.3f}", int(rows[-1, 0]), settings.prior_steps)

    state = initial, zero_moments(_adamw(1.0), initial)
    descend = descent(
        *(key, functools.partial(_step, loss), network, fixed, state, points, checkpoints),
        steps=settings.prior_steps,
        batch_size=settings.batch_size,
        units=units,
        fingerprint=betting.fingerprint(problem) if checkpoints and loss != zero_one else None,
    )
    state, _ = descend(report)
    return fixed.weights(state[0])


def _step(
    loss: Loss,
    network: RandomisedNetwork,
    fixed: _Fixed,
    state: State,
    batch: Batch,
    share: jax.Array,
) -> tuple[State, list[jax.Array]]:
    def average(values: jax.Array) -> jax.Array:
        if not batch.units:
            return values.mean()
        return jnp.sum(batch.units.share * jnp.float32(values)) / len(batch.units.strata)

    def objective(trained: Weights) -> tuple[jax.Array, jax.Array]:
        # A draw that the whole batch shares would only shake the training.
        weights = fixed.weights(trained)
        std = {
            name: (0 if name in network.drawn else _NOISE) * abs(x) for name, x in weights.items()
        }
        outputs, _ = network.last_layer(batch.noise, Gaussian(weights, std), jnp.asarray(batch.x))
        convex = average(smoothing.convex_loss(loss.targets, outputs, batch.y, fixed.scale))
        if loss.function is zero_one.function:
            return convex, convex
        cold, mean = jnp.maximum(1 - share / _WARM, 0), jnp.float32(outputs)
        blur = jnp.full_like(mean, fixed.scale * smoothing.blur(loss.targets))
        noise = smoothing.mirrored_noise(batch.key, mean.shape, smoothing.PAIRS)
        gains = betting.gains_at(loss, smoothing.drawn(mean, blur, noise), batch.y)
        gain = average(smoothing.smoothed(gains, mean, blur, noise))
        # Over its standard deviation, the loss has no units.
        unit = jnp.where(gains.std() > 0, gains.std(), 1)
        return cold * jnp.float32(convex) - gain / unit, loss.upper - gain

    gradient, value = jax.grad(objective, has_aux=True)(state[0])
    with jax.numpy_dtype_promotion("standard"):
        updates, moments = _adamw(fixed.rate * rate_at(share)).update(gradient, state[1], state[0])
    return (optax.apply_updates(state[0], updates), moments), [value]
