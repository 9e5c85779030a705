"""`uc-jax bounds` on a series of checkpoints."""

import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from uc_jax import InputError, bounds
from uc_jax.bounds.table import Row, rounded_up
from uc_jax.bounds.tracker import ASSUMPTION
from uc_jax.cli import terminal
from uc_jax.data import DataFile
from uc_jax.data.formats.arrays import existing
from uc_jax.experiments.series.files import Series
from uc_jax.experiments.series.record import Record, content_digest, update
from uc_jax.networks.frameworks import holds_weights
from uc_jax.runs.trained import LoadedNetwork, load_network
from uc_jax.runs.user_code import import_model
from uc_jax.runs.weights import is_run_file
from uc_jax.storage.destination import Destination
from uc_jax.storage.ownership import locked

_HELD_OUT = "holdout_certificate"
_SHOWN = _HELD_OUT, "test_error", "train_error", "parameter_norm", "parameter_distance"
_DULL, _MOST_LINES = ("parameter_count", "distance_from_init"), 20
_SELECTED = (
    "The names show a metric, which may have chosen the files that were kept. So each checkpoint "
    "takes δ/(t(t+1)) with t above its {0}, which pays for every {0} of one run, saved or not. "
    "That assumes that nothing computed from the test points influenced the weights, and that "
    "the run had one candidate at each {0}."
)


class Job(NamedTuple):
    """What the flags name, read. `options` are the keywords of `bounds.report`."""

    network: LoadedNetwork
    example: Any
    targets: str
    points: DataFile
    options: dict[str, Any]
    facts: dict[str, str]


class _WithData:
    """Measures checkpoints with one tracker, which reads the data once."""

    def __init__(self, given: Any, series: Series, read: Callable[[Any], Job]) -> None:
        self._given, self.about = given, dict[str, Any]()
        self._tracker: Any = None
        *earlier, last = series.paths.values()
        for path in *earlier, last:
            try:
                job = read(_naming(given, path))
                break
            except InputError as error:
                if path == last or path.name not in str(error):
                    raise
        # Its weights are not kept in memory.
        self.job = job._replace(network=LoadedNetwork(None, None, None, *job.network[3:]))
        # A module is imported only once, and brings each checkpoint's masks with it.
        is_module = given.model and holds_weights(import_model(given.model))
        self._example = None if is_module else self.job.example

    def _load(self, path: Path, initial: str = "") -> LoadedNetwork:
        given = dataclasses.replace(_naming(self._given, path), init_params=initial)
        statistics = self.job.options["statistics"]
        return load_network(given, self._example, statistics, targets=self.job.targets)

    def __call__(
        self, path: Path, reference: Path | None, look: Callable[[], int]
    ) -> Sequence[Row]:
        # An ONNX file's constants go with its weights, so each is a model of its own.
        if (tracker := self._tracker) is None or _is_onnx(path):
            model, params, start, *_ = self._load(path, str(reference or self._given.init_params))
            initial = None if reference else start
            tracker = bounds.Tracker(model, init_params=initial, **self.job.options)
            if reference:
                tracker.start(start)
        else:
            params = self._load(path).params
        tracker.looks = look() - 1
        tracker.log(params, 0)
        # The reference is settled by the first checkpoint that can be measured.
        self._tracker = tracker
        facts = {"model": self.job.network.description} | tracker.facts | self.job.facts
        facts |= _layers(tracker.layer_names)
        # Weights that have diverged tell neither.
        if tracker.facts or not self.about:
            self.about |= {"loss": tracker.loss.words, "facts": facts}
        return tracker.rows.pop(0)


def _layers(names: dict[int, Any]) -> dict[str, str]:
    return {"layers": ", ".join(f"{i} is {name}" for i, name in names.items())} if names else {}


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _naming(given: Any, path: Path) -> Any:
    """The flags for one checkpoint."""
    if is_run_file(path):
        raise InputError(f"{path} is a run of the sweep, and no step of one: name it alone")
    model = given.model or (str(path) if _is_onnx(path) else "")
    return dataclasses.replace(given, params=str(path), model=model)


def run_series(
    given: Any,
    series: Series,
    destination: Destination,
    read: Callable[[Any], Job],
    of_weights: Callable[[Any], bounds.Report],
) -> None:
    """Measures what the folder lacks, writes the report, and prints its answer.

    Args:
        given: the command's flags.
        series: the checkpoints.
        destination: where to write.
        read: reads the data and one network, from flags that name one checkpoint.
        of_weights: gives one checkpoint's report with no data, from such flags.
    """
    about: dict[str, Any] = {}

    def alone(path: Path, reference: Path | None, look: Callable[[], int]) -> Sequence[Row]:
        initial = str(reference or given.init_params)
        found = of_weights(dataclasses.replace(_naming(given, path), init_params=initial))
        names = dict(enumerate(found.layers().index, 1))
        about.update(loss="", facts={**found.facts, **_layers(names)})
        look()
        return found.rows

    measure: Any = alone
    settings = _settings(given) | {"what its names count": series.unit}
    settings["its data"] = None
    if given.data or given.test_data:
        measure = _WithData(given, series, read)
        about, options = measure.about, measure.job.options
        settings |= {"its data": measure.job.points.digest(), "--flatness": options["flatness"]}
    folder = destination.folder(lambda folder: Record.of(folder, settings))
    faults = []
    with locked(folder), terminal.Bar({"checkpoints": 1}) as progress:
        record = Record.of(folder, settings)
        # A measurement writes into `about`, and so into the record.
        about |= record.about
        record.about = about
        found = update(record, folder, series, measure, has_reference=bool(given.init_params))
        for done, (path, fault) in enumerate(found, 1):
            faults += [fault] * bool(fault)
            progress(f"checkpoints: {path.name}", done, len(series.paths))
        if record.steps:
            _report(record, folder, series, given, faults)
    if faults:
        more = f" ({len(faults) - 1} more were not measured either)" * (len(faults) > 1)
        raise InputError(faults[0] + more)


