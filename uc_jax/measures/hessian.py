"""The top eigenvalue and the trace of the training loss's Hessian, from products with it."""

import functools
import math

import jax
import numpy as np

from uc_jax._jax import unfused
from uc_jax.measures import lanczos
from uc_jax.measures.context import Context
from uc_jax.measures.derivatives import (
    DIFFERENTIABLE,
    PaddedBatch,
    batch_loss,
    differentiating,
    finite,
    smooth_note,
    sum_over_batches,
    weight_vector,
)
from uc_jax.measures.measure import Measure, Value, joined
from uc_jax.measures.thresholds import PRECISION, generator_of
from uc_jax.networks.function import CheckedModel
from uc_jax.theory.fitted import random_signs

_SOURCE = "Yao, Gholami, Keutzer and Mahoney 2020"
_LEAST_STEPS, _MOST_STEPS, _RESIDUAL = 8, 100, 3e-3
_LEAST_PASSES, _MOST_PASSES = 12, 256


@differentiating()
def _top_eigenvalue(context: Context) -> Value:
    """The largest Ritz value, which needs no more of the basis than the three-term recurrence."""
    generator, loss = generator_of(context), smooth_note(context)
    first = generator.standard_normal(len(weight_vector(context)))
    first, check = (first / np.linalg.norm(first)).astype(np.float32), _LEAST_STEPS
    state = lanczos.start(first, _MOST_STEPS, 2)
    for step in context.tracked("the top eigenvalue", range(1, _MOST_STEPS + 1), _MOST_STEPS):
        state = lanczos.step(state, sum_over_batches(context, _product, first.shape, state.vector))
        if step < check:
            continue
        diagonal, beside = finite(np.array([state.diagonal, state.off_diagonal], float)[:, :step])
        values, _, (*_, residual) = lanczos.quadrature(diagonal, beside)
        exhausted = beside[-1] <= lanczos.EXHAUSTED * abs(values).max()
        if exhausted or residual <= _RESIDUAL * abs(values[-1]):
            break
        check = min(step + step // 8, _MOST_STEPS)
    note = joined(f"± {residual:.2g} (the residual after {step} Lanczos steps)", loss)
    return Value(values[-1], note, uncertainty=residual)


@differentiating()
def _trace(context: Context) -> Value:
    """Hutchinson's estimate. Each batch has its own signs, so each pass averages several."""
    pending, loss, check = list[jax.Array](), smooth_note(context), _LEAST_PASSES
    for done in context.tracked("the trace", range(1, _MOST_PASSES + 1), _MOST_PASSES):
        first = len(pending) * -(-context.n // context.classifier.batch_size)
        pending.append(sum_over_batches(context, _probe, (), context.key, first))
        if done < check:
            continue
        passes = finite(np.array(jax.device_get(pending), float))
        if (error := passes.std(ddof=1) / math.sqrt(done)) <= PRECISION * abs(passes.mean()):
            break
        check = min(done + done // 4, _MOST_PASSES)
    note = joined(f"± {error:.2g} (the standard error of {done} passes)", loss)
    return Value(float(passes.mean()), note, uncertainty=error)


def _product(
    model: CheckedModel, batch: PaddedBatch, vector: jax.Array, direction: jax.Array
) -> jax.Array:
    gradient = jax.grad(functools.partial(batch_loss, model, batch))
    return jax.jvp(gradient, [vector], [direction])[1]


def _probe(
    model: CheckedModel, batch: PaddedBatch, vector: jax.Array, key: jax.Array, first: int
) -> jax.Array:
    """The second derivative along random signs, which needs no backward pass."""
    key = jax.random.fold_in(key, first + batch.number)
    signs = unfused(lambda: random_signs(key, vector.shape))

    def slope(w: jax.Array) -> jax.Array:
        return jax.jvp(functools.partial(batch_loss, model, batch), [w], [signs])[1]

    return jax.jvp(slope, [vector], [signs])[1]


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
