"""Curves against the training step, and the table and page of a series of checkpoints."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from matplotlib import cm, colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax._checks import InputError
from uc_jax.bounds import Tracker
from uc_jax.bounds.table import LAYER_ROW
from uc_jax.figures import style
from uc_jax.figures.drawing import Figures, remove_others, save_figures
from uc_jax.figures.page import write_page
from uc_jax.runs import describe_environment
from uc_jax.storage.files import inert, write_table

_ERRORS = {
    "train_error": ("training", style.BLUE, "-"),
    "test_error": ("test", style.ORANGE, "-"),
    "holdout_certificate": ("hold-out certificate", style.GREY, "--"),
    "balanced_certificate": ("on the balanced error", style.GREEN, "--"),
    "worst_class_certificate": ("on the worst class", style.PURPLE, "--"),
}
_QUANTILE = re.compile(r"((?:test_)?margin)_(q\d+)")
_SHORT = ticker.EngFormatter(sep="")
_ACROSS, _MOST_PANELS, _MOST_MARKERS = 3, 15, 30


class Trajectory(NamedTuple):
    """What is drawn. The tables have a row for each step, and `log10` holds what may overflow."""

    values: pd.DataFrame
    log10: pd.DataFrame
    kinds: Mapping[str, str]
    loss_words: str
    unit: str = "step"

    @classmethod
    def of(cls, tracker: Tracker) -> Self:
        if not (steps := sorted(tracker.rows.items())):
            raise InputError("this tracker has no step yet: call its log first")
        values, log10 = (
            by_step({step: {x.name: getattr(x, field) for x in rows} for step, rows in steps})
            for field in ("value", "log10")
        )
        kinds = {row.name: row.kind for _, rows in steps for row in rows}
        return cls(values, log10, kinds, tracker.loss.words)


def by_step(numbers: Mapping[Any, Mapping[str, float]]) -> pd.DataFrame:
    return pd.DataFrame(list(numbers.values()), list(numbers), dtype=float).sort_index()


def write_series_report(run: Trajectory, table: pd.DataFrame, folder: Path, **page: Any) -> Path:
    """Writes `series.csv`, the figures and the page."""
    write_table(folder / "series.csv", inert(table))
    pictures = save_figures(trajectory_figures(run), folder)
    remove_others(pictures, r"[a-z]+_by_step(_\d+)?")
    return write_page(folder, "series", pictures, environment=describe_environment(), **page)


def trajectory_figures(run: Trajectory) -> Figures:
    values, log10 = (x.where(np.isfinite(x)).dropna(axis=1, how="all") for x in run[:2])
    # A term of your own has a value alone.
    terms = [x for x, kind in run.kinds.items() if kind == "term" and x in log10]
    sizes = [x for x in log10 if run.kinds[x] == "certificate" and x not in _ERRORS]
    if sizes or values.columns.isin(_ERRORS).any():
        yield "errors_by_step", _errors(run, values, log10[sizes])
    if terms:
        yield "terms_by_step", _terms(run, log10[terms])
    measures: dict[str, dict[Any, pd.Series]] = collections.defaultdict(dict)
    layers: dict[str, dict[Any, pd.Series]] = collections.defaultdict(dict)
    for name, curve in values.items():
        is_alias = name == "distance_from_init" and "parameter_distance" in values
        if is_alias or name in (*_ERRORS, *sizes, *terms) or name == "parameter_count":
            continue
        if layer := LAYER_ROW.fullmatch(str(name)):
            layers[layer[2]][int(layer[1])] = curve
        elif quantile := _QUANTILE.fullmatch(str(name)):
            measures[f"{quantile[1]} quantiles"][quantile[2]] = curve
        else:
            measures[str(name)][""] = curve
    for kind, groups in ("measures", measures), ("layers", layers):
        pages = np.array_split(list(groups), -(-len(groups) // _MOST_PANELS)) if groups else ()
        for number, names in enumerate(pages, 1):
            figure = _small_multiples(run, {x: groups[x] for x in names}, kind == "layers")
            yield f"{kind}_by_step" + f"_{number}" * (number > 1), figure


def _plot(axes: Axes, curve: pd.Series, **look: Any) -> None:
    """A gap stays a gap, and a value with no neighbour gets a marker."""
    known = np.pad(curve.notna().to_numpy(), 1)
    marked = known[1:-1] & ((len(curve) <= _MOST_MARKERS) | ~(known[:-2] | known[2:]))
    axes.plot(curve.index, curve.to_numpy(), marker="o", markevery=list(marked), **look)


def _step_axis(axes: Axes, steps: Sequence[int]) -> None:
    """It is logarithmic if the steps are spaced so."""
    later = [step for step in steps if step > 0]
    if len(later) > 3 and steps[0] >= 0 and np.median(later) < later[-1] / 8:
        axes.set_xscale("symlog", linthresh=later[0], linscale=0.3)
        axes.set_xlim(steps[0] / 1.2 if steps[0] else -0.2 * later[0], 1.2 * later[-1])
    elif len(steps) == 1:
        axes.set_xticks(steps)
    else:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x < 1e4 else _SHORT(x))


def _errors(run: Trajectory, values: pd.DataFrame, sizes: pd.DataFrame) -> Figure:
    shown = [name for name in _ERRORS if name in values]
    count = bool(shown) + (not sizes.empty)
    title = "The loss and its certificates along training"
    figure, grid = style.panels(title, 1, count, height=2, least=2, narrow=count == 1)
    for name in shown:
        label, colour, line = _ERRORS[name]
        _plot(grid[0, 0], values[name], color=colour, linestyle=line, label=label)
    if shown:
        grid[0, 0].set(ylabel=style.plain(run.loss_words, 60))
        grid[0, 0].set_ylim(bottom=0 if values[shown].min(axis=None) >= 0 else None)
    if not sizes.empty:
        axes = grid[0, -1]
        for name, curve in sizes.items():
            label, colour = style.CERTIFICATES[str(name).removesuffix("_certificate")]
            _plot(axes, curve, color=colour, linestyle=":", label=f"{label} bound")
        axes.axhline(0, color=style.ink(), label="1: vacuous from here up")
        axes.set(ylabel="bound, uncapped")
        style.powers_of_ten(axes)
    for axes in grid.flat:
        _step_axis(axes, list(values.index))
        axes.set(xlabel=run.unit)
    style.shared_legend(figure)
    return figure


def _terms(run: Trajectory, log10: pd.DataFrame) -> Figure:
    title = "The terms, which bound nothing"
    figure, grid = style.panels(title, 1, 1, height=2, narrow=True)
    axes, is_narrow = grid[0, 0], log10.abs().max(axis=None) < 100
    for name, curve in log10.items():
        _plot(axes, 10**curve if is_narrow else curve, label=style.plain(name).lstrip("_"))
    (style.log_y if is_narrow else style.powers_of_ten)(axes)
    _step_axis(axes, list(log10.index))
    axes.set(xlabel=run.unit)
    style.shared_legend(figure)
    return figure


def _small_multiples(
    run: Trajectory, groups: Mapping[str, Mapping[Any, pd.Series]], by_depth: bool
) -> Figure:
    across = min(len(groups), _ACROSS)
    title = "Each layer along training" if by_depth else "Measures along training"
    figure, grid = style.panels(
        title, 1, len(groups), height=1.4, least=style.WIDE / (_ACROSS + 0.5), narrow=across == 1
    )
    depth = max(max(curves) for curves in groups.values()) if by_depth else 1
    # The palest yellow would vanish on white.
    shades = colors.ListedColormap(cm.viridis(np.linspace(0, 0.9, min(depth, 256))))
    scale = cm.ScalarMappable(colors.Normalize(0.5, depth + 0.5), shades)
    for axes, (name, curves) in zip(grid.flat, groups.items(), strict=True):
        for key, curve in curves.items():
            look = {"color": scale.to_rgba(key)} if by_depth else {"label": key}
            _plot(axes, curve, **look)
        numbers = pd.DataFrame(curves).to_numpy()
        low, high = np.nanmin(numbers), np.nanmax(numbers)
        if low > 0 and math.log(high) - math.log(low) > math.log(10) and "log_" not in name:
            style.log_y(axes)
        axes.set_title(style.plain(name, 32))
        axes.set(xlabel=run.unit)
        _step_axis(axes, list(run.values.index))
    if by_depth:
        ticks = ticker.MaxNLocator(integer=True, min_n_ticks=1)
        figure.colorbar(scale, ax=list(grid.flat), label="layer", ticks=ticks, aspect=30)
    else:
        style.shared_legend(figure)
    return figure
