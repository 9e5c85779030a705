"""Timing on a machine whose speed drifts."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax


class Process(NamedTuple):
    seconds: float
    peak_gigabytes: float
    compile_seconds: float
    # Those compiled for each device. Release 2d1485c does not tell.
    programs: float = 0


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


def run_command(arguments: Sequence[str], checkout: str | None = None) -> Process:
    """Times `uc-jax` in a process of its own, from its start to its exit, with an empty cache.

    `checkout` is the folder of another version's code, to run in place of this one.
    """
    with tempfile.TemporaryDirectory() as cache:
        command = [
            sys.executable,
            "-m",
            "uc_jax.cli.timed",
            arguments[0],
            f"--compile_cache={cache}",
        ]
        started = time.perf_counter()
        done = subprocess.run(
            [*command, *arguments[1:]], capture_output=True, text=True, cwd=checkout
        )
        seconds = time.perf_counter() - started
    if done.returncode:
        raise ChildProcessError(f"uc-jax {arguments[0]} failed: {done.stderr[-300:]}")
    return Process(seconds, *map(float, done.stdout.splitlines()[-1].split()))
