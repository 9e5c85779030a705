"""ATen's convolutions, pools, padding and resizing: the spatial part of `torch_operations`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from uc_jax import _xp as xp
from uc_jax.networks.importing import operations as ops
from uc_jax.networks.importing.operations import Array, Sizes


def _each(sizes: Any, rank: int) -> tuple[int, ...]:
    """One size stands for every spatial axis."""
    return ops.ints(np.broadcast_to(sizes, rank))


def _both_sides(padding: Any, rank: int) -> ops.Padding:
    return [(size, size) for size in _each(padding, rank)]


def _convolution(x: Array, kernel: Array, bias: Array, *settings: Any) -> Array:
    stride, padding, dilation, transposed, extra, groups = settings
    stride, padding, dilation, extra = (
        _each(s, x.ndim - 2) for s in (stride, padding, dilation, extra)
    )
    if not transposed:
        return ops.conv(x, kernel, bias, stride, _both_sides(padding, x.ndim - 2), dilation, groups)
    crop = [(size, size - more) for size, more in zip(padding, extra, strict=True)]
    return ops.conv_transpose(x, kernel, bias, stride, crop, dilation, groups)


def _max_pool(
    rank: int,
    x: Array,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil: bool = False,
) -> Array:
    window, stride, dilation = (_each(s, rank) for s in (window, stride or window, dilation))
    return ops.max_pool(x, window, stride, _both_sides(padding, rank), dilation, ceil)


def _average_pool(
    rank: int,
    x: Array,
    window: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    window, stride = _each(window, rank), _each(stride or window, rank)
    return ops.average_pool(
        x, window, stride, _both_sides(padding, rank), ceil, count_padding, divisor
    )


def _pooling(rank: int) -> dict[str, Callable[..., Any]]:
    return {
        f"max_pool{rank}d": functools.partial(_max_pool, rank),
        f"avg_pool{rank}d": functools.partial(_average_pool, rank),
        f"adaptive_avg_pool{rank}d": lambda x, n: ops.adaptive_pool(
            x, _each(n, rank), average=True
        ),
        f"adaptive_max_pool{rank}d": lambda x, n: [
            ops.adaptive_pool(x, _each(n, rank), average=False)
        ],
    }


def _pad(x: Array, sizes: Sizes, mode: str = "constant", value: Any = None) -> Array:
    padding = list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]
    return ops.pad(
        x, padding, {"replicate": "edge", "circular": "wrap"}.get(mode, mode), value or 0
    )


def _resize(x: Array, sizes: Any, corners: bool | None, scales: Any) -> Array:
    """Interpolates linearly, or takes the nearest entry if `corners` is None."""
    for i, n in enumerate(x.shape[2:]):
        size = sizes[i] if sizes else int(n * scales[i])
        # In float32, as PyTorch has it, since the rounding decides which entry is nearest.
        step, steps = np.float32(n / size if sizes else 1 / scales[i]), np.arange(size, dtype="f")
        if corners is None:
            x = xp.take(x, np.minimum(steps * step, n - 1).astype(int), axis=2 + i)
            continue
        places = np.linspace(0, n - 1, size) if corners else (steps + 0.5) * step - 0.5
        places = places.clip(0, n - 1).astype("f")
        below, above = (xp.take(x, f(places).astype(int), axis=2 + i) for f in (np.floor, np.ceil))
        share = (places % 1).reshape(-1, *[1] * (x.ndim - 3 - i))
        x = below * (1 - share) + above * share
    return x


OPERATIONS: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    **_pooling(1),
    **_pooling(2),
    **_pooling(3),
    "pad": _pad,
    "constant_pad_nd": lambda x, sizes, value=0: _pad(x, sizes, value=value),
    **{f"upsample_{name}.vec": _resize for name in ("linear1d", "bilinear2d", "trilinear3d")},
    **{
        f"upsample_nearest{rank}d.vec": lambda x, sizes, scales: _resize(x, sizes, None, scales)
        for rank in (1, 2, 3)
    },
}
