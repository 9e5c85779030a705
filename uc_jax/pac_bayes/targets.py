"""What a network's outputs stand for: classes, several labels, or real values on some scale."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import losses
from uc_jax.losses import Loss

# Outputs whose sizes are within this factor of the largest share its scale.
_ALIKE = 4


class TargetTransform(NamedTuple):
    """The map from a network's outputs to predictions, as JSON values.

    The built-in regression predicts `shift + scale * outputs`, in float64, since float32 cannot
    hold a target whose spread is far below its size. Any other network's outputs stay as they are.

    Attributes:
        kind: "classes", "values" or "labels", as `Loss.targets`.
        shape: that of one point's target.
        shift: the centre of each output, or None.
        scale: a power of two for each output, or None.
    """

    kind: str = "classes"
    shape: Sequence[int] = ()
    shift: Sequence[float] | None = None
    scale: Sequence[float] | None = None

    @classmethod
    def of(cls, values: Sequence[Any]) -> "TargetTransform":
        """From its fields as JSON gives them back, with lists for tuples."""
        kind, shape, *numbers = values
        shift, scale = (x and tuple(map(float, x)) for x in numbers)
        return cls(kind, tuple(shape), shift, scale)

    def restored(self, outputs: Any) -> Any:
        """Outputs of shape (points, outputs) in the target's units, as precise as they are."""
        if self.shift is None:
            return outputs
        shift, scale = np.array([[self.shift], [self.scale]], outputs.dtype)
        return shift + scale * outputs

    def standardised(self, y: np.ndarray) -> np.ndarray:
        """Real targets as the float32 outputs that would predict them."""
        if self.shift is not None:
            y = ((y.reshape(len(y), -1) - self.shift) / self.scale).reshape(y.shape)
        largest = np.finfo(np.float32).max
        return np.clip(y, -largest, largest).astype(np.float32)

    def standardised_loss(self, loss: Loss) -> Loss:
        """The loss of outputs and `standardised` targets. Over its `upper`, it is the same."""
        if self.shift is None or self.scale is None:
            return loss
        shift, scale = self.shift, self.scale
        if loss.cap:
            # It depends on differences alone, and can be taken in any unit.
            shift, unit = [0.0] * len(shift), max(scale)
            loss, scale = losses.named(loss.name, loss.cap / unit), [x / unit for x in scale]
            if min(scale) == 1:
                return loss
        own = TargetTransform(shift=shift, scale=scale)

        def function(outputs: jax.Array, target: jax.Array) -> jax.Array:
            given = (own.restored(x.reshape(1, -1)).reshape(x.shape) for x in (outputs, target))
            return loss.function(*given)

        return dataclasses.replace(
            loss, function=function, name=f"{loss.name}, rescaled", arguments=()
        )


def centre_and_scale(y: np.ndarray, cap: float | None) -> tuple[np.ndarray, np.ndarray]:
    """Each output's median over targets that leave n, and a power of two near its spread."""
    y = y.reshape(len(y), -1)
    centre = np.median(y, axis=0)
    distances = abs(y - centre)
    # An outlier must not set the scale, unless the others are all equal.
    most = np.quantile(distances, 0.9, axis=0, method="lower")
    spread = np.minimum(distances, np.where(most > 0, most, np.inf)).mean(axis=0)
    widest = spread.max() or cap or abs(centre).max() or 1
    spread = np.where((spread > 0) & (_ALIKE * spread < widest), spread, widest)
    return centre, 2 ** np.ceil(np.log2(spread))
