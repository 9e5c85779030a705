"""Imports a PyTorch module through `torch.export`."""

import contextlib
import functools
import inspect
import operator
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from uc_jax._checks import InputError
from uc_jax._extras import require
from uc_jax._tracing import host_only
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.importing import checking
from uc_jax.networks.importing.program import Call, Input, Translation, Variable, needed
from uc_jax.networks.importing.scalars import learnt_scalars
from uc_jax.networks.importing.source import Source, failing_as
from uc_jax.networks.importing.torch_lengths import at_every_position, length_check, with_tokens
from uc_jax.networks.importing.torch_module import copied, from_tensor, logits_of
from uc_jax.networks.importing.torch_operations import OPERATIONS
from uc_jax.networks.mlp import Params

# Options that say how a tensor is stored.
_STORAGE = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
# The user's module is the wrapper's attribute of this name.
_PREFIX = "wrapped."
_PROBE_TOKENS = 32


@host_only("the function that it returns")
def from_torch(module: Any, example: Any) -> tuple[ApplyFn, Params]:
    """Converts a PyTorch module to a JAX function and its weights.

    A float32 copy of the module is traced by `torch.export`, in eval mode and on the CPU, without
    any `DataParallel` or `torch.compile` wrapper. Each operation runs in a `jax.named_scope` with
    its module's path. The result is returned only if it matches that copy to 1e-4 of the largest
    output, on a batch of three examples and on one alone.

    The function keeps the module, in its own types, since float32 and int32 are not enough for
    every model. `report` and `certify` compare the two on a 64th or more of your points, up to 512,
    with those that have the largest entries and integers, and refuse a difference past 1e-3. A
    remainder of sums and products of 32-bit integers, as in a hash, is exact. A model with such a
    remainder or with float64 weights is compared on all points whenever you call it untraced.

    Args:
        module: a `torch.nn.Module`, which is left as it is. Its logits are the tensor that it
            returns, the entry `logits`, the only float tensor, or a tuple's only matrix.
        example: a batch of inputs, of any size. For several inputs, a dict of `forward`'s keyword
            arguments or a tuple of its positional ones. It fixes every axis but the first,
            except that `input_ids` with other inputs of its shape, or a language model's one input,
            may have any number of tokens for which the module takes the same path. One that gives
            only the last position's logits unless it has `targets`, as nanoGPT does, is given some.

    Returns:
        `(apply_fn, params)`. `apply_fn(params, x)` gives the logits for an `x` like `example`,
        with any batch size. `params["params"]` has the parameters by their names in the module,
        a tied one once, and `params["batch_stats"]` the persistent float buffers, if there are any.
        Other tensors, and masks that hold an infinity, are constants of the function.

    Raises:
        InputError: if operations are unknown, the outputs do not match or depend on the rest of
            the batch, dropout or a buffer's update stays on in eval mode, or it is not clear what
            the logits are.
    """
    torch = require("torch", "this model")
    example = checking.as_numpy(example)
    own = copied(module).eval()
    for layer in own.modules():
        # A cache of keys and values serves only generation.
        if getattr(getattr(layer, "config", None), "use_cache", False) is True:
            layer.config.use_cache = False
    parts = example if isinstance(example, tuple) else (example,)
    named = example if isinstance(example, dict) else {str(i): x for i, x in enumerate(parts)}
    named = {name: _in_torch_dtype(x[:4]) for name, x in named.items()}
    at_every_position(own, named)
    if free := with_tokens(own, named):
        with contextlib.suppress(InputError):  # It may still work at the example's length.
            return _imported(torch, own, example, named, free)
    return _imported(torch, own, example, named, [])


