"""Copies a user's PyTorch module, loads its weights, and finds the logits in its output."""

import copy
import errno
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors

from uc_jax._checks import InputError
from uc_jax.networks.importing.source import failing_as
from uc_jax.networks.statistics import describe_statistics as _some
from uc_jax.networks.weight_files import renamed, safetensors_shards, unpruned

_PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")


def is_torch_module(candidate: Any) -> bool:
    """Whether this is a `torch.nn.Module`. It never imports PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(candidate, torch.nn.Module)


def from_tensor(tensor: Any) -> Any:
    """A tensor as a NumPy array, with floats in float32. It may share the tensor's memory."""
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()


def load_state(module: Any, path: str | os.PathLike[str]) -> Any:
    """Copies a PyTorch module, with the weights of a safetensors file.

    Args:
        module: a `torch.nn.Module`. It is left as it is.
        path: a file with the names and shapes of `module.state_dict()`, the index of its shards,
            or a folder from `save_pretrained`. It may leave out `num_batches_tracked`, and all but
            one name of a tied weight. The prefixes of `torch.compile` and `DataParallel` are
            ignored.

    Returns:
        The copy, on the CPU. Floats narrower than float32 are widened to that.
    """
    loaded, stored = copied(module), _read(Path(path))
    state = loaded.state_dict(keep_vars=True)
    stored = renamed(stored, state)
    stored = unpruned(stored, state, sys.modules["torch"].ones_like)
    if stored.keys() - state.keys():
        stored = _from_saved_names(loaded, stored)
    first_name = {id(state[name]): name for name in reversed(stored) if name in state}
    absent = [name for name, tensor in state.items() if id(tensor) not in first_name]
    missing = [name for name in absent if not name.endswith("num_batches_tracked")]
    extra = [name for name in stored if name not in state]
    if missing or extra:
        raise InputError(
            f"{path} does not fit the module. Missing from the file: {_some(missing)}. "
            f"Not in the module: {_some(extra)}"
        )
    for name, tensor in stored.items():
        if tensor.shape != state[name].shape:
            raise InputError(
                f"{name!r} has shape {tuple(tensor.shape)} in {path}, "
                f"but {tuple(state[name].shape)} in the module"
            )
        if (twin := first_name[id(state[name])]) != name and not tensor.equal(stored[twin]):
            raise InputError(f"the module ties {name!r} to {twin!r}, but they differ in {path}")
    loaded.load_state_dict(stored, strict=False)
    return loaded


def with_arrays(module: Any, arrays: Mapping[str, Any]) -> Any:
    """A copy of the module, with those of the tensors or NumPy arrays that fit it by name."""
    torch, loaded = sys.modules["torch"], copied(module)
    state = loaded.state_dict()
    fitting = {
        name: x if torch.is_tensor(x) else torch.tensor(x.astype(float))
        for name, x in renamed(arrays, state).items()
        if name in state and x.shape == state[name].shape
    }
    loaded.load_state_dict(fitting, strict=False)
    return loaded


def copied(module: Any) -> Any:
    """A deep copy on the CPU. Floats narrower than float32 are widened to that."""
    if not is_torch_module(module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(module).__name__}")
    torch = sys.modules["torch"]
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("a TorchScript module cannot be imported: give the original, or ONNX")
    # These wrappers only say how to run the module, and would put a prefix on its names.
    parallel = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    while isinstance(module, parallel) or hasattr(module, "_orig_mod"):
        (module,) = module.children()
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise InputError("the module has lazy layers with no weights yet: call it once first")

    def on_host(x: Any) -> Any:
        dtype = torch.float32 if x.is_floating_point() and x.dtype != torch.float64 else x.dtype
        host = x.detach().to("cpu", dtype, copy=True)
        is_weight = isinstance(x, torch.nn.Parameter)
        return torch.nn.Parameter(host, x.requires_grad) if is_weight else host

    with failing_as("the module cannot be copied"):
        # Left to itself, deepcopy would copy each tensor on its device, where JAX leaves no room.
        tensors = {id(x): x for layer in module.modules() for x in _tensors_in(vars(layer))}
        return copy.deepcopy(module, {key: on_host(x) for key, x in tensors.items()})


def _tensors_in(value: Any) -> Iterator[Any]:
    if sys.modules["torch"].is_tensor(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(part)


def _from_saved_names(module: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Undoes the renaming of `save_pretrained`, by the library's own loader.

    What that cannot place is returned as it is, for the caller to refuse.
    """
    peft, transformers = map(sys.modules.get, ("peft", "transformers"))
    count = len(list(module.parameters()))
    # A wrapper that only picks the logits has no weights of its own.
    holders = [x for x in module.modules() if len(list(x.parameters())) == count]
    for holder in holders:
        if peft and isinstance(holder, peft.PeftModel):
            # An adapter's file leaves the base model's weights as they are.
            if peft.get_peft_model_state_dict(holder).keys() == stored.keys():
                peft.set_peft_model_state_dict(holder, stored)
                return module.state_dict()
            break
        if transformers and isinstance(holder, transformers.PreTrainedModel):
            built, report = type(holder).from_pretrained(
                None,
                config=copy.deepcopy(holder.config),
                state_dict=dict(stored),
                dtype=holder.dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
            if not any(report.values()):
                holder.load_state_dict(built.state_dict())
                return module.state_dict()
    return stored


def logits_of(output: Any) -> Any:
    """The logits in a tensor, a tuple, a dict or a Hugging Face output, if that is unambiguous."""
    is_tensor = sys.modules["torch"].is_tensor
    if is_tensor(output):
        return output
    if hasattr(output, "_asdict"):
        output = output._asdict()
    named = isinstance(output, Mapping)
    if is_tensor(logits := output.get("logits") if named else getattr(output, "logits", None)):
        return logits
    entries = (
        output.items() if named else enumerate(output if isinstance(output, tuple | list) else [])
    )
    tensors = {key: x for key, x in entries if is_tensor(x) and x.is_floating_point()}
    # Among named outputs a lone matrix may well be features, such as `pooler_output`.
    fitting = [x for x in tensors.values() if len(tensors) == 1 or (not named and x.ndim in (1, 2))]
    if len(fitting) != 1 or (len(tensors) > 1 and fitting[0].ndim == 1):
        found = ", ".join(f"{key!r} of shape {tuple(x.shape)}" for key, x in tensors.items())
        raise InputError(
            f"the module returns a {type(output).__name__} with {found or 'no float tensor'}, and "
            "it is not clear what the logits are: wrap it in a module that returns only those"
        )
    return fitting[0]


def _read(path: Path) -> dict[str, Any]:
    if path.suffix.lower() in _PICKLES:
        raise InputError(
            f"{path} is a pickle, which could run code: save the weights with "
            "safetensors.torch.save_model(model, 'weights.safetensors')"
        )
    load = importlib.import_module("safetensors.torch").load_file
    try:
        shards = safetensors_shards(path) or [path]
        return {name: x for shard in shards for name, x in load(shard).items()}
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        if os.strerror(errno.ENOMEM) in str(error):
            raise MemoryError(f"no memory for {path}") from error
        raise InputError(f"{path} cannot be read as a safetensors file: {error}") from error
