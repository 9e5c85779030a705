"""Modules that hold their own weights, from nnx, Equinox and PyTorch, as functions of a tree."""

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import separate_sums
from uc_jax._sharding import unsharded
from uc_jax.networks.function import ApplyFn, weight_leaves, with_weights
from uc_jax.networks.importing import from_torch, is_torch_module
from uc_jax.networks.importing.torch_module import from_tensor, unwrapped, with_arrays
from uc_jax.networks.linen import inference_fn
from uc_jax.networks.mlp import Params
from uc_jax.networks.statistics import describe_statistics, framework_marks, path_name, without_box
from uc_jax.networks.weight_files import renamed, unpruned

_COLLECTION = re.compile(r"^(params|batch_stats)\.")
# A raw random key is of uint32.
_INTEGERS = re.compile(r"(torch\.)?(bool|int\d+|uint8)")
_COUNTER = re.compile(r"opt_state|(^|[/.])(count|step|num_batches_tracked)(/value)?$")
_MODE = re.compile(r"(^|[/.])(training|inference|deterministic|use_running_average)$")


def from_module(module: Any) -> tuple[ApplyFn, Params]:
    """Splits an nnx or Equinox module into a function and its weights, in inference mode.

    The module is left as it is. An Equinox module takes one example, and is mapped over the batch.

    Args:
        module: an `nnx.Module`, an `equinox.Module`, or a pair of the latter and its `State`.

    Returns:
        `(apply_fn, params)`. `params["params"]` holds the trained arrays by their dotted names, and
        `params["batch_stats"]`, if there are any, the running statistics.

    Raises:
        InputError: if it is no such module.

    Examples:
        >>> from flax import nnx
        >>> apply_fn, params = from_module(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> sorted(params["params"])
        ['bias', 'kernel']
    """
    if _is(module, "flax.nnx"):
        tree, call = _split_nnx(module)
    elif _is_equinox(module):
        tree, call = _split_equinox(module)
    else:
        raise InputError(f"expected an nnx or Equinox module, not {type(module).__name__}")
    params: Params = {"params": {}}
    marks, places = framework_marks(tree), {}
    for path, array in weight_leaves(tree).items():
        fixed = marks.get(without_box(path), _is(module, "flax.nnx"))
        places[path] = collection, name = "batch_stats" if fixed else "params", _dotted(path)
        params.setdefault(collection, {})[name] = array

    @separate_sums()
    def apply_fn(params: Params, x: Any) -> Any:
        arrays = {path: params[collection][name] for path, (collection, name) in places.items()}
        return call(with_weights(tree, arrays), x)

    return apply_fn, params


def holds_weights(model: Any) -> bool:
    """Whether it is a module of nnx, Equinox or PyTorch."""
    return _is(model, "flax.nnx") or _is_equinox(model) or is_torch_module(model)


def as_function(
    model: Any, params: Params, other: Params, example: Any
) -> tuple[ApplyFn, Params, Params]:
    """A function and two trees for it, from a function or from any framework's module.

    A module's own weights stand for `params` if that is None. Otherwise each tree may be another
    module, or its arrays by name. `example` is a batch, which PyTorch needs.
    """
    params, other = unsharded(params), unsharded(other)
    if isinstance(model, nn.Module):
        return inference_fn(model), params, other
    if not holds_weights(model):
        if not callable(model):
            raise InputError(
                f"the model must be a function or a module, not {type(model).__name__}"
            )
        return model, params, other
    if is_torch_module(model):
        # A module is imported in float32, whatever it was stored in.
        wide = jax.tree.map(
            lambda x: x.astype("float32") if str(x.dtype) == "bfloat16" else x, example
        )
        # The import is checked against the module, which must hold the weights that are measured.
        apply_fn, own = from_torch(model if params is None else _holding(model, params), wide)
    else:
        _require_same_masks(model, params)
        apply_fn, own = from_module(model)
    first, second = (None if x is None else by_name(own, x) for x in (params, other))
    return apply_fn, first or unsharded(own), second


def _require_same_masks(module: Any, source: Any) -> None:
    """Arrays of integers are part of a module's function, so other weights cannot replace them."""
    own, given = (
        {_COLLECTION.sub("", _dotted(path)): x for path, x in traced_constants(tree).items()}
        for tree in (module, source)
    )
    for name in sorted(own.keys() & given.keys()):
        if own[name].ndim and not np.array_equal(own[name], given[name]):
            raise InputError(
                f"{name!r} is no weight, and differs from the model's own: load it into the "
                "module, and give that as the model"
            )


def _holding(module: Any, source: Any) -> Any:
    """A PyTorch module with the tensors or NumPy arrays of another, or of a tree, by name."""
    leaves = jax.tree.leaves_with_path(_state_of(source))
    arrays = {
        _COLLECTION.sub("", _dotted(path_name(path))): x
        for path, x in leaves
        if hasattr(x, "detach") or (isinstance(x, np.ndarray) and x.dtype.kind == "f")
    }
    return with_arrays(module, arrays) if arrays else module


