"""`train_epoch` and `evaluate` under jit, vmap and grad, against calls on the host."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from uc_jax import InputError, data, networks, training

KEY, MLP = jax.random.key(0), networks.MLP(width=32)
OTHER = nn.Sequential([nn.Dense(4, precision="highest"), nn.tanh, nn.Dense(1, precision="highest")])
SAMPLES = [data.sample_spheres(jax.random.key(seed), 300, 3) for seed in (0, 1)]
SGD = optax.sgd(0.05)


def stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.mark.parametrize(
    ("model", "batch"), [(MLP, 1), pytest.param(OTHER, 64, marks=pytest.mark.slow)]
)
def test_an_epoch_and_its_evaluation_map_over_weights_and_data(model, batch):
    def run(start, sample):
        params, _ = training.train_epoch(
            model, SGD, start, SGD.init(start), sample, batch_size=batch
        )
        found = training.evaluate(model, params, sample)
        return params, found, found.error

    starts = [model.init(jax.random.key(seed), SAMPLES[0].x) for seed in (0, 1)]
    expected = stacked(list(map(run, starts, SAMPLES)))
    found = jax.jit(jax.vmap(run))(stacked(starts), stacked(SAMPLES))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)
    np.testing.assert_allclose(found[1].error, expected[2], rtol=1e-6)


def test_the_loss_after_an_epoch_is_differentiated_in_the_rate():
    model, sample = networks.MLP(depth=1), SAMPLES[0].split(20)[0]
    start, loss = model.init(KEY, sample.x), networks.squared_loss

    def after(rate):
        optimizer = optax.sgd(rate)
        state = optimizer.init(start)
        params, _ = training.train_epoch(model, optimizer, start, state, sample, loss=loss)
        return training.evaluate(model, params, sample, loss=loss).losses.mean()

    slope = (after(0.051) - after(0.049)) / 0.002
    assert jax.grad(after)(0.05) == pytest.approx(slope, rel=1e-2)


def test_traced_labels_out_of_range_give_nans_and_train_refuses_a_trace():
    start, (x, y) = MLP.init(KEY, SAMPLES[0].x), SAMPLES[0]
    found = jax.jit(lambda y: training.evaluate(MLP, start, data.Dataset(x, y)))(2 * y - 1)
    np.testing.assert_array_equal(jnp.isnan(found.losses), y == 0)
    with pytest.raises(InputError, match=r"train runs on the host.*training\.train_epoch"):
        jax.jit(lambda w: training.train(MLP, SGD, w, SAMPLES[0], training.EpochStopping()))(start)
