"""Estimates with 95% confidence intervals."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from uc_jax.theory import binomial_upper_bound

_TAIL = 0.025
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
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
    weights = _slope_weights(np.log(rows[against].to_numpy(float)))
    stderr = np.linalg.norm(weights * rows[f"{value}_stderr"] / rows[value])
    return Interval.around(weights @ np.log(rows[value]), Z * float(stderr))


def exponent_over_seeds(rows: pd.DataFrame, value: str) -> Interval:
    """Fits the log-log slope of `value` against m for each seed, and averages over the seeds.

    Runs of one seed share their initial weights, so the seeds are the independent units. A seed
    with fewer than two positive values is skipped.
    """
    return mean_interval(slopes_by_seed(rows[rows[value] > 0], value, "m"))


def slopes_by_seed(
    rows: pd.DataFrame, value: str, against: str, *, log_x: bool = True, log_y: bool = True
) -> list[float]:
    """The least-squares slope of each seed that has values at two places or more."""
    rows = rows[rows[value].notna()]
    x, y, seeds = (
        rows[against].to_numpy(float),
        rows[value].to_numpy(float),
        rows["seed"].to_numpy(),
    )
    x, y = np.log(x) if log_x else x, np.log(y) if log_y else y
    masks = (seeds == seed for seed in np.unique(seeds))
    lines = ((x[own], y[own]) for own in masks if np.ptp(x[own]))
    # Rounding would give a constant a slope.
    return [_slope_weights(x) @ y if np.ptp(y) else 0.0 for x, y in lines]


def means_over_seeds(
    rows: pd.DataFrame, value: str, against: str, *, geometric: bool = False
) -> pd.DataFrame:
    """The `mean`, `stderr`, `seeds`, `low` and `high` of a column, at each value of another.

    The interval is Student's. For a geometric mean it is that of the logarithms, as `stderr` is.
    """
    values = rows[value].astype(float)
    values = np.log(values.where(values > 0)) if geometric else values
    groups = values.dropna().groupby(rows[against], observed=True)
    seeds = groups.count()
    mean, stderr = groups.mean().to_numpy(), groups.sem().to_numpy()
    radius = t_quantile(seeds.to_numpy()) * stderr
    ends = {"mean": mean, "low": mean - radius, "high": mean + radius}
    if geometric:
        ends = {name: np.exp(np.minimum(logs, 700)) for name, logs in ends.items()}
    return pd.DataFrame(ends | {"stderr": stderr, "seeds": seeds.to_numpy()}, seeds.index)


def plus_minus(value: float, error: float) -> str:
    """A value and its error, which has two significant digits, unless the value would pass six.

    >>> plus_minus(0.12345, 0.0123), plus_minus(-2.5e7, 3.1e5), plus_minus(1 / 3, math.nan)
    ('0.123 ± 0.012', '(-2.500 ± 0.031)×10⁷', '0.333')
    """

    def power_of(number: float) -> int:
        return int(f"{number:.1e}".partition("e")[2])

    is_known = math.isfinite(error)
    leading = power_of(max(abs(value), error if is_known else 0))
    last = max(power_of(error) - 1, leading - 5) if is_known and error else leading - 2
    power = 0 if -4 < leading < 5 else leading
    digits = max(power - last, 0) if value or (is_known and error) else 0
    text = " ± ".join(f"{x / 10.0**power:z.{digits}f}" for x in (value, error)[: 1 + is_known])
    if not power:
        return text
    return (f"({text})" if is_known else text) + f"×10{str(power).translate(_RAISED)}"


def _slope_weights(x: np.ndarray) -> np.ndarray:
    """The weights w such that `w @ y` is the least-squares slope of y against x."""
    centred = x - x.mean()
    return centred / (centred @ centred)
