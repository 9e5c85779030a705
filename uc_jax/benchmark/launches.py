"""The kernel launches in the lanes' program, read from its text as compiled for a GPU."""

import functools
import re
from typing import NamedTuple

import jax
import numpy as np

from uc_jax import _jax
from uc_jax.benchmark.schedule import H100_BYTES
from uc_jax.experiments.sweep.config import SweepConfig
from uc_jax.experiments.sweep.sources import Source
from uc_jax.experiments.sweep.stored import draw_inputs, padded_dim
from uc_jax.experiments.sweep.strategies import lane_count, recipe_of
from uc_jax.training.lane_program import advance, trained_rows
from uc_jax.training.lane_steps import BLOCK
from uc_jax.training.lanes import Trainee, empty_lanes, entry_of
from uc_jax.training.snapshots import Snapshot

_NO_KERNEL = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")


class Launches(NamedTuple):
    """Those of one training step, of the rest of a tick, and of a round of scoring."""

    step: float
    tick: int
    round: int


def count_launches(config: SweepConfig) -> Launches | None:
    """For the GPU at hand, else for an H100 if XLA's CUDA plugin is installed, else None."""
    if (device := _jax.gpu_to_compile_for()) is None:
        return None
    source, run = Source(config), config.runs()[-1]
    recipe, (params, sample, _) = recipe_of(source), draw_inputs(source, run)
    own = Trainee(sample, config.rule(run.stopping), Snapshot.initial(recipe.optimizer, params))
    count = lane_count(config, run.input_dim, H100_BYTES)
    one = entry_of(own, config.sizes[-1], padded_dim(run.input_dim)).arrays
    arguments = *jax.eval_shape(lambda: empty_lanes(one, count)), np.zeros(count, np.int32)
    on_gpu = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_gpu), arguments
    )
    program = jax.jit(functools.partial(advance, recipe, config.learning_rate, ticks=1000))
    return read_launches(program.lower(*shapes).compile().as_text() or "")


def read_launches(text: str) -> Launches:
    """The program is a loop of ticks, which holds a loop of blocks and a loop of rounds."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) .*?\{$(.*?)^\}", text, re.DOTALL | re.MULTILINE))

    def loops(body: str) -> dict[int, str]:
        """The bodies of the loops in a body, by their length, which is 0 if it is unknown."""
        found = re.findall(r" while\(.*body=(%[\w.-]+)(?:.*known_trip_count\D+(\d+))?", body)
        return {int(length or 0): bodies[name] for name, length in found}

    def launches(body: str) -> int:
        total = 0
        for operation, rest in re.findall(r"= .*? ([a-z-]+)\((.*)", body):
            if operation == "call":
                total += launches(bodies[re.findall(r"to_apply=(%[\w.-]+)", rest)[0]])
            else:
                total += operation not in (*_NO_KERNEL, "while")
        return total

    tick = loops(bodies["ENTRY"])[0]
    block, round_ = (loops(tick)[length] for length in (trained_rows(1) // BLOCK, 0))
    return Launches(launches(block) / BLOCK, launches(tick), launches(round_))