def _imported(
    torch: Any, own: Any, example: Any, named: dict[str, np.ndarray], free: Sequence[str]
) -> tuple[ApplyFn, Params]:
    """Imports our `own` copy of a module. The inputs named in `free` may have any length."""
    is_double = any(x.dtype == torch.float64 for x in (*own.parameters(), *own.buffers()))
    model = _wrapped(torch, copied(own).float() if is_double else own, example).eval()
    tensors = tuple(torch.tensor(checking.probe(x)[:2]) for x in named.values())
    if free:
        # Another length than the traced one tests the free axis. A short one keeps logits small.
        columns = np.arange(min(named[free[0]].shape[1] - 1, _PROBE_TOKENS))
        named = named | {name: named[name][:, columns] for name in free}
    rows = [checking.probe(x) for x in named.values()]
    with _exporting(torch, f"the module fails on {len(rows[0])} examples like those given"):
        expected = from_tensor(model(*map(torch.tensor, rows)))
    with _exporting(torch, "torch.export cannot trace the module"):
        exported = _export(torch, model, tensors, [1 + (name in free) for name in named])
    values = exported.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in exported.graph.nodes if node.name in values]
    inputs = [
        Input(name, value, x.dtype, (None,) if name in free else x.shape[1:])
        for name, value, x in zip(named, values, rows, strict=True)
    ]
    program, params = _translate(exported, model, inputs)
    if free:
        lengths = {i: shapes[i][1] for i, name in enumerate(named) if name in free}
        program = program._replace(check=length_check(lengths))
    # Code such as `len(x)` writes the traced batch size into the graph.
    fixed = 2 if any(str(shape[0]) == "2" for shape in shapes) else None
    learnt = learnt_scalars(program, _held_scalars(exported))
    as_given = _wrapped(torch, own, example).eval()
    source = Source(
        run=functools.partial(_outputs, torch, as_given, inputs, is_double),
        is_double=is_double,
        frozen=frozenset(name for name, x in own.named_parameters() if not x.requires_grad),
        learnt=tuple(learnt.values()),
    )
    program = program._replace(learnt=frozenset(learnt))
    return checking.checked(program, params, rows, expected, fixed, source)


def _outputs(
    torch: Any, model: Any, inputs: Sequence[Input], is_double: bool, arrays: Sequence[np.ndarray]
) -> np.ndarray:
    """The module's outputs on inputs as they are stored, or else in the type of its weights."""
    floats = np.float64 if is_double else np.float32
    cast = [
        x.astype(floats if spec.dtype.kind == "f" else spec.dtype)
        for spec, x in zip(inputs, arrays, strict=True)
    ]
    stored = [x if x.dtype.itemsize == 8 else z for x, z in zip(arrays, cast, strict=True)]
    with _exporting(torch, "the module fails on the points"):
        try:
            output = model(*map(torch.tensor, stored))
        except Exception:
            output = model(*map(torch.tensor, cast))
    return output.numpy() if output.dtype == torch.float64 else from_tensor(output)


def _held_scalars(exported: Any) -> dict[str, str]:
    """The module's name for each tensor that it holds, and that its code does not make."""
    specs = exported.graph_signature.input_specs
    names = {spec.arg.name: spec.target.removeprefix(_PREFIX) for spec in specs if spec.target}
    return {value: name for value, name in names.items() if "lifted_tensor" not in name}


def _in_torch_dtype(x: np.ndarray) -> np.ndarray:
    if x.dtype in (np.bool_, np.uint8):
        return x
    return x.astype(np.float32 if x.dtype.kind == "f" else np.int64)


