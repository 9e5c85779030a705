"""Identifies an activation function from its elementwise operations, by comparing values."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from uc_jax import _xp as xp
from uc_jax.graph.affine import Array
from uc_jax.graph.steps import Link, Step, elementwise, rescale, through

# The allowed elementwise primitives, by their names in a jaxpr.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "abs": xp.abs,
    "add": xp.add,
    "clamp": lambda low, x, high: xp.clip(x, low, high),
    "convert_element_type": xp.positive,
    "div": xp.divide,
    "erf": xp.erf,
    "erfc": xp.erfc,
    "exp": xp.exp,
    "expm1": xp.expm1,
    "ge": xp.greater_equal,
    "gt": xp.greater,
    "integer_pow": xp.power,
    "is_finite": xp.isfinite,
    "le": xp.less_equal,
    "log": xp.log,
    "log1p": xp.log1p,
    "logistic": xp.expit,
    "lt": xp.less,
    "max": xp.maximum,
    "min": xp.minimum,
    "mul": xp.multiply,
    "ne": xp.not_equal,
    "neg": xp.negative,
    "pow": xp.power,
    "rsqrt": lambda x: 1 / xp.sqrt(x),
    "select_n": lambda which, *cases: xp.choose(xp.asarray(which, int), cases, mode="clip"),
    "sqrt": xp.sqrt,
    "square": xp.square,
    "sub": xp.subtract,
    "tanh": xp.tanh,
}


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return xp.where(x > 0, x, alpha * xp.expm1(xp.minimum(x, 0)))


def _tanh_gelu(x: Array) -> Array:
    return x * xp.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))


RELU = elementwise("relu", "hinge", 1.0, lambda x: xp.maximum(x, 0))
_SELU_ALPHA = 1.6732632423543772
# The activations other than ReLU and leaky ReLU, with their Lipschitz constants, rounded up.
CURVED = [
    elementwise(name, "other", slope, apply)
    for name, slope, apply in [
        ("tanh", 1.0, xp.tanh),
        ("sigmoid", 0.25, xp.expit),
        ("softplus", 1.0, lambda x: xp.logaddexp(x, 0)),
        ("elu", 1.0, _elu),
        ("selu", _SELU_ALPHA, lambda x: _elu(x, _SELU_ALPHA)),
        ("gelu", 1.129, lambda x: x * xp.ndtr(x)),
        ("gelu", 1.129, _tanh_gelu),
        ("silu", 1.1, lambda x: x * xp.expit(x)),
        ("relu6", 1.0, lambda x: xp.clip(x, 0, 6)),
        ("hard_tanh", 1.0, lambda x: xp.clip(x, -1, 1)),
        ("quick gelu", 1.1, lambda x: x * xp.expit(1.702 * x)),
        ("hard_silu", 1.5, lambda x: x * xp.clip(x + 3, 0, 6) / 6),
        ("mish", 1.089, lambda x: x * xp.tanh(xp.logaddexp(x, 0))),
    ]
]
# Test inputs: dense near 0, and spanning float32's range so that clipping at a large value shows.
_FAR = np.geomspace(1e-6, 1e38, 400)
_PROBE = np.concatenate([[0, 1, -1], np.linspace(-16, 16, 1025), _FAR, -_FAR])


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    """A node in a graph of elementwise operations, whose only variable is `INPUT`.

    Attributes:
        operation: a key of `OPERATIONS`.
        operands: other expressions, or scalar constants.
        length: the most operations between `INPUT` and this one.
        scope: where it stands in the user's model.
    """

    operation: str
    operands: tuple["Expression | float", ...] = ()
    length: int = 0
    scope: str = ""


INPUT = Expression("input")


@functools.lru_cache(256)
def identify(result: Expression) -> Link | None:
    """Decomposes `result` into known activations and rescalings, or returns None if it cannot."""
    if result is INPUT:
        return ()
    values: dict[Expression, np.ndarray] = {INPUT: _PROBE}
    with np.errstate(all="ignore"):
        _evaluate(result, values)
        # The graph can be cut at a value that every path from the input passes.
        for middle in list(values)[:-1]:
            if middle is INPUT or INPUT not in _reached(result, {middle}):
                last = _match(_evaluate(result, {middle: _PROBE}))
                if last and (before := identify(middle)) is not None:
                    return *before, *last
    return None


def unknown(result: Expression) -> Step:
    """An activation that `identify` does not know, named by its operations."""
    names = sorted({node.operation for node in _reached(result, set())} - {INPUT.operation})
    name = f"an unknown activation (`{'`, `'.join(names)}`)"
    return Step(name, "opaque", math.inf, lambda x: _evaluate(result, {INPUT: x}))


def _reached(node: Expression, seen: set[Expression]) -> set[Expression]:
    if node not in seen:
        seen.add(node)
        for operand in node.operands:
            if isinstance(operand, Expression):
                _reached(operand, seen)
    return seen


def _evaluate(node: Expression | float, values: dict[Expression, Array]) -> Any:
    if not isinstance(node, Expression):
        return node
    if node not in values:
        operands = (_evaluate(x, values) for x in node.operands)
        values[node] = xp.asarray(OPERATIONS[node.operation](*operands), float)
    return values[node]


def _candidates(at_zero: float, at_one: float, at_minus_one: float) -> Iterator[Link]:
    yield (rescale(at_one - at_zero, at_zero),)
    steps: list[Step] = [RELU, *CURVED]
    if at_one and abs(slope := -at_minus_one / at_one) <= 1:
        steps.append(elementwise("leaky_relu", "hinge", 1.0, lambda x: xp.maximum(x, slope * x)))
    for step in steps:
        yield (step,)
        yield step, rescale(at_one / float(step.apply(np.ones(1))[0]))


def _match(found: np.ndarray) -> Link | None:
    """The known activation, possibly rescaled, whose values on `_PROBE` are `found`, or None."""
    for link in _candidates(*found[:3].tolist()):
        expected = through(link, _PROBE)
        # The graph's constants were rounded to float32.
        tolerance = 1e-6 * (abs(expected) + abs(found[:3]).max())
        if all(step.lipschitz > 0 for step in link) and np.all(abs(found - expected) <= tolerance):
            return link
    return None
