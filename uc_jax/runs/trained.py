"""Loads a user's trained network from its architecture (`--model` or `--mlp`) and weights files."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import InputError, _checks, networks, pretrained
from uc_jax._options import option, text_option
from uc_jax.data.formats.arrays import existing, reading
from uc_jax.data.points import as_points
from uc_jax.data.several import for_rows
from uc_jax.networks.frameworks import as_function, by_name, holds_weights
from uc_jax.networks.function import MODEL_FOR, ApplyFn, is_float
from uc_jax.networks.importing import is_torch_module, load_state
from uc_jax.networks.importing.onnx_weights import in_places_of
from uc_jax.networks.importing.source import after
from uc_jax.networks.importing.torch_files import is_torch_file
from uc_jax.networks.mlp import Params
from uc_jax.networks.plain import ACTIVATIONS
from uc_jax.runs.checkpoints import without_extras
from uc_jax.runs.folder import read_run_file
from uc_jax.runs.user_code import import_model, is_linen
from uc_jax.runs.weights import (
    is_mlp_run,
    is_run_file,
    load_variables,
    load_weights,
    open_weights,
    run_weights,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkFlags:
    """Where a trained network's architecture and weights are, and how it takes its inputs."""

    params: str = text_option(
        "The trained weights: PyTorch's .pt, .pth, .bin or .ckpt, safetensors, msgpack, Orbax, "
        "npz, .eqx, or a run file of the sweep. Not needed for an ONNX file, a Hugging Face model, "
        "or a module that holds its weights. For bounds, also a series of checkpoints: a pattern "
        "such as 'run/*.pt', a list, or a folder of steps."
    )
    init_params: str = text_option(
        "The weights at initialisation. Without them, distances are measured from zero."
    )
    subtree: str = text_option(
        "Where the weights are within those files, such as state/params or ema."
    )
    model: str = text_option(
        "The network: file.onnx, file.py:name or module:name. The name is of a function from "
        "(params, x) to outputs, or of a linen, nnx, Equinox or PyTorch module, its class or its "
        "builder. Or hf:NAME, for a Hugging Face model by its name or its folder."
    )
    mlp: str = option(
        "", f"Use in place of --model for a plain MLP. Its activation: {', '.join(ACTIVATIONS)}."
    )
    mlp_layout: str = option(
        "auto",
        "The axes of the MLP's matrices: in_out or out_in. auto takes in_out for arrays named "
        "kernel, out_in for those named weight, and otherwise goes by the shapes.",
    )
    input_shape: tuple[int, ...] = option(
        (0,), "The shape to give each input, such as 28,28,1. 0 keeps the file's."
    )
    input_scale: float = option(
        1.0, "A factor to multiply the inputs by. IDX images are read into [0, 1] already."
    )

    def reshaped(self, x: Any) -> Any:
        """Reshapes a batch to `input_shape`. A dict of inputs cannot be reshaped or scaled."""
        shape = [_checks.whole("input_shape", size, 0, 2**31) for size in self.input_shape]
        _checks.real("input_scale", self.input_scale, 0)
        if isinstance(x, dict) and (shape != [0] or self.input_scale != 1):
            raise InputError("--input_shape and --input_scale are for one array of inputs")
        if shape == [0] or x is None:
            return x
        if math.prod(shape) != math.prod(x.shape[1:]):
            raise InputError(f"a point of shape {x.shape[1:]} cannot have shape {tuple(shape)}")
        return x.reshape(len(x), *shape)

    def prepared(self, x: Any) -> Any:
        """Reshapes a batch to `input_shape`, and multiplies it by `input_scale`."""
        x = self.reshaped(x)
        return x if self.input_scale == 1 else x.astype("float32") * np.float32(self.input_scale)

    @property
    def is_run(self) -> bool:
        """Whether `params` is a run file of the sweep."""
        return bool(self.params) and is_run_file(self.params)

    def check(self) -> None:
        """Refuses a missing weights file, and flags that name no architecture or two."""
        is_run = self.is_run and is_mlp_run(self.params)
        if self.model and self.mlp:
            raise InputError("give --model or --mlp, not both")
        if self.params.lower().endswith(".onnx") and not self.model:
            raise InputError(f"{self.params} is a whole model: give it as --model")
        if not (self.model or self.mlp or is_run):
            raise InputError(
                "a weights file does not state its architecture: "
                "give --model=module:function, or --mlp=relu for a plain MLP"
            )
        if self.init_params and is_run_file(self.init_params):
            raise InputError("a run file holds its own initial weights: leave out --init_params")


class LoadedNetwork(NamedTuple):
    """A loaded network, with its description for reports and its number of outputs."""

    apply_fn: Any
    params: Params
    init_params: Params | None
    description: str
    outputs: int


