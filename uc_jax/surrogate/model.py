"""The surrogate model as pure functions: a sample, the true error, and two bad samples."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import jit, separate_sums, unfused
from uc_jax._tracing import is_traced
from uc_jax.surrogate.distributions import is_symmetric
from uc_jax.surrogate.gap import reflected_points
from uc_jax.surrogate.learners import as_floats, as_sample
from uc_jax.surrogate.noise import normal_pairs, random_words
from uc_jax.surrogate.setting import Setting, require_single
from uc_jax.surrogate.trials import householder, normal_tail

MAX_TRIAL_ENTRIES = 2**27
MAX_TEST_POINTS = 10**8
# Fresh points are drawn in blocks of about this many entries.
TEST_BLOCK = 2**17
# Each use of a key gets a stream of its own.
_SAMPLE, _FRESH, _TEST = range(3)


def sample(key: jax.Array, setting: Setting) -> tuple[jax.Array, jax.Array]:
    """Draws a training sample.

    For one key, the points are smooth functions of `k1`, `k2_squared` and `decay`, and a larger
    `label_noise` flips more of the same labels.

    Args:
        key: A JAX random key.
        setting: The law. `Setting` defines the symbols.

    Returns:
        The inputs `x`, of shape `(m, K + D)` with the signal first, and the labels that are seen,
        ±1 of shape `(m,)`. Both have JAX's default float type.

    Raises:
        InputError: If `x` would have more than :math:`2^{27}` entries.

    Examples:
        >>> x, y = sample(jax.random.key(0), Setting(m=5, noise_dim=20, label_noise=0.1))
        >>> x.shape, y.shape
        ((5, 30), (5,))
    """
    return _points(key, setting, _SAMPLE, 0, setting.m)


def fresh_point(key: jax.Array, setting: Setting) -> tuple[jax.Array, jax.Array]:
    """A sample of one point, independent of `sample(key, setting)`."""
    return _points(key, setting, _FRESH, setting.m, 1)


@separate_sums()
@jax.default_matmul_precision("highest")
def true_error(
    w: jax.Array, setting: Setting, *, key: jax.Array | None = None, test_points: int = 2**14
) -> jax.Array:
    r"""The probability that a linear classifier errs on a fresh point, whose label may be flipped.

    For Gaussian noise it is exact. With :math:`w = (w_1, w_2)` and :math:`\eta` the label noise,

    .. math::
        \eta + (1 - 2 \eta) \,
        \Phi\Big(-k_1 u \cdot w_1 \Big/ \sqrt{\textstyle\sum_j s_j w_{2j}^2}\Big).

    For other noise the errors are counted on fresh points. That is unbiased, with a standard error
    of at most :math:`1 / (2 \sqrt{\text{test\_points}})`. A count has no useful derivative, so
    `jax.grad` gives that of the count smoothed by a Gaussian kernel, which is an estimate.

    A margin of 0 is an error, so :math:`w = 0` has error 1.

    Args:
        w: Weights, of shape `(K + D,)`.
        setting: The law. `Setting` defines the symbols.
        key: A JAX random key for the fresh points. By default they are the same in every call.
            They are independent of `sample(key, setting)`. Unused for Gaussian noise.
        test_points: The least number of fresh points. Unused for Gaussian noise.

    Returns:
        A scalar in [0, 1], or NaN if a weight is not finite.

    Examples:
        >>> setting = Setting(noise_dim=2, signal_dim=1, label_noise=0.25)
        >>> float(true_error(jnp.array([1.0, 0.0, 0.0]), setting))
        0.25
    """
    require_single(setting)
    test_points = _checks.whole("test_points", test_points, 1, MAX_TEST_POINTS)
    w = _with_shape("w", as_floats(w), (setting.signal_dim + setting.noise_dim,))
    centre, scales = _scales(setting, w.dtype)
    # The error does not depend on w's length, whose square might overflow.
    largest = jax.lax.stop_gradient(jnp.abs(w).max())
    w /= jnp.where(largest > 0, largest, 1)
    signal, spread = centre * w[: setting.signal_dim].sum(), scales * w[setting.signal_dim :]
    is_noisy = (variance := spread @ spread) > 0
    std = jnp.sqrt(jnp.where(is_noisy, variance, 1))
    if setting.is_gaussian:
        below, above = normal_tail(signal / std), normal_tail(-signal / std)
    else:
        below, above = _counted(key, setting, signal / std, spread / std, test_points)
    below = jnp.where(is_noisy, below, (signal <= 0).astype(w.dtype))
    above = jnp.where(is_noisy, above, (signal >= 0).astype(w.dtype))
    flipped = jnp.asarray(setting.label_noise, w.dtype)
    return jnp.where(jnp.isfinite(w).all(), (1 - flipped) * below + flipped * above, jnp.nan)


def negate(x: jax.Array, setting: Setting) -> jax.Array:
    """Negates the noise of each point. With the same labels, the result has the sample's law.

    Args:
        x: Inputs, of shape `(m, K + D)`.
        setting: Their law. `Setting` defines the symbols.

    Returns:
        The negated sample's inputs.

    Raises:
        InputError: If draws of the noise show that it is not symmetric. A difference below about
            0.02 between the distribution functions of z and -z goes unseen.
    """
    x = _with_shape("x", as_floats(x), (*np.shape(x)[:-1], setting.signal_dim + setting.noise_dim))
    if not is_symmetric(setting.noise):
        raise _checks.InputError(
            "negating keeps the sample's law only if the noise is symmetric, and this noise is not"
        )
    return x.at[..., setting.signal_dim :].multiply(-1)


@separate_sums()
def reflect(
    x: jax.Array, y: jax.Array, setting: Setting, *, delta: float = 0.05, points: int | None = None
) -> jax.Array:
    r"""Mixes the points' noise by a reflection. With the same labels, it keeps the sample's law.

    The matrix :math:`A` with rows :math:`y_i \xi_i` becomes :math:`QA`, where the reflection
    :math:`Q` maps the all-ones vector to one with :math:`j` entries :math:`-\sqrt{m / j}` and zeros
    elsewhere. That turns the noise which `one_step` has learnt against the first :math:`j` points.

    Args:
        x: Inputs, of shape `(m, K + D)`.
        y: The labels that are seen, ±1 of shape `(m,)`.
        setting: Their law, with Gaussian noise of any spectrum. `Setting` defines the symbols.
        delta: Failure probability in (0, 0.5), which selects the default `points`.
        points: :math:`j`, from 1 to :math:`m`. By default it is `reflected_points` of the paper's
            law with these sizes and scales. If the scales are traced, a callback to the host finds
            it. It need not be the worst :math:`j` for another law or learner.

    Returns:
        The reflected sample's inputs.

    Raises:
        InputError: If the noise is not Gaussian, since the result would have another law.
    """
    if not setting.is_gaussian:
        raise _checks.InputError(
            "reflecting keeps the sample's law only for Gaussian noise: "
            "use noise=jax.random.normal, or negate"
        )
    x, y = as_sample(x, y)
    _with_shape("x", x, (setting.m, setting.signal_dim + setting.noise_dim))
    j: Any = default_points(setting, delta) if points is None else points
    j = jnp.int32(j if is_traced(j) else _checks.whole("points", j, 1, setting.m))
    mix = jax.vmap(lambda column: y * householder(y * column, setting.m, j), 1, 1)
    return x.at[:, setting.signal_dim :].set(mix(x[:, setting.signal_dim :]))


def default_points(setting: Setting, delta: float) -> Any:
    """The j of the reflected sample. It is a step function of the scales, with derivative 0."""
    require_single(setting)
    sizes, delta = (setting.m, setting.noise_dim), _checks.real("delta", delta, 0, 0.5)

    def on_host(k1: Any, k2_squared: Any) -> np.int32:
        scales = float(np.asarray(k1)), float(np.asarray(k2_squared))
        return np.int32(reflected_points(Setting(*sizes, *scales), delta))

    if not is_traced(scales := (setting.k1, setting.k2_squared)):
        return on_host(*scales)
    result = jax.ShapeDtypeStruct((), jnp.int32)
    return jax.pure_callback(
        on_host, result, *jax.lax.stop_gradient(scales), vmap_method="sequential"
    )


def _with_shape(name: str, values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    if values.shape != shape:
        raise _checks.InputError(
            f"{name} must have shape {shape} in this setting, not {values.shape}"
        )
    return values


def _scales(setting: Setting, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Each entry of k1·u, and the noise's standard deviations."""
    k1, total, decay = (
        jnp.asarray(x, dtype) for x in (setting.k1, setting.k2_squared, setting.decay)
    )
    shape = jnp.exp(-decay / 2 * jnp.log(jnp.arange(1, setting.noise_dim + 1, dtype=dtype)))
    centre = k1 / math.sqrt(setting.signal_dim * setting.m)
    return centre, unfused(lambda: shape * jnp.sqrt(total / jnp.sum(shape**2)))


