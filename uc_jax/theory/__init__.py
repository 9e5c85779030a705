"""Concentration inequalities, complexity measures and classical generalization bounds.

A bound X comes as up to three functions. `X_tail(n, epsilon)` bounds the probability of a deviation
of `epsilon`, `X_radius(n, delta)` is the deviation at failure probability `delta`, and
`X_sample_size(epsilon, delta)` is the least `n` that achieves both. Logarithms are natural.

The formulas broadcast their arguments, and work under `jax.jit`, `jax.vmap` and `jax.grad`.

- Concrete arguments are computed in float64, and one that is out of range raises an `InputError`.
  Concrete JAX arrays give JAX arrays, rounded to the safe side.
- A traced argument that is out of range gives NaN. Traced float32 results have a relative error
  under 1e-5, for n up to 1e9 and δ down to 1e-30. Only the kl inverses are then rounded to the safe
  side, so finish a certificate outside `jax.jit`.
- Two results have larger float32 errors: `vc_tail` near 1e-30, up to 3e-5, and `kl_inverse_lower`
  where its `budget` is many times `q`.
- `chernoff_tail`, `chernoff_radius` and `chernoff_sample_size` call your JAX function, so they
  always have JAX's precision.
- A sample size is rounded up to a whole number. Its derivative is that of the unrounded value.
- `binomial_upper_bound`, the shattering functions and the `*_labellings` cannot be traced.

The exhaustive searches refuse at once an input past the limit in their docstring. Just under a
limit, a call can take most of a minute.
"""

from uc_jax.theory.balls import NormBall
from uc_jax.theory.bernstein import (
    bernstein_radius,
    bernstein_sample_size,
    bernstein_tail,
    empirical_bernstein_radius,
)
from uc_jax.theory.betting import betting_bound
from uc_jax.theory.binomial import binomial_upper_bound
from uc_jax.theory.chernoff import chernoff_radius, chernoff_sample_size, chernoff_tail
from uc_jax.theory.classes import (
    halfspace_labellings,
    interval_labellings,
    rectangle_labellings,
    sine_frequency,
    sine_labellings,
    threshold_labellings,
)
from uc_jax.theory.decomposition import (
    BiasVariance,
    ErrorDecomposition,
    bias_variance,
    error_decomposition,
)
from uc_jax.theory.finite import (
    bit_count_radius,
    bit_count_sample_size,
    bit_count_tail,
    count_bits,
    countable_class_radius,
    countable_class_sample_size,
    countable_class_tail,
    finite_class_radius,
    finite_class_sample_size,
    finite_class_tail,
    pac_sample_size,
)
from uc_jax.theory.fitted import FittedRademacher, fitted_rademacher
from uc_jax.theory.gaps import cauchy_schwarz_gap, jensen_gap
from uc_jax.theory.hoeffding import (
    bernoulli_radius,
    bernoulli_sample_size,
    bernoulli_tail,
    hoeffding_log_mgf,
    hoeffding_radius,
    hoeffding_sample_size,
    hoeffding_tail,
    mcdiarmid_radius,
    mcdiarmid_sample_size,
    mcdiarmid_tail,
)
from uc_jax.theory.inversion import (
    radius_from_tail,
    sample_size_from_tail,
    split_delta,
    union_bound,
)
from uc_jax.theory.kl import binary_kl, kl_inverse, kl_inverse_lower
from uc_jax.theory.mill import mill_radius, mill_sample_size, mill_tail
from uc_jax.theory.moments import (
    chebyshev_lemma_radius,
    chebyshev_lemma_tail,
    chebyshev_radius,
    chebyshev_sample_size,
    chebyshev_tail,
    markov_radius,
    markov_tail,
)
from uc_jax.theory.multiplicative import (
    chernoff_lower_radius,
    chernoff_lower_sample_size,
    chernoff_lower_tail,
    chernoff_upper_radius,
    chernoff_upper_sample_size,
    chernoff_upper_tail,
)
from uc_jax.theory.rademacher import (
    RademacherEstimate,
    empirical_rademacher,
    exact_rademacher,
    linear_rademacher,
)
from uc_jax.theory.sauer import log_binomial, log_sauer, log_sauer_bound
from uc_jax.theory.shattering import growth_function, shattered_set, shatters, vc_dimension
from uc_jax.theory.uniform import (
    empirical_rademacher_radius,
    growth_radius,
    massart_bound,
    rademacher_radius,
    vc_radius,
    vc_sample_size,
    vc_tail,
    zero_one_rademacher,
)

__all__ = [
    "BiasVariance",
    "ErrorDecomposition",
    "FittedRademacher",
    "NormBall",
    "RademacherEstimate",
    "bernoulli_radius",
    "bernoulli_sample_size",
    "bernoulli_tail",
    "bernstein_radius",
    "bernstein_sample_size",
    "bernstein_tail",
    "betting_bound",
    "bias_variance",
    "binary_kl",
    "binomial_upper_bound",
    "bit_count_radius",
    "bit_count_sample_size",
    "bit_count_tail",
    "cauchy_schwarz_gap",
    "chebyshev_lemma_radius",
    "chebyshev_lemma_tail",
    "chebyshev_radius",
    "chebyshev_sample_size",
    "chebyshev_tail",
    "chernoff_lower_radius",
    "chernoff_lower_sample_size",
    "chernoff_lower_tail",
    "chernoff_radius",
    "chernoff_sample_size",
    "chernoff_tail",
    "chernoff_upper_radius",
    "chernoff_upper_sample_size",
    "chernoff_upper_tail",
    "count_bits",
    "countable_class_radius",
    "countable_class_sample_size",
    "countable_class_tail",
    "empirical_bernstein_radius",
    "empirical_rademacher",
    "empirical_rademacher_radius",
    "error_decomposition",
    "exact_rademacher",
    "finite_class_radius",
    "finite_class_sample_size",
    "finite_class_tail",
    "fitted_rademacher",
    "growth_function",
    "growth_radius",
    "halfspace_labellings",
    "hoeffding_log_mgf",
    "hoeffding_radius",
    "hoeffding_sample_size",
    "hoeffding_tail",
    "interval_labellings",
    "jensen_gap",
    "kl_inverse",
    "kl_inverse_lower",
    "linear_rademacher",
    "log_binomial",
    "log_sauer",
    "log_sauer_bound",
    "markov_radius",
    "markov_tail",
    "massart_bound",
    "mcdiarmid_radius",
    "mcdiarmid_sample_size",
    "mcdiarmid_tail",
    "mill_radius",
    "mill_sample_size",
    "mill_tail",
    "pac_sample_size",
    "rademacher_radius",
    "radius_from_tail",
    "rectangle_labellings",
    "sample_size_from_tail",
    "shattered_set",
    "shatters",
    "sine_frequency",
    "sine_labellings",
    "split_delta",
    "threshold_labellings",
    "union_bound",
    "vc_dimension",
    "vc_radius",
    "vc_sample_size",
    "vc_tail",
    "zero_one_rademacher",
]
