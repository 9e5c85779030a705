"""A user's `apply_fn` and parameters as a `Model`, which compiles once and runs in batches."""

import copy
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun, jaxprs_in_params

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import accelerator_bytes, paced, trace_afresh
from uc_jax._sharding import Spread, unsharded
from uc_jax.networks.mlp import Params
from uc_jax.networks.rewriting import at_full_precision, find_logits
from uc_jax.networks.statistics import find_statistics, is_optimizer_state, path_name

ApplyFn = Callable[[Params, jax.Array], Any]

MAX_WEIGHTS = 3 * 10**8
# Primitives that only rearrange or pad entries, without arithmetic.
MOVES = ("broadcast_in_dim", "pad", "reshape", "rev", "slice", "squeeze", "transpose")
# A real logit keeps its sign over this many random weight draws with probability about 2^-32.
_SIGN_TRIALS = 32


class NotFinite(InputError):
    """The weights or the outputs hold a NaN or an infinity, as after training has diverged."""


class NamedWeights:
    """The floating-point leaves of a parameter tree, checked to be finite.

    Args:
        params: the parameter tree.
        statistics: glob patterns of the running statistics' paths. By default they are detected.

    Attributes:
        weights: the leaves, by their paths.
        statistics: the paths of those that are running statistics.
    """

    def __init__(self, params: Params, statistics: Sequence[str] | None = None) -> None:
        self.weights = named_weights("params", params)
        self.statistics = find_statistics(params, self.weights, statistics)

    @property
    def trained(self) -> dict[str, jax.Array]:
        """The weights, excluding running statistics and optimizer state."""
        return {
            name: array
            for name, array in self.weights.items()
            if name not in self.statistics and not is_optimizer_state(name)
        }

    def having(self, params: Params, what: str) -> Self:
        """The same with another tree of the same shapes, which error messages call `what`."""
        weights = named_weights(what, params)
        for name in sorted(self.weights.keys() | weights.keys()):
            shapes = [
                tree[name].shape if name in tree else None for tree in (self.weights, weights)
            ]
            if shapes[0] != shapes[1]:
                ours, theirs = ("is missing" if x is None else f"has shape {x}" for x in shapes)
                own = "the first weights" if what == "params" else "params"
                raise InputError(f"{name!r} {ours} in {own}, but {theirs} in {what}")
        pairs = ((name, weights[name], own.dtype) for name, own in self.weights.items())
        return self.replacing({name: x if x.dtype == to else x.astype(to) for name, x, to in pairs})

    def replacing(self, changes: dict[str, Any]) -> Self:
        """The same with the weights of these names replaced."""
        changed = copy.copy(self)
        changed.weights = self.weights | changes
        return changed


