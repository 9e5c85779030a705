"""Each compiled hot path lowers for CUDA and TPU. That does not show that it runs there."""

import re

import jax
import numpy as np
import optax
import pytest

from uc_jax import _jax, bounds, data, measures, networks, pac_bayes, surrogate, theory
from uc_jax.benchmark import accuracy
from uc_jax.training import MarginStopping
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Method
from uc_jax.training.trainer import Trainee, train_runs

pytestmark = pytest.mark.whole

KEY = jax.random.key(0)
HOT = {
    "steps_from", "_evaluate", "advance_lanes", "_run", "_normals", "scatter",
    "_take_steps", "monte_carlo", "forward", "_rise", "_added",
}  # fmt: skip


def with_no_precision(weights, x):
    return jax.nn.relu(x @ weights[0]) @ weights[1]


def is_static(argument):
    return callable(argument) or isinstance(argument, Method)


@pytest.fixture(scope="module")
def programs():
    """The name, the trace and the lowered texts of each program, in each of its forms."""
    found, call = {}, _jax._call

    def record(plain, by_backend, *args, **kwargs):
        form = _jax.is_outermost() and (plain, *filter(is_static, args))
        if form and form not in found:
            traced = plain.trace(*args, **kwargs)
            # Beside a TPU, what runs under `_jax.float64()` runs on the host's CPU.
            platforms = ["cuda"] if jax.config.jax_enable_x64 else ["cuda", "tpu"]
            texts = {x: traced.lower(lowering_platforms=(x,)).as_text() for x in platforms}
            found[form] = plain.__name__, traced, texts
        return call(plain, by_backend, *args, **kwargs)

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
        weights = [start["params"][f"Dense_{i}"]["kernel"] for i in range(2)]
        bounds.report(with_no_precision, weights, *points, measures=measures.ALL)
    return list(found.values())


def test_no_host_callback_no_coarse_product_and_no_float64_on_a_tpu(programs):
    assert {name for name, *_ in programs} >= HOT
    assert not [name for name, _, texts in programs if "f64" in texts.get("tpu", "")]
    texts = [(name, text) for name, _, each in programs for text in each.values()]
    assert not [name for name, text in texts if "callback" in text]
    pattern = re.compile(r"stablehlo\.(?:dot_general|convolution).*xf32>")
    assert not {name for name, text in texts for x in pattern.findall(text) if "HIGHEST" not in x}


def test_the_lanes_ask_the_host_about_ends_of_epochs_ticks_and_rounds_only(programs):
    for name, traced, _ in programs:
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
