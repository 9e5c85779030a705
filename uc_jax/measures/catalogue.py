"""The built-in measures."""

from uc_jax.measures import margins, norms
from uc_jax.measures.flatness import FLATNESS
from uc_jax.measures.gradients import GRADIENTS
from uc_jax.measures.hessian import HESSIAN
from uc_jax.measures.hessian_spectrum import HESSIAN_SPECTRUM
from uc_jax.measures.jiang import JIANG
from uc_jax.measures.learning_coefficient import LEARNING_COEFFICIENT
from uc_jax.measures.measure import Measure
from uc_jax.measures.parameters import PARAMETERS
from uc_jax.measures.representations import REPRESENTATIONS
from uc_jax.measures.sharpness import SHARPNESS
from uc_jax.measures.spectra import SPECTRA
from uc_jax.measures.terms import TERMS

#: The measures and terms that a report gives unless it is told otherwise.
DEFAULT = (
    *TERMS.values(),
    margins.TEST_ERROR,
    margins.TRAIN_ERROR,
    margins.GAP,
    *margins.QUANTILES,
    *PARAMETERS,
    norms.KERNEL_DISTANCE,
    *FLATNESS,
    *norms.OVER_LAYERS,
    *norms.PATH_NORMS,
    norms.LOG_LIPSCHITZ,
    *(measure for name, measure in norms.LAYER_NORMS.items() if name != "init_spectral"),
)
#: Every built-in measure and term, except those of `ON_REQUEST`.
ALL = (
    *DEFAULT,
    norms.LAYER_NORMS["init_spectral"],
    margins.CROSS_ENTROPY,
    margins.NEGATIVE_ENTROPY,
    *GRADIENTS,
    *HESSIAN,
    *SHARPNESS,
    *SPECTRA.values(),
    *REPRESENTATIONS,
    *JIANG,
)
#: The costly measures, which no family holds: each is computed only when it is named.
ON_REQUEST: tuple[Measure, ...] = (HESSIAN_SPECTRUM, LEARNING_COEFFICIENT)
