"""The synthetic task of Nagarajan and Kolter (2019): two concentric spheres, one per class.

A key gives the same points, to the bit, on the host and on the device. The host's few lines of
NumPy compile nothing but the normal draws, and `_spheres` repeats their roundings in JAX.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax import _xp as xp
from uc_jax._checks import InputError
from uc_jax._jax import float64, is_outermost, jit, separate_sums, unfused
from uc_jax._tracing import is_traced
from uc_jax.data.dataset import Dataset

Shape = tuple[int, ...]

RADII = (1.0, 1.2)
MAX_INPUT_DIM = 16_384
MAX_ENTRIES = 2**28

# The lengths on one sphere may differ by this share, as after a text file's rounding.
_THICKNESS = 2e-3
# Points are drawn in batches of this size, each with its own key. Stored runs depend on it.
_BATCH = 1024
# Up to this many points, one program serves every dimension too: a draw is a longer one's start.
_FEW_POINTS, _SHARED_COLUMNS = 32 * _BATCH, 128
# On the device, one program draws all samples that fit this shape.
_SHARED_SHAPE = (2**14, _SHARED_COLUMNS)


def check_size(m: int, input_dim: int) -> None:
    _checks.at_most("points × input dimension", m * input_dim, MAX_ENTRIES)


def sample_spheres(
    key: jax.Array, m: int, input_dim: int, *, radii: tuple[float, float] = RADII
) -> Dataset:
    """Samples the two-spheres task.

    The label y is uniform on {0, 1}, and x is uniform on the origin-centred sphere of radius
    `radii[y]`. With the same key, a smaller sample is a prefix of a larger one.

    It jits, vmaps over keys and radii, and differentiates in the radii, with `m` and `input_dim`
    static. A key gives the same points inside a trace as outside. Traced radii that are out of
    range give NaN.

    Args:
        key: a PRNG key.
        m: the number of points.
        input_dim: the dimension of the inputs.
        radii: the radii of class 0 and of class 1.

    Returns:
        A `Dataset` with `x` of shape (m, input_dim) and `y` of shape (m,): NumPy arrays, or
        JAX arrays when it is traced.

    Raises:
        InputError: if a size or a radius is out of range.

    References:
        Nagarajan and Kolter, *Uniform convergence may be unable to explain generalization in deep
        learning*, 2019.

    Examples:
        >>> sample_spheres(jax.random.key(0), 5, 3).x.shape
        (5, 3)
    """
    m = _checks.whole("m", m, 1, MAX_ENTRIES)
    input_dim = _checks.whole("input_dim", input_dim, 1, MAX_INPUT_DIM)
    check_size(m, input_dim)
    lengths = _checked(radii)
    # Under `jit`, what is computed from a concrete key is traced too.
    if not is_outermost() and is_traced([lengths, jax.random.fold_in(key, 0)]):
        return _traced_spheres(key, lengths, (m, input_dim))
    sample = Dataset(np.empty((m, input_dim), np.float32), np.empty(m, np.int32))
    shared = m <= _FEW_POINTS and _draws_are_prefixes()
    columns = max(input_dim + 1, _SHARED_COLUMNS if shared else 0)
    for batch, start in enumerate(range(0, m, _BATCH)):
        x, y = sample.x[start : start + _BATCH], sample.y[start : start + _BATCH]
        # Each point draws one extra normal, whose sign is its label.
        normals = np.asarray(_normals(key, batch, _BATCH * columns))[: x.size + y.size]
        signs, directions = np.hsplit(normals.reshape(len(y), -1), [1])
        y[:] = signs[:, 0] > 0
        np.multiply(directions, (lengths[y] / np.linalg.norm(directions, axis=1))[:, None], out=x)
    return sample


@separate_sums()
def swap_spheres(sample: Dataset, *, radii: tuple[float, float] | None = None) -> Dataset:
    r"""Builds the "bad sample": each point is projected onto the other sphere and relabelled.

    .. math:: (x, y) \mapsto \left(\frac{r_{1-y}}{r_y}\, x,\; 1 - y\right)

    where :math:`r_y` is the radius of class y. The result is correctly labelled and has the same
    distribution as the original sample. So if a network trained on `sample` has a small test
    error and a large error here, uniform convergence cannot explain its generalization.

    It jits, vmaps and differentiates, in the points and in the radii. What would be refused gives
    NaN when it is traced, and radii that are read from traced points may differ in the last bit.

    Args:
        sample: points on two spheres around the origin, with the labels 0 on one and 1 on the
            other, as from `sample_spheres`.
        radii: the radii of class 0 and of class 1. By default they are read from the points,
            which must then hold both classes.

    Returns:
        A `Dataset` of the same shapes.

    Raises:
        InputError: if the points do not lie on two such spheres, or not on those of `radii`.

    References:
        Nagarajan and Kolter, 2019.

    Examples:
        >>> point = Dataset(np.array([[1.0, 0.0]]), np.array([0]))
        >>> swap_spheres(point, radii=(1.0, 2.0))
        Dataset(x=array([[2., 0.]]), y=array([1]))
    """
    traced = is_traced([sample.x, sample.y, radii])
    as_array: Any = jnp.asarray if traced else np.asarray
    x, y = as_array(sample.x), as_array(sample.y)
    message = "the sample must have x of shape (points, features), and labels 0 and 1"
    if x.ndim != 2 or y.shape != x.shape[:1]:
        raise InputError(message)
    with jax.numpy_dtype_promotion("standard"), np.errstate(invalid="ignore"):
        valid = _holds(((y == 0) | (y == 1)).all(), lambda: message)
        y = y if y.dtype.kind in "iu" else y.astype(np.int32)
        lengths, on_spheres = _radii_of(x, y, radii)
        ratios = xp.where(valid & on_spheres, lengths[::-1] / lengths, np.float32(math.nan))
        return _swapped(Dataset(x, y), ratios)


def padded_spheres(
    key: jax.Array, m: int, input_dim: int, radii: tuple[float, float], shape: Shape
) -> Dataset:
    """The points of `sample_spheres` on the device, padded with zeros to inputs of this shape."""
    drawn = _SHARED_SHAPE if all(np.less_equal(shape, _SHARED_SHAPE)) else shape
    with float64():
        points = _spheres(key, np.int32(m), np.int32(input_dim), _checked(radii), drawn)
    return points if drawn == shape else _cut(points, shape)


def swap_padded(points: Dataset, radii: tuple[float, float]) -> Dataset:
    """`swap_spheres` on the device, with no check, so that padding stays zero."""
    lengths = _checked(radii)
    return _swapped_on_device(points, lengths[::-1] / lengths)


def _swapped(points: Dataset, ratios: Any) -> Dataset:
    return Dataset(points.x * ratios[points.y][:, None], 1 - points.y)


_swapped_on_device = jit(brief=True)(_swapped)


def _radii_of(x: Any, y: Any, stated: tuple[float, float] | None) -> tuple[Any, Any]:
    """The stated radii or else the points' own, and whether the points lie on those spheres."""
    if is_traced([x, y, stated]):
        lengths = jnp.linalg.norm(x.astype(float), axis=1)
    else:
        lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=float, casting="unsafe"))
    rounding = float(jnp.finfo(x.dtype).eps) if jnp.issubdtype(x.dtype, jnp.floating) else 0
    radii = None if stated is None else _checked(stated)

    def sphere(label: int) -> tuple[Any, Any, Any]:
        own = y == label
        high = (lengths * own).max(initial=0)
        # The shortfalls are small, so their sum loses nothing in float32.
        shortfalls = (high - lengths) * own
        radius, width = high - shortfalls.sum() / own.sum(), shortfalls.max(initial=0)
        valid = _holds(
            ~own.any() | (width < radius * max(_THICKNESS, 2 * rounding)),
            lambda: (
                f"the points of class {label} have lengths from {high - width:.4g} to {high:.4g}, "
                "so they lie on no sphere: give points from sample_spheres"
            ),
        )
        if radii is not None:
            slack = width + radius * max(_THICKNESS / 10, rounding)
            valid &= _holds(
                ~own.any() | (abs(radii[label] - radius) <= slack),
                lambda: (
                    f"the points of class {label} lie at radius {radius:.6g}, and not at "
                    f"{radii[label]:.6g}: leave out radii"
                ),
            )
        return radius, width, valid

    own, widths, valid = map(xp.stack, zip(sphere(0), sphere(1), strict=True))
    if radii is not None:
        return radii, valid.all()
    lacking = "the sample lacks a class, so one radius is unknown: give radii"
    valid &= _holds(~xp.isnan(own).any(), lambda: lacking) & _holds(
        abs(own[1] - own[0]) > widths.sum() + 1e-6 * own[0],
        lambda: f"both classes lie at radius {own[0]:.4g}: give points on two spheres",
    )
    return own.astype(np.float32), valid.all()


