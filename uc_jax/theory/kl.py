"""The KL divergence between Bernoulli distributions, and its inverses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax.theory._arrays import PROBABILITY, Domain, Numbers, formula, in_jax, xp
from uc_jax.theory._roots import bisect

_BUDGET = Domain("at least 0", lambda x: x >= 0)
# The relative error of `_kl`, in machine epsilons. Inflating the budget by it keeps bounds valid.
_ROUNDINGS = 16


@formula(q=PROBABILITY, p=PROBABILITY)
def binary_kl(q: Numbers, p: Numbers) -> Numbers:
    r"""The KL divergence between two Bernoulli distributions, in nats.

    .. math::
        \mathrm{kl}(q \| p) = q \ln \frac{q}{p} + (1 - q) \ln \frac{1 - q}{1 - p}.

    It keeps its relative accuracy when :math:`p` is close to :math:`q`.

    Args:
        q: Mean of the first distribution, in [0, 1].
        p: Mean of the second distribution, in [0, 1].

    Returns:
        The divergence, which may be infinite, in the broadcast shape of the arguments.

    Examples:
        >>> print(f"{binary_kl(0.1, 0.5):.6f}")
        0.368064
    """
    return _kl(q, p)


@formula(q=PROBABILITY, budget=_BUDGET)
def kl_inverse(q: Numbers, budget: Numbers) -> Numbers:
    r"""The upper inverse of the binary KL divergence, as used in PAC-Bayes-kl bounds.

    .. math::
        \sup \{p \in [q, 1] : \mathrm{kl}(q \| p) \le c\},

    where :math:`\mathrm{kl}` is `binary_kl`. If :math:`q` is the mean of :math:`n` independent
    variables in [0, 1] and :math:`c = \ln(1/\delta) / n`, this bounds its expectation with
    probability at least :math:`1 - \delta`.

    Derivatives come from the implicit function theorem. At :math:`q = 0` and at :math:`c = 0`,
    where the true derivative is infinite, they are large but finite, so the bound can serve as a
    training objective.

    Args:
        q: Empirical mean, in [0, 1].
        budget: Bound :math:`c` on the divergence, in nats, at least 0. It may be infinite.

    Returns:
        The largest such :math:`p`, rounded up, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963, Theorem 1.

    Examples:
        >>> print(f"{kl_inverse(0.1, 0.05):.9f}")
        0.220078601
    """
    return _inverse(q, budget, upper=True)


@formula(q=PROBABILITY, budget=_BUDGET, lower_limit=True)
def kl_inverse_lower(q: Numbers, budget: Numbers) -> Numbers:
    r"""The lower inverse of the binary KL divergence.

    .. math::
        \inf \{p \in [0, q] : \mathrm{kl}(q \| p) \le c\},

    where :math:`\mathrm{kl}` is `binary_kl`. If :math:`q` is the mean of :math:`n` independent
    variables in [0, 1] and :math:`c = \ln(1/\delta) / n`, its expectation is at least this with
    probability at least :math:`1 - \delta`. It is differentiable in the same way as `kl_inverse`.

    Args:
        q: Empirical mean, in [0, 1].
        budget: Bound :math:`c` on the divergence, in nats, at least 0. It may be infinite.

    Returns:
        The smallest such :math:`p`, rounded down, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963, Theorem 1.
    """
    return _inverse(q, budget, upper=False)


def deviance(x: Numbers, mean: Numbers, difference: Numbers) -> Numbers:
    """Half the Poisson deviance, x·ln(x/mean) - (x - mean), without cancellation.

    The caller passes `difference` = x - mean, computed before either was rounded. Near x = mean the
    two terms cancel, so it sums the series of ln(x/mean) = 2·artanh(v), with v = (x - mean)/(x +
    mean).
    """
    total = x + mean
    v = difference / xp.where(total > 0, total, 1.0)
    series = 0.0
    for power in range(33, 1, -2):
        series = (series + 1 / power) * v**2
    ratio = xp.where(x > 0, x, 1.0) / xp.where(x > 0, mean, 1.0)
    return xp.where(abs(v) < 0.3, v * (difference + 2 * x * series), x * xp.log(ratio) - difference)


def _kl(q: Numbers, p: Numbers) -> Numbers:
    return deviance(q, p, q - p) + deviance(1 - q, 1 - p, p - q)


def _inverse(q: Numbers, budget: Numbers, *, upper: bool) -> Numbers:
    if in_jax(q, budget):
        return _differentiable(jnp.asarray(q), jnp.asarray(budget), upper)
    return _solve(q, budget, upper)


def _solve(q: Numbers, budget: Numbers, upper: bool) -> Numbers:
    precision = np.finfo(q.dtype)
    raised = budget * (1 + _ROUNDINGS * float(precision.eps))
    zero, one = xp.zeros_like(q), xp.ones_like(q)
    # One more ulp outward covers the rounding of q itself. Subnormal numbers count as 0.
    if upper:
        _, p = bisect(lambda p: _kl(q, p) > raised, q, one)
        p = xp.nextafter(p, one)
    else:
        p, _ = bisect(lambda p: _kl(q, p) <= raised, zero, q)
        p = xp.where(p > precision.tiny, xp.nextafter(p, zero), zero)
    return xp.where(budget == 0, q, p)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _differentiable(q: jax.Array, budget: jax.Array, upper: bool) -> jax.Array:
    return _solve(q, budget, upper)


@_differentiable.defjvp
def _slopes(
    upper: bool, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    q, given = primals
    budget = jnp.where(given > 0, given, 1e-30)
    p = _differentiable(q, budget, upper)
    inside = (p > 0) & (p < 1)
    # Near q, p - q loses digits to cancellation. kl is quadratic there, so rescaling restores them.
    gap = (p - q) * jnp.sqrt(budget / _kl(q, p))
    by_budget = jnp.where(inside, p * (1 - p) / gap, 0.0)
    log_odds = _log_ratio(p, q, gap) - _log_ratio(1 - p, 1 - q, -gap)
    by_q = jnp.where(given > 0, jnp.where(inside, by_budget * log_odds, 0.0), 1.0)
    return jnp.where(given > 0, p, q), by_q * tangents[0] + by_budget * tangents[1]


def _log_ratio(a: jax.Array, b: jax.Array, difference: jax.Array) -> jax.Array:
    b = jnp.clip(b, min=float(np.finfo(b.dtype).tiny))
    return jnp.where(abs(difference) < b / 2, jnp.log1p(difference / b), jnp.log(a / b))
