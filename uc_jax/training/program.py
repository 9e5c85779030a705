"""The training loop: an epoch's steps, its scoring and the stopping rule, for one run or many.

Many runs train in one program under `vmap`, each in a lane. In a tick every lane takes its next
training rows, so lanes need not be in step. When some have ended an epoch, only those are scored:
their watched rows are cut into tiles, and each round of scoring fills its slots with tiles of any
lanes. An accelerator asks its host about each turn of a loop of unknown length, so a tick has none.
"""

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from uc_jax._jax import jit
from uc_jax.data import Dataset
from uc_jax.losses import zero_one
from uc_jax.networks import margin
from uc_jax.networks.mlp import Params
from uc_jax.training import steps
from uc_jax.training.batches import TILE, Epoch, order_and_key, tick_rows
from uc_jax.training.evaluation import logits_of
from uc_jax.training.steps import Method, State, each_example, select
from uc_jax.training.traced_rule import Observed, RuleProgram

RUNNING, OK, EPOCH_LIMIT, DIVERGED = range(4)
# Guessing has a loss of ln 2. A huge rate can kill every unit and so leave the weights finite.
_DIVERGED_LOSS = 1e3
# The most epochs that a run takes in one call.
RECORDS = 256
# The most tiles in a round of scoring.
SLOTS = 16
# A call returns after so many ticks, or a single run's after so long, in case a checkpoint is due.
_TICKS, _SECONDS = 256, 1.0
# Once a lane waits for the host, the others take so many more ticks, so that one wait serves many.
_GRACE = 8
# Up to so many points times weights, `RECORDS` steps end before a checkpoint is due.
_SMALL_STEP = 2**24

# The watched points' errors and total loss, and their margins, padded with infinities.
_Scores = tuple[jax.Array, jax.Array]


class Task(NamedTuple):
    """What a run is to do. It trains on the first `n_train` rows of its sample.

    Attributes:
        first_watched: the rows from here to `size` are scored after each epoch.
        numbers: those of its `TracedRule`.
        pause: the run waits for the host after this epoch.
    """

    n_train: Any
    first_watched: Any
    size: Any
    numbers: Any
    max_epochs: Any
    pause: Any


class Position(NamedTuple):
    """Where a run is. `cursor` counts the rows that it has trained on in the current epoch."""

    status: Any
    epoch: Any
    kept_epoch: Any
    kept_score: Any
    cursor: Any


class Lane(NamedTuple):
    """What training changes. Row e % RECORDS of `log` is epoch e + 1's score, errors and loss."""

    state: Any
    kept: Params
    position: Position
    log: Any


class Effort(NamedTuple):
    """What the device has done: its ticks, and its rounds of scoring."""

    ticks: Any
    rounds: Any


