"""Colours, panels, axes and legends that the figures share, under the caller's `rcParams`."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
import numpy as np
from matplotlib import rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from uc_jax.figures.fitting import NamedTicks, inches, wrap

# Places in the colour cycle, named by the colours that ours has there.
BLUE, ORANGE, GREEN, PURPLE, YELLOW = (f"C{place}" for place in range(5))
# This shows on a white background and on a black one.
GREY = "0.42"
CERTIFICATES = {
    "covering": ("covering", BLUE),
    "pac_bayes": ("PAC-Bayes", ORANGE),
    "rademacher": ("Rademacher", GREEN),
    "frobenius": ("Frobenius", PURPLE),
    "vc": ("VC", YELLOW),
    "holdout": ("hold-out", GREY),
}
POINTS: dict[str, Any] = {"marker": "o", "linestyle": "none"}
# A certificate's lines differ in their markers too, for print without colour.
MARKERS = dict(zip(CERTIFICATES, "os^DvP", strict=True))
# In inches: a column of a one-column paper, and of a two-column one. Text has its printed size.
WIDE, NARROW = 5.5, 3.25
# What a page leaves for the panels.
_PAGE_HEIGHT = 7.0
# In points.
_FONT_SIZE, _LEAST_FONT_SIZE = 7.5, 6.0
_BAND_ALPHA = 0.15
# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_PALETTE = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999933", "#882255"
_FOR_PAPER: dict[str, Any] = {
    "font.size": _FONT_SIZE,
    "axes.titlesize": "medium",
    "figure.titleweight": "bold",
    "axes.prop_cycle": rcsetup.cycler(color=_PALETTE),
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.0,
    "lines.markersize": 2.5,
    "lines.markeredgewidth": 0.7,
    **{
        f"{axis}tick.major.{name}": value
        for axis in "xy"
        for name, value in {"size": 2.0, "width": 0.6, "pad": 2.0}.items()
    },
    # TrueType. Matplotlib's default is Type 3, which venues reject.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
}

# A switch that is set to its default looks unset, so these give way to any style of the caller's.
_SWITCHES = {
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def is_set(name: Any) -> bool:
    """Whether the caller has chosen this one of the `rcParams`."""
    value, default = matplotlib.rcParams[name], matplotlib.rcParamsDefault[name]
    # A size that the caller set to Matplotlib's own, such as 10 points, is another object.
    return value is not default if isinstance(default, float) else value != default


def paper_style() -> AbstractContextManager[None]:
    """Our settings for a paper, wherever the caller has left Matplotlib's default."""
    size = matplotlib.rcParams["font.size"] if is_set("font.size") else _FONT_SIZE
    smaller = max(size / 1.2, min(size, _LEAST_FONT_SIZE))
    ours = _FOR_PAPER | {"grid.color": ink(0.1)}
    ours |= dict.fromkeys(["legend.fontsize", "xtick.labelsize", "ytick.labelsize"], smaller)
    if not any(map(is_set, [*ours, "figure.figsize", "font.family"])):
        ours |= _SWITCHES
    if is_set("figure.figsize"):
        ours["figure.titlesize"] = "medium"
    unset: Any = {name: value for name, value in ours.items() if not is_set(name)}
    return matplotlib.rc_context(unset)


def ink(strength: float = 1.0) -> str:
    """The text's colour, or a share of it over the panels' background."""
    rc = matplotlib.rcParams
    text = np.array(to_rgb(rc["text.color"]))
    behind = 1 - text.round() if rc["axes.facecolor"] == "none" else to_rgb(rc["axes.facecolor"])
    return to_hex(tuple(strength * text + (1 - strength) * np.array(behind)))


def scaled(factor: float) -> dict[str, Any]:
    """A line's keywords, for a multiple of the usual width and marker size."""
    rc = matplotlib.rcParams
    return {
        "linewidth": factor * rc["lines.linewidth"],
        "markersize": factor * rc["lines.markersize"],
    }


