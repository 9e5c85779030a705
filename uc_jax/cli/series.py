"""`uc-jax bounds` on a series of checkpoints."""

from typing import Any, NamedTuple

from uc_jax.data import DataFile
from uc_jax.runs.trained import LoadedNetwork


class Job(NamedTuple):
    """What the flags name, read. `options` are the keywords of `bounds.report`."""

    network: LoadedNetwork
    example: Any
    targets: str
    points: DataFile
    options: dict[str, Any]
    facts: dict[str, str]
