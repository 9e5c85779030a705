"""An imported model as a list of JAX operations, and the interpreter that runs it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import separate_sums
from uc_jax.networks.importing.operations import cast
from uc_jax.networks.mlp import Params


@dataclasses.dataclass(frozen=True)
class Variable:
    """An argument that is an input, a weight, a constant, or the result of an earlier node."""

    name: str


class Call(NamedTuple):
    """One call, `outputs = function(*args, **options)`.

    Attributes:
        kind: the operation's name in the source framework.
        scope: where it stands in the user's model: a module's path, or an ONNX node's name.
        function: its JAX version, or None if there is none.
        args: nested lists of `Variable`s and literals.
        options: keyword arguments, likewise.
        outputs: the name of the result, or a name for each entry of a sequence of results.
        dtype: the result's dtype, if the source records it.
    """

    kind: str
    scope: str
    function: Callable[..., Any] | None
    args: list[Any]
    options: dict[str, Any]
    outputs: str | tuple[str, ...]
    dtype: Any = None

    @property
    def operation(self) -> str:
        """The kind in either framework's terms: `aten.add.Tensor` and `Add` are both "add"."""
        return self.kind.lower().removeprefix("aten.").partition(".")[0]

    @property
    def reads(self) -> set[str]:
        return {
            x.name for x in jax.tree.leaves((self.args, self.options)) if isinstance(x, Variable)
        }

    @property
    def writes(self) -> tuple[str, ...]:
        return (self.outputs,) if isinstance(self.outputs, str) else self.outputs


class Input(NamedTuple):
    """An input's name for the user, its name in the program, its dtype, and one example's shape.

    An axis of any length is None in `shape`.
    """

    name: str
    value: str
    dtype: Any
    shape: tuple[int | None, ...]


class Translation(NamedTuple):
    """A model whose weights are arguments.

    Attributes:
        inputs: the model's inputs, in order.
        weights: for each value that is a weight, its collection and its name in `params`.
        constants: NumPy arrays that are part of the function.
        nodes: the operations, in an order in which they can run.
        output: the name of the logits.
        learnt: the constants that are single numbers, and may have been learnt.
        check: refuses arrays of shapes for which the operations do not hold.
    """

    inputs: list[Input]
    weights: dict[str, tuple[str, str]]
    constants: dict[str, np.ndarray]
    nodes: list[Call]
    output: str
    learnt: frozenset[str] = frozenset()
    check: Callable[[Sequence[jax.Array]], None] = lambda arrays: None

    def run(self, params: Params, arrays: Sequence[jax.Array]) -> jax.Array:
        """The output, for an array for each of `inputs`."""
        self.check(arrays)
        values: dict[str, Any] = dict(self.constants)
        # JAX would take a NumPy scalar for a number in the code, and not for an array from outside.
        values |= {x: jnp.asarray(values[x].ravel()).reshape(values[x].shape) for x in self.learnt}
        values |= {key: jnp.asarray(params[x][name]) for key, (x, name) in self.weights.items()}
        values |= {spec.value: array for spec, array in zip(self.inputs, arrays, strict=True)}
        last_reader = {name: node for node in self.nodes for name in node.reads}
        # Both frameworks broadcast and promote freely, whatever the caller has told JAX.
        with separate_sums(), numpy_semantics():
            for node in self.nodes:
                values |= _evaluate(node, values)
                # Outside jit, every activation would otherwise stay in memory.
                for name in node.reads - {self.output}:
                    if last_reader[name] is node:
                        del values[name]
        return jnp.asarray(values[self.output])


@contextlib.contextmanager
def numpy_semantics() -> Iterator[None]:
    """Lets the same code run on NumPy's and JAX's arrays, whatever the caller's settings."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
        np.errstate(all="ignore"),
    ):
        yield


def needed(nodes: Sequence[Call], output: str) -> list[Call]:
    """The nodes that `output` depends on. Refuses, all at once, those with no JAX version."""
    wanted, kept = {output}, []
    for node in reversed(nodes):
        if wanted.intersection(node.writes):
            wanted |= node.reads
            kept.append(node)
    if unknown := {node.kind: node.scope for node in kept if node.function is None}:
        listed = ", ".join(f"{kind} (at {scope})" for kind, scope in sorted(unknown.items()))
        raise InputError(f"the model uses operations that cannot be imported: {listed}")
    return kept[::-1]


def read_as_sizes(nodes: Sequence[Call]) -> set[str]:
    """The values that say how far to resize, which are floats and no weights."""
    found: set[str] = set()
    for node in reversed(nodes):
        if node.kind in ("Resize", "Upsample"):
            found |= node._replace(args=node.args[1:]).reads
        elif node.kind != "Shape" and found.intersection(node.writes):
            found |= node.reads
    return found


def in_order(inputs: Sequence[Input], x: Any) -> list[Any]:
    """Lists an array, a tuple or a dict of them in the order of `inputs`."""
    names = [spec.name for spec in inputs]
    if isinstance(x, Mapping):
        if set(x) != set(names):
            raise InputError(f"the model's inputs are {_listed(names)}, not {_listed(x)}")
        x = tuple(x[name] for name in names)
    arrays = list(x) if isinstance(x, tuple) else [x]
    if len(arrays) != len(inputs):
        raise InputError(
            f"the model's inputs are {_listed(names)}: give a dict or a tuple with an array "
            f"for each, not {len(arrays)}"
        )
    return arrays


def arrange(inputs: Sequence[Input], x: Any) -> list[jax.Array]:
    """The arrays of `in_order`, with their shapes checked, in the dtypes of `inputs`."""
    arrays = [jnp.asarray(array) for array in in_order(inputs, x)]
    for spec, array in zip(inputs, arrays, strict=True):
        shape = (*arrays[0].shape[:1], *spec.shape)
        pairs = zip(shape, array.shape, strict=False)
        if array.ndim != 1 + len(spec.shape) or any(a not in (None, b) for a, b in pairs):
            wanted = ", ".join(["batch", *(str(size or "any") for size in spec.shape)])
            raise InputError(f"input {spec.name!r} must have shape ({wanted}), not {array.shape}")
        if jnp.issubdtype(array.dtype, jnp.floating) and np.dtype(spec.dtype).kind != "f":
            raise InputError(f"input {spec.name!r} must hold integers, not {array.dtype}")
    return [cast(array, spec.dtype) for spec, array in zip(inputs, arrays, strict=True)]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _evaluate(node: Call, values: dict[str, Any]) -> dict[str, Any]:
    args, options = jax.tree.map(
        lambda x: values[x.name] if isinstance(x, Variable) else x, (node.args, node.options)
    )
    assert node.function is not None
    try:
        with jax.named_scope(node.scope):
            result = node.function(*args, **options)
            if isinstance(node.outputs, str):
                return {node.outputs: result if node.dtype is None else cast(result, node.dtype)}
            return dict(zip(node.outputs, result, strict=True))
    except OverflowError as error:
        raise InputError(
            f"{node.kind} (at {node.scope}) needs 64-bit integers: set JAX_ENABLE_X64=1"
        ) from error
    except (TypeError, ValueError, IndexError, NotImplementedError) as error:
        reason = error if isinstance(error, InputError) else _checks.first_line(error)
        raise InputError(f"{node.kind} (at {node.scope}) cannot be computed: {reason}") from error
