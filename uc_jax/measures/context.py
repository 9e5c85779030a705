"""A network with its data, and the costly parts that measures share.

It has three layers: the weights alone, the outputs on some inputs, and those against targets.
"""

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from uc_jax import _checks, losses
from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.data.inputs import parts
from uc_jax.data.labels import encode_labels, find_classes
from uc_jax.data.points import Points, as_points, as_test_points
from uc_jax.data.repeats import Repeats, find_repeats, row_ids
from uc_jax.graph.affine import Affine
from uc_jax.graph.chain import Chain, chain_of, require_two_layers
from uc_jax.graph.reading import graph_of, read_graph
from uc_jax.graph.structure import Graph
from uc_jax.losses import Loss, zero_one
from uc_jax.losses.loss import Targets
from uc_jax.losses.targets import refuse_probabilities
from uc_jax.measures import operators
from uc_jax.measures.measure import REASONS, NotApplicable
from uc_jax.measures.sample import Sample, input_squares, margins_of, measure_sample
from uc_jax.measures.sequences import Padded, bits_per_token
from uc_jax.measures.unlabelled_context import NO_TRAINING_POINTS, OutputContext
from uc_jax.measures.unlabelled_context import Progress as Progress
from uc_jax.measures.unlabelled_context import lasting as lasting
from uc_jax.measures.unlabelled_context import once as once
from uc_jax.networks.function import (
    MODEL_FOR,
    ApplyFn,
    CheckedModel,
    NotFinite,
)
from uc_jax.networks.mlp import Params

# The most outputs that the host holds at once, for a loss that is taken in float64.
_OUTPUTS_AT_ONCE = 2**24
_TARGETS = {"values": "real numbers", "labels": "sets of labels", "tokens": "the next tokens"}
_NOT_OF_TOKENS = "it is not computed for a language model"


class PointScores(NamedTuple):
    """Each point's loss, with its margin if there are classes, or its prediction of real values."""

    losses: np.ndarray
    margins: Any = None
    predictions: Any = None


class Samples(NamedTuple):
    """The training points and the test points, of which either may be missing."""

    train: Points | None
    test: Points | None

    @property
    def first(self) -> Points:
        """The training points, or else the test points."""
        return self.train or self.test  # type: ignore[return-value]


def as_samples(
    x: Any,
    y: Any,
    groups: Any,
    x_test: Any,
    y_test: Any,
    groups_test: Any,
    *,
    natural_repeats: bool = True,
    **options: Any,
) -> Samples:
    """Checks the points that are given. The `options` are those of `as_points`."""
    if x is not None:
        train = as_points(x, y, groups, **options).with_targets(options["targets"])
        test = as_test_points(train, x_test, y_test, groups_test, natural_repeats=natural_repeats)
        return Samples(train, test)
    if x_test is None:
        raise InputError("give the training points x, the test points x_test, or both")
    if y is not None or np.ndim(groups):
        raise InputError("y and groups are for x: the test points have y_test and groups_test")
    # A column's name serves for the test points too.
    groups, names = groups if groups_test is None else groups_test, ("x_test", "y_test")
    test = as_points(x_test, y_test, groups, names=(*names, "groups_test"), **options)
    return Samples(None, test.with_targets(options["targets"], "y_test"))


