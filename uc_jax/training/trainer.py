"""The host's side of training: it gives free lanes to waiting runs, and fetches their results."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax.data import Dataset
from uc_jax.networks import MLP
from uc_jax.networks.mlp import Params, to_layers
from uc_jax.training import program
from uc_jax.training.batches import key_or_default, padded, padded_rows, resized
from uc_jax.training.program import RECORDS, Effort, Lane, Position, Task
from uc_jax.training.snapshots import Snapshot, Status
from uc_jax.training.steps import Method, compiled_form, last_batch
from uc_jax.training.stopping import MAX_EPOCHS, StoppingRule, held_out
from uc_jax.training.traced_rule import RuleProgram, TracedRule, trace_rule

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
        initial: its initial variables, for the rule, if the snapshot is a later one.
    """

    sample: Dataset
    rule: StoppingRule
    snapshot: Snapshot
    key: Any = None
    size: int | None = None
    initial: Params = None

    def next_look(self, epoch: int) -> int:
        """The next epoch after which `see` is to be called, for a checkpoint or a curve."""
        return MAX_EPOCHS + 1

    def see(self, snapshot: Snapshot) -> None:
        """Is given the run on the host: when it has asked for that, and when it ends."""
        self.snapshot = snapshot


AnyTrainee = TypeVar("AnyTrainee", bound=Trainee)


def train_runs(
    method: Method,
    waiting: Iterable[AnyTrainee],
    *,
    lanes: int = 1,
    rows: int = 0,
    input_dim: int = 0,
    on_effort: Callable[[Effort], None] = lambda effort: None,
) -> Iterator[AnyTrainee]:
    """Trains runs on the default device. A run's result does not depend on its lane or neighbours.

    Args:
        method: how to train them.
        waiting: the runs, which are read as lanes become free. Their weights have one shape, and
            they have one `steps.last_batch` and one `RuleProgram`. Their sizes, keys and rules'
            numbers may differ.
        lanes: how many train at once.
        rows: the largest size among them, if that is not the first one's.
        input_dim: if given, an `MLP`'s inputs and first kernel are padded with zeros to this, so
            that runs of any smaller dimension train together. The optimizer must be elementwise.
        on_effort: is told what each call of the lanes' program did.

    Yields:
        Each run as it ends.
    """
    waiting = iter(waiting)
    if (first := next(waiting, None)) is None:
        return
    waiting, task = itertools.chain([first], waiting), _task(first, method.max_epochs)
    entries = input_dim or math.prod(first.sample.x.shape[1:])
    rows = padded_rows(max(rows, int(task.size)), entries, method.shuffle)
    short = last_batch(method, int(task.n_train))
    compiled, rate = compiled_form(method, first.snapshot.state[0])
    # A free lane has some run's task, whose pause has passed.
    tasks, positions = [task] * lanes, [_position(first, 1)] * lanes
    # What the device's score, errors and loss are divided by in a history.
    units = np.ones((lanes, 3))
    rule: RuleProgram | None = None
    runs: dict[int, AnyTrainee] = {}
    held: Any = None
    while True:
        entering = {}
        for lane, run in zip([x for x in range(lanes) if x not in runs], waiting, strict=False):
            runs[lane], tasks[lane] = run, _task(run, method.max_epochs)
            assert tasks[lane].size <= rows
            assert last_batch(method, tasks[lane].n_train) == short
            traced = _traced_rule(run, method.max_epochs, rows)
            if (rule := rule or traced.program) != traced.program:
                raise InputError("the stopping rule changed during training: make it pure")
            units[lane, :2] = traced.out_of, tasks[lane].size - tasks[lane].first_watched
            positions[lane] = _position(run, traced.out_of)
            entering[lane] = _arrays(method, run, traced.numbers, rows, input_dim)
        if not (runs and rule):
            return
        (state, kept), samples, keys, numbers = _put(held, entering, lanes)

        looks = {}
        for lane, run in runs.items():
            looks[lane] = max(run.next_look(run.snapshot.epoch), run.snapshot.epoch + 1)
            pause = min(looks[lane], run.snapshot.epoch + RECORDS)
            tasks[lane] = tasks[lane]._replace(pause=np.int32(pause))
        logs = np.zeros((lanes, RECORDS, 3), np.float32)
        if lanes == 1:
            start, effort = Lane(state, kept, positions[0], logs[0]), None
            task = tasks[0]._replace(numbers=numbers)
            after = program.advance_alone(compiled, rule, rate, start, samples, keys, task)
        else:
            start = Lane(state, kept, _stacked(positions), logs)
            given = start, samples, keys, _stacked(tasks)._replace(numbers=numbers)
            after, effort = program.advance_lanes(compiled, rule, short, rate, *given)
        held = (after.state, after.kept), samples, keys, numbers
        columns, log, effort = jax.device_get((after.position, after.log, effort))
        positions, logs = list(map(Position, *map(np.atleast_1d, columns))), log.reshape(logs.shape)
        if effort:
            on_effort(effort)

        for lane, run in runs.items():
            new = logs[lane, np.arange(run.snapshot.epoch, positions[lane].epoch) % RECORDS]
            run.snapshot.records.extend(map(tuple, (new / units[lane]).tolist()))
        due = [x for x in runs if positions[x].status or positions[x].epoch == looks[x]]
        for lane, taken in zip(due, _take(held[0], due, lanes), strict=True):
            runs[lane].see(_snapshot(runs[lane].snapshot, taken, positions[lane]))
            if positions[lane].status:
                yield runs.pop(lane)


