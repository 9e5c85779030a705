"""The two ways to train a sweep's runs: one at a time on each device, or many in lanes."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from uc_jax import _checks, _jax
from uc_jax._options import option
from uc_jax.experiments.sweep.config import Run, SweepConfig
from uc_jax.experiments.sweep.sources import Source
from uc_jax.experiments.sweep.stored import padded_dim
from uc_jax.experiments.sweep.trainee import RunInProgress
from uc_jax.runs.backlog import Backlog, prefetched
from uc_jax.runs.folder import Store
from uc_jax.runs.grid import Hyperparameters
from uc_jax.runs.pool import map_on_devices, map_on_shares
from uc_jax.training.lane_program import trained_rows
from uc_jax.training.lanes import Entry, entry_of, train_in_lanes
from uc_jax.training.loop import epochs_from
from uc_jax.training.steps import Recipe

_CPU_LANES, _FEW_LANES, _MOST_LANES = 4, 32, 128
# The longest run takes about this many times the epochs of a typical one.
_SPREAD = 3
# Runs that are made ready for a lane before one is free.
_AHEAD = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Execution:
    """How a sweep or a study places its runs on devices. It changes results by rounding only."""

    strategy: str = option(
        "auto",
        "single: one run at a time on each device. lanes: many runs at once under vmap. "
        "auto: lanes on a GPU or TPU, single on a CPU.",
    )
    lanes: int = option(0, "Runs at once on each device, in lanes. 0 takes it from the memory.")
    checkpoint_seconds: float = option(30.0, "An unfinished run is saved this often.")

    def __post_init__(self) -> None:
        seconds = _checks.real("checkpoint_seconds", self.checkpoint_seconds, 0, allow_low=True)
        _checks.assign(
            self,
            strategy=_checks.one_of("strategy", self.strategy, ("auto", "single", "lanes")),
            lanes=_checks.whole("lanes", self.lanes, 0, 4096),
            checkpoint_seconds=seconds,
        )

    def in_lanes(self) -> bool:
        """Returns whether the strategy comes to `lanes` on this platform."""
        return self.strategy == "lanes" or (
            self.strategy == "auto" and bool(_jax.accelerator_bytes())
        )


def expected_cost(run: Run) -> float:
    """The steps grow with m, and a step costs about as much again at dimension 100 as at none."""
    return run.m * (run.input_dim + 100)


def recipe_of(source: Source) -> Recipe:
    config = source.config
    model, optimizer = config.model(source.classes), config.transformation()
    return Recipe(model, optimizer, config.loss_function(), config.batch_size, config.max_epochs)


def lane_count(config: SweepConfig, input_dim: int, memory: int | None) -> int:
    """Lanes enough that all runs end with the longest, and no more, since the rest would idle.

    It follows from the whole grid and not from a share, so that shares round alike.
    """
    if memory is None:
        return _CPU_LANES
    dim, rows = padded_dim(input_dim), trained_rows(config.batch_size)
    weights = config.width * (dim + (config.depth - 2) * config.width + 2)
    each = 4 * (
        config.sizes[-1] * (dim + 1) + 12 * weights + 2 * rows * config.width * config.depth
    )
    dims = sum(padded_dim(other) == dim for other in config.input_dims)
    at_each_size = dims * len(config.stopping) * config.seeds
    busy = max(at_each_size * sum(config.sizes) // (_SPREAD * config.sizes[-1]), _FEW_LANES)
    # Runs that wait for a lane take as much memory again.
    return max(min(busy, _MOST_LANES, at_each_size * len(config.sizes), memory // 3 // each), 1)


def lane_groups(runs: list[Run]) -> Iterator[list[Run]]:
    """The runs that can share lanes, with those that should take the most steps first."""

    def program(run: Run) -> tuple[int, Hyperparameters]:
        return -padded_dim(run.input_dim), run.varied

    ordered = sorted(runs, key=lambda run: (program(run), -run.m, -run.input_dim))
    return (list(group) for _, group in itertools.groupby(ordered, program))


class Trainer(NamedTuple):
    source: Source
    store: Store
    execution: Execution

    def __call__(self, runs: list[Run]) -> Iterator[str]:
        """Trains and saves the runs on all local devices, and yields their names."""
        # Each run has a core, for which BLAS's own threads would compete.
        with threadpool_limits(1):
            if not self.execution.in_lanes():
                yield from map_on_devices(self._alone, runs)
                return
            named, costs = {x.name: x for x in runs}, {x.name: expected_cost(x) for x in runs}
            with contextlib.closing(Backlog()) as backlog:
                saves = map_on_shares(
                    lambda share: self._in_lanes([named[x] for x in share], backlog),
                    costs,
                    buffer=len(runs),
                )
                yield from map(Future.result, saves)

    def _start(self, run: Run) -> RunInProgress:
        return RunInProgress(
            self.source.of(run), run, self.store, self.execution.checkpoint_seconds
        )

    def _alone(self, run: Run) -> str:
        own = self._start(run)
        for snapshot in epochs_from(
            own.snapshot, recipe_of(self.source.of(run)), own.sample, own.rule
        ):
            own.see(snapshot)
        return own.finish()

    def _in_lanes(self, runs: list[Run], backlog: Backlog) -> Iterator[Future[str]]:
        """Curves, checkpoints, certificates and files are left to the backlog."""
        for alike in lane_groups(runs):
            source, dim = self.source.of(alike[0]), alike[0].input_dim
            count = self.execution.lanes or lane_count(source.config, dim, _jax.accelerator_bytes())
            waiting = prefetched(functools.partial(self._entry, backlog), alike, min(count, _AHEAD))
            with contextlib.closing(waiting):
                for run in train_in_lanes(recipe_of(source), waiting, count):
                    yield run.defer(run.finish)

    def _entry(self, backlog: Backlog, run: Run) -> Entry[RunInProgress]:
        own = self._start(run)
        own.defer = backlog.line(own.held_bytes())
        return entry_of(own, self.source.config.sizes[-1], padded_dim(run.input_dim))
