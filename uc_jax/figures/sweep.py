"""The network experiment's figures: Figure 4, training curves, and the certificates."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax._checks import InputError
from uc_jax.experiments import SweepResults, compare_with_published
from uc_jax.experiments.sweep import published
from uc_jax.experiments.sweep.claims import PAPER_RULES
from uc_jax.experiments.sweep.config import RULES
from uc_jax.experiments.sweep.curves import Curves, Sweep, read_curves
from uc_jax.experiments.sweep.measurements import CERTIFIED, TERMS
from uc_jax.experiments.sweep.stored import CURVE_SEED
from uc_jax.experiments.sweep.summary import slope_text
from uc_jax.figures import curves as lines
from uc_jax.figures.curves import curves_figure, describe, draw_curve, label_of, legend_with_bands
from uc_jax.figures.drawing import Figures, remove_others, save_figures
from uc_jax.figures.folders import sweep_figures_folder
from uc_jax.figures.style import (
    BLUE,
    CERTIFICATES,
    GREEN,
    MARKERS,
    ORANGE,
    PURPLE,
    YELLOW,
    ink,
    label_rows,
    log_x,
    panels,
    plain,
    powers_of_ten,
    scaled,
    shared_legend,
    small,
)
from uc_jax.runs.grid import name_of
from uc_jax.storage.destination import PathLike

_HISTORY = {
    "test_error": "test error",
    "score": "stopping score",
    "covering_fixed": "covering term at the fixed margin",
}
_PAPER_SCORE = "validation error, or share below margin"
# The paper's rules keep their colours. Green is the checkpoint certificate's.
_COLOURS = BLUE, ORANGE, PURPLE, YELLOW, "C5"
# The measures that join Figure 4, and how many share each further figure.
_IN_FIGURE_4, _ON_A_PAGE = 3, 5
_SHARING_A_FIGURE = "input_dim", "stopping"


def draw_sweep(results: SweepResults, out: PathLike) -> dict[str, Path]:
    """Draws a sweep's figures, as PNG and PDF.

    They are `figure4`, `training_curves` and `sweep_certificates`. The first three measures that
    were asked for join `figure4`, and the others fill `measures_1`, `measures_2` and so on. With
    another x-axis or stopping rule than the paper's, `errors` has the training and test errors.

    Args:
        results: the outcome of `run_sweep`.
        out: the folder to write to. Each value of a varied setting that is not the x-axis gets a
            folder in it, such as `width=100`.

    Returns:
        The path of each PNG, by its name.
    """
    folder = sweep_figures_folder(results.config, out)
    pictures = save_figures(sweep_figures(results), folder)
    remove_others(pictures, r"errors|measures_\d+|sweep_certificates")
    return pictures


def sweep_figures(sweep: Sweep, x: str | None = None, y: Any = None) -> Figures:
    curves = read_curves(sweep, x)
    if y is not None:
        for group in y if isinstance(y, list | tuple | pd.Index) and len(y) else [y]:
            names = curves.checked(group)
            yield "+".join(names), curves_figure(curves, names)
        return
    errors = [name for name in ("test_error", "train_error") if name in curves.table]
    if not (errors or curves.measures):
        raise InputError("the table has no errors or measures: name the columns to draw with y=")
    if errors and not _is_as_in_paper(curves):
        yield "errors", curves_figure(curves, errors)
    has_config = isinstance(sweep, SweepResults) and curves.x == sweep.x_axis
    parts = sweep.by_setting() if has_config else {}
    for setting, part in curves.split([x for x in curves.keys if x not in _SHARING_A_FIGURE]):
        results, folder = parts.get(name_of(setting)), f"{name_of(setting)}/" * bool(setting)
        yield f"{folder}figure4", figure4(part, results)
        further = part.measures[_IN_FIGURE_4:]
        for page, start in enumerate(range(0, len(further), _ON_A_PAGE), 1):
            yield f"{folder}measures_{page}", measures(part, further[start : start + _ON_A_PAGE])
        if results is not None:
            yield f"{folder}training_curves", training_curves(part, results)
        if part.runs.empty or part.with_values(f"{x}_certificate_log10" for x in CERTIFIED):
            yield f"{folder}sweep_certificates", sweep_certificates(part)


def figure4(curves: Curves, results: SweepResults | None = None) -> Figure:
    """Errors, terms and measures against the x-axis, with a column for each input dimension."""
    upper = [x for x in ["test_error"] if x in curves.table] + curves.with_values(["witness_error"])
    terms = [x for x in TERMS if curves.with_values([f"{x}_fixed", f"{x}_median"])]
    own = curves.measures[:_IN_FIGURE_4]
    subject = "Errors and measures" if own else "Errors and terms" if terms else "Errors"
    notes = ["Solid terms are at the median margin"] * bool(terms)
    notes += ["On a log axis, their mean is geometric"] * bool(terms)
    notes += _about_slopes(curves, [*(f"{term}_median" for term in terms), *own])
    title = "Figure 4. " * (curves.x == "m") + f"{subject} against {plain(curves.x)}"
    figure, grid = _grid(curves, title, max(1, len(upper) + len(terms) + len(own)))
    rows = iter(grid)
    panel_rows = {}
    for name, row in zip(upper, rows, strict=False):
        panel_rows[name] = row
        _error_row(row, curves, name)
    fixed = f"margin {results.config.margin:g}" if results else "the fixed margin"
    for term, row in zip(terms, rows, strict=False):
        panel_rows[f"{term}_fixed"] = row
        _term_row(row, curves, term, fixed)
    for name, row in zip(own, rows, strict=False):
        _measure_row(row, curves, name)
    if results and curves.x == "m":
        _published(results, curves, panel_rows)
    legend_with_bands(figure, curves.table, notes)
    return figure


def measures(curves: Curves, names: Sequence[str]) -> Figure:
    figure, grid = _grid(curves, f"Measures against {plain(curves.x)}", len(names))
    for name, row in zip(names, grid, strict=True):
        _measure_row(row, curves, name)
    legend_with_bands(figure, curves.table, _about_slopes(curves, names))
    return figure


def _is_as_in_paper(curves: Curves) -> bool:
    return curves.x == "m" and set(curves.table.get("stopping", ())) <= set(PAPER_RULES)


def _about_slopes(curves: Curves, names: Sequence[str]) -> list[str]:
    if not (names and _has_slopes(curves)):
        return []
    x = "ln " * (curves.x in curves.positive) + plain(curves.x)
    linear = [plain(name) for name in names if name not in curves.positive]
    y = "y" if len(linear) == len(names) else "ln y"
    others = f" (of y for {', '.join(linear)})" * (0 < len(linear) < len(names))
    return [f"Numbers are slopes of {y}{others} against {x}"]


def _has_slopes(curves: Curves) -> bool:
    return curves.is_numeric and len(curves.x_values()) > 1


def _by(curves: Curves, key: str) -> list[tuple[dict[str, Any], Curves]]:
    return list(curves.split([key] if key in curves.keys else []))


def _grid(curves: Curves, title: str, rows: int) -> tuple[Figure, np.ndarray]:
    columns = _by(curves, "input_dim")
    figure, grid = panels(title, rows, len(columns), height=1.2, sharex=True, sharey="row")
    for axes, (dimension, _) in zip(grid[0], columns, strict=True):
        axes.set_title(describe(dimension))
    lines.label_x(grid[-1], curves)
    return figure, grid


def _rule_curves(row: np.ndarray, curves: Curves) -> list[tuple[Axes, Curves, str, str, str]]:
    """Each panel's curves, with the colour, marker and name of their stopping rule."""
    found = []
    for axes, (_, part) in zip(row, _by(curves, "input_dim"), strict=True):
        for rule, curve in _by(part, "stopping"):
            place = _place(curves, rule.get("stopping"))
            marker = lines.MARKERS[place % len(lines.MARKERS)]
            found.append((axes, curve, _COLOURS[place % len(_COLOURS)], marker, describe(rule)))
    return found


