"""Trains, measures and stores the runs of a grid, on all local devices."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from uc_jax import _checks, _jax
from uc_jax._options import option
from uc_jax.networks import MLP, inference_fn
from uc_jax.runs.backlog import Backlog, prefetched
from uc_jax.runs.folder import RunFile, Store
from uc_jax.runs.grid import Run, RunArrays
from uc_jax.runs.laws import PointDraw, Shape, padded_shape
from uc_jax.runs.planning import size_of
from uc_jax.runs.pool import map_on_devices, map_on_shares
from uc_jax.runs.resuming import RunInProgress
from uc_jax.training.optimizers import is_elementwise
from uc_jax.training.steps import Method, last_batch
from uc_jax.training.traced_rule import trace_rule
from uc_jax.training.trainer import train_runs

# In lanes, an `MLP`'s inputs are padded to this many columns, so smaller ones share a program.
SHARED_DIM = 128
_CPU_LANES, _FEW_LANES, _MOST_LANES = 4, 32, 128
# The longest run takes about this many times the epochs of a typical one.
_SPREAD = 3
# Runs that are made ready for a lane before one is free.
_AHEAD = 16
# Many runs share a test set, so the latest ones are kept, up to this many entries.
_KEPT_ENTRIES = 2**25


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


def run_grid(
    grid: Mapping[str, Run],
    names: Sequence[str],
    *,
    store: Store,
    execution: Execution,
    unmeasured: int = 0,
) -> Iterator[RunFile]:
    """Trains, measures and saves some runs of a grid, each from its checkpoint if it has one.

    Args:
        grid: every run by its name. Shapes follow the whole grid, so that shards round alike.
        names: the runs to do, in the order in which to start them.
        store: where runs and checkpoints are saved.
        execution: how runs are placed on devices.
        unmeasured: in lanes, training pauses while more ended runs than this wait for their
            measures. With 0, it pauses only if memory runs short.

    Yields:
        What was saved of each run, as it ends.
    """
    tests = {(run.test.size, _point_shape(run, execution)) for run in grid.values()}
    largest = max(math.prod(padded_shape(*test)) for test in tests)
    draw_test: Any = functools.lru_cache(_KEPT_ENTRIES // largest)(PointDraw.on_device)

    def start(run: Run, rows: int, backlog: Backlog | None = None) -> RunInProgress:
        shape = padded_shape(rows, _point_shape(run, execution), run.method.shuffle)
        arrays = RunArrays(run, run.initialise(), shape, draw_test)
        return RunInProgress(arrays, store, execution.checkpoint_seconds, backlog)

    def alone(name: str) -> RunFile:
        run, rows = grid[name], grid[name].sample.size
        (ended,) = train_runs(run.method, [start(run, rows)], rows=rows)
        return ended.finish()

    if not execution.in_lanes():
        yield from map_on_devices(alone, names)
        return

    # Runs that agree in these can share a compiled program.
    groups = collections.defaultdict(list)
    weights, most_rows = {}, max(run.sample.size for run in grid.values())
    for run in grid.values():
        if (network := (Method(run.method.model), run.sample.point_shape)) not in weights:
            weights[network] = jax.tree.map(jax.typeof, run.initialise())
        rule = trace_rule(
            run.rule, weights[network], run.sample.size, run.method.max_epochs, most_rows
        )
        short_batch = last_batch(run.method, run.n_train)
        groups[run.method, rule.program, short_batch, _point_shape(run, execution)].append(run)

    def in_lanes(share: list[str]) -> Iterator[Future[RunFile]]:
        places = {name: place for place, name in enumerate(share)}
        for (method, *_, point), group in groups.items():
            if not (own := [run for run in group if run.name in places]):
                continue
            own.sort(key=lambda run: places[run.name])
            sizes = [run.sample.size for run in group]
            rows, memory = max(sizes), _jax.accelerator_bytes()
            lanes = execution.lanes or lane_count(sizes, _lane_bytes(group[0], rows, point), memory)
            ready = prefetched(functools.partial(start, rows=rows, backlog=backlog), own, _AHEAD)
            padding = point[0] if type(method.model) is MLP else 0
            with contextlib.closing(ready):
                for run in train_runs(method, ready, lanes=lanes, rows=rows, input_dim=padding):
                    yield run.defer(run.finish)

    # Curves, checkpoints, measures and files are left to other threads.
    with contextlib.closing(Backlog()) as backlog:
        costs = {name: grid[name].cost for name in names}
        yield from map(Future.result, map_on_shares(in_lanes, costs, unmeasured or len(names)))


def lane_count(sizes: Sequence[int], lane_bytes: int, memory: int | None) -> int:
    """How many runs to train at once: enough that all end with the longest, since more would idle.

    Args:
        sizes: the sample size of each run that shares the lanes.
        lane_bytes: the memory of one lane.
        memory: the accelerator's, or None on a CPU.
    """
    busy = max(sum(sizes) // (_SPREAD * max(sizes)), _FEW_LANES) if memory else _CPU_LANES
    lanes = min(busy, len(sizes), _MOST_LANES)
    # Runs that wait for a lane, or for their measures, take as much memory again.
    return max(min(lanes, memory // 3 // lane_bytes), 1) if memory else lanes


def _point_shape(run: Run, execution: Execution) -> Shape:
    shape = run.sample.point_shape
    is_padded = type(run.method.model) is MLP and execution.in_lanes()
    return (
        (max(*shape, SHARED_DIM),) if is_padded and is_elementwise(run.method.optimizer) else shape
    )


def _lane_bytes(run: Run, rows: int, point: Shape) -> int:
    size = size_of(inference_fn(run.method.model), run.initialise(), run.sample.law.example)
    activations = 2 * max(run.method.batch_size, 256) * size.values
    return 4 * (rows * math.prod(point) + 12 * size.weights + activations)
