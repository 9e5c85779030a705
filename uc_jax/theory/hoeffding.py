"""Hoeffding's inequality, its Bernoulli case, and McDiarmid's inequality.

All need independent variables, which need not be identically distributed.
"""

import math

from uc_jax._checks import InputError, refuse_tracer
from uc_jax.theory._arrays import (
    FINITE,
    NONNEGATIVE,
    POSITIVE,
    Numbers,
    capped,
    formula,
    whole_size,
    xp,
)


def log_sides(two_sided: bool) -> float:
    """The log of the number of tails bounded: ln 2 if `two_sided`, else 0."""
    refuse_tracer("two_sided", two_sided)
    if two_sided not in (True, False):
        raise InputError(f"two_sided must be True or False, not {two_sided!r}")
    return math.log(2) if two_sided else 0.0


def union_tail(n: Numbers, epsilon: Numbers, log_events: Numbers) -> Numbers:
    """Hoeffding's one-sided tail on [0, 1], with a union bound over exp(`log_events`) events."""
    # Capping the exponent keeps an overflow out of the derivative.
    return capped(xp.exp(xp.minimum(log_events - 2 * n * epsilon**2, 1.0)))


def union_radius(n: Numbers, delta: Numbers, log_events: Numbers) -> Numbers:
    """The ε at which `union_tail` equals δ."""
    return xp.sqrt((log_events - xp.log(delta)) / (2 * n))


def union_sample_size(epsilon: Numbers, delta: Numbers, log_events: Numbers) -> Numbers:
    """The least n at which `union_tail` is at most δ."""
    return whole_size((log_events - xp.log(delta)) / (2 * epsilon**2))


@formula(lam=FINITE)
def hoeffding_log_mgf(lam: Numbers, *, width: Numbers = 1.0) -> Numbers:
    r"""Hoeffding's lemma: a bound on the log moment-generating function of a bounded variable.

    For :math:`X` in an interval of length :math:`w`,

    .. math::
        \ln \mathbb{E} e^{\lambda (X - \mathbb{E} X)} \le \lambda^2 w^2 / 8.

    Args:
        lam: The argument :math:`\lambda`, finite.
        width: Length :math:`w` of the interval, positive.

    Returns:
        The bound, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963.
    """
    return (lam * width) ** 2 / 8


@formula(epsilon=NONNEGATIVE)
def hoeffding_tail(
    n: Numbers, epsilon: Numbers, *, width: Numbers = 1.0, two_sided: bool = True
) -> Numbers:
    r"""Hoeffding's inequality for the mean of bounded variables.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`,

    .. math::
        P(|\bar X - \mu| \ge \epsilon) \le 2 \exp(-2 n \epsilon^2 / w^2).

    Args:
        n: Sample size, at least 1.
        epsilon: Deviation :math:`\epsilon`, at least 0.
        width: Length :math:`w` of an interval that contains each variable, positive. If the lengths
            differ, pass their root mean square.
        two_sided: If False, bounds the deviation in one direction only, and drops the leading 2.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963.
    """
    return union_tail(n, epsilon / width, log_sides(two_sided))


@formula()
def hoeffding_radius(
    n: Numbers, delta: Numbers, *, width: Numbers = 1.0, two_sided: bool = True
) -> Numbers:
    r"""Hoeffding's confidence radius for the mean of bounded variables.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`, with probability at least :math:`1 - \delta`,

    .. math::
        |\bar X - \mu| \le w \sqrt{\frac{\ln(2/\delta)}{2n}}.

    This is the generalization bound of a single hypothesis, fixed before the sample is seen.

    Args:
        n: Sample size, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        width: Length :math:`w` of an interval that contains each variable, positive. If the lengths
            differ, pass their root mean square.
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The radius, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963.

    Examples:
        >>> print(f"{hoeffding_radius(1000, 0.05):.5f}")
        0.04295
    """
    return width * union_radius(n, delta, log_sides(two_sided))


@formula()
def hoeffding_sample_size(
    epsilon: Numbers, delta: Numbers, *, width: Numbers = 1.0, two_sided: bool = True
) -> Numbers:
    r"""The sample size that Hoeffding's inequality needs to estimate a mean.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`, :math:`|\bar X - \mu| \le \epsilon` holds with probability at
    least :math:`1 - \delta` if

    .. math::
        n \ge \frac{w^2 \ln(2/\delta)}{2 \epsilon^2}.

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        delta: Failure probability :math:`\delta`, in (0, 1).
        width: Length :math:`w` of an interval that contains each variable, positive. If the lengths
            differ, pass their root mean square.
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963.

    Examples:
        >>> int(hoeffding_sample_size(0.01, 0.05))
        18445
    """
    return union_sample_size(epsilon / width, delta, log_sides(two_sided))


