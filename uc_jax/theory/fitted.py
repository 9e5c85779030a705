"""A lower estimate of a model's Rademacher complexity, from fitting random signs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import jit_by_jaxpr
from uc_jax._optax import initial_state, update
from uc_jax._sharding import on_one_device
from uc_jax.theory._arrays import Numbers
from uc_jax.theory.balls import NormBall, Tree, ascend, direction, length_of, onto_unit_ball
from uc_jax.theory.rademacher import signs_of_draw

# A scalar for each point of a batch, given the trained weights.
Score = Callable[[Tree, Any], jax.Array]

_ADAM = optax.adam(1e-2)
# An ascent starts this far off the given weights, which may be a saddle, such as zeros.
_JITTER = 0.1


class FittedRademacher(NamedTuple):
    """A lower estimate of a Rademacher complexity. It is not valid in a generalization bound.

    Attributes:
        lower_estimate: Mean correlation of the fitted functions with their random signs. For those
            signs, the supremum over the class can only be larger.
        stderr: Standard error of `lower_estimate` over the draws. It does not tell how far the fits
            fall short of the supremum.
    """

    lower_estimate: jax.Array
    stderr: jax.Array


@on_one_device
def fitted_rademacher(
    key: jax.Array,
    apply_fn: Any,
    params: Any,
    x: Any,
    *,
    draws: int = 8,
    steps: int = 500,
    batch_size: int = 256,
    optimizer: optax.GradientTransformation | None = None,
    project: NormBall | Callable[[Any], Any] | None = None,
    real_valued: bool | None = None,
    statistics: Sequence[str] | None = None,
) -> FittedRademacher:
    r"""Estimates a model's empirical Rademacher complexity from below, by fitting random signs.

    For each of :math:`T` draws of uniform signs :math:`\sigma^{(t)}`, it fits a function
    :math:`h_t` of the class, and reports

    .. math::
        \frac{1}{T} \sum_{t=1}^T \frac{1}{n} \sum_{i=1}^n \sigma^{(t)}_i h_t(x_i).

    Let :math:`f` be the model's one output, or the first of several less the largest other.

    - By default the class is that of the classifiers :math:`h = \mathrm{sign} f`, trained with the
      logistic loss. A last softmax or sigmoid is taken off.
    - With a `NormBall` it is that of the real-valued :math:`h = f`, for the weights in the ball.
      The sum itself is maximised, by projected gradient ascent on all the points, with steps that
      suit any scale of the inputs and the radius. The signs are those of `linear_rademacher` for
      the same key, inputs and `draws`. Around `params`, their own :math:`f` is subtracted, which
      lowers the variance and keeps the mean. The result differentiates in the radius.

    Each :math:`h_t` is in the class, so up to rounding the result is at most the mean supremum for
    its signs, and its expectation is at most the complexity. A single result may still exceed the
    complexity by its Monte Carlo error, `stderr`, and may fall short by any amount, since a fit can
    miss the supremum. So it is not valid in a generalization bound. It jits and vmaps.

    Args:
        key: A JAX random key.
        apply_fn: `apply_fn(params, batch)` returns logits, like a Flax model's `apply`. Or a module
            of linen, nnx, Equinox or PyTorch, as for `bounds.report`.
        params: Initial parameters of every fit, a pytree. None takes a module's own. Running
            statistics, such as BatchNorm's, and arrays that are not floating-point stay fixed.
        x: Finite inputs of shape `(n, ...)`, or a dict or tuple of several.
        draws: Number :math:`T` of sign vectors, at least 2.
        steps: Gradient steps for each, at least 1.
        batch_size: Points at a time, capped at :math:`n`. A classifier takes a step for each batch,
            in order. For a real-valued class it only limits the memory.
        optimizer: An optax optimizer. A classifier's default is Adam with learning rate 0.01. With
            a `NormBall`, a real-valued fit applies it to the weights in units of the radius.
        project: The constraint: a `NormBall`, or a function that maps the parameters back into the
            class after each step, such as one of `optax.projections`.
        real_valued: Whether the class is that of :math:`f`, and not of its sign. It needs
            `project`. By default it is true just for a `NormBall`.
        statistics: Names or patterns of the running statistics, as for `bounds.report`.

    Returns:
        A `FittedRademacher` of scalars, which are NaN if a fit diverges.

    Examples:
        >>> key, x, w = jax.random.key(0), np.eye(4), np.zeros(4)
        >>> found = fitted_rademacher(key, lambda w, x: x @ w, w, x, project=NormBall(3.0))
        >>> print(f"{found.lower_estimate:.3f}")
        1.500
    """
    # The rest of this package loads without Flax.
    from uc_jax.networks.function import of_weights, weight_leaves, with_weights
    from uc_jax.networks.statistics import find_statistics, path_name
    from uc_jax.networks.traceable import as_batch, as_traceable, logits_of

    draws, steps = _checks.whole("draws", draws, 2, 10**6), _checks.whole("steps", steps, 1, 10**9)
    x, points = as_batch(x)
    batch_size = min(points, _checks.whole("batch_size", batch_size, 1, 10**9))
    ball = project if isinstance(project, NormBall) else None
    is_real = ball is not None if real_valued is None else real_valued
    if not (ball or callable(project) or (project is None and not is_real)):
        raise InputError("project must be a NormBall or a function: a real-valued class needs one")
    apply_fn, params, _ = as_traceable(apply_fn, params, None, x)
    weights = weight_leaves(params)
    if not (trained := weights.keys() - set(find_statistics(params, weights, statistics))):
        raise InputError("params holds no floating-point array to fit")

    def fit_all(key: jax.Array, weights: dict[str, Any], x: Any, radius: Numbers) -> Any:
        if is_real or ball:
            # Half precision would round the weights out of the class.
            weights = {name: jnp.asarray(array, float) for name, array in weights.items()}
        given = with_weights(params, weights)

        def moving(tree: Any) -> Tree:
            """The tree with None for each array that is not trained."""
            return jax.tree.map_with_path(
                lambda at, z: z if path_name(at) in trained else None, tree
            )

        def whole(moved: Tree) -> Any:
            return jax.tree.map(lambda first, own: first if own is None else own, given, moved)

        def score(moved: Tree, batch: Any) -> jax.Array:
            tree, size = whole(moved), len(jax.tree.leaves(batch)[0])
            if is_real:
                outputs = of_weights(apply_fn, tree)([*weight_leaves(tree).values()], batch)
                if getattr(outputs, "shape", ())[:1] != (size,):
                    raise InputError("the model must give one array, with a row for each point")
            else:
                outputs = logits_of(apply_fn, tree, batch)
            outputs = outputs.reshape(size, -1).astype(float)
            return outputs[:, 0] - (outputs[:, 1:].max(axis=1) if outputs.shape[1] > 1 else 0)

        start = moving(given)
        if ball:
            within = _in_ball(ball, radius, start)
        else:
            within = _Class(lambda z: moving(project(whole(z))) if callable(project) else z)
        options = score, within, start, x, steps, batch_size, optimizer
        if is_real:
            shape = sum(part[0].size for part in jax.tree.leaves(x)), points
            signs = functools.partial(signs_of_draw, key, shape, draws)
            fits = jax.lax.map(lambda t: _fit_values(key, signs(t), *options), jnp.arange(draws))
        else:
            fits = jax.lax.map(lambda own: _fit_signs(own, *options), jax.random.split(key, draws))
        stderr = length_of(jax.lax.stop_gradient(fits - fits.mean())) / math.sqrt(
            draws * (draws - 1)
        )
        return FittedRademacher(fits.mean(), stderr)

    return jit_by_jaxpr(fit_all)(key, weights, x, ball.radius if ball else 1.0)


def random_signs(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Float32 signs. Those of `jax.random.rademacher` change with `jax_enable_x64`."""
    return 2 * jax.random.bernoulli(key, np.float32(0.5), shape).astype(jnp.float32) - 1


