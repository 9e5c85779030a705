"""Runs the classical-theory experiment."""

from typing import NamedTuple

import pandas as pd

from uc_jax.experiments.theory.complexities import chain_table
from uc_jax.experiments.theory.config import TheoryConfig
from uc_jax.experiments.theory.coverage import coverage_table
from uc_jax.experiments.theory.tails import tail_table
from uc_jax.experiments.theory.tradeoffs import bias_variance_table, estimation_table
from uc_jax.runs.finishing import Progress
from uc_jax.storage.destination import PathLike, output_folder
from uc_jax.storage.files import write_table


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
    makers = {
        "tails": lambda config: tail_table(config.n),
        "chain": chain_table,
        "bias_variance": bias_variance_table,
        "estimation": estimation_table,
        "coverage": coverage_table,
    }
    report = progress or (lambda done, total: None)
    report(0, len(makers))
    for name, make in makers.items():
        tables[name] = make(config)
        write_table(folder / f"{name}.csv", tables[name])
        report(len(tables), len(makers))
    return TheoryResults(config, **tables)
