"""How rows make up a bound's independent units: in a whole sample, and in a training batch.

A *unit* is a row, or a group of rows with their mean loss. A *stratum* is a class of the balanced
error, and otherwise the whole sample. A group with several classes gives a unit to each.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The most rows of one group in a batch. More would leave it too few groups.
_MOST_ROWS = 8


class Units(NamedTuple):
    """The units of some rows, sorted by stratum.

    Attributes:
        of_row: each row's unit.
        share: each row's weight in its unit's mean.
        rows: the rows, sorted by unit.
        edges: where each unit starts in `rows`, and where the last one ends.
        strata: each unit's stratum.
    """

    of_row: Any
    share: Any
    rows: Any
    edges: Any
    strata: Any

    @classmethod
    def of(cls, strata: np.ndarray, groups: np.ndarray) -> "Units":
        """From each row's stratum and group, which are indices."""
        span = int(groups.max()) + 1
        keys, of_row, sizes = np.unique(
            strata.astype(np.int64) * span + groups, return_inverse=True, return_counts=True
        )
        rows, edges = np.argsort(of_row, kind="stable"), np.r_[0, sizes.cumsum()]
        indices = (np.int32(x) for x in (rows, edges, keys // span))
        return cls(np.int32(of_row), np.float32(1 / sizes[of_row]), *indices)

    def means(self, values: jax.Array) -> jax.Array:
        """Each unit's mean of these (rows, draws) values."""
        if len(self.strata) == len(self.rows):
            return values[self.rows]
        # A GPU adds at a repeated index in no fixed order. Centring keeps running sums precise.
        centre = values.mean(axis=0, keepdims=True)
        sums = jnp.cumsum(((values - centre) * self.share[:, None])[self.rows], axis=0)
        return centre + jnp.diff(jnp.pad(sums, [(1, 0), (0, 0)])[self.edges], axis=0)

    def batch(self, key: jax.Array, size: int, strata: int) -> tuple[jax.Array, "Units"]:
        """About `size` random rows, and their `Units`.

        The strata get equal numbers of units, however rare they are. The units of a stratum are
        equally likely, whatever their sizes, and each gives a few of its rows.
        """
        each = min(-(-len(self.rows) // len(self.strata)), _MOST_ROWS, size)
        count, places = size // each, np.arange(each, dtype=np.int32)[None]
        random = jnp.int32(jax.random.bits(key, (3, count), jnp.uint32) >> 1)
        chosen = (random[0, 0] % strata + np.arange(count, dtype=np.int32)) % strata
        starts = jnp.searchsorted(self.strata, np.arange(strata + 1, dtype=np.int32))
        units = starts[chosen] + random[1] % jnp.diff(starts)[chosen]
        first = self.edges[units][:, None]
        sizes = self.edges[units + 1][:, None] - first
        rows = self.rows[first + (random[2, :, None] % sizes + places) % sizes]
        share = jnp.float32(places < sizes) / jnp.float32(jnp.minimum(sizes, each))
        order = np.arange(count * each + 1, dtype=np.int32)
        within = Units(order[:-1] // each, share.ravel(), order[:-1], order[::each], chosen)
        return rows.ravel(), within
