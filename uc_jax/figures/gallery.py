"""Any result's figures, as objects."""

from typing import Any

from matplotlib.figure import Figure

from uc_jax._checks import InputError
from uc_jax.bounds import Report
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
from uc_jax.figures.pac_bayes import certificate, certificate_curve, training
from uc_jax.figures.study import study_figures
from uc_jax.figures.style import paper_style
from uc_jax.figures.surrogate import surrogate_figures
from uc_jax.figures.sweep import sweep_figures
from uc_jax.figures.theory import theory_figures
from uc_jax.pac_bayes import Certified
from uc_jax.study import Scores


def figures_of(results: Any) -> dict[str, Figure]:
    """Makes the figures that a command would write, for you to restyle and save.

    Each has the width of a paper's column, with its text at the printed size. Its `savefig` embeds
    TrueType fonts. `figure.suptitle("")` removes the title, for a caption to take its place.

    Args:
        results: the outcome of `run_surrogate`, `run_sweep`, `run_theory`, `run_study`,
            `certify`, `run_certificate_curve`, `study.evaluate` or `bounds.report`.

    Returns:
        Matplotlib figures, by their files' names.
    """
    with paper_style():
        made = dict(_figures(results))
        for figure in made.values():
            fit(figure)
    return made


def _figures(results: Any) -> Figures:
    match results:
        case StudyResults(scores=Scores() as scores) | (Scores() as scores):
            return study_figures(scores)
        case SurrogateResults():
            return surrogate_figures(results)
        case SweepResults():
            return sweep_figures(results)
        case TheoryResults():
            return theory_figures(results)
        case Report():
            return bounds_figures(results)
        case Certified():
            return drawn(results, certificate, training)
        case CertificateCurve():
            return drawn(results, certificate_curve)
    raise InputError(f"there are no figures of this {type(results).__name__}")
