"""SGLD chains on the tempered posterior around trained weights, and what sets their step.

The potential is nβ·loss(w + u) + γ‖u‖²/2, and a chain's state is its offset u. The programs here
are for `CheckedModel.run`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from uc_jax._jax import unfused
from uc_jax.measures import lanczos
from uc_jax.measures.derivatives import outputs_of, smooth_losses, with_vector
from uc_jax.networks.function import CheckedModel

_LANCZOS_STEPS = 6


class Posterior(NamedTuple):
    """What the chains sample.

    Attributes:
        x: the points that minibatches are drawn from.
        y: their targets.
        center: the trained weights w, as a vector.
        slope: the gradient of nβ·loss at w, over all the training points.
        scale: what turns a mean of `smooth_losses` into nβ·loss.
        deviation: that of a regression's noise.
        gamma: the localisation γ.
        root: R, for the preconditioner RRᵀ. A vector stands for a diagonal matrix.
    """

    x: Any
    y: Any
    center: Any
    slope: Any
    scale: Any
    deviation: Any
    gamma: Any = 0.0
    root: Any = None


def run_chains(
    model: CheckedModel, p: Posterior, offsets: Any, batches: Any, key: Any, step: Any
) -> tuple[jax.Array, jax.Array]:
    """The chains' last offsets, and their nβ·(loss - loss at w), of shape (steps, chains).

    Each row of `batches` has the indices of a step's points. Averaging consecutive noises
    (Leimkuhler and Matthews 2013) makes any stable step exact for a Gaussian posterior.
    """

    def noise(count: Any) -> jax.Array:
        own = jax.random.fold_in(key, count)
        if p.root.ndim == 2:
            return unfused(lambda: jax.random.normal(own, offsets.shape, jnp.float32))
        # Signs cost far less, and many weights average them to a Gaussian.
        return _signs(own, *offsets.shape)

    def take_step(state: Any, rows: jax.Array) -> tuple[Any, jax.Array]:
        u, before, count = state
        (excess, gradient), now = _excess(model, p, rows, u), noise(count)
        move = (step**0.5 * (before + now) - step * _times(gradient + p.gamma * u, p.root)) / 2
        return (u + _times(move, p.root.T), now, count + 1), excess

    start: Any = offsets, noise(0), 1
    end, trace = jax.lax.scan(take_step, start, batches)
    return end[0], trace


def scores(model: CheckedModel, p: Posterior, offsets: Any, batches: Any, key: Any) -> jax.Array:
    """A gradient for each batch, whose second moment is (nβ)² times the Fisher information."""

    def score(count: jax.Array) -> jax.Array:
        x, y, own = p.x[batches[count]], p.y[batches[count]], jax.random.fold_in(key, count)
        at = p.center + offsets[count % len(offsets)]
        outputs = outputs_of(with_vector(model, at), x)
        if model.targets == "values":
            y = outputs + p.deviation * jax.random.normal(own, outputs.shape, jnp.float32)
        elif model.targets == "labels" or outputs.shape[1] == 1:
            y = jax.random.bernoulli(own, jax.nn.sigmoid(outputs)).reshape(y.shape).astype(int)
        else:
            y = jax.random.categorical(own, outputs)
        return len(y) ** 0.5 * jax.grad(functools.partial(_loss, model, p, x, y))(at)

    return jax.lax.map(score, jnp.arange(len(batches)))


def stiffness(
    model: CheckedModel, p: Posterior, offsets: Any, batches: Any, key: Any
) -> tuple[jax.Array, jax.Array]:
    """The potential's top curvature among the chains, and a minibatch gradient's total variance.

    Both are in the preconditioner's metric.
    """
    gradient = jax.grad(functools.partial(_loss, model, p, p.x[batches[0]], p.y[batches[0]]))
    first = _signs(key, 1, len(p.center))[0] / len(p.center) ** 0.5

    def top(u: jax.Array) -> jax.Array:
        def advance(_: Any, state: lanczos.Lanczos) -> lanczos.Lanczos:
            direction = _times(state.vector, p.root.T)
            image = jax.jvp(gradient, [p.center + u], [direction])[1] + p.gamma * direction
            return lanczos.step(state, _times(image, p.root))

        state = jax.lax.fori_loop(
            0, _LANCZOS_STEPS, advance, lanczos.start(first, _LANCZOS_STEPS, 2)
        )
        # Gershgorin's bound, which makes up for the few steps.
        beside = state.off_diagonal.at[-1].set(0)
        return jnp.max(abs(state.diagonal) + beside + jnp.roll(beside, 1))

    each = jax.lax.map(lambda rows: _excess(model, p, rows, offsets)[1], batches)
    variance = _times(each, p.root).var(axis=0, ddof=1).sum(axis=1).mean()
    return jax.vmap(top)(offsets).max(), variance


def _times(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    return rows @ matrix if matrix.ndim == 2 else rows * jnp.broadcast_to(matrix, rows.shape)


def _signs(key: jax.Array, rows: int, columns: int) -> jax.Array:
    """Random signs, 32 from each number that is drawn."""
    words = unfused(lambda: jax.random.bits(key, (rows, -(-columns // 32), 1), jnp.uint32))
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return 2 * bits.reshape(rows, -1)[:, :columns].astype(jnp.float32) - 1


def _loss(model: CheckedModel, p: Posterior, x: Any, y: Any, vector: jax.Array) -> jax.Array:
    return p.scale * smooth_losses(with_vector(model, vector), x, y).mean()


def _excess(model: CheckedModel, p: Posterior, rows: Any, offsets: jax.Array) -> Any:
    """Each chain's nβ·(loss - loss at w) and its gradient, with a control variate at w.

    The chains share the minibatch, so one more gradient serves them all.
    """
    loss = jax.value_and_grad(functools.partial(_loss, model, p, p.x[rows], p.y[rows]))
    values, gradients = jax.vmap(loss)(p.center[None] + jnp.pad(offsets, [(1, 0), (0, 0)]))
    correction = p.slope - gradients[0]
    return values[1:] - values[0] + offsets @ correction, gradients[1:] + correction[None]
