"""The operator norm of a convolution with zero padding, from above.

Along one axis, a convolution is part of a circular one, whose blocks a Fourier transform separates.
A stride becomes as many input channels. That is cheap, and close unless the axis is short beside
the kernel. A short axis is kept whole instead, and with both kept whole the matrix is the Jacobian.
A block's Gram matrix is a trigonometric polynomial in the frequency, so a few of them give all.
"""

import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from uc_jax import _checks
from uc_jax._tracing import host_only
from uc_jax.graph.conv import Axis, Conv
from uc_jax.theory._arrays import FINITE, checked

_CLOSE_ENOUGH = 1.5
# In multiplications. A Jacobian that is this cheap is always taken.
_CHEAP = 2**32
_MAX_BLOCK_ENTRIES, _KEPT_ENTRIES = 2**27, 2**24
_MAX_SIDE = 4096
# Frequencies for each tap: between them the norm is at most 0.5% larger.
_SAMPLES = 16
_THREADS = 8
_ROUND_UP = 1 + 1e-10


class _Whole:
    """An axis that is kept whole, as one block of the Jacobian.

    Attributes:
        shape: the number of blocks, and each one's inputs and outputs.
        factor: the largest block's norm times this is an upper bound.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis, self.shape, self.factor = axis, (1, axis.size, axis.outputs), 1.0

    def blocks(self, count: int) -> np.ndarray:
        """Each tap's weight in so many blocks, of shape (count, taps, inputs, outputs)."""
        return (self._axis.reads().T[:, None] == np.arange(self._axis.size)[:, None])[None]

    def interpolation(self) -> np.ndarray:
        """Gives the Gram matrix of each of the axis's blocks from those of fewer `blocks`."""
        return np.eye(1)


