"""Gives a model's square roots the slope 0 at 0, which is the subgradient of a norm there.

JAX's slope is infinite, so one point whose features are all 0 would make every derivative NaN,
even where the loss is smooth because they stay 0 for all nearby weights.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params


def with_flat_roots(apply: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """The value of `apply(*arguments)`, with every derivative of its square roots 0 at 0."""
    program = jax.make_jaxpr(apply)(*arguments)
    (result,) = jaxpr_as_fun(_rewritten(program))(*jax.tree.leaves(arguments))
    return result


def _root(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _has_root(equation: JaxprEqn) -> bool:
    inner = (x for called in jaxprs_in_params(equation.params) for x in called.eqns)
    return equation.primitive is jax.lax.sqrt_p or any(map(_has_root, inner))


def _rewritten(part: Any) -> Any:
    """A jaxpr, an equation or an equation's parameter, with a call of `_root` for each root."""
    if isinstance(part, Jaxpr):
        return part.replace(eqns=[_rewritten(x) if _has_root(x) else x for x in part.eqns])
    if isinstance(part, ClosedJaxpr):
        return part.replace(jaxpr=_rewritten(part.jaxpr))
    if not isinstance(part, JaxprEqn):
        return tuple(map(_rewritten, part)) if type(part) is tuple else part
    if part.primitive is not jax.lax.sqrt_p:
        return part.replace(params={name: _rewritten(x) for name, x in part.params.items()})
    aval: Any = part.invars[0].aval
    operand = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    (call,) = jax.make_jaxpr(jax.jit(_root))(operand).eqns
    return part.replace(primitive=call.primitive, params=call.params)
