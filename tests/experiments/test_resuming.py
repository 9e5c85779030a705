"""Whatever stops a sweep, the same call gives the table of an undisturbed one."""

import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from uc_jax import _jax, experiments, pac_bayes, runs
from uc_jax.experiments import Execution
from uc_jax.experiments.sweep import measurements
from uc_jax.experiments.sweep.config import run_name
from uc_jax.experiments.sweep.grid import expected_cost
from uc_jax.runs import runner
from uc_jax.runs.resuming import RunInProgress
from uc_jax.runs.shares import balanced

LANES = Execution(strategy="lanes", lanes=4)
FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"


@pytest.fixture(scope="module")
def tables(sweep, tmp_path_factory):
    """Both are made here, since another module may compile with other options."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("single", "lanes")}
    for name, folder in folders.items():
        experiments.run_sweep(sweep.config, folder, execution=Execution(strategy=name, lanes=4))
    return folders


def contents(folder):
    arrays = [experiments.load_run(x).history.to_csv() for x in sorted(folder.glob("runs/sweep/*"))]
    return (folder / "sweep.csv").read_text(), arrays


@pytest.mark.slow
def test_the_strategies_agree_on_short_runs(tables):
    """SGD at the paper's rate amplifies rounding, so long runs part ways."""
    single, lanes = (pd.read_csv(folder / "sweep.csv") for folder in tables.values())
    short = single["stopping"] == "validation"
    pd.testing.assert_frame_equal(single[short], lanes[short], rtol=1e-3)
    assert (lanes["status"] == "ok").all()


@pytest.mark.slow
def test_shards_in_lanes_give_the_same_bytes(sweep, tables, tmp_path):
    for index in range(2):
        experiments.run_sweep(sweep.config, tmp_path, shard=(index, 3), execution=LANES)
    experiments.run_sweep(sweep.config, tmp_path, execution=LANES)
    assert contents(tmp_path) == contents(tables["lanes"])


@pytest.mark.slow
def test_runs_in_the_same_lanes_keep_their_own_varied_settings(small_sweep, tmp_path):
    grid = {"sizes": (100,), "seeds": 1, "stopping": ("validation",), "vary": {"patience": [5, 1]}}
    table = experiments.run_sweep(small_sweep(**grid), tmp_path, execution=LANES).table
    assert (table["epochs"] - table["best_epoch"]).tolist() == [5, 1]


@pytest.mark.parametrize("strategy", ["single", "lanes"])
@pytest.mark.slow
def test_after_a_full_disk_runs_go_on_from_their_checkpoints(
    sweep, tables, tmp_path, monkeypatch, caplog, strategy
):
    writes, full, threads = itertools.count(), threading.Event(), set(threading.enumerate())
    checkpoints = tmp_path / "runs/unfinished/sweep"

    def fsync(file):
        if full.is_set() or (next(writes) > 5 and len(list(checkpoints.glob("*.npz"))) > 1):
            full.set()
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        eager = Execution(strategy=strategy, lanes=4, checkpoint_seconds=0)
        with pytest.raises(OSError, match="No space"):
            experiments.run_sweep(sweep.config, tmp_path, execution=eager)
        for thread in set(threading.enumerate()) - threads:
            thread.join()
    intact = list(checkpoints.glob("*.npz"))
    damaged = (
        checkpoints
        / f"{min(set(map(run_name, sweep.config.runs())) - {x.stem for x in intact})}.npz"
    )
    (tmp_path / "runs/sweep" / damaged.name).unlink(missing_ok=True)
    damaged.write_bytes(b"PK")
    leftover = tmp_path / f"runs/sweep/.a.npz.{'0' * 32}.partial"
    os.utime(shutil.copy(damaged, leftover), (0, 0))

    first_seen, see = {}, RunInProgress.see

    def watch(run, snapshot):
        first_seen.setdefault(run.run.name, snapshot.epoch)
        see(run, snapshot)

    monkeypatch.setattr(RunInProgress, "see", watch)
    experiments.run_sweep(sweep.config, tmp_path, execution=eager)
    assert first_seen[damaged.stem] == 1 < min(first_seen[path.stem] for path in intact)
    assert f"{damaged} is damaged" in caplog.text
    assert contents(tmp_path) == contents(tables[strategy])
    assert not leftover.exists()
    assert not list(tmp_path.glob("runs/unfinished/*/*"))


