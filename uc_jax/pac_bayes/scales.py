"""The prior's deviations: whole powers of 2^(1/4), chosen from the data and paid for."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from scipy import special

from uc_jax.pac_bayes.randomised import Weights
from uc_jax.theory._arrays import xp

LOG_RATIO = math.log(2) / 4
_MIXED = 100


def charge(k: Any) -> Any:
    """The nats that it costs to choose the integer k. The sum of exp(-charge) over all k is 1."""
    return xp.log(1.5 * (abs(k) + 1) * (abs(k) + 2))


def usual_powers(
    mean: Weights, last: Collection[str], *, learnt: bool, target_scale: float | None = None
) -> dict[str, int]:
    """The power that costs least for each array. It depends on no point that the bound counts.

    An untrained last layer gets a wide prior, which drowns its initial weights. Where the outputs
    are real values, that layer goes by their `target_scale`: its bias holds their centre.
    """
    powers = {}
    for name, array in mean.items():
        size = math.sqrt(np.mean(np.square(array, dtype=np.float64))) or 0.1
        factor = 0.03 if learnt else 10 if name in last else 0.1
        if target_scale and name in last:
            size = target_scale if learnt else 0.1 * target_scale
        powers[name] = round(math.log(factor * size) / LOG_RATIO)
    return powers


def log_mixture_ratio(standardised: np.ndarray, std: float, usual: int) -> float:
    """ln of the density of the mixture of all scales, over that of the deviation `std` alone.

    The power `usual` + k has the weight exp(-`charge`(k)), so this prior needs no charge. Leaving
    out distant powers only lowers its density. The weights are in units of `std`.
    """
    near = round(math.log(std) / LOG_RATIO) + np.arange(-_MIXED, _MIXED + 1)
    log_width, squares = near * LOG_RATIO - math.log(std), np.sum(np.square(standardised))
    terms = standardised.size * log_width + squares * np.expm1(-2 * log_width) / 2
    return float(special.logsumexp(-charge(near - usual) - terms))


def fits_float32(power: int) -> bool:
    return abs(power * LOG_RATIO) < 126 * math.log(2)


def deviation(power: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, math.exp(power * LOG_RATIO), np.float32)


def scale_charge(std: Weights, usual: dict[str, int]) -> float:
    """What these deviations cost. It is infinite if an array's are not one power throughout."""
    total = 0.0
    for name, array in std.items():
        power = round(math.log(max(float(array.max()), 1e-300)) / LOG_RATIO)
        on_grid = np.array_equal(array, deviation(power, array.shape))
        total += float(charge(power - usual[name])) if on_grid else math.inf
    return total
