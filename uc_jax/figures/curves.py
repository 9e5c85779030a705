"""Means over seeds with their confidence bands, along any column of a sweep's table."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.experiments.intervals import means_over_seeds
from uc_jax.experiments.sweep.config import OWN_RULE
from uc_jax.experiments.sweep.curves import Curves
from uc_jax.experiments.sweep.summary import setting_text, slope_text
from uc_jax.figures.style import (
    band,
    label_rows,
    log_y,
    name_ticks,
    panels,
    plain,
    shared_legend,
    small,
    value_axis,
)

MARKERS, DASHES = "osD^vP<>X", ("-", "--", ":", "-.")
ERRORS = {
    "test_error": "test error",
    "train_error": "training error",
    "validation_error": "validation error",
    "witness_error": "error on the bad sample",
}
_NAMES = ERRORS | {"m": "sample size m", "input_dim": "input dimension"}
# With more curves than this, each input dimension gets its own panel.
_MOST_IN_A_PANEL = 4


def curves_figure(curves: Curves, names: Sequence[str]) -> Figure:
    """These columns on one y axis, with a colour for each curve."""
    keys = curves.varying()
    is_crowded = "input_dim" in keys and len(list(curves.split(keys))) > _MOST_IN_A_PANEL
    columns = list(curves.split(["input_dim"] * is_crowded))
    keys = [key for key in keys if not (is_crowded and key == "input_dim")]
    are_errors = ERRORS.keys() >= set(names)
    has_slopes = not (are_errors or is_crowded) and curves.is_numeric and len(names) == 1
    figure, grid = panels("", 1, len(columns), narrow=not is_crowded, sharex=True, sharey=True)
    places = {describe(x): place for place, (x, _) in enumerate(curves.split(keys))}
    drawn = []
    for axes, (dimension, part) in zip(grid[0], columns, strict=True):
        for (setting, curve), (index, name) in itertools.product(
            part.split(keys), enumerate(names)
        ):
            place = places[describe(setting)] if keys else index
            words = [label_of(name) * (len(names) > 1), describe(setting)]
            if has_slopes:
                words.append(f"slope {slope_text(curves, name, curve.slope(name)[0])}")
            style = MARKERS[place % len(MARKERS)] + DASHES[index % len(DASHES)]
            label = ", ".join(filter(None, words)) or None
            drawn.append(draw_curve(axes, curves, curve.runs, name, f"C{place}", style, label))
        axes.set_title(describe(dimension))
    label_rows(grid, [label_of(names[0]) if len(names) == 1 else "error" * are_errors])
    if are_errors:
        fit_errors(grid[0])
    else:
        fit_means(grid[0], drawn, log=curves.positive >= set(names))
    label_x(grid[0], curves)
    notes = [f"Slopes are of {plain(curves.fit(names[0]), 80)}"] * has_slopes
    legend_with_bands(figure, curves.table, notes)
    return figure


def mean_curve(
    axes: Axes,
    rows: pd.DataFrame,
    name: str,
    colour: str,
    style: str,
    label: str | None = None,
    *,
    x: str = "m",
    geometric: bool = False,
    places: Sequence[Any] = (),
) -> pd.DataFrame:
    """Plots a column's mean over seeds, shades its 95% confidence interval, and returns both.

    `style` is a marker and then dashes. If `x` is text, `places` holds its values in their order,
    and the points have bars and no line. A dashed line then becomes hollow markers.
    """
    means = means_over_seeds(rows, name, x, geometric=geometric)
    if means.empty:
        return means
    fill = "none" if places and style[1:] != "-" else "full"
    if places:
        along, style = np.array([places.index(value) for value in means.index]), style[0]
        axes.vlines(along, means["low"], means["high"], colour, alpha=0.5)
    else:
        along = means.index.to_numpy(float)
        band(axes, along, means["low"], means["high"], colour)
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    label = f" {label}" if label and label.startswith("_") else label
    axes.plot(along, means["mean"].to_numpy(), style, color=colour, fillstyle=fill, label=label)
    return means


def draw_curve(axes: Axes, whole: Curves, *arguments: Any, **options: Any) -> pd.DataFrame:
    """`mean_curve` along the x-axis of a sweep."""
    places = () if whole.is_numeric else whole.x_values()
    return mean_curve(axes, *arguments, x=whole.x, places=places, **options)


def legend_with_bands(figure: Figure, table: pd.DataFrame, notes: Sequence[str] = ()) -> None:
    """The legend of a figure of `mean_curve`s, which says what their means and bands are."""
    seeds, left_out = table["seed"].nunique(), (table["status"] != "ok").sum()
    notes = [*notes, *["One seed gives no confidence interval"] * (seeds == 1)]
    if left_out:
        notes.append(f"Left out: {left_out} of {len(table)} runs, which diverged or did not stop")
    bands = f"95% confidence interval of the mean of {seeds} seeds"
    shared_legend(figure, bands * (seeds > 1), notes)


def label_of(name: str) -> str:
    return _NAMES.get(name) or plain(name)


def describe(setting: Mapping[str, Any]) -> str:
    """A curve's settings in words."""

    def words(name: str, value: Any) -> str:
        if name == "stopping":
            return "your stopping rule" if value == OWN_RULE else f"{plain(value)} stopping"
        value = plain(setting_text(value))
        return f"input dimension {value}" if name == "input_dim" else f"{plain(name)} = {value}"

    return ", ".join(itertools.starmap(words, setting.items()))


