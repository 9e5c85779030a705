"""Runs the network experiment over its grid."""

import functools
import logging
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

from uc_jax._sharding import on_one_device
from uc_jax.experiments.sweep.config import SweepConfig, run_name, varied_in
from uc_jax.experiments.sweep.measurements import PROGRESS, curves_of, record_of
from uc_jax.experiments.sweep.sources import SweepSource, open_source
from uc_jax.experiments.sweep.stored import CURVE_SEED, history_of, load_run
from uc_jax.experiments.sweep.table import Layout, SweepResults, table_of
from uc_jax.runs.finishing import Progress, finish_runs
from uc_jax.runs.folder import PathLike, Record, Store
from uc_jax.runs.grid import Run, RunArrays, require_no_overrides
from uc_jax.runs.hosts import is_first_host
from uc_jax.runs.laws import padded_shape
from uc_jax.runs.runner import Execution, run_grid
from uc_jax.runs.shares import shard_of
from uc_jax.storage.files import write_table
from uc_jax.training import TrainResult
from uc_jax.training.steps import Method


@on_one_device
def run_sweep(
    config: SweepConfig,
    out: PathLike,
    *,
    shard: tuple[int, int] | None = None,
    distributed: bool = False,
    execution: Execution | None = None,
    progress: Progress | None = None,
) -> SweepResults:
    """Trains and measures a grid of networks, on all local devices, and writes `sweep.csv`.

    Args:
        config: the grid and the settings. A subclass that overrides a method is refused.
        out: the results folder. Runs that it already holds are not trained again.
        shard: `(i, n)` takes only share i of n of the runs, counted from 0, and writes no table.
            Shards may run at the same time on one folder.
        distributed: whether every host of `jax.distributed` makes this call. The first one ends
            with all the runs, and writes the table.
        execution: how runs are placed on devices.
        progress: is called with the number of runs that are done, and their total.

    Returns:
        The table, with a row for each run, and the training curves.
    """
    remedy = "set those, or train your own model or optimizer with training.train"
    require_no_overrides(config, SweepConfig, remedy)
    source = open_source(config)
    labels = {run_name(x): x for x in source.config.runs()}
    grid = {name: _run(source, x) for name, x in labels.items()}
    costs = shard_of({name: run.cost for name, run in grid.items()}, shard)
    store = source.store(out)
    if source.dependent:
        logging.getLogger(__name__).warning("the runs get no certificates: %s", source.dependent)

    def summarise(name: str, record: Record) -> tuple[dict[str, Any], pd.DataFrame | None]:
        # An earlier release, or another --natural_repeats, may have judged the file otherwise.
        if any((mark in record.arrays) != applies for mark, applies in source.marks().items()):
            record = _measured_again(grid[name], store, record)
        return record.row, history_of(record) if grid[name].curves else None

    compute = functools.partial(run_grid, grid, store=store, execution=execution or Execution())
    # Each run has a core, for which BLAS's own threads would compete.
    with threadpool_limits(1):
        summaries, environments = finish_runs(
            store, costs, compute, summarise, progress, distributed
        )
    kept = {tuple(x): summaries[name] for name, x in labels.items() if name in summaries}
    table = table_of([row for row, _ in kept.values()], Layout(source.config.plotted_against()))
    if not shard and (not distributed or is_first_host()):
        write_table(store.folder / "sweep.csv", table)
    curves = {run: history for run, (_, history) in kept.items() if history is not None}
    return SweepResults(source.config, table, curves, environments)


def expected_cost(run: Any) -> float:
    """The steps grow with m, and a step costs about as much again at dimension 100 as at none."""
    return run.m * (run.input_dim + 100)


def _run(source: SweepSource, labels: Any) -> Run:
    """The run of one of `config.runs()`."""
    config = source.config.with_values(varied_in(labels))
    source = source._replace(config=config)
    model, optimizer = config.model(source.classes), config.transformation()
    sample, test = source.draws(labels.input_dim, labels.m, labels.seed)
    return Run(
        name=run_name(labels),
        cost=expected_cost(labels),
        sample=sample,
        test=test,
        method=Method(
            model, optimizer, config.loss_function(), config.batch_size, config.max_epochs
        ),
        initialise=functools.partial(source.initial_weights, labels.input_dim, labels.seed),
        rule=config.rule(labels.stopping),
        measure=functools.partial(record_of, source, labels._asdict()),
        curves=curves_of(source) if labels.seed == CURVE_SEED else {},
    )


def _measured_again(run: Run, store: Store, record: Record) -> Record:
    stored = load_run(store.path(run.name))
    progress = {name: stored.row[name] for name in PROGRESS}
    shape = padded_shape(run.sample.size, run.sample.point_shape)
    row, arrays = run.measure(
        RunArrays(run, stored.init_params, shape),
        TrainResult(stored.params, history=stored.history, **progress),
    )
    arrays |= {name: x for name, x in record.arrays.items() if name.startswith("history/")}
    return store.save(run.name, Record(row, arrays), stored.environment)[1]
