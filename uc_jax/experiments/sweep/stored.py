"""The inputs of a run of the network experiment, and reading a stored one."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from flax import traverse_util

from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax._options import assumed_settings, require_known
from uc_jax.bounds.certificates import CERTIFICATES
from uc_jax.data import Dataset
from uc_jax.experiments.sweep.config import AXES, Run, SweepConfig
from uc_jax.experiments.sweep.measurements import measure_network
from uc_jax.experiments.sweep.sources import Source, open_source
from uc_jax.networks import MLP
from uc_jax.networks.mlp import Params, from_layers, to_layers
from uc_jax.runs.folder import PathLike, Record, Store, read_run_file
from uc_jax.training import TrainResult

# The one seed that records its test error during training.
CURVE_SEED = 0
_GUARDED, _DEPENDENT = "guarded", "dependent"
_SHARED_DIM = 128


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


def completed(row: dict[str, Any]) -> dict[str, Any]:
    """A stored row, with the columns that were added since it was written."""
    return row | {"kernel_distance": row["distance_from_init"]}


def guard_mark(source: Source) -> dict[str, np.ndarray]:
    """The arrays that say that a run's certificates allow for repeats, or are withheld."""
    marks = {_GUARDED: source.guarded, _DEPENDENT: source.dependent}
    return {name: np.array(True) for name, applies in marks.items() if applies}


def with_current_guard(source: Source, run: Run, store: Store, record: Record) -> Record:
    """A stored run, measured and saved again if the guards found otherwise when it ran."""
    marks = record.arrays.keys() & {_GUARDED, _DEPENDENT}
    if marks == guard_mark(source).keys():
        return record
    stored = load_run(store.path(run.name))
    fields = {name: stored.row[name] for name in ("status", "n_train", "epochs", "best_epoch")}
    result = TrainResult(stored.params, history=stored.history, **fields)
    row = run._asdict() | measure_network(source, result, stored.init_params, *source.draw(run))
    arrays = {name: array for name, array in record.arrays.items() if name not in marks}
    record = Record(row, arrays | guard_mark(source))
    store.save(run.name, record, stored.environment)
    return record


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
    run = Run.of(*(stored.row[field] for field in AXES))
    settings |= reading | {"classes": reading.get("classes") or order}
    settings |= {"input_dims": (run.input_dim,), "sizes": (run.m,), "stopping": (run.stopping,)}
    settings |= {"data": data, "test_data": test_data}
    source = open_source(SweepConfig(**settings), digest)
    if source.order != order:
        raise InputError("this run had another order of classes: leave out --classes")
    sample, test = source.draw(run)
    withheld = {bound.name: source.dependent for bound in CERTIFICATES if source.dependent}
    if data and not withheld:
        withheld["holdout_certificate"] = "the test points set the scale of the run's inputs"
    return sample.split(stored.row["n_train"])[0], test, withheld


def draw_inputs(source: Source, run: Run) -> tuple[Params, Dataset, Dataset]:
    """The initial weights, which serve every m of a seed, the sample and the test set."""
    model, dim = source.config.model(source.classes), run.input_dim
    padded = padded_dim(dim)
    (kernel, bias), *rest = to_layers(_initialise(source.key(run, "weights"), model, padded))
    # A kernel's draws are the first of a taller one's, and Glorot's limit has its height in it.
    scale = np.float32(math.sqrt((padded + model.width) / (dim + model.width)))
    initial = from_layers([(np.asarray(kernel)[:dim] * scale, bias), *rest])
    return jax.device_get(initial), *source.draw(run)


def padded_dim(input_dim: int) -> int:
    """Runs whose dimensions are padded to the same one share their compiled programs."""
    return max(input_dim, _SHARED_DIM)


@jit("model", "input_dim")
def _initialise(key: jax.Array, model: MLP, input_dim: int) -> Params:
    return model.init(key, jnp.zeros(input_dim, jnp.float32))
