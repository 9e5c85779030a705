"""A network's jaxpr as a flat list of operations."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Literal

from uc_jax.networks.rewriting import reorders

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
# A `scan` that would pass either limit stays one operation.
MAX_SCAN_LENGTH, _MAX_OPERATIONS = 1024, 200_000


class Operation(NamedTuple):
    """A `JaxprEqn`, with numbers for its variables. `scope` is where it stands in the model."""

    equation: Any
    inputs: list[int]
    outputs: list[int]
    scope: str

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def result(self) -> Any:
        """The shape and dtype of the first output."""
        return self.equation.outvars[0].aval

    @property
    def avals(self) -> list[Any]:
        """The shapes and dtypes of the inputs, and then of the outputs."""
        return [x.aval for x in (*self.equation.invars, *self.equation.outvars)]

    def run(self, *operands: Any) -> list[Any]:
        """Applies the primitive, and returns a list of its outputs."""
        primitive = self.equation.primitive
        found = primitive.bind(*operands, **self.params)
        return list(found) if primitive.multiple_results else [found]

    def keeps_size(self) -> bool:
        return len({aval.size for aval in self.avals}) == 1

    def keeps_order(self) -> bool:
        """Whether it only reshapes, and moves no entry."""
        is_reshape = self.name in ("reshape", "broadcast_in_dim") and not reorders(self.equation)
        return self.name == "squeeze" or (is_reshape and self.keeps_size())


class Program(NamedTuple):
    """A function of the variables 0, 1 and so on. Later variables have higher numbers.

    Attributes:
        operations: those that the output depends on, in order.
        constants: the value of each variable that is written in the function.
        closed_over: those of them that are arrays from outside, and not numbers in the code.
        output: the variable that is returned.
    """

    operations: list[Operation]
    constants: dict[int, Any]
    closed_over: set[int]
    output: int

    def values(self, arguments: Sequence[Any]) -> dict[int, Any]:
        """The value of every variable. Under `jit`, XLA drops those that are not read."""
        values = dict(enumerate(arguments)) | self.constants
        for operation in self.operations:
            results = operation.run(*(values[i] for i in operation.inputs))
            values.update(zip(operation.outputs, results, strict=True))
        return values


def flatten(closed: ClosedJaxpr, *, unroll: bool = False) -> Program:
    """Inlines the calls of a jaxpr with one output and, with `unroll`, each step of its scans."""
    inliner = _Inliner(len(closed.in_avals), unroll)
    (output,) = inliner.inline(closed, range(len(closed.in_avals)), "")
    needed, live = {output}, []
    for operation in reversed(inliner.operations):
        if needed.intersection(operation.outputs):
            needed.update(operation.inputs)
            live.append(operation)
    constants = {number: x for number, x in inliner.constants.items() if number in needed}
    return Program(live[::-1], constants, inliner.closed_over & needed, output)


class _Inliner:
    def __init__(self, arguments: int, unroll: bool) -> None:
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self.closed_over: set[int] = set()
        self._fresh, self._unroll = itertools.count(arguments), unroll

    def inline(self, called: Any, given: Sequence[int], scope: str) -> list[int]:
        jaxpr, consts = getattr(called, "jaxpr", called), getattr(called, "consts", ())
        outside = [self._constant(value, closed_over=True) for value in consts]
        numbers = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*outside, *given], strict=True))

        def read(x: Any) -> int:
            if isinstance(x, Literal):
                return self._constant(x.val, closed_over=bool(jnp.ndim(x.val)))
            return numbers[x]

        for equation in jaxpr.eqns:
            name, params = equation.primitive.name, equation.params
            inputs = [*map(read, equation.invars)]
            # `einsum` adds its subscripts as a scope.
            scopes = scope, *str(equation.source_info.name_stack).split("/")
            within = "/".join(part for part in scopes if part and "->" not in part)
            if name in _CALLS:
                outputs = self.inline(params.get("jaxpr", params.get("call_jaxpr")), inputs, within)
            elif name == "scan" and self._can_unroll(params["length"], params["jaxpr"]):
                outputs = self._scan(equation, inputs, within)
            else:
                outputs = [next(self._fresh) for _ in equation.outvars]
                self.operations.append(Operation(equation, inputs, outputs, within))
            numbers.update(zip(equation.outvars, outputs, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _constant(self, value: Any, *, closed_over: bool) -> int:
        self.constants[number := next(self._fresh)] = value
        if closed_over:
            self.closed_over.add(number)
        return number

    def _can_unroll(self, length: int, body: Any) -> bool:
        fits = len(self.operations) + length * len(body.eqns) <= _MAX_OPERATIONS
        return self._unroll and 0 < length <= MAX_SCAN_LENGTH and fits

    def _scan(self, equation: Any, inputs: list[int], scope: str) -> list[int]:
        """The operands are constants, carries and stacks, and the results carries and stacks."""
        body, length = equation.params["jaxpr"], equation.params["length"]
        whole = _count_unstacked(equation.invars, body.in_avals)
        carried = _count_unstacked(equation.outvars, body.out_avals)
        fixed, carry = inputs[: whole - carried], inputs[whole - carried : whole]
        slices = [
            self.inline(jax.make_jaxpr(jnp.unstack)(_abstract(x.aval)), [number], scope)
            for x, number in zip(equation.invars[whole:], inputs[whole:], strict=True)
        ]
        collected = {}
        for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
            found = self.inline(body, [*fixed, *carry, *(each[step] for each in slices)], scope)
            carry, collected[step] = found[:carried], found[carried:]
        for index, aval in enumerate(body.out_avals[carried:]):
            stack = jax.make_jaxpr(jnp.stack)([_abstract(aval)] * length)
            carry += self.inline(stack, [collected[step][index] for step in range(length)], scope)
        return carry


def _count_unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    return sum(x.aval.ndim == aval.ndim for x, aval in zip(outside, inside, strict=True))


def _abstract(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)
