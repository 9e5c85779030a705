"""X⁺y for a matrix of any rank and condition, at the cost of a Cholesky factor in most cases."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from uc_jax._jax import float64, jit, separate_sums

# The ridge, as a share of the Gram matrix's trace. It is far above float64's rounding of that
# matrix, and each refinement shrinks its bias along a singular value σ by ridge/(σ² + ridge).
_RIDGE, _MOST_REFINEMENTS = 1e-10, 8
# Singular values up to this many roundings of the largest count as 0.
_ROUNDINGS = 4


def _in_float64(function: Callable[..., jax.Array], signature: str) -> Callable[..., jax.Array]:
    """Makes a function one primitive, which works in float64 and returns its input's precision.

    The function maps an (m, n) matrix to an (n, m) one or, given a vector too, to n numbers.

    JAX rounds a jaxpr's float64 operations when it transforms them outside that mode, as a
    caller's `vmap` does. A primitive is opened only when it is lowered.
    """
    primitive = Primitive(f"uc_jax_{function.__name__}")

    def compute(*arrays: jax.Array) -> jax.Array:
        return jnp.vectorize(function, signature=signature)(*arrays).astype(arrays[0].dtype)

    def result_type(x: Any, *others: Any) -> Any:
        *batch, rows, columns = x.shape
        return jax.core.ShapedArray((*batch, columns) + (rows,) * (not others), x.dtype)

    def lower(*arguments: Any) -> Any:
        with float64(), separate_sums():
            return mlir.lower_fun(compute, multiple_results=False)(*arguments)

    def batch(arrays: Any, axes: Any) -> tuple[jax.Array, int]:
        pairs = list(zip(arrays, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        stacked = (
            jax.lax.broadcast(x, [size]) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in pairs
        )
        return primitive.bind(*stacked), 0

    def run(*arrays: jax.Array) -> jax.Array:
        with jax.disable_jit(False):
            return compiled(*arrays)

    compiled = jit()(lambda *arrays: primitive.bind(*arrays))
    primitive.def_impl(run)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    return lambda *arrays: primitive.bind(*arrays)


@jax.custom_jvp
@functools.partial(_in_float64, signature="(m,n),(m)->(n)")
def least_squares(x: jax.Array, y: jax.Array) -> jax.Array:
    y = y.astype(float)
    w, settled = _refined_ridge(x.astype(float), y, float(jnp.finfo(x.dtype).eps))
    # Under vmap a `cond` always runs both branches. A loop runs only if some trial needs it.
    start: Any = settled, w
    return jax.lax.while_loop(lambda s: ~s[0], lambda s: (True, _by_svd(x, s[0]) @ y), start)[1]


def _refined_ridge(x: jax.Array, y: jax.Array, eps: float) -> tuple[jax.Array, jax.Array]:
    """Ridge regression, repeated on its residual, and whether that converged. Its limit is X⁺y."""
    is_wide = x.shape[0] <= x.shape[1]
    gram = x @ x.T if is_wide else x.T @ x
    ridged = gram + _RIDGE * jnp.trace(gram) * jnp.eye(len(gram))
    factor = jax.lax.linalg.cholesky(ridged, symmetrize_input=False), True

    def refine(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, w, _ = state
        residual = y - x @ w
        change = jax.scipy.linalg.cho_solve(factor, residual if is_wide else residual @ x)
        change = change @ x if is_wide else change
        return count + 1, w + change, change @ change <= (32 * eps) ** 2 * (w @ w)

    start: Any = 0, jnp.zeros_like(x[0]), False
    _, w, settled = jax.lax.while_loop(lambda s: (s[0] < _MOST_REFINEMENTS) & ~s[2], refine, start)
    return w, settled


def _by_svd(x: jax.Array, skip: Any = False) -> jax.Array:
    """X⁺ in float64. `skip` ties it to a loop's state, so that XLA cannot hoist it out."""
    eps, is_finite = float(jnp.finfo(x.dtype).eps), jnp.isfinite(x).all()
    x = jnp.where(skip | ~is_finite, 0, x.astype(float))
    # Rounding is relative to each entry, so the rank is judged with columns of equal length. A fast
    # decay of the columns' scales then loses no direction.
    lengths = jnp.linalg.norm(x, axis=0, keepdims=True)
    balanced = jnp.linalg.svdvals(x / jnp.where(lengths > 0, lengths, 1))
    u, values, vt = jnp.linalg.svd(x, full_matrices=False)
    kept = balanced > _ROUNDINGS * eps * balanced[0]
    kept &= values > max(x.shape) * jnp.finfo(float).eps * values[0]
    return jnp.where(is_finite, vt.T @ (jnp.where(kept, 1 / values, 0)[:, None] * u.T), jnp.nan)


_pseudo_inverse = jax.custom_jvp(_in_float64(_by_svd, "(m,n)->(n,m)"))


@least_squares.defjvp
@jax.default_matmul_precision("highest")
def _least_squares_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    _, change = jax.jvp(lambda x, y: _pseudo_inverse(x) @ y, primals, tangents)
    return least_squares(*primals), change


@_pseudo_inverse.defjvp
@jax.default_matmul_precision("highest")
def _pseudo_inverse_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Golub and Pereyra's (1973) formula, with products no larger than X."""
    (x,), (dx,) = primals, tangents
    p, dot = _pseudo_inverse(x), jnp.linalg.multi_dot
    left, right = dot([p, p.T, dx.T]), dot([dx.T, p.T, p])
    return p, left - dot([left, x, p]) + right - dot([p, x, right]) - dot([p, dx, p])
