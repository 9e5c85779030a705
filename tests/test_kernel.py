"""The optional C kernel, in each build that this processor runs, against float64 and XLA."""

import jax
import numpy as np
import optax
import pytest
from scipy import special

from uc_jax import InputError, _kernel, data, networks, runs, surrogate, training
from uc_jax.benchmark.accuracy import numpy_sgd
from uc_jax.benchmark.bounds import numpy_forward
from uc_jax.networks.mlp import from_layers
from uc_jax.training import native

# Inputs, width, classes and points, on both sides of each tile's and block's edge.
SHAPES = [(1, 1, 2, 1), (3, 24, 2, 5), (15, 25, 3, 33), (16, 65, 2, 64), (50, 130, 7, 70)]
SHAPES += [(200, 63, 2, 101), (4, 9, 40, 2100)]


@pytest.fixture(params=_kernel.INSTRUCTION_SETS)
def kernel(request, monkeypatch):
    if not _kernel.library(request.param):
        pytest.skip(f"the {request.param} kernel is not built, or cannot run here")
    monkeypatch.setenv(_kernel.SWITCH, request.param)
    assert runs.describe_environment()["cpu_kernel"] == request.param


def problem(inputs, width, classes, points):
    generator = np.random.default_rng(0)

    def normal(*shape):
        return np.float32(generator.normal(size=shape) / shape[0] ** 0.5)

    layers = [(normal(*shape), normal(shape[1])) for shape in [(inputs, width), (width, classes)]]
    sample = data.Dataset(normal(inputs, points).T, generator.integers(classes, size=points))
    return networks.MLP(width=width, outputs=classes), from_layers(layers), sample


def epoch(model, params, sample, loss=networks.sigmoid_loss, rate=0.02):
    sgd = optax.sgd(rate)
    return training.train_epoch(model, sgd, params, sgd.init(params), sample, loss=loss)[0]


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=5e-6), found, expected)


@pytest.mark.parametrize("shape", SHAPES)
def test_its_steps_margins_and_losses_are_those_of_float64(kernel, shape):
    model, params, sample = problem(*shape)
    assert native.replaces_xla(model, networks.sigmoid_loss, params)
    trained = epoch(model, params, sample)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trained))
    assert_close(trained, numpy_sgd(params, sample, 0.02))
    logits, right = numpy_forward(params, sample.x), np.eye(shape[2], dtype=bool)[sample.y]
    margins = logits[right] - np.where(right, -np.inf, logits).max(axis=1)
    for loss, expected in (
        (networks.sigmoid_loss, np.logaddexp(0, np.where(right, -logits, logits)).mean(axis=1)),
        (networks.softmax_loss, -special.log_softmax(logits, axis=1)[right]),
    ):
        assert_close(
            tuple(training.evaluate(model, params, sample, loss=loss)), (margins, expected)
        )


def test_its_softmax_steps_are_xlas(kernel, monkeypatch):
    arguments = *problem(*SHAPES[4]), networks.softmax_loss
    found = epoch(*arguments)
    monkeypatch.setenv(_kernel.SWITCH, "none")
    assert_close(found, epoch(*arguments))


def test_a_run_that_overflows_is_marked_and_leaves_subnormal_numbers_on(kernel):
    model, params, sample = problem(*SHAPES[3])
    result = training.train(model, optax.sgd(1e30), params, sample, training.MarginStopping())
    assert (result.status, result.epochs) == ("diverged", 1)
    assert np.float32(1e-38) / np.float32(10) > 0


@pytest.mark.parametrize(
    ("m", "noise_dim", "trials"),
    [(1, 1, 3), (65, 127, 3), (64, 129, 3), (500, 700, 3), (5, 8, 1003)],
)
def test_its_trials_are_xlas(kernel, monkeypatch, m, noise_dim, trials):
    def simulate(key):
        setting = surrogate.Setting(m, noise_dim, 2, 3)
        return surrogate.simulate(key, setting, trials=trials, sampler="direct")

    with monkeypatch.context() as patch:
        patch.delattr(surrogate.simulation, "_run")
        found = simulate(jax.random.key(3))
    monkeypatch.setenv(_kernel.SWITCH, "none")
    np.testing.assert_allclose(found, simulate(jax.random.key(3)), rtol=1e-4, atol=3e-4)


def test_traced_code_is_left_to_xla(kernel):
    def cross_term(key):
        return surrogate.simulate(key, surrogate.Setting(5, 8), trials=3).cross_term

    key = jax.random.key(3)
    np.testing.assert_allclose(jax.jit(cross_term)(key), cross_term(key), rtol=1e-4)
    model, params, sample = problem(*SHAPES[1])
    assert_close(jax.jit(lambda: epoch(model, params, sample))(), epoch(model, params, sample))
    with_a_number = training.evaluate(model, params | {"notes": {"step": 3}}, sample)
    assert_close(with_a_number, training.evaluate(model, params, sample))


def test_without_a_build_xla_works_and_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setattr(_kernel, "library", lambda name: None)
    model, params, sample = problem(*SHAPES[1])
    assert _kernel.instruction_set() == "none"
    assert_close(epoch(model, params, sample), numpy_sgd(params, sample, 0.02))
    monkeypatch.setenv(_kernel.SWITCH, "off")
    with pytest.raises(InputError, match="UC_JAX_KERNEL"):
        _kernel.instruction_set()
