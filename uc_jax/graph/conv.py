"""A convolution of any rank as a layer: strided, dilated, grouped or transposed."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from uc_jax import _xp as xp
from uc_jax.graph.affine import Affine, Array


class Axis(NamedTuple):
    """A spatial axis of a convolution.

    Output o and tap t read input i where i·upsampling + before = o·stride + t·dilation.

    Attributes:
        size: the input's length.
        taps: the kernel's length.
        stride: the step between outputs.
        before: the zero padding at the start. A negative one crops.
        after: the same at the end.
        dilation: the step between taps.
        upsampling: the step between inputs, which is a transposed convolution's stride.
    """

    size: int
    taps: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    dilation: int = 1
    upsampling: int = 1

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return (self.size - 1) * self.upsampling + 1 + self.before + self.after

    @property
    def outputs(self) -> int:
        return (self.padded - self.span) // self.stride + 1

    def adjoint(self) -> "Axis":
        """The axis of the transposed matrix, whose kernel is reversed."""
        before = self.span - 1 - self.before
        after = (self.size - 1) * self.upsampling - (self.outputs - 1) * self.stride + self.before
        return Axis(
            self.outputs, self.taps, self.upsampling, before, after, self.dilation, self.stride
        )

    def reads(self) -> np.ndarray:
        """The input that each (output, tap) reads. It is negative where that is a zero."""
        starts = np.arange(self.outputs)[:, None] * self.stride - self.before
        inputs, rest = np.divmod(starts + np.arange(self.taps) * self.dilation, self.upsampling)
        return np.where((rest == 0) & (inputs < self.size), inputs, -1)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Affine):
    """A convolution on flattened channels-last inputs, or a dense layer at each position.

    Its kernel has the shape (*taps, in / groups, out), as in Flax.
    """

    axes: tuple[Axis, ...]
    groups: int = 1

    @property
    def channels(self) -> int:
        return self.kernel.shape[-2] * self.groups

    @property
    def shape(self) -> tuple[int, int]:
        inputs = math.prod(axis.size for axis in self.axes) * self.channels
        return inputs, math.prod(axis.outputs for axis in self.axes) * self.kernel.shape[-1]

    @property
    def kernel_entries(self) -> int:
        return math.prod(axis.span for axis in self.axes) * self.channels * self.kernel.shape[-1]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel.shape[:-2])

    @property
    def is_transposed(self) -> bool:
        return any(axis.upsampling > 1 for axis in self.axes)

    def by_group(self) -> Array:
        """The kernel, in the shape (*taps, groups, in / groups, out / groups)."""
        return self.kernel.reshape(*self.kernel.shape[:-1], self.groups, -1).swapaxes(-3, -2)

    def adjoint(self) -> "Conv":
        """The convolution whose matrix is the transpose of this one's."""
        reverse = (slice(None, None, -1),) * len(self.axes)
        kernel = self.by_group()[reverse].swapaxes(-3, -1).swapaxes(-2, -1)
        return Conv(
            kernel=kernel.reshape(*kernel.shape[:-2], -1),
            bias=np.zeros(1),
            axes=tuple(axis.adjoint() for axis in self.axes),
            groups=self.groups,
        )

    def linear(self, x: Array) -> Array:
        on_host = not (isinstance(x, jax.Array) or isinstance(self.kernel, jax.Array))
        # In float64, XLA's convolution on a CPU is up to 9 times slower unless it is plainly 2-D.
        is_plain = len(self.axes) == 2 and not self.is_transposed
        by_patches = on_host or (self.kernel.dtype == np.float64 and not is_plain)
        return (self._by_patches if by_patches else self._by_primitive)(x).reshape(len(x), -1)

    def describe(self) -> str:
        channels = f"{self.channels}→{self.kernel.shape[-1]}"
        channels += f" in {self.groups} groups" * (self.groups > 1)
        if self.axes == (Axis(self.axes[0].size),):
            return f"dense {channels} at {self.axes[0].size} positions"
        taps, sizes = (
            "×".join(str(getattr(axis, field)) for axis in self.axes) for field in ("taps", "size")
        )
        return f"{'transposed ' * self.is_transposed}convolution {taps}, {channels} on {sizes}"

    def _by_patches(self, x: Array) -> Array:
        """One matrix product of all patches (im2col)."""
        groups, taps, (inputs, _) = self.groups, self.taps, self.kernel.shape[-2:]
        kernel = self.by_group().reshape(taps, groups, inputs, -1).swapaxes(0, 1)
        # Of shape (groups, points, positions, in / groups), with a last position of zeros.
        images = xp.moveaxis(x.reshape(len(x), -1, groups, inputs), 2, 0)
        images, reads = xp.pad(images, [(0, 0), (0, 0), (0, 1), (0, 0)]), _reads(self.axes)
        if not self.is_transposed:
            patches = xp.take(images, reads, axis=2, mode="clip").reshape(groups, -1, taps * inputs)
            return (patches @ kernel.reshape(groups, taps * inputs, -1)).swapaxes(0, 1)
        # A transposed convolution's patches are mostly zeros, so it multiplies first.
        each_tap = kernel.swapaxes(1, 2).reshape(groups, inputs, -1)
        products = images.reshape(groups, -1, inputs) @ each_tap
        products = products.reshape(groups, len(x), -1, kernel.shape[-1])
        terms = xp.take(products, reads * taps + np.arange(taps), axis=2, mode="clip")
        return xp.moveaxis(terms.sum(axis=3), 0, 2)

    def _by_primitive(self, x: Array) -> Array:
        rank = len(self.axes)
        image, kernel = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
        return jax.lax.conv_general_dilated(
            x.reshape(len(x), *(axis.size for axis in self.axes), -1).astype(self.kernel.dtype),
            self.kernel,
            [axis.stride for axis in self.axes],
            [(axis.before, axis.after) for axis in self.axes],
            [axis.upsampling for axis in self.axes],
            [axis.dilation for axis in self.axes],
            jax.lax.ConvDimensionNumbers(image, kernel, image),
            self.groups,
            precision="highest",
        )


@functools.lru_cache(64)
def _reads(axes: tuple[Axis, ...]) -> np.ndarray:
    """The input position that each (output position, tap) reads. Past the last one is a zero."""
    found = np.zeros((1, 1), np.int32)
    for axis in axes:
        outer, inner = found[:, None, :, None], axis.reads()[:, None, :]
        found = np.where((outer < 0) | (inner < 0), -1, outer * axis.size + inner)
        found = found.reshape(len(found) * axis.outputs, -1)
    return np.where(found < 0, math.prod(axis.size for axis in axes), found).astype(np.int32)
