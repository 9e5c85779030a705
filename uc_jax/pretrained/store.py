"""Keeps computed arrays on disk, beside JAX's compilation cache and under the same switch."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from uc_jax._files import atomic_write, default_cache
from uc_jax.data.formats.arrays import read_npz

MAX_BYTES = 2**33


def read(key: str) -> dict[str, np.ndarray] | None:
    """The arrays kept under `key`, or None if there are none or their checksum fails."""
    with contextlib.suppress(Exception):
        arrays = read_npz(path := _folder() / f"{key}.npz")
        with contextlib.suppress(OSError):
            os.utime(path)
        return arrays if arrays.pop("key") == key else None
    return None


def write(key: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Keeps arrays if it can, and deletes the least recently used files past `MAX_BYTES`."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = _folder(create=True)
        with atomic_write(folder / f"{key}.npz") as file:
            Path(file.name).chmod(0o600)
            np.savez(file, key=key, **arrays)  # type: ignore[arg-type]
        files = [(path.stat(), path) for path in folder.iterdir()]
        room = MAX_BYTES
        for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
            if (room := room - status.st_size) < 0:
                path.unlink()


def remove(key: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        (_folder() / f"{key}.npz").unlink()


def _folder(*, create: bool = False) -> Path:
    """Raises `OSError` if the cache is off, or if another user could write to the folder."""
    if not jax.config.values["jax_enable_compilation_cache"]:
        raise OSError("the cache is off")
    cache = jax.config.values["jax_compilation_cache_dir"]
    folder = (Path(cache) if cache and "://" not in cache else default_cache()) / "uc_jax_features"
    if create:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(folder)
    return folder
