"""The data, the grid and the settings of a study."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

from uc_jax import _checks
from uc_jax._options import (
    MAX_SEED,
    ROOT_SEED_HELP,
    axis,
    names_option,
    option,
    text_option,
    whole_axis,
)
from uc_jax.data import spheres
from uc_jax.data.options import (
    DATA_HELP,
    TEST_DATA_HELP,
    TEST_FRACTION_HELP,
    DataOptions,
    listed_names,
)
from uc_jax.experiments.certify.config import SPHERES
from uc_jax.experiments.sweep.config import MAX_RUNS
from uc_jax.networks.mlp import MAX_DEPTH, MAX_WIDTH
from uc_jax.runs.grid import combinations
from uc_jax.training.stopping import MAX_EPOCHS

OPTIMIZERS = ("sgd", "momentum", "adam", "rmsprop")
# Each hyperparameter's column, and the field that lists its values.
AXES = {
    "width": "widths",
    "depth": "depths",
    "learning_rate": "learning_rates",
    "batch_size": "batch_sizes",
    "weight_decay": "weight_decays",
    "dropout": "dropouts",
    "optimizer": "optimizers",
    "size": "sizes",
    "label_noise": "label_noises",
}
# The fields that only a grid uses.
TRAINING = [
    *AXES.values(),
    "seeds",
    "adaptive_factor",
    "cross_entropy",
    "max_epochs",
    "test_fraction",
    "test_size",
]
USUAL_SIZE, MAX_ARCHITECTURES = 2000, 1000


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyConfig(DataOptions):
    """Every combination of the listed values is trained, unless `checkpoints` names networks."""

    # A folder is tied to the file's contents, so the file may move.
    data: str = text_option(f"{DATA_HELP} Or {SPHERES}.", SPHERES, grid=True)
    test_data: str = text_option(TEST_DATA_HELP, grid=True)
    test_fraction: float = option(0.2, TEST_FRACTION_HELP)
    test_size: int = option(10_000, "At most this many test points are used.")
    input_dim: int = option(10, "The spheres' dimension.")
    widths: tuple[int, ...] = option((64, 256), "Units or channels in a hidden layer.", grid=True)
    depths: tuple[int, ...] = option((2, 3), "Layers with weights: 2 is one hidden.", grid=True)
    learning_rates: tuple[float, ...] = option((0.01, 0.03), "The step sizes.", grid=True)
    batch_sizes: tuple[int, ...] = option((32,), "Examples in a step.", grid=True)
    weight_decays: tuple[float, ...] = option(
        (0.0,), "Multiples of the weights that are added to their gradient.", grid=True
    )
    dropouts: tuple[float, ...] = option((0.0,), "Chances to drop a hidden unit.", grid=True)
    optimizers: tuple[str, ...] = option(
        ("momentum",), "sgd, momentum (of 0.9), adam or rmsprop.", grid=True
    )
    sizes: tuple[int, ...] = option(
        (0,), f"Training points. 0 takes all, but at most {USUAL_SIZE}.", grid=True
    )
    label_noises: tuple[float, ...] = option(
        (0.0,), "Chances that a label, test labels too, becomes another.", grid=True
    )
    seeds: int = option(4, "How many seeds to run, from 0. Sign errors need four.", grid=True)
    adaptive_factor: float = option(1.0, "adam and rmsprop take this multiple of the step size.")
    cross_entropy: float = option(0.01, "Training stops at this mean loss on the training points.")
    max_epochs: int = option(
        1000,
        "A run that has not stopped by then is marked epoch_limit, until this is raised.",
        grid=True,
    )
    checkpoints: str = text_option(
        "In place of the grid, a table of trained networks: a column params of weights files, and "
        "one for each hyperparameter. It may have seed, init_params, model and data too.",
        grid=True,
    )
    hyperparameters: tuple[str, ...] = names_option(
        "The columns of that table, or of --table, that are hyperparameters.", grid=True
    )
    root_seed: int = option(0, ROOT_SEED_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.assign(
            self,
            data=os.fspath(self.data) or SPHERES,
            test_data=os.fspath(self.test_data),
            hyperparameters=listed_names(self.hyperparameters),
            checkpoints=os.fspath(self.checkpoints),
            test_fraction=_checks.real("test_fraction", self.test_fraction, 0, 1),
            test_size=_checks.whole("test_size", self.test_size, 1, spheres.MAX_ENTRIES),
            input_dim=_checks.whole("input_dim", self.input_dim, 1, spheres.MAX_INPUT_DIM),
            widths=whole_axis("widths", self.widths, 1, MAX_WIDTH),
            depths=whole_axis("depths", self.depths, 1, MAX_DEPTH),
            learning_rates=_real_axis("learning_rates", self.learning_rates, math.inf, zero=False),
            batch_sizes=whole_axis("batch_sizes", self.batch_sizes, 1, 2**16),
            weight_decays=_real_axis("weight_decays", self.weight_decays, math.inf),
            dropouts=_real_axis("dropouts", self.dropouts, 1),
            optimizers=axis(
                "optimizers", self.optimizers, lambda name, x: _checks.one_of(name, x, OPTIMIZERS)
            ),
            sizes=whole_axis("sizes", self.sizes, 0, spheres.MAX_ENTRIES),
            label_noises=_real_axis("label_noises", self.label_noises, 1),
            seeds=_checks.whole("seeds", self.seeds, 1, MAX_RUNS),
            adaptive_factor=_checks.real("adaptive_factor", self.adaptive_factor, 0),
            cross_entropy=_checks.real("cross_entropy", self.cross_entropy, 0),
            max_epochs=_checks.whole("max_epochs", self.max_epochs, 1, MAX_EPOCHS),
            root_seed=_checks.whole("root_seed", self.root_seed, 0, MAX_SEED),
        )
        count = self.seeds * math.prod(len(getattr(self, field)) for field in AXES.values())
        _checks.at_most("the number of runs", count, MAX_RUNS)
        shapes = len(self.widths) * len(self.depths) * len(self.dropouts)
        _checks.at_most("widths × depths × dropouts", shapes, MAX_ARCHITECTURES)
        if self.checkpoints:
            self._refuse(TRAINING, "with checkpoints, which are trained already")
        else:
            self._refuse(["hyperparameters"], "for a grid, whose axes are its hyperparameters")
        if self.data == SPHERES and not self.checkpoints:
            self.require_a_file()
            self._refuse(["test_data", "test_fraction"], "for the spheres")
        else:
            self._refuse(["input_dim"], "for a data file")

    def runs(self) -> list[Any]:
        """Returns a named tuple for each run of the grid, in the table's order."""
        axes = {name: getattr(self, field) for name, field in AXES.items()}
        return combinations(axes | {"seed": range(self.seeds)})

    def _refuse(self, names: list[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(StudyConfig, name):
                raise _checks.InputError(f"{name} has no meaning {reason}")


def _real_axis(
    name: str, values: Iterable[float], high: float, *, zero: bool = True
) -> tuple[float, ...]:
    return tuple(
        sorted(axis(name, values, lambda x, y: _checks.real(x, y, 0, high, allow_low=zero)))
    )
