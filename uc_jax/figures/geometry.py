"""The figures of the loss's geometry, each drawn from the `details` of a measure's value."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from uc_jax.bounds import Report
from uc_jax.figures.style import BLUE, ORANGE, ink, panels, shared_legend


def hessian_spectrum(report: Report) -> Figure:
    table = details_of(report)["hessian_spectrum"]
    nodes, weights = table["node"].to_numpy(), table["weight"].to_numpy()
    figure, grid = panels("The Hessian's spectral density", 1, 2, least=2)
    size = abs(nodes).max() or 1.0
    width, near = size / 150, 10.0 ** np.floor(np.log10(size) - 2)
    whole, bulk = grid.flat
    # The second panel smooths on its own axis, so it resolves the bulk and both its signs.
    places = np.arcsinh(nodes / near)
    for axes, at, spread in (whole, nodes, width), (bulk, places, 0.12):
        line = np.linspace(at.min() - 5 * spread, at.max() + 5 * spread, 1500)
        density = sum(
            w * np.exp(-0.5 * ((line - z) / spread) ** 2) for z, w in zip(at, weights, strict=True)
        )
        density /= spread * np.sqrt(2 * np.pi)
        # A node of no weight is rounding, and must not stretch the axis.
        floor = max(weights[abs(nodes).argmax()], 1e-10) / spread / 300
        if axes is bulk:
            line, density = near * np.sinh(line), density / (near * np.cosh(line))
            floor *= 0.12 / width / 10
        axes.fill_between(line, floor, np.maximum(density, floor), color=BLUE, linewidth=0)
        # Smoothing spreads the bulk below 0 even where no eigenvalue is negative.
        label = f"the least eigenvalue, {nodes.min():.3g}, and the largest, {nodes.max():.3g}"
        for extreme in nodes.min(), nodes.max():
            axes.axvline(extreme, color=ORANGE, linestyle="--", linewidth=0.8, label=label)
        axes.set(yscale="log", ylim=(floor, 3 * density.max()), xlabel="eigenvalue")
        axes.set_yticks([], minor=True)
    whole.set(ylabel="density")
    bulk.set_xscale("asinh", linear_width=near, subs=())
    ticks = [x for x in near * np.array([-100, -10, 0, 10, 100]) if line[0] <= x <= line[-1]]
    bulk.set_xticks(ticks, [f"{x:g}".replace("-", "\N{MINUS SIGN}") for x in ticks])
    bulk.set(xlabel="eigenvalue, stretched near 0")
    shared_legend(figure)
    return figure


def learning_coefficient(report: Report) -> Figure:
    traces = details_of(report)["learning_coefficient"].set_index("step")
    figure, grid = panels("The local learning coefficient's chains", 1, 1)
    axes = grid.flat[0]
    axes.plot(traces.index, traces.to_numpy(), linewidth=0.4, alpha=0.7)
    axes.axhline(mean := traces.to_numpy().mean(), color=ink(), label=f"the estimate, {mean:.3g}")
    axes.set(xlabel="step, after the burn-in", ylabel="nβ × the rise in the loss")
    shared_legend(figure)
    return figure


def details_of(report: Report) -> dict[str, pd.DataFrame]:
    """The table behind each measure of `DRAWERS` that has one."""
    found = {name: getattr(report.results.get(name), "details", None) for name in DRAWERS}
    return {name: details for name, details in found.items() if details is not None}


# Each function has the name of its measure, which is also that of its files.
_DRAWERS: list[Callable[[Report], Figure]] = [
    hessian_spectrum,
    learning_coefficient,
]
DRAWERS = {draw.__name__: draw for draw in _DRAWERS}
