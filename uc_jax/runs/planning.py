"""A rough estimate of a study's time and disk, from its networks' sizes and the device's speed."""

import math
import time
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _jax
from uc_jax._jax import jit
from uc_jax.graph.program import flatten
from uc_jax.measures import Measure
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.mlp import Params

USUAL_EPOCHS = 50
# These were fitted to the presets on a CPU. A small network reaches this share of the speed of a
# large product, and a step costs as much for each weight as this many multiplications.
_EFFICIENCY, _FOR_EACH_WEIGHT = 0.5, 100
_STEP_SECONDS, _COMPILE_SECONDS, _SEARCH_SECONDS = 5e-5, 3.0, 0.15
# A measure that iterates costs about this many forward passes over the training points.
_PASSES, _ITERATING = 60, ("flatness", "sharpness", "hessian", "gradient_noise")
_SIDE, _BYTES_BESIDE = 1024, 30_000


class Size(NamedTuple):
    """The `weights`, and for one point the `multiplications` and the entries of all `values`."""

    weights: int
    multiplications: int
    values: int


class Work(NamedTuple):
    """One run. Its `batch_size` is 0 if it is trained already, and its `program` may be shared."""

    size: Size
    points: int
    batch_size: int
    program: Hashable

    @property
    def steps(self) -> int:
        return self.batch_size and math.ceil(self.points / self.batch_size)

    @property
    def cost(self) -> float:
        """An epoch's multiplications: three passes to train, and one to judge."""
        passes = 4 * self.points * self.size.multiplications
        return passes + _FOR_EACH_WEIGHT * self.steps * self.size.weights


class StudyPlan(NamedTuple):
    """What a study has left to do. It prints as a sentence.

    Attributes:
        runs: the number of networks.
        to_train: how many of them have no stored weights.
        to_measure: how many others lack a measure.
        seconds: a rough estimate of the time, if each training takes 50 epochs.
        most_seconds: the same if each goes on to the epoch limit.
        disk_bytes: the further disk space.
    """

    runs: int
    to_train: int
    to_measure: int
    seconds: float
    most_seconds: float
    disk_bytes: int

    def __str__(self) -> str:
        counts = f"{self.runs:,} runs: {self.to_train:,} to train, {self.to_measure:,} to measure."
        longest = f" at {USUAL_EPOCHS} epochs each, or {_duration(self.most_seconds)} at the limit,"
        time = _duration(self.seconds) + longest * (self.most_seconds > self.seconds)
        disk = f"{math.ceil(self.disk_bytes / 1e6):,} MB of disk"
        return f"{counts} That takes roughly {time} and {disk}." if self.seconds else counts


def size_of(apply_fn: ApplyFn, params: Params, example: Any) -> Size:
    """`params` may be shapes, and `example` is a batch of one."""
    operations, products = (
        flatten(jax.make_jaxpr(apply_fn)(params, example), unroll=True).operations,
        0,
    )
    for operation in operations:
        if operation.name == "dot_general":
            shape, axes = (
                operation.equation.invars[0].aval.shape,
                operation.params["dimension_numbers"],
            )
            products += operation.result.size * math.prod(shape[axis] for axis in axes[0][0])
        elif operation.name == "conv_general_dilated":
            kernel, axes = operation.equation.invars[1].aval, operation.params["dimension_numbers"]
            products += operation.result.size * kernel.size // kernel.shape[axes.rhs_spec[0]]
    weights = sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(params))
    return Size(weights, products, sum(operation.result.size for operation in operations))


def make_plan(
    runs: int, new: Sequence[Work], stored: Sequence[Work], measures: Sequence[Measure], limit: int
) -> StudyPlan:
    """For `new` runs, which train for at most `limit` epochs, and `stored` ones to measure."""
    speed, every = _EFFICIENCY * _speed() if new or stored else 1, [*new, *stored]
    epoch = sum(x.cost / speed + _STEP_SECONDS * x.steps for x in new if x.steps)
    searches = sum(
        any(word in x.name for word in _ITERATING) for x in measures if "jiang" not in x.name
    )
    passes = sum(x.points * x.size.multiplications for x in every) * (5 + _PASSES * searches)
    fixed = passes / speed + len(every) * _SEARCH_SECONDS * (1 + searches)
    devices = jax.local_device_count()
    fixed += _COMPILE_SECONDS * len({x.program for x in every}) * min(devices, 2)
    seconds = ((fixed + epoch * x) / devices for x in (min(USUAL_EPOCHS, limit), limit))
    trained = sum(bool(x.steps) for x in new)
    disk = sum(8 * x.size.weights * bool(x.steps) + _BYTES_BESIDE for x in new)
    return StudyPlan(runs, trained, len(every) - trained, next(seconds), next(seconds), disk)


def _speed() -> float:
    """Multiplications in a second on one device, while all are busy."""
    square, times = jax.device_put(np.ones((_SIDE, _SIDE), np.float32)), []
    for _ in range(4):
        started = time.perf_counter()
        _squared(square).block_until_ready()
        times.append(time.perf_counter() - started)
    # A CPU's devices share the cores that this product had to itself.
    return _SIDE**3 / min(times) / (1 if _jax.accelerator_bytes() else jax.local_device_count())


@jit()
def _squared(matrix: jax.Array) -> jax.Array:
    return jnp.matmul(matrix, matrix, precision="highest")


def _duration(seconds: float) -> str:
    units = [(2 * 86_400, 86_400, "days"), (7200, 3600, "hours"), (120, 60, "minutes"), (0, 1, "s")]
    return next(f"{seconds / size:,.0f} {unit}" for least, size, unit in units if seconds >= least)
