"""Sampling pre-activations against sampling weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from uc_jax import InputError, losses, pac_bayes
from uc_jax.data import Dataset
from uc_jax.pac_bayes.monte_carlo import errors_by_point
from uc_jax.pac_bayes.objective import log_chance_right
from uc_jax.pac_bayes.randomised import RandomisedNetwork

KEY, GENERATOR, DRAWS = jax.random.key(0), np.random.default_rng(0), 20_000
SQUARE, BIAS = np.zeros((3, 3), np.float32), np.zeros((1, 3), np.float32)
IMAGE = np.float32(GENERATOR.normal(size=(1, 3, 3, 1)))
CNN = nn.Sequential([nn.Conv(2, (2, 2)), nn.relu, lambda x: x.reshape(len(x), -1), nn.Dense(3)])
MLP = nn.Sequential([lambda x: x[:, 0, :, 0], nn.Dense(4), nn.relu, nn.Dense(3)])


def plain(function):
    return lambda p, x: function(p, x[:, 0, :, 0]), {"a": SQUARE, "b": BIAS, "c": SQUARE}


def linen(model):
    return jax.jit(model.apply), jax.eval_shape(model.init, KEY, IMAGE)


# The model, the weights that must really be drawn, and the size of its dense last layer.
CASES = {
    "dense": (*linen(MLP), [], 2),
    "convolution": (*linen(CNN), ["params/layers_0/bias", "params/layers_0/kernel"], 2),
    "residual": (*plain(lambda p, x: (x + jnp.tanh(x @ p["a"] + p["b"])) @ p["c"]), [], 1),
    "tied kernel": (*plain(lambda p, x: x @ p["a"] @ p["a"] @ p["c"] + p["b"]), ["a"], 2),
    "tied bias": (*plain(lambda p, x: (x @ p["a"] + p["b"]) @ p["c"] + p["b"]), ["b"], 0),
    "unused sum": (*plain(lambda p, x: (h := x @ p["a"], h + p["b"])[0]), ["b", "c"], 1),
    "reordered bias": (
        lambda p, x: x.reshape(len(x), -1) @ p["w"] + p["b"].ravel(order="F")[None],
        {"w": np.zeros((9, 6), np.float32), "b": np.zeros((2, 3), np.float32)},
        ["b"],
        0,
    ),
    "kernel first": (
        lambda p, x: jax.lax.dot_general(p["w"], x, (((0, 2), (2, 1)), ((), ())))[..., 0].T,
        {"w": np.zeros((3, 4, 3), np.float32)},
        [],
        0,
    ),
    "two rows": (
        *plain(lambda p, x: (jnp.stack([x, 1 + x], 1) @ p["a"]).sum(1) @ p["c"] + p["b"]),
        ["a"],
        2,
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_the_law_is_that_of_drawing_the_weights(case):
    apply_fn, shapes, drawn, last = CASES[case]
    mean, std = (
        jax.tree.map(lambda x, low=low: np.float32(GENERATOR.uniform(low, 1, x.shape)), shapes)
        for low in (-1, 0.2)
    )
    gaussian, network = pac_bayes.Gaussian(mean, std), RandomisedNetwork(apply_fn, mean, IMAGE)
    assert (network.drawn, len(network.last)) == (drawn, last)
    ours = pac_bayes.sample_logits(KEY, apply_fn, gaussian, IMAGE.repeat(DRAWS, axis=0))
    weights = jax.tree.map(
        lambda m, s: np.float32(GENERATOR.normal(m, s, (DRAWS, *m.shape))), mean, std
    )
    real = np.asarray(jax.vmap(apply_fn, (0, None))(weights, IMAGE))[:, 0]
    for read in lambda z: z[:, 0], lambda z: z[:, 1] - z[:, 2], lambda z: z.prod(axis=1):
        assert stats.ks_2samp(read(ours), read(real)).pvalue > 1e-3
    assert len(np.unique(ours, axis=0)) == DRAWS
    assert abs(stats.spearmanr(ours[1:, 0], ours[:-1, 0]).statistic) < 0.03


def test_one_draw_of_the_weights_has_their_moments():
    gaussian = pac_bayes.Gaussian(*({"a": np.full(DRAWS, x, np.float32), "k": 3} for x in (1, 2)))
    drawn = pac_bayes.sample_weights(KEY, gaussian)
    assert drawn["k"] == 3
    assert stats.kstest(drawn["a"], stats.norm(1, 2).cdf).pvalue > 1e-3


def test_losses_are_added_up_by_example_in_whole_passes():
    mean = {"w": np.float32([[1.0]])}
    network = RandomisedNetwork(lambda p, x: x @ p["w"], mean, np.ones((1, 1), np.float32))
    fixed, noisy, broken = (pac_bayes.Gaussian(mean, {"w": x * mean["w"]}) for x in (0, 1, np.nan))
    few, many = (
        Dataset(np.ones((n, 1), np.float32), np.int32(np.arange(n) % 5 > low))
        for n, low in ((5, 2), (4100, 0))
    )
    for points, other, draws, passes in [
        (few, many, 1, 1),
        (few, many, 90_001, 18_001),
        (many, few, 4100, 1),
        (many, few, 90_000, 22),
    ]:
        totals, found = errors_by_point(KEY, network, fixed, points, draws, beside=other)
        assert (totals.tolist(), found) == ((passes * (1 - points.y)).tolist(), passes)
    totals, passes = errors_by_point(KEY, network, noisy, few, 200_000, beside=many)
    assert totals.mean() / passes == pytest.approx(0.6 - 0.2 * stats.norm.cdf(-1), abs=3e-3)
    with pytest.raises(InputError, match="NaN"):
        errors_by_point(KEY, network, broken, few, 1, beside=many)
    loss = losses.Loss(lambda z, y: (z[0] + jnp.float32(y)) / 4, 1.0, "own")
    totals, _ = errors_by_point(KEY, network, fixed, few, 15, loss=loss)
    assert totals.tolist() == [0.75, 0.75, 0.75, 1.5, 1.5]


@pytest.mark.parametrize("outputs", [1, 2, 5])
def test_the_training_loss_is_the_chance_of_an_error(outputs):
    mean, std = (np.float32(GENERATOR.uniform(0.3, 2, (1, outputs))) for _ in range(2))
    logits = GENERATOR.normal(mean, std, (400_000, outputs))
    right = logits[:, 0] > 0 if outputs == 1 else logits.argmax(axis=1) == 1
    noise, y = GENERATOR.normal(size=DRAWS), np.ones(DRAWS, int)
    found = log_chance_right(noise, mean.repeat(DRAWS, 0), std.repeat(DRAWS, 0), y)
    assert np.exp(found).mean() == pytest.approx(right.mean(), abs=5e-3)


@pytest.mark.parametrize(
    ("size", "std"), [(1e-20, 1), (1e-30, 1), (1, 1e-25), (1e25, 1), (1e20, 1e-20), (1e-15, 1e-15)]
)
def test_a_variance_outside_float32_keeps_its_law(size, std):
    x, w = np.full((DRAWS, 4), size, np.float32), np.full((4, 1), std, np.float32)
    logits = pac_bayes.sample_logits(KEY, lambda w, x: x @ w, pac_bayes.Gaussian(w / 2, w), x)
    assert (
        stats.kstest(np.float64(logits[:, 0]) / (2 * size * std), stats.norm(1).cdf).pvalue > 1e-4
    )


def test_deviations_of_very_unlike_sizes_in_one_kernel_keep_their_law():
    std = np.float32([[1e-25, 1], [1e-25, 1]])
    x = np.ones((DRAWS, 2), np.float32)
    logits = pac_bayes.sample_logits(KEY, lambda w, x: x @ w, pac_bayes.Gaussian(0 * std, std), x)
    assert np.float64(logits).std(axis=0) / 2**0.5 == pytest.approx(std[0], rel=0.03, abs=0)