class Context(OutputContext):
    """What a measure is computed from: a network, its initial weights and its data.

    Each costly property is computed when it is first read, and then kept. One that does not exist
    for this network or data raises `NotApplicable`. The arguments are those of `bounds.report`.

    Attributes:
        apply_fn: the model's function of `(params, batch)`, with any last softmax.
        params: the trained parameter tree.
        init_params: the initial one, or None.
        key: the random key of any measure that needs one.
        targets: their kind, as in `losses.Loss`: "classes", "values", "labels" or "tokens".

    Examples:
        >>> x, y = np.float32([[1, 0], [0, 2]]), [0, 1]
        >>> Context(lambda w, x: x @ w, np.eye(2, dtype=np.float32), x, y).margins.tolist()
        [1.0, 2.0]
    """

    # The share of δ that a limit from the test points takes.
    share_of_delta = 1.0
    # Whether the reading of the layers was checked with other weights, and that is enough.
    trusts_graph = False

    @host_only("bounds.margins")
    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Params,
        x: Any = None,
        y: Any = None,
        init_params: Params | None = None,
        *,
        x_test: Any = None,
        y_test: Any = None,
        loss: Loss | str = "zero_one",
        loss_cap: float | None = None,
        smoothing: float | None = None,
        groups: Any = None,
        groups_test: Any = None,
        classes: Sequence[Any] | None = None,
        margin: float | None = None,
        margin_quantile: float = 0.5,
        key: jax.Array | None = None,
        batch_size: int | None = None,
        statistics: Sequence[str] | None = None,
        progress: Progress | None = None,
        guarded: Samples | None = None,
    ) -> None:
        self._margin = None if margin is None else _checks.real("margin", margin, 0)
        self._quantile = _checks.real("margin_quantile", margin_quantile, 0, 1, allow_low=True)
        kind = losses.declared_targets(loss)
        given = x, y, groups, x_test, y_test, groups_test
        train, test = self.samples = (
            x if isinstance(x, Samples) else as_samples(*given, targets=kind)
        )
        # The guards judge the points as the user has them, such as text and not its tokens.
        self.guarded, self._classes = guarded or self.samples, classes
        if losses.needs_cap(loss, loss_cap):
            if not train:
                raise InputError(
                    "a cap may not be taken from the test points that are counted: give "
                    "--loss_cap, or the training points too"
                )
            loss_cap = losses.default_cap(train.y)
        self._loss = losses.named(loss, loss_cap, smoothing)
        super().__init__(
            apply_fn,
            params,
            train.x if train else None,
            init_params,
            test_inputs=test.x if test else None,
            batch_size=batch_size,
            key=key,
            statistics=statistics,
            progress=progress,
        )
        self.targets = kind or self._inferred_targets()
        if not kind and getattr(self.classifier, "ends_in_probabilities", False):
            refuse_probabilities(self._loss)
        if classes is not None and not self.has_classes:
            raise InputError(f"the {self._loss.words} has no classes: leave out --classes")

    def having(self, params: Params) -> Self:
        """The same function and points with other weights. Nothing is traced or guarded again.

        :meta private:
        """
        other = copy.copy(self)
        other.params = params
        other._parts = {(self._compute("classifier"),): self.classifier.having(params, "params")}
        return other

    def starting_at(self, init_params: Params | None) -> Self:
        """The same with other initial weights. It keeps the passes over the points.

        :meta private:
        """
        other, kept = copy.copy(self), (_scores, *map(self._compute, ("classifier", "graph")))
        other.init_params, other._init_parts = init_params, {}
        other._parts = {key: part for key, part in self._parts.items() if key[0] in kept}
        return other

    def check_again(self) -> None:
        """Repeats the checks of the function, which zeros among earlier weights may have passed.

        :meta private:
        """
        if self.targets != "tokens" and not isinstance(self.any_inputs, Padded):
            self.classifier.check(self._probe(self.classifier.batch_size))

    def _inferred_targets(self) -> Targets:
        """The kind that a user's loss takes. The points' targets are put in its form."""
        kind: Targets = "classes"
        if self._classes is None:
            outputs = self._built(CheckedModel).outputs
            kind = losses.kind_of_targets(self._loss, self.samples.first.y, outputs)
        named = zip(self.samples, ("y", "y_test"), strict=True)
        self.samples = Samples(*(x.with_targets(kind, name) if x else None for x, name in named))
        return kind

    @property
    def points(self) -> Points:
        """:meta private:"""
        if not self.samples.train:
            raise NotApplicable(NO_TRAINING_POINTS)
        return self.samples.train

    @property
    def test_points(self) -> Points | None:
        """:meta private:"""
        return self.samples.test

    @property
    @once
    @lasting()
    def loss(self) -> Loss:
        """The loss that the errors and the hold-out certificate count."""
        if self._loss == zero_one:
            return zero_one
        loss = dataclasses.replace(self._loss, targets=self.targets)
        return losses.for_model(loss, self.outputs, self.samples.first.y)

    @property
    def has_classes(self) -> bool:
        """Whether each point has one class, and so a margin."""
        return self.targets == "classes"

    def require_classes(self) -> None:
        """Raises `NotApplicable` for a regression, or for several labels."""
        if not self.has_classes:
            raise NotApplicable(f"it needs classes, and the targets are {_TARGETS[self.targets]}")

    def require_paired_outputs(self) -> None:
        """:meta private:"""
        if self.targets == "tokens":
            raise NotApplicable(_NOT_OF_TOKENS)
        # A user's loss may score a mean and a variance, or several quantiles, against one value.
        if not self.has_classes and self.outputs != self.y[0].size:
            raise NotApplicable("it needs one output for each of the target's values")

    @property
    @once
    def classifier(self) -> CheckedModel:
        """The function with its weights, checked and compiled. A regression has one too."""
        return self._built(MODEL_FOR[self.targets])

    @property
    def trained_model(self) -> CheckedModel:
        """:meta private:"""
        return self.classifier

    @property
    def init_classifier(self) -> CheckedModel | None:
        """The same function with the initial weights, if they were given."""
        return self.init_model

    @property
    def outputs(self) -> int:
        """The number of logits or predictions for each point."""
        return self.classifier.outputs

    @property
    def logits(self) -> np.ndarray:
        """The function's outputs on the training points, of shape (n, outputs), as float64."""
        if self.targets == "tokens":
            raise NotApplicable(_NOT_OF_TOKENS)
        return super().logits

    @property
    @once
    @lasting()
    def classes(self) -> np.ndarray:
        """The label of each class."""
        self.require_classes()
        labels = [points.y for points in self.samples if points]
        classes, raw = self._classes, self.guarded.first.raw
        if classes is None and raw is not None:
            classes = raw.classes_for(self.outputs)
        return find_classes(labels, self.outputs, classes, indices_first=raw is None)

    @property
    @once
    @lasting()
    def y(self) -> np.ndarray:
        """Each training point's class index, of shape (n,), or else its target as given."""
        return encode_labels(self.points.y, self.classes) if self.has_classes else self.points.y

    @property
    @once
    @lasting()
    def y_test(self) -> np.ndarray:
        """The same for each test point."""
        if not (test := self.test_points):
            raise NotApplicable("it needs test data")
        return encode_labels(test.y, self.classes) if self.has_classes else test.y

    @lasting()
    def repeats(self, natural_repeats: bool) -> list[Repeats]:
        """Finds the equal rows that the certificates must allow for.

        Args:
            natural_repeats: whether the user vouches for them, so that none counts.

        Returns:
            Those among the training points and among the test points, as far as there are any.
        """
        sets = self.guarded_points()
        first, *second = row_ids(*(x.x for x in sets), natural_repeats=natural_repeats)
        # The same picture or text is a copy under any label.
        groups, y = sets[0].groups, [x.y if x.raw is None else None for x in sets]
        found = [find_repeats(first, y[0], groups=groups, targets=self.targets)]
        if second:
            seen = () if groups is None else groups
            found.append(find_repeats(second[0], y[1], first, sets[1].groups, seen, self.targets))
        return found

    def guarded_points(self) -> list[Points]:
        """:meta private:"""
        # A document's targets are its own tokens, so it keeps the zeros that it came with.
        return [
            x if self.targets == "tokens" else dataclasses.replace(x, y=getattr(self, name))
            for x, name in zip(self.guarded, ("y", "y_test"), strict=True)
            if x
        ]

    def score(self, name: str, x: Any, y: np.ndarray) -> PointScores:
        """Runs the function on any labelled points.

        Args:
            name: what the progress and any error call them.
            x: their inputs.
            y: their targets, in the form of `self.y`.

        Returns:
            Each point's `losses`, and its `margins` or `predictions` where there are any.
        """
        if self.targets == "tokens":
            bits = bits_per_token(self, name, x, y)
            _require_finite(name, bits)
            return PointScores(self.loss.checked(bits))
        if isinstance(x, Padded):
            return self._score_outputs(name, self._per_point(name, x).astype(float), y)
        if self.loss.function == zero_one.function:
            found = self._per_point(name, x, _margins_and_errors, y)
            margins, errors = (column.astype(float) for column in found)
            _require_finite(name, margins)
            return PointScores(errors, margins)
        (model, each), parts = self._model_and_batches(name, x), []
        count = max(_OUTPUTS_AT_ONCE // (model.batch_size * model.outputs), 1)
        for start in range(0, len(y), count * model.batch_size):
            outputs = model.logits(itertools.islice(each, count))
            parts.append(self._score_outputs(name, outputs, y[start:][: len(outputs)], start))
        return jax.tree.map(lambda *columns: np.concatenate(columns), *parts)

    def _score_outputs(
        self, name: str, outputs: np.ndarray, y: np.ndarray, start: int = 0
    ) -> PointScores:
        margins = margins_of(outputs, y) if self.has_classes else None
        _require_finite(name, outputs if margins is None else margins, start)
        predictions = outputs if self.targets == "values" else None
        return PointScores(self.loss.evaluate(outputs, y), margins, predictions)

    def scores(self, on_test: bool) -> PointScores:
        """:meta private:"""
        return self.cached(_scores, on_test)

    def mean_loss(self, on_test: bool) -> float:
        """Averages `loss` as its certificate does: each group, or each class, weighs the same.

        Args:
            on_test: whether over the test points, or over the training points.

        Returns:
            The mean, in the loss's units.
        """
        found = self.test_losses if on_test else self.losses
        points: Any = self.test_points if on_test else self.points
        return losses.mean_loss(found, self.loss, self.y_test if on_test else self.y, points.groups)

    @property
    @once
    def margins(self) -> np.ndarray:
        """Each training point's margin: its label's logit less the largest other."""
        self.require_classes()
        return self.scores(False).margins

    @property
    @once
    def test_margins(self) -> np.ndarray:
        """Each test point's margin."""
        self.require_classes()
        return self.scores(True).margins

    @property
    def errors(self) -> np.ndarray:
        """Each training point's 0-1 loss, whatever `loss` is."""
        return (self.margins <= 0).astype(float)

    @property
    @once
    def losses(self) -> np.ndarray:
        """Each training point's `loss`."""
        return self.scores(False).losses

    @property
    @once
    def test_losses(self) -> np.ndarray:
        """Each test point's `loss`."""
        return self.scores(True).losses

    @property
    @once
    def margin(self) -> float:
        """The margin γ of the terms: the one given, or a quantile of the training margins."""
        self.require_classes()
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
    @lasting(per_init=True)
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
        self.require_classes()
        each = self._batches("x", self.inputs, self.batch_size)
        return measure_sample(self.graph, each, self.y, reference)

    @property
    @once
    @lasting()
    def squared_lengths(self) -> np.ndarray:
        """That of each training point, as the first layer sees it."""
        if self.has_computed("sample"):
            return self.sample.squares
        return input_squares(self.graph, parts(self.inputs))

    def graph_of(self, classifier: CheckedModel) -> Graph:
        """Reads the layers of this function with other weights.

        Args:
            classifier: `classifier` or `init_classifier`, perhaps with weights replaced.

        Returns:
            Its layers, and the steps between them.
        """
        if self.targets == "tokens":
            raise NotApplicable(_NOT_OF_TOKENS)
        self.progress("reading the layers", 0, 1)
        if self.trusts_graph and classifier is self.classifier:
            return graph_of(classifier.trace(self.any_inputs[:1]), classifier.weights)
        return read_graph(classifier, self._probe(classifier.batch_size))


def _margins_and_errors(logits: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    return margins_of(logits, y), zero_one(logits, y)


def _require_finite(name: str, values: np.ndarray, start: int = 0) -> None:
    if not (finite := np.isfinite(values).reshape(len(values), -1).all(axis=1)).all():
        point = start + finite.argmin()
        raise NotFinite(f"the model gives a NaN or an infinity at point {point} of {name}")


def _scores(context: Context, on_test: bool) -> PointScores:
    if on_test:
        return context.score("x_test", context.test_inputs, context.y_test)
    return context.score("x", context.inputs, context.y)
