"""The slack in Jensen's and the Cauchy-Schwarz inequalities on a sample."""

from collections.abc import Callable

from uc_jax._checks import InputError
from uc_jax._jax import separate_sums
from uc_jax.theory._arrays import FINITE, Numbers, broadcast, checked, xp


@separate_sums()
def jensen_gap(function: Callable[[Numbers], Numbers], samples: Numbers) -> Numbers:
    r"""The slack in Jensen's inequality on a sample.

    .. math::
        \frac{1}{n} \sum_i f(x_i) - f\Big(\frac{1}{n} \sum_i x_i\Big).

    Args:
        function: Elementwise function :math:`f`.
        samples: The :math:`x_i`, finite, of shape `(..., n)` with :math:`n \ge 1`.

    Returns:
        The gap, of shape `(...)`. It is at least 0 if :math:`f` is convex.

    Examples:
        >>> float(jensen_gap(lambda x: x**2, [1.0, 3.0]))
        1.0
    """
    samples = _sample("samples", samples)
    return function(samples).mean(axis=-1) - function(samples.mean(axis=-1))


@separate_sums()
def cauchy_schwarz_gap(x: Numbers, y: Numbers) -> Numbers:
    r"""The slack in the Cauchy-Schwarz inequality on two paired samples.

    .. math::
        \frac{\|x\|_2 \|y\|_2 - |\langle x, y \rangle|}{n}.

    Args:
        x: First sample, finite, of shape `(..., n)` with :math:`n \ge 1`.
        y: Second sample, which broadcasts with `x`.

    Returns:
        The gap, of shape `(...)`. It is at least 0, and 0 for proportional samples.

    Examples:
        >>> float(cauchy_schwarz_gap([1.0, 1.0], [2.0, -2.0]))
        2.0
    """
    x, y = broadcast({"x": _sample("x", x), "y": _sample("y", y)}).values()
    sizes = xp.sqrt((x**2).mean(axis=-1)) * xp.sqrt((y**2).mean(axis=-1))
    return xp.maximum(sizes - abs((x * y).mean(axis=-1)), 0.0)


def _sample(name: str, values: Numbers) -> Numbers:
    sample = xp.atleast_1d(checked(name, values, FINITE))
    if not sample.shape[-1]:
        raise InputError(f"{name} is empty")
    return sample
