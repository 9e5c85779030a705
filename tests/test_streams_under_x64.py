"""A key gives the same draws with `jax_enable_x64` and without."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from uc_jax import experiments
from uc_jax._keys import host_generator, identity_key
from uc_jax.data import Dataset
from uc_jax.experiments.theory.run import _bias_variance
from uc_jax.pac_bayes.descent import descent


def both(compute):
    found = compute()
    with jax.enable_x64():
        return found, compute()


def test_a_runs_key_seeds_the_same_generator():
    np.testing.assert_array_equal(*both(lambda: host_generator(identity_key("run", 1)).random(3)))


class NoNetwork:
    def convolves(self):
        return False

    def noise_size(self, points):
        return 0

    def is_brief(self, examples):
        return True


def test_training_takes_the_batches_of_32_bit_draws():
    key, rows = identity_key("batches"), np.arange(1000, dtype=np.int32)

    def keep_rows(network, fixed, state, batch, share):
        return batch.y, [share]

    def last_batch():
        start, points = jnp.zeros(8, jnp.int32), Dataset(np.float32(rows), rows)
        given = keep_rows, NoNetwork(), None, start, points, None
        return descent(key, *given, steps=3, batch_size=8)(lambda _: None)[0]

    expected = jax.random.bits(jax.random.fold_in(key, 2), (8,), jnp.uint32) % 1000
    np.testing.assert_array_equal(both(last_batch), [expected, expected])


def test_the_regression_has_the_same_noise():
    config = experiments.TheoryConfig(curve_trials=100)
    pd.testing.assert_frame_equal(
        *both(lambda: pd.DataFrame(_bias_variance(config))), rtol=1e-3, atol=1e-5
    )
