"""The tables, figures and page of a network's bounds."""

import math
from pathlib import Path

from uc_jax.bounds import Report
from uc_jax.bounds.table import MEANINGS, rounded_up
from uc_jax.figures.depth import depth, layer_norms
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.margins import certificates, margins
from uc_jax.figures.page import report_folder, write_page
from uc_jax.runs import describe_environment
from uc_jax.runs.folder import PathLike
from uc_jax.storage.files import inert, write_table, write_text

_ERRORS = {"train_error": "training", "test_error": "test"}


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
    table = report.formatted()
    shown = dict(zip(table["name"], table["value"], strict=True))
    write_page(
        folder,
        "bounds",
        save_figures(bounds_figures(report), folder),
        headline=headline(report),
        errors={points: shown[name] for name, points in _ERRORS.items() if name in shown},
        rows=table.to_dict("records"),
        facts=report.facts,
        meanings=MEANINGS,
        environment=describe_environment(),
    )
    return folder / "report.html"


def headline(report: Report) -> str:
    """The certificate to quote, in a sentence.

    It is the hold-out certificate if there is one. Otherwise it is the least of all, and since
    that choice depends on the data, it holds with the sum of their δ.
    """
    rows = [x for x in report.rows if x.kind == "certificate" and not math.isnan(x.value)]
    if not rows:
        return "This report has no certificate, so it sets no limit on the network's true error."
    rows = [x for x in rows if x.name == "holdout_certificate"] or rows
    best, delta = min(rows, key=lambda row: row.value), math.fsum(row.delta for row in rows)
    if best.value < 1 and delta < 1:
        among = f", the least of {len(rows)}" * (len(rows) > 1)
        # The note may say that the test points are not distributed as the training points are.
        note = f": {best.note}" * bool(best.note)
        return (
            f"The network's true error is at most {rounded_up(best.value)}, except with "
            f"probability δ = {delta:g} ({best.name}{among}{note})."
        )
    if best.value < 1 or any(x.value < 1 for x in report.rows if x.kind == "certificate"):
        return "Some certificates are below 1. The table gives each with its own δ."
    advice = " Test points would give a hold-out certificate." * (
        best.name != "holdout_certificate"
    )
    return f"Every certificate is vacuous: none limits the true error to less than 1.{advice}"


def bounds_figures(report: Report) -> Figures:
    has_data = {
        margins: len(report.margins),
        certificates: report.curves,
        depth: layer_norms(report),
    }
    return drawn(report, *(draw for draw, data in has_data.items() if data))
