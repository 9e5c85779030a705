"""Two figures that a report and a certificate share: a regression's predictions, and each class."""

from collections.abc import Hashable, Mapping

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from uc_jax.figures.style import BLUE, GREY, ORANGE, POINTS, ink, panels, plain, shared_legend
from uc_jax.losses import Loss

_MOST_POINTS, _MOST_OUTPUTS, _NAMED_CLASSES = 3000, 6, 30


def predictions_figure(
    predictions: ArrayLike, targets: ArrayLike, loss: Loss, points: str = "points"
) -> Figure:
    """Plots predictions against targets, with a panel for each of the first few outputs.

    Args:
        predictions: of shape (n,) or (n, outputs).
        targets: as many.
        loss: if it has a cap, the points that reach it are marked.
        points: what the title calls them.
    """
    found, true = (np.reshape(x, (np.shape(x)[0], -1)) for x in (predictions, targets))
    (count, outputs), title = true.shape, f"Predictions on {len(true):,} {points}"
    rows = np.random.default_rng(0).permutation(count)[:_MOST_POINTS]
    title += f", of which {len(rows):,} are shown" * (len(rows) < count)
    title += f": the first {_MOST_OUTPUTS} of {outputs:,} outputs" * (outputs > _MOST_OUTPUTS)
    shown, alone = min(outputs, _MOST_OUTPUTS), outputs == 1
    figure, grid = panels(title, 1, shown, height=2.4 if alone else 1.7, least=1.7, narrow=alone)
    for index, axes in enumerate(grid.flat):
        x, y = true[rows, index], found[rows, index]
        is_capped = abs(y - x) >= (loss.cap or np.inf)
        dots = POINTS | {"markeredgewidth": 0, "alpha": 0.8 if len(rows) < 500 else 0.4}
        axes.plot(x[~is_capped], y[~is_capped], color=BLUE, **dots)
        if is_capped.any():
            axes.plot(x[is_capped], y[is_capped], color=ORANGE, label="at the cap", **dots)
        low, high = min(x.min(), y.min()), max(x.max(), y.max())
        room = (high - low) / 20 or 1
        ends = np.array([low - room, high + room])
        axes.plot(ends, ends, color=ink(), label="no error")
        if loss.cap and loss.cap < high - low:
            for side in -loss.cap, loss.cap:
                axes.plot(ends, ends + side, "--", color=GREY, label=f"the cap, ± {loss.cap:g}")
        name = "target" if alone else f"target {index + 1}"
        axes.set(xlabel=name, ylabel="prediction", xlim=ends, ylim=ends)
    shared_legend(figure)
    return figure


def classes_figure(
    limits: Mapping[Hashable, float],
    errors: Mapping[Hashable, float | None],
    counts: Mapping[Hashable, int],
) -> Figure:
    """Plots each class's limit beside its measured error, with the largest limit first.

    Args:
        limits: the upper limit on each class's true error, by label.
        errors: its measured error, or None if it has no point.
        counts: the number of its independent points or groups.
    """
    labels = sorted(limits, key=lambda label: -limits[label])
    upper, measured = (np.array([x[label] for label in labels], float) for x in (limits, errors))
    places, is_named = np.arange(1, len(labels) + 1), len(labels) <= _NAMED_CLASSES
    height = 0.4 + 0.16 * len(labels) if is_named else 1.8
    figure, grid = panels(f"The error on each of {len(labels):,} classes", 1, 1, height=height)
    axes = grid[0, 0]
    limit = {"color": BLUE, "alpha": 0.45, "label": "upper limit, for all classes at once"}
    dots = POINTS | {"color": ink(), "label": "measured", "clip_on": False}
    if is_named:
        axes.barh(places, upper, **limit)
        axes.plot(measured, places, **dots)
        axes.set_yticks(places, [f"{plain(x, 24)} (n = {counts[x]:,})" for x in labels])
        axes.set(xlabel="error", xlim=(0, None), ylim=(len(labels) + 0.6, 0.4))
        axes.grid(visible=False, axis="y")
    else:
        axes.stairs(upper, np.arange(len(labels) + 1) + 0.5, fill=True, **limit)
        axes.plot(places, measured, markeredgewidth=0, **dots)
        axes.set(xlabel="class, in the order of the limits", ylabel="error", ylim=(0, None))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    shared_legend(figure)
    return figure
