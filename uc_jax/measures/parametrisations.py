"""Finds the arrays that a model computes from its weights alone, and uses in their place.

A pruned kernel, weight norm and spectral norm are such parametrisations, in any framework.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from uc_jax.graph.program import Operation, flatten
from uc_jax.graph.rules import UNCHANGED
from uc_jax.networks.function import MOVES, Model

_MOVES = {*MOVES, *UNCHANGED, "concatenate", "convert_element_type", "gather", "split"}
_LAYERS = ("conv_general_dilated", "dot_general", "gather")


class Parametrisations(NamedTuple):
    """The `variables` of a model's jaxpr that stand for weights, and the weights they `replace`.

    Each variable has the name of the largest weight that it is computed from. The jaxpr is that on
    the batch `example`.
    """

    example: np.ndarray
    variables: dict[str, int]
    replace: set[str]

    def used(self, model: Model) -> dict[str, Any]:
        """The trained arrays of a model with this jaxpr, as its layers use them."""
        plain = {name: x for name, x in model.trained.items() if name not in self.replace}
        wanted = tuple(self.variables.items())
        return plain | (model.run(_values, self.example, wanted=wanted) if wanted else {})


def _values(model: Model, x: Any, *, wanted: tuple[tuple[str, int], ...]) -> dict[str, Any]:
    values = flatten(model.trace(x)).values([*model.weights.values(), x])
    return {name: values[variable] for name, variable in wanted}


def find_parametrisations(model: Model, example: np.ndarray) -> Parametrisations:
    """Reads them from the model's jaxpr on a batch.

    A computed array counts if it has the size of its largest weight, and is a layer's kernel or
    comes from one weight. A norm's scale, times its running statistics, does not.
    """
    program, weights = flatten(model.trace(example)), model.weights
    names, trained = list(weights), model.trained
    makers = {i: operation for operation in program.operations for i in operation.outputs}
    # The weights that each variable comes from. Those that depend on the input have no entry.
    sources = {i: {name} for i, name in enumerate(names)}
    sources |= {i: set[str]() for i in program.constants}
    variables: dict[str, int] = {}
    replaced: set[str] = set()
    plain: set[str] = set()
    for operation in program.operations:
        if all(i in sources for i in operation.inputs):
            found = set().union(*(sources[i] for i in operation.inputs))
            sources |= dict.fromkeys(operation.outputs, found)
            continue
        for operand in (i for i in operation.inputs if i in sources):
            for i in _before_moves(operand, makers):
                if not (own := sorted(sources[i] & trained.keys())):
                    continue
                largest = max(own, key=lambda name: weights[name].size)
                is_alone = len(sources[i]) == 1 or _is_masking(makers[i], weights)
                fits = i in makers and makers[i].result.size == weights[largest].size
                if fits and (is_alone or operation.name in _LAYERS):
                    variables.setdefault(largest, i)
                    replaced.update(own)
                else:
                    plain.update(own)
    variables = {name: i for name, i in variables.items() if name not in plain}
    return Parametrisations(example, variables, replaced - plain)


def _before_moves(variable: int, makers: Mapping[int, Operation]) -> Iterator[int]:
    if variable in makers and makers[variable].name in _MOVES:
        for operand in makers[variable].inputs:
            yield from _before_moves(operand, makers)
    else:
        yield variable


def _is_masking(operation: Operation, weights: Mapping[str, Any]) -> bool:
    """Whether it multiplies one of the tree's arrays by another of zeros and ones."""
    arrays = list(weights.values())
    if operation.name != "mul" or max(operation.inputs) >= len(arrays):
        return False
    return any(np.isin(arrays[i], (0, 1)).all() for i in operation.inputs)
