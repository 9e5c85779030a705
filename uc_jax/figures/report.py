"""Each command's report, and the files beside it."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from flax import traverse_util

from uc_jax import experiments
from uc_jax._checks import InputError
from uc_jax.bounds import Report
from uc_jax.bounds.table import MEANINGS
from uc_jax.experiments import (
    Claim,
    StoredCertificate,
    StudyResults,
    SurrogateResults,
    SweepResults,
    TheoryResults,
)
from uc_jax.experiments.study.tables import write_scores
from uc_jax.experiments.sweep.measurements import CERTIFIED
from uc_jax.experiments.theory import laws, tradeoffs
from uc_jax.figures.drawing import (
    draw_surrogate,
    draw_sweep,
    draw_theory,
    save_figures,
)
from uc_jax.figures.page import report_folder, write_page
from uc_jax.figures.study import MOST_MEASURES
from uc_jax.runs import FORMAT_VERSION, describe_environment
from uc_jax.runs.files import inert, write_json, write_table, write_text
from uc_jax.runs.folder import PathLike
from uc_jax.study import Scores
from uc_jax.study.scoring import formatted

_STUDY_FIGURES = r"(by_hyperparameter|sign_errors|against_gap_\d+)\.(png|pdf)"


def write_report(surrogate: SurrogateResults, sweep: SweepResults, out: PathLike) -> list[Claim]:
    """Writes the reproduction's figures, `claims.json` and `report.html`.

    Args:
        surrogate: the outcome of `run_surrogate`.
        sweep: the outcome of `run_sweep`.
        out: the folder to write to.

    Returns:
        The claims, with their verdicts.
    """
    folder = report_folder(out, "reproduce")
    claims = experiments.surrogate_claims(surrogate) + experiments.sweep_claims(sweep)
    write_json(folder / "claims.json", [claim._asdict() for claim in claims])
    environments = surrogate.environments + sweep.environments
    write_page(
        folder,
        "reproduce",
        draw_surrogate(surrogate, folder) | draw_sweep(sweep, folder),
        claims=claims,
        surrogate=dataclasses.asdict(surrogate.config),
        samplers=surrogate.table["sampler"].value_counts().to_dict(),
        sweep=dataclasses.asdict(sweep.config),
        statuses=sweep.table["status"].value_counts().to_dict(),
        certificates=_certificate_summary(sweep),
        published=experiments.compare_with_published(sweep).to_dict("records"),
        environments=list({tuple(found.items()): found for found in environments}.values()),
        format_version=FORMAT_VERSION,
    )
    return claims


def _certificate_summary(sweep: SweepResults) -> list[dict[str, Any]]:
    runs, rows = sweep.table[sweep.table["status"] == "ok"], []
    for name in CERTIFIED:
        if len(logs := runs[f"{name}_certificate_log10"].dropna()):
            counts = {"runs": len(logs), "useful": int((logs < 0).sum())}
            rows.append({"name": name, **counts, "least": logs.min(), "most": logs.max()})
    return rows


def write_theory_report(results: TheoryResults, out: PathLike) -> list[Claim]:
    """Writes the classical bounds' figures, `claims.json` and `report.html`.

    Args:
        results: the outcome of `run_theory`.
        out: the folder to write to.

    Returns:
        The claims, with their verdicts.
    """
    folder = report_folder(out, "theory")
    claims = experiments.theory_claims(results)
    write_json(folder / "claims.json", [claim._asdict() for claim in claims])
    write_page(
        folder,
        "theory",
        draw_theory(results, folder),
        claims=claims,
        config=dataclasses.asdict(results.config),
        coverage=results.coverage.to_dict("records"),
        flip=laws.FLIP,
        design_points=len(tradeoffs.DESIGN),
        noise_std=tradeoffs.NOISE_STD,
        environment=describe_environment(),
    )
    return claims


def write_bounds_report(report: Report, out: PathLike) -> Path:
    """Writes `bounds.csv`, `bounds.tex`, the figures and `report.html`, as `uc-jax bounds` does.

    Args:
        report: the outcome of `bounds.report`.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = report_folder(out, "bounds")
    write_table(folder / "bounds.csv", inert(report.to_frame()))
    write_text(folder / "bounds.tex", report.to_latex())
    write_page(
        folder,
        "bounds",
        save_figures(report, folder),
        rows=report.formatted().to_dict("records"),
        facts=report.facts,
        meanings=MEANINGS,
        environment=describe_environment(),
    )
    return folder / "report.html"


def write_certify_report(stored: StoredCertificate, out: PathLike) -> Path:
    """Writes a certificate's `training` figure and `report.html`.

    Args:
        stored: the outcome of `run_certify` or `load_certificate`.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = report_folder(out, "certify")
    deviations = traverse_util.flatten_dict(stored.prior.std, sep="/")
    write_page(
        folder,
        "certify",
        save_figures(stored, folder),
        summary=stored.summary(),
        scales={f"{name} {x.shape}": f"deviation {x.max():.3g}" for name, x in deviations.items()},
        settings=dataclasses.asdict(stored.config) | {"classes": stored.classes},
        environment=stored.environment,
    )
    return folder / "report.html"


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
    pictures = save_figures(scores, folder)
    # An earlier study in this folder may have had more figures.
    for path in folder.iterdir():
        if re.fullmatch(_STUDY_FIGURES, path.name) and path.stem not in pictures:
            path.unlink()
    header, *rows = formatted(scores.ranking())
    about |= {"networks": len(scores.gap), "notes": scores.notes, "most": MOST_MEASURES}
    write_page(folder, "study", pictures, header=header, rows=rows, **about)
    return folder / "report.html"
