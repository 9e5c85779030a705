"""Timing on a machine whose speed drifts."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax


class Process(NamedTuple):
    seconds: float
    peak_gigabytes: float
    compile_seconds: float
    programs: float


def mean_seconds(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each contender's mean time. They take turns, after an uncounted round that compiles.

    It is the mean and not the minimum, so that it can be compared with a whole process's time.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            started = time.perf_counter()
            jax.block_until_ready(contender())
            times[name].append(time.perf_counter() - started)
    return {name: statistics.fmean(seconds[1:]) for name, seconds in times.items()}


def run_command(
    arguments: Sequence[str],
    checkout: str | None = None,
    *,
    options: Sequence[str] = (),
    settings: Mapping[str, str] | None = None,
) -> Process:
    """Times `uc-jax` in a process of its own, from its start to its exit, with an empty cache.

    Args:
        arguments: the command and its flags. With no `--out`, its results are thrown away.
        checkout: the folder of another version's code, to run in place of this one.
        options: those of `uc_jax.cli.timed`.
        settings: environment variables to add.
    """
    with tempfile.TemporaryDirectory() as folder:
        own = {"--compile_cache": Path(folder, "cache"), "--out": Path(folder, "out")}
        given = {flag.partition("=")[0] for flag in arguments}
        flags = [f"{flag}={path}" for flag, path in own.items() if flag not in given]
        command = [sys.executable, "-m", "uc_jax.cli.timed", *options, *arguments, *flags]
        environment, started = {**os.environ, **(settings or {})}, time.perf_counter()
        # This command set it, and another version must not gain by that.
        environment.pop("OPENBLAS_THREAD_TIMEOUT", None)
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=checkout, env=environment
        )
        seconds = time.perf_counter() - started
    if done.returncode:
        raise ChildProcessError(f"uc-jax {arguments[0]} failed: {done.stderr[-300:]}")
    return Process(seconds, *map(float, done.stdout.splitlines()[-1].split()))
