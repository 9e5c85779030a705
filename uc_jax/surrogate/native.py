"""The direct sampler by the optional CPU kernel, `kernel.c`. Its trials are XLA's, to rounding."""

import ctypes
from typing import Any

import jax
import numpy as np

from uc_jax import _jax
from uc_jax._jax import jit
from uc_jax._kernel import instruction_set, library
from uc_jax.surrogate.direct import SHARED, Sums, Tiling, trial_from_sums
from uc_jax.surrogate.setting import Setting
from uc_jax.surrogate.trials import Scalars, Trials, trial_key

_POINTS = SHARED.tiles * SHARED.rows
_CHUNK = 1000


def replaces_xla(tiling: Tiling) -> bool:
    """Whether the kernel is there, suits this shape, and no accelerator or trace is at work."""
    return (
        tiling == SHARED
        and jax.default_backend() == "cpu"
        and _jax.is_outermost()
        and instruction_set() != "none"
    )


def direct_trials(key: jax.Array, setting: Setting, scalars: Scalars, trials: int) -> Trials:
    size, parts = min(trials, _CHUNK), []
    for start in range(0, trials, size):
        seeds = np.array(_seeds(key, np.arange(start, start + size, dtype=np.uint32)), np.uint32)
        count, sums = min(size, trials - start), np.zeros((size, 2 * _POINTS + 2), np.float32)
        sizes = map(ctypes.c_int64, (count, setting.m, setting.noise_dim, _POINTS))
        if not library(instruction_set()).noise_sums(seeds.ctypes, *sizes, sums.ctypes):
            raise MemoryError("no memory for a block of noise")
        parts.append(np.array(_finish(seeds, sums, scalars, setting.signal_dim))[:, :count])
    return jax.device_put(Trials(*np.hstack(parts)))


@jit()
def _seeds(key: jax.Array, indices: Any) -> jax.Array:
    return jax.vmap(lambda index: jax.random.key_data(trial_key(key, index)))(indices)


@jit("signal_dim")
def _finish(seeds: Any, sums: Any, scalars: Scalars, signal_dim: int) -> Trials:
    def one(row: tuple[jax.Array, jax.Array]) -> Trials:
        seed, own = row
        parts = Sums(own[:_POINTS], own[_POINTS:-2], own[-2], own[-1])
        return trial_from_sums(seed, scalars, parts, signal_dim)

    return jax.lax.map(one, (seeds, sums))
