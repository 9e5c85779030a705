"""Figure 4: errors and terms against the sample size, a column for each input dimension."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.experiments import SweepResults, compare_with_published
from uc_jax.experiments.intervals import exponent_over_seeds
from uc_jax.experiments.sweep import published
from uc_jax.experiments.sweep.measurements import TERMS
from uc_jax.figures.style import (
    CERTIFICATES,
    GREEN,
    RULE_COLOURS,
    log_y,
    panels,
    shared_legend,
    size_axis,
)


def figure4(results: SweepResults) -> Figure:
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
    size_axis(errors, config.sizes)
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
