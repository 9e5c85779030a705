"""The two ways to train a sweep's runs: one at a time on each device, or many in lanes."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from uc_jax import _checks, _jax
from uc_jax._options import option
from uc_jax.experiments.sweep.config import Run, SweepConfig
from uc_jax.experiments.sweep.sources import Source
from uc_jax.experiments.sweep.trainee import RunInProgress
from uc_jax.runs.folder import Store
from uc_jax.runs.grid import Hyperparameters
from uc_jax.runs.pool import map_on_devices, merged, on_device
from uc_jax.runs.shares import balanced
from uc_jax.training.lane_program import WATCHED_ROWS
from uc_jax.training.lanes import AnyTrainee, train_in_lanes
from uc_jax.training.loop import epochs_from
from uc_jax.training.steps import Recipe

_CPU_LANES, _ACCELERATOR_LANES = 4, 128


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


def lane_count(config: SweepConfig, input_dim: int) -> int:
    """It follows from the whole grid and not from a share, so that shares round alike."""
    if (memory := _jax.accelerator_bytes()) is None:
        return _CPU_LANES
    weights = config.width * (input_dim + (config.depth - 2) * config.width + 2)
    hidden = max(WATCHED_ROWS, config.batch_size) * config.width * config.depth
    each = 4 * (config.sizes[-1] * (input_dim + 1) + 12 * weights + 2 * hidden)
    runs = len(config.sizes) * len(config.stopping) * config.seeds
    return max(min(_ACCELERATOR_LANES, runs, memory // 2 // each), 1)


def in_lanes_on_devices(
    costs: dict[str, float],
    train: Callable[[list[str]], Iterator[AnyTrainee]],
    finish: Callable[[AnyTrainee], str],
) -> Iterator[str]:
    """Gives each local device a share of the runs to `train`, and yields their names."""
    devices = jax.local_devices()
    # Ended runs are measured on other threads, so the lanes do not wait for the host's norms.
    return merged(
        [
            on_device(device, map(finish, merged([on_device(device, train(share))])))
            for device, share in zip(devices, balanced(costs, len(devices)), strict=True)
        ]
    )


class Trainer(NamedTuple):
    source: Source
    store: Store
    execution: Execution

    def __call__(self, runs: list[Run]) -> Iterator[str]:
        """Trains and saves the runs on all local devices, and yields their names."""
        if not self.execution.in_lanes():
            return map_on_devices(self._alone, runs)
        named, costs = {x.name: x for x in runs}, {x.name: expected_cost(x) for x in runs}
        return in_lanes_on_devices(
            costs, lambda share: self._in_lanes([named[x] for x in share]), RunInProgress.finish
        )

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

    def _in_lanes(self, runs: list[Run]) -> Iterator[RunInProgress]:
        def program(run: Run) -> tuple[int, Hyperparameters]:
            """Runs that agree in this can share the lanes."""
            return -run.input_dim, run.varied

        for _, group in itertools.groupby(sorted(runs, key=program), program):
            alike = list(group)
            source = self.source.of(alike[0])
            count = self.execution.lanes or lane_count(source.config, alike[0].input_dim)
            waiting = map(self._start, alike)
            yield from train_in_lanes(recipe_of(source), waiting, count, source.config.sizes[-1])
