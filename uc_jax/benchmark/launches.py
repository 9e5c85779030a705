"""The kernel launches in the lanes' program, read from its text as compiled for a GPU."""

import functools
import re
from typing import NamedTuple

import jax
import numpy as np

from uc_jax import _jax
from uc_jax.benchmark.training import largest_run
from uc_jax.experiments import SweepConfig
from uc_jax.training import MarginStopping
from uc_jax.training.batches import padded, padded_rows
from uc_jax.training.blocked import UNROLLED_BLOCK
from uc_jax.training.program import RECORDS, Lane, Position, Task, advance_lanes
from uc_jax.training.traced_rule import trace_rule

_LANES = 64
_NO_KERNEL = ("bitcast", "constant", "get-tuple-element", "parameter", "tuple")


class Launches(NamedTuple):
    """Those of a step, of the rest of a tick in which an epoch ends, and of a round of scoring."""

    step: float
    tick: int
    round: int


def count_launches(config: SweepConfig) -> Launches | None:
    """For the GPU at hand, else for an H100 if XLA's CUDA plugin is installed, else None."""
    if (device := _jax.gpu_to_compile_for()) is None:
        return None
    (method, sample, start), zero = largest_run(config), np.int32(0)
    position = Position(zero, zero, zero, np.float32(0), zero)
    lane = Lane(start.state, start.kept, position, np.zeros((RECORDS, 3), np.float32))
    rows = padded_rows(*sample.x.shape)
    rule = trace_rule(MarginStopping(), start.kept, len(sample.y), 1, rows)
    one = lane, padded(sample, rows), None, Task(zero, zero, zero, rule.numbers, zero, zero)
    on_gpu = jax.sharding.make_single_device_sharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((_LANES, *x.shape), x.dtype, sharding=on_gpu), one
    )
    program = jax.jit(
        functools.partial(advance_lanes, method, rule.program, 0, config.learning_rate)
    )
    return read_launches(program.lower(*shapes).compile().as_text() or "")


def read_launches(text: str) -> Launches:
    """The outer loop holds a loop of ticks, each a loop of blocks, and then a loop of rounds."""
    bodies = dict(re.findall(r"^(ENTRY|%\S+) .*?\{$(.*?)^\}", text, re.DOTALL | re.MULTILINE))

    def loops(body: str) -> list[str]:
        return [bodies[name] for name in re.findall(r" while\(.*body=(%[\w.-]+)", body)]

    def launches(body: str) -> int:
        total = 0
        for operation, rest in re.findall(r"= .*? ([a-z-]+)\((.*)", body):
            if operation == "call":
                total += launches(bodies[re.findall(r"to_apply=(%[\w.-]+)", rest)[0]])
            else:
                total += operation not in (*_NO_KERNEL, "while")
        return total

    (end,) = loops(bodies["ENTRY"])
    tick, round_ = loops(end)
    (block,) = loops(tick)
    return Launches(
        launches(block) / UNROLLED_BLOCK, launches(tick) + launches(end), launches(round_)
    )
