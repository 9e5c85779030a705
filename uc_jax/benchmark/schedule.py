"""What the lanes would do on an accelerator, counted by the real driver on any device.

The ticks and rounds depend on the runs' sizes and epochs, and not on the network. So a finished
sweep is replayed with a network of one unit, whose runs end at their recorded epochs.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import optax

from uc_jax.data import Dataset
from uc_jax.experiments.sweep.config import Run, SweepConfig
from uc_jax.experiments.sweep.strategies import expected_cost, lane_count, lane_groups
from uc_jax.networks import MLP, sigmoid_loss
from uc_jax.networks.mlp import from_layers
from uc_jax.runs.shares import balanced
from uc_jax.training.batches import TILE, tick_rows
from uc_jax.training.program import SLOTS, Work
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Recipe
from uc_jax.training.stopping import MAX_EPOCHS
from uc_jax.training.trainer import Trainee, train_runs

# JAX takes three quarters of an H100's memory.
H100_BYTES = 60 * 10**9


class Counts(NamedTuple):
    """Each is a ratio to what the runs need, but `busy` is the share of lane-steps that do work."""

    busy: float
    rows_scored: float
    ticks: float


def replay(config: SweepConfig, epochs: Mapping[Run, int], devices: int) -> Counts:
    """The counts on this many devices. The ticks are the slowest one's, over the longest run's."""
    rows, named = tick_rows(config.batch_size), {run.name: run for run in epochs}
    recipe = Recipe(MLP(width=1), optax.sgd(0.0), sigmoid_loss, rows, max(epochs.values()))
    ticks, lane_ticks, tiles = np.zeros(devices), 0, 0
    costs = {name: expected_cost(run) for name, run in named.items()}
    for device, share in enumerate(balanced(costs, devices)):
        for alike in lane_groups([named[name] for name in share]):
            count, works = lane_count(config, alike[0].input_dim, H100_BYTES), list[Work]()
            runs = (_stand_in(config, recipe, run, epochs[run]) for run in alike)
            list(train_runs(recipe, runs, lanes=count, rows=config.sizes[-1], on_work=works.append))
            total = Work(*np.sum(works, axis=0))
            ticks[device] += total.ticks
            lane_ticks += count * total.ticks
            tiles += min(count, SLOTS) * total.rounds

    sizes, lengths = np.array([run.m for run in epochs]), np.array([*epochs.values()])
    held_out = np.array([config.rule(run.stopping).held_out(run.m) for run in epochs])
    trained, watched = sizes - held_out, np.where(held_out, held_out, sizes)
    return Counts(
        float(lengths @ trained / (lane_ticks * rows)),
        float(tiles * TILE / (lengths @ watched)),
        float(ticks.max() / (lengths * np.ceil(trained / rows)).max()),
    )


def _stand_in(config: SweepConfig, recipe: Recipe, run: Run, epochs: int) -> Trainee:
    """A run that learns nothing, so no rule stops it, and that is `epochs` short of the limit."""
    rule = dataclasses.replace(config, patience=MAX_EPOCHS).rule(run.stopping)
    zeros = [(np.zeros((1, units), np.float32), np.zeros(units, np.float32)) for units in (1, 2)]
    start = Snapshot.initial(recipe.optimizer, from_layers(zeros))  # type: ignore[arg-type]
    start.records.extend([(1.0, 1.0, 1.0)] * (recipe.max_epochs - epochs))
    sample = Dataset(np.zeros((run.m, 1), np.float32), np.zeros(run.m, np.int32))
    return Trainee(sample, rule, start)
