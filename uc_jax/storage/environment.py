"""Describes the software and hardware that a result was computed with."""

import functools
import importlib.metadata
import os
import platform

import jax

import uc_jax

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "scipy")


def describe_environment() -> dict[str, str]:
    """Describes the software and hardware in use, as recorded with every stored run.

    It initialises JAX's backend, if that has not happened yet.

    Returns:
        A dict of strings: the versions of `uc_jax`, `python`, `jax`, `jaxlib`, `flax`, `optax`,
        `numpy` and `scipy`; `system`, the operating system, architecture and usable cores; and
        `device`, the number and kind of local devices.

    Examples:
        >>> describe_environment()["jax"] == jax.__version__
        True
    """
    devices = jax.local_devices()
    return {
        "uc_jax": uc_jax.__version__,
        "python": platform.python_version(),
        **_versions(),
        "system": f"{platform.system()} {platform.machine()}, {usable_cores()} cores",
        "device": f"{len(devices)} × {devices[0].device_kind}",
    }


def usable_cores() -> int:
    """The cores that this process may run on, which a batch scheduler may have narrowed."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _versions() -> dict[str, str]:
    return {package: importlib.metadata.version(package) for package in _PACKAGES}
