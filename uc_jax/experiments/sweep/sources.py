"""Where a sweep's points come from: the two spheres, or a user's file."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import numpy as np

from uc_jax import _checks
from uc_jax._keys import host_generator, identity_key
from uc_jax._options import assumed_settings, run_settings
from uc_jax.data import DataFile, Dataset, load_data, sample_spheres, swap_spheres
from uc_jax.data.column_guards import require_sound_columns
from uc_jax.data.independence import Examination, Rows
from uc_jax.data.inputs import as_inputs
from uc_jax.data.labels import encode_labels, find_classes, with_noise
from uc_jax.data.points import held_out_count, refuse_a_second_test_set
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.data.several import require_one_array
from uc_jax.data.side_arrays import require_no_group_array
from uc_jax.experiments.sweep.config import Run, SweepConfig
from uc_jax.runs.folder import PathLike, Store, open_store

# A test set serves every m and rule of its seed, and is kept if it has at most this many entries.
_KEPT_ENTRIES = 2**20


class Source(NamedTuple):
    """A config that fits the data, and for a file, its points and their hash.

    Attributes:
        order: the classes, if they are not in sorted order.
        repeats: whether the file holds some input more than once.
        dependent: what shows that its rows are not independent, so that runs get no certificate.
    """

    config: SweepConfig
    classes: int = 2
    pool: Dataset | None = None
    test: Dataset | None = None
    digest: str = ""
    order: tuple[str, ...] = ()
    repeats: bool = False
    dependent: str = ""

    @property
    def guarded(self) -> bool:
        """Whether its certificates must allow for repeats."""
        return self.repeats and not self.config.natural_repeats

    def of(self, run: Run) -> "Source":
        """The same points, with the config of one run."""
        return self._replace(config=self.config.at(run.varied))

    def store(self, out: PathLike) -> Store:
        """Its runs in a results folder, which is tied to the settings and to the points."""
        settings = run_settings(self.config) | {"data_digest": self.digest, "classes": self.order}
        # A subclass's defaults are not those that an older folder ran with.
        assumed = assumed_settings(self.config) | assumed_settings(SweepConfig)
        return open_store(out, "sweep", settings, assumed)

    def key(self, run: Run, *purpose: str | int) -> jax.Array:
        return identity_key(*self._identity(run), *purpose)

    def draw(self, run: Run) -> tuple[Dataset, Dataset]:
        """The sample, which both rules see, and the test set, which serves every m."""
        config, for_sample = self.config, self.key(run, "sample", run.m)
        if self.pool is None or self.test is None:
            sample = sample_spheres(for_sample, run.m, run.input_dim, radii=config.radii())
            is_small = config.test_size * run.input_dim <= _KEPT_ENTRIES
            draw = _test_set if is_small else _test_set.__wrapped__
            test = draw(self._identity(run), config.test_size, run.input_dim, config.radii())
        else:
            chosen = host_generator(for_sample).choice(len(self.pool.y), run.m, replace=False)
            sample, test = self.pool.take(chosen), self.test
        if not config.label_noise:
            return sample, test
        return (
            self._noisy(self.key(run, "sample noise", run.m), sample),
            self._noisy(self.key(run, "test noise"), test),
        )

    def bad_sample(self, training: Dataset) -> Dataset | None:
        """Nagarajan and Kolter's witness, which needs each label to name its sphere."""
        if self.pool is not None or self.config.label_noise:
            return None
        return swap_spheres(training, radii=self.config.radii())

    def _identity(self, run: Run) -> tuple[str | int, ...]:
        return "sweep", self.config.root_seed, run.input_dim, run.seed

    def _noisy(self, key: jax.Array, data: Dataset) -> Dataset:
        noisy = with_noise(host_generator(key), data.y, self.classes, self.config.label_noise)
        return Dataset(data.x, noisy)


def sphere_points(root_seed: int, input_dim: int, m: int, seed: int) -> tuple[Dataset, Dataset]:
    """The sample and the test set that a sweep with the default radii and test size draws."""
    config = SweepConfig(
        input_dims=(input_dim,), sizes=(m,), stopping=("margin",), root_seed=root_seed
    )
    return Source(config).draw(Run.of(input_dim, "margin", m, seed))


@functools.lru_cache(16)
def _test_set(
    identity: tuple[str | int, ...], size: int, input_dim: int, radii: tuple[float, float]
) -> Dataset:
    return sample_spheres(identity_key(*identity, "test"), size, input_dim, radii=radii)


def open_source(config: SweepConfig, stored_digest: str = "") -> Source:
    """Reads, splits and scales the config's file, which must have a stored run's hash if given."""
    if not config.data:
        return Source(config)
    file = load_data(config.data, test_path=config.test_data, **config.reading())
    require_one_array(config.data, file.x)
    digest = file.digest()
    if stored_digest and digest != stored_digest:
        raise _checks.InputError(
            f"{config.data} does not hold this run's points: give the sweep's --data, with the "
            "same --test_data and options for reading them"
        )
    labels = [y for y in (file.y, file.y_test) if y is not None]
    classes = find_classes(labels, None, config.classes or None)
    as_sorted = set(classes) == set(np.concatenate(labels)) and list(classes) == sorted(classes)
    order = () if as_sorted else config.classes
    if config.test_fraction != SweepConfig.test_fraction:
        refuse_a_second_test_set(file.y_test)

    def flat(x: np.ndarray, y: np.ndarray) -> Dataset:
        return Dataset(np.asarray(x, np.float32).reshape(len(x), -1), encode_labels(y, classes))

    dependent = _dependence(config, file, encode_labels(file.y, classes))
    # A file may be sorted by label, so every split is by a permutation.
    generator = host_generator(identity_key("sweep", config.root_seed, "split"))
    pool = flat(file.x, file.y)
    if file.x_test is None or file.y_test is None:
        held_out = min(config.test_size, held_out_count(len(pool.y), config.test_fraction))
        test, pool = pool.take(generator.permutation(len(pool.y))).split(held_out)
    else:
        test = flat(file.x_test, file.y_test).take(
            generator.permutation(len(file.y_test))[: config.test_size]
        )
    if config.sizes[-1] > len(pool.y):
        raise _checks.InputError(
            f"{config.data} leaves {len(pool.y):,} points to train on, "
            f"fewer than the size {config.sizes[-1]:,}: set sizes"
        )
    # Inputs get the spheres' length, so the paper's step size suits them. The scale comes from the
    # test points, because one fitted to the sample would void the certificates.
    length = math.sqrt(np.square(test.x, dtype=np.float64).sum() / len(test.y)) or 1.0
    for part in pool, test:
        np.divide(part.x, length, out=part.x)
    fitted = dataclasses.replace(config, input_dims=pool.x.shape[1:], test_size=len(test.y))
    repeats = len(np.unique(row_ids(pool.x)[0])) < len(pool.y)
    return Source(fitted, len(classes), pool, test, digest, order, repeats, dependent)


def _dependence(config: SweepConfig, file: DataFile, y: np.ndarray) -> str:
    """The guards see the whole file, since a run's few rows may hide what they have in common."""
    try:
        require_sound_columns(file.x, file.y, (file.x_test, file.y_test))
        require_no_group_array(config.data, file, config.keep_columns)
    except _checks.InputError as refusal:
        return str(refusal)
    x, natural_repeats = as_inputs("x", file.x), config.natural_repeats
    repeats = find_repeats(row_ids(x, natural_repeats=natural_repeats)[0], y)
    return Examination(Rows(x, repeats, y), {}, natural_repeats=natural_repeats).dependence
