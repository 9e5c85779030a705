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
    if equation.primitive is not jax.lax.sqrt_p:
        return equation
    aval: Any = equation.invars[0].aval
    operand = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    (call,) = jax.make_jaxpr(jax.jit(_root))(operand).eqns
    return equation.replace(primitive=call.primitive, params=call.params)