def _place(curves: Curves, rule: Any) -> int:
    rules = curves.table["stopping"].unique().tolist() if rule else [None]
    return (list(RULES) if set(rules) <= set(PAPER_RULES) else rules).index(rule)


def _error_row(row: np.ndarray, curves: Curves, name: str) -> None:
    is_test = name == "test_error"
    has_training = is_test and "train_error" in curves.table and not _is_as_in_paper(curves)
    for axes, curve, colour, marker, rule in _rule_curves(row, curves):
        draw_curve(axes, curves, curve.runs, name, colour, f"{marker}-", rule or None)
        if has_training:
            label = f"{rule}, training error".lstrip(", ")
            draw_curve(axes, curves, curve.runs, "train_error", colour, f"{marker}:", label)
        if is_test and "checkpoint_certificate" in curves.table:
            style = GREEN, "^-", "checkpoint certificate"
            draw_curve(axes, curves, curve.runs, "checkpoint_certificate", *style)
    label_rows([row], ["test and training error" if has_training else label_of(name)])
    if is_test:
        lines.fit_errors(row)
    else:
        row[0].set_ylim(-0.04, 1.04)


def _term_row(row: np.ndarray, curves: Curves, term: str, fixed: str) -> None:
    names = curves.with_values([f"{term}_fixed", f"{term}_median"])
    log, drawn = curves.positive >= set(names), []
    for axes, curve, colour, marker, rule in _rule_curves(row, curves):
        for name in names:
            is_fixed = name.endswith("_fixed")
            label = f"{rule}, term at {fixed}".lstrip(", ") if is_fixed else rule or None
            style = colour, marker + ("--" if is_fixed else "-"), label
            drawn.append(draw_curve(axes, curves, curve.runs, name, *style, geometric=log))
            if not is_fixed:
                _write_slope(axes, curves, curve, name, colour)
    label_rows([row], [f"{CERTIFICATES[term][0]} term"])
    lines.fit_means(row, drawn, log=log, notes=max(len(axes.texts) for axes in row))


