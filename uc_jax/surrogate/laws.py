"""Exact moments, quantiles and error rates of the surrogate model, on the host in float64."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from uc_jax._tracing import host_only
from uc_jax.surrogate.chi_square import expectation
from uc_jax.surrogate.gap import reflected_points, survival_probability
from uc_jax.surrogate.setting import Setting, papers_law


class Laws(NamedTuple):
    r"""Exact statistics of the fields of `Trials`, in the symbols of `Setting`.

    Attributes:
        cross_term_rms: Root mean square of `cross_term`, :math:`k_2^2 \sqrt{(m - 1) / D}`.
        max_cross_term_limit: A value that `max_cross_term` exceeds with probability at most
            :math:`\delta`, by a union bound over the exact distribution of the :math:`m` cross
            terms.
        test_term_rms: Root mean square of `test_term`, :math:`k_2^2 \sqrt{m / D}`.
        negated_margin: Expectation of the mean margin on the negated sample, :math:`k_1^2 - k_2^2`.
        negated_margin_std: Standard deviation of that mean margin, :math:`k_2^2 \sqrt{2 / D}`.
        negated_margin_low: Its 2.5 percent quantile.
        negated_margin_high: Its 97.5 percent quantile.
        train_error: Expected error on the training sample.
        test_error: Expected error on a fresh point.
        negated_error: Expected error on the negated sample.
        reflected_error: Expected error on the reflected sample.
    """

    cross_term_rms: float
    max_cross_term_limit: float
    test_term_rms: float
    negated_margin: float
    negated_margin_std: float
    negated_margin_low: float
    negated_margin_high: float
    train_error: float
    test_error: float
    negated_error: float
    reflected_error: float


@host_only()
def exact_laws(setting: Setting, delta: float = 0.05) -> Laws:
    r"""Computes the exact statistics of what `simulate` measures for the paper's law and learner.

    For independent :math:`V \sim \chi^2_D` and :math:`Z \sim N(0, 1)`, the fields of `Trials` are
    distributed as

    .. math::
        \text{cross term} &= (k_2^2 / D) \sqrt{(m - 1) V} \, Z, \\
        \text{test term} &= (k_2^2 / D) \sqrt{m V} \, Z, \\
        \text{negated margin} &= k_1^2 - k_2^2 V / D, \\
        \text{test error} &= \Phi(-\lambda / \sqrt{V}),

    where :math:`\Phi` is the standard normal CDF and :math:`\lambda` is `setting.threshold`.
    Expectations over :math:`V` are taken by quadrature in float64. These distributions were derived
    for this library and are tested against simulation.

    Args:
        setting: Parameters of the model. `Setting` defines the symbols.
        delta: Failure probability :math:`\delta` in (0, 0.5), for `max_cross_term_limit` and for
            the choice of the reflected sample. See `reflected_points`.

    Returns:
        A `Laws` of Python floats.

    Raises:
        InputError: If the setting's law is not the paper's.

    Examples:
        >>> setting = Setting(m=100, noise_dim=1000, k1=2, k2_squared=32)
        >>> print(f"{exact_laws(setting).test_error:.9f}")
        0.346212627
    """
    setting = papers_law(setting, "exact_laws")
    m, dim, signal, noise = setting.m, setting.noise_dim, setting.k1**2, setting.k2_squared
    points = reflected_points(setting, delta)
    test_error = expectation(lambda v: special.ndtr(-setting.threshold / np.sqrt(v)), dim)
    cross_term_rms = noise * math.sqrt((m - 1) / dim)
    # The m - j points that the reflection does not target err as often as fresh points.
    chosen_errors = points * (1 - survival_probability(setting, points))
    return Laws(
        cross_term_rms=cross_term_rms,
        max_cross_term_limit=cross_term_rms * _product_quantile(dim, delta / (2 * m)),
        test_term_rms=noise * math.sqrt(m / dim),
        negated_margin=signal - noise,
        negated_margin_std=noise * math.sqrt(2 / dim),
        negated_margin_low=signal - noise * float(special.chdtri(dim, 0.025)) / dim,
        negated_margin_high=signal - noise * float(special.chdtri(dim, 0.975)) / dim,
        train_error=_own_sample_error(setting, noise_sign=1),
        test_error=test_error,
        negated_error=_own_sample_error(setting, noise_sign=-1),
        reflected_error=(chosen_errors + (m - points) * test_error) / m,
    )


def _own_sample_error(setting: Setting, noise_sign: int) -> float:
    """The expected error on the training sample, or with `noise_sign` = -1 on the negated one.

    It is P(k1² ± (k2²/D)·(V + sqrt((m-1)·V)·Z) <= 0), with V ~ χ²_D and Z ~ N(0, 1).
    """
    m, dim = setting.m, setting.noise_dim
    signal = setting.threshold * math.sqrt(m)
    if m == 1:
        return float(special.chdtrc(dim, signal)) if noise_sign < 0 else 0.0
    return expectation(
        lambda v: special.ndtr(-(signal + noise_sign * v) / np.sqrt((m - 1) * v)), dim
    )


def _product_quantile(dim: int, tail: float) -> float:
    """The t with P(sqrt(V/D)·Z > t) = tail."""

    def excess(t: float) -> float:
        return expectation(lambda v: special.ndtr(-t * np.sqrt(dim / v)), dim) - tail

    return float(optimize.brentq(excess, 0, 1000))
