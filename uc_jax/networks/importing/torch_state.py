"""A PyTorch module's state: found in a file and loaded, or made from an imported tree."""

import collections
import copy
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.networks.importing.torch_files import Checkpoint, is_matrix, read_checkpoint, under
from uc_jax.networks.importing.torch_module import copied, unwrapped
from uc_jax.networks.mlp import Params
from uc_jax.networks.statistics import describe_statistics as _some
from uc_jax.networks.statistics import path_name
from uc_jax.networks.weight_files import renamed, unpruned


def load_state(module: Any, path: str | os.PathLike[str], subtree: str = "") -> Any:
    """Copies a PyTorch module, with the weights of a file. None of the file's code runs.

    Args:
        module: a `torch.nn.Module`. It is left as it is.
        path: a file of `torch.save` or safetensors, the index of its shards, or a folder from
            `save_pretrained`. The state is the part with the names and shapes of
            `module.state_dict()`, at any depth in a training checkpoint and under any prefix. It
            may leave out `num_batches_tracked`, and all but one name of a tied weight. Other
            layers beside that part are named in a logged warning.
        subtree: where to look, such as `ema` or `state_dict/student`, if several parts fit.

    Returns:
        The copy, on the CPU. Floats narrower than float32 are widened to that.

    Raises:
        InputError: if no part fits or several do, or if the file needs more than PyTorch's
            `weights_only` loader. The message then has a line that converts it.
    """
    loaded = copied(module)
    file = read_checkpoint(Path(path).expanduser(), subtree, module)
    prefixes = _likely_prefixes(file, loaded)
    left, fitting, failures = dict(file.tensors), {}, {}
    # A state that lies within another, as a moving average may, is no part of it.
    for prefix in sorted(prefixes, key=len, reverse=True):
        try:
            fitting[prefix] = _fitted(loaded, under(left, prefix), file)
        except InputError as error:
            failures[prefix] = error
        else:
            left = {name: x for name, x in left.items() if not under({name: x}, prefix)}
    if not fitting:
        raise failures[prefixes[0]]
    if len(fitting) > 1 and not (subtree and "" in fitting):
        raise file.ambiguous(fitting)
    prefix = min(fitting, key=len)
    if beside := [name for name, x in left.items() if is_matrix(x)]:
        part = f"{subtree}/{prefix}".replace(".", "/").strip("/")
        message = "Read the module from %r in %s, and left out the other weights there: %s."
        logging.getLogger(__name__).warning(message, part, path, _some(beside))
    loaded.load_state_dict(fitting[prefix], strict=False)
    return loaded


def state_dict_of(module: Any, params: Params) -> dict[str, Any]:
    """What `module.load_state_dict` takes strictly, with the arrays of an imported tree.

    Args:
        module: the module that `from_torch` was given. It supplies whatever `params` lacks.
        params: that function's tree, or any part of it, also as a flat dict of `params/NAME`.

    Returns:
        New tensors on the CPU, with those of `params` in float32 or wider. A tied weight is one
        tensor under all its names.
    """
    torch, inner = sys.modules["torch"], unwrapped(module)
    held = dict(inner.named_parameters()) | dict(inner.named_buffers())
    state = module.state_dict(keep_vars=True)
    saved, new = set(map(id, state.values())), {}
    for path, array in jax.tree.leaves_with_path(params):
        name = re.sub("^(params|batch_stats)/", "", path_name(path))
        if name not in held or id(held[name]) not in saved or held[name].shape != array.shape:
            raise InputError(f"the module's state has no {name!r} of shape {array.shape}")
        dtype = torch.promote_types(held[name].dtype, torch.float32)
        new[id(held[name])] = torch.tensor(np.asarray(array, float), dtype=dtype)
    for name, x in state.items():
        if torch.is_tensor(x) and id(x) not in new:
            new[id(x)] = x.detach().to("cpu", copy=True)
        state[name] = new.get(id(x), x)
    return state


def _likely_prefixes(file: Checkpoint, module: Any) -> list[str]:
    """The prefixes that many of the module's names have in the file, the likeliest first."""
    state = renamed(module.state_dict(keep_vars=True))
    found = collections.defaultdict(set)
    for name in file.tensors:
        dotted = name.replace("/", ".")
        for end in [0, *(dot.end() for dot in re.finditer(r"\.", dotted))]:
            if (x := state.get(dotted[end:].replace("._orig_mod.", "."))) is not None:
                found[dotted[:end]].add(id(x))
    most = max(map(len, found.values()), default=0)
    likely = [x for x in sorted(found, key=lambda x: -len(found[x])) if 2 * len(found[x]) >= most]
    # A library may save under other names than its module has.
    holders = collections.Counter(name[: name.rfind("/") + 1] for name in file.tensors)
    return likely or [name.replace("/", ".") for name, _ in holders.most_common(8)]


def _fitted(module: Any, stored: dict[str, Any], file: Checkpoint) -> dict[str, Any]:
    """The tensors under the module's names, if they are all of its state and no other weights."""
    state = module.state_dict(keep_vars=True)
    stored = renamed({name.replace("/", "."): x for name, x in stored.items()}, state)
    stored = unpruned(stored, state, sys.modules["torch"].ones_like)
    owners, own = ({name.partition(".")[0] for name in x} for x in (stored, state))
    stored = file.without_bookkeeping(stored, owners - own)
    if stored.keys() - state.keys():
        stored = _from_saved_names(module, stored)
    first_name = {id(state[name]): name for name in reversed(stored) if name in state}
    absent = [name for name, tensor in state.items() if id(tensor) not in first_name]
    missing = [name for name in absent if not name.endswith("num_batches_tracked")]
    extra = [name for name in stored if name not in state]
    if missing or extra:
        raise InputError(
            f"{file.path} does not fit the module. Missing from the file: {_some(missing)}. "
            f"Not in the module: {_some(extra)}"
        )
    for name, tensor in stored.items():
        if tensor.shape != state[name].shape:
            raise InputError(
                f"{name!r} has shape {tuple(tensor.shape)} in {file.path}, "
                f"but {tuple(state[name].shape)} in the module: build it as it was for training"
            )
        if (twin := first_name[id(state[name])]) != name and not tensor.equal(stored[twin]):
            raise InputError(
                f"the module ties {name!r} to {twin!r}, but they differ in {file.path}"
            )
    return stored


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
