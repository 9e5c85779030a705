"""The lead of a label's logit over each rival's, which is Gaussian under a Gaussian last layer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from uc_jax.pac_bayes.transforms import principal_axes

_ROWS = 2048


class Features(NamedTuple):
    """The matrix `gain * x`, with a further column for each of `constants`.

    It is kept in parts, so that the float32 `x` may be the points themselves and not a copy.
    """

    x: np.ndarray
    gain: float
    constants: np.ndarray

    def times(self, matrix: np.ndarray) -> np.ndarray:
        kernel, biases = np.split(matrix, [self.x.shape[1]])
        product = self.x @ (self.gain * kernel).astype(np.float32)
        product += self.constants @ biases
        return product

    def transposed_times(self, matrix: np.ndarray) -> np.ndarray:
        kernel = self.gain * (matrix.T.astype(np.float32) @ self.x).T
        return np.vstack([kernel, np.outer(self.constants, matrix.sum(axis=0))])

    def squared_lengths(self) -> np.ndarray:
        return self.gain**2 * np.einsum("ij,ij->i", self.x, self.x) + np.sum(self.constants**2)

    def leading_axes(self, count: int) -> np.ndarray:
        axes = principal_axes(self.x, self.constants / self.gain)
        return np.ascontiguousarray(axes[:, ::-1][:, :count])


class Task(NamedTuple):
    """The logits are `offset + features @ U`, where U is standard normal a priori.

    Attributes:
        features: of shape (points, inputs).
        offset: of shape (points, outputs).
        y: each point's class.
    """

    features: Features
    offset: np.ndarray
    y: np.ndarray


class Leads:
    """The leads of a task's points, of shape (points, classes), for a `CorrelatedGaussian`.

    A single output is the second of two logits, whose first is 0.
    """

    def __init__(self, task: Task, axes: np.ndarray) -> None:
        self.task, self._rank, outputs = task, axes.shape[1], task.offset.shape[1]
        self._classes = max(outputs, 2)
        self._fixed = self._classes - outputs
        self._own = task.y[:, None] == np.arange(self._classes)
        self._leading = task.features.times(axes)
        rest = task.features.squared_lengths() - np.einsum("ij,ij->i", self._leading, self._leading)
        self._trailing = min(outputs, 2) * np.maximum(rest, 0)

    def means(self, mean: np.ndarray) -> np.ndarray:
        """The leads at U = `mean`. That of a label over itself is infinite."""
        logits = self.task.offset + self.task.features.times(mean)
        logits = np.pad(logits, [(0, 0), (self._fixed, 0)])
        return np.where(self._own, np.inf, logits[self._own][:, None] - logits)

    def pull_back(self, slopes: np.ndarray) -> np.ndarray:
        """The gradient in the mean, from that in the leads."""
        by_logit = self._own * slopes.sum(axis=1, keepdims=True) - slopes
        return self.task.features.transposed_times(by_logit[:, self._fixed :])

    def deviations(self, covariance: np.ndarray) -> np.ndarray:
        """The leads' standard deviations, under this float32 covariance on the leading axes."""
        padded = np.pad(covariance, (self._rank, 0)) if self._fixed else covariance
        blocks = padded.reshape(2 * (self._classes, self._rank))
        variances, diagonal = np.empty(self._own.shape), np.einsum("aiaj->iaj", blocks)
        for label in np.unique(self.task.y):
            across = blocks[label]
            pairs = across[:, [label]] + diagonal - across - across.transpose(2, 1, 0)
            pairs = pairs.reshape(self._rank, -1)
            for rows, x in self._batches(self.task.y == label):
                mapped = (x @ pairs).reshape(len(x), -1, self._rank)
                variances[rows] = (mapped @ x[:, :, None])[..., 0]
        return np.sqrt(np.maximum(variances + self._trailing[:, None], 1e-12))

    def precision(self, curvature: np.ndarray) -> np.ndarray:
        """The sum over leads of their `curvature`, times the square of their gradient in U."""
        blocks = np.zeros(2 * (self._classes, self._rank))
        for label, rival in np.ndindex(self._classes, self._classes):
            # Most points are far from most rivals, and add nothing.
            for rows, x in self._batches(self._own[:, label] & (curvature[:, rival] != 0)):
                square = x.T @ (curvature[rows, rival, None].astype(np.float32) * x)
                blocks[[label, rival], :, [label, rival]] += square
                blocks[[label, rival], :, [rival, label]] -= square
        start = self._fixed * self._rank
        return blocks.reshape(2 * (self._classes * self._rank,))[start:, start:]

    def _batches(self, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rows = np.flatnonzero(chosen)
        for start in range(0, len(rows), _ROWS):
            part = rows[start : start + _ROWS]
            yield part, self._leading[part]
