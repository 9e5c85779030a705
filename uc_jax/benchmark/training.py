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
from uc_jax.data import Dataset, sample_spheres
from uc_jax.experiments import SweepConfig
from uc_jax.runs.pool import map_on_devices
from uc_jax.training import MarginStopping
from uc_jax.training.batches import Epoch, padded, padded_rows
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Method, State, compiled_form, step, whole_epoch
from uc_jax.training.trainer import Trainee, train_runs

_PYTORCH_STEPS, _SIDE = 200, 2048
_CPU_LANES, _ACCELERATOR_LANES = 4, 64
# A timed call, and the steps that it stands for.
Contender = tuple[Callable[[], Any], float]


def seconds_per_step(config: SweepConfig, rounds: int, names: list[str]) -> dict[str, float]:
    """Each contender's wall time over all its steps. All but PyTorch use every device at once."""
    race = _Race(config)
    present = [name for name in names if name != "pytorch" or importlib.util.find_spec("torch")]
    contenders: dict[str, Contender] = {name: getattr(race, name)() for name in present}
    seconds = mean_seconds({name: call for name, (call, _) in contenders.items()}, rounds)
    return {name: seconds[name] / steps for name, (_, steps) in contenders.items()}


def largest_run(config: SweepConfig) -> tuple[Method, Dataset, Snapshot]:
    """One epoch of a sweep's network on the spheres, at its largest size and dimension."""
    key, model, optimizer = jax.random.key(0), config.model(), config.transformation()
    sample = sample_spheres(key, config.sizes[-1], config.input_dims[-1])
    start = Snapshot.initial(optimizer, jax.device_get(model.init(key, sample.x[0])))
    return Method(model, optimizer, config.loss_function()), sample, start


class _Race:
    def __init__(self, config: SweepConfig) -> None:
        self.config, (self.method, self.sample, start) = config, largest_run(config)
        self.state, (self.m, self.dim) = start.state, self.sample.x.shape
        self.count = _ACCELERATOR_LANES if accelerator_bytes() else _CPU_LANES

    def plain(self) -> Contender:
        return _on_every_device(jax.jit(self._scan), (self.state, self.sample), self.m)

    def vmapped(self) -> Contender:
        short = self.sample.split(-(-self.m // 4))[0]
        many = jax.tree.map(lambda x: np.stack([x] * self.count), (self.state, short))
        return _on_every_device(jax.jit(jax.vmap(self._scan)), many, self.count * len(short.y))

    def blocked(self) -> Contender:
        epoch = functools.partial(whole_epoch, *compiled_form(self.method, self.state[0]))
        arguments = self.state, Epoch(self.sample, np.int32(self.m), None, None)
        return _on_every_device(epoch, arguments, self.m)

    def lanes(self) -> Contender:
        """This alone also fills the lanes, scores the epoch and fetches the weights."""

        def train(sample: Dataset, state: State) -> int:
            starts = (Snapshot(state, state[0], 0, []) for _ in range(self.count))
            runs = (Trainee(sample, MarginStopping(), start, size=self.m) for start in starts)
            return len(list(train_runs(self.method, runs, lanes=self.count)))

        sample = padded(self.sample, padded_rows(self.m, self.dim))
        return _on_every_device(train, (sample, self.state), self.count * self.m)

    def floor(self) -> Contender:
        """A step needs 4·d·h flops: a product with the first kernel, and its update."""
        square = np.random.default_rng(0).random((_SIDE, _SIDE), np.float32)
        product = jax.jit(functools.partial(jax.numpy.matmul, precision="highest"))
        steps = 2 * _SIDE**3 / (4 * self.dim * self.config.width)
        return _on_every_device(product, (square, square), steps)

    def pytorch(self) -> Contender:
        few = self.sample.split(_PYTORCH_STEPS)[0]
        return eager_steps(self.state[0], few, self.config.learning_rate), len(few.y)

    def _scan(self, state: State, data: Dataset) -> State:
        def one(state: State, example: Any) -> tuple[State, None]:
            return step(self.method, state, *example), None

        return jax.lax.scan(one, state, tuple(data))[0]


def _on_every_device(function: Callable[..., Any], arguments: Any, steps: float) -> Contender:
    placed = [jax.device_put(arguments, device) for device in jax.local_devices()]
    run = functools.partial(map_on_devices, lambda job: jax.block_until_ready(function(*job)))
    return lambda: list(run(placed)), steps * len(placed)
