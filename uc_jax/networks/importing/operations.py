"""The JAX operations that both importers share. Images are (batch, channels, *space)."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from uc_jax import _xp as xp
from uc_jax._checks import InputError

Array = Any  # A JAX array, or a NumPy array if it is a constant.
Sizes = Sequence[int]
Padding = Sequence[tuple[int, int]]


class Window(NamedTuple):
    """The settings of a convolution or a pool, with an entry for each of the last axes."""

    size: Sizes
    stride: Sizes
    padding: Padding
    dilation: Sizes

    @property
    def spans(self) -> Sizes:
        return [step * (n - 1) + 1 for step, n in zip(self.dilation, self.size, strict=True)]


def identity(x: Array, *_: Any, **__: Any) -> Array:
    return x


def cast(x: Array, dtype: Any) -> Array:
    if not isinstance(x, jax.Array):
        return np.asarray(x).astype(dtype, copy=False)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return x if x.dtype == dtype else x.astype(dtype)


def ints(sizes: Any) -> tuple[int, ...]:
    return tuple(int(size) for size in np.ravel(sizes))


def affine(x: Array, weight: Array = None, bias: Array = None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def by_channel(vector: Array, x: Array) -> Array:
    """Shapes a value for each channel, or None, to broadcast against `x`."""
    return None if vector is None else vector.reshape(1, -1, *[1] * (x.ndim - 2))


def sliced(x: Array, axis: int, start: Any = None, stop: Any = None, step: int = 1) -> Array:
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, stop, step),)]


def select(x: Array, axis: int, index: int) -> Array:
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def indexed(x: Array, indices: Sequence[Array]) -> Array:
    """Indexes the first axes by arrays. None leaves an axis whole."""
    if any(isinstance(index, jax.Array) for index in indices):
        x = jnp.asarray(x)
    return x[tuple(slice(None) if index is None else index for index in indices)]


def gather(x: Array, axis: int, index: Array) -> Array:
    # The other axes are cropped to the index's, where NumPy would broadcast.
    crop = tuple(slice(None if i == axis % x.ndim else n) for i, n in enumerate(index.shape))
    return xp.take_along_axis(x[crop], index, axis=axis)


def split(x: Array, sizes: Sizes, axis: int = 0) -> list[Array]:
    return [sliced(x, axis, end - n, end) for n, end in zip(sizes, np.cumsum(sizes), strict=True)]


def pad(x: Array, padding: Padding, mode: str = "constant", value: Any = 0) -> Array:
    """Pads the last axes. A negative amount crops."""
    padding = [(0, 0)] * (x.ndim - len(padding)) + list(padding)
    crop = tuple(slice(max(-low, 0), high if high < 0 else None) for low, high in padding)
    if mode == "constant":
        # What is cropped at one end may reach into the padding of the other.
        return xp.pad(x, np.maximum(padding, 0), constant_values=value)[crop]
    return xp.pad(x[crop], np.maximum(padding, 0), mode=mode)


def softmax(x: Array, axis: int = -1) -> Array:
    return jax.nn.softmax(_rounded(x), axis)


def log_softmax(x: Array, axis: int = -1) -> Array:
    return jax.nn.log_softmax(_rounded(x), axis)


def _rounded(x: Array) -> Array:
    """Stops XLA from fusing `x - max(x)` with a product, where it is not 0 at the maximum."""
    return jnp.minimum(x, jnp.finfo(jnp.result_type(x)).max)


def mean(x: Array, axis: Sizes | None = None, keepdims: bool = False) -> Array:
    count = x.size if axis is None else math.prod(x.shape[each] for each in axis)
    return xp.sum(x, axis=axis, keepdims=keepdims) * (1 / count)


def reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    """`reduce` over some axes, or over all if none is given."""

    def call(x: Array, dim: Any = None, keepdim: Any = False) -> Array:
        return reduce(x, axis=None if dim is None else ints(dim) or None, keepdims=bool(keepdim))

    return call


def linear(x: Array, weight: Array, bias: Array = None) -> Array:
    """`weight` is (out, in)."""
    return affine(
        lax.dot_general(x, weight, (([x.ndim - 1], [weight.ndim - 1]), ([], []))), None, bias
    )


def conv(x: Array, kernel: Array, bias: Array, window: Window, groups: int) -> Array:
    """`kernel` is (out, in / groups, *window)."""
    _, stride, padding, dilation = window
    y = lax.conv_general_dilated(x, kernel, stride, padding, None, dilation, None, groups)
    return affine(y, None, by_channel(bias, y))


def conv_transpose(
    x: Array, kernel: Array, bias: Array, window: Window, extra: Sizes, groups: int
) -> Array:
    """`kernel` is (in, out / groups, *window). Padding crops the output, and `extra` pads it."""
    (inputs, outputs), (size, stride, crop, dilation) = kernel.shape[:2], window
    kernel = kernel.reshape(groups, inputs // groups, outputs, *size).swapaxes(1, 2)
    kernel = jnp.flip(kernel.reshape(-1, inputs // groups, *size), range(2, x.ndim))
    axes = zip(window.spans, crop, extra, strict=True)
    padding = [(span - 1 - low, span - 1 - high + more) for span, (low, high), more in axes]
    y = lax.conv_general_dilated(
        x, kernel, [1] * len(size), padding, stride, dilation, None, groups
    )
    return affine(y, None, by_channel(bias, y))


def max_pool(x: Array, window: Window, ceil: bool = False) -> Array:
    window = _rounded_up(x, window) if ceil else window
    if max(window.dilation) == 1:
        return _reduce_window(x, -np.inf, lax.max, window)
    # JAX cannot differentiate a dilated window.
    x = pad(x, window.padding, value=-np.inf)
    for axis, span in enumerate(window.spans, -len(window.size)):
        starts, room = range(0, span, window.dilation[axis]), x.shape[axis] - span + 1
        parts = [sliced(x, axis, i, i + room, window.stride[axis]) for i in starts]
        x = functools.reduce(jnp.maximum, parts)
    return x


def average_pool(
    x: Array, window: Window, ceil: bool = False, count_padding: bool = True, divisor: Any = None
) -> Array:
    if max(window.dilation) > 1:
        raise InputError("dilations are not supported")
    sums = _reduce_window(x, 0.0, lax.add, _rounded_up(x, window) if ceil else window)
    counts = np.ones(())
    for axis, (low, high) in enumerate(window.padding, -len(window.size)):
        starts = np.arange(sums.shape[axis]) * window.stride[axis] - low
        limits = (-low, x.shape[axis] + high) if count_padding else (0, x.shape[axis])
        inside = np.clip(starts + window.size[axis], *limits) - np.clip(starts, *limits)
        counts = np.multiply.outer(counts, inside)
    if divisor or counts.min() == counts.max():
        return sums * (1 / (divisor or float(counts.max())))
    return sums * (1 / counts).astype(sums.dtype)


def adaptive_pool(x: Array, sizes: Sizes, *, average: bool) -> Array:
    """Pools the last axes to these sizes."""
    axes, reduce = tuple(range(x.ndim - len(sizes), x.ndim)), mean if average else xp.max
    if max(sizes) == 1:
        return reduce(x, axis=axes, keepdims=True)
    steps, left = np.divmod(x.shape[-len(sizes) :], sizes)
    if not left.any():
        window = Window(ints(steps), ints(steps), [(0, 0)] * len(sizes), [1] * len(sizes))
        return average_pool(x, window) if average else max_pool(x, window)
    for axis, size in zip(axes, sizes, strict=True):
        n = x.shape[axis]
        parts = [sliced(x, axis, i * n // size, -(-(i + 1) * n // size)) for i in range(size)]
        x = jnp.concatenate([reduce(part, axis=(axis,), keepdims=True) for part in parts], axis)
    return x


def interpolate(x: Array, axis: int, taps: np.ndarray, shares: np.ndarray | None = None) -> Array:
    """An axis's entries at `taps` or, with `shares`, the weighted sum for each column of both."""
    taps = taps.clip(0, x.shape[axis] - 1).astype(int)
    if shares is None:
        return xp.take(x, taps, axis=axis)
    shares = shares.astype(np.float32).reshape(*shares.shape, *[1] * (x.ndim - 1 - axis))
    parts = (xp.take(x, i, axis=axis) * share for i, share in zip(taps, shares, strict=True))
    return sum(parts, next(parts))


