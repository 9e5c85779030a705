"""Where a run's points come from: a law, and one draw from it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._keys import host_generator, identity_key
from uc_jax.data import DataFile, Dataset, sample_spheres
from uc_jax.data.inputs import in_memory
from uc_jax.data.labels import encode_labels, with_noise
from uc_jax.data.points import held_out_count
from uc_jax.data.spheres import padded_spheres, swap_padded
from uc_jax.training.batches import padded_rows, resized

Shape = tuple[int, ...]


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
        return padded_spheres(key, size, self.input_dim, self.radii, shape)

    def swapped(self, points: Dataset) -> Dataset:
        """`data.swap_spheres` on the device: each point moves to the other sphere."""
        return swap_padded(points, self.radii)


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

    def flattened(self) -> "Pool":
        """The same points as rows."""
        x, y = self.points
        return dataclasses.replace(self, points=Dataset(x.reshape(len(x), -1), y))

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
