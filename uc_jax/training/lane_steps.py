"""A lane's steps of SGD, in the blocked form, laid out for an accelerator.

There a step costs its kernel launches, not its arithmetic. A loop would add launches to count, to
slice and to write a row. So a block's steps are unrolled, with each row an array of its own.
"""

import jax
import jax.numpy as jnp

from uc_jax.networks.logits import Loss
from uc_jax.networks.mlp import Layer, Params, from_layers, to_layers
from uc_jax.training.blocked import transposed

BLOCK = 16
# A sum of up to this many rows is written out, so that it fuses with its neighbours.
_FEW_ROWS = 10

_State = tuple[jax.Array, list[Layer]]


def unrolled_steps(
    params: Params, learning_rate: float, x: jax.Array, y: jax.Array, size: jax.Array, loss: Loss
) -> Params:
    """One step for each of the first `size` rows, by a loop whose length does not depend on it."""
    (kernel, bias), *rest = to_layers(params)
    counted = jnp.arange(len(y)) < size
    x = jnp.where(counted[:, None], jnp.pad(x, [(0, 0), (0, 1)], constant_values=1), 0)
    rates = jnp.where(counted, jnp.float32(learning_rate), 0)
    x, y, rates = (part.reshape(-1, BLOCK, *part.shape[1:]) for part in (x, y, rates))

    def block(state: _State, rows: tuple[jax.Array, ...]) -> tuple[_State, None]:
        (first, head), (x, gram, y, rates) = state, rows
        known, updates = x @ first, list[jax.Array]()
        for t in range(BLOCK):
            z = sum((gram[t, s] * u for s, u in enumerate(updates)), known[t])
            # Without the barrier, XLA splits the update of the head off into more launches.
            head, u = _head_step(head, jax.lax.optimization_barrier(z), y[t], rates[t], loss)
            updates.append(u)
        return (first + x.T @ jnp.stack(updates), head), None

    with jax.default_matmul_precision("highest"):
        start = jnp.vstack([kernel, bias]), transposed(rest)
        (first, head), _ = jax.lax.scan(block, start, (x, x @ x.mT, y, rates))
    return from_layers([(first[:-1], first[-1]), *transposed(head)])


def _head_step(
    head: list[Layer], z: jax.Array, label: jax.Array, rate: jax.Array, loss: Loss
) -> tuple[list[Layer], jax.Array]:
    """The later layers after a step, and the update of their input z.

    Left to `jax.grad` and to matrix products, the same arithmetic takes a launch more.
    """
    inputs = []
    for kernel, bias in head:
        inputs.append(hidden := jnp.maximum(z, 0)[None])
        z = (kernel * hidden).sum(axis=1) + bias
    u, moved = -rate * jax.grad(loss)(z, label), list[Layer]()
    for (kernel, bias), hidden in zip(head[::-1], inputs[::-1], strict=True):
        moved.insert(0, (kernel + u[:, None] * hidden, bias + u))
        back = sum(u[i] * kernel[i] for i in range(len(u))) if len(u) <= _FEW_ROWS else u @ kernel
        u = jnp.where(hidden[0] > 0, back, 0)
    return moved, u
