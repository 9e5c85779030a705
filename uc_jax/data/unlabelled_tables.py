"""The training file that a second file must match."""

from pathlib import Path
from typing import Any, NamedTuple


class TrainingFile(NamedTuple):
    path: Path
    x: Any
    y: Any
    recipe: Any
