"""ONNX's convolutions, pools and padding: the part of `onnx_operations` that moves windows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from uc_jax import _xp as xp
from uc_jax._checks import InputError
from uc_jax.networks.importing import operations as ops
from uc_jax.networks.importing.operations import Array, Sizes, ints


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
) -> tuple[Sizes, ops.Padding, Sizes]:
    """The strides, padding and dilations of a convolution or a pool."""
    ones = [1] * len(kernel_shape)
    strides, dilations = strides or ones, dilations or ones
    if not auto_pad.startswith("SAME"):
        return strides, _pairs(pads or [0, 0] * len(ones)), dilations
    axes = zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
    totals = [max((n - 1) // s * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
    return strides, _halved(totals, auto_pad), dilations


def _conv(x: Array, w: Array, b: Array = None, *, group: int = 1, **window: Any) -> Array:
    return ops.conv(x, w, b, *_window(x, **{"kernel_shape": w.shape[2:]} | window), group)


def _conv_transpose(
    x: Array,
    w: Array,
    b: Array = None,
    *,
    group: int = 1,
    output_padding: Any = None,
    output_shape: Any = None,
    **window: Any,
) -> Array:
    strides, pads, dilations = _window(x, **{"kernel_shape": w.shape[2:]} | window)
    extra = output_padding or [0] * len(pads)
    auto_pad = window.get("auto_pad", "")
    if output_shape or auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], w.shape[2:], strides, dilations, extra, strict=True)
        full, same = np.transpose(
            [((n - 1) * s + (k - 1) * d + 1 + e, n * s) for n, k, s, d, e in axes]
        )
        surplus = full - (output_shape[-len(full) :] if output_shape else same)
        pads = _halved(ints(surplus.clip(0)), auto_pad)
        # A stated shape that is too large is filled at the end.
        extra = ints(extra - surplus.clip(max=0)) if output_shape else extra
    crop = [(low, high - more) for (low, high), more in zip(pads, extra, strict=True)]
    return ops.conv_transpose(x, w, b, strides, crop, dilations, group)


def _max_pool(x: Array, *, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Array:
    return ops.max_pool(x, window["kernel_shape"], *_window(x, **window), bool(ceil_mode))


def _average_pool(
    x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> Array:
    strides, pads, dilations = _window(x, **window)
    if max(dilations) > 1:
        raise InputError("dilations are not supported")
    return ops.average_pool(
        x, window["kernel_shape"], strides, pads, bool(ceil_mode), bool(count_include_pad)
    )


def _local_response_norm(
    x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    rest = x.ndim - 2
    pads = [((size - 1) // 2, size // 2), *[(0, 0)] * rest]
    means = ops.average_pool(x * x, [size, *[1] * rest], [1] * (rest + 1), pads, False, True)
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
