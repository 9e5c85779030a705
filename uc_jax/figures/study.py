"""A study's tables, figures and page."""

import itertools
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from uc_jax._checks import InputError
from uc_jax.experiments import StudyResults
from uc_jax.experiments.study.tables import write_scores
from uc_jax.figures.drawing import Figures, remove_others, save_figures
from uc_jax.figures.fitting import freeze_layout, inches
from uc_jax.figures.page import report_folder, write_page
from uc_jax.figures.style import (
    BLUE,
    GREY,
    ORANGE,
    figure_width,
    font_scale,
    ink,
    name_ticks,
    panels,
    plain,
    scaled,
    shared_legend,
    small,
)
from uc_jax.storage.destination import PathLike
from uc_jax.study import Scores
from uc_jax.study.scoring import TITLES, formatted

# Past these numbers, the figures show the first measures of the ranking, and some networks.
_MOST_MEASURES, _MOST_POINTS = 120, 1000
_ROWS_ON_A_PAGE = 6
# In inches, at our own font size: a scatter plot, and the least figure with a colour bar beside it.
_SCATTER, _ROOMY = 1.3, 4.5


def write_study_report(results: StudyResults | Scores, out: PathLike) -> Path:
    """Writes a study's `scores.csv`, `scores.tex`, figures and `report.html`.

    Args:
        results: the outcome of `run_study`, or of `study.evaluate` on a table of your own.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = report_folder(out, "study")
    about: dict[str, Any] = {"missing": {}, "settings": {}, "environments": []}
    scores = results.scores if isinstance(results, StudyResults) else results
    if scores is None:
        raise InputError("a shard has no scores: run the study again without one")
    if isinstance(results, StudyResults):
        about["settings"], about["environments"] = results.settings(), results.environments
        for name, reasons in results.missing.items():
            about["missing"][name] = f"{sum(reasons.values()):,} networks; {next(iter(reasons))}"
    write_scores(scores, folder)
    pictures = save_figures(study_figures(scores), folder)
    remove_others(pictures, r"by_hyperparameter|sign_errors|against_gap_\d+")
    ranking = scores.ranking()
    header, *rows = formatted(ranking)
    # With no two settings that differ in one hyperparameter, only Kendall's τ ranks the measures.
    tau = "granulated_tau" if ranking["granulated_tau"].notna().any() else "kendall_tau"
    column, scored = header.index(TITLES[tau]), ranking[tau].notna().sum()
    best = [{"name": row[0], "score": row[column]} for row in rows[: min(scored, 3)]]
    about |= {"best": best, "ranked_by": TITLES[tau]}
    about |= {"networks": len(scores.gap), "notes": scores.notes, "most": _MOST_MEASURES}
    return write_page(folder, "study", pictures, header=header, rows=rows, **about)


def study_figures(scores: Scores) -> Figures:
    names = list(scores.ranking().index[:_MOST_MEASURES])
    yield "ranking", ranking(scores, names)
    if scores.by_hyperparameter.notna().any(axis=None):
        yield "by_hyperparameter", by_hyperparameter(scores, names)
    if scores.table["environments"].any():
        yield "sign_errors", sign_errors(scores, names)
    shown = [name for name in names if scores.measures[name].notna().any()]
    count = _ROWS_ON_A_PAGE * _scatter_columns()
    for page, start in enumerate(range(0, len(shown), count), 1):
        yield f"against_gap_{page}", against_gap(scores, shown[start : start + count])


def ranking(scores: Scores, names: list[Hashable]) -> Figure:
    title = "How well each measure ranks the gaps, with 95% confidence intervals"
    figure, grid = _listing(title, names, 3)
    table, places = scores.table.loc[names], np.arange(len(names))
    for axes, name in zip(grid, TITLES, strict=False):
        axes.hlines(places, table[f"{name}_low"], table[f"{name}_high"], BLUE)
        axes.plot(table[name], places, "o", color=BLUE, clip_on=False)
        axes.axvline(0, color=GREY, **scaled(0.6))
        if not _is_roomy():
            axes.title.set_fontsize(small())
        axes.title.set_text(TITLES[name])
        axes.set(xlim=(0, None) if name == "cmi" else (-1, 1))
    return figure


def by_hyperparameter(scores: Scores, names: list[Hashable]) -> Figure:
    figure, (axes,) = _listing("Granulated τ along each hyperparameter", names, 1)
    taus = scores.by_hyperparameter.loc[names]
    edges = (np.arange(size + 1) - 0.5 for size in taus.shape[::-1])
    # From orange through white to purple, whose ends differ for every kind of colour blindness.
    mesh = axes.pcolormesh(*edges, taus, cmap="PuOr", vmin=-1, vmax=1)
    _colour_bar(figure, mesh, len(names), ticks=[-1, -0.5, 0, 0.5, 1])
    names_width = max(inches(label)[0] for label in axes.get_yticklabels())
    cell = (figure.get_figwidth() - names_width - 0.8 * _is_roomy() - 0.15) / taus.shape[1]
    has_room = cell * 72 > 2.9 * small()
    for (row, column), tau in np.ndenumerate(taus.to_numpy() if has_room else []):
        text = "" if np.isnan(tau) else f"{tau:z.2f}"
        colour = "white" if abs(tau) > 0.6 else "black"
        axes.text(column, row, text, color=colour, size=small(), ha="center", va="center_baseline")
    name_ticks(axes.xaxis, [plain(name, 24) for name in taus.columns])
    axes.tick_params(labeltop=True, labelbottom=False, top=True, bottom=False)
    slanted = has_room and _is_roomy()
    for label in axes.get_xticklabels():
        label.set(rotation=30 if slanted else 90, ha="left" if slanted else "center")
    axes.grid(False)
    return figure


def sign_errors(scores: Scores, names: list[Hashable]) -> Figure:
    table = scores.table.loc[names].query("environments > 0").sort_values("sign_error_mean")
    figure, (axes,) = _listing("The sign error over environments", list(table.index), 1)
    levels, places = np.linspace(0, 1, 101), np.arange(len(table))
    shares = [
        np.mean(scores.sign_errors[x].to_numpy() > levels[:-1, None], axis=1) for x in table.index
    ]
    rows = np.arange(len(table) + 1) - 0.5
    # Faint enough for the marks to show on it.
    darkest = 0.55 * np.array(to_rgba(BLUE)) + 0.45 * np.array(to_rgba(ink(0)))
    shades = LinearSegmentedColormap.from_list("shades", [ink(0), tuple(darkest)])
    mesh = axes.pcolormesh(levels, rows, shares, cmap=shades, vmin=0, vmax=1, rasterized=True)
    label = "share of environments with a larger error"
    _colour_bar(figure, mesh, len(table), label=label)
    marks = ("mean", "mean", "o", ORANGE), ("p90", "90th percentile", "|", ink())
    for name, label, marker, colour in (*marks, ("max", "maximum", "x", ink())):
        style: dict[str, Any] = scaled(1.2) | {"color": colour, "label": label, "clip_on": False}
        axes.plot(table[f"sign_error_{name}"], places, marker, **style)
    axes.set(xlabel="sign error: 0.5 is a coin's", xlim=(0, 1))
    axes.grid(False)
    shared_legend(figure)
    return figure


def against_gap(scores: Scores, names: list[Hashable]) -> Figure:
    width, scale = figure_width(), font_scale()
    columns = min(_scatter_columns(), len(names))
    title = "The gap against each measure, a point for each network"
    figure, grid = panels(title, -(-len(names) // columns), columns, height=1.25, sharey=True)
    # A fixed layout, since working one out for so many panels takes seconds.
    freeze_layout(figure)
    (heading,), tall = figure.texts, figure.get_figheight()
    heading.set_y(1 - 0.05 / tall)
    left, right = 0.55 * scale / width, 1 - 0.2 * scale / width
    bottom, top = 0.55 * scale / tall, 1 - (inches(heading)[1] + 0.15) / tall
    figure.subplots_adjust(left, bottom, right, top, wspace=0.2, hspace=0.7)
    rows = np.random.default_rng(0).permutation(len(scores.gap))[:_MOST_POINTS]
    for axes, name in itertools.zip_longest(grid.flat, names):
        if name is None:
            axes.remove()
            continue
        values = scores.measures[name].to_numpy()[rows]
        values = np.where(abs(values) < 1e100, values, np.nan)
        axes.plot(values, scores.gap[rows], ".", color=BLUE, mew=0, alpha=0.6)
        axes.set_xlabel(plain(name), fontsize=small())
        if np.fmin.reduce(values) > 0 and np.fmax.reduce(values) > 30 * np.fmin.reduce(values):
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(ticker.LogLocator(numticks=4))
            axes.xaxis.set_minor_locator(ticker.NullLocator())
        else:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(3))
            axes.xaxis.set_major_formatter("{x:.4g}")
    for axes in grid[:, 0]:
        axes.set_ylabel("gap")
    return figure


def _listing(title: str, names: Sequence[Hashable], columns: int) -> tuple[Figure, list[Axes]]:
    """Panels that share a row for each measure."""
    size = FontProperties(size=matplotlib.rcParams["ytick.labelsize"]).get_size_in_points()
    rows = 1.2 * size / 72 * len(names)
    figure, grid = panels(
        title, 1, columns, height=0.8 + rows / font_scale(), least=0.9, sharey=True
    )
    # The names take what the panels leave. A letter is about 0.55 of the font's size wide.
    room = figure.get_figwidth() - font_scale() * (0.9 + 0.3 * columns)
    letters = int(np.clip(72 * room / (0.55 * size), 12, 40))
    name_ticks(grid[0, 0].yaxis, [plain(name, letters) for name in names])
    grid[0, 0].set_ylim(len(names) - 0.5, -0.5)
    for axes in grid.flat:
        axes.tick_params(axis="y", length=0)
    return figure, list(grid.flat)


def _scatter_columns() -> int:
    return max(1, int(figure_width() / (_SCATTER * font_scale())))


def _is_roomy() -> bool:
    return figure_width() >= _ROOMY * font_scale()


def _colour_bar(figure: Figure, mesh: QuadMesh, rows: int, **options: Any) -> None:
    if _is_roomy():
        figure.colorbar(mesh, aspect=max(rows, 10), **options)
    else:
        figure.colorbar(mesh, location="bottom", pad=0.01, fraction=0.05, **options)
