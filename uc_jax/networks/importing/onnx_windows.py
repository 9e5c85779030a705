"""ONNX's convolutions, pools and padding: the part of `onnx_operations` that moves windows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from uc_jax import _xp as xp
from uc_jax.networks.importing import operations as ops
from uc_jax.networks.importing.operations import Array, Sizes, Window, ints


def _pairs(pads: Any) -> ops.Padding:
    """ONNX lists every axis's start, and then every axis's end."""
    pads = ints(pads)
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _halved(totals: Sizes, auto_pad: str) -> ops.Padding:
    before = [n // 2 if auto_pad == "SAME_UPPER" else n - n // 2 for n in totals]
    return [(low, n - low) for low, n in zip(before, totals, strict=True)]


def _window(
    x: Array,
    kernel_shape: Sizes,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    auto_pad: str = "",
) -> Window:
    """The settings of a convolution or a pool, from its node's attributes."""
    ones = [1] * len(kernel_shape)
    padding = _pairs(pads or [0, 0] * len(ones))
    window = Window(kernel_shape, strides or ones, padding, dilations or ones)
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.spans, window.stride, strict=True)
    totals = [max((n - 1) // stride * stride + span - n, 0) for n, span, stride in axes]
    return window._replace(padding=_halved(totals, auto_pad))


def _conv(x: Array, w: Array, b: Array = None, *, group: int = 1, **given: Any) -> Array:
    return ops.conv(x, w, b, _window(x, **given | {"kernel_shape": w.shape[2:]}), group)


def _conv_transpose(x: Array, w: Array, b: Array = None, *, group: int = 1, **given: Any) -> Array:
    extra, shape = given.pop("output_padding", None), given.pop("output_shape", None)
    window = _window(x, **given | {"kernel_shape": w.shape[2:]})
    extra, auto_pad = extra or [0] * len(window.size), given.get("auto_pad", "")
    if shape or auto_pad.startswith("SAME"):
        same = np.multiply(x.shape[2:], window.stride)
        full = same - window.stride + window.spans + extra
        surplus = full - (shape[-len(full) :] if shape else same)
        window = window._replace(padding=_halved(ints(surplus.clip(0)), auto_pad))
        # A stated shape that is too large is filled at the end.
        extra = ints(extra - surplus.clip(max=0)) if shape else extra
    return ops.conv_transpose(x, w, b, window, extra, group)


def _max_pool(x: Array, *, ceil_mode: int = 0, storage_order: int = 0, **given: Any) -> Array:
    return ops.max_pool(x, _window(x, **given), bool(ceil_mode))


def _average_pool(
    x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **rest: Any
) -> Array:
    return ops.average_pool(x, _window(x, **rest), bool(ceil_mode), bool(count_include_pad))


def _local_response_norm(
    x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    ones = [1] * (x.ndim - 1)
    pads = [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    means = ops.average_pool(x * x, Window([size, *ones[1:]], ones, pads, ones))
    return x * (bias + alpha * means) ** -beta


def _pad(
    x: Array, pads: Array, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Array:
    axes = range(x.ndim) if axes is None else [axis % x.ndim for axis in ints(axes)]
    padding = dict(zip(axes, _pairs(pads), strict=True))
    value = 0 if value is None else xp.reshape(value, ())
    return ops.pad(x, [padding.get(axis, (0, 0)) for axis in range(x.ndim)], mode, value)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalMaxPool": lambda x: ops.adaptive_pool(x, [1] * (x.ndim - 2), average=False),
    "GlobalAveragePool": lambda x: ops.adaptive_pool(x, [1] * (x.ndim - 2), average=True),
    "LRN": _local_response_norm,
    "Pad": _pad,
}
