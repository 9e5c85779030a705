"""A training step against plain optax scans, PyTorch, and the arithmetic that it cannot avoid."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from uc_jax._jax import accelerator_bytes
from uc_jax.benchmark.pytorch import eager_steps
from uc_jax.benchmark.timing import mean_seconds
from uc_jax.data import Dataset
from uc_jax.experiments import SweepConfig
from uc_jax.experiments.sweep.config import Run
from uc_jax.experiments.sweep.sources import Source
from uc_jax.experiments.sweep.stored import draw_inputs, padded_dim
from uc_jax.experiments.sweep.strategies import lane_count, recipe_of
from uc_jax.runs.pool import map_on_devices
from uc_jax.training import MarginStopping
from uc_jax.training.chunks import to_chunks
from uc_jax.training.epochs import epoch_function
from uc_jax.training.lanes import Entry, Trainee, entry_of, train_in_lanes
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import State, step

_PYTORCH_STEPS, _SIDE = 200, 2048
# A timed call, and the steps that it stands for.
Contender = tuple[Callable[[], Any], float]


def seconds_per_step(config: SweepConfig, rounds: int, names: list[str]) -> dict[str, float]:
    """Each contender's wall time over all its steps. All but PyTorch use every device at once."""
    race = _Race(config)
    present = [name for name in names if name != "pytorch" or importlib.util.find_spec("torch")]
    contenders: dict[str, Contender] = {name: getattr(race, name)() for name in present}
    seconds = mean_seconds({name: call for name, (call, _) in contenders.items()}, rounds)
    return {name: seconds[name] / steps for name, (_, steps) in contenders.items()}


class _Race:
    def __init__(self, config: SweepConfig) -> None:
        self.config, self.recipe = config, recipe_of(Source(config))._replace(max_epochs=1)
        self.dim, self.m = config.input_dims[-1], config.sizes[-1]
        self.params, self.sample, _ = draw_inputs(
            Source(config), Run.of(self.dim, "margin", self.m, 0)
        )
        self.state = self.params, self.recipe.optimizer.init(self.params)
        self.count = lane_count(config, self.dim, accelerator_bytes())

    def plain(self) -> Contender:
        return _on_every_device(jax.jit(self._scan), (self.state, self.sample), self.m)

    def vmapped(self) -> Contender:
        short = self.sample.split(-(-self.m // 4))[0]
        many = jax.tree.map(lambda x: np.stack([x] * self.count), (self.state, short))
        return _on_every_device(jax.jit(jax.vmap(self._scan)), many, self.count * len(short.y))

    def blocked(self) -> Contender:
        epoch = functools.partial(epoch_function(self.recipe, self.params), epoch=0)
        return _on_every_device(epoch, (self.state, to_chunks(self.sample)), self.m)

    def lanes(self) -> Contender:
        """This alone also fills the lanes, scores the epoch and fetches the weights."""

        def new_run() -> Trainee:
            return Trainee(self.sample, MarginStopping(), Snapshot(self.state, self.params, 0, []))

        def train(arrays: Any) -> int:
            entries = (Entry(new_run(), arrays) for _ in range(self.count))
            return sum(1 for _ in train_in_lanes(self.recipe, entries, self.count))

        arrays = entry_of(new_run(), self.m, padded_dim(self.dim)).arrays
        return _on_every_device(train, (arrays,), self.count * self.m)

    def floor(self) -> Contender:
        """A step needs 4·d·h flops: a product with the first kernel, and its update."""
        square = np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)
        product = jax.jit(functools.partial(jax.numpy.matmul, precision="highest"))
        steps = 2 * _SIDE**3 / (4 * self.dim * self.config.width)
        return _on_every_device(product, (square, square), steps)

    def pytorch(self) -> Contender:
        few = self.sample.split(_PYTORCH_STEPS)[0]
        return eager_steps(self.params, few, self.config.learning_rate), len(few.y)

    def _scan(self, state: State, data: Dataset) -> State:
        def one(state: State, example: Any) -> tuple[State, None]:
            return step(self.recipe, state, *example), None

        return jax.lax.scan(one, state, tuple(data))[0]


def _on_every_device(function: Callable[..., Any], arguments: Any, steps: float) -> Contender:
    placed = [jax.device_put(arguments, device) for device in jax.local_devices()]
    run = functools.partial(map_on_devices, lambda job: jax.block_until_ready(function(*job)))
    return lambda: list(run(placed)), steps * len(placed)
