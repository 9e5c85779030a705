from .bounds import write_bounds_report
from .gallery import figures_of
from .reports.certify import draw_certificate_curve, write_certify_report
from .reports.reproduce import write_report
from .reports.sweep import draw_sweep
from .study import write_study_report
from .surrogate import draw_surrogate
from .theory import draw_theory, write_theory_report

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
