"""JAX's cache of compiled programs, which outlives the command."""

import contextlib
import glob
import os
import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import filelock
import jax

_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache")
_UNREADABLE = re.compile(r"Error reading persistent compilation cache entry for '([^']+)'")


def use_cache(given: str) -> None:
    """`given` is a folder, `none`, or empty for JAX's own folder or else ours."""
    if given == "none":
        jax.config.update("jax_enable_compilation_cache", False)
    elif given or not jax.config.values["jax_compilation_cache_dir"]:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "uc_jax"
        # A batch job's home may be read-only, and the job needs no cache.
        with contextlib.suppress(*() if given else (OSError, RuntimeError)):
            folder = Path(given or default).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            jax.config.update("jax_compilation_cache_max_size", 2**30)
            _drop_cut_entries(folder)


def _drop_cut_entries(folder: Path) -> None:
    """JAX writes an entry in place, and then its time of use. A kill can cut either short."""
    lock, show = filelock.FileLock(folder / ".lockfile", timeout=10), warnings.showwarning
    with contextlib.suppress(OSError), lock:
        names = {path.name for path in folder.iterdir()}
        # One entry without its time makes every later write fail.
        for name in names:
            if _ENTRY.fullmatch(name) and f"{name.removesuffix('-cache')}-atime" not in names:
                (folder / name).unlink()

    def drop_or_show(message: Warning | str, *details: Any, **options: Any) -> None:
        if not (unreadable := _UNREADABLE.match(str(message))):
            show(message, *details, **options)
            return
        # The warning names only the function, so its other entries are compiled again too.
        with contextlib.suppress(OSError), lock:
            for path in folder.glob(f"{glob.escape(unreadable[1])}-*"):
                path.unlink()

    warnings.showwarning = drop_or_show
