"""Imports an ONNX file, and checks the result against ONNX Runtime."""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._extras import require
from uc_jax._tracing import host_only
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.importing import checking
from uc_jax.networks.importing.onnx_operations import BEFORE_OPSET_13, OPERATIONS
from uc_jax.networks.importing.onnx_weights import (
    count_copies,
    readers_of,
    with_weights,
    without_fitted_attributes,
)
from uc_jax.networks.importing.program import Call, Input, Translation, Variable, arrange, needed
from uc_jax.networks.importing.scalars import learnt_scalars
from uc_jax.networks.importing.source import Source, failing_as, in_batches
from uc_jax.networks.mlp import Params

_STANDARD = ("", "ai.onnx")
# With no example, the length of an axis that the file leaves open.
_OPEN_LENGTH = 32
_OLDEST_OPSET = 7
# What exporters call a number from the model's code. A parameter or a buffer keeps its own name.
_MADE_UP_NAME = re.compile(
    r"(?i)^(val_\d|scalar_tensor|lifted_tensor|convert_element)|const|/[xy]:0$"
)


@host_only("the function that it returns")
def from_onnx(path: str | os.PathLike[str], example: Any = None) -> tuple[ApplyFn, Params]:
    """Converts an ONNX file to a JAX function and its weights.

    It needs the packages `onnx` and `onnxruntime`. The result is compared with ONNX Runtime as
    `from_torch`'s is with PyTorch, now and later on your points. Each operation runs in a
    `jax.named_scope` with its node's name. An opset before 7 is converted first.

    Exporters store equal arrays once, and some tied ones twice, so `parameter_count` and the
    parameter norms count as follows. An array of one value that several layers share counts for
    each. A matrix that is stored again, perhaps transposed, counts once, as does a class token that
    is stored for each example. With `--init_params`, another export's arrays are matched by the
    operations that read them.

    Args:
        path: the `.onnx` file, with any external data beside it. The first axis of each input is
            the batch. The logits are the only float output, the one named `logits`, or the input
            of a `ZipMap`.
        example: a batch of inputs to compare on. For several inputs, a dict by their names in
            the file, or a tuple in its order. By default it is random, with 32 for any open length.

    Returns:
        `(apply_fn, params)`. `apply_fn(params, x)` gives the file's output for any batch size: if
        the file fixes one, its reshapes are freed, or else it is mapped over groups of that size.
        `params["params"]` has the float arrays by their names in the file, and
        `params["batch_stats"]` those of `BatchNormalization`'s statistics and of `Scaler`, if there
        are any. Integers, masks that hold minus infinity or the lowest float, and single numbers
        other than a layer's weight or bias are constants of the function.

    Raises:
        InputError: if operators are unknown, the outputs do not match or depend on the rest of the
            batch, the file is in training mode or has 16-bit weights, or it is not clear what the
            logits are.
    """
    onnx, runtime = require("onnx", "this model"), require("onnxruntime", "this model")
    model = _load(onnx, path)
    program, params, fixed, facts = _translated(onnx, model)
    given = _random(program.inputs) if example is None else checking.as_numpy(example)
    rows = [checking.probe(np.asarray(x), fixed) for x in arrange(program.inputs, given)]
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # The session outlives this call, and its idle threads must leave the cores to JAX.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    failure = f"ONNX Runtime cannot run {path} on "
    inputs = "random inputs, so give an example" if example is None else "the example"
    with failing_as(failure + inputs):
        session = runtime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        run = functools.partial(in_batches, functools.partial(_reference, session, program), fixed)
        expected = run(rows)
    types = [x.dtype for x in program.inputs]
    is_double = np.dtype(float) in types or any(
        x.data_type == onnx.TensorProto.DOUBLE for x in model.graph.initializer
    )
    source = Source(run=failing_as(failure + "the points")(run), is_double=is_double, **facts)
    return checking.checked(program, params, rows, expected, fixed, source)


def _translated(onnx: Any, model: Any) -> tuple[Translation, Params, int | None, dict[str, Any]]:
    """The program, its weights, the batch size if the file fixes one, and fields of a `Source`."""
    graph, opset = model.graph, _opset(model)
    arrays = {tensor.name: _array(onnx, tensor) for tensor in graph.initializer}
    held = {name: name for name in arrays if not _MADE_UP_NAME.search(name)}
    # Old files list their weights among the inputs.
    declared = [value for value in graph.input if value.name not in arrays]
    inputs = [_input(onnx, value) for value in declared]
    nodes = []
    for node in (_node(onnx, node, opset) for node in graph.node):
        if node.kind == "Constant":
            (value,) = node.options.values()
            arrays[node.writes[0]] = _in_float32(np.asarray(value))
        else:
            node, taken = without_fitted_attributes(node)
            nodes.append(node)
            arrays |= taken
    output = graph.output[0].name
    program, params = with_weights(inputs, arrays, needed(nodes, output), output)
    learnt = learnt_scalars(program, held)
    modules = {
        node.output[0]: entry.value
        for node in graph.node
        for entry in node.metadata_props
        if entry.key == "pkg.torch.onnx.name_scopes"
    }
    copies, counted = count_copies(program, params["params"], modules)
    facts: dict[str, Any] = {"learnt": tuple(learnt.values()), "copies": copies, "counted": counted}
    facts["readers"] = readers_of(program)
    program = program._replace(learnt=frozenset(learnt.keys() & program.constants.keys()))
    sizes = [value.type.tensor_type.shape.dim[0].dim_value for value in declared]
    return program, params, max([0, *sizes]) or None, facts


