"""The optimizer's steps, for any module, optimizer, loss and batch size."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from uc_jax._jax import fresh_traces, is_outermost, jit
from uc_jax._optax import update
from uc_jax.networks import MLP, inference_fn, margin, sigmoid_loss, softmax_loss, squared_loss
from uc_jax.networks.linen import apply_in_training
from uc_jax.networks.mlp import Params
from uc_jax.networks.relu import ReluNetwork
from uc_jax.training.batches import Epoch, tick_rows
from uc_jax.training.blocked import blocked_steps
from uc_jax.training.optimizers import constant_rate

# All of a module's variables, and the optimizer's state for its `params`.
State = tuple[Params, optax.OptState]
# A function of one example's logits and label, whose gradient a step follows.
TrainingLoss = Callable[[jax.Array, jax.Array], jax.Array]
# Up to so many weights, blocked steps are too small to share among a CPU's cores.
_SMALL = 2**18


class Method(NamedTuple):
    """How runs are trained: what they must have in common to train side by side."""

    model: nn.Module
    optimizer: optax.GradientTransformation = optax.identity()
    loss: TrainingLoss = sigmoid_loss
    batch_size: int = 1
    max_epochs: int = 1
    shuffle: bool = False

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Method) and _identity(self) == _identity(other)


def _identity(method: Method) -> tuple[Any, ...]:
    """A module with a list in it, such as `nn.Sequential`, has no hash, and is known by its id."""
    try:
        hash(method.model)
    except TypeError:
        return id(method.model), *method[1:]
    return tuple(method)


class VersionName(str):
    """The name of one version of a user's module. It equals only itself."""

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__


def tracing(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """The context to trace a model in. JAX may hold traces of an earlier version's helpers."""
    return fresh_traces() if isinstance(model.name, VersionName) else contextlib.nullcontext()


def compiled_form(method: Method, params: Params) -> tuple[Method, float | None]:
    """The part of a method that is compiled, and SGD's rate if it takes the blocked form."""
    # Inside a caller's jit, the blocked form's one-kernel loop can abort XLA's CPU compiler.
    eligible = type(method.model) is MLP and method.batch_size == 1 and is_outermost()
    if eligible and (rate := constant_rate(method.optimizer, params)) is not None:
        return Method(method.model, loss=method.loss, shuffle=method.shuffle), rate
    return method._replace(max_epochs=1), None


def trained_part(variables: Params) -> Params:
    """The variables that the optimizer moves: the `params` collection, under that name."""
    return variables if len(variables) == 1 else type(variables)({"params": variables["params"]})


def widened(tree: Any) -> Any:
    """The tree with half precision as float32, in which a small step is not rounded away."""
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if _is_half(leaf) else leaf, tree)


def rounded_like(original: Any, tree: Any) -> Any:
    """The inverse of `widened`: the tree in the half precision that the original had."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = zip(jax.tree.leaves(original), leaves, strict=True)
    rounded = [x.astype(like.dtype) if _is_half(like) else x for like, x in pairs]
    return jax.tree.unflatten(structure, rounded)


def _is_half(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) in (jnp.bfloat16, jnp.float16)


def select(condition: jax.Array, yes: Any, no: Any) -> Any:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), yes, no)


def each_example(read: TrainingLoss, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """A loss or the margin of each example. With one logit, its sign is the class."""
    logits = logits.reshape(len(logits), -1)
    if logits.shape[1] == 1 and read is squared_loss:
        return (logits[:, 0] - (2 * labels - 1).astype(logits.dtype)) ** 2
    if logits.shape[1] == 1 and read in (margin, sigmoid_loss, softmax_loss):
        logits, read = jnp.pad(logits, [(0, 0), (1, 0)]), margin if read is margin else softmax_loss
    values = jax.vmap(read)(logits, labels)
    return values if values.ndim == 1 else values.reshape(len(values), -1).mean(axis=1)


def step(
    method: Method, state: State, x: Any, y: Any, key: Any = None, counted: Any = None
) -> State:
    """One step on the mean loss of a batch's `counted` rows. An `MLP` also takes one bare row."""
    variables, opt_state = state

    def objective(trained: Params) -> tuple[jax.Array, Params]:
        merged = {**variables, **trained}
        updated: Params
        if type(method.model) is MLP:
            logits, updated = jnp.asarray(method.model.apply(merged, x)), {}
        else:
            logits, updated = apply_in_training(method.model, merged, x, key)
        if jnp.ndim(y) == 0:
            return method.loss(logits, y), updated
        return each_example(method.loss, logits, y).mean(where=counted), updated

    trained = trained_part(variables)
    with tracing(method.model):
        (value, updated), gradient = jax.value_and_grad(objective, has_aux=True)(trained)
        updates, opt_state = update(
            method.optimizer, gradient, opt_state, trained, value, lambda moved: objective(moved)[0]
        )
    return _updated(variables, {**updated, **optax.apply_updates(trained, updates)}), opt_state


