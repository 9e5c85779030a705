"""Calls any optax optimizer, and reads from its program which fast paths it allows.

An optimizer is a pair of closures, so only its trace tells what it does. Trying it on sample
gradients could not rule out, say, clipping at a large threshold.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from uc_jax._checks import InputError, first_line
from uc_jax._jax import map_equations
from uc_jax.networks.mlp import Params, from_layers


class _Lookahead(NamedTuple):
    """`optax.lookahead` has two sets of weights. The fast ones are the model's."""

    state: optax.OptState
    slow: Params


def initial_state(optimizer: optax.GradientTransformation, params: Params) -> optax.OptState:
    """`optimizer.init`, in the form that `update` takes."""
    return with_slow_weights(optimizer.init(params), params)


def with_slow_weights(opt_state: optax.OptState, params: Params) -> optax.OptState:
    """A state as it is, unless it is lookahead's first, whose slow weights start at `params`."""
    is_bare = isinstance(opt_state, optax.LookaheadState)
    return _Lookahead(opt_state, params) if is_bare else opt_state


def update(
    optimizer: optax.GradientTransformation,
    gradient: Params,
    opt_state: optax.OptState,
    params: Params,
    value: jax.Array,
    value_fn: Callable[[Params], jax.Array],
) -> tuple[Params, optax.OptState]:
    """`optimizer.update`, with the extra arguments that it needs.

    `value` is the batch's loss at `params`, and `value_fn` gives it at any other weights.
    """
    if isinstance(opt_state, _Lookahead):
        both = optax.LookaheadParams(params, opt_state.slow)
        change, state = update(optimizer, gradient, opt_state.state, both, value, value_fn)
        return change.fast, _Lookahead(state, optax.apply_updates(both.slow, change.slow))
    # A chain's signature does not say what its links need, and some refuse what they do not need.
    offers: list[dict[str, Any]] = [
        {"value": value, "grad": gradient, "value_fn": value_fn},
        {"value": value},
        {},
        {"obj_fn": value_fn},
        {"grad_fn": lambda weights, _: jax.grad(value_fn)(weights)},
    ]
    errors = []
    # optax raises floats to integer powers, and broadcasts across ranks.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for extras in offers:
            try:
                return optimizer.update(gradient, opt_state, params, **extras)
            except (AttributeError, TypeError, ValueError) as error:
                errors.append(error)
    cause = min(errors, key=lambda error: "unexpected keyword" in str(error))
    raise InputError(
        "the optimizer's update fails when it is given the gradient, the weights, and optax's "
        f"value, grad and value_fn: {first_line(cause)}"
    ) from cause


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
