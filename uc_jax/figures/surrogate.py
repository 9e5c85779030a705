"""The surrogate model's figures: its errors, Figures 1 to 3, and the uniform-convergence gap."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.experiments import SurrogateResults
from uc_jax.experiments.intervals import Z, exponent, t_quantile
from uc_jax.experiments.surrogate.config import REGIMES
from uc_jax.experiments.surrogate.parts import label as name_of
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    POINTS,
    PURPLE,
    band,
    ink,
    label_rows,
    log_x,
    log_y,
    panels,
    plain,
    scaled,
    shared_legend,
    small,
)
from uc_jax.storage.destination import PathLike, output_folder
from uc_jax.surrogate import Setting, gap_bounds

_AXIS_NAMES = {"m": "sample size m", "noise_dim": "noise dimension D"}
_ERRORS: dict[str, dict[str, Any]] = {
    "train_error": {"label": "training sample", "color": PURPLE, "marker": "s"},
    "test_error": {"label": "test", "color": GREEN, "marker": "o", "zorder": 3},
    "negated_error": {"label": "negated sample", "color": BLUE, "marker": "v", "ls": "--"},
    "reflected_error": {"label": "reflected sample", "color": ORANGE, "marker": "^", "ls": "--"},
}
_BY_DIM = {
    "signal_stronger": "Theorem 1's condition k1² > k2²",
    "signal_dominant": "The stronger condition k1² > √m·k2²",
    "noise_stronger": "Lemma 1",
}
# The bounds need no simulation, so they extend to this multiple of the largest simulated D.
_BEYOND = 1000


@host_only()
def draw_surrogate(results: SurrogateResults, out: PathLike) -> dict[str, Path]:
    """Draws the surrogate's figures, as PNG and PDF.

    `surrogate_errors` has the errors against m and D. The paper's law and learner also have
    `figure1` to `figure3`, and `uniform_gap`.

    Args:
        results: the outcome of `run_surrogate`.
        out: the folder to write to.

    Returns:
        The path of each PNG, by its name.
    """
    folder = output_folder(out, "surrogate figures")
    return save_figures(surrogate_figures(results), folder)


def draw_paper_figures(results: SurrogateResults, out: PathLike) -> dict[str, Path]:
    """Draws those that the reproduction's report shows."""
    folder = output_folder(out, "surrogate figures")
    if not results.config.is_papers:
        raise InputError("the report is on the paper's law and learner: use draw_surrogate")
    return save_figures(drawn(results, *_OF_THE_PAPER), folder)


def surrogate_figures(results: SurrogateResults) -> Figures:
    return drawn(results, *(_OF_THE_PAPER if results.config.is_papers else ()), surrogate_errors)


def surrogate_errors(results: SurrogateResults) -> Figure:
    config, trials = results.config, results.config.trials * results.config.repeats
    model = [f"Errors of {plain(name_of(config.learner))}, {plain(name_of(config.noise))} noise"]
    law = {"decay": config.decay, "label noise": config.label_noise}
    model += [f"{name} {value:g}" for name, value in law.items() if value]
    title = f"{', '.join(model)}\n{trials:,} trials; 95% confidence intervals of the mean"
    figure, grid = panels(title, 1, 2, height=2.1, least=2.2, sharey=True)
    for axes, (rows, against, fixed) in zip(grid.flat, _two_curves(results), strict=True):
        x = rows[against]
        for name, style in _ERRORS.items():
            if name in rows:
                radius = t_quantile(trials) * rows[f"{name}_stderr"]
                axes.plot(x, rows[name], **style)
                low, high = (np.clip(rows[name] + side, 0, 1) for side in (-radius, radius))
                band(axes, x, low, high, style["color"])
        square = config.fixed_noise_dim if against == "m" else config.fixed_m
        if x.min() <= square <= x.max():
            axes.axvline(square, color=GREY, linestyle=":", label="D = m", zorder=1)
        axes.set(title=fixed, xlabel=_AXIS_NAMES[against])
        log_x(axes)
    label_rows(grid, ["error"])
    shared_legend(figure)
    return figure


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
        bottom.set(xlabel=_AXIS_NAMES[against], ylabel="largest of the m points")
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
        bottom.set(xlabel=_AXIS_NAMES[against], ylabel="test error")
    shared_legend(figure)
    return figure


def figure3(results: SurrogateResults) -> Figure:
    m = results.config.fixed_m
    title = f"Figure 3. The mean margin on the negated sample, Eq. (3), m = {m}"
    figure, grid = panels(title, 3, 3, height=1.45)
    for (top, middle, bottom), regime in zip(grid.T, REGIMES, strict=True):
        rows = results.series(regime)
        dims, low, high = rows["noise_dim"], "negated_margin_low", "negated_margin_high"
        exact = rows[f"{low}_exact"], rows[f"{high}_exact"]
        top.fill_between(dims, *exact, color=ink(0.15), label="exact 95% band of one trial")
        ends = "simulated 2.5% and 97.5% quantiles"
        for end in low, high:
            top.plot(dims, rows[end], "_", color=ORANGE, label=ends, **scaled(2.4))
        _against_law(top, rows, "negated_margin", "noise_dim")
        top.set(title=_scales(rows), ylabel="mean margin")
        _power_law(middle, rows, "negated_margin_std", "noise_dim")
        middle.set(ylabel="its standard deviation")
        _against_law(bottom, rows, "test_error", "noise_dim")
        bottom.set(xlabel=_AXIS_NAMES["noise_dim"], ylabel="test error", ylim=(-0.02, 0.52))
    shared_legend(figure)
    return figure


