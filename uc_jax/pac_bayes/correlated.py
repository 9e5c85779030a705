"""A Gaussian over a dense layer's weights, with a full covariance on its inputs' leading axes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import float64, jit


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

    def colour(self, noise: Any) -> np.ndarray:
        """Turns standard normal noise into draws, in float64.

        Args:
            noise: of shape (draws, inputs, outputs).

        Returns:
            Draws of U, of the same shape.
        """
        return in_float64(draw, self, noise)[0]

    def log_ratio(self, draws: Any) -> np.ndarray:
        """Computes ln(dQ/dP), the logarithm of its density over the prior's, in float64.

        Args:
            draws: values of U, of shape (draws, inputs, outputs).

        Returns:
            Nats, of shape (draws,).
        """
        return in_float64(_log_ratio, self, draws)


def in_float64(function: Any, *arguments: Any) -> Any:
    """The results of a JAX function, as NumPy arrays, from float64 copies of its arguments."""
    with float64():
        return jax.tree.map(np.array, function(*jax.tree.map(np.float64, arguments)))


@jit(brief=True)
@jax.default_matmul_precision("highest")
def draw(gaussian: CorrelatedGaussian, noise: Any) -> tuple[jax.Array, jax.Array]:
    """The draws from this standard normal noise, and ln(dQ/dP) at each."""
    leading = _on_axes(gaussian, noise)
    solved = jax.lax.linalg.triangular_solve(gaussian.factor, leading, lower=True)
    change = (solved - leading).reshape(len(noise), noise.shape[2], -1)
    draws = gaussian.mean[None] + noise + jnp.einsum("dor,ir->dio", change, gaussian.axes)
    return draws, _log_ratio(gaussian, draws)


@jit()
@jax.default_matmul_precision("highest")
def _log_ratio(gaussian: CorrelatedGaussian, draws: Any) -> jax.Array:
    mean = gaussian.mean[None]
    leading = _on_axes(gaussian, draws - mean)
    # ‖U‖² - ‖U - mean‖², without the two large squares.
    shift = jnp.sum((2 * draws - mean) * mean, axis=(1, 2))
    narrowing = jnp.sum(leading**2 - (leading @ gaussian.factor) ** 2, axis=1)
    return (shift + narrowing) / 2 + jnp.log(jnp.diagonal(gaussian.factor)).sum()


def _on_axes(gaussian: CorrelatedGaussian, matrices: Any) -> jax.Array:
    return jnp.einsum("dio,ir->dor", matrices, gaussian.axes).reshape(len(matrices), -1)
