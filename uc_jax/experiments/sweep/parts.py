"""The parts of a sweep that a user may replace, and the hashes by which a folder knows them."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import fresh_traces
from uc_jax._keys import identity_key
from uc_jax.data import Dataset
from uc_jax.data.inputs import in_memory
from uc_jax.data.labels import flat_labels
from uc_jax.experiments.sweep.config import OWN_RULE, SweepConfig, varied_in
from uc_jax.networks.mlp import Params
from uc_jax.runs import models
from uc_jax.runs.digests import digest, program_digest
from uc_jax.runs.samplers import SampleFn
from uc_jax.training import StoppingRule
from uc_jax.training.optimizers import update_on_any_loss
from uc_jax.training.steps import trained_part, widened
from uc_jax.training.stopping import held_out

BUILT_IN_MODELS = ("mlp", "linear")
# The settings that each part stands in for, unless it is a function that takes them.
_REPLACED = {
    "model": ("width", "depth"),
    "optimizer": ("optimizer", "learning_rate", "momentum", "weight_decay"),
    "sample": ("inner_radius", "outer_radius"),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """The arguments of `run_sweep` of these names. None leaves a part to the config."""

    model: Any = None
    optimizer: Any = None
    rule: StoppingRule | None = None
    sample: SampleFn | None = None
    bad_sample: Callable[[Dataset], Dataset] | None = None

    @property
    def own(self) -> tuple[str, ...]:
        """The names of those that were given."""
        return tuple(name for name, part in vars(self).items() if part is not None)

    def with_config(self, config: SweepConfig) -> tuple["Parts", SweepConfig]:
        """Checks the parts against a config, and moves into it those that are built-in names."""
        parts, changes = self, dict[str, Any]()
        if isinstance(self.model, str):
            is_linear = _checks.one_of("model", self.model, BUILT_IN_MODELS) == "linear"
            if is_linear and varied_in(config.runs()[0]).keys() & _REPLACED["model"]:
                raise InputError("a linear model has no width or depth to vary")
            parts, changes = (
                dataclasses.replace(parts, model=None),
                {"depth": 1} if is_linear else {},
            )
        if isinstance(self.optimizer, str):
            parts, changes["optimizer"] = dataclasses.replace(parts, optimizer=None), self.optimizer
        for name in parts.own:
            if not (callable(part := getattr(parts, name)) or _is_optimizer(part)):
                raise InputError(f"{name} cannot be a {type(part).__name__}: see run_sweep")
        if self.rule is None and OWN_RULE in config.stopping:
            raise InputError(f"stopping={OWN_RULE} needs a rule: give one")
        if self.rule is not None:
            held_out(self.rule, config.sizes[0])
            changes |= {} if OWN_RULE in config.stopping else {"stopping": (OWN_RULE,)}
        if self.sample is not None and config.data:
            raise InputError("give a file as data, or a function as sample, but not both")
        parts._check_replaced_settings(config)
        return parts, dataclasses.replace(config, **changes) if changes else config

    def module(self, config: SweepConfig, classes: int) -> nn.Module:
        """The network of a run with this config."""
        if self.model is None:
            return config.model(classes)
        offered = {"width": config.width, "depth": config.depth, "classes": classes}
        arguments = models.taken_by(self.model, offered)
        # A sweep has no rate of dropout, so a factory's own default stands.
        if models.taken_by(self.model, {"dropout": 0.0}):
            named = inspect.signature(self.model).parameters.get("dropout")
            arguments |= {} if named and named.default is not named.empty else {"dropout": 0.0}
        return models.built(self.model, arguments)

    def transformation(self, config: SweepConfig) -> optax.GradientTransformation:
        """The optimizer of a run with this config."""
        if self.optimizer is None or _is_optimizer(self.optimizer):
            return self.optimizer or config.transformation()
        offered = {name: getattr(config, name) for name in _REPLACED["optimizer"][1:]}
        arguments = models.taken_by(self.optimizer, offered)
        # With a momentum of 0 in place of None, `optax.sgd` would not take the blocked form.
        named = inspect.signature(self.optimizer).parameters.get("momentum")
        if named and named.default is None and not config.momentum:
            del arguments["momentum"]
        if not _is_optimizer(found := models.built(self.optimizer, arguments, "optimizer")):
            raise InputError(f"the optimizer factory gives a {type(found).__name__}, not optax's")
        return found

    def bad_points(self, points: Dataset, classes: int) -> Dataset:
        """The user's bad sample for these training points, checked."""
        assert self.bad_sample is not None
        try:
            with fresh_traces(self):
                x, y = self.bad_sample(Dataset(np.array(points.x), np.array(points.y)))
        except Exception as error:
            reason = _checks.first_line(error)
            raise InputError(f"bad_sample must map a Dataset to a Dataset: {reason}") from error
        x, y = in_memory("bad_sample's x", x), flat_labels("bad_sample's y", y)
        if x.shape != (len(y), *points.x.shape[1:]):
            shapes = f"{points.x.shape[1:]}, not x of shape {x.shape} with {len(y):,} labels"
            raise InputError(f"bad_sample must give labelled points of shape {shapes}")
        if y.dtype.kind == "U" or not np.isin(y, range(classes)).all():
            raise InputError(f"bad_sample takes and gives class indices, from 0 to {classes - 1}")
        return Dataset(x.astype(points.x.dtype), y.astype(np.int32))

    def bad_sample_digest(self, example: np.ndarray, size: int) -> str:
        """The hash of `bad_sample`'s program on so many points, or "" if it cannot be traced."""
        x = jax.ShapeDtypeStruct((size, *example.shape[1:]), example.dtype)
        y: Any = jax.ShapeDtypeStruct((size,), np.int32)
        try:
            return program_digest(self.bad_sample, Dataset(x, y))  # type: ignore[arg-type]
        except Exception:
            return ""

    def _check_replaced_settings(self, config: SweepConfig) -> None:
        varied = varied_in(config.runs()[0])
        for part in _REPLACED.keys() & self.own:
            given, offered = getattr(self, part), dict.fromkeys(_REPLACED[part])
            is_factory = part != "sample" and not _is_optimizer(given)
            taken = models.taken_by(given, offered).keys() - {"optimizer"} if is_factory else ()
            for name in sorted(offered.keys() - taken):
                if name in varied:
                    remedy = f": give a function that builds it from {name}"
                    remedy *= part != "sample" and name != "optimizer"
                    raise InputError(f"varying {name} has no effect on your {part}{remedy}")
                if getattr(config, name) != getattr(SweepConfig, name):
                    logging.getLogger(__name__).warning("%s has no effect on your %s", name, part)


def model_digest(architecture: models.Architecture, example: np.ndarray) -> str:
    """The hash of how a network starts, trains and predicts."""
    module, batch = architecture.module, np.repeat(0 * example, 2, axis=0)
    return program_digest(functools.partial(models.exercised, module), identity_key(), batch)


def optimizer_digest(optimizer: optax.GradientTransformation, shapes: Params) -> str:
    """The hash of an optimizer's first state and of its update, for weights of these shapes."""
    params = jax.eval_shape(lambda variables: widened(trained_part(variables)), shapes)
    step = functools.partial(update_on_any_loss, optimizer)
    try:
        start, state = (
            program_digest(optimizer.init, params),
            jax.eval_shape(optimizer.init, params),
        )
        return digest(start, program_digest(step, params, state, params, np.float32(0)))
    except InputError:
        raise
    except Exception as error:
        reason = _checks.first_line(error)
        raise InputError(f"the optimizer fails on this model's weights: {reason}") from error


def _is_optimizer(given: Any) -> bool:
    return hasattr(given, "init") and hasattr(given, "update") and not isinstance(given, type)
