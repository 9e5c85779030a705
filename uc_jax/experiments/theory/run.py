"""Runs the classical-theory experiment."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from uc_jax._tracing import host_only
from uc_jax.experiments.intervals import Interval, mean_interval, share_interval
from uc_jax.experiments.theory.config import TheoryConfig
from uc_jax.runs.finishing import Progress
from uc_jax.storage.destination import PathLike, output_folder
from uc_jax.storage.files import write_table
from uc_jax.theory.simulations import coverage, tails, thresholds, tradeoffs

Rows = Iterator[dict[str, Any]]


class TheoryResults(NamedTuple):
    """The results of `run_theory`. Each table is also written as a CSV file of the same name.

    Attributes:
        config: the settings.
        tails: tail bounds and exact tail probabilities, by distribution, bound and deviation ε.
        chain: the simulated worst-case generalization gap of threshold classifiers, and its
            Rademacher, growth-function and VC bounds, by sample size.
        bias_variance: squared bias, variance and noise of polynomial regression, by degree.
        estimation: approximation and estimation error of histogram classifiers, by number of bins.
        coverage: each bound's simulated failure rate, with its 95% interval.
    """

    config: TheoryConfig
    tails: pd.DataFrame
    chain: pd.DataFrame
    bias_variance: pd.DataFrame
    estimation: pd.DataFrame
    coverage: pd.DataFrame


@host_only()
def run_theory(
    config: TheoryConfig, out: PathLike, *, progress: Progress | None = None
) -> TheoryResults:
    """Checks the classical bounds against exact values and simulations, and writes five CSV files.

    Args:
        config: the settings.
        out: the folder for the tables, which is created if need be. Earlier tables are replaced.
        progress: called as `progress(done, total)` at the start and after each table.

    Returns:
        The five tables, which `theory_claims` turns into verdicts.

    Raises:
        InputError: if `out` cannot be written to, or holds other files of those names.
    """
    folder, tables = output_folder(out, "theory"), {}
    makers = _tails, _chain, _bias_variance, _estimation, _coverage
    report = progress or (lambda done, total: None)
    report(0, len(makers))
    for name, make in zip(TheoryResults._fields[1:], makers, strict=True):
        tables[name] = pd.DataFrame(make(config))
        write_table(folder / f"{name}.csv", tables[name])
        report(len(tables), len(makers))
    return TheoryResults(config, **tables)


def _tails(config: TheoryConfig) -> pd.DataFrame:
    return tails.tail_table(config.n)


def _chain(config: TheoryConfig) -> Rows:
    for n in config.sizes:
        yield thresholds.chain_row(n, config.delta, config.curve_trials, config.root_seed)


def _bias_variance(config: TheoryConfig) -> Rows:
    batches = tradeoffs.polynomial_fits(config.curve_trials, config.root_seed)
    for degree in tradeoffs.DEGREES:
        row: dict[str, float] = {"degree": degree}
        for name, exact in tradeoffs.exact_bias_variance(degree)._asdict().items():
            row |= _columns(name, mean_interval(getattr(batches, name)[:, degree]))
            row[f"{name}_exact"] = exact
        yield row


def _estimation(config: TheoryConfig) -> Rows:
    for bins in tradeoffs.BINS:
        parts = tradeoffs.histogram_fits(bins, config.n, config.curve_trials, config.root_seed)
        exact = {"bayes_error": tradeoffs.bayes_error(), "approximation": parts.approximation[0]}
        estimation = _columns("estimation", mean_interval(parts.estimation))
        yield {"bins": bins, "n": config.n, **exact, **estimation}


def _coverage(config: TheoryConfig) -> Rows:
    trials, delta = config.trials, config.delta
    for bound, setting, failed in coverage.failures(config.n, delta, trials, config.root_seed):
        counts = {"delta": delta, "trials": trials, "failures": failed.sum()}
        rate = _columns("rate", share_interval(int(failed.sum()), trials))
        yield {"bound": bound, "setting": setting, **counts, **rate}


def _columns(name: str, interval: Interval) -> dict[str, float]:
    return {name: interval.estimate, f"{name}_low": interval.low, f"{name}_high": interval.high}
