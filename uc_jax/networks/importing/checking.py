"""Makes a program take any batch size, and compares it with the model that it came from."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import jit_by_jaxpr
from uc_jax.networks.function import ApplyFn, NotFinite
from uc_jax.networks.importing.program import Translation, arrange, in_order, read_as_sizes
from uc_jax.networks.importing.remainders import hashes_integers, with_exact_remainders
from uc_jax.networks.importing.source import REMEDY, Source, in_batches, source_of
from uc_jax.networks.importing.torch_module import from_tensor
from uc_jax.networks.mlp import Params

TOLERANCE = 1e-4
# The most outputs that are compared at a time. A language model has millions for each point.
_MANY_OUTPUTS = 2**22
Run = Callable[[Params, Sequence[jax.Array]], jax.Array]


def as_numpy(x: Any) -> Any:
    """Converts a batch, or a dict or tuple of batches, to NumPy."""
    if isinstance(x, Mapping):
        return {name: as_numpy(array) for name, array in x.items()}
    if isinstance(x, tuple):
        return tuple(map(as_numpy, x))
    array = from_tensor(x) if hasattr(x, "detach") else np.asarray(x)
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise InputError("example must be a batch of numbers, or a dict or a tuple of batches")
    return array


def probe(batch: np.ndarray, fixed: int | None = None) -> np.ndarray:
    """A few examples to compare on, which differ even if `batch` is one row or all zeros.

    Their number is not `fixed`, the one batch size that the source takes.
    """
    rows = batch[np.arange(4 if fixed == 3 else 3) % len(batch)]
    generator = np.random.default_rng(0)
    for index in range(1, len(rows)):
        if any(np.array_equal(rows[index], row) for row in rows[:index]):
            if rows.dtype.kind == "f":
                rows[index] += generator.random(rows.shape[1:]) * (abs(rows[0]).max() or 1)
            elif rows.ndim > 1:
                # Other integers might not be in the vocabulary.
                rows[index] = np.roll(rows[index], index)
    if rows.dtype.kind != "f" and rows.ndim > 1 and (rows == 1).all():
        rows[-1, ..., 1 + rows.shape[-1] // 2 :] = 0  # A mask that hides nothing tests nothing.
    return rows


def checked(
    program: Translation,
    params: Params,
    rows: Sequence[np.ndarray],
    expected: np.ndarray,
    fixed: int | None,
    source: Source,
) -> tuple[ApplyFn, Params]:
    """Builds `(apply_fn, params)`, if the program gives the source's outputs.

    Args:
        program: the translated model.
        params: its weights, by collection.
        rows: a `probe` for each input.
        expected: the source's outputs on them.
        fixed: the batch size that is written into the program, if there is one.
        source: the model itself. The function carries it, for the check on the user's points.
    """
    if expected.shape[:1] != rows[0].shape[:1]:
        raise InputError(
            f"the model's output has shape {expected.shape} for {len(rows[0])} examples: "
            "its first axis must be the batch"
        )
    if not np.isfinite(expected).all():
        raise NotFinite("the model gives a NaN or an infinity on the example")
    params = {
        collection: {name: jax.device_put(array) for name, array in arrays.items()}
        for collection, arrays in params.items()
        if arrays or collection == "params"
    }
    batch = int(np.clip(_MANY_OUTPUTS // max(expected.size, 1) * len(expected), 1, source.batch))
    failures, program = [], with_exact_remainders(program)
    for run in _candidates(program, fixed):
        apply_fn = _as_apply_fn(program, run)
        compiled = jit_by_jaxpr(apply_fn)
        try:
            _compare(compiled, params, tuple(rows), expected, fixed)
        except InputError as error:
            failures.append(error)
        else:
            # The caller may change the dicts that it gets.
            own = {collection: dict(arrays) for collection, arrays in params.items()}
            vars(apply_fn)["source"] = dataclasses.replace(
                source,
                arrays=_tables(program),
                weights=sum(x.size for x in jax.tree.leaves(params)),
                listed=lambda x: in_order(program.inputs, x),
                function=functools.partial(apply_fn, own),
                compiled=functools.partial(
                    in_batches, functools.partial(compiled, own), min(batch, len(rows[0]))
                ),
                batch=batch,
            )
            return apply_fn, params
    # Of the two candidates, report on the one that runs the program as it was written.
    raise failures[-1 if fixed else 0]


def _as_apply_fn(program: Translation, run: Run) -> ApplyFn:
    hashes = hashes_integers(program)

    def apply_fn(params: Params, x: Any) -> jax.Array:
        output, source = run(params, arrange(program.inputs, x)), source_of(apply_fn)
        # Outside jit the points can be seen, and 32 bits may be too few for them.
        if source and (source.is_double or hashes) and not isinstance(output, jax.core.Tracer):
            arrays = tuple(map(np.asarray, in_order(program.inputs, x)))
            source.require_same(arrays, arrays, [f"point {i}" for i in range(len(output))])
        return output

    return apply_fn


def _tables(program: Translation) -> dict[str, np.ndarray]:
    """The constants of several entries that the program computes with."""
    sizing = read_as_sizes(program.nodes)
    read = set().union(*(node.reads for node in program.nodes)) - sizing
    return {name: x for name, x in program.constants.items() if name in read and x.size > 1}


def _compare(
    compiled: ApplyFn, params: Params, rows: Any, expected: np.ndarray, fixed: int | None
) -> None:
    # The shapes alone, at a batch size beyond any that the program may have written into it.
    size = (fixed or 0) + 7
    large = tuple(jax.ShapeDtypeStruct((size, *x.shape[1:]), jax.typeof(x).dtype) for x in rows)
    if (shape := jax.eval_shape(compiled, params, large).shape) != (size, *expected.shape[1:]):
        raise InputError(f"the imported model's output has shape {shape} for {size} examples")
    scale = float(abs(expected).max()) or 1.0
    whole = np.asarray(compiled(params, rows))
    if whole.shape != expected.shape:
        raise InputError(f"the imported model gives shape {whole.shape}, not {expected.shape}")
    if not (error := _difference(whole, expected) / scale) <= TOLERANCE:
        raise InputError(
            f"the imported model's outputs differ from the source's by {error:.1e}, relative, "
            f"past the limit of {TOLERANCE:.0e}: {REMEDY}"
        )
    last: Any = tuple(x[-1:] for x in rows)
    alone = np.asarray(compiled(params, last))
    if (
        alone.shape != whole[-1:].shape
        or not _difference(alone, expected[-1:]) <= TOLERANCE * scale
    ):
        raise InputError("the model's output for an example depends on the rest of its batch")


def _difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest, taken a point at a time, since a language model's outputs are large."""
    pairs = zip(found, expected, strict=True)
    return np.max([abs(np.subtract(a, b, dtype=np.float32)).max() for a, b in pairs])


