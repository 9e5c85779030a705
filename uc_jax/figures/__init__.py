"""Figures and the HTML report. Nothing here touches pyplot, or leaves a setting changed."""

from uc_jax.figures.drawing import (
    draw_certificate_curve,
    draw_surrogate,
    draw_sweep,
    draw_theory,
    figures_of,
)
from uc_jax.figures.report import (
    write_bounds_report,
    write_certify_report,
    write_report,
    write_study_report,
    write_theory_report,
)

__all__ = [
    "draw_certificate_curve",
    "draw_surrogate",
    "draw_sweep",
    "draw_theory",
    "figures_of",
    "write_bounds_report",
    "write_certify_report",
    "write_report",
    "write_study_report",
    "write_theory_report",
]
