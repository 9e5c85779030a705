"""Starts JAX with a CPU device for each core, and a persistent compilation cache."""

import contextlib
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import jax

from uc_jax import InputError, _checks
from uc_jax._files import default_cache
from uc_jax._options import option, text_option
from uc_jax.storage.environment import usable_cores


@dataclasses.dataclass(frozen=True, kw_only=True)
class Devices:
    """Flags for the number of CPU devices and the compilation cache."""

    cores: int = option(
        0, "How many runs to compute in parallel on a CPU. 0 means one per usable core."
    )
    compile_cache: str = text_option(
        "The folder that keeps compiled programs and a backbone's features, or none to keep "
        "neither. By default, JAX's own compilation cache, or else ~/.cache/uc_jax."
    )

    def start(self, connect: Callable[[], None] = lambda: None) -> None:
        """Configures JAX, calls `connect` to join any other hosts, and initialises the backend."""
        cores = _checks.whole("cores", self.cores, 0, 1024)
        # This raises if JAX is already initialised, in which case the caller's devices are kept.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cores or usable_cores())
        use_cache(self.compile_cache)
        connect()
        try:
            gpus = sum(device.platform == "gpu" for device in jax.local_devices())
        except RuntimeError as error:
            raise InputError(f"JAX cannot start: {error}") from error
        if warning := idle_gpus(os.environ, gpus):
            print(f"warning: {warning}", file=sys.stderr)


def use_cache(given: str) -> None:
    """Sets JAX's compilation cache to a folder, to `none`, or with "" to the default."""
    if given == "none":
        jax.config.update("jax_enable_compilation_cache", False)
    elif given or not jax.config.values["jax_compilation_cache_dir"]:
        # A batch job's home may be read-only, and the job needs no cache.
        with contextlib.suppress(*() if given else (OSError, RuntimeError)):
            folder = Path(given or default_cache()).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            jax.config.update("jax_compilation_cache_max_size", 2**30)


def idle_gpus(environment: Mapping[str, str], seen: int) -> str:
    """A warning if Slurm gave this node GPUs that no task uses. This task sees `seen` GPUs."""
    given = int(environment.get("SLURM_GPUS_ON_NODE") or 0)
    # 2(x3),1 stands for 2, 2, 2, 1. Outside srun there is one process.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(count) for count, times in counts for _ in range(int(times or 1))]
    tasks = by_node[int(environment.get("SLURM_NODEID", 0))] if by_node else 1
    if seen * tasks >= given:
        return ""
    advice = (
        f"Under --distributed JAX gives a process one GPU: use srun --ntasks-per-node={given}."
        if seen
        else "Run pip install 'jax[cuda13]', and check the driver and JAX_PLATFORMS."
    )
    return f"this process sees {seen} of the {given} GPUs that Slurm gave its node. {advice}"
