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
from uc_jax._jax import jit_by_jaxpr
from uc_jax.data import Dataset
from uc_jax.pac_bayes import checkpoints
from uc_jax.pac_bayes.randomised import RandomisedNetwork
from uc_jax.pac_bayes.units import Units


class Batch(NamedTuple):
    """A step's rows, and the units that they make up, if they were drawn by units."""

    x: jax.Array
    y: jax.Array
    units: Units | None


# (network, fixed, state, key, batch, share of the steps that are done) -> (state, figures)
Update = Callable[[RandomisedNetwork, Any, Any, jax.Array, Batch, jax.Array], tuple[Any, Any]]

_STRETCHES, _MAX_STRETCH, _MAX_FIGURES = 100, 1000, 4


class _Given(NamedTuple):
    key: jax.Array
    fixed: Any
    points: Dataset
    units: Units | None
    steps: Any


def descend(
    key: jax.Array,
    step: Update,
    network: RandomisedNetwork,
    fixed: Any,
    state: Any,
    points: Dataset,
    report: Callable[[int, np.ndarray], None],
    folder: Path | None,
    *,
    steps: int,
    batch_size: int,
    units: Units | None = None,
    fingerprint: Any = None,
) -> tuple[Any, np.ndarray]:
    """Runs the steps, from a checkpoint in `folder` if there is one for just these arguments.

    Batches are drawn by `units`, or else by rows. `fingerprint` tells a checkpoint of any function
    that `fixed` holds.

    Returns:
        The last state, and a row for each stretch: the steps done, then each figure's mean.
        `report` is told each row.
    """
    given = jax.device_put(_Given(key, fixed, points, units, np.int32(steps)))
    rows, strata = list[np.ndarray](), int(units.strata[-1]) + 1 if units else 0
    # Inside a compiled loop, a CPU takes ten times as long over a convolution's gradient.
    singly = network.convolves() and jax.default_backend() == "cpu"
    run = jit_by_jaxpr(functools.partial(_take_steps, step, network, batch_size, strata, singly))
    stretch, saved = min(-(-steps // _STRETCHES), _MAX_STRETCH), time.monotonic()
    if folder:
        inputs = network.fingerprint(), jax.random.key_data(key), fixed, state, points, units
        name = getattr(step, "func", step).__module__
        path = checkpoints.path_for(folder, name, steps, batch_size, inputs, fingerprint)
        state, rows = checkpoints.load(path, state)
    for start in range(len(rows) * stretch, steps, stretch):
        end = min(start + stretch, steps)
        totals: Any = np.zeros(_MAX_FIGURES, np.float32)
        for first in range(start, end) if singly else [start]:
            state, totals, finite = run(given, state, totals, np.int32(first), np.int32(end))
        if not finite:
            raise divergence(end)
        rows.append(np.array([end, *np.asarray(totals) / np.float32(end - start)], float))
        due = time.monotonic() - saved >= checkpoints.EVERY_SECONDS
        if folder and (due or (end == steps and path.exists())):
            checkpoints.save(path, state, rows)
            saved = time.monotonic()
        report(end, rows[-1][1:])
    return state, np.array(rows)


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


def _take_steps(
    step: Update,
    network: RandomisedNetwork,
    batch_size: int,
    strata: int,
    singly: bool,
    given: _Given,
    state: Any,
    totals: Any,
    start: Any,
    end: Any,
) -> tuple[Any, jax.Array, jax.Array]:
    """Takes the steps from `start` to `end`, or `singly` the first alone.

    Returns:
        The state, the `totals` with each step's figures added, and whether all that is finite.
    """

    def take(index: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        for_rows, for_step = jax.random.split(jax.random.fold_in(given.key, index))
        (x, y), units = given.points, given.units
        if units:
            rows, units = units.batch(for_rows, batch_size, strata)
        else:
            rows = jax.random.randint(for_rows, (batch_size,), 0, len(y), jnp.int32)
        batch = Batch(x[rows], y[rows], units)
        share = jnp.float32(index) / jnp.float32(given.steps)
        state, figures = step(network, given.fixed, carry[0], for_step, batch, share)
        return state, carry[1].at[: len(figures)].add(jnp.asarray(figures, jnp.float32))

    first = state, totals
    state, totals = take(start, first) if singly else jax.lax.fori_loop(start, end, take, first)
    finite = [jnp.isfinite(array).all() for array in jax.tree.leaves((state, totals))]
    return state, totals, jnp.array(finite).all()
