"""Runs a study: trains or loads its networks, measures them, and scores the measures."""

import collections
import itertools
import math
import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import pandas as pd
from threadpoolctl import threadpool_limits

from uc_jax import study
from uc_jax._checks import InputError
from uc_jax._options import assumed_settings, run_settings
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.bounds.table import LAYER_ROW
from uc_jax.experiments.study.checkpoints import Checkpoints
from uc_jax.experiments.study.config import TRAINING, StudyConfig
from uc_jax.experiments.study.grid import Grid
from uc_jax.experiments.study.tables import write_scores
from uc_jax.measures import Measure
from uc_jax.measures.margins import CROSS_ENTROPY, GAP
from uc_jax.runs.finishing import Progress, finish_runs
from uc_jax.runs.folder import PathLike, Record, RunFile, open_store
from uc_jax.runs.grid import require_no_overrides
from uc_jax.runs.hosts import is_first_host
from uc_jax.runs.measuring import OUTCOMES, Wanted, measured
from uc_jax.runs.planning import StudyPlan, make_plan
from uc_jax.runs.pool import map_on_devices
from uc_jax.runs.runner import Execution
from uc_jax.runs.shares import shard_of
from uc_jax.runs.trained import NetworkFlags
from uc_jax.storage.environment import describe_environment
from uc_jax.storage.files import inert, write_table
from uc_jax.storage.ownership import TakenError
from uc_jax.study.columns import is_from_tests, outcomes_among

_OF_TRAINING = ("epochs", "steps")


class StudyResults(NamedTuple):
    """The outcome of `run_study`.

    Attributes:
        config: the config, with its sizes as numbers.
        table: a row for each network, as in `study.csv`.
        hyperparameters: the names of their columns.
        scores: how well each measure predicts the gap. A shard, or a host but the first, has None.
        missing: for each column that lacks values, how often each reason was given.
        environments: the distinct versions and devices that the runs were made with.
    """

    config: StudyConfig
    table: pd.DataFrame
    hyperparameters: list[str]
    scores: study.Scores | None
    missing: dict[str, dict[str, int]]
    environments: list[dict[str, str]]

    def settings(self) -> dict[str, Any]:
        """Returns the fields of `config` that had a part in the study."""
        unused = TRAINING if self.config.checkpoints else ()
        return {x: z for x, z in vars(self.config).items() if x not in unused and z not in ("", ())}


@host_only()
@on_one_device
def run_study(
    config: StudyConfig,
    out: PathLike,
    *,
    model: Any = None,
    measures: Iterable[str | Measure] | None = None,
    shard: tuple[int, int] | None = None,
    distributed: bool = False,
    execution: Execution | None = None,
    progress: Progress | None = None,
    on_plan: Callable[[StudyPlan], None] | None = None,
) -> StudyResults:
    """Trains a grid of networks, or loads trained ones, and scores how well measures rank them.

    It writes `study.csv`, `scores.csv` and `scores.tex`. `write_study_report` adds the page.

    Args:
        config: the data, the grid or the table of checkpoints, and the settings.
        out: the results folder. Stored networks are not trained again, and get only the measures
            that they lack.
        model: `mlp`, the default, or `cnn`; a linen module; or a function that builds one from any
            of the keywords `width`, `depth`, `dropout` and `classes`. With `config.checkpoints`:
            any model that `bounds.report` takes, or a function that builds one from a row's
            hyperparameters, or `mlp` for a plain ReLU MLP. There is no default there.
        measures: names from docs/measures.md, or your own `measures.Measure` objects or functions
            of a `measures.Context`, which are computed anew by each call. By default,
            `measures.ALL`. None of them sees test points.
        shard: `(i, n)` takes only share i of n of the runs, counted from 0, and writes no table.
        distributed: whether every host of `jax.distributed` makes this call. The first one ends
            with all the runs, and writes the tables.
        execution: how runs are placed on devices.
        progress: is called with the number of runs that are done, and their total.
        on_plan: is told the number of runs, and an estimate of the time and disk, before any run.

    Returns:
        The table, with a row for each network, and the scores.
    """
    job = Study(config, out, model, measures, shard, NetworkFlags())
    plan = job.plan()
    if on_plan:
        on_plan(plan)
    return job.run(distributed, execution or Execution(), progress)


