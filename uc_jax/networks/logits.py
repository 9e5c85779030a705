"""The margin and losses of one example's logits. Use `jax.vmap` for a batch."""

import jax
import jax.numpy as jnp
import optax

from uc_jax._checks import InputError
from uc_jax._jax import separate_sums


@separate_sums()
def margin(logits: jax.Array, label: jax.Array) -> jax.Array:
    r"""Computes the classification margin of one example.

    .. math:: z_y - \max_{k \ne y} z_k

    for logits :math:`z` and label :math:`y`. The example is correctly classified if the margin is
    positive: a tie counts as an error. Use `jax.vmap` for a batch.

    Args:
        logits: shape (classes,), with at least two classes.
        label: the class index, a scalar.

    Returns:
        The margin, a scalar. It is NaN if the label is out of range.

    Raises:
        InputError: if the shapes are not those of one example.

    Examples:
        >>> float(margin(jnp.array([1.0, 4.0, 2.5]), jnp.array(1)))
        1.5
    """
    own = _is_label(logits, label)
    lead = jnp.sum(logits, where=own) - jnp.max(logits, where=~own, initial=-jnp.inf)
    return jnp.where(own.any(), lead, jnp.nan)


@separate_sums()
def sigmoid_loss(logits: jax.Array, label: jax.Array) -> jax.Array:
    r"""Computes one example's sigmoid cross-entropy with its one-hot label, averaged over classes.

    .. math:: -\frac{1}{K} \Big(\ln \sigma(z_y) + \sum_{k \ne y} \ln \sigma(-z_k)\Big)

    for :math:`K` logits :math:`z`, label :math:`y` and the logistic function :math:`\sigma`.

    Args:
        logits: shape (classes,), with at least two classes.
        label: the class index, a scalar.

    Returns:
        The loss in nats, a scalar.

    Raises:
        InputError: if the shapes are not those of one example.
    """
    target = _is_label(logits, label).astype(logits.dtype)
    return optax.sigmoid_binary_cross_entropy(logits, target).mean()


@separate_sums()
def softmax_loss(logits: jax.Array, label: jax.Array) -> jax.Array:
    r"""Computes one example's softmax cross-entropy.

    .. math:: \ln \sum_k e^{z_k} - z_y

    for logits :math:`z` and label :math:`y`.

    Args:
        logits: shape (classes,), with at least two classes.
        label: the class index, a scalar.

    Returns:
        The loss in nats, a scalar.

    Raises:
        InputError: if the shapes are not those of one example.
    """
    return -jnp.sum(jax.nn.log_softmax(logits), where=_is_label(logits, label))


@separate_sums()
def squared_loss(logits: jax.Array, label: jax.Array) -> jax.Array:
    r"""Computes one example's squared error against its one-hot label, averaged over classes.

    .. math:: \frac{1}{K} \Big((z_y - 1)^2 + \sum_{k \ne y} z_k^2\Big)

    for :math:`K` logits :math:`z` and label :math:`y`. An exact fit has a margin of 1. In training,
    a model with one logit is fitted to the targets -1 and 1.

    Args:
        logits: shape (classes,), with at least two classes.
        label: the class index, a scalar.

    Returns:
        The loss, a scalar.

    Raises:
        InputError: if the shapes are not those of one example.

    Examples:
        >>> float(squared_loss(jnp.array([0.5, 2.0]), jnp.array(1)))
        0.625
    """
    return optax.squared_error(logits, _is_label(logits, label).astype(logits.dtype)).mean()


def _is_label(logits: jax.Array, label: jax.Array) -> jax.Array:
    if jnp.ndim(logits) != 1 or len(logits) < 2 or jnp.ndim(label) != 0:
        raise InputError(
            "expected one example's logits, two or more, and its label, "
            f"not shapes {jnp.shape(logits)} and {jnp.shape(label)}"
        )
    return jnp.arange(len(logits)) == label
