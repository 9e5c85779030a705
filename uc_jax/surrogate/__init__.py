"""A linear surrogate model for studying when uniform convergence explains generalization.

`Setting` defines the law. `sample`, the learners, `true_error`, `negate` and `reflect` are pure JAX
functions, and `simulate` runs many trials of them. For the paper's law and learner, `exact_laws`
gives the trials' exact statistics, and `gap_bounds` bounds the uniform-convergence gap.

References:
    Li, Ding, Zhang and Fu, *Rethinking Deep Generalization Mechanisms*, 2026, section 4.
"""

from uc_jax.surrogate.distributions import NOISES
from uc_jax.surrogate.exact import Margins, sample_margins
from uc_jax.surrogate.gap import GapBounds, gap_bounds, reflected_points
from uc_jax.surrogate.laws import Laws, exact_laws
from uc_jax.surrogate.learners import gradient_descent, logistic, min_norm, one_step
from uc_jax.surrogate.model import negate, reflect, sample, true_error
from uc_jax.surrogate.setting import Setting
from uc_jax.surrogate.simulation import choose_sampler, simulate
from uc_jax.surrogate.trials import Trials

__all__ = [
    "NOISES",
    "GapBounds",
    "Laws",
    "Margins",
    "Setting",
    "Trials",
    "choose_sampler",
    "exact_laws",
    "gap_bounds",
    "gradient_descent",
    "logistic",
    "min_norm",
    "negate",
    "one_step",
    "reflect",
    "reflected_points",
    "sample",
    "sample_margins",
    "simulate",
    "true_error",
]
