"""How each primitive that takes the input becomes nodes. One without a rule becomes opaque."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _xp as xp
from uc_jax._jax import jit_by_jaxpr
from uc_jax.data.several import UNPACKING
from uc_jax.graph import moves, steps
from uc_jax.graph.activations import OPERATIONS, Expression
from uc_jax.graph.affine import Affine, Array, Dense, Embedding
from uc_jax.graph.conv import Axis, Conv
from uc_jax.graph.flow import Builder, Constant, Flow, Operand, origin, row_major
from uc_jax.graph.program import Operation
from uc_jax.graph.structure import StructureError

UNCHANGED = ("copy", "device_put", "name", "sharding_constraint", "stop_gradient")
REDUCTIONS: dict[str, Callable[..., Any]] = {"reduce_sum": np.sum, "reduce_max": np.max}
REARRANGEMENTS = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
# The primitives that `on_host` computes.
ON_HOST = {*OPERATIONS, *REDUCTIONS, *REARRANGEMENTS, *UNCHANGED}
# Identifying an activation takes time quadratic in its length.
_LONGEST_ACTIVATION = 48


def follow(builder: Builder, operation: Operation, operands: Sequence[Operand]) -> list[Flow]:
    """Applies an operation to operands of which at least one depends on the input."""
    if any(jnp.issubdtype(x.dtype, jax.dtypes.extended) for x in operation.avals):
        raise StructureError(f"`{operation.name}` makes random numbers from the input")
    if all(x.size and not jnp.issubdtype(x.dtype, jnp.complexfloating) for x in operation.avals):
        if moves.is_move(operation, operands):
            return moves.move(builder, operation, operands)
        rule = _RULES.get(operation.name)
        if rule and (found := rule(builder, operation, *operands)) is not None:
            return [found]
    return _opaque(builder, operation, operands)


def on_host(operation: Operation, *operands: Any) -> np.ndarray:
    """The result of one of `ON_HOST`, with no program to compile. Its arithmetic is in float64."""
    name, params = operation.name, operation.params
    if name in REARRANGEMENTS:
        return moves.moved(operation, *operands)[0]
    if name in UNCHANGED:
        return operands[0]
    exact = [np.asarray(x, float) for x in operands]
    if name in REDUCTIONS:
        return REDUCTIONS[name](*exact, axis=tuple(params["axes"]))
    result = OPERATIONS[name](*exact, *[params["y"]] if name == "integer_pow" else [])
    return np.broadcast_to(result, operation.result.shape)


def is_one_tensor(flows: Sequence[Flow]) -> bool:
    """Whether these are all elementwise functions of the same tensor."""
    first = flows[0]
    return all(x.node == first.node and np.array_equal(x.layout, first.layout) for x in flows[1:])


def _opaque(builder: Builder, operation: Operation, operands: Sequence[Operand]) -> list[Flow]:
    """An operation with no rule: a node for each output, which can only be evaluated."""
    flows = [x for x in operands if isinstance(x, Flow)]
    attention = operation.name == "dot_general" and len(flows) == 2
    name = "attention (`dot_general`)" if attention else f"`{operation.name}`"
    kind: steps.Kind = "product" if attention else "opaque"
    weights = origin([x for x in operands if isinstance(x, Constant)])["weights"]
    types = [operation.avals[i].dtype for i, x in enumerate(operands) if isinstance(x, Flow)]

    def step(output: int) -> steps.Step:
        def on_example(tensors: list[jax.Array]) -> jax.Array:
            given = iter(tensors)
            arguments = (next(given) if isinstance(x, Flow) else x.value for x in operands)
            return operation.run(*arguments)[output].ravel()

        def apply(*batches: Array) -> Array:
            each = zip(batches, flows, types, strict=True)
            tensors = [x[:, flow.layout].astype(dtype) for x, flow, dtype in each]
            # `vmap` has no rule for some primitives.
            found = jit_by_jaxpr(functools.partial(jax.lax.map, on_example))(tensors)
            found = found if isinstance(batches[0], jax.Array) else np.asarray(found)
            return found.astype(complex if xp.iscomplexobj(found) else float)

        return steps.Step(name, kind, math.inf, apply, weights=weights)

    outputs = enumerate(operation.equation.outvars)
    return [builder.add(step(index), flows, x.aval.shape) for index, x in outputs]


def _elementwise(builder: Builder, operation: Operation, *operands: Operand) -> Flow | None:
    name, result = operation.name, operation.result
    flows = [x for x in operands if isinstance(x, Flow)]
    constants = [x for x in operands if isinstance(x, Constant)]
    converts = name == "convert_element_type"
    if converts and operation.scope == UNPACKING:
        return flows[0]
    if np.issubdtype(result.dtype, np.integer) or (converts and result.dtype == bool):
        return None
    if converts and operation.avals[0].dtype != bool:
        return flows[0]
    if not is_one_tensor(flows):
        return _join(builder, name, flows, result.shape)
    if all(x.number is not None for x in constants):
        parts: list[Any] = [x.expression if isinstance(x, Flow) else x.number for x in operands]
        parts += [operation.params["y"]] if name == "integer_pow" else []
        length = 1 + max(flow.expression.length for flow in flows)
        flow = flows[0]._replace(expression=Expression(name, tuple(parts), length, builder.scope))
        flow = builder.settled(flow) if length >= _LONGEST_ACTIVATION else flow
        return _broadcast(builder, flow, result.shape)
    first = operands[0] is flows[0]
    if name not in ("add", "sub", "mul", "div") or (name == "div" and not first):
        return None
    flow = _broadcast(builder, flows[0], result.shape)
    return builder.diagonal(name, flow, constants[0], first=first)


def _broadcast(builder: Builder, flow: Flow, shape: Sequence[int]) -> Flow:
    if flow.layout.size == math.prod(shape):
        return flow._replace(layout=flow.layout.reshape(shape))
    return builder.arranged(flow, row_major(shape))


def _join(builder: Builder, name: str, flows: list[Flow], shape: Sequence[int]) -> Flow | None:
    """A sum, difference or product of two branches."""
    if name not in ("add", "sub", "mul"):
        return None
    if name == "sub":
        flows[1] = flows[1]._replace(expression=Expression("neg", (flows[1].expression,)))
    whole = (flow.layout.reshape(shape) for flow in flows if flow.layout.size == math.prod(shape))
    layout = next(whole, row_major(shape))
    parts = [builder.arranged(flow, layout) for flow in flows]
    step = steps.GATE if name == "mul" else steps.SUM
    return builder.add(step, parts, shape)._replace(layout=layout)


def _dot(builder: Builder, operation: Operation, *operands: Any) -> Flow | None:
    side = int(isinstance(operands[1], Flow))
    flow, constant = operands[side], operands[1 - side]
    if isinstance(constant, Flow):
        return None
    summed, batched = operation.params["dimension_numbers"]
    own, other = ([*batched[each], *summed[each]] for each in (side, 1 - side))
    groups, count = (math.prod(flow.layout.shape[i] for i in x[side]) for x in (batched, summed))
    array = builder.array(constant)
    kernel = array.transpose(*other, *(i for i in range(array.ndim) if i not in other))
    kernel = kernel.reshape(groups, count, -1).swapaxes(0, 1).reshape(count, -1)
    layout = np.moveaxis(flow.layout, own, range(-len(own), 0)).reshape(-1, groups * count)
    common = _without_bias(builder, kernel, constant)
    if len(layout) == groups == 1:
        in_order = np.array_equal(layout[0], row_major([count]))
        layer: Affine = Dense(kernel=kernel if in_order else kernel[layout[0].argsort()], **common)
    else:
        flow = builder.in_order(flow._replace(layout=layout))
        layer = Conv(kernel=kernel[None], axes=(Axis(len(layout)),), groups=groups, **common)
    result = builder.add(layer, [flow], (len(layout), groups, kernel.shape[1] // groups))
    layout = result.layout.transpose((1, 2, 0) if side else (1, 0, 2))
    return result._replace(layout=layout.reshape(operation.result.shape))


def _conv(builder: Builder, operation: Operation, flow: Operand, constant: Operand) -> Flow | None:
    params = operation.params
    if isinstance(flow, Constant) or isinstance(constant, Flow) or params["batch_group_count"] > 1:
        return None
    given, weights, out = params["dimension_numbers"]
    kernel = builder.array(constant).transpose(*weights[2:], weights[1], weights[0])
    flow = builder.in_order(flow, (given[0], *given[2:], given[1]))
    frames, *sizes, _ = flow.layout.shape
    before, after = zip(*params["padding"], strict=True) if sizes else ((), ())
    fields = sizes, kernel.shape[:-2], params["window_strides"], before, after
    each = zip(*fields, params["rhs_dilation"], params["lhs_dilation"], strict=True)
    axes = [Axis(*map(int, numbers)) for numbers in each]
    # One example may be several images, such as a video's frames.
    if frames > 1 or not axes:
        axes, kernel = [Axis(frames), *axes], kernel[None]
    common = _without_bias(builder, kernel, constant)
    layer = Conv(kernel=kernel, axes=tuple(axes), groups=params["feature_group_count"], **common)
    order = out[0], *out[2:], out[1]
    result = builder.add(layer, [flow], [operation.result.shape[axis] for axis in order])
    return result._replace(layout=result.layout.transpose(np.argsort(order)))


def _embedding(builder: Builder, operation: Operation, table: Operand, ids: Operand) -> Flow | None:
    """A `gather` of whole rows of a matrix."""
    if isinstance(table, Flow) or isinstance(ids, Constant) or np.ndim(table.value) != 2:
        return None
    numbers, features = operation.params["dimension_numbers"], np.shape(table.value)[1]
    rows = tuple(operation.params["slice_sizes"]) == (1, features) and numbers.offset_dims
    if not rows or numbers.start_index_map[0] or numbers.operand_batching_dims:
        return None
    tokens = builder.in_order(builder.taken(ids, ids.layout[..., 0]))
    kernel, positions = builder.array(table), tokens.layout.size
    layer = Embedding(kernel=kernel, positions=positions, **_without_bias(builder, kernel, table))
    shape, axis = list(operation.result.shape), numbers.offset_dims[-1]
    result = builder.add(layer, [tokens], [*shape[:axis], *shape[axis + 1 :], features])
    return result._replace(layout=np.moveaxis(result.layout, -1, axis))


def _pool(builder: Builder, operation: Operation, flow: Flow) -> Flow | None:
    params, shape = operation.params, flow.layout.shape
    if "axes" in params:
        window = strides = [size if i in params["axes"] else 1 for i, size in enumerate(shape)]
        padding = [(0, 0)] * len(shape)
    else:
        window, strides = params["window_dimensions"], params["window_strides"]
        padding = params["padding"]
        if {*params["base_dilation"], *params["window_dilation"]} != {1} or np.min(padding) < 0:
            return None
    step = steps.pool(operation.name.endswith("max"), shape, window, strides, padding)
    return builder.add(step, [builder.in_order(flow)], operation.result.shape)


def _unchanged(builder: Builder, operation: Operation, flow: Flow, *others: Operand) -> Flow | None:
    return None if others else flow


def _without_bias(builder: Builder, kernel: Array, source: Constant) -> dict[str, Any]:
    """The other fields of a layer whose `kernel` is arranged from `source`."""
    return {"bias": builder.array(Constant(np.zeros(kernel.shape[-1]))), **origin([source])}


_RULES: dict[str, Callable[..., Flow | None]] = {
    "dot_general": _dot,
    "conv_general_dilated": _conv,
    "gather": _embedding,
    **dict.fromkeys(OPERATIONS, _elementwise),
    **dict.fromkeys(["reduce_window_max", "reduce_window_sum", "reduce_max", "reduce_sum"], _pool),
    **dict.fromkeys(UNCHANGED, _unchanged),
}
