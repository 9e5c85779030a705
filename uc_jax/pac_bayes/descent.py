"""The loop that both trainings share: steps on random batches, in compiled stretches."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uc_jax._checks import InputError
from uc_jax._jax import compile_ahead, jit_by_jaxpr
from uc_jax._keys import host_generator
from uc_jax.data import Dataset
from uc_jax.pac_bayes import checkpoints
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.units import Units


class Batch(NamedTuple):
    """A step's rows, the units that they make up if they were drawn by units, and its randomness.

    `noise` is standard normal: what `RandomisedNetwork.last_layer` takes, then a number a row.
    """

    x: jax.Array
    y: jax.Array
    units: Units | None
    noise: jax.Array
    key: jax.Array


# (network, fixed, state, batch, share of the steps that are done) -> (state, figures)
Update = Callable[[RandomisedNetwork, Any, Any, Batch, jax.Array], tuple[Any, Any]]
# Is told the rows of the stretches that have ended since it was last told.
Report = Callable[[np.ndarray], None]

_STRETCHES, _MAX_STRETCH, _MAX_FIGURES = 100, 1000, 4
# The host waits for the device about so many times, but not for longer than so many seconds each.
_WAITS, _PATIENCE = 10, 3
# A step's noise is one of so many windows on a fixed array. Drawing it afresh would take a third of
# the time, and no certificate rests on it. The stride is odd, and near the golden section.
_WINDOWS, _STRIDE = 2**16, 40503


class _Given(NamedTuple):
    key: jax.Array
    fixed: Any
    points: Dataset
    units: Units | None
    noise: Any


def descent(
    key: jax.Array,
    step: Update,
    network: RandomisedNetwork,
    fixed: Any,
    initial: Any,
    points: Dataset,
    folder: Path | None,
    *,
    steps: int,
    batch_size: int,
    units: Units | None = None,
    fingerprint: Any = None,
) -> Callable[[Report], tuple[Any, np.ndarray]]:
    """Starts to compile a training, which resumes from any checkpoint of it in `folder`.

    Batches are drawn by `units`, or else by rows. `fingerprint` tells a checkpoint of any function
    that `fixed` holds.

    Returns:
        A function that takes the steps from the `initial` state. It gives the last state, on
        the host, and a row for each stretch: the steps done, then each figure's mean.
    """
    size = network.noise_size(batch_size) + batch_size + _WINDOWS
    noise = host_generator(key).standard_normal(size, np.float32)
    given = jax.device_put(_Given(key, fixed, points, units, noise))
    strata, zeros = int(units.strata[-1]) + 1 if units else 0, np.zeros(_MAX_FIGURES, np.float32)
    # Inside a compiled loop, a CPU takes ten times as long over a convolution's gradient.
    singly = network.convolves() and jax.default_backend() == "cpu"
    take = functools.partial(_take_steps, step, network, batch_size, strata, singly)
    run = jit_by_jaxpr(take, brief=network.is_brief(steps * batch_size))
    compile_ahead(run, given, initial, zeros, np.zeros(3, np.int32))

    @functools.cache
    def path(folder: Path) -> Path:
        inputs = network.fingerprint(), jax.random.key_data(key), fixed, initial, points, units
        name = getattr(step, "func", step).__module__
        return checkpoints.path_for(folder, name, steps, batch_size, inputs, fingerprint)

    def descend(report: Report) -> tuple[Any, np.ndarray]:
        state, rows = initial, list[np.ndarray]()
        if folder and checkpoints.stored_in(folder):
            state, rows = checkpoints.load(path(folder), state)
        is_saved = bool(rows)
        starts = range(0, steps, min(-(-steps // _STRETCHES), _MAX_STRETCH))
        at_once, saved = 1, time.monotonic()
        while pending := starts[len(rows) :][:at_once]:
            sent, began = [], time.monotonic()
            for start in pending:
                end = min(start + starts.step, steps)
                totals: Any = zeros
                for first in range(start, end) if singly else [start]:
                    state, totals = run(
                        given, state, totals, np.array([first, end, steps], np.int32)
                    )
                sent.append((start, end, totals))
            for start, end, totals in jax.device_get(sent):
                rows.append(np.array([end, *_finite(totals, end) / np.float32(end - start)], float))
            now, patience = time.monotonic(), min(_PATIENCE, checkpoints.EVERY_SECONDS)
            fitting = patience * len(sent) / max(now - began, 1e-9)
            at_once = max(int(min(fitting, len(starts) / _WAITS)), 1)
            due = now - saved >= checkpoints.EVERY_SECONDS
            if folder and (due or (end == steps and is_saved)):
                checkpoints.save(path(folder), _finite(state, end), rows)
                saved, is_saved = time.monotonic(), True
            report(np.array(rows[-len(sent) :]))
        return _finite(state, steps), np.array(rows)

    return descend


def divergence(step: int) -> InputError:
    return InputError(
        f"training gave a NaN or an infinity by step {step}: lower its rate, or rescale the inputs"
    )


def rate_at(share: jax.Array) -> Any:
    """The learning rate over its peak, at this share of the steps: a short ramp, then a cosine."""
    ramp, decay = optax.linear_schedule(0.05, 1.0, 0.95 / 30), optax.cosine_decay_schedule(1.0, 1)
    return jnp.minimum(ramp(share), decay(share))


def zero_moments(optimizer: optax.GradientTransformation, variables: Any) -> optax.OptState:
    """Adam's first state, made on the host, where `init` would compile a program for each shape."""
    shapes = jax.eval_shape(optimizer.init, variables)
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def _finite(tree: Any, step: int) -> Any:
    """The tree on the host. A check there, and not in the program, saves a sixth of compiling."""
    tree = jax.device_get(tree)
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(tree)):
        raise divergence(step)
    return tree


def _take_steps(
    step: Update,
    network: RandomisedNetwork,
    batch_size: int,
    strata: int,
    singly: bool,
    given: _Given,
    state: Any,
    totals: Any,
    counts: Any,
) -> tuple[Any, jax.Array]:
    """The state after some steps, and the `totals` with their figures added.

    The `counts` are the first step, which `singly` is the only one, their end, and the training's.
    """
    start, end, steps = counts

    def take(index: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        key, (x, y), units = jax.random.fold_in(given.key, index), given.points, given.units
        if units:
            rows, units = units.batch(key, batch_size, strata)
        else:
            rows = jax.random.bits(key, (batch_size,), jnp.uint32) % np.uint32(len(y))
        window = jnp.uint32(index) * _STRIDE % _WINDOWS, len(given.noise) - _WINDOWS
        noise = jax.lax.dynamic_slice_in_dim(given.noise, *window)
        batch = Batch(x[rows], y[rows], units, noise, jax.random.fold_in(key, 1))
        share = jnp.float32(index) / jnp.float32(steps)
        state, figures = step(network, given.fixed, carry[0], batch, share)
        return state, carry[1].at[: len(figures)].add(jnp.asarray(figures, jnp.float32))

    first = state, totals
    return take(start, first) if singly else jax.lax.fori_loop(start, end, take, first)
