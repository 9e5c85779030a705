"""The paper's Figures 1 to 3: the surrogate model's simulations against their exact values."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.experiments import SurrogateResults
from uc_jax.experiments.intervals import Z, exponent
from uc_jax.experiments.surrogate.config import REGIMES
from uc_jax.figures.style import BLUE, GREY, ORANGE, POINTS, log_x, log_y, panels, shared_legend

AXIS_NAMES = {"m": "sample size m", "noise_dim": "noise dimension D"}


def figure1(results: SurrogateResults) -> Figure:
    figure, grid = panels("Figure 1. The cross term of a training margin, Eq. (1)", 2, 2)
    level = f"{1 - results.config.delta:.0%}"
    for (top, bottom), (rows, against, title) in zip(grid.T, _two_curves(results), strict=True):
        _power_law(top, rows, "cross_term_rms", against)
        top.set(title=title, ylabel="root mean square, one point")
        x, quantile = rows[against], rows["max_cross_term_quantile"]
        label = f"{level} limit by the union bound"
        bottom.plot(x, rows["max_cross_term_limit"], "--", color=GREY, label=label)
        bottom.plot(x, quantile, color=ORANGE, label=f"simulated {level} quantile", **POINTS)
        bottom.set(xlabel=AXIS_NAMES[against], ylabel="largest of the m points")
        log_x(bottom)
        log_y(bottom)
    shared_legend(figure)
    return figure


def figure2(results: SurrogateResults) -> Figure:
    figure, grid = panels("Figure 2. The noise term of a fresh point, Eq. (2)", 2, 2)
    for (top, bottom), (rows, against, title) in zip(grid.T, _two_curves(results), strict=True):
        _power_law(top, rows, "test_term_rms", against)
        top.set(title=title, ylabel="root mean square")
        _against_law(bottom, rows, "test_error", against)
        bottom.set(xlabel=AXIS_NAMES[against], ylabel="test error")
    shared_legend(figure)
    return figure


def figure3(results: SurrogateResults) -> Figure:
    title = (
        f"Figure 3. The mean margin on the negated sample, Eq. (3), m = {results.config.fixed_m}"
    )
    figure, grid = panels(title, 3, 3, height=1.45)
    for (top, middle, bottom), regime in zip(grid.T, REGIMES, strict=True):
        rows = results.series(regime)
        dims, low, high = rows["noise_dim"], "negated_margin_low", "negated_margin_high"
        band = rows[f"{low}_exact"], rows[f"{high}_exact"]
        top.fill_between(dims, *band, color="0.85", label="exact 95% band of one trial")
        ends = "simulated 2.5% and 97.5% quantiles"
        for end in low, high:
            top.plot(dims, rows[end], "_", color=ORANGE, markersize=6, mew=1.1, label=ends)
        _against_law(top, rows, "negated_margin", "noise_dim")
        top.set(title=scales(rows), ylabel="mean margin")
        _power_law(middle, rows, "negated_margin_std", "noise_dim")
        middle.set(ylabel="its standard deviation")
        _against_law(bottom, rows, "test_error", "noise_dim")
        bottom.set(xlabel=AXIS_NAMES["noise_dim"], ylabel="test error", ylim=(-0.02, 0.52))
    shared_legend(figure)
    return figure


def scales(rows: pd.DataFrame) -> str:
    """A panel title with these rows' signal and noise scales, k1² and k2²."""
    signal, noise = rows["k1"].iloc[0] ** 2, rows["k2_squared"].iloc[0]
    return f"k1² = {signal:.4g}, k2² = {noise:.4g}"


def _two_curves(results: SurrogateResults) -> list[tuple[pd.DataFrame, str, str]]:
    config, by_m, by_dim = results.config, results.series("vary_m"), results.series("vary_dim")
    return [
        (by_m, "m", f"D = {config.fixed_noise_dim}, {scales(by_m)}"),
        (by_dim, "noise_dim", f"m = {config.fixed_m}, {scales(by_dim)}"),
    ]


def _against_law(axes: Axes, rows: pd.DataFrame, value: str, against: str) -> None:
    x, radius = rows[against], Z * rows[f"{value}_stderr"]
    axes.plot(x, rows[f"{value}_exact"], color=GREY, label="exact law")
    label = "simulation, 95% interval"
    axes.errorbar(x, rows[value], radius, color=BLUE, capsize=1.5, label=label, **POINTS)
    log_x(axes)


def _power_law(axes: Axes, rows: pd.DataFrame, value: str, against: str) -> None:
    _against_law(axes, rows, value, against)
    log_y(axes)
    x, side = (0.04, "left") if against == "m" else (0.96, "right")
    text = f"fitted exponent\n{exponent(rows, value, against).signed()}"
    axes.text(x, 0.95, text, transform=axes.transAxes, ha=side, va="top", color=BLUE, size="small")
