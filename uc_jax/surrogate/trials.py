"""The results of a trial, and helpers that the samplers share."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import unfused
from uc_jax.surrogate.gap import reflected_points
from uc_jax.surrogate.noise import as_philox
from uc_jax.surrogate.setting import Setting


class Trials(NamedTuple):
    r"""The measurements that `simulate` takes of the trained classifier in each trial.

    Each field is float32, of shape `(trials,)`. A margin of 0 counts as an error. :math:`\xi_i` is
    the noise of training point :math:`i`, as in `Setting`, and the equation numbers are those of
    the reference. A trial whose weights are not finite has NaN for its errors.

    Attributes:
        cross_term: The other points' contribution to the first training margin,
            :math:`y_1 \xi_1 \cdot \sum_{j \ne 1} y_j \xi_j` (Eq. 1). That is for `one_step`;
            with another learner the same sum describes the sample alone.
        max_cross_term: Largest absolute cross term among the :math:`m` training points.
        test_term: The noise's contribution to the margin of a fresh point (Eq. 2).
        negated_margin: Mean margin on the negated sample, in which each :math:`\xi_i` is replaced
            by :math:`-\xi_i` (Eq. 3). NaN if the noise is not symmetric.
        train_error: Error on the training sample.
        test_error: Error on the distribution, as `true_error` gives it: exact for Gaussian noise.
        negated_error: Error on the negated sample. NaN if the noise is not symmetric.
        reflected_error: Error on the reflected sample, which `reflect` defines. NaN if the noise is
            not Gaussian.

    References:
        Li, Ding, Zhang and Fu, *Rethinking Deep Generalization Mechanisms*, 2026, section 4.
    """

    cross_term: jax.Array
    max_cross_term: jax.Array
    test_term: jax.Array
    negated_margin: jax.Array
    train_error: jax.Array
    test_error: jax.Array
    negated_error: jax.Array
    reflected_error: jax.Array


class Scalars(NamedTuple):
    """The parameters that are passed as traced values, so that changing them does not recompile."""

    k1: jax.Array
    k2_squared: jax.Array
    # k1² - k2², subtracted in float64 to avoid cancellation when the two are close.
    balance: jax.Array
    noise_dim: jax.Array
    # These are counts. `columns` is D as far as an int32 goes, which is past any direct draw.
    m: jax.Array
    columns: jax.Array
    reflected_points: jax.Array

    @classmethod
    def of(cls, setting: Setting, delta: float) -> "Scalars":
        """Puts a setting's parameters, and the j of its reflected sample, on the device."""
        balance = setting.k1**2 - setting.k2_squared
        values = setting.k1, setting.k2_squared, balance, setting.noise_dim
        counts = setting.m, min(setting.noise_dim, 2**30), reflected_points(setting, delta)
        return cls(*jax.device_put([*np.array(values, np.float32), *np.array(counts, np.int32)]))


def householder(values: jax.Array, m: Any, points: Any) -> jax.Array:
    """Applies the reflection Q that maps the all-ones vector to t, for j = `points`.

    t is -sqrt(m/j) on the first j entries, and 0 on the rest. Entries past m are padding.
    """
    index = jnp.arange(len(values), dtype=jnp.int32)
    ratio = jnp.asarray(m, values.dtype) / jnp.asarray(points, values.dtype)
    normal = jnp.where(index < m, jnp.where(index < points, 1 + jnp.sqrt(ratio), 1), 0)
    # Without the barrier, XLA fuses and miscompiles this sum inside a caller's jit: see `_jax`.
    along = jax.lax.optimization_barrier(jnp.sum(normal * values))
    return values - normal * (2 * along / jnp.sum(normal**2))


def trial_key(key: jax.Array, index: jax.Array) -> jax.Array:
    return jax.random.fold_in(as_philox(key), index)


def standard_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Like `jax.random.normal`, but XLA cannot fuse it into each consumer and so recompute it."""
    above_minus_one = np.nextafter(np.float32(-1), np.float32(0))
    uniform = unfused(lambda: jax.random.uniform(key, shape, jnp.float32, above_minus_one, 1))
    return unfused(lambda: math.sqrt(2) * jax.lax.erf_inv(uniform))


def error_rate(margins: jax.Array, m: Any) -> jax.Array:
    """The fraction of the first `m` margins that are at most 0. Any others are padding."""
    errs = (jnp.arange(len(margins), dtype=jnp.int32) < m) & (margins <= 0)
    return jnp.sum(errs, dtype=jnp.int32).astype(jnp.float32) / jnp.float32(m)


def normal_tail(z: jax.Array) -> jax.Array:
    """P(Z > z) for a standard normal Z."""
    return jax.scipy.special.erfc(z / math.sqrt(2)) / 2