def _load(onnx: Any, path: Any) -> Any:
    """The model, in an opset that ONNX Runtime runs, with the logits as its only output."""
    with failing_as(f"{path} cannot be read as ONNX"):
        model = onnx.load(os.fspath(path), format="protobuf")
    if not model.graph.input or not model.graph.output:
        raise InputError(f"{path} holds no ONNX graph with inputs and outputs")
    if model.functions:
        model = require("onnx.inliner", "this model").inline_local_functions(model)
    if 0 < (opset := _opset(model)) < _OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        except Exception as error:
            raise InputError(
                f"{path} has opset {opset}, and cannot be converted ({_checks.first_line(error)}): "
                f"export it with opset {_OLDEST_OPSET} or later"
            ) from error
    output = _output(onnx, model.graph)
    del model.graph.output[:]
    model.graph.output.add().name = output
    return model


def _opset(model: Any) -> int:
    return max((x.version for x in model.opset_import if x.domain in _STANDARD), default=0)


def _output(onnx: Any, graph: Any) -> str:
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT16)
    names = [x.name for x in graph.output if x.type.tensor_type.elem_type in floats]
    # A ZipMap turns the classes' scores into a list of dicts.
    names = names or [node.input[0] for node in graph.node if node.op_type == "ZipMap"]
    if len(names) != 1 and "logits" not in names:
        raise InputError(
            f"the model's outputs are {', '.join(repr(x.name) for x in graph.output)}, and it is "
            "not clear what the logits are: export one float output, or name one 'logits'"
        )
    return "logits" if "logits" in names else names[0]


def _input(onnx: Any, value: Any) -> Input:
    tensor = value.type.tensor_type
    if not tensor.shape.dim or tensor.elem_type == onnx.TensorProto.STRING:
        raise InputError(f"input {value.name!r} must be an array of numbers with a batch axis")
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim[1:])
    return Input(
        value.name, value.name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape
    )


def _node(onnx: Any, node: Any, opset: int) -> Call:
    kind = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
    function = (BEFORE_OPSET_13 if opset < 13 else {}).get(kind) or OPERATIONS.get(kind)
    options = {each.name: _attribute(onnx, each) for each in node.attribute}
    args = [Variable(name) if name else None for name in node.input]
    while args and args[-1] is None:
        args.pop()
    scope, outputs = node.name or node.output[0], node.output[0]
    if kind == "Cast":
        options["to"] = onnx.helper.tensor_dtype_to_np_dtype(options["to"])
    if kind == "Split":
        options["num_outputs"], outputs = len(node.output), tuple(node.output)
    elif kind == "Resize" and opset < 11:
        function = OPERATIONS["Upsample"]
    elif function is None or kind == "ai.onnx.ml.LinearClassifier":
        outputs = tuple(node.output)
    return Call(kind, scope, function, args, options, outputs)


def _attribute(onnx: Any, attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(onnx, value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _array(onnx: Any, tensor: Any) -> np.ndarray:
    if tensor.data_type in (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16):
        raise InputError(f"{tensor.name!r} has 16 bits, too few to check: export it in float32")
    return _in_float32(onnx.numpy_helper.to_array(tensor))


def _in_float32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype == np.float64 else array


def _random(inputs: Sequence[Input]) -> tuple[np.ndarray, ...]:
    """Floats in [0, 1), and integers that are 0 or 1, which suit both tokens and masks."""
    generator, arrays = np.random.default_rng(0), []
    for spec in inputs:
        x = generator.random((4, *(size or _OPEN_LENGTH for size in spec.shape)))
        arrays.append((x if np.dtype(spec.dtype).kind == "f" else x < 0.75).astype(spec.dtype))
    return tuple(arrays)


def _reference(session: Any, program: Translation, rows: Sequence[np.ndarray]) -> np.ndarray:
    """ONNX Runtime's output on one batch."""
    feed = {spec.name: x.astype(spec.dtype) for spec, x in zip(program.inputs, rows, strict=True)}
    (result,) = session.run([program.output], feed)
    if result.shape[:1] != rows[0].shape[:1]:
        raise ValueError(f"its output has shape {result.shape} for a batch of {len(rows[0])}")
    return result
