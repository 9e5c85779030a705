"""The points that a grid's runs train and are tested on."""

import math
from typing import Any, NamedTuple

import numpy as np

from uc_jax._checks import InputError
from uc_jax._keys import identity_key
from uc_jax.data import Dataset, load_data
from uc_jax.data.labels import find_classes
from uc_jax.data.points import refuse_a_second_test_set
from uc_jax.data.raw import require_numbers
from uc_jax.data.spheres import check_size
from uc_jax.experiments.certify.config import SPHERES
from uc_jax.experiments.study.config import USUAL_SIZE, StudyConfig
from uc_jax.runs.laws import PointDraw, Pool, Spheres, split_file

# Further apart than the paper's, so that small networks fit them in seconds.
RADII = (1.0, 1.3)
_ROWS = 2048


class StudySource(NamedTuple):
    """The `law` that samples come from, the `test` points, and a file's hash."""

    config: StudyConfig
    law: Pool | Spheres
    test: Pool
    classes: list[str]
    digest: str

    def seed(self, *purpose: str | float) -> tuple[Any, ...]:
        return "study", self.config.root_seed, *purpose

    def sizes(self) -> tuple[int, ...]:
        """The config's, with 0 made a number."""
        most = len(self.law.points.y) if isinstance(self.law, Pool) else math.inf
        return tuple(sorted({size or int(min(most, USUAL_SIZE)) for size in self.config.sizes}))

    def draws(self, run: Any) -> tuple[PointDraw, PointDraw]:
        """The sample and the test set. From a file, a seed's smaller sample starts its larger."""
        seed = self.seed("sample", run.seed, *[run.size] * isinstance(self.law, Spheres))
        noises = [(run.label_noise, self.seed(f"{x} noise", run.seed)) for x in ("sample", "test")]
        test = PointDraw(self.test, len(self.test.points.y), (), *noises[1])
        return PointDraw(self.law, run.size, seed, *noises[0]), test


def open_source(config: StudyConfig, *, standardise: bool) -> StudySource:
    for_test = "study", config.root_seed, "test"
    if config.data == SPHERES:
        check_size(max(config.sizes[-1], config.test_size, USUAL_SIZE), config.input_dim)
        # Each coordinate gets a variance of about 1.
        inner, outer = (radius * config.input_dim**0.5 for radius in RADII)
        spheres = Spheres(config.input_dim, (inner, outer))
        test = PointDraw(spheres, config.test_size, for_test).on_host()
        return StudySource(config, spheres, Pool(test, 2), ["0", "1"], "")
    file = load_data(config.data, test_path=config.test_data, **config.reading())
    require_numbers(config.data, file.x)
    if isinstance(file.x, dict):
        raise InputError(f"{config.data} has several inputs: train on it, and give checkpoints")
    if config.test_fraction != StudyConfig.test_fraction:
        refuse_a_second_test_set(file.y_test)
    labels = [y for y in (file.y, file.y_test) if y is not None]
    classes, digest = find_classes(labels, None, config.classes or None), file.digest()
    pool, test = split_file(file, classes, identity_key(*for_test), config)
    if standardise:
        pool, test = _standardised(pool, test)
    law = Pool(pool, len(classes), lambda generator, n, size: generator.permutation(n)[:size])
    return StudySource(config, law, Pool(test, len(classes)), list(map(str, classes)), digest)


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
