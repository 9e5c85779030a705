"""The networks of a study's grid: their runs, and their stored weights."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np
import optax

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._keys import identity_key
from uc_jax.experiments.study.config import AXES, StudyConfig
from uc_jax.experiments.study.sources import open_source
from uc_jax.measures import Context
from uc_jax.networks import inference_fn, softmax_loss
from uc_jax.networks.mlp import Params
from uc_jax.networks.relu import RATES, ReluNetwork
from uc_jax.networks.statistics import path_name
from uc_jax.runs import models, planning
from uc_jax.runs.folder import Record, RunFile, Store
from uc_jax.runs.grid import Run, RunArrays, name_of
from uc_jax.runs.measuring import BATCH_SIZE, SiblingContext, Wanted, outcomes
from uc_jax.runs.runner import Execution, run_grid
from uc_jax.training import LossStopping, TrainResult
from uc_jax.training.steps import Method
from uc_jax.training.versions import as_of_now


class Grid:
    """The runs of a config, for a built-in model's name, a linen module, or a factory of them.

    Attributes:
        labels: each run's hyperparameters and seed, by its name.
        hyperparameters: the names of those that the model heeds.
        facts: what the folder is tied to, besides the config.
        test_size: the number of test points.
    """

    def __init__(self, config: StudyConfig, model: Any, wanted: Wanted) -> None:
        self._model: Any = (
            _checks.one_of("model", model, models.BUILT_IN) if isinstance(model, str) else model
        )
        self._built_in, self._wanted = isinstance(model, str), wanted
        if not callable(model) and not self._built_in:
            raise InputError(
                "model must be mlp, cnn, a linen module, or a function that builds one"
            )
        self._source = source = open_source(config, standardise=self._built_in)
        if model == "cnn" and source.law.example.ndim not in (3, 4):
            raise InputError(
                "cnn needs images, of shape (height, width) or (height, width, channels)"
            )
        unheeded = () if self._built_in else _unheeded(config, model)
        single: dict[str, Any] = {AXES[name]: getattr(config, AXES[name])[:1] for name in unheeded}
        self.config = dataclasses.replace(config, sizes=source.sizes(), **single)
        self._settings = {name_of(run._asdict()): run for run in self.config.runs()}
        self.hyperparameters = [name for name in AXES if name not in unheeded]
        self.labels = {
            name: {column: getattr(run, column) for column in (*self.hyperparameters, "seed")}
            for name, run in self._settings.items()
        }
        name = model if self._built_in else "your own"
        self.facts = {"model": name, "data_digest": source.digest, "classes": source.classes}
        self.test_size = len(source.test.points.y)
        shapes = {self._shape(run): run for run in self._settings.values()}
        self._architectures = {shape: self._build(run) for shape, run in shapes.items()}
        # The programs of one architecture take about 100 MB, so only the latest are held.
        self._first_of = functools.lru_cache(jax.local_device_count() + 1)(lambda *_: list[Any]())
        self.runs = {name: self._run(name) for name in self._settings}

    def work(self, name: str) -> planning.Work:
        run = self._settings[name]
        program = *self._shape(run), run.size, run.batch_size, run.optimizer
        return planning.Work(self._architecture(name).size, run.size, run.batch_size, program)

    def code_of(self, name: str) -> Hashable:
        """What runs share that call the user's code alike. It is None for a built-in model."""
        return None if self._built_in else self._shape(self._settings[name])

    def context(self, name: str, record: Record) -> Context:
        """That of a stored run. It has no test points, so that no measure can read them."""
        module, _, shapes, _ = self._architecture(name)
        trained, initial = (
            models.restored(shapes, record.arrays, x) for x in ("trained/", "initial/")
        )
        given = inference_fn(module), trained, *self.runs[name].sample.on_host(), initial
        key, classes = identity_key(*self._source.seed("measures", name)), self._source.law.classes
        first = self._first_of(self._shape(run := self._settings[name]), min(run.size, BATCH_SIZE))
        return SiblingContext(first, *given, key=key, classes=range(classes), batch_size=BATCH_SIZE)

    def starts_as_stored(self, name: str, record: Record) -> bool:
        """Whether the model's initialisers still give a stored run's initial weights."""
        fresh = jax.tree.leaves_with_path(jax.device_get(self._initial(name)))
        pairs = ((record.arrays[f"initial/{path_name(path)}"], leaf) for path, leaf in fresh)
        # An initialiser with no dtype draws other numbers in float64.
        return all(np.allclose(x, z, 1e-3, 1e-5) for x, z in pairs if x.dtype == z.dtype)

    def compute(self, names: list[str], store: Store, execution: Execution) -> Iterator[RunFile]:
        """Trains, measures and saves the runs on all local devices."""
        # These measures take much of a device's memory, so few runs have them computed at once.
        devices = jax.local_device_count()
        # Each device starts on another architecture, so that they compile side by side.
        ordered = sorted(names, key=lambda name: -self._architecture(name).size.weights)
        stride = math.ceil(len(names) / devices)
        names = [name for first in range(stride) for name in ordered[first::stride]]
        return run_grid(self.runs, names, store=store, execution=execution, unmeasured=devices)

    def _shape(self, run: Any) -> tuple[Any, ...]:
        """A built-in network's dropout rate is one of its variables."""
        return run.width, run.depth, None if self._built_in else run.dropout

    def _architecture(self, name: str) -> models.Architecture:
        return self._architectures[self._shape(self._settings[name])]

    def _build(self, run: Any) -> models.Architecture:
        classes, example = len(self._source.classes), self._source.law.example
        if self._built_in:
            module: Any = ReluNetwork(run.width, run.depth, classes, self._model == "cnn")
        else:
            offered = {name: getattr(run, name) for name in models.OF_THE_MODEL}
            arguments = models.taken_by(self._model, offered | {"classes": classes})
            module = models.built(self._model, arguments)
        found = models.architecture_of(module, example, classes)
        if self._built_in:
            return found
        method = as_of_now(Method(module), found.shapes, example, optax.EmptyState())
        return found._replace(module=method.model)

    def _run(self, name: str) -> Run:
        config, run = self.config, self._settings[name]
        sample, test = self._source.draws(run)
        parts = self._architecture(name).module, models.optimizer(run.optimizer), softmax_loss
        factor = config.adaptive_factor if run.optimizer in ("adam", "rmsprop") else 1
        return Run(
            name=name,
            cost=self.work(name).cost,
            sample=sample,
            test=test,
            method=Method(*parts, min(run.batch_size, run.size), config.max_epochs, shuffle=True),
            initialise=functools.partial(self._initial, name),
            rule=LossStopping(loss=config.cross_entropy),
            measure=self._record,
            rates={"rate": factor * run.learning_rate, "decay": run.weight_decay},
            seed=self._source.seed("steps", run.seed),
        )

    def _initial(self, name: str) -> Params:
        run = self._settings[name]
        key = identity_key(*self._source.seed("weights", run.seed))
        # Zeros, since a model may set its initial weights from the batch that it is given.
        variables = self._architecture(name).init(key, 0 * self._source.law.example)
        if self._built_in and any(self.config.dropouts):
            return variables | {RATES: {"dropout": np.float32(run.dropout)}}
        return variables

    def _record(self, arrays: RunArrays, result: TrainResult) -> Record:
        name, run = arrays.run.name, self._settings[arrays.run.name]
        steps = result.epochs * math.ceil(run.size / run.batch_size)
        row = run._asdict() | {"status": result.status, "epochs": result.epochs, "steps": steps}
        if result.status == "diverged":
            return Record(row, {})
        stored = {
            part: {x: variables[x] for x in self._architecture(name).shapes}
            for part, variables in [("initial", arrays.initial), ("trained", result.params)]
        }
        leaves = jax.tree.leaves_with_path(jax.device_get(stored))
        record = Record(row, {path_name(path): leaf for path, leaf in leaves})
        context = self.context(name, record)
        row |= outcomes(context, *arrays.run.test.on_host())
        return self._wanted.added_to(record, context)


def _unheeded(config: StudyConfig, factory: Any) -> list[str]:
    """The hyperparameters that a factory does not take, for which no values may be listed."""
    taken = models.taken_by(factory, dict.fromkeys(models.OF_THE_MODEL))
    names = [name for name in models.OF_THE_MODEL if name not in taken]
    for name in names:
        if getattr(config, AXES[name]) != getattr(StudyConfig, AXES[name]):
            raise InputError(f"{AXES[name]} needs a model factory with an argument named {name}")
    return names
