"""Whole sweeps: their time, their memory, their compilation, and how those grow."""

import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from uc_jax.benchmark.launches import count_launches
from uc_jax.benchmark.measurement import Measurement, speedup
from uc_jax.benchmark.schedule import replay
from uc_jax.benchmark.timing import Process, run_command
from uc_jax.benchmark.training import seconds_per_step
from uc_jax.experiments import SweepConfig, run_sweep
from uc_jax.experiments.sweep.config import AXES

_SMALL = ["sweep", "--input_dims=100", "--sizes=256"]


def default_sweep_in_lanes() -> Iterator[Measurement]:
    """Counts that hold for an accelerator, and need none."""
    config = SweepConfig()
    if launches := count_launches(config):
        details = {"rest_of_a_tick": launches.tick, "round_of_scoring": launches.round}
        yield Measurement("launches_in_a_step", launches.step, "", "at most", 3.5, {**details})
    # Every shape occurs in the first epoch of one seed.
    short, _ = _run(["sweep", "--strategy=lanes", "--cores=1", "--seeds=1", "--max_epochs=1"])
    yield Measurement("programs_compiled", short.programs, "", "at most", 8, {})
    table = _run(["sweep"])[1]
    epochs = dict(zip(table[list(AXES)].itertuples(index=False), table["epochs"], strict=True))
    one, eight = (replay(config, epochs, devices) for devices in (1, 8))
    yield Measurement("busy_lanes_on_1_device", 100 * one.busy, "%", "at least", 60, {})
    yield Measurement("rows_scored_over_needed", one.rows_scored, "×", "at most", 3, {})
    yield Measurement("ticks_on_1_device", one.ticks, "×", "at most", 1.3, {})
    yield Measurement("ticks_on_8_devices", eight.ticks, "×", "at most", 1.1, eight._asdict())


def second_run() -> Iterator[Measurement]:
    """Tracing and lowering are never cached, and count here."""
    with tempfile.TemporaryDirectory() as cache:
        runs = [_run([*_SMALL, "--seeds=1", f"--compile_cache={cache}"])[0] for _ in range(2)]
    seconds = {"first": runs[0].compile_seconds, "second": runs[1].compile_seconds}
    yield speedup("compiling_with_a_warm_cache", 2, seconds)


def sweep_process(config: SweepConfig, rounds: int) -> Iterator[Measurement]:
    def best_scan() -> float:
        return min(seconds_per_step(config, rounds, ["plain", "vmapped"]).values())

    before = best_scan()
    grid = [f"--sizes={','.join(map(str, config.sizes))}", f"--seeds={config.seeds}"]
    process, table = _run(["sweep", "--input_dims=100", "--stopping=validation", *grid])
    plain = (before + best_scan()) / 2
    seconds = {"plain_steps": plain * _steps(table), "process": process.seconds}
    result = speedup("sweep_process_vs_plain_steps", 2, seconds)
    yield result._replace(details=result.details | {"steps": _steps(table), "runs": len(table)})


def scaling() -> Iterator[Measurement]:
    few, many = (_run([*_SMALL, f"--seeds={seeds}"])[0].peak_gigabytes for seeds in (10, 100))
    details = {"few_gigabytes": few, "many_gigabytes": many}
    yield Measurement("memory_with_ten_times_the_runs", many / few, "×", "at most", 1.2, details)
    base = SweepConfig(input_dims=(100,), sizes=(2048,), seeds=2)
    _seconds_per_step(base)
    usual = _seconds_per_step(base)
    for name, larger in (
        ("seeds", dataclasses.replace(base, seeds=20)),
        ("m", dataclasses.replace(base, sizes=(20_480,))),
    ):
        details = {
            "step_seconds": usual,
            "larger_step_seconds": (found := _seconds_per_step(larger)),
        }
        yield Measurement(
            f"step_time_with_ten_times_the_{name}", found / usual, "×", "at most", 1.2, details
        )


def _run(arguments: list[str]) -> tuple[Process, pd.DataFrame]:
    with tempfile.TemporaryDirectory() as out:
        process = run_command([*arguments, f"--out={out}"])
        return process, pd.read_csv(Path(out) / "sweep.csv")


def _steps(table: pd.DataFrame) -> int:
    return int((table["epochs"] * table["n_train"]).sum())


def _seconds_per_step(config: SweepConfig) -> float:
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        steps = _steps(run_sweep(config, out).table)
        return (time.perf_counter() - started) / steps
