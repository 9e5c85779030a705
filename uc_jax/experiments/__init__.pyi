from .certify.config import CertifyConfig
from .certify.curve import CertificateCurve, run_certificate_curve
from .certify.run import run_certify
from .certify.stored import Verification, load_certificate, verify_certificate
from .claims import Claim
from .study.config import StudyConfig
from .study.run import StudyPlan, StudyResults, run_study
from .surrogate.claims import surrogate_claims
from .surrogate.config import SurrogateConfig
from .surrogate.run import SurrogateResults, run_surrogate
from .sweep.claims import sweep_claims
from .sweep.config import SweepConfig
from .sweep.published import compare_with_published, published_curves
from .sweep.run import Execution, run_sweep
from .sweep.stored import StoredRun, load_run, load_sweep_table
from .sweep.summary import sweep_latex, sweep_means, sweep_slopes
from .sweep.table import SweepResults
from .theory.claims import theory_claims
from .theory.config import TheoryConfig
from .theory.run import TheoryResults, run_theory

__all__ = [
    "CertificateCurve",
    "CertifyConfig",
    "Claim",
    "Execution",
    "StoredRun",
    "StudyConfig",
    "StudyPlan",
    "StudyResults",
    "SurrogateConfig",
    "SurrogateResults",
    "SweepConfig",
    "SweepResults",
    "TheoryConfig",
    "TheoryResults",
    "Verification",
    "compare_with_published",
    "load_certificate",
    "load_run",
    "load_sweep_table",
    "published_curves",
    "run_certificate_curve",
    "run_certify",
    "run_study",
    "run_surrogate",
    "run_sweep",
    "run_theory",
    "surrogate_claims",
    "sweep_claims",
    "sweep_latex",
    "sweep_means",
    "sweep_slopes",
    "theory_claims",
    "verify_certificate",
]
