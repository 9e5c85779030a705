"""The surrogate model's uniform-convergence gap: its proved bounds, and two bad samples' errors."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.experiments import SurrogateResults
from uc_jax.experiments.intervals import Z
from uc_jax.figures.style import BLUE, GREEN, GREY, ORANGE, POINTS, log_x, panels, shared_legend
from uc_jax.figures.surrogate import AXIS_NAMES, scales
from uc_jax.surrogate import Setting, gap_bounds

_BY_DIM = {
    "signal_stronger": "Theorem 1's condition k1² > k2²",
    "signal_dominant": "The stronger condition k1² > √m·k2²",
    "noise_stronger": "Lemma 1",
}
# The bounds need no simulation, so they extend to this multiple of the largest simulated D.
_BEYOND = 1000


def uniform_gap(results: SurrogateResults) -> Figure:
    config, series = results.config, results.config.series()
    title = f"The uniform-convergence gap, m = {config.fixed_m}, δ = {config.delta:g}"
    figure, grid = panels(title, 2, 2, height=2.0)
    by_ratio, *by_dim = grid.flat

    first, last = series["vary_ratio"][0], series["vary_ratio"][-1]
    settings = [dataclasses.replace(first, k1=k1) for k1 in np.geomspace(first.k1, last.k1, 120)]
    _panel(by_ratio, results.series("vary_ratio"), settings, "noise_ratio", config.delta)
    by_ratio.set(title=f"Against r, at D = {first.noise_dim:,}", xlabel="r = (k2/k1)⁴")
    for ratio, name in (1 / config.fixed_m, "k1² = √m·k2²"), (1.0, "k1² = k2²"):
        if first.noise_ratio <= ratio <= last.noise_ratio:
            by_ratio.axvline(ratio, color=GREY, linewidth=0.6)
            by_ratio.text(ratio * 1.15, 0.08, name, rotation=90, color=GREY, ha="left", va="bottom")

    for axes, (regime, condition) in zip(by_dim, _BY_DIM.items(), strict=True):
        rows, first = results.series(regime), series[regime][0]
        dims = np.geomspace(first.noise_dim, min(1e10, _BEYOND * config.margin_dims[-1]), 60)
        settings = [dataclasses.replace(first, noise_dim=round(dim)) for dim in dims]
        _panel(axes, rows, settings, "noise_dim", config.delta)
        axes.set(title=f"{condition}\n{scales(rows)}", xlabel=AXIS_NAMES["noise_dim"])
        if first.noise_ratio < 0.25:
            top = 0.4 if first.noise_ratio > 0.02 else 0.1
            axes.set_ylim(-0.04 * top, top)
    shared_legend(figure)
    return figure


def _panel(axes: Axes, rows: pd.DataFrame, line: list[Setting], against: str, delta: float) -> None:
    along = [getattr(setting, against) for setting in line]
    lower, upper = np.array([gap_bounds(setting, delta) for setting in line]).T
    axes.fill_between(along, lower, upper, color="0.85", ec="0.6", label="proved range of the gap")
    limit = [min(1, setting.noise_ratio) for setting in line]
    axes.plot(along, limit, ":", color="black", linewidth=1, label="min(1, r)")

    x = rows[against]
    axes.plot(x, rows["test_error"], color=GREEN, label="test error")
    for sample, colour, size in ("negated", BLUE, 4.5), ("reflected", ORANGE, 2.5):
        radius = Z * rows[f"{sample}_error_stderr"]
        style: dict[str, Any] = POINTS | {"markersize": size}
        label = f"error on the {sample} sample"
        axes.errorbar(x, rows[f"{sample}_error"], radius, color=colour, label=label, **style)
    label = f"gap on the reflected sample, {1 - 2 * delta:.0%} quantile"
    axes.plot(x, rows["reflected_gap_quantile"], "x", color="black", ms=4, zorder=3, label=label)
    axes.set(ylabel="error, or gap", ylim=(-0.04, 1.04))
    log_x(axes)
