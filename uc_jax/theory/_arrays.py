"""Lets one formula serve both concrete and traced arguments.

Concrete arguments are validated, and computed with NumPy in float64. Traced ones are computed with
JAX, and give NaN where a concrete one would raise.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import separate_sums
from uc_jax._tracing import is_traced

# A Python number, a NumPy or JAX array, or a tracer.
Numbers: TypeAlias = Any
Arguments = ParamSpec("Arguments")
State = TypeVar("State")


class Domain(NamedTuple):
    """An argument's valid values: a description for error messages, and an elementwise test."""

    text: str
    contains: Callable[[Numbers], Numbers]


FINITE = Domain("finite", lambda x: abs(x) < math.inf)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < math.inf))
NONNEGATIVE = Domain("at least 0 and finite", lambda x: (x >= 0) & (x < math.inf))
COUNT = Domain("at least 1 and finite", lambda x: (x >= 1) & (x < math.inf))
PROBABILITY = Domain("in [0, 1]", lambda x: (x >= 0) & (x <= 1))
POSITIVE_PROBABILITY = Domain("in (0, 1]", lambda x: (x > 0) & (x <= 1))
CONFIDENCE = Domain("in (0, 1)", lambda x: (x > 0) & (x < 1))

# Default domains of the argument names that all formulas share.
_DOMAINS = {"n": COUNT, "delta": CONFIDENCE, "epsilon": POSITIVE, "width": POSITIVE}


class _Functions:
    """Dispatches each call to `jax.numpy` if an argument is a JAX array, and to NumPy otherwise.

    So even when n is traced, the log of a concrete δ = 1e-60 is taken in float64, where δ does not
    underflow.
    """

    def __getattr__(self, name: str) -> Callable[..., Numbers]:
        return lambda *args, **kwargs: getattr(jnp if in_jax(*args) else np, name)(*args, **kwargs)


xp = _Functions()


def in_jax(*values: Any) -> bool:
    return any(isinstance(value, jax.Array) for value in values)


def on_host(name: str, value: Any) -> np.ndarray:
    """Converts `value` to a float64 NumPy array. Raises an `InputError` if it is not real."""
    # NumPy would read "3" as a number, and a NamedTuple result as an array of its fields.
    if not isinstance(value, str | bytes | None) and not hasattr(value, "_fields"):
        try:
            if not np.iscomplexobj(value):
                return np.asarray(value, np.float64)
        except (OverflowError, TypeError, ValueError):
            pass
    raise InputError(f"{name} must be a real number or an array, not this {type(value).__name__}")


def checked(name: str, value: Any, domain: Domain) -> Numbers:
    """Validates `value` against `domain`.

    A concrete value is returned in float64, or raises an `InputError`. A traced one is returned
    with NaN wherever it is outside the domain.
    """
    if is_traced(value) and not hasattr(value, "_fields"):
        traced = jnp.asarray(value, float)
        return traced * jnp.where(domain.contains(traced), 1.0, jnp.nan)
    array = on_host(name, value)
    if not np.all(inside := domain.contains(array)):
        raise InputError(f"{name} must be {domain.text}, not {array[~inside].flat[0]:g}")
    return array


def require(condition: Numbers, message: str) -> None:
    """Raises an `InputError` unless `condition` is traced, or is true everywhere."""
    if not is_traced(condition) and not np.all(condition):
        raise InputError(message)


def broadcast(arrays: dict[str, Numbers]) -> dict[str, Numbers]:
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(f"these shapes do not broadcast: {shapes}") from None
    return {name: xp.broadcast_to(array, shape) for name, array in arrays.items()}


def formula(
    *, lower_limit: bool = False, **domains: Domain
) -> Callable[[Callable[Arguments, Numbers]], Callable[Arguments, Numbers]]:
    """Decorates a formula so that its numeric arguments are validated and broadcast.

    Concrete JAX arrays are computed in float64 too, and give a JAX array rounded to the safe side.

    Args:
        lower_limit: Whether the result is a lower bound, to be rounded down and not up.
        **domains: The domain of each argument, by name. They add to or override `_DOMAINS`.
    """

    def decorate(function: Callable[Arguments, Numbers]) -> Callable[Arguments, Numbers]:
        signature, known = inspect.signature(function), _DOMAINS | domains

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Numbers:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = {name: value for name, value in bound.arguments.items() if name in known}
            arrays = broadcast({name: checked(name, x, known[name]) for name, x in given.items()})
            bound.arguments.update(arrays)
            # Both sides of a `where` are computed, so NumPy would warn of the side not taken.
            with np.errstate(all="ignore"), separate_sums():
                result = function(*bound.args, **bound.kwargs)
                if is_traced([result, arrays]):
                    # A comparison inside the formula may have turned a NaN into a number.
                    for array in filter(is_traced, arrays.values()):
                        result = result * jnp.where(jnp.isnan(array), jnp.nan, 1.0)
                    return result
                result = np.asarray(result, np.float64)
                return to_jax(result, lower_limit) if in_jax(*given.values()) else result[()]

        return call

    return decorate


def to_jax(exact: np.ndarray, down: bool) -> jax.Array:
    """Casts float64 to JAX's default float type, rounding up, or down if `down`."""
    nearest = exact.astype(jnp.result_type(float))
    inward = nearest > exact if down else nearest < exact
    outward = np.nextafter(nearest, -math.inf if down else math.inf)
    return jnp.asarray(np.where(inward, outward, nearest))


def capped(bound: Numbers) -> Numbers:
    """Caps a probability bound at 1. A NaN, from 0/0 at ε = 0, also becomes 1."""
    return xp.where(bound < 1, bound, 1.0)


def whole_size(size: Numbers) -> Numbers:
    """Rounds a sample size up to a whole number, at least 1, with a straight-through derivative."""
    # Rounding error must not turn a size of exactly 400 into 401.
    size = xp.maximum(size * (1 - 1e-14), 1.0)
    return _ceiling(size) if in_jax(size) else np.ceil(size)


@jax.custom_jvp
def _ceiling(x: jax.Array) -> jax.Array:
    return jnp.ceil(x)


_ceiling.defjvps(lambda tangent, result, x: tangent)


def repeat(count: int, step: Callable[[Numbers, State], State], state: State) -> State:
    """`jax.lax.fori_loop`, or a Python loop if the state is on the host."""
    if in_jax(*jax.tree.leaves(state)):
        return jax.lax.fori_loop(0, count, step, state)
    for index in range(count):
        state = step(index, state)
    return state
