"""The blocked form of SGD: the iterates of one example a step, at the speed of matrix products.

A step on input x adds the outer product x·uᵀ to the first kernel K, where u is the update of the
pre-activation x·K. So within a block of inputs X, step t sees the pre-activation
(X·K)[t] + Σ_{s<t} (x_t·x_s) u_s, and K itself need only be written once, as K + Xᵀ·U. A column of
ones in X makes the bias a row of K. The later layers take their ordinary step.
"""

import jax
import jax.numpy as jnp
import optax

from uc_jax._jax import as_one_kernel, jit
from uc_jax.networks import sigmoid_loss
from uc_jax.networks.logits import Loss
from uc_jax.networks.mlp import Layer, Params, from_layers, to_layers
from uc_jax.training.chunks import Chunk

# Products with K want a long block, but each step reads all the u of its block. So a block is cut
# into panels: a step reads its own panel, and earlier panels enter by one matrix product.
BLOCK = 64
PANEL = 16
# Up to this many later weights, a step costs less than dispatching its operations.
_SMALL_HEAD = 2**14


@jit("loss")
def blocked_steps(
    params: Params, learning_rate: float, chunk: Chunk, loss: Loss = sigmoid_loss
) -> Params:
    """Takes one step of plain SGD for each example of the chunk, in order."""
    inputs, labels, size = chunk
    sgd = optax.sgd(learning_rate)
    (kernel, bias), *rest = to_layers(params)

    def block(
        index: jax.Array, state: tuple[jax.Array, list[Layer]]
    ) -> tuple[jax.Array, list[Layer]]:
        first, head = state
        left = size - index * BLOCK
        x = jax.lax.dynamic_slice_in_dim(inputs, index * BLOCK, BLOCK)
        y = jax.lax.dynamic_slice_in_dim(labels, index * BLOCK, BLOCK)
        # Padding gets no 1, so its rows stay zero throughout.
        x = jnp.column_stack([x, (jnp.arange(BLOCK) < left).astype(x.dtype)])
        gram, z = x @ x.T, x @ first
        updates: list[jax.Array] = []
        for start in range(0, BLOCK, PANEL):
            rows = slice(start, start + PANEL)
            known = z[rows] + gram[rows, :start] @ jnp.vstack(updates) if start else z[rows]
            steps = jnp.clip(left - start, 0, PANEL)
            head, update = _panel(sgd, loss, head, known, gram[rows, rows], y[rows], steps)
            updates.append(update)
        return first + x.T @ jnp.vstack(updates), head

    with jax.default_matmul_precision("highest"):
        state = jnp.vstack([kernel, bias]), transposed(rest)
        first, head = jax.lax.fori_loop(0, -(-size // BLOCK), block, state)
    return from_layers([(first[:-1], first[-1]), *transposed(head)])


def _panel(
    sgd: optax.GradientTransformation,
    loss: Loss,
    head: list[Layer],
    z: jax.Array,
    gram: jax.Array,
    y: jax.Array,
    steps: jax.Array,
) -> tuple[list[Layer], jax.Array]:
    """Steps through a panel, and returns the later layers and the rows u."""
    # Step t overwrites row t of z with u_t, so one product with these weights gives the next
    # pre-activation: the earlier rows are updates, and its own row is still z.
    weights = jnp.tril(gram, -1) + jnp.eye(PANEL, dtype=gram.dtype)

    def step(t: jax.Array, state: tuple[list[Layer], jax.Array]) -> tuple[list[Layer], jax.Array]:
        head, rows = state
        gradients = jax.grad(_head_loss, argnums=(0, 1))(head, weights[t] @ rows, y[t], loss)
        (head_update, u), _ = sgd.update(gradients, sgd.init(gradients))
        return optax.apply_updates(head, head_update), rows.at[t].set(u)

    if sum(kernel.size for kernel, _ in head) > _SMALL_HEAD:
        return jax.lax.fori_loop(0, steps, step, (head, z))
    return as_one_kernel(lambda state: jax.lax.fori_loop(0, steps, step, state), (head, z))


def _head_loss(head: list[Layer], z: jax.Array, label: jax.Array, loss: Loss) -> jax.Array:
    for kernel, bias in head:
        z = kernel @ jax.nn.relu(z) + bias
    return loss(z, label)


def transposed(layers: list[Layer]) -> list[Layer]:
    # Stored as (out, hidden), the last kernel has its long axis contiguous, which vectorises.
    return [(kernel.T, bias) for kernel, bias in layers]