def _task(run: Trainee, max_epochs: int) -> Task:
    size = run.size or len(run.sample.y)
    n_train = size - held_out(run.rule, size)
    rows = np.int32(n_train), np.int32(n_train if n_train < size else 0), np.int32(size)
    return Task(*rows, None, np.int32(max_epochs), pause=np.int32(0))


def _traced_rule(run: Trainee, max_epochs: int, rows: int) -> TracedRule:
    initial = run.snapshot.kept if run.initial is None else run.initial
    return trace_rule(run.rule, initial, run.size or len(run.sample.y), max_epochs, rows)


def _position(run: Trainee, out_of: float) -> Position:
    now, score = run.snapshot, np.float32(run.snapshot.kept_score * out_of)
    epochs = np.int32(now.epoch), np.int32(now.kept_epoch)
    return Position(np.int32(program.RUNNING), *epochs, score, cursor=np.int32(0))


def _arrays(method: Method, run: Trainee, numbers: Any, rows: int, input_dim: int) -> Any:
    """What a run holds on the device: its weights, sample and key, and its rule's numbers."""

    def with_input_dim(path: Any, leaf: Any) -> Any:
        # An optimizer's moments hold the first kernel's shape too.
        is_first = jax.tree_util.keystr(path).endswith(_FIRST_KERNEL) and np.ndim(leaf) == 2
        return resized(leaf, (input_dim, leaf.shape[1])) if is_first else leaf

    weights = run.snapshot.state, run.snapshot.kept
    if input_dim and input_dim != len(to_layers(run.snapshot.kept)[0][0]):
        weights = jax.tree.map_with_path(with_input_dim, weights)
    draws = method.shuffle or type(method.model) is not MLP
    key = key_or_default(run.key) if draws else None
    return jax.device_put((weights, padded(run.sample, rows, input_dim), key, numbers))


def _snapshot(before: Snapshot, weights: Any, now: Position) -> Snapshot:
    """The snapshot of these weights, with any padding of the first kernel cut off."""

    def cut(new: Any, old: Any) -> Any:
        return new if new.shape == np.shape(old) else resized(new, old.shape)

    state, kept = jax.tree.map(cut, weights, (before.state, before.kept))
    status = _STATUSES.get(int(now.status))
    return Snapshot(state, kept, int(now.kept_epoch), before.records, status)


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.array(leaves), *trees)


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
