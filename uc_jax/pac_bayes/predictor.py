"""The labels that a network with fixed weights gives, by the arithmetic that is certified."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.data.inputs import Inputs
from uc_jax.data.points import checked_inputs
from uc_jax.networks.function import Classifier
from uc_jax.networks.mlp import Params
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
        classes: the label of each logit.
        classifier: the compiled function, with those weights.
        like: training inputs, whose form other inputs must have.
        prepare: what is done to new inputs before they are checked against `like`.
    """

    params: Params
    transform: InputTransform
    classes: np.ndarray
    classifier: Classifier = dataclasses.field(repr=False)
    like: Inputs = dataclasses.field(repr=False)
    prepare: Callable[[Any], Any] | None = dataclasses.field(default=None, repr=False)

    def predict(self, x: Any) -> np.ndarray:
        """Runs the certified function.

        Args:
            x: inputs in the form of the training inputs, before any features or scaling. If those
                came from a table, a frame goes by its columns' names, in any order and letter
                case. Its categories are encoded as that table's, and other columns are ignored.

        Returns:
            One of `classes` for each point.
        """
        x = checked_inputs("the new data", self.prepare(x) if self.prepare else x, self.like)
        return self.classes[self.mapped(indices_of, x)]

    def mapped(self, read: Callable[[Classifier, np.ndarray], np.ndarray], x: Inputs) -> np.ndarray:
        """:meta private:"""
        rows = 32 * self.classifier.batch_size
        parts = (x[start : start + rows] for start in range(0, len(x), rows))
        plain = self.transform.features is None and not self.transform.arrays()
        inputs = (part if plain else self.transform(part) for part in parts)
        return np.concatenate([read(self.classifier, part) for part in inputs])


def fixed_network(network: RandomisedNetwork, weights: Weights) -> Classifier:
    """The model with these weights, at a batch size that its architecture alone decides."""
    changed = network.classifier.replacing(jax.device_put(weights))
    return changed.batched(min(network.batch_size, BATCH_SIZE))


def logits_of(classifier: Classifier, x: np.ndarray | Inputs) -> np.ndarray:
    """Logits of shape (points, classes). A single one is the second of two, whose first is 0."""
    size = classifier.batch_size
    logits = np.concatenate([classifier.logits(x[i : i + size]) for i in range(0, len(x), size)])
    if not np.isfinite(logits).all():
        raise InputError("a network gives a NaN or an infinity on these inputs: rescale them")
    return np.pad(logits, [(0, 0), (int(logits.shape[1] == 1), 0)])


def indices_of(classifier: Classifier, x: np.ndarray | Inputs) -> np.ndarray:
    """The class with the largest logit. A tie goes to the first."""
    rows = 8 * classifier.batch_size
    parts = (logits_of(classifier, x[start : start + rows]) for start in range(0, len(x), rows))
    return np.concatenate([logits.argmax(axis=1) for logits in parts])


def near_ties(classifier: Classifier, x: np.ndarray | Inputs) -> np.ndarray:
    """Whether rounding may decide each point's class."""
    logits = np.sort(logits_of(classifier, x), axis=1)
    lead = logits[:, -1] - logits[:, -2]
    return (lead > 0) & (lead < _CLOSE * np.median(abs(logits).max(axis=1)))
