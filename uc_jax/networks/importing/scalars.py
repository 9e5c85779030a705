"""Tells the constants in a model's code from scalars that it may have learnt.

Neither kind is a weight, so a prior keeps both. A learnt one would make it depend on the data.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from uc_jax.networks.importing.program import Translation

# Those of GELU and its approximations, of SELU, and of the scaling of bytes.
_KNOWN = (
    *(0.5, 1, math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1.702),
    *(1.6732632423543772, 1.0507009873554805, 1 / 6, 127.5, 1 / 127.5, 255, 1 / 255),
)
_LARGEST_EPSILON = 1.001e-3
# From here on, a number fills a mask.
_MASKED = 1e4
# Operations whose numbers are settings, such as an exponent, a limit or a rate.
_WITH_SETTINGS = {"pow", "clip", "clamp", "max", "min", "pad", "where", "dropout", "range"}
_ATTENTION = {"softmax", "_softmax", "attention", "scaled_dot_product_attention"}
_PRODUCTS = {"matmul", "bmm", "einsum"}


def learnt_scalars(program: Translation, held: Mapping[str, str]) -> dict[str, str]:
    """Finds the float constants and attributes of one entry that may have been learnt.

    A number from the code must be round. One that the model holds under a name of its own may
    have been learnt even so, unless both its value and its place are those of a usual formula.

    Args:
        program: the model.
        held: the model's own name for each constant that it holds, by its name in the program.

    Returns:
        What to call each in a message, by its name in the program.
    """
    kinds = [node.operation for node in program.nodes]
    attends = any(x in _ATTENTION and _PRODUCTS & set(kinds[i:]) for i, x in enumerate(kinds))
    readers: dict[str, set[str]] = {}
    found = {}
    for node in program.nodes:
        for name in node.reads:
            readers.setdefault(name, set()).add(node.operation)
        for name, x in node.options.items():
            number = x.item() if _is_scalar(x) else x
            if isinstance(number, float) and not _is_round(abs(number)):
                found[f"{node.scope}.{name}"] = f"{name!r} of {node.scope}"
    numbers = {k: x.item() for k, x in program.constants.items() if k in readers and _is_scalar(x)}
    # Between these sizes, and in arithmetic, a number can shape what the model predicts.
    free = {
        name
        for name, x in numbers.items()
        if name in held and _LARGEST_EPSILON < abs(x) < _MASKED and readers[name] - _WITH_SETTINGS
    }
    for name, x in numbers.items():
        is_usual = _is_known(x) or (attends and _is_root(x))
        if (name in free and not is_usual) or not (is_usual or _is_round(abs(x))):
            found[name] = repr(held.get(name, name))
    return found


def _is_scalar(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.size == 1 and x.dtype.kind == "f"


def _is_close(x: float, to: float) -> bool:
    return math.isclose(x, to, rel_tol=3e-7)


def _is_known(x: float) -> bool:
    return any(_is_close(x, known) for known in _KNOWN)


def _is_round(x: float) -> bool:
    """Whether it has three digits, or is a known constant, a power of 2, zero, tiny or huge."""
    return not 1e-30 < x < 1e30 or _is_known(x) or math.log2(x).is_integer() or has_three_digits(x)


def has_three_digits(x: float) -> bool:
    """Whether a positive number, its square or the inverse of either has three digits."""
    return any(_is_close(x**power, float(f"{x**power:.3g}")) for power in (1, -1, 2, -2))


def _is_root(x: float) -> bool:
    """Whether it is the scale of attention with heads of some size, or the square root of that."""
    sizes = (x**power for power in (2, -2, -4)) if 1e-2 < x < 1e2 else ()
    return any(2 <= round(d) <= 1024 and math.isclose(d, round(d), rel_tol=6e-7) for d in sizes)
