"""A fixed feature map for small images, after Bruna and Mallat's scattering transform."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import accelerator_bytes, compile_ahead, jit, paced
from uc_jax._tracing import host_only
from uc_jax.data.formats.arrays import MAX_BYTES
from uc_jax.data.inputs import to_numpy

MIN_SIDE, MAX_SIDE, MAX_CHANNELS = 8, 256, 4
_CELLS, _FEATURES = 7, 7 * 7 * 33
# A batch stays in a CPU's cache, and takes a small share of an accelerator's memory.
_BATCH_PIXELS, _BYTES_FOR_A_PIXEL = 2**16, 2**15
# Each wavelet's width in pixels, and its frequency in radians per pixel.
_FINE, _COARSE = (0.8, 2.36), (1.6, 1.18)


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether one example's shape suits `scattering_features`."""
    shape = (*shape[1:], shape[0]) if _has_channels_first(shape) else shape
    sides, channels = shape[:2], shape[2:] or (1,)
    fits = all(MIN_SIDE <= side <= min(MAX_SIDE, 2 * min(sides)) for side in sides)
    return len(shape) in (2, 3) and fits and channels[0] <= MAX_CHANNELS


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    # No side is as short as the most channels, so the two layouts cannot be confused.
    return len(shape) == 3 and shape[0] <= MAX_CHANNELS


@host_only()
def scattering_features(images: np.ndarray) -> np.ndarray:
    """Computes fixed wavelet scattering features of small images.

    The features of a channel are 33 maps, each average-pooled to 7 × 7 cells: the pixels, the
    moduli of Morlet wavelets at 8 angles and 2 scales, and 16 second-order maps. The filters are
    not learned and each image is mapped on its own, so independent examples stay independent.
    The features do not change if an image is multiplied by a positive number.

    Args:
        images: shape (points, height, width), or with up to 4 channels before or after the height
            and the width. Each side has 8 to 256 pixels and is at most twice the other.

    Returns:
        Float32 features of shape (points, 1617 × channels). Each row has an l2 norm of about 1.

    Raises:
        InputError: if the images have another shape, or the features would be too large.

    References:
        After Bruna and Mallat's scattering transform.

    Examples:
        >>> scattering_features(np.zeros((2, 28, 28))).shape
        (2, 1617)
    """
    return np.array(scattering_on_device([images])[0])


def scattering_on_device(sets: Sequence[Any]) -> list[jax.Array]:
    """`scattering_features` of each set of images, as JAX arrays. It does not wait for the device.

    Images that are on the device stay there. Batches have one size for each shape of image, so one
    compiled program serves any number of them, and rounds them all alike.
    """
    sets = [x if isinstance(x, jax.Array) else to_numpy(x) for x in sets]
    batch, shapes = _shapes([x.shape for x in sets])
    features = jax.device_put([np.zeros(x.shape, x.dtype) for x in shapes])

    def scattered(images: Any, start: int) -> jax.Array:
        images = images[(start + np.arange(batch.shape[0])) % len(images)]
        images = images.transpose(0, 2, 3, 1) if _has_channels_first(images.shape[1:]) else images
        return scatter(images.reshape(batch.shape).astype(np.float32))

    for which, images in enumerate(sets):
        starts = range(0, len(images), batch.shape[0])
        for start, values in paced((start, scattered(images, start)) for start in starts):
            features = _with_rows(features, np.array([which, start], np.int32), values)
    return features


def compile_scattering(shapes: Sequence[tuple[int, ...]]) -> list[jax.ShapeDtypeStruct]:
    """Starts to compile `scattering_on_device` for sets of these shapes, and gives its results'."""
    batch, features = _shapes(shapes)
    compile_ahead(_with_rows, features, np.zeros(2, np.int32), compile_ahead(scatter, batch))
    return features


def feature_count(shape: tuple[int, ...]) -> int:
    """The number of scattering features of an image of this shape."""
    return _FEATURES * _channels_last(shape)[2]


def _channels_last(shape: tuple[int, ...]) -> tuple[int, ...]:
    if not is_image(shape):
        raise _checks.InputError(
            f"scattering needs nearly square images of {MIN_SIDE} to {MAX_SIDE} pixels a side, "
            f"with at most {MAX_CHANNELS} channels, not shape {shape}"
        )
    return (*shape[1:], shape[0]) if _has_channels_first(shape) else (*shape, 1)[:3]


