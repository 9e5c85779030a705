"""A Gaussian over a dense layer's weights, with a full covariance on its inputs' leading axes."""

from typing import NamedTuple

import numpy as np
from scipy import linalg


class CorrelatedGaussian(NamedTuple):
    """The law of a matrix U of shape (inputs, outputs), under whose prior each entry is N(0, 1).

    The part `axes.T @ U` has a full covariance, across axes and outputs. Every other direction is
    independent of it, and has the prior's variance of 1.

    Attributes:
        mean: of shape (inputs, outputs).
        axes: orthonormal columns, of shape (inputs, rank).
        factor: the lower Cholesky factor of the precision of `(U.T @ axes).ravel()`.
    """

    mean: np.ndarray
    axes: np.ndarray
    factor: np.ndarray

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """Turns standard normal noise into draws.

        Args:
            noise: of shape (draws, inputs, outputs).

        Returns:
            Draws of U, of the same shape.
        """
        return self.mean + self.spread(noise)

    def spread(self, noise: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """Multiplies by a square root of the covariance.

        :meta private:
        """
        leading = self._leading(noise)
        solved = linalg.solve_triangular(
            self.factor, leading.T, trans=int(not transposed), lower=True, check_finite=False
        )
        change = (solved.T - leading).reshape(-1, self.axes.shape[1]) @ self.axes.T
        return noise + change.reshape(len(noise), -1, len(self.axes)).swapaxes(1, 2)

    def log_ratio(self, draws: np.ndarray) -> np.ndarray:
        """Computes ln(dQ/dP), the logarithm of its density over the prior's.

        Args:
            draws: values of U, of shape (draws, inputs, outputs).

        Returns:
            Nats, of shape (draws,).
        """
        leading = self._leading(draws - self.mean)
        # ‖U‖² - ‖U - mean‖², without the two large squares.
        shift = np.sum((2 * draws - self.mean) * self.mean, axis=(1, 2))
        narrowing = np.sum(leading**2 - (leading @ self.factor) ** 2, axis=1)
        return (shift + narrowing) / 2 + np.log(np.diag(self.factor)).sum()

    def kl_divergence(self, trace: float) -> float:
        """The mean of `log_ratio`, given the `trace` of the covariance on the axes.

        :meta private:
        """
        nats = (np.sum(self.mean**2) + trace - len(self.factor)) / 2
        return float(nats + np.log(np.diag(self.factor)).sum())

    def _leading(self, matrices: np.ndarray) -> np.ndarray:
        columns = matrices.swapaxes(1, 2).reshape(-1, len(self.axes))
        return (columns @ self.axes).reshape(len(matrices), -1)
