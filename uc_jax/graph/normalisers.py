"""Recognises LayerNorm, GroupNorm, RMSNorm and softmax by their values, however they are written.

Each ends in a product, quotient or difference of a tensor and a statistic of it. The operations
that lead there from one tensor are run on random numbers, and compared with the known forms.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from uc_jax import _xp as xp
from uc_jax.graph.affine import Array
from uc_jax.graph.flow import Builder, Constant, Flow, Operand, row_major
from uc_jax.graph.program import Operation
from uc_jax.graph.rules import ON_HOST, REARRANGEMENTS, REDUCTIONS, is_one_tensor, on_host
from uc_jax.graph.steps import Kind, Step

_LONGEST = 40
# Sizes of the test inputs, on both sides of any √ε in use.
_SCALES = 1.0, 1e-3, 1e-7, 1e3, 1e7


class _Region(NamedTuple):
    """Operations that depend on one tensor, on numbers, and perhaps on a learnt `scale`."""

    source: int
    operations: list[Operation]
    numbers: dict[int, float]
    scale: Constant | None


class Recogniser:
    """Finds normalisations, given the `values` and the `producers` of a program's variables."""

    def __init__(self, values: Mapping[int, Operand], producers: Mapping[int, Operation]) -> None:
        self._values, self._producers = values, producers
        self._known: dict[str, tuple[Step, np.ndarray] | None] = {}

    def normalised(self, builder: Builder, last: Operation) -> Flow | None:
        """The result of `last` as one step and any scale, if it ends a known normalisation."""
        flows = [x for i in last.inputs if isinstance(x := self._values[i], Flow)]
        if last.name not in ("mul", "div", "sub") or is_one_tensor(flows):
            return None
        # The longest region first: LayerNorm ends in an RMSNorm of the centred tensor.
        for region in reversed(list(self._regions(last))):
            source: Any = self._values[region.source]
            if (key := _signature(region, source.layout.shape)) not in self._known:
                self._known[key] = _match(region, source.layout.shape)
            if found := self._known[key]:
                step = _step(found[0], source.layout.ravel()[found[1]])
                flow = builder.add(step, [source], [source.layout.size])
                flow = flow._replace(layout=source.layout.reshape(last.result.shape))
                return builder.diagonal("mul", flow, region.scale) if region.scale else flow
        return None

    def _regions(self, last: Operation) -> Iterator[_Region]:
        operations, frontier, scale = [last], set(last.inputs), None
        numbers: dict[int, float] = {}
        factors = {"mul": last.inputs, "div": last.inputs[:1]}.get(last.name, [])
        while len(operations) < _LONGEST:
            variable = max(frontier)
            flow: Any = self._values[variable]
            reduces = any(x.name in REDUCTIONS for x in operations)
            if len(frontier) == 1 and reduces and flow.layout.size == last.result.size:
                yield _Region(variable, operations[::-1], dict(numbers), scale)
            operation = self._producers.get(variable)
            if operation is None or operation.name not in ON_HOST:
                return
            if len(operation.outputs) > 1 or np.issubdtype(operation.result.dtype, np.integer):
                return
            frontier.remove(variable)
            for i in operation.inputs:
                if isinstance(value := self._values[i], Flow):
                    frontier.add(i)
                elif value.number is not None:
                    numbers[i] = value.number
                # Flax multiplies the statistic by the scale first. That commutes with `last`.
                elif operation.name == "mul" and variable in factors and scale is None:
                    if any(variable in x.inputs for x in operations[1:]):
                        return
                    scale, numbers[i] = value, 1.0
                else:
                    return
            operations.append(operation)


def _signature(region: _Region, shape: tuple[int, ...]) -> str:
    """A text that is equal for regions that compute the same, as in a transformer's blocks."""
    names: dict[int, Any] = {region.source: "x"} | region.numbers
    names |= {x.outputs[0]: f"v{index}" for index, x in enumerate(region.operations)}
    lines = [(x.name, x.params, x.result, [names[i] for i in x.inputs]) for x in region.operations]
    return repr((shape, lines))


def _match(region: _Region, shape: tuple[int, ...]) -> tuple[Step, np.ndarray] | None:
    """The form, and the (groups, members) entries of the tensor that it is applied to."""
    if (groups := _groups(region, shape)) is None:
        return None
    forms, generator = list(_forms(region, groups.shape[1])), np.random.default_rng(0)
    for size in _SCALES:
        x = size * generator.normal(0.5, 1, shape)
        found, grouped = _evaluate(region, x).ravel()[groups], x.ravel()[groups]
        if not (forms := [form for form in forms if _agree(found, form.apply(grouped))]):
            return None
    return forms[0], groups


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    # The program's constants were rounded to float32.
    return bool(abs(found - expected).max() <= 1e-6 * abs(expected).max())


def _groups(region: _Region, shape: tuple[int, ...]) -> np.ndarray | None:
    """The (groups, members) indices of the entries that the first reduction combines."""
    places = {region.source: row_major(shape)}
    for operation in region.operations:
        place = next(places[i] for i in operation.inputs if i in places)
        if operation.name in REDUCTIONS:
            axes = operation.params["axes"]
            members = math.prod(place.shape[axis] for axis in axes)
            groups = np.moveaxis(place, axes, range(-len(axes), 0)).reshape(-1, members)
            return groups if groups.size == math.prod(shape) else None
        if operation.name in REARRANGEMENTS:
            place = on_host(operation, place)
        places[operation.outputs[0]] = np.broadcast_to(place, operation.result.shape)
    return None


def _evaluate(region: _Region, x: np.ndarray) -> np.ndarray:
    values: dict[int, Any] = {region.source: x} | region.numbers
    for operation in region.operations:
        values[operation.outputs[0]] = on_host(operation, *(values[i] for i in operation.inputs))
    return values[region.operations[-1].outputs[0]]


def _forms(region: _Region, members: int) -> Iterator[Step]:
    """The candidates, as maps of an array's last axis, with each number in the code as ε.

    docs/graphs.md derives the Lipschitz constants.
    """
    kind: Kind = "normaliser"
    yield Step("softmax", kind, 0.5, functools.partial(xp.softmax, axis=-1))
    yield Step("log-softmax", kind, math.sqrt(members), functools.partial(xp.log_softmax, axis=-1))
    for epsilon in sorted({0.0, *(x for x in region.numbers.values() if 0 < x < math.inf)}):
        slope = epsilon**-0.5 if epsilon else math.inf
        for name, centred in ("LayerNorm or GroupNorm", True), ("RMSNorm", False):
            yield Step(name, kind, slope, functools.partial(_standardised, epsilon, centred))


def _standardised(epsilon: float, centred: bool, x: Array) -> Array:
    x = x - x.mean(axis=-1, keepdims=True) if centred else x
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + epsilon)


def _step(form: Step, groups: np.ndarray) -> Step:
    def apply(x: Array) -> Array:
        grouped = form.apply(xp.take(x, groups, axis=1, mode="clip")).reshape(len(x), -1)
        return xp.take(grouped, np.argsort(groups, axis=None), axis=1, mode="clip")

    partial = form.name.endswith("softmax") and len(groups) > 1
    return Step("row-wise " * partial + form.name, form.kind, form.lipschitz, apply)