def _seed(key: jax.Array) -> jax.Array:
    if (words := jax.random.key_data(key)).ndim != 1:
        raise _checks.InputError("this is a batch of keys: map over it with jax.vmap")
    return words[-2:]


def _noise_key(seed: jax.Array, stream: int) -> jax.Array:
    """A key of JAX's default kind, the only one that all of `jax.random` takes."""
    words = jnp.stack(random_words(seed, jnp.uint32(2**32 - 1 - stream)))
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _points(
    key: jax.Array, setting: Setting, stream: int, first: int, count: int
) -> tuple[jax.Array, jax.Array]:
    require_single(setting)
    entries = setting.m * (setting.signal_dim + setting.noise_dim)
    _checks.at_most("the size of a sample, m·(K + D),", entries, MAX_TRIAL_ENTRIES)
    seed, z = _seed(key), None
    if not setting.is_gaussian:
        z = as_floats(setting.noise(_noise_key(seed, stream), (count, setting.noise_dim)))
    # The program must not be cached by the identity of a user's function.
    sizes = Setting(setting.m, setting.noise_dim, signal_dim=setting.signal_dim)
    bare = jax.tree.unflatten(jax.tree.structure(sizes), jax.tree.leaves(setting))
    return _assemble(seed, bare, z, first, count)


