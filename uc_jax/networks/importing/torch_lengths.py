"""The tokens' axis of a text model, which one import leaves free."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from uc_jax._checks import InputError
from uc_jax.networks.importing.torch_module import logits_of

_TRIAL_TOKENS = 3


def with_tokens(module: Any, named: Mapping[str, np.ndarray]) -> list[str]:
    """The names of the inputs that have an entry for each token.

    The module must take `input_ids`, or give a row of logits for each integer of its one input.
    """
    first = next(iter(inspect.signature(module.forward).parameters), "")
    ids = named.get("0" if "0" in named and first == "input_ids" else "input_ids")
    if ids is None and _positions(module, named) == _TRIAL_TOKENS:
        ids = named["0"]
    if ids is None or ids.ndim != 2 or ids.shape[1] < 2:
        return []
    return [name for name, x in named.items() if x.shape[1:] == ids.shape[1:]]


def at_every_position(module: Any, named: Mapping[str, np.ndarray]) -> None:
    """Gives `targets` to a language model that scores only the last position without them."""
    if "targets" in inspect.signature(module.forward).parameters and _positions(module, named) == 1:
        # Any targets serve, since only the logits are used.
        module.register_forward_pre_hook(
            lambda _, args, options: (args, options | {"targets": args[0]}), with_kwargs=True
        )


def _positions(module: Any, named: Mapping[str, np.ndarray]) -> int | None:
    """How many rows of logits the module gives for a few tokens, if it takes such an input."""
    torch, ids = sys.modules["torch"], named.get("0")
    if len(named) == 1 and ids is not None and ids.ndim == 2 and ids.dtype == np.int64:
        # A module may fail in any way on a shape that it was not made for.
        quiet = warnings.catch_warnings(action="ignore")
        with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng([]), quiet:
            _, rows, _ = logits_of(module(torch.tensor(np.resize(ids, (2, _TRIAL_TOKENS))))).shape
            return rows
    return None


def length_check(traced: Mapping[int, Any]) -> Callable[[Sequence[Any]], None]:
    """Refuses inputs of a length at which the module would take another path than it was traced on.

    Args:
        traced: the symbolic length of each input that has tokens, by its position.
    """
    if any(str(size).isdigit() for size in traced.values()):
        raise InputError("the module takes only one length")
    shapes = next(iter(traced.values())).node.shape_env
    symbols = {size.node.expr for size in traced.values()}
    conditions = [shapes.replace(guard.expr) for guard in shapes.guards]
    conditions += [x.expr for each in shapes.deferred_runtime_asserts.values() for x in each]
    conditions = [x for x in conditions if x.free_symbols & symbols]
    others = dict(shapes.backed_var_to_val)

    def check(arrays: Sequence[Any]) -> None:
        length, *rest = sorted({arrays[i].shape[1] for i in traced})
        if rest:
            raise InputError(f"the inputs have {length} and {rest[0]} tokens: pad them alike")
        # PyTorch traces for sizes from 2 on, and runs the same graph at 1.
        sizes = others | dict.fromkeys(symbols, max(length, 2))
        for condition in conditions:
            if not condition.subs(sizes):
                needed = condition.subs(dict.fromkeys(symbols, "tokens"))
                raise InputError(
                    f"the model was imported for {needed}, and not for {length} tokens: "
                    "cut the texts, or import it with an example of this length"
                )

    return check
