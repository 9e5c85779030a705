"""Empirical Rademacher complexity, computed exactly or by Monte Carlo.

The definition has no absolute value inside the supremum. The functions work under `jax.jit`,
`jax.vmap` and `jax.grad` in their array arguments.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import jit, separate_sums, unfused
from uc_jax.theory._arrays import CONFIDENCE, NONNEGATIVE, Numbers, checked, is_traced, xp

_MAX_EXACT_POINTS = 24
_MAX_EXACT_SUMS = 2**33
_MAX_DRAWS = 10**8
# The most entries in one chunk's matrix of signs, or of signed sums.
_CHUNK_ENTRIES = 2**22 + 2**20


class RademacherEstimate(NamedTuple):
    r"""A Monte Carlo estimate of an empirical Rademacher complexity.

    Attributes:
        value: Mean over the draws of the signs. It is unbiased, and not an upper bound.
        stderr: Standard error of `value`.
        upper: An upper bound on the complexity, which holds with probability at least
            :math:`1 - \delta` over the draws. Use this one in a generalization bound.
    """

    value: jax.Array
    stderr: jax.Array
    upper: jax.Array


def exact_rademacher(predictions: Numbers) -> jax.Array:
    r"""The exact empirical Rademacher complexity of a finite class, by enumerating all signs.

    .. math::
        \hat{\mathfrak{R}} = 2^{-n} \sum_{\sigma \in \{-1, 1\}^n}
        \max_h \frac{1}{n} \sum_{i=1}^n \sigma_i h(x_i).

    Args:
        predictions: The values :math:`h(x_i)`, of shape `(hypotheses, points)`. Booleans count as 0
            and 1, as losses do; for labels ±1, pass `2 * table - 1`.

    Returns:
        The complexity, a scalar.

    Raises:
        InputError: If there are more than 24 points, or the number of hypotheses times :math:`2^n`
            exceeds :math:`2^{33}`. Use `empirical_rademacher` then.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 3.

    Examples:
        >>> float(exact_rademacher([[1, 1], [-1, -1]]))
        0.5
    """
    table = _matrix("predictions", predictions, "(hypotheses, points)")
    hypotheses, points = table.shape
    advice = ": estimate it with empirical_rademacher"
    _checks.at_most("the number of points", points, _MAX_EXACT_POINTS, advice)
    _checks.at_most("hypotheses × 2^points", hypotheses * 2**points, _MAX_EXACT_SUMS, advice)
    return _enumerate(table)


def empirical_rademacher(
    key: jax.Array, predictions: Numbers, *, draws: int = 1000, delta: Numbers = 0.05
) -> RademacherEstimate:
    r"""A Monte Carlo estimate of the empirical Rademacher complexity of a finite class.

    For :math:`n` points and independent uniform signs :math:`\sigma_i`,

    .. math::
        \hat{\mathfrak{R}} = \mathbb{E}_\sigma \max_h \frac{1}{n} \sum_{i=1}^n \sigma_i h(x_i).

    Let :math:`c_i = \max_h |h(x_i)|`. Flipping one sign in one of the :math:`T` draws moves the
    estimate by at most :math:`2 c_i / (nT)`, so McDiarmid's inequality gives the upper confidence
    limit

    .. math::
        \text{upper} = \text{value} + \frac{1}{n} \sqrt{\frac{2 \ln(1/\delta)}{T} \sum_i c_i^2}.

    Args:
        key: A JAX random key.
        predictions: The values :math:`h(x_i)`, of shape `(hypotheses, points)`. Booleans count as 0
            and 1, as losses do; for labels ±1, pass `2 * table - 1`.
        draws: Number :math:`T` of sign vectors to draw, at least 2.
        delta: Probability :math:`\delta` that `upper` is below the true complexity, in (0, 1).

    Returns:
        A `RademacherEstimate` of scalars.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 3.

    Examples:
        >>> estimate = empirical_rademacher(jax.random.key(0), [[1, 1], [-1, -1]], draws=10_000)
        >>> print(f"{estimate.value:.1f} ± {estimate.stderr:.3f}")
        0.5 ± 0.005
    """
    table = _matrix("predictions", predictions, "(hypotheses, points)")
    return _estimate(key, table, _log_inverse(delta), 1.0, _draws(draws), dual=None)


@separate_sums()
def linear_rademacher(
    key: jax.Array,
    x: Numbers,
    *,
    norm_bound: Numbers = 1.0,
    p: float = 2,
    draws: int = 1000,
    delta: Numbers = 0.05,
) -> RademacherEstimate:
    r"""A Monte Carlo estimate of the empirical Rademacher complexity of a linear class.

    For the class :math:`\{x \mapsto w \cdot x : \|w\|_p \le B\}` the supremum is a dual norm, so it
    is exact for each draw of the uniform signs :math:`\sigma_i`:

    .. math::
        \hat{\mathfrak{R}} = \frac{B}{n} \, \mathbb{E}_\sigma
        \Big\| \sum_{i=1}^n \sigma_i x_i \Big\|_q, \qquad \frac{1}{p} + \frac{1}{q} = 1.

    The upper confidence limit is that of `empirical_rademacher`, with :math:`c_i = B \|x_i\|_q`.

    Args:
        key: A JAX random key.
        x: Inputs of shape `(points, features)`.
        norm_bound: Bound :math:`B` on the norm of the weights, at least 0.
        p: Order of that norm, at least 1. It may be `math.inf`.
        draws: Number :math:`T` of sign vectors to draw, at least 2.
        delta: Probability :math:`\delta` that `upper` is below the true complexity, in (0, 1).

    Returns:
        A `RademacherEstimate`, whose fields are scalars if `norm_bound` and `delta` are.
    """
    inputs = _matrix("x", x, "(points, features)")
    scale = checked("norm_bound", norm_bound, NONNEGATIVE)
    _checks.refuse_tracer("p", p)
    order = p if p == math.inf else _checks.real("p", p, 1, allow_low=True)
    dual = math.inf if order == 1 else 1 / (1 - 1 / order)
    return _estimate(key, inputs.T, _log_inverse(delta), scale, _draws(draws), dual=dual)


def signs_of_draw(key: jax.Array, shape: tuple[int, int], draws: int, draw: jax.Array) -> jax.Array:
    """The signs of one of the `draws` of an estimate on a table of shape (rows, points)."""
    size = _chunk_size(shape, draws)
    return _random_signs(key, draw - draw % size, shape[1], size)[:, draw % size]


def _random_signs(key: jax.Array, first: jax.Array, points: int, count: int) -> jax.Array:
    own, shape = jax.random.fold_in(key, first), (points, math.ceil(count / 32))
    return _signs(unfused(lambda: jax.random.bits(own, shape, jnp.uint32)), count)


def _matrix(name: str, value: Numbers, axes: str) -> jax.Array:
    """Validates a matrix in its own dtype, since a float64 copy of a large one is costly."""
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    if array.ndim != 2 or not array.size or not jnp.can_cast(array.dtype, np.float64):
        raise _checks.InputError(
            f"{name} must be numbers of shape {axes}, not {array.dtype} of shape {array.shape}"
        )
    largest = float(jnp.finfo(jnp.result_type(float)).max)
    if not is_traced(array) and not -largest <= float(array.min()) <= float(array.max()) <= largest:
        raise _checks.InputError(f"{name} must be finite in {jnp.result_type(float)}")
    return jnp.asarray(value if isinstance(value, jax.Array) else array, float)


def _draws(draws: int) -> int:
    return _checks.whole("draws", draws, 2, _MAX_DRAWS)


def _log_inverse(delta: Numbers) -> Numbers:
    return -xp.log(checked("delta", delta, CONFIDENCE))


def _chunk_size(shape: tuple[int, ...], total: int) -> int:
    """Draws per chunk, balanced so that the last chunk needs little padding."""
    most = max(1, _CHUNK_ENTRIES // max(shape))
    return math.ceil(total / math.ceil(total / most))


def _signs(words: jax.Array, count: int) -> jax.Array:
    """The first `count` bits of each row of 32-bit words, as ±1."""
    bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return jnp.where(bits, 1.0, -1.0).reshape(len(words), -1)[:, :count]


def _suprema(
    table: jax.Array, signs: Callable[[jax.Array], jax.Array], total: int, dual: float | None
) -> jax.Array:
    """The supremum over the class for each of `total` sign vectors, computed in chunks.

    `signs(indices)` has shape (points, len(indices)). The supremum is the maximum over the table's
    rows if `dual` is None, and otherwise the norm of that order.
    """
    size = _chunk_size(table.shape, total)

    @jax.checkpoint
    def chunk(first: jax.Array) -> jax.Array:
        sums = jnp.matmul(table, signs(first + jnp.arange(size)), precision="highest")
        return sums.max(axis=0) if dual is None else _column_norms(sums, dual)

    suprema = jax.lax.map(chunk, jnp.arange(0, total, size)).ravel()[:total]
    return jnp.where(jnp.isfinite(table).all(), suprema / table.shape[1], jnp.nan)


def _column_norms(matrix: jax.Array, order: float) -> jax.Array:
    """The norm of each column, rescaled to avoid overflow, and with gradient 0 at a zero column."""
    largest = jax.lax.stop_gradient(abs(matrix).max(axis=0, keepdims=True))
    scaled = jnp.where(largest == 0, 1, matrix / jnp.where(largest == 0, 1, largest))
    return largest[0] * jnp.linalg.norm(scaled, order, axis=0)


@jit()
def _enumerate(table: jax.Array) -> jax.Array:
    points = table.shape[1]

    def signs(indices: jax.Array) -> jax.Array:
        return _signs(indices.astype(jnp.uint32)[:, None], points).T

    # Subtracting one row from all keeps the mean, and makes every supremum nonnegative.
    return _suprema(table - table[:1], signs, 2**points, None).mean()


@jit("draws", "dual")
def _estimate(
    key: jax.Array,
    table: jax.Array,
    log_inverse_delta: jax.Array,
    scale: Numbers,
    draws: int,
    dual: float | None,
) -> RademacherEstimate:
    points = table.shape[1]

    def signs(indices: jax.Array) -> jax.Array:
        return _random_signs(key, indices[0], points, len(indices))

    suprema = _suprema(table, signs, draws, dual)
    reach = abs(table).max(axis=0) if dual is None else _column_norms(table, dual)
    slack = _column_norms(reach[:, None], 2)[0] * jnp.sqrt(2 * log_inverse_delta / draws) / points
    value = suprema.mean()
    stderr = _column_norms((suprema - value)[:, None], 2)[0] / math.sqrt(draws * (draws - 1))
    return RademacherEstimate(scale * value, scale * stderr, scale * (value + slack))
