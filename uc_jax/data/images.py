"""A fixed feature map for small images, after Bruna and Mallat's scattering transform."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import jit
from uc_jax._tracing import host_only
from uc_jax.data.formats.arrays import MAX_BYTES
from uc_jax.data.inputs import to_numpy

MIN_SIDE, MAX_SIDE, MAX_CHANNELS = 8, 256, 4
_CELLS, _FEATURES = 7, 7 * 7 * 33
_BATCH_PIXELS = 2**16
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
    return np.array(scattering_on_device(images))


def scattering_on_device(images: Any) -> jax.Array:
    """`scattering_features` as a JAX array. It does not wait for the device.

    Images that are on the device stay there. Batches have one size for each shape of image, so one
    compiled program serves any number of them, and rounds them all alike.
    """
    images = images if isinstance(images, jax.Array) else to_numpy(images)
    if not is_image(images.shape[1:]):
        raise _checks.InputError(
            f"scattering needs nearly square images of {MIN_SIDE} to {MAX_SIDE} pixels a side, "
            f"with at most {MAX_CHANNELS} channels, not shape {images.shape[1:]}"
        )
    images = images.transpose(0, 2, 3, 1) if _has_channels_first(images.shape[1:]) else images
    images = images.reshape(*images.shape[:3], -1)
    shape = len(images), _FEATURES * images.shape[3]
    _checks.at_most("the features' size in bytes", 4 * math.prod(shape), MAX_BYTES)
    features = jnp.zeros(shape, jnp.float32)
    size = max(_BATCH_PIXELS // math.prod(images.shape[1:]), 1)
    for start in range(0, len(images), size):
        rows = np.arange(start, start + size, dtype=np.int32)
        batch = images[rows % len(images)].astype(np.float32)
        features = _with_rows(features, rows, _scatter(batch))
    return features


@jit(donate="features")
def _with_rows(features: jax.Array, rows: Any, values: jax.Array) -> jax.Array:
    return features.at[rows].set(values, mode="drop", indices_are_sorted=True, unique_indices=True)


@jit()
def _scatter(images: Any) -> jax.Array:
    x = jnp.moveaxis(jnp.sign(images) * jnp.sqrt(abs(images)), 3, 1)
    fine = _moduli(x, *_FINE, angles=8, stride=1)
    coarse = _moduli(x, *_COARSE, angles=8, stride=2)
    second = _moduli(fine[:, :, ::2], *_COARSE, angles=4, stride=2)
    groups = [_pooled(x) / 2, _pooled(fine), _pooled(coarse), _pooled(second)]
    return jnp.concatenate(groups, axis=1) / math.sqrt(3.25)


def _moduli(x: jax.Array, width: float, frequency: float, angles: int, stride: int) -> jax.Array:
    """Moduli of the responses to isotropic Morlet wavelets, applied as separable filters."""
    sides = x.shape[-2:]
    blurred = _filtered(x, *(_band(side, width, 0, stride).real for side in sides))
    responses = []
    for angle in np.arange(angles) * np.pi / angles:
        waves = frequency * np.cos(angle), frequency * np.sin(angle)
        bands = [_band(side, width, wave, stride) for side, wave in zip(sides, waves, strict=True)]
        # Subtracting this multiple of the blurred image gives the wavelet zero mean.
        offset = np.complex64(math.prod(band[len(band) // 2].sum() for band in bands))
        wave = _filtered(x.astype(jnp.complex64), *bands)
        responses.append(abs(wave - offset * blurred.astype(jnp.complex64)))
    return jnp.stack(responses, axis=-3)


def _band(side: int, width: float, frequency: float, stride: int) -> np.ndarray:
    """The banded matrix of a strided 1-D convolution with a Gabor filter."""
    offsets = np.arange(side) - np.arange(0, side, stride)[:, None] - (stride - 1) / 2
    envelope = np.exp(-((offsets / width) ** 2) / 2)
    # Flush the tails to zero: arithmetic on subnormal numbers is slow.
    envelope[envelope < 1e-8] = 0
    return envelope / envelope.sum(axis=1).max() * np.exp(1j * frequency * offsets)


def _filtered(x: jax.Array, down: np.ndarray, across: np.ndarray) -> jax.Array:
    matrices = down.astype(x.dtype), across.astype(x.dtype)
    return jnp.einsum("ah,bw,...hw->...ab", *matrices, x, precision="highest")


def _pooled(x: jax.Array) -> jax.Array:
    """Gaussian pooling to 7 × 7 cells, then a signed square root, centring and l2 normalising."""

    def cells(side: int) -> np.ndarray:
        offsets = (np.arange(side) + 0.5) * _CELLS / side - np.arange(_CELLS)[:, None] - 0.5
        weights = np.exp(-2 * offsets**2) * (abs(offsets) < 3)
        return weights / weights.sum(axis=1, keepdims=True)

    means = _filtered(x, *map(cells, x.shape[-2:])).reshape(len(x), -1)
    roots = jnp.sign(means) * jnp.sqrt(abs(means))
    centred = roots - roots.mean(axis=1, keepdims=True)
    return centred / (jnp.linalg.norm(centred, axis=1, keepdims=True) + 1e-6)
