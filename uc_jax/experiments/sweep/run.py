"""Runs the network experiment over its grid."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import optax
import pandas as pd
from threadpoolctl import threadpool_limits

from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.data import Dataset
from uc_jax.experiments.sweep.asked import Asked, columns_of, failures, with_columns
from uc_jax.experiments.sweep.config import SweepConfig, run_name
from uc_jax.experiments.sweep.grid import SweepGrid
from uc_jax.experiments.sweep.measurements import MEASURED, PROGRESS, as_measure
from uc_jax.experiments.sweep.parts import Parts
from uc_jax.experiments.sweep.stored import history_of
from uc_jax.experiments.sweep.table import Layout, SweepResults, table_of
from uc_jax.measures import Context, Measure
from uc_jax.runs.finishing import Progress, finish_runs
from uc_jax.runs.folder import PathLike, Record, Store
from uc_jax.runs.grid import require_no_overrides
from uc_jax.runs.hosts import is_first_host
from uc_jax.runs.pool import map_on_devices
from uc_jax.runs.runner import Execution, run_grid
from uc_jax.runs.samplers import SampleFn
from uc_jax.runs.shares import shard_of
from uc_jax.storage.files import inert, write_table
from uc_jax.training import StoppingRule


@host_only()
@on_one_device
def run_sweep(
    config: SweepConfig,
    out: PathLike,
    *,
    model: Any = None,
    optimizer: optax.GradientTransformation | Callable[..., Any] | str | None = None,
    rule: StoppingRule | None = None,
    sample: SampleFn | None = None,
    bad_sample: Callable[[Dataset], Dataset] | None = None,
    measures: Iterable[str | Measure | Callable[[Context], Any]] | None = None,
    shard: tuple[int, int] | None = None,
    distributed: bool = False,
    execution: Execution | None = None,
    progress: Progress | None = None,
) -> SweepResults:
    """Trains and measures a grid of networks, on all local devices, and writes `sweep.csv`.

    Each part that is left out is the config's, and by default the paper's. A folder knows your
    parts by what they compute, so they may be renamed or moved. It is refused once one is edited.

    Args:
        config: the grid and the settings. A subclass that overrides a method is refused.
        out: the results folder. Runs that it already holds are not trained again.
        model: a linen module from a batch to logits, or a function that builds one from any of the
            keywords `width`, `depth` and `classes`; or `mlp` or `linear`.
        optimizer: any optax optimizer, or a function that builds one from any of the keywords
            `learning_rate`, `momentum` and `weight_decay`, as `optax.adam` does.
        rule: a `training.StoppingRule`, which the table calls `own`. It replaces the rules in
            `config.stopping`, unless `own` is one of them.
        sample: `sample(key, m, input_dim)` gives the inputs and the labels of m i.i.d. points, in
            JAX or NumPy, and the same ones for the same key. It draws the test points too, so its
            law must not depend on the key or on m. If the guards find that the points are not
            i.i.d., the runs get no certificates.
        bad_sample: maps a run's training points to a `data.Dataset` whose error is the column
            `witness_error`. The labels of both are class indices.
        measures: further columns: names from docs/measures.md or `all`, `measures.Measure`
            objects, functions of a `measures.Context`, or lists of these. A stored run gets a new
            or an edited measure from its weights, with no training.
        shard: `(i, n)` takes only share i of n of the runs, counted from 0, and writes no table.
            Shards may run at the same time on one folder.
        distributed: whether every host of `jax.distributed` makes this call. The first one ends
            with all the runs, and writes the table.
        execution: how runs are placed on devices.
        progress: is called with the number of runs that are done, and their total.

    Returns:
        The table, with a row for each run, and the training curves.

    Raises:
        InputError: if a part cannot be used, or the folder was made with other parts or settings.
    """
    job = SweepJob(config, Parts(model, optimizer, rule, sample, bad_sample), measures)
    return job.run(job.grid.store(out), shard, distributed, execution or Execution(), progress)


class SweepJob:
    """A sweep that is checked and ready to run. The arguments are those of `run_sweep`."""

    def __init__(self, config: SweepConfig, parts: Parts, measures: Any) -> None:
        remedy = "set those, or give run_sweep your own model, optimizer, rule or sample"
        require_no_overrides(config, SweepConfig, remedy)
        reserved = {*config.runs()[0]._fields, *PROGRESS, *Layout._fields, "note"}
        self._asked = Asked(measures, MEASURED, reserved, as_measure)
        self.grid = SweepGrid(config, parts, self._asked)

    def run(
        self,
        store: Store,
        shard: tuple[int, int] | None,
        distributed: bool,
        execution: Execution,
        progress: Progress | None,
        measuring: Progress = lambda done, total: None,
    ) -> SweepResults:
        """`measuring` counts the stored runs that are measured again, after any training."""
        grid, config, outdated = self.grid, self.grid.config, list[str]()
        costs = shard_of({name: run.cost for name, run in grid.runs.items()}, shard)

        def summarise(name: str, record: Record) -> tuple[dict[str, Any], pd.DataFrame | None]:
            if not grid.is_current(name, record):
                outdated.append(name)
            return record.row, history_of(record) if grid.runs[name].curves else None

        def measured_again(name: str) -> tuple[str, dict[str, Any]]:
            header, record = store.read(name)
            _, saved = store.save(name, grid.measured_again(name, record), header["environment"])
            return name, saved.row

        compute = functools.partial(run_grid, grid.runs, store=store, execution=execution)
        is_last = not distributed or is_first_host()
        # Each run has a core, for which BLAS's own threads would compete.
        with threadpool_limits(1):
            for reason in grid.dependences():
                logging.getLogger(__name__).warning("runs get no certificates: %s", reason)
            summaries, environments = finish_runs(
                store, costs, compute, summarise, progress, distributed
            )
            # Only the first host is sure to have the weights.
            if outdated and is_last:
                for done, (name, row) in enumerate(map_on_devices(measured_again, outdated), 1):
                    summaries[name] = row, summaries[name][1]
                    measuring(done, len(outdated))
        kept = {
            tuple(x): summaries[name] for x in config.runs() if (name := run_name(x)) in summaries
        }
        rows, names = [row for row, _ in kept.values()], self._asked.names
        for failure in failures(rows, names):
            logging.getLogger(__name__).warning(failure)
        layout = Layout(config.plotted_against(), columns_of(rows, names), grid.parts.own)
        table = table_of((with_columns(row, names) for row in rows), layout)
        if is_last and not shard:
            write_table(store.folder / "sweep.csv", inert(table))
        curves = {run: history for run, (_, history) in kept.items() if history is not None}
        return SweepResults(config, table, curves, environments)
