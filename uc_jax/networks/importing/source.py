"""The original model, which an imported function keeps so that the two can be compared."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from uc_jax._checks import InputError, first_line

# Relative to a point's outputs, or to a typical point's if those are larger.
_TOLERANCE = 1e-3
REMEDY = (
    "JAX computes in float32 and int32. Centre and scale the inputs, set JAX_ENABLE_X64=1 for "
    "64-bit integers, or give the model's own logits to report_logits or --logits"
)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Source:
    """A PyTorch module or an ONNX model, beside its translation.

    Attributes:
        run: its outputs, computed in its own types, for a NumPy array for each input.
        is_double: whether any of those types is float64.
        frozen: the names of the weights that it marks as not trained.
        copies: how many of the model's arrays a weight stands for, where that is not one.
        readers: each place at which an operation reads a weight, and that weight's path.
        counted: what the weights are, if they may differ from the model's parameters.
        learnt: the names of single numbers that are no weights, and may have been learnt.
        arrays: its constants of two or more entries, by name. The function's others come from
            shapes alone.
        weights: the number of weights.
        listed: turns a batch, in the form that the function takes, into those arrays.
        function: the imported function of a tuple of those, with the source's weights.
        compiled: its outputs, for any number of points.
        batch: how many points to compare at a time.
    """

    run: Callable[[Sequence[np.ndarray]], np.ndarray]
    is_double: bool
    frozen: frozenset[str] = frozenset()
    copies: Mapping[str, float] = dataclasses.field(default_factory=dict)
    readers: Sequence[tuple[str, str]] = ()
    counted: str = ""
    learnt: tuple[str, ...] = ()
    arrays: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    weights: int = 0
    listed: Callable[[Any], list[np.ndarray]] = list
    function: Callable[[Any], Any] = np.asarray
    compiled: Callable[[Sequence[np.ndarray]], np.ndarray] = np.asarray
    batch: int = 32

    def require_same(self, stored: Any, read: Any, places: Sequence[str]) -> None:
        """Refuses an import whose outputs on some points are not the source's.

        Args:
            stored: a batch in the types in which the user holds it, for the source.
            read: the same batch as the imported function is given it.
            places: what the message calls each point.
        """
        if not places:
            return
        arrays, given = self.listed(stored), self.listed(read)
        if self.is_double:
            arrays = [_unrounded(x) if x.dtype == np.float32 else x for x in arrays]
        parts = (slice(i, i + self.batch) for i in range(0, len(places), self.batch))
        sizes, gaps = np.hstack([self._compared(arrays, given, part) for part in parts])
        # Such points are refused for what they are, when the function runs on them.
        is_finite = np.isfinite(sizes)
        if not is_finite.any():
            return
        scales = np.maximum(sizes, max(np.quantile(sizes[is_finite], 0.75), _TOLERANCE))
        with np.errstate(invalid="ignore"):
            errors = np.where(is_finite, gaps / scales, 0)
        if not errors.max() <= _TOLERANCE:
            raise InputError(
                f"the imported model's outputs differ from the source's by {errors.max():.1e}, "
                f"relative, at {places[int(errors.argmax())]}: {REMEDY}"
            )

    @np.errstate(invalid="ignore", over="ignore")
    def _compared(self, arrays: Sequence[Any], given: Sequence[Any], rows: slice) -> np.ndarray:
        """For each of these points: the source's largest output, and the largest difference."""
        expected = self.run([x[rows] for x in arrays])
        expected = expected.reshape(len(expected), -1)
        expected = expected.astype(np.promote_types(expected.dtype, np.float32), copy=False)
        found = self.compiled([x[rows] for x in given]).reshape(expected.shape)
        if self.is_double and expected.shape[1] > 1:
            # Float32 may lose the differences between large logits, which alone decide the class.
            found, expected = (z - z[:, :1].astype(float) for z in (found, expected))
        return np.array([abs(expected).max(axis=1), abs(found - expected).max(axis=1)], float)


@contextlib.contextmanager
def failing_as(failure: str) -> Iterator[None]:
    """Turns whatever another framework raises into an `InputError` that starts with `failure`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{failure}: {first_line(error)}") from error


def in_batches(run: Callable[..., Any], size: int | None, arrays: Sequence[np.ndarray]) -> Any:
    """Runs any number of points through a function that takes a tuple of exactly `size` rows."""
    count = len(arrays[0])
    groups = np.arange(count + -count % (size or count)).reshape(-1, size or count) % count
    return np.concatenate([run(tuple(x[rows] for x in arrays)) for rows in groups])[:count]


def _unrounded(x: np.ndarray) -> np.ndarray:
    """Random doubles that round to `x`, as those in its file did. Short numbers stay exact."""
    is_rounded = (abs(x) >= 2**24) | ((x.view(np.uint32) % 256 > 0) & (x % 1 != 0))
    shares = np.random.default_rng(0).uniform(-0.25, 0.25, x.shape)
    return x + is_rounded * shares * np.spacing(x)


def source_of(apply_fn: Any) -> Source | None:
    """The source of a function from `from_torch` or `from_onnx`, also under `jax.jit`."""
    source = getattr(apply_fn, "source", None)
    return source if isinstance(source, Source) else None


def after(prepare: Callable[[Any], Any], apply_fn: Callable[..., Any]) -> Callable[..., Any]:
    """`apply_fn(params, prepare(x))`, which keeps any source."""

    def prepared(params: Any, x: Any) -> Any:
        return apply_fn(params, prepare(x))

    if source := source_of(apply_fn):
        listed = source.listed
        vars(prepared)["source"] = dataclasses.replace(source, listed=lambda x: listed(prepare(x)))
    return prepared
