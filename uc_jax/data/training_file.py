"""What a second file must match in the training file, read from as little of it as will do."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from uc_jax._checks import InputError
from uc_jax.data import files
from uc_jax.data.formats import columns, idx, tables
from uc_jax.data.formats.arrays import outline_of
from uc_jax.data.formats.columns import Columns, numbered_columns
from uc_jax.data.options import DataOptions


class TrainingFile:
    """A labelled file. Each part is read when it is first needed, and nothing is logged."""

    def __init__(self, path: Path, options: DataOptions) -> None:
        self.path, self.options = path, options
        self.is_table, self.is_idx = tables.is_table(path), files.is_idx_folder(path)

    @functools.cached_property
    def outline(self) -> Any:
        """Stands for the inputs of a file of arrays, with their shapes and dtypes as stored."""
        if self.is_idx:
            if images := idx.find_idx_files(self.path).get("x"):
                return outline_of((*idx.read_idx(images, outline=True).shape, 1), np.float32)
        elif "x" in (arrays := files.read_arrays(self.path, {}, ["x"], outline=True)):
            return arrays["x"]
        raise InputError(f"{self.path} has no training inputs x")

    @functools.cached_property
    def columns(self) -> Columns | None:
        """Its columns without any row names, or None if it is neither a table nor a matrix."""
        if self.is_table:
            names = tables.read_names(self.path, self.options)
            named = [name for name in names if name and not columns.is_saved_index(name)]
            return Columns(named, *columns.find_roles(self.path, names, self.options))
        if getattr(self.outline, "ndim", 0) != 2:
            return None
        return numbered_columns(self.path, self.outline.shape[1], self.options)

    def values(self, name: str) -> pd.Series:
        """One of its `columns`."""
        if self.is_table:
            return self._whole[name]
        return pd.Series(self._whole[:, int(name)], name=name)

    def encoding(self, own: Columns) -> pd.DataFrame:
        """A frame with no rows that has the input columns of `own`, and their categories."""
        values = pd.DataFrame(
            {name: self.values(name) for name in own.categorical if name in own.inputs}
        )
        return columns.typed_inputs(self.path, values, own.categorical)[:0].reindex(
            columns=own.inputs
        )

    @functools.cached_property
    def _whole(self) -> Any:
        if not self.is_table:
            return files.read_arrays(self.path, {}, ["x"])["x"]
        table = tables.read_table(self.path, self.options)
        return table.loc[:, ~table.columns.duplicated()]
