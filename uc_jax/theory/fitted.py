"""A lower estimate of a model's Rademacher complexity, from fitting random signs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uc_jax import _checks
from uc_jax._jax import jit
from uc_jax._sharding import on_one_device
from uc_jax.theory._arrays import Numbers, is_traced

ApplyFn = Callable[[Any, jax.Array], jax.Array]

_ADAM = optax.adam(1e-2)


class FittedRademacher(NamedTuple):
    """A lower estimate of a Rademacher complexity. It is not valid in a generalization bound.

    Attributes:
        lower_estimate: Mean correlation of the trained classifiers with their random labels. The
            supremum over the class can only be larger.
        stderr: Standard error of `lower_estimate` over the draws.
    """

    lower_estimate: jax.Array
    stderr: jax.Array


@on_one_device
def fitted_rademacher(
    key: jax.Array,
    apply_fn: ApplyFn,
    params: Any,
    x: Numbers,
    *,
    draws: int = 8,
    steps: int = 500,
    batch_size: int = 256,
    optimizer: optax.GradientTransformation = _ADAM,
    project: Callable[[Any], Any] | None = None,
    statistics: Sequence[str] | None = None,
) -> FittedRademacher:
    r"""Estimates a model's empirical Rademacher complexity from below, by fitting random labels.

    For each of :math:`T` draws of uniform signs :math:`\sigma^{(t)}`, it trains a classifier
    :math:`h_t` with the logistic loss, and reports

    .. math::
        \frac{1}{T} \sum_{t=1}^T \frac{1}{n} \sum_{i=1}^n \sigma^{(t)}_i h_t(x_i).

    :math:`h_t(x)` is 1 if a single logit is positive, or the first of several is the largest, and
    -1 otherwise. Training may miss the supremum, so the result is not valid in a generalization
    bound.

    Args:
        key: A JAX random key.
        apply_fn: `apply_fn(params, batch)` returns logits, like a Flax model's `apply`.
        params: Initial parameters of every fit, a pytree. Running statistics, such as
            BatchNorm's, and arrays that are not floating-point stay as they are.
        x: Finite inputs of shape `(n, ...)`.
        draws: Number :math:`T` of random labellings, at least 2.
        steps: Optimizer steps for each labelling, at least 1.
        batch_size: Points in each step, capped at :math:`n`. Batches cycle through `x` in order.
        optimizer: An optax optimizer. The default is Adam with learning rate 0.01.
        project: Maps the parameters back into a constrained class after each step.
        statistics: Names or patterns of the running statistics, as for `bounds.report`.

    Returns:
        A `FittedRademacher` of scalars, which are NaN if a fit diverges.
    """
    # The rest of this package loads without Flax.
    from uc_jax.networks.function import weight_leaves
    from uc_jax.networks.statistics import find_statistics, path_name

    weights = weight_leaves(params)
    trained = weights.keys() - set(find_statistics(params, weights, statistics))
    if not is_traced(x):
        x = jnp.asarray(x)
        if not x.ndim or not x.size or not jnp.isfinite(x).all():
            raise _checks.InputError("x must hold at least one point, and be finite")
    return _fit_all(
        jax.random.split(key, _checks.whole("draws", draws, 2, 10**6)),
        params,
        x,
        moves=tuple(path_name(path) in trained for path, _ in jax.tree.leaves_with_path(params)),
        apply_fn=apply_fn,
        steps=_checks.whole("steps", steps, 1, 10**9),
        batch_size=min(len(x), _checks.whole("batch_size", batch_size, 1, 10**9)),
        optimizer=optimizer,
        project=project,
    )


def random_signs(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Float32 signs. Those of `jax.random.rademacher` change with `jax_enable_x64`."""
    return 2 * jax.random.bernoulli(key, np.float32(0.5), shape).astype(jnp.float32) - 1


@jit("moves", "apply_fn", "steps", "batch_size", "optimizer", "project")
def _fit_all(
    keys: jax.Array,
    start: Any,
    x: jax.Array,
    *,
    moves: tuple[bool, ...],
    apply_fn: ApplyFn,
    steps: int,
    batch_size: int,
    optimizer: optax.GradientTransformation,
    project: Callable[[Any], Any] | None,
) -> FittedRademacher:
    structure = jax.tree.structure(start)

    def moving(params: Any) -> Any:
        """The tree with None for each array that is not trained."""
        own = zip(jax.tree.leaves(params), moves, strict=True)
        return jax.tree.unflatten(structure, [x if it_moves else None for x, it_moves in own])

    def whole(params: Any) -> Any:
        return jax.tree.map(lambda first, moved: first if moved is None else moved, start, params)

    def score(params: Any, batch: jax.Array) -> jax.Array:
        logits = apply_fn(whole(params), batch).reshape(len(batch), -1).astype(float)
        return logits[:, 0] - (logits[:, 1:].max(axis=1) if logits.shape[1] > 1 else 0)

    def fit(key: jax.Array) -> jax.Array:
        signs = random_signs(key, (len(x),)).astype(float)

        def step(_: jax.Array, state: tuple[Any, Any, jax.Array]) -> tuple[Any, Any, jax.Array]:
            params, opt_state, batch = state
            grads = jax.grad(lambda p: jax.nn.softplus(-signs[batch] * score(p, x[batch])).mean())
            # Optax mixes its integer step count with floats, which strict dtype promotion rejects.
            with jax.numpy_dtype_promotion("standard"):
                updates, opt_state = optimizer.update(grads(params), opt_state, params)
            params = optax.apply_updates(params, updates)
            params = moving(project(whole(params))) if project else params
            return params, opt_state, (batch + batch_size) % len(x)

        state = moving(start), optimizer.init(moving(start)), jnp.arange(batch_size)
        params, _, _ = jax.lax.fori_loop(0, steps, step, state)
        scores = jax.lax.map(lambda point: score(params, point[None])[0], x, batch_size=batch_size)
        correlation = jnp.where(scores > 0, signs, -signs).mean()
        return jnp.where(jnp.isfinite(scores).all(), correlation, jnp.nan)

    fits = jax.lax.map(fit, keys)
    return FittedRademacher(fits.mean(), fits.std(ddof=1) / math.sqrt(len(keys)))
