"""Networks that a user has trained, from a table of their weights files and hyperparameters."""

import contextlib
import dataclasses
import functools
import glob
import hashlib
import inspect
import json
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._files import digest_of
from uc_jax._keys import identity_key
from uc_jax.data import DataFile, load_data
from uc_jax.data.formats.arrays import existing
from uc_jax.data.formats.columns import column_key
from uc_jax.data.labels import encode_labels, find_classes
from uc_jax.data.points import as_points
from uc_jax.data.raw import require_numbers
from uc_jax.data.several import first_two
from uc_jax.experiments.certify.config import SPHERES
from uc_jax.experiments.study.config import StudyConfig
from uc_jax.experiments.study.tables import read_networks
from uc_jax.experiments.sweep.config import MAX_RUNS
from uc_jax.experiments.sweep.stored import load_run, redrawn
from uc_jax.measures import Context
from uc_jax.networks.frameworks import holds_weights
from uc_jax.networks.weight_files import shards_of
from uc_jax.runs import models, planning
from uc_jax.runs.folder import Record, RunFile, Store
from uc_jax.runs.measuring import BATCH_SIZE, Wanted, outcomes
from uc_jax.runs.pool import map_on_devices
from uc_jax.runs.runner import Execution
from uc_jax.runs.trained import NetworkFlags, load_network
from uc_jax.runs.user_code import import_named, is_linen
from uc_jax.runs.weights import is_run_file
from uc_jax.study.columns import hyperparameters_among, is_bookkeeping, is_seed

_FILES = ("params", "init_params", "model", "data", "test_data")
# Other names for the column of weights files.
_ALIASES = ("weights", "checkpoint", "path", "file")


