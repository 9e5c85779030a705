"""A study's tables, figures and report."""

import re
from pathlib import Path
from typing import Any

from uc_jax._checks import InputError
from uc_jax.experiments import StudyResults
from uc_jax.experiments.study.tables import write_scores
from uc_jax.figures.drawing import save_figures
from uc_jax.figures.page import report_folder, write_page
from uc_jax.figures.study import MOST_MEASURES, study_figures
from uc_jax.runs.folder import PathLike
from uc_jax.study import Scores
from uc_jax.study.scoring import TITLES, formatted

_STUDY_FIGURES = r"(by_hyperparameter|sign_errors|against_gap_\d+)\.(png|pdf)"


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
    about |= {"networks": len(scores.gap), "notes": scores.notes, "most": MOST_MEASURES}
    write_page(folder, "study", pictures, header=header, rows=rows, **about)
    return folder / "report.html"