@pytest.mark.slow
def test_the_lanes_train_every_run_while_the_hosts_work_is_held_up(sweep, tmp_path, monkeypatch):
    trained, train, measure = threading.Event(), runner.train_runs, measurements.record_of

    def train_and_tell(*arguments, **options):
        yield from train(*arguments, **options)
        trained.set()

    def measure_late(*arguments):
        assert trained.wait(60), "the lanes waited for a run to be measured"
        return measure(*arguments)

    monkeypatch.setattr(runner, "train_runs", train_and_tell)
    monkeypatch.setattr(measurements, "record_of", measure_late)
    table = experiments.run_sweep(sweep.config, tmp_path, execution=LANES).table
    assert len(table) == len(sweep.table) > LANES.lanes


@pytest.mark.parametrize(("memory", "lanes"), [(None, 4), (80e9, 42), (1e9, 16), (1e6, 1)])
def test_an_accelerator_gets_lanes_that_fit_its_memory(monkeypatch, memory, lanes):
    monkeypatch.setattr(_jax, "accelerator_bytes", lambda: memory)
    assert Execution().in_lanes() == bool(memory)
    sizes = [run.m for run in experiments.SweepConfig().runs()]
    assert runner.lane_count(sizes, 20_000_000, memory) == lanes


@pytest.mark.slow
def test_on_an_accelerator_all_small_dimensions_share_the_lanes(small_sweep, tmp_path, monkeypatch):
    grid = {"input_dims": (2, 3), "sizes": (100,), "stopping": ("validation",), "seeds": 1}
    config = small_sweep(**grid, batch_size=10)
    single = Execution(strategy="single")
    expected = experiments.run_sweep(config, tmp_path / "single", execution=single)
    calls, train = [], runner.train_runs
    monkeypatch.setattr(_jax, "accelerator_bytes", lambda: 2**32)
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(runner, "train_runs", lambda *x, **z: calls.append(z) or train(*x, **z))
    found = experiments.run_sweep(config, tmp_path / "lanes")
    assert calls == [{"lanes": 2, "rows": 100, "input_dim": 128}]
    pd.testing.assert_frame_equal(found.table, expected.table, rtol=1e-3)
    for run, curve in expected.curves.items():
        pd.testing.assert_frame_equal(found.curves[run], curve, rtol=1e-3)


def test_shares_of_the_papers_grid_cost_alike():
    costs = {run: expected_cost(run) for run in experiments.SweepConfig().runs()}
    shares = balanced(costs, 7)
    assert sorted(name for share in shares for name in share) == sorted(costs)
    loads = [sum(map(costs.get, share)) for share in shares]
    assert max(loads) < 1.01 * min(loads)


def test_a_folder_of_format_1_opens_whole(tmp_path, caplog):
    """Never make this folder again: later versions must read it as it is."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    stored = {name: pd.read_csv(folder / f"{name}.csv") for name in ("sweep", "surrogate")}
    table = experiments.load_sweep_table(folder).replace("", np.nan)
    pd.testing.assert_frame_equal(table[stored["sweep"].columns], stored["sweep"])
    network = experiments.SweepConfig(
        input_dims=(2,), sizes=(50,), seeds=1, width=4, test_size=100, max_epochs=20
    )
    linear = experiments.SurrogateConfig(**TINY_SURROGATE)
    told = []
    experiments.run_sweep(network, folder, progress=lambda *counts: told.append(counts))
    experiments.run_surrogate(linear, folder, progress=lambda *counts: told.append(counts))
    assert all(done == total for done, total in told)
    for name, before in stored.items():
        pd.testing.assert_frame_equal(pd.read_csv(folder / f"{name}.csv")[before.columns], before)

    path = folder / "runs/sweep/d2_margin_m50_seed0.npz"
    run = experiments.load_run(path)
    kernel = jax.device_put(runs.load_weights(path), jax.devices()[-1])["params"]["Dense_0"][
        "kernel"
    ]
    assert np.linalg.norm(kernel) == pytest.approx(run.row["layer1_frobenius"])
    certified = experiments.load_certificate(folder / "certificate")
    kl = pac_bayes.kl_divergence(certified.posterior, certified.prior)
    assert kl == pytest.approx(certified.certificate.kl)
    assert not experiments.verify_certificate(jax.random.key(0), folder / "certificate").faults


TINY_SURROGATE = {
    "trials": 4,
    "repeats": 1,
    "sampler": "exact",
    "fixed_m": 10,
    "fixed_noise_dim": 100,
    "sample_sizes": (10,),
    "noise_dims": (100,),
    "margin_dims": (100,),
    "noise_ratios": (3.0,),
}
