"""One run of a grid, described by values: its points, model, optimizer, rule and measures."""

import collections
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat

from uc_jax._checks import InputError
from uc_jax.data import Dataset
from uc_jax.networks.mlp import Params
from uc_jax.runs.folder import Record
from uc_jax.runs.laws import PointDraw, Shape, padded_shape
from uc_jax.training import TrainResult
from uc_jax.training.steps import Method
from uc_jax.training.stopping import StoppingRule, held_out


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """All that decides a run's results. It holds no array, so a whole grid of them is cheap.

    Attributes:
        name: that of its file.
        cost: its expected work, relative to the other runs.
        sample: the points that it trains on, with any that the rule holds out.
        test: its test points.
        method: the model, the optimizer, the loss, the batch size and the epoch limit.
        initialise: draws the initial variables.
        rule: when to stop, and which weights to keep.
        measure: makes the record to store. The runner adds the history.
        curves: further columns of the history, each computed at some of the epochs.
        rates: values for the hyperparameters of an `optax.inject_hyperparams` optimizer, so that
            runs which differ only in them share a program.
        seed: what the random key of shuffling and dropout is derived from.
    """

    name: str
    cost: float
    sample: PointDraw
    test: PointDraw
    method: Method
    initialise: Callable[[], Params]
    rule: StoppingRule
    measure: Callable[["RunArrays", TrainResult], Record]
    curves: Mapping[str, Callable[["RunArrays", Params], SupportsFloat]] = dataclasses.field(
        default_factory=dict
    )
    rates: Mapping[str, float] = dataclasses.field(default_factory=dict)
    seed: tuple[Any, ...] = ()

    @property
    def n_train(self) -> int:
        return self.sample.size - held_out(self.rule, self.sample.size)


@dataclasses.dataclass(frozen=True, eq=False)
class RunArrays:
    """A run's initial variables, and its points on the device, each drawn when it is first read.

    Attributes:
        shape: that of the sample's inputs, which are padded with zeros.
        draw_test: `PointDraw.on_device`, or a cache of it.
    """

    run: Run
    initial: Params
    shape: Shape
    draw_test: Callable[[PointDraw, Shape], Dataset] = PointDraw.on_device

    @functools.cached_property
    def sample(self) -> Dataset:
        return self.run.sample.on_device(self.shape)

    @functools.cached_property
    def test(self) -> Dataset:
        return self.draw_test(self.run.test, padded_shape(self.run.test.size, self.shape[1:]))


def combinations(axes: Mapping[str, Iterable[Any]]) -> list[Any]:
    """A named tuple for each combination of the axes' values. The last axis changes fastest."""
    record = collections.namedtuple("Hyperparameters", axes)  # type: ignore[misc]
    return [record(*values) for values in itertools.product(*axes.values())]


def name_of(values: Mapping[str, Any]) -> str:
    """Text that tells runs apart, for a file's name.

    >>> name_of({"width": 64, "seed": 0})
    'width=64_seed=0'
    """
    return "_".join(f"{name}={value}" for name, value in values.items())


def require_no_overrides(config: Any, base: type, remedy: str) -> None:
    """Refuses a subclass's own methods: runs are measured, stored and read by the fields alone."""
    for name, method in inspect.getmembers(base, inspect.isfunction):
        if not name.startswith("__") and inspect.getattr_static(config, name) is not method:
            raise InputError(
                f"{type(config).__name__} overrides {name}(), but runs are measured and stored by "
                f"the fields of {base.__name__} alone: {remedy}"
            )
