"""A pass in which each example has its own weights, against a pass with one draw for all."""

from typing import Any

import jax
import numpy as np

from uc_jax._jax import jit
from uc_jax.benchmark.timing import mean_seconds
from uc_jax.data import Dataset
from uc_jax.networks import MLP
from uc_jax.pac_bayes import Gaussian, sample_weights
from uc_jax.pac_bayes.monte_carlo import errors_by_point
from uc_jax.pac_bayes.randomised import RandomisedNetwork

_INPUTS, _CLASSES = 784, 10


def seconds_per_pass(points: int, width: int, rounds: int) -> dict[str, float]:
    """The time of a pass with `one_draw`, and with `own_draws`."""
    model, key, generator = (
        MLP(width=width, outputs=_CLASSES),
        jax.random.key(0),
        np.random.default_rng(0),
    )
    data = Dataset(
        generator.random((points, _INPUTS), np.float32),
        np.arange(points, dtype=np.int32) % _CLASSES,
    )
    mean = model.init(key, data.x[0])
    whole = Gaussian(mean, jax.tree.map(abs, mean))
    network = RandomisedNetwork(model.apply, mean, data.x)
    by_name = Gaussian(network.classifier.trained, jax.tree.map(abs, network.classifier.trained))

    @jit()
    def one_draw(key: jax.Array, gaussian: Gaussian, x: jax.Array, y: jax.Array) -> jax.Array:
        logits: Any = model.apply(sample_weights(key, gaussian), x)
        return (logits.argmax(axis=1) != y).sum()

    whole, data = jax.device_put((whole, data))
    contenders = {
        "one_draw": lambda: one_draw(key, whole, *data),
        "own_draws": lambda: errors_by_point(key, network, by_name, data, points),
    }
    return mean_seconds(contenders, rounds)