def _scales(rows: pd.DataFrame) -> str:
    """A panel title with these rows' signal and noise scales, k1² and k2²."""
    signal, noise = rows["k1"].iloc[0] ** 2, rows["k2_squared"].iloc[0]
    return f"k1² = {signal:.4g}, k2² = {noise:.4g}"


def _two_curves(results: SurrogateResults) -> list[tuple[pd.DataFrame, str, str]]:
    config, by_m, by_dim = results.config, results.series("vary_m"), results.series("vary_dim")
    return [
        (by_m, "m", f"D = {config.fixed_noise_dim}, {_scales(by_m)}"),
        (by_dim, "noise_dim", f"m = {config.fixed_m}, {_scales(by_dim)}"),
    ]


def _against_law(axes: Axes, rows: pd.DataFrame, value: str, against: str) -> None:
    x, radius = rows[against], Z * rows[f"{value}_stderr"]
    axes.plot(x, rows[f"{value}_exact"], color=GREY, label="exact law")
    label = "simulation, 95% confidence interval"
    axes.errorbar(x, rows[value], radius, color=BLUE, capsize=1.5, label=label, **POINTS)
    log_x(axes)


def _power_law(axes: Axes, rows: pd.DataFrame, value: str, against: str) -> None:
    _against_law(axes, rows, value, against)
    log_y(axes)
    x, side = (0.04, "left") if against == "m" else (0.96, "right")
    text = f"fitted exponent\n{exponent(rows, value, against).signed()}"
    axes.text(x, 0.95, text, transform=axes.transAxes, ha=side, va="top", color=BLUE, size=small())


def uniform_gap(results: SurrogateResults) -> Figure:
    config, series = results.config, results.config.series()
    title = f"The uniform-convergence gap, m = {config.fixed_m}, δ = {config.delta:g}"
    title += "\nMeans, with 95% confidence intervals"
    figure, grid = panels(title, 2, 2, height=2.0, least=2.4)
    by_ratio, *by_dim = grid.flat

    first, last = series["vary_ratio"][0], series["vary_ratio"][-1]
    settings = [dataclasses.replace(first, k1=k1) for k1 in np.geomspace(first.k1, last.k1, 120)]
    _panel(by_ratio, results.series("vary_ratio"), settings, "noise_ratio", config.delta)
    by_ratio.set(title=f"Against r, at D = {first.noise_dim:,}", xlabel="r = (k2/k1)⁴")
    for ratio, name in (1 / config.fixed_m, "k1² = √m·k2²"), (1.0, "k1² = k2²"):
        if first.noise_ratio <= ratio <= last.noise_ratio:
            by_ratio.axvline(ratio, color=GREY, **scaled(0.6))
            by_ratio.text(ratio * 1.15, 0.08, name, rotation=90, color=GREY, ha="left", va="bottom")

    for axes, (regime, condition) in zip(by_dim, _BY_DIM.items(), strict=True):
        rows, first = results.series(regime), series[regime][0]
        dims = np.geomspace(first.noise_dim, min(1e10, _BEYOND * config.margin_dims[-1]), 60)
        settings = [dataclasses.replace(first, noise_dim=round(dim)) for dim in dims]
        _panel(axes, rows, settings, "noise_dim", config.delta)
        axes.set(title=f"{condition}\n{_scales(rows)}", xlabel=_AXIS_NAMES["noise_dim"])
        if first.noise_ratio < 0.25:
            top = 0.4 if first.noise_ratio > 0.02 else 0.1
            axes.set_ylim(-0.04 * top, top)
    shared_legend(figure)
    return figure


def _panel(axes: Axes, rows: pd.DataFrame, line: list[Setting], against: str, delta: float) -> None:
    along = [getattr(setting, against) for setting in line]
    lower, upper = np.array([gap_bounds(setting, delta) for setting in line]).T
    label = "proved range of the gap"
    axes.fill_between(along, lower, upper, color=ink(0.15), ec=ink(0.4), label=label)
    limit = [min(1, setting.noise_ratio) for setting in line]
    axes.plot(along, limit, ":", color=ink(), label="min(1, r)")

    x = rows[against]
    axes.plot(x, rows["test_error"], color=GREEN, label="test error")
    for sample, colour, size in ("negated", BLUE, 1.8), ("reflected", ORANGE, 1.0):
        radius = Z * rows[f"{sample}_error_stderr"]
        style: dict[str, Any] = POINTS | {"markersize": scaled(size)["markersize"]}
        label = f"error on the {sample} sample"
        axes.errorbar(x, rows[f"{sample}_error"], radius, color=colour, label=label, **style)
    label = f"gap on the reflected sample, {1 - 2 * delta:.0%} quantile"
    axes.plot(x, rows["reflected_gap_quantile"], "x", c=ink(), zorder=3, label=label, **scaled(1.6))
    axes.set(ylabel="error, or gap", ylim=(-0.04, 1.04))
    log_x(axes)


_OF_THE_PAPER = figure1, figure2, figure3, uniform_gap
