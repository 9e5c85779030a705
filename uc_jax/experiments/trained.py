"""The trained network that `--model` or `--mlp` and its weights files stand for."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax import InputError, _checks, networks, runs
from uc_jax._options import option, text_option
from uc_jax.data.formats.arrays import existing, reading
from uc_jax.data.points import checked_points
from uc_jax.data.several import for_rows
from uc_jax.experiments.importing import import_model, is_linen
from uc_jax.experiments.sweep.stored import StoredRun, load_run
from uc_jax.networks.frameworks import as_function, by_name, holds_weights
from uc_jax.networks.function import ApplyFn, Classifier, is_float
from uc_jax.networks.importing import is_torch_module, load_state
from uc_jax.networks.importing.onnx_weights import in_places_of
from uc_jax.networks.importing.source import after
from uc_jax.networks.mlp import Params
from uc_jax.networks.plain import ACTIVATIONS
from uc_jax.runs.checkpoints import without_extras
from uc_jax.runs.weights import is_run_file, load_variables


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkFlags:
    params: str = text_option(
        "The weights: msgpack, Orbax, npz, safetensors, .eqx, or a sweep's run. An ONNX file, or a "
        "module that holds its weights, needs none."
    )
    init_params: str = text_option("The initial weights. Without them, distances are from zero.")
    subtree: str = text_option("The part of those files to take, such as params or state/params.")
    model: str = text_option(
        "file.onnx, or module:name or file.py:name of a function from (params, x) to logits, or of "
        "a module of linen, nnx, Equinox or PyTorch."
    )
    mlp: str = option("", f"In place of --model, a plain MLP with one of {', '.join(ACTIVATIONS)}.")
    mlp_layout: str = option("auto", "in_out, out_in, or auto: by the names kernel and weight.")
    input_shape: tuple[int, ...] = option((0,), "Reshapes each point, as in 28,28,1. 0 does not.")
    input_scale: float = option(1.0, "Multiplies the inputs. IDX images are in [0, 1] already.")

    def reshaped(self, x: Any) -> Any:
        """The batch with `input_shape`. Several inputs take neither that nor `input_scale`."""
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
        """The batch with `input_shape` and `input_scale`."""
        x = self.reshaped(x)
        return x if self.input_scale == 1 else x.astype("float32") * np.float32(self.input_scale)

    def stored_run(self) -> StoredRun | None:
        """The sweep's run that `params` names, if any. Flags that name no network are refused."""
        is_run = self.params and is_run_file(self.params)
        stored = load_run(self.params) if is_run else None
        if self.model and self.mlp:
            raise InputError("give --model or --mlp, not both")
        if self.params.lower().endswith(".onnx") and not self.model:
            raise InputError(f"{self.params} is a whole model: give it as --model")
        if not (self.model or self.mlp or stored):
            raise InputError(
                "a weights file does not state its architecture: "
                "give --model=module:function, or --mlp=relu for a plain MLP"
            )
        if self.init_params and is_run_file(self.init_params):
            raise InputError("a run file holds its own initial weights: leave out --init_params")
        return stored


class Network(NamedTuple):
    """A function with its weights, what the report calls it, and its number of logits."""

    apply_fn: ApplyFn
    params: Params
    init_params: Params | None
    description: str
    outputs: int


def load_network(
    given: NetworkFlags,
    stored: StoredRun | None,
    example: Any,
    statistics: Sequence[str] | None,
    model: Any = None,
) -> Network:
    """Imports the model unless it is given, loads its weights, and tries it on `example`."""
    model, description = import_model(given.model) if given.model else model, given.model
    if isinstance(model, Path) or holds_weights(model):
        apply_fn, params, initial = _with_own_weights(model, given, example)
    else:
        params, initial = _trees(model, given, stored)
        if model is None:
            apply_fn, description = networks.plain_mlp(
                params, given.mlp or "relu", given.mlp_layout
            )
        else:
            function = model if is_linen(model) else getattr(model, "apply", model)
            apply_fn = as_function(function, params, initial, example)[0]
    rows, _ = checked_points("x", example, "y", [0, 0])
    classifier = Classifier(for_rows(apply_fn, rows), params, rows[:], statistics)
    if is_linen(model):
        used = classifier.weights.keys() - classifier.unused(rows[:])
        params, initial = (_without_idle_collections(x, used) for x in (params, initial))
    return Network(apply_fn, params, initial, description, classifier.outputs)


def load_own_network(given: NetworkFlags, example: Any) -> tuple[ApplyFn, Params]:
    """The function and weights for batches like `example`, with their reshaping and scaling."""
    stored = given.stored_run()
    if stored and stored.is_on_a_file and given.input_scale == 1:
        raise InputError(
            f"{given.params} takes inputs that its sweep scaled, and not a file's own: "
            "give it to bounds, or certify the file with no --params"
        )
    network = load_network(given, stored, given.prepared(example), None)
    return after(given.prepared, network.apply_fn), network.params


def _trees(
    model: Any, given: NetworkFlags, stored: StoredRun | None
) -> tuple[Params, Params | None]:
    """The trained and the initial tree of a function or a linen module."""

    def load(path: str) -> Params:
        if is_linen(model):
            return load_variables(path, given.subtree)
        tree = runs.load_weights(path, given.subtree)
        # A function of the user's own may look anywhere in the tree.
        return without_extras(tree) if model is None else tree

    if not given.params:
        raise InputError("name the weights with --params")
    if given.init_params:
        return load(given.params), load(given.init_params)
    return load(given.params), stored.init_params if stored and not given.subtree else None


def _with_own_weights(
    model: Any, given: NetworkFlags, example: Any
) -> tuple[ApplyFn, Params, Params | None]:
    """The function and trees of an ONNX file or a module. A file's weights replace its own."""

    def load(path: str) -> Any:
        if path.lower().endswith(".onnx"):
            other = networks.from_onnx(existing(path), example)
            return in_places_of(imported, other) if imported else other[1]
        if is_torch_module(model) and not (given.subtree or path.lower().endswith(".npz")):
            return load_state(model, existing(path))
        if path.lower().endswith(".eqx") and (equinox := sys.modules.get("equinox")):
            with reading(file := existing(path), "this model's leaves", RuntimeError):
                return equinox.tree_deserialise_leaves(file, model)
        return without_extras(runs.load_weights(path, given.subtree))

    if isinstance(model, Path) and given.params.lower().endswith(".onnx"):
        # Its constants belong with its weights, and it is what the import is checked against.
        model, given = existing(given.params), dataclasses.replace(given, params="")
    imported = networks.from_onnx(model, example) if isinstance(model, Path) else None
    trained, initial = (load(path) if path else None for path in (given.params, given.init_params))
    if imported:
        apply_fn, own = imported
        trained, initial = (None if x is None else by_name(own, x) for x in (trained, initial))
        return apply_fn, trained or own, initial
    # The import is then checked with the weights that are measured.
    if holds_weights(trained):
        model, trained = trained, None
    return as_function(model, trained, initial, example)


def _without_idle_collections(variables: Params, used: set[str]) -> Params:
    """A checkpoint may keep other dicts beside `params`, such as a history of losses."""
    kept = {"params", *(name.partition("/")[0] for name in used)}
    return variables and {
        name: part
        for name, part in variables.items()
        if name in kept or not any(map(is_float, jax.tree.leaves(part)))
    }