def small() -> float:
    """The size of notes inside a panel, in points, which is a legend's."""
    return FontProperties(size=matplotlib.rcParams["legend.fontsize"]).get_size_in_points()


def plain(name: Hashable, most: int = 40) -> str:
    """A user's name, cut short to `most` letters, in which a dollar sign starts no formula."""
    text, half = " ".join(str(name).split()), most // 2
    return (text if len(text) <= most else f"{text[: half - 1]}…{text[-half:]}").replace("$", r"\$")


class PaperFigure(Figure):
    """A figure that embeds TrueType fonts, whoever saves it."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with paper_style():
            super().savefig(*arguments, **options)


def figure_width(*, narrow: bool = False) -> float:
    """The caller's width in inches, or else a paper's column."""
    if is_set("figure.figsize"):
        return matplotlib.rcParams["figure.figsize"][0]
    return NARROW if narrow else WIDE


def font_scale() -> float:
    """How much more room text takes than at our own size."""
    return matplotlib.rcParams["font.size"] / _FONT_SIZE


def panels(
    title: str,
    rows: int,
    columns: int,
    *,
    height: float = 1.8,
    least: float = 1.3,
    narrow: bool = False,
    sharex: bool | str = False,
    sharey: bool | str = False,
) -> tuple[Figure, np.ndarray]:
    """A titled figure and its (rows, columns) array of axes.

    Columns that do not fit the width continue in another block of rows below.

    Args:
        title: the figure's title.
        rows: the number of rows.
        columns: the number of columns.
        height: a row's height in inches, at our own font size. A smaller panel is lower.
        least: the least width of a column, likewise.
        narrow: whether our own width is that of a two-column paper.
        sharex: True if all panels share the x axis, or "col" if each column's do.
        sharey: True if all panels share the y axis, or "row" if each row's do.
    """
    width, scale = figure_width(narrow=narrow), font_scale()
    blocks = -(-columns // max(1, int(width / (least * scale))))
    across = -(-columns // blocks)
    if blocks > 1 and across > 1:
        height = min(height, _PAGE_HEIGHT / (rows * blocks * scale))
    if rows * blocks > 1 and is_set("figure.figsize"):
        height = min(height, (0.9 if across > 1 else 0.62) * width / across / scale)
    figure = PaperFigure((width, 1), layout="constrained")
    FigureCanvasAgg(figure)
    wrap(heading := figure.suptitle(title), width - 0.1)
    figure.set_figheight(scale * (height * rows * blocks + 0.3 * blocks) + inches(heading)[1])

    cells, grid = figure.add_gridspec(rows * blocks, across), np.empty((rows, columns), object)
    for row, column in np.ndindex(rows, columns):
        block, place = divmod(column, across)
        axes = grid[row, column] = figure.add_subplot(
            cells[block * rows + row, place],
            sharex=grid[0, column if sharex == "col" else 0] if sharex else None,
            sharey=grid[row if sharey == "row" else 0, 0] if sharey else None,
        )
        axes.tick_params(
            labelbottom=not sharex or row == rows - 1, labelleft=not (sharey and place)
        )
        axes.yaxis.offsetText.set_visible(not (sharey and place))
    _take_callers_height(figure)
    return figure, grid


def _take_callers_height(figure: Figure) -> None:
    """A figure of one panel has the caller's whole size, if there is one."""
    if len(figure.axes) == 1 and is_set("figure.figsize"):
        figure.set_figheight(matplotlib.rcParams["figure.figsize"][1])


def label_rows(grid: Iterable[np.ndarray], labels: Sequence[str]) -> None:
    """Names each row of panels, at the left of every block."""
    for row, label in zip(grid, labels, strict=True):
        for axes in row:
            if axes.get_subplotspec().is_first_col():
                axes.set_ylabel(label)