class Study:
    """A study that is checked and ready to run. The arguments are those of `run_study`."""

    def __init__(
        self,
        config: StudyConfig,
        out: PathLike,
        model: Any,
        measures: Iterable[str | Measure] | None,
        shard: tuple[int, int] | None,
        reading: NetworkFlags,
    ) -> None:
        require_no_overrides(config, StudyConfig, "set those, and give your own network as model")
        self._wanted, self._shard = Wanted.of(measures), shard
        self._further = _OF_TRAINING if measures is None and not config.checkpoints else ()
        self._networks = networks = (
            Checkpoints(config, model, self._wanted, reading)
            if config.checkpoints
            else Grid(config, "mlp" if model is None else model, self._wanted)
        )
        self.hyperparameters = networks.hyperparameters
        labels = next(iter(networks.labels.values()))
        if clash := labels.keys() & {"status", *OUTCOMES, *(x.name for x in self._wanted.built_in)}:
            raise InputError(f"the column {min(clash)!r} has the name of a result: change it")
        taken = {*labels, "status", *_OF_TRAINING, *OUTCOMES}
        for measure in self._wanted.own:
            if measure.name in taken or is_from_tests(measure.name):
                raise InputError(
                    f"the name {measure.name!r} has another meaning in a study: change it"
                )
        settings = run_settings(config) | networks.facts
        self._store = open_store(out, "study", settings, assumed_settings(config))
        self._costs = shard_of({name: networks.work(name).cost for name in networks.labels}, shard)
        self._stored: dict[str, dict[str, Any]] = {}
        checked: set[Hashable] = {None}
        for name in self._costs:
            if (found := self._store.load(name)) and not self._was_cut_short(row := found[1].row):
                self._stored[name] = row
                if row["status"] != "diverged" and (code := networks.code_of(name)) not in checked:
                    self._require_the_same_model(name, *found)
                    checked.add(code)
        # Nothing shows that these diverged under the model as it is now.
        self._doubted = [name for name in self._stored if networks.code_of(name) not in checked]
        for name in self._doubted:
            del self._stored[name]

    def plan(self) -> StudyPlan:
        """Estimates what is left, and refuses a study that the disk cannot hold."""
        work, wanted = self._networks.work, self._wanted
        new = [work(name) for name in self._costs if name not in self._stored]
        stored = [
            work(name) for name, row in self._stored.items() if wanted.lacking(row) or wanted.own
        ]
        lacking = {x for row in self._stored.values() for x in wanted.lacking(row)}
        measures = wanted.built_in if new else list(lacking)
        plan = make_plan(len(self._costs), new, stored, measures, self._networks.config.max_epochs)
        folder = self._store.folder.absolute()
        free = shutil.disk_usage(next(x for x in (folder, *folder.parents) if x.exists())).free
        if plan.disk_bytes > free:
            sizes = f"{plan.disk_bytes / 1e9:,.1f} GB of disk, and {free / 1e9:,.1f} GB are free"
            raise InputError(f"the {plan.to_train:,} runs need {sizes}")
        return plan

    def run(
        self,
        distributed: bool,
        execution: Execution,
        progress: Progress | None,
        measuring: Progress = lambda done, total: None,
    ) -> StudyResults:
        """`measuring` counts the networks that get the measures which are not stored."""
        networks, store = self._networks, self._store
        for name in self._doubted:
            store.path(name).unlink(missing_ok=True)

        def compute(names: list[str]) -> Iterator[RunFile]:
            yield from map_on_devices(
                self._add_measures, self._by_program(self._stored.keys() & names)
            )
            new = [name for name in names if name not in self._stored]
            yield from networks.compute(new, store, execution)

        last = not self._shard and (not distributed or is_first_host())
        # Runs that are measured side by side have a core each, for which BLAS would compete.
        is_alone = isinstance(networks, Checkpoints) and jax.local_device_count() == 1
        with threadpool_limits(None if is_alone else 1, "blas"):
            rows, environments = finish_runs(
                store,
                self._costs,
                compute,
                lambda _, record: record.row,
                progress,
                distributed,
                is_whole=lambda x: not (self._wanted.lacking(x.row) or self._was_cut_short(x.row)),
            )
            if last and self._wanted.own:
                finished = [name for name, row in rows.items() if row["status"] == "ok"]
                found = map_on_devices(self._own_measures, self._by_program(finished))
                for done, (name, results) in enumerate(found, 1):
                    rows[name]["own"] = results
                    measuring(done, len(finished))
        table, ranked, missing = self._table({x: rows[x] for x in networks.labels if x in rows})
        scores, axes = None, networks.hyperparameters
        if last:
            write_table(store.folder / "study.csv", inert(table))
            axes, notes = self._hyperparameters_of(table)
            scores = study.evaluate(table, axes, OUTCOMES[2], ranked, networks.test_size)
            scores = scores._replace(notes=(*notes, *_on_localisation(table), *scores.notes))
            write_scores(scores, store.folder)
        return StudyResults(networks.config, table, axes, scores, missing, environments)

    def _hyperparameters_of(self, table: pd.DataFrame) -> tuple[list[str], list[str]]:
        """Drops the columns of a user's table that turn out to be outcomes, and notes all such."""
        networks, axes = self._networks, self.hyperparameters
        if not isinstance(networks, Checkpoints) or networks.config.hyperparameters:
            return axes, []
        outcomes = outcomes_among(table, axes, table[[GAP.name, *OUTCOMES[:2], OUTCOMES[3]]])
        if outcomes == axes:
            raise InputError(
                f"{axes[0]!r} restates an error, so the table has no hyperparameter: add one, or "
                f"give --hyperparameters={axes[0]} if you did set it"
            )
        others = ", ".join([*networks.bookkeeping, *outcomes])
        note = (
            f"No hyperparameter, since their values are dates, IDs or outcomes: {others}. "
            "List the hyperparameters to keep one."
        )
        return [name for name in axes if name not in outcomes], [note] * bool(others)

    def _by_program(self, names: Iterable[str]) -> list[str]:
        """Networks of one shape follow each other, so that few programs are held at once."""
        return sorted(names, key=lambda name: (self._networks.work(name).program, name))

    def _add_measures(self, name: str) -> RunFile:
        header, record = self._store.read(name)
        record = self._wanted.added_to(record, self._networks.context(name, record))
        return self._store.save(name, record, header["environment"])

    def _own_measures(self, name: str) -> tuple[str, Any]:
        context = self._networks.context(name, self._store.read(name)[1])
        return name, measured(context, self._wanted.own)

    def _require_the_same_model(self, name: str, header: dict[str, Any], record: Record) -> None:
        """A user's code may change under one name, so a stored run's loss is computed again."""
        loss = CROSS_ENTROPY.compute(self._networks.context(name, record))
        same = math.isclose(loss, record.row[CROSS_ENTROPY.name], rel_tol=1e-3, abs_tol=1e-7)
        # Other versions of JAX and Flax may draw other weights from the same key.
        then, now = header["environment"], describe_environment()
        if isinstance(self._networks, Grid) and all(then[x] == now[x] for x in ("jax", "flax")):
            same = same and self._networks.starts_as_stored(name, record)
        if not same:
            raise TakenError(
                f"{self._store.folder} holds another model's results: choose another folder"
            )

    def _was_cut_short(self, row: dict[str, Any]) -> bool:
        return row["status"] == "epoch_limit" and row["epochs"] < self._networks.config.max_epochs

    def _table(
        self, rows: dict[str, dict[str, Any]]
    ) -> tuple[pd.DataFrame, list[str], dict[str, dict[str, int]]]:
        """The table, the columns to rank, and the reasons for missing values."""
        names, cells = [x.name for x in itertools.chain(*self._wanted)], []
        missing: dict[str, Any] = collections.defaultdict(collections.Counter)
        for run, row in rows.items():
            own = self._networks.labels[run] | {
                x: row[x] for x in ("status", *_OF_TRAINING, *OUTCOMES) if x in row
            }
            results = row.get("measures", {}) | row.get("own", {})
            for measure in names:
                for name, (value, error, reason) in results.get(measure, {}).items():
                    own[name] = float(value)
                    own |= {f"{name}_stderr": float(error)} if error != "nan" else {}
                    missing[name].update([reason] * bool(reason))
            cells.append(own)
        table = pd.DataFrame(cells).assign(test_size=self._networks.test_size)
        labels = list(next(iter(self._networks.labels.values())))
        leading = [
            *labels,
            "status",
            *(x for x in _OF_TRAINING if x in table),
            "test_size",
            *OUTCOMES,
        ]
        # A measure of each layer has no column under its own name.
        ranked = [name for name in names if name in table] or names
        others = sorted(set(table.columns) - {*leading, *ranked}, key=_place)
        table = table.reindex(columns=list(dict.fromkeys([*leading, *ranked, *others])))
        reasons = {name: dict(missing[name]) for name in ranked if missing[name]}
        return table, [*ranked, *self._further], reasons


def _on_localisation(table: pd.DataFrame) -> list[str]:
    """A note if the networks' learning coefficients were taken at different γ."""
    if table.get("learning_coefficient_gamma", pd.Series()).nunique() < 2:
        return []
    return [
        "The networks' learning_coefficient has different γ, and rises as γ falls unless it has "
        "levelled off. To compare at one, name learning_coefficient:gamma="
        f"{table['learning_coefficient_gamma'].max():g}."
    ]


def _place(name: str) -> tuple[int, str]:
    layer = LAYER_ROW.fullmatch(name)
    return int(layer[1]) if layer else 0, name
