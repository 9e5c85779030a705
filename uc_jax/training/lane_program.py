"""Many runs under one `vmap`, each in a lane, with its stopping rule decided on the device.

In a tick every lane takes its next training rows, so lanes need not be in step. Then the lanes that
have ended an epoch are scored, and only those: their watched rows are cut into tiles, and each
round of scoring fills its slots with tiles of any lanes. An accelerator asks its host about each
turn of a loop of unknown length, so only the ticks and the rounds are such loops.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from uc_jax._jax import jit
from uc_jax.networks import margin
from uc_jax.networks.mlp import Params
from uc_jax.training.lane_steps import unrolled_steps
from uc_jax.training.steps import Recipe, State, batch_step, each_example
from uc_jax.training.stopping import RUNNING, Criterion, end_of_epoch

# The status of a lane that has had no run in it.
EMPTY = -1
# Epochs whose records a lane holds until the host reads them.
RECORDS = 256
SLOTS, TILE_ROWS = 16, 256
_TRAINED_ROWS = 128


class Task(NamedTuple):
    """A lane's data and rule. Rows from `watched` to `end` are scored after each epoch."""

    x: Any
    y: Any
    n_train: Any
    watched: Any
    end: Any
    rule: Criterion


class Position(NamedTuple):
    """Where a lane is. `cursor` counts the rows trained in this epoch.

    Row e % RECORDS of the two logs is epoch e + 1's: its score and errors, and its mean loss.
    """

    status: Any
    epoch: Any
    kept_epoch: Any
    kept_score: Any
    cursor: Any
    count_log: Any
    loss_log: Any


class Lane(NamedTuple):
    state: State
    kept: Params
    position: Position


class Work(NamedTuple):
    """What the device has done: its ticks, and its rounds of scoring."""

    ticks: Any
    rounds: Any


def trained_rows(batch_size: int) -> int:
    return max(_TRAINED_ROWS // batch_size, 1) * batch_size


@jit("recipe", "rate", donate="lanes")
def advance(
    recipe: Recipe, rate: float | None, lanes: Lane, tasks: Task, pauses: Any, ticks: Any
) -> tuple[Lane, Work]:
    """Ticks until a run ends or reaches its epoch in `pauses`, and at most `ticks` times.

    `rate` is that of plain SGD, if the blocked form applies. A free lane's pause is 0.
    """

    def goes_on(carry: tuple[Lane, Work]) -> jax.Array:
        now = carry[0].position
        calm = (pauses == 0) | ((now.status == RUNNING) & (now.epoch < pauses))
        return calm.all() & (carry[1].ticks < ticks)

    def tick(carry: tuple[Lane, Work]) -> tuple[Lane, Work]:
        lanes, work = jax.vmap(functools.partial(_train, recipe, rate))(carry[0], tasks), carry[1]
        ended = (lanes.position.status == RUNNING) & (lanes.position.cursor == tasks.n_train)
        counts, losses, rounds = _score(recipe, lanes.state[0], tasks, ended)
        judged = jax.vmap(functools.partial(_end_epoch, recipe))(lanes, tasks, counts, losses)
        return jax.vmap(_pick)(ended, judged, lanes), Work(work.ticks + 1, work.rounds + rounds)

    return jax.lax.while_loop(goes_on, tick, (lanes, Work(jnp.int32(0), jnp.int32(0))))


def _train(recipe: Recipe, rate: float | None, lane: Lane, task: Task) -> Lane:
    now, count = lane.position, trained_rows(recipe.batch_size)
    left = jnp.where(now.status == RUNNING, jnp.minimum(task.n_train - now.cursor, count), 0)
    rows = jnp.minimum(now.cursor + jnp.arange(count, dtype=jnp.int32), len(task.y) - 1)
    x, y = task.x[rows], task.y[rows]

    def step(index: jax.Array, state: State) -> State:
        moved = batch_step(recipe, state, x, y, index, left)
        return _pick(index * recipe.batch_size < left, moved, state)

    if rate is None:
        state = jax.lax.fori_loop(0, count // recipe.batch_size, step, lane.state)
    else:
        state = unrolled_steps(lane.state[0], rate, x, y, left, recipe.loss), lane.state[1]
    return Lane(state, lane.kept, now._replace(cursor=now.cursor + left))


def _score(
    recipe: Recipe, params: Params, tasks: Task, ended: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The score and errors of each lane that has `ended`, its total loss, and the rounds taken."""
    count, rows = tasks.y.shape
    tiles = jnp.where(ended, -(-(tasks.end - tasks.watched) // TILE_ROWS), 0)
    ends = jnp.cumsum(tiles)

    def score_tile(lane: jax.Array, tile: jax.Array) -> tuple[jax.Array, jax.Array]:
        own, rule = jax.tree.map(lambda array: array[lane], (params, tasks.rule))
        at = tasks.watched[lane] + tile * TILE_ROWS + jnp.arange(TILE_ROWS, dtype=jnp.int32)
        counted, at = at < tasks.end[lane], jnp.minimum(at, rows - 1)
        logits, y = jnp.asarray(recipe.model.apply(own, tasks.x[lane, at])), tasks.y[lane, at]
        margins, losses = (each_example(read, logits, y) for read in (margin, recipe.loss))
        missed = jnp.stack([rule.misses(margins) & counted, ~(margins > 0) & counted])
        return missed.sum(axis=1, dtype=jnp.int32), losses.sum(where=counted)

    def one_round(number: jax.Array, results: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        place = number * SLOTS + jnp.arange(SLOTS, dtype=jnp.int32)
        # A slot past the last tile gets the lane `count`, whose results are dropped.
        lane = (place[:, None] >= ends[None]).sum(axis=1, dtype=jnp.int32)
        tile = place - (ends - tiles)[lane]
        found = zip(results, jax.vmap(score_tile)(lane, tile), strict=True)
        return tuple(table.at[lane, tile].set(new, mode="drop") for table, new in found)

    # Each tile has its own cell, so a lane's sum does not depend on who shared its rounds.
    cells, rounds = (count, -(-rows // TILE_ROWS)), -(-ends[-1] // SLOTS)
    empty: tuple[jax.Array, ...] = jnp.zeros((*cells, 2), jnp.int32), jnp.zeros(cells, jnp.float32)
    counts, losses = jax.lax.fori_loop(0, rounds, one_round, empty)
    return counts.sum(axis=1, dtype=jnp.int32), losses.sum(axis=1), rounds


def _end_epoch(recipe: Recipe, lane: Lane, task: Task, counts: jax.Array, total: jax.Array) -> Lane:
    now, params = lane.position, lane.state[0]
    score, epoch, slot = counts[0], now.epoch + 1, now.epoch % RECORDS
    loss = total / jnp.float32(task.end - task.watched)
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(params)]).all()
    keeps, status = end_of_epoch(
        task.rule,
        jnp,
        score=score,
        loss=loss,
        finite=finite,
        epoch=epoch,
        kept_epoch=now.kept_epoch,
        kept_score=now.kept_score,
        max_epochs=recipe.max_epochs,
    )
    kept, kept_epoch, kept_score = _pick(
        keeps, (params, epoch, score), (lane.kept, now.kept_epoch, now.kept_score)
    )
    position = Position(
        jnp.int32(status),
        epoch,
        kept_epoch,
        kept_score,
        jnp.zeros_like(now.cursor),
        now.count_log.at[slot].set(counts),
        now.loss_log.at[slot].set(loss),
    )
    return Lane(lane.state, kept, position)


def _pick(condition: jax.Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), yes, no)
