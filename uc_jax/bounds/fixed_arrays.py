"""Refuses constants in a model that may have been trained on the data.

An array that is not a weight gets no posterior, and so costs nothing in a certificate. No test can
show that it is independent of the data. It must therefore look written by hand, as a mask or a
range does, or the user must declare it independent.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from uc_jax._checks import InputError
from uc_jax.bounds.closures import UNKNOWN, held_by
from uc_jax.data.inputs import to_numpy
from uc_jax.graph.program import flatten
from uc_jax.networks.importing.scalars import has_three_digits
from uc_jax.networks.importing.source import Source
from uc_jax.networks.statistics import is_optimizer_state

# The most entries of a constant that is taken for a shape or a list of axes.
_LONGEST_SHAPE = 8
# The numbers in the usual approximations of GELU.
_ACTIVATIONS = math.sqrt(2 / math.pi), 0.044715, 1.702
# More different single numbers than this, or more that are not round, are an array written out.
_MOST_NUMBERS, _MOST_UNEVEN = 128, 16


def require_untrained_model(
    traced: ClosedJaxpr,
    weights: Mapping[str, Any],
    statistics: Collection[str],
    source: Source | None,
) -> None:
    """Refuses a model with an array that gets no posterior, and may have been trained.

    Args:
        traced: the model, as a function of its weights and a batch.
        weights: its floating-point leaves, by name. Other leaves are constants of `traced`.
        statistics: the names of the running statistics among those.
        source: what it was imported from, if it was.
    """
    program = flatten(traced)
    read = {number for operation in program.operations for number in operation.inputs}
    for number, (name, array) in enumerate(weights.items()):
        # Running statistics are vectors, and the guard on the initial weights resets them.
        is_fixed = is_table(array) if name in statistics else is_optimizer_state(name)
        if is_fixed and number in read and np.ptp(np.asarray(array)):
            raise _refusal(f"the buffer {name!r}")
    if source:
        for name in source.learnt:
            raise _refusal(f"the number {name}")
        for name, array in source.arrays.items():
            _require_by_hand(f"the model's array {name}", array)
        return
    if any("callback" in operation.name for operation in program.operations):
        raise _refusal("what the model's callback holds")
    inner = (_constants_within(operation.params) for operation in program.operations)
    constants = [*program.constants.values(), *(x for each in inner for x in each)]
    _require_plain("the model's", [x for x in constants if not _is_key(x)])


def require_untrained_features(features: Any) -> None:
    """The same for a function of the inputs: the arrays that it closes over, or its object has."""
    held = list(held_by(features))
    if any(x is UNKNOWN for x in held):
        raise _refusal("what the features' function reads or holds")
    _require_plain("the features'", held)


def numbers_written_out(constants: Iterable[Any]) -> int:
    """How many different single numbers there are, if they are too many to be chosen by hand."""
    single = (np.asarray(x) for x in constants if not np.ndim(x) and not _is_key(x))
    numbers = {float(x) for x in single if jnp.issubdtype(x.dtype, jnp.floating)}
    uneven = sum(not _is_written_by_hand(np.array(x)) for x in numbers)
    return len(numbers) if uneven > _MOST_UNEVEN or len(numbers) > _MOST_NUMBERS else 0


def is_table(array: Any) -> bool:
    """Whether it is more than a vector."""
    return array.size > max(array.shape, default=1)


def _is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def _require_plain(owner: str, constants: list[Any]) -> None:
    arrays = list(map(to_numpy, constants))
    for array in arrays:
        if array.ndim:
            _require_by_hand(f"{owner} {array.dtype} constant of shape {array.shape}", array)
    if count := numbers_written_out(arrays):
        raise _refusal(f"{owner} list of {count:,} numbers")


def _require_by_hand(name: str, array: np.ndarray) -> None:
    if not _is_written_by_hand(array):
        raise _refusal(name)


def _refusal(what: str) -> InputError:
    return InputError(
        f"{what} cannot be drawn afresh, and may have been trained, as a quantised weight, a "
        "pruning mask or a learnt temperature is: make it a floating-point weight, or "
        "--pretrained vouches that it never saw these points"
    )


def _constants_within(params: Mapping[str, Any]) -> Iterator[Any]:
    """Those in the bodies of a loop or a branch."""
    for called in jax.tree.leaves(params):
        yield from getattr(called, "consts", ())
        for equation in getattr(called, "eqns", ()):
            yield from (x.val for x in equation.invars if isinstance(x, Literal))
            yield from _constants_within(equation.params)


def _is_written_by_hand(array: np.ndarray) -> bool:
    """Whether it is a shape, a range, a mask, the identity, or a few round numbers."""
    values = array.ravel().astype(float)
    is_short = not is_table(array) and array.size <= _LONGEST_SHAPE
    is_identity = array.ndim == 2 and np.array_equal(array, np.eye(*array.shape))
    is_plain = _is_triangle(array) or is_identity
    if array.dtype.kind in "biu":
        is_shape = is_short and array.ndim < 2 and array.itemsize >= 4
        return is_shape or array.size < 2 or set(np.diff(values)) in ({0}, {1}) or is_plain
    finite = values[abs(values) < 1e30]
    if is_short or is_plain or len(np.unique(values)) <= 1:
        return all(map(_is_round, np.unique(abs(finite[finite != 0]))))
    if len(finite) < len(values):
        return False
    even = np.linspace(values[0], values[-1], len(values))
    is_range = np.allclose(values, even, rtol=0, atol=1e-6 * abs(values).max())
    return is_range and all(_is_round(abs(x)) for x in values[[0, -1]] if x)


def _is_round(number: float) -> bool:
    """A trained float32 passes about once in 200 times."""
    is_known = bool(np.isclose(number, _ACTIVATIONS, 3e-7, 0).any())
    return is_known or (number > 1e-100 and has_three_digits(number))


def _is_triangle(array: np.ndarray) -> bool:
    """Whether it is a causal mask: one value above the diagonal, and one elsewhere."""
    if array.ndim < 2:
        return False
    lower = np.broadcast_to(np.tri(*array.shape[-2:]) > 0, array.shape)
    return all(len(np.unique(array[part])) <= 1 for part in (lower, ~lower))
