"""Reads from an optax optimizer's program which fast paths it allows.

An optimizer is a pair of closures, so only its trace tells what it does. Trying it on sample
gradients could not rule out, say, clipping at a large threshold.
"""

import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from uc_jax._jax import map_equations
from uc_jax._optax import initial_state, update
from uc_jax.networks.mlp import Params, from_layers


def has_line_search(opt_state: optax.OptState) -> bool:
    """Whether the optimizer of this state has one, as L-BFGS does. It needs large batches."""

    def is_search(node: Any) -> bool:
        kinds = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
        return isinstance(node, kinds)

    return any(map(is_search, jax.tree.leaves(opt_state, is_search)))


def constant_rate(optimizer: optax.GradientTransformation, params: Params) -> float | None:
    """The learning rate, if the update is nothing but one constant times each gradient."""
    if jax.tree.leaves(opt_state := jax.eval_shape(optimizer.init, params)):
        return None
    program = _trace(optimizer, params, opt_state).jaxpr
    producers = {equation.outvars[0]: equation for equation in program.eqns if equation.outvars}
    factors = set()
    for gradient, change in zip(program.invars, program.outvars, strict=False):
        equation = None if isinstance(change, Literal) else producers.get(change)
        if equation is None or equation.primitive is not jax.lax.mul_p:
            return None
        others = [operand for operand in equation.invars if operand is not gradient]
        if len(others) != 1 or not isinstance(others[0], Literal) or np.ndim(others[0].val):
            return None
        factors.add(float(others[0].val))
    return -factors.pop() if len(factors) == 1 else None


@functools.lru_cache(64)
def is_elementwise(optimizer: optax.GradientTransformation) -> bool:
    """Whether it moves each of an `MLP`'s weights by itself, so that padding them changes none."""
    layer: Any = np.ones((2, 3), np.float32), np.ones(3, np.float32)
    equations = list[JaxprEqn]()

    def collect(equation: JaxprEqn) -> JaxprEqn:
        equations.append(equation)
        return equation

    def mixes(equation: Any) -> bool:
        into, out = ({x.aval.shape for x in xs} for xs in (equation.invars, equation.outvars))
        return "random" in equation.primitive.name or bool(into - out - {()})

    try:
        params = from_layers([layer])
        opt_state = jax.eval_shape(functools.partial(initial_state, optimizer), params)
        map_equations(collect, _trace(optimizer, params, opt_state))
    except (KeyError, TypeError, ValueError):
        # It is made for one tree of weights, as a mask is.
        return False
    return not any(map(mixes, equations))


def _trace(optimizer: Any, params: Params, opt_state: optax.OptState) -> ClosedJaxpr:
    """The update's program. Its first inputs are the gradient, and its first outputs the change."""
    arguments = params, opt_state, params, np.float32(0)
    return jax.make_jaxpr(update_on_any_loss, static_argnums=0)(optimizer, *arguments)


def update_on_any_loss(optimizer: Any, *arguments: Any) -> Any:
    """`update` with a stand-in for `value_fn`, for tracing an optimizer without a model."""

    def any_loss(weights: Params) -> Any:
        return sum(leaf.sum() for leaf in jax.tree.leaves(weights))

    return functools.partial(update, value_fn=any_loss)(optimizer, *arguments)
