"""Any result's figures, as objects."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from uc_jax._checks import InputError
from uc_jax.bounds import Report, Tracker
from uc_jax.experiments import (
    CertificateCurve,
    StudyResults,
    SurrogateResults,
    SweepResults,
    TheoryResults,
)
from uc_jax.figures.bounds import bounds_figures
from uc_jax.figures.drawing import Figures, drawn
from uc_jax.figures.fitting import fit
from uc_jax.figures.pac_bayes import certificate_curve, certificate_figures
from uc_jax.figures.study import study_figures
from uc_jax.figures.style import paper_style
from uc_jax.figures.surrogate import surrogate_figures
from uc_jax.figures.sweep import sweep_figures
from uc_jax.figures.theory import theory_figures
from uc_jax.figures.tracker import Trajectory, trajectory_figures
from uc_jax.pac_bayes import Certified
from uc_jax.study import Scores


def figures_of(
    results: Any, *, x: str | None = None, y: str | Sequence[str | Sequence[str]] | None = None
) -> dict[str, Figure]:
    """Makes the figures that a command would write, for you to restyle and save.

    They follow Matplotlib's `rcParams`, which they leave unchanged. Where those are the defaults,
    a figure has the width of a paper's column, with its text at the printed size. With
    `figure.figsize` set, every figure has that width. One of a single panel has that height too, if
    its text fits, and others are as tall as their panels need. `savefig` embeds TrueType fonts.
    `figure.suptitle("")` removes a title, for a caption to take its place.

    Args:
        results: the outcome of `run_surrogate`, `run_sweep`, `run_theory`, `run_study`,
            `certify`, `run_certificate_curve`, `study.evaluate` or `bounds.report`. Or a
            `bounds.Tracker`, whose curves are against the step. Or a sweep's
            table, from `load_sweep_table` or `sweep.csv`, which you may filter. A column of numbers
            that you add gets a curve, and one that tells joined sweeps apart separates their
            curves. A table gives no training curves and no published points.
        x: for a sweep, the column on the x-axis. By default it is the sweep's own.
        y: for a sweep, a column or a list of columns, each of which gets a figure of its own, in
            place of the usual ones. A tuple in the list is drawn together, and named `a+b`.

    Returns:
        Matplotlib figures, by their files' names, or by the names in `y`. A sweep's bands are
        Student's 95% confidence intervals of the mean over the seeds, of runs with status `ok`.
    """
    is_sweep = isinstance(results, SweepResults | pd.DataFrame)
    if not is_sweep and (x is not None or y is not None):
        raise InputError("x and y choose the columns of a sweep: leave them out for other results")
    with paper_style():
        made = dict(sweep_figures(results, x, y) if is_sweep else _figures(results))
        for figure in made.values():
            fit(figure)
    return made


def _figures(results: Any) -> Figures:
    match results:
        case StudyResults(scores=Scores() as scores) | (Scores() as scores):
            return study_figures(scores)
        case SurrogateResults():
            return surrogate_figures(results)
        case TheoryResults():
            return theory_figures(results)
        case Report():
            return bounds_figures(results)
        case Tracker():
            return trajectory_figures(Trajectory.of(results))
        case Certified():
            return certificate_figures(results)
        case CertificateCurve():
            return drawn(results, certificate_curve)
    raise InputError(f"there are no figures of this {type(results).__name__}")
