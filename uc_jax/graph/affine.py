"""Layers with weights. Each maps (points, inputs) to (points, outputs).

Their weights are float64 arrays on the host, or JAX's where a graph is read to be differentiated.
"""

import abc
import dataclasses
from typing import Any

import numpy as np

from uc_jax import _xp as xp

Array = Any


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Affine(abc.ABC):
    """An affine layer x ↦ x·A + b on flattened inputs, where `kernel` determines the matrix A.

    Attributes:
        kernel: the weights, in the subclass's shape. The last axis is over output channels.
        bias: a vector that is repeated to give b, such as one entry for each channel.
        weights: the paths of the parameters that the kernel is computed from.
        closed_over: whether the layer depends on an array from outside the parameter tree.
    """

    kernel: Array
    bias: Array
    weights: tuple[str, ...] = ()
    closed_over: bool = False

    @property
    def name(self) -> str:
        """The layer's name in the user's model."""
        return ", ".join(self.weights)

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]:
        """The shape of A: (inputs, outputs)."""

    @property
    def inputs(self) -> int:
        return self.shape[0]

    @property
    def outputs(self) -> int:
        return self.shape[1]

    @property
    def kernel_entries(self) -> int:
        """The kernel's size as the VC bound counts it."""
        return self.kernel.size

    @abc.abstractmethod
    def linear(self, x: Array) -> Array:
        """x·A, as a new array."""

    @abc.abstractmethod
    def describe(self) -> str: ...

    def apply(self, x: Array) -> Array:
        """x·A + b."""
        result = self.linear(x)
        result += repeated(self.bias, self.outputs)[None]
        return result

    def column_sums(self) -> Array:
        """The sum of each column of A, of shape (outputs,)."""
        return self.linear(xp.ones_like(self.kernel, shape=(1, self.inputs)))[0]

    def having(self, kernel: Array, bias: Array) -> "Affine":
        """A copy of this layer with other weights."""
        return dataclasses.replace(self, kernel=kernel, bias=bias)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Dense(Affine):
    """A dense layer, with a kernel of shape (inputs, outputs)."""

    @property
    def shape(self) -> tuple[int, int]:
        return self.kernel.shape

    def linear(self, x: Array) -> Array:
        return x @ self.kernel

    def describe(self) -> str:
        return f"dense {self.inputs}→{self.outputs}"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Embedding(Affine):
    """A lookup of `positions` tokens in a (tokens, features) table.

    Its matrix is that of a dense layer at each position, on one-hot tokens.
    """

    positions: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.positions, self.positions * self.kernel.shape[1]

    def linear(self, x: Array) -> Array:
        return xp.take(self.kernel, x.astype(int), axis=0, mode="clip").reshape(len(x), -1)

    def column_sums(self) -> Array:
        return repeated(self.kernel.sum(axis=0), self.outputs)

    def describe(self) -> str:
        tokens, features = self.kernel.shape
        return f"embedding {tokens}→{features} at {self.positions} positions"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Diagonal(Affine):
    """A scale and shift of each unit, such as a bias or BatchNorm. The kernel is repeated too.

    Attributes:
        units: the number of inputs and of outputs.
        ties: integers in the kernel's shape, equal where units share one scale parameter. It is
            None if the layer only shifts.
    """

    units: int
    ties: np.ndarray | None

    @property
    def shape(self) -> tuple[int, int]:
        return self.units, self.units

    @property
    def kernel_entries(self) -> int:
        return self.units

    def linear(self, x: Array) -> Array:
        return x * repeated(self.kernel, self.units)[None]

    def describe(self) -> str:
        return f"{'shift' if self.ties is None else 'scale and shift'} of {self.units} units"


def repeated(vector: Array, length: int) -> Array:
    """Tiles a vector to a multiple of its length."""
    return vector if len(vector) == length else xp.tile(vector, length // len(vector))
