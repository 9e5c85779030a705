"""The benchmark compares like with like, and reports what it timed. No test asserts a speed."""

import json

import jax
import numpy as np
import pytest
from scipy import stats

from uc_jax import cli, data, experiments, networks, surrogate, theory
from uc_jax.benchmark import (
    accuracy,
    accuracy_of_bounds,
    bounds,
    commands,
    pytorch,
    rademacher,
    resnet,
    samplers,
    suite,
    timing,
    training,
)

pytestmark = pytest.mark.whole

TINY = experiments.SweepConfig(input_dims=(3,), sizes=(100,), width=32, test_size=500)


def test_the_numpy_baseline_does_the_samplers_work():
    setting = surrogate.Setting(m=12, noise_dim=150, k1=2, k2_squared=3)
    draws = surrogate.Trials(*samplers.numpy_loop(setting, 2000).T)
    laws = surrogate.exact_laws(setting)
    for name in "negated_margin", "test_error", "negated_error", "reflected_error":
        values = getattr(draws, name)
        assert values.mean() == pytest.approx(getattr(laws, name), abs=4 * stats.sem(values))


@pytest.mark.slow
def test_the_lstsq_loop_has_the_mean_errors_of_min_norm():
    setting = surrogate.Setting(m=10, noise_dim=30, k1=2, k2_squared=3, label_noise=0.1)
    assert samplers.min_norm_against_numpy(setting, trials=1000, rounds=1)[1] < 4


def test_the_mean_time_leaves_out_the_round_that_compiles(monkeypatch):
    clock = iter([0, 1, 10, 15, 20, 23])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: next(clock))
    assert timing.mean_seconds({"only": lambda: None}, rounds=2) == {"only": 4}


@pytest.mark.parametrize(
    ("should_be", "value", "met"),
    [("at least", 3, True), ("at least", 1, False), ("at most", 3, False), ("at most", 1, True)],
)
def test_a_target_can_be_missed(should_be, value, met):
    assert suite.Measurement("name", value, "×", should_be, 2, {}).met is met


def test_a_failed_process_is_not_timed():
    with pytest.raises(ChildProcessError, match="unknown command"):
        timing.run_command(["nothing"])


def test_the_command_reports_a_ratio_of_its_times(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(training, "_SIDE", 64)
    monkeypatch.setattr(suite.BenchmarkConfig, "network", lambda _: TINY)
    assert cli.main(["benchmark", "--parts=step", "--rounds=1", f"--out={tmp_path}"]) == 0
    found, *_, floor = json.loads((tmp_path / "benchmark.json").read_text())["measurements"]
    seconds = {name.removesuffix("_seconds"): time for name, time in found["details"].items()}
    assert found["value"] == min(seconds["plain"], seconds["vmapped"]) / seconds["blocked"]
    assert floor["value"] == seconds["blocked"] / seconds["floor"]
    assert found["name"] in capsys.readouterr().out
    assert found["name"] in (tmp_path / "report.html").read_text()
    assert training.seconds_per_step(TINY, 1, ["lanes"])["lanes"] > 0


def test_the_accuracy_checks_pass_here_and_would_see_a_coarse_product(monkeypatch):
    assert max(accuracy.relative_errors(32, 3).values()) < 1e-4
    assert max(accuracy.standard_errors_off().values()) < 4
    exact = accuracy.numpy_sgd

    def on_ten_bits(params, points, rate):
        return exact(params, points._replace(x=np.float16(points.x)), rate)

    monkeypatch.setattr(accuracy, "numpy_sgd", on_ten_bits)
    assert accuracy.relative_errors(32, 3)["blocked_sgd"] > 1e-4


def test_measures_features_and_certificates_are_those_of_float64():
    pairs, off = accuracy_of_bounds.of_certificates()
    pairs |= accuracy_of_bounds.of_measures() | accuracy_of_bounds.of_images()
    assert max(accuracy.errors_of(pairs).values()) < 1e-4
    assert off < 4


def test_a_device_that_ignores_the_precision_asked_of_it_is_found_out(coarse_products):
    errors = accuracy.relative_errors(31, 3)
    assert min(errors["margins"], errors["plain_sgd"]) > 1e-4


def test_a_part_that_fails_is_in_the_block_and_stops_no_other(tmp_path, capsys, monkeypatch):
    def failing(config):
        yield suite.Measurement("before", np.nan, " s", "at most", None, {})
        raise RuntimeError("no kernel image")

    monkeypatch.setitem(suite._PARTS, "job", failing)
    monkeypatch.setitem(suite._PARTS, "step", lambda _: [suite.speedup("after", 2, {1: 3, 2: 1})])
    assert cli.main(["benchmark", "--parts=job,step", f"--out={tmp_path}"]) == 1
    block = capsys.readouterr().out.split("```")[1]
    for text in "before", "after", "job: RuntimeError: no kernel image", f"jax: {jax.__version__}":
        assert text in block
    assert "Targets met: 1 of 2" in (tmp_path / "report.html").read_text()


def test_on_an_accelerator_a_command_is_timed_beside_the_cpu_and_a_release(monkeypatch):
    def run(arguments, checkout=None, settings=None):
        assert data.load_data(arguments[1].removeprefix("--data=")).x.shape == (569, 30)
        return timing.Process(40 if checkout else 30 if settings else 10, 1, 1, 5)

    monkeypatch.setattr(commands, "run_command", run)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    found = {x.name: x.value for x in commands.timed("certify_table", "", "earlier")}
    assert (found["certify_table_vs_release"], found["certify_table_vs_cpu"]) == (4, 3)


def test_the_pytorch_baseline_takes_the_same_steps():
    pytest.importorskip("torch")
    points = data.sample_spheres(jax.random.key(0), 50, 3)
    params = networks.MLP(width=32).init(jax.random.key(0), points.x[0])
    exact = accuracy.numpy_sgd(params, points, 0.2)["params"]["Dense_1"]["bias"]
    np.testing.assert_allclose(pytorch.eager_steps(params, points, 0.2)(), exact, atol=1e-5)


def test_the_numpy_rademacher_baseline_estimates_the_same_number():
    table = np.random.default_rng(1).random((5, 8), np.float32)
    exact = float(theory.exact_rademacher(table))
    assert rademacher.numpy_estimate(table, 100_000) == pytest.approx(exact, abs=3e-3)
    assert min(rademacher.seconds_per_estimate(5, 8, 10, rounds=1).values()) > 0


def test_the_forward_baseline_is_the_network():
    model, x = (
        networks.MLP(width=4, depth=3),
        np.random.default_rng(0).random((2050, 3), np.float32),
    )
    params = model.init(jax.random.key(0), x)
    np.testing.assert_allclose(bounds.numpy_forward(params, x), model.apply(params, x), atol=1e-5)


def test_the_benchmarks_resnet_has_the_size_of_resnet18():
    images = jax.ShapeDtypeStruct((1, 224, 224, 3), np.float32)
    shapes = jax.eval_shape(resnet.ResNet().init, jax.random.key(0), images)
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == 11_689_512
