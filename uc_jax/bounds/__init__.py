"""Norms, terms and certificates of a trained network.

A *measure* is a number read from a network. A *term* is a bound's leading factor as papers plot
it, and bounds nothing. A *certificate* is an upper limit on the true error that holds with a
stated probability.
"""

from uc_jax.bounds.holdout import checkpoint_certificate
from uc_jax.bounds.logits import report_logits
from uc_jax.bounds.reporting import report
from uc_jax.bounds.table import Report, Row
from uc_jax.bounds.tracker import Tracker
from uc_jax.measures.convolution import conv_operator_norm
from uc_jax.measures.differentiable import (
    covering_term,
    log_covering_term,
    log_pac_bayes_term,
    log_rademacher_term,
    pac_bayes_term,
    rademacher_term,
)
from uc_jax.measures.estimates import LayerNorms, layer_norms
from uc_jax.measures.paths_and_margins import log_path_norm, margins, path_norm

__all__ = [
    "LayerNorms",
    "Report",
    "Row",
    "Tracker",
    "checkpoint_certificate",
    "conv_operator_norm",
    "covering_term",
    "layer_norms",
    "log_covering_term",
    "log_pac_bayes_term",
    "log_path_norm",
    "log_rademacher_term",
    "margins",
    "pac_bayes_term",
    "path_norm",
    "rademacher_term",
    "report",
    "report_logits",
]
