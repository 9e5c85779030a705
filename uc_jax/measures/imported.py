"""Compares an imported model with its source, on a sample of the user's own points."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit_by_jaxpr
from uc_jax.data.inputs import Inputs, batches
from uc_jax.data.several import as_given, as_stored
from uc_jax.graph.program import flatten
from uc_jax.networks.importing.source import Source, source_of

# The sample has this share of the points, or more if their weights add up to less than `_WORK`.
_SHARE, _WORK = 1 / 64, 2**26
_FEWEST, _MOST = 8, 512
# It also has this many of the points with the largest entries, and with the largest integers.
_EXTREMES = 4
_BATCH_ENTRIES = 2**22
_ARITHMETIC = {"add", "sub", "mul", "integer_pow", "cumsum", "reduce_sum", "reduce_prod"}


def require_same_as_source(apply_fn: Any, **points: Inputs | None) -> None:
    """Refuses a function from PyTorch or ONNX that does not give its source's outputs.

    The source computes in its own types, on the points as the user stored them, so the loss of
    float64 or int64 shows. The sample is spread over the points. Those with the largest entries,
    and those from which the model computes the largest integers, are always in it. Any other
    function passes.

    Args:
        apply_fn: the function, as `as_function` gives it.
        **points: each set of inputs, or None, under the name that a message is to use.
    """
    if not (source := source_of(apply_fn)):
        return
    for name, x in points.items():
        if x is None:
            continue
        entries = math.prod(x.shape[1:])
        size = max(_BATCH_ENTRIES // entries, 1)
        count = max(_SHARE * len(x), _WORK / (source.weights + 64 * entries))
        rows = np.arange(len(x))
        if (count := int(np.clip(count, _FEWEST, _MOST))) < len(x):
            spread = np.random.default_rng(0).choice(len(x), count, replace=False)
            largest = _largest_numbers(source, x)
            sizes = np.concatenate([largest(batch) for batch in batches(name, x, size)])
            rows = np.union1d(spread, np.argsort(sizes, axis=0)[-_EXTREMES:])
        for part in np.array_split(rows, -(-len(rows) // size)):
            # A NaN is refused with the number of its point, when the function runs on it.
            if np.isfinite(batch := x[part]).all():
                places = [f"point {row} of {name}" for row in part]
                source.require_same(as_stored(x, part), as_given(x, batch), places)


def _largest_numbers(source: Source, x: Inputs) -> Callable[[np.ndarray], np.ndarray]:
    """For each point: its largest entry, and the largest integer that the model computes."""
    traced = jax.make_jaxpr(lambda row: source.function(tuple(source.listed(as_given(x, row)))))
    program = flatten(traced(x[:1]))
    of_integers = [op for op in program.operations if jnp.issubdtype(op.result.dtype, jnp.integer)]

    def largest_integer(row: Any) -> jax.Array:
        values, sizes = program.values([row[None]]), [jnp.float32(0)]
        for operation in of_integers:
            # In floats, a result that would overflow keeps its size.
            floats = [jnp.asarray(values[i], jnp.float32) for i in operation.inputs]
            if operation.name in _ARITHMETIC:
                sizes.append(abs(operation.run(*floats)[0]).max(initial=0))
            elif operation.name == "convert_element_type":
                sizes.append(abs(floats[0]).max(initial=0))
        return jnp.stack(sizes).max()

    compiled = jit_by_jaxpr(jax.vmap(largest_integer))

    def largest(batch: np.ndarray) -> np.ndarray:
        rows = batch.reshape(len(batch), -1)
        sizes = [np.maximum(rows.max(axis=1).astype(float), -rows.min(axis=1).astype(float))]
        return np.stack(sizes + ([compiled(batch)] if of_integers else []), axis=1)

    return largest
