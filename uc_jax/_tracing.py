"""What a function that runs on the host does under `jax.jit`, `jax.vmap` and `jax.grad`."""

import functools
from collections.abc import Callable, Iterator, MappingView, Set
from typing import Any

import jax

from uc_jax._checks import InputError
from uc_jax._jax import Arguments, Result, is_outermost

_MET_A_TRACER = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.UnexpectedTracerError,
)


def host_only(
    instead: str = "",
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a function that cannot be traced, so that it says so in one line.

    Inside a trace, a call on concrete arguments runs at once, as it would outside.

    Args:
        instead: what to use under a transformation, such as "bounds.log_path_norm".
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        message = (
            f"{function.__qualname__.partition('.__')[0]} runs on the host, and cannot be traced: "
            "call it outside jax.jit, jax.vmap and jax.grad"
        ) + f", or use {instead}" * bool(instead)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if is_outermost():
                return function(*args, **kwargs)
            if is_traced((args, kwargs)):
                raise InputError(message)
            try:
                with jax.core.eval_context():
                    return function(*args, **kwargs)
            except Exception as error:
                # A tracer may hide in a closure, or in an object that is no pytree.
                if _met_a_tracer(error):
                    raise InputError(message) from None
                raise

        vars(call)["host_only"] = True
        return call

    return decorate


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree, is_leaf=is_stream))


def is_stream(node: Any) -> bool:
    """JAX warns of a generator or a dict's view, unless it is declared a leaf."""
    return isinstance(node, Iterator | MappingView | Set)


def _met_a_tracer(error: BaseException | None) -> bool:
    if error is None or isinstance(error, _MET_A_TRACER):
        return error is not None
    return _met_a_tracer(error.__cause__ or error.__context__)
