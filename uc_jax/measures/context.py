"""A network with its data, and the costly parts that measures share.

It has three layers: the weights alone, the outputs on some inputs, and those against targets.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.data.inputs import Inputs, batches, in_memory, parts
from uc_jax.data.labels import encode_labels, find_classes
from uc_jax.data.points import as_points, as_test_points
from uc_jax.data.repeats import Repeats, find_repeats, row_ids
from uc_jax.data.several import as_given, first_two, for_rows
from uc_jax.graph.affine import Affine
from uc_jax.graph.chain import Chain, chain_of, require_two_layers
from uc_jax.graph.reading import read_graph
from uc_jax.graph.structure import Graph
from uc_jax.losses import Loss, zero_one
from uc_jax.measures import operators
from uc_jax.measures.imported import require_same_as_source
from uc_jax.measures.measure import REASONS, NotApplicable
from uc_jax.measures.sample import Sample, input_squares, margins_of, measure_sample
from uc_jax.networks.frameworks import as_function
from uc_jax.networks.function import (
    ApplyFn,
    Classifier,
    Model,
    NamedWeights,
    batch_entries,
    default_batch_size,
    filled,
)
from uc_jax.networks.mlp import Params

Part = TypeVar("Part")
AnyModel = TypeVar("AnyModel", bound=Model)
Progress = Callable[[str, int, int], None]


def once(compute: Callable[[Any], Part]) -> Callable[[Any], Part]:
    """Decorates a function of a context so that it runs once for each context."""
    return functools.wraps(compute)(lambda context: context.cached(compute))


class PointScores(NamedTuple):
    """Each point's margin and loss, as float64."""

    margins: np.ndarray
    losses: np.ndarray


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
        if (key := (compute, *arguments)) not in self._parts:
            try:
                self._parts[key] = compute(self, *arguments)
            except REASONS as reason:
                self._parts[key] = NotApplicable(str(reason))
        if isinstance(part := self._parts[key], NotApplicable):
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
        return (getattr(type(self), name).fget.__wrapped__,) in self._parts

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
        inputs: Inputs,
        init_params: Params | None = None,
        *,
        test_inputs: Inputs | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        self.apply_fn, *trees = as_function(apply_fn, params, init_params, first_two(inputs))
        super().__init__(*trees, **options)
        require_same_as_source(self.apply_fn, x=inputs, x_test=test_inputs)
        self.inputs, self.test_inputs, self.n = inputs, test_inputs, len(inputs)
        batch_size = default_batch_size() if batch_size is None else batch_size
        most = min(self.n, batch_entries() // math.prod(inputs.shape[1:]))
        # With one point in a batch, a model that mixes examples could not be detected.
        self.batch_size = max(2, min(_checks.whole("batch_size", batch_size, 1, 10**9), most))

    @property
    @once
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

    def _built(self, kind: type[AnyModel]) -> AnyModel:
        function = for_rows(self.apply_fn, self.inputs)
        return kind(function, self.params, self._probe(self.batch_size), self._statistics)

    def _per_point(self, name: str, x: Any, *read_and_columns: Any) -> Any:
        model = self.trained_model
        return model.per_point(self._batches(name, x, model.batch_size), *read_and_columns)

    def _probe(self, size: int) -> np.ndarray:
        return filled(next(batches("x", self.inputs, size)), size)

    def _batches(self, name: str, x: Any, size: int) -> Iterator[np.ndarray]:
        return self.tracked(f"a pass over {name}", batches(name, x, size), -(-len(x) // size))


class Context(OutputContext):
    """What a measure is computed from: a network, its initial weights and its data.

    Each costly property is computed when it is first read, and then kept. One that does not exist
    for this network or data raises `NotApplicable`. The arguments are those of `bounds.report`.

    Attributes:
        apply_fn: the model's function of `(params, batch)`, with any last softmax.
        params: the trained parameter tree.
        init_params: the initial one, or None.
        n: the number of training points.
        key: the random key of any measure that needs one.
        loss: the loss that errors and the hold-out certificate count.

    Examples:
        >>> x, y = np.float32([[1, 0], [0, 2]]), [0, 1]
        >>> Context(lambda w, x: x @ w, np.eye(2, dtype=np.float32), x, y).margins.tolist()
        [1.0, 2.0]
    """

    loss: Loss = zero_one

    @host_only("bounds.margins")
    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Params,
        x: Any,
        y: Any,
        init_params: Params | None = None,
        *,
        x_test: Any = None,
        y_test: Any = None,
        classes: Sequence[Any] | None = None,
        margin: float | None = None,
        margin_quantile: float = 0.5,
        key: jax.Array | None = None,
        batch_size: int | None = None,
        statistics: Sequence[str] | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._margin = None if margin is None else _checks.real("margin", margin, 0)
        self._quantile = _checks.real("margin_quantile", margin_quantile, 0, 1, allow_low=True)
        self.points, self._classes = as_points(x, y), classes
        self.test_points = test = as_test_points(self.points, x_test, y_test, natural_repeats=True)
        super().__init__(
            apply_fn,
            params,
            self.points.x,
            init_params,
            test_inputs=test.x if test else None,
            batch_size=batch_size,
            key=key,
            statistics=statistics,
            progress=progress,
        )

    @property
    @once
    def classifier(self) -> Classifier:
        """The function with its weights, checked and compiled."""
        return self._built(Classifier)

    @property
    def trained_model(self) -> Classifier:
        """:meta private:"""
        return self.classifier

    @property
    def init_classifier(self) -> Classifier | None:
        """The same function with the initial weights, if they were given."""
        return self.init_model

    @property
    def outputs(self) -> int:
        """The number of logits."""
        return self.classifier.outputs

    @property
    @once
    def classes(self) -> np.ndarray:
        """The label of each class."""
        labels = [points.y for points in (self.points, self.test_points) if points]
        return find_classes(labels, self.outputs, self._classes, indices_first=True)

    @property
    @once
    def y(self) -> np.ndarray:
        """The class index of each training point, of shape (n,)."""
        return encode_labels(self.points.y, self.classes)

    @property
    @once
    def y_test(self) -> np.ndarray:
        """The class index of each test point."""
        if self.test_points is None:
            raise NotApplicable("it needs test data")
        return encode_labels(self.test_points.y, self.classes)

    def repeats(self, natural_repeats: bool) -> list[Repeats]:
        """Finds the equal rows that the certificates must allow for.

        Args:
            natural_repeats: whether the user vouches for them, so that none counts.

        Returns:
            Those among the training points and, if there are any, among the test points.
        """
        arrays = [x for x in (self.inputs, self.test_inputs) if x is not None]
        ids, *test_ids = row_ids(*arrays, natural_repeats=natural_repeats)
        return [find_repeats(ids, self.y), *(find_repeats(x, self.y_test, ids) for x in test_ids)]

    def score(self, name: str, x: Any, y: np.ndarray) -> PointScores:
        """Runs the function on any labelled points.

        Args:
            name: what the progress and any error call them.
            x: their inputs.
            y: their class indices.

        Returns:
            Each point's `margins` and `losses`.
        """
        found = self._per_point(name, x, _MarginAndLoss(self.loss), y)
        scores = PointScores(*(column.astype(float) for column in found))
        if not (finite := np.isfinite(scores.margins)).all():
            point = finite.argmin()
            raise InputError(f"the model gives a NaN or an infinity at point {point} of {name}")
        return scores

    @property
    @once
    def margins(self) -> np.ndarray:
        """Each training point's margin: its label's logit less the largest other."""
        return self.cached(_scores, False).margins

    @property
    @once
    def test_margins(self) -> np.ndarray:
        """Each test point's margin."""
        return self.cached(_scores, True).margins

    @property
    @once
    def losses(self) -> np.ndarray:
        """Each training point's `loss`."""
        return self.cached(_scores, False).losses

    @property
    @once
    def test_losses(self) -> np.ndarray:
        """Each test point's `loss`."""
        return self.cached(_scores, True).losses

    @property
    @once
    def margin(self) -> float:
        """The margin γ of the terms: the one given, or a quantile of the training margins."""
        if (margin := self._margin or float(np.quantile(self.margins, self._quantile))) <= 0:
            level = f"{self._quantile:g}"
            raise NotApplicable(f"the margins' {level} quantile is not positive: {margin:.3g}")
        return margin

    @property
    @once
    def graph(self) -> Graph:
        """The network's `layers` and `nodes`, with BatchNorm folded in, in float64."""
        return self.graph_of(self.classifier)

    @property
    @once
    def init_graph(self) -> Graph | None:
        """The same for the initial weights, if they were given."""
        return self.graph_of(self.init_classifier) if self.init_classifier else None

    @property
    @once
    def chain(self) -> Chain:
        """A network without branches, as its `layers` and the `links` after each."""
        return chain_of(self.graph)

    @property
    @once
    def references(self) -> list[Affine]:
        """What each of `graph.maps` is measured from: its initial value, or zero."""
        return operators.references(self.graph, self.init_graph)

    @property
    @once
    def sample(self) -> Sample:
        """One float64 pass of `graph` over the training points, for the certificates."""
        try:
            require_two_layers(self.graph)
            # Their Rademacher certificate then needs no pass of its own.
            reference = self.references[0]
        except REASONS:
            reference = None
        return self.sample_beside(reference)

    def sample_beside(self, reference: Affine | None) -> Sample:
        """:meta private:"""
        each = self._batches("x", self.inputs, self.batch_size)
        return measure_sample(self.graph, each, self.y, reference)

    @property
    @once
    def squared_lengths(self) -> np.ndarray:
        """That of each training point, as the first layer sees it."""
        if self.has_computed("sample"):
            return self.sample.squares
        return input_squares(self.graph, parts(self.inputs))

    def graph_of(self, classifier: Classifier) -> Graph:
        """Reads the layers of this function with other weights.

        Args:
            classifier: `classifier` or `init_classifier`, perhaps with weights replaced.

        Returns:
            Its layers, and the steps between them.
        """
        self.progress("reading the layers", 0, 1)
        return read_graph(classifier, self._probe(classifier.batch_size))


class _MarginAndLoss(NamedTuple):
    loss: Loss

    def __call__(self, logits: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
        return margins_of(logits, y), self.loss(logits, y)


def _scores(context: Context, on_test: bool) -> PointScores:
    if on_test:
        return context.score("x_test", context.test_inputs, context.y_test)
    return context.score("x", context.inputs, context.y)
