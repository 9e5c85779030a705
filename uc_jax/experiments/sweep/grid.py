"""The runs of a sweep, put together from its config and the user's parts."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from uc_jax._checks import InputError
from uc_jax._options import run_settings
from uc_jax.experiments.sweep import measurements
from uc_jax.experiments.sweep.asked import Asked
from uc_jax.experiments.sweep.config import AXES, OWN_RULE, SweepConfig, run_name, varied_in
from uc_jax.experiments.sweep.parts import Parts, model_digest, optimizer_digest
from uc_jax.experiments.sweep.sources import SweepSource, open_source, points_digest
from uc_jax.experiments.sweep.stored import CURVE_SEED, history_of
from uc_jax.measures import Context
from uc_jax.networks import MLP
from uc_jax.networks.mlp import Params
from uc_jax.runs import models
from uc_jax.runs.digests import digest
from uc_jax.runs.folder import DamagedRunError, PathLike, Record, Store, read_run_file
from uc_jax.runs.grid import Run, RunArrays, combinations
from uc_jax.runs.laws import PointDraw, padded_shape
from uc_jax.runs.measuring import BATCH_SIZE
from uc_jax.runs.samplers import Sampler
from uc_jax.runs.scoring import MLPContext
from uc_jax.runs.weights import run_weights
from uc_jax.training import TrainResult
from uc_jax.training.optimizers import has_line_search
from uc_jax.training.steps import Method, trained_part
from uc_jax.training.stopping import held_out
from uc_jax.training.traced_rule import rule_jaxpr
from uc_jax.training.versions import module_as_of, optimizer_as_of


class _Learner(NamedTuple):
    """What the runs of one input dimension and setting share.

    Attributes:
        architecture: is None for a sweep with no part of the user's, which traces nothing.
        digests: those of the user's model and optimizer.
        searches: whether the optimizer has a line search, which fails on single examples.
    """

    source: SweepSource
    module: nn.Module
    architecture: models.Architecture | None
    optimizer: optax.GradientTransformation
    digests: dict[str, str]
    searches: bool


class SweepGrid:
    """Builds every run, and so checks the parts before any training.

    Attributes:
        config: the config, fitted to the data and the parts.
        parts: the user's parts.
        runs: each run by its name.
    """

    def __init__(self, config: SweepConfig, parts: Parts, asked: Asked) -> None:
        self.parts, config = parts.with_config(config)
        self._asked, source = asked, open_source(config, self.parts.sample)
        first = config.with_values(varied_in(config.runs()[0]))
        classes = source.at(source.config.input_dims[0]).classes
        self._source = (
            source.flattened() if type(self.parts.module(first, classes)) is MLP else source
        )
        self.config = self._source.config
        self._labels = {run_name(x): x for x in self.config.runs()}
        self._cache: dict[tuple[Any, ...], Any] = {}
        # The programs of one architecture take about 100 MB, so only the latest are held.
        self._first_of = functools.lru_cache(2 * jax.local_device_count())(lambda *_: list[Any]())
        self.runs = {name: self._run(labels) for name, labels in self._labels.items()}
        if self.parts.bad_sample is not None:
            self._try_the_bad_sample(next(iter(self.runs.values())))

    def store(self, out: PathLike) -> Store:
        """The runs in a results folder, which is refused if other settings or parts made any."""
        # A rule has a name in the table, so a folder may hold runs of others too.
        store = self._source.store(out, [part for part in self.parts.own if part != "rule"])
        if not self.parts.own:
            return store
        store = dataclasses.replace(store, digests=lambda name: self._digests(self._labels[name]))
        for path in [*store.directory.glob("*.npz"), *store.unfinished.directory.glob("*.npz")]:
            with contextlib.suppress(DamagedRunError, FileNotFoundError):
                header, record = read_run_file(path)
                if header["name"] in self._labels:
                    store.require_same_parts(header, self._digests(self._labels[header["name"]]))
                elif "stopping" in record.row:
                    self._check_outside_the_grid(store, header, record.row)
        return store

    def dependences(self) -> list[str]:
        """The reasons for which some runs get no certificates."""
        reasons = (self._source_of(labels).dependent for labels in self._labels.values())
        return list(dict.fromkeys(filter(None, reasons)))

    def is_current(self, name: str, record: Record) -> bool:
        """Whether a stored run has every measure, and the guards' present verdict."""
        return self._has_its_marks(name, record) and not self._asked.lacking(record.row)

    def measured_again(self, name: str, record: Record) -> Record:
        """A stored run that is not current, made so from its weights."""
        run, labels = self.runs[name], self._labels[name]
        trained, initial = run_weights(record.arrays)
        if architecture := self._learner(labels).architecture:
            trained, initial = (models.like(architecture.shapes, x) for x in (trained, initial))
        arrays = RunArrays(run, initial, padded_shape(run.sample.size, run.sample.point_shape))
        if self._has_its_marks(name, record):
            return record._replace(row=self._with_asked(labels, record.row, arrays, trained))
        progress = {x: record.row[x] for x in measurements.PROGRESS}
        found = run.measure(arrays, TrainResult(trained, history=history_of(record), **progress))
        history = {x: column for x, column in record.arrays.items() if x.startswith("history/")}
        return found._replace(arrays=found.arrays | history)

    def _has_its_marks(self, name: str, record: Record) -> bool:
        # An earlier release, or another --natural_repeats, may have judged the points otherwise.
        marks = self._source_of(self._labels[name]).marks()
        return all((mark in record.arrays) == applies for mark, applies in marks.items())

    def _run(self, labels: Any) -> Run:
        learner, rule = self._learner(labels), self._rule(labels)
        source, module = learner.source, learner.module
        config, (sample, test) = (
            source.config,
            source.draws(labels.input_dim, labels.m, labels.seed),
        )
        takes_all = not config.batch_size or (config.batch_size == 1 and learner.searches)
        batch_size = labels.m - held_out(rule, labels.m) if takes_all else config.batch_size
        if labels.stopping == OWN_RULE:
            # Tracing a rule checks it.
            self._rule_digest(labels)
        curves = measurements.curves_of(config, functools.partial(self._plain_context, labels))
        return Run(
            name=run_name(labels),
            cost=expected_cost(labels),
            sample=sample,
            test=test,
            method=Method(
                module, learner.optimizer, config.loss_function(), batch_size, config.max_epochs
            ),
            initialise=functools.partial(self._initial, labels),
            rule=rule,
            measure=functools.partial(self._record, labels),
            curves=curves if labels.seed == CURVE_SEED else {},
            seed=() if type(module) is MLP else source.seed(labels.input_dim, labels.seed, "steps"),
        )

    def _rule(self, labels: Any) -> Any:
        is_own = labels.stopping == OWN_RULE
        return (
            self.parts.rule if is_own else self._learner(labels).source.config.rule(labels.stopping)
        )

    def _once(self, compute: Callable[[], Any], *key: Any) -> Any:
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    def _learner(self, labels: Any) -> _Learner:
        varied = varied_in(labels)

        def build() -> _Learner:
            config = self.config.with_values(varied)
            source = self._source.at(labels.input_dim)._replace(config=config)
            # Runs share a program, and lanes, only if they have the very same optimizer.
            rates = config.optimizer, config.learning_rate, config.momentum, config.weight_decay
            optimizer = self._once(lambda: self.parts.transformation(config), "optimizer", *rates)
            searches = config.optimizer == "lbfgs" and self.parts.optimizer is None
            if not {"model", "optimizer", "rule"} & set(self.parts.own):
                return _Learner(source, config.model(source.classes), None, optimizer, {}, searches)
            shape = config.width, config.depth, labels.input_dim
            architecture, code = self._once(lambda: self._architecture(source), "model", *shape)
            digests = {"model": code} if code else {}
            if self.parts.optimizer is not None:
                digests["optimizer"] = optimizer_digest(optimizer, architecture.shapes)
                optimizer = optimizer_as_of(optimizer, digests["optimizer"])
                state = jax.eval_shape(optimizer.init, trained_part(architecture.shapes))
                searches = has_line_search(state)
            return _Learner(source, architecture.module, architecture, optimizer, digests, searches)

        return self._once(build, "learner", labels.input_dim, *varied.items())

    def _architecture(self, source: SweepSource) -> tuple[models.Architecture, str]:
        """The checked network, and its hash if it is the user's."""
        module, example = self.parts.module(source.config, source.classes), source.law.example
        found = models.architecture_of(module, example, source.classes)
        if self.parts.model is None:
            return found, ""
        code = model_digest(found, example)
        if type(module) is not MLP:
            found = found._replace(module=module_as_of(module, code))
        return found, code

    def _initial(self, labels: Any) -> Params:
        source, module, architecture, *_ = self._learner(labels)
        if type(module) is MLP:
            return source.initial_weights(labels.input_dim, labels.seed, module)
        assert architecture
        # Zeros, since a model may set its initial weights from the batch that it is given.
        return architecture.init(
            source.weights_key(labels.input_dim, labels.seed), 0 * source.law.example
        )

    def _source_of(self, labels: Any) -> SweepSource:
        """A run's source, with the guards' verdict on samples of its size."""
        source = self._learner(labels).source
        found = self._once(
            lambda: source.dependence(labels.m), "guards", labels.input_dim, labels.m
        )
        return source._replace(dependent=found)

    def _record(self, labels: Any, arrays: RunArrays, result: TrainResult) -> Record:
        source, bad_sample = self._source_of(labels), None
        if self.parts.bad_sample is not None:
            bad_sample = functools.partial(self.parts.bad_points, classes=source.classes)
        context_of = functools.partial(self._plain_context, labels)
        row, stored = measurements.record_of(source, context_of, bad_sample, arrays, result)
        return Record(
            self._with_asked(labels, labels._asdict() | row, arrays, result.params), stored
        )

    def _with_asked(
        self, labels: Any, row: dict[str, Any], arrays: RunArrays, params: Params
    ) -> dict[str, Any]:
        context = functools.partial(self._context, labels, arrays, params, with_test=True)
        return self._asked.added_to(row, context)

    def _plain_context(self, labels: Any, arrays: RunArrays, params: Params) -> Context:
        """That of the default columns."""
        if type(arrays.run.method.model) is MLP:
            return MLPContext(arrays, params)
        return self._context(labels, arrays, params, with_test=False)

    def _context(
        self, labels: Any, arrays: RunArrays, params: Params, with_test: bool
    ) -> measurements.RunContext:
        module, source = Method(arrays.run.method.model), self._source_of(labels)
        first = self._first_of(module, labels.input_dim, min(arrays.run.n_train, BATCH_SIZE))
        seed = source.seed(labels.input_dim, labels.seed, "measures")
        return measurements.RunContext(source, first, arrays, params, seed, with_test)

    def _digests(self, labels: Any) -> dict[str, str]:
        """The hash of each of the user's parts, as this run uses it.

        A function that cannot be traced is known by what it gives for this run.
        """
        learner = self._learner(labels)
        source, found = learner.source, dict(learner.digests)
        sample, test = source.draws(labels.input_dim, labels.m, labels.seed)
        if labels.stopping == OWN_RULE:
            found["rule"] = self._rule_digest(labels)
        if isinstance(law := source.law, Sampler):
            sizes = sample.size, test.size
            program = self._once(lambda: law.program_digest(*sizes), "sample", law, *sizes)
            found["sample"] = program or digest(self._of_points(sample), self._of_points(test))
        if self.parts.bad_sample is not None:
            n = labels.m - held_out(self._rule(labels), labels.m)
            traced = functools.partial(self.parts.bad_sample_digest, law.example, n)
            found["bad_sample"] = self._once(traced, "bad", law, n) or self._once(
                lambda: digest(self.parts.bad_points(sample.on_host().split(n)[0], law.classes)),
                *("bad", sample, n),
            )
        return found

    def _of_points(self, draw: PointDraw) -> str:
        return self._once(lambda: points_digest(draw.on_host()), "points", draw)

    def _rule_digest(self, labels: Any) -> str:
        rule = self._rule(labels)

        def compute() -> str:
            source, _, architecture, *_ = self._learner(labels)
            assert architecture
            given = rule, architecture.shapes, labels.m, source.config.max_epochs
            return digest(rule_jaxpr(*given), held_out(rule, labels.m))

        return self._once(compute, "rule", labels._fields, labels._replace(seed=0))

    def _try_the_bad_sample(self, run: Run) -> None:
        points, classes = run.sample.on_host().split(run.n_train)[0], run.sample.law.classes
        first, second = (self.parts.bad_points(points, classes) for _ in range(2))
        if not all(map(np.array_equal, first, second)):
            raise InputError("bad_sample gives other points each time: give it a fixed seed")

    def _check_outside_the_grid(self, store: Store, header: Any, row: dict[str, Any]) -> None:
        """`load_sweep_table` puts all of a folder's runs in one table, so they must agree too."""
        if row["stopping"] == OWN_RULE and self.parts.rule is None:
            return
        varied = sorted(run_settings(self.config).keys() & row.keys())
        (labels,) = combinations({name: [row[name]] for name in (*AXES, *varied)})
        # Parts that cannot make the run at all are not those that made it.
        found: dict[str, str] = {}
        with contextlib.suppress(InputError):
            found = self._digests(labels)
        store.require_same_parts(header, found)


def expected_cost(run: Any) -> float:
    """The steps grow with m, and a step costs about as much again at dimension 100 as at none."""
    return run.m * (run.input_dim + 100)