@jit("method", "rows")
def batch_step(method: Method, rows: int, state: State, epoch: Epoch, start: Any) -> State:
    """The step on so many `rows` of the epoch, from `start`."""
    x, y = epoch.take(start, rows)
    key = None if type(method.model) is MLP else jax.random.fold_in(epoch.key, start)
    if not _takes_padding(method.model):
        return step(method, state, x, y, key)
    if rows == 1 and key is None:
        return step(method, state, x[0], y[0])
    # A lane that is past its end counts one row: a line search takes its longest over a NaN.
    counted = jnp.arange(rows, dtype="int32") < jnp.maximum(epoch.size - start, 1)
    # The other rows may be held out, and an overflow in one would spoil the gradient.
    x, y = (jnp.where(jnp.expand_dims(counted, range(1, z.ndim)), z, 0) for z in (x, y))
    return step(method, state, x, y, key, counted)


def _takes_padding(model: nn.Module) -> bool:
    """In a user's module, rows that fill up a batch could enter BatchNorm's statistics."""
    return type(model) in (MLP, ReluNetwork)


def steps_from(
    method: Method,
    rate: float | None,
    state: State,
    epoch: Epoch,
    start: Any,
    rows: Any,
    in_lanes: bool = False,
) -> State:
    """Takes a step for each batch in so many `rows` of the epoch, from `start`.

    With `in_lanes` the rows are at most a tick's, and the loop's length does not depend on them.
    """
    if rate is not None:
        moved = blocked_steps(state[0], rate, method.loss, epoch, start, rows, in_lanes)
        return _updated(state[0], moved), state[1]
    size = method.batch_size

    def one(index: jax.Array, state: State) -> State:
        offset = jnp.int32(index) * size
        moved = batch_step(method, size, state, epoch, start + offset)
        return select(offset < rows, moved, state) if in_lanes else moved

    count = tick_rows(size) // size if in_lanes else (rows + size - 1) // size
    return jax.lax.fori_loop(0, count, one, state)


_steps, _serial_steps = (jit("method", serial=x)(steps_from) for x in (False, True))


def last_batch(method: Method, n_train: int) -> int:
    """The rows of an epoch's short last batch, if it needs a step of its own shape, or else 0."""
    return 0 if _takes_padding(method.model) else n_train % method.batch_size


def last_step(method: Method, rows: int, state: State, epoch: Epoch) -> State:
    """The step on `last_batch`. BatchNorm skips a single example, which has no variance."""
    if rows > ("batch_stats" in state[0]):
        return batch_step(method, rows, state, epoch, epoch.size - rows)
    return state


def whole_epoch(method: Method, rate: float | None, state: State, epoch: Epoch) -> State:
    """Takes all of one run's steps in an epoch. The epoch's size must not be traced."""
    short = last_batch(method, int(epoch.size))
    rows = int(epoch.size) - short
    if not is_outermost():
        state = _scanned_steps(method, rows, state, epoch)
    elif is_slow_in_a_loop(method, state[0], epoch.sample.x):
        for start in range(0, rows, method.batch_size):
            state = batch_step(method, method.batch_size, state, epoch, np.int32(start))
    else:
        is_small = rate is not None and sum(x.size for x in jax.tree.leaves(state)) <= _SMALL
        take = _serial_steps if is_small else _steps
        state = take(method, rate, state, epoch, np.int32(0), np.int32(rows))
    return last_step(method, short, state, epoch)


@jit("method", "rows")
def _scanned_steps(method: Method, rows: int, state: State, epoch: Epoch) -> State:
    """The steps on the first `rows`, in a loop of known length, which `jax.grad` requires."""

    def one(state: State, start: jax.Array) -> tuple[State, None]:
        return batch_step(method, method.batch_size, state, epoch, start), None

    return jax.lax.scan(one, state, jnp.arange(0, rows, method.batch_size, dtype="int32"))[0]


def is_slow_in_a_loop(method: Method, variables: Params, x: Any) -> bool:
    """Inside a compiled loop, a CPU takes ten times as long over a convolution's gradient."""
    if type(method.model) is MLP or jax.default_backend() != "cpu":
        return False
    leaves, structure = jax.tree.flatten((variables, x))
    return _convolves(Method(method.model), structure, tuple(map(jax.typeof, leaves)))


@functools.lru_cache(256)
def _convolves(method: Method, structure: Any, types: tuple[Any, ...]) -> bool:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
    program = jax.make_jaxpr(inference_fn(method.model))(*jax.tree.unflatten(structure, shapes))
    return "conv_general_dilated" in str(program)


def _updated(variables: Params, collections: Params) -> Params:
    """The variables with these collections replaced, in their own kind of dict."""
    merged = jax.tree.leaves({**variables, **collections})
    return jax.tree.unflatten(jax.tree.structure(variables), merged)
