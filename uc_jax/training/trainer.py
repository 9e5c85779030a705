"""The host's side of training: it gives free lanes to waiting runs, and fetches their results."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit
from uc_jax.data import Dataset
from uc_jax.networks import MLP
from uc_jax.training import program
from uc_jax.training.batches import key_or_default, padded, padded_rows, resized
from uc_jax.training.program import RECORDS, Lane, Position, Task, Work
from uc_jax.training.snapshots import Snapshot, Status
from uc_jax.training.steps import Recipe, compiled_form, is_slow_in_a_loop, last_batch
from uc_jax.training.stopping import MAX_EPOCHS, StoppingRule

# Lanes that one call fills or fetches.
_GROUP = 8
_FIRST_KERNEL = "['Dense_0']['kernel']"
_STATUSES: dict[int, Status] = {
    program.OK: "ok",
    program.EPOCH_LIMIT: "epoch_limit",
    program.DIVERGED: "diverged",
}


@dataclasses.dataclass
class Trainee:
    """A run that is to be trained.

    Attributes:
        sample: its points. Those that the rule holds out come last.
        rule: when it stops.
        snapshot: where it starts, and later the last snapshot that it has seen.
        key: the random key of dropout and shuffling.
        size: the number of points, if the sample is padded.
    """

    sample: Dataset
    rule: StoppingRule
    snapshot: Snapshot
    key: Any = None
    size: int | None = None

    def next_look(self, epoch: int) -> int:
        """The next epoch after which `see` is to be called, for a checkpoint or a curve."""
        return MAX_EPOCHS + 1

    def see(self, snapshot: Snapshot) -> None:
        """Is given the run on the host: when it has asked for that, and when it ends."""
        self.snapshot = snapshot


AnyTrainee = TypeVar("AnyTrainee", bound=Trainee)


def train_runs(
    recipe: Recipe,
    waiting: Iterable[AnyTrainee],
    *,
    lanes: int = 1,
    rows: int = 0,
    input_dim: int = 0,
    on_work: Callable[[Work], None] = lambda work: None,
) -> Iterator[AnyTrainee]:
    """Trains runs on the default device. A run's result does not depend on its lane or neighbours.

    Args:
        recipe: how to train them.
        waiting: the runs, which are read as lanes become free. Their weights have one shape, and
            they have one `steps.last_batch`. Their sizes, rules and keys may differ.
        lanes: how many train at once.
        rows: the largest size among them, if that is not the first one's.
        input_dim: if given, an `MLP`'s inputs and first kernel are padded with zeros to this, so
            that runs of any smaller dimension train together. Those weights stay at zero.
        on_work: is told what each call of the program did.

    Yields:
        Each run as it ends.
    """
    waiting = iter(waiting)
    if (first := next(waiting, None)) is None:
        return
    waiting, max_epochs = itertools.chain([first], waiting), recipe.max_epochs
    recipe, rate = compiled_form(recipe, first.snapshot.state[0])
    task = _task(first, max_epochs)
    entries = input_dim or math.prod(first.sample.x.shape[1:])
    rows = padded_rows(max(rows, int(task.size)), entries, recipe.shuffle)
    short = last_batch(recipe, int(task.n_train))
    # A free lane has some run's task, whose pause has passed.
    tasks, positions = [task] * lanes, [_position(first, task)] * lanes
    runs: dict[int, AnyTrainee] = {}
    held: Any = None
    while True:
        entering = dict(zip([x for x in range(lanes) if x not in runs], waiting, strict=False))
        for lane, run in entering.items():
            runs[lane], tasks[lane] = run, _task(run, max_epochs)
            positions[lane] = _position(run, tasks[lane])
            assert tasks[lane].size <= rows
            assert last_batch(recipe, tasks[lane].n_train) == short
        if not runs:
            return
        arrays = {lane: _arrays(recipe, run, rows, input_dim) for lane, run in entering.items()}
        held = _put(held, arrays, lanes)

        looks = {}
        for lane, run in runs.items():
            looks[lane] = max(run.next_look(run.snapshot.epoch), run.snapshot.epoch + 1)
            pause = min(looks[lane], run.snapshot.epoch + RECORDS)
            tasks[lane] = tasks[lane]._replace(pause=np.int32(pause))
        held, positions, logs, work = _advance(recipe, short, rate, held, tasks, positions)
        on_work(work)

        for lane, run in runs.items():
            _record(run, tasks[lane], positions[lane].epoch, logs[lane])
        due = [x for x in runs if positions[x].status or positions[x].epoch == looks[x]]
        for lane, weights in zip(due, _take(held[0], due, lanes), strict=True):
            run, now = runs[lane], positions[lane]
            state, kept = _like(run.snapshot, weights) if input_dim else weights
            status = _STATUSES.get(int(now.status))
            run.see(Snapshot(state, kept, int(now.kept_epoch), run.snapshot.records, status))
            if status:
                yield runs.pop(lane)


def _task(run: Trainee, max_epochs: int) -> Task:
    size = run.size or len(run.sample.y)
    held_out = run.rule.held_out(size)
    watched = held_out or size
    rows = np.int32(size - held_out), np.int32(size - watched), np.int32(size)
    return Task(*rows, run.rule.criterion(watched), np.int32(max_epochs), pause=np.int32(0))


def _position(run: Trainee, task: Task) -> Position:
    now, score = run.snapshot, np.float32(run.snapshot.kept_score * _units(task)[0])
    epochs = np.int32(now.epoch), np.int32(now.kept_epoch)
    return Position(np.int32(program.RUNNING), *epochs, score, cursor=np.int32(0))


def _units(task: Task) -> np.ndarray:
    """What the device's score, errors and loss are divided by in a history."""
    watched = task.size - task.first_watched
    return np.array([1 if task.rule.on_loss else watched, watched, 1], np.float64)


