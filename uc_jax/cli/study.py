"""`uc-jax study`."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from absl.flags import FlagValues

from uc_jax import InputError, experiments, figures, study
from uc_jax._options import names_option, option, text_option
from uc_jax.cli import flags, terminal
from uc_jax.cli.batch import Batch
from uc_jax.cli.devices import Devices
from uc_jax.data.formats.arrays import existing
from uc_jax.data.formats.columns import column_key
from uc_jax.experiments.study.config import AXES
from uc_jax.experiments.study.run import Study
from uc_jax.experiments.study.tables import read_networks
from uc_jax.runs.models import BUILT_IN
from uc_jax.runs.trained import NetworkFlags
from uc_jax.runs.user_code import import_measures, import_named
from uc_jax.storage.destination import Destination
from uc_jax.study.scoring import formatted

_WITH_TABLE = {"table", "hyperparameters", "gap", "measures", "test_size", "encoding", "out"}
_READING = {field.name for field in dataclasses.fields(NetworkFlags)} - {"model"}
_SHOWN = 15


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Flags:
    model: str = text_option(
        "mlp, the default; cnn; or file.py:name of a function that builds a linen module from any "
        "of width, depth, dropout and classes. With --checkpoints: any model that bounds takes, or "
        "a function that builds one from a row's hyperparameters."
    )
    measures: tuple[str, ...] = names_option(
        "Only these: names of measures, or file.py:name for your own measures.Measure or a list of "
        "them. The name all stands for every built-in one. With --table, the columns to rank."
    )
    table: str = text_option(
        "Scores this table, which has a row for each network, and trains none."
    )
    gap: str = text_option("Its column of test error less training error.", "generalization_gap")
    dry_run: bool = option(False, "Prints the number of runs, and their time and disk, and stops.")


def define_flags() -> FlagValues:
    configs = experiments.StudyConfig, _Flags, NetworkFlags, experiments.Execution, Batch, Devices
    return flags.define(*configs, out="results-study", without=("params", "init_params"))


def run(values: FlagValues) -> None:
    given, typed = flags.build(_Flags, values), {name for name in values if values[name].present}
    out = flags.destination(values, "study", "study report")
    results: experiments.StudyResults | study.Scores
    if given.table:
        flags.refuse(typed - _WITH_TABLE - {"cores", "compile_cache"}, "with --table")
        folder = out.folder()
        results = scores = _of_table(given, values)
    else:
        flags.refuse(typed & {"gap"}, "without --table")
        flags.refuse(typed & _READING if not values.checkpoints else set(), "without --checkpoints")
        folder, found = _of_networks(given, values, out)
        if not found or not found.scores:
            return
        results, scores = found, found.scores
    figures.write_study_report(results, folder)
    header, *rows = formatted(scores.ranking())
    terminal.print_table(header, rows[:_SHOWN])
    print(f"These are the first {_SHOWN} of {len(rows)} measures.\n" * (len(rows) > _SHOWN), end="")
    print("\n".join([*scores.notes, f"The report is {folder / 'report.html'}"]))


def _of_networks(
    given: _Flags, values: FlagValues, out: Destination
) -> tuple[Path, experiments.StudyResults | None]:
    config, batch = flags.build(experiments.StudyConfig, values), flags.build(Batch, values)
    execution, options = flags.build(experiments.Execution, values), batch.options()
    reading = NetworkFlags(**{name: getattr(values, name) for name in _READING & set(values)})
    if given.model and reading.mlp:
        raise InputError("give --model or --mlp, not both")
    flags.build(Devices, values).start(batch.connect)
    measures = list(import_measures(given.measures)) or None
    model, shard = _model(given.model), options["shard"]
    folder, job = out.open(lambda x: (x, Study(config, x, model, measures, shard, reading)))
    print(f"The hyperparameters are {', '.join(job.hyperparameters)}.\n{job.plan()}", flush=True)
    if given.dry_run:
        return folder, None
    with terminal.Bar({"study": 1}) as bar:
        measuring = functools.partial(bar, "measuring stored runs")
        results = job.run(options["distributed"], execution, bar.of_runs("study"), measuring)
    if message := batch.leaves_the_rest():
        print(message)
    return folder, results


def _model(name: str) -> Any:
    if not name or name.lower() in BUILT_IN:
        return name.lower() or None
    return existing(Path(name)) if name.lower().endswith(".onnx") else import_named(name)


def _of_table(given: _Flags, values: FlagValues) -> study.Scores:
    gap, listed = column_key(given.gap), [column_key(name) for name in values.hyperparameters]
    table = read_networks(given.table, [gap, *listed], values.encoding)
    if not listed and not {"seed", "status", "optimizer", "label_noise"} <= set(table.columns):
        raise InputError(
            f"name the hyperparameters' columns in {given.table} with --hyperparameters"
        )
    hyperparameters = listed or [name for name in AXES if name in table]
    measures = [column_key(name) for name in given.measures] or None
    stated, size = values["test_size"].present, values.test_size
    if not stated and "test_size" in table and table["test_size"].dtype.kind in "iuf":
        stated, size = True, table["test_size"].min()
    scores = study.evaluate(table, hyperparameters, gap, measures, size)
    assumed = f"Sign errors assume {size:,} test points: --test_size gives their number."
    return scores if stated else scores._replace(notes=(*scores.notes, assumed))
