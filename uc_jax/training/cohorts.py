"""Trains runs of one shape together under `vmap`, with the batches and keys of the single loop."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit
from uc_jax.data import Dataset
from uc_jax.training.chunks import Chunk, chunk_shape
from uc_jax.training.epochs import chunk_key, epoch_order
from uc_jax.training.evaluation import Evaluation, evaluate_chunk
from uc_jax.training.lanes import AnyTrainee, put_lane, take_lane
from uc_jax.training.loop import judged
from uc_jax.training.steps import Recipe, State, chunk_steps


def train_together(
    recipe: Recipe, waiting: Iterator[AnyTrainee], count: int
) -> Iterator[AnyTrainee]:
    """Yields each run as it ends, and gives its place to the next.

    The runs have samples of one shape, which are shuffled in each epoch and stay on the device.
    Their rules hold out no point, and keep the latest weights.
    """
    runs: dict[int, AnyTrainee] = {}
    stacked: Any = None
    while True:
        for index in sorted(set(range(count)) - runs.keys()):
            if run := next(waiting, None):
                runs[index], own = run, (run.snapshot.state, run.sample, run.key)
                stacked = put_lane(stacked, own, index) if stacked else _repeated(own, count)
        if not runs:
            return
        states, samples, keys = stacked
        points, epochs = samples.y.shape[1], np.zeros(count, np.int32)
        orders = np.zeros((count, points), np.int32)
        for index, run in runs.items():
            epochs[index] = run.snapshot.epoch
            orders[index] = epoch_order(run.key, run.snapshot.epoch, points)
        for number, (rows, size) in enumerate(_chunks(orders, samples, recipe.batch_size)):
            states = _train(recipe, size, states, samples, rows, keys, epochs, number)
        stacked, in_order = (states, samples, keys), np.tile(np.arange(points), (count, 1))
        parts = [
            np.asarray(_evaluate(recipe, states[0], samples, rows, size))[..., :size]
            for rows, size in _chunks(in_order, samples, 1)
        ]
        watched, finite = np.concatenate(parts, axis=2), np.asarray(_finite(states[0]))
        for index, run in list(runs.items()):
            due = run.next_look(run.snapshot.epoch) <= run.snapshot.epoch + 1
            found = Evaluation(*watched[index]), bool(finite[index])
            run.snapshot = now = judged(run.snapshot, run.rule, *found, recipe.max_epochs)
            if now.status or due:
                state = take_lane(states, index)
                run.see(now._replace(state=state, kept=state[0]))
            if now.status:
                yield runs.pop(index)


def _chunks(orders: np.ndarray, samples: Dataset, batch_size: int) -> Iterator[tuple[Any, int]]:
    """Each run's rows in a chunk, padded, and how many of them are data."""
    length, most = chunk_shape(samples.x.size // samples.y.size, batch_size)
    for rows in np.split(orders, range(most, orders.shape[1], most), axis=1):
        yield np.pad(rows, [(0, 0), (0, length - rows.shape[1])]), rows.shape[1]


@jit("count")
def _repeated(one: Any, count: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), one)


@jit("recipe", "size")
def _train(
    recipe: Recipe,
    size: int,
    states: State,
    samples: Dataset,
    rows: Any,
    keys: jax.Array,
    epochs: Any,
    number: int,
) -> State:
    def one(state: State, sample: Any, rows: Any, key: jax.Array, epoch: Any) -> State:
        chunk = Chunk(sample.x[rows], sample.y[rows], size)
        return chunk_steps(recipe, state, chunk, chunk_key(key, epoch, number))

    return jax.vmap(one)(states, samples, rows, keys, epochs)


@jit("recipe")
def _evaluate(recipe: Recipe, variables: Any, samples: Dataset, rows: Any, size: int) -> jax.Array:
    def one(variables: Any, sample: Any, rows: Any) -> jax.Array:
        return evaluate_chunk(recipe, variables, Chunk(sample.x[rows], sample.y[rows], size))

    return jax.vmap(one)(variables, samples, rows)


@jit()
def _finite(variables: Any) -> jax.Array:
    each = (jnp.isfinite(x).reshape(len(x), -1).all(axis=1) for x in jax.tree.leaves(variables))
    return functools.reduce(jnp.logical_and, each)
