"""Runs a model's frozen prefix once for each point, and gives its tail as a model on the result."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError, at_most
from uc_jax._jax import accelerator_bytes, jit_by_jaxpr, paced, separate_sums, trace_afresh
from uc_jax.data.inputs import Inputs, as_inputs, batches, chunk_size
from uc_jax.data.several import EXACT, packing_of
from uc_jax.graph import cuts
from uc_jax.graph.program import Program, flatten
from uc_jax.measures.sequences import bucketed, doubled
from uc_jax.networks.function import (
    ApplyFn,
    batch_entries,
    default_batch_size,
    filled,
    named_weights,
    of_weights,
)
from uc_jax.networks.importing.source import failing_as
from uc_jax.networks.mlp import Params
from uc_jax.networks.rewriting import at_full_precision
from uc_jax.pac_bayes.monte_carlo import StageProgress

# The most entries that are kept for all the points: 2 GB, or 16 GB if they are the inputs.
_KEPT_ENTRIES, _MOST_ENTRIES = 2**29, 2**32
# So many of them stay on the device between two copies to the host.
_FETCHED_ENTRIES = 2**25
# A CPU does about so many multiplications while a program for one more length compiles, and an
# accelerator so many times more.
_COMPILATION, _ACCELERATED = 2**36, 64
_MASK = "attention_mask"
# By default no text is cut shorter than this to save memory.
_NEVER_CUT = 128


class FrozenLayers:
    """A model, cut where its first trainable weight enters.

    Both parts are traced for one point and mapped over a batch. The cut follows from shapes alone.

    Args:
        apply_fn: the whole model.
        params: all its weights.
        trainable: the name that the tail has for each trainable weight, by its path in `params`.
        x: inputs of the form that the model takes.
        points: how many points the prefix is to be kept for. If its values are too large for that,
            the tail starts earlier, and at the worst from the input.
        longest: gives the longest text's length. With it, a tail that works on every token is for
            texts that are padded to the least length that cuts none, and not as in `x`.

    Attributes:
        params: the trainable weights that the output depends on: a tree for `tail`.
        read: the paths of all the weights that it depends on.
        cut: the values that the prefix gives, and the operations that follow.
        cost: an estimate of the tail's time for a point, in multiplications.
        entries: how many numbers the tail computes for a point.
        tokens: the padded length, if the inputs are tokens with an attention mask, and else 0.
        lengths: those that it was picked from, if it was.
    """

    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Params,
        trainable: Mapping[str, str],
        x: Inputs,
        points: int,
        longest: Callable[[], int] | None = None,
    ) -> None:
        self._function, self._tree, self._packing = apply_fn, params, packing_of(x)
        self._weights, self._like = named_weights("the model", params), x[:1]
        numbered = enumerate(self._weights)
        self._names = {number: trainable[path] for number, path in numbered if path in trainable}
        self._most = _KEPT_ENTRIES // points
        names, shapes, _ = self._packing or (None, (), ())
        is_text = _MASK in (names or ()) and len(set(shapes)) == 1 and len(shapes[0]) == 1
        self.tokens = shapes[0][0] if is_text else 0
        self._traced = functools.cache(self._trace)
        self._compiled = functools.cache(self._compile)
        self.lengths = self._padded_lengths() if longest else []
        if longest and self.lengths:
            self.tokens = self.lengths[np.searchsorted(self.lengths[:-1], longest())]
        self._program, self.cut = program, cut = self._traced(self.tokens)

        advice = (
            ": lower --image_size or --max_tokens, train only later layers, or give fewer points"
        )
        at_most("the entries that training must hold", points * cut.width, _MOST_ENTRIES, advice)

        given, made = self._given(program), {x for op in cut.tail for x in op.outputs}
        read = {x for op in cut.tail for x in op.inputs} - made - cut.values.keys()
        self._used = {number: name for number, name in self._names.items() if number in read}
        self.params = {name: given[number] for number, name in self._used.items()}
        # What follows from frozen weights alone, such as a transposed kernel, is computed once.
        derived = sorted(read - given.keys())
        compute = jit_by_jaxpr(lambda: cuts.evaluate(program.operations, given, derived))
        self._fixed = given | dict(zip(derived, compute() if derived else [], strict=True))
        inputs = {x for op in program.operations for x in op.inputs}
        self.read = [path for number, path in enumerate(self._weights) if number in inputs]
        self.cost = max(cuts.cost(cut.tail), 1)
        self.entries = 1 + sum(x.result.size for x in cut.tail if not x.keeps_order())

    @separate_sums()
    def tail(self, params: Params, features: Any) -> jax.Array:
        """The model's outputs, for the trainable weights by name and a batch from `prefix`."""
        weights = {number: jnp.asarray(params[name]) for number, name in self._used.items()}

        def one(row: jax.Array) -> jax.Array:
            values, start = self._fixed | weights, 0
            for variable, aval in self.cut.values.items():
                part = row if aval.size == row.size else row[..., start : start + aval.size]
                values[variable] = part.reshape(aval.shape).astype(aval.dtype)
                start += aval.size
            return cuts.evaluate(self.cut.tail, values, [self._program.output])[0]

        # Unmapped, it is the model's own program, in which dense layers can be found.
        if len(features := jnp.asarray(features)) == 1:
            return one(features)
        outputs = jax.vmap(one)(features)
        return outputs.reshape(len(features), *outputs.shape[2:])

    def prefix(self, x: Any, progress: StageProgress | None = None) -> np.ndarray:
        """The cut's values as a float32 row for each point. Equal inputs give equal bits.

        `x` is `Inputs` or their packed rows. It is read a batch at a time.
        """
        x, digests, used = as_inputs("x", x), list[str](), list[np.ndarray]()
        for batch in batches("x", x, chunk_size(x)):
            digests += [hashlib.sha256(row.tobytes()).hexdigest() for row in batch]
            used.append(self._tokens_used(batch))
        _, first, inverse = np.unique(digests, return_index=True, return_inverse=True)
        rows, found = np.sort(first), np.empty((len(x), self.cut.width), np.float32)
        lengths, done = self._bucketed(x, rows, np.concatenate(used)[rows]), 0

        def tell(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress("frozen layers", done, len(rows))

        for length in np.unique(lengths).tolist():
            for part, values in self._stretches(x, rows[lengths == length], length, tell):
                found[part] = values
        copies = np.flatnonzero(first[inverse] != np.arange(len(x)))
        found[copies] = found[first[inverse[copies]]]
        return found

    def _padded_lengths(self) -> list[int]:
        """The lengths to pick from for a tail that works on every token, and else none.

        They go up to the model's own length, or the longest that leaves room to keep the prefix.
        """
        lengths = doubled((16, 24), self.tokens)
        try:
            cut_at = {length: self._traced(length)[1] for length in lengths}
        except InputError:
            return []
        if cuts.cost(cut_at[lengths[0]].tail) == cuts.cost(cut_at[self.tokens].tail):
            return []
        return [x for x in lengths if x <= _NEVER_CUT or not cut_at[x].is_forced]

    def _stretches(
        self, x: Inputs, rows: np.ndarray, length: int, tell: Callable[[int], None] = lambda _: None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields runs of these rows, each with its values when it is padded to this length."""
        run, most = self._compiled(length)
        size = min(most, 2 ** (len(rows) - 1).bit_length())
        step = size * max(_FETCHED_ENTRIES // (size * self.cut.width), 1)

        def started(part: np.ndarray) -> jax.Array:
            tell(len(part))
            batch = filled(x[part], size)
            if length:
                batch = batch.reshape(size, -1, self.tokens)[..., :length].reshape(size, -1)
            return run(batch)

        for stretch in np.split(rows, range(step, len(rows), step)):
            results = paced(map(started, np.split(stretch, range(size, len(stretch), size))))
            if np.isnan(values := np.concatenate(jax.device_get([*results]))[: len(stretch)]).any():
                raise InputError(
                    "the frozen layers give a NaN, or a whole number past "
                    f"{EXACT:,}, on these inputs: rescale or renumber them"
                )
            yield stretch, values

    def _tokens_used(self, batch: np.ndarray) -> np.ndarray:
        """Each point's length without its padding on the right."""
        if not (self._packing and self._packing.names and self.tokens):
            return np.zeros(len(batch), int)
        mask = batch.reshape(len(batch), -1, self.tokens)[:, self._packing.names.index(_MASK)]
        return self.tokens - (mask[:, ::-1] != 0).argmax(axis=1)

    def _bucketed(self, x: Inputs, rows: np.ndarray, used: np.ndarray) -> np.ndarray:
        """The length at which each of the rows runs: one of a few, if padding changes nothing."""
        work = _COMPILATION * (_ACCELERATED if accelerator_bytes() else 1) * self.tokens
        affordable = work / max(cuts.cost(self._program.operations) - self.cost, 1)
        lengths = bucketed(used, doubled((8, 10, 12, 14), self.tokens), affordable)
        if (lengths == (whole := np.full(len(rows), self.tokens))).all():
            return whole
        try:
            shapes = {(*self._traced(n)[1].values.values(),) for n in {*lengths.tolist()}}
        except InputError:
            return whole
        if shapes != {(*self.cut.values.values(),)}:
            return whole
        # A model may ignore its mask, as when it takes the mean over all positions.
        few, least = rows[lengths == lengths.min()], int(lengths.min())
        _, short = next(self._stretches(x, few[: self._compiled(least)[1]], least))
        _, padded = next(self._stretches(x, few[:2], self.tokens))
        return lengths if np.allclose(short[:2], padded, 0, 1e-4 * abs(padded).max()) else whole

    def _trace(self, length: int) -> tuple[Program, cuts.Cut]:
        apply_fn, packing, shape = self._function, self._packing, self._like.shape
        if packing and length:
            packing = packing._replace(shapes=((length,),) * len(packing.shapes))
        if packing:
            apply_fn, shape = packing.wrapping(apply_fn), (1, packing.width)
        point = jax.ShapeDtypeStruct(shape, self._like.dtype)
        with failing_as(f"the model fails on one point, of shape {shape}"):
            function = of_weights(apply_fn, self._tree)
            traced = trace_afresh(function, [*self._weights.values()], point)
        program = flatten(at_full_precision(traced))
        return program, cuts.find_cut(program, self._names, len(self._weights), point, self._most)

    def _compile(self, length: int) -> tuple[Callable[..., Any], int]:
        """The prefix on a batch of this length, and the largest batch for it."""
        (program, cut), example = self._traced(length), len(self._weights)

        def one(point: jax.Array) -> jax.Array:
            given = self._given(program) | {example: point[None]}
            values = cuts.evaluate(program.operations, given, cut.values)
            return jnp.concatenate([_in_float32(value).ravel() for value in values])

        sizes = (x.result.size for x in cuts.downstream(program.operations, [example]))
        widest = max(math.prod(self._like.shape) * (not length), cut.width, *sizes)
        most = min(max(batch_entries() // widest, 1), default_batch_size())
        return jit_by_jaxpr(jax.vmap(one)), most

    def _given(self, program: Program) -> dict[int, Any]:
        return dict(enumerate(self._weights.values())) | program.constants


def _in_float32(value: jax.Array) -> jax.Array:
    """A NaN marks a whole number that float32 cannot hold."""
    rounded = value.astype("float32")
    is_whole = jnp.issubdtype(value.dtype, jnp.integer)
    return (
        jnp.where(rounded.astype(value.dtype) == value, rounded, jnp.nan) if is_whole else rounded
    )
