"""The points that a grid's runs train and are tested on."""

import math
from typing import NamedTuple

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._keys import host_generator, identity_key
from uc_jax.data import Dataset, load_data, sample_spheres
from uc_jax.data.inputs import in_memory
from uc_jax.data.labels import encode_labels, find_classes, with_noise
from uc_jax.data.points import held_out_count, refuse_a_second_test_set
from uc_jax.data.spheres import check_size
from uc_jax.experiments.certify.config import SPHERES
from uc_jax.experiments.study.config import USUAL_SIZE, StudyConfig
from uc_jax.runs.grid import Hyperparameters

# Further apart than the paper's, so that small networks fit them in seconds.
RADII = (1.0, 1.3)
_ROWS = 2048


class Source(NamedTuple):
    """The `pool` that samples come from, or None for the spheres, and the `test` points."""

    config: StudyConfig
    pool: Dataset | None
    test: Dataset
    classes: list[str]
    digest: str

    def key(self, *purpose: str | float) -> jax.Array:
        return identity_key("study", self.config.root_seed, *purpose)

    def sizes(self) -> tuple[int, ...]:
        """The config's, with 0 made a number."""
        most = len(self.pool.y) if self.pool else math.inf
        if self.config.sizes[-1] > most:
            raise InputError(
                f"{self.config.data} leaves {most:,} points to train on, fewer than the size "
                f"{self.config.sizes[-1]:,}: set sizes"
            )
        return tuple(sorted({size or int(min(most, USUAL_SIZE)) for size in self.config.sizes}))

    def sample(self, run: Hyperparameters) -> Dataset:
        """Runs of one seed share their points. From a file, a smaller sample starts a larger."""
        if self.pool:
            order = host_generator(self.key("sample", run.seed)).permutation(len(self.pool.y))
            points = self.pool.take(order[: run.size])
        else:
            points = _spheres(
                self.key("sample", run.seed, run.size), run.size, self.config.input_dim
            )
        return self._noisy(points, run.label_noise, "sample noise", run.seed)

    def test_for(self, run: Hyperparameters) -> Dataset:
        return self._noisy(self.test, run.label_noise, "test noise", run.seed)

    def _noisy(self, points: Dataset, chance: float, *purpose: str | int) -> Dataset:
        generator = host_generator(self.key(*purpose))
        return points._replace(y=with_noise(generator, points.y, len(self.classes), chance))


def open_source(config: StudyConfig, *, standardise: bool) -> Source:
    for_test = identity_key("study", config.root_seed, "test")
    if config.data == SPHERES:
        check_size(max(config.sizes[-1], config.test_size, USUAL_SIZE), config.input_dim)
        test = _spheres(for_test, config.test_size, config.input_dim)
        return Source(config, None, test, ["0", "1"], "")
    file = load_data(config.data, test_path=config.test_data, **config.reading())
    if isinstance(file.x, dict):
        raise InputError(f"{config.data} has several inputs: train on it, and give checkpoints")
    classes = find_classes(
        [y for y in (file.y, file.y_test) if y is not None], None, config.classes or None
    )
    digest, generator = file.digest(), host_generator(for_test)
    pool = Dataset(in_memory("x", file.x), encode_labels(file.y, classes))
    # A file may be sorted by label, so every split is by a permutation.
    if file.y_test is None:
        held_out = min(config.test_size, held_out_count(len(pool.y), config.test_fraction))
        test, pool = pool.take(generator.permutation(len(pool.y))).split(held_out)
    else:
        if config.test_fraction != StudyConfig.test_fraction:
            refuse_a_second_test_set(file.y_test)
        test = Dataset(in_memory("x_test", file.x_test), encode_labels(file.y_test, classes))
        test = test.take(generator.permutation(len(test.y))[: config.test_size])
    if standardise:
        pool, test = _standardised(pool, test)
    return Source(config, pool, test, list(map(str, classes)), digest)


def _spheres(key: jax.Array, size: int, dim: int) -> Dataset:
    """Scaled so that each coordinate has a variance of about 1."""
    return sample_spheres(key, size, dim, radii=(RADII[0] * dim**0.5, RADII[1] * dim**0.5))


def _standardised(pool: Dataset, test: Dataset) -> list[Dataset]:
    """A table's columns each get a mean of 0 and a variance of 1, and images do as a whole."""
    over, cuts = (0 if pool.x.ndim == 2 else None), range(_ROWS, len(pool.y), _ROWS)
    mean = pool.x.mean(axis=over, dtype=np.float64)
    squares = sum(np.square(x - mean).mean(axis=over) * len(x) for x in np.split(pool.x, cuts))
    std = np.where(squares > 0, np.sqrt(squares / len(pool.y)), 1)
    found = [Dataset(np.require(x, np.float32, "W"), y) for x, y in (pool, test)]
    for points in found:
        for part in np.split(points.x, range(_ROWS, len(points.y), _ROWS)):
            part[:] = (part - mean) / std
    return found
