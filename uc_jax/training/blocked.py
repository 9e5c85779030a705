"""The blocked form of SGD: the iterates of one example a step, at the speed of matrix products.

A step on input x adds the outer product x·uᵀ to the first kernel K, where u is the update of the
pre-activation x·K. So within a block of inputs X, step t sees the pre-activation
(X·K)[t] + Σ_{s<t} (x_t·x_s) u_s, and K itself need only be written once, as K + Xᵀ·U. A column of
ones in X makes the bias a row of K. The later layers, the head, take their ordinary step.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from uc_jax._jax import as_one_kernel
from uc_jax.networks.mlp import Layer, Params, from_layers, to_layers
from uc_jax.training.batches import Epoch, tick_rows

UNROLLED_BLOCK = 16
# A step reads all the u of its panel, and a panel all those of its block. A longer block passes
# over K less often, which pays where K has more rows than these.
_PANELS, _SHORT_BLOCK, _LONG_BLOCK, _MANY_INPUTS = 4, 32, 64, 48
# Up to this many rows in K, a step that updates K itself reads less than one in a block.
_FEW_INPUTS, _PLAIN_ROWS = 16, 256
# Up to this many weights in the head, a step costs less than dispatching its operations.
_SMALL_HEAD = 2**14
# A sum of up to this many rows is written out, so that it fuses with its neighbours.
_FEW_ROWS = 10

# K, and the head. Its kernels are (out, in), so that the last one's long axis is contiguous.
_Weights = tuple[jax.Array, list[Layer]]
_Function = Callable[..., jax.Array]


def blocked_steps(
    params: Params,
    rate: float,
    loss: _Function,
    epoch: Epoch,
    start: Any,
    rows: Any,
    in_lanes: bool,
) -> Params:
    """Takes an `MLP`'s step of plain SGD on each of so many `rows` of the epoch, from `start`."""
    (kernel, bias), *head = to_layers(params)
    if in_lanes or jax.default_backend() != "cpu":
        steps, length = _unrolled, tick_rows(1)
    elif len(kernel) < _FEW_INPUTS:
        steps, length = _plain, _PLAIN_ROWS
    else:
        steps, length = _looped, _LONG_BLOCK if len(kernel) > _MANY_INPUTS else _SHORT_BLOCK

    def block(index: Any, weights: _Weights) -> _Weights:
        x, y = epoch.take(start + index * length, length)
        count = jnp.minimum(rows - index * length, length)
        # Rows past the last get no 1, so they are zero throughout and add nothing to K.
        counted = jnp.arange(length, dtype="int32")[:, None] < count
        x = jnp.hstack([jnp.where(counted, x, 0), counted.astype(x.dtype)])
        return steps(loss, rate, weights, x, y, count)

    with jax.default_matmul_precision("highest"):
        weights = jnp.vstack([kernel, bias]), _transposed(head)
        if in_lanes:
            first, head = block(0, weights)
        else:
            first, head = jax.lax.fori_loop(0, (rows + length - 1) // length, block, weights)
    return from_layers([(first[:-1], first[-1]), *_transposed(head)])


def _plain(loss: _Function, rate: float, weights: _Weights, x: Any, y: Any, count: Any) -> _Weights:
    """Blocks of one row."""

    def step(t: jax.Array, weights: _Weights) -> _Weights:
        first, head = weights
        head, u = _head_step(loss, rate, head, x[t] @ first, y[t], jnp.matmul)
        return first + jnp.outer(x[t], u), head

    return _loop(count, step, weights)


def _looped(
    loss: _Function, rate: float, weights: _Weights, x: Any, y: Any, count: Any
) -> _Weights:
    """One block, in a few panels whose steps are a loop."""
    # With the transpose written out, a CPU takes its faster routine for the last product.
    (first, head), columns = weights, jax.lax.optimization_barrier(x.T)
    # Step t overwrites row t of X·K with u_t, so one product with these factors gives the next
    # pre-activation: the earlier rows are updates, and its own row is still that of X·K.
    factors = jnp.tril(x @ columns, -1) + jnp.eye(len(x), dtype=x.dtype)
    rows, size = x @ first, len(x) // _PANELS

    def step(factors: Any, y: Any, t: jax.Array, state: _Weights) -> _Weights:
        rows, head = state
        head, u = _head_step(loss, rate, head, factors[t] @ rows, y[t], jnp.matmul)
        return jax.lax.dynamic_update_index_in_dim(rows, u, t, 0), head

    for start in range(0, len(x), size):
        own = slice(start, end := start + size)
        # The same holds for a panel's rows, once they have the updates of the earlier panels.
        earlier = jnp.hstack([factors[own, :start], jnp.eye(size, dtype=x.dtype)])
        panel = earlier @ rows[:end] if start else rows[own]
        steps = functools.partial(step, factors[own, own], y[own])
        panel, head = _loop(jnp.clip(count - start, 0, size), steps, (panel, head))
        rows = jax.lax.dynamic_update_slice_in_dim(rows, panel, start, 0)
    # A row past the last is no update, but its input is 0.
    return first + columns @ rows, head


def _unrolled(
    loss: _Function, rate: float, weights: _Weights, x: Any, y: Any, count: Any
) -> _Weights:
    """Several blocks, whose steps are unrolled, with each u an array of its own.

    On an accelerator a step costs its kernel launches, and not its arithmetic. A loop would add
    launches to count, to slice and to write a row.
    """
    rates = jnp.where(jnp.arange(len(y), dtype="int32") < count, rate, 0)
    x, y, rates = (part.reshape(-1, UNROLLED_BLOCK, *part.shape[1:]) for part in (x, y, rates))

    def fusable_product(kernel: jax.Array, hidden: jax.Array) -> jax.Array:
        return (kernel * hidden[None]).sum(axis=1)

    def block(weights: _Weights, rows: tuple[jax.Array, ...]) -> tuple[_Weights, None]:
        (first, head), (x, gram, y, rates) = weights, rows
        known, updates = x @ first, list[jax.Array]()
        for t in range(UNROLLED_BLOCK):
            z = sum((gram[t, s] * u for s, u in enumerate(updates)), known[t])
            # Without the barrier, XLA splits the update of the head off into more launches.
            z = jax.lax.optimization_barrier(z)
            head, u = _head_step(loss, rates[t], head, z, y[t], fusable_product)
            updates.append(u)
        return (first + x.T @ jnp.stack(updates), head), None

    return jax.lax.scan(block, weights, (x, x @ x.mT, y, rates))[0]


def _head_step(
    loss: _Function, rate: Any, head: list[Layer], z: Any, label: Any, product: _Function
) -> tuple[list[Layer], jax.Array]:
    """The head after a step, and the update u of its input z.

    The backward pass is written out, since `jax.grad`'s takes more kernels.
    """
    inputs = []
    for kernel, bias in head:
        inputs.append(hidden := jnp.maximum(z, 0))
        z = product(kernel, hidden) + bias
    u, moved = -rate * jax.grad(loss)(z, label), list[Layer]()
    for (kernel, bias), hidden in zip(head[::-1], inputs[::-1], strict=True):
        moved.insert(0, (kernel + u[:, None] * hidden[None], bias + u))
        back = sum(u[i] * kernel[i] for i in range(len(u))) if len(u) <= _FEW_ROWS else u @ kernel
        u = jax.lax.select(hidden > 0, back, jnp.zeros_like(back))
    return moved, u


def _loop(count: Any, step: Callable[..., _Weights], start: _Weights) -> _Weights:
    loop = functools.partial(jax.lax.fori_loop, 0, count, step)
    is_small = sum(kernel.size for kernel, _ in start[1]) <= _SMALL_HEAD
    return as_one_kernel(loop, start) if is_small else loop(start)


def _transposed(layers: list[Layer]) -> list[Layer]:
    return [(kernel.T, bias) for kernel, bias in layers]
