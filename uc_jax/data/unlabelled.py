"""`files.read_unlabelled`, for a `TrainingFile`."""

from pathlib import Path
from typing import Any

from uc_jax.data import files
from uc_jax.data.options import DataOptions
from uc_jax.data.unlabelled_tables import TrainingFile


def read_unlabelled(path: Path, options: DataOptions, training: TrainingFile | None) -> Any:
    like = (training.path, files.DataFile(training.x, training.y)) if training else (None, None)
    return files.read_unlabelled(path, options, *like)
