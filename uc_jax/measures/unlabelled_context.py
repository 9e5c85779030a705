"""The parts of a `Context` that need no targets: the weights alone, and the outputs on inputs."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar, cast

import jax
import numpy as np

from uc_jax import _checks
from uc_jax._jax import accelerator_bytes
from uc_jax.data.inputs import Inputs, batches, in_memory
from uc_jax.data.several import as_given, first_two, for_rows
from uc_jax.measures.imported import require_same_as_source
from uc_jax.measures.measure import REASONS, NotApplicable
from uc_jax.measures.sequences import Padded, for_any_width, outputs_by_length
from uc_jax.networks.frameworks import as_function
from uc_jax.networks.function import (
    ApplyFn,
    Model,
    NamedWeights,
    batch_entries,
    default_batch_size,
    filled,
    output_shape,
)
from uc_jax.networks.importing import is_torch_module
from uc_jax.networks.mlp import Params

Part = TypeVar("Part")
Compute = TypeVar("Compute", bound=Callable[..., Any])
AnyModel = TypeVar("AnyModel", bound=Model)
Progress = Callable[[str, int, int], None]
NO_TRAINING_POINTS = "it needs the training points"
_SHORT = 16
# The memory that a CPU is assumed to have.
_HOST_BYTES = 2**33


def once(compute: Callable[[Any], Part]) -> Callable[[Any], Part]:
    """Decorates a function of a context so that it runs once for each context."""
    return functools.wraps(compute)(lambda context: context.cached(compute))


def lasting(*, per_init: bool = False) -> Callable[[Compute], Compute]:
    """Marks a `cached` function that reads no trained weight, so `having` keeps its result.

    One that reads the initial weights is `per_init`.
    """

    def mark(compute: Compute) -> Compute:
        vars(compute)["kept_in"] = "_init_parts" if per_init else "_data_parts"
        return compute

    return mark


class WeightContext:
    """The part of a `Context` that needs no function and no data."""

    def __init__(
        self,
        params: Params,
        init_params: Params | None = None,
        *,
        key: jax.Array | None = None,
        statistics: Sequence[str] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.params, self.init_params = params, init_params
        self.progress = progress or (lambda stage, done, total: None)
        self._key, self._statistics = key, statistics
        self._parts: dict[Any, Any] = {}
        self._init_parts: dict[Any, Any] = {}
        self._data_parts: dict[Any, Any] = {}

    @functools.cached_property
    def key(self) -> jax.Array:
        """The random key of measures that draw."""
        # The generator is named, so JAX's global choice of one cannot change a result.
        return jax.random.key(0, impl="philox4x32") if self._key is None else self._key

    def cached(self, compute: Callable[..., Part], *arguments: Any) -> Part:
        """Shares a costly computation between measures.

        Args:
            compute: a function of this context and the `arguments`.
            *arguments: hashable values.

        Returns:
            `compute(self, *arguments)`, which runs only on the first call. An array is read-only.
        """
        if (key := (compute, *arguments)) not in (parts := self._parts_for(compute)):
            try:
                parts[key] = compute(self, *arguments)
            except REASONS as reason:
                parts[key] = NotApplicable(str(reason))
        if isinstance(part := parts[key], NotApplicable):
            raise NotApplicable(part.reason)
        if isinstance(part, np.ndarray):
            part = part.view()
            part.flags.writeable = False
        return part

    def has_computed(self, name: str) -> bool:
        """Whether the property of that name has been read.

        Args:
            name: such as `margins`.

        Returns:
            True if reading it again costs nothing.
        """
        return (compute := self._compute(name),) in self._parts_for(compute)

    def _compute(self, name: str) -> Callable[..., Any]:
        return getattr(type(self), name).fget.__wrapped__

    def _parts_for(self, compute: Callable[..., Any]) -> dict[Any, Any]:
        return getattr(self, getattr(compute, "kept_in", "_parts"))

    def tracked(self, stage: str, items: Iterable[Part], total: int) -> Iterator[Part]:
        """Reports the progress of a long loop.

        Args:
            stage: what the user is told that it does.
            items: what it loops over.
            total: their number.

        Returns:
            The same items.
        """
        for done, item in enumerate(items):
            self.progress(stage, done, total)
            yield item

    @property
    @once
    def trained_model(self) -> NamedWeights:
        """:meta private:"""
        return NamedWeights(self.params, self._statistics)

    @property
    @once
    @lasting(per_init=True)
    def init_model(self) -> Any:
        """:meta private:"""
        start = self.init_params
        return None if start is None else self.trained_model.having(start, "init_params")

    @property
    def weights(self) -> dict[str, Any]:
        """The trained arrays by their paths, without running statistics."""
        return self.trained_model.trained

    @property
    def init_weights(self) -> dict[str, Any]:
        """The same arrays of `init_params`, or zeros if there are none."""
        if self.init_model is None:
            return {name: np.zeros_like(array) for name, array in self.weights.items()}
        return self.init_model.trained


class OutputContext(WeightContext):
    """The part of a `Context` that needs a function and inputs, and no targets."""

    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Params,
        inputs: Inputs | None,
        init_params: Params | None = None,
        *,
        test_inputs: Inputs | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        self._inputs, self.test_inputs = inputs, test_inputs
        # Any inputs serve to trace the function and to check it.
        self.any_inputs = cast(Any, inputs or test_inputs)
        self.apply_fn, *trees = _as_function(apply_fn, params, init_params, self.any_inputs)
        super().__init__(*trees, **options)
        given = {"x": inputs, "x_test": test_inputs}
        if self.takes_any_width:
            given = {name: x and x.typical() for name, x in given.items()}  # type: ignore[attr-defined]
        require_same_as_source(self.apply_fn, **given)
        self._chooses_batch_size = batch_size is None
        batch_size = default_batch_size() if batch_size is None else batch_size
        most = min(len(self.any_inputs), batch_entries() // math.prod(self.any_inputs.shape[1:]))
        # With one point in a batch, a model that mixes examples could not be detected.
        self.batch_size = max(2, min(_checks.whole("batch_size", batch_size, 1, 10**9), most))
        self._places_inputs = False

    def placed(self) -> Self:
        """The same for many passes: inputs that fit on the device stay there after the first.

        :meta private:
        """
        placed, sets = copy.copy(self), [x for x in (self._inputs, self.test_inputs) if x]
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in sets)
        # The user's training needs the device too.
        placed._places_inputs = size <= (accelerator_bytes() or _HOST_BYTES) // 8
        return placed

    @property
    def inputs(self) -> Inputs:
        """The training inputs, which are read a batch at a time."""
        if self._inputs is None:
            raise NotApplicable(NO_TRAINING_POINTS)
        return self._inputs

    @property
    def n(self) -> int:
        """The number of training points."""
        return len(self.inputs)

    @property
    @once
    @lasting()
    def x(self) -> Any:
        """The training inputs, of shape (n, ...), all in memory. Several stay a dict or tuple."""
        return as_given(self.inputs, in_memory("x", self.inputs))

    @property
    @once
    def trained_model(self) -> Model:
        """:meta private:"""
        return self._built(Model)

    @property
    @once
    def logits(self) -> np.ndarray:
        """The function's outputs on the training points, of shape (n, outputs), as float64."""
        return self._per_point("x", self.inputs).astype(float)

    @property
    def rounding(self) -> str:
        """The type that the function computes in, if that is coarser than float32."""
        return self.trained_model.rounding

    @functools.cached_property
    def takes_any_width(self) -> bool:
        """:meta private:"""
        if not isinstance(x := self.any_inputs, Padded):
            return False
        return bool(output_shape(self.apply_fn, self.params, first_two(x.cut(slice(2), 2))))

    def _built(self, kind: type[AnyModel]) -> AnyModel:
        if not isinstance(x := self.any_inputs, Padded):
            function = for_rows(self.apply_fn, x)
            return kind(function, self.params, self._probe(self.batch_size), self._statistics)
        # Rows at their full width are dear, so it is checked on few.
        probe = self._probe(min(self.batch_size, 4))
        model = kind(for_any_width(self.apply_fn, x), self.params, probe, self._statistics)
        fitting = max(2, int(batch_entries() // model.point_entries))
        return model.batched(min(self.batch_size, fitting))

    def _per_point(self, name: str, x: Any, *read_and_columns: Any) -> Any:
        if isinstance(x, Padded) and not read_and_columns:
            return outputs_by_length(self, name, x)
        model, each = self._model_and_batches(name, x)
        return model.per_point(each, *read_and_columns)

    def _model_and_batches(self, name: str, x: Any) -> tuple[Any, Iterator[Any]]:
        """The model, and `x` in batches of its size, which may be on the device."""
        model, size = self.trained_model, self.trained_model.batch_size
        if not (self._places_inputs and any(x is z for z in (self._inputs, self.test_inputs))):
            return model, self._batches(name, x, size)
        if self._chooses_batch_size:
            # A narrow model's batch would take less time than its launch.
            size = max(size, int(batch_entries() / 8 / model.point_entries))
            size = max(2, math.ceil(len(x) / math.ceil(len(x) / size)))
        return model.batched(size), iter(self.cached(_on_device, name, x, size))

    def _probe(self, size: int) -> np.ndarray:
        name = "x" if self._inputs else "x_test"
        return filled(next(batches(name, self.any_inputs, size)), size)

    def _batches(self, name: str, x: Any, size: int) -> Iterator[np.ndarray]:
        return self.tracked(f"a pass over {name}", batches(name, x, size), -(-len(x) // size))


@lasting()
def _on_device(context: OutputContext, name: str, x: Inputs, size: int) -> list[jax.Array]:
    return [jax.device_put(np.array(batch)) for batch in context._batches(name, x, size)]


def _as_function(model: Any, params: Params, other: Params, x: Inputs) -> tuple[Any, ...]:
    """`as_function`. PyTorch runs its example, so it gets short rows if it then takes long ones."""
    short = None
    if isinstance(x, Padded) and is_torch_module(model) and x.width > _SHORT:
        with contextlib.suppress(_checks.InputError):
            short = as_function(model, params, other, first_two(x.cut(slice(2), _SHORT)))
        if short and output_shape(short[0], short[1], first_two(x)):
            return short
    try:
        return as_function(model, params, other, first_two(x))
    except _checks.InputError as error:
        if not short:
            raise
        advice = "It runs on shorter rows: give its limit with --max_tokens"
        raise _checks.InputError(f"{str(error).rstrip('.')}. {advice}") from error
