"""The built-in losses. None is ever NaN or above its limit, whatever the outputs and their type."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax import _xp as xp
from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.losses.loss import Loss

SMOOTHING = 0.01


@dataclasses.dataclass(frozen=True)
class _Partial:
    """Like `functools.partial`, but equal to another with the same function and arguments."""

    function: Callable[..., jax.Array]
    arguments: tuple[float, ...]

    def __call__(self, outputs: jax.Array, target: jax.Array) -> jax.Array:
        return self.function(outputs, target, *self.arguments)


def _by_class(logits: jax.Array, label: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A logit for each class, and which is the label's. A single logit is the second of two."""
    logits = jnp.ravel(jnp.asarray(logits))
    if len(logits) == 1:
        logits = jnp.concatenate([jnp.zeros_like(logits), logits])
    return logits, jnp.arange(len(logits), dtype="int32") == jnp.asarray(label, "int32")


def _floats(*arrays: Any) -> list[jax.Array]:
    """The arrays as vectors of one type: float64 if any has it, and float32 otherwise."""
    given = [jnp.asarray(array) for array in arrays]
    dtype = "float64" if any(array.dtype == "float64" for array in given) else "float32"
    return [array.astype(dtype).ravel() for array in given]


def _paired(outputs: jax.Array, target: jax.Array) -> list[jax.Array]:
    if jnp.size(outputs) != jnp.size(target):
        raise InputError(
            f"the model gives {jnp.size(outputs):,} outputs for a target of {jnp.size(target):,}: "
            "this loss needs one output for each of the target's values"
        )
    return _floats(outputs, target)


def _at_most(value: jax.Array, upper: float) -> jax.Array:
    """`value`, capped at `upper` rounded down to its type. A NaN takes that limit too."""
    limit = value.dtype.type(min(upper, float(np.finfo(value.dtype).max)))
    if float(limit) > upper:
        limit = np.nextafter(limit, value.dtype.type(0))
    return jnp.where(value < limit, value, limit)


def _misclassified(logits: jax.Array, label: jax.Array) -> jax.Array:
    """1 unless the label's logit is the only largest, so a tie or a NaN is an error."""
    logits, is_label = _by_class(logits, label)
    own = jnp.max(logits, where=is_label, initial=-jnp.inf)
    is_right = is_label.any() & (is_label | (own > logits)).all()
    return jnp.where(is_right, 0, 1).astype("float32")


def _outside_top(logits: jax.Array, label: jax.Array, k: int) -> jax.Array:
    logits, is_label = _by_class(logits, label)
    if k >= len(logits):
        raise InputError(f"top_{k} needs more than {k} classes, and there are {len(logits)}")
    own = jnp.max(logits, where=is_label, initial=-jnp.inf)
    return ((own > logits).sum() < len(logits) - k).astype("float32")


def _brier(logits: jax.Array, label: jax.Array) -> jax.Array:
    logits, is_label = _by_class(_floats(logits)[0], label)
    score = jnp.sum((jax.nn.softmax(logits) - is_label.astype(logits.dtype)) ** 2)
    return _at_most(jnp.where(is_label.any(), score, 2), 2)


def _smoothed_log(logits: jax.Array, label: jax.Array, smoothing: float) -> jax.Array:
    logits, is_label = _by_class(_floats(logits)[0], label)
    own = jnp.max(jax.nn.log_softmax(logits), where=is_label, initial=-jnp.inf)
    upper = _log_limit(len(logits), smoothing)
    nats = -jnp.logaddexp(own + math.log1p(-smoothing), -upper)
    return _at_most(jnp.maximum(nats, 0), upper)


def _log_limit(classes: int, smoothing: float) -> float:
    return math.log(classes / smoothing)


