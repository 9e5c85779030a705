"""Gives a model's square roots the slope 0 at 0, which is the subgradient of a norm there.

JAX's slope is infinite, so one point whose features are all 0 would make every derivative NaN,
even where the loss is smooth because they stay 0 for all nearby weights.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from uc_jax._jax import map_equations


def with_flat_roots(apply: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """The value of `apply(*arguments)`, with every derivative of its square roots 0 at 0."""
    program = jax.make_jaxpr(apply)(*arguments)
    (result,) = jaxpr_as_fun(map_equations(_with_flat_root, program))(*jax.tree.leaves(arguments))
    return result


def _root(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _with_flat_root(equation: JaxprEqn) -> JaxprEqn:
    return replaced_by(_root, equation) if equation.primitive is jax.lax.sqrt_p else equation


def replaced_by(function: Callable[..., jax.Array], equation: JaxprEqn) -> JaxprEqn:
    """The equation as a call of `function`, which takes and gives the same types."""
    avals: list[Any] = [x.aval for x in equation.invars]
    operands = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]
    (call,) = jax.make_jaxpr(jax.jit(function))(*operands).eqns
    return equation.replace(primitive=call.primitive, params=call.params)
