"""PAC-Bayes certificates: train a distribution over weights, and bound its true error."""

from uc_jax.pac_bayes.certificate import Certificate, finish_certificate
from uc_jax.pac_bayes.certification import certify
from uc_jax.pac_bayes.correlated import CorrelatedGaussian
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate, finish_own_network_certificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate, finish_drawn_certificate
from uc_jax.pac_bayes.draws import Draw
from uc_jax.pac_bayes.fresh import fresh_weights
from uc_jax.pac_bayes.gaussians import Gaussian, kl_divergence, sample_weights
from uc_jax.pac_bayes.inequalities import (
    catoni_bound,
    kl_bound,
    mcallester_bound,
    quadratic_bound,
)
from uc_jax.pac_bayes.monte_carlo import draws_for_slack, sample_logits
from uc_jax.pac_bayes.predictor import DrawnNetwork
from uc_jax.pac_bayes.result import Certified
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split, split_points
from uc_jax.pac_bayes.summary import Summary
from uc_jax.pac_bayes.transforms import InputTransform
from uc_jax.pac_bayes.verification import Verification

__all__ = [
    "Certificate",
    "Certified",
    "CorrelatedGaussian",
    "Draw",
    "DrawnCertificate",
    "DrawnNetwork",
    "Gaussian",
    "InputTransform",
    "OwnNetworkCertificate",
    "Settings",
    "Split",
    "Summary",
    "Verification",
    "catoni_bound",
    "certify",
    "draws_for_slack",
    "finish_certificate",
    "finish_drawn_certificate",
    "finish_own_network_certificate",
    "fresh_weights",
    "kl_bound",
    "kl_divergence",
    "mcallester_bound",
    "quadratic_bound",
    "sample_logits",
    "sample_weights",
    "split_points",
]
