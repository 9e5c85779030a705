"""Colours, axes and legends that the figures share."""

import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, PURPLE, GREY = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#555555"
RULE_COLOURS = {"validation": BLUE, "margin": ORANGE}
CERTIFICATES = {
    "covering": ("covering", BLUE),
    "pac_bayes": ("PAC-Bayes", ORANGE),
    "rademacher": ("Rademacher", GREEN),
    "frobenius": ("Frobenius", PURPLE),
    "vc": ("VC", "#E69F00"),
    "holdout": ("hold-out", GREY),
}
POINTS: dict[str, Any] = {"marker": "o", "markersize": 2.5, "linestyle": "none"}
# A certificate's lines differ in their markers too, for print without colour.
MARKERS = dict(zip(CERTIFICATES, "os^DvP", strict=True))
# In inches: a column of a one-column paper, and of a two-column one. Text has its printed size.
WIDE, NARROW = 5.5, 3.25
_FOR_PAPER: Any = {
    "font.size": 7.5,
    "axes.titlesize": "medium",
    "figure.titlesize": "large",
    "legend.fontsize": "small",
    "legend.frameon": False,
    "xtick.labelsize": "small",
    "ytick.labelsize": "small",
    "axes.linewidth": 0.6,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.0,
    "lines.markersize": 3.5,
    "lines.markeredgewidth": 0.7,
    # TrueType. Matplotlib's default is Type 3, which venues reject.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
}
# About this many letters of a legend, and of a title, fit in an inch.
_LEGEND_LETTERS, _TITLE_LETTERS = 22, 12.5


def paper_style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(_FOR_PAPER)


class PaperFigure(Figure):
    """A figure that embeds TrueType fonts, whoever saves it."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with paper_style():
            super().savefig(*arguments, **options)


def panels(
    title: str,
    rows: int,
    columns: int,
    *,
    height: float = 1.8,
    narrow: bool = False,
    **sharing: Any,
) -> tuple[Figure, np.ndarray]:
    """A titled figure and its (rows, columns) array of axes, with each row `height` inches high."""
    width = NARROW if narrow else max(WIDE, 1.3 * columns)
    lines = [textwrap.fill(line, round(_TITLE_LETTERS * width)) for line in title.splitlines()]
    figure = PaperFigure((width, height * rows + 0.5), layout="constrained")
    figure.suptitle("\n".join(lines), fontweight="bold")
    grid = figure.subplots(rows, columns, squeeze=False, **sharing)
    for axes in grid.flat:
        axes.grid(color="0.9")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
        # Ticks are made when they are drawn, which may be under other settings.
        axes.tick_params(labelsize=axes.xaxis.label.get_size() / 1.2, length=2, width=0.6, pad=2)
    return figure, grid


def log_x(axes: Axes) -> None:
    axes.set_xscale("log")
    _plain_ticks(axes.xaxis)


def log_y(axes: Axes) -> None:
    """Makes the y axis logarithmic. Call it after plotting."""
    # Matplotlib cannot put an axis with no positive value on a log scale.
    if axes.dataLim.ymax > 0:
        axes.set_yscale("log")
        _plain_ticks(axes.yaxis)


def size_axis(axes: Axes, sizes: Sequence[int]) -> None:
    """A logarithmic x axis with a few of the sample sizes as its ticks."""
    ticks = sizes[:: -(-len(sizes) // 3)]
    axes.set(xscale="log", xlim=(sizes[0] / 1.25, sizes[-1] * 1.25))
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xticks([], minor=True)


def powers_of_ten(axes: Axes) -> None:
    """Labels a y axis of log10 values with the values themselves, which may overflow a float."""
    axes.yaxis.set_major_locator(ticker.MaxNLocator(7, integer=True))
    axes.yaxis.set_major_formatter(
        lambda log, _: f"{10**log:.3g}" if -3 <= log <= 2 else f"$10^{{{log:g}}}$"
    )


def _plain_ticks(axis: Axis) -> None:
    """Labels a log axis with plain numbers, such as 0.5 and 200, where its range allows."""
    low, high = axis.get_view_interval()
    if high / low < 5:
        axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    elif high / low < 120:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(lambda value, _: _tick(value, powers=high / low >= 120))
    axis.set_minor_locator(ticker.NullLocator())


def _tick(value: float, *, powers: bool) -> str:
    if powers and value > 0 and not 1e-3 <= value <= 1e3:
        return f"$10^{{{round(np.log10(value))}}}$"
    return f"{value:g}"


def shared_legend(figure: Figure) -> None:
    """One legend under the figure, with each label once."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries:
        room = _LEGEND_LETTERS * figure.get_figwidth() // (max(map(len, entries)) + 8)
        columns = int(np.clip(room, 1, len(entries)))
        figure.legend(entries.values(), entries.keys(), loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 0.12 * -(-len(entries) // columns))
