"""A stopping rule as a program and its numbers, so that runs with other numbers share the program.

A rule is traced apart from the training steps, and only its `Decision` leaves that program. So
nothing that it reads, held-out points included, can change the weights of a later epoch.
"""

import dataclasses
import functools
import threading
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, Var

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import KeyedJaxpr, keyed, map_equations, trace_afresh, trace_context
from uc_jax.networks.mlp import Params
from uc_jax.training.stopping import BUILT_IN, Decision, Progress, StoppingRule, held_out


class Observed(NamedTuple):
    """The arrays behind a `Progress`. `margins` is padded with infinities."""

    epoch: Any
    kept_epoch: Any
    kept_score: Any
    errors: Any
    loss: Any
    margins: Any
    params: Params


@dataclasses.dataclass(frozen=True, eq=False)
class RuleProgram:
    """What runs must have in common to be judged by one compiled program.

    Attributes:
        code: a function of a rule's numbers, and then of the leaves of `Observed` that it reads.
        reads: the indices of those leaves.
    """

    code: KeyedJaxpr
    reads: tuple[int, ...]

    def decide(self, numbers: list[Any], observed: Observed) -> list[jax.Array]:
        """The rule's stop, keep and score. It sees the weights without any padding."""
        leaves, jaxpr = jax.tree.leaves(observed), self.code.jaxpr
        inputs: list[Any] = jaxpr.invars[len(numbers) :]
        read = [
            leaves[index][tuple(map(slice, variable.aval.shape))]
            for index, variable in zip(self.reads, inputs, strict=True)
        ]
        return jax.core.eval_jaxpr(jaxpr, [], *numbers, *read)


# Equal programs are one object, so that no epoch spends time on comparing them.
_program, _PROGRAM_LOCK = functools.cache(RuleProgram), threading.Lock()


class TracedRule(NamedTuple):
    """A rule, as it is now, for one run.

    Attributes:
        numbers: its constants, and any initial weights that it reads.
        out_of: that of its `Decision`.
    """

    program: RuleProgram
    numbers: list[Any]
    out_of: float


def trace_rule(
    rule: StoppingRule, variables: Params, size: int, max_epochs: int, rows: int = 0
) -> TracedRule:
    """Checks and traces a rule.

    Args:
        rule: the user's, or a built-in one.
        variables: the run's initial variables, or their shapes.
        size: the number of its points, with those that are held out.
        max_epochs: its epoch limit.
        rows: the rows to which its sample is padded, if it is.
    """
    if type(rule) in BUILT_IN:
        return _built_in(cast(Any, rule), size, max_epochs, rows, trace_context())
    return _split(*_trace(rule, variables, size, max_epochs, rows), variables)


@functools.lru_cache(1024)
def _built_in(rule: StoppingRule, size: int, max_epochs: int, rows: int, _: Any) -> TracedRule:
    """These read no weights and close over nothing, so the runs of a grid can share a trace.

    The last argument is JAX's settings. A trace records them, and would not equal a later one.
    """
    return _split(*_trace(rule, None, size, max_epochs, rows), None)


def _split(closed: ClosedJaxpr, out_of: float, variables: Params) -> TracedRule:
    """Turns a jaxpr's constants and literals into inputs, and drops the inputs that it ignores."""
    # The copy holds its own NumPy arrays, where the user may go on to write into theirs.
    closed = map_equations(lambda equation: equation, closed)
    jaxpr, initial = closed.jaxpr, jax.tree.leaves(variables)
    numbers = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    numbers |= zip(jaxpr.invars, initial, strict=False)
    used = set[Var]()

    def as_variable(atom: Any) -> Var:
        if isinstance(atom, Literal):
            number, atom = np.array(atom.val, cast(Any, atom.aval).dtype), Var(atom.aval)
            numbers[atom] = number
        used.add(atom)
        return atom

    equations = [x.replace(invars=[*map(as_variable, x.invars)]) for x in jaxpr.eqns]
    outputs = [*map(as_variable, jaxpr.outvars)]
    numbers = {variable: x for variable, x in numbers.items() if variable in used}
    read = {i: x for i, x in enumerate(jaxpr.invars[len(initial) :]) if x in used}
    inputs = [*numbers, *read.values()]
    jaxpr = jaxpr.replace(constvars=[], invars=inputs, eqns=equations, outvars=outputs)
    # Two devices' threads that both missed the cache would each make their own.
    with _PROGRAM_LOCK:
        program = _program(keyed(jaxpr, "rule"), tuple(read))
    return TracedRule(program, [*numbers.values()], out_of)


def rule_jaxpr(rule: StoppingRule, variables: Params, size: int, max_epochs: int) -> ClosedJaxpr:
    """All that a rule computes, with its constants. The arguments are those of `trace_rule`."""
    return _trace(rule, variables, size, max_epochs, 0)[0]


def _trace(
    rule: StoppingRule, variables: Params, size: int, max_epochs: int, rows: int
) -> tuple[ClosedJaxpr, float]:
    points, out_of = held_out(rule, size) or size, list[float]()

    def decide(initial: Params, seen: Observed) -> tuple[jax.Array, ...]:
        progress = Progress(
            epoch=seen.epoch,
            params=seen.params,
            initial_params=initial,
            loss=seen.loss,
            kept_epoch=seen.kept_epoch,
            kept_score=seen.kept_score,
            points=points,
            max_epochs=max_epochs,
            _errors=seen.errors,
            _margins=seen.margins,
        )
        found = rule(progress)
        found = found if isinstance(found, Decision) else Decision(found)
        out_of.append(_checks.real("a Decision's out_of", found.out_of, 0))
        score = _scalar("score", seen.loss if found.score is None else found.score, boolean=False)
        stop, keep = _scalar("stop", found.stop), _scalar("keep", found.keep)
        return stop, keep, score.astype("float32")

    count, real, margins = np.int32(0), np.float32(0), np.empty(rows or size, np.float32)
    shapes = variables, Observed(count, count, real, real, real, margins, variables)
    try:
        if type(rule) in BUILT_IN:
            closed = jax.make_jaxpr(decide)(*shapes)
        else:
            closed = trace_afresh(decide, *shapes)
    except InputError:
        raise
    except jax.errors.JAXTypeError as error:
        raise InputError(
            "a stopping rule runs compiled, so write it with jax.numpy, and with &, | and "
            f"jnp.where in place of and, or and if: {_checks.first_line(error)}"
        ) from error
    except Exception as error:
        raise InputError(
            f"the stopping rule fails on a training.Progress: {_checks.first_line(error)}"
        ) from error
    if any("Debug" not in type(effect).__name__ for effect in closed.effects):
        raise InputError(
            "a stopping rule must have no side effect but jax.debug's: return a Decision's score "
            "to record a number, or use on_epoch"
        )
    return closed, out_of[0]


def _scalar(name: str, value: Any, *, boolean: bool = True) -> jax.Array:
    """A field of a `Decision`, if it is one boolean, or one number, as it should be."""
    is_array = isinstance(value, bool | int | float | np.generic | np.ndarray | jax.Array)
    array = jnp.asarray(value) if is_array else None
    if array is None or array.shape or (array.dtype == bool) != boolean:
        found = type(value).__name__ if array is None else f"{array.dtype} of shape {array.shape}"
        raise InputError(
            "a stopping rule must return one boolean, or a training.Decision of two booleans and "
            f"a number, but its {name} is a {found}"
        )
    return array
