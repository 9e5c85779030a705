"""The tables, figures and page of a network's bounds."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.bounds import Report
from uc_jax.bounds.table import LAYER_ROW, WEIGHTS_ALONE, rounded_up
from uc_jax.figures.drawing import Figures, drawn, remove_others, save_figures
from uc_jax.figures.geometry import DRAWERS, details_of
from uc_jax.figures.layers import depth, depth_panels, spectra, with_spectra
from uc_jax.figures.losses import classes_figure, predictions_figure
from uc_jax.figures.page import report_folder, write_page
from uc_jax.figures.style import (
    BLUE,
    CERTIFICATES,
    GREY,
    MARKERS,
    ORANGE,
    ink,
    log_x,
    panels,
    powers_of_ten,
    scaled,
    shared_legend,
)
from uc_jax.runs import describe_environment
from uc_jax.storage.destination import PathLike
from uc_jax.storage.files import inert, write_json, write_table, write_text
from uc_jax.storage.ownership import is_ours

_ERRORS = {"train_error": "training", "test_error": "test"}
_BY_CLASS = "per_class", "class_errors", "class_counts"


def write_bounds_report(report: Report, out: PathLike) -> Path:
    """Writes `bounds.csv`, `.tex` and `.json`, `layers.csv`, the figures and `report.html`.

    Args:
        report: the outcome of `bounds.report`.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = report_folder(out, "bounds")
    write_table(folder / "bounds.csv", inert(report.to_frame()))
    write_text(folder / "bounds.tex", report.to_latex())
    write_json(folder / "bounds.json", _record(report))
    _write_tables(report, folder)
    pictures = save_figures(bounds_figures(report), folder)
    remove_others(
        pictures,
        "|".join(["documents|predictions|classes|margins|certificates|depth|spectra", *DRAWERS]),
    )
    table = report.formatted()
    if is_alone := WEIGHTS_ALONE in report.facts:
        table = table[~table["name"].str.fullmatch(LAYER_ROW)]
    shown = {x: value for x, value in table[["name", "value"]].to_numpy() if value != "n/a"}
    return write_page(
        folder,
        "bounds",
        pictures,
        headline=report.headline(),
        report=report,
        classes=_class_lines(report),
        errors={points: shown[name] for name, points in _ERRORS.items() if name in shown},
        rows=table.to_dict("records"),
        alone=is_alone,
        layers=report.formatted_layers(every_column=True).reset_index().to_dict("split"),
        facts=report.facts,
        meanings=report.meanings,
        environment=describe_environment(),
    )


def _write_tables(report: Report, folder: Path) -> None:
    """`layers.csv`, `spectra.csv` with a line for each singular value, and measures' details."""
    frame, details = report.layers(), details_of(report)
    values = with_spectra(frame).reindex(columns=["singular_values"]).explode("singular_values")
    tables = {
        "layers.csv": frame.drop(columns="singular_values", errors="ignore"),
        "spectra.csv": values.astype(float).rename(columns={"singular_values": "singular_value"}),
    }
    tables = {name: inert(table.reset_index()) for name, table in tables.items()}
    for name, table in (tables | {f"{x}.csv": details.get(x, frame[:0]) for x in DRAWERS}).items():
        if len(table):
            write_table(folder / name, table)
        elif (folder / name).exists() and is_ours(folder / name):
            (folder / name).unlink()


def _record(report: Report) -> dict[str, Any]:
    """What `bounds.json` holds, under the names that a stored certificate has."""
    values = {row.name: row.value for row in report.rows if not math.isnan(row.value)}
    deltas = [row.delta for row in report.rows if not math.isnan(row.delta)]
    by_label = {name: getattr(report, name) for name in _BY_CLASS}
    return {
        "headline": report.headline(),
        "loss": report.loss.name,
        "loss_words": report.loss.words,
        "upper": report.loss.upper,
        "delta": max(deltas, default=None),
        **{name: values.get(name) for name in ("holdout_certificate", *_ERRORS)},
        **{x: getattr(report, x) for x in ("unit", "n", "baseline", "at_upper", "balanced")},
        **{name: {str(k): v for k, v in x.items()} or None for name, x in by_label.items()},
    }


def _class_lines(report: Report) -> list[list[str]]:
    """Each class's label, limit, test error and count, with the largest limit first."""
    lines = []
    for label, limit in sorted(report.per_class.items(), key=lambda pair: -pair[1]):
        error, count = report.class_errors[label], report.class_counts[label]
        measured = "n/a" if error is None else f"{error:.4g}"
        lines.append([str(label), rounded_up(limit), measured, f"{count:,}"])
    return lines


def bounds_figures(report: Report) -> Figures:
    has_data = {
        documents: report.test_losses is not None,
        predictions: report.predictions,
        classes: report.per_class,
        margins: len(report.margins),
        certificates: report.curves,
        depth: depth_panels(layers := report.layers()),
        spectra: len(with_spectra(layers)),
        **{DRAWERS[name]: True for name in details_of(report)},
    }
    return drawn(report, *(draw for draw, data in has_data.items() if data))


def documents(report: Report) -> Figure:
    assert report.test_losses is not None
    title = f"The loss of each of {len(report.test_losses):,} test documents"
    figure, grid = panels(title, 1, 1, height=2, narrow=True)
    axes, values = grid[0, 0], {row.name: row.value for row in report.rows}
    axes.hist(report.test_losses.astype(np.float32).astype(float), 50, color=BLUE, alpha=0.6)
    axes.locator_params("y", integer=True)
    for value, colour, style, label in [
        (values.get("test_error"), ink(), "-", "their mean"),
        (values.get("holdout_certificate"), ORANGE, "-", "the certificate"),
        (report.baseline, GREY, "--", "the best constant"),
    ]:
        if value is not None and not math.isnan(value):
            axes.axvline(value, color=colour, linestyle=style, label=label)
    axes.set(xlabel="bits per token", ylabel="documents")
    shared_legend(figure)
    return figure


def predictions(report: Report) -> Figure:
    assert report.predictions
    outputs, targets, points = report.predictions
    return predictions_figure(outputs, targets, report.loss, f"{points} points")


def classes(report: Report) -> Figure:
    return classes_figure(report.per_class, report.class_errors, report.class_counts)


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
