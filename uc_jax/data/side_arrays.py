"""The group guard for a file's arrays beside `x` and `y`, on its own."""

from collections.abc import Collection
from pathlib import Path

from uc_jax.data.column_guards import training_sample
from uc_jax.data.files import DataFile
from uc_jax.data.groups import require_no_groups
from uc_jax.data.recipe import origin_of


def require_no_group_array(path: str | Path, file: DataFile, kept: Collection[str]) -> None:
    if origin_of(file.x) and (sample := training_sample(str(path), file.x, file.y)):
        require_no_groups(sample, set(sample.cells) - set(sample.origin.recipe.names))
