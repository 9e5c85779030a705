"""A study's built-in networks, a user's factory of models, and optimizers whose rates are data."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from uc_jax import _checks
from uc_jax._checks import InputError

BUILT_IN = ("mlp", "cnn")
# The hyperparameters that shape a model.
OF_THE_MODEL = ("width", "depth", "dropout")
# The collection in which a built-in network finds its dropout rate, while it trains.
RATES = "rates"
_HE, _EXACT = nn.initializers.he_normal(), jax.lax.Precision.HIGHEST
_SMALLEST_SIDE = 4


class ReluNetwork(nn.Module):
    """`depth - 1` hidden ReLU layers, each followed by dropout, and a dense layer.

    Convolutions are 3 × 3, and have a stride of 2 while the image's sides exceed 4.
    """

    width: int
    depth: int
    classes: int
    convolutional: bool
    has_dropout: bool

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(*x.shape[:3], -1) if self.convolutional else x.reshape(len(x), -1)
        for _ in range(self.depth - 1):
            if self.convolutional:
                stride = 1 + (min(x.shape[1:3]) > _SMALLEST_SIDE)
                x = nn.relu(
                    nn.Conv(self.width, (3, 3), stride, kernel_init=_HE, precision=_EXACT)(x)
                )
            else:
                x = nn.relu(nn.Dense(self.width, kernel_init=_HE, precision=_EXACT)(x))
            if train and self.has_dropout and not self.is_initializing():
                kept = 1 - self.get_variable(RATES, "dropout")
                x = jnp.where(
                    jax.random.bernoulli(self.make_rng("dropout"), kept, x.shape), x / kept, 0
                )
        return nn.Dense(self.classes, precision=_EXACT)(x.reshape(len(x), -1))


def taken_by(factory: Any, offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `offered` keywords that a factory names, or all if it takes any."""
    if isinstance(factory, nn.Module):
        return {}
    parameters = inspect.signature(factory).parameters
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters.values())
    return {name: x for name, x in offered.items() if takes_any or name in parameters}


def built(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    if isinstance(factory, nn.Module):
        return factory
    try:
        return factory(**arguments)
    except Exception as error:
        call = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        raise InputError(
            f"the model factory fails on ({call}): {_checks.first_line(error)}"
        ) from error


# Compiled programs are looked up by the optimizer's identity.
@functools.cache
def optimizer(name: str) -> optax.GradientTransformation:
    """It reads its `rate` and `decay` from its state, so one program serves all their values."""

    def chain(rate: Any, decay: Any) -> optax.GradientTransformation:
        base = optax.sgd(rate, 0.9) if name == "momentum" else getattr(optax, name)(rate)
        return optax.chain(optax.add_decayed_weights(decay), base)

    return optax.inject_hyperparams(chain, hyperparam_dtype=jnp.float32)(math.nan, math.nan)