def by_name(like: Params, source: Any) -> Params:
    """The tree of collections `like`, with the arrays of the same names from `source`."""
    if is_torch_module(source):
        source = source.state_dict()
    elif holds_weights(source):
        source = from_module(source)[1]
    for key, part in source.items() if isinstance(source, Mapping) else ():
        if isinstance(part, Mapping) and any(hasattr(x, "detach") for x in part.values()):
            raise InputError(f"the weights are a whole checkpoint: give its state, such as {key!r}")
    # A state_dict repeats tied weights under other names.
    tensors = isinstance(source, Mapping) and any(hasattr(x, "detach") for x in source.values())
    if tensors:
        source = {key: from_tensor(x).copy() for key, x in source.items() if x.is_floating_point()}
    given = {_dotted(path): array for path, array in weight_leaves(source).items()}
    wanted = {path: _dotted(path) for path in weight_leaves(like)}
    if not given.keys() >= set(wanted.values()):
        wanted = {path: _COLLECTION.sub("", name) for path, name in wanted.items()}
        given = renamed(given, list(wanted.values()))
    given = unpruned(given, set(wanted.values()), np.ones_like)
    if missing := [name for name in wanted.values() if name not in given]:
        raise InputError(
            f"the weights lack {describe_statistics(missing)}, "
            f"and have {describe_statistics(list(given))}"
        )
    if not tensors and (extra := sorted(given.keys() - set(wanted.values()))):
        raise InputError(f"the model has no place for the weights {describe_statistics(extra)}")
    for path, array in weight_leaves(like).items():
        if (shape := given[wanted[path]].shape) != array.shape:
            raise InputError(f"{wanted[path]!r} has shape {shape}, but {array.shape} in the model")
    return with_weights(like, {path: given[name] for path, name in wanted.items()})


def snapshot(source: Any) -> Any:
    """A copy of a tree or a module, which training in place or a donation leaves as it is.

    A PyTorch module gives its state_dict, on the CPU.
    """
    if _is(source, "flax.nnx"):
        nnx = sys.modules["flax.nnx"]
        structure, state = nnx.split(source)
        return nnx.merge(structure, snapshot(state))

    def copied(leaf: Any) -> Any:
        if hasattr(leaf, "detach"):
            return leaf.detach().to("cpu", copy=True)
        if isinstance(leaf, jax.Array):
            return jax.device_put(leaf, may_alias=False)
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(copied, unsharded(_state_of(source)))


def traced_constants(source: Any) -> dict[str, np.ndarray]:
    """Copies of what is no weight, and so is traced as a constant, such as a mask or a temperature.

    Counters, random keys and the mode are left out, since training changes them at each step.
    """
    source = unwrapped(source) if is_torch_module(source) else source
    found, has_settings = dict(_attributes(source)), _is_equinox(source)
    state = sys.modules["flax.nnx"].state(source) if _is(source, "flax.nnx") else _state_of(source)
    for path, leaf in jax.tree.leaves_with_path(state):
        is_number = isinstance(leaf, int) or (has_settings and isinstance(leaf, float))
        if is_number or _INTEGERS.fullmatch(str(getattr(leaf, "dtype", ""))):
            found[path_name(path)] = leaf
    return {
        name: np.array(from_tensor(x) if hasattr(x, "detach") else x)
        for name, x in found.items()
        if not _MODE.search(name) and (isinstance(x, float) or not _COUNTER.search(name))
    }


def _attributes(model: Any) -> Iterator[tuple[str, Any]]:
    """The numbers and tensors in a PyTorch or nnx module that its state lacks."""
    layers: Any = model.named_modules() if is_torch_module(model) else ()
    if _is(model, "flax.nnx"):
        nodes = sys.modules["flax.nnx"].iter_graph(model)
        layers = ((".".join(map(str, path)), x) for path, x in nodes if _is(x, "flax.nnx"))
    for path, layer in layers:
        own = vars(layer)
        loose = {x: own["_buffers"].get(x) for x in own.get("_non_persistent_buffers_set", ())}
        for name, x in (own | loose).items():
            # Pruning and weight normalisation compute a weight again in each pass.
            is_computed = {f"{name}_orig", f"{name}_g"} & own.get("_parameters", {}).keys()
            is_tensor = hasattr(x, "data_ptr") and not (x.requires_grad or x.is_sparse)
            if not is_computed and (is_tensor or isinstance(x, int | float | None)):
                yield f"{path}.{name}", x


def _state_of(source: Any) -> Any:
    return source.state_dict() if is_torch_module(source) else source


def _dotted(path: str) -> str:
    return without_box(path).replace("/", ".")


def _is(model: Any, package: str) -> bool:
    """A package that was never imported has no instances."""
    return package in sys.modules and isinstance(model, sys.modules[package].Module)


def _is_equinox(model: Any) -> bool:
    return _is(model[0] if isinstance(model, tuple) and len(model) == 2 else model, "equinox")


def _split_nnx(module: Any) -> tuple[Params, ApplyFn]:
    nnx = sys.modules["flax.nnx"]
    module = nnx.clone(module)
    module.eval()
    structure, state = nnx.split(module)
    # A copy belongs to the current trace, so a module that changes its variables still runs.
    return state, lambda state, x: nnx.merge(structure, state, copy=True)(x)


def _split_equinox(module: Any) -> tuple[Params, ApplyFn]:
    equinox = sys.modules["equinox"]
    model, state = module if isinstance(module, tuple) else (module, None)
    model = equinox.nn.inference_mode(model)
    if state is None:
        nodes = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, equinox.nn.StateIndex))
        if any(isinstance(x, equinox.nn.StateIndex) for x in nodes):
            raise InputError(
                "this Equinox module has a State, as for BatchNorm: give (model, state)"
            )
        return model, lambda model, x: jax.vmap(model, axis_name="batch")(x)

    def call(tree: Params, x: Any) -> Any:
        return jax.vmap(lambda x: tree["model"](x, tree["state"])[0], axis_name="batch")(x)

    return {"model": model, "state": state}, call
