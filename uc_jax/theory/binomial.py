"""The exact binomial confidence limit."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.theory._arrays import CONFIDENCE, COUNT, Domain, broadcast, checked, on_host
from uc_jax.theory._roots import bisect

# Covers the error of SciPy's incomplete beta function, which the tests measure against mpmath.
_ROUND_UP = 1 + 1e-11
_WHOLE = Domain("a whole number, at least 1", lambda x: COUNT.contains(x) & (x == np.floor(x)))


@host_only("theory.kl_inverse")
def binomial_upper_bound(errors: ArrayLike, n: ArrayLike, delta: ArrayLike) -> NDArray[np.float64]:
    r"""The exact (Clopper-Pearson) upper confidence limit on an error rate.

    Given :math:`k` errors on :math:`n` i.i.d. held-out points, with probability at least
    :math:`1 - \delta` the true error rate is at most

    .. math::
        \sup \{p \in [0, 1] : P(\mathrm{Binomial}(n, p) \le k) \ge \delta\}.

    Runs on the host and cannot be traced. `kl_inverse` is a looser bound that can.

    Args:
        errors: Number of errors :math:`k`, a whole number from 0 to `n`.
        n: Sample size, a whole number, at least 1.
        delta: Failure probability :math:`\delta`, in (0, 1).

    Returns:
        The limit in float64, rounded up, in the broadcast shape of the arguments.

    Raises:
        InputError: If an argument is traced or out of range.

    References:
        Clopper and Pearson, *The Use of Confidence or Fiducial Limits Illustrated in the Case of
        the Binomial*, 1934.

    Examples:
        >>> print(f"{binomial_upper_bound(0, 100, 0.05):.5f}")
        0.02951
    """
    given = {"errors": errors, "n": n, "delta": delta}
    count, total, level = broadcast({name: on_host(name, x) for name, x in given.items()}).values()
    checked("n", total, _WHOLE)
    checked("delta", level, CONFIDENCE)
    if not np.all((count >= 0) & (count <= total) & (count == np.floor(count))):
        raise InputError(f"errors must be a whole number from 0 to n, not {errors!r}")

    # Bisection on the tail keeps the upper end valid; SciPy's own inverse errs on either side.
    def ruled_out(p: np.ndarray) -> np.ndarray:
        tail = special.betaincc(count + 1, np.maximum(total - count, 1), p)
        return (tail < level) & (count < total)

    _, limit = bisect(ruled_out, np.zeros(count.shape), np.ones(count.shape))
    return np.minimum(limit * _ROUND_UP, 1.0)
