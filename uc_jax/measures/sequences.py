"""Runs a model on rows of tokens that differ in length, in batches of about equal length."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import accelerator_bytes, paced
from uc_jax.data.inputs import Inputs, as_inputs
from uc_jax.data.several import Packed, as_given, packing_of
from uc_jax.losses.built_in import document_bits, next_token_logs
from uc_jax.networks.function import ApplyFn, Model, batch_entries, filled

if TYPE_CHECKING:
    from uc_jax.measures.context import Context
    from uc_jax.measures.unlabelled_context import OutputContext

# Tokens times weights that take about as long as one compilation: on a CPU, and on an accelerator.
_COMPILATION, _COMPILATION_ON_ACCELERATOR = 2**37, 2**45
# An entry of a softmax costs about as much as so many weights do.
_WEIGHTS_AN_ENTRY = 256
# With no backward pass, a batch may be this many times as large as another.
_ROOM = 4
# In nats. A causal model's figures stay equal to the last bit, unless it takes an FFT.
_LEAK = 3e-5
_MOST_CUTS = 256

Batch = tuple[np.ndarray, int]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Padded(Inputs):
    """Rows of tokens, or several arrays of that shape, with padding after their `lengths`."""

    lengths: np.ndarray

    @classmethod
    def of(cls, x: Any, lengths: np.ndarray) -> Self:
        """From an array of shape (points, tokens), or a dict of them."""
        found = as_inputs("x", Packed("x", x) if isinstance(x, dict) else x)
        return cls(found.source, found.dtype, lengths=lengths)

    @property
    def width(self) -> int:
        return packing.shapes[0][0] if (packing := packing_of(self)) else self.shape[1]

    def cut(self, rows: slice | np.ndarray, width: int) -> Self:
        """These rows, up to this width."""
        x = jax.tree.map(lambda part: part[:, :width], as_given(self, self[rows]))
        return self.of(x, np.minimum(self.lengths[rows], width))

    def typical(self) -> Self:
        """All the rows, up to a width that is cheap to run."""
        return self.cut(slice(None), int(np.clip(np.median(self.lengths), 2, 32)))


def for_any_width(apply_fn: ApplyFn, x: Padded) -> ApplyFn:
    """The model's function for batches of `x`, however they were cut."""
    if not (packing := packing_of(x)):
        return apply_fn
    count = len(packing.shapes)

    def apply(params: Any, batch: Any) -> Any:
        narrower = packing._replace(shapes=((batch.shape[1] // count,),) * count)
        return narrower.wrapping(apply_fn)(params, batch)

    return apply


def doubled(first: tuple[int, ...], last: int) -> list[int]:
    """These widths, doubled again and again, up to `last`, which ends the list."""
    widths = (width << power for power in range(last.bit_length()) for width in first)
    return [*(width for width in widths if width < last), last]


def bucketed(lengths: np.ndarray, widths: list[int], affordable: float) -> np.ndarray:
    """The width at which each row runs, among the ascending `widths`.

    A width gets its own program only if that saves more than the `affordable` tokens that the model
    runs on while one compiles.
    """
    found, shorter = np.full(len(lengths), widths[-1]), 0
    for width, wider in itertools.pairwise(widths):
        waiting = (shorter < lengths) & (lengths <= width)
        if waiting.sum() * (wider - width) > affordable:
            found[waiting], shorter = widths[np.searchsorted(widths, lengths[waiting].max())], width
    return found


def outputs_by_length(context: "OutputContext", name: str, x: Padded) -> np.ndarray:
    """The outputs of a model that gives a vector for each row."""

    def run(rows: np.ndarray, width: int) -> jax.Array:
        return context.trained_model.run(Model.forward, x.cut(rows, width)[:])

    return _by_length(context, name, x, _batches(context, x), run, lambda found, *_: found)


def bits_per_token(context: "Context", name: str, x: Padded, tokens: np.ndarray) -> np.ndarray:
    """Each document's `next_token` loss, in float64. A model that looks ahead is refused.

    The logits never leave the device, which holds one batch of them at a time.
    """
    model, arguments = context.classifier, dict(context.loss.arguments)
    if tokens.max() >= model.outputs:
        raise InputError(
            f"{name} holds the token {tokens.max():,}, and the model gives {model.outputs:,} "
            "logits: use the model's own tokenizer"
        )

    def run(rows: np.ndarray, width: int) -> jax.Array:
        return model.run(_logs, x.cut(rows, width)[:], tokens[rows, :width])

    def bits(logs: np.ndarray, rows: np.ndarray, width: int) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return document_bits(logs.astype(float), tokens[rows, :width], **arguments)

    batches = _batches(context, x)
    # Each width has a program of its own. Its last batch has the longest documents.
    for width, rows in {width: rows for rows, width in batches}.items():
        _require_causal(context, x.cut(rows, width), tokens[rows, :width], int(tokens.max()) + 1)
    return _by_length(context, name, x, batches, run, bits)


def _logs(model: Model, x: jax.Array, tokens: jax.Array) -> jax.Array:
    if (logits := model.forward(x)).shape[:2] != tokens.shape:
        raise InputError(
            f"the model gives logits of shape {logits.shape} for tokens of shape {tokens.shape}: "
            "next_token needs a row at each position, for the token that follows it"
        )
    return next_token_logs(logits, tokens)


def _require_causal(context: "Context", x: Padded, tokens: np.ndarray, vocabulary: int) -> None:
    """Changes each row from some position on, which must not move the predictions up to there.

    Every position is tried if that is cheap, and else a random choice of them.
    """
    model, generator, positions = context.classifier, np.random.default_rng(0), np.arange(x.width)
    affordable = _affordable_tokens(context) // (2 * x.width)
    rounds = -(-int(np.clip(affordable, 2, _MOST_CUTS)) // len(x))
    cuts = np.resize(generator.permutation(positions[1:]), (rounds, len(x)))
    are_later = positions > ((cuts - 1) % (x.lengths - 1))[..., None]
    given = as_given(x, x[:])
    ids = given["input_ids"] if isinstance(given, dict) else given

    def with_others(is_later: np.ndarray) -> np.ndarray:
        others = (ids + generator.integers(1, max(vocabulary, 2), ids.shape)) % max(vocabulary, 2)
        changed = np.where(is_later, others, ids).astype(ids.dtype)
        if isinstance(given, dict):
            changed = given | {"input_ids": changed}
            if (mask := given.get("attention_mask")) is not None:
                # Nor may it know where a document ends.
                is_hidden = is_later & (generator.random((len(x), 1)) < 0.25)
                changed["attention_mask"] = np.where(is_hidden, 0, mask).astype(mask.dtype)
        return Padded.of(changed, x.lengths)[:]

    trials = (model.run(_logs, z, tokens) for z in (x[:], *map(with_others, are_later)))
    before, *after = jax.device_get([*paced(trials)])
    if not (np.isclose(after, before, 0, _LEAK, equal_nan=True) | are_later[..., :-1]).all():
        raise InputError(
            "the model looks ahead: its logits at a position change with later tokens, so its "
            "loss would be false. next_token needs a causal model, and no masked one such as "
            "BERT, whose logits at position t are for token t + 1"
        )


def _affordable_tokens(context: "OutputContext") -> float:
    """How many tokens the model runs on in the time of one compilation."""
    work = _COMPILATION_ON_ACCELERATOR if accelerator_bytes() else _COMPILATION
    weights = sum(array.size for array in context.trained_model.weights.values())
    return work / (weights + _WEIGHTS_AN_ENTRY * _token_entries(context))


def _token_entries(context: "OutputContext") -> float:
    return context.trained_model.point_entries / context.any_inputs.width


def _batches(context: "OutputContext", x: Padded) -> list[Batch]:
    """Each batch's rows and width, from the shortest up. Those of one width have one size."""
    order, found = np.argsort(x.lengths, kind="stable"), []
    lengths = np.maximum(x.lengths[order], 2)
    grid = doubled((16, 24), int(lengths[-1])) if context.takes_any_width else [x.width]
    widths = bucketed(lengths, grid, _affordable_tokens(context))
    for width in np.unique(widths).tolist():
        entries, own = _token_entries(context) * width, order[widths == width]
        most = int(np.clip(_ROOM * batch_entries() // entries, 1, context.batch_size))
        parts = np.array_split(own, -(-len(own) // most))
        found += [(filled(rows, len(parts[0])), width) for rows in parts]
    return found


def _by_length(
    context: "OutputContext",
    name: str,
    x: Padded,
    batches: list[Batch],
    run: Callable[[np.ndarray, int], jax.Array],
    finish: Callable[[np.ndarray, np.ndarray, int], np.ndarray],
) -> np.ndarray:
    """`finish` of what `run` gives for each batch, in the order of the rows."""
    # A row's padding depends on the other rows, so the shortest is also run without any.
    shortest, width = batches[0][0][:1], batches[0][1]
    if is_padded := context.takes_any_width and max(x.lengths[shortest[0]], 2) < width:
        batches = [*batches, (shortest, max(int(x.lengths[shortest[0]]), 2))]
    each = context.tracked(f"a pass over {name}", batches, len(batches))
    ran = jax.device_get(list(paced(run(*batch) for batch in each)))
    found = [finish(result, *batch) for result, batch in zip(ran, batches, strict=True)]
    values = np.concatenate(found)
    if is_padded and abs(values[-1] - values[0]).max() > (
        context.trained_model.tolerance * abs(values).max()
    ):
        raise InputError(
            "the model's outputs change when a row is padded on the right, so they would depend "
            "on the other rows' lengths: it must use its attention mask, or its padding token"
        )
    rows = np.concatenate([rows for rows, _ in batches])
    return values[np.unique(rows, return_index=True)[1]]
