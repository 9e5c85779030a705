"""Tail bounds that use the variance of independent, bounded variables."""

import math

from uc_jax.theory._arrays import (
    NONNEGATIVE,
    Domain,
    Numbers,
    capped,
    formula,
    require,
    whole_size,
    xp,
)
from uc_jax.theory.hoeffding import log_sides

_TWO_OR_MORE = Domain("at least 2 and finite", lambda x: (x >= 2) & (x < math.inf))


@formula(epsilon=NONNEGATIVE, variance=NONNEGATIVE)
def bernstein_tail(
    n: Numbers, epsilon: Numbers, *, variance: Numbers, width: Numbers = 1.0, two_sided: bool = True
) -> Numbers:
    r"""Bernstein's inequality for the mean of bounded variables with known variance.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`,

    .. math::
        P(|\bar X - \mu| \ge \epsilon)
        \le 2 \exp\left(-\frac{n \epsilon^2}{2 \sigma^2 + 2 b \epsilon / 3}\right).

    Args:
        n: Sample size, at least 1.
        epsilon: Deviation :math:`\epsilon`, at least 0.
        variance: True variance :math:`\sigma^2`, averaged over the variables, or an upper bound on
            it. At least 0.
        width: Bound :math:`b` on the distance of each variable from its expectation, positive.
        two_sided: If False, bounds the deviation in one direction only, and drops the leading 2.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.
    """
    return capped(xp.exp(log_sides(two_sided) - n * _rate(epsilon, variance, width)))


@formula(variance=NONNEGATIVE)
def bernstein_radius(
    n: Numbers, delta: Numbers, *, variance: Numbers, width: Numbers = 1.0, two_sided: bool = True
) -> Numbers:
    r"""Bernstein's confidence radius for the mean of bounded variables with known variance.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`, with probability at least :math:`1 - \delta`,

    .. math::
        |\bar X - \mu| \le \frac{b t}{3} + \sqrt{\frac{b^2 t^2}{9} + 2 \sigma^2 t},
        \qquad t = \frac{\ln(2/\delta)}{n}.

    Args:
        n: Sample size, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        variance: True variance :math:`\sigma^2`, averaged over the variables, or an upper bound on
            it. At least 0.
        width: Bound :math:`b` on the distance of each variable from its expectation, positive.
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The radius, in the broadcast shape of the arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.

    Examples:
        >>> print(f"{bernstein_radius(1000, 0.05, variance=0.01):.5f}")
        0.00991
    """
    rate = (log_sides(two_sided) - xp.log(delta)) / n
    linear = width * rate / 3
    return linear + xp.sqrt(linear**2 + 2 * variance * rate)


@formula(variance=NONNEGATIVE)
def bernstein_sample_size(
    epsilon: Numbers,
    delta: Numbers,
    *,
    variance: Numbers,
    width: Numbers = 1.0,
    two_sided: bool = True,
) -> Numbers:
    r"""The sample size that Bernstein's inequality needs to estimate a mean.

    For the mean :math:`\bar X` of :math:`n` independent variables, with
    :math:`\mu = \mathbb{E} \bar X`, :math:`|\bar X - \mu| \le \epsilon` holds with probability at
    least :math:`1 - \delta` if

    .. math::
        n \ge \frac{2 \sigma^2 + 2 b \epsilon / 3}{\epsilon^2} \ln(2/\delta).

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        delta: Failure probability :math:`\delta`, in (0, 1).
        variance: True variance :math:`\sigma^2`, averaged over the variables, or an upper bound on
            it. At least 0.
        width: Bound :math:`b` on the distance of each variable from its expectation, positive.
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.
    """
    return whole_size((log_sides(two_sided) - xp.log(delta)) / _rate(epsilon, variance, width))


@formula(n=_TWO_OR_MORE, sample_variance=NONNEGATIVE)
def empirical_bernstein_radius(
    n: Numbers,
    delta: Numbers,
    *,
    sample_variance: Numbers,
    width: Numbers = 1.0,
    two_sided: bool = True,
) -> Numbers:
    r"""The empirical Bernstein confidence radius, which uses the sample variance.

    For the mean :math:`\bar X` of :math:`n` i.i.d. variables with expectation :math:`\mu`, with
    probability at least :math:`1 - \delta`,

    .. math::
        |\bar X - \mu| \le \sqrt{\frac{2 V \ln(4/\delta)}{n}} + \frac{7 w \ln(4/\delta)}{3 (n - 1)}.

    The radius depends on the sample, so it has no matching tail or sample size.

    Args:
        n: Sample size, at least 2.
        delta: Failure probability :math:`\delta`, in (0, 1).
        sample_variance: Unbiased sample variance :math:`V` (`ddof=1`), from 0 to :math:`w^2/2`.
        width: Length :math:`w` of one interval that contains all the variables, positive.
        two_sided: If False, bounds the deviation in one direction only, and :math:`4/\delta`
            becomes :math:`2/\delta`.

    Returns:
        The radius, in the broadcast shape of the arguments.

    Raises:
        InputError: If `sample_variance` is impossible for values in an interval of that length.

    References:
        Maurer and Pontil, *Empirical Bernstein Bounds and Sample Variance Penalization*, 2009,
        Theorem 4. https://arxiv.org/abs/0907.3740
    """
    possible = sample_variance <= width**2 * 0.50001
    require(possible, "sample_variance is too large: it cannot exceed width²/2")
    log = math.log(2) + xp.where(possible, 0.0, math.nan) + log_sides(two_sided) - xp.log(delta)
    return xp.sqrt(sample_variance) * xp.sqrt(2 * log / n) + 7 * width * log / (3 * (n - 1))


def _rate(epsilon: Numbers, variance: Numbers, width: Numbers) -> Numbers:
    return epsilon * (epsilon / (2 * variance + 2 * width * epsilon / 3))
