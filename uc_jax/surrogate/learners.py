"""Learners: functions that map a sample (x, y) to the weights of a linear classifier."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from uc_jax import _checks
from uc_jax._jax import jit, separate_sums
from uc_jax._tracing import is_traced
from uc_jax.surrogate.least_squares import least_squares

Learner = Callable[[jax.Array, jax.Array], jax.Array]

_LOGISTIC_STEPS = 500
# A matrix product does about this many times the work of a matrix-vector product in the same time.
_PRODUCT_SPEEDUP = 16


@separate_sums()
@jax.default_matmul_precision("highest")
def one_step(x: jax.Array, y: jax.Array) -> jax.Array:
    r"""The paper's learner: one gradient step of size 1 on :math:`-\sum_i y_i \, w \cdot x_i`.

    From :math:`w = 0` it gives :math:`w = \sum_i y_i x_i`. More steps would only rescale that.

    Args:
        x: Inputs, of shape `(m, features)`.
        y: Labels ±1, of shape `(m,)`.

    Returns:
        The weights, of shape `(features,)`.

    References:
        Li, Ding, Zhang and Fu, *Rethinking Deep Generalization Mechanisms*, 2026, section 4.
    """
    x, y = as_sample(x, y)
    return -jax.grad(lambda w: -y @ (x @ w))(jnp.zeros_like(x[0]))


def min_norm(x: jax.Array, y: jax.Array) -> jax.Array:
    r"""The least-squares solution of least norm, :math:`w = X^+ y`, which interpolates if it can.

    It is solved in float64 whatever JAX's mode, so it stays accurate where :math:`X` is nearly
    square, and the test error peaks. :math:`X` may have any rank: a direction is dropped only if
    rounding the entries of `x` could account for it. Derivatives are those at constant rank.

    Args:
        x: Inputs :math:`X`, of shape `(m, features)`.
        y: Labels ±1, or any real targets, of shape `(m,)`.

    Returns:
        The weights, of shape `(features,)`, in the precision of `x`.

    Examples:
        >>> min_norm(jnp.array([[1.0, 1.0], [2.0, 2.0]]), jnp.array([1.0, 2.0])).tolist()
        [0.5, 0.5]
    """
    return least_squares(*as_sample(x, y))


def gradient_descent(loss: Callable[[jax.Array], jax.Array], steps: int, rate: float) -> Learner:
    r"""Makes the learner that runs gradient descent on :math:`\sum_i \ell(y_i \, w \cdot x_i)`.

    It starts from :math:`w = 0`. The objective is a sum, as in the paper, so `one_step` is
    `gradient_descent(jnp.negative, 1, 1.0)`. To descend on the mean, divide `rate` by :math:`m`.

    Args:
        loss: :math:`\ell`, a JAX function of one margin.
        steps: Number of steps, from 1 to 1e9.
        rate: Step size, which may be traced. Descent is stable below
            :math:`2 / (\|X\|_2^2 \max \ell'')`.

    Returns:
        A function of `(x, y)` that gives the weights.

    Examples:
        >>> learner = gradient_descent(lambda margin: (1 - margin) ** 2 / 2, steps=50, rate=0.5)
        >>> learner(jnp.eye(2), jnp.array([1.0, -1.0])).round(3).tolist()
        [1.0, -1.0]
    """
    if not callable(loss):
        raise _checks.InputError(f"loss must be a function of a margin, not {loss!r}")
    steps = _checks.whole("steps", steps, 1, 10**9)
    rate = rate if is_traced(rate) else _checks.real("rate", rate, 0)

    @separate_sums()
    @jax.default_matmul_precision("highest")
    def descent(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = as_sample(x, y)
        signed, slopes = y[:, None] * x, jax.vmap(jax.grad(loss))
        # w is a weighted sum of the signed points. Steps on those m weights need only their Gram
        # matrix, which pays if the points are long and the steps many.
        use_gram = len(y) < min(2 * x.shape[1], _PRODUCT_SPEEDUP * steps)
        gram, size = signed @ signed.T if use_gram else None, jnp.asarray(rate, x.dtype)

        def step(_: Any, state: jax.Array) -> jax.Array:
            if gram is None:
                return state - size * (slopes(signed @ state) @ signed)
            return state - size * slopes(gram @ state)

        end = jax.lax.fori_loop(0, steps, step, jnp.zeros_like(y if use_gram else x[0]))
        return end @ signed if use_gram else end

    return descent


@jit()
@jax.default_matmul_precision("highest")
def logistic(x: jax.Array, y: jax.Array) -> jax.Array:
    r"""Logistic regression, by 500 steps of `gradient_descent` on :math:`\ln(1 + e^{-t})`.

    The rate is :math:`4 / \|X X^\top\|_F`, at which every step lowers the loss, at any scale of
    the inputs.

    Args:
        x: Inputs :math:`X`, of shape `(m, features)`.
        y: Labels ±1, of shape `(m,)`.

    Returns:
        The weights, of shape `(features,)`.
    """
    x, y = as_sample(x, y)
    rate: Any = 4 / jnp.linalg.norm(x @ x.T if len(y) < x.shape[1] else x.T @ x)
    return gradient_descent(lambda margin: jax.nn.softplus(-margin), _LOGISTIC_STEPS, rate)(x, y)


def as_floats(values: Any) -> jax.Array:
    """A JAX array in float32, or in float64 if it is that already."""
    values = jnp.asarray(values)
    return values if values.dtype == jnp.float64 else values.astype(jnp.float32)


def as_sample(x: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    """The sample as JAX arrays of one float type."""
    x, y = as_floats(x), jnp.asarray(y)
    if x.ndim != 2 or y.shape != x.shape[:1]:
        raise _checks.InputError(
            f"x and y must have shapes (m, features) and (m,), not {x.shape} and {y.shape}"
        )
    return x, y.astype(x.dtype)
