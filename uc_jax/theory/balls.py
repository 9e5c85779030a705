"""Norm balls of weights, and projected gradient ascent within a set."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._optax import initial_state, update
from uc_jax.theory._arrays import Numbers

Tree = Any
_OF_ALL, _OF_EACH = ("l2", "l1"), ("frobenius", "spectral")
# The step sizes of `ascend`, relative to the set's size: its first and last, and those it tries.
_DECAYING, _TRIED = (0.5, 0.005), (1e4, 1e2, 1.0, 0.1, 0.01)
_MOMENTUM = 0.5


@dataclasses.dataclass(frozen=True)
class NormBall:
    r"""The weights :math:`w` with :math:`\|w - c\| \le B`, as `fitted_rademacher`'s `project`.

    Biases are weights too. To keep an array as it is given, list it in `statistics`.

    Attributes:
        radius: :math:`B`, a positive number. It may be traced.
        norm: `l2` or `l1` is that norm of all the weights as one vector. `frobenius` or `spectral`
            limits each array on its own, so each layer's matrix and each bias. A vector's spectral
            norm is its length, and a convolution's is not offered.
        around: the centre :math:`c`: `zero`, or `params` for the weights that are given.
    """

    radius: Numbers
    norm: str = "l2"
    around: str = "zero"

    def __post_init__(self) -> None:
        _checks.one_of("norm", self.norm, _OF_ALL + _OF_EACH)
        _checks.one_of("around", self.around, ("zero", "params"))
        if not isinstance(self.radius, jax.core.Tracer):
            _checks.assign(self, radius=_checks.real("radius", self.radius, 1e-30, 1e30))
        elif self.radius.ndim:
            raise InputError("radius must be one number: use jax.vmap for several")


def onto_unit_ball(norm: str, tree: Tree) -> Tree:
    """The nearest point whose norm is at most 1."""
    if norm == "l2":
        return optax.projections.projection_l2_ball(tree)
    if norm == "l1":
        # From far outside, the projection loses digits, and may land outside still.
        tree = optax.projections.projection_l1_ball(tree)
        return optax.tree.scale(1 / jnp.maximum(optax.tree.norm(tree, ord=1), 1), tree)
    each = optax.projections.projection_l2_ball if norm == "frobenius" else _clip_singular_values
    return jax.tree.map(each, tree)


def direction(norm: str, tree: Tree) -> Tree:
    """The tree at length 1, or each array if the ball limits each. Zeros stay zeros."""
    if norm in _OF_EACH:
        return jax.tree.map(lambda array: direction("l2", array), tree)
    length = length_of(tree)
    return jax.tree.map(lambda array: array / jnp.where(length > 0, length, 1), tree)


def length_of(tree: Tree) -> jax.Array:
    """The l2 norm, with no overflow or underflow in the squares."""
    largest = jnp.stack([abs(array).max(initial=0) for array in jax.tree.leaves(tree)]).max()
    scale = jnp.where(largest > 0, largest, 1)
    return scale * optax.tree.norm(jax.tree.map(lambda array: array / scale, tree))


def ascend(
    objective: Callable[[Tree], jax.Array],
    project: Callable[[Tree], Tree],
    start: Tree,
    steps: int,
    norm: str | None,
    optimizer: optax.GradientTransformation | None,
) -> Tree:
    """The best iterate of projected gradient ascent. Each is a result of `project`.

    Without an optimizer it uses only the gradient's direction, so the objective's scale does not
    matter. Four fifths of the steps shrink geometrically. The rest start from the best point, and
    try very long steps too: those reach a vertex of the l1 ball, or an orthogonal matrix, at once.

    Args:
        objective: the function to maximise.
        project: maps a tree into the set.
        start: where to start, before projection.
        steps: the number of gradients.
        norm: the norm, if the set is a unit ball. Otherwise steps are relative to the iterate.
        optimizer: takes the steps instead.
    """
    decaying = math.ceil(0.8 * steps)

    def own_step(count: jax.Array, now: Any, best: Any, velocity: Tree) -> tuple[Tree, Tree]:
        decays = count < decaying
        _, point, gradient = optax.tree.where(decays, now, best)
        velocity = optax.tree.add_scale(
            direction(norm or "l2", gradient), jnp.where(decays, _MOMENTUM, 0), velocity
        )
        size = _DECAYING[0] * (_DECAYING[1] / _DECAYING[0]) ** (count.astype(float) / decaying)
        size = jnp.where(decays, size, jnp.array(_TRIED)[count % len(_TRIED)])
        if norm is None:
            size *= jnp.where((length := length_of(point)) > 0, length, 1)
        return optax.tree.add_scale(point, size, direction(norm or "l2", velocity)), velocity

    def step(carry: Any, count: jax.Array) -> tuple[Any, None]:
        point, best, state = carry
        point = project(point)
        value, gradient = jax.value_and_grad(objective)(point)
        best = optax.tree.where(value > best[0], (value, point, gradient), best)
        if optimizer is None:
            point, state = own_step(count, (value, point, gradient), best, state)
        else:
            descent = optax.tree.scale(-1, gradient), state, point, -value
            updates, state = update(optimizer, *descent, lambda moved: -objective(moved))
            point = optax.apply_updates(point, updates)
        return (point, best, state), None

    zeros = optax.tree.zeros_like(start)
    best = jnp.array(-math.inf, float), project(start), zeros
    carry = start, best, zeros if optimizer is None else initial_state(optimizer, start)
    return jax.lax.scan(step, carry, jnp.arange(steps + 1))[0][1][1]


def _clip_singular_values(array: jax.Array) -> jax.Array:
    if (matrix := array.squeeze()).ndim < 2:
        return optax.projections.projection_l2_ball(array)
    if matrix.ndim > 2:
        raise InputError(
            f"an array of shape {array.shape} is no matrix, and has no spectral norm: "
            'use norm="frobenius"'
        )
    # LAPACK may not return when given an infinity.
    left, values, right = jnp.linalg.svd(jnp.nan_to_num(matrix), full_matrices=False)
    clipped = jnp.matmul(left * jnp.minimum(values, 1)[None], right, precision="highest")
    return clipped.reshape(array.shape)
