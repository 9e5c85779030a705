"""Validates a user's `apply_fn` and parameters, and evaluates them in fixed-size batches."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun, jaxprs_in_params

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax._sharding import unsharded
from uc_jax.networks.mlp import Params
from uc_jax.networks.rewriting import at_full_precision, find_logits
from uc_jax.networks.statistics import find_statistics, is_optimizer_state, path_name

ApplyFn = Callable[[Params, jax.Array], Any]

MAX_WEIGHTS = 3 * 10**8
# Primitives that only rearrange or pad entries, without arithmetic.
MOVES = ("broadcast_in_dim", "pad", "reshape", "rev", "slice", "squeeze", "transpose")
# A real logit keeps its sign over this many random weight draws with probability about 2^-32.
_SIGN_TRIALS = 32
# A batch is cut so that no value in it has more entries: 32 MB in float32.
BATCH_ENTRIES = 2**23


class Classifier:
    """A user's model, checked to give finite logits that depend on one example at a time.

    Args:
        apply_fn: maps `(params, batch)` to logits of shape (points, classes), or to one logit for
            each point, whose sign is the class. A last softmax or sigmoid is taken off, and any
            other probabilities are replaced by their logarithms.
        params: the parameter tree.
        probe: a batch of inputs to run the checks on. Its length is the batch size, unless the
            model is too wide for that.
        statistics: glob patterns of the running statistics' paths. By default they are detected.

    Attributes:
        weights: the tree's floating-point leaves, by their paths.
        statistics: the paths of those that are running statistics.
        apply: the uncompiled function from a list of those leaves and a batch to the logits.
        batch_size: the most points that `logits` takes.
        outputs: the number of logits.
        ends_in_probabilities: whether a last softmax or sigmoid was taken off.
        programs: further compiled functions of `apply`, which its copies share, and which are
            freed with the last of them.
        rounding: the name of the dtype that the model computes in, if coarser than float32.
        tolerance: the relative error that rounding may cause.
    """

    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Params,
        probe: np.ndarray,
        statistics: Sequence[str] | None = None,
    ) -> None:
        self.weights = named_weights("params", params)
        self.statistics = find_statistics(params, self.weights, statistics)
        self.apply = of_weights(apply_fn, params)
        program = self.trace(probe)
        found = find_logits(program)
        self.ends_in_probabilities = found is not None
        if found or at_full_precision(program) is not program:
            self.apply = _rewritten(self.apply)
            program = self.trace(probe)
        sizes = (x.aval.size for equation in _computations(program.jaxpr) for x in equation.outvars)
        if (widest := max(sizes, default=0)) > BATCH_ENTRIES:
            probe = probe[: max(2, len(probe) * BATCH_ENTRIES // widest)]
            program = self.trace(probe)
        self._compiled, self.batch_size = jit()(self.apply), len(probe)
        self.programs: dict[Any, Callable[..., Any]] = {}
        self.outputs = _count_outputs(program, len(probe))
        values = (x.aval for equation in _computations(program.jaxpr) for x in equation.outvars)
        types = [jnp.finfo(found.dtype) for found in values if is_float(found)]
        coarsest = max([jnp.finfo("float32"), *types], key=lambda found: float(found.eps))
        self.rounding = coarsest.dtype.name if coarsest.bits < 32 else ""
        self.tolerance = max(1e-3, 16 * float(coarsest.eps))
        logits = self.logits(probe)
        if found and found.before_sigmoid and self.outputs == 2 and not logits.sum(axis=1).any():
            # The sigmoids of -z and z are the softmax of -z/2 and z/2.
            logits = self._end_with(lambda z: z / 2, probe)
        elif not found and _are_probabilities(program, logits, self.tolerance):
            logits = self._end_with(_logarithm, probe)
        self._require_separate_examples(probe, logits)
        if self.outputs == 1:
            self._require_both_signs(probe)

    def having(self, params: Params, what: str) -> "Classifier":
        """The same model with another tree of the same shapes, which error messages call `what`."""
        weights = named_weights(what, params)
        for name in sorted(self.weights.keys() | weights.keys()):
            ours, theirs = (
                f"has shape {tree[name].shape}" if name in tree else "is missing"
                for tree in (self.weights, weights)
            )
            if ours != theirs:
                raise InputError(f"{name!r} {ours} in params, but {theirs} in {what}")
        return self.replacing({x: weights[x].astype(own.dtype) for x, own in self.weights.items()})

    def replacing(self, changes: dict[str, Any]) -> "Classifier":
        """The same function with the weights of these names replaced."""
        changed = copy.copy(self)
        changed.weights = self.weights | changes
        return changed

    def batched(self, size: int) -> "Classifier":
        """The same function, for batches of another size."""
        changed = copy.copy(self)
        changed.batch_size = size
        return changed

    @property
    def trained(self) -> dict[str, jax.Array]:
        """The weights, excluding running statistics and optimizer state."""
        return {
            name: array
            for name, array in self.weights.items()
            if name not in self.statistics and not is_optimizer_state(name)
        }

    def trace(self, x: np.ndarray) -> ClosedJaxpr:
        """The jaxpr of `apply` on the batch `x`."""
        return _as_written(self.apply, self.weights, x)

    def unused(self, x: np.ndarray) -> set[str]:
        """The paths of the weights that the function never reads."""
        program = self.trace(x).jaxpr
        read = {id(variable) for equation in program.eqns for variable in equation.invars}
        return {
            name for name, x in zip(self.weights, program.invars, strict=False) if id(x) not in read
        }

    def logits(self, x: np.ndarray) -> np.ndarray:
        """Float64 logits of shape (points, outputs), for at most `batch_size` points."""
        size = self.batch_size
        padded = x if len(x) == size else np.resize(x, (size, *x.shape[1:]))
        result = self._compiled(list(self.weights.values()), padded)
        return np.asarray(result, np.float64).reshape(size, -1)[: len(x)]

    def predicted(self, x: np.ndarray) -> np.ndarray:
        """The class indices that `logits` give. A single logit decides by its sign."""
        logits = self.logits(x)
        return (logits[:, 0] > 0).astype(int) if logits.shape[1] == 1 else logits.argmax(axis=1)

    def _end_with(self, last: Callable[[jax.Array], jax.Array], probe: np.ndarray) -> np.ndarray:
        """Applies `last` to the function's outputs from here on. Returns the probe's logits."""
        apply = self.apply
        self.apply = lambda weights, x: last(apply(weights, x))
        self._compiled = jit()(self.apply)
        return self.logits(probe)

    def _require_both_signs(self, probe: np.ndarray) -> None:
        """Refuses a single output that never changes sign: it is a probability, not a logit."""
        generator, found, trained = np.random.default_rng(0), self.logits(probe), self.trained
        for _ in range(_SIGN_TRIALS):
            if (found < 0).any() and (found > 0).any():
                return
            noisy = {
                name: generator.normal(0, abs(array).max(initial=1), array.shape).astype(
                    array.dtype
                )
                for name, array in jax.device_get(trained).items()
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

    def _require_separate_examples(self, probe: np.ndarray, logits: np.ndarray) -> None:
        """Refuses a model whose logits depend on the rest of the batch, which no bound covers."""
        if not np.isfinite(logits).all():
            raise InputError("the model gives a NaN or an infinity on the data")
        # Try half the batch, and just two examples, which change the batch statistics far more.
        backwards = np.arange(len(probe))[::-1]
        batches = backwards // 2, backwards * 2 // len(probe)
        moved = max(abs(self.logits(probe[rows]) - logits[rows]).max() for rows in batches)
        if moved > self.tolerance * abs(logits).max():
            raise InputError(
                "an example's logits depend on the rest of its batch: "
                "run BatchNorm and dropout in inference mode"
            )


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
    program = _as_written(apply, weights, x)
    return _as_written(_rewritten(apply), weights, x) if find_logits(program) else program


def _as_written(apply: Callable[..., Any], weights: Mapping[str, Any], x: Any) -> ClosedJaxpr:
    try:
        return jax.make_jaxpr(apply)(list(weights.values()), x)
    except Exception as error:
        raise InputError(
            f"the model fails on these weights and inputs of shape {x.shape}: "
            f"{_checks.first_line(error)}"
        ) from error


def _rewritten(apply: Callable[..., Any]) -> Callable[[Sequence[jax.Array], Any], Any]:
    """The function without a last softmax or sigmoid, and with no product at a lower precision."""

    def rewritten(weights: Sequence[jax.Array], x: Any) -> Any:
        program = at_full_precision(jax.make_jaxpr(apply)(list(weights), x))
        if found := find_logits(program):
            return found.function(*weights, x)
        outputs = jaxpr_as_fun(program)(*weights, x)
        return outputs[0] if len(outputs) == 1 else outputs

    return rewritten


def _are_probabilities(program: ClosedJaxpr, outputs: np.ndarray, tolerance: float) -> bool:
    """Whether each row is a law, as from a mixture of softmaxes, in a model that can make one."""
    names = {equation.primitive.name for equation in _computations(program.jaxpr)}
    is_law = (outputs >= 0).all() and (abs(outputs.sum(axis=1) - 1) <= tolerance).all()
    return outputs.shape[1] > 1 and bool(is_law and names & {"div", "exp", "logistic"})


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
    leaves, weights = weight_leaves(params, what), {}
    _checks.at_most("the number of weights", sum(map(np.size, leaves.values())), MAX_WEIGHTS)
    for name, leaf in leaves.items():
        with np.errstate(over="ignore"):
            weights[name] = jnp.asarray(in_native_order(unsharded(leaf)))
        if not np.isfinite(np.asarray(weights[name])).all():
            raise InputError(f"{what} holds a NaN or an infinity in {name!r}")
    return weights


def with_weights(params: Params, weights: dict[str, Any]) -> Params:
    """The tree with the leaves of these names replaced."""
    return jax.tree.map_with_path(lambda path, leaf: weights.get(path_name(path), leaf), params)


def _count_outputs(program: ClosedJaxpr, points: int) -> int:
    shapes = [value.shape for value in program.out_avals]
    if len(shapes) != 1 or len(shapes[0]) > 2 or (shapes[0] or (1,))[0] != points:
        raise InputError(
            f"the model must give one array of logits, of shape ({points}, classes) for {points} "
            f"points, not {', '.join(map(str, shapes))}"
        )
    return shapes[0][1] if shapes[0][1:] else 1


def _computations(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations that do arithmetic, including those of nested jaxprs."""
    for equation in jaxpr.eqns:
        if calls := list(jaxprs_in_params(equation.params)):
            yield from (found for inner in calls for found in _computations(inner))
        elif equation.primitive.name not in MOVES:
            yield equation