def _settings(given: Any) -> dict[str, Any]:
    """The flags that results depend on. A file of weights or of code counts by its content."""

    def by_content(text: str) -> str:
        source, _, name = text.rpartition(":")
        if source.isidentifier() and source != "hf" and (spec := importlib.util.find_spec(source)):
            source = spec.origin or source
        file = Path(source or text).expanduser()
        is_file = bool(source) or text.lower().endswith(".onnx")
        return (
            f"{content_digest(file)}:{name * bool(source)}" if is_file and file.is_file() else text
        )

    flags = vars(given) | {
        "init_params": given.init_params and content_digest(existing(given.init_params)),
        "model": by_content(given.model),
        "loss": by_content(given.loss),
        "measures": [*map(by_content, given.measures)],
    }
    free = "params", "data", "test_data", "batch_size"
    return {f"--{name}": x for name, x in flags.items() if name not in free}


def _report(record: Record, folder: Path, series: Series, given: Any, faults: list[str]) -> None:
    # Matplotlib takes a while to import.
    from uc_jax.figures.tracker import Trajectory, by_step, write_series_report

    steps, unit = dict(sorted(record.steps.items())), series.unit
    values = by_step({step: x.values for step, x in steps.items()})
    log10 = by_step({step: x.log10 for step, x in steps.items()})
    first = {"step": list(steps), "file": [x.file for x in steps.values()]}
    first |= {"look": [x.look for x in steps.values()]} if _HELD_OUT in values else {}
    table = pd.concat(
        [pd.DataFrame(first, values.index), values, log10.add_prefix("log10_")], axis=1
    )
    names = [x for x in dict.fromkeys([*_SHOWN, *values]) if x in values and x not in _DULL][
        : len(_SHOWN)
    ]
    lines = [[unit, "file", *names]]
    for step, found in steps.items():
        name = Path(found.file).name + " (gone)" * (not Path(found.file).exists())
        lines.append([str(step), name, *(_cell(record, step, x) for x in names)])
    start = [x.file for x in steps.values() if x.digest == record.reference]
    facts = record.about["facts"] | {
        "weights": ", ".join(given.params.split("\n")),
        "distances from": given.init_params or next(iter(start), "the first checkpoint"),
    }
    facts.pop("along training", None)
    answer = _answer(record, values, unit, given.delta)
    problems = [
        f"Left out {x}, which is no finished checkpoint with a step in its name."
        for x in series.unnumbered
    ]
    problems += [f"Not measured: {fault}" for fault in faults]
    problems += [facts.pop("warning")] if "warning" in facts else []
    page = write_series_report(
        Trajectory(values, log10, record.kinds, record.about["loss"], unit),
        table,
        folder,
        answer_lines=answer,
        problems=problems,
        facts=facts,
        lines=lines,
        notes={name: note for name, note in steps[max(steps)].notes.items() if note},
    )
    header, *rows = lines
    every = -(-len(rows) // _MOST_LINES)
    terminal.print_table(header, [*rows[:-1:every], rows[-1]])
    print(
        "", *answer, *problems, f"\nThe report is {page}, with every value in series.csv", sep="\n"
    )


def _cell(record: Record, step: int, name: str) -> str:
    if (value := record.steps[step].values.get(name)) is None:
        return "n/a"
    return rounded_up(value) if record.kinds[name] == "certificate" else f"{value:.4g}"


def _answer(record: Record, values: pd.DataFrame, unit: str, delta: float) -> list[str]:
    """The claim to quote, and then what it rests on."""
    first, last = values.index[[0, -1]]
    span = f"{len(values):,} checkpoints, from {unit} {first} to {last}"
    span = span if len(values) > 1 else f"one checkpoint, at {unit} {last}"
    if _HELD_OUT not in values:
        why = record.steps[last].notes.get(_HELD_OUT) or "it was not asked for"
        why = why.removeprefix("does not apply: ")
        return [f"These are the measures of {span}. There is no hold-out certificate: {why}."]
    best = int(values[_HELD_OUT].idxmin())
    words = record.about["loss"]
    note = record.steps[best].notes[_HELD_OUT].removeprefix(f"the {words}").lstrip(", ")
    return [
        f"Of {span}, {unit} {best} has the least certificate: its true {words} is "
        f"at most {_cell(record, best, _HELD_OUT)}{f' ({note})' if note else ''}, except "
        f"with probability δ = {delta:g}.",
        f"{_SELECTED.format(unit) if record.selected else ASSUMPTION} Here t has reached "
        f"{record.looks:,}.",
    ]