def next_token_logs(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """ln of the softmax at each position but the last, at the token that follows it."""
    following = jnp.roll(tokens, -1, axis=-1)[..., None]
    top = logits.max(axis=-1, keepdims=True)
    own = jnp.take_along_axis(logits, following, axis=-1, fill_value=-math.inf) - top
    return (own[..., 0] - jnp.log(jnp.exp(logits - top).sum(axis=-1)))[..., :-1]


def document_bits(logs: Any, tokens: Any, smoothing: float, classes: int) -> Any:
    """The smoothed mean over `next_token_logs`, in NumPy or JAX. With no token to score, NaN."""
    nats = -xp.logaddexp(logs + math.log1p(-smoothing), -_log_limit(classes, smoothing))
    is_scored = (tokens[..., 1:] >= 0) & (tokens[..., :-1] >= 0)
    total = xp.where(is_scored, xp.maximum(nats, 0), 0).sum(axis=-1)
    return total / is_scored.sum(axis=-1).astype(total.dtype) / math.log(2)


def _next_token(logits: jax.Array, tokens: jax.Array, smoothing: float) -> jax.Array:
    if jnp.ndim(logits) != 2 or jnp.shape(tokens) != jnp.shape(logits)[:1]:
        raise InputError(
            "next_token needs a document's logits, of shape (tokens, vocabulary), and its tokens, "
            f"not shapes {jnp.shape(logits)} and {jnp.shape(tokens)}"
        )
    logits, tokens = _floats(logits)[0].reshape(jnp.shape(logits)), jnp.asarray(tokens, "int32")
    bits = document_bits(next_token_logs(logits, tokens), tokens, smoothing, logits.shape[1])
    return _at_most(bits, math.log2(logits.shape[1] / smoothing))


def _wrong_share(logits: jax.Array, labels: jax.Array) -> jax.Array:
    logits, labels = _paired(logits, labels)
    is_right = jnp.where(labels == 1, logits > 0, logits < 0)
    return _at_most(jnp.mean(~is_right, dtype=logits.dtype), 1)


def _capped_distance(outputs: jax.Array, target: jax.Array, cap: float, power: int) -> jax.Array:
    outputs, target = _paired(outputs, target)
    return _at_most(jnp.mean(_at_most(abs(outputs - target), cap) ** power), cap**power)


_of_classes = functools.partial(Loss, lower=0.0, targets="classes")

zero_one = _of_classes(_misclassified, 1.0, "zero_one", is_zero_one=True, words="error")
"""1 unless the label's logit is the only largest. A single logit's sign is the class."""

balanced = dataclasses.replace(zero_one, name="balanced", is_balanced=True, words="balanced error")
"""The mean over the classes of each one's error. Called on examples, it gives their 0-1 losses."""

brier = _of_classes(_brier, 2.0, "brier", words="Brier score, summed over the classes")
"""The squared distance from the softmax to the one-hot label, summed over the classes: 0 to 2."""

hamming = Loss(_wrong_share, 1.0, "hamming", 0.0, "labels", words="Hamming loss")
"""The share of an example's 0/1 labels whose logit has the wrong sign. A logit of 0 is wrong."""


@host_only()
def top_k(k: int) -> Loss:
    """The top-k error: 1 unless the label's logit is among the `k` largest. A tie is an error.

    Args:
        k: fewer than the classes.

    Returns:
        The loss, which is 0 or 1.

    Examples:
        >>> top_k(2)(jnp.array([[3.0, 2.0, 1.0]] * 3), jnp.array([0, 1, 2])).tolist()
        [0.0, 0.0, 1.0]
    """
    k = _checks.whole("k", k, 1, 10**6)
    function, words = _Partial(_outside_top, (k,)), f"top-{k} error"
    return _of_classes(function, 1.0, f"top_{k}", is_zero_one=True, words=words)


@host_only()
def log_loss(smoothing: float = SMOOTHING, classes: int | None = None) -> Loss:
    r"""The log loss, in nats, of the softmax mixed with the uniform distribution.

    .. math:: -\ln\Big((1 - \alpha)\, p_y + \frac{\alpha}{V}\Big) \le \ln \frac{V}{\alpha}

    for the softmax :math:`p` over :math:`V` classes and the label :math:`y`. The plain log loss has
    no limit, so it is this smoothed predictor that is certified.

    Args:
        smoothing: :math:`\alpha`, in (0, 1).
        classes: :math:`V`. `certify` and `report` take it from the model. Until it is known,
            `upper` is infinite.

    Returns:
        The loss.

    Examples:
        >>> print(f"{log_loss(0.01, classes=10).upper:.4f}")
        6.9078
    """
    smoothing = _checks.real("smoothing", smoothing, 1e-30, 1)
    if classes is not None:
        classes = _checks.whole("classes", classes, 2, 10**9)
    return _of_classes(
        _Partial(_smoothed_log, (smoothing,)),
        _log_limit(classes, smoothing) if classes else math.inf,
        "log",
        words=f"log loss in nats, smoothed by {smoothing:.12g}",
        arguments=(("smoothing", smoothing), ("classes", classes)),
    )


@host_only()
def next_token(smoothing: float = SMOOTHING, classes: int | None = None) -> Loss:
    r"""A language model's loss on one document, in bits per token.

    .. math::
        -\frac{1}{T - 1} \sum_{t=2}^T \log_2\Big((1 - \alpha)\, p(x_t \mid x_{<t})
        + \frac{\alpha}{V}\Big) \le \log_2 \frac{V}{\alpha}

    for a document of :math:`T` tokens from a vocabulary of :math:`V`. It is the smoothed model
    that is certified. Each document weighs the same, so the mean is not the corpus's over tokens.

    Its outputs are the logits, of shape (T, V), where row t predicts token t + 1. Its target is the
    tokens themselves, with negative numbers for padding. A document of under two tokens has
    nothing to score: the function gives it the upper limit, and `bounds.report` leaves it out.

    Args:
        smoothing: :math:`\alpha`, in (0, 1).
        classes: :math:`V`. `report` takes it from the model. Until then, `upper` is infinite.

    Returns:
        The loss.

    Examples:
        >>> print(f"{next_token()(jnp.zeros((1, 4, 8)), jnp.array([[5, 2, 7, -1]]))[0]:.4f}")
        3.0000
    """
    arguments = log_loss(smoothing, classes).arguments
    smoothing, classes = (value for _, value in arguments)
    return Loss(
        _Partial(_next_token, (smoothing,)),
        math.log2(classes / smoothing) if classes else math.inf,
        "next_token",
        0.0,
        "tokens",
        words=f"next-token loss in bits per token, smoothed by {smoothing:.12g}",
        arguments=arguments,
    )


@host_only()
def absolute_error(cap: float) -> Loss:
    r"""The absolute error of a regression, :math:`\min(|y - f(x)|, c)`, in the target's units.

    For a vector target it is the mean over the values, each of which is capped.

    Args:
        cap: :math:`c`, fixed beforehand. No finite sample bounds the error without one.

    Returns:
        The loss, whose `upper` is :math:`c`.

    Examples:
        >>> absolute_error(5)(jnp.array([[1.0], [1.0]]), jnp.array([3.0, 30.0])).tolist()
        [2.0, 5.0]
    """
    return _regression_loss("absolute", cap, 1, "absolute error, capped at {:.12g}")


@host_only()
def squared_error(cap: float) -> Loss:
    r"""The squared error of a regression, :math:`\min(|y - f(x)|, c)^2`.

    For a vector target it is the mean over the values, each of which is capped.

    Args:
        cap: :math:`c`, in the target's units, fixed beforehand.

    Returns:
        The loss, whose `upper` is :math:`c^2`.

    Examples:
        >>> squared_error(5)(jnp.array([[1.0], [1.0]]), jnp.array([3.0, 30.0])).tolist()
        [4.0, 25.0]
    """
    return _regression_loss("squared", cap, 2, "squared error, capped at {:.12g}²")


def _regression_loss(name: str, cap: float, power: int, words: str) -> Loss:
    cap = _checks.real("the loss's cap", cap, 1e-100, 1e100)
    function, arguments = _Partial(_capped_distance, (cap, power)), (("cap", cap),)
    return Loss(
        function, cap**power, name, 0.0, "values", words=words.format(cap), arguments=arguments
    )
