"""Parameter-free steps between layers, such as activations, pooling and joins."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from uc_jax import _xp as xp
from uc_jax.graph.affine import Array

# The cases that the bounds distinguish. A "hinge" is elementwise and positively homogeneous, as
# ReLU and leaky ReLU are. A "shift" is linear plus a constant.
Kind = Literal["linear", "shift", "hinge", "normaliser", "join", "product", "opaque", "other"]


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A map that is not a layer.

    Attributes:
        name: what messages call it.
        kind: which class of maps it belongs to.
        lipschitz: its Lipschitz constant in the l2 norm, for each input. It is infinite if none is
            known.
        apply: maps an array of shape (points, units) for each input to a new one. JAX can trace it.
        paths: `paths(power, *values)` sums the values that reach each output, each multiplied by
            its connection's weight to that power. It is None if path norms are not defined.
        weights: the paths of any parameters that an opaque operation takes.
        index: for a rearrangement, the input that each output copies.
        closed_over: whether it depends on an array from outside the parameter tree.
    """

    name: str
    kind: Kind
    lipschitz: float
    apply: Callable[..., Array]
    paths: Callable[..., Array] | None = None
    weights: tuple[str, ...] = ()
    index: np.ndarray | None = None
    closed_over: bool = False


Link = tuple[Step, ...]


def through(link: Sequence[Step], x: Array) -> Array:
    """Applies the steps to `x` in order."""
    for step in link:
        x = step.apply(x)
    return x


def lipschitz(link: Link) -> float:
    return math.prod((step.lipschitz for step in link), start=1.0)


def elementwise(name: str, kind: Kind, slope: float, apply: Callable[[Array], Array]) -> Step:
    return Step(name, kind, slope, apply, lambda power, values: values * slope**power)


def rescale(scale: float, shift: float = 0.0) -> Step:
    if shift:
        return elementwise("a constant shift", "shift", abs(scale), lambda x: scale * x + shift)
    return elementwise("a constant scale", "linear", abs(scale), lambda x: scale * x)


def is_rescale(step: Step) -> bool:
    return step.name in ("a constant shift", "a constant scale")


def select(index: np.ndarray) -> Step:
    """Takes units by their index. An index of -1 gives a zero."""
    taken = index[index >= 0]
    copies = np.bincount(taken - taken.min()).max() if taken.size else 1

    def apply(x: Array) -> Array:
        found = xp.take(x, index, axis=1, mode="clip")
        return found if len(taken) == len(index) else xp.where(index[None] < 0, 0.0, found)

    step = _with_unit_weights("a rearrangement", "linear", math.sqrt(copies), apply)
    return dataclasses.replace(step, index=index)


def pool(
    largest: bool,
    shape: Sequence[int],
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Step:
    """Max pooling if `largest`, or else sum pooling, of units that form a tensor of `shape`."""

    def pooled(x: Array, combine: Any, reduce: Any, empty: float) -> Array:
        x = x.reshape(len(x), *shape)
        if np.any(padding):
            x = xp.pad(x, [(0, 0), *padding], constant_values=empty)
        for axis, (span, stride) in enumerate(zip(window, strides, strict=True), 1):
            if span == x.shape[axis]:
                x = reduce(x, axis, keepdims=True)
            else:
                starts, before = x.shape[axis] - span + 1, [slice(None)] * axis
                parts = [x[*before, tap : tap + starts : stride] for tap in range(span)]
                x = functools.reduce(combine, parts)
        return x.reshape(len(x), -1)

    # A unit is in at most this many windows.
    overlap = math.prod(-(-span // stride) for span, stride in zip(window, strides, strict=True))
    slope = math.sqrt(overlap * math.prod(window))
    total = functools.partial(pooled, combine=xp.add, reduce=xp.sum, empty=0.0)
    summing = _with_unit_weights("sum pooling", "linear", slope, total)
    if not largest:
        return summing
    maximum = functools.partial(pooled, combine=xp.maximum, reduce=xp.max, empty=-math.inf)
    return Step("max pooling", "other", math.sqrt(overlap), maximum, summing.paths)


def _with_unit_weights(name: str, kind: Kind, slope: float, apply: Callable[..., Array]) -> Step:
    """A linear step whose matrix holds only zeros and ones."""
    return Step(name, kind, slope, apply, lambda power, *values: apply(*values))


SUM = _with_unit_weights("a sum", "join", 1.0, xp.add)
CONCATENATION = _with_unit_weights("a concatenation", "join", 1.0, lambda *parts: xp.hstack(parts))
GATE = Step("a gate", "product", math.inf, xp.multiply)