def label_x(row: np.ndarray, curves: Curves) -> None:
    """Sets the x-axis that all panels share, and names it under this row."""
    values = curves.x_values()
    if curves.is_numeric:
        value_axis(row[0], values)
    else:
        names = [plain(value, 20) for value in values]
        name_ticks(row[0].xaxis, names)
        row[0].set_xlim(-0.5, len(names) - 0.5)
        # A letter is at most about 0.7 of the font's size wide.
        needed = len(names) * (max(map(len, names)) + 1) * 0.7 * small() / 72
        room = (row[0].figure.get_figwidth() - 0.8) / row[0].get_gridspec().ncols
        for axes in row if needed > room else ():
            axes.tick_params(axis="x", labelrotation=90)
    for axes in row:
        axes.set_xlabel(label_of(curves.x))


def fit_errors(row: np.ndarray) -> None:
    """Keeps the view within 0 and 1, which an interval from few seeds may pass."""
    low, high = row[0].get_ylim()
    high = min(high, 1.04)
    row[0].set_ylim(max(low, -0.04 * high), high)


def fit_means(row: np.ndarray, drawn: Iterable[pd.DataFrame], *, log: bool, notes: int = 0) -> None:
    """Fits the view to the means and their bands, with room above for lines of notes."""
    if not (found := [means for means in drawn if len(means)]):
        row[0].text(0.5, 0.4, "no values", ha="center", transform=row[0].transAxes)
        return
    means, tops = (np.concatenate([x[end] for x in found]) for end in ("mean", "high"))
    if log:
        means, tops = np.log(means), np.log(tops)
    radii = (tops - means)[np.isfinite(tops)]
    # On a log scale, one wide band would flatten all the curves.
    radius = (np.median if log else np.max)(radii) if len(radii) else 0
    margin = max(0.1 * np.ptp(means), 1.1 * radius)
    if margin <= 1e-9 * abs(means).max():
        margin = 0.1 if log else 0.1 * (abs(means).max() or 1)
    low, high = means.min() - margin, means.max() + margin
    limits = np.array([low, high + 0.2 * notes * (high - low)])
    row[0].set_ylim(*(np.exp(limits.clip(-690, 690)) if log else limits))
    if log:
        log_y(max(row, key=lambda axes: axes.dataLim.ymax))
