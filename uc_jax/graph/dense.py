"""The view of a program that a randomised predictor needs: its dense layers, and its sizes."""

import collections
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from uc_jax.graph.program import Operation, Program


class DenseLayer(NamedTuple):
    """A product of one row with a `kernel`, plus a `bias`. Neither is used anywhere else.

    Attributes:
        product: the variable that holds the product.
        is_last: whether the sum is the program's output.
    """

    kernel: int
    bias: int | None
    product: int
    units: int
    is_last: bool


def dense_layers(program: Program, weights: Collection[int]) -> Iterator[DenseLayer]:
    """Finds the dense layers whose Gaussian outputs can be drawn in place of their weights."""
    users = collections.defaultdict(list)
    for operation in program.operations:
        for variable in operation.inputs:
            users[variable].append(operation)

    def only_user(variable: int) -> Operation | None:
        alone = len(users[variable]) == 1 and variable != program.output
        return users[variable][0] if alone else None

    def reshaped(variable: int) -> int:
        while (user := only_user(variable)) and user.keeps_order():
            (variable,) = user.outputs
        return variable

    biases = {reshaped(weight): weight for weight in weights}
    for operation in program.operations:
        if operation.name != "dot_general":
            continue
        for side in 1, 0:
            kernel, (product,) = operation.inputs[side], operation.outputs
            if kernel in weights and only_user(kernel) and _takes_one_row(operation, 1 - side):
                bias, end = None, reshaped(product)
                if (adding := only_user(end)) and adding.name == "add" and adding.keeps_size():
                    (other,) = set(adding.inputs) - {end}
                    if other in biases and only_user(other):
                        bias, end = biases[other], reshaped(adding.outputs[0])
                units = operation.result.size
                yield DenseLayer(kernel, bias, product, units, end == program.output)
                break


def first_kernel(program: Program, example: int) -> tuple[int, int] | None:
    """The first layer's kernel and input axis, if one dense layer alone reads `example`."""
    while len(users := [op for op in program.operations if example in op.inputs]) == 1:
        (user,) = users
        if user.name == "dot_general" and _takes_one_row(user, side := user.inputs.index(example)):
            summed = user.params["dimension_numbers"][0][1 - side]
            return (user.inputs[1 - side], summed[0]) if len(summed) == 1 else None
        if not user.keeps_order():
            break
        (example,) = user.outputs
    return None


def last_layer_input(program: Program, arguments: Sequence[Any]) -> Any:
    """The input of the last dense or convolutional layer. The last argument is the batch."""
    values, found = program.values(arguments), arguments[-1]
    for operation, from_batch in _downstream(program, len(arguments) - 1):
        if operation.name in ("dot_general", "conv_general_dilated"):
            found = values[min(from_batch)]
    return found


def widest_activation(program: Program, example: int) -> int:
    """The size of the largest value that depends on the variable `example`."""
    outputs = (x for op, _ in _downstream(program, example) for x in op.equation.outvars)
    return max([1, *(x.aval.size for x in outputs)])


def _downstream(program: Program, variable: int) -> Iterator[tuple[Operation, set[int]]]:
    """Each operation that depends on the variable, with those of its inputs that do."""
    reached = {variable}
    for operation in program.operations:
        if inputs := reached.intersection(operation.inputs):
            reached.update(operation.outputs)
            yield operation, inputs


def _takes_one_row(operation: Operation, side: int) -> bool:
    summed, batched = operation.params["dimension_numbers"]
    row, types = operation.avals[side], {aval.dtype for aval in operation.avals}
    whole = math.prod(row.shape[axis] for axis in summed[side]) == row.size
    return whole and not batched[side] and len(types) == 1
