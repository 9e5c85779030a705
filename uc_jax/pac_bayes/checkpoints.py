"""A training run's state on disk, under a name that hashes all that the run depends on."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from uc_jax._files import atomic_write, digest_of
from uc_jax.data.formats.arrays import read_npz

EVERY_SECONDS = 30
_PREFIX = "training-"


def path_for(folder: Path, *given: Any) -> Path:
    """The file of the run with these trees of texts, numbers and arrays."""
    return folder / f"{_PREFIX}{digest_of(jax.tree.leaves(given))[:32]}.npz"


def save(path: Path, state: Any, rows: list[np.ndarray]) -> None:
    with atomic_write(path) as file:
        np.savez(file, *jax.tree.leaves(state), rows=rows)


def load(path: Path, state: Any) -> tuple[Any, list[np.ndarray]]:
    """The saved state and its rows of figures, or `state` and no rows if there is no file."""
    if not path.exists():
        return state, []
    arrays, (leaves, structure) = read_npz(path), jax.tree.flatten(state)
    leaves = [arrays[f"arr_{index}"] for index in range(len(leaves))]
    return jax.tree.unflatten(structure, leaves), list(arrays["rows"])


def stored_in(folder: Path) -> list[Path]:
    return list(folder.glob(f"{_PREFIX}{'[0-9a-f]' * 32}.npz"))


def remove_all(folder: Path) -> None:
    for path in stored_in(folder):
        path.unlink()
