"""Gives a user's model, optimizer and loss a new identity whenever what they compute changes.

Compiled steps are looked up by the identity of these parts, which does not show an edited global
or closure.
"""

import functools
from collections.abc import Callable, Hashable
from pathlib import Path
from types import CellType, FunctionType
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.extend.core import Jaxpr, jaxprs_in_params

from uc_jax._jax import fresh_traces, keyed, trace_afresh
from uc_jax.networks import MLP, inference_fn, margin, sigmoid_loss, softmax_loss, squared_loss
from uc_jax.networks.linen import apply_in_training
from uc_jax.networks.mlp import Params
from uc_jax.training.batches import key_or_default
from uc_jax.training.optimizers import update_on_any_loss
from uc_jax.training.steps import Method, VersionName, each_example, trained_part, widened

_BUILT_IN_LOSSES = margin, sigmoid_loss, softmax_loss, squared_loss
# Closures that are nested more deeply, or that hold themselves, are traced.
_DEEPEST = 24
_EMPTY_CELL = CellType()
_JAX_FUNCTIONS = tuple(str(Path(*jax.__path__, "_src", x)) for x in ("nn", "numpy", "random"))


def as_of_now(method: Method, variables: Params, x: Any, opt_state: Any = None) -> Method:
    """The method, equal to an earlier one only if its parts still trace to the same programs.

    Args:
        method: its built-in parts, and those made of optax's alone, are not traced.
        variables: the model's variables.
        x: inputs, of which only a point's shape and type are read.
        opt_state: the optimizer's state. Without one, nothing trains, and no gradient is traced.
    """
    model, optimizer, loss = method[:3]
    batch, trains = jax.ShapeDtypeStruct((2, *x.shape[1:]), x.dtype), opt_state is not None

    def of_model(variables: Params, x: jax.Array) -> Any:
        def total(params: Params) -> Any:
            merged = {**variables, "params": params}
            logits, updated = apply_in_training(model, merged, x, key_or_default(None))
            return logits.sum(), updated

        gradient = trains and jax.grad(total, has_aux=True)(widened(variables["params"]))
        return inference_fn(model)(variables, x), gradient

    def of_loss(variables: Params, x: jax.Array, y: jax.Array) -> Any:
        def total(logits: jax.Array) -> jax.Array:
            return each_example(loss, logits, y).sum()

        logits = inference_fn(model)(variables, x).astype("float32")
        return jax.grad(total)(logits) if trains else total(logits)

    if type(model) is not MLP:
        method = method._replace(model=module_as_of(model, _version(of_model, variables, batch)))
    if not (loss in _BUILT_IN_LOSSES or _is_optax_alone(loss)):
        version = _version(of_loss, variables, batch, np.zeros(2, np.int32))
        method = method._replace(loss=_function_as_of(loss, version))
    if trains and not _is_optax_alone(optimizer):
        params, state = widened((trained_part(variables), opt_state))
        step = functools.partial(update_on_any_loss, optimizer)
        version = _version(step, params, state, params, np.float32(0))
        method = method._replace(optimizer=optimizer_as_of(optimizer, version))
    return method


def module_as_of(module: nn.Module, version: Hashable) -> nn.Module:
    """The module with a name that equals only that of the same `version`."""
    return _renamed(Method(module), version)


@functools.lru_cache(64)
def optimizer_as_of(
    optimizer: optax.GradientTransformation, version: Hashable
) -> optax.GradientTransformation:
    """The optimizer under an identity for each `version`."""
    return optax.GradientTransformation(
        functools.partial(optimizer.init), fresh_traces()(optimizer.update)
    )


@functools.lru_cache(64)
def _function_as_of(function: Callable[..., Any], version: Hashable) -> Callable[..., Any]:
    return fresh_traces()(function)


@functools.lru_cache(256)
def _renamed(method: Method, version: Hashable) -> nn.Module:
    return method.model.clone(name=VersionName(method.model.name or type(method.model).__name__))


def _version(function: Callable[..., Any], *arguments: Any) -> Hashable:
    """What a function computes, with the arrays that it closes over. Tracers equal nothing."""
    closed: Any = jax.make_jaxpr(function)(*arguments)
    # A fresh trace takes several times as long, and JAX's own functions are never edited.
    if not _calls_jax_alone(closed.jaxpr):
        closed = trace_afresh(function, *arguments)
    try:
        return keyed(closed, "").key
    except jax.errors.TracerArrayConversionError:
        return object()


def _calls_jax_alone(jaxpr: Jaxpr) -> bool:
    """Whether its inner programs, whose traces JAX may have kept, are calls of JAX's functions."""
    return all(
        equation.primitive.name in ("jit", "custom_jvp_call")
        and (inner.debug_info.func_filename or "").startswith(_JAX_FUNCTIONS)
        and _calls_jax_alone(inner)
        for equation in jaxpr.eqns
        for inner in jaxprs_in_params(equation.params)
    )


def _is_optax_alone(part: Any, depth: int = 0) -> bool:
    """Whether it holds only optax's functions and immutable numbers, and so cannot change."""
    if isinstance(part, FunctionType) and part.__globals__.get("__name__", "").startswith("optax."):
        part = tuple(x.cell_contents for x in part.__closure__ or () if x != _EMPTY_CELL)
    if isinstance(part, tuple):
        return depth < _DEEPEST and all(_is_optax_alone(x, depth + 1) for x in part)
    return part is None or isinstance(part, int | float | str | np.number)
