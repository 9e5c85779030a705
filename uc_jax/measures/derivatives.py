"""A model's smooth loss as a function of one vector of weights, and passes over the points."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import jit, paced
from uc_jax.data.inputs import batches
from uc_jax.graph.roots import with_flat_roots
from uc_jax.measures.context import Context, once
from uc_jax.measures.measure import NotApplicable
from uc_jax.networks.function import CheckedModel, filled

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
    """All the training points, in order."""
    for index, x in enumerate(batches("x", context.inputs, size)):
        y, share = context.y[index * size :][:size], (np.arange(size) < len(x)) / context.n
        yield PaddedBatch(filled(x, size), filled(y, size), share.astype(np.float32), index)


def total(results: Iterable[Any]) -> Any:
    """Adds up pytrees on the device, as they are dispatched."""
    return functools.reduce(_add, paced(results))


def sum_over_batches(context: Context, program: Callable[..., Any], *arguments: Any) -> Any:
    """The total of `program(classifier, batch, weight_vector, *arguments)` over all batches."""
    model, vector = context.classifier, weight_vector(context)
    each = padded_batches(context, model.batch_size)
    return total(model.run(program, batch, vector, *arguments) for batch in each)


@jit()
def _add(one: Any, other: Any) -> Any:
    return jax.tree.map(jnp.add, one, other)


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
