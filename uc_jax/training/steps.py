"""The optax step, for any module, optimizer, loss and batch size."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from uc_jax._jax import jit
from uc_jax.networks import MLP, margin, sigmoid_loss, softmax_loss
from uc_jax.networks.linen import apply_in_training
from uc_jax.networks.logits import Loss
from uc_jax.networks.mlp import Params
from uc_jax.training.chunks import Chunk

# All of a module's variables, and the optimizer's state for its `params`.
State = tuple[Params, optax.OptState]


class Recipe(NamedTuple):
    """What runs must have in common to share a compiled program."""

    model: nn.Module
    optimizer: optax.GradientTransformation = optax.identity()
    loss: Loss = sigmoid_loss
    batch_size: int = 1
    max_epochs: int = 1

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and _identity(self) == _identity(other)


def _identity(recipe: Recipe) -> tuple[Any, ...]:
    """A module with a list in it, such as `nn.Sequential`, has no hash, and is known by its id."""
    try:
        hash(recipe.model)
    except TypeError:
        return id(recipe.model), *recipe[1:]
    return tuple(recipe)


def trained_part(variables: Params) -> Params:
    """The variables that the optimizer moves: the `params` collection, under that name."""
    return variables if len(variables) == 1 else type(variables)({"params": variables["params"]})


def widened(tree: Any) -> Any:
    """The tree with half precision as float32, in which a small step is not rounded away."""

    def widen(leaf: Any) -> Any:
        is_half = getattr(leaf, "dtype", None) in (jnp.bfloat16, jnp.float16)
        return leaf.astype(jnp.float32) if is_half else leaf

    return jax.tree.map(widen, tree)


def rounded_like(original: Any, tree: Any) -> Any:
    """The inverse of `widened`: the tree in the half precision that the original had."""

    def narrow(like: Any, leaf: Any) -> Any:
        is_half = getattr(like, "dtype", None) in (jnp.bfloat16, jnp.float16)
        return leaf.astype(like.dtype) if is_half else leaf

    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(narrow, jax.tree.leaves(original), leaves))


def each_example(read: Loss, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """A loss or the margin of each example. One logit z stands for the two logits (0, z)."""
    logits = logits.reshape(len(logits), -1)
    if logits.shape[1] == 1 and read in (margin, sigmoid_loss, softmax_loss):
        logits, read = jnp.pad(logits, [(0, 0), (1, 0)]), margin if read is margin else softmax_loss
    values = jax.vmap(read)(logits, labels)
    return values if values.ndim == 1 else values.reshape(len(values), -1).mean(axis=1)


def step(
    recipe: Recipe, state: State, x: Any, y: Any, key: Any = None, counted: Any = None
) -> State:
    """One step on the mean loss of a batch's `counted` rows. An `MLP` also takes one bare row."""
    variables, opt_state = state

    def objective(trained: Params) -> tuple[jax.Array, Params]:
        merged = {**variables, **trained}
        updated: Params
        if type(recipe.model) is MLP:
            logits, updated = jnp.asarray(recipe.model.apply(merged, x)), {}
        else:
            logits, updated = apply_in_training(recipe.model, merged, x, key)
        if jnp.ndim(y) == 0:
            return recipe.loss(logits, y), updated
        return each_example(recipe.loss, logits, y).mean(where=counted), updated

    trained = trained_part(variables)
    gradient, updated = jax.grad(objective, has_aux=True)(trained)
    # optax raises floats to integer powers.
    with jax.numpy_dtype_promotion("standard"):
        updates, opt_state = recipe.optimizer.update(gradient, opt_state, trained)
    moved = {**variables, **updated, **optax.apply_updates(trained, updates)}
    return jax.tree.unflatten(jax.tree.structure(variables), jax.tree.leaves(moved)), opt_state


def batch_step(
    recipe: Recipe, state: State, x: jax.Array, y: jax.Array, index: Any, size: Any, key: Any = None
) -> State:
    """The step on batch `index` of these rows, of which the first `size` are data."""
    batch_size = recipe.batch_size
    if type(recipe.model) is MLP and batch_size == 1:
        return step(recipe, state, x[index], y[index])
    start = index * batch_size
    x, y = (jax.lax.dynamic_slice_in_dim(rows, start, batch_size) for rows in (x, y))
    return step(recipe, state, x, y, key, start + jnp.arange(batch_size) < size)


def chunk_steps(
    recipe: Recipe, state: State, chunk: Chunk, key: Any, *, singly: bool = False
) -> State:
    """Takes one step for each batch of the chunk, in order. The last one may be short.

    With `singly`, each is a call of its own, and not a turn of a compiled loop.
    """
    full, rest = divmod(chunk.size, recipe.batch_size)
    if type(recipe.model) is MLP:
        return _steps(recipe, state, chunk, full + bool(rest), None)
    for index in range(full * singly):
        state = _one_step(recipe, recipe.batch_size, state, chunk, index, key)
    state = state if singly else _steps(recipe, state, chunk, full, key)
    # Padding would enter BatchNorm's statistics, and a single example has no variance.
    if rest > ("batch_stats" in state[0]):
        state = _one_step(recipe, rest, state, chunk, full, key)
    return state


@jit("recipe")
def _steps(recipe: Recipe, state: State, chunk: Chunk, count: int, key: Any) -> State:
    def one(index: jax.Array, state: State) -> State:
        own = None if key is None else jax.random.fold_in(key, index)
        return batch_step(recipe, state, chunk.x, chunk.y, index, chunk.size, own)

    return jax.lax.fori_loop(0, count, one, state)


@jit("recipe", "rows")
def _one_step(recipe: Recipe, rows: int, state: State, chunk: Chunk, index: int, key: Any) -> State:
    x, y = (jax.lax.dynamic_slice_in_dim(z, index * recipe.batch_size, rows) for z in chunk[:2])
    return step(recipe, state, x, y, jax.random.fold_in(key, index))
