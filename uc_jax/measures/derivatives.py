"""A model's cross-entropy as a function of one vector of weights, and passes over the points."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import jit_by_jaxpr
from uc_jax.data.inputs import batches
from uc_jax.graph.roots import with_flat_roots
from uc_jax.measures.context import Context, once
from uc_jax.measures.measure import NotApplicable

DIFFERENTIABLE = "a function that JAX can differentiate"


class Batch(NamedTuple):
    """Points, padded to a fixed number. Each one's `share` of the mean is 1/n, or 0 for padding."""

    x: Any
    y: Any
    share: Any


class Function(NamedTuple):
    """A classifier's `apply`, and the places of its `trained` arrays."""

    apply: Callable[..., Any]
    trained: tuple[int, ...]

    def logits(self, vector: jax.Array, arrays: list[jax.Array], x: Any) -> jax.Array:
        """Float32 logits of shape (points, classes), with `vector` for the trained `arrays`."""
        arrays = list(arrays)
        sizes = [arrays[index].size for index in self.trained]
        parts = jax.lax.split(vector, sizes) if sizes else []
        for index, part in zip(self.trained, parts, strict=True):
            arrays[index] = part.reshape(arrays[index].shape).astype(arrays[index].dtype)
        logits = jnp.reshape(with_flat_roots(self.apply, arrays, x), (len(x), -1)).astype(
            jnp.float32
        )
        return jnp.pad(logits, [(0, 0), (int(logits.shape[1] == 1), 0)])

    def losses(self, vector: jax.Array, arrays: list[jax.Array], batch: Batch) -> jax.Array:
        """Each point's cross-entropy, with a gradient that is accurate where it is tiny."""
        logits = self.logits(vector, arrays, batch.x)
        own = jax.nn.one_hot(batch.y, logits.shape[1], dtype=bool)
        rivals = jax.nn.logsumexp(logits, axis=1, where=~own)
        return jax.nn.softplus(rivals - jnp.sum(logits, axis=1, where=own))


class Landscape(NamedTuple):
    """A function, the point at which its derivatives are taken, and their compiled programs."""

    function: Function
    vector: jax.Array
    arrays: list[jax.Array]
    programs: dict[Any, Callable[..., Any]]

    def run(self, program: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `program(function, vector, arrays, *arguments)`, compiled."""
        if program not in self.programs:
            self.programs[program] = jit_by_jaxpr(functools.partial(program, self.function))
        return self.programs[program](self.vector, self.arrays, *arguments)


@once
def landscape(context: Context) -> Landscape:
    classifier, trained = context.classifier, context.weights
    if not trained:
        raise NotApplicable("it has no weights")
    places = tuple(index for index, name in enumerate(classifier.weights) if name in trained)
    vector = np.concatenate([np.asarray(x, np.float32).ravel() for x in trained.values()])
    arrays = list(classifier.weights.values())
    return Landscape(
        Function(classifier.apply, places), jnp.asarray(vector), arrays, classifier._programs
    )


def one_pass(context: Context, size: int = 0) -> Iterator[Batch]:
    """All the training points, in order."""
    size = size or context.classifier.batch_size
    for index, x in enumerate(batches("x", context.inputs, size)):
        y, share = context.y[index * size :][:size], (np.arange(size) < len(x)) / context.n
        x = x if len(x) == size else np.resize(x, (size, *x.shape[1:]))
        yield Batch(x, np.resize(y, size), share.astype(np.float32))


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