def batch_norm(x: Array, weight: Array, bias: Array, mean: Array, var: Array, eps: float) -> Array:
    scale = affine(lax.rsqrt(var + eps), weight)
    return affine(x - by_channel(mean, x), by_channel(scale, x), by_channel(bias, x))


def layer_norm(x: Array, axes: int, weight: Array, bias: Array, eps: float) -> Array:
    """Normalises over the last `axes` axes."""
    centred = x - mean(x, tuple(range(-axes, 0)), keepdims=True)
    return affine(rms_norm(centred, axes, weight, eps), None, bias)


def rms_norm(x: Array, axes: int, weight: Array, eps: float) -> Array:
    square = mean(jnp.square(x), tuple(range(-axes, 0)), keepdims=True)
    return affine(x * lax.rsqrt(square + eps), weight)


def group_norm(x: Array, groups: int, weight: Array, bias: Array, eps: float) -> Array:
    y = layer_norm(x.reshape(len(x), groups, -1), 1, None, None, eps).reshape(x.shape)
    return affine(y, by_channel(weight, x), by_channel(bias, x))


def attention(
    query: Array, key: Array, value: Array, mask: Array, causal: bool, scale: float | None
) -> Array:
    """Inputs are (..., heads, tokens, features). A mask is True where allowed, or is added."""
    if query.ndim > 3 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = jnp.einsum("...qd,...kd->...qk", query, key)
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    lowest = np.finfo(np.float32).min
    if causal:
        scores = jnp.where(np.tri(scores.shape[-2], scores.shape[-1]) > 0, scores, lowest)
    if mask is None:
        return jnp.matmul(softmax(scores), value)
    if mask.dtype == bool:
        scores = jnp.where(mask, scores, lowest)
    else:
        scores, mask = scores + xp.maximum(mask, lowest), mask > -np.inf
    # A query that may see no key gives zeros.
    return jnp.matmul(softmax(scores), value) * xp.any(mask, axis=-1, keepdims=True)


def _rounded_up(x: Array, window: Window) -> Window:
    """Adds the padding that a last, partial window needs, unless it would start past the data."""
    padding = []
    for axis, (low, high) in enumerate(window.padding, -len(window.size)):
        end, span, step = x.shape[axis] + low, window.spans[axis], window.stride[axis]
        last = -(-(end + high - span) // step) * step
        padding.append((low, high if last >= end else last + span - end))
    return window._replace(padding=padding)


def _reduce_window(x: Array, initial: float, reduce: Callable[..., Array], window: Window) -> Array:
    rest = x.ndim - len(window.size)
    size, stride = (*[1] * rest, *window.size), (*[1] * rest, *window.stride)
    return lax.reduce_window(x, initial, reduce, size, stride, [*[(0, 0)] * rest, *window.padding])
