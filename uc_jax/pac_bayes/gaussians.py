"""Diagonal Gaussians over parameter trees."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.networks.function import is_float
from uc_jax.networks.mlp import Params

# Far more than float64 loses in the sum.
_ROUND_UP = 1 + 1e-10


class Gaussian(NamedTuple):
    """Independent normal weights. `mean` and `std` are trees of one structure and shapes.

    A weight whose `std` is 0 is fixed. A leaf that holds no floats is carried along as it is.

    Attributes:
        mean: a parameter tree.
        std: each weight's standard deviation.
    """

    mean: Params
    std: Params


@host_only()
def kl_divergence(posterior: Gaussian, prior: Gaussian) -> float:
    r"""Computes the KL divergence of two diagonal Gaussians, in float64, rounded up.

    .. math::
        \frac12 \sum_j \frac{(\mu_j - \mu^0_j)^2}{(\sigma^0_j)^2} + r_j - 1 - \ln r_j,
        \qquad r_j = (\sigma_j/\sigma^0_j)^2

    Args:
        posterior: the means :math:`\mu` and deviations :math:`\sigma`.
        prior: :math:`\mu^0` and :math:`\sigma^0`, as trees of the same structure.

    Returns:
        Nats. They are infinite if a weight is fixed in one, and not at that value in the other.

    Examples:
        >>> print(f"{kl_divergence(Gaussian(3.0, 1.0), Gaussian(0.0, 1.0)):.3f}")
        4.500
    """
    trees = *posterior, *prior
    if len({jax.tree.structure(tree) for tree in trees}) > 1:
        raise InputError("the means and deviations must be trees of one structure")
    leaves = zip(*map(jax.tree.leaves, trees), strict=True)
    return _ROUND_UP * math.fsum(
        _divergence(*(np.asarray(x, np.float64) for x in four))
        for four in leaves
        if is_float(four[0])
    )


def sample_weights(key: jax.Array, gaussian: Gaussian) -> Params:
    """Samples one network.

    Args:
        key: a random key.
        gaussian: the law of the weights.

    Returns:
        A parameter tree for the model's `apply_fn`.
    """
    leaves, structure = jax.tree.flatten(gaussian.mean)
    keys = jax.tree.unflatten(structure, list(jax.random.split(key, len(leaves))))

    def draw(key: jax.Array, mean: jax.Array, std: jax.Array) -> jax.Array:
        if not is_float(mean):
            return mean
        noise = jax.random.normal(key, np.shape(mean), np.float32)
        return mean + std * noise.astype(jnp.result_type(std))

    return jax.tree.map(draw, keys, *gaussian)


def _divergence(*arrays: np.ndarray) -> float:
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise InputError(f"a weight's means and deviations have different shapes: {shapes}")
    mean, std, prior_mean, prior_std = arrays
    if (
        not all(np.isfinite(array).all() for array in arrays)
        or (std < 0).any()
        or (prior_std < 0).any()
    ):
        raise InputError("means must be finite, and deviations finite and at least 0")
    free = prior_std > 0
    if ((std > 0) != free).any() or (mean != prior_mean)[~free].any():
        return math.inf
    log_ratio = 2 * (np.log(std[free]) - np.log(prior_std[free]))
    shift = (mean - prior_mean)[free] / prior_std[free]
    with np.errstate(over="ignore"):
        return float(np.sum(shift**2 + (np.expm1(log_ratio) - log_ratio))) / 2
