"""Calls any optax optimizer, with the extra arguments and the state that it needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from uc_jax._checks import InputError, first_line

Params = Any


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
