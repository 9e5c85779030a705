"""Reads a sweep's table as curves, after whatever a user has filtered out or added."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from uc_jax._checks import InputError
from uc_jax.experiments.intervals import Interval, mean_interval, slopes_by_seed
from uc_jax.experiments.sweep.config import AXES
from uc_jax.experiments.sweep.measurements import MEASURED, PROGRESS
from uc_jax.experiments.sweep.table import Layout, SweepResults, varied_values

Sweep: TypeAlias = SweepResults | pd.DataFrame

_BUILT_IN = {*AXES, *PROGRESS, *MEASURED, *Layout._fields, "note", "index"}
# A layer's norms, a measure's own standard error, and the index that `to_csv` writes.
_NOT_DRAWN = r"layer\d+_(distance(_2_1)?|frobenius|(init_)?spectral)|.*_stderr|Unnamed: \d+"


class Curves(NamedTuple):
    """A sweep's runs, and how they divide into curves.

    Attributes:
        table: every run, with NaN for a value that is not finite.
        x: the column that the curves run along.
        keys: the columns that tell one curve from another.
        measures: the measures that were asked for, and the columns of numbers that a user added.
        positive: the columns that are positive in all runs that count, and so take logarithms.
    """

    table: pd.DataFrame
    x: str
    keys: list[str]
    measures: list[str]
    positive: frozenset[str]

    @property
    def runs(self) -> pd.DataFrame:
        """The runs that count: those that neither diverged nor reached the epoch limit."""
        return self.table[self.table["status"] == "ok"]

    @property
    def is_numeric(self) -> bool:
        return is_numeric_dtype(self.table[self.x])

    def x_values(self) -> list[Any]:
        values = self.table[self.x].unique().tolist()
        return sorted(values) if self.is_numeric else values

    def varying(self) -> list[str]:
        return [key for key in self.keys if self.table[key].nunique(dropna=False) > 1]

    def split(self, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], "Curves"]]:
        """The part with each combination of these columns' values, in the table's order."""
        if not keys:
            yield {}, self
            return
        for values, rows in self.table.groupby(list(keys), sort=False, dropna=False, observed=True):
            yield dict(zip(keys, values, strict=True)), self._replace(table=rows)

    def with_values(self, names: Iterable[str]) -> list[str]:
        runs = self.runs
        return [name for name in names if name in runs and runs[name].notna().any()]

    def checked(self, y: str | Iterable[str]) -> list[str]:
        """The columns that a caller named, which must hold numbers."""
        names = list(y) if isinstance(y, Iterable) and not isinstance(y, str) else [y]
        if not names:
            raise InputError("y is empty: name a column, or leave y out")
        for name in names:
            _require_column(self.table, name, "y")
            if not is_numeric_dtype(self.table[name]):
                raise InputError(f"y must name columns of numbers, and {name!r} holds text")
        return list(dict.fromkeys(names))

    def slope(self, name: str) -> tuple[Interval, int]:
        """One curve's slope, and the number of seeds that it rests on."""
        if not self.is_numeric:
            return Interval(), 0
        logs = {"log_x": self.x in self.positive, "log_y": name in self.positive}
        slopes = slopes_by_seed(self.runs, name, self.x, **logs)
        return mean_interval(slopes), len(slopes)

    def fit(self, name: str) -> str:
        """What `slope` fits, such as `ln y against ln m`."""
        if not self.is_numeric:
            return f"none: {self.x} is not a number"
        y, x = ("ln " * (column in self.positive) for column in (name, self.x))
        return f"{y}y against {x}{self.x}"


def read_curves(sweep: Sweep, x: str | None = None) -> Curves:
    """Finds the x-axis, unless `x` names it, and the columns that tell the curves apart."""
    table = sweep.table if isinstance(sweep, SweepResults) else sweep
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"give a sweep's results or its table, not a {type(table).__name__}")
    table = table.reset_index(drop=not any(table.index.names)).rename(columns=str)
    if "seed" not in table or table.columns.has_duplicates:
        raise InputError(
            "a sweep's table has a column 'seed', and no name twice: "
            "give the frame of experiments.load_sweep_table, or sweep.csv"
        )
    if table.empty:
        raise InputError("the table has no rows: check how it was filtered")
    # A varied setting comes before `status`. A later column of that name is the user's.
    leading = table.iloc[:, : table.columns.get_loc("status")] if "status" in table else table
    settings = [x for x in ("m", *varied_values(leading), "input_dim", "stopping") if x in table]
    layout = Layout.of(table)
    known = {*_BUILT_IN, *settings, *layout.measures}
    added = [name for name in table if name not in known and not re.fullmatch(_NOT_DRAWN, name)]
    labels = _labels(table, settings, added)
    settings += labels

    if x is None:
        others = [name for name in settings if name not in ("input_dim", "stopping")]
        x = layout.x_axis
        # A filter may have left one value of the sweep's own x-axis.
        if others and (x not in table or table[x].nunique() < 2):
            x = max(others, key=lambda name: table[name].nunique())
    _require_column(table, x, "x")

    numbers = [name for name in table if is_numeric_dtype(table[name])]
    floats = [name for name in numbers if table[name].dtype.kind == "f" or name in added]
    floats = [name for name in floats if name not in settings]
    table[floats] = table[floats].astype(float).replace([np.inf, -np.inf], np.nan)
    table = table.assign(status=table.get("status", "ok")).dropna(subset=x)
    if table.empty:
        raise InputError(f"the column {x!r} has no values: choose another x")
    keys = _keys(table, x, settings)
    measures = [name for name in (*layout.measures, *added) if name in numbers]
    counted = table[table["status"] == "ok"]
    positive = {
        name for name in numbers if not ((table if name == x else counted)[name] <= 0).any()
    }
    measures = [name for name in measures if name != x and name not in labels]
    return Curves(table, x, keys, measures, frozenset(positive))


def _labels(table: pd.DataFrame, settings: list[str], added: list[str]) -> list[str]:
    """The added columns that tell joined sweeps apart, whose runs must not share a mean."""
    labels: list[str] = []

    def repeats(*more: str) -> int:
        return table.duplicated(["seed", *settings, *labels, *more]).sum()

    # A measure tells any two runs apart, but a label has the same values for every seed.
    for name in sorted(added, key=lambda name: is_numeric_dtype(table[name])):
        is_label = not is_numeric_dtype(table[name]) or table[name].nunique() <= len(table) / 2
        if repeats() and is_label and repeats(name) < repeats():
            labels.append(name)
    if repeats():
        raise InputError(
            "several rows have the same settings and seed: "
            "keep the settings' columns, or add a column of text that names each sweep"
        )
    return labels


def _keys(table: pd.DataFrame, x: str, settings: list[str]) -> list[str]:
    keys = [name for name in settings if name != x]
    if x not in settings:
        # A column such as the number of weights takes the place of the setting that it follows.
        for name in [key for key in keys if key != "stopping" and table[key].nunique() > 1]:
            others = [key for key in keys if key != name]
            if not table.duplicated([x, "seed", *others]).any():
                keys = others
                break
    if "m" in keys and table["m"].nunique() == 1:
        keys.remove("m")
    return sorted(keys, key=lambda name: name not in ("input_dim", "stopping"))


def _require_column(table: pd.DataFrame, name: Any, what: str) -> None:
    if not isinstance(name, str) or name not in table:
        near = difflib.get_close_matches(str(name), list(table), cutoff=0)
        raise InputError(f"{what} must name a column, such as {', '.join(near)}, not {name!r}")
