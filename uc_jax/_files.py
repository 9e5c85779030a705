"""What every stored file needs: an atomic write, and a hash to tie it to its inputs."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np


@contextlib.contextmanager
def atomic_write(
    path: Path, move: Callable[[Path, Path], object] | None = None
) -> Iterator[IO[bytes]]:
    """Yields a temporary file. If the block succeeds, a rename or `move` puts it in place."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (move or Path.replace)(partial, path)
    except OSError as error:
        # A full disk's error names no file.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def default_cache() -> Path:
    """Where compiled programs and features are kept, unless JAX is configured with a folder."""
    return (Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "uc_jax").expanduser()


def file_digest(path: Path) -> str:
    """The SHA-256 hex digest of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_of(values: Iterable[Any]) -> str:
    """The SHA-256 hex digest of texts, numbers and arrays."""
    digest = hashlib.sha256()
    for array in map(np.ascontiguousarray, values):
        digest.update(repr((array.shape, array.dtype.name)).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
