"""The network experiment's figures: Figure 4, training curves, and the certificates."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.experiments import SweepResults, compare_with_published
from uc_jax.experiments.intervals import exponent_over_seeds
from uc_jax.experiments.sweep import published
from uc_jax.experiments.sweep.config import AXES
from uc_jax.experiments.sweep.measurements import CERTIFIED, TERMS
from uc_jax.experiments.sweep.stored import CURVE_SEED
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.folders import sweep_figures_folder
from uc_jax.figures.style import (
    BLUE,
    CERTIFICATES,
    GREEN,
    MARKERS,
    ORANGE,
    log_x,
    log_y,
    panels,
    powers_of_ten,
    shared_legend,
    value_axis,
)
from uc_jax.storage.destination import PathLike

_ROWS = {
    "test_error": "test error",
    "score": "validation error, or\nshare below margin",
    "covering_fixed": "covering term at\nthe fixed margin",
}
RULE_COLOURS = {"validation": BLUE, "margin": ORANGE}
_LINES = {"validation": "-", "margin": "--"}
_MARKERS = {"validation": "o", "margin": "s"}


def draw_sweep(results: SweepResults, out: PathLike) -> dict[str, Path]:
    """Draws `figure4`, `training_curves` and `sweep_certificates`, as PNG and PDF.

    Args:
        results: the outcome of `run_sweep`.
        out: the folder to write to. Each varied setting gets a folder in it, such as `width=100`.

    Returns:
        The path of each PNG, by its name.
    """
    return save_figures(sweep_figures(results), sweep_figures_folder(results.config, out))


def sweep_figures(results: SweepResults) -> Figures:
    for setting, part in results.by_setting().items():
        for name, figure in drawn(part, figure4, training_curves, sweep_certificates):
            yield f"{setting}/{name}".lstrip("/"), figure


def figure4(results: SweepResults) -> Figure:
    """Errors and terms against the sample size, with a column for each input dimension."""
    config = results.config
    terms = [term for term in TERMS if term != "rademacher" or config.depth == 2]
    title = (
        f"Figure 4. Errors and terms against m: the mean and range of {config.seeds} seeds\n"
        "Solid terms are at the median margin; numbers are their slopes"
    )
    upper = 1 + results.table["witness_error"].notna().any()
    figure, grid = panels(
        title,
        upper + len(terms),
        len(config.input_dims),
        height=1.2,
        sharex=True,
        sharey="row",
    )
    for column, input_dim in zip(grid.T, config.input_dims, strict=True):
        errors, by_term = column[0], column[upper:]
        for rule in config.stopping:
            rows, colour = results.stopped(input_dim, rule), RULE_COLOURS[rule]
            solid = "o-" if rule == "validation" else "s-"
            band(errors, rows, "test_error", colour, solid, f"{rule} stopping")
            band(errors, rows, "checkpoint_certificate", GREEN, "^-", "checkpoint certificate")
            for witness in column[1:upper]:
                band(witness, rows, "witness_error", colour, solid)
            for axes, term in zip(by_term, terms, strict=True):
                label = f"{rule} stopping, term at margin {config.margin:g}"
                band(axes, rows, f"{term}_fixed", colour, solid + "-", label, geometric=True)
                band(axes, rows, f"{term}_median", colour, solid, geometric=True)
                _slope(axes, rows, f"{term}_median", rule)
        errors.set_title(f"input dimension {input_dim}")
        by_term[-1].set_xlabel("sample size m")
        if input_dim == published.INPUT_DIM:
            panel_of = {f"{term}_fixed": axes for term, axes in zip(terms, by_term, strict=True)}
            _published(results, panel_of | {"test_error": errors})

    errors = grid[0, 0]
    errors.set_ylabel("test error")
    for witness in grid[1:upper, 0]:
        witness.set(ylabel="error on the\nbad sample", ylim=(-0.04, 1.04))
    for row, term in zip(grid[upper:], terms, strict=True):
        row[0].set_ylabel(f"{CERTIFICATES[term][0]} term")
        _fit_to_lines(row)
    value_axis(errors, config.sizes)
    shared_legend(figure)
    return figure


def band(
    axes: Axes,
    rows: pd.DataFrame,
    value: str,
    colour: str,
    style: str,
    label: str | None = None,
    *,
    geometric: bool = False,
) -> None:
    """Plots the mean of column `value` over seeds against m, and shades its range."""
    rows = rows[rows[value] > 0] if geometric else rows.dropna(subset=value)
    if rows.empty:
        return
    by_size = rows[value].groupby(rows["m"])
    mean = np.exp(np.log(rows[value]).groupby(rows["m"]).mean()) if geometric else by_size.mean()
    axes.fill_between(mean.index, by_size.min(), by_size.max(), color=colour, alpha=0.13, lw=0)
    axes.plot(mean.index, mean, style, color=colour, markersize=2, linewidth=0.9, label=label)


def _slope(axes: Axes, rows: pd.DataFrame, value: str, rule: str) -> None:
    y = 0.99 if rule == "validation" else 0.88
    text = exponent_over_seeds(rows, value).signed()
    style = {"color": RULE_COLOURS[rule], "va": "top", "fontsize": "small"}
    axes.text(0.03, y, text, style, transform=axes.transAxes)


def _fit_to_lines(row: np.ndarray) -> None:
    """Sets a log scale that fits the mean lines and the slope labels, ignoring outlying seeds."""
    means = [y for axes in row for line in axes.lines for y in line.get_ydata()]
    if means:
        room = max(2.0, max(means) / min(means)) ** 0.15
        row[0].set_ylim(min(means) / room, max(means) * room**3)
        log_y(max(row, key=lambda axes: axes.dataLim.ymax))


def _published(results: SweepResults, panel_of: dict[str, Axes]) -> None:
    label = f"{published.CREDIT}: one run, margin stopping"
    for quantity, rows in compare_with_published(results).groupby("quantity"):
        axes = panel_of[str(quantity)]
        axes.plot(rows["m"], rows["published"], "x", color="black", ms=4, zorder=3, label=label)


def training_curves(results: SweepResults) -> Figure:
    """The curves of a few runs, with the epoch that each stopping rule kept."""
    config, runs = results.config, results.table.set_index(list(AXES))
    sizes = sorted({config.sizes[0], config.sizes[len(config.sizes) // 2], config.sizes[-1]})
    title = f"Training curves of seed {CURVE_SEED}: a marker is the epoch that the rule kept"
    figure, grid = panels(title, len(_ROWS), len(config.input_dims), height=1.3, sharex="col")
    for column, input_dim in zip(grid.T, config.input_dims, strict=True):
        for m, colour in zip(sizes, (BLUE, GREEN, ORANGE), strict=False):
            for rule in config.stopping:
                run = input_dim, rule, m, CURVE_SEED
                if run not in results.curves or runs.loc[run, "status"] == "diverged":
                    continue
                history = results.curves[run].set_index("epoch")
                for axes, value in zip(column, _ROWS, strict=True):
                    curve = history[value].dropna()
                    kept = list(curve.index == runs.loc[run, "best_epoch"])
                    style = {"color": colour, "ls": _LINES[rule], "marker": _MARKERS[rule]}
                    axes.plot(curve, markevery=kept, label=f"m = {m}, {rule} stopping", **style)
        column[0].set_title(f"dimension {input_dim}")
        longest = max([5, *(line.get_xdata()[-1] for line in column[1].lines)])
        column[-1].set(xlabel="epoch", xlim=(0.9, 1.15 * longest))
        log_x(column[-1])
    for axes, label in zip(grid[:, 0], _ROWS.values(), strict=True):
        axes.set_ylabel(label)
    shared_legend(figure)
    return figure


def sweep_certificates(results: SweepResults) -> Figure:
    """The certificates, with every constant, beside the terms that the paper plots."""
    config = results.config
    title = "Certificates with every constant, and the terms:\ngeometric means over seeds"
    shape = len(config.stopping), len(config.input_dims)
    figure, grid = panels(title, *shape, height=1.7, sharex=True, sharey=True)
    for row, rule in zip(grid, config.stopping, strict=True):
        for axes, input_dim in zip(row, config.input_dims, strict=True):
            runs = results.stopped(input_dim, rule)
            for name in CERTIFIED:
                label, colour = CERTIFICATES[name]
                lines = [(runs[f"{name}_certificate_log10"], "-", f"{label} certificate")]
                if name in TERMS:
                    term = runs[f"{name}_median"]
                    lines.append((np.log10(term.where(term > 0)), ":", f"{label} term"))
                for logs, dashes, text in lines:
                    if len(mean := logs.groupby(runs["m"]).mean().dropna()):
                        axes.plot(
                            mean, dashes, color=colour, marker=MARKERS[name], ms=2, label=text
                        )
            axes.axhline(0, color="black", linewidth=1, label="1: vacuous from here up")
            axes.set_title(f"input dimension {input_dim}\n{rule} stopping")
        row[0].set_ylabel("uncapped size")
    for axes in grid[-1]:
        axes.set_xlabel("sample size m")
    value_axis(grid[0, 0], config.sizes)
    powers_of_ten(grid[0, 0])
    shared_legend(figure)
    return figure