@jit("method", "rule", "last_batch")
def advance_lanes(
    method: Method,
    rule: RuleProgram,
    last_batch: int,
    rate: float | None,
    lanes: Lane,
    samples: Dataset,
    keys: Any,
    tasks: Task,
) -> tuple[Lane, Effort]:
    """Trains until runs have ended or paused, or for a limited number of ticks.

    Args:
        method: from `steps.compiled_form`, as is `rate`.
        rule: the same for all runs, whose rules may differ in their numbers.
        last_batch: from `steps.last_batch`, which is the same for all runs.
        lanes: with the runs along a first axis, as `samples`, `keys` and `tasks` have too.
    """
    tick = tick_rows(method.batch_size)
    train = functools.partial(steps.steps_from, method, rate, in_lanes=True)
    begin = functools.partial(order_and_key, rows=samples.y.shape[-1], shuffle=method.shuffle)

    def is_active(now: Position) -> jax.Array:
        return (now.status == RUNNING) & (now.epoch < tasks.pause)

    def goes_on(carry: tuple[Lane, Effort, jax.Array]) -> jax.Array:
        lanes, effort, limit = carry
        return is_active(lanes.position).any() & (effort.ticks < limit)

    def to_an_epochs_end(carry: tuple[Lane, Effort, jax.Array]) -> tuple[Lane, Effort, jax.Array]:
        lanes, effort, limit = carry
        now, active = lanes.position, is_active(lanes.position)
        epochs = Epoch(samples, tasks.n_train, *jax.vmap(begin)(keys, now.epoch, tasks.n_train))
        left = jnp.where(active, tasks.n_train - last_batch - now.cursor, 0)
        ticks = jnp.where(active, (left + tick - 1) // tick, limit).min()
        ticks = jnp.minimum(ticks, limit - effort.ticks)

        def one_tick(index: jax.Array, state: State) -> State:
            rows = jnp.clip(left - index * tick, 0, tick)
            return jax.vmap(train)(state, epochs, now.cursor + index * tick, rows)

        state = jax.lax.fori_loop(jnp.int32(0), ticks, one_tick, lanes.state)
        ended = active & (left <= ticks * tick)
        if last_batch:
            last = jax.vmap(functools.partial(steps.last_step, method, last_batch))(state, epochs)
            state = jax.vmap(select)(ended, last, state)
        now = now._replace(cursor=now.cursor + jnp.minimum(left, ticks * tick))
        seen = steps.rounded_like(lanes.kept, state[0])
        scores, rounds = _score(method, seen, samples, tasks, ended)
        lanes = lanes._replace(state=state, position=now)
        judged = jax.vmap(functools.partial(_apply_rule, rule))(lanes, tasks, seen, *scores)
        lanes = jax.vmap(select)(ended, judged, lanes)
        effort = Effort(effort.ticks + ticks, effort.rounds + rounds)
        waits = (active & ~is_active(lanes.position)).any()
        return lanes, effort, jnp.where(waits, jnp.minimum(limit, effort.ticks + _GRACE), limit)

    start = lanes, Effort(jnp.int32(0), jnp.int32(0)), jnp.int32(_TICKS)
    return jax.lax.while_loop(goes_on, to_an_epochs_end, start)[:2]


def advance_alone(
    method: Method,
    rule: RuleProgram,
    rate: float | None,
    lane: Lane,
    sample: Dataset,
    key: Any,
    task: Task,
) -> Lane:
    """The same for a single run, which has no lane axis, and no neighbours to keep in step with.

    Its steps and its scoring are separate programs, so another optimizer compiles only the steps.
    But an epoch of one small step costs less than a call, so one program takes many of those.
    """
    work = task.n_train * float(sum(leaf.size for leaf in jax.tree.leaves(lane.kept)))
    is_one_step = task.n_train == method.batch_size > 1 and work <= _SMALL_STEP
    if is_one_step and not steps.is_slow_in_a_loop(method, lane.state[0], sample.x):
        return _full_batch_epochs(method, rule, lane, sample, key, task)
    scoring, deadline = Method(method.model, loss=method.loss), time.monotonic() + _SECONDS
    state, lane, placed = lane.state, lane._replace(state=None), jax.device_put(task)
    for epoch in range(lane.position.epoch, task.pause):
        drawn = order_and_key(key, epoch, placed.n_train, len(sample.y), method.shuffle)
        state = steps.whole_epoch(method, rate, state, Epoch(sample, task.n_train, *drawn))
        lane = _end_epoch(scoring, rule, lane, state[0], sample, placed)
        if int(lane.position.status) != RUNNING or time.monotonic() > deadline:
            break
    return lane._replace(state=state)


@jit("method", "rule")
def _full_batch_epochs(
    method: Method, rule: RuleProgram, lane: Lane, sample: Dataset, key: Any, task: Task
) -> Lane:
    """Trains until the run ends or pauses, with all its training points in each step."""

    def goes_on(lane: Lane) -> jax.Array:
        return (lane.position.status == RUNNING) & (lane.position.epoch < task.pause)

    def one_epoch(lane: Lane) -> Lane:
        drawn = order_and_key(key, lane.position.epoch, task.n_train, len(sample.y), method.shuffle)
        epoch = Epoch(sample, task.n_train, *drawn)
        state = steps.batch_step(method, method.batch_size, lane.state, epoch, jnp.int32(0))
        return _end_epoch(method, rule, lane._replace(state=state), state[0], sample, task)

    return jax.lax.while_loop(goes_on, one_epoch, lane)


@jit("method", "rule")
def _end_epoch(
    method: Method, rule: RuleProgram, lane: Lane, variables: Params, sample: Dataset, task: Task
) -> Lane:
    seen = steps.rounded_like(lane.kept, variables)
    as_one_lane = jax.tree.map(lambda x: x[None], (task, jnp.array(True)))
    (totals, margins), _ = _score(method, seen, sample, *as_one_lane)
    return _apply_rule(rule, lane, task, seen, totals[0], margins[0])


def _score(
    method: Method, variables: Params, samples: Dataset, tasks: Task, ended: jax.Array
) -> tuple[_Scores, jax.Array]:
    """The scores of each lane that has `ended`, and the rounds taken.

    A single run's variables and sample have no lane axis, since adding one would copy them.
    """
    count, rows, slots = len(ended), samples.y.shape[-1], min(len(ended), SLOTS)
    tiles = jnp.where(ended, (tasks.size - tasks.first_watched + TILE - 1) // TILE, 0)
    ends = jnp.cumsum(tiles, dtype="int32")

    def score_tile(lane: jax.Array, tile: jax.Array) -> _Scores:
        of_lane = () if count == 1 else (lane,)
        own = jax.tree.map(lambda array: array[of_lane], variables)
        at = tasks.first_watched[lane] + tile * TILE + jnp.arange(TILE, dtype="int32")
        counted, at = at < tasks.size[lane], jnp.minimum(at, rows - 1)
        x, y = samples.x[*of_lane, at], samples.y[*of_lane, at]
        logits = logits_of(method.model, own, x).astype("float32")
        found = zero_one(logits, y), each_example(method.loss, logits, y)
        totals = jnp.stack([part.astype("float32") for part in found]).sum(1, where=counted[None])
        return totals, jnp.where(counted, each_example(margin, logits, y), jnp.inf)

    def one_round(number: jax.Array, tables: _Scores) -> _Scores:
        if count == 1:
            found = score_tile(jnp.int32(0), number)
            return jax.tree.map(lambda table, x: table.at[0, number].set(x), tables, found)
        place = number * slots + jnp.arange(slots, dtype="int32")
        # A slot past the last tile gets the lane `count`, whose results are dropped.
        lane = (place[:, None] >= ends[None]).sum(axis=1, dtype="int32")
        tile = place - (ends - tiles)[lane]
        found = jax.vmap(score_tile)(lane, tile)
        return jax.tree.map(
            lambda table, x: table.at[lane, tile].set(x, mode="drop"), tables, found
        )

    # Each tile has its own cell, so a lane's sum does not depend on who shared its rounds.
    cells, rounds = (count, rows // TILE), (ends[-1] + slots - 1) // slots
    empty = jnp.zeros((*cells, 2), "float32"), jnp.full((*cells, TILE), jnp.inf, "float32")
    totals, margins = jax.lax.fori_loop(jnp.int32(0), rounds, one_round, empty)
    return (totals.sum(axis=1), margins.reshape(count, rows)), rounds


def _apply_rule(
    rule: RuleProgram, lane: Lane, task: Task, seen: Params, totals: jax.Array, margins: jax.Array
) -> Lane:
    """Records the epoch that led to the variables `seen`, and decides whether the run goes on."""
    now, epoch, (errors, loss) = lane.position, lane.position.epoch + 1, totals
    loss /= (task.size - task.first_watched).astype("float32")
    observed = Observed(epoch, now.kept_epoch, now.kept_score, errors, loss, margins, seen)
    stop, keep, score = rule.decide(task.numbers, observed)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(seen)]).all()
    sound = finite & (loss <= _DIVERGED_LOSS)
    keeps = sound & (keep | (now.kept_epoch == 0))
    before = lane.kept, now.kept_epoch, now.kept_score
    kept, kept_epoch, kept_score = select(keeps, (seen, epoch, score), before)
    endings = [~sound, stop, epoch >= task.max_epochs]
    status = jnp.select(endings, [DIVERGED, OK, EPOCH_LIMIT], RUNNING).astype("int32")
    position = Position(status, epoch, kept_epoch, kept_score, jnp.zeros_like(now.cursor))
    log = lane.log.at[now.epoch % RECORDS].set(jnp.stack([score, errors, loss]))
    return Lane(lane.state, kept, position, log)
