"""The covariance of a data-free prior on a backbone's features, from rows that leave n.

A linear discriminant's weights are W⁻¹μ, for a class's mean μ and the covariance W within classes.
With no labels, the differences between near neighbours stand for W, and μ is taken to vary as the
features do, with covariance Σ. So the weights' prior covariance is W⁻¹ΣW⁻¹. Multiplying the
features by a root of that matrix makes the prior isotropic, as the rest of the package expects.

Verification fits it again, perhaps to features that another device rounded. So every step is
continuous in the rows: a neighbour's weight falls to 0 with its rank, and the roots are symmetric.
"""

import math

import numpy as np

from uc_jax.pac_bayes.transforms import InputTransform

_NEIGHBOURS, _MOST_ROWS = 10, 4096
# What is added to the eigenvalues of W and of Σ, in units of the trace over the number of rows.
_WITHIN_RIDGE, _TOTAL_RIDGE = 4, 1 / 8
# Rows have a mean squared length of 1. Sums below this are rounding errors, as between copies.
_NEGLIGIBLE = 1e-6


def shaped_to(transform: InputTransform, x: np.ndarray) -> InputTransform:
    """Gives a transform the shift, scale and mixing of this prior, from the set-aside rows `x`."""
    rows = np.array(x[:: -(-len(x) // _MOST_ROWS)], np.float64).reshape(-1, x[0].size)
    shift = rows.mean(axis=0)
    scale = _typical_length(rows - shift)
    rows = (rows - shift) / scale
    # Even a few rows show W's leading directions, which a larger ridge would hide.
    ridge = _WITHIN_RIDGE / max(len(rows), len(shift) / 2)
    whitening = _power(_between_neighbours(rows), -1 / 2, ridge)
    whitened = rows @ whitening
    mixing = whitening @ _power(whitened.T @ whitened, 1 / 2, _TOTAL_RIDGE / len(rows))
    mixing /= _typical_length(rows @ mixing)
    return transform._replace(shift=shift, scale=np.full_like(shift, scale), mixing=mixing)


def _between_neighbours(rows: np.ndarray) -> np.ndarray:
    """The weighted sum of (a - b)(a - b)ᵀ over each row a and its nearest rows b, by cosine."""
    directions = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _NEGLIGIBLE)
    cosines = directions @ directions.T
    np.fill_diagonal(cosines, -1)
    rank = max(len(rows) - _NEIGHBOURS - 1, 0)
    weights = np.maximum(cosines - np.partition(cosines, rank, axis=1)[:, [rank]], 0)
    weights = weights + weights.T
    return rows.T @ (weights.sum(axis=1, keepdims=True) * rows - weights @ rows)


def _power(moments: np.ndarray, power: float, ridge: float) -> np.ndarray:
    """A power of the symmetric matrix `moments / trace + ridge`."""
    values, axes = np.linalg.eigh(moments / max(np.trace(moments), _NEGLIGIBLE))
    return axes * (np.maximum(values, 0) + ridge) ** power @ axes.T


def _typical_length(rows: np.ndarray) -> float:
    return float(np.linalg.norm(rows)) / math.sqrt(len(rows)) or 1.0
