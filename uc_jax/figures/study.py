"""A study's tables, figures and page."""

import itertools
import re
import textwrap
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from uc_jax._checks import InputError
from uc_jax.experiments import StudyResults
from uc_jax.experiments.study.tables import write_scores
from uc_jax.figures.drawing import Figures, save_figures
from uc_jax.figures.page import report_folder, write_page
from uc_jax.figures.style import BLUE, GREY, ORANGE, panels, shared_legend
from uc_jax.storage.destination import PathLike
from uc_jax.study import Scores
from uc_jax.study.scoring import TITLES, formatted

_STUDY_FIGURES = r"(by_hyperparameter|sign_errors|against_gap_\d+)\.(png|pdf)"
# Past these numbers, the figures show the first measures of the ranking, and some networks.
_MOST_MEASURES, _MOST_POINTS = 120, 1000
_ROW_INCHES, _COLUMNS, _ON_A_PAGE = 0.098, 4, 24
# Light enough for black marks to show on it.
_SHADES = LinearSegmentedColormap.from_list("shades", ["white", "#56B4E9"])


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
    # An earlier study in this folder may have had more figures.
    for path in folder.iterdir():
        if re.fullmatch(_STUDY_FIGURES, path.name) and path.stem not in pictures:
            path.unlink()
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
    for page, start in enumerate(range(0, len(shown), _ON_A_PAGE), 1):
        yield f"against_gap_{page}", against_gap(scores, shown[start : start + _ON_A_PAGE])


def ranking(scores: Scores, names: list[Hashable]) -> Figure:
    figure, grid = _listing("How well each measure ranks the gaps, with 95% intervals", names, 3)
    table, places = scores.table.loc[names], np.arange(len(names))
    for axes, name in zip(grid, TITLES, strict=False):
        axes.hlines(places, table[f"{name}_low"], table[f"{name}_high"], BLUE)
        axes.plot(table[name], places, "o", color=BLUE, markersize=2.5, clip_on=False)
        axes.axvline(0, color=GREY, linewidth=0.6)
        axes.set(title=TITLES[name], xlim=(0, None) if name == "cmi" else (-1, 1))
    return figure


def by_hyperparameter(scores: Scores, names: list[Hashable]) -> Figure:
    figure, (axes,) = _listing("Granulated τ along each hyperparameter", names, 1)
    taus = scores.by_hyperparameter.loc[names]
    edges = (np.arange(size + 1) - 0.5 for size in taus.shape[::-1])
    # From orange through white to purple, whose ends differ for every kind of colour blindness.
    mesh = axes.pcolormesh(*edges, taus, cmap="PuOr", vmin=-1, vmax=1)
    figure.colorbar(mesh, aspect=max(len(names), 10), ticks=[-1, -0.5, 0, 0.5, 1])
    for (row, column), tau in np.ndenumerate(taus.to_numpy() if taus.shape[1] <= 12 else []):
        text = "" if np.isnan(tau) else f"{tau:z.2f}"
        colour = "white" if abs(tau) > 0.6 else "black"
        axes.text(column, row, text, color=colour, size="small", ha="center", va="center_baseline")
    axes.set_xticks(range(taus.shape[1]), map(_plain, taus.columns), rotation=30, ha="left")
    axes.tick_params(labeltop=True, labelbottom=False, top=True, bottom=False)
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
    mesh = axes.pcolormesh(levels, rows, shares, cmap=_SHADES, vmin=0, vmax=1, rasterized=True)
    label = "share of environments with a larger error"
    figure.colorbar(mesh, aspect=max(len(table), 10), label=label)
    marks = ("mean", "mean", "o", ORANGE), ("p90", "90th percentile", "|", "black")
    for name, label, marker, colour in (*marks, ("max", "maximum", "x", "black")):
        style: dict[str, Any] = {"color": colour, "markersize": 3, "label": label, "clip_on": False}
        axes.plot(table[f"sign_error_{name}"], places, marker, **style)
    axes.set(xlabel="sign error: 0.5 is a coin's", xlim=(0, 1))
    axes.grid(False)
    shared_legend(figure)
    return figure


def against_gap(scores: Scores, names: list[Hashable]) -> Figure:
    columns = min(len(names), _COLUMNS)
    title = "The gap against each measure, a point for each network"
    figure, grid = panels(title, -(-len(names) // columns), columns, height=1.25, sharey=True)
    # A fixed layout, since working one out for so many panels takes seconds.
    figure.set_layout_engine(None)
    inch = 1 / figure.get_figheight()
    figure.subplots_adjust(0.09, 0.5 * inch, 0.97, 1 - 0.35 * inch, wspace=0.15, hspace=0.6)
    rows = np.random.default_rng(0).permutation(len(scores.gap))[:_MOST_POINTS]
    for axes, name in itertools.zip_longest(grid.flat, names):
        if name is None:
            axes.remove()
            continue
        values = scores.measures[name].to_numpy()[rows]
        values = np.where(abs(values) < 1e100, values, np.nan)
        axes.plot(values, scores.gap[rows], ".", color=BLUE, ms=2.5, mew=0, alpha=0.6)
        axes.set_xlabel(_wrapped(name), fontsize="small")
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
    figure, grid = panels(title, 1, columns, height=0.9 + _ROW_INCHES * len(names), sharey=True)
    grid[0, 0].set_yticks(range(len(names)), map(_plain, names), fontsize="small")
    grid[0, 0].set_ylim(len(names) - 0.5, -0.5)
    for axes in grid.flat:
        axes.tick_params(axis="y", length=0)
    return figure, list(grid.flat)


def _plain(name: Hashable) -> str:
    """A user's name, cut short, in which a dollar sign starts no formula."""
    text = " ".join(str(name).split())
    return (text if len(text) <= 40 else f"{text[:19]}…{text[-20:]}").replace("$", r"\$")


def _wrapped(name: Hashable) -> str:
    return textwrap.fill(_plain(name).replace("_", "_ "), 26).replace("_ ", "_")