def bernoulli_tail(n: Numbers, epsilon: Numbers, *, two_sided: bool = True) -> Numbers:
    r"""Hoeffding's inequality for Bernoulli trials.

    For the frequency :math:`\hat p` of successes in :math:`n` independent Bernoulli trials with
    success probability :math:`p`,

    .. math::
        P(|\hat p - p| \ge \epsilon) \le 2 \exp(-2 n \epsilon^2).

    Args:
        n: Sample size, at least 1.
        epsilon: Deviation :math:`\epsilon`, at least 0.
        two_sided: If False, bounds the deviation in one direction only, and drops the leading 2.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963.
    """
    return hoeffding_tail(n, epsilon, two_sided=two_sided)


def bernoulli_radius(n: Numbers, delta: Numbers, *, two_sided: bool = True) -> Numbers:
    r"""Hoeffding's confidence radius for a success probability.

    For the frequency :math:`\hat p` of successes in :math:`n` independent Bernoulli trials with
    success probability :math:`p`, with probability at least :math:`1 - \delta`,

    .. math::
        |\hat p - p| \le \sqrt{\frac{\ln(2/\delta)}{2n}}.

    Args:
        n: Sample size, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The radius, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963.
    """
    return hoeffding_radius(n, delta, two_sided=two_sided)


def bernoulli_sample_size(epsilon: Numbers, delta: Numbers, *, two_sided: bool = True) -> Numbers:
    r"""The number of trials that Hoeffding's inequality needs to estimate a success probability.

    For the frequency :math:`\hat p` of successes in :math:`n` independent Bernoulli trials with
    success probability :math:`p`, :math:`|\hat p - p| \le \epsilon` holds with probability at least
    :math:`1 - \delta` if

    .. math::
        n \ge \frac{\ln(2/\delta)}{2 \epsilon^2}.

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        delta: Failure probability :math:`\delta`, in (0, 1).
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Hoeffding, *Probability Inequalities for Sums of Bounded Random Variables*, 1963.
    """
    return hoeffding_sample_size(epsilon, delta, two_sided=two_sided)


@formula(epsilon=NONNEGATIVE, sensitivity=POSITIVE)
def mcdiarmid_tail(
    n: Numbers, epsilon: Numbers, *, sensitivity: Numbers = 1.0, two_sided: bool = True
) -> Numbers:
    r"""McDiarmid's bounded differences inequality.

    Let :math:`f` be a function of :math:`n` independent variables, each of which can change it by
    at most :math:`c/n`. Then

    .. math::
        P(|f - \mathbb{E} f| \ge \epsilon) \le 2 \exp(-2 n \epsilon^2 / c^2).

    Args:
        n: Sample size, at least 1.
        epsilon: Deviation :math:`\epsilon`, at least 0.
        sensitivity: The constant :math:`c`, positive. If variable :math:`i` changes :math:`f` by at
            most :math:`c_i`, pass :math:`\sqrt{n \sum_i c_i^2}`.
        two_sided: If False, bounds the deviation in one direction only, and drops the leading 2.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    References:
        McDiarmid, *On the Method of Bounded Differences*, 1989.
    """
    return union_tail(n, epsilon / sensitivity, log_sides(two_sided))


@formula(sensitivity=POSITIVE)
def mcdiarmid_radius(
    n: Numbers, delta: Numbers, *, sensitivity: Numbers = 1.0, two_sided: bool = True
) -> Numbers:
    r"""McDiarmid's confidence radius for a function with bounded differences.

    Let :math:`f` be a function of :math:`n` independent variables, each of which can change it by
    at most :math:`c/n`. Then with probability at least :math:`1 - \delta`,

    .. math::
        |f - \mathbb{E} f| \le c \sqrt{\frac{\ln(2/\delta)}{2n}}.

    Args:
        n: Sample size, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        sensitivity: The constant :math:`c`, positive. If variable :math:`i` changes :math:`f` by at
            most :math:`c_i`, pass :math:`\sqrt{n \sum_i c_i^2}`.
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The radius, in the broadcast shape of the arguments.

    References:
        McDiarmid, *On the Method of Bounded Differences*, 1989.
    """
    return sensitivity * union_radius(n, delta, log_sides(two_sided))


@formula(sensitivity=POSITIVE)
def mcdiarmid_sample_size(
    epsilon: Numbers, delta: Numbers, *, sensitivity: Numbers = 1.0, two_sided: bool = True
) -> Numbers:
    r"""The sample size that McDiarmid's inequality needs for a function to concentrate.

    Let :math:`f` be a function of :math:`n` independent variables, each of which can change it by
    at most :math:`c/n`. Then :math:`|f - \mathbb{E} f| \le \epsilon` holds with probability at
    least :math:`1 - \delta` if

    .. math::
        n \ge \frac{c^2 \ln(2/\delta)}{2 \epsilon^2}.

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        delta: Failure probability :math:`\delta`, in (0, 1).
        sensitivity: The constant :math:`c`, positive.
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        McDiarmid, *On the Method of Bounded Differences*, 1989.
    """
    return union_sample_size(epsilon / sensitivity, delta, log_sides(two_sided))
