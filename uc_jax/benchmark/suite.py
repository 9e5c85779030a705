"""The parts of the benchmark, each with its target."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from pathlib import Path

from uc_jax import _checks
from uc_jax._options import axis, option, text_option
from uc_jax.benchmark import accuracy, accuracy_of_bounds, commands, jobs, resnet, tracker
from uc_jax.benchmark.bounds import command_gigabytes, seconds_per_report
from uc_jax.benchmark.hessian import against_pyhessian
from uc_jax.benchmark.measurement import Measurement, speedup
from uc_jax.benchmark.monte_carlo import seconds_per_pass
from uc_jax.benchmark.rademacher import seconds_per_estimate
from uc_jax.benchmark.samplers import min_norm_against_numpy, seconds_per_trial
from uc_jax.benchmark.training import seconds_per_step
from uc_jax.benchmark.weights import against_weightwatcher
from uc_jax.experiments import Execution, SweepConfig
from uc_jax.pac_bayes import draws_for_slack
from uc_jax.surrogate import Setting

#: The parts that time a whole command.
COMMANDS = ("job", "certify", "resnet", "study")


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchmarkConfig:
    """Settings of `uc-jax benchmark`."""

    parts: tuple[str, ...] = option(
        ("accuracy", "step", "samplers", "rademacher", "monte_carlo"),
        "The parts to run, or all. On a GPU the default has job (a whole `uc-jax reproduce`), "
        "certify, resnet and study too. There are also bounds, tracker, weights, cache, scaling, "
        "hessian, sweep, and lanes and counts (what sets an accelerator's time).",
    )
    rounds: int = option(15, "How many times to time each implementation. The mean is reported.")
    sizes: tuple[int, ...] = option((8192, 16_384), "The sample sizes of the timed sweep.")
    seeds: int = option(32, "The number of seeds in the timed sweep.")
    release: str = text_option("A checkout of an earlier version, to time each command against.")
    fashion_mnist: str = text_option(
        "The images for certify and study. If they are missing, random ones stand in.",
        "/usr/share/datasets/fashion-mnist",
    )

    def __post_init__(self) -> None:
        if self.release and not Path(self.release, "uc_jax/cli/timed.py").is_file():
            raise _checks.InputError(f"release must be a checkout of uc_jax, not {self.release!r}")
        known = [*_PARTS, "all"]
        parts = axis("parts", self.parts, lambda name, part: _checks.one_of(name, part, known))
        _checks.assign(
            self,
            parts=tuple(part for part in _PARTS if {part, "all"} & set(parts)),
            rounds=_checks.whole("rounds", self.rounds, 1, 1000),
            sizes=self.network().sizes,
            seeds=self.network().seeds,
        )

    def network(self) -> SweepConfig:
        """The config of the sweep that the `step` and `sweep` parts time."""
        return SweepConfig(input_dims=(100,), sizes=self.sizes, seeds=self.seeds)


def measure(config: BenchmarkConfig, part: str) -> Iterator[Measurement]:
    """Runs one part of the benchmark, and yields its measurements with their targets."""
    return _PARTS[part](config)


def _accuracy(config: BenchmarkConfig) -> Iterator[Measurement]:
    errors = accuracy.relative_errors(width=1000, input_dim=100)
    pairs, monte_carlo = accuracy_of_bounds.of_certificates()
    pairs = accuracy_of_bounds.of_measures() | accuracy_of_bounds.of_images() | pairs
    for name, error in (errors | accuracy.errors_of(pairs)).items():
        yield Measurement(f"{name}_error", error, "", "at most", 1e-4, {})
    for name, off in (accuracy.standard_errors_off() | {"monte_carlo": monte_carlo}).items():
        yield Measurement(f"{name}_error", off, " s.e.", "at most", 4, {})


def _timed(config: BenchmarkConfig, *names: str) -> Iterator[Measurement]:
    for name in names:
        yield from commands.timed(name, config.fashion_mnist, config.release)


def _counts(config: BenchmarkConfig) -> Iterator[Measurement]:
    for name in "reproduce", "certify_images", "resnet18", "study":
        yield from commands.counted(name, config.fashion_mnist)


def _step(config: BenchmarkConfig) -> Iterator[Measurement]:
    ours = "lanes" if Execution().in_lanes() else "blocked"
    names = ["plain", "vmapped", "pytorch", "floor", ours]
    seconds = seconds_per_step(config.network(), config.rounds, names)
    details = {f"{name}_seconds": time for name, time in seconds.items()}
    best = min(seconds["plain"], seconds["vmapped"]) / seconds[ours]
    yield Measurement(
        "step_vs_best_plain_scan", best, "×", "at least", 2 if ours == "lanes" else 4, details
    )
    if "pytorch" in seconds:
        yield speedup(
            "step_vs_pytorch_eager", 70, {name: seconds[name] for name in ("pytorch", ours)}
        )
    yield Measurement("step_over_floor", seconds[ours] / seconds["floor"], "×", "at most", 2, {})


def _samplers(config: BenchmarkConfig) -> Iterator[Measurement]:
    seconds = seconds_per_trial(Setting(100, 5000), {"numpy": 50, "direct": 50}, config.rounds)
    yield speedup("direct_vs_numpy", 2, seconds)
    seconds = seconds_per_trial(Setting(100, 10**5), {"direct": 5, "exact": 2000}, config.rounds)
    yield speedup("exact_vs_direct", 500, seconds)
    noisy = Setting(100, 1000, k1=5, k2_squared=9, label_noise=0.1)
    seconds, off = min_norm_against_numpy(noisy, 200, min(config.rounds, 5))
    yield speedup("min_norm_vs_numpy", 2, seconds)
    yield Measurement("min_norm_means_error", off, " s.e.", "at most", 4, {})


def _rademacher(config: BenchmarkConfig) -> Iterator[Measurement]:
    seconds = seconds_per_estimate(1000, 10_000, 10_000, config.rounds)
    product = seconds.pop("product")
    result = speedup("rademacher_vs_numpy", 1, seconds)
    yield result._replace(details=result.details | {"product_seconds": product})


def _bounds(config: BenchmarkConfig) -> Iterator[Measurement]:
    yield Measurement("bounds_memory", command_gigabytes(60_000, 1024), " GB", "at most", 2, {})
    # A round takes most of a minute.
    seconds = seconds_per_report(60_000, 1024, min(config.rounds, 2))
    details = {f"{name}_seconds": time for name, time in seconds.items()}
    passes = (seconds["report"] - seconds["svd"]) / seconds["forward"]
    yield Measurement("bounds_in_forward_passes", passes, "×", "at most", 3, details)
    growth = seconds["ten_times"] / seconds["report"]
    yield Measurement("bounds_on_ten_times_the_data", growth, "×", "at most", 10, {})


def _resnet(config: BenchmarkConfig) -> Iterator[Measurement]:
    yield from _timed(config, "resnet18")
    seconds = resnet.seconds_per_reading({"21_layers": 2, "213_layers": 26}, min(config.rounds, 3))
    details = {f"{name}_seconds": time for name, time in seconds.items()}
    growth = seconds["213_layers"] / seconds["21_layers"]
    yield Measurement("reading_ten_times_the_layers", growth, "×", "at most", 12, details)


def _monte_carlo(config: BenchmarkConfig) -> Iterator[Measurement]:
    points, draws = 60_000, draws_for_slack(error=0.1, slack=0.002)
    each = seconds_per_pass(points, 200, min(config.rounds, 5))
    # A pass that shares one weight sample among all points counts as one Monte Carlo draw.
    passes = {"one_draw": draws, "own_draws": math.ceil(draws / points)}
    result = speedup("monte_carlo_vs_one_draw", 1000, {x: each[x] * passes[x] for x in passes})
    for name in passes:
        result.details.update({f"{name}_passes": passes[name], f"{name}_pass_seconds": each[name]})
    yield result


_PARTS: dict[str, Callable[[BenchmarkConfig], Iterator[Measurement]]] = {
    "job": lambda config: _timed(config, "reproduce"),
    "certify": lambda config: _timed(config, "certify_table", "certify_images"),
    "study": lambda config: _timed(config, "study"),
    "counts": _counts,
    "lanes": lambda config: jobs.default_sweep_in_lanes(),
    "scaling": lambda config: jobs.scaling(),
    "bounds": _bounds,
    "tracker": lambda config: tracker.measurements(config.rounds),
    "resnet": _resnet,
    "hessian": lambda config: against_pyhessian(min(config.rounds, 2)),
    "weights": lambda config: against_weightwatcher(),
    "cache": lambda config: jobs.second_run(),
    "sweep": lambda config: jobs.sweep_process(config.network(), config.rounds),
    "accuracy": _accuracy,
    "step": _step,
    "samplers": _samplers,
    "rademacher": _rademacher,
    "monte_carlo": _monte_carlo,
}
