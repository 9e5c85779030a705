"""A mesh, half precision and `jax_enable_x64` change no result but by rounding."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from uc_jax import bounds, data, experiments, networks, pac_bayes, surrogate, theory, training

DEVICES = min(jax.device_count(), 2)
KEY = jax.random.key(0)
SAMPLE = data.sample_spheres(KEY, 64, 4, radii=(1, 3))
MLP, SGD, RULE = networks.MLP(width=8), optax.sgd(0.05), training.MarginStopping(margin=99)
SETTINGS = pac_bayes.Settings(steps=5, draws=640, candidates=1)
GENERATOR = np.random.default_rng(0)
SHAPES = jax.eval_shape(MLP.init, KEY, SAMPLE.x)
PARAMS, INITIAL = (
    jax.tree.map(lambda x: np.float32(GENERATOR.normal(0, 0.5, x.shape)), SHAPES) for _ in range(2)
)


class Constrained(nn.Module):
    """The `MLP`, in a module that names a mesh's axis."""

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(8)(x))
        if jax.sharding.get_abstract_mesh().auto_axes:
            x = jax.lax.with_sharding_constraint(x, PartitionSpec("data"))
        return nn.Dense(2)(x)


def trained(params, points, model=MLP):
    return training.train(model, SGD, params, points, RULE, max_epochs=3, shuffle=True).params


def certified(params, points):
    """The draw's key is a hash of the posterior, so a last bit there draws another network."""
    result = pac_bayes.certify(KEY, MLP.apply, params, *points, SETTINGS)
    x, y = map(np.asarray, points)
    assert result.drawn.train_error == np.mean(result.predict(x) != y)
    return result.posterior, result.certificate.certificate


def penalty(params):
    return bounds.covering_term(params, INITIAL, margin=1, n=64)


JOBS = {
    "layer_norms": lambda params, points: bounds.layer_norms(params, INITIAL),
    "gradient": lambda params, points: jax.jit(jax.grad(penalty))(params),
    "term": lambda params, points: bounds.pac_bayes_term(
        params, INITIAL, margin=1, n=64, apply_fn=MLP.apply, example=points.x
    ),
    "report": lambda params, points: [
        row.value for row in bounds.report(MLP.apply, params, *points, INITIAL).rows
    ],
    "certify": certified,
    "evaluate": lambda params, points: training.evaluate(MLP, params, points),
    "train": trained,
    "train any": lambda params, points: trained(params, points, Constrained()),
    "train_epoch": lambda params, points: training.train_epoch(
        MLP, SGD, params, SGD.init(params), points
    ),
}


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(np.float64(ours), theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
@pytest.mark.slow
def test_sharded_arrays_give_what_whole_ones_give(job):
    expected = job(PARAMS, SAMPLE)
    for kind, is_set in (AxisType.Explicit, 0), (AxisType.Explicit, 1), (AxisType.Auto, 1):
        mesh = jax.make_mesh((DEVICES,), ("data",), (kind,))
        sharded = jax.device_put((PARAMS, SAMPLE), NamedSharding(mesh, PartitionSpec("data")))
        with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
            assert_close(job(*sharded), expected, 1e-5)


def test_a_loaded_certificate_predicts_under_a_mesh(tmp_path):
    result = pac_bayes.certify(KEY, MLP.apply, PARAMS, *SAMPLE, SETTINGS)
    mesh = jax.make_mesh((DEVICES,), ("data",))
    with jax.set_mesh(mesh):
        x = jax.device_put(SAMPLE.x, NamedSharding(mesh, PartitionSpec("data")))
        found = experiments.load_certificate(result.save(tmp_path), MLP).predict(x)
    np.testing.assert_array_equal(found, result.predict(SAMPLE.x))


def test_a_simulation_runs_under_a_mesh():
    def errors():
        setting = surrogate.Setting(m=10, noise_dim=100, k1=2.0, k2_squared=9)
        return surrogate.simulate(KEY, setting, trials=4)

    with jax.set_mesh(jax.make_mesh((DEVICES,), ("data",))):
        found = errors()
    assert_close(found, errors(), 1e-5)


@pytest.mark.usefixtures("numpy_semantics")
@pytest.mark.parametrize("name", ["train", "train any", "train_epoch"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_trained_as_float32_is_and_then_rounded(name, dtype):
    half = jax.tree.map(lambda x: x.astype(dtype), PARAMS)
    found = JOBS[name](half, SAMPLE)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {np.dtype(dtype)}
    expected = JOBS[name](jax.tree.map(np.float32, half), SAMPLE)
    assert_close(found, expected, float(jnp.finfo(dtype).eps))


@pytest.mark.usefixtures("numpy_semantics")
@pytest.mark.parametrize(
    "job",
    [
        lambda: trained(PARAMS, SAMPLE),
        lambda: theory.fitted_rademacher(KEY, MLP.apply, PARAMS, SAMPLE.x, draws=3, steps=1),
        lambda: bounds.report(MLP.apply, PARAMS, *SAMPLE, measures=["hessian_trace"]).rows[0].value,
    ],
    ids=["shuffling", "signs", "trace"],
)
def test_random_streams_are_the_same_under_x64(job):
    expected = job()
    with jax.enable_x64():
        assert_close(job(), expected, 1e-5)
