"""The direct sampler's fast path, for the paper's law and learner.

A weight depends only on its own column of the inputs. So the noise is drawn and used a block of
columns at a time, in tiles whose number is traced, and one compiled program serves many (m, D).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from uc_jax._jax import unfused
from uc_jax.surrogate.learners import one_step
from uc_jax.surrogate.noise import normal_pairs, random_words
from uc_jax.surrogate.trials import Scalars, Trials, error_rate, householder, normal_tail


class Tiling(NamedTuple):
    """The shapes that a program is compiled for. It takes any m up to `tiles × rows`, and any D."""

    tiles: int
    rows: int
    columns: int


# A tile of this one fits a CPU's cache.
SHARED = Tiling(5, 100, 500)
# Drawing this many entries takes about as long as compiling.
_WORTH_A_PROGRAM = 2**28


class Sums(NamedTuple):
    """Products over the noise's coordinates: of each point with w and itself, and two of w."""

    with_weights: jax.Array
    squares: jax.Array
    fresh_with_weights: jax.Array
    weight_square: jax.Array


def choose_tiling(m: int, noise_dim: int, trials: int, signal_dim: int = 0) -> Tiling:
    """The shared tiling, unless m is too large for it or its padding would cost too much."""
    tiles, blocks = -(-m // SHARED.rows), -(-noise_dim // SHARED.columns)
    size = SHARED.rows * SHARED.columns
    padding = tiles * blocks * size - m * noise_dim + (SHARED.tiles * SHARED.rows - m) * signal_dim
    if tiles <= SHARED.tiles and padding * trials <= _WORTH_A_PROGRAM:
        return SHARED
    blocks = -(-noise_dim // max(size // m, 64))
    return Tiling(1, m, 2 * -(-noise_dim // (2 * blocks)))


@jax.default_matmul_precision("highest")
def direct_trial(key: jax.Array, scalars: Scalars, tiling: Tiling, signal_dim: int) -> Trials:
    """Draws a sample and a fresh point, trains, and measures the classifier."""
    seed, m = jax.random.key_data(key), scalars.m
    points = jnp.arange(tiling.tiles * tiling.rows, dtype=jnp.int32)
    # Padding has the label 0, and so no part in the loss.
    y = unfused(lambda: jnp.where(points < m, _labels(seed, scalars, points), 0))
    present, count = y != 0, m.astype(jnp.float32)
    variance = scalars.k2_squared / scalars.noise_dim
    centre = jnp.full(signal_dim, scalars.k1 / jnp.sqrt(signal_dim * count))
    signal = jnp.outer(y, centre)

    w = one_step(signal, y)
    sums = Sums(*(variance * part for part in _noise_sums(seed, scalars, y, tiling)))
    from_signal, from_noise = y * (signal @ w), y * sums.with_weights
    cross_terms = jnp.where(present, from_noise - sums.squares, 0)
    return Trials(
        cross_term=cross_terms[0],
        max_cross_term=jnp.abs(cross_terms).max(),
        test_term=_labels(seed, scalars, m) * sums.fresh_with_weights,
        negated_margin=(from_signal - from_noise).sum() / count,
        train_error=error_rate(from_signal + from_noise, m),
        test_error=normal_tail(centre @ w / jnp.sqrt(variance * sums.weight_square)),
        negated_error=error_rate(from_signal - from_noise, m),
        # (Q·A)·w2 = Q·(A·w2), so the reflected noise need not be formed.
        reflected_error=error_rate(
            from_signal + householder(from_noise, m, scalars.reflected_points), m
        ),
    )


def _index(scalars: Scalars, point: jax.Array, column: jax.Array) -> jax.Array:
    """A point's draws are its D coordinates and then its label. Point m is the fresh one."""
    return jnp.add(*jnp.broadcast_arrays(point * (scalars.columns + 1), column))


def _labels(seed: jax.Array, scalars: Scalars, points: jax.Array) -> jax.Array:
    word, _ = random_words(seed, _index(scalars, points, scalars.columns))
    return jnp.where(word & 1, jnp.float32(1), jnp.float32(-1))


def _noise_sums(seed: jax.Array, scalars: Scalars, y: jax.Array, tiling: Tiling) -> Sums:
    """The sums for noise of variance 1."""
    tiles, rows, width = tiling
    y, used = y.reshape(tiles, rows), -(-scalars.m // rows)
    in_tile = jnp.arange(rows, dtype=jnp.int32)[:, None]

    def block(number: jax.Array, carry: tuple[jax.Array, Sums]) -> tuple[jax.Array, Sums]:
        noise, sums = carry
        even = number * width + jnp.arange(0, width, 2, dtype=jnp.int32)

        def draw(points: jax.Array) -> jax.Array:
            def masked() -> jax.Array:
                pairs = normal_pairs(seed, _index(scalars, points, even))
                parts = (jnp.where(even + i < scalars.columns, pairs[i], 0) for i in range(2))
                # A CPU kernel of XLA's has one output, which a complex number makes two.
                return jax.lax.complex(*parts)

            both = unfused(masked)
            return jnp.concatenate([both.real, both.imag], axis=-1)

        def train(tile: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            noise, w, squares = state
            x = draw(tile * rows + in_tile)
            # The loss is a sum over points, so the tiles' steps add up.
            w += one_step(x, y[tile])
            noise = jax.lax.dynamic_update_index_in_dim(noise, x, tile, 0)
            return noise, w, squares.at[tile].add(x**2 @ jnp.ones_like(w))

        start = noise, jnp.zeros(width, jnp.float32), sums.squares
        noise, w, squares = jax.lax.fori_loop(0, used, train, start)
        products = jax.lax.fori_loop(
            0, used, lambda tile, so_far: so_far.at[tile].add(noise[tile] @ w), sums.with_weights
        )
        fresh = sums.fresh_with_weights + draw(scalars.m) @ w
        return noise, Sums(products, squares, fresh, sums.weight_square + w @ w)

    zeros, zero = jnp.zeros_like(y), jnp.float32(0)
    start = jnp.zeros(tiling, jnp.float32), Sums(zeros, zeros, zero, zero)
    _, sums = jax.lax.fori_loop(0, -(-scalars.columns // width), block, start)
    return sums._replace(with_weights=sums.with_weights.ravel(), squares=sums.squares.ravel())
