"""The sweep's table, and how its rows divide into curves.

A table that is not plotted as the paper's is says so in columns of its own, before `note`. So
`sweep.csv` alone gives the same curves as the results that it was written from.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from uc_jax._options import assumed_settings
from uc_jax.experiments.sweep.config import AXES, SweepConfig
from uc_jax.experiments.sweep.measurements import MEASURED, PROGRESS


class Layout(NamedTuple):
    """How to read a table. A field that differs from its default is a column, with one value.

    Attributes:
        x_axis: the column that curves run along: `m`, `input_dim` or a varied setting.
        measures: the columns of the measures that were asked for, each of which gets a curve.
        own_parts: which of `model`, `optimizer`, `rule`, `sample` and `bad_sample` are the user's.
    """

    x_axis: str = "m"
    measures: tuple[str, ...] = ()
    own_parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Layout":
        """That of a table from `run_sweep`, `load_sweep_table` or `sweep.csv`."""
        stated = {name: table[name].dropna() for name in cls._fields if name in table}
        cells = {name: column.iloc[0] for name, column in stated.items() if len(column)}
        measures, own_parts = (json.loads(cells.get(x, "[]")) for x in cls._fields[1:])
        # In a file, a name that a spreadsheet would run has a quote before it.
        found = (column for name in measures for column in (name, f"'{name}") if column in table)
        return cls(cells.get("x_axis", "m"), tuple(found), tuple(own_parts))

    def cells(self) -> dict[str, str]:
        return {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in self._asdict().items()
            if value != self._field_defaults[name]
        }


class SweepResults(NamedTuple):
    """The outcome of `run_sweep`.

    Attributes:
        config: the config, with a data file's input dimension and number of test points.
        table: a row a run, as in `sweep.csv`.
        curves: the history of each run of seed 0, by the tuples of `config.runs()`.
        environments: the distinct versions and devices that the runs were made with.
    """

    config: SweepConfig
    table: pd.DataFrame
    curves: dict[tuple[Any, ...], pd.DataFrame]
    environments: list[dict[str, str]]

    @property
    def x_axis(self) -> str:
        """The column that curves run along: `m`, `input_dim` or a varied setting."""
        return Layout.of(self.table).x_axis

    @property
    def measures(self) -> tuple[str, ...]:
        """The columns of the measures that were asked for."""
        return Layout.of(self.table).measures

    @property
    def own_parts(self) -> tuple[str, ...]:
        """Which of `model`, `optimizer`, `rule`, `sample` and `bad_sample` were the user's."""
        return Layout.of(self.table).own_parts

    def stopped(self, input_dim: int, stopping: str) -> pd.DataFrame:
        """Selects the rows of one curve of Figure 4.

        Args:
            input_dim: the input dimension.
            stopping: the stopping rule's name.

        Returns:
            Those rows, without the runs that diverged or reached the epoch limit.
        """
        table = self.table
        chosen = (table["input_dim"] == input_dim) & (table["stopping"] == stopping)
        return table[chosen & (table["status"] == "ok")]

    def by_setting(self) -> dict[str, "SweepResults"]:
        """Separates what must not share a curve: m and the varied settings, but for the x-axis.

        Returns:
            The results of each combination, by a name such as `width=100`. If there is nothing to
            separate, these results under the name "".
        """
        parts, labels = {}, self.config.runs()[0]._fields
        for setting, config in self.config.by_setting().items():
            kept = config.runs()[0]._fields
            fixed = {name: getattr(config, name) for name in labels if name not in kept}
            runs = ((dict(zip(labels, run, strict=True)), x) for run, x in self.curves.items())
            curves = {
                tuple(run[name] for name in kept): history
                for run, history in runs
                if run["m"] in config.sizes and fixed.items() <= run.items()
            }
            table = _rows_with(self.table[self.table["m"].isin(config.sizes)], fixed)
            parts[setting] = self._replace(config=config, table=table, curves=curves)
        return parts


def varied_values(table: pd.DataFrame) -> dict[str, list[Any]]:
    """The values of each setting that has a column, which it has if it was varied."""
    # A user's measure may have the name of a setting that is not varied.
    columns = set(table.columns) - set(Layout.of(table).measures)
    names = sorted(assumed_settings(SweepConfig).keys() & columns)
    return {name: table[name].dropna().unique().tolist() for name in names}


def table_of(rows: Iterable[dict[str, Any]], layout: Layout) -> pd.DataFrame:
    """The table of these rows."""
    table = pd.DataFrame(map(completed, rows)).assign(**layout.cells())
    leading = [*AXES, *varied_values(table), *PROGRESS, *MEASURED]
    asked = [name for name in layout.measures if name not in leading]
    norms = sorted(set(table.columns) - {*leading, *asked, *Layout._fields, "note"})
    table = table.reindex(columns=[*leading, *norms, *asked, *layout.cells(), "note"])
    return table.astype(dict.fromkeys([*MEASURED, *norms, *asked], float))


def completed(row: dict[str, Any]) -> dict[str, Any]:
    """A stored row with both names of its distance, of which a file may hold either."""
    distance = row.get("kernel_distance", row.get("distance_from_init"))
    return row | {"kernel_distance": distance, "distance_from_init": distance}


def _rows_with(table: pd.DataFrame, values: Mapping[str, Any]) -> pd.DataFrame:
    return table[(table[list(values)] == list(values.values())).all(axis=1)]