class Checkpoints:
    """The table's networks, with the attributes of a `Grid`.

    Args:
        config: names the table and the data.
        model: the architecture of rows that name none: what `bounds.report` takes, a factory that
            is given a row's hyperparameters by name, or `mlp` for a plain ReLU MLP.
        wanted: the measures.
        reading: how weights and inputs are read.
    """

    def __init__(
        self, config: StudyConfig, model: Any, wanted: Wanted, reading: NetworkFlags
    ) -> None:
        if isinstance(model, str) and model != "mlp":
            raise InputError(
                f"checkpoints need your own model, or mlp for a plain one, not {model!r}"
            )
        self.config, self._wanted, self._reading = config, wanted, reading
        self._model = None if isinstance(model, str) else model
        path, names = config.checkpoints, ("params", *_ALIASES)
        table = read_networks(path, names, config.encoding, (*_FILES, *_ALIASES))
        table = table.rename(columns={next(x for x in names if x in table): "params"})
        _checks.at_most(f"the number of rows in {path}", len(table), MAX_RUNS)
        listed = [column_key(name) for name in config.hyperparameters]
        if unknown := set(listed) - set(table.columns):
            raise InputError(
                f"{path} has no column {min(unknown)!r}: it has {', '.join(table.columns)}"
            )
        self.hyperparameters = listed or [
            name for name in table if name not in (*_FILES, *_ALIASES) and not is_bookkeeping(name)
        ]
        if not self.hyperparameters:
            raise InputError(f"{path} has no column of hyperparameters")
        kept = [x for x in table if x in (*self.hyperparameters, *_FILES) or is_seed(x)]
        axes = listed or hyperparameters_among(table[kept], self.hyperparameters)
        self.bookkeeping = [name for name in self.hyperparameters if name not in axes]
        self.hyperparameters = axes
        self.labels: dict[str, dict[str, Any]] = {}
        self._needs_source = functools.cache(lambda path: load_run(path).needs_source)
        self._read = functools.lru_cache(2)(self._read_points)
        self._digest, self._imported = functools.cache(_file_digest), functools.cache(import_named)
        cells = table[kept].astype(object)
        for number, row in enumerate(cells.where(cells.notna(), None).to_dict("records"), 1):
            if not row["params"]:
                raise InputError(f"data row {number} of {path} names no weights file")
            if self._data_of(row)[0] == SPHERES and not self._run_of(row):
                raise InputError("name the points that the networks were trained on with data")
            if (name := self._name(row)) in self.labels:
                raise InputError(f"data row {number} of {path} repeats an earlier row's network")
            self.labels[name] = row
            named = model is not None or reading.mlp or row.get("model") or _is_onnx(row["params"])
            if not (named or is_run_file(self._path(row["params"]))):
                raise InputError(
                    f"{row['params']} does not state its architecture: give --model=module:name, "
                    'or --mlp=relu (in Python, model="mlp") for a plain MLP'
                )
        # Each run's name holds the hashes of its own files.
        self.facts = {"model": "checkpoints"}
        first = next(iter(self.labels))
        self.test_size = len(self._points(self.labels[first]).y_test)
        self._loading = threading.Lock()

    def work(self, name: str) -> planning.Work:
        """The first network stands for all, scaled by the size of the weights file."""
        size, points, length = self._first
        share = _file_bytes(self._path(self.labels[name]["params"])) / length
        return planning.Work(planning.Size(*(round(share * x) for x in size)), points, 0, share)

    def code_of(self, name: str) -> Hashable:
        model, arguments = self._model_of(row := self.labels[name])
        return None if model is None else repr([row.get("model"), arguments])

    def context(self, name: str, record: Record | None = None) -> Context:
        # PyTorch cannot export on two threads at once.
        with self._loading:
            return self._load(name)

    def _load(self, name: str) -> Context:
        row = self.labels[name]
        file = self._points(row)
        x = as_points(file.x, file.y).x
        model, arguments = self._model_of(row)
        model = model if arguments is None else models.built(model, arguments)
        paths: dict[str, Any] = {
            flag: self._path(row.get(flag)) for flag in ("params", "init_params")
        }
        if isinstance(model, Path) and str(model) == paths["params"]:
            paths["params"] = ""
        flags = dataclasses.replace(
            self._reading, model="", mlp=self._reading.mlp or "relu", **paths
        )
        with _blamed_on(row):
            network = load_network(flags, first_two(x), None, model)
        listed = range(network.outputs) if self._run_of(row) else self.config.classes or None
        classes = find_classes([file.y, file.y_test], network.outputs, listed)
        given = network.apply_fn, network.params, x, file.y, network.init_params
        key = identity_key("study", self.config.root_seed, "measures", name)
        return Context(*given, key=key, classes=list(classes), batch_size=BATCH_SIZE)

    def compute(self, names: list[str], store: Store, execution: Execution) -> Iterator[RunFile]:
        """Measures the networks on all local devices, and saves their rows."""

        def one(name: str) -> RunFile:
            file = self._points(row := self.labels[name])
            test = as_points(file.x_test, file.y_test, names=("x_test", "y_test"))
            try:
                context = self.context(name)
                with _blamed_on(row):
                    found = outcomes(context, test.x, encode_labels(test.y, context.classes))
            except InputError as error:
                if not _diverged(error):
                    raise
                return store.save(name, Record({"status": "diverged"}, {}))
            with _blamed_on(row):
                record = self._wanted.added_to(Record({"status": "ok"} | found, {}), context)
            return store.save(name, record)

        return map_on_devices(one, sorted(names, key=lambda x: self._data_of(self.labels[x])))

    @functools.cached_property
    def _first(self) -> tuple[planning.Size, int, int]:
        for name, row in self.labels.items():
            try:
                context = self.context(name)
                classifier, example = context.classifier, context.inputs[:1]
            except InputError as error:
                if not _diverged(error):
                    raise
                continue
            size = planning.size_of(classifier.apply, list(classifier.weights.values()), example)
            return size, context.n, _file_bytes(self._path(row["params"]))
        raise InputError("every network in the table holds or gives a NaN or an infinity")

    def _path(self, cell: str | None) -> str:
        """A path in the table starts from the table's folder, or else from the working one."""
        if not cell:
            return ""
        beside = Path(self.config.checkpoints).expanduser().parent / Path(cell).expanduser()
        return str(existing(beside if beside.exists() else Path(cell)))

    def _data_of(self, row: dict[str, Any]) -> tuple[str, str]:
        data, test = (self._path(row.get(name)) for name in ("data", "test_data"))
        return data or self.config.data, test or self.config.test_data

    def _name(self, row: dict[str, Any]) -> str:
        data, test_data = self._data_of(row)
        files = [*(self._path(row.get(x)) for x in ("params", "init_params"))]
        files += [data * (data != SPHERES), test_data]
        if self._run_of(row):
            # Its points depend on the run's file too.
            files.append(self._run_of(row))
        if _is_onnx(row.get("model")):
            files.append(self._path(row["model"]))
        cells = {name: str(x) for name, x in row.items() if name not in _FILES or name == "model"}
        options = self.config.reading() | dataclasses.asdict(self._reading) | {"model": ""}
        facts = json.dumps([[x and self._digest(x) for x in files], cells, options], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()[:32]

    def _run_of(self, row: dict[str, Any]) -> str:
        """The row's file, if it is a sweep's run that is to be measured on its own points."""
        if not is_run_file(path := self._path(row["params"])):
            return ""
        return path if self._data_of(row)[0] == SPHERES or self._needs_source(path) else ""

    def _points(self, row: dict[str, Any]) -> Any:
        return self._read(*self._data_of(row), self._run_of(row))

    def _read_points(self, data: str, test_data: str, run: str) -> Any:
        if run:
            if self._reading.input_scale != 1:
                raise InputError("a sweep's run has its own scale: leave out --input_scale")
            source, options = data * (data != SPHERES), self.config.reading()
            _, training, test = redrawn(load_run(run), source, test_data, options)
            return DataFile(*training, *test)
        file = load_data(data, test_path=test_data, **self.config.reading())
        require_numbers(data, file.x)
        if file.y_test is None:
            raise InputError(f"{data} has no test points, which the gap needs: give test_data")
        x, x_test = map(self._reading.prepared, (file.x, file.x_test))
        return DataFile(x, file.y, x_test, file.y_test)

    def _model_of(self, row: dict[str, Any]) -> tuple[Any, dict[str, Any] | None]:
        """A row's model, or its factory with the arguments to give it."""
        model = self._model
        if _is_onnx(row["params"]) and not row.get("model"):
            return Path(self._path(row["params"])), None
        if _is_onnx(cell := row.get("model") or ""):
            return Path(self._path(cell)), None
        if cell:
            source, _, attribute = cell.rpartition(":")
            model = self._imported(
                f"{self._path(source)}:{attribute}" if source.endswith(".py") else cell
            )
        if model is None or isinstance(model, Path) or holds_weights(model) or is_linen(model):
            return model, None
        offered = {name: row[name] for name in self.hyperparameters}
        # A column with a gap in it holds its whole numbers as floats.
        offered = {
            x: int(z) if isinstance(z, float) and z.is_integer() else z for x, z in offered.items()
        }
        if "classes" in (names := inspect.signature(model).parameters):
            file = self._points(row)
            offered["classes"] = len(
                find_classes([file.y, file.y_test], None, self.config.classes or None)
            )
        arguments = models.taken_by(model, offered)
        needed = [x for x in names.values() if x.default is x.empty and x.name not in arguments]
        is_apply = not isinstance(model, type) and sum(x.kind != x.VAR_KEYWORD for x in needed) == 2
        return model, None if is_apply else arguments


@contextlib.contextmanager
def _blamed_on(row: dict[str, Any]) -> Iterator[None]:
    """Starts a refusal with the row's weights files, so that it can be found in a long table."""
    try:
        yield
    except InputError as error:
        files = ", ".join(filter(None, (row["params"], row.get("init_params"))))
        raise InputError(f"{files}: {error}") from error


def _is_onnx(cell: str | None) -> bool:
    return (cell or "").lower().endswith(".onnx")


def _diverged(error: InputError) -> bool:
    return "a NaN or an infinity" in str(error) and ", in point" not in str(error)


def _files_in(path: str) -> list[Path]:
    root = existing(Path(path))
    if root.suffix.lower() == ".onnx":
        # Exporters write large weights to a second file, such as net.onnx.data.
        return sorted(root.parent.glob(f"{glob.escape(root.name)}*"))
    if root.is_dir():
        return sorted(x for x in root.rglob("*") if x.is_file())
    return shards_of(root) or [root]


def _file_bytes(path: str) -> int:
    return max(sum(file.stat().st_size for file in _files_in(path)), 1)


def _file_digest(path: str) -> str:
    def of(file: Path) -> str:
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest()

    return digest_of(map(of, _files_in(path)))
