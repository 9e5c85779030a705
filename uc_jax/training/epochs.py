"""One pass over the data, by the blocked form where that is exact and by optax steps elsewhere."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.extend.core import Literal

from uc_jax._jax import is_outermost, jit
from uc_jax._sharding import on_one_device
from uc_jax.data import Dataset
from uc_jax.networks import MLP, inference_fn, sigmoid_loss
from uc_jax.networks.logits import Loss
from uc_jax.networks.mlp import Params
from uc_jax.training import native
from uc_jax.training.blocked import blocked_steps
from uc_jax.training.chunks import Chunk, checked_data, to_chunks
from uc_jax.training.steps import Recipe, State, chunk_steps, rounded_like, widened


@on_one_device
def train_epoch(
    model: nn.Module,
    optimizer: optax.GradientTransformation,
    params: Params,
    opt_state: optax.OptState,
    data: Dataset,
    *,
    loss: Loss = sigmoid_loss,
    batch_size: int = 1,
    key: jax.Array | None = None,
) -> tuple[Params, optax.OptState]:
    """Takes one optimizer step on each batch, in the data's order.

    Args:
        model: any linen module from a batch to logits.
        optimizer: any optax optimizer.
        params: the module's variables.
        opt_state: the optimizer's state, as from `optimizer.init({"params": params["params"]})`.
        data: inputs of shape (points, ...), and class indices.
        loss: a function of one example's logits and label. A step follows its mean over a batch.
        batch_size: examples in a step.
        key: the random key of dropout. Give each epoch its own.

    Returns:
        The new variables, and the new state of the optimizer. Half precision is trained in float32,
        and rounded at the end.
    """
    chunks = to_chunks(checked_data(model, params, data), batch_size)
    state = widened(given := (params, opt_state))
    run_epoch = epoch_function(Recipe(model, optimizer, loss, int(batch_size)), state[0], key)
    return jax.device_put(rounded_like(given, run_epoch(state, chunks, 0)))


def uses_blocked_form(optimizer: optax.GradientTransformation, params: Params) -> bool:
    """Tells whether an `MLP` with batches of one takes the fast, blocked form of SGD.

    Args:
        optimizer: any optax optimizer.
        params: the parameters that it would update.

    Returns:
        True for SGD at a constant rate, with no momentum, decay or clipping.

    >>> params = {"kernel": np.ones((2, 2), np.float32)}
    >>> uses_blocked_form(optax.sgd(0.2), params), uses_blocked_form(optax.sgd(0.2, 0.9), params)
    (True, False)
    """
    return _constant_rate(optimizer, params) is not None


def epoch_function(
    recipe: Recipe, params: Params, key: jax.Array | None = None
) -> Callable[..., State]:
    """The function from a state, the data and the epoch's number to the next state."""
    rate, recipe = blocked_rate(recipe, params), recipe._replace(max_epochs=1)
    # Inside a caller's jit, the blocked form's one-kernel loop can abort XLA's CPU compiler.
    rate = rate if is_outermost() else None
    # An MLP draws nothing, and is spared the work on keys.
    key = None if type(recipe.model) is MLP else key_or_default(key)

    def run_epoch(state: State, chunks: list[Chunk], epoch: int) -> State:
        if rate is not None and native.replaces_xla(recipe.model, recipe.loss, state[0]):
            return native.steps(state[0], rate, chunks, recipe.loss), state[1]
        for index, chunk in enumerate(chunks):
            if rate is not None:
                state = blocked_steps(state[0], rate, chunk, recipe.loss), state[1]
                continue
            own = None if key is None else chunk_key(key, epoch, index)
            state = chunk_steps(
                recipe, state, chunk, own, singly=_is_slow_in_a_loop(recipe, state, chunk)
            )
        return state

    return run_epoch


@jit()
def chunk_key(key: jax.Array, epoch: Any, index: Any) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, epoch), index)


def epoch_order(key: jax.Array | None, epoch: int, points: int) -> np.ndarray:
    """The order in which an epoch that shuffles takes the points."""
    seed = np.asarray(jax.random.bits(key_or_default(key), (4,), np.uint32)).tolist()
    return np.random.default_rng([*seed, epoch]).permutation(points)


def _is_slow_in_a_loop(recipe: Recipe, state: State, chunk: Chunk) -> bool:
    """Inside a compiled loop, a CPU takes ten times as long over a convolution's gradient."""
    if type(recipe.model) is MLP or jax.default_backend() != "cpu":
        return False
    leaves, structure = jax.tree.flatten((state[0], chunk.x))
    return _convolves(Recipe(recipe.model), structure, tuple(map(jax.typeof, leaves)))


@functools.lru_cache(256)
def _convolves(recipe: Recipe, structure: Any, types: tuple[Any, ...]) -> bool:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    program = jax.make_jaxpr(inference_fn(recipe.model))(*jax.tree.unflatten(structure, shapes))
    return "conv_general_dilated" in str(program)


def key_or_default(key: jax.Array | None) -> jax.Array:
    # The generator is named, so JAX's global choice of one cannot change a result.
    return jax.random.key(0, impl="philox4x32") if key is None else key


def blocked_rate(recipe: Recipe, params: Params) -> float | None:
    """SGD's rate, if the recipe can take the blocked form."""
    eligible = type(recipe.model) is MLP and recipe.batch_size == 1
    return _constant_rate(recipe.optimizer, params) if eligible else None


def _constant_rate(optimizer: optax.GradientTransformation, params: Params) -> float | None:
    """The learning rate, if the update is nothing but one constant times each gradient.

    An optax optimizer is a pair of closures, so this reads the program that its update traces.
    Trying it on sample gradients could not rule out, say, clipping at a large threshold.
    """
    opt_state = jax.eval_shape(optimizer.init, params)
    if jax.tree.leaves(opt_state):
        return None
    program = jax.make_jaxpr(optimizer.update)(params, opt_state, params).jaxpr
    producers = {equation.outvars[0]: equation for equation in program.eqns if equation.outvars}
    factors = set()
    for gradient, update in zip(program.invars, program.outvars, strict=False):
        equation = None if isinstance(update, Literal) else producers.get(update)
        if equation is None or equation.primitive is not jax.lax.mul_p:
            return None
        others = [operand for operand in equation.invars if operand is not gradient]
        if len(others) != 1 or not isinstance(others[0], Literal) or np.ndim(others[0].val):
            return None
        factors.add(float(others[0].val))
    return -factors.pop() if len(factors) == 1 else None
