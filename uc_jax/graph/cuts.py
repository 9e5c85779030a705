"""Cuts a program into a prefix that no trainable weight enters, and the tail that follows it."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import jaxprs_in_params

from uc_jax.graph.program import Operation, Program

# A CPU does about so many multiplications of a product in the time of one elementwise result.
_ELEMENTWISE = 16
# A cut of up to this many entries is always kept. A wider one gives way to any narrower one whose
# tail costs at most so many times as much.
_NARROW, _SLACK = 4096, 1.5


class Cut(NamedTuple):
    """The values that pass from a program's prefix to its tail.

    Attributes:
        values: the shape and dtype of each, by its variable.
        tail: the operations that compute the output from those values and from the weights.
        is_forced: whether a later cut would save much work, but is too wide to keep.
    """

    values: dict[int, Any]
    tail: list[Operation]
    is_forced: bool

    @property
    def width(self) -> int:
        return sum(aval.size for aval in self.values.values())


def find_cut(
    program: Program, trainable: Collection[int], example: int, aval: Any, most: int
) -> Cut:
    """The cut that leaves least work for the tail, among those of up to `most` entries.

    The input is always a possible cut, which leaves the whole program to the tail.

    Args:
        program: a function of weights and of one point.
        trainable: the variables of the weights that will change.
        example: the variable of the point.
        aval: its shape and dtype.
        most: how many entries may be kept for a point.
    """
    moving = downstream(program.operations, trainable)
    in_tail = set(map(id, moving))
    frozen = [x for x in downstream(program.operations, [example]) if id(x) not in in_tail]
    # A value is in the cut after so many frozen operations if it is made by then, and read later.
    made, avals = {example: 0}, {example: aval}
    for count, operation in enumerate(frozen, 1):
        made |= dict.fromkeys(operation.outputs, count)
        avals |= zip(operation.outputs, operation.avals[len(operation.inputs) :], strict=True)
    last = {x: count for count, operation in enumerate(frozen) for x in operation.inputs}
    last |= {x: len(frozen) for operation in moving for x in operation.inputs}
    spans = {x: slice(first, last[x] + 1) for x, first in made.items() if x in last}
    widths = np.zeros(len(frozen) + 1)
    for variable, span in spans.items():
        widths[span] += avals[variable].size
    costs = np.cumsum([cost(moving), *(cost([x]) for x in frozen[::-1])])[::-1]
    fits = widths <= max(most, widths[0])
    good = np.flatnonzero(fits & (costs <= _SLACK * costs[fits].min()))[::-1]
    count = len(frozen) if widths[-1] <= _NARROW else int(good[widths[good].argmin()])
    values = {x: avals[x] for x, span in spans.items() if span.start <= count < span.stop}
    in_tail |= set(map(id, frozen[count:]))
    tail = [x for x in program.operations if id(x) in in_tail]
    return Cut(values, tail, bool(costs[count] > _SLACK**2 * costs[-1]))


def downstream(operations: Iterable[Operation], variables: Iterable[int]) -> list[Operation]:
    """The operations that depend on any of the variables."""
    reached, found = set(variables), []
    for operation in operations:
        if reached.intersection(operation.inputs):
            reached.update(operation.outputs)
            found.append(operation)
    return found


def evaluate(
    operations: Sequence[Operation], given: Mapping[int, Any], wanted: Collection[int]
) -> list[Any]:
    """The `wanted` variables, by those operations alone that they need."""
    needed, chosen, values = set(wanted), [], dict(given)
    for operation in reversed(operations):
        if needed.intersection(operation.outputs):
            needed.update(operation.inputs)
            chosen.append(operation)
    for operation in reversed(chosen):
        operands, shape = [values[x] for x in operation.inputs], operation.result.shape
        # As a reshape, the transpose of a row does not hide a dense layer, such as Equinox's.
        is_row = operation.name == "transpose" and math.prod(shape) == max(shape, default=1)
        results = [operands[0].reshape(shape)] if is_row else operation.run(*operands)
        values.update(zip(operation.outputs, results, strict=True))
    return [values[x] for x in wanted]


def cost(operations: Iterable[Operation]) -> int:
    """An estimate of their time from their shapes alone, in multiplications."""
    return sum(_cost(x.equation) for x in operations if not x.keeps_order())


def _cost(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if inner := list(jaxprs_in_params(params)):
        return params.get("length", 1) * sum(_cost(x) for jaxpr in inner for x in jaxpr.eqns)
    results, terms = sum(x.aval.size for x in equation.outvars), 0
    if name == "dot_general":
        shape = equation.invars[0].aval.shape
        terms = math.prod(shape[axis] for axis in params["dimension_numbers"][0][0])
    elif name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
    return results * (_ELEMENTWISE + terms)
