"""Trains the mean of a learnt prior, as one would any network."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uc_jax.data import Dataset
from uc_jax.pac_bayes.descent import descend, rate_at, zero_moments
from uc_jax.pac_bayes.gaussians import Gaussian
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.settings import Settings

_adamw = functools.partial(optax.adamw, weight_decay=0.1)
# Noise in proportion to each weight acts as dropout does, and needs no help from the model.
_NOISE = 0.5
State = tuple[Weights, optax.OptState]


def train_prior(
    key: jax.Array,
    network: RandomisedNetwork,
    initial: Weights,
    points: Dataset,
    settings: Settings,
    progress: StageProgress | None,
    checkpoints: Path | None,
) -> Weights:
    state, rate = (initial, zero_moments(_adamw(1.0), initial)), settings.prior_learning_rate

    def report(done: int, figures: np.ndarray) -> None:
        if progress:
            progress(f"prior: loss {figures[0]:.3f}", done, settings.prior_steps)

    sizes = {"steps": settings.prior_steps, "batch_size": settings.batch_size}
    state, _ = descend(key, _step, network, rate, state, points, report, checkpoints, **sizes)
    return jax.device_get(state[0])


def _step(
    network: RandomisedNetwork,
    rate: jax.Array,
    state: State,
    key: jax.Array,
    batch: Dataset,
    share: jax.Array,
) -> tuple[State, list[jax.Array]]:
    def loss(weights: Weights) -> jax.Array:
        # A draw that the whole batch shares would only shake the training.
        std = {
            name: (0 if name in network.drawn else _NOISE) * abs(x) for name, x in weights.items()
        }
        logits, _ = network.last_layer(key, Gaussian(weights, std), jnp.asarray(batch.x))
        logits = jnp.pad(logits, [(0, 0), (int(logits.shape[1] == 1), 0)])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.y).mean()

    value, gradient = jax.value_and_grad(loss)(state[0])
    with jax.numpy_dtype_promotion("standard"):
        updates, moments = _adamw(rate * rate_at(share)).update(gradient, state[1], state[0])
    return (optax.apply_updates(state[0], updates), moments), [value]
