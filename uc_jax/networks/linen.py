"""Runs any linen module in training or in inference mode."""

import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from uc_jax._checks import InputError
from uc_jax._jax import separate_sums
from uc_jax.networks.mlp import MLP, Params

# The usual names of a module's mode, and the value of each in training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def inference_fn(model: nn.Module) -> Callable[..., Any]:
    """Builds a linen module's forward function in inference mode.

    Dropout is off, and BatchNorm uses its running statistics. The mode is passed as whichever of
    `train`, `training`, `is_training`, `deterministic` and `use_running_average` the module has,
    as an argument or a field.

    Args:
        model: a module that maps a batch of inputs to logits.

    Returns:
        `apply_fn(variables, batch)`, as `bounds.report` takes it.
    """

    @separate_sums()
    def apply_fn(variables: Params, x: jax.Array) -> Any:
        with nn.intercept_methods(_in_mode(training=False)):
            return model.apply(variables, x)

    return model.apply if type(model) is MLP else apply_fn


def initialised(model: nn.Module, key: jax.Array, x: Any) -> Params:
    """The variables of `model.init`, called in inference mode."""
    with nn.intercept_methods(_in_mode(training=False)):
        return model.init(key, x)


def apply_in_training(
    model: nn.Module, variables: Params, x: jax.Array, key: jax.Array
) -> tuple[jax.Array, Params]:
    """The logits with dropout on, and the updated collections, such as `batch_stats`."""
    # Flax takes any other random stream from `params`.
    rngs = dict(zip(("dropout", "params"), jax.random.split(key), strict=True))
    with nn.intercept_methods(_in_mode(training=True)):
        return model.apply(variables, x, rngs=rngs, mutable=list(variables.keys() - {"params"}))


def _in_mode(*, training: bool) -> Callable[..., Any]:
    """An interceptor that sets the outermost module's mode, and any that a layer leaves open."""

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if context.method_name != "__call__":
            return call(*args, **kwargs)
        takes = inspect.signature(type(module).__call__).parameters
        given = {*list(takes)[1 : len(args) + 1], *kwargs}
        is_layer = isinstance(module, nn.BatchNorm | nn.Dropout)
        imposed = not module.path or (is_layer and not training)
        for name, in_training in _MODES.items():
            value, field = in_training == training, vars(module).get(name)
            if isinstance(field, bool):
                if imposed:
                    # This is the copy that `apply` binds, and not the caller's module.
                    object.__setattr__(module, name, value)
            elif name in takes:
                left_open = takes[name].default in (None, inspect.Parameter.empty)
                if (imposed and name in kwargs) or (name not in given and (imposed or left_open)):
                    kwargs = kwargs | {name: value}
        if training and isinstance(module, nn.BatchNorm):
            _require_a_variance(module, args, kwargs)
        return call(*args, **kwargs)

    return intercept


def _require_a_variance(layer: nn.BatchNorm, args: Any, kwargs: Any) -> None:
    frozen = layer.use_running_average or kwargs.get("use_running_average") or any(args[1:2])
    if args and not frozen and args[0].size == args[0].shape[-1]:
        raise InputError("BatchNorm cannot train on one example at a time: set batch_size")