def _measure_row(row: np.ndarray, curves: Curves, name: str) -> None:
    drawn = []
    for axes, curve, colour, marker, rule in _rule_curves(row, curves):
        drawn.append(draw_curve(axes, curves, curve.runs, name, colour, f"{marker}-", rule or None))
        _write_slope(axes, curves, curve, name, colour)
    label_rows([row], [plain(name)])
    notes = max(len(axes.texts) for axes in row)
    lines.fit_means(row, drawn, log=name in curves.positive, notes=notes)


def _write_slope(axes: Axes, whole: Curves, curve: Curves, name: str, colour: str) -> None:
    if _has_slopes(whole) and curve.with_values([name]):
        below = 3, -1 - 1.15 * small() * len(axes.texts)
        text = slope_text(whole, name, curve.slope(name)[0])
        place: dict[str, Any] = {
            "xycoords": "axes fraction",
            "textcoords": "offset points",
            "va": "top",
        }
        axes.annotate(text, (0, 1), below, color=colour, size=small(), **place)


def _published(results: SweepResults, curves: Curves, panel_rows: dict[str, np.ndarray]) -> None:
    style = {"color": ink(), "zorder": 3, "label": f"{published.CREDIT}: one run, margin stopping"}
    for quantity, rows in compare_with_published(results).groupby("quantity"):
        if quantity in panel_rows:
            column = curves.table["input_dim"].unique().tolist().index(published.INPUT_DIM)
            axes = panel_rows[str(quantity)][column]
            axes.plot(rows["m"], rows["published"], "x", **style, **scaled(1.6))


def training_curves(curves: Curves, results: SweepResults) -> Figure:
    """The curves of a few runs, with the epoch that each stopping rule kept."""
    values, fields = curves.x_values(), results.config.runs()[0]._fields
    chosen = list(dict.fromkeys([values[0], values[len(values) // 2], values[-1]]))
    histories = results.curves.values()
    names = [x for x in _HISTORY if any(x in y and y[x].notna().any() for y in histories)]
    names = names or list(_HISTORY)
    title = f"Training curves of seed {CURVE_SEED}: a marker is the epoch that the rule kept"
    columns = _by(curves, "input_dim")
    figure, grid = panels(title, len(names), len(columns), height=1.3, sharex="col")
    for column, (dimension, part) in zip(grid.T, columns, strict=True):
        shown = part.table[part.table[curves.x].isin(chosen) & (part.table["status"] != "diverged")]
        for run in shown.sort_values(curves.x, kind="stable").to_dict("records"):
            if (history := results.curves.get(tuple(run[name] for name in fields))) is None:
                continue
            place = _place(curves, run["stopping"])
            style = scaled(1) | {
                "color": (BLUE, GREEN, ORANGE)[chosen.index(run[curves.x])],
                "linestyle": lines.DASHES[place % len(lines.DASHES)],
                "marker": lines.MARKERS[place],
                "markersize": scaled(1.4)["markersize"],
                "label": describe({name: run[name] for name in (curves.x, "stopping")}),
            }
            for axes, name in zip(column, names, strict=True):
                curve = history.set_index("epoch")[name].dropna()
                axes.plot(curve, markevery=list(curve.index == run["best_epoch"]), **style)
        column[0].set_title(describe(dimension).removeprefix("input "))
        longest = max([5, *(axes.dataLim.x1 for axes in column)])
        column[-1].set(xlabel="epoch", xlim=(0.9, 1.15 * longest))
        log_x(column[-1])
    is_papers = set(results.config.stopping) <= set(PAPER_RULES)
    label_rows(grid, [_PAPER_SCORE if x == "score" and is_papers else _HISTORY[x] for x in names])
    shared_legend(figure)
    return figure


def sweep_certificates(curves: Curves) -> Figure:
    """The certificates, with every constant, beside the terms that the paper plots."""
    title = "Certificates with every constant, and the terms:\ngeometric means over seeds"
    rules = [describe(x) for x, _ in _by(curves, "stopping")]
    columns = _by(curves, "input_dim")
    figure, grid = panels(title, len(rules), len(columns), height=1.7, sharex=True, sharey=True)
    for column, (dimension, part) in zip(grid.T, columns, strict=True):
        for rule, curve in _by(part, "stopping"):
            axes, runs = column[rules.index(describe(rule))], curve.runs
            along = runs[curves.x]
            along = along if curves.is_numeric else along.map(curves.x_values().index).astype(int)
            for name in CERTIFIED:
                label, colour = CERTIFICATES[name]
                drawn = [(runs.get(f"{name}_certificate_log10"), "-", f"{label} certificate")]
                if (term := runs.get(f"{name}_median")) is not None:
                    drawn.append((np.log10(term.where(term > 0)), ":", f"{label} term"))
                for logs, dashes, text in drawn:
                    if logs is not None and len(mean := logs.groupby(along).mean().dropna()):
                        axes.plot(mean, MARKERS[name] + dashes, color=colour, label=text)
            axes.axhline(0, color=ink(), label="1: vacuous from here up")
            axes.set_title(f"{describe(dimension)}\n{describe(rule)}".strip())
    label_rows(grid, ["uncapped size"] * len(rules))
    lines.label_x(grid[-1], curves)
    powers_of_ten(grid[0, 0])
    shared_legend(figure)
    return figure
