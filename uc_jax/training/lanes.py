"""The host's side of `lane_program`: it gives each free lane the next waiting run."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit
from uc_jax.data import Dataset
from uc_jax.training import lane_program as program
from uc_jax.training.epochs import blocked_rate
from uc_jax.training.lane_program import Lane, Position, Task, Work
from uc_jax.training.snapshots import STATUSES, Snapshot
from uc_jax.training.steps import Recipe
from uc_jax.training.stopping import MAX_EPOCHS, RUNNING, StoppingRule

# The host looks in at least this often, in case a checkpoint is due.
_TICKS = 256
_FIRST_KERNEL = "['Dense_0']['kernel']"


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


class Entry(NamedTuple, Generic[AnyTrainee]):
    """A run that is ready for a lane, with its arrays padded and on the device."""

    run: AnyTrainee
    arrays: tuple[Lane, Task]


def entry_of(run: AnyTrainee, rows: int, input_dim: int) -> Entry[AnyTrainee]:
    """Pads a run to the lanes' shape. An input that is always 0 leaves its weights at 0."""
    now, rule, m, watched = run.snapshot, run.rule, len(run.sample.y), _watched(run)
    x = np.zeros((rows, input_dim), np.float32)
    x[:m, : run.sample.x.shape[1]] = run.sample.x
    task = Task(
        x,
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
        count_log=np.zeros((program.RECORDS, 2), np.int32),
        loss_log=np.zeros(program.RECORDS, np.float32),
    )
    state, kept = _with_input_dim((now.state, now.kept), input_dim)
    return Entry(run, jax.device_put((Lane(state, kept, position), task)))


def train_in_lanes(
    recipe: Recipe,
    waiting: Iterator[Entry[AnyTrainee]],
    count: int,
    on_work: Callable[[Work], None] = lambda work: None,
) -> Iterator[AnyTrainee]:
    """Yields each run as it ends. The entries have one shape, and `count` train at a time."""
    if (first := next(waiting, None)) is None:
        return
    rate = blocked_rate(recipe, first.run.snapshot.kept)
    lanes, tasks = empty_lanes(first.arrays, count)
    runs: dict[int, AnyTrainee] = {}
    epochs = np.zeros(count, int)
    while True:
        for index in sorted(set(range(count)) - runs.keys()):
            entry, first = first or next(waiting, None), None
            if entry:
                runs[index], epochs[index] = entry.run, entry.run.snapshot.epoch
                lanes, tasks = put_lane((lanes, tasks), entry.arrays, index)
        if not runs:
            return
        pauses = np.zeros(count, np.int32)
        for index, run in runs.items():
            pauses[index] = min(run.next_look(epochs[index]), run.snapshot.epoch + program.RECORDS)
        lanes, work = program.advance(recipe, rate, lanes, tasks, pauses, _TICKS)

        now = lanes.position
        status, epochs[:], work = jax.device_get((now.status, now.epoch, work))
        on_work(work)
        for index, run in list(runs.items()):
            if status[index] != RUNNING or epochs[index] == pauses[index]:
                run.see(_snapshot(run, jax.device_get(take_lane(lanes, index))))
                if run.snapshot.status:
                    yield runs.pop(index)


@jit("count")
def empty_lanes(like: tuple[Lane, Task], count: int) -> tuple[Lane, Task]:
    lanes, tasks = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), like)
    status = jnp.full(count, program.EMPTY, jnp.int32)
    return lanes._replace(position=lanes.position._replace(status=status)), tasks


def _watched(run: Trainee) -> int:
    return run.rule.held_out(len(run.sample.y)) or len(run.sample.y)


def _snapshot(run: Trainee, lane: Lane) -> Snapshot:
    now, records = lane.position, run.snapshot.records
    for slot in np.arange(len(records), now.epoch) % program.RECORDS:
        score, error = now.count_log[slot] / _watched(run)
        records.append((score, error, float(now.loss_log[slot])))
    state, kept = _with_input_dim((lane.state, lane.kept), run.sample.x.shape[1])
    return Snapshot(state, kept, int(now.kept_epoch), records, STATUSES.get(int(now.status)))


def _with_input_dim(tree: Any, input_dim: int) -> Any:
    """Pads or cuts the first kernel wherever it occurs, as in an optimizer's moments."""

    def resized(path: Any, leaf: Any) -> Any:
        if not jax.tree_util.keystr(path).endswith(_FIRST_KERNEL):
            return leaf
        return np.pad(np.asarray(leaf)[:input_dim], [(0, max(input_dim - len(leaf), 0)), (0, 0)])

    return jax.tree.map_with_path(resized, tree)


@jit(donate="whole")
def put_lane(whole: Any, one: Any, index: int) -> Any:
    return jax.tree.map(lambda array, row: array.at[index].set(row), whole, one)


@jit()
def take_lane(whole: Any, index: int) -> Any:
    return jax.tree.map(lambda array: array[index], whole)
