"""Losses with an upper limit, which are what a certificate bounds."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

__all__ = ["Loss", "zero_one"]


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss with an upper limit. It is hashable, so it can be a static argument of `jax.jit`.

    Attributes:
        function: `function(outputs, target)` is one example's loss, a scalar. It is written in JAX.
        upper: a limit that the loss never exceeds, fixed before any data is seen.
        name: what results call it.

    Examples:
        >>> zero_one(jnp.array([[2.0, 1.0], [2.0, 1.0], [1.0, 1.0]]), jnp.array([0, 1, 0])).tolist()
        [0.0, 1.0, 1.0]
    """

    function: Callable[[jax.Array, jax.Array], jax.Array]
    upper: float
    name: str

    def __call__(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """Computes each example's loss.

        Args:
            outputs: the model's, of shape (points, outputs).
            targets: of shape (points, ...).

        Returns:
            The losses, of shape (points,).
        """
        return jax.vmap(self.function)(outputs, targets)


def _misclassified(logits: jax.Array, label: jax.Array) -> jax.Array:
    """1 unless the label's logit is the only largest, so a tie or a NaN is an error."""
    if len(logits) == 1:
        # A single logit's sign is the class.
        logits = jnp.concatenate([jnp.zeros_like(logits), logits])
    is_label = jnp.arange(len(logits), dtype="int32") == label.astype("int32")
    own = jnp.max(logits, where=is_label, initial=-jnp.inf)
    is_right = is_label.any() & (is_label | (own > logits)).all()
    return jnp.where(is_right, 0, 1).astype("float32")


zero_one = Loss(_misclassified, 1.0, "zero_one")
