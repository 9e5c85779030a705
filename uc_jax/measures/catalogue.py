"""The built-in measures."""

from uc_jax.measures.flatness import FLATNESS
from uc_jax.measures.gradients import GRADIENTS
from uc_jax.measures.hessian import HESSIAN
from uc_jax.measures.jiang import JIANG
from uc_jax.measures.margins import (
    CROSS_ENTROPY,
    GAP,
    NEGATIVE_ENTROPY,
    QUANTILES,
    TEST_ERROR,
    TRAIN_ERROR,
)
from uc_jax.measures.norms import (
    KERNEL_DISTANCE,
    LAYER_NORMS,
    LOG_LIPSCHITZ,
    OVER_LAYERS,
    PATH_NORMS,
)
from uc_jax.measures.parameters import PARAMETERS
from uc_jax.measures.representations import REPRESENTATIONS
from uc_jax.measures.sharpness import SHARPNESS
from uc_jax.measures.spectra import SPECTRA
from uc_jax.measures.terms import TERMS

#: The measures and terms that a report gives unless it is told otherwise.
DEFAULT = (
    *TERMS.values(),
    TEST_ERROR,
    TRAIN_ERROR,
    GAP,
    *QUANTILES,
    *PARAMETERS,
    KERNEL_DISTANCE,
    *FLATNESS,
    *OVER_LAYERS,
    *PATH_NORMS,
    LOG_LIPSCHITZ,
    *(measure for name, measure in LAYER_NORMS.items() if name != "init_spectral"),
)
#: Every built-in measure and term.
ALL = (
    *DEFAULT,
    LAYER_NORMS["init_spectral"],
    CROSS_ENTROPY,
    NEGATIVE_ENTROPY,
    *GRADIENTS,
    *HESSIAN,
    *SHARPNESS,
    *SPECTRA.values(),
    *REPRESENTATIONS,
    *JIANG,
)
