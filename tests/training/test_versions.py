"""A model, a loss or an optimizer that has changed is never served its earlier program."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from uc_jax import data, experiments, networks, training
from uc_jax.training import versions
from uc_jax.training.steps import Method

KNOBS = {"gain": 1.0, "weight": np.ones(1, np.float32), "rate": 0.5}
SAMPLE = data.Dataset(np.float32([[1, 2], [3, -1]]), np.int32([1, 0]))
START = {"params": {"w": np.float32([0.5, -0.25])}}


@jax.jit
def amplified(x):
    """JAX's own cache keeps this function's first trace."""
    return KNOBS["gain"] * x


class Linear(nn.Module):
    @nn.compact
    def __call__(self, x):
        return amplified(x * self.param("w", nn.initializers.zeros, (2,))[None]).sum(axis=1)


def linear_loss(logits, label):
    return -(KNOBS["weight"] * logits).sum() * (2.0 * label.astype("float32") - 1)


MODEL, OPTIMIZER = Linear(), optax.stateless(lambda g, _: optax.tree.scale(-KNOBS["rate"], g))


@pytest.mark.parametrize(
    "edit", [{"gain": 2.0}, {"weight": np.float32([3])}, {"rate": 0.25}], ids=str
)
def test_an_edited_part_reaches_training_and_evaluation(edit, monkeypatch):
    def check():
        scale, signed = KNOBS["gain"] * KNOBS["weight"][0], SAMPLE.x * np.c_[2 * SAMPLE.y - 1]
        expected = START["params"]["w"] + KNOBS["rate"] * scale * signed.mean(axis=0)
        given, options = (MODEL, OPTIMIZER, START), {"loss": linear_loss, "batch_size": 2}
        stepped, _ = training.train_epoch(*given, OPTIMIZER.init(START), SAMPLE, **options)
        result = training.train(*given, SAMPLE, lambda progress: True, **options)
        for found in stepped, result.params:
            np.testing.assert_allclose(found["params"]["w"], expected)
        losses = training.evaluate(MODEL, START, SAMPLE, loss=linear_loss).losses
        np.testing.assert_allclose(losses, -scale * signed @ START["params"]["w"])

    check()
    for name, value in edit.items():
        monkeypatch.setitem(KNOBS, name, value)
    check()


@pytest.mark.slow
def test_an_edited_rate_reaches_the_blocked_form(monkeypatch):
    model = networks.MLP(width=32)
    start = model.init(jax.random.key(0), SAMPLE.x)
    for rate in 0.5, 0.25:
        monkeypatch.setitem(KNOBS, "rate", rate)
        assert training.uses_blocked_form(OPTIMIZER, start)
        found, expected = (
            training.train_epoch(model, optimizer, start, optimizer.init(start), SAMPLE)[0]
            for optimizer in (OPTIMIZER, optax.sgd(rate))
        )
        jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_unchanged_parts_keep_their_programs_and_built_in_ones_are_not_traced(monkeypatch):
    model = nn.Sequential([nn.Dense(2), nn.relu, nn.Dense(1)])
    shapes = jax.eval_shape(model.init, jax.random.key(0), SAMPLE.x)
    given = Method(model, OPTIMIZER, linear_loss), shapes, SAMPLE.x, OPTIMIZER.init(shapes)
    assert versions.as_of_now(*given) == versions.as_of_now(*given)
    monkeypatch.delattr(versions, "_version")
    for optimizer in optax.sgd(0.1), optax.sgd(0.1, 0.9), optax.adamw(0.1):
        method = Method(networks.MLP(width=2), optimizer)
        assert versions.as_of_now(method, None, SAMPLE.x, ()) is method


def test_an_epoch_has_a_derivative_in_a_rate_that_its_optimizer_closes_over():
    def weights(rate):
        optimizer = optax.sgd(rate)
        given = MODEL, optimizer, START, optimizer.init(START), SAMPLE
        return training.train_epoch(*given, loss=linear_loss, batch_size=2)[0]["params"]["w"]

    np.testing.assert_allclose(jax.jacfwd(weights)(jnp.float32(0.5)), [-1, 1.5])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sweep", "study"])
def test_an_edited_model_reaches_a_second_folder(kind, tmp_path, monkeypatch):
    grid = {"sizes": (64,), "seeds": 1, "test_size": 200, "max_epochs": 2}
    one = {"learning_rates": (0.1,), "batch_sizes": (16,)}
    for gain in 1.0, 0.0:
        monkeypatch.setitem(KNOBS, "gain", gain)
        out = tmp_path / str(gain)
        if kind == "sweep":
            config = experiments.SweepConfig(input_dims=(2,), stopping=("epochs",), **grid)
            experiments.run_sweep(config, out, model=MODEL)
        else:
            config = experiments.StudyConfig(input_dim=2, **one, **grid)
            experiments.run_study(config, out, model=MODEL, measures=["parameter_norm"])
        # The weights start at 0, and with no gain they have no gradient.
        with np.load(next(out.glob(f"runs/{kind}/*.npz"))) as stored:
            assert any(stored[name].any() for name in stored if "trained/" in name) == bool(gain)
