"""The networks of a grid: their models, their training, and their stored weights."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from uc_jax import _checks, _jax
from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax.experiments.resuming import Resumable
from uc_jax.experiments.study import models, planning
from uc_jax.experiments.study.config import AXES, StudyConfig
from uc_jax.experiments.study.measuring import Programs, SharedContext, fixed_leaves, outcomes
from uc_jax.experiments.study.sources import open_source
from uc_jax.experiments.sweep.config import MAX_WEIGHTS
from uc_jax.experiments.sweep.strategies import Execution
from uc_jax.measures import Context
from uc_jax.networks import inference_fn, softmax_loss
from uc_jax.networks.linen import initialised
from uc_jax.networks.mlp import Params
from uc_jax.networks.statistics import path_name
from uc_jax.runs.folder import Record, Store
from uc_jax.runs.grid import Hyperparameters
from uc_jax.runs.pool import map_on_devices, map_on_shares, merged, on_device
from uc_jax.training import LossStopping
from uc_jax.training.chunks import checked_data
from uc_jax.training.cohorts import train_together
from uc_jax.training.lanes import Trainee
from uc_jax.training.loop import epochs_from
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Recipe, trained_part

# Adds the wanted measures to a run's record.
Complete = Callable[[Record, Context], Record]
_CPU_LANES, _ACCELERATOR_LANES = 4, 64


class Architecture(NamedTuple):
    """A linen `module`, the `shapes` of its variables, and its `size`."""

    module: nn.Module
    shapes: Params
    size: planning.Size


class Grid:
    """The runs of a config, for a built-in model's name, a linen module, or a factory of them.

    Attributes:
        labels: each run's hyperparameters and seed, by its name.
        hyperparameters: the names of those that the model heeds.
        facts: what the folder is tied to, besides the config.
        test_size: the number of test points.
    """

    def __init__(self, config: StudyConfig, model: Any) -> None:
        self._model: Any = (
            _checks.one_of("model", model, models.BUILT_IN) if isinstance(model, str) else model
        )
        self._built_in = isinstance(model, str)
        if not callable(model) and not self._built_in:
            raise InputError(
                "model must be mlp, cnn, a linen module, or a function that builds one"
            )
        self._source = source = open_source(config, standardise=self._built_in)
        if model == "cnn" and source.test.x.ndim not in (3, 4):
            raise InputError(
                "cnn needs images, of shape (height, width) or (height, width, channels)"
            )
        unheeded = () if self._built_in else _unheeded(config, model)
        single: dict[str, Any] = {AXES[name]: getattr(config, AXES[name])[:1] for name in unheeded}
        self.config = dataclasses.replace(config, sizes=source.sizes(), **single)
        self._runs = {run.name: run for run in self.config.runs()}
        self.hyperparameters = [name for name in AXES if name not in unheeded]
        self.labels = {
            name: {column: getattr(run, column) for column in (*self.hyperparameters, "seed")}
            for name, run in self._runs.items()
        }
        name = model if self._built_in else "your own"
        self.facts = {"model": name, "data_digest": source.digest, "classes": source.classes}
        self.test_size, self._programs = len(source.test.y), Programs()
        shapes = {self._shape(run): run for run in self._runs.values()}
        self._architectures = {shape: self._build(run) for shape, run in shapes.items()}

    def work(self, name: str) -> planning.Work:
        run = self._runs[name]
        size = self._architectures[self._shape(run)].size
        return planning.Work(size, run.size, run.batch_size, self._program(run))

    def code_of(self, name: str) -> Hashable:
        """What runs share that call the user's code alike. It is None for a built-in model."""
        return None if self._built_in else self._shape(self._runs[name])

    def context(self, name: str, record: Record) -> Context:
        """That of a stored run."""
        run = self._runs[name]
        module, shapes, _ = self._architectures[self._shape(run)]
        trained, initial = (_restored(shapes, record, part) for part in ("trained", "initial"))
        given = inference_fn(module), trained, *self._source.sample(run), initial
        key, classes = self._source.key("measures", name), range(len(self._source.classes))
        kind = self._shape(run), fixed_leaves(trained)
        return SharedContext(self._programs, kind, *given, key=key, classes=classes)

    def starts_as_stored(self, name: str, record: Record) -> bool:
        """Whether the model's initialisers still give a stored run's initial weights."""
        fresh = jax.tree.leaves_with_path(jax.device_get(self._initial(self._runs[name])))
        pairs = ((record.arrays[f"initial/{path_name(path)}"], leaf) for path, leaf in fresh)
        # An initialiser with no dtype draws other numbers in float64.
        return all(np.allclose(x, z, 1e-3, 1e-5) for x, z in pairs if x.dtype == z.dtype)

    def compute(
        self, names: list[str], store: Store, execution: Execution, complete: Complete
    ) -> Iterator[str]:
        """Trains, measures and saves the runs on all local devices, and yields their names."""

        def start(name: str) -> Resumable:
            return Resumable(self._trainee(name), store, name, execution.checkpoint_seconds)

        def finish(own: Resumable) -> str:
            record = self._record(own)
            if record.row["status"] != "diverged":
                context, run = self.context(own.name, record), self._runs[own.name]
                record.row.update(outcomes(context, *self._source.test_for(run)))
                record = complete(record, context)
            return own.save(record)

        def alone(name: str) -> str:
            own, recipe = start(name), self._recipe(self._runs[name])
            for snapshot in epochs_from(own.snapshot, recipe, own.sample, own.rule, own.key, True):
                own.see(snapshot)
            return finish(own)

        def program(name: str) -> Any:
            return self._program(self._runs[name])

        def together(share: list[str]) -> Iterator[Resumable]:
            for _, group in itertools.groupby(sorted(share, key=program), program):
                alike = list(group)
                count = execution.lanes or self._lane_count(alike[0])
                yield from train_together(
                    self._recipe(self._runs[alike[0]]), map(start, alike), count
                )

        if not execution.in_lanes():
            return map_on_devices(alone, sorted(names, key=program, reverse=True))
        costs = {name: self.work(name).cost for name in names}

        def measured(share: list[str]) -> Iterator[str]:
            # Ended runs are measured on another thread, so that the others train on meanwhile.
            device = jax.config.values["jax_default_device"]
            yield from map(finish, merged([on_device(device, together(share))]))

        return map_on_shares(measured, costs)

    def _shape(self, run: Hyperparameters) -> tuple[Any, ...]:
        return run.width, run.depth, 0 if self._built_in else run.dropout

    def _program(self, run: Hyperparameters) -> tuple[Any, ...]:
        """Runs that agree in this differ only in data: their rates, points and keys."""
        return *self._shape(run), run.dropout > 0, run.size, run.batch_size, run.optimizer

    def _lane_count(self, name: str) -> int:
        """It follows from the whole grid and not from a share, so that shares round alike."""
        work, memory = self.work(name), _jax.accelerator_bytes()
        alike = sum(self._program(run) == work.program for run in self._runs.values())
        each = 4 * (2 * work.points * self._source.test.x[0].size) + work.training_bytes
        most = min(_ACCELERATOR_LANES, memory // 2 // each) if memory else _CPU_LANES
        return max(min(most, alike), 1)

    def _build(self, run: Hyperparameters) -> Architecture:
        classes, example = len(self._source.classes), self._source.test.x[:1]
        if self._built_in:
            module = models.Network(run.width, run.depth, classes, self._model == "cnn")
        else:
            offered = {name: getattr(run, name) for name in models.OF_THE_MODEL} | {
                "classes": classes
            }
            module = models.built(self._model, models.taken_by(self._model, offered))
        if not isinstance(module, nn.Module):
            raise InputError(
                f"a study trains linen modules, and not a {type(module).__name__}: train other "
                "models yourself, and give them as checkpoints"
            )
        try:
            shapes = jax.eval_shape(
                functools.partial(initialised, module), self._source.key(), example
            )
        except Exception as error:
            reason = _checks.first_line(error)
            raise InputError(
                f"the model fails on inputs of shape {example.shape}: {reason}"
            ) from error
        checked_data(
            module, shapes, self._source.test._replace(x=example, y=np.array([classes - 1], "i4"))
        )
        size = planning.size_of(inference_fn(module), shapes, example)
        _checks.at_most("the number of weights", size.weights, MAX_WEIGHTS)
        return Architecture(module, shapes, size)

    def _recipe(self, run: Hyperparameters) -> Recipe:
        module, optimizer = (
            self._architectures[self._shape(run)].module,
            models.optimizer(run.optimizer),
        )
        batch_size = min(run.batch_size, run.size)
        return Recipe(module, optimizer, softmax_loss, batch_size, self.config.max_epochs)

    def _initial(self, run: Hyperparameters) -> Params:
        recipe = Recipe(self._architectures[self._shape(run)].module)
        # Zeros, since a model may set its initial weights from the batch that it is given.
        return _initialise(
            self._source.key("weights", run.seed), recipe, 0 * self._source.test.x[:1]
        )

    def _trainee(self, name: str) -> Trainee:
        run = self._runs[name]
        variables = self._initial(run)
        if self._built_in and run.dropout:
            variables = variables | {models.RATES: {"dropout": np.float32(run.dropout)}}
        factor = self.config.adaptive_factor if run.optimizer in ("adam", "rmsprop") else 1
        rates = factor * run.learning_rate, run.weight_decay
        state = variables, models.optimizer_state(run.optimizer, trained_part(variables), *rates)
        rule, key = (
            LossStopping(loss=self.config.cross_entropy),
            self._source.key("steps", run.seed),
        )
        return Trainee(self._source.sample(run), rule, Snapshot(state, variables, 0, []), key)

    def _record(self, own: Resumable) -> Record:
        run, result = self._runs[own.name], own.snapshot.result(len(own.sample.y))
        steps = result.epochs * math.ceil(run.size / run.batch_size)
        row = run._asdict() | {"status": result.status, "epochs": result.epochs, "steps": steps}
        tree: dict[str, Any] = {"history": result.history._asdict()}
        if result.status != "diverged":
            initial = self._initial(run)
            tree |= {"initial": initial, "trained": {name: result.params[name] for name in initial}}
        leaves = jax.tree.leaves_with_path(jax.device_get(tree))
        return Record(row, {path_name(path): leaf for path, leaf in leaves})


def _unheeded(config: StudyConfig, factory: Any) -> list[str]:
    """The hyperparameters that a factory does not take, for which no values may be listed."""
    taken = models.taken_by(factory, dict.fromkeys(models.OF_THE_MODEL))
    names = [name for name in models.OF_THE_MODEL if name not in taken]
    for name in names:
        if getattr(config, AXES[name]) != getattr(StudyConfig, AXES[name]):
            raise InputError(f"{AXES[name]} needs a model factory with an argument named {name}")
    return names


def _restored(shapes: Params, record: Record, part: str) -> Params:
    def leaf(path: Any, like: Any) -> np.ndarray:
        array = record.arrays.get(f"{part}/{path_name(path)}")
        if array is None or array.shape != like.shape:
            raise InputError(
                "the stored weights are for another model: choose another output folder"
            )
        # An npz file keeps the bytes of bfloat16, but not its name.
        return array.view(like.dtype) if array.dtype.kind == "V" else array.astype(like.dtype)

    return jax.tree.map_with_path(leaf, shapes)


@jit("recipe")
def _initialise(key: jax.Array, recipe: Recipe, x: Any) -> Params:
    return initialised(recipe.model, key, x)
