"""Keeps a model's own weights, and picks by name those that get a posterior."""

import dataclasses
import difflib
import fnmatch
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._files import digest_of
from uc_jax._keys import host_generator
from uc_jax.data.inputs import Inputs
from uc_jax.data.several import first_two, for_rows, take_rows
from uc_jax.graph.dense import dense_layers, first_kernel
from uc_jax.graph.program import flatten
from uc_jax.measures.imported import require_same_as_source
from uc_jax.networks import from_onnx
from uc_jax.networks.frameworks import as_function
from uc_jax.networks.function import ApplyFn, CheckedModel, filled, weight_leaves, with_weights
from uc_jax.networks.importing import is_torch_module
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.mlp import Params
from uc_jax.networks.statistics import (
    describe_statistics,
    find_statistics,
    is_optimizer_state,
    without_box,
)
from uc_jax.pac_bayes import adapters
from uc_jax.pac_bayes.fresh import has_weights
from uc_jax.pac_bayes.frozen_layers import FrozenLayers
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.transforms import MAX_ROTATED
from uc_jax.pretrained import HubModel

AUTO = "auto"
# The multiplications, in forward passes of the tail, that training and the Monte Carlo count may
# take by default, and the numbers that one step may compute.
_TRAINING, _COUNTING, _STEP_ENTRIES = 2**41, 2**39, 2**30
_LEAST_STEPS, _LEAST_BATCH = 100, 16
# An import is compared with its source at the full padded length, so on a sample of so many texts.
_COMPARED_TEXTS = 512


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """A model with its own weights, as fixed features and a small model on them.

    Attributes:
        layers: the prefix and the tail.
        function: the whole model.
        kept: all its floating-point arrays under the prior's mean, by the user's names.
        digest: a hash of those that were not drawn afresh.
        vouched_by: who says that they never saw the points: "user", or the model's name on the hub.
        is_pretrained: whether the prior's mean is the pretrained network, with no random layer.
        notes: which weights get a posterior, and which were drawn afresh.
    """

    layers: FrozenLayers
    function: ApplyFn
    kept: dict[str, Any]
    digest: str
    vouched_by: str
    is_pretrained: bool
    notes: list[str]

    @property
    def params(self) -> dict[str, Any]:
        """The prior's mean: the trainable weights alone."""
        return self.layers.params

    def apply_fn(self, params: Params, features: Any) -> jax.Array:
        return self.layers.tail(params, features)

    def features(self, x: Any, progress: StageProgress | None = None) -> np.ndarray:
        return self.layers.prefix(x, progress)

    def weights(self, params: Params) -> dict[str, np.ndarray]:
        """All the model's arrays by the user's names, with these trainable ones."""
        return jax.device_get(self.kept | dict(params))

    @property
    def rotates(self) -> bool:
        """Whether the features go only into one trainable dense layer, which can be rotated."""
        row, count = np.zeros((1, self.layers.cut.width), np.float32), len(self.params)
        if row.size > MAX_ROTATED:
            return False
        program = flatten(jax.make_jaxpr(self.apply_fn)(self.params, row))
        kernel, _ = first_kernel(program, count) or (None, None)
        return any(layer.kernel == kernel for layer in dense_layers(program, range(count)))

    def limits(self, defaults: dict[str, int]) -> dict[str, int]:
        """The `defaults` for the steps, the batch and the draws, lowered for a costly tail."""
        examples = _TRAINING // self.layers.cost
        batch = max(2 ** (examples // defaults["steps"]).bit_length(), _LEAST_BATCH)
        batch = min(batch, defaults["batch_size"], max(_STEP_ENTRIES // self.layers.entries, 2))
        steps = max(examples // batch, _LEAST_STEPS)
        most = {"steps": steps, "prior_steps": steps, "batch_size": batch}
        most["draws"] = max(_COUNTING // self.layers.cost, 1)
        return {name: min(value, most[name]) for name, value in defaults.items()}

    def require_same_as_source(self, **points: Inputs | None) -> None:
        """Refuses an imported model that differs from its source on these points."""
        if self.layers.tokens:
            points = {
                name: x and take_rows(x, slice(_COMPARED_TEXTS)) for name, x in points.items()
            }
        require_same_as_source(self.function, **points)


def patterns_of(trainable: str | Sequence[str] | None) -> tuple[str, ...]:
    """The checked patterns, from a list or from one text with commas."""
    given = trainable.split(",") if isinstance(trainable, str) else trainable
    if given is None:
        return ()
    is_text = isinstance(given, list | tuple | set) and all(isinstance(x, str) for x in given)
    if not (is_text and (patterns := sorted({x.strip() for x in given} - {""}))):
        raise InputError(f"trainable must be {AUTO!r}, or patterns of names such as 'classifier.*'")
    return tuple(patterns)


def refusal(what: str) -> InputError:
    return InputError(
        f"{what} would be kept at no cost in KL, so the certificate is false if they saw these "
        "points: --pretrained (Settings(pretrained=True)) vouches that they never did"
    )


def freeze(
    key: jax.Array,
    model: Any,
    init_params: Params,
    x: Inputs,
    patterns: Sequence[str],
    *,
    points: int,
    pretrained: bool,
    longest: Callable[[], int] | None = None,
) -> Frozen:
    """Splits a model into what is frozen and what gets a posterior.

    Args:
        key: the random key of the weights that are drawn afresh: an adapter with a trainable LoRA
            factor, and any layer that a Hugging Face checkpoint lacks.
        model: a function, any framework's module, an ONNX file's path, or a `HubModel`.
        init_params: its weights, unless it holds them.
        x: inputs of the form that it takes.
        patterns: from `patterns_of`.
        points: the number of training points.
        pretrained: whether the user vouches that its weights never saw them.
        longest: as for `FrozenLayers`.
    """
    # Weights that are given beside a hub model are not the hub's.
    hub = model if isinstance(model, HubModel) and init_params is None else None
    if not (pretrained or (hub and (hub.base_name or hub.is_from_hub))):
        raise refusal("with trainable, the model's own weights")
    model = model.module if isinstance(model, HubModel) else model
    apply_fn, params = _function_of(model, init_params, x)
    leaves = weight_leaves(params)
    # A module's arrays are in collections, which are no part of their names.
    names = {path: path.partition("/")[2] if has_weights(model) else path for path in leaves}
    weights = {names[path]: array for path, array in leaves.items()}
    fixed = {*find_statistics(params, leaves), *filter(is_optimizer_state, leaves)}
    chosen = _chosen([names[x] for x in leaves if x not in fixed], patterns, model, apply_fn)

    generator, is_adapted = host_generator(key), any(map(adapters.is_factor, chosen))
    untrained = () if not hub else hub.lacking if is_adapted else hub.untrained
    fresh = {x: _random(generator, x, weights[x].shape) for x in sorted(weights.keys() & untrained)}
    if is_adapted:
        fresh |= adapters.fresh_adapter(generator, model, weights | fresh)
    vouched_by, local = "user", sorted(set(hub.local_weights) - fresh.keys()) if hub else []
    if hub and not local and hub.has_base_inputs:
        vouched_by = hub.base_name or hub.name
    elif hub and local and hub.base_name and is_adapted:
        raise adapters.cannot_reset(f"it replaces the base's {describe_statistics(local)}")
    elif not pretrained:
        what = "weights that are not drawn afresh" if local else "own tokenizer or processor files"
        raise refusal(f"the adapter's {what}")
    digest = digest_of(part for x in sorted(weights.keys() - fresh) for part in (x, weights[x]))
    weights |= {name: np.asarray(x, weights[name].dtype) for name, x in fresh.items()}
    params = with_weights(params, {path: weights[name] for path, name in names.items()})
    paths = {path: name for path, name in names.items() if name in chosen}
    layers = FrozenLayers(apply_fn, params, paths, x, points, longest)
    if not layers.params:
        raise InputError(f"the outputs do not depend on {describe_statistics(sorted(chosen))}")
    if not source_of(apply_fn):
        # The parts run on one point at a time, which would hide a dependence on the batch.
        CheckedModel(for_rows(apply_fn, x), params, filled(x[:8], 8))

    read = (names[path] for path in layers.read)
    random = [x for x in read if (adapters.original(x) if is_adapted else x) in untrained]
    sizes = [sum(map(np.size, tree.values())) for tree in (layers.params, weights)]
    notes = [
        f"Of the model's {sizes[1]:,} weights, {sizes[0]:,} get a posterior: "
        f"{describe_statistics(list(layers.params))}."
    ]
    if layers.cut.is_forced:
        advice = ": a lower --max_tokens is much faster" * bool(layers.tokens)
        notes.append(f"Frozen layers whose values were too large to keep ran in each step{advice}.")
    if is_adapted:
        notes.append("The adapter was drawn afresh, with B = 0: what it held was not used.")
    if random:
        notes.append(f"The checkpoint lacks {describe_statistics(random)}, which start at random.")
    return Frozen(layers, apply_fn, weights, digest, vouched_by, not random, notes)


def _function_of(model: Any, init_params: Params, x: Inputs) -> tuple[ApplyFn, Params]:
    if isinstance(model, str | os.PathLike):
        if init_params is not None:
            raise InputError("an ONNX file holds its weights: leave out init_params")
        return from_onnx(model, first_two(x))
    if init_params is None and not has_weights(model):
        kind = "linen module" if isinstance(model, nn.Module) else "function"
        raise InputError(
            f"trainable keeps a model's weights, and a {kind} has none: give init_params"
        )
    return as_function(model, init_params, None, first_two(x))[:2]


def _chosen(names: list[str], patterns: Sequence[str], model: Any, apply_fn: ApplyFn) -> set[str]:
    """The weights that the patterns name. Each must match a whole name."""
    chosen = set[str]()
    for pattern in patterns:
        if pattern == AUTO:
            chosen |= _requiring_gradients(names, model, apply_fn)
        elif found := [x for x in names if fnmatch.filter(_spellings(x), pattern)]:
            chosen.update(found)
        else:
            near = difflib.get_close_matches(pattern, names, 3, 0.4)
            listed = describe_statistics(list(dict.fromkeys([*near, *names[::-1]])))
            raise InputError(
                f"trainable lists {pattern!r}, which matches no weight's whole name (* stands for "
                f"any part of one): the model has {listed}"
            )
    return chosen


def _spellings(name: str) -> set[str]:
    """The name, and the same without the prefix of linen or of peft, with dots or with slashes."""
    short = without_box(name).removeprefix("params/").removeprefix("base_model.model.")
    return {name, without_box(name), short, short.replace(".", "/"), short.replace("/", ".")}


def _requiring_gradients(names: list[str], model: Any, apply_fn: ApplyFn) -> set[str]:
    source = source_of(apply_fn)
    advice = f"give patterns of names such as {describe_statistics(names[::-1])}"
    if not (source and (is_torch_module(model) or source.frozen)):
        raise InputError(
            f"trainable=auto follows PyTorch's requires_grad, which this model lacks: {advice}"
        )
    # An adapter that was loaded for inference requires no gradient.
    if not (chosen := set(names) - source.frozen or set(filter(adapters.in_adapter, names))):
        raise InputError(
            f"trainable=auto follows requires_grad, and no weight has it: set it, or {advice}"
        )
    return chosen


def _random(generator: np.random.Generator, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A new PyTorch weight: a kernel with variance 1/fan-in, a scale of 1, or a bias of 0."""
    if len(shape) < 2:
        return np.full(shape, float(name.endswith(("weight", "running_var"))))
    return generator.normal(0, math.prod(shape[1:]) ** -0.5, shape)
