"""A sweep's means and slopes over seeds, as frames, as text and as LaTeX."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from uc_jax import _latex
from uc_jax.experiments.intervals import Interval, means_over_seeds, plus_minus
from uc_jax.experiments.sweep.claims import sweep_claims
from uc_jax.experiments.sweep.curves import Curves, Sweep, read_curves
from uc_jax.experiments.sweep.measurements import TERMS
from uc_jax.experiments.sweep.table import SweepResults

_USUAL = "train_error", "test_error", *(f"{term}_median" for term in TERMS)
Columns = str | Iterable[str] | None


def sweep_means(sweep: Sweep, *, x: str | None = None, y: Columns = None) -> pd.DataFrame:
    """Averages each measure over the seeds, at each point of each curve.

    Only runs whose `status` is `ok` count, and only finite values.

    Args:
        sweep: the outcome of `run_sweep`, or its table, whose rows and columns you may change.
        x: the column that the curves run along. By default it is the sweep's own x-axis.
        y: the columns to average. By default, the training and test errors, the terms at the median
            margin, the measures that were asked for, and the columns of numbers that you added.

    Returns:
        A frame with the settings of the curve, `x`, and then `measure`, `mean`, `stderr`, `low` and
        `high` (Student's 95% confidence interval), and `seeds`. With one seed there is no interval.
    """
    curves = read_curves(sweep, x)
    parts = [
        means_over_seeds(curve.runs, name, curves.x)
        .reset_index()
        .assign(measure=name, **setting)
        .reindex(columns=[*setting, curves.x, "measure", "mean", "stderr", "low", "high", "seeds"])
        for name in _columns(curves, y)
        for setting, curve in curves.split(curves.keys)
    ]
    return pd.concat(parts, ignore_index=True)


def sweep_slopes(sweep: Sweep, *, x: str | None = None, y: Columns = None) -> pd.DataFrame:
    """Fits each measure's slope along each curve, with a confidence interval, as in `slopes.csv`.

    Each seed gets its own least-squares line, and the seeds' slopes give Student's interval. Both
    axes are in natural logarithms, so that the slope is a power law's exponent. A column with a
    zero or a negative value is fitted as it is, since leaving those runs out would bias the slope.

    Args:
        sweep: the outcome of `run_sweep`, or its table, whose rows and columns you may change.
        x: the column that the curves run along. By default it is the sweep's own x-axis.
        y: the columns to fit, with the default of `sweep_means`.

    Returns:
        A frame with the settings of the curve, and then `measure`, `slope`, `low` and `high` (its
        95% confidence interval), `seeds` (those with two points or more) and `fit`, such as
        `ln y against ln m`. One seed gives no interval, and an `x` of text gives no slope.
    """
    curves, rows = read_curves(sweep, x), []
    for name in _columns(curves, y):
        for setting, curve in curves.split(curves.keys):
            (slope, low, high), seeds = curve.slope(name)
            found = {"slope": slope, "low": low, "high": high, "seeds": seeds}
            rows.append(setting | {"measure": name, **found, "fit": curves.fit(name)})
    return pd.DataFrame(rows)


def sweep_latex(sweep: Sweep, *, x: str | None = None, y: Columns = None) -> str:
    """Writes the means over seeds, each ± its standard error, as in `sweep.tex`.

    A standard error has two significant digits, and its mean ends at the same place. A mean of
    fewer values than its row has seeds gives their number in brackets.

    Args:
        sweep: the outcome of `run_sweep`, or its table, whose rows and columns you may change.
        x: the column that the curves run along. By default it is the sweep's own x-axis.
        y: the columns to print, with the default of `sweep_means`.

    Returns:
        A `tabular` that needs the package booktabs, with a row for each point of each curve. Names
        are escaped.
    """
    curves, rows = read_curves(sweep, x), []
    names, keys = _columns(curves, y), curves.varying()
    for setting, curve in curves.split(keys):
        counts = curve.runs[curves.x].value_counts()
        means = [means_over_seeds(curve.runs, name, curves.x).to_dict("index") for name in names]
        for value in curve.x_values():
            seeds = counts.get(value, 0)
            cells = [_cell(column.get(value), seeds) for column in means]
            rows.append([*map(setting_text, [*setting.values(), value, seeds]), *cells])
    alignment = "l" * len(keys) + "r" * (2 + len(names))
    return _latex.tabular([*keys, curves.x, "seeds", *names], rows, alignment)


def slope_lines(results: SweepResults) -> list[list[str]]:
    """A header, and a row of text for each slope that the verdicts do not give. Or else nothing."""
    curves = read_curves(results)
    keys, judged = curves.varying(), len(sweep_claims(results))
    are_all_judged = judged == len(list(curves.split(keys)))
    names = curves.measures if are_all_judged else _columns(curves, None)
    rows = []
    for name in names if curves.is_numeric and len(curves.x_values()) > 1 else ():
        for setting, curve in curves.split(keys):
            slope, seeds = curve.slope(name)
            text = slope_text(curves, name, slope)
            rows.append(
                [name, *map(setting_text, setting.values()), text, str(seeds), curves.fit(name)]
            )
    return [["measure", *keys, "slope, 95% interval", "seeds", "fit"], *rows] if rows else []


def slope_text(curves: Curves, name: str, slope: Interval) -> str:
    """Two decimals suit an exponent. Any other slope has the units of its columns."""
    if {curves.x, name} <= curves.positive or math.isnan(slope.estimate):
        return slope.signed()
    return plus_minus(slope.estimate, slope.high - slope.estimate)


def setting_text(value: Any) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _columns(curves: Curves, y: Columns) -> list[str]:
    if y is not None:
        return curves.checked(y)
    usual = [name for name in curves.with_values(_USUAL) if name != curves.x]
    return list(dict.fromkeys([*usual, *curves.measures])) or curves.checked("test_error")


def _cell(found: dict[str, float] | None, seeds: int) -> str:
    if not found:
        return "n/a"
    fewer = f" ({found['seeds']:.0f})" * bool(found["seeds"] < seeds)
    return plus_minus(found["mean"], found["stderr"]) + fewer
