"""ONNX's `Resize`: each axis in turn becomes a weighted sum of its entries."""

import math
from typing import Any

import numpy as np

from uc_jax._checks import InputError
from uc_jax.networks.importing.operations import Array, interpolate, ints


def upsample(x: Array, scales: Any, mode: str = "nearest") -> Array:
    """`Upsample`, and `Resize` before opset 11."""
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "by_scale"}
    return resize(x, None, np.float32(scales), mode=mode.removeprefix("bi"), **options)


def resize(
    x: Array, roi: Any = None, scales: Any = None, sizes: Any = None, **options: Any
) -> Array:
    """Resizes by `scales` or to `sizes`. `options` are the node's attributes."""
    axes = [axis % x.ndim for axis in options.get("axes", range(x.ndim))]
    lengths = np.array([x.shape[axis] for axis in axes], np.float32)
    # In float32, as ONNX Runtime has it, since the rounding decides which entry is nearest.
    if sizes is None or not len(sizes):
        sizes = lengths * scales
    else:
        scales = np.float32(sizes) / lengths
        if (policy := options.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
            sizes = lengths * scales + 0.5
    for axis, scale, size in zip(axes, scales, ints(sizes), strict=True):
        if scale != 1:
            n, mapping = x.shape[axis], options.get("coordinate_transformation_mode", "half_pixel")
            places = _places(n, size, scale, mapping)
            if options.get("mode", "nearest") == "nearest":
                x = interpolate(x, axis, _nearest(places, scale, **options))
            else:
                x = interpolate(x, axis, *_taps(places, n, scale, **options))
    return x


def _places(n: int, size: int, scale: float, mapping: str) -> np.ndarray:
    """Where in an axis of `n` entries each of its `size` new ones lies."""
    steps = np.arange(size, dtype=np.float32)
    centred = (steps + 0.5) / scale - 0.5
    places = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + n / 2 * (1 - size / (scale * n)),
        "pytorch_half_pixel": centred * (size > 1),
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
        "align_corners": steps * (n - 1) / max(size - 1, 1),
        "asymmetric": steps / scale,
    }
    if mapping not in places:
        raise InputError(f"{mapping} is not supported")
    return places[mapping]


def _nearest(
    places: np.ndarray, scale: float, nearest_mode: str = "round_prefer_floor", **_: Any
) -> np.ndarray:
    if nearest_mode.startswith("round"):
        return np.ceil(places - 0.5) if nearest_mode.endswith("floor") else np.floor(places + 0.5)
    is_up = nearest_mode == "ceil" or (nearest_mode == "by_scale" and scale < 1)
    return np.ceil(places) if is_up else np.floor(places)


def _taps(
    places: np.ndarray,
    n: int,
    scale: float,
    mode: str,
    antialias: int = 0,
    exclude_outside: int = 0,
    cubic_coeff_a: float = -0.75,
    **_: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """The indices and the weights of a linear or cubic filter, each of shape (taps, places)."""
    stretch = max(1 / scale, 1) if antialias else 1
    reach = math.ceil(stretch * (2 if mode == "cubic" else 1))
    taps = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
    d, a = abs(taps - places) / stretch, cubic_coeff_a
    if mode == "cubic":
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        shares = np.where(d <= 1, near, far * (d < 2))
    else:
        shares = np.maximum(1 - d, 0)
    if exclude_outside:
        shares = shares * ((taps >= 0) & (taps < n))
    return taps, shares / shares.sum(axis=0)
