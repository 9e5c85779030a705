"""A sweep's summary tables and page."""

import dataclasses
from pathlib import Path
from typing import Any

from uc_jax.experiments import SweepResults, sweep_claims, sweep_latex, sweep_slopes
from uc_jax.experiments.sweep.summary import slope_lines
from uc_jax.figures.folders import sweep_figures_folder
from uc_jax.figures.page import write_page
from uc_jax.figures.sweep import draw_sweep
from uc_jax.storage.destination import PathLike
from uc_jax.storage.files import inert, write_table, write_text
from uc_jax.storage.outputs import SWEEP_PAGE


def write_sweep_report(results: SweepResults, out: PathLike) -> Path:
    """Writes a sweep's figures, `slopes.csv`, `sweep.tex` and `sweep.html`, as `uc-jax sweep` does.

    Args:
        results: the outcome of `run_sweep`.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = sweep_figures_folder(results.config, out)
    return write_page(
        folder,
        "sweep",
        draw_sweep(results, folder),
        page=SWEEP_PAGE,
        claims=sweep_claims(results),
        environments=results.environments,
        **write_summaries(results, folder),
    )


def write_summaries(results: SweepResults, folder: Path) -> dict[str, Any]:
    """Writes `slopes.csv` and `sweep.tex`, and returns what a page says of the sweep."""
    write_table(folder / "slopes.csv", inert(sweep_slopes(results)))
    write_text(folder / "sweep.tex", sweep_latex(results))
    return {
        "sweep": dataclasses.asdict(results.config),
        "statuses": results.table["status"].value_counts().to_dict(),
        "slopes": slope_lines(results),
        "x_axis": results.x_axis,
        "own_parts": results.own_parts,
    }