def _record(run: Trainee, task: Task, epochs: int, log: np.ndarray) -> None:
    if epochs > run.snapshot.epoch:
        new = log[np.arange(run.snapshot.epoch, epochs) % RECORDS] / _units(task)
        run.snapshot.records.extend(map(tuple, new.tolist()))


def _arrays(recipe: Recipe, run: Trainee, rows: int, input_dim: int) -> Any:
    """What a run holds on the device: its weights, sample and key."""

    def with_input_dim(path: Any, leaf: Any) -> Any:
        # An optimizer's moments hold the first kernel's shape too.
        is_first = input_dim and jax.tree_util.keystr(path).endswith(_FIRST_KERNEL)
        return resized(leaf, (input_dim, leaf.shape[1])) if is_first else leaf

    weights = jax.tree.map_with_path(with_input_dim, (run.snapshot.state, run.snapshot.kept))
    draws = recipe.shuffle or type(recipe.model) is not MLP
    key = key_or_default(run.key) if draws else None
    return jax.device_put((weights, padded(run.sample, rows, input_dim), key))


def _like(snapshot: Snapshot, weights: Any) -> Any:
    """The state and the kept variables, cut to the snapshot's shapes."""
    own = snapshot.state, snapshot.kept
    return jax.tree.map(lambda new, old: resized(new, np.shape(old)), weights, own)


def _advance(
    recipe: Recipe,
    short: int,
    rate: float | None,
    held: Any,
    tasks: list[Task],
    positions: list[Position],
) -> tuple[Any, list[Position], np.ndarray, Work]:
    """Calls the program, and waits for each lane's position and log."""
    (weights, samples, keys), alone = held, len(tasks) == 1
    each = [
        (*pair, np.zeros((RECORDS, 3), np.float32)) for pair in zip(tasks, positions, strict=True)
    ]
    task, *rest = each[0] if alone else jax.tree.map(lambda *x: np.array(x), *each)
    arguments = Lane(*weights, *rest), samples, keys, task
    if alone and is_slow_in_a_loop(recipe, weights[0][0], samples.x):
        lanes, work = program.advance_by_steps(recipe, *arguments)
    else:
        lanes, work = program.advance(recipe, short, rate, *arguments)
    now, logs, work = jax.device_get((lanes.position, lanes.log, work))
    positions = list(map(Position, *map(np.atleast_1d, now)))
    return (lanes[:2], samples, keys), positions, logs.reshape(-1, RECORDS, 3), work


def _put(held: Any, entering: dict[int, Any], count: int) -> Any:
    """The arrays of all `count` lanes, with those of the runs that are entering some."""
    if count == 1:
        return entering.get(0, held)
    for group in _groups(list(entering), count):
        held = held or _empty(entering[group[0]], count)
        held = _put_group(held, [entering[lane] for lane in group], np.array(group, np.int32))
    return held


def _take(weights: Any, lanes: list[int], count: int) -> list[Any]:
    """The weights in these lanes, on the host."""
    if count == 1:
        return jax.device_get([weights] * len(lanes))
    pending = [_take_group(weights, np.array(group, np.int32)) for group in _groups(lanes, count)]
    size, groups = min(count, _GROUP), jax.device_get(pending)
    # A copy lets go of the rest of its group.
    return [
        jax.tree.map(lambda x, row=index % size: x[row].copy(), groups[index // size])
        for index in range(len(lanes))
    ]


def _groups(lanes: list[int], count: int) -> list[list[int]]:
    """The lanes in groups of one length, so that one program serves. The last lane is repeated."""
    size = min(count, _GROUP)
    return [(lanes[i : i + size] + lanes[-1:] * size)[:size] for i in range(0, len(lanes), size)]


@jit("count")
def _empty(one: Any, count: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), one)


@jit(donate="held")
def _put_group(held: Any, entering: list[Any], lanes: Any) -> Any:
    return jax.tree.map(lambda whole, *rows: whole.at[lanes].set(jnp.stack(rows)), held, *entering)


@jit()
def _take_group(weights: Any, lanes: Any) -> Any:
    return jax.tree.map(lambda whole: whole[lanes], weights)