class Model(NamedWeights):
    """A user's function with its weights, and the programs that are compiled from it.

    The function is traced once for each shape, so a `Model` and its copies keep what it closed over
    at that time. A new `Model` traces again, and compiles only what no earlier one has.

    Args:
        apply_fn: maps `(params, batch)` to an array with a row for each point.
        params: the parameter tree.
        probe: a batch of inputs. Its length is the batch size, unless the model is too wide for
            that on this device.
        statistics: as for `NamedWeights`.
        trial: whether to check it by a run on the probe, which the package's own models can skip.

    Attributes:
        batch_size: the number of points that run at once.
        point_entries: a point's share of the entries of the largest value that it computes.
        rounding: the name of the dtype that the model computes in, if coarser than float32.
        tolerance: the relative error that rounding may cause.
    """

    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Params,
        probe: np.ndarray,
        statistics: Sequence[str] | None = None,
        *,
        trial: bool = True,
    ) -> None:
        count = sum(map(np.size, weight_leaves(params).values()))
        _checks.at_most("the number of weights", count, MAX_WEIGHTS)
        super().__init__(params, statistics)
        self._function = of_weights(apply_fn, params)
        self._batch = jax.ShapeDtypeStruct(probe.shape, jax.typeof(probe).dtype)
        self._jaxprs: dict[Hashable, ClosedJaxpr] = {}
        self._programs: dict[Hashable, Callable[..., Any]] = {}
        steps = list(_computations(self.trace(probe).jaxpr))
        self._has_own_mesh = any("shard" in step.primitive.name for step in steps)
        values = [x.aval for step in steps for x in step.outvars]
        widest = max([1, *(value.size for value in values)])
        self.point_entries = widest / len(probe)
        self.batch_size = min(len(probe), max(2, len(probe) * batch_entries() // widest))
        types = [jnp.finfo(value.dtype) for value in values if is_float(value)]
        coarsest = max([jnp.finfo("float32"), *types], key=lambda found: float(found.eps))
        self.rounding = coarsest.dtype.name if coarsest.bits < 32 else ""
        self.tolerance = max(1e-3, 16 * float(coarsest.eps))
        self._examine(probe, trial)

    def _examine(self, probe: np.ndarray, trial: bool) -> None:
        """Refuses outputs that are not of the form that a subclass stands for."""

    def batched(self, size: int) -> Self:
        """The same function, for batches of another size."""
        changed = copy.copy(self)
        changed.batch_size = size
        return changed

    def trace(self, x: Any) -> ClosedJaxpr:
        """The jaxpr of `apply` on a batch of the shape of `x`."""
        return self._jaxpr(list(self.weights.values()), x)

    def closed_over(self) -> list[np.ndarray]:
        """Copies of the arrays that the function now reads from outside the parameter tree."""
        program = _traced(self._function, list(self.weights.values()), self._batch)
        given = (x for step in program.jaxpr.eqns for x in step.invars if isinstance(x, Literal))
        arrays = [*program.consts, *(x.val for x in given if np.ndim(x.val))]
        return [np.array(x) for x in arrays if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]

    def unused(self, x: np.ndarray) -> set[str]:
        """The paths of the weights that the function never reads."""
        program = self.trace(x).jaxpr
        read = {id(variable) for equation in program.eqns for variable in equation.invars}
        return {
            name for name, x in zip(self.weights, program.invars, strict=False) if id(x) not in read
        }

    def apply(self, weights: Sequence[jax.Array], x: Any) -> jax.Array:
        """The uncompiled function of a batch and of arrays in the order of `self.weights`."""
        (outputs,) = jaxpr_as_fun(self._jaxpr(weights, x))(*weights, x)
        return outputs

    def run(self, program: Callable[..., Any], *arguments: Any, **static: Hashable) -> Any:
        """Calls `program(model, *arguments, **static)`, compiled, and does not wait for the result.

        Args:
            program: a hashable function, traced once for this model and its copies. The `model`
                that it gets has tracers for weights. Its products are at full precision.
            *arguments: pytrees of arrays.
            **static: values that are part of the program, as the model's `batch_size` is.
        """
        return self._compiled(program, Spread(), **static)(self.weights, arguments)

    def _compiled(self, program: Callable[..., Any], spread: Spread, **static: Hashable) -> Any:
        """The program as a function of the weights, and of a tuple of its arguments."""
        if (key := (program, spread, self.batch_size, *static.items())) not in self._programs:
            # It must hold no weights, which would stay in memory for as long as any copy does.
            bare = self.replacing(dict.fromkeys(self.weights))

            def call(weights: dict[str, jax.Array], arguments: tuple[Any, ...]) -> Any:
                # A custom derivative in the model is traced only now.
                with jax.default_matmul_precision("highest"):
                    return program(bare.replacing(weights), *arguments, **static)

            call.__name__ = getattr(program, "__name__", "program")
            self._programs[key] = spread.jit(call)
        return self._programs[key]

    def forward(self, x: Any) -> jax.Array:
        """The uncompiled outputs on a batch: of shape (points, ...), and float32 or wider."""
        outputs = self.apply(list(self.weights.values()), x)
        outputs = outputs if outputs.dtype == np.float64 else outputs.astype(np.float32)
        return outputs.reshape(len(x), -1) if outputs.ndim < 2 else outputs

    def per_point(self, x: Any, read: Callable[..., Any] | None = None, *columns: Any) -> Any:
        """Runs the model on any number of points, on all devices, and waits once, at the end.

        Args:
            x: the inputs: an array, `Inputs`, or an iterator over batches of `batch_size` points,
                of which the last may be shorter. Batches that are on a device stay there.
            read: a hashable function in JAX, such as a `Loss`. `read(outputs, *columns)` gives a
                pytree of arrays with a row for each point of a batch. By default, the outputs.
            *columns: arrays with a row for each point, such as the targets.

        Returns:
            That pytree for all the points, as NumPy arrays.
        """
        size, lengths = self.batch_size, list[int]()
        x, *others = (np.asarray(z) if isinstance(z, jax.Array) else z for z in (x, *columns))

        def batches() -> Iterator[Any]:
            for part in x if isinstance(x, Iterator) else [x]:
                for start in range(0, len(part), size):
                    is_placed = isinstance(part, jax.Array) and len(part) == size
                    batch = part if is_placed else filled(part[start : start + size], size)
                    first = len(lengths) * size
                    lengths.append(min(len(part) - start, size))
                    yield batch, [filled(column[first : first + size], size) for column in others]

        spread, calls = (Spread() if self._has_own_mesh else Spread.available()).over(batches())
        forward, weights = self._compiled(Model.forward, spread), spread.shared(self.weights)
        if read and (read, spread) not in self._programs:
            self._programs[read, spread] = spread.jit(lambda _, rows: read(*rows))

        def dispatch(batch: Any, beside: list[Any]) -> Any:
            outputs = forward(weights, (batch,))
            return self._programs[read, spread](None, (outputs, *beside)) if read else outputs

        found = jax.device_get([*paced(itertools.starmap(dispatch, calls))])
        count = min([sum(lengths), *map(len, columns)])
        return jax.tree.map(lambda *rows: np.concatenate(rows)[:count], *found)

    def _jaxpr(self, weights: Sequence[Any], x: Any) -> ClosedJaxpr:
        shapes = [jax.ShapeDtypeStruct(z.shape, jax.typeof(z).dtype) for z in (*weights, x)]
        if (key := (*shapes, jnp.result_type(float))) not in self._jaxprs:
            self._jaxprs[key] = self._rewritten(_traced(self._function, shapes[:-1], shapes[-1]))
        return self._jaxprs[key]

    def _rewritten(self, program: ClosedJaxpr) -> ClosedJaxpr:
        return at_full_precision(program)


class CheckedModel(Model):
    """A `Model` that is checked to give finite outputs, which depend on one example at a time.

    Its function gives an array of shape (points,) or (points, outputs). That is taken as it is, as
    a regression's predictions must be, whatever function it ends in.

    Attributes:
        outputs: their number for each point.
        targets: the kind of `Loss.targets` that they are for.
    """

    targets = "values"

    def _examine(self, probe: np.ndarray, trial: bool) -> None:
        probe = probe[: self.batch_size]
        self.outputs = _count_outputs(self.trace(probe), len(probe))
        if trial:
            self._check(probe, self.logits(probe))

    def check(self, probe: np.ndarray) -> None:
        """Repeats, on these weights, the check that each example's outputs are its own."""
        CheckedModel._check(self, probe, self.logits(probe))

    def logits(self, x: Any) -> np.ndarray:
        """Float64 outputs of shape (points, outputs), for any `x` that `per_point` takes."""
        return self.per_point(x).astype(float)

    def _check(self, probe: np.ndarray, outputs: np.ndarray) -> None:
        """Refuses a model whose outputs depend on the rest of the batch, which no bound covers."""
        if not np.isfinite(outputs).all():
            raise NotFinite("the model gives a NaN or an infinity on the data")
        # Try half the batch, and just two examples, which change the batch statistics far more.
        backwards = np.arange(len(probe))[::-1]
        batches = backwards // 2, backwards * 2 // len(probe)
        moved = max(abs(self.logits(probe[rows]) - outputs[rows]).max() for rows in batches)
        if moved > self.tolerance * self._scale(outputs):
            raise InputError(
                "an example's outputs depend on the rest of its batch: "
                "run BatchNorm and dropout in inference mode"
            )

    def _scale(self, outputs: np.ndarray) -> float:
        """A target's mean may be far larger than its spread, and must not hide a change."""
        return np.ptp(outputs, axis=0).max() + abs(outputs).max() / 100


class Classifier(CheckedModel):
    """A `CheckedModel` that gives logits.

    Its function gives logits of shape (points, classes), or one logit for each point, whose sign is
    the class. A last softmax or sigmoid is taken off, and any other probabilities are replaced by
    their logarithms.

    Attributes:
        ends_in_probabilities: whether a last softmax or sigmoid was taken off.
    """

    targets = "classes"
    ends_in_probabilities = _ends_in_sigmoid = False
    _last: Callable[[jax.Array], jax.Array] | None = None

    def predicted(self, x: Any) -> np.ndarray:
        """The class indices that `logits` give. A single logit decides by its sign."""
        return self.per_point(x, _predicted).astype(int)

    def _check(self, probe: np.ndarray, outputs: np.ndarray) -> None:
        are_opposite = self.outputs == 2 and outputs.any() and not outputs.sum(axis=1).any()
        if self._ends_in_sigmoid and are_opposite:
            # The sigmoids of -z and z are the softmax of -z/2 and z/2.
            outputs = self._end_with(lambda z: z / 2, probe)
        elif not self.ends_in_probabilities and self._are_probabilities(probe, outputs):
            outputs = self._end_with(_logarithm, probe)
        super()._check(probe, outputs)
        if self.outputs == 1:
            self._require_both_signs(probe)

    def _scale(self, outputs: np.ndarray) -> float:
        return abs(outputs).max()

    def _rewritten(self, program: ClosedJaxpr) -> ClosedJaxpr:
        program = super()._rewritten(program)
        if found := find_logits(program):
            self.ends_in_probabilities, self._ends_in_sigmoid = True, found.before_sigmoid
            program = _retraced(found.function, program)
        if last := self._last:
            return _retraced(lambda *x: last(*jaxpr_as_fun(program)(*x)), program)
        return program

    def _end_with(self, last: Callable[[jax.Array], jax.Array], probe: np.ndarray) -> np.ndarray:
        """Applies `last` to the function's outputs from here on. Returns the probe's logits."""
        self._last, self._jaxprs, self._programs = last, {}, {}
        return self.logits(probe)

    def _are_probabilities(self, probe: np.ndarray, outputs: np.ndarray) -> bool:
        """Whether each row sums to 1, as a mixture of softmaxes does, in a model that can do so."""
        names = {equation.primitive.name for equation in _computations(self.trace(probe).jaxpr)}
        is_law = (outputs >= 0).all() and (abs(outputs.sum(axis=1) - 1) <= self.tolerance).all()
        return self.outputs > 1 and bool(is_law and names & {"div", "exp", "logistic"})

    def _require_both_signs(self, probe: np.ndarray) -> None:
        """Refuses outputs that never change sign: they are probabilities, not logits."""
        generator, found, trained = np.random.default_rng(0), self.logits(probe), self.trained
        for _ in range(_SIGN_TRIALS):
            if (found < 0).any() and (found > 0).any():
                return
            noisy = {
                name: generator.normal(0, abs(w).max(initial=1), w.shape).astype(w.dtype)
                for name, w in jax.device_get(trained).items()
            }
            x = probe * generator.choice([-1, 1], probe.shape) if is_float(probe) else probe
            found = np.append(found, self.replacing(noisy).logits(x.astype(probe.dtype)))
        # With no weights to vary, only the range of a probability tells.
        one_sign = (found < 0).any() != (found > 0).any()
        if one_sign and (trained or ((found >= 0) & (found <= 1)).all()):
            raise InputError(
                "the model ends in a sigmoid, or in something else that never changes sign: "
                "give the logit, whose sign is the class"
            )


class MultiLabelClassifier(Classifier):
    """A `Classifier` with a logit for each label, whose sign says whether that label holds."""

    targets = "labels"

    def _check(self, probe: np.ndarray, outputs: np.ndarray) -> None:
        if self.ends_in_probabilities and not self._ends_in_sigmoid:
            raise InputError(
                "the model ends in a softmax, which picks one class: for several labels, give a "
                "logit or a sigmoid for each"
            )
        CheckedModel._check(self, probe, outputs)
        self._require_both_signs(probe)


class LanguageModel(Model):
    """A `Model` that gives logits of shape (points, tokens, vocabulary).

    Attributes:
        outputs: the size of the vocabulary.
    """

    targets = "tokens"

    def _examine(self, probe: np.ndarray, trial: bool) -> None:
        shapes = [value.shape for value in self.trace(probe).out_avals]
        if len(shapes) != 1 or len(shapes[0]) != 3 or shapes[0][0] != len(probe):
            raise InputError(
                f"for next_token the model must give logits of shape ({len(probe)}, tokens, "
                f"vocabulary) for {len(probe)} documents, not {', '.join(map(str, shapes))}"
            )
        self.outputs = shapes[0][2]


#: The class of model for each kind of `Loss.targets`.
MODEL_FOR: Mapping[str, Any] = {
    kind.targets: kind for kind in (Classifier, MultiLabelClassifier, CheckedModel, LanguageModel)
}


def of_weights(apply_fn: ApplyFn, params: Params) -> Callable[[Sequence[jax.Array], Any], Any]:
    """The function of a list of the tree's `weight_leaves`, and a batch, at full precision."""
    names = list(weight_leaves(params))
    # The leaves that are not weights, such as a dropout layer's key, are passed as they are.
    others = unsharded(with_weights(params, dict.fromkeys(names, 0)))

    def apply(weights: Sequence[jax.Array], x: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return apply_fn(with_weights(others, dict(zip(names, weights, strict=True))), x)

    return apply


def trace(apply: Callable[..., Any], weights: Mapping[str, Any], x: Any) -> ClosedJaxpr:
    """The jaxpr of a result of `of_weights` up to its logits, on a batch of the shape of `x`."""
    program = _traced(apply, list(weights.values()), x)
    return _retraced(found.function, program) if (found := find_logits(program)) else program


def output_shape(apply_fn: ApplyFn, params: Params, x: Any) -> tuple[int, ...] | None:
    """That of the function's output on a batch like `x`, or None if it fails in any way."""
    weights = [in_native_order(leaf) for leaf in weight_leaves(params).values()]
    try:
        return trace_afresh(of_weights(apply_fn, params), weights, x).out_avals[0].shape
    except Exception:
        return None


def default_batch_size() -> int:
    """A CPU is fastest within its cache, and an accelerator with few launches."""
    return 4096 if accelerator_bytes() else 512


def batch_entries() -> int:
    """The most entries of any one value in a batch: 32 MB of float32, or more on a large device."""
    # A backward pass keeps some hundreds of such values.
    return max(2**23, (accelerator_bytes() or 0) // 2048)


def filled(rows: np.ndarray, size: int) -> np.ndarray:
    """A batch of `size` rows, in which those of a shorter one repeat."""
    return rows if len(rows) == size else np.resize(rows, (size, *rows.shape[1:]))


def _traced(apply: Callable[..., Any], weights: Sequence[Any], x: Any) -> ClosedJaxpr:
    try:
        return trace_afresh(apply, weights, x)
    except Exception as error:
        raise InputError(
            f"the model fails on these weights and inputs of shape {x.shape}: "
            f"{_checks.first_line(error)}"
        ) from error


def _retraced(function: Callable[..., Any], like: ClosedJaxpr) -> ClosedJaxpr:
    return jax.make_jaxpr(function)(*like.in_avals)


def _predicted(logits: jax.Array) -> jax.Array:
    return logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(axis=1)


def _logarithm(probabilities: jax.Array) -> jax.Array:
    return jnp.log(jnp.maximum(probabilities, jnp.finfo(probabilities.dtype).tiny))


def is_float(leaf: Any) -> bool:
    if hasattr(leaf, "detach"):
        raise InputError(
            "the weights are PyTorch tensors: give the module itself, or use networks.from_torch"
        )
    dtype = float if isinstance(leaf, float) else getattr(leaf, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, jnp.floating)


def in_native_order(leaf: Any) -> Any:
    """Converts a NumPy array to native byte order, which JAX requires."""
    swapped = isinstance(leaf, np.ndarray) and not leaf.dtype.isnative
    return leaf.astype(leaf.dtype.newbyteorder("=")) if swapped else leaf


def weight_leaves(params: Params, what: str = "params") -> dict[str, Any]:
    """The tree's floating-point leaves by path. Errors call it `what`."""
    # In an Equinox module a Python float is a setting, such as a dropout rate.
    module = sys.modules["equinox"].Module if "equinox" in sys.modules else ()
    tops = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, module))
    settings = float if any(isinstance(node, module) for node in tops) else ()
    found = {}
    for path, leaf in jax.tree.leaves_with_path(params):
        if is_float(leaf) and not isinstance(leaf, settings):
            if (name := path_name(path)) in found:
                raise InputError(f"{what} has two arrays at {name!r}")
            found[name] = leaf
    return found


def named_weights(what: str, params: Params) -> dict[str, jax.Array]:
    """The `weight_leaves` as JAX arrays, checked to be finite."""
    leaves = weight_leaves(params, what)
    arrays = [
        x if isinstance(x, jax.Array | float) else in_native_order(np.asarray(x))
        for x in leaves.values()
    ]
    with np.errstate(over="ignore"):
        # `jnp.asarray` would compile a program for each shape.
        weights = dict(zip(leaves, jax.device_put(unsharded(arrays)), strict=True))
    for (name, placed), array in zip(weights.items(), arrays, strict=True):
        # What came from the host unchanged need not be fetched again.
        is_same = getattr(array, "dtype", None) == placed.dtype
        if not np.isfinite(np.asarray(array if is_same else placed)).all():
            failure = NotFinite if what == "params" else InputError
            raise failure(f"{what} holds a NaN or an infinity in {name!r}")
    return weights


def with_weights(params: Params, weights: dict[str, Any]) -> Params:
    """The tree with the leaves of these names replaced."""
    return jax.tree.map_with_path(lambda path, leaf: weights.get(path_name(path), leaf), params)


def _count_outputs(program: ClosedJaxpr, points: int) -> int:
    shapes = [value.shape for value in program.out_avals]
    if len(shapes) != 1 or len(shapes[0]) > 2 or (shapes[0] or (1,))[0] != points:
        raise InputError(
            f"the model must give one array of logits or predictions, of shape ({points}, outputs) "
            f"for {points} points, not {', '.join(map(str, shapes))}"
        )
    return shapes[0][1] if shapes[0][1:] else 1


def _computations(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations that do arithmetic, including those of nested jaxprs."""
    for equation in jaxpr.eqns:
        if calls := list(jaxprs_in_params(equation.params)):
            yield from (found for inner in calls for found in _computations(inner))
        elif equation.primitive.name not in MOVES:
            yield equation
