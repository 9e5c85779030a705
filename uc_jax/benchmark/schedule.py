"""What the lanes would do on an accelerator, counted by the real driver on any device.

The ticks and rounds depend on the runs' sizes and epochs, and not on the network. So a finished
sweep is replayed with a network of one unit, whose runs end at their recorded epochs.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import optax

from uc_jax.data import Dataset
from uc_jax.experiments.sweep.config import SweepConfig
from uc_jax.experiments.sweep.grid import expected_cost
from uc_jax.networks import MLP, sigmoid_loss
from uc_jax.networks.mlp import from_layers
from uc_jax.runs.runner import lane_count
from uc_jax.runs.shares import balanced
from uc_jax.training.batches import TILE, tick_rows
from uc_jax.training.program import SLOTS, Effort
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Method
from uc_jax.training.stopping import MAX_EPOCHS, held_out
from uc_jax.training.trainer import Trainee, train_runs

# JAX takes three quarters of an H100's memory.
H100_BYTES = 60 * 10**9
# About what a run of the default sweep holds.
_LANE_BYTES = 20 * 10**6


class Counts(NamedTuple):
    """Each is a ratio to what the runs need, but `busy` is the share of lane-steps that do work."""

    busy: float
    rows_scored: float
    ticks: float


def replay(config: SweepConfig, epochs: Mapping[Any, int], devices: int) -> Counts:
    """The counts on this many devices. The ticks are the slowest one's, over the longest run's."""
    rows, costs = tick_rows(config.batch_size), {run: expected_cost(run) for run in epochs}
    method = Method(MLP(width=1), optax.sgd(0.0), sigmoid_loss, rows, max(epochs.values()))
    count = lane_count([run.m for run in epochs], _LANE_BYTES, H100_BYTES)
    ticks, lane_ticks, tiles = np.zeros(devices), 0, 0
    for device, share in enumerate(balanced(costs, devices)):
        runs = (_stand_in(config, method, run, epochs[run]) for run in share)
        efforts = list[Effort]()
        list(train_runs(method, runs, lanes=count, rows=config.sizes[-1], on_effort=efforts.append))
        ticks[device] = sum(effort.ticks for effort in efforts)
        lane_ticks += count * ticks[device]
        tiles += min(count, SLOTS) * sum(effort.rounds for effort in efforts)

    sizes, lengths = np.array([run.m for run in epochs]), np.array([*epochs.values()])
    held = np.array([held_out(config.rule(run.stopping), run.m) for run in epochs])
    trained, watched = sizes - held, np.where(held, held, sizes)
    return Counts(
        float(lengths @ trained / (lane_ticks * rows)),
        float(tiles * TILE / (lengths @ watched)),
        float(ticks.max() / (lengths * np.ceil(trained / rows)).max()),
    )


def _stand_in(config: SweepConfig, method: Method, run: Any, epochs: int) -> Trainee:
    """A run that learns nothing, so no rule stops it, and that is `epochs` short of the limit."""
    rule = dataclasses.replace(config, patience=MAX_EPOCHS).rule(run.stopping)
    zeros = [(np.zeros((1, units), np.float32), np.zeros(units, np.float32)) for units in (1, 2)]
    start = Snapshot.initial(method.optimizer, from_layers(zeros))  # type: ignore[arg-type]
    start.records.extend([(1.0, 1.0, 1.0)] * (method.max_epochs - epochs))
    sample = Dataset(np.zeros((run.m, 1), np.float32), np.zeros(run.m, np.int32))
    return Trainee(sample, rule, start)
