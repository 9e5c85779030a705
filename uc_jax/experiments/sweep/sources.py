"""A sweep's points, from the two spheres or from a user's file, and its initial weights."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import jit
from uc_jax._keys import identity_key
from uc_jax._options import assumed_settings, run_settings
from uc_jax.data import DataFile, Dataset, load_data
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.independence import Examination, Rows
from uc_jax.data.labels import encode_labels, find_classes
from uc_jax.data.points import as_points, refuse_a_second_test_set
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.data.several import require_one_array
from uc_jax.experiments.sweep.config import SweepConfig
from uc_jax.networks.mlp import MLP, Params, from_layers, to_layers
from uc_jax.runs.folder import PathLike, Store, open_store
from uc_jax.runs.laws import PointDraw, Pool, Spheres, split_file
from uc_jax.runs.runner import SHARED_DIM


class SweepSource(NamedTuple):
    """A config that fits the data, and for a file, its points and their hash.

    Attributes:
        order: the classes, if they are not in sorted order.
        repeats: whether the file holds some input more than once.
        dependent: what shows that its rows are not independent, so that runs get no certificate.
    """

    config: SweepConfig
    pool: Pool | None = None
    test: Pool | None = None
    digest: str = ""
    order: tuple[str, ...] = ()
    repeats: bool = False
    dependent: str = ""

    @property
    def classes(self) -> int:
        return (self.pool or Spheres).classes

    @property
    def guarded(self) -> bool:
        """Whether its certificates must allow for repeats."""
        return self.repeats and not self.config.natural_repeats

    def marks(self) -> dict[str, bool]:
        """What the guards found. A run file has an array of each name that applies."""
        return {"guarded": self.guarded, "dependent": bool(self.dependent)}

    def store(self, out: PathLike) -> Store:
        """Its runs in a results folder, which is tied to the settings and to the points."""
        settings = run_settings(self.config) | {"data_digest": self.digest, "classes": self.order}
        # A subclass's defaults are not those that an older folder ran with.
        assumed = assumed_settings(self.config) | assumed_settings(SweepConfig)
        return open_store(out, "sweep", settings, assumed)

    def draws(self, input_dim: int, m: int, seed: int) -> tuple[PointDraw, PointDraw]:
        """The sample, which both rules see, and the test set, which serves every m."""
        config, own = self.config, self._seed(input_dim, seed)
        spheres, noise = Spheres(input_dim, config.radii()), config.label_noise
        sample = self.pool or spheres, m, (*own, "sample", m), noise, (*own, "sample noise", m)
        test = self.test or spheres, config.test_size, (*own, "test"), noise, (*own, "test noise")
        return PointDraw(*sample), PointDraw(*test)

    def initial_weights(self, input_dim: int, seed: int) -> Params:
        """They serve every m of a seed. One program draws them for all small dimensions."""
        model, rows = self.config.model(self.classes), max(input_dim, SHARED_DIM)
        key = identity_key(*self._seed(input_dim, seed), "weights")
        (kernel, bias), *rest = to_layers(jax.device_get(_initialise(key, model, rows)))
        # A kernel's draws are the first of a taller one's, and Glorot's limit has its height in it.
        scale = np.float32(math.sqrt((rows + model.width) / (input_dim + model.width)))
        return from_layers([(kernel[:input_dim] * scale, bias), *rest])

    def _seed(self, input_dim: int, seed: int) -> tuple[Any, ...]:
        return "sweep", self.config.root_seed, input_dim, seed


def sphere_points(root_seed: int, input_dim: int, m: int, seed: int) -> tuple[Dataset, Dataset]:
    """The sample and the test set that a sweep with the default radii and test size draws."""
    config = SweepConfig(
        input_dims=(input_dim,), sizes=(m,), stopping=("margin",), root_seed=root_seed
    )
    sample, test = SweepSource(config).draws(input_dim, m, seed)
    return sample.on_host(), test.on_host()


def open_source(config: SweepConfig, stored_digest: str = "") -> SweepSource:
    """Reads, splits and scales the config's file, which must have a stored run's hash if given."""
    if not config.data:
        return SweepSource(config)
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

    def flat(x: Any) -> Any:
        return None if x is None else np.asarray(x, np.float32).reshape(len(x), -1)

    dependent = _dependence(config, file, encode_labels(file.y, classes))
    flattened = DataFile(flat(file.x), file.y, flat(file.x_test), file.y_test)
    key = identity_key("sweep", config.root_seed, "split")
    pool, test = split_file(flattened, classes, key, config)
    # Inputs get the spheres' length, so the paper's step size suits them. The scale comes from the
    # test points, because one fitted to the sample would void the certificates.
    length = math.sqrt(np.square(test.x, dtype=np.float64).sum() / len(test.y)) or 1.0
    for part in pool, test:
        np.divide(part.x, length, out=part.x)
    fitted = dataclasses.replace(config, input_dims=pool.x.shape[1:], test_size=len(test.y))
    repeats = len(np.unique(row_ids(pool.x)[0])) < len(pool.y)
    pick = functools.partial(np.random.Generator.choice, replace=False)
    laws = Pool(pool, len(classes), pick), Pool(test, len(classes))
    return SweepSource(fitted, *laws, digest, order, repeats, dependent)


def _dependence(config: SweepConfig, file: DataFile, y: np.ndarray) -> str:
    """The guards see the whole file, since a run's few rows may hide what they have in common."""
    try:
        points = as_points(file.x, file.y)
        test = None if file.y_test is None else as_points(file.x_test, file.y_test)
        guard_columns(points, test)
    except _checks.InputError as refusal:
        return str(refusal)
    x, natural_repeats = points.x, config.natural_repeats
    repeats = find_repeats(row_ids(x, natural_repeats=natural_repeats)[0], y)
    return Examination(Rows(x, repeats, y), {}, natural_repeats=natural_repeats).dependence


@jit("model", "input_dim")
def _initialise(key: jax.Array, model: MLP, input_dim: int) -> Params:
    return model.init(key, jnp.zeros(input_dim, jnp.float32))
