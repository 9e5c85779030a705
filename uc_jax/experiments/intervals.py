"""Estimates with 95% confidence intervals."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from uc_jax.theory import binomial_upper_bound

_TAIL = 0.025
Z = float(special.ndtri(1 - _TAIL))


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval.

    A value that the data cannot determine is NaN, so that every comparison with it is false.

    Attributes:
        estimate: the point estimate.
        low: the interval's lower end.
        high: the interval's upper end.
    """

    estimate: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @classmethod
    def around(cls, estimate: float, radius: float) -> "Interval":
        """The symmetric interval `estimate ± radius`."""
        return cls(float(estimate), float(estimate - radius), float(estimate + radius))

    def as_evidence(self) -> dict[str, float | None]:
        """The fields as a dict for JSON, with None for NaN."""
        return {name: None if math.isnan(x) else x for name, x in self._asdict().items()}

    def signed(self) -> str:
        """A symmetric interval as text, such as `+0.51 ± 0.01`."""
        if math.isnan(self.estimate):
            return "n/a"
        radius = "" if math.isnan(self.high) else f" ± {self.high - self.estimate:.2f}"
        return f"{self.estimate:+.2f}{radius}"


def mean_interval(values: ArrayLike) -> Interval:
    """Student's t interval for the mean of independent values."""
    sample = np.asarray(values, float)
    if len(sample) < 2:
        return Interval(*sample.tolist())
    stderr = sample.std(ddof=1) / math.sqrt(len(sample))
    return Interval.around(sample.mean(), t_quantile(len(sample)) * stderr)


def t_quantile(count: Any) -> Any:
    """The radius of Student's interval for a mean of `count` values, in standard errors."""
    return special.stdtrit(count - 1, 1 - _TAIL)


def share_interval(count: int, total: int) -> Interval:
    """The Clopper-Pearson interval for a probability, from `count` successes in `total` trials."""
    of_others, high = binomial_upper_bound([total - count, count], total, _TAIL)
    return Interval(count / total, float(1 - of_others), float(high))


def exponent(rows: pd.DataFrame, value: str, against: str) -> Interval:
    """Fits a power law: the least-squares slope of log `value` against log `against`.

    Both are column names. The interval propagates the column `{value}_stderr` by the delta method.
    """
    if len(rows) < 2 or not (rows[value] > 0).all():
        return Interval()
    weights = _slope_weights(rows[against])
    stderr = np.linalg.norm(weights * rows[f"{value}_stderr"] / rows[value])
    return Interval.around(weights @ np.log(rows[value]), Z * float(stderr))


def exponent_over_seeds(rows: pd.DataFrame, value: str) -> Interval:
    """Fits the log-log slope of `value` against m for each seed, and averages over the seeds.

    Runs of one seed share their initial weights, so the seeds are the independent units. A seed
    with fewer than two positive values is skipped.
    """
    seeds = [runs for _, runs in rows[rows[value] > 0].groupby("seed") if len(runs) > 1]
    return mean_interval([_slope_weights(runs["m"]) @ np.log(runs[value]) for runs in seeds])


def _slope_weights(x: ArrayLike) -> np.ndarray:
    """The weights w such that `w @ y` is the least-squares slope of y against log x."""
    centred = np.log(np.asarray(x, float))
    centred -= centred.mean()
    return centred / (centred @ centred)
