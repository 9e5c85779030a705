"""Everything about a certificate that is settled before training: its data, prior and charges."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import shareable_copy
from uc_jax.bounds.fixed_arrays import require_untrained_features, require_untrained_model
from uc_jax.data import Dataset
from uc_jax.data.column_guards import require_sound_columns
from uc_jax.data.inputs import Inputs, in_memory
from uc_jax.data.labels import encode_labels, find_classes
from uc_jax.data.points import checked_inputs, checked_points, checked_test_points
from uc_jax.data.several import Packed, first_two, for_rows, packing_of
from uc_jax.measures.imported import require_same_as_source
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes import transforms
from uc_jax.pac_bayes.disagreement import Comparison, compare
from uc_jax.pac_bayes.guards import Findings, guard_points, trusted_prior
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split
from uc_jax.pac_bayes.transforms import InputTransform


class Problem(NamedTuple):
    """A certificate to be trained. Verification rebuilds it, and compares it with the stored one.

    Attributes:
        network: the model, with its dense layers found.
        params: the tree that gives the Gaussians their structure and their fixed leaves.
        initial: the mean of a data-free prior, or where a learnt one starts.
        start: the caller's trained weights, if any.
        given: the training inputs as they were given, of which two are kept.
        points: the training points after `transform`, but for its rotation.
        test: the test points, in the same form.
        classes: the label of each class.
        split: the points that a learnt prior or the scaling sees, and those that the bound is on.
        transform: what is done to the inputs.
        charges: nats for each choice of prior that looked at the points.
        findings: the repeated rows, and what else the guards found among the points.
        notes: what the guards did to the initial weights, and what the user vouched for.
        comparison: the caller's own network, and unlabelled points to compare it on.
    """

    network: RandomisedNetwork
    params: Params
    initial: Weights
    start: Weights | None
    given: Inputs
    points: Dataset
    test: Dataset | None
    classes: np.ndarray
    split: Split
    transform: InputTransform
    charges: dict[str, float]
    findings: Findings
    notes: list[str]
    comparison: Comparison | None

    def bound_points(self) -> Dataset:
        """The n points that the prior does not see."""
        return _taken(self.points, self.split.bound)

    def turned(self) -> "Problem":
        """A copy of the points and weights in the axes in which the posterior is diagonal."""
        if (rotation := self.transform.rotation) is None:
            return self

        def turn(points: Dataset) -> Dataset:
            InputTransform(rotation=rotation).apply_in_place(x := shareable_copy(points.x))
            return Dataset(x, points.y)

        return self._replace(
            initial=transforms.rotated(self.network, self.initial, rotation),
            start=self.start and transforms.rotated(self.network, self.start, rotation),
            points=turn(self.points),
            test=self.test and turn(self.test),
        )


def pose(
    apply_fn: ApplyFn,
    init_params: Params,
    x: Any,
    y: Any,
    settings: Settings,
    split: Split,
    *,
    trained: Params | None = None,
    x_test: Any = None,
    y_test: Any = None,
    classes: Sequence[Any] | None = None,
    statistics: Sequence[str] | None = None,
    features: Callable[[np.ndarray], np.ndarray] | None = None,
    scale_inputs: bool = False,
    rotate: bool | np.ndarray = False,
    indices_first: bool = True,
    own_network: tuple[ApplyFn, Params] | None = None,
    unlabelled: Any = None,
) -> Problem:
    """Checks the arguments of `certify`, and transforms the inputs. `rotate` may be a matrix."""
    x, y = checked_points("x", x, "y", y)
    given = checked_test_points(x, x_test, y_test, natural_repeats=settings.natural_repeats)
    split.require_within(len(y))
    if packing_of(x) and (features or scale_inputs or rotate is not False):
        raise InputError("features, scale_inputs and rotate are for one array of inputs")
    learnt = settings.prior == "learnt"
    if scale_inputs and trained is not None:
        raise InputError("trained weights expect the inputs as they are: leave out scale_inputs")
    if learnt and rotate is not False:
        raise InputError("rotate is for a data-free prior")
    if (own_network is None) != (unlabelled is None):
        raise InputError("own_network and unlabelled must be given together")
    if own_network and not settings.candidates:
        raise InputError("your own network is certified through a drawn one: raise candidates")
    further = checked_inputs("unlabelled", unlabelled, x) if own_network else None
    require_sound_columns(x, y, given, further)
    tested = given[0] if given else None
    if not features:
        require_same_as_source(apply_fn, x=x, x_test=tested)
    if own_network:
        require_same_as_source(own_network[0], x=x, x_test=tested, unlabelled=further)
    if features and not settings.pretrained:
        require_untrained_features(features)
    as_given = [in_memory("x", x), *([in_memory("x_test", tested)] if given else [])]
    arrays, labels = as_given, [y, *(given or ())[1:]]
    # Scaling and rotation round, so equal rows are sought before them.
    findings = guard_points(*_datasets(arrays, labels), further, split, settings.natural_repeats)

    transform, charges = InputTransform(features), dict[str, float]()
    if features or scale_inputs or rotate is not False:
        arrays = [transform(array) for array in arrays]
    if scale_inputs:
        transform, charges = transforms.scale_in_place(arrays, split, learnt)
        transform = transform._replace(features=features)
    if rotate is not False:
        transform = transform._replace(rotation=transforms.rotation_for(arrays[0], rotate))
    # Running statistics come from the same tree as the prior's mean, and stay as they are.
    centre = trained if learnt and trained is not None else init_params
    network = RandomisedNetwork(for_rows(apply_fn, x), centre, arrays[0], statistics)
    if not settings.pretrained:
        model = network.classifier
        traced = model.trace(arrays[0][:1])
        require_untrained_model(traced, model.weights, model.statistics, source_of(apply_fn))
    if rotate is not False:
        transforms.kernel_to_rotate(network)
    known = find_classes(labels, network.classifier.outputs, classes, indices_first=indices_first)
    labels = [encode_labels(each, known) for each in labels]
    points, test = _datasets(arrays, labels)
    comparison = None
    if own_network and further is not None:
        own_function = for_rows(own_network[0], x), own_network[1]
        comparison = compare(own_function, *_datasets(as_given, labels), known, further)

    own = None if trained is None else network.classifier.having(trained, "trained")
    initial, start = network.classifier.trained, own.trained if own else None
    if start and not learnt and all(np.array_equal(start[name], initial[name]) for name in start):
        raise InputError("init_params equal the trained weights: keep a copy from before training")
    notes: list[str] = []
    # A learnt prior's mean that the caller trained has every right to classify well.
    if not (learnt and start):
        network, notes, paid = trusted_prior(network, _taken(points, split.bound), settings)
        charges = charges | paid
    weights = network.classifier.weights
    if own and any(not np.array_equal(own.weights[x], weights[x]) for x in own.statistics):
        notes.append(
            "The trained running statistics saw the points, so the initial ones were used."
        )
    initial = jax.device_get(network.classifier.trained)
    return Problem(
        network,
        centre,
        initial,
        start,
        outline(x),
        points,
        test,
        known,
        split,
        transform,
        charges,
        findings,
        notes,
        comparison,
    )


def outline(x: Inputs) -> Inputs:
    """Two of the points, so that the others need not stay in memory."""
    two = first_two(x)
    return dataclasses.replace(x, source=Packed("x", two) if packing_of(x) else two, scale=1.0)


def _datasets(arrays: list[np.ndarray], labels: list[np.ndarray]) -> tuple[Dataset, Dataset | None]:
    points, *test = map(Dataset, arrays, labels)
    return points, next(iter(test), None)


def _taken(points: Dataset, rows: np.ndarray) -> Dataset:
    return points if np.array_equal(rows, np.arange(len(points.y))) else points.take(rows)
