"""Checks of concrete arguments, with messages that name them."""

import errno
import math
import re
import sys
from collections.abc import Collection
from typing import Any

# How pandas, zlib, Arrow, C++, PyTorch, ONNX Runtime and XLA say it.
_NO_MEMORY = re.compile(
    r"out of memory|not enough memory|(cannot|can't|unable to|failed to) allocate|bad_alloc|"
    r"resource_exhausted|(m|re)alloc of size|memory allocation|memoryerror|error -4 while",
    re.IGNORECASE,
)


class InputError(ValueError):
    """An argument, a flag or a results folder that cannot be used. The message is one line."""


def whole(name: str, value: Any, low: int, high: int) -> int:
    """Returns `value` as an int, if it is a whole number in [low, high]. 1e5 counts as one."""
    try:
        if not isinstance(value, bool) and low <= value <= high and value == int(value):
            return int(value)
    except TypeError:
        pass
    refuse_tracer(name, value)
    raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")


def real(
    name: str, value: Any, low: float, high: float = math.inf, *, allow_low: bool = False
) -> float:
    """Returns `value` as a float, if it is in (low, high), or [low, high) with `allow_low`."""
    try:
        if low < value < high or (allow_low and value == low):
            return float(value)
    except TypeError:
        pass
    refuse_tracer(name, value)
    interval = f"{'[' if allow_low else '('}{low:g}, {high:g})"
    raise InputError(f"{name} must be a number in {interval}, not {value!r}")


def refuse_tracer(name: str, value: Any) -> None:
    # If JAX was never imported, nothing is traced.
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer):
        raise InputError(f"{name} cannot be traced: give a Python number, static under jax.jit")


def one_of(name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def at_most(what: str, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        raise InputError(f"{what} is {size:,}, past the limit of {limit:,}{advice}")


def first_line(error: Exception) -> str:
    """An exception's type and the first line of its message, to quote in an `InputError`."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def is_out_of_memory(error: BaseException | None, ignoring: str = "") -> bool:
    """Whether the error, or one that it wraps, says so. `ignoring` is a file name in its text."""
    if error is None:
        return False
    said = _NO_MEMORY.search(str(error).replace(ignoring, ""))
    if said or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    return is_out_of_memory(error.__cause__ or error.__context__, ignoring)


def assign(frozen: object, **values: Any) -> None:
    """Stores checked values in a frozen dataclass, so that equal configs compare and hash equal."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
