"""Each compiled hot path lowers for CUDA and TPU. That does not show that it runs there."""

import re

import jax
import numpy as np
import optax
import pytest

from uc_jax import _jax, data, networks, pac_bayes, surrogate, theory
from uc_jax.benchmark import accuracy
from uc_jax.training import MarginStopping
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Method
from uc_jax.training.trainer import Trainee, train_runs

pytestmark = pytest.mark.whole

KEY = jax.random.key(0)
HOT = {
    "steps_from", "_evaluate", "_end_epoch", "advance_lanes",
    "_run", "_normals", "_stretch", "_logits", "_scatter"
}  # fmt: skip


@pytest.fixture(scope="module")
def programs():
    """The first call of each package program, in each of its forms."""
    traced, call = {}, _jax._call

    def record(plain, guarded, *args, **kwargs):
        if _jax.is_outermost():
            form = plain.__name__, *(x for x in args if callable(x) or isinstance(x, Method))
            if form not in traced:
                traced[form] = plain.trace(*args, **kwargs)
        return call(plain, guarded, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_jax, "_call", record)
        accuracy.relative_errors(32, 3)
        accuracy.standard_errors_off()
        theory.empirical_rademacher(KEY, np.eye(3), draws=10)
        data.scattering_features(np.zeros((1, 9, 12, 2)))
        points, model = data.sample_spheres(KEY, 20, 3), networks.MLP(width=32)
        start = model.init(KEY, points.x[0])
        method = Method(model, optax.sgd(0.1, 0.9), networks.softmax_loss, 4, shuffle=True)
        run = Trainee(points, MarginStopping(), Snapshot.initial(method.optimizer, start))
        next(train_runs(method, [run], lanes=2))
        settings = pac_bayes.Settings(prior="learnt", steps=1, prior_steps=1, draws=1)
        pac_bayes.certify(KEY, model.apply, start, *points, settings)
    return traced


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_float64_no_host_callback_and_no_coarse_product(programs, platform):
    assert {name for name, *_ in programs} >= HOT
    for (name, *_), traced in programs.items():
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert not re.search(r"f64|callback", text), name
        if name in HOT:
            for product in re.findall(r"stablehlo\.dot_general.*", text):
                assert "HIGHEST" in product, (name, product)


def test_the_lanes_ask_the_host_about_ends_of_epochs_ticks_and_rounds_only(programs):
    for (name, *_), traced in programs.items():
        if name == "advance_lanes":
            assert str(traced.jaxpr).count("while[") == 3


def test_the_surrogates_chunks_follow_the_devices_memory_and_change_no_trial(monkeypatch):
    def simulate():
        return surrogate.simulate(KEY, surrogate.Setting(10, 90), trials=40, sampler="direct")

    whole, chunks, run = simulate(), [], surrogate.simulation._run
    monkeypatch.setattr(_jax, "accelerator_bytes", lambda: 64 * 5 * 100 * 510 * 8)
    monkeypatch.setattr(surrogate.simulation, "_run", lambda *x: chunks.append(x[-1]) or run(*x))
    np.testing.assert_allclose(simulate(), whole, rtol=1e-4, atol=1e-4)
    assert chunks == [5]
