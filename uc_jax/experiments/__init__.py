"""The experiments: a frozen config in, a table out, and a verdict on each claim."""

from uc_jax.experiments.certify.config import CertifyConfig
from uc_jax.experiments.certify.curve import CertificateCurve, run_certificate_curve
from uc_jax.experiments.certify.run import run_certify
from uc_jax.experiments.certify.stored import StoredCertificate, load_certificate
from uc_jax.experiments.certify.verification import Verification, verify_certificate
from uc_jax.experiments.claims import Claim
from uc_jax.experiments.study.config import StudyConfig
from uc_jax.experiments.study.planning import StudyPlan
from uc_jax.experiments.study.run import StudyResults, run_study
from uc_jax.experiments.surrogate.claims import surrogate_claims
from uc_jax.experiments.surrogate.config import SurrogateConfig
from uc_jax.experiments.surrogate.run import SurrogateResults, run_surrogate
from uc_jax.experiments.sweep.claims import sweep_claims
from uc_jax.experiments.sweep.config import SweepConfig
from uc_jax.experiments.sweep.published import compare_with_published, published_curves
from uc_jax.experiments.sweep.run import SweepResults, load_sweep_table, run_sweep
from uc_jax.experiments.sweep.stored import StoredRun, load_run
from uc_jax.experiments.sweep.strategies import Execution
from uc_jax.experiments.theory.claims import theory_claims
from uc_jax.experiments.theory.config import TheoryConfig
from uc_jax.experiments.theory.run import TheoryResults, run_theory

__all__ = [
    "CertificateCurve",
    "CertifyConfig",
    "Claim",
    "Execution",
    "StoredCertificate",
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
    "theory_claims",
    "verify_certificate",
]
