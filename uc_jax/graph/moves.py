"""Operations that only copy entries: reshaping, slicing, padding, repeating and concatenating."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from uc_jax import _xp as xp
from uc_jax.graph import steps
from uc_jax.graph.flow import Builder, Constant, Flow, Operand, origin, row_major
from uc_jax.graph.program import Operation
from uc_jax.networks.function import MOVES

# For each, how many of the first operands are copied from. The others are indices.
_SOURCES = dict.fromkeys([*MOVES, "concatenate", "split", "stack", "tile", "unstack"]) | {
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
    "gather": 1,
}
_INDEXING = dataclasses.replace(
    steps.elementwise("indexing", "linear", 1.0, xp.positive), closed_over=True
)


def is_move(operation: Operation, operands: Sequence[Operand]) -> bool:
    """Whether it copies entries, from places that do not depend on the input or the weights."""
    if operation.name not in _SOURCES:
        return False
    indices = operands[_SOURCES[operation.name] or len(operands) :]
    constants = [x for x in operands if isinstance(x, Constant) and x.is_literal]
    finite = all(np.isfinite(x.exact).all() for x in constants)
    return finite and all(
        isinstance(x, Constant) and not (x.weights or isinstance(x.value, jax.core.Tracer))
        for x in indices
    )


def moved(operation: Operation, *arrays: np.ndarray) -> list[np.ndarray]:
    """Applies a move to arrays on the host. The commonest need no compiled program."""
    if operation.keeps_order():
        return [arrays[0].reshape(operation.result.shape)]
    if operation.name == "broadcast_in_dim":
        axes, shape = operation.params["broadcast_dimensions"], operation.result.shape
        padded = arrays[0].reshape(*arrays[0].shape, *[1] * (len(shape) - len(axes)))
        return [np.broadcast_to(np.moveaxis(padded, range(len(axes)), axes), shape)]
    if operation.name == "transpose":
        return [arrays[0].transpose(operation.params["permutation"])]
    if operation.name == "gather":
        equation = operation.equation.replace(params=operation.params | {"fill_value": -1})
        operation = operation._replace(equation=equation)
    with jax.ensure_compile_time_eval():
        return [np.asarray(x) for x in operation.run(*arrays)]


def move(builder: Builder, operation: Operation, operands: Sequence[Operand]) -> list[Flow]:
    """Reads a move by applying it to the indices of its operands' entries, the flows' first."""
    count = _SOURCES[operation.name] or len(operands)
    flows = [x for x in operands if isinstance(x, Flow)]
    whole, layouts = (flows[0], [flows[0].layout]) if len(flows) == 1 else _joined(builder, flows)
    numbered, fills, end = [], [], whole.layout.size
    for operand in operands[:count]:
        if isinstance(operand, Flow):
            numbered.append(layouts.pop(0))
        elif operand.number == 0:
            numbered.append(np.full(np.shape(operand.value), -1, np.int32))
        else:
            numbered.append(end + row_major(np.shape(operand.value)))
            end += numbered[-1].size
            fills.append(operand)
    indices = [x for x in operands[count:] if isinstance(x, Constant)]
    found = moved(operation, *numbered, *(x.value for x in indices))
    if any(x.closed_over for x in indices):
        # A step of its own, even for a permutation, so that a certificate sees it.
        whole = builder.add(_INDEXING, [whole], [whole.layout.size])
    return [_filled(builder, whole, index, fills) for index in found]


def _joined(builder: Builder, flows: Sequence[Flow]) -> tuple[Flow, list[np.ndarray]]:
    """One vector that holds the units of all the flows, and each flow's layout in it."""
    settled = [builder.settled(flow) for flow in flows]
    sources = [_before_rearranging(builder, flow) for flow in settled]
    # Slices of one tensor, as in circular padding, are no branches.
    if len({node for node, _ in sources}) == 1:
        node = sources[0][0]
        return Flow(node, row_major([builder.nodes[node].units])), [x for _, x in sources]
    ends = np.cumsum([0, *(flow.layout.size for flow in settled)]).tolist()
    whole = builder.add(steps.CONCATENATION, settled, [ends[-1]])
    return whole, [flow.layout + start for flow, start in zip(settled, ends, strict=False)]


def _before_rearranging(builder: Builder, flow: Flow) -> tuple[int, np.ndarray]:
    node, layout = flow.node, flow.layout
    while node and (index := getattr(builder.nodes[node].op, "index", None)) is not None:
        node, layout = builder.nodes[node].inputs[0], np.where(layout < 0, layout, index[layout])
    return node, layout


def _narrowed(builder: Builder, whole: Flow, index: np.ndarray) -> tuple[Flow, np.ndarray]:
    """Skips a concatenation if `index` reads only one of its parts, such as a scan's last step."""
    node, units = _before_rearranging(builder, whole._replace(layout=index))
    if builder.nodes[node].op is not steps.CONCATENATION or units.min() < 0:
        return whole, index
    parts = builder.nodes[node].inputs
    starts = np.cumsum([0, *(builder.nodes[part].units for part in parts)])
    first, last = np.searchsorted(starts, [units.min(), units.max()], side="right") - 1
    if first != last:
        return whole, index
    part = Flow(parts[first], row_major([builder.nodes[parts[first]].units]), whole.expression)
    return part, units - int(starts[first])


def _filled(builder: Builder, whole: Flow, index: np.ndarray, fills: Sequence[Constant]) -> Flow:
    """Takes `index`. Entries from constants, such as a class token, become zeros plus a bias."""
    if not fills:
        return builder.taken(*_narrowed(builder, whole, index))
    size = whole.layout.size
    arrays = [builder.array(x).ravel() for x in (Constant(np.zeros(1)), *fills)]
    shift = xp.concatenate(arrays)[np.maximum(index - size + 1, 0)]
    flow = builder.taken(whole, np.where(index < size, index, -1))
    return builder.diagonal("add", flow, Constant(shift, **origin(fills)))
