"""A model's smooth loss as a function of one vector of weights, and passes over the points."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import folded
from uc_jax.data.inputs import batches
from uc_jax.graph.roots import with_flat_roots
from uc_jax.measures.context import Context, once
from uc_jax.measures.measure import NotApplicable
from uc_jax.networks.function import CheckedModel, batch_entries, filled

DIFFERENTIABLE = "a function that JAX can differentiate"
_SMOOTH = {"labels": "the mean binary cross-entropy", "values": "the mean squared error, uncapped"}


class PaddedBatch(NamedTuple):
    """The `number`-th batch of points. Each one's `share` of the mean is 1/n, or 0 for padding."""

    x: Any
    y: Any
    share: Any
    number: Any


@once
def weight_vector(context: Context) -> jax.Array:
    """The trained weights as one float32 vector."""
    if not context.weights:
        raise NotApplicable("it has no weights")
    arrays = jax.device_get([*context.weights.values()])
    return jax.device_put(np.concatenate([x.astype(np.float32).ravel() for x in arrays]))


def with_vector(model: CheckedModel, vector: jax.Array) -> CheckedModel:
    """The model with a `weight_vector` for its trained weights."""
    parts = jax.lax.split(vector, [array.size for array in model.trained.values()])
    pairs = zip(model.trained.items(), parts, strict=True)
    return model.replacing({name: z.reshape(x.shape).astype(x.dtype) for (name, x), z in pairs})


def smooth_note(context: Context) -> str:
    """Names the loss of `smooth_losses`, unless it is the usual cross-entropy."""
    context.require_paired_outputs()
    return "" if context.has_classes else f"of {_SMOOTH[context.classifier.targets]}"


def outputs_of(model: CheckedModel, x: Any) -> jax.Array:
    """Float32 outputs of shape (points, outputs), with a slope of 0 where a norm is 0."""
    outputs = with_flat_roots(model.apply, list(model.weights.values()), x)
    return outputs.reshape(len(x), -1).astype(jnp.float32)


def own_and_rivals(model: CheckedModel, x: Any, y: Any) -> tuple[jax.Array, jax.Array]:
    """Each point's logit of its label, and all its logits with minus infinity for that one."""
    logits = outputs_of(model, x)
    logits = jnp.pad(logits, [(0, 0), (int(logits.shape[1] == 1), 0)])
    is_label = jax.nn.one_hot(y, logits.shape[1], dtype=bool)
    return jnp.sum(logits, axis=1, where=is_label), jnp.where(is_label, -jnp.inf, logits)


def label_margins(model: CheckedModel, x: Any, y: Any) -> jax.Array:
    """For 0/1 labels of shape (points, labels), each logit, positive if its sign is right."""
    logits = outputs_of(model, x)
    return jnp.where(y.reshape(logits.shape) == 1, logits, -logits)


def smooth_losses(model: CheckedModel, x: Any, y: Any) -> jax.Array:
    """Each point's cross-entropy, or for real targets its squared error.

    Either is averaged over several labels or values. The gradient is accurate where it is tiny.
    """
    if model.targets == "values":
        outputs = outputs_of(model, x)
        return jnp.mean((outputs - y.reshape(outputs.shape).astype(jnp.float32)) ** 2, axis=1)
    if model.targets == "labels":
        return jax.nn.softplus(-label_margins(model, x, y)).mean(axis=1)
    own, rivals = own_and_rivals(model, x, y)
    return jax.nn.softplus(jax.nn.logsumexp(rivals, axis=1) - own)


def batch_loss(model: CheckedModel, batch: PaddedBatch, vector: jax.Array) -> jax.Array:
    """The batch's part of the mean of `smooth_losses`, as a function of a `weight_vector`."""
    return jnp.sum(batch.share * smooth_losses(with_vector(model, vector), batch.x, batch.y))


def padded_batches(context: Context, size: int) -> Iterator[PaddedBatch]:
    """All the training points, in order. A small sample stays on the device."""
    if math.prod(context.inputs.shape) <= batch_entries():
        return iter(context.cached(_placed_batches, size))
    return _read_batches(context, size)


def _placed_batches(context: Context, size: int) -> list[PaddedBatch]:
    return jax.device_put([*_read_batches(context, size)])


def _read_batches(context: Context, size: int) -> Iterator[PaddedBatch]:
    for index, x in enumerate(batches("x", context.inputs, size)):
        y, share = context.y[index * size :][:size], (np.arange(size) < len(x)) / context.n
        x, y = filled(x, size), filled(y, size)
        yield PaddedBatch(x, y, share.astype(np.float32), np.int32(index))


def total(
    model: CheckedModel, program: Callable[..., Any], shapes: Any, parts: Iterable[Any], *rest: Any
) -> Any:
    """The sum of `program(model, part, *rest)` over the parts. It does not wait for the device.

    `shapes` is that of the program's float32 result, or a list with that of each result.
    """
    zero = jax.tree.map(lambda x: np.zeros(x, np.float32), shapes, is_leaf=_is_shape)
    return folded(lambda so_far, x: model.run(_added, so_far, x, *rest, of=program), parts, zero)


def sum_over_batches(context: Context, program: Callable[..., Any], shapes: Any, *rest: Any) -> Any:
    """The `total` of `program(classifier, batch, weight_vector, *rest)` over all batches."""
    each = padded_batches(context, context.classifier.batch_size)
    return total(context.classifier, program, shapes, each, weight_vector(context), *rest)


def _added(model: CheckedModel, so_far: Any, *arguments: Any, of: Callable[..., Any]) -> Any:
    return jax.tree.map(jnp.add, so_far, of(model, *arguments))


def _is_shape(node: Any) -> bool:
    return isinstance(node, tuple)


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Turns JAX's refusal, as of a `while_loop` or a `custom_vjp`, into a row with no value."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        if isinstance(error, _checks.InputError):
            raise
        raise NotApplicable(f"it cannot be differentiated: {_checks.first_line(error)}") from error


def finite(value: Any) -> Any:
    if not np.isfinite(value).all():
        raise NotApplicable(
            "the loss has no finite derivative at these weights, as where it takes a logarithm or "
            "a power of 0"
        )
    return value
