"""The Lanczos iteration for a symmetric operator, as a state and a pure step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg

from uc_jax import _xp as xp
from uc_jax._jax import jit

# A remainder that is this small beside its image is rounding: the Krylov subspace is exhausted.
EXHAUSTED = 1e-5
# The rows of the basis that are read together. They stay in a CPU's cache for their second use.
_BLOCK = 8


class Lanczos(NamedTuple):
    """The iteration after some steps. The caller multiplies `vector` by the operator.

    Attributes:
        vector: the next unit vector of the basis, or 0 once the subspace is exhausted.
        basis: the latest vectors, in a ring. Each new one is made orthogonal to them. Two rows give
            the three-term recurrence, and a row for each step gives full reorthogonalisation.
        diagonal: that of the operator in the basis, with 0 for steps not yet taken.
        off_diagonal: the length of each step's remainder, which joins it to the next step.
        steps: how many have been taken.
    """

    vector: jax.Array
    basis: jax.Array
    diagonal: jax.Array
    off_diagonal: jax.Array
    steps: Any


def start(vector: Any, steps: int, kept: int) -> Lanczos:
    """Starts from a unit `vector`, with room for `steps`, and with `kept` rows of the basis."""
    shapes = [(kept, len(vector)), (steps,), (steps,)]
    basis, diagonal, beside = (xp.zeros_like(vector, shape=shape) for shape in shapes)
    return Lanczos(vector, basis, diagonal, beside, np.int32(0))


@jit(donate="state", brief=True)
def step(state: Lanczos, image: jax.Array) -> Lanczos:
    """Takes one step, given the operator's `image` of `state.vector`. It uses up `state`."""
    row = state.steps % len(state.basis)
    basis, block = state.basis.at[row].set(state.vector), min(_BLOCK, len(state.basis))

    def orthogonalised(number: jax.Array, rest: jax.Array) -> jax.Array:
        rows = jax.lax.dynamic_slice_in_dim(basis, number * block, block)
        return rest - (rows @ rest) @ rows

    with jax.default_matmul_precision("highest"):
        overlap, previous = state.vector @ image, basis[row - 1]
        rest = image - overlap * state.vector - (previous @ image) * previous
        # The recurrence leaves only rounding along the basis, so one pass over that is enough.
        blocks = jnp.minimum(state.steps, len(basis) - 1) // block + 1
        rest = jax.lax.fori_loop(0, blocks, orthogonalised, rest)
    length = euclidean(rest)
    return Lanczos(
        jnp.where(length > EXHAUSTED * euclidean(image), rest / length, 0),
        basis,
        state.diagonal.at[state.steps].set(overlap),
        state.off_diagonal.at[state.steps].set(length),
        state.steps + 1,
    )


class Quadrature(NamedTuple):
    """Gauss's rule for the operator's spectrum, as the first vector weighs its eigenvalues.

    Attributes:
        nodes: the Ritz values, in rising order.
        weights: their shares, which add up to 1.
        residuals: each node is this near to an eigenvalue, up to rounding.
    """

    nodes: np.ndarray
    weights: np.ndarray
    residuals: np.ndarray


def quadrature(diagonal: np.ndarray, off_diagonal: np.ndarray) -> Quadrature:
    """The rule of a state's coefficients, with a node for each step before any exhaustion."""
    taken = 1 + np.flatnonzero(abs(diagonal) + off_diagonal).max(initial=0)
    nodes, vectors = linalg.eigh_tridiagonal(diagonal[:taken], off_diagonal[: taken - 1])
    return Quadrature(nodes, vectors[0] ** 2, off_diagonal[taken - 1] * abs(vectors[-1]))


def top_vector(state: Lanczos) -> jax.Array:
    """The unit Ritz vector of the largest value, after all steps, if all vectors were kept."""
    beside = jnp.diag(state.off_diagonal[:-1], 1)
    projected = jnp.nan_to_num(jnp.diag(state.diagonal) + beside + beside.T)
    vector = jnp.matmul(jnp.linalg.eigh(projected)[1][:, -1], state.basis, precision="highest")
    return vector / jnp.maximum(euclidean(vector), jnp.finfo(vector.dtype).tiny)


def euclidean(array: jax.Array) -> jax.Array:
    """The l2 norm, with gradient 0 at 0, scaled so that the squares stay in range."""
    scale = jax.lax.stop_gradient(abs(array).max())
    zero = scale == 0
    scaled = jnp.where(zero, 1, array / jnp.where(zero, 1, scale))
    return scale * jnp.linalg.norm(scaled)
