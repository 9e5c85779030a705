"""The synthetic task of Nagarajan and Kolter (2019): two concentric spheres, one per class."""

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax.data.dataset import Dataset

RADII = (1.0, 1.2)
MAX_INPUT_DIM = 16_384
MAX_ENTRIES = 2**28

# The lengths on one sphere may differ by this share, as after a text file's rounding.
_THICKNESS = 2e-3
# Points are drawn in batches of one size, so that one compiled program serves every m.
_BATCH = 1024
# Up to this many points, one program serves every dimension too: a draw is a longer one's start.
_FEW_POINTS, _SHARED_COLUMNS = 32 * _BATCH, 128


def check_size(m: int, input_dim: int) -> None:
    _checks.at_most("points × input dimension", m * input_dim, MAX_ENTRIES)


def sample_spheres(
    key: jax.Array, m: int, input_dim: int, *, radii: tuple[float, float] = RADII
) -> Dataset:
    """Samples the two-spheres task.

    The label y is uniform on {0, 1}, and x is uniform on the origin-centred sphere of radius
    `radii[y]`. With the same key, a smaller sample is a prefix of a larger one.

    Args:
        key: a PRNG key.
        m: the number of points.
        input_dim: the dimension of the inputs.
        radii: the radii of class 0 and of class 1.

    Returns:
        A `Dataset` with `x` of shape (m, input_dim) and `y` of shape (m,).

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
    sample = Dataset(np.empty((m, input_dim), np.float32), np.empty(m, np.int32))
    # In JAX's older Threefry, every draw depends on the length.
    shared = m <= _FEW_POINTS and jax.config.values["jax_threefry_partitionable"]
    columns = max(input_dim + 1, _SHARED_COLUMNS if shared else 0)
    for batch, start in enumerate(range(0, m, _BATCH)):
        x, y = sample.x[start : start + _BATCH], sample.y[start : start + _BATCH]
        # Each point draws one extra normal, whose sign is its label.
        normals = np.asarray(_normals(key, batch, _BATCH * columns))[: x.size + y.size]
        signs, directions = np.hsplit(normals.reshape(len(y), -1), [1])
        y[:] = signs[:, 0] > 0
        np.multiply(directions, (lengths[y] / np.linalg.norm(directions, axis=1))[:, None], out=x)
    return sample


def swap_spheres(sample: Dataset, *, radii: tuple[float, float] | None = None) -> Dataset:
    r"""Builds the "bad sample": each point is projected onto the other sphere and relabelled.

    .. math:: (x, y) \mapsto \left(\frac{r_{1-y}}{r_y}\, x,\; 1 - y\right)

    where :math:`r_y` is the radius of class y. The result is correctly labelled and has the same
    distribution as the original sample. So if a network trained on `sample` has a small test
    error and a large error here, uniform convergence cannot explain its generalization.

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
    x, y = np.asarray(sample.x), np.asarray(sample.y)
    if x.ndim != 2 or y.shape != x.shape[:1] or not np.isin(y, (0, 1)).all():
        raise InputError("the sample must have x of shape (points, features), and labels 0 and 1")
    y = y if y.dtype.kind in "iu" else y.astype(np.int32)
    lengths, other = _radii_of(x, y, radii), 1 - y
    return Dataset(x * (lengths[other] / lengths[y])[:, None], other)


def _radii_of(x: np.ndarray, y: np.ndarray, stated: tuple[float, float] | None) -> np.ndarray:
    """The radius of each class: the stated one if the points agree with it, or else their own."""
    lengths = np.sqrt(np.einsum("ij,ij->i", x, x, dtype=float, casting="unsafe"))
    rounding = float(jnp.finfo(x.dtype).eps) if jnp.issubdtype(x.dtype, jnp.floating) else 0
    radii, spread = np.full(2, np.nan) if stated is None else _checked(stated), 0.0
    for label in np.unique(y):
        own = lengths[y == label]
        radius, width = own.mean(), np.ptp(own)
        if not width < radius * max(_THICKNESS, 2 * rounding):
            raise InputError(
                f"the points of class {label} have lengths from {own.min():.4g} to "
                f"{own.max():.4g}, so they lie on no sphere: give points from sample_spheres"
            )
        if stated is None:
            radii[label], spread = radius, spread + width
        elif abs(radii[label] - radius) > width + radius * max(_THICKNESS / 10, rounding):
            raise InputError(
                f"the points of class {label} lie at radius {radius:.6g}, and not at "
                f"{radii[label]:.6g}: leave out radii"
            )
    if np.isnan(radii).any():
        raise InputError("the sample lacks a class, so one radius is unknown: give radii")
    if stated is None and abs(radii[1] - radii[0]) <= spread + 1e-6 * radii[0]:
        raise InputError(f"both classes lie at radius {radii[0]:.4g}: give points on two spheres")
    return radii.astype(np.float32)


def _checked(radii: tuple[float, float]) -> np.ndarray:
    inner, outer = radii
    return np.array([_checks.real("radii", radius, 0) for radius in (inner, outer)], np.float32)


@jit("count")
def _normals(key: jax.Array, batch: int, count: int) -> jax.Array:
    return jax.random.normal(jax.random.fold_in(key, batch), (count,), jnp.float32)
