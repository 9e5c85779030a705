"""Bounds on the uniform-convergence gap of the surrogate model, proved in docs/surrogate.md."""

import bisect
import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from uc_jax import _checks
from uc_jax._tracing import host_only
from uc_jax.surrogate.chi_square import expectation, upper_ratio
from uc_jax.surrogate.setting import Setting, papers_law

# The largest feasible j need not give the best lower bound, so this many of the largest are tried.
_CANDIDATES = 8


class GapBounds(NamedTuple):
    """An interval that contains the uniform-convergence gap.

    Attributes:
        lower: Lower bound on the gap, in [0, 1].
        upper: Upper bound on the gap, in [0, 1].
    """

    lower: float
    upper: float


@host_only()
def gap_bounds(setting: Setting, delta: float = 0.05) -> GapBounds:
    r"""Bounds the tightest algorithm-dependent uniform convergence bound of the surrogate model.

    Let :math:`h_S` be the classifier trained on :math:`S`, :math:`L` its true error and
    :math:`\hat L_{S'}` its error on :math:`S'`. Over the sets :math:`\mathcal{S}` of samples with
    probability at least :math:`1 - \delta`, the gap is

    .. math::
        \inf_{\mathcal{S}} \sup_{S, S' \in \mathcal{S}} |L(h_S) - \hat L_{S'}(h_S)|.

    Write :math:`r = (k_2 / k_1)^4`, :math:`b(x) = 1 + 2 \sqrt{x / D} + 2x / D` and
    :math:`e(x) = \Phi(-\sqrt{D / (r m b(x))})`, with :math:`\Phi` the standard normal CDF. Then

    .. math::
        \text{lower} &= j / m - e\big(-\ln(1 - 2 \delta - j (1 - p_j))\big), \\
        \text{upper} &= \max\big(\min(1, \lfloor m r a^2 b(t) \rfloor / m), \, e(t)\big),

    where :math:`t = \ln(2/\delta)` and :math:`a = 1 + \sqrt{m / D} + \sqrt{2t / D}`. The reflected
    sample targets :math:`j` points, given by `reflected_points`, and each is misclassified with
    probability :math:`p_j`. The lower bound is 0 where its formula is negative or undefined.

    As :math:`D` grows, both bounds come within :math:`1/m` of :math:`\min(1, r)`. They were derived
    for this library and are tested against simulation; the reference defines the gap.

    Args:
        setting: Parameters of the model. `Setting` defines the symbols.
        delta: Failure probability :math:`\delta`, in (0, 0.5).

    Returns:
        A `GapBounds` of Python floats.

    Raises:
        InputError: If the setting's law is not the paper's.

    References:
        Nagarajan and Kolter, *Uniform convergence may be unable to explain generalization in deep
        learning*, 2019. https://arxiv.org/abs/1902.04742

    Examples:
        >>> gap_bounds(Setting(m=100, noise_dim=10**5, k1=5, k2_squared=9))
        GapBounds(lower=0.12, upper=0.14)
    """
    setting = papers_law(setting, "gap_bounds")
    _, lower = _best_reflection(setting, _checks.real("delta", delta, 0, 0.5))
    m, dim, x = setting.m, setting.noise_dim, math.log(2 / delta)
    operator_norm = 1 + math.sqrt(m / dim) + math.sqrt(2 * x / dim)
    errors = m * setting.noise_ratio * operator_norm**2 * upper_ratio(dim, x)
    upper = max(min(1.0, math.floor(errors) / m), _test_error_limit(setting, x))
    return GapBounds(max(lower, 0.0), upper)


@host_only()
def reflected_points(setting: Setting, delta: float = 0.05) -> int:
    r"""The number of points that the reflected sample is built to have misclassified.

    Let :math:`A` be the matrix whose rows are the training points' noise times their labels. The
    *reflected sample* replaces :math:`A` by :math:`QA`, where the reflection :math:`Q` maps the
    all-ones vector to one with :math:`j` entries :math:`-\sqrt{m / j}` and zeros elsewhere. It has
    the same distribution as the training sample, but concentrates the noise's effect on :math:`j`
    margins.

    :math:`j` is chosen to give the best lower bound in `gap_bounds`, so it is not random. For large
    :math:`D` it is the largest whole number below :math:`m (k_2 / k_1)^4`, clipped to the range
    from 1 to :math:`m`.

    Args:
        setting: Parameters of the model. `Setting` defines the symbols.
        delta: Failure probability of the gap, in (0, 0.5).

    Returns:
        The number :math:`j`, from 1 to :math:`m`.

    Raises:
        InputError: If the setting's law is not the paper's.

    Examples:
        >>> reflected_points(Setting(m=100, noise_dim=10**8, k1=5, k2_squared=9))
        12
    """
    setting = papers_law(setting, "reflected_points")
    return _best_reflection(setting, _checks.real("delta", delta, 0, 0.5))[0]


def survival_probability(setting: Setting, points: int) -> float:
    """1 - p_j: the probability that a given one of j targeted points is classified correctly."""
    threshold, dim = setting.threshold, setting.noise_dim
    if points == 1:
        return float(special.chdtr(dim, threshold))

    def given(v: np.ndarray) -> np.ndarray:
        return special.ndtr((threshold - v / math.sqrt(points)) / np.sqrt((1 - 1 / points) * v))

    return expectation(given, dim)


def _test_error_limit(setting: Setting, x: float) -> float:
    """e(x), which the test error exceeds with probability at most exp(-x)."""
    largest_v = setting.noise_dim * upper_ratio(setting.noise_dim, x)
    return float(special.ndtr(-setting.threshold / math.sqrt(largest_v)))


@functools.lru_cache(maxsize=4096)
def _best_reflection(setting: Setting, delta: float) -> tuple[int, float]:
    """The best j and its lower bound on the gap, or (1, 0.0) if no j is feasible."""

    def slack(points: int) -> float:
        return 1 - 2 * delta - points * survival_probability(setting, points)

    most = bisect.bisect_left(range(1, setting.m + 1), True, key=lambda j: slack(j) <= 0)
    bounds = {
        j: j / setting.m - _test_error_limit(setting, -math.log(room))
        for j in range(most, max(0, most - _CANDIDATES), -1)
        if (room := slack(j)) > 0
    }
    return max(bounds.items(), key=lambda item: item[1], default=(1, 0.0))
