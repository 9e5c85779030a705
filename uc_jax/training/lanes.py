"""The host's side of `lane_program`: it gives each free lane the next waiting run."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit
from uc_jax.data import Dataset
from uc_jax.training import lane_program as program
from uc_jax.training.epochs import blocked_rate
from uc_jax.training.lane_program import Lane, Position, Task
from uc_jax.training.snapshots import STATUSES, Snapshot
from uc_jax.training.steps import Recipe
from uc_jax.training.stopping import MAX_EPOCHS, RUNNING, StoppingRule

# The host looks in at least this often, in case a checkpoint is due.
_TICKS = 256


@dataclasses.dataclass
class Trainee:
    """A run that waits for a lane or is in one, with its latest snapshot on the host."""

    sample: Dataset
    rule: StoppingRule
    snapshot: Snapshot
    # That of dropout and shuffling, which a run in a lane does without.
    key: Any = None

    def next_look(self, epoch: int) -> int:
        """The next epoch at which `see` must be called, for a checkpoint or a curve."""
        return MAX_EPOCHS + 1

    def see(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot


AnyTrainee = TypeVar("AnyTrainee", bound=Trainee)


def train_in_lanes(
    recipe: Recipe, waiting: Iterator[AnyTrainee], count: int, rows: int
) -> Iterator[AnyTrainee]:
    """Yields each run as it ends. They have one input dimension, and at most `rows` points."""
    if (first := next(waiting, None)) is None:
        return
    rate = blocked_rate(recipe, first.snapshot.kept)
    lanes, tasks = _empty(_entering(first, rows), count)
    runs: dict[int, AnyTrainee] = {}
    epochs = np.zeros(count, int)
    while True:
        for index in sorted(set(range(count)) - runs.keys()):
            run, first = first or next(waiting, None), None
            if run:
                runs[index], epochs[index] = run, run.snapshot.epoch
                lanes, tasks = put_lane((lanes, tasks), _entering(run, rows), index)
        if not runs:
            return
        pauses = np.zeros(count, np.int32)
        for index, run in runs.items():
            pauses[index] = min(run.next_look(epochs[index]), run.snapshot.epoch + program.RECORDS)
        lanes = program.advance(recipe, rate, lanes, tasks, pauses, _TICKS)

        status, epochs[:] = jax.device_get((lanes.position.status, lanes.position.epoch))
        for index, run in list(runs.items()):
            if status[index] != RUNNING or epochs[index] == pauses[index]:
                run.see(_snapshot(run, jax.device_get(take_lane(lanes, index))))
                if run.snapshot.status:
                    yield runs.pop(index)
        status = np.where(status == RUNNING, status, np.int32(program.EMPTY))
        lanes = lanes._replace(position=lanes.position._replace(status=jnp.asarray(status)))


def _watched(run: Trainee) -> int:
    return run.rule.held_out(len(run.sample.y)) or len(run.sample.y)


def _entering(run: Trainee, rows: int) -> tuple[Lane, Task]:
    now, rule, m, watched = run.snapshot, run.rule, len(run.sample.y), _watched(run)
    task = Task(
        np.pad(run.sample.x, [(0, rows - m), (0, 0)]),
        np.pad(run.sample.y, (0, rows - m)),
        np.int32(m - rule.held_out(m)),
        np.int32(m - watched),
        np.int32(m),
        rule.criterion().in_counts(watched),
    )
    position = Position(
        status=np.int32(RUNNING),
        epoch=np.int32(now.epoch),
        kept_epoch=np.int32(now.kept_epoch),
        kept_score=np.int32(round(min(now.kept_score, 2) * watched)),
        cursor=np.int32(0),
        counts=np.zeros(2, np.int32),
        loss=np.float32(0),
        count_log=np.zeros((program.RECORDS, 2), np.int32),
        loss_log=np.zeros(program.RECORDS, np.float32),
    )
    return Lane(now.state, now.kept, position), task


def _snapshot(run: Trainee, lane: Lane) -> Snapshot:
    now, records = lane.position, run.snapshot.records
    for slot in np.arange(len(records), now.epoch) % program.RECORDS:
        score, error = now.count_log[slot] / _watched(run)
        records.append((score, error, float(now.loss_log[slot])))
    status = STATUSES.get(int(now.status))
    return Snapshot(lane.state, lane.kept, int(now.kept_epoch), records, status)


@jit("count")
def _empty(like: tuple[Lane, Task], count: int) -> tuple[Lane, Task]:
    lanes, tasks = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), like)
    status = jnp.full(count, program.EMPTY, jnp.int32)
    return lanes._replace(position=lanes.position._replace(status=status)), tasks


@jit(donate="whole")
def put_lane(whole: Any, one: Any, index: int) -> Any:
    return jax.tree.map(lambda array, row: array.at[index].set(row), whole, one)


@jit()
def take_lane(whole: Any, index: int) -> Any:
    return jax.tree.map(lambda array: array[index], whole)