def _holds(condition: Any, message: Callable[[], str]) -> Any:
    """The condition. If it is concrete and false, an `InputError`."""
    if not is_traced(condition) and not condition:
        raise InputError(message())
    return condition


def _checked(radii: Any) -> Any:
    if not hasattr(radii, "__len__") or getattr(radii, "ndim", 1) != 1 or len(radii) != 2:
        raise InputError("radii must be two numbers, one for each class")
    if is_traced(radii):
        both = jnp.stack([jnp.asarray(radius, jnp.float32) for radius in radii])
        return jnp.where((both > 0) & (both < math.inf), both, math.nan)
    # Iterating over a JAX array under `jit` would give tracers.
    return np.array([_checks.real("radii", r, 0) for r in jax.device_get(radii)], np.float32)


def _draws_are_prefixes() -> bool:
    """In JAX's older Threefry, every draw depends on the length."""
    return jax.config.values["jax_threefry_partitionable"]


@jit("count")
def _normals(key: jax.Array, batch: int, count: int) -> jax.Array:
    return jax.random.normal(jax.random.fold_in(key, batch), (count,), jnp.float32)


def _traced_spheres(key: jax.Array, radii: Any, shape: Shape) -> Dataset:
    fixed = jax.lax.stop_gradient(jnp.asarray(radii))
    with jax.enable_x64(jax.default_backend() != "tpu"):
        x, y = _spheres(key, np.int32(shape[0]), np.int32(shape[1]), fixed, shape)
    # This factor is exactly 1, and carries the derivative, which then needs no float64.
    return Dataset(x * (1 + (radii - fixed) / fixed)[y][:, None], y)


