"""Numerical inversion of a user's own tail bound, and the union bound."""

from collections.abc import Callable

import numpy as np

from uc_jax._jax import separate_sums
from uc_jax.theory._arrays import (
    CONFIDENCE,
    NONNEGATIVE,
    PROBABILITY,
    Numbers,
    checked,
    formula,
    require,
    whole_size,
    xp,
)
from uc_jax.theory._roots import root


@formula()
def radius_from_tail(tail: Callable[[Numbers], Numbers], delta: Numbers) -> Numbers:
    r"""Inverts a tail bound to get a confidence radius.

    .. math::
        \inf \{\epsilon \ge 0 : \mathrm{tail}(\epsilon) \le \delta\}.

    The root is found by bisection, and differentiated by the implicit function theorem.

    Args:
        tail: Elementwise, nonincreasing function from a deviation to a probability bound.
        delta: Failure probability :math:`\delta`, in (0, 1).

    Returns:
        The radius, or infinity if there is none, in the broadcast shape of `delta` and the values
        of `tail`.

    Examples:
        >>> print(f"{radius_from_tail(lambda epsilon: 1 / epsilon**2, 0.01):.1f}")
        10.0
    """
    return root(lambda epsilon: _log(tail(epsilon)) - xp.log(delta))


@formula()
def sample_size_from_tail(tail: Callable[[Numbers], Numbers], delta: Numbers) -> Numbers:
    r"""Inverts a tail bound to get a sample size.

    .. math::
        \min \{n \in \{1, 2, \dots\} : \mathrm{tail}(n) \le \delta\}.

    Args:
        tail: Elementwise, nonincreasing function from a sample size to a probability bound. It must
            accept any real :math:`n \ge 1`.
        delta: Failure probability :math:`\delta`, in (0, 1).

    Returns:
        The sample size as a whole-valued float, or infinity if there is none, in the broadcast
        shape of `delta` and the values of `tail`.

    Examples:
        >>> int(sample_size_from_tail(lambda n: 0.5**n, 0.001))
        10
    """
    size = whole_size(root(lambda n: _log(tail(n)) - xp.log(delta), low=1.0))
    # A step-function tail has its root just above a whole number, which rounding can lose.
    return size + xp.where(xp.asarray(tail(size)) > delta * (1 + 1e-5), 1.0, 0.0)


@separate_sums()
def union_bound(probabilities: Numbers) -> Numbers:
    r"""The union bound on the probability that at least one of several events occurs.

    .. math::
        P(A_1 \cup \dots \cup A_k) \le \min\Big(1, \sum_i P(A_i)\Big).

    Args:
        probabilities: The :math:`P(A_i)`, in [0, 1], of shape `(..., k)`.

    Returns:
        The bound, of shape `(...)`.

    Examples:
        >>> float(union_bound([0.25, 0.125]))
        0.375
    """
    events = xp.atleast_1d(checked("probabilities", probabilities, PROBABILITY))
    return xp.minimum(events.sum(axis=-1), 1.0)


@separate_sums()
def split_delta(delta: Numbers, weights: Numbers) -> Numbers:
    r"""Splits a failure probability among several statements, for a union bound.

    .. math::
        \delta_i = \delta \, w_i / \sum_j w_j.

    If statement :math:`i` fails with probability at most :math:`\delta_i`, all hold together with
    probability at least :math:`1 - \delta`.

    Args:
        delta: Total failure probability :math:`\delta`, in (0, 1), a scalar or of shape `(...)`.
        weights: The :math:`w_i`, at least 0, of shape `(..., k)`. They must not depend on the data.

    Returns:
        The :math:`\delta_i`, of shape `(..., k)`.

    Raises:
        InputError: If the weights are all 0.

    Examples:
        >>> split_delta(0.5, [3, 1]).tolist()
        [0.375, 0.125]
    """
    delta = checked("delta", delta, CONFIDENCE)
    weights = xp.atleast_1d(checked("weights", weights, NONNEGATIVE))
    total = weights.sum(axis=-1, keepdims=True)
    require(total != 0, "weights must not all be 0")
    return xp.multiply(*xp.broadcast_arrays(delta[..., None], weights / total))


def _log(tail: Numbers) -> Numbers:
    """ln(tail), floored at the smallest normal float: an underflowed tail may still exceed δ."""
    tail = xp.asarray(tail) * 1.0
    return xp.log(xp.maximum(tail, np.finfo(tail.dtype).tiny))
