"""The top eigenvalue and the trace of the training loss's Hessian, from products with it."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from uc_jax._jax import unfused
from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    DIFFERENTIABLE,
    Batch,
    Function,
    differentiating,
    finite,
    landscape,
    one_pass,
)
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.thresholds import PRECISION, seed_of
from uc_jax.theory.fitted import random_signs

_SOURCE = "Yao, Gholami, Keutzer and Mahoney 2020"
_LEAST_STEPS, _MOST_STEPS, _RESIDUAL = 8, 100, 3e-3
_LEAST_PASSES, _MOST_PASSES = 12, 256


@differentiating()
def _top_eigenvalue(context: Context) -> Value:
    """Lanczos's recurrence. The largest Ritz value needs no basis to be kept orthogonal."""
    at, diagonal, beside = landscape(context), list[float](), list[float]()
    now = np.random.default_rng(seed_of(context.key)).standard_normal(len(at.vector))
    now, before = now / np.linalg.norm(now), 0 * now
    for step in context.tracked("the top eigenvalue", range(1, _MOST_STEPS + 1), _MOST_STEPS):
        direction, image = jnp.asarray(now, jnp.float32), np.zeros(len(now))
        for batch in one_pass(context):
            image += np.asarray(at.run(_product, direction, batch))
        diagonal.append(finite(image) @ now)
        image -= diagonal[-1] * now + sum(beside[-1:]) * before
        values, vectors = linalg.eigh_tridiagonal(diagonal, beside)
        beside.append(float(np.linalg.norm(image)))
        residual, size = beside[-1] * abs(vectors[-1, -1]), abs(values).max()
        exhausted = beside[-1] <= 1e-6 * size
        if exhausted or (step >= _LEAST_STEPS and residual <= _RESIDUAL * abs(values[-1])):
            break
        now, before = image / beside[-1], now
    note = f"± {residual:.2g} (the residual after {step} Lanczos steps)"
    return Value(values[-1], note, uncertainty=residual)


@differentiating()
def _trace(context: Context) -> Value:
    """Hutchinson's estimate. Each batch has its own signs, so each pass averages several."""
    at, probes, passes = landscape(context), itertools.count(), []
    for done in context.tracked("the trace", range(1, _MOST_PASSES + 1), _MOST_PASSES):
        parts = (at.run(_probe, context.key, next(probes), batch) for batch in one_pass(context))
        passes.append(finite(sum(map(float, parts))))
        error = np.std(passes, ddof=1) / math.sqrt(done) if done >= _LEAST_PASSES else math.inf
        if error <= PRECISION * abs(np.mean(passes)):
            break
    note = f"± {error:.2g} (the standard error of {done} passes)"
    return Value(float(np.mean(passes)), note, uncertainty=error)


def _product(
    function: Function,
    vector: jax.Array,
    arrays: list[jax.Array],
    direction: jax.Array,
    batch: Batch,
) -> jax.Array:
    gradient = jax.grad(lambda w: jnp.sum(batch.share * function.losses(w, arrays, batch)))
    return jax.jvp(gradient, (vector,), (direction,))[1]


def _probe(
    function: Function,
    vector: jax.Array,
    arrays: list[jax.Array],
    key: jax.Array,
    index: int,
    batch: Batch,
) -> jax.Array:
    """The second derivative along random signs, which needs no backward pass."""
    signs = unfused(lambda: random_signs(jax.random.fold_in(key, index), vector.shape))

    def slope(w: jax.Array) -> jax.Array:
        return jax.jvp(lambda w: function.losses(w, arrays, batch), (w,), (signs,))[1]

    return jnp.sum(batch.share * jax.jvp(slope, (vector,), (signs,))[1])


HESSIAN = (
    Measure(
        "hessian_top_eigenvalue",
        _top_eigenvalue,
        formula=r"the largest eigenvalue of the Hessian of the mean of $\ell$ in $w$",
        cost=f"{_LEAST_STEPS} to {_MOST_STEPS} passes of Hessian-vector products, until the "
        f"residual is {_RESIDUAL:.1%}",
        needs=DIFFERENTIABLE,
        source=_SOURCE,
    ),
    Measure(
        "hessian_trace",
        _trace,
        formula="the trace of that Hessian",
        cost=f"{_LEAST_PASSES} to {_MOST_PASSES} passes of second derivatives, until the standard "
        f"error is {PRECISION:.0%}",
        needs=DIFFERENTIABLE,
        source=_SOURCE,
    ),
)
