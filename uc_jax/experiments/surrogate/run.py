"""Runs the surrogate experiment, and tabulates each quantity beside any exact value."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax._keys import identity_key
from uc_jax._options import assumed_settings, run_settings
from uc_jax._tracing import host_only
from uc_jax.experiments.surrogate import parts
from uc_jax.experiments.surrogate.config import SurrogateConfig
from uc_jax.runs.finishing import Progress, finish_runs
from uc_jax.runs.folder import PathLike, Record, RunFile, Store, open_store
from uc_jax.runs.hosts import is_first_host
from uc_jax.runs.pool import map_on_devices
from uc_jax.runs.shares import shard_of
from uc_jax.storage.files import inert, write_table
from uc_jax.surrogate import Setting, Trials, choose_sampler, exact_laws, gap_bounds, simulate
from uc_jax.surrogate.distributions import Noise
from uc_jax.surrogate.learners import Learner

ERRORS = "train_error", "test_error", "negated_error", "reflected_error"


class SurrogateResults(NamedTuple):
    """The results of `run_surrogate`.

    Attributes:
        config: the settings.
        table: a row for each point of each curve, as in `surrogate.csv`. A simulated quantity such
            as `test_error` has its standard error in `test_error_stderr`, and its exact value in
            `test_error_exact`. Another law or learner than the paper's has only the errors, with no
            exact values. It lacks `negated_error` if the noise is not symmetric, and
            `reflected_error` if it is not Gaussian.
        environments: the distinct `runs.describe_environment()` values of the runs.
    """

    config: SurrogateConfig
    table: pd.DataFrame
    environments: list[dict[str, str]]

    def series(self, name: str) -> pd.DataFrame:
        """Selects one curve from the table.

        Args:
            name: a key of `SurrogateConfig.series()`, such as `vary_m`.

        Returns:
            That curve's rows.
        """
        return self.table[self.table["series"] == name]


@host_only("surrogate.simulate")
def run_surrogate(
    config: SurrogateConfig,
    out: PathLike,
    *,
    learner: Learner | None = None,
    noise: Noise | None = None,
    shard: tuple[int, int] | None = None,
    distributed: bool = False,
    progress: Progress | None = None,
) -> SurrogateResults:
    """Simulates the linear surrogate model on all local devices, and writes `surrogate.csv`.

    Each setting is saved as it finishes, and those already in `out` are reused, so calling it
    again resumes an interrupted job. A folder knows your own learner or noise by its traced
    program, or else by its source, so an edited one never gets the old results.

    Args:
        config: the settings.
        out: the results folder, which is created if need be.
        learner: a function of `(x, y)` that gives the weights, in place of `config.learner`.
        noise: a function of `(key, shape)` with mean 0 and variance 1, in place of `config.noise`.
        shard: `(i, n)` runs only shard i of n, counted from 0, and writes no table. Shards may run
            at the same time on one folder. A last call without `shard` writes the table.
        distributed: whether to divide the work among the hosts of `jax.distributed`, all of which
            must make this call. Host 0 collects the runs and writes the table.
        progress: called as `progress(done, total)` at the start and after each setting.

    Returns:
        The results. A shard, or a host other than 0, may have only some of the rows.

    Raises:
        InputError: if `out` cannot be written to, or holds results for other settings, or if the
            learner fails or gives weights that are not finite.

    References:
        Li, Ding, Zhang and Fu, *Rethinking Deep Generalization Mechanisms*, Computer Science
        53(4):33–39, 2026, section 4.
    """
    config = dataclasses.replace(
        config,
        learner=config.learner if learner is None else learner,
        noise=config.noise if noise is None else noise,
    )
    learner = parts.load("learner", config.learner)
    points = [(name, setting) for name, curve in config.series().items() for setting in curve]
    settings = {_name(setting): setting for _, setting in points}
    samplers = {name: choose_sampler(x, config.sampler, learner) for name, x in settings.items()}
    costs = shard_of({name: _cost(samplers[name], x) for name, x in settings.items()}, shard)
    store = _store(config, out, learner, points[0][1].noise)
    # A function may treat each shape in its own way, so each run records its own programs too.
    identities = {name: parts.identities(learner, settings[name]) for name in costs}
    if not config.is_papers:
        parts.require_working(learner, points[0][1])

    def is_current(record: Record) -> bool:
        stored = record.row
        name = _name(Setting(*(stored[x] for x in ("m", "noise_dim", "k1", "k2_squared"))))
        return config.is_papers or stored["parts"] == identities[name]

    def compute(name: str) -> RunFile:
        row, arrays = _simulate(config, settings[name], learner, samplers[name])
        own = {} if config.is_papers else {"parts": identities[name]}
        return store.save(name, Record(row | own, arrays))

    summarise = _beside_exact_laws if config.is_papers else _mean_errors

    summaries, environments = finish_runs(
        store,
        costs,
        functools.partial(map_on_devices, compute),
        lambda name, record: summarise(config, settings[name], record),
        progress,
        distributed,
        is_current,
    )
    table = pd.DataFrame(
        {"series": name, **summaries[_name(s)]} for name, s in points if _name(s) in summaries
    )
    if not shard and (not distributed or is_first_host()):
        write_table(store.folder / "surrogate.csv", inert(table))
    return SurrogateResults(config, table, environments)


def surrogate_store(config: SurrogateConfig, out: PathLike) -> Store:
    learner, noise = parts.load("learner", config.learner), parts.load("noise", config.noise)
    return _store(config, out, learner, noise)


def _store(config: SurrogateConfig, out: PathLike, learner: Learner, noise: Noise) -> Store:
    # The sizes are fixed, since the grid may differ between jobs that share a folder.
    identities = parts.identities(learner, Setting(signal_dim=config.signal_dim, noise=noise))
    return open_store(out, "surrogate", run_settings(config) | identities, assumed_settings(config))


def _name(setting: Setting) -> str:
    return f"m{setting.m}_D{setting.noise_dim}_k1_{setting.k1!r}_k2sq_{setting.k2_squared!r}"


def _cost(sampler: str, setting: Setting) -> int:
    direct = sampler == "direct"
    return setting.m * (setting.noise_dim if direct else min(setting.m, setting.noise_dim))


def _simulate(config: SurrogateConfig, setting: Setting, learner: Learner, sampler: str) -> Record:
    identity = "surrogate", config.root_seed, _name(setting)
    run = functools.partial(
        simulate,
        trials=config.trials,
        learner=learner,
        sampler=sampler,
        delta=config.delta,
        test_points=config.test_points,
    )
    keys = [identity_key(*identity, repeat) for repeat in range(config.repeats)]
    repeats = jax.device_get([run(key, setting) for key in keys])
    if any(np.isnan(repeat.test_error).any() for repeat in repeats):
        raise InputError(
            f"the learner gives weights that are not finite at m = {setting.m} and "
            f"D = {setting.noise_dim}: lower its rate, or regularise it"
        )
    row = {
        "m": setting.m,
        "noise_dim": setting.noise_dim,
        "k1": setting.k1,
        "k2_squared": setting.k2_squared,
        **({"noise_ratio": setting.noise_ratio} if config.is_papers else {}),
        "sampler": sampler,
        "trials": config.trials,
        "repeats": config.repeats,
    }
    fields = zip(Trials._fields, zip(*repeats, strict=True), strict=True)
    return Record(row, {field: np.stack(values) for field, values in fields})


def _mean_errors(config: SurrogateConfig, setting: Setting, record: Record) -> dict[str, Any]:
    """A row for any law and learner. A bad sample that has another law is left out."""
    row = {name: value for name, value in record.row.items() if name != "parts"}
    row |= {"learner": parts.label(config.learner), "noise": parts.label(config.noise)}
    row |= {"label_noise": setting.label_noise, "decay": setting.decay}
    for name in ERRORS:
        if not np.isnan(values := record.arrays[name].ravel().astype(np.float64)).any():
            row[name], row[f"{name}_stderr"] = _mean(values)
    return row


def _beside_exact_laws(config: SurrogateConfig, setting: Setting, record: Record) -> dict[str, Any]:
    draws = {field: values.ravel().astype(np.float64) for field, values in record.arrays.items()}
    laws = exact_laws(setting, config.delta)._asdict()
    negated = draws["negated_margin"]
    estimates = {
        "cross_term_rms": _root_mean(draws["cross_term"] ** 2),
        "test_term_rms": _root_mean(draws["test_term"] ** 2),
        "negated_margin": _mean(negated),
        "negated_margin_std": _root_mean((negated - negated.mean()) ** 2 / (1 - 1 / len(negated))),
        **{field: _mean(draws[field]) for field in ERRORS},
    }
    row = dict(record.row)
    for name, (value, stderr) in estimates.items():
        row |= {name: value, f"{name}_stderr": stderr, f"{name}_exact": laws[name]}
    for name, level in ("negated_margin_low", 0.025), ("negated_margin_high", 0.975):
        row |= {name: np.quantile(negated, level), f"{name}_exact": laws[name]}

    gaps = {
        sample: np.abs(draws["test_error"] - draws[f"{sample}_error"])
        for sample in ("train", "negated", "reflected")
    }
    # Errors are float32 ratios: without this, 5 errors in 100 would exceed ε = 0.05.
    tie = 1e-6
    bounds = gap_bounds(setting, config.delta)
    return row | {
        "max_cross_term_quantile": np.quantile(draws["max_cross_term"], 1 - config.delta),
        "max_cross_term_limit": laws["max_cross_term_limit"],
        "gap_lower": bounds.lower,
        "gap_upper": bounds.upper,
        **{
            f"{sample}_gap_quantile": np.quantile(gaps[sample], 1 - 2 * config.delta)
            for sample in ("negated", "reflected")
        },
        **{
            f"{sample}_gap_over_epsilon": int(np.sum(gap > config.epsilon * (1 + tie)))
            for sample, gap in gaps.items()
        },
        "negated_gap_near_one": int(np.sum(gaps["negated"] >= 1 - config.epsilon - tie)),
    }


def _mean(values: np.ndarray) -> tuple[float, float]:
    return values.mean(), values.std(ddof=1) / math.sqrt(len(values))


def _root_mean(squares: np.ndarray) -> tuple[float, float]:
    """The root of the mean, and its standard error by the delta method."""
    mean, stderr = _mean(squares)
    return math.sqrt(mean), stderr / (2 * math.sqrt(mean)) if mean else 0.0
