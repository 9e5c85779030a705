"""The tables, figures and page of a network's bounds."""

import collections
import math
from pathlib import Path

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.bounds import Report
from uc_jax.bounds.table import LAYER_ROW, MEANINGS, rounded_up
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.page import report_folder, write_page
from uc_jax.figures.style import (
    BLUE,
    CERTIFICATES,
    GREY,
    MARKERS,
    ORANGE,
    ink,
    log_x,
    log_y,
    panels,
    powers_of_ten,
    scaled,
    shared_legend,
)
from uc_jax.runs import describe_environment
from uc_jax.storage.destination import PathLike
from uc_jax.storage.files import inert, write_table, write_text

_ERRORS = {"train_error": "training", "test_error": "test"}
# Each panel's title, and its rows for the weights and for their distance from the reference.
_PANELS = {
    "spectral norm": ("spectral", "distance_spectral"),
    "Frobenius norm": ("frobenius", "distance_frobenius"),
    "(2,1) norm": ("norm_2_1", "distance_2_1"),
}


def write_bounds_report(report: Report, out: PathLike) -> Path:
    """Writes `bounds.csv`, `bounds.tex`, the figures and `report.html`, as `uc-jax bounds` does.

    Args:
        report: the outcome of `bounds.report`.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = report_folder(out, "bounds")
    write_table(folder / "bounds.csv", inert(report.to_frame()))
    write_text(folder / "bounds.tex", report.to_latex())
    table = report.formatted()
    shown = dict(zip(table["name"], table["value"], strict=True))
    return write_page(
        folder,
        "bounds",
        save_figures(bounds_figures(report), folder),
        headline=headline(report),
        errors={points: shown[name] for name, points in _ERRORS.items() if name in shown},
        rows=table.to_dict("records"),
        facts=report.facts,
        meanings=MEANINGS,
        environment=describe_environment(),
    )


def headline(report: Report) -> str:
    """The certificate to quote, in a sentence.

    It is the hold-out certificate if there is one. Otherwise it is the least of all, and since
    that choice depends on the data, it holds with the sum of their δ.
    """
    rows = [x for x in report.rows if x.kind == "certificate" and not math.isnan(x.value)]
    if not rows:
        return "This report has no certificate, so it sets no limit on the network's true error."
    held_out = [x for x in rows if x.name == "holdout_certificate"]
    rows = held_out or rows
    best, delta = min(rows, key=lambda row: row.value), math.fsum(row.delta for row in rows)
    if best.value < 1 and delta < 1:
        among = f", the least of {len(rows)}" * (len(rows) > 1)
        # The note may say that the test points are not distributed as the training points are.
        note = f": {best.note}" * bool(best.note)
        return (
            f"The network's true error is at most {rounded_up(best.value)}, except with "
            f"probability δ = {delta:g} ({best.name}{among}{note})."
        )
    if any(x.value < 1 for x in report.rows if x.kind == "certificate"):
        return "Some certificates are below 1. The table gives each with its own δ."
    advice = "" if held_out else " Test points would give a hold-out certificate."
    return f"Every certificate is vacuous: none limits the true error to less than 1.{advice}"


def bounds_figures(report: Report) -> Figures:
    has_data = {
        margins: len(report.margins),
        certificates: report.curves,
        depth: layer_norms(report),
    }
    return drawn(report, *(draw for draw, data in has_data.items() if data))


def margins(report: Report) -> Figure:
    points = "test" if "test_margin_q50" in report.results else "training"
    figure, grid = panels(f"The margins of {len(report.margins):,} {points} points", 1, 2, least=2)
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
    share.axvline(0, color=GREY, **scaled(0.8))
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
            best = {"marker": MARKERS[name], "markersize": scaled(1.4)["markersize"]}
            axes.plot(row.margin, row.log10, color=colour, label=label, **best)
        elif not math.isnan(row.log10):
            axes.axhline(row.log10, color=colour, linestyle="--", label=f"{label}, which has no γ")
    axes.axhline(0, color=ink(), label="1: vacuous from here up")
    axes.set(xlabel="γ", ylabel="bound on the error, uncapped")
    log_x(axes)
    powers_of_ten(axes)
    shared_legend(figure)
    return figure


def layer_norms(report: Report) -> dict[str, dict[int, float]]:
    """The positive values of each of the figure's norms, by layer."""
    found: dict[str, dict[int, float]] = collections.defaultdict(dict)
    for row in report.rows:
        if (match := LAYER_ROW.fullmatch(row.name)) and row.value > 0:
            found[match[2]][int(match[1])] = row.value
    return {name: found[name] for names in _PANELS.values() for name in names if found[name]}


def depth(report: Report) -> Figure:
    norms = layer_norms(report)
    shown = {title: names for title, names in _PANELS.items() if norms.keys() & names}
    figure, grid = panels("Each layer's norms", len(shown), 1, height=1.1, narrow=True, sharex=True)
    for axes, (title, names) in zip(grid.flat, shown.items(), strict=True):
        own, moved = (norms.get(name, {}) for name in names)
        if own:
            axes.plot([*own], [*own.values()], "o-", color=BLUE, label="the weights")
        # With no initial weights, the distances are the norms again.
        if moved and moved != own:
            label = "their distance from the start"
            axes.plot([*moved], [*moved.values()], "s-", color=ORANGE, label=label)
        axes.set(ylabel=title)
        log_y(axes)
    grid[-1, 0].set(xlabel="layer, in the order of computation")
    grid[-1, 0].xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    shared_legend(figure)
    return figure
