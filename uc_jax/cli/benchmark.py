"""`uc-jax benchmark`."""

import dataclasses
import importlib.util
import os
import sys

import jax
from absl.flags import FlagValues

from uc_jax._jax import gpu_to_compile_for
from uc_jax.benchmark.measurement import Measurement
from uc_jax.benchmark.suite import COMMANDS, BenchmarkConfig, measure
from uc_jax.cli import flags, terminal
from uc_jax.cli.devices import Devices
from uc_jax.figures.page import write_page
from uc_jax.runs import describe_environment
from uc_jax.storage.files import write_json


def define_flags() -> FlagValues:
    return flags.define(BenchmarkConfig, out="results-benchmark")


def run(values: FlagValues) -> int:
    config = flags.build(BenchmarkConfig, values)
    folder = flags.destination(values, "benchmark report").folder()
    # By default JAX takes most of a GPU's memory, which the timed commands need too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    Devices(compile_cache="none").start()
    if jax.default_backend() == "gpu" and not values["parts"].present:
        config = dataclasses.replace(config, parts=(*config.parts, *COMMANDS))
    measurements, failures = list[Measurement](), dict[str, str]()
    for part in config.parts:
        print(f"measuring: {part}", file=sys.stderr, flush=True)
        try:
            measurements.extend(measure(config, part))
        except Exception as error:
            # The other parts still show what works on this device.
            failures[part] = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    report = {
        "config": dataclasses.asdict(config),
        "environment": describe_environment(),
        "measurements": [found.as_json() for found in measurements],
        "failures": failures,
    }
    write_json(folder / "benchmark.json", report)
    rows = [*map(_row, measurements), *([part, "failed", "", "missed"] for part in failures)]
    inaccurate = [x.name for x in measurements if x.name.endswith("_error") and not x.met]
    environment = describe_environment()
    write_page(folder, "benchmark", {}, rows=rows, inaccurate=inaccurate, environment=environment)
    print("For a bug report, paste this block:\n```text")
    print(*(f"{name}: {value}" for name, value in environment.items()), sep="\n")
    terminal.print_table(["measurement", "value", "target", ""], rows)
    print(*(f"{part}: {error}" for part, error in failures.items()), "```", sep="\n")
    if "step" in config.parts and not importlib.util.find_spec("torch"):
        print("To compare with PyTorch too, run pip install torch.")
    if {"lanes", "counts"} & set(config.parts) and not gpu_to_compile_for():
        print(
            "To compile for an H100 with none, install jax-cuda13-pjrt and set JAX_PLATFORMS=cpu."
        )
    print(f"The report is {folder / 'report.html'}, and the times are in benchmark.json beside it.")
    # A speed that falls short is a finding, but a wrong number is a failure.
    return int(bool(inaccurate or failures))


def _row(found: Measurement) -> list[str]:
    judged = ["", ""]
    if found.target is not None:
        target = f"{found.should_be} {found.target:.3g}{found.unit}"
        judged = [target, "met" if found.met else "missed"]
    return [found.name, f"{found.value:.4g}{found.unit}", *judged]
