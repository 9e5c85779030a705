"""Arrays beside `x` and `y` in a file, such as each image's patient. They are dropped columns."""

import contextlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data import files
from uc_jax.data.formats.arrays import existing
from uc_jax.data.groups import require_no_groups
from uc_jax.data.recipe import Origin, Recipe
from uc_jax.data.sampled_columns import sample_of


def require_no_group_array(path: str | Path, file: files.DataFile, kept: Collection[str]) -> None:
    """Refuses a file of arrays in which a further array groups the training points.

    Args:
        path: the data file.
        file: what `load_data` read from it.
        kept: the names of arrays that the user vouches for.
    """
    if isinstance(file.x, dict):
        return
    path = existing(path)
    cells, vouched = {}, {files.array_name(name) for name in kept}
    for name in sorted(files.other_arrays(path) - vouched):
        # An array of Python objects cannot be read without pickle.
        with contextlib.suppress(InputError):
            shape = files.read_arrays(path, {}, [name], outline=True)[name].shape
            if shape in (file.y.shape, (*file.y.shape, 1)):
                cells[name] = np.ravel(files.read_arrays(path, {}, [name])[name])
    if cells:
        x = np.asarray(file.x).reshape(len(file.y), -1)
        recipe = Recipe((*map(str, range(x.shape[1])), *cells), dropped=tuple(cells))
        require_no_groups(
            sample_of(x, Origin(str(path), recipe, pd.DataFrame(cells)), file.y), cells
        )
