"""The Chernoff bound for a given log moment-generating function, optimised over λ.

These functions call the user's JAX function, so they run in JAX's precision even on concrete
arguments. First derivatives are exact, including those with respect to values that `log_mgf` closes
over. Higher derivatives hold the optimal λ fixed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax.theory._arrays import (
    NONNEGATIVE,
    Domain,
    Numbers,
    formula,
    is_traced,
    require,
    whole_size,
    xp,
)
from uc_jax.theory._roots import bisect

LogMgf = Callable[[jax.Array], jax.Array]

_LAMBDA = Domain("positive", lambda x: x > 0)
_LEGENDRE = np.polynomial.legendre.leggauss(12)
_NODES, _WEIGHTS = (_LEGENDRE[0] + 1) / 2, _LEGENDRE[1] / 2


@dataclasses.dataclass(frozen=True)
class _AsTraced:
    """A static `jit` argument that compares functions by their jaxpr and constants.

    Comparing by identity would reuse stale compiled code after a captured variable has changed.
    """

    function: LogMgf = dataclasses.field(compare=False)
    program: object

    @classmethod
    def of(cls, function: LogMgf) -> "_AsTraced":
        fresh = functools.partial(function)
        traced = jax.make_jaxpr(fresh)(0.0)
        if is_traced(traced.consts):
            return cls(fresh, object())
        return cls(fresh, (str(traced), *(np.asarray(x).tobytes() for x in traced.consts)))


@formula(epsilon=NONNEGATIVE, max_lambda=_LAMBDA)
def chernoff_tail(
    n: Numbers, epsilon: Numbers, *, log_mgf: LogMgf, max_lambda: Numbers = math.inf
) -> Numbers:
    r"""The Chernoff bound on the upper tail of a mean, from a log moment-generating function.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`,

    .. math::
        P(\bar X - \mu \ge \epsilon) \le e^{-n I(\epsilon)}, \qquad
        I(\epsilon) = \sup_{0 \le \lambda \le \lambda_{\max}}
        \big(\lambda (\mu + \epsilon) - \psi(\lambda)\big).

    Args:
        n: Sample size, at least 1.
        epsilon: Deviation :math:`\epsilon`, at least 0.
        log_mgf: JAX function from a scalar :math:`\lambda` to
            :math:`\psi(\lambda) = \ln \mathbb{E} e^{\lambda X}`, or to a convex upper bound with
            the same value and slope at 0. :math:`X` need not be centred. For different
            distributions, pass the average. For the lower tail, pass `lambda lam: log_mgf(-lam)`.
        max_lambda: Largest :math:`\lambda` at which `log_mgf` is valid, positive. Values of
            :math:`\lambda` where it is not finite are excluded automatically.

    Returns:
        The probability bound, to JAX's precision, in the broadcast shape of the arguments.

    Raises:
        InputError: If `log_mgf` is not scalar, or is not 0 and differentiable at 0.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.

    Examples:
        >>> exponential = lambda lam: -jnp.log1p(-lam)
        >>> print(f"{chernoff_tail(10, 1.0, log_mgf=exponential):.4f}")
        0.0465
    """
    return xp.exp(-n * _optimum(_rate, log_mgf, epsilon, max_lambda))


@formula(max_lambda=_LAMBDA)
def chernoff_radius(
    n: Numbers, delta: Numbers, *, log_mgf: LogMgf, max_lambda: Numbers = math.inf
) -> Numbers:
    r"""Chernoff's one-sided confidence radius, from a log moment-generating function.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`, with probability at least :math:`1 - \delta`,

    .. math::
        \bar X - \mu \le \inf_{0 < \lambda \le \lambda_{\max}}
        \frac{\psi(\lambda) - \lambda \mu + \ln(1/\delta) / n}{\lambda}.

    Args:
        n: Sample size, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        log_mgf: JAX function from a scalar :math:`\lambda` to
            :math:`\psi(\lambda) = \ln \mathbb{E} e^{\lambda X}`, or to a convex upper bound with
            the same value and slope at 0. :math:`X` need not be centred. For different
            distributions, pass the average. For the lower tail, pass `lambda lam: log_mgf(-lam)`.
        max_lambda: Largest :math:`\lambda` at which `log_mgf` is valid, positive. Values of
            :math:`\lambda` where it is not finite are excluded automatically.

    Returns:
        The radius, to JAX's precision, in the broadcast shape of the arguments.

    Raises:
        InputError: If `log_mgf` is not scalar, or is not 0 and differentiable at 0.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.
    """
    return _optimum(_radius, log_mgf, -xp.log(delta) / n, max_lambda)


@formula(max_lambda=_LAMBDA)
def chernoff_sample_size(
    epsilon: Numbers, delta: Numbers, *, log_mgf: LogMgf, max_lambda: Numbers = math.inf
) -> Numbers:
    r"""The sample size that the Chernoff bound needs, from a log moment-generating function.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`, :math:`\bar X - \mu \le \epsilon` holds with probability at
    least :math:`1 - \delta` if

    .. math::
        n \ge \frac{\ln(1/\delta)}{I(\epsilon)}, \qquad
        I(\epsilon) = \sup_{0 \le \lambda \le \lambda_{\max}}
        \big(\lambda (\mu + \epsilon) - \psi(\lambda)\big).

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        delta: Failure probability :math:`\delta`, in (0, 1).
        log_mgf: JAX function from a scalar :math:`\lambda` to
            :math:`\psi(\lambda) = \ln \mathbb{E} e^{\lambda X}`, or to a convex upper bound with
            the same value and slope at 0. :math:`X` need not be centred. For different
            distributions, pass the average. For the lower tail, pass `lambda lam: log_mgf(-lam)`.
        max_lambda: Largest :math:`\lambda` at which `log_mgf` is valid, positive. Values of
            :math:`\lambda` where it is not finite are excluded automatically.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    Raises:
        InputError: If `log_mgf` is not scalar, or is not 0 and differentiable at 0.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.
    """
    return whole_size(-xp.log(delta) / _optimum(_rate, log_mgf, epsilon, max_lambda))


def _optimum(
    solve: Callable[..., jax.Array], log_mgf: LogMgf, target: Numbers, max_lambda: Numbers
) -> Numbers:
    """Validates `log_mgf`, then applies `solve` (`_rate` or `_radius`) to each target."""
    at_zero = jnp.asarray(log_mgf(jnp.zeros(())))
    if at_zero.shape:
        raise InputError(f"log_mgf must give a scalar, not shape {at_zero.shape}: use jax.vmap")
    left, right = (jax.grad(log_mgf)(lam) for lam in (-1e-30, 1e-30))
    usable = (abs(at_zero) < 1e-5) & ~(abs(right - left) > 1e-6 * (1 + abs(right)))
    require(usable, "log_mgf must be 0 at 0 and differentiable there, as ln E exp(λX) does")
    result = _elementwise(solve, _AsTraced.of(log_mgf), target, max_lambda)
    result = jnp.where(usable, result, jnp.nan)
    return result if is_traced(result) else np.asarray(result, np.float64)


@jit("solve", "log_mgf")
def _elementwise(
    solve: Callable[..., jax.Array], log_mgf: _AsTraced, target: jax.Array, max_lambda: jax.Array
) -> jax.Array:
    return jnp.vectorize(functools.partial(solve, log_mgf.function))(target, max_lambda)


def _rate(log_mgf: LogMgf, epsilon: jax.Array, max_lambda: jax.Array) -> jax.Array:
    """The rate function I(ε): the Legendre transform of the centred log MGF."""
    lam = _last_before(lambda lam, value, slope: slope >= epsilon, log_mgf, max_lambda)
    return jnp.maximum(lam * epsilon - _centred(log_mgf, lam)[0], 0)


def _radius(log_mgf: LogMgf, rate: jax.Array, max_lambda: jax.Array) -> jax.Array:
    """The inverse of the rate function: the ε with I(ε) = `rate`."""
    lam = _last_before(lambda lam, value, slope: lam * slope - value >= rate, log_mgf, max_lambda)
    # For a bounded variable the radius tends to its largest deviation, and must not round below.
    return (_centred(log_mgf, lam)[0] + rate) / lam * (1 + 4 * jnp.finfo(lam.dtype).eps)


def _last_before(
    optimal: Callable[..., jax.Array], log_mgf: LogMgf, max_lambda: jax.Array
) -> jax.Array:
    """Bisects for the largest λ below the optimum at which the log MGF is finite.

    Every such λ gives a valid bound, so an inexact optimum only loosens it.
    """

    def reached(lam: jax.Array) -> jax.Array:
        value, slope = _centred(log_mgf, lam)
        exists = jnp.isfinite(value) & jnp.isfinite(slope) & (slope >= 0)
        return ~exists | optimal(lam, value, slope)

    return bisect(reached, jnp.zeros_like(max_lambda), max_lambda)[0]


def _centred(log_mgf: LogMgf, lam: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The centred log MGF ψ(λ) - λψ'(0), and its derivative.

    At large n the optimal λ is so small that this difference cancels catastrophically.
    Gauss-Legendre quadrature of ψ'' does not, and is used wherever the two agree to within rounding
    error.
    """
    rounding = 4 * jnp.finfo(lam.dtype).eps
    mean = jax.grad(log_mgf)(jnp.zeros_like(lam))
    value, slope = jax.value_and_grad(log_mgf)(lam)
    nodes, weights = _NODES.astype(lam.dtype), _WEIGHTS.astype(lam.dtype)
    curvature = weights * jax.vmap(jax.grad(jax.grad(log_mgf)))(lam * nodes)
    integral = lam * (lam * jnp.sum(curvature * (1 - nodes)))
    difference = value - lam * mean
    agrees = abs(integral - difference) < rounding * (1 + abs(value))
    # Round the slope up, so that it can reach a bounded variable's largest possible deviation.
    slope = slope - mean + 8 * rounding * (abs(slope) + abs(mean))
    return jnp.where(agrees, integral, difference), jnp.where(agrees, lam * curvature.sum(), slope)
