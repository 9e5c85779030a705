"""Each command's report, and the files beside it."""

import dataclasses
from pathlib import Path
from typing import Any

from flax import traverse_util

from uc_jax import experiments
from uc_jax.bounds import Report
from uc_jax.bounds.table import MEANINGS
from uc_jax.experiments import (
    Claim,
    StoredCertificate,
    SurrogateResults,
    SweepResults,
    TheoryResults,
)
from uc_jax.experiments.sweep.measurements import CERTIFIED
from uc_jax.experiments.theory import laws, tradeoffs
from uc_jax.figures.drawing import (
    draw_bounds,
    draw_surrogate,
    draw_sweep,
    draw_theory,
    draw_training,
)
from uc_jax.figures.page import report_folder, write_page
from uc_jax.runs import FORMAT_VERSION, describe_environment
from uc_jax.runs.files import write_json, write_table
from uc_jax.runs.folder import PathLike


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
    """Writes `bounds.csv`, the figures and `report.html`, as `uc-jax bounds` does.

    Args:
        report: the outcome of `bounds.report`.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = report_folder(out, "bounds")
    table = report.to_frame()
    # A spreadsheet would run a cell that starts like a formula, and measures may be a user's.
    for column in "name", "note", "source":
        table[column] = table[column].str.replace(r"^(?=\s*[-=+@])", "'", regex=True)
    write_table(folder / "bounds.csv", table)
    write_page(
        folder,
        "bounds",
        draw_bounds(report, folder),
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
        draw_training(stored, folder),
        summary=stored.summary(),
        scales={f"{name} {x.shape}": f"deviation {x.max():.3g}" for name, x in deviations.items()},
        settings=dataclasses.asdict(stored.config) | {"classes": stored.classes},
        environment=stored.environment,
    )
    return folder / "report.html"