def _wrapped(torch: Any, module: Any, example: Any) -> Any:
    """A module of positional tensors, which calls `module` as `example` says and gives logits."""

    def arguments(tensors: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        by_name = dict(zip(example, tensors, strict=True)) if isinstance(example, dict) else {}
        return () if by_name else tensors, by_name

    args, by_name = arguments([None] * (len(example) if isinstance(example, dict | tuple) else 1))
    try:
        inspect.signature(module.forward).bind(*args, **by_name)
        packed = False
    except TypeError:
        # It may take the whole dict or tuple as its one argument.
        packed = isinstance(example, dict | tuple)

    class Logits(torch.nn.Module):
        def forward(self, *tensors: Any) -> Any:
            args, by_name = arguments(tensors)
            output = self.wrapped(by_name or args) if packed else self.wrapped(*args, **by_name)
            return logits_of(output)

    wrapper = Logits()
    wrapper.wrapped = module
    return wrapper


@contextlib.contextmanager
def _exporting(torch: Any, failure: str) -> Iterator[None]:
    """Turns off the fused transformer layers, which hide their operations, and reports errors."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # The warnings concern PyTorch's internals, and the result is checked anyway.
        quiet = warnings.catch_warnings(action="ignore")
        with failing_as(failure), torch.no_grad(), torch.random.fork_rng(devices=[]), quiet:
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _export(torch: Any, model: Any, tensors: tuple[Any, ...], axes: Sequence[int]) -> Any:
    """A graph with no in-place operation, and symbolic sizes for each input's first `axes`."""
    free = (tuple(dict.fromkeys(range(count), torch.export.Dim.AUTO) for count in axes),)
    exported = torch.export.export(model, tensors, dynamic_shapes=free, strict=False)
    table = torch.export.default_decompositions()
    for operation in [each for each in table if _lookup(each)]:
        del table[operation]
    return exported.run_decompositions(table)


def _lookup(target: Any) -> Any:
    if getattr(target, "__module__", "") in ("_operator", "math"):
        return target  # Arithmetic on sizes, and taking one of several results.
    namespace, _, name = str(target).partition(".")
    if namespace != "aten" or target._schema.is_mutable:
        return None
    return OPERATIONS.get(name) or OPERATIONS.get(name.partition(".")[0])


def _translate(exported: Any, model: Any, inputs: list[Input]) -> tuple[Translation, Params]:
    signature = exported.graph_signature
    if changed := [name.removeprefix(_PREFIX) for name in signature.buffers_to_mutate.values()]:
        raise InputError(f"the module changes its buffer {changed[0]!r}, even in eval mode")
    params: Params = {"params": {}, "batch_stats": {}}
    places = {}
    collections = {"params": model.named_parameters(), "batch_stats": _statistics(model)}
    for collection, tensors in collections.items():
        for name, tensor in tensors:
            places[id(tensor)] = collection, name.removeprefix(_PREFIX)
            params[collection][name.removeprefix(_PREFIX)] = from_tensor(tensor)
    # A tied weight has several names here, but one place in `params`.
    state = {**exported.constants, **model.state_dict(keep_vars=True)}
    state |= dict(model.named_parameters(remove_duplicate=False))
    state |= dict(model.named_buffers(remove_duplicate=False))
    held = {spec.arg.name: state[spec.target] for spec in signature.input_specs if spec.target}
    weights = {value: places[id(x)] for value, x in held.items() if id(x) in places}
    constants = {value: from_tensor(x) for value, x in held.items() if value not in weights}
    nodes = [_node(node) for node in exported.graph.nodes if node.op == "call_function"]
    (output,) = signature.user_outputs
    return Translation(inputs, weights, constants, needed(nodes, output), output), params


def _statistics(model: Any) -> Iterator[tuple[str, Any]]:
    """Yields the persistent float buffers. One with an infinity is a mask, and stays a constant."""
    persistent = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if name in persistent and buffer.is_floating_point() and not buffer.isinf().any():
            yield name, buffer


def _node(node: Any) -> Call:
    def convert(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [convert(each) for each in argument]
        return Variable(argument.name) if isinstance(argument, type(node)) else argument

    kind, function, args = str(node.target), _lookup(node.target), convert(node.args)
    if kind == "aten.squeeze.dims":
        # Only axes that always have length 1: a batch of one keeps its batch axis.
        shape = node.args[0].meta["val"].shape
        args[1] = [axis for axis in args[1] if shape and str(shape[axis]) == "1"]
    if node.target is operator.getitem:
        kind = f"result {args[1]} of {node.args[0].target}"
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    inner = [path.removeprefix(_PREFIX) for path in paths if path.startswith(_PREFIX)]
    options = {name: convert(x) for name, x in node.kwargs.items() if name not in _STORAGE}
    dtype = getattr(node.meta.get("val"), "dtype", None)
    dtype = dtype and jnp.dtype(str(dtype).removeprefix("torch."))
    return Call(kind, inner[-1] if inner else node.name, function, args, options, node.name, dtype)
