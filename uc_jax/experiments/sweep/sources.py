"""A sweep's points, from the two spheres or a user's file or function, and its initial weights."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._jax import jit
from uc_jax._keys import identity_key
from uc_jax._options import assumed_settings, run_settings
from uc_jax.bounds.certificates import CERTIFICATES, HOLD_OUT
from uc_jax.bounds.class_rows import CLASS_CERTIFICATES
from uc_jax.data import DataFile, Dataset, load_data
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.independence import Examination, Rows
from uc_jax.data.labels import encode_labels, find_classes
from uc_jax.data.points import as_points, refuse_a_second_test_set
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.data.several import require_one_array
from uc_jax.experiments.sweep.config import SweepConfig
from uc_jax.networks.mlp import MLP, Params, from_layers, to_layers
from uc_jax.runs.digests import digest
from uc_jax.runs.folder import PathLike, Store, open_store
from uc_jax.runs.laws import PointDraw, Pool, Spheres, split_file
from uc_jax.runs.runner import SHARED_DIM
from uc_jax.runs.samplers import SampleFn, Sampler


class SweepSource(NamedTuple):
    """A config that fits the data, and for a file, its points and their hash.

    Attributes:
        order: the classes, if they are not in sorted order.
        repeats: whether the points may hold some input more than once.
        dependent: what shows that they are not independent, so that runs get no certificate.
        samplers: gives the law of a user's function at an input dimension.
        input_dim: the one that `at` has chosen.
    """

    config: SweepConfig
    pool: Pool | None = None
    test: Pool | None = None
    digest: str = ""
    order: tuple[str, ...] = ()
    repeats: bool = False
    dependent: str = ""
    samplers: Callable[[int], Sampler] | None = None
    input_dim: int = 0

    def at(self, input_dim: int) -> "SweepSource":
        """The source of the runs of one input dimension, which has a `law`."""
        return self._replace(input_dim=input_dim)

    @property
    def law(self) -> Pool | Sampler | Spheres:
        if self.samplers:
            return self.samplers(self.input_dim)
        return self.pool or Spheres(self.input_dim, self.config.radii())

    @property
    def classes(self) -> int:
        return self.law.classes

    def flattened(self) -> "SweepSource":
        """The same points as rows of float32, as an `MLP` takes them."""
        if samplers := self.samplers:
            return self._replace(samplers=functools.cache(lambda x: samplers(x).flattened()))
        pool, test = (x and x.flattened() for x in (self.pool, self.test))
        return self._replace(pool=pool, test=test)

    def dependence(self, m: int) -> str:
        """What shows that a sample of this size is not i.i.d., or ""."""
        if isinstance(law := self.law, Sampler):
            return law.dependence(m, self.config.natural_repeats, self.config.keep_columns)
        return self.dependent

    def withheld(self) -> dict[str, str]:
        """The reason for each certificate that these points cannot give."""
        if self.dependent:
            return {x.name: self.dependent for x in (*CERTIFICATES, *CLASS_CERTIFICATES)}
        scaled = "the test points set the scale of the run's inputs"
        return {x.name: scaled for x in (HOLD_OUT, *CLASS_CERTIFICATES)} if self.pool else {}

    @property
    def guarded(self) -> bool:
        """Whether its certificates must allow for repeats."""
        return self.repeats and not self.config.natural_repeats

    def marks(self) -> dict[str, bool]:
        """What the guards found. A run file has an array of each name that applies."""
        return {"guarded": self.guarded, "dependent": bool(self.dependent)}

    def store(self, out: PathLike, own_parts: Sequence[str] = ()) -> Store:
        """Its runs in a results folder, which is tied to the settings and to the points."""
        settings = run_settings(self.config) | {"data_digest": self.digest, "classes": self.order}
        settings |= {"own_parts": own_parts} if own_parts else {}
        # A subclass's defaults are not those that an older folder ran with.
        assumed = assumed_settings(self.config) | assumed_settings(SweepConfig)
        return open_store(out, "sweep", settings, assumed)

    def draws(self, input_dim: int, m: int, seed: int) -> tuple[PointDraw, PointDraw]:
        """The sample, which all rules see, and the test set, which serves every m."""
        config, own = self.config, functools.partial(self.seed, input_dim, seed)
        law, noise = self.at(input_dim).law, config.label_noise
        sample = law, m, own("sample", m), noise, own("sample noise", m)
        test = self.test or law, config.test_size, own("test"), noise, own("test noise")
        return PointDraw(*sample), PointDraw(*test)

    def initial_weights(self, input_dim: int, seed: int, model: MLP | None = None) -> Params:
        """They serve every m of a seed. One program draws them for all small dimensions."""
        law = self.at(input_dim).law
        model, (inputs,) = model or self.config.model(law.classes), law.example.shape[1:]
        key, rows = self.weights_key(input_dim, seed), max(inputs, SHARED_DIM)
        (kernel, bias), *rest = to_layers(jax.device_get(_initialise(key, model, rows)))
        # A kernel's draws are the first of a taller one's, and Glorot's limit has its height in it.
        scale = np.float32(math.sqrt((rows + len(bias)) / (inputs + len(bias))))
        return from_layers([(kernel[:inputs] * scale, bias), *rest])

    def weights_key(self, input_dim: int, seed: int) -> jax.Array:
        return identity_key(*self.seed(input_dim, seed, "weights"))

    def seed(self, input_dim: int, seed: int, *purpose: str | int) -> tuple[Any, ...]:
        return "sweep", self.config.root_seed, input_dim, seed, *purpose


def points_digest(points: Dataset) -> str:
    """The hash of some points, whether or not they are flattened."""
    return digest(np.asarray(points.x, np.float32).ravel(), np.asarray(points.y, np.int32))


def sphere_points(root_seed: int, input_dim: int, m: int, seed: int) -> tuple[Dataset, Dataset]:
    """The sample and the test set that a sweep with the default radii and test size draws."""
    config = SweepConfig(
        input_dims=(input_dim,), sizes=(m,), stopping=("margin",), root_seed=root_seed
    )
    sample, test = SweepSource(config).draws(input_dim, m, seed)
    return sample.on_host(), test.on_host()


def open_source(
    config: SweepConfig, sample: SampleFn | None = None, stored_digest: str = ""
) -> SweepSource:
    """Opens a user's function, or reads, splits and scales the config's file.

    The file must have a stored run's hash, if that is given.
    """
    if sample is not None:
        return _of_function(config, sample)
    if not config.data:
        config.require_a_file()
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

    def floats(x: Any) -> Any:
        return None if x is None else np.asarray(x, np.float32)

    dependent = _dependence(config, file, encode_labels(file.y, classes))
    numbers = DataFile(floats(file.x), file.y, floats(file.x_test), file.y_test)
    key = identity_key("sweep", config.root_seed, "split")
    pool, test = split_file(numbers, classes, key, config)
    # Inputs get the spheres' length, so the paper's step size suits them. The scale comes from the
    # test points, because one fitted to the sample would void the certificates.
    length = math.sqrt(np.square(test.x, dtype=np.float64).sum() / len(test.y)) or 1.0
    for part in pool, test:
        np.divide(part.x, length, out=part.x)
    fitted = dataclasses.replace(config, input_dims=(pool.x[0].size,), test_size=len(test.y))
    repeats = len(np.unique(row_ids(pool.x)[0])) < len(pool.y)
    pick = functools.partial(np.random.Generator.choice, replace=False)
    laws = Pool(pool, len(classes), pick), Pool(test, len(classes))
    return SweepSource(fitted, *laws, digest, order, repeats, dependent)


def _of_function(config: SweepConfig, sample: SampleFn) -> SweepSource:
    samplers = functools.cache(lambda x: Sampler(sample, x, config.test_size, config.classes))
    if config.input_dims == SweepConfig.input_dims:
        # A function that has its own dimension is not run once for each of the paper's.
        sizes = {samplers(input_dim).example.size for input_dim in config.input_dims}
        config = dataclasses.replace(config, input_dims=tuple(sizes)) if len(sizes) == 1 else config
    return SweepSource(config, order=config.classes, repeats=True, samplers=samplers)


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


@jit("model", "input_dim", brief=True)
def _initialise(key: jax.Array, model: MLP, input_dim: int) -> Params:
    return model.init(key, jnp.zeros(input_dim, jnp.float32))
