"""The lead of a label's logit over each rival's, which is Gaussian under a Gaussian last layer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_ROWS = 2048


class Task(NamedTuple):
    """The logits of a point are `offset + features @ U`, where U is standard normal a priori.

    Attributes:
        features: float32, of shape (points, inputs).
        offset: of shape (points, outputs).
        rows: the point of each target. A point may have several.
        y: each target's class.
        weights: each target's weight. They sum to 1.
    """

    features: np.ndarray
    offset: np.ndarray
    rows: np.ndarray
    y: np.ndarray
    weights: np.ndarray


class Leads:
    """The leads of a task's targets, of shape (targets, classes), for a `CorrelatedGaussian`.

    A single output is the second of two logits, whose first is 0.
    """

    def __init__(self, task: Task, axes: np.ndarray) -> None:
        self.task, self._rank, outputs = task, axes.shape[1], task.offset.shape[1]
        self._classes = max(outputs, 2)
        self._fixed = self._classes - outputs
        self._own = task.y[:, None] == np.arange(self._classes)
        self._leading = task.features @ axes.astype(np.float32)
        whole, leading = (np.einsum("ij,ij->i", x, x) for x in (task.features, self._leading))
        self._trailing = min(outputs, 2) * np.maximum(whole - leading, 0)

    def means(self, mean: np.ndarray) -> np.ndarray:
        """The leads at U = `mean`. That of a label over itself is infinite."""
        logits = (self.task.offset + self.task.features @ mean.astype(np.float32))[self.task.rows]
        logits = np.pad(logits, [(0, 0), (self._fixed, 0)])
        return np.where(self._own, np.inf, logits[self._own][:, None] - logits)

    def pull_back(self, slopes: np.ndarray) -> np.ndarray:
        """The gradient in the mean, from that in the leads."""
        by_point = np.zeros((len(self._leading), self._classes))
        np.add.at(by_point, self.task.rows, self._own * slopes.sum(axis=1, keepdims=True) - slopes)
        return (by_point[:, self._fixed :].T.astype(np.float32) @ self.task.features).T

    def deviations(self, covariance: np.ndarray) -> np.ndarray:
        """The leads' standard deviations, under this float32 covariance on the leading axes."""
        padded = np.pad(covariance, (self._rank, 0)) if self._fixed else covariance
        blocks = padded.reshape(2 * (self._classes, self._rank))
        variances, diagonal = np.empty(self._own.shape), np.einsum("aiaj->iaj", blocks)
        for label in np.unique(self.task.y):
            across = blocks[label]
            pairs = across[:, [label]] + diagonal - across - across.transpose(2, 1, 0)
            pairs = pairs.reshape(self._rank, -1)
            for targets, x in self._batches(self.task.y == label):
                mapped = (x @ pairs).reshape(len(x), -1, self._rank)
                variances[targets] = (mapped @ x[:, :, None])[..., 0]
        return np.sqrt(np.maximum(variances + self._trailing[self.task.rows, None], 1e-12))

    def precision(self, curvature: np.ndarray) -> np.ndarray:
        """The sum over leads of their `curvature`, times the square of their gradient in U."""
        blocks = np.zeros(2 * (self._classes, self._rank))
        for label, rival in np.ndindex(self._classes, self._classes):
            # Most points are far from most rivals, and add nothing.
            for targets, x in self._batches(self._own[:, label] & (curvature[:, rival] != 0)):
                square = x.T @ (curvature[targets, rival, None].astype(np.float32) * x)
                blocks[[label, rival], :, [label, rival]] += square
                blocks[[label, rival], :, [rival, label]] -= square
        start = self._fixed * self._rank
        return blocks.reshape(2 * (self._classes * self._rank,))[start:, start:]

    def _batches(self, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        targets = np.flatnonzero(chosen)
        for start in range(0, len(targets), _ROWS):
            part = targets[start : start + _ROWS]
            yield part, self._leading[self.task.rows[part]]
