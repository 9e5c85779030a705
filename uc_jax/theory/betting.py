"""Limits on a mean by betting against it, for losses that have an upper limit and no other."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from uc_jax._checks import InputError
from uc_jax._jax import separate_sums
from uc_jax._tracing import is_traced
from uc_jax.theory._arrays import (
    CONFIDENCE,
    FINITE,
    Domain,
    Numbers,
    broadcast,
    checked,
    in_jax,
    repeat,
    require,
    to_jax,
    xp,
)

_NATS = Domain("a number", lambda x: x > -math.inf)
# Several times the relative error of a pairwise sum of logarithms in float64.
_ROUNDING = 2.0**-46
# They find ln λ to 1e-6. The limit is stationary in λ, so its own error is about the square.
_HALVINGS = 31
# A gap to the upper limit that is under exp(-80) of the sample's counts as 0.
_LEAST_LOG_GAP, _MOST_NEWTON_STEPS = -80.0, 100


def betting_bound(
    losses: Numbers, nats: Numbers = 0.0, delta: Numbers = 0.05, upper: Numbers = 1.0
) -> Numbers:
    r"""An upper confidence limit on the mean of i.i.d. losses that are at most `upper`.

    It is the largest :math:`\mu \le U` with

    .. math::
        \max_{a \in [0, 1]} \sum_{i=1}^n \ln\Big(1 - a + a\,\frac{U - X_i}{U - \mu}\Big)
        \le \max\Big(0, N + \ln\frac{2\sqrt n}{\delta}\Big).

    On losses of 0 and 1 it equals the kl bound. On losses in [0, 1] it is never looser, and is
    much tighter where they vary little. They need no lower limit. docs/pac_bayes.md has the proof.

    The losses must be those of **one fixed predictor**. For losses that were averaged over a
    posterior, or drawn with new weights for each point, the limit is false.

    Args:
        losses: :math:`X_i`, of shape (..., n). Leading axes hold separate samples.
        nats: :math:`N`. It is 0 for a predictor that never saw the points. For one drawn from a
            posterior :math:`Q`, it is :math:`\ln(dQ/dP)` at that draw, plus the logarithm of the
            number of draws that it was picked from. It may be negative.
        delta: Failure probability :math:`\delta`, in (0, 1).
        upper: :math:`U`, fixed before the points were seen. The sample's maximum is no such limit.

    Returns:
        The limit, in the losses' units and rounded up, in the broadcast shape of the leading axes
        and the other arguments. Traced, it is differentiable and is not rounded up.

    Raises:
        InputError: If there is no loss, or one is NaN, infinite or above `upper`.

    References:
        Jang, Jun, Kuzborskij and Orabona, *Tighter PAC-Bayes Bounds Through Coin-Betting*, 2023.

    Examples:
        >>> print(f"{betting_bound([0.1, 0.2, 0.3, 0.4] * 250, nats=20):.6f}")
        0.278299
    """
    x = checked("losses", losses, FINITE)
    if not x.ndim or not x.shape[-1]:
        raise InputError(f"losses must hold one loss or more on its last axis, not shape {x.shape}")
    given = {
        "nats": checked("nats", nats, _NATS),
        "delta": checked("delta", delta, CONFIDENCE),
        "upper": checked("upper", upper, FINITE),
    }
    n, traced = x.shape[-1], is_traced([x, given])
    with np.errstate(all="ignore"), separate_sums():
        worst, spent, level, top = broadcast({"losses": x.max(axis=-1), **given}).values()
        require(worst <= top, "a loss is above upper: cap the losses at a limit fixed beforehand")
        confidence = math.log(2 * math.sqrt(n)) - xp.log(level)
        total = spent + confidence + _ROUNDING * (abs(spent) + confidence)
        budget = xp.maximum(total, 0.0) / n
        if not traced:
            limit = _least_dual(np.ascontiguousarray(x), budget, top)
            return to_jax(limit, False) if in_jax(losses, nats, delta, upper) else limit[()]
        limit = _least_dual(*(jnp.asarray(array, float) for array in (x, budget, top)))
        return jnp.where((worst <= top) & (budget >= 0), limit, jnp.nan)


def _least_dual(x: Numbers, budget: Numbers, upper: Numbers) -> Numbers:
    """The least over λ ≥ 0 of U + λ - exp(mean ln(U + λ - X) - budget), which is convex in λ.

    The bet a = (U - μ)/(U - μ + λ) rules out each μ above that value. So every λ gives a valid
    limit, and one search replaces a search for a inside a search for μ. The value is computed
    about the median, where it does not cancel.
    """
    constant = jax.lax.stop_gradient if in_jax(x) else lambda value: value
    centre = xp.median(constant(x), axis=-1)
    below = centre[..., None] - x

    def terms(log_lambda: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        reach = (upper - centre) * (1 + _ROUNDING) + xp.exp(log_lambda)
        ratios = below / reach[..., None]
        return reach, xp.log1p(ratios), ratios / (1 + ratios)

    def halve(_: Numbers, ends: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        middle = (ends[0] + ends[1]) / 2
        _, logs, slopes = terms(middle)
        # A NaN, from a λ too small to resolve, is not past the minimum.
        past = constant(logs.mean(axis=-1) + xp.log1p(-slopes.mean(axis=-1)) <= budget)
        return xp.where(past, ends[0], middle), xp.where(past, middle, ends[1])

    widest = xp.full_like(budget, 0.95 * math.log(np.finfo(budget.dtype).max))
    reach, logs, slopes = terms(constant(repeat(_HALVINGS, halve, (-widest, widest))[1]))
    exponent = logs.mean(axis=-1) - budget
    excess = -reach * xp.expm1(exponent)
    sizes = abs(logs).mean(axis=-1) + abs(slopes).mean(axis=-1) + budget
    error = _ROUNDING * (reach * xp.exp(exponent) * sizes + abs(centre) + abs(excess))
    limit = centre + excess + constant(error)
    return xp.where(limit < upper, limit, upper)


def fixed_bets_bound(losses: np.ndarray, delta: float, upper: float) -> np.ndarray:
    """A limit like `betting_bound`'s, and usually tighter, if the predictor never saw the points.

    The mean of Π(1 - a + a·(U - X)/(U - μ)) over bets a that do not depend on the losses has
    expectation 1. So it is compared with 1/δ, and the factor 2√n is saved.

    Args:
        losses: in float64, finite and at most `upper`, of shape (..., n).
        delta: δ.
        upper: U.
    """
    gaps, n, confidence = upper - losses, losses.shape[-1], -math.log(delta)
    scale, bets = gaps.mean(axis=-1), _bets(n, confidence)
    with np.errstate(all="ignore"):
        # In t = ln((U - μ)/scale) the log wealth is convex and falls, so from the first Newton step
        # on every iterate is a valid limit. The start is the central limit theorem's.
        t = -np.minimum(math.sqrt(2 * (confidence + 2) / n) * gaps.std(axis=-1) / scale, 1)
        for _ in range(_MOST_NEWTON_STEPS):
            ratios = gaps / (scale * np.exp(t))[..., None]
            logs, slopes = np.stack([_log_wealth(ratios, a) for a in bets], axis=1)
            excess = special.logsumexp(logs, axis=0) - math.log(len(bets)) - confidence
            slope = np.nansum(special.softmax(logs, axis=0) * slopes, axis=0)
            t, before = np.maximum(t + excess / slope, _LEAST_LOG_GAP), t
            if not (abs(t - before) > 1e-8).any():
                break
        gap = np.where(t > _LEAST_LOG_GAP, scale * np.exp(t) * (1 - 64 * _ROUNDING), 0)
    return np.minimum(np.nextafter(upper - gap, math.inf), upper)


def _bets(n: int, confidence: float) -> list[float]:
    """The best bet is near √(2·confidence/n)·(U - μ)/σ. These cover a σ up to 3(U - μ)."""
    halvings = math.log2(3 / math.sqrt(2 * min(confidence, n / 2) / n))
    return [1.0, 0.9, *(2 ** (-step / 2) for step in range(1, math.ceil(2 * halvings) + 1))]


def _log_wealth(ratios: np.ndarray, bet: float) -> np.ndarray:
    """Σ ln(1 - a + a·r), and its derivative in ln r."""
    staked = bet * ratios
    factors = 1 - bet + staked
    return np.stack([np.log(factors).sum(axis=-1), (staked / factors).sum(axis=-1)])
