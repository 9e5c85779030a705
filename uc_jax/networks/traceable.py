"""A user's model and inputs, where the weights or the inputs may be tracers."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from uc_jax._checks import InputError
from uc_jax._tracing import is_traced
from uc_jax.networks.frameworks import as_function
from uc_jax.networks.function import ApplyFn, in_native_order, of_weights, trace, weight_leaves
from uc_jax.networks.importing import is_torch_module
from uc_jax.networks.mlp import Params


def as_batch(x: Any) -> tuple[Any, int]:
    """An array, or a dict or tuple of several, and the number of points, checked if concrete."""

    def checked(part: Any) -> Any:
        if is_traced(part):
            return jax.numpy.asarray(part)
        array = in_native_order(np.asarray(part))
        if array.dtype.kind in "OSUMmc" or not np.isfinite(array).all():
            raise InputError("x must hold numbers, and be finite")
        return part if isinstance(part, jax.Array) else array

    if isinstance(x, Mapping):
        x = {name: checked(part) for name, part in x.items()}
    elif isinstance(x, tuple) and all(getattr(part, "shape", ()) for part in x):
        x = tuple(map(checked, x))
    else:
        x = checked(x)
    lengths = {len(part) if part.ndim and part.size else 0 for part in jax.tree.leaves(x)}
    if len(lengths) != 1 or 0 in lengths:
        raise InputError("x must hold at least one point, and equally many in each of its arrays")
    return x, lengths.pop()


def as_traceable(
    model: Any, params: Params, other: Params, x: Any
) -> tuple[ApplyFn, Params, Params]:
    """`as_function`, for inputs that may be many or traced. PyTorch's example must be concrete."""

    def first_two(part: Any) -> np.ndarray:
        if is_traced(part):
            return np.ones((2, *part.shape[1:]), part.dtype)
        rows = np.asarray(part)[np.arange(2) % len(part)]
        return rows.astype(jax.dtypes.canonicalize_dtype(rows.dtype))

    are_arrays = all(isinstance(part, jax.Array | np.ndarray) for part in jax.tree.leaves(x))
    if is_torch_module(model) and are_arrays:
        x = jax.tree.map(first_two, x)
    return as_function(model, params, other, x)


def logits_of(apply_fn: ApplyFn, params: Params, x: Any) -> jax.Array:
    """The outputs at full precision, before any last softmax or sigmoid."""
    function, weights = of_weights(apply_fn, params), weight_leaves(params)
    first, *rest = jax.tree.leaves(x)

    def of_first(weights: list[Any], first: Any) -> Any:
        return function(weights, jax.tree.unflatten(jax.tree.structure(x), [first, *rest]))

    program = trace(of_first, weights, first)
    shapes = [value.shape for value in program.out_avals]
    if len(shapes) != 1 or (shapes[0] or (1,))[0] != len(first):
        raise InputError(
            f"the model must give one array with a row for each of {len(first)} points, "
            f"not {', '.join(map(str, shapes))}"
        )
    return jaxpr_as_fun(program)(*weights.values(), first)[0]