class _Class(NamedTuple):
    """A set of weights, in coordinates where a ball is the unit ball of its `norm`."""

    project: Callable[[Tree], Tree]
    to_weights: Callable[[Tree], Tree] = lambda tree: tree
    from_weights: Callable[[Tree], Tree] = lambda tree: tree
    norm: str | None = None
    centre: Tree | None = None


def _in_ball(ball: NormBall, radius: Numbers, start: Tree) -> _Class:
    radius = jnp.asarray(radius, float) * jnp.where((radius > 0) & (radius < math.inf), 1, math.nan)
    centre = start if ball.around == "params" else optax.tree.zeros_like(start)
    return _Class(
        functools.partial(onto_unit_ball, ball.norm),
        lambda tree: optax.tree.add_scale(centre, radius, tree),
        lambda tree: optax.tree.scale(1 / radius, optax.tree.sub(tree, centre)),
        ball.norm,
        start if ball.around == "params" else None,
    )


def _rows(x: Any, rows: Any) -> Any:
    return jax.tree.map(lambda part: jnp.asarray(part)[rows], x)


def _scores(score: Score, weights: Tree, x: Any, batch_size: int) -> jax.Array:
    """Of all the points, a batch at a time, in the backward pass too."""
    points = len(jax.tree.leaves(x)[0])
    if points == batch_size:
        return score(weights, x)
    count = -(-points // batch_size)
    batches = _rows(x, np.resize(np.arange(points), (count, -(-points // count))))
    return jax.lax.map(jax.checkpoint(lambda batch: score(weights, batch)), batches).ravel()[
        :points
    ]


def _fit_signs(
    key: jax.Array,
    score: Score,
    within: _Class,
    start: Tree,
    x: Any,
    steps: int,
    batch_size: int,
    optimizer: optax.GradientTransformation | None,
) -> jax.Array:
    """The correlation with random signs of a classifier that is trained on them."""
    signs = random_signs(key, (len(jax.tree.leaves(x)[0]),)).astype(float)
    optimizer = optimizer or _ADAM

    def loss(weights: Tree, batch: jax.Array) -> jax.Array:
        return jax.nn.softplus(-signs[batch] * score(weights, _rows(x, batch))).mean()

    def step(_: jax.Array, carry: tuple[Tree, Any, jax.Array]) -> tuple[Tree, Any, jax.Array]:
        weights, state, batch = carry
        value, gradient = jax.value_and_grad(of_batch := lambda w: loss(w, batch))(weights)
        # Optax mixes integers with floats, which strict dtype promotion rejects.
        with jax.numpy_dtype_promotion("standard"):
            updates, state = update(optimizer, gradient, state, weights, value, of_batch)
            weights = optax.apply_updates(weights, updates)
            weights = within.to_weights(within.project(within.from_weights(weights)))
        return weights, state, (batch + batch_size) % len(signs)

    carry = start, initial_state(optimizer, start), jnp.arange(batch_size)
    weights, _, _ = jax.lax.fori_loop(0, steps, step, carry)
    scores = _scores(score, weights, x, batch_size)
    correlation = jnp.where(scores > 0, signs, -signs).mean()
    return jnp.where(jnp.isfinite(scores).all(), correlation, jnp.nan)


def _fit_values(
    key: jax.Array,
    signs: jax.Array,
    score: Score,
    within: _Class,
    start: Tree,
    x: Any,
    steps: int,
    batch_size: int,
    optimizer: optax.GradientTransformation | None,
) -> jax.Array:
    """The largest correlation with these signs that an ascent within the class finds."""
    at_centre = 0 if within.centre is None else _scores(score, within.centre, x, batch_size)

    def correlation(point: Tree) -> jax.Array:
        return (
            signs * (_scores(score, within.to_weights(point), x, batch_size) - at_centre)
        ).mean()

    def project(point: Tree) -> Tree:
        # After a very long step, a user's projection may lose digits, and land outside still.
        return within.project(point if within.norm else within.project(point))

    if norm := within.norm:
        noise = direction(norm, optax.tree.random_like(jax.random.fold_in(key, 2**31 - 1), start))
        own = direction(norm, start) if within.centre is None else optax.tree.zeros_like(start)
        start = optax.tree.add_scale(own, _JITTER, noise)
    with jax.numpy_dtype_promotion("standard"):
        best = ascend(correlation, project, start, steps, norm, optimizer)
    # At a maximum, the point's own movement adds nothing to the derivative (Danskin's theorem).
    found = correlation(jax.lax.stop_gradient(best))
    return jnp.where(jnp.isfinite(found), found, jnp.nan)