def _shapes(shapes: Sequence[tuple[int, ...]]) -> tuple[Any, list[jax.ShapeDtypeStruct]]:
    """Those of a batch of images, and of each set's features."""
    image = _channels_last(shapes[0][1:])
    features = [jax.ShapeDtypeStruct((x[0], feature_count(image)), np.float32) for x in shapes]
    _checks.at_most("the features' size in bytes", 4 * max(x.size for x in features), MAX_BYTES)
    pixels = max(_BATCH_PIXELS, (accelerator_bytes() or 0) // _BYTES_FOR_A_PIXEL)
    count = 2 ** (max(pixels // math.prod(image), 1).bit_length() - 1)
    return jax.ShapeDtypeStruct((count, *image), np.float32), features


@jit(donate="features")
def _with_rows(features: list[jax.Array], place: Any, values: jax.Array) -> list[jax.Array]:
    """`place` is the index of a set, and the first of its rows that get the values."""
    rows = place[1] + jnp.arange(len(values), dtype="int32")
    return [
        x.at[jnp.where(place[0] == index, rows, len(x))].set(values, mode="drop")
        for index, x in enumerate(features)
    ]


@jit()
@jax.default_matmul_precision("highest")
def scatter(images: Any) -> jax.Array:
    """The features of a batch of shape (points, height, width, channels), in its precision."""
    # Maps have the shape (height, ..., width), in which neither filter needs a transpose.
    x = (jnp.sign(images) * jnp.sqrt(abs(images))).transpose(1, 3, 0, 2)
    fine = _moduli(x, *_FINE, angles=8, stride=1)
    coarse = _moduli(x, *_COARSE, angles=8, stride=2)
    second = _moduli(fine[:, ::2], *_COARSE, angles=4, stride=2)
    groups = [_pooled(x) / 2, _pooled(fine), _pooled(coarse), _pooled(second)]
    return jnp.concatenate(groups, axis=1) / math.sqrt(3.25)


def _moduli(x: jax.Array, width: float, frequency: float, angles: int, stride: int) -> jax.Array:
    """Moduli of the responses to isotropic Morlet wavelets, with the angles as a new second axis.

    The filters are separable. Those at θ and π - θ are made of the same four real products. The
    number of `angles` is even.
    """
    sides, turns = (x.shape[0], x.shape[-1]), np.arange(angles // 2 + 1) * np.pi / angles
    down, across = (
        np.array([_band(side, width, frequency * wave, stride) for wave in waves])
        for side, waves in zip(sides, (np.cos(turns), np.sin(turns)), strict=True)
    )
    # At the angle 0 nothing waves across, and at π/2 nothing waves down.
    blurred = _filtered(x, down[-1].real, across[0].real)
    rows = jnp.tensordot(np.stack([down.real, down.imag], 1, dtype=np.float32), x, 1)
    both = np.float32(np.hstack([across.real, across.imag]).mT)
    rows = rows.reshape(len(turns), -1, sides[1]) @ both
    # Past π/2, an angle takes the products of its mirror image, with one wave reversed.
    turn = np.minimum(np.arange(angles), angles - np.arange(angles))
    sign = np.where(turn == np.arange(angles), 1, -1)
    cosines, sines = jnp.split(rows.reshape(len(turns), 2, *blurred.shape[:-1], -1)[turn], 2, -1)
    # Subtracting this multiple of the blurred image gives the wavelet zero mean.
    gains = [bands[turn, bands.shape[1] // 2].sum(axis=1) for bands in (down, across)]
    offset = (gains[0].real + 1j * sign * gains[0].imag) * gains[1]
    sign, *offset = np.array([sign, offset.real, offset.imag], "f4").reshape(3, -1, *[1] * x.ndim)
    real = cosines[:, 0] - sign * sines[:, 1] - offset[0] * blurred[None]
    imaginary = sines[:, 0] + sign * cosines[:, 1] - offset[1] * blurred[None]
    return jnp.sqrt(real**2 + imaginary**2).swapaxes(0, 1)


def _band(side: int, width: float, frequency: float, stride: int) -> np.ndarray:
    """The banded matrix of a strided 1-D convolution with a Gabor filter."""
    offsets = np.arange(side) - np.arange(0, side, stride)[:, None] - (stride - 1) / 2
    envelope = np.exp(-((offsets / width) ** 2) / 2)
    # Flush the tails to zero: arithmetic on subnormal numbers is slow.
    envelope[envelope < 1e-8] = 0
    return envelope / envelope.sum(axis=1).max() * np.exp(1j * frequency * offsets)


def _filtered(x: jax.Array, down: np.ndarray, across: np.ndarray) -> jax.Array:
    return jnp.tensordot(np.float32(down), x, 1) @ np.float32(across.T)


def _pooled(x: jax.Array) -> jax.Array:
    """Gaussian pooling to 7 × 7 cells, then a signed square root, centring and l2 normalising."""

    def cells(side: int) -> np.ndarray:
        offsets = (np.arange(side) + 0.5) * _CELLS / side - np.arange(_CELLS)[:, None] - 0.5
        weights = np.exp(-2 * offsets**2) * (abs(offsets) < 3)
        return weights / weights.sum(axis=1, keepdims=True)

    means = _filtered(x, cells(x.shape[0]), cells(x.shape[-1]))
    means = means.transpose(*range(x.ndim - 2, -1, -1), x.ndim - 1).reshape(x.shape[-2], -1)
    roots = jnp.sign(means) * jnp.sqrt(abs(means))
    centred = roots - roots.mean(axis=1, keepdims=True)
    return centred / (jnp.linalg.norm(centred, axis=1, keepdims=True) + 1e-6)
