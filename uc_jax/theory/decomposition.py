"""The bias-variance and the estimation-approximation decompositions of a learner's error."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from uc_jax import _checks
from uc_jax._jax import jit, separate_sums
from uc_jax.theory._arrays import FINITE, Numbers, broadcast, checked, is_traced, require, xp

Learner = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
SampleX = Callable[[jax.Array, int], jax.Array]
SampleY = Callable[[jax.Array, jax.Array], jax.Array]


class BiasVariance(NamedTuple):
    """Unbiased estimates of the terms of the bias-variance decomposition.

    Each field has the shape of the targets at the test inputs.

    Attributes:
        bias_squared: Squared difference between the expected prediction and the expected target.
            The estimate can be slightly negative.
        variance: Variance of the prediction, over training sets and the learner's own randomness.
        noise: Variance of the target.
        error: Mean squared error, measured directly. In expectation it is the sum of the others.
    """

    bias_squared: jax.Array
    variance: jax.Array
    noise: jax.Array
    error: jax.Array


class ErrorDecomposition(NamedTuple):
    """The two terms of a hypothesis's excess risk over the Bayes risk.

    Attributes:
        estimation: Risk of the hypothesis minus the least risk in its class.
        approximation: Least risk in the class minus the Bayes risk.
    """

    estimation: Numbers
    approximation: Numbers


def bias_variance(
    key: jax.Array,
    learner: Learner,
    sample_x: SampleX,
    sample_y: SampleY,
    x: Numbers,
    *,
    n: int,
    trials: int = 1000,
    chunk_size: int = 100,
) -> BiasVariance:
    r"""Estimates the bias-variance decomposition of a learner's squared error by simulation.

    For the prediction :math:`\hat y` from a random training set and an independent target
    :math:`y`, at each test input,

    .. math::
        \mathbb{E} (\hat y - y)^2
        = (\mathbb{E} \hat y - \mathbb{E} y)^2 + \mathrm{Var}(\hat y) + \mathrm{Var}(y).

    The three functions must be traceable by JAX.

    Args:
        key: A JAX random key.
        learner: `learner(key, x_train, y_train, x)` trains and returns the predictions at `x`.
        sample_x: `sample_x(key, n)` draws `n` training inputs.
        sample_y: `sample_y(key, inputs)` draws a noisy target for each input.
        x: Finite test inputs of shape `(points, ...)`.
        n: Size of each training set, at least 1.
        trials: Number of training sets, at least 2. Memory does not grow with it.
        chunk_size: Number of training sets that are vmapped at once, at least 1.

    Returns:
        A `BiasVariance`, whose fields have the shape of `sample_y(key, x)`.

    Raises:
        InputError: If the predictions and the targets differ in shape.

    References:
        Geman, Bienenstock and Doursat, *Neural Networks and the Bias/Variance Dilemma*, 1992.
    """
    if not is_traced(x):
        checked("x", x, FINITE)
    trials = _checks.whole("trials", trials, 2, 10**9)
    return _bias_variance(
        key,
        jnp.asarray(x),
        functions=(learner, sample_x, sample_y),
        n=_checks.whole("n", n, 1, 10**9),
        trials=trials,
        chunk_size=min(trials, _checks.whole("chunk_size", chunk_size, 1, 10**9)),
    )


@separate_sums()
def error_decomposition(
    error: Numbers, class_errors: Numbers, bayes_error: Numbers = 0.0
) -> ErrorDecomposition:
    r"""Splits a hypothesis's excess risk into estimation and approximation error.

    For the true risk :math:`L`, a class :math:`H` and the Bayes risk :math:`L^*`,

    .. math::
        L(h) - L^* = \Big(L(h) - \min_{g \in H} L(g)\Big) + \Big(\min_{g \in H} L(g) - L^*\Big).

    Args:
        error: True risk :math:`L(h)`, a scalar or of shape `(...)`.
        class_errors: True risks of the whole class, of shape `(..., hypotheses)`.
        bayes_error: Bayes risk :math:`L^*`, a scalar or of shape `(...)`.

    Returns:
        An `ErrorDecomposition`, whose fields have shape `(...)`.

    Raises:
        InputError: If the least of `class_errors` is not between `bayes_error` and `error`.

    References:
        Mohri, Rostamizadeh and Talwalkar, *Foundations of Machine Learning*, 2018, chapter 4.

    Examples:
        >>> error_decomposition(0.5, [0.5, 0.375, 0.75], bayes_error=0.125).approximation.item()
        0.25
    """
    errors = {
        "error": checked("error", error, FINITE),
        "class_errors": xp.atleast_1d(checked("class_errors", class_errors, FINITE)).min(axis=-1),
        "bayes_error": checked("bayes_error", bayes_error, FINITE),
    }
    own, best, bayes = broadcast(errors).values()
    ordered = xp.minimum(own - best, best - bayes) >= -1e-6 * abs(own)
    require(ordered, "the least of class_errors must be from bayes_error to error")
    own, best = (error * xp.where(ordered, 1.0, math.nan) for error in (own, best))
    return ErrorDecomposition(own - best, best - bayes)


@jit("functions", "n", "trials", "chunk_size")
def _bias_variance(
    key: jax.Array,
    x: jax.Array,
    *,
    functions: tuple[Learner, SampleX, SampleY],
    n: int,
    trials: int,
    chunk_size: int,
) -> BiasVariance:
    learner, sample_x, sample_y = functions

    def trial(index: jax.Array) -> jax.Array:
        for_x, for_y, for_learner, for_test = jax.random.split(jax.random.fold_in(key, index), 4)
        inputs = sample_x(for_x, n)
        prediction = jnp.asarray(learner(for_learner, inputs, sample_y(for_y, inputs), x), float)
        target = jnp.asarray(sample_y(for_test, x), float)
        if prediction.shape != target.shape:
            raise _checks.InputError(
                f"the learner gives shape {prediction.shape}, and sample_y {target.shape}"
            )
        return jnp.stack([prediction, target, (prediction - target) ** 2])

    # Merge each chunk's mean and sum of squared deviations: raw sums of squares would cancel.
    def merge(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        mean, squares = state
        indices = index * chunk_size + jnp.arange(chunk_size)
        values = jax.vmap(trial)(indices)
        counted = jnp.expand_dims(indices < trials, range(1, values.ndim))
        before, added = indices[0].astype(float), counted.sum().astype(float)
        own_mean = values.mean(axis=0, where=counted)
        own_squares = ((values - own_mean[None]) ** 2).sum(axis=0, where=counted)
        shift, share = own_mean - mean, added / (before + added)
        return mean + shift * share, squares + own_squares + shift**2 * before * share

    zeros = jnp.zeros_like(jax.eval_shape(trial, jnp.zeros((), int)))
    mean, squares = jax.lax.fori_loop(0, math.ceil(trials / chunk_size), merge, (zeros, zeros))
    variance, noise, _ = squares / (trials - 1)
    bias_squared = (mean[0] - mean[1]) ** 2 - (variance + noise) / trials
    return BiasVariance(bias_squared, variance, noise, mean[2])
