"""Uniform convergence for finite and countable hypothesis classes, with a loss in [0, 1].

The class, and the prior or encoding over it, must be fixed before the sample is seen.
"""

import math
from typing import Any

import jax

from uc_jax import _checks
from uc_jax.theory._arrays import COUNT, NONNEGATIVE, POSITIVE_PROBABILITY, Numbers, formula, xp
from uc_jax.theory.hoeffding import log_sides, union_radius, union_sample_size, union_tail


@formula(epsilon=NONNEGATIVE, bits=NONNEGATIVE)
def bit_count_tail(
    n: Numbers, bits: Numbers, epsilon: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The uniform convergence tail bound for all models that can be stored in `bits` bits.

    .. math::
        P(\exists h : |L(h) - \hat L(h)| \ge \epsilon) \le 2 \cdot 2^b \exp(-2 n \epsilon^2).

    :math:`L` and :math:`\hat L` are the true and the empirical risk on :math:`n` i.i.d. points, for
    a loss in [0, 1]. The encoding must be fixed before the sample is seen.

    Args:
        n: Sample size, at least 1.
        bits: Description length :math:`b` in bits, at least 0. See `count_bits`.
        epsilon: Deviation :math:`\epsilon`, at least 0.
        two_sided: If False, bounds the deviation in one direction only, and drops the leading 2.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 2.
    """
    return union_tail(n, epsilon, _log_events(bits, two_sided))


@formula(bits=NONNEGATIVE)
def bit_count_radius(
    n: Numbers, bits: Numbers, delta: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The generalization bound for any model that can be stored in `bits` bits.

    With probability at least :math:`1 - \delta`, every such model :math:`h` has

    .. math::
        |L(h) - \hat L(h)| \le \sqrt{\frac{b \ln 2 + \ln(2/\delta)}{2n}}.

    :math:`L` and :math:`\hat L` are the true and the empirical risk on :math:`n` i.i.d. points, for
    a loss in [0, 1]. The encoding must be fixed before the sample is seen.

    Args:
        n: Sample size, at least 1.
        bits: Description length :math:`b` in bits, at least 0. See `count_bits`.
        delta: Failure probability :math:`\delta`, in (0, 1).
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The radius, in the broadcast shape of the arguments.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 2.

    Examples:
        >>> print(f"{bit_count_radius(60_000, 8 * 7850, 0.05):.3f}")
        0.602
    """
    return union_radius(n, delta, _log_events(bits, two_sided))


@formula(bits=NONNEGATIVE)
def bit_count_sample_size(
    epsilon: Numbers, bits: Numbers, delta: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The sample size for uniform convergence of all models that can be stored in `bits` bits.

    With probability at least :math:`1 - \delta`, every such model has an empirical risk within
    :math:`\epsilon` of its true risk if

    .. math::
        n \ge \frac{b \ln 2 + \ln(2/\delta)}{2 \epsilon^2}.

    The points must be i.i.d., and the loss in [0, 1]. The encoding must be fixed before the sample
    is seen.

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        bits: Description length :math:`b` in bits, at least 0. See `count_bits`.
        delta: Failure probability :math:`\delta`, in (0, 1).
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 2.
    """
    return union_sample_size(epsilon, delta, _log_events(bits, two_sided))


def count_bits(params: Any, bits_per_weight: int | None = None) -> int:
    """Counts the bits needed to store a model's parameters, for `bit_count_radius`.

    Args:
        params: A pytree of arrays, with at least one leaf.
        bits_per_weight: Bits to count for each entry, from 1 to 128. By default, each array counts
            at the width of its dtype. If given, a bound covers only the quantised model, so measure
            that model's error, and add the bits of any scale or codebook fitted to the data.

    Returns:
        The total number of bits.

    Raises:
        InputError: If `params` is empty or has a leaf that is not numeric.

    Examples:
        >>> import numpy as np
        >>> count_bits({"kernel": np.zeros((3, 2), np.int8), "scale": np.float32(0.1)})
        80
    """
    leaves = [x if hasattr(x, "dtype") else xp.asarray(x) for x in jax.tree.leaves(params)]
    if not leaves or any(leaf.dtype.kind in "OSU" for leaf in leaves):
        raise _checks.InputError("params must be a tree of arrays, with at least one")
    if bits_per_weight is None:
        return sum(jax.dtypes.itemsize_bits(leaf.dtype) * leaf.size for leaf in leaves)
    return _checks.whole("bits_per_weight", bits_per_weight, 1, 128) * sum(x.size for x in leaves)


def finite_class_tail(
    n: Numbers, size: Numbers, epsilon: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The uniform convergence tail bound for a finite hypothesis class.

    By Hoeffding's inequality and a union bound,

    .. math::
        P(\exists h \in H : |L(h) - \hat L(h)| \ge \epsilon) \le 2 |H| \exp(-2 n \epsilon^2).

    :math:`L` and :math:`\hat L` are the true and the empirical risk on :math:`n` i.i.d. points, for
    a loss in [0, 1]. The class :math:`H` must be fixed before the sample is seen.

    Args:
        n: Sample size, at least 1.
        size: Number of hypotheses :math:`|H|`, at least 1. A Python int may be arbitrarily large.
        epsilon: Deviation :math:`\epsilon`, at least 0.
        two_sided: If False, bounds the deviation in one direction only, and drops the leading 2.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 2.
    """
    return bit_count_tail(n, bits_of(size), epsilon, two_sided=two_sided)


def finite_class_radius(
    n: Numbers, size: Numbers, delta: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The generalization bound for a finite hypothesis class.

    With probability at least :math:`1 - \delta`, every :math:`h \in H` has

    .. math::
        |L(h) - \hat L(h)| \le \sqrt{\frac{\ln |H| + \ln(2/\delta)}{2n}}.

    :math:`L` and :math:`\hat L` are the true and the empirical risk on :math:`n` i.i.d. points, for
    a loss in [0, 1]. The class :math:`H` must be fixed before the sample is seen.

    Args:
        n: Sample size, at least 1.
        size: Number of hypotheses :math:`|H|`, at least 1. A Python int may be arbitrarily large.
        delta: Failure probability :math:`\delta`, in (0, 1).
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The radius, in the broadcast shape of the arguments.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 2.

    Examples:
        >>> print(f"{finite_class_radius(1000, 100, 0.05):.5f}")
        0.06440
    """
    return bit_count_radius(n, bits_of(size), delta, two_sided=two_sided)


def finite_class_sample_size(
    epsilon: Numbers, size: Numbers, delta: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The sample size for uniform convergence of a finite hypothesis class.

    With probability at least :math:`1 - \delta`, every :math:`h \in H` has an empirical risk within
    :math:`\epsilon` of its true risk if

    .. math::
        n \ge \frac{\ln |H| + \ln(2/\delta)}{2 \epsilon^2}.

    The points must be i.i.d., and the loss in [0, 1]. The class :math:`H` must be fixed before the
    sample is seen.

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        size: Number of hypotheses :math:`|H|`, at least 1. A Python int may be arbitrarily large.
        delta: Failure probability :math:`\delta`, in (0, 1).
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 2.
    """
    return bit_count_sample_size(epsilon, bits_of(size), delta, two_sided=two_sided)


def pac_sample_size(epsilon: Numbers, size: Numbers, delta: Numbers) -> Numbers:
    r"""The sample complexity of agnostic PAC learning of a finite class by ERM.

    With probability at least :math:`1 - \delta`, an empirical risk minimiser has a true risk within
    :math:`\epsilon` of the best in :math:`H` if

    .. math::
        n \ge \frac{2 \ln(2 |H| / \delta)}{\epsilon^2}.

    The points must be i.i.d., and the loss in [0, 1].

    Args:
        epsilon: Excess risk :math:`\epsilon`, positive.
        size: Number of hypotheses :math:`|H|`, at least 1. A Python int may be arbitrarily large.
        delta: Failure probability :math:`\delta`, in (0, 1).

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapters 2 and
        4.

    Examples:
        >>> int(pac_sample_size(0.1, 100, 0.05))
        1659
    """
    return _pac_sample_size(epsilon, bits_of(size), delta)


@formula(epsilon=NONNEGATIVE, prior=POSITIVE_PROBABILITY)
def countable_class_tail(
    n: Numbers, prior: Numbers, epsilon: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The Occam tail bound for a countable hypothesis class with a prior.

    For the set :math:`H_\pi` of hypotheses with prior mass at least :math:`\pi`,

    .. math::
        P(\exists h \in H_\pi : |L(h) - \hat L(h)| \ge \epsilon) \le 2 \exp(-2 n \epsilon^2) / \pi.

    :math:`L` and :math:`\hat L` are the true and the empirical risk on :math:`n` i.i.d. points, for
    a loss in [0, 1]. The prior must have total mass at most 1, and be fixed before the sample is
    seen.

    Args:
        n: Sample size, at least 1.
        prior: Prior mass :math:`\pi`, in (0, 1].
        epsilon: Deviation :math:`\epsilon`, at least 0.
        two_sided: If False, bounds the deviation in one direction only, and drops the leading 2.

    Returns:
        The probability bound, capped at 1, in the broadcast shape of the arguments.
    """
    return union_tail(n, epsilon, log_sides(two_sided) - xp.log(prior))


@formula(prior=POSITIVE_PROBABILITY)
def countable_class_radius(
    n: Numbers, prior: Numbers, delta: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The Occam generalization bound for a countable hypothesis class with a prior.

    With probability at least :math:`1 - \delta`, every hypothesis :math:`h`, with its own prior
    mass :math:`\pi`, has

    .. math::
        |L(h) - \hat L(h)| \le \sqrt{\frac{\ln(1/\pi) + \ln(2/\delta)}{2n}}.

    :math:`L` and :math:`\hat L` are the true and the empirical risk on :math:`n` i.i.d. points, for
    a loss in [0, 1]. The prior must have total mass at most 1, and be fixed before the sample is
    seen.

    Args:
        n: Sample size, at least 1.
        prior: Prior mass :math:`\pi`, in (0, 1].
        delta: Failure probability :math:`\delta`, in (0, 1).
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The radius, in the broadcast shape of the arguments.
    """
    return union_radius(n, delta, log_sides(two_sided) - xp.log(prior))


@formula(prior=POSITIVE_PROBABILITY)
def countable_class_sample_size(
    epsilon: Numbers, prior: Numbers, delta: Numbers, *, two_sided: bool = True
) -> Numbers:
    r"""The sample size that the Occam bound needs for hypotheses of a given prior mass.

    With probability at least :math:`1 - \delta`, every hypothesis with prior mass at least
    :math:`\pi` has an empirical risk within :math:`\epsilon` of its true risk if

    .. math::
        n \ge \frac{\ln(1/\pi) + \ln(2/\delta)}{2 \epsilon^2}.

    The points must be i.i.d., and the loss in [0, 1]. The prior must have total mass at most 1, and
    be fixed before the sample is seen.

    Args:
        epsilon: Deviation :math:`\epsilon`, positive.
        prior: Prior mass :math:`\pi`, in (0, 1].
        delta: Failure probability :math:`\delta`, in (0, 1).
        two_sided: If False, bounds the deviation in one direction only, and :math:`2/\delta`
            becomes :math:`1/\delta`.

    Returns:
        The least such :math:`n`, as a whole-valued float, in the broadcast shape of the arguments.
    """
    return union_sample_size(epsilon, delta, log_sides(two_sided) - xp.log(prior))


def bits_of(size: Numbers) -> Numbers:
    """log2 of a class's size, which as a Python int may be too large for a float."""
    return math.log2(size) if isinstance(size, int) and size >= 1 else _log2(size)


@formula(size=COUNT)
def _log2(size: Numbers) -> Numbers:
    return xp.log2(size)


@formula(bits=NONNEGATIVE)
def _pac_sample_size(epsilon: Numbers, bits: Numbers, delta: Numbers) -> Numbers:
    return union_sample_size(epsilon / 2, delta, _log_events(bits, two_sided=True))


def _log_events(bits: Numbers, two_sided: bool) -> Numbers:
    return bits * math.log(2) + log_sides(two_sided)
