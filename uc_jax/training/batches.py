"""A sample padded to a shape that many sizes share, and the order in which an epoch takes it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._jax import jit
from uc_jax.data import Dataset

# Points are scored this many at a time: their hidden activations should stay in the cache.
TILE = 256
# Any sample within both limits is padded to the same number of rows.
_SHARED_ROWS, _SHARED_ENTRIES = 2**14, 2**21
# About so many rows make a tick: what each lane trains on between two looks for an epoch's end.
_TICK = 128


class Epoch(NamedTuple):
    """One pass over the first `size` rows of a padded sample.

    Attributes:
        order: the rows in the order of the pass, or None for the sample's own.
        key: the random key of dropout in this pass.
    """

    sample: Dataset
    size: Any
    order: jax.Array | None
    key: Any

    def take(self, start: Any, count: int) -> tuple[jax.Array, jax.Array]:
        """So many points of the pass, from `start`. Those past its end are arbitrary."""
        rows = jnp.minimum(start + jnp.arange(count, dtype="int32"), len(self.sample.y) - 1)
        rows = rows if self.order is None else self.order[rows]
        x, y = (jnp.asarray(part).at[rows].get(mode="promise_in_bounds") for part in self.sample)
        return x, y


def padded_rows(points: int, entries: int, shuffle: bool = False) -> int:
    """The rows that hold so many `points`, each of so many `entries`.

    A shuffle sorts the padding too, which must cost little beside the points' own work. A large
    sample gets at most an eighth more.
    """
    least = max(min(2 * entries if shuffle else _SHARED_ROWS, _SHARED_ENTRIES // entries), TILE)
    rows = 1 << (max(points, least) - 1).bit_length()
    if points <= least or rows * entries <= _SHARED_ENTRIES:
        return rows
    step = max(rows // 16, TILE)
    return -(-points // step) * step


def padded(sample: Dataset, rows: int, input_dim: int = 0) -> Dataset:
    """The sample cut or padded with zeros to so many rows, and to `input_dim` columns if given."""
    shape = rows, *((input_dim,) if input_dim else sample.x.shape[1:])
    if sample.x.shape == shape:
        return sample
    return Dataset(resized(sample.x, shape), resized(sample.y, (rows,)))


def resized(array: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The array on the host, cut or padded with zeros."""
    result = np.zeros(shape, array.dtype)
    common = tuple(map(slice, np.minimum(shape, array.shape)))
    result[common] = np.asarray(array)[common]
    return result


def tick_rows(batch_size: int) -> int:
    return max(_TICK // batch_size, 1) * batch_size


@jit("rows", "shuffle")
def order_and_key(
    key: Any, epoch: Any, points: Any, rows: int, shuffle: bool
) -> tuple[jax.Array | None, Any]:
    """The `order` and `key` of an `Epoch`, by its number. The order ends with the padding."""
    if key is None:
        return None, None
    key = jax.random.fold_in(key, epoch)
    if not shuffle:
        return None, key
    # Each step folds its first row into the key, and none starts at this one.
    bits = jax.random.bits(jax.random.fold_in(key, 2**31 - 1), (rows,), "uint32")
    indices = jnp.arange(rows, dtype="int32")
    ranks = jnp.where(indices < points, bits, np.uint32(2**32 - 1))
    return jax.lax.sort_key_val(ranks, indices)[1], key


def key_or_default(key: jax.Array | None) -> jax.Array:
    # The generator is named, so JAX's global choice of one cannot change a result.
    return jax.random.key(0, impl="philox4x32") if key is None else key
