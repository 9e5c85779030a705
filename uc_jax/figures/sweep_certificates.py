"""The sweep's certificates, with every constant, beside the leading terms that the paper plots."""

import numpy as np
from matplotlib.figure import Figure

from uc_jax.experiments import SweepResults
from uc_jax.experiments.sweep.measurements import CERTIFIED, TERMS
from uc_jax.figures.style import (
    CERTIFICATES,
    MARKERS,
    panels,
    powers_of_ten,
    shared_legend,
    size_axis,
)


def sweep_certificates(results: SweepResults) -> Figure:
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
    size_axis(grid[0, 0], config.sizes)
    powers_of_ten(grid[0, 0])
    shared_legend(figure)
    return figure