def band(axes: Axes, x: ArrayLike, low: ArrayLike, high: ArrayLike, colour: str) -> None:
    """Shades the intervals of a curve. One with no neighbour, which has no area, is a bar."""
    x, low, high = (np.asarray(values, float) for values in (x, low, high))
    known = np.pad(np.isfinite(high - low), 1)
    if (alone := known[1:-1] & ~known[:-2] & ~known[2:]).any():
        axes.vlines(x[alone], low[alone], high[alone], colour, alpha=0.5)
    if (known[1:-1] & ~alone).any():
        axes.fill_between(x, low, high, color=colour, alpha=_BAND_ALPHA, linewidth=0)


def log_x(axes: Axes) -> None:
    axes.set_xscale("log")
    _plain_ticks(axes.xaxis)


def log_y(axes: Axes) -> None:
    """Makes the y axis logarithmic. Call it after plotting."""
    # Matplotlib cannot put an axis with no positive value on a log scale.
    if axes.dataLim.ymax > 0:
        axes.set_yscale("log")
        _plain_ticks(axes.yaxis)


def value_axis(axes: Axes, values: Sequence[float]) -> None:
    """An x axis with these sorted values as ticks. It is logarithmic if they are all positive."""
    if values[0] > 0:
        axes.set(xscale="log", xlim=(values[0] / 1.25, values[-1] * 1.25))
    elif values[0] == 0 and len(values) > 2 and values[-1] > 30 * values[1]:
        # Zero beside several powers of ten, as weight decays are.
        axes.set_xscale("symlog", linthresh=values[1])
        axes.set_xlim(-0.2 * values[1], 1.25 * values[-1])
    axes.set_xticks(values[:: -(-len(values) // 12)])
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:.0f}" if 1e3 <= x < 1e7 else f"{x:.3g}")
    axes.set_xticks([], minor=True)


def name_ticks(axis: Axis, names: Sequence[str]) -> None:
    """Labels the places 0, 1, ... of an axis."""
    axis.set_major_locator(NamedTicks(range(len(names))))
    axis.set_major_formatter(lambda x, _: names[int(x)] if x in range(len(names)) else "")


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


def shared_legend(figure: Figure, bands: str = "", notes: Sequence[str] = ()) -> None:
    """One legend under the figure, with each label once, in as many columns as fit.

    `bands` says what the shaded bands are, and `notes` head the legend. Both thus outlast a title
    that the caller removes.
    """
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if bands:
        entries[bands] = Patch(color=ink(), alpha=_BAND_ALPHA, linewidth=0)
    if not (entries or notes):
        return
    rc, room = matplotlib.rcParams, figure.get_figwidth() - 0.15
    handle = (rc["legend.handlelength"] + rc["legend.handletextpad"]) * small() / 72
    spacing = rc["legend.columnspacing"] * small() / 72
    texts = [figure.text(0, 0, label, size=small()) for label in entries]
    for text in texts:
        wrap(text, room - handle)
    sizes = np.array([inches(text) for text in texts]).reshape(-1, 2)
    sizes += handle + spacing, rc["legend.labelspacing"] * small() / 72
    for count in range(max(len(texts), 1), 0, -1):
        columns = np.array_split(sizes, count)
        if sum(column[:, 0].max(initial=0) for column in columns) - spacing <= room:
            break
    labels = [text.get_text() for text in texts]
    for text in texts:
        text.remove()
    legend = figure.legend(list(entries.values()), labels, loc="outside lower center", ncols=count)
    height = max(column[:, 1].sum() for column in columns)
    if notes:
        legend.set_title(". ".join(notes) + ".", FontProperties(size=small()))
        wrap(legend.get_title(), room - 0.1)
        height += inches(legend.get_title())[1]
    figure.set_figheight(figure.get_figheight() + height)
    # A legend that would take most of that size goes below it.
    if height < rc["figure.figsize"][1] / 2.5:
        _take_callers_height(figure)
