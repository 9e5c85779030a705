from .bounds import write_bounds_report
from .gallery import figures_of
from .pac_bayes import draw_certificate_curve, write_certify_report
from .reproduce import write_report
from .study import write_study_report
from .surrogate import draw_surrogate
from .sweep import draw_sweep
from .sweep_report import write_sweep_report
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
    "write_sweep_report",
    "write_theory_report",
]