@jit("first", "count")
def _assemble(
    seed: jax.Array, setting: Setting, z: jax.Array | None, first: int, count: int
) -> tuple[jax.Array, jax.Array]:
    """Labels, and Gaussian noise if `z` is None, are those that the direct sampler draws."""
    dim, dtype = setting.noise_dim, jnp.result_type(float)
    starts = (first + jnp.arange(count, dtype=jnp.int32)) * (dim + 1)
    if z is None:
        index = starts[:, None] + jnp.arange(0, dim, 2, dtype=jnp.int32)[None]
        pairs = unfused(lambda: jax.lax.complex(*normal_pairs(seed, index)))
        z = jnp.concatenate([pairs.real, pairs.imag[:, : dim // 2]], axis=1)
    sign, chance = unfused(lambda: jnp.stack(random_words(seed, starts + dim)))
    y = jnp.where(sign & 1, 1, -1).astype(dtype)
    is_flipped = chance.astype(dtype) * 2.0**-32 < jnp.asarray(setting.label_noise, dtype)
    centre, scales = _scales(setting, dtype)
    signal = jnp.broadcast_to(centre * y[:, None], (count, setting.signal_dim))
    x = jnp.concatenate([signal, z.astype(dtype) * scales[None]], axis=1)
    return x, jnp.where(is_flipped, -y, y)


def _counted(
    key: jax.Array | None, setting: Setting, signal: jax.Array, direction: jax.Array, points: int
) -> jax.Array:
    """The shares of fresh points whose margin for the true label is ≤ 0, and ≥ 0."""
    root = _noise_key(jnp.zeros(2, jnp.uint32) if key is None else _seed(key), _TEST)
    blocks = -(-points // max(1, TEST_BLOCK // setting.noise_dim))
    shape = -(-points // blocks), setting.noise_dim
    # The noise's part has variance 1. This narrow a kernel has a bias below its standard error.
    bandwidth = 0.5 * points**-0.2

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def shares(block: jax.Array) -> jax.Array:
        z = jnp.asarray(setting.noise(jax.random.fold_in(root, block), shape), direction.dtype)
        # Each draw of the noise serves both true labels.
        from_noise = z @ direction
        margins = signal + jnp.concatenate([from_noise, -from_noise])
        either = jnp.stack([margins, -margins])
        smooth = normal_tail(either / bandwidth)
        errors = (either <= 0).astype(smooth.dtype) + (smooth - jax.lax.stop_gradient(smooth))
        return errors.mean(axis=1)

    return jax.lax.map(shares, jnp.arange(blocks, dtype=jnp.uint32)).mean(axis=0)
