"""Tail bounds from one moment: Markov's and Chebyshev's."""

from collections.abc import Callable

from uc_jax.theory._arrays import (
    FINITE,
    NONNEGATIVE,
    Numbers,
    capped,
    formula,
    require,
    whole_size,
    xp,
)
from uc_jax.theory._roots import root


@formula(epsilon=NONNEGATIVE, mean=NONNEGATIVE)
def markov_tail(epsilon: Numbers, *, mean: Numbers) -> Numbers:
    r"""Markov's inequality for a nonnegative variable.

    .. math::
        P(X \ge \epsilon) \le \mathbb{E} X / \epsilon.

    Averaging does not improve the bound, so it takes no sample size.

    Args:
        epsilon: Threshold :math:`\epsilon`, at least 0.
        mean: Expectation of :math:`X`, at least 0.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.

    Examples:
        >>> float(markov_tail(4, mean=1))
        0.25
    """
    return capped(mean / abs(epsilon))


@formula(mean=NONNEGATIVE)
def markov_radius(delta: Numbers, *, mean: Numbers) -> Numbers:
    r"""An upper confidence limit for a nonnegative variable, from Markov's inequality.

    With probability at least :math:`1 - \delta`,

    .. math::
        X \le \mathbb{E} X / \delta.

    Args:
        delta: Failure probability :math:`\delta`, in (0, 1).
        mean: Expectation of :math:`X`, at least 0.

    Returns:
        The limit on :math:`X`, in the broadcast shape of the arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.
    """
    return mean / delta


@formula(epsilon=NONNEGATIVE, variance=NONNEGATIVE)
def chebyshev_tail(n: Numbers, epsilon: Numbers, *, variance: Numbers) -> Numbers:
    r"""Chebyshev's inequality for the mean of variables with finite variance.

    For the mean :math:`\bar X` of :math:`n` uncorrelated variables, with
    :math:`\mu = \mathbb{E} \bar X`,

    .. math::
        P(|\bar X - \mu| \ge \epsilon) \le \frac{\sigma^2}{n \epsilon^2}.

    Args:
        n: Sample size, at least 1.
        epsilon: Deviation :math:`\epsilon`, at least 0.
        variance: Variance :math:`\sigma^2` of each variable, at least 0.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.
    """
    return capped(variance / (n * epsilon) / epsilon)


@formula(variance=NONNEGATIVE)
def chebyshev_radius(n: Numbers, delta: Numbers, *, variance: Numbers) -> Numbers:
    r"""Chebyshev's confidence radius for the mean of variables with finite variance.

    For the mean :math:`\bar X` of :math:`n` uncorrelated variables, with
    :math:`\mu = \mathbb{E} \bar X`, with probability at least :math:`1 - \delta`,

    .. math::
        |\bar X - \mu| \le \sqrt{\frac{\sigma^2}{n \delta}}.

    Args:
        n: Sample size, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).
        variance: Variance :math:`\sigma^2` of each variable, at least 0.

    Returns:
        The radius, in the broadcast shape of the arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.
    """
    return xp.sqrt(variance / n) / xp.sqrt(delta)


@formula(variance=NONNEGATIVE)
def chebyshev_sample_size(epsilon: Numbers, delta: Numbers, *, variance: Numbers) -> Numbers:
    r"""The sample size that Chebyshev's inequality needs to estimate a mean.

    For the mean :math:`\bar X` of :math:`n` uncorrelated variables, with
    :math:`\mu = \mathbb{E} \bar X`, :math:`|\bar X - \mu| \le \epsilon` holds with probability at
    least :math:`1 - \delta` if

    .. math::
        n \ge \frac{\sigma^2}{\delta \epsilon^2}.

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        delta: Failure probability :math:`\delta`, in (0, 1).
        variance: Variance :math:`\sigma^2` of each variable, at least 0.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.

    Examples:
        >>> int(chebyshev_sample_size(0.1, 0.25, variance=1))
        400
    """
    return whole_size(variance / epsilon / epsilon / delta)


@formula(epsilon=FINITE, moment=NONNEGATIVE)
def chebyshev_lemma_tail(
    epsilon: Numbers, *, phi: Callable[[Numbers], Numbers], moment: Numbers
) -> Numbers:
    r"""Chebyshev's lemma: Markov's inequality applied to a monotone function of a variable.

    .. math::
        P(X \ge \epsilon) \le \mathbb{E} \varphi(X) / \varphi(\epsilon).

    Args:
        epsilon: Threshold :math:`\epsilon`, finite and of either sign.
        phi: The function :math:`\varphi`, elementwise, nonnegative and nondecreasing.
        moment: :math:`\mathbb{E} \varphi(X)`, at least 0.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    Raises:
        InputError: If `phi(epsilon)` is negative.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.

    Examples:
        >>> float(chebyshev_lemma_tail(2, phi=lambda x: x**4, moment=3))
        0.1875
    """
    height = phi(epsilon)
    require(height >= 0, "phi must be at least 0")
    return xp.where(height >= 0, capped(moment / abs(height)), float("nan"))


@formula(moment=NONNEGATIVE)
def chebyshev_lemma_radius(
    delta: Numbers, *, phi: Callable[[Numbers], Numbers], moment: Numbers
) -> Numbers:
    r"""An upper confidence limit for a variable, from Markov's inequality on a function of it.

    With probability at least :math:`1 - \delta`,

    .. math::
        X \le \inf \{\epsilon \ge 0 : \varphi(\epsilon) \ge \mathbb{E} \varphi(X) / \delta\}.

    Args:
        delta: Failure probability :math:`\delta`, in (0, 1).
        phi: The function :math:`\varphi`, elementwise, nonnegative and nondecreasing.
        moment: :math:`\mathbb{E} \varphi(X)`, at least 0.

    Returns:
        The limit on :math:`X`, or infinity if there is none, in the broadcast shape of the
        arguments.

    References:
        Boucheron, Lugosi and Massart, *Concentration Inequalities*, 2013.
    """
    return root(lambda epsilon: moment / delta - phi(epsilon))
