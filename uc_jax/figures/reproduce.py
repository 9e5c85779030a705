"""The reproduction's report."""

import dataclasses
from pathlib import Path
from typing import Any

from uc_jax import experiments
from uc_jax.experiments import Claim, SurrogateResults, SweepResults
from uc_jax.experiments.sweep.measurements import CERTIFIED
from uc_jax.figures.folders import sweep_figures_folder
from uc_jax.figures.page import report_folder, write_page
from uc_jax.figures.surrogate import draw_paper_figures
from uc_jax.figures.sweep import draw_sweep
from uc_jax.figures.sweep_report import write_summaries
from uc_jax.runs import FORMAT_VERSION
from uc_jax.storage.destination import PathLike
from uc_jax.storage.files import write_json


def write_report(surrogate: SurrogateResults, sweep: SweepResults, out: PathLike) -> list[Claim]:
    """Writes the reproduction's figures, summary tables, `claims.json` and `report.html`.

    Args:
        surrogate: the outcome of `run_surrogate`.
        sweep: the outcome of `run_sweep`.
        out: the folder to write to.

    Returns:
        The claims, with their verdicts.
    """
    folder = sweep_figures_folder(sweep.config, report_folder(out, "reproduce"))
    return finish_report(surrogate, sweep, folder, draw_paper_figures(surrogate, folder))


def finish_report(
    surrogate: SurrogateResults, sweep: SweepResults, folder: Path, pictures: dict[str, Path]
) -> list[Claim]:
    """Writes all but the surrogate's figures, which are drawn already."""
    claims = experiments.surrogate_claims(surrogate) + experiments.sweep_claims(sweep)
    write_json(folder / "claims.json", [claim._asdict() for claim in claims])
    environments = surrogate.environments + sweep.environments
    drawn = draw_sweep(sweep, folder)
    write_page(
        folder,
        "reproduce",
        pictures | drawn,
        drawn=list(drawn),
        claims=claims,
        surrogate=dataclasses.asdict(surrogate.config),
        samplers=surrogate.table["sampler"].value_counts().to_dict(),
        certificates=_certificate_summary(sweep),
        published=experiments.compare_with_published(sweep).to_dict("records"),
        environments=list({tuple(found.items()): found for found in environments}.values()),
        format_version=FORMAT_VERSION,
        **write_summaries(sweep, folder),
    )
    return claims


def _certificate_summary(sweep: SweepResults) -> list[dict[str, Any]]:
    runs, rows = sweep.table[sweep.table["status"] == "ok"], []
    for name in CERTIFIED:
        if len(logs := runs[f"{name}_certificate_log10"].dropna()):
            counts = {"runs": len(logs), "useful": int((logs < 0).sum())}
            rows.append({"name": name, **counts, "least": logs.min(), "most": logs.max()})
    return rows
