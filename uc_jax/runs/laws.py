"""Where a run's points come from: a law, and one draw from it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import float64, jit, unfused
from uc_jax._keys import host_generator, identity_key
from uc_jax.data import DataFile, Dataset, sample_spheres
from uc_jax.data.inputs import in_memory
from uc_jax.data.labels import encode_labels, with_noise
from uc_jax.data.points import held_out_count
from uc_jax.training.batches import padded_rows, resized

Shape = tuple[int, ...]
# Spheres are drawn in batches of this size, each with its own key. Stored runs depend on it.
_BATCH = 1024
# One program draws all samples that fit this shape.
_SHARED_SHAPE = (2**14, 128)


class Law(Protocol):
    """A source of labelled points."""

    @property
    def classes(self) -> int: ...

    @property
    def example(self) -> np.ndarray:
        """A batch of one input, for its shape and type."""

    def draw(self, key: jax.Array, size: int, shape: Shape | None) -> Dataset:
        """`size` points as NumPy arrays or, if it can, on the device and padded to this `shape`."""


class PointDraw(NamedTuple):
    """`size` points of a law. It holds no array, and gives the same points whenever it is asked.

    Attributes:
        seed: what the points' random key is derived from.
        label_noise: the chance that a label becomes another.
        noise_seed: what the noise's random key is derived from.
    """

    law: Law
    size: int
    seed: tuple[Any, ...]
    label_noise: float = 0.0
    noise_seed: tuple[Any, ...] = ()

    @property
    def point_shape(self) -> Shape:
        return self.law.example.shape[1:]

    def on_device(self, shape: Shape) -> Dataset:
        """The points, padded with zeros so that the inputs have this shape."""
        x, y = self._drawn(shape)
        if isinstance(x, np.ndarray):
            x, y = resized(x, shape), resized(y, shape[:1])
        return jax.device_put(Dataset(x, y))

    def on_host(self) -> Dataset:
        """The points as NumPy arrays, with no padding."""
        return self._drawn(None)

    def _drawn(self, shape: Shape | None) -> Dataset:
        x, y = self.law.draw(identity_key(*self.seed), self.size, shape)
        if not self.label_noise:
            return Dataset(x, y)
        # The noise shifts each label, so it can be drawn without waiting for the labels.
        generator, classes = host_generator(identity_key(*self.noise_seed)), self.law.classes
        shifts = with_noise(generator, np.zeros(self.size, np.int32), classes, self.label_noise)
        return Dataset(x, (y + resized(shifts, y.shape)) % classes)


@dataclasses.dataclass(frozen=True)
class Spheres:
    """The law of `data.sample_spheres`. On the device, a key gives the same points to the bit."""

    input_dim: int
    radii: tuple[float, float]
    classes = 2

    @property
    def example(self) -> np.ndarray:
        return np.zeros((1, self.input_dim), np.float32)

    def draw(self, key: jax.Array, size: int, shape: Shape | None) -> Dataset:
        if shape is None:
            return sample_spheres(key, size, self.input_dim, radii=self.radii)
        is_small = all(np.less_equal(shape, _SHARED_SHAPE))
        sizes, radii = (np.int32(size), np.int32(self.input_dim)), np.array(self.radii, np.float32)
        with float64():
            points = _spheres(key, *sizes, radii, _SHARED_SHAPE if is_small else shape)
        return points if points.x.shape == shape else _cut(points, shape)

    def swapped(self, points: Dataset) -> Dataset:
        """`data.swap_spheres` on the device: each point moves to the other sphere."""
        radii = np.array(self.radii, np.float32)
        return _swapped(points, radii[::-1] / radii)


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """A file's points, drawn without replacement. They stay on the host, since they may be many.

    Attributes:
        pick: `pick(generator, available, size)` gives the rows of a sample. By default, the first.
    """

    points: Dataset
    classes: int
    pick: Callable[[np.random.Generator, int, int], Any] = lambda _, __, size: slice(size)

    @property
    def example(self) -> np.ndarray:
        return self.points.x[:1]

    def draw(self, key: jax.Array, size: int, shape: Shape | None) -> Dataset:
        return self.points.take(self.pick(host_generator(key), len(self.points.y), size))


def padded_shape(size: int, point: Shape, shuffle: bool = False) -> Shape:
    """The shape of the trainer's array for so many points, which many sizes share."""
    return padded_rows(size, math.prod(point), shuffle), *point


