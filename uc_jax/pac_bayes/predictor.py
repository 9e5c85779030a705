"""What a network with fixed weights predicts, by the arithmetic that is certified."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import special

from uc_jax._checks import InputError
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.data import Dataset
from uc_jax.data.inputs import Inputs
from uc_jax.data.points import checked_inputs
from uc_jax.losses import Loss, zero_one
from uc_jax.networks.function import CheckedModel
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes.design import Design
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.transforms import InputTransform

BATCH_SIZE = 256
# Logits this close, relative to their size, may swap places on another device.
_CLOSE = 1e-5


@dataclasses.dataclass(frozen=True, eq=False)
class DrawnNetwork:
    """The network that a `DrawnCertificate` is for.

    Attributes:
        params: its weights, as a plain tree for the model's own function.
        transform: the features and the scaling. That function takes `transform(x)`.
        classes: the label of each logit, or None if the targets are no classes.
        classifier: the compiled function, with those weights.
        like: a few inputs, whose form other inputs must have.
        design: with the loss, and what the outputs stand for.
        prepare: what is done to new inputs before they are checked against `like`.
    """

    params: Params
    transform: InputTransform
    classes: np.ndarray | None
    classifier: CheckedModel = dataclasses.field(repr=False)
    like: Inputs = dataclasses.field(repr=False)
    design: Design = dataclasses.field(repr=False)
    prepare: Callable[[Any], Any] | None = dataclasses.field(default=None, repr=False)

    @host_only()
    @on_one_device
    def predict(self, x: Any) -> np.ndarray:
        """Runs the certified function.

        Args:
            x: inputs in the form of the training inputs, before any features or scaling. If those
                came from a table, a frame goes by its columns' names, in any order and letter
                case. Its categories are encoded as that table's, and other columns are ignored.
                The built-in network fills missing cells, unless it takes features.

        Returns:
            For each point, a target of the form that was trained on: one of `classes`, a row of 0s
            and 1s for several labels, or a regression's float64 values in the target's units.
        """
        if self.classes is not None:
            return self.classes[self.mapped(indices_of, self._checked(x))]
        found, targets = self.mapped(self._outputs, self._checked(x)), self.design.targets
        found = (found > 0).astype(int) if targets.kind == "labels" else found
        return found.ravel() if found.shape[1] == 1 and not targets.shape else found

    @host_only()
    @on_one_device
    def predict_proba(self, x: Any) -> np.ndarray:
        """Gives the probabilities that the log loss and the Brier score are certified for.

        Their order is that of the logits, so the `k` largest are the classes of `losses.top_k(k)`.

        Args:
            x: as for `predict`.

        Returns:
            A float64 column for each of `classes`: the softmax, with the log loss's smoothing mixed
            in. For several labels, each one's sigmoid.
        """
        if self.design.targets.kind == "values":
            raise InputError("a regression has no probabilities: call predict")
        if self.classes is None:
            return special.expit(self.mapped(self._outputs, self._checked(x)))
        found = special.softmax(self.mapped(logits_of, self._checked(x)), axis=1)
        smoothing = self.design.loss["arguments"].get("smoothing", 0.0)
        return (1 - smoothing) * found + smoothing / len(self.classes)

    def outputs(self, x: Any) -> np.ndarray:
        """The float64 outputs that the loss takes, for inputs that have been through `transform`.

        :meta private:
        """
        return self._outputs(self.classifier, x)

    def losses(self, points: Dataset, loss: Loss) -> np.ndarray:
        """The checked float64 loss of each point, whose input has been through `transform`.

        :meta private:
        """
        if loss.function is zero_one.function:
            return errors_of(self.classifier, points)
        return loss.evaluate(self.outputs(points.x), points.y)

    def _outputs(self, model: CheckedModel, x: Any) -> np.ndarray:
        outputs = model.logits(x)
        _require_finite(np.isfinite(outputs))
        return self.design.targets.restored(outputs)

    def _checked(self, x: Any) -> Inputs:
        x = self.prepare(x) if self.prepare else x
        return checked_inputs("the new data", x, self.like, missing=self.design.fills_missing)

    def mapped(self, read: Callable[[CheckedModel, Any], np.ndarray], x: Inputs) -> np.ndarray:
        """:meta private:"""
        rows, transform = 32 * self.classifier.batch_size, self.transform
        if self.design.trainable and transform.features:
            # Frozen layers read their inputs in batches that fit in memory.
            frozen_layers: Any = transform.features
            x, transform = frozen_layers(x), transform._replace(features=None)
        parts = (x[start : start + rows] for start in range(0, len(x), rows))
        inputs = (part if is_identity(transform) else transform(part) for part in parts)
        return np.concatenate([read(self.classifier, part) for part in inputs])


def is_identity(transform: InputTransform) -> bool:
    return all(step is None for step in transform)


def fixed_network(network: RandomisedNetwork, weights: Weights) -> CheckedModel:
    """The model with these weights, at a batch size that its architecture alone decides."""
    changed = network.classifier.replacing(jax.device_put(weights))
    return changed.batched(min(network.batch_size, BATCH_SIZE))


def logits_of(classifier: CheckedModel, x: Any) -> np.ndarray:
    """Logits of shape (points, classes). A single one is the second of two, whose first is 0."""
    logits = classifier.logits(x)
    _require_finite(np.isfinite(logits))
    return np.pad(logits, [(0, 0), (int(logits.shape[1] == 1), 0)])


def indices_of(classifier: CheckedModel, x: Any) -> np.ndarray:
    """The class with the largest logit. A tie goes to the first."""
    return logits_of(classifier, x).argmax(axis=1)


def errors_of(classifier: CheckedModel, points: Dataset) -> np.ndarray:
    """Each point's 0-1 loss, with a tie between logits decided as `indices_of` decides it."""
    return (indices_of(classifier, points.x) != np.asarray(points.y)).astype(np.float64)


def near_ties(classifier: CheckedModel, x: Any) -> np.ndarray:
    """Whether rounding may decide each point's class."""
    logits = np.sort(logits_of(classifier, x), axis=1)
    lead = logits[:, -1] - logits[:, -2]
    return (lead > 0) & (lead < _CLOSE * np.median(abs(logits).max(axis=1)))


def _require_finite(is_finite: np.ndarray) -> None:
    if not is_finite.all():
        raise InputError("a network gives a NaN or an infinity on these inputs: rescale them")