def _candidates(program: Translation, fixed: int | None) -> Iterator[Run]:
    """Yields ways to run the program on any batch, the one with the plainest jaxpr first."""
    yield (_with_free_reshapes(program, fixed) if fixed else program).run
    # Even a program with an open batch size may fail on one example, if it squeezes every axis.
    yield _in_groups(program, fixed or 2)


def _with_free_reshapes(program: Translation, fixed: int) -> Translation:
    """Guesses that a reshape of the data to `(fixed, ...)` means `(batch, ...)`."""

    def freed(reshape: Any) -> Any:
        def call(x: jax.Array, shape: Sequence[int], **options: Any) -> jax.Array:
            if len(shape) and shape[0] == fixed:
                shape = [len(x) if -1 in shape else -1, *shape[1:]]
            return reshape(x, shape, **options)

        return call

    data, nodes = {spec.value for spec in program.inputs}, []
    for node in program.nodes:
        if node.reads & data:
            data.update(node.writes)
            is_reshape = node.kind in ("Reshape", "aten.view.default")
            # A shape that is computed from the data follows the batch size already.
            if is_reshape and not node._replace(args=node.args[1:]).reads & data:
                node = node._replace(function=freed(node.function))
        nodes.append(node)
    return program._replace(nodes=nodes)


def _in_groups(program: Translation, size: int) -> Run:
    """Maps the program over groups of `size` examples. The last example fills the last group."""

    def grouped(x: jax.Array) -> jax.Array:
        if missing := -len(x) % size:
            x = jnp.concatenate([x, jnp.broadcast_to(x[-1:], (missing, *x.shape[1:]))])
        return x.reshape(-1, size, *x.shape[1:])

    def run(params: Params, arrays: Sequence[jax.Array]) -> jax.Array:
        result = jax.vmap(program.run, (None, 0))(params, [grouped(x) for x in arrays])
        return result.reshape(-1, *result.shape[2:])[: len(arrays[0])]

    return run