def load_network(
    given: NetworkFlags,
    example: Any,
    statistics: Sequence[str] | None = None,
    model: Any = None,
    targets: str = "classes",
) -> LoadedNetwork:
    """Loads the network that the flags name, and checks that it can be traced.

    Args:
        given: the architecture and the weights files.
        example: two inputs, already reshaped and scaled. With None the network is not run: a
            module stays a module, as `bounds.report` takes it, and `outputs` is 0.
        statistics: the names of the arrays that are running statistics, as in `bounds.report`.
        model: the architecture, if `given.model` is empty.
        targets: what its outputs are scored against, as in `losses.Loss`.
    """
    given.check()
    if pretrained.is_hub_name(description := given.model):
        hub = pretrained.load(given.model, "causal_lm" if targets == "tokens" else None)
        hub.require_head()
        if example is None:
            trees = _with_own_weights(hub.module, given, None)[1:]
            return LoadedNetwork(hub, *trees, description, 0)
        model = hub.module
    elif given.model:
        model = import_model(given.model)
    if isinstance(model, Path) or holds_weights(model):
        apply_fn, params, initial = _with_own_weights(model, given, example)
    else:
        params, initial = _trees(model, given)
        if model is None:
            apply_fn, description = networks.plain_mlp(
                params, given.mlp or "relu", given.mlp_layout
            )
        else:
            function = model if is_linen(model) else getattr(model, "apply", model)
            apply_fn = as_function(function, params, initial, example)[0]
    if example is None:
        return LoadedNetwork(apply_fn, params, initial, description, 0)
    rows = as_points(example, [0, 0]).x
    # A report or a certificate gives it a trial run, at its own batch size.
    function = for_rows(apply_fn, rows)
    checked = MODEL_FOR[targets](function, params, rows[:], statistics, trial=False)
    if is_linen(model):
        used = checked.weights.keys() - checked.unused(rows[:])
        params, initial = (_without_idle_collections(x, used) for x in (params, initial))
    return LoadedNetwork(apply_fn, params, initial, description, checked.outputs)


def weights_of(given: NetworkFlags) -> tuple[Any, Any]:
    """The trained and the initial weights, for a report with no data. No network is run."""
    source = given.params or given.model
    is_file = pretrained.is_hub_name(given.model) or given.model.lower().endswith(".onnx")
    if given.model and not is_file and holds_weights(model := import_model(given.model)):
        _, trained, initial = _with_own_weights(model, given, None)
        return model if trained is None else trained, initial
    if not (given.params or is_file):
        raise InputError("name the weights with --params")
    if given.is_run:
        return _trees(None, given)
    initial = open_weights(given.init_params, given.subtree) if given.init_params else None
    return open_weights(source, given.subtree), initial


def load_own_network(given: NetworkFlags, example: Any) -> tuple[ApplyFn, Params]:
    """Loads the network as a function that reshapes and scales raw inputs like `example`."""
    from_file = given.is_run and read_run_file(given.params)[0]["settings"].get("data_digest")
    if from_file and given.input_scale == 1:
        raise InputError(
            f"{given.params} takes inputs that its sweep scaled, and not a file's own: "
            "give it to bounds, or certify the file with no --params"
        )
    network = load_network(given, given.prepared(example))
    return after(given.prepared, network.apply_fn), network.params


def _trees(model: Any, given: NetworkFlags) -> tuple[Params, Params | None]:
    """The trained and the initial weights of a function or a linen module."""

    def load(path: str) -> Params:
        if is_linen(model):
            return load_variables(path, given.subtree)
        tree = load_weights(path, given.subtree)
        # A function of the user's own may look anywhere in the tree.
        return without_extras(tree) if model is None else tree

    if not given.params:
        raise InputError("name the weights with --params")
    if given.init_params:
        return load(given.params), load(given.init_params)
    if given.is_run and not given.subtree:
        return load(given.params), run_weights(read_run_file(given.params)[1].arrays)[1]
    return load(given.params), None


def _with_own_weights(
    model: Any, given: NetworkFlags, example: Any
) -> tuple[ApplyFn, Params, Params | None]:
    """Loads an ONNX file or a module that holds weights. `given.params` overrides those."""

    def load(path: str) -> Any:
        if path.lower().endswith(".onnx"):
            other = networks.from_onnx(existing(path), example)
            return in_places_of(imported, other) if imported else other[1]
        is_other = given.subtree or path.lower().endswith(".npz")
        if is_torch_module(model) and (not is_other or is_torch_file(existing(path))):
            return load_state(model, existing(path), given.subtree)
        if path.lower().endswith(".eqx") and (equinox := sys.modules.get("equinox")):
            with reading(file := existing(path), "this model's leaves", RuntimeError):
                return equinox.tree_deserialise_leaves(file, model)
        return without_extras(load_weights(path, given.subtree))

    if isinstance(model, Path) and given.params.lower().endswith(".onnx"):
        # An ONNX file's constants go with its weights, so it replaces the whole model.
        model, given = existing(given.params), dataclasses.replace(given, params="")
    imported = networks.from_onnx(model, example) if isinstance(model, Path) else None
    trained, initial = (load(path) if path else None for path in (given.params, given.init_params))
    if imported:
        apply_fn, own = imported
        trained, initial = (None if x is None else by_name(own, x) for x in (trained, initial))
        return apply_fn, trained or own, initial
    if example is None:
        return model, trained, initial
    # The import is then checked with the weights that are measured.
    if holds_weights(trained):
        model, trained = trained, None
    return as_function(model, trained, initial, example)


def _without_idle_collections(variables: Params, used: set[str]) -> Params:
    """Drops collections that the module never reads, such as a checkpoint's history of losses."""
    kept = {"params", *(name.partition("/")[0] for name in used)}
    return variables and {
        name: part
        for name, part in variables.items()
        if name in kept or not any(map(is_float, jax.tree.leaves(part)))
    }
