"""Reads a stored run of the network experiment."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from flax import traverse_util

from uc_jax._checks import InputError
from uc_jax._options import assumed_settings, require_known
from uc_jax._tracing import host_only
from uc_jax.data import Dataset
from uc_jax.data.formats.arrays import existing
from uc_jax.experiments.sweep.asked import columns_of, from_latest_code, with_columns
from uc_jax.experiments.sweep.config import AXES, OWN_RULE, RULES, SweepConfig, default_x_axis
from uc_jax.experiments.sweep.measurements import MEASURED
from uc_jax.experiments.sweep.parts import Parts
from uc_jax.experiments.sweep.sources import SweepSource, open_source, points_digest
from uc_jax.experiments.sweep.table import Layout, completed, table_of, varied_values
from uc_jax.networks.mlp import Params
from uc_jax.runs.digests import digest
from uc_jax.runs.folder import PathLike, Record, read_run_file
from uc_jax.runs.samplers import SampleFn, Sampler
from uc_jax.runs.user_code import import_named, names_code
from uc_jax.runs.weights import OWN_MODEL, run_weights

# The one seed that records its test error during training.
CURVE_SEED = 0


class StoredRun(NamedTuple):
    """A run of the sweep, read back from its file.

    Attributes:
        row: its row of `sweep.csv`, with None for an empty cell.
        params: the variables that its rule kept, as NumPy arrays, for its model's `apply`. That
            is a `networks.MLP`, unless it was yours.
        init_params: the initial weights.
        history: a row an epoch, with the fields of `training.History`. Seed 0 also has
            `test_error` and `covering_fixed`, at some epochs.
        settings: the fields of `SweepConfig` that it ran with. `own_parts` names any parts that
            were yours, and `digests` has their hashes.
        environment: the versions and device that it ran on.
    """

    row: dict[str, Any]
    params: Params
    init_params: Params
    history: pd.DataFrame
    settings: dict[str, Any]
    environment: dict[str, str]

    @property
    def is_on_a_file(self) -> bool:
        """Whether its points came from a data file, and not from the spheres."""
        return bool(self.settings["data_digest"])

    @property
    def needs_source(self) -> bool:
        """Whether `points` must be given a file or a function."""
        return self.is_on_a_file or "sample" in self.settings.get("own_parts", ())

    @host_only()
    def points(
        self, source: PathLike | SampleFn | None = None, test_data: PathLike = "", **reading: Any
    ) -> Dataset:
        """Draws the points that the run trained on again, less any validation points.

        They are exactly as its network saw them: in order, with label noise, flattened for an
        `MLP`, and scaled if they are a file's.

        Args:
            source: the sweep's data file, or its function `sample`. The spheres need none.
            test_data: its file of test points, if it had one.
            **reading: the options that the files were read with, such as `label_column`.

        Returns:
            The inputs, and their labels as class indices.

        Raises:
            InputError: if the file or the function is not the sweep's.
        """
        return redrawn(self, source, test_data, reading)[1]

    @host_only()
    def test_points(
        self, source: PathLike | SampleFn | None = None, test_data: PathLike = "", **reading: Any
    ) -> Dataset:
        """Draws the run's test points again.

        Args:
            source: as for `points`.
            test_data: as for `points`.
            **reading: as for `points`.

        Returns:
            The inputs, and their labels as class indices.
        """
        return redrawn(self, source, test_data, reading)[2]


def load_run(path: PathLike) -> StoredRun:
    """Reads one stored run of a sweep. It needs no device.

    Args:
        path: a file in `runs/sweep/` of a results folder.

    Returns:
        Its row, its trained and initial weights, its history and its settings.
    """
    header, record = read_run_file(path)
    if "stopping" not in record.row:
        raise InputError(f"{path} is not a run of the sweep: it holds no weights")
    settings = assumed_settings(SweepConfig) | header["settings"]
    # A setting that was varied has a column of its own.
    settings |= {name: record.row[name] for name in settings.keys() & record.row.keys()}
    if digests := header.get("digests"):
        points = {"points": str(record.arrays["points"])} if "points" in record.arrays else {}
        is_flat = not any(name.startswith(f"{OWN_MODEL}/") for name in record.arrays)
        settings |= {"own_parts": _own_parts(header), "digests": digests | points, "flat": is_flat}
    row, weights = completed(with_columns(record.row)), run_weights(record.arrays)
    return StoredRun(row, *weights, history_of(record), settings, header["environment"])


def load_sweep_table(folder: PathLike) -> pd.DataFrame:
    """Reads every run of a results folder, whichever commands made them.

    Args:
        folder: the results folder.

    Returns:
        A frame with the columns of `sweep.csv`, and one for each measure that was ever asked for.
        A measure of yours that was edited has values only where it was computed since.
    """
    paths = existing(Path(folder) / "runs" / "sweep").glob("*.npz")
    headers = [read_run_file(path)[0] for path in paths]
    rows = from_latest_code([header["row"] for header in headers])
    rows.sort(key=_place)
    last = Layout()
    with contextlib.suppress(OSError, ValueError):
        last = Layout.of(pd.read_csv(Path(folder) / "sweep.csv", nrows=1))
    stored = columns_of(rows, dict.fromkeys(name for row in rows for name in row["measures"]))
    measures = dict.fromkeys([*(x for x in last.measures if x in stored or x in MEASURED), *stored])
    used = {part for header in headers for part in _own_parts(header)}
    own = tuple(field.name for field in dataclasses.fields(Parts) if field.name in used)
    layout, rows = Layout("m", tuple(measures), own), [*map(with_columns, rows)]
    table = table_of(rows, layout)
    # The latest command's x-axis stands, if there is anything along it.
    if last.x_axis in table and table[last.x_axis].nunique() > 1:
        return table_of(rows, layout._replace(x_axis=last.x_axis))
    x_axis = default_x_axis(set(table["m"]), varied_values(table))
    return table_of(rows, layout._replace(x_axis=x_axis))


def _place(row: dict[str, Any]) -> tuple[Any, ...]:
    varied = sorted((name, row[name]) for name in assumed_settings(SweepConfig) if name in row)
    return row["input_dim"], RULES.index(row["stopping"]), row["m"], row["seed"], varied


def _own_parts(header: dict[str, Any]) -> list[str]:
    return [
        *header["settings"].get("own_parts", ()),
        *["rule"] * (header["row"]["stopping"] == OWN_RULE),
    ]


def history_of(record: Record) -> pd.DataFrame:
    history = pd.DataFrame(traverse_util.unflatten_dict(record.arrays, sep="/")["history"])
    history.insert(0, "epoch", history.index + 1)
    return history


def redrawn(
    stored: StoredRun, given: Any, test_data: PathLike, reading: dict[str, Any]
) -> tuple[SweepSource, Dataset, Dataset]:
    """A run's source, training points and test points, from the file or function `given`."""
    if isinstance(given, str) and names_code(given):
        given = import_named(given)
    sample, data = (given, "") if callable(given) else (None, os.fspath(given or ""))
    if bool(data) != stored.is_on_a_file or bool(data or sample is not None) != stored.needs_source:
        if stored.is_on_a_file:
            raise InputError(
                "this run's points came from a file: name it with --data, or as source"
            )
        if stored.needs_source:
            raise InputError(
                "this run's points came from your function: name it with --data, or as source"
            )
        raise InputError("this run's points came from the spheres: leave out --data, or source")
    settings = dict(stored.settings)
    file_digest, order = settings.pop("data_digest"), tuple(settings["classes"])
    _, digests, is_flat = map(settings.pop, ("own_parts", "digests", "flat"), ((), {}, True))
    require_known(SweepConfig, settings, "this run")
    input_dim, stopping, m, seed = (stored.row[field] for field in AXES)
    settings |= reading | {"classes": reading.get("classes") or order}
    settings |= {"input_dims": (input_dim,), "sizes": (m,), "stopping": (stopping,)}
    settings |= {"data": data, "test_data": test_data}
    source = open_source(SweepConfig(**settings), sample, file_digest).at(input_dim)
    source = source.flattened() if is_flat else source
    if source.order != order:
        raise InputError("this run had another order of classes: leave out --classes")
    points, test = (draw.on_host() for draw in source.draws(input_dim, m, seed))
    if isinstance(law := source.law, Sampler):
        # Another release of JAX may trace the same function otherwise, and another device round.
        is_same = digest(*map(points_digest, (points, test))) == digests["points"]
        if not (is_same or law.program_digest(m, len(test.y)) == digests["sample"]):
            raise InputError("this function does not give the run's points: give the sweep's own")
    return source, points.split(stored.row["n_train"])[0], test
