"""The certified network's weights, under the names and in the layout that PyTorch loads."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from uc_jax._checks import InputError
from uc_jax._extras import require
from uc_jax.data.formats.arrays import reading
from uc_jax.networks.importing import is_torch_module
from uc_jax.networks.importing.torch_module import from_tensor
from uc_jax.networks.importing.torch_state import state_dict_of
from uc_jax.networks.mlp import to_layers
from uc_jax.pac_bayes.given_model import GivenModel

if TYPE_CHECKING:
    from uc_jax.pac_bayes.result import Certified

FILE = "drawn.safetensors"


def state_dict(result: "Certified", given: GivenModel) -> dict[str, Any]:
    """Does the work of `Certified.state_dict`."""
    torch = require("torch", "state_dict")
    if result.design.hidden is not None:
        return {name: torch.from_numpy(x) for name, x in _dense_layers(result).items()}
    if not is_torch_module(given.module):
        raise InputError(
            "state_dict is for a PyTorch module: give that as the model, or use drawn_params"
        )
    if result.transform.scale is not None:
        raise InputError(
            "this network takes scaled inputs, which your module would not give it: scale them "
            "in the module and certify with no scale_inputs, or use predict"
        )
    params = result.drawn_params
    return state_dict_of(given.module, given.frozen.weights(params) if given.frozen else params)


def stored_arrays(result: "Certified", given: GivenModel | None) -> dict[str, np.ndarray]:
    """What `FILE` holds: a backbone's head, the trainable weights, or a module's whole state."""
    state = _all_arrays(result, given)
    if not (state and given and given.frozen):
        return state
    # Frozen weights that were drawn from the seed, such as a new head's, are in no other file.
    own, drawn = given.module.state_dict(), given.hub.untrained if given.hub else ()
    return {
        name: x
        for name, x in state.items()
        if name in (*drawn, *result.drawn_params) or not np.array_equal(x, from_tensor(own[name]))
    }


def read(path: Path) -> dict[str, np.ndarray]:
    with reading(path, "a safetensors file", safetensors.SafetensorError):
        return safetensors.numpy.load(path.read_bytes())


def is_intact(result: "Certified", given: GivenModel) -> bool:
    """Whether a loaded folder's `FILE` holds the network that is certified, if it has that file."""
    if not (result.read_export and (state := _all_arrays(result, given))):
        return True
    found = result.read_export()
    needed = state.keys() & result.drawn_params if given.frozen else state.keys()
    return needed <= found.keys() <= state.keys() and all(
        x.shape == state[name].shape and np.allclose(x, state[name], 1e-6, 1e-12, equal_nan=True)
        for name, x in found.items()
        # BatchNorm's counter is that of whichever module was given, and changes no output.
        if not name.endswith("num_batches_tracked")
    )


def _all_arrays(result: "Certified", given: GivenModel | None) -> dict[str, np.ndarray]:
    """A backbone's head or a module's whole state. Any other network has none."""
    if result.design.features == "backbone" and result.design.hidden is not None:
        return _dense_layers(result)
    if not (given and is_torch_module(given.module)):
        return {}
    try:
        tensors = state_dict(result, given).items()
    except InputError:
        # The certificate stands without it, and `state_dict` says why.
        return {}
    return {name: from_tensor(x) for name, x in tensors if hasattr(x, "detach")}


def _dense_layers(result: "Certified") -> dict[str, np.ndarray]:
    """The built-in network as a Linear, or a Sequential with ReLUs, with all scaling folded in."""
    transform, targets = result.transform, result.design.targets
    if transform.indicated is not None:
        raise InputError("this network reads which cells are missing, as no Linear does: predict")
    layers = [[np.asarray(x, float) for x in layer] for layer in to_layers(result.drawn_params)]
    if transform.mixing is not None:
        layers[0][0] = transform.mixing @ layers[0][0]
    if transform.shift is not None and transform.scale is not None:
        kernel = layers[0][0] / transform.scale[:, None]
        layers[0] = [kernel, layers[0][1] - transform.shift @ kernel]
    if targets.scale and targets.shift:
        kernel, bias = layers[-1]
        layers[-1] = [kernel * targets.scale, bias * targets.scale + targets.shift]
    prefixes = [f"{2 * index}." for index in range(len(layers))] if len(layers) > 1 else [""]
    return {
        prefix + name: np.ascontiguousarray(x.T, np.float32)
        for prefix, layer in zip(prefixes, layers, strict=True)
        for name, x in zip(("weight", "bias"), layer, strict=True)
    }
