"""The multiplicative Chernoff bounds, in which the deviation is relative to the mean."""

from uc_jax.theory._arrays import (
    NONNEGATIVE,
    POSITIVE_PROBABILITY,
    Numbers,
    formula,
    whole_size,
    xp,
)
from uc_jax.theory._roots import root
from uc_jax.theory.kl import deviance


@formula(epsilon=NONNEGATIVE, mean=POSITIVE_PROBABILITY)
def chernoff_upper_tail(n: Numbers, epsilon: Numbers, *, mean: Numbers) -> Numbers:
    r"""The multiplicative Chernoff bound on the upper tail.

    Let :math:`\bar X` be the mean of :math:`n` independent variables in [0, 1], with expectation
    :math:`p`. Then

    .. math::
        P(\bar X \ge (1 + \epsilon) p)
        \le \left(\frac{e^\epsilon}{(1 + \epsilon)^{1 + \epsilon}}\right)^{n p}.

    Args:
        n: Sample size, at least 1.
        epsilon: Relative deviation :math:`\epsilon`, at least 0.
        mean: Expectation :math:`p` of the sample mean, in (0, 1].

    Returns:
        The probability bound, in the broadcast shape of the arguments.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.

    Examples:
        >>> print(f"{chernoff_upper_tail(1000, 1.0, mean=0.01):.4f}")
        0.0210
    """
    return xp.exp(-n * mean * _rate(epsilon))


@formula(mean=POSITIVE_PROBABILITY)
def chernoff_upper_radius(n: Numbers, delta: Numbers, *, mean: Numbers) -> Numbers:
    r"""The relative radius above the mean, from the multiplicative Chernoff bound.

    Let :math:`\bar X` be the mean of :math:`n` independent variables in [0, 1], with expectation
    :math:`p`. Then :math:`\bar X \le (1 + \epsilon) p` holds with probability at least
    :math:`1 - \delta`, where :math:`\epsilon \ge 0` solves

    .. math::
        (1 + \epsilon) \ln(1 + \epsilon) - \epsilon = \frac{\ln(1/\delta)}{n p}.

    Args:
        n: Sample size, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        mean: Expectation :math:`p` of the sample mean, in (0, 1].

    Returns:
        The relative radius :math:`\epsilon`, in the broadcast shape of the arguments.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.
    """
    return root(lambda epsilon: -xp.log(delta) / (n * mean) - _rate(epsilon))


@formula(mean=POSITIVE_PROBABILITY)
def chernoff_upper_sample_size(epsilon: Numbers, delta: Numbers, *, mean: Numbers) -> Numbers:
    r"""The sample size that the multiplicative Chernoff bound needs for the upper tail.

    Let :math:`\bar X` be the mean of :math:`n` independent variables in [0, 1], with expectation
    :math:`p`. Then :math:`\bar X \le (1 + \epsilon) p` holds with probability at least
    :math:`1 - \delta` if

    .. math::
        n \ge \frac{\ln(1/\delta)}{p \, ((1 + \epsilon) \ln(1 + \epsilon) - \epsilon)}.

    Args:
        epsilon: Relative deviation :math:`\epsilon`, positive.
        delta: Failure probability :math:`\delta`, in (0, 1).
        mean: Expectation :math:`p` of the sample mean, in (0, 1].

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.
    """
    return whole_size(-xp.log(delta) / (mean * _rate(epsilon)))


@formula(epsilon=NONNEGATIVE, mean=POSITIVE_PROBABILITY)
def chernoff_lower_tail(n: Numbers, epsilon: Numbers, *, mean: Numbers) -> Numbers:
    r"""The multiplicative Chernoff bound on the lower tail.

    Let :math:`\bar X` be the mean of :math:`n` independent variables in [0, 1], with expectation
    :math:`p`. Then

    .. math::
        P(\bar X \le (1 - \epsilon) p)
        \le \left(\frac{e^{-\epsilon}}{(1 - \epsilon)^{1 - \epsilon}}\right)^{n p}.

    Args:
        n: Sample size, at least 1.
        epsilon: Relative deviation :math:`\epsilon`, at least 0. Above 1, the result is 0.
        mean: Expectation :math:`p` of the sample mean, in (0, 1].

    Returns:
        The probability bound, in the broadcast shape of the arguments.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.
    """
    return xp.where(epsilon > 1, 0.0, xp.exp(-n * mean * _rate(-epsilon)))


@formula(mean=POSITIVE_PROBABILITY)
def chernoff_lower_radius(n: Numbers, delta: Numbers, *, mean: Numbers) -> Numbers:
    r"""The relative radius below the mean, from the multiplicative Chernoff bound.

    Let :math:`\bar X` be the mean of :math:`n` independent variables in [0, 1], with expectation
    :math:`p`. Then :math:`\bar X \ge (1 - \epsilon) p` holds with probability at least
    :math:`1 - \delta`, where :math:`\epsilon \in [0, 1]` solves

    .. math::
        (1 - \epsilon) \ln(1 - \epsilon) + \epsilon = \frac{\ln(1/\delta)}{n p}.

    If the right side exceeds 1 there is no solution, and the result is the trivial radius 1.

    Args:
        n: Sample size, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        mean: Expectation :math:`p` of the sample mean, in (0, 1].

    Returns:
        The relative radius :math:`\epsilon`, in the broadcast shape of the arguments.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.
    """
    return root(lambda epsilon: -xp.log(delta) / (n * mean) - _rate(-epsilon), high=1.0)


@formula(mean=POSITIVE_PROBABILITY)
def chernoff_lower_sample_size(epsilon: Numbers, delta: Numbers, *, mean: Numbers) -> Numbers:
    r"""The sample size that the multiplicative Chernoff bound needs for the lower tail.

    Let :math:`\bar X` be the mean of :math:`n` independent variables in [0, 1], with expectation
    :math:`p`. Then :math:`\bar X \ge (1 - \epsilon) p` holds with probability at least
    :math:`1 - \delta` if

    .. math::
        n \ge \frac{\ln(1/\delta)}{p \, ((1 - \epsilon) \ln(1 - \epsilon) + \epsilon)}.

    Args:
        epsilon: Relative deviation :math:`\epsilon`, positive. Above 1, the result is 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        mean: Expectation :math:`p` of the sample mean, in (0, 1].

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Chernoff, *A Measure of Asymptotic Efficiency for Tests of a Hypothesis Based on the Sum of
        Observations*, 1952.
    """
    return whole_size(xp.where(epsilon > 1, 1.0, -xp.log(delta) / (mean * _rate(-epsilon))))


def _rate(change: Numbers) -> Numbers:
    """(1 + c)·ln(1 + c) - c for c = `change`, without cancellation near 0."""
    return deviance(1 + change, 1.0, change)
