"""Runs the network experiment over its grid."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from uc_jax._options import assumed_settings
from uc_jax._sharding import on_one_device
from uc_jax.data.formats.arrays import existing
from uc_jax.experiments.sweep.config import AXES, RULES, Run, SweepConfig, require_no_overrides
from uc_jax.experiments.sweep.measurements import MEASURED
from uc_jax.experiments.sweep.sources import open_source
from uc_jax.experiments.sweep.stored import CURVE_SEED, completed, history_of, with_current_guard
from uc_jax.experiments.sweep.strategies import Execution, Trainer, expected_cost
from uc_jax.runs.finishing import Progress, finish_runs
from uc_jax.runs.folder import PathLike, Record, read_run_file
from uc_jax.runs.hosts import is_first_host
from uc_jax.runs.shares import shard_of
from uc_jax.storage.files import write_table


class SweepResults(NamedTuple):
    """The outcome of `run_sweep`.

    Attributes:
        config: the config, with a data file's input dimension and number of test points.
        table: a row a run, as in `sweep.csv`.
        curves: the history of each run of seed 0, by the tuples of `config.runs()`.
        environments: the distinct versions and devices that the runs were made with.
    """

    config: SweepConfig
    table: pd.DataFrame
    curves: dict[Run, pd.DataFrame]
    environments: list[dict[str, str]]

    def stopped(self, input_dim: int, stopping: str) -> pd.DataFrame:
        """Selects the rows of one curve of Figure 4.

        Args:
            input_dim: the input dimension.
            stopping: the stopping rule's name.

        Returns:
            Those rows, without the runs that diverged or reached the epoch limit.
        """
        table = self.table
        chosen = (table["input_dim"] == input_dim) & (table["stopping"] == stopping)
        return table[chosen & (table["status"] == "ok")]

    def by_setting(self) -> dict[str, "SweepResults"]:
        """Separates the settings of `config.vary`, which must not share a curve.

        Returns:
            The results of each combination, by a name such as `width=100`. If nothing is varied,
            these results under the name "".
        """
        parts = {}
        for varied in dict.fromkeys(run.varied for run in self.config.runs()):
            own = (self.table[list(varied._fields)] == list(varied)).all(axis=1)
            curves = {
                Run.of(*x[: len(AXES)]): y
                for x, y in self.curves.items()
                if x[len(AXES) :] == varied
            }
            parts[varied.name] = self._replace(
                config=self.config.at(varied), table=self.table[own], curves=curves
            )
        return parts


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
    runs = {run.name: run for run in source.config.runs()}
    costs = shard_of({name: expected_cost(run) for name, run in runs.items()}, shard)
    store = source.store(out)
    if source.dependent:
        logging.getLogger(__name__).warning("the runs get no certificates: %s", source.dependent)
    train = Trainer(source, store, execution or Execution())

    def summarise(name: str, record: Record) -> tuple[dict[str, Any], pd.DataFrame | None]:
        record = with_current_guard(source.of(runs[name]), runs[name], store, record)
        return record.row, history_of(record) if runs[name].seed == CURVE_SEED else None

    summaries, environments = finish_runs(
        store,
        costs,
        lambda names: train([runs[x] for x in names]),
        summarise,
        progress,
        distributed,
    )
    kept = {run: summaries[name] for name, run in runs.items() if name in summaries}
    table = _table([row for row, _ in kept.values()])
    if not shard and (not distributed or is_first_host()):
        write_table(store.folder / "sweep.csv", table)
    curves = {run: history for run, (_, history) in kept.items() if history is not None}
    return SweepResults(source.config, table, curves, environments)


def load_sweep_table(folder: PathLike) -> pd.DataFrame:
    """Reads every run of a results folder, whichever commands made them.

    Args:
        folder: the results folder.

    Returns:
        A frame with the columns of `sweep.csv`.
    """
    paths = existing(Path(folder) / "runs" / "sweep").glob("*.npz")
    rows = [read_run_file(path)[1].row for path in paths]
    rows.sort(key=lambda x: (x["input_dim"], RULES.index(x["stopping"]), x["m"], x["seed"]))
    return _table(rows)


def _table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(map(completed, rows))
    varied = sorted(assumed_settings(SweepConfig).keys() & set(table.columns))
    leading = [*AXES, *varied, "status", "n_train", "epochs", "best_epoch", *MEASURED]
    norms = sorted(set(table.columns) - {*leading, "note"})
    table = table.reindex(columns=[*leading, *norms, "note"])
    return table.astype(dict.fromkeys([*MEASURED, *norms], float))
