"""The figure of each layer's norms along a network's depth."""

import collections

from matplotlib import ticker
from matplotlib.figure import Figure

from uc_jax.bounds import Report
from uc_jax.bounds.table import LAYER_ROW
from uc_jax.figures.style import BLUE, ORANGE, log_y, panels, shared_legend

# Each panel's title, and its rows for the weights and for their distance from the reference.
_PANELS = {
    "spectral norm": ("spectral", "distance_spectral"),
    "Frobenius norm": ("frobenius", "distance_frobenius"),
    "(2,1) norm": ("norm_2_1", "distance_2_1"),
}
_LINES = ("the weights", BLUE, "o"), ("their distance from the start", ORANGE, "s")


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
        # With no initial weights, the distances are the norms again.
        for values, (label, colour, marker) in zip(
            (own, moved != own and moved), _LINES, strict=True
        ):
            if values:
                points = list(values), list(values.values())
                axes.plot(
                    *points, marker=marker, markersize=2, linewidth=0.8, color=colour, label=label
                )
        axes.set(ylabel=title)
        log_y(axes)
    grid[-1, 0].set(xlabel="layer, in the order of computation")
    grid[-1, 0].xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    shared_legend(figure)
    return figure
