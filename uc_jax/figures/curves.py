"""Training curves of a few runs, marking the epoch that each stopping rule selected."""

from matplotlib.figure import Figure

from uc_jax.experiments import SweepResults
from uc_jax.experiments.sweep.config import AXES
from uc_jax.experiments.sweep.stored import CURVE_SEED
from uc_jax.figures.style import BLUE, GREEN, ORANGE, log_x, panels, shared_legend

_ROWS = {
    "test_error": "test error",
    "score": "validation error, or\nshare below margin",
    "covering_fixed": "covering term at\nthe fixed margin",
}
_LINES = {"validation": "-", "margin": "--"}
_MARKERS = {"validation": "o", "margin": "s"}


def training_curves(results: SweepResults) -> Figure:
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
