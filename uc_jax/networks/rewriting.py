"""Rewrites a model's jaxpr, so that it gives logits and multiplies at full precision."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from uc_jax._jax import map_equations

_PRODUCTS = ("dot_general", "conv_general_dilated")
# Each call, and the parameter that holds its jaxpr.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_HIGHEST = (jax.lax.Precision.HIGHEST,) * 2
_SAME_VALUES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze")


class Logits(NamedTuple):
    """A `function` of a jaxpr's arguments that stops before its last softmax or sigmoid."""

    function: Callable[..., jax.Array]
    before_sigmoid: bool = False


def at_full_precision(program: ClosedJaxpr) -> ClosedJaxpr:
    """The jaxpr, with each product that names a lower precision raised."""

    def raised(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive.name not in _PRODUCTS:
            return equation
        return equation.replace(params=equation.params | {"precision": _HIGHEST})

    return map_equations(raised, program)


def find_logits(program: ClosedJaxpr) -> Logits | None:
    """Looks back from a model's output for the softmax or the sigmoid that makes it.

    A log-softmax is left where it is, since it changes no margin and no cross-entropy.

    Args:
        program: a function that gives an array of shape (points,) or (points, classes).

    Returns:
        The logits, of shape (points, outputs), or None if it ends in something else.
    """
    outputs = program.jaxpr.outvars
    if len(outputs) != 1 or len(shape := outputs[0].aval.shape) not in (1, 2) or 0 in shape:
        return None
    return _Tail(program, shape[0]).probabilities(outputs[0])


class _Tail:
    """The last operations of a jaxpr, each of which treats the `points` rows alike."""

    def __init__(self, program: ClosedJaxpr, points: int) -> None:
        self._program, self._points = program, points
        self._makers = {x: equation for equation in program.jaxpr.eqns for x in equation.outvars}

    def probabilities(self, variable: Any) -> Logits | None:
        name, operands = self._made(variable)
        if name in _CALLS:
            return self._inside(variable, is_log=False)
        if name == "logistic":
            return Logits(self._up_to(operands[0]), before_sigmoid=True)
        if name == "exp":
            return self.log_softmax(operands[0])
        if name == "div" and self._is_total(operands[1], operands[0]):
            inner, exponents = self._made(operands[0])
            if inner == "exp":
                return Logits(self._up_to(self._unshifted(exponents[0])))
            # Probabilities that add up to 1 may be divided by their sum again.
            found, has_two = self.probabilities(operands[0]), variable.aval.size == 2 * self._points
            return found if found and (has_two or not found.before_sigmoid) else None
        if name == "concatenate" and len(operands) == 2 and operands[1].aval.size == self._points:
            # The two columns 1 - p and p.
            inner, terms = self._made(operands[0])
            if inner == "sub" and _is(terms[0], 1) and self._same(terms[1], operands[1]):
                return self.probabilities(operands[1])
        return None

    def log_softmax(self, variable: Any) -> Logits | None:
        name, operands = self._made(variable)
        if name in _CALLS:
            return self._inside(variable, is_log=True)
        if name == "sub" and self._is_of_rows(operands[1], operands[0]):
            return Logits(self._up_to(self._unshifted(variable)))
        return None

    def _origin(self, variable: Any) -> Any:
        """The earliest variable with the same values in the same order."""
        while equation := self._maker(variable):
            first, *rest = equation.invars or [variable]
            if equation.primitive.name == "min" and jnp.issubdtype(first.aval.dtype, jnp.floating):
                is_same = _is(rest[0], jnp.finfo(first.aval.dtype).max)
            else:
                is_same = equation.primitive.name in _SAME_VALUES
            if not is_same or first.aval.size != variable.aval.size or reorders(equation):
                break
            variable = first
        return variable

    def _maker(self, variable: Any) -> Any:
        return None if isinstance(variable, Literal) else self._makers.get(variable)

    def _made(self, variable: Any) -> tuple[str, list[Any]]:
        equation = self._maker(self._origin(variable))
        return (equation.primitive.name, equation.invars) if equation else ("", [])

    def _same(self, one: Any, other: Any) -> bool:
        return self._origin(one) is self._origin(other)

    def _is_of_rows(self, statistic: Any, rows: Any) -> bool:
        """Whether it has one number for each row, of several entries."""
        shape = statistic.aval.shape
        is_column = statistic.aval.size == self._points and shape[:1] == rows.aval.shape[:1]
        return is_column and shape[-1] == 1 and rows.aval.size > self._points

    def _is_total(self, total: Any, rows: Any) -> bool:
        name, operands = self._made(total)
        if name == "max" and isinstance(operands[1], Literal) and operands[1].val < 1e-30:
            name, operands = self._made(operands[0])
        if name != "reduce_sum" or not self._is_of_rows(total, rows):
            return False
        inner, signed = self._made(operands[0])
        return self._same(signed[0] if inner == "abs" else operands[0], rows)

    def _unshifted(self, variable: Any) -> Any:
        """Undoes the subtraction of any number from each whole row, which no softmax notices."""
        name, operands = self._made(variable)
        if name == "sub" and self._is_of_rows(operands[1], operands[0]):
            return self._unshifted(operands[0])
        return variable

    def _head(self, outputs: list[Any]) -> Callable[..., list[Any]]:
        jaxpr, wanted, kept = self._program.jaxpr, set(map(id, outputs)), []
        for equation in reversed(jaxpr.eqns):
            if wanted.intersection(map(id, equation.outvars)):
                wanted.update(map(id, equation.invars))
                kept.append(equation)
        info = jaxpr.debug_info._replace(result_paths=None)
        head = jaxpr.replace(eqns=kept[::-1], outvars=outputs, debug_info=info)
        return jaxpr_as_fun(ClosedJaxpr(head, self._program.consts))

    def _up_to(self, variable: Any) -> Callable[..., jax.Array]:
        head, points = self._head([self._origin(variable)]), self._points
        return lambda *arguments: head(*arguments)[0].reshape(points, -1)

    def _inside(self, variable: Any, *, is_log: bool) -> Logits | None:
        """Goes on in the call that makes the variable."""
        call = self._maker(variable := self._origin(variable))
        inner, points = call.params[_CALLS[call.primitive.name]], self._points
        tail, result = _Tail(inner, points), inner.jaxpr.outvars[call.outvars.index(variable)]
        if not (found := tail.log_softmax(result) if is_log else tail.probabilities(result)):
            return None
        head, rest = self._head([self._unclipped(x) for x in call.invars]), found.function
        return found._replace(function=lambda *arguments: rest(*head(*arguments)))

    def _unclipped(self, variable: Any) -> Any:
        origin = self._origin(variable)
        return origin if origin.aval == variable.aval else variable


def _is(variable: Any, number: Any) -> bool:
    return isinstance(variable, Literal) and not jnp.ndim(variable.val) and variable.val == number


def reorders(equation: Any) -> bool:
    """Whether a `reshape` or a `broadcast_in_dim` also transposes."""
    axes = list(
        equation.params.get("broadcast_dimensions") or equation.params.get("dimensions") or ()
    )
    return axes != sorted(axes)
