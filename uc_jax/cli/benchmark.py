"""`uc-jax benchmark`."""

import dataclasses
import importlib.util
import os
import sys

from absl.flags import FlagValues

from uc_jax._jax import gpu_to_compile_for
from uc_jax.benchmark.suite import BenchmarkConfig, measure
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
    measurements = []
    for part in config.parts:
        print(f"measuring: {part}", file=sys.stderr, flush=True)
        measurements += measure(config, part)
    report = {
        "config": dataclasses.asdict(config),
        "environment": describe_environment(),
        "measurements": [found._asdict() | {"met": found.met} for found in measurements],
    }
    write_json(folder / "benchmark.json", report)
    rows = [
        [
            found.name,
            f"{found.value:.4g}{found.unit}",
            f"{found.should_be} {found.target:g}{found.unit}",
            "met" if found.met else "missed",
        ]
        for found in measurements
    ]
    inaccurate = [x.name for x in measurements if x.name.endswith("_error") and not x.met]
    environment = report["environment"]
    write_page(folder, "benchmark", {}, rows=rows, inaccurate=inaccurate, environment=environment)
    terminal.print_table(["measurement", "value", "target", ""], rows)
    if "step" in config.parts and not importlib.util.find_spec("torch"):
        print("To compare with PyTorch too, run pip install torch.")
    if "lanes" in config.parts and not gpu_to_compile_for():
        print("To count launches with no GPU, install jax-cuda13-pjrt and set JAX_PLATFORMS=cpu.")
    print(f"The report is {folder / 'report.html'}, and the times are in benchmark.json beside it.")
    # A speed that falls short is a finding, but a wrong number is a failure.
    return int(bool(inaccurate))