@jit("shape")
def _spheres(key: jax.Array, size: Any, input_dim: Any, radii: Any, shape: Shape) -> Dataset:
    """Each operation is rounded as NumPy's float32 is. Only up to 128 columns may hold padding.

    In float32, XLA would fuse products with sums, and a GPU would approximate roots and quotients.
    """
    height = min(_BATCH, shape[0]) if _draws_are_prefixes() else _BATCH
    rows, columns = (jnp.arange(count, dtype="int32") for count in (height, shape[1]))

    def rounded(x: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)

    def add_batch(batch: jax.Array, points: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # A shorter draw would be the start of this one.
        own, count = jax.random.fold_in(key, batch), height * (shape[1] + 1)
        normals = unfused(lambda: jax.random.normal(own, (count,), jnp.float32))
        # Each point draws one extra normal, whose sign is its label.
        starts, is_point = rows * (input_dim + 1), batch * _BATCH + rows < size
        y = ((normals[starts] > 0) & is_point).astype(jnp.int32)
        directions = normals[starts[:, None] + 1 + columns[None]]
        directions = jnp.where(columns[None] < input_dim, directions, 0)
        squares = rounded(jnp.square(directions.astype(float))).astype(jnp.float32)
        lengths = rounded(jnp.sqrt(_pairwise_sum(squares, input_dim).astype(float)))
        scales = jnp.where(is_point, (radii[y].astype(float) / lengths).astype(jnp.float32), 0)
        x = directions * scales[:, None]
        return jax.tree.map(lambda whole, part: whole.at[batch].set(part), points, (x, y))

    batches = -(-shape[0] // _BATCH), height
    empty = jnp.zeros((*batches, shape[1]), jnp.float32), jnp.zeros(batches, jnp.int32)
    points = jax.lax.fori_loop(np.int32(0), -(-size // _BATCH), add_batch, empty)
    return Dataset._make(jax.lax.collapse(whole, 0, 2)[: shape[0]] for whole in points)


def _pairwise_sum(rows: jax.Array, count: Any) -> jax.Array:
    """The sum of each row's first `count` entries, which zeros follow, added in NumPy's order.

    That halves over 128 entries. It adds fewer in 8 running sums, and then the rest one by one.
    """
    if (width := rows.shape[1]) > 128:
        if width % 16 == 0:
            both = _pairwise_sum(rows.reshape(-1, width // 2), width // 2)
            return both[::2] + both[1::2]
        halves = jnp.split(rows, [width // 16 * 8], axis=1)
        return jnp.add(*(_pairwise_sum(half, half.shape[1]) for half in halves))
    blocks = jnp.pad(rows, [(0, 0), (0, 8 - width % 8)]).reshape(len(rows), -1, 8)
    whole = (jnp.where(at < count // 8, blocks[:, at], 0) for at in range(width // 8 + 1))
    sums = functools.reduce(jnp.add, whole)
    while sums.shape[1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    return sum(jnp.unstack(blocks[:, count // 8], axis=1), sums[:, 0])


@jit("shape", brief=True)
def _cut(points: Dataset, shape: Shape) -> Dataset:
    return Dataset(points.x[: shape[0], : shape[1]], points.y[: shape[0]])
