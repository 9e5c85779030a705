"""The grid and settings of the network experiment."""

import dataclasses
import functools
import math
import os
from collections.abc import Collection, Mapping
from typing import Any

import optax

from uc_jax import _checks
from uc_jax._options import (
    DELTA_HELP,
    MAX_SEED,
    ROOT_SEED_HELP,
    axis,
    names_option,
    option,
    run_settings,
    text_option,
    whole_axis,
)
from uc_jax.data import spheres
from uc_jax.data.options import DATA_HELP, TEST_DATA_HELP, TEST_FRACTION_HELP, DataOptions
from uc_jax.data.repeats import NATURAL_REPEATS_HELP
from uc_jax.networks import MLP, sigmoid_loss, softmax_loss, squared_loss
from uc_jax.networks.mlp import MAX_DEPTH, MAX_WIDTH
from uc_jax.runs.grid import combinations, name_of
from uc_jax.runs.models import MAX_WEIGHTS
from uc_jax.training import EpochStopping, LossStopping, MarginStopping, ValidationStopping
from uc_jax.training.steps import TrainingLoss
from uc_jax.training.stopping import MAX_EPOCHS, StoppingRule

# What the column `stopping` calls a rule of the user's.
OWN_RULE = "own"
RULES = ("validation", "margin", "loss", "epochs", OWN_RULE)
LOSSES = {"sigmoid": sigmoid_loss, "softmax": softmax_loss, "squared": squared_loss}
OPTIMIZERS = ("sgd", "adam", "lbfgs", "polyak")
STOPPING_HELP = (
    "The stopping rules: validation, margin, loss (at --target_loss), or epochs (at --max_epochs)."
)
OPTIMIZER_HELP = (
    "sgd, adam, lbfgs (which searches for its step size), or polyak (whose step size is at most "
    "--learning_rate). Only sgd without momentum or decay takes the fast, blocked form."
)
MAX_RUNS = 100_000
MAX_BATCH_SIZE = 2048
# The axes of every sweep.
AXES = ("input_dim", "stopping", "m", "seed")
# These decide which of a file's points are used, and so are the same for all runs.
_NEVER_VARIED = {"classes", "root_seed", "test_fraction", "test_size"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepConfig(DataOptions):
    """Figure 4: a ReLU network on two spheres. The defaults are the paper's experiment.

    Where the paper is silent they are Nagarajan and Kolter's (2019), and the input dimension, which
    decides the result, is swept. With `data`, the points and their dimension are a file's.
    """

    input_dims: tuple[int, ...] = option((2, 10, 32, 100), "The input dimensions.", grid=True)
    sizes: tuple[int, ...] = option(
        (256, 512, 1024, 2048, 4096, 8192, 16_384),
        "The sample sizes m, validation points included.",
        grid=True,
    )
    stopping: tuple[str, ...] = option(RULES[:2], STOPPING_HELP, grid=True)
    seeds: int = option(8, "How many seeds to run, counted from 0.", grid=True)
    vary: tuple[Any, ...] | Mapping[str, Any] = names_option(
        "More axes, of any setting of the network or its training, as in "
        "--vary=width=100,1000,learning_rate=0.1,0.2. In Python, a dict of values by name.",
        grid=True,
    )
    x_axis: str = option(
        "",
        "What the curves run along: m, input_dim, or a setting in --vary. By default m, but with "
        "one size, the varied setting that has the most values.",
        grid=True,
    )
    # A folder is tied to the file's contents, so the file may move.
    data: str = text_option(f"Points to use in place of the spheres. {DATA_HELP}", grid=True)
    test_data: str = text_option(TEST_DATA_HELP, grid=True)
    test_fraction: float = option(0.2, f"{TEST_FRACTION_HELP} At most --test_size are taken.")
    natural_repeats: bool = option(False, NATURAL_REPEATS_HELP, grid=True)
    label_noise: float = option(0.0, "The chance that a label, test labels too, becomes another.")
    width: int = option(1000, "Units in each hidden layer.")
    depth: int = option(2, "Dense layers: 2 is one hidden layer, and 1 is a linear model.")
    optimizer: str = option("sgd", OPTIMIZER_HELP)
    learning_rate: float = option(0.2, "The step size.")
    batch_size: int = option(
        1,
        "Examples in a step. 0 takes all the training points, as L-BFGS does in place of 1. "
        "Only 1 takes the fast, blocked form.",
    )
    loss: str = option(
        "sigmoid",
        "The training loss: the cross-entropies sigmoid (averaged over the logits) and softmax, "
        "or squared.",
    )
    momentum: float = option(0.0, "SGD's momentum.")
    weight_decay: float = option(0.0, "Adds this multiple of the weights to their gradient.")
    inner_radius: float = option(spheres.RADII[0], "The radius of class 0.")
    outer_radius: float = option(spheres.RADII[1], "The radius of class 1.")
    test_size: int = option(8192, "Test points.")
    validation_fraction: float = option(0.2, "The share of m that validation stopping holds out.")
    patience: int = option(5, "Epochs without a lower validation error before stopping.")
    margin: float = option(4.0, "The margin of margin stopping, and of the terms named _fixed.")
    margin_tolerance: float = option(0.01, "The share of points that may stay below the margin.")
    target_loss: float = option(0.01, "The mean training loss at which loss stopping ends.")
    max_epochs: int = option(
        10_000, "Where epochs stopping ends. A run of another rule is marked epoch_limit there."
    )
    delta: float = option(0.05, DELTA_HELP)
    root_seed: int = option(0, ROOT_SEED_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        rules = axis(
            "stopping", self.stopping, lambda name, rule: _checks.one_of(name, rule, RULES)
        )
        _checks.assign(
            self,
            input_dims=whole_axis("input_dims", self.input_dims, 1, spheres.MAX_INPUT_DIM),
            sizes=whole_axis("sizes", self.sizes, 1, spheres.MAX_ENTRIES),
            stopping=tuple(rule for rule in RULES if rule in rules),
            seeds=_checks.whole("seeds", self.seeds, 1, MAX_RUNS),
            width=_checks.whole("width", self.width, 1, MAX_WIDTH),
            depth=_checks.whole("depth", self.depth, 1, MAX_DEPTH),
            optimizer=_checks.one_of("optimizer", self.optimizer, OPTIMIZERS),
            learning_rate=_checks.real("learning_rate", self.learning_rate, 0),
            data=os.fspath(self.data),
            test_data=os.fspath(self.test_data),
            test_fraction=_checks.real("test_fraction", self.test_fraction, 0, 1),
            label_noise=_checks.real("label_noise", self.label_noise, 0, 1, allow_low=True),
            batch_size=_checks.whole("batch_size", self.batch_size, 0, MAX_BATCH_SIZE),
            loss=_checks.one_of("loss", self.loss, LOSSES),
            momentum=_checks.real("momentum", self.momentum, 0, 1, allow_low=True),
            weight_decay=_checks.real("weight_decay", self.weight_decay, 0, allow_low=True),
            inner_radius=_checks.real("inner_radius", self.inner_radius, 1e-6, 1e6),
            outer_radius=_checks.real("outer_radius", self.outer_radius, self.inner_radius, 1e6),
            test_size=_checks.whole("test_size", self.test_size, 1, spheres.MAX_ENTRIES),
            validation_fraction=_checks.real("validation_fraction", self.validation_fraction, 0, 1),
            patience=_checks.whole("patience", self.patience, 1, MAX_EPOCHS),
            margin=_checks.real("margin", self.margin, 1e-12, 1e12),
            margin_tolerance=_checks.real(
                "margin_tolerance", self.margin_tolerance, 0, 1, allow_low=True
            ),
            target_loss=_checks.real("target_loss", self.target_loss, 0),
            max_epochs=_checks.whole("max_epochs", self.max_epochs, 1, MAX_EPOCHS),
            delta=_checks.real("delta", self.delta, 1e-100, 1),
            root_seed=_checks.whole("root_seed", self.root_seed, 0, MAX_SEED),
        )
        if self.momentum and self.optimizer != "sgd":
            raise _checks.InputError("momentum applies to the sgd optimizer only")
        if self.weight_decay and self.optimizer not in ("sgd", "adam"):
            raise _checks.InputError("weight_decay applies to the sgd and adam optimizers only")
        if not self.data:
            # The other options of a file also apply to a function that samples.
            for name in "test_data", "test_fraction", "categorical", "drop_columns":
                if getattr(self, name) != getattr(SweepConfig, name):
                    raise _checks.InputError(f"{name} needs data")
        if "validation" in self.stopping:
            ValidationStopping(fraction=self.validation_fraction).held_out(self.sizes[0])
        varied = self._checked_axes()
        if self.x_axis:
            _checks.one_of("x_axis", self.x_axis, ["m", "input_dim", *varied])
        count = len(self.input_dims) * len(self.stopping) * len(self.sizes) * self.seeds
        _checks.at_most(
            "the number of runs", count * math.prod(map(len, varied.values())), MAX_RUNS
        )
        items = (f"{name}={value}" for name, values in varied.items() for value in values)
        _checks.assign(self, vary=tuple(items))
        if varied:
            for setting in combinations(varied):
                # The config of each setting checks its values.
                self.with_values(setting._asdict())
        spheres.check_size(max(self.sizes[-1], self.test_size), self.input_dims[-1])
        weights = self.width * (self.input_dims[-1] + (self.depth - 2) * self.width + 2)
        _checks.at_most("the number of weights", weights * (self.depth > 1), MAX_WEIGHTS)

    def runs(self) -> list[Any]:
        """Lists the grid.

        Returns:
            A named tuple for each run, in the table's order: `input_dim`, `stopping`, `m`, `seed`,
            and then each setting in `vary`.
        """
        values = self.input_dims, self.stopping, self.sizes, range(self.seeds)
        return combinations(dict(zip(AXES, values, strict=True)) | self._checked_axes())

    def plotted_against(self) -> str:
        """Returns the name of the column on the x-axis: `x_axis`, or what it is by default."""
        return self.x_axis or default_x_axis(self.sizes, self._checked_axes())

    def by_setting(self) -> dict[str, "SweepConfig"]:
        """Fixes what must not share a curve: m and the settings in `vary`, but for the x-axis.

        Returns:
            The config of each combination, by a name such as `width=100`. If there is nothing to
            fix, this config under the name "".
        """
        x_axis, varied, parts = self.plotted_against(), self._checked_axes(), {}
        along = {x_axis: varied[x_axis]} if x_axis in varied else {}
        for setting in combinations(separating_axes(self.sizes, varied, x_axis)):
            values = setting._asdict()
            sizes = (values.pop("m"),) if "m" in values else self.sizes
            parts[name_of(setting._asdict())] = dataclasses.replace(
                self, vary=along, sizes=sizes, **values
            )
        return parts

    def with_values(self, varied: Mapping[str, Any]) -> "SweepConfig":
        """:meta private:"""
        return dataclasses.replace(self, vary=(), x_axis="", **varied)

    def _checked_axes(self) -> dict[str, tuple[Any, ...]]:
        allowed = sorted(run_settings(self).keys() - _NEVER_VARIED)
        axes = {}
        for name, values in sorted(_parse_axes(self.vary).items()):
            _checks.one_of("each name in vary", name, allowed)
            check = functools.partial(_checked_setting, name, getattr(SweepConfig, name))
            axes[name] = axis(name, values, check)
        return axes

    def model(self, classes: int = 2) -> MLP:
        """Builds the network.

        Args:
            classes: the number of logits.

        Returns:
            The `MLP` of this width and depth.
        """
        return MLP(width=self.width, depth=self.depth, outputs=classes)

    def loss_function(self) -> TrainingLoss:
        """Returns the loss, as a function of one example's logits and label."""
        return LOSSES[self.loss]

    def radii(self) -> tuple[float, float]:
        """Returns the radii of the inner and the outer sphere."""
        return self.inner_radius, self.outer_radius

    def rule(self, name: str) -> StoppingRule:
        """Builds a stopping rule.

        Args:
            name: `validation`, `margin`, `loss` or `epochs`.

        Returns:
            The rule, with this config's settings.
        """
        rules: dict[str, StoppingRule] = {
            "validation": ValidationStopping(
                fraction=self.validation_fraction, patience=self.patience
            ),
            "margin": MarginStopping(margin=self.margin, tolerance=self.margin_tolerance),
            "loss": LossStopping(loss=self.target_loss),
            "epochs": EpochStopping(),
        }
        return rules[_checks.one_of("stopping", name, rules)]

    def transformation(self) -> optax.GradientTransformation:
        """Returns the optax optimizer."""
        return _optimizer(self.optimizer, self.learning_rate, self.momentum, self.weight_decay)


def default_x_axis(sizes: Collection[int], varied: Mapping[str, Collection[Any]]) -> str:
    """m, unless there is one size, and some varied setting has several values."""
    longest = max(varied, key=lambda name: len(varied[name]), default="")
    return longest if len(sizes) == 1 and longest and len(varied[longest]) > 1 else "m"


def separating_axes(
    sizes: Collection[int], varied: Mapping[str, Collection[Any]], x_axis: str
) -> dict[str, Collection[Any]]:
    """The axes whose values each get their own figures. Rules and input dimensions share one."""
    axes = ({"m": sizes} if len(sizes) > 1 else {}) | dict(varied)
    return {name: values for name, values in axes.items() if name != x_axis}


def varied_in(run: Any) -> dict[str, Any]:
    """The values that one of `SweepConfig.runs()` has for the settings in `vary`."""
    return {name: value for name, value in run._asdict().items() if name not in AXES}


def run_name(run: Any) -> str:
    name = f"d{run.input_dim}_{run.stopping}_m{run.m}_seed{run.seed}"
    return f"{name}_{name_of(varied_in(run))}".rstrip("_")


def _parse_axes(given: Any) -> dict[str, Any]:
    """The values of each axis, from a dict or from items such as `width=100`, `1000`."""
    if isinstance(given, Mapping):
        return dict(given)
    axes: dict[str, list[str]] = {}
    name = ""
    for item in given.split(",") if isinstance(given, str) and given else given:
        named, _, value = str(item).lower().rpartition("=")
        if not (name := named.strip() or name):
            raise _checks.InputError(f"vary must start with a name, as in width=100,1000: {item!r}")
        axes.setdefault(name, []).append(value.strip())
    return axes


def _checked_setting(name: str, default: Any, what: str, value: Any) -> Any:
    """The value in the type of the setting's default. The config of each run checks its range."""
    if isinstance(default, str):
        return str(value)
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise _checks.InputError(f"{what} must be a number, not {value!r}") from None
    return _checks.whole(name, number, 0, MAX_SEED) if isinstance(default, int) else number


# Compiled programs are looked up by the optimizer's identity, so equal settings must share one.
@functools.cache
def _optimizer(
    name: str, rate: float, momentum: float, weight_decay: float
) -> optax.GradientTransformation:
    if name == "lbfgs":
        return optax.lbfgs()
    if name == "polyak":
        return optax.polyak_sgd(rate)
    base = optax.adam(rate) if name == "adam" else optax.sgd(rate, momentum or None)
    return optax.chain(optax.add_decayed_weights(weight_decay), base) if weight_decay else base
