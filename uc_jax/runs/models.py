"""A user's models and their factories, and a study's optimizers."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import fresh_traces, jit, jit_by_jaxpr
from uc_jax._keys import identity_key
from uc_jax.data import Dataset
from uc_jax.networks.linen import apply_in_training, inference_fn, initialised
from uc_jax.networks.mlp import MLP, Params
from uc_jax.networks.relu import ReluNetwork
from uc_jax.networks.statistics import path_name
from uc_jax.runs import planning
from uc_jax.training.checks import checked_data

MAX_WEIGHTS = 10**8
BUILT_IN = ("mlp", "cnn")
# The hyperparameters that shape a model.
OF_THE_MODEL = ("width", "depth", "dropout")


class Architecture(NamedTuple):
    """A linen `module`, its compiled `init`, the `shapes` of its variables, and its `size`."""

    module: nn.Module
    init: Callable[[jax.Array, np.ndarray], Params]
    shapes: Params
    size: planning.Size


def architecture_of(module: Any, example: np.ndarray, classes: int) -> Architecture:
    """Checks that a module gives logits for so many classes. `example` is a batch of one input."""
    if not isinstance(module, nn.Module):
        raise InputError(
            f"a sweep or a study trains linen modules, and not a {type(module).__name__}: train "
            "other models yourself, and give them to a study as checkpoints"
        )
    initialise: Callable[..., Params] = functools.partial(initialised, module)
    is_built_in = type(module) in (MLP, ReluNetwork)
    initialise = jit_by_jaxpr(initialise if is_built_in else fresh_traces()(initialise), brief=True)
    try:
        shapes = jax.eval_shape(initialise, identity_key(), example)
    except Exception as error:
        reason = _checks.first_line(error)
        raise InputError(f"the model fails on inputs of shape {example.shape}: {reason}") from error
    checked_data(module, shapes, Dataset(example, np.array([classes - 1], "i4")))
    size = planning.size_of(inference_fn(module), shapes, example)
    _checks.at_most("the number of weights", size.weights, MAX_WEIGHTS)
    return Architecture(module, initialise, shapes, size)


def exercised(module: nn.Module, key: jax.Array, batch: jax.Array) -> Any:
    """Initialises a module, runs it in both modes, and takes its gradient: all that a run does."""
    variables = initialised(module, key, batch[:1])

    def objective(params: Params) -> Any:
        logits, updated = apply_in_training(module, {**variables, "params": params}, batch, key)
        return logits.sum(), updated

    gradient = jax.grad(objective, has_aux=True)(variables["params"])
    return gradient, inference_fn(module)(variables, batch)


def restored(shapes: Params, arrays: Mapping[str, np.ndarray], prefix: str = "") -> Params:
    """A tree with these shapes, from a run file's arrays, whose names are a prefix and a path."""

    def leaf(path: Any, shape: Any) -> np.ndarray:
        array = arrays.get(prefix + path_name(path))
        if array is None or array.shape != shape.shape:
            raise InputError(
                "the stored weights are for another model: choose another output folder"
            )
        # An npz file keeps the bytes of bfloat16, but not its name.
        return array.view(shape.dtype) if array.dtype.kind == "V" else array.astype(shape.dtype)

    return jax.tree.map_with_path(leaf, shapes)


def like(shapes: Params, tree: Params) -> Params:
    """Nested dicts of stored arrays, in the structure and the types of `shapes`."""
    return restored(nn.unbox(shapes), traverse_util.flatten_dict(tree, sep="/"))


def taken_by(factory: Any, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `offered` keywords that a factory names, or all if it takes any."""
    if isinstance(factory, nn.Module):
        return {}
    parameters = inspect.signature(factory).parameters
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    return {name: x for name, x in offered.items() if takes_any or name in parameters}


def built(factory: Callable[..., Any], arguments: Mapping[str, Any], what: str = "model") -> Any:
    if isinstance(factory, nn.Module):
        return factory
    try:
        return factory(**arguments)
    except Exception as error:
        call = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        raise InputError(
            f"the {what} factory fails on ({call}): {_checks.first_line(error)}"
        ) from error


# Compiled programs are looked up by the optimizer's identity.
@functools.cache
def optimizer(name: str) -> optax.GradientTransformation:
    """It reads its `rate` and `decay` from its state, so one program serves all their values."""

    def chain(rate: Any, decay: Any) -> optax.GradientTransformation:
        base = optax.sgd(rate, 0.9) if name == "momentum" else getattr(optax, name)(rate)
        return optax.chain(optax.add_decayed_weights(decay), base)

    found = optax.inject_hyperparams(chain, hyperparam_dtype=jnp.float32)(math.nan, math.nan)
    # Run as it is, `init` would compile a program for each array's shape.
    return found._replace(init=jit(brief=True)(found.init))