def split_file(
    file: DataFile, classes: np.ndarray, key: jax.Array, config: Any
) -> tuple[Dataset, Dataset]:
    """A file's points to train on, and at most `config.test_size` test points.

    A file with no test set gives up `config.test_fraction` of its points. The rest must suffice
    for the largest of `config.sizes`.
    """
    # A file may be sorted by label, so every split is by a permutation.
    shuffled = host_generator(key).permutation
    pool = Dataset(in_memory("x", file.x), encode_labels(file.y, classes))
    if file.y_test is None:
        held_out = min(config.test_size, held_out_count(len(pool.y), config.test_fraction))
        test, pool = pool.take(shuffled(len(pool.y))).split(held_out)
    else:
        test = Dataset(in_memory("x_test", file.x_test), encode_labels(file.y_test, classes))
        test = test.take(shuffled(len(test.y))[: config.test_size])
    if config.sizes[-1] > len(pool.y):
        raise InputError(
            f"{config.data} leaves {len(pool.y):,} points to train on, "
            f"fewer than the size {config.sizes[-1]:,}: set sizes"
        )
    return pool, test


@jit("shape")
def _spheres(key: jax.Array, size: Any, input_dim: Any, radii: Any, shape: Shape) -> Dataset:
    """Each operation is rounded as NumPy's float32 is. Only up to 128 columns may hold padding.

    In float32, XLA would fuse products with sums, and a GPU would approximate roots and quotients.
    """
    rows, columns = (jnp.arange(count, dtype="int32") for count in (_BATCH, shape[1]))

    def rounded(x: jax.Array) -> jax.Array:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=23)

    def add_batch(batch: jax.Array, points: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        # A shorter draw would be the start of this one.
        own, count = jax.random.fold_in(key, batch), _BATCH * (shape[1] + 1)
        normals = unfused(lambda: jax.random.normal(own, (count,), jnp.float32))
        # Each point draws one extra normal, whose sign is its label.
        starts, is_point = rows * (input_dim + 1), batch * _BATCH + rows < size
        y = ((normals[starts] > 0) & is_point).astype(jnp.int32)
        directions = normals[starts[:, None] + 1 + columns[None]]
        directions = jnp.where(columns[None] < input_dim, directions, 0)
        squares = rounded(jnp.square(directions.astype(float))).astype(jnp.float32)
        lengths = rounded(jnp.sqrt(_pairwise_sum(squares, input_dim).astype(float)))
        scales = jnp.where(is_point, (radii[y].astype(float) / lengths).astype(jnp.float32), 0)
        x = directions * scales[:, None]
        return jax.tree.map(lambda whole, part: whole.at[batch].set(part), points, (x, y))

    batches = -(-shape[0] // _BATCH), _BATCH
    empty = jnp.zeros((*batches, shape[1]), jnp.float32), jnp.zeros(batches, jnp.int32)
    points = jax.lax.fori_loop(np.int32(0), -(-size // _BATCH), add_batch, empty)
    return Dataset._make(jax.lax.collapse(whole, 0, 2)[: shape[0]] for whole in points)


def _pairwise_sum(rows: jax.Array, count: Any) -> jax.Array:
    """The sum of each row's first `count` entries, which zeros follow, added in NumPy's order.

    That halves over 128 entries. It adds fewer in 8 running sums, and then the rest one by one.
    """
    if (width := rows.shape[1]) > 128:
        halves = jnp.split(rows, [width // 16 * 8], axis=1)
        return jnp.add(*(_pairwise_sum(half, half.shape[1]) for half in halves))
    blocks = jnp.pad(rows, [(0, 0), (0, 8 - width % 8)]).reshape(len(rows), -1, 8)
    whole = (jnp.where(at < count // 8, blocks[:, at], 0) for at in range(width // 8 + 1))
    sums = functools.reduce(jnp.add, whole)
    while sums.shape[1] > 1:
        sums = sums[:, ::2] + sums[:, 1::2]
    return sum(jnp.unstack(blocks[:, count // 8], axis=1), sums[:, 0])


@jit("shape")
def _cut(points: Dataset, shape: Shape) -> Dataset:
    return Dataset(points.x[: shape[0], : shape[1]], points.y[: shape[0]])


@jit()
def _swapped(points: Dataset, ratios: Any) -> Dataset:
    return Dataset(points.x * ratios[points.y][:, None], 1 - points.y)
