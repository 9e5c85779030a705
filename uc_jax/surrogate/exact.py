"""Samplers with the same distribution as the direct one, at a cost that does not grow with D.

A is the m × D matrix with rows `y_i·noise_i`, and G = A·Aᵀ is its Gram matrix. The noise
contributes G·1 to the m training margins, where 1 is the all-ones vector.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from uc_jax._jax import jit
from uc_jax.surrogate.chi_square import draw_chi_square
from uc_jax.surrogate.setting import Setting, papers_law
from uc_jax.surrogate.trials import (
    Scalars,
    Trials,
    error_rate,
    householder,
    normal_tail,
    standard_normal,
)


class Margins(NamedTuple):
    """The margins of one trained classifier on three samples, and its test error.

    Attributes:
        train: Margins on the training sample, of shape `(m,)`.
        negated: Margins on that sample with its noise negated, of shape `(m,)`.
        reflected: Margins on the reflected sample, which `reflected_points` defines, of shape
            `(m,)`.
        test_error: Error on the distribution, computed exactly given the training sample. A scalar.
    """

    train: jax.Array
    negated: jax.Array
    reflected: jax.Array
    test_error: jax.Array


def sample_margins(key: jax.Array, setting: Setting, *, delta: float = 0.05) -> Margins:
    r"""Draws all the margins of one trial in O(m) time and memory, so m can be in the millions.

    For independent :math:`V \sim \chi^2_D` and :math:`z \sim N(0, I_m)` with mean entry
    :math:`\bar z`, the noise's contributions to the training margins are jointly distributed as

    .. math::
        g_i = \frac{k_2^2}{D} \big(V + \sqrt{m V} (z_i - \bar z)\big).

    The training margins are :math:`k_1^2 + g_i`, and those on the negated sample are
    :math:`k_1^2 - g_i`.

    Args:
        key: A JAX random key.
        setting: Parameters of the model. `Setting` defines the symbols.
        delta: Failure probability in (0, 0.5), which selects the reflected sample. See
            `reflected_points`.

    Returns:
        The trial's `Margins`, in float32.

    Raises:
        InputError: If the setting's law is not the paper's.

    Examples:
        >>> setting = Setting(m=10**6, noise_dim=10**9, k1=5, k2_squared=9)
        >>> print(f"{(sample_margins(jax.random.key(0), setting).reflected <= 0).mean():.2f}")
        0.12
    """
    return _draw_margins(key, Scalars.of(papers_law(setting, "sample_margins"), delta), setting.m)


def exact_trial(key: jax.Array, scalars: Scalars, m: int, rank: int) -> Trials:
    """Runs one trial from the Bartlett decomposition of the Gram matrix, G = (k2²/D)·T·Tᵀ.

    T is m × `rank` and lower triangular, where `rank` = min(m, D). Drawing G·1 alone would not do,
    because the cross terms need G's diagonal.
    """
    diagonal_key, normal_key = jax.random.split(key)
    index = jnp.arange(rank, dtype=jnp.float32)
    squares, excess = draw_chi_square(diagonal_key, scalars.noise_dim - index)
    diagonal = jnp.sqrt(squares)
    normals = standard_normal(normal_key, (m, rank))
    # The triangle leaves entry (0, 0) unused, so it can serve the fresh point.
    below, fresh = jnp.tril(normals, -1), normals[0, 0]

    # The diagonal is of order √D and the rest of order 1, so sum them separately in float32.
    column_rest = below.sum(axis=0)
    column_sums = diagonal + column_rest
    cross = jnp.pad(diagonal * column_rest, (0, m - rank))
    cross += (below * (column_sums[None] - below)).sum(axis=1)
    own_excess = jnp.pad(excess - index, (0, m - rank), constant_values=-scalars.noise_dim)
    own_excess += (below**2).sum(axis=1)

    unit = scalars.k2_squared / scalars.noise_dim
    v = (column_sums**2).sum() / m
    margins = _margins(scalars, unit * (own_excess + cross), v)
    return Trials(
        cross_term=unit * cross[0],
        max_cross_term=unit * jnp.abs(cross).max(),
        test_term=unit * jnp.sqrt(m * v) * fresh,
        negated_margin=scalars.balance - unit * (own_excess + cross).mean(),
        train_error=error_rate(margins.train, m),
        test_error=margins.test_error,
        negated_error=error_rate(margins.negated, m),
        reflected_error=error_rate(margins.reflected, m),
    )


@jit("m")
def _draw_margins(key: jax.Array, scalars: Scalars, m: int) -> Margins:
    length_key, normal_key = jax.random.split(key)
    v, excess = draw_chi_square(length_key, scalars.noise_dim)
    z = standard_normal(normal_key, (m,))
    unit = scalars.k2_squared / scalars.noise_dim
    return _margins(scalars, unit * (excess + jnp.sqrt(m * v) * (z - z.mean())), v)


def _margins(scalars: Scalars, deviation: jax.Array, v: jax.Array) -> Margins:
    """The margins when G·1 = k2² + `deviation`, and ‖w2‖² = m·k2²·v/D."""
    signal, from_noise = scalars.k1**2, scalars.k2_squared + deviation
    fresh_std = scalars.k2_squared / scalars.noise_dim * jnp.sqrt(len(deviation) * v)
    return Margins(
        train=signal + from_noise,
        negated=scalars.balance - deviation,
        reflected=signal + householder(from_noise, scalars.m, scalars.reflected_points),
        test_error=normal_tail(signal / fresh_std),
    )
