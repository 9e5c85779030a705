"""Each layer's norms and fits along the depth, and its spectrum."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.figure import Figure

from uc_jax.bounds import Report
from uc_jax.bounds.table import WEIGHTS_ALONE
from uc_jax.figures.style import (
    BLUE,
    ORANGE,
    log_x,
    log_y,
    panels,
    plain,
    scaled,
    shared_legend,
    small,
)
from uc_jax.measures.weights_alone import RESHAPED

# Each panel's title, and its columns for the weights and for their distance from the reference.
_PANELS = {
    "spectral norm": ("spectral", "distance_spectral"),
    "Frobenius norm": ("frobenius", "distance_frobenius"),
    "(2,1) norm": ("norm_2_1", "distance_2_1"),
    "stable rank": ("stable_rank", ""),
    "power law's α": ("power_law_alpha", ""),
}
_MOST_SPECTRA, _ACROSS = 12, 3


def depth_panels(frame: pd.DataFrame) -> dict[str, tuple[str, str]]:
    """Those for which a layer has a positive value."""
    return {
        title: names
        for title, names in _PANELS.items()
        if any(len(_positive(frame, kind + name)) for name in names for kind in ("", RESHAPED))
    }


def _positive(frame: pd.DataFrame, name: str) -> pd.Series:
    values = pd.Series(frame.get(name, np.nan), frame.index, float)
    return values[values > 0]


def _numbered(report: Report) -> pd.DataFrame:
    return report.layers().reset_index().rename(index=lambda i: i + 1)


def depth(report: Report) -> Figure:
    shown = depth_panels(frame := _numbered(report))
    title = "Each layer's norms" + " and fit" * ("singular_values" in frame)
    figure, grid = panels(title, len(shown), 1, height=1.1, narrow=True, sharex=True)
    size = scaled(1 if len(frame) < 30 else 0.6)
    for axes, (title, names) in zip(grid.flat, shown.items(), strict=True):
        for kind in "", RESHAPED:
            own, moved = (_positive(frame, kind + name) for name in names)
            style = size | ({"markerfacecolor": "none", "linestyle": ":"} if kind else {})
            of_kernel = ", as a convolution's reshaped kernel" * bool(kind)
            if len(own):
                axes.plot(own, marker="o", color=BLUE, label=f"the weights{of_kernel}", **style)
            # With no initial weights, the distances are the norms again.
            if len(moved) and not moved.equals(own):
                label = f"their distance from the start{of_kernel}"
                axes.plot(moved, marker="s", color=ORANGE, label=label, **style)
        axes.set(ylabel=title)
        log_y(axes)
    order = "of the table" if WEIGHTS_ALONE in report.facts else "of computation"
    grid[-1, 0].set(xlabel=f"layer, in the order {order}")
    grid[-1, 0].xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    shared_legend(figure)
    return figure


def with_spectra(frame: pd.DataFrame) -> pd.DataFrame:
    """The layers that have a spectrum other than zeros."""
    spectra = frame.get("singular_values", [np.nan] * len(frame))
    return frame.loc[np.array([np.max(x) > 0 for x in spectra], bool)]


def spectra(report: Report) -> Figure:
    frame = with_spectra(_numbered(report))
    count = min(len(frame), _MOST_SPECTRA)
    title = f"The spectra of {count} of {len(frame):,} layers"
    figure, grid = panels(title, -(-count // _ACROSS), min(count, _ACROSS), height=1.6)
    chosen = frame.iloc[np.linspace(0, len(frame) - 1, count).round().astype(int)]
    for axes in grid.flat[count:]:
        axes.set_visible(False)
    for axes, (number, layer) in zip(grid.flat, chosen.iterrows(), strict=False):
        values = layer["singular_values"][layer["singular_values"] > 0] ** 2
        # The middle of a name tells the layers apart, so it gets a line too.
        lines = textwrap.wrap(str(layer["layer"]).replace(".", ". "), 32, max_lines=3)
        heading = "\n".join([*(plain(x.replace(". ", ".")) for x in lines), f"layer {number}"])
        ranks = np.arange(1, len(values) + 1)
        axes.plot(
            values, ranks, ".", color=BLUE, label="eigenvalues", rasterized=True, **scaled(0.7)
        )
        if (alpha := layer.get("power_law_alpha", np.nan)) > 0:
            tail = values[: int(layer["power_law_tail"])]
            fitted = len(tail) * (tail / tail[-1]) ** (1 - alpha)
            axes.plot(tail, fitted, color=ORANGE, label="the power law, over its fitted tail")
            heading += f": α = {alpha:.2f} ± {layer['power_law_alpha_error']:.2f}"
        axes.set_title(heading, size=small())
        # A few eigenvalues near 0 would squeeze the tail into a corner.
        axes.set(xlim=(np.quantile(values, 0.1) / 2, 2 * values[0]), ylim=(0.5, 2 * len(values)))
        log_x(axes)
        log_y(axes)
        if axes in grid.flat[max(count - _ACROSS, 0) :]:
            axes.set_xlabel("squared singular value")
    for axes in grid[:, 0]:
        axes.set_ylabel("number as large")
    shared_legend(figure)
    return figure
