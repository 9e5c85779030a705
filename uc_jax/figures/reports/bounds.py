"""The tables, figures and page of a network's bounds."""

from pathlib import Path

from uc_jax.bounds import Report
from uc_jax.bounds.table import MEANINGS
from uc_jax.figures.depth import depth, layer_norms
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.margins import certificates, margins
from uc_jax.figures.page import report_folder, write_page
from uc_jax.runs import describe_environment
from uc_jax.runs.folder import PathLike
from uc_jax.storage.files import inert, write_table, write_text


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
        save_figures(bounds_figures(report), folder),
        rows=report.formatted().to_dict("records"),
        facts=report.facts,
        meanings=MEANINGS,
        environment=describe_environment(),
    )
    return folder / "report.html"


def bounds_figures(report: Report) -> Figures:
    has_data = {
        margins: len(report.margins),
        certificates: report.curves,
        depth: layer_norms(report),
    }
    return drawn(report, *(draw for draw, data in has_data.items() if data))
