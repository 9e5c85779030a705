"""Reads a stored run of the network experiment."""

from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from flax import traverse_util

from uc_jax._checks import InputError
from uc_jax._options import assumed_settings, require_known
from uc_jax.bounds.certificates import CERTIFICATES
from uc_jax.data import Dataset
from uc_jax.data.formats.arrays import existing
from uc_jax.experiments.sweep.config import AXES, RULES, SweepConfig
from uc_jax.experiments.sweep.sources import open_source
from uc_jax.experiments.sweep.table import Layout, completed, table_of
from uc_jax.networks.mlp import Params
from uc_jax.runs.folder import PathLike, Record, read_run_file

# The one seed that records its test error during training.
CURVE_SEED = 0


class StoredRun(NamedTuple):
    """A run of the sweep, read back from its file.

    Attributes:
        row: its row of `sweep.csv`, with None for an empty cell.
        params: the weights that its rule kept, as NumPy arrays, for `networks.MLP.apply`.
        init_params: the initial weights.
        history: a row an epoch, with the fields of `training.History`. Seed 0 also has
            `test_error` and `covering_fixed`, at some epochs.
        settings: the fields of `SweepConfig` that it ran with.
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

    def points(
        self, data: PathLike = "", test_data: PathLike = "", **reading: Any
    ) -> tuple[Dataset, Dataset]:
        """Draws the run's points again, as its network saw them: flattened, scaled and with noise.

        Args:
            data: the sweep's data file, if it had one.
            test_data: its file of test points, if it had one.
            **reading: the options that they were read with, such as `label_column`.

        Returns:
            The points that it trained on, and its test points. The labels are class indices.

        Raises:
            InputError: if the files do not hold the sweep's points.
        """
        return redrawn(self, data, test_data, reading)[:2]


def load_run(path: PathLike) -> StoredRun:
    """Reads one stored run of a sweep. It needs no device.

    Args:
        path: a file in `runs/sweep/` of a results folder.

    Returns:
        Its row, its trained and initial weights, its history and its settings.
    """
    header, record = read_run_file(path)
    tree = traverse_util.unflatten_dict(record.arrays, sep="/")
    if "trained" not in tree:
        raise InputError(f"{path} is not a run of the sweep: it holds no weights")
    trained, initial = {"params": tree["trained"]}, {"params": tree["initial"]}
    settings = assumed_settings(SweepConfig) | header["settings"]
    # A setting that was varied has a column of its own.
    settings |= {name: record.row[name] for name in settings.keys() & record.row.keys()}
    return StoredRun(
        completed(record.row), trained, initial, history_of(record), settings, header["environment"]
    )


def load_sweep_table(folder: PathLike) -> pd.DataFrame:
    """Reads every run of a results folder, whichever commands made them.

    Args:
        folder: the results folder.

    Returns:
        A frame with the columns of `sweep.csv`.
    """
    paths = existing(Path(folder) / "runs" / "sweep").glob("*.npz")
    rows = [read_run_file(path)[1].row for path in paths]
    rows.sort(key=lambda x: (x["input_dim"], RULES.index(x["stopping"]), x["m"], x["seed"]))
    return table_of(rows, Layout())


def history_of(record: Record) -> pd.DataFrame:
    history = pd.DataFrame(traverse_util.unflatten_dict(record.arrays, sep="/")["history"])
    history.insert(0, "epoch", history.index + 1)
    return history


def redrawn(
    stored: StoredRun, data: PathLike, test_data: PathLike, reading: dict[str, Any]
) -> tuple[Dataset, Dataset, dict[str, str]]:
    """A run's `points`, and the reason for each certificate that they cannot give."""
    if bool(data) != stored.is_on_a_file:
        raise InputError(
            "this run's points came from the spheres: leave out --data"
            if data
            else "this run's points came from a file: name it with --data"
        )
    settings = dict(stored.settings)
    digest, order = settings.pop("data_digest"), tuple(settings["classes"])
    require_known(SweepConfig, settings, "this run")
    input_dim, stopping, m, seed = (stored.row[field] for field in AXES)
    settings |= reading | {"classes": reading.get("classes") or order}
    settings |= {"input_dims": (input_dim,), "sizes": (m,), "stopping": (stopping,)}
    settings |= {"data": data, "test_data": test_data}
    source = open_source(SweepConfig(**settings), digest)
    if source.order != order:
        raise InputError("this run had another order of classes: leave out --classes")
    sample, test = (draw.on_host() for draw in source.draws(input_dim, m, seed))
    withheld = {bound.name: source.dependent for bound in CERTIFICATES if source.dependent}
    if data and not withheld:
        withheld["holdout_certificate"] = "the test points set the scale of the run's inputs"
    return sample.split(stored.row["n_train"])[0], test, withheld
