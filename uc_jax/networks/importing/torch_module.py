"""Copies a user's PyTorch module, and finds the logits in its output."""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from uc_jax._checks import InputError
from uc_jax.networks.importing.source import failing_as
from uc_jax.networks.weight_files import renamed


def is_torch_module(candidate: Any) -> bool:
    """Whether this is a `torch.nn.Module`. It never imports PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(candidate, torch.nn.Module)


def from_tensor(tensor: Any) -> Any:
    """A tensor as a NumPy array, with floats in float32. It may share the tensor's memory."""
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()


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


def unwrapped(module: Any) -> Any:
    """The module inside any `DataParallel` or `torch.compile`."""
    if not is_torch_module(module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(module).__name__}")
    torch = sys.modules["torch"]
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("a TorchScript module cannot be imported: give the original, or ONNX")
    # These wrappers only say how to run the module, and would put a prefix on its names.
    parallel = torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel
    while isinstance(module, parallel) or hasattr(module, "_orig_mod"):
        (module,) = module.children()
    return module


def copied(module: Any) -> Any:
    """A deep copy on the CPU. Floats narrower than float32 are widened to that."""
    module, torch = unwrapped(module), sys.modules["torch"]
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
    if not named and len(tensors) > 1:
        # A single number beside the logits is a loss.
        tensors = {key: x for key, x in tensors.items() if x.ndim}
    # Among named outputs a lone matrix may well be features, such as `pooler_output`.
    fitting = [x for x in tensors.values() if len(tensors) == 1 or (not named and x.ndim in (1, 2))]
    if len(fitting) != 1 or (len(tensors) > 1 and fitting[0].ndim == 1):
        found = ", ".join(f"{key!r} of shape {tuple(x.shape)}" for key, x in tensors.items())
        raise InputError(
            f"the module returns a {type(output).__name__} with {found or 'no float tensor'}, and "
            "it is not clear what the logits are: wrap it in a module that returns only those"
        )
    return fitting[0]