class _Frequencies(_Whole):
    """An axis as a block for each frequency, whose inputs and outputs are the strides' phases."""

    def __init__(self, axis: Axis) -> None:
        stride, upsampling = axis.stride, axis.upsampling
        offsets = np.arange(axis.taps)[:, None, None] * axis.dilation
        lag = offsets - axis.before % math.gcd(stride, upsampling)
        lag = lag + np.arange(upsampling) * stride - np.arange(stride)[:, None] * upsampling
        delays, rest = np.divmod(lag, stride * upsampling)
        # An input phase that no tap reads is left out.
        used = (rest == 0).any(axis=(0, 2)) | (np.arange(stride) == 0)
        self._delays, self._reads = delays[:, used], rest[:, used] == 0
        self._degree = degree = int(np.ptp(delays[rest == 0])) if self._reads.any() else 0
        count, self.factor = -(-(axis.outputs + upsampling - 1) // upsampling) + degree, 1.0
        if count > _SAMPLES * degree:
            # A trigonometric polynomial falls from its peak no faster than a cosine (M. Riesz).
            count = max(1, _SAMPLES * degree)
            self.factor = 1 / math.cos(math.pi * degree / (2 * count))
        self.shape = count, int(used.sum()), upsampling

    def blocks(self, count: int) -> np.ndarray:
        turns = np.arange(count)[:, None, None, None] * self._delays / count
        return np.exp(2j * np.pi * turns) * self._reads

    def interpolation(self) -> np.ndarray:
        count, lags = self.shape[0], np.arange(-self._degree, self._degree + 1)
        if count <= len(lags):
            return np.eye(count)
        waves = [np.exp(2j * np.pi * np.outer(np.arange(x) / x, lags)) for x in (count, len(lags))]
        return (waves[0] @ waves[1].conj().T).real / len(lags)


@host_only("a term, such as bounds.covering_term")
def conv_operator_norm(
    kernel: ArrayLike,
    input_shape: Sequence[int],
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[Any] = "SAME",
) -> float:
    """Bounds the spectral norm of a 2-D convolution's Jacobian from above, within a factor 1.5.

    It is exact for small layers. It runs on the host in float64, and cannot be traced. The factor
    1.5 may be passed only where an image is hardly larger than the kernel, and has so many channels
    that its Jacobian exceeds 2²⁷ entries.

    Args:
        kernel: (height, width, in, out), as Flax stores it.
        input_shape: the image's (height, width).
        strides: one stride, or one for each axis.
        padding: SAME, VALID, a number, or a number or a (before, after) pair for each axis.

    Returns:
        The bound.

    Examples:
        >>> print(f"{conv_operator_norm(np.ones((3, 3, 1, 1)), (28, 28), padding=1):.2f}")
        8.93
    """
    weights = checked("kernel", kernel, FINITE)
    if weights.ndim != 4 or not weights.size:
        raise _checks.InputError(
            f"kernel must have shape (height, width, in, out), not {weights.shape}"
        )
    size, steps = _pair("input_shape", input_shape, 1), _pair("strides", strides, 1)
    pads = _padding(padding, size, weights.shape[:2], steps)
    each = zip(size, weights.shape[:2], steps, *zip(*pads, strict=True), strict=True)
    axes = tuple(Axis(*map(int, numbers)) for numbers in each)
    for axis in axes:
        if axis.outputs < 1:
            raise _checks.InputError(
                f"a kernel of {axis.taps} does not fit a padded input of {axis.size}"
            )
    return layer_operator_norm(Conv(kernel=weights, bias=np.zeros(1), axes=axes))


def layer_operator_norm(layer: Conv) -> float:
    """The same bound for any convolution: of any rank, dilated, grouped or transposed."""
    if not (scale := abs(layer.kernel).max()):
        return 0.0
    kernel = layer.by_group() / scale
    choices = list(itertools.product(*((_Whole(x), _Frequencies(x)) for x in layer.axes)))
    if _cost(kernel, choices[0]) <= _CHEAP:
        return scale * _upper(kernel, choices[0])
    cheapest, *others = sorted(choices, key=lambda axes: _cost(kernel, axes))
    upper = _upper(kernel, cheapest)
    rough = dataclasses.replace(layer, kernel=np.asarray(layer.kernel / scale, np.float32))
    lower = _lower(rough, upper / _CLOSE_ENOUGH)
    for axes in others:
        if upper > _CLOSE_ENOUGH * lower and _cost(kernel, axes) < math.inf:
            upper = min(upper, _upper(kernel, axes))
    return scale * upper


def spectral_norm(matrices: np.ndarray) -> float:
    """The largest spectral norm of a matrix or a stack of them.

    It uses the smaller Gram matrix: as accurate as an SVD for the largest value, and faster.
    """
    return math.sqrt(_largest_eigenvalue(_gram(matrices), 0.0))


def _gram(matrices: np.ndarray) -> np.ndarray:
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mT
    if not np.iscomplexobj(wide):
        return wide @ wide.mT
    # NumPy knows a real Gram matrix, and takes half the time over it.
    parts = np.concatenate([wide.real, wide.imag], axis=-1)
    real, imaginary = np.split(parts, 2, axis=-1)
    gram, cross = (parts @ parts.mT).astype(complex), imaginary @ real.mT
    np.subtract(cross, cross.mT, out=gram.imag)
    return gram


def _largest_eigenvalue(grams: np.ndarray, at_least: float) -> float:
    """That of a stack of Hermitian matrices, or `at_least` if that is larger."""
    if at_least:
        room = np.negative(grams)
        np.einsum("...ii->...i", room)[...] += at_least
        # A Cholesky factor shows that no eigenvalue is larger, in a fraction of the time.
        with contextlib.suppress(np.linalg.LinAlgError):
            # LAPACK goes by columns.
            np.linalg.cholesky(room.mT)
            return at_least
    return max(np.linalg.eigvalsh(grams).max(), at_least)


def _pair(name: str, value: Any, low: int) -> list[int]:
    values = list(value) if np.iterable(value) else [value] * 2
    if len(values) != 2:
        raise _checks.InputError(f"{name} must be a pair, not {value!r}")
    return [_checks.whole(name, each, low, _MAX_SIDE) for each in values]


def _padding(
    padding: Any, size: Sequence[int], taps: Sequence[int], strides: Sequence[int]
) -> Sequence[Sequence[int]]:
    if isinstance(padding, str):
        name = _checks.one_of("padding", padding.upper(), ("SAME", "SAME_LOWER", "VALID"))
        return jax.lax.padtype_to_pads(size, taps, strides, name)
    sides = list(padding) if np.iterable(padding) else [padding] * 2
    if len(sides) != 2:
        raise _checks.InputError(f"padding must have an entry for each axis, not {padding!r}")
    return [_pair("padding", side, 0) for side in sides]


def _cost(kernel: np.ndarray, axes: Sequence[_Whole]) -> float:
    """The multiplications that `_upper` takes. `kernel` has the shape (*taps, groups, in, out)."""
    count, *sides = np.prod([axis.shape for axis in axes], axis=0, dtype=float)
    groups, (short, long) = kernel.shape[-3], sorted(np.multiply(sides, kernel.shape[-2:]))
    fits = groups * short * long <= _MAX_BLOCK_ENTRIES
    return groups * count * short**2 * (long + 3 * short) if fits else math.inf


def _upper(kernel: np.ndarray, axes: Sequence[_Whole]) -> float:
    """The upper bound from the largest norm among all blocks, rounded up."""
    weights, found = [axis.interpolation() for axis in axes], [0.0]
    counts, few = zip(*(x.shape for x in weights), strict=True)
    short = min(np.prod([axis.shape[1:] for axis in axes], axis=0) * kernel.shape[-2:])
    shape = *few, kernel.shape[-3], short, short
    if interpolates := 2 * math.prod(few) < math.prod(counts) and math.prod(shape) <= _KEPT_ENTRIES:
        counts = few
    first, *others = (axis.blocks(count) for axis, count in zip(axes, counts, strict=True))
    kernel = kernel.astype(np.result_type(kernel, first), copy=False)

    def computed(index: int) -> Iterator[np.ndarray]:
        return map(_gram, _matrices(kernel, [first[index, None], *others]))

    def keep(index: int) -> None:
        for place, gram in zip(np.ndindex(few[1:]), computed(index), strict=True):
            kept[index, *place] = gram
            if index:
                np.conjugate(gram, out=kept[-index, *np.negative(place)])

    def visit(index: int) -> None:
        own = [weights[0][index, None], *weights[1:]]
        for gram in _interpolated(kept, own) if interpolates else computed(index):
            if (square := _largest_eigenvalue(gram, at_least := max(found))) > at_least:
                found.append(square)

    with contextlib.ExitStack() as stack:
        each: Any = map
        if len(first) > 1 and _cost(kernel, axes) > _CHEAP / 8:
            # Each block is too small for BLAS to share out well.
            stack.enter_context(threadpool_limits(1))
            each = stack.enter_context(ThreadPoolExecutor(min(os.cpu_count() or 1, _THREADS))).map
        # The kernel is real, so opposite frequencies have conjugate matrices.
        if interpolates:
            kept = np.empty(shape, complex)
            list(each(keep, range(few[0] // 2 + 1)))
        list(each(visit, _shuffled(len(weights[0]) // 2 + 1)))
    return math.sqrt(max(found)) * math.prod(axis.factor for axis in axes) * _ROUND_UP


def _matrices(kernel: np.ndarray, blocks: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The (groups, in, out) matrices for each choice of one block along every axis, in order."""
    if not blocks:
        yield kernel
        return
    for block in blocks[0]:
        merged = np.moveaxis(np.tensordot(block, kernel, (0, 0)), (0, 1), (-4, -2))
        rows = merged.shape[-4] * merged.shape[-3]
        yield from _matrices(merged.reshape(*merged.shape[:-4], rows, -1), blocks[1:])


def _interpolated(grams: np.ndarray, weights: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The complex `grams`, combined by each choice of one row of weights for every first axis."""
    if not weights:
        yield grams
        return
    parts = (weights[0] @ grams.reshape(len(grams), -1).view(float)).view(complex)
    for index in _shuffled(len(parts)):
        yield from _interpolated(parts[index].reshape(grams.shape[1:]), weights[1:])


def _shuffled(count: int) -> np.ndarray:
    """A random order finds a large norm early, so most blocks need only a Cholesky test."""
    return np.random.default_rng(0).permutation(count)


def _lower(layer: Conv, enough: float) -> float:
    """A lower bound by power iteration. It only decides whether to try a costlier upper bound."""
    image = np.random.default_rng(0).standard_normal((1, layer.inputs), np.float32)
    size = float(np.linalg.norm(image))
    for each in [layer, layer.adjoint()] * 10:
        image = each.linear(image / size)
        if not 0 < (size := float(np.linalg.norm(image))) <= enough:
            break
    return size
