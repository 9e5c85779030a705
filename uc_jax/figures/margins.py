"""The figures of a user's network: its margins, and each certificate against γ."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.bounds import Report
from uc_jax.figures.style import (
    BLUE,
    CERTIFICATES,
    GREY,
    MARKERS,
    ORANGE,
    log_x,
    panels,
    powers_of_ten,
    shared_legend,
)


def margins(report: Report) -> Figure:
    points = "test" if "test_margin_q50" in report.results else "training"
    figure, grid = panels(f"The margins of {len(report.margins):,} {points} points", 1, 2)
    density, share = grid.flat
    values = report.margins
    edges = np.histogram_bin_edges(values.astype(np.float32).astype(float), 60)
    if edges[0] < 0 < edges[-1]:
        # No bar holds both right and wrong points.
        width = edges[1] - edges[0]
        edges = width * np.arange(math.floor(edges[0] / width), math.ceil(edges[-1] / width) + 1)
    for part, colour, label in (values > 0, BLUE, "right"), (values <= 0, ORANGE, "wrong"):
        counts, _ = np.histogram(np.clip(values[part], edges[0], edges[-1]), edges)
        density.stairs(counts, edges, fill=True, color=colour, alpha=0.8, label=label)
    density.set(xlabel="margin", ylabel="points")
    density.legend()
    levels = np.linspace(0, 1, 501)
    share.plot(np.quantile(values, levels), levels, color=BLUE)
    share.axvline(0, color=GREY, linewidth=0.8)
    share.set(xlabel="γ", ylabel="share of margins below γ")
    return figure


def certificates(report: Report) -> Figure:
    figure, grid = panels(
        "Each certificate against the margin γ; a marker is its best", 1, 1, height=2.2, narrow=True
    )
    axes: Axes = grid[0, 0]
    rows = {row.name: row for row in report.rows}
    for name, (label, colour) in CERTIFICATES.items():
        if not (row := rows.get(f"{name}_certificate")):
            continue
        if curve := report.curves.get(row.name):
            shown = curve.margins >= min(curve.margins[-1] / 300, row.margin / 3)
            sizes = curve.log_sizes[shown] / math.log(10)
            axes.plot(curve.margins[shown], sizes, color=colour)
            axes.plot(row.margin, row.log10, f"{MARKERS[name]}-", color=colour, label=label)
        elif not math.isnan(row.log10):
            axes.axhline(row.log10, color=colour, linestyle="--", label=f"{label}, which has no γ")
    axes.axhline(0, color="black", linewidth=1, label="1: vacuous from here up")
    axes.set(xlabel="γ", ylabel="bound on the error, uncapped")
    log_x(axes)
    powers_of_ten(axes)
    shared_legend(figure)
    return figure
