"""The rule for arrays that shape a network and get no posterior.

They are part of the prior, for free. No test can show that one never saw the points, so it must be
plainly written by hand, or the user must vouch for it.
"""

import functools
import inspect
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from scipy import sparse

from uc_jax._checks import InputError
from uc_jax.data.inputs import to_numpy
from uc_jax.graph.program import flatten
from uc_jax.networks.importing.source import Source
from uc_jax.networks.statistics import is_optimizer_state

# The most entries of a constant that is taken for a shape or a list of axes.
_LONGEST_SHAPE = 8
# The numbers in the usual approximations of GELU.
_ACTIVATIONS = math.sqrt(2 / math.pi), 0.044715, 1.702
# More different single numbers than this, or more that are not round, are an array written out.
_MOST_NUMBERS, _MOST_UNEVEN = 128, 16
# How far into a function's closure arrays are sought: a pipeline's step's attribute is at 5.
_DEPTH = 6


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
        _require_by_hand({f"the model's array {name}": x for name, x in source.arrays.items()})
        return
    if any("callback" in operation.name for operation in program.operations):
        raise _refusal("what the model's callback holds")
    inner = (_constants_within(operation.params) for operation in program.operations)
    constants = [*program.constants.values(), *(x for each in inner for x in each)]
    _require_plain("the model's", [x for x in constants if not _is_key(x)])


def require_untrained_features(features: Any) -> None:
    """The same for a function of the inputs: the arrays that it closes over, or its object has."""
    _require_plain("the features'", list(_held_by(features, _DEPTH, set())))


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
    _require_by_hand(
        {f"{owner} {x.dtype} constant of shape {x.shape}": x for x in arrays if x.ndim}
    )
    if count := numbers_written_out(arrays):
        raise _refusal(f"{owner} list of {count:,} numbers")


def _require_by_hand(arrays: Mapping[str, np.ndarray]) -> None:
    for name, array in arrays.items():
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


def _held_by(value: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """The arrays and floats that a function or an object refers to."""
    if isinstance(value, float | np.floating) or sparse.issparse(value):
        yield value
    elif hasattr(value, "shape") and not isinstance(value, type) and not inspect.ismodule(value):
        yield from [value] * (to_numpy(value).dtype.kind in "biuf")
    elif depth and id(value) not in seen:
        seen.add(id(value))
        for part in _parts_of(value):
            yield from _held_by(part, depth - 1, seen)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, Mapping | list | tuple):
        return list(value.values() if isinstance(value, Mapping) else value)
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value := inspect.unwrap(value)):
        names = inspect.getclosurevars(value)
        # A library's own tables have not seen the user's points.
        is_library = "site-packages" in value.__code__.co_filename or value.__module__.startswith(
            "uc_jax."
        )
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [
            *names.nonlocals.values(),
            *([] if is_library else [*names.globals.values(), *defaults]),
        ]
    is_code = isinstance(value, type) or inspect.ismodule(value)
    return [] if is_code else list(getattr(value, "__dict__", {}).values())


def _is_written_by_hand(array: np.ndarray) -> bool:
    """Whether it is a shape, a count of positions, a mask, or a round number."""
    values = array.ravel().astype(float)
    if array.dtype.kind in "biu":
        is_shape = array.ndim < 2 and array.size <= _LONGEST_SHAPE and array.itemsize >= 4
        return (
            is_shape or array.size < 2 or set(np.diff(values)) in ({0}, {1}) or _is_triangle(array)
        )
    distinct = np.unique(values[(abs(values) < 1e30) & (values != 0)])
    if len(distinct) > 1 or not (len(np.unique(values)) <= 1 or _is_triangle(array)):
        return False
    # A trained float32 passes about once in 200 times.
    forms = (x**power for x in abs(distinct) for power in (1, -1, 2, -2))
    is_round = any(math.isclose(x, float(f"{x:.3g}"), rel_tol=3e-7) for x in forms)
    return is_round or all(np.isclose(x, _ACTIVATIONS, 3e-7, 0).any() for x in abs(distinct))


def _is_triangle(array: np.ndarray) -> bool:
    """Whether it is a causal mask: one value above the diagonal, and one elsewhere."""
    if array.ndim < 2:
        return False
    lower = np.broadcast_to(np.tri(*array.shape[-2:]) > 0, array.shape)
    return all(len(np.unique(array[part])) <= 1 for part in (lower, ~lower))
