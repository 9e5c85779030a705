"""Everything about a certificate that is fixed before training: its data, prior and charges."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax.bounds.fixed_arrays import require_untrained_model
from uc_jax.data import Dataset
from uc_jax.data.images import scattering_on_device
from uc_jax.data.inputs import in_memory
from uc_jax.data.labels import encode_labels, find_classes
from uc_jax.data.several import for_rows
from uc_jax.losses import Loss, zero_one
from uc_jax.measures.imported import require_same_as_source
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes import built_in, transforms
from uc_jax.pac_bayes.design import Design, FeatureMap, feature_map
from uc_jax.pac_bayes.disagreement import Comparison, compare, own_classifier
from uc_jax.pac_bayes.given_data import GivenData
from uc_jax.pac_bayes.guards import Findings, guard_points, trusted_prior
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split
from uc_jax.pac_bayes.transforms import InputTransform


class OwnModel(NamedTuple):
    """The caller's architecture, with the arguments of `certify` of these names."""

    apply_fn: ApplyFn
    init_params: Params
    trained: Params | None = None
    statistics: Sequence[str] | None = None


class Problem(NamedTuple):
    """A certificate to be trained. Verification rebuilds it, and compares it with the stored one.

    Attributes:
        design: the network, and what is done to its inputs.
        settings: how to train, and δ.
        network: the model, with its dense layers found.
        params: the tree that gives the Gaussians their structure and their fixed leaves.
        initial: the mean of a data-free prior, or where a learnt one starts.
        start: the caller's trained weights, if any.
        points: the n points that the bound is on, on the device. They have been through
            `transform`, but for its rotation.
        prior_points: those that a learnt prior is trained on, in the same form.
        test: the test points, in the same form.
        classes: the label of each class.
        split: the training points that a learnt prior or the scaling sees, and the n others.
        transform: what is done to the inputs.
        charges: nats for each choice of prior that looked at the points, but for its scales.
        findings: the repeated rows, and what else the guards found among the points.
        notes: what the guards did to the initial weights.
        comparison: the caller's own network, and unlabelled points to compare it on.
        loss: what is certified.
    """

    design: Design
    settings: Settings
    network: RandomisedNetwork
    params: Params
    initial: Weights
    start: Weights | None
    points: Dataset
    prior_points: Dataset | None
    test: Dataset | None
    classes: np.ndarray
    split: Split
    transform: InputTransform
    charges: dict[str, float]
    findings: Findings
    notes: list[str]
    comparison: Comparison | None
    loss: Loss = zero_one

    def rotated(self) -> "Problem":
        """The same problem in the axes in which the posterior is diagonal."""
        if (rotation := self.transform.rotation) is None:
            return self
        x, x_test = InputTransform(rotation=rotation).scale_and_rotate(
            (self.points.x, self.test.x if self.test else None)
        )
        return self._replace(
            initial=transforms.rotated(self.network, self.initial, rotation),
            start=self.start and transforms.rotated(self.network, self.start, rotation),
            points=self.points._replace(x=x),
            test=self.test and self.test._replace(x=x_test),
        )

    def with_built_in(self, design: Design) -> "Problem":
        """The same points, for the built-in network of a design with other hidden layers."""
        example = np.zeros((1, *self.points.x.shape[1:]), np.float32)
        params = built_in.initial_params(design, example.size, len(self.classes))
        network = RandomisedNetwork(built_in.relu_network, params, example)
        initial = jax.device_get(network.classifier.trained)
        return self._replace(design=design, network=network, params=params, initial=initial)


def build_problem(
    data: GivenData,
    design: Design,
    settings: Settings,
    split: Split,
    model: OwnModel | None,
    *,
    features: Any = None,
    classes: Sequence[Any] | None = None,
    indices_first: bool = True,
    rotation: np.ndarray | None = None,
) -> Problem:
    """Applies the guards, transforms the inputs, and builds the prior's mean.

    Args:
        data: the checked points.
        design: the network, and what is done to its inputs.
        settings: with their defaults resolved.
        split: of the training points.
        model: the caller's architecture, or None for the built-in network.
        features: the caller's feature map, if the design has one.
        classes: the label of each logit, where the labels do not tell.
        indices_first: as for `find_classes`.
        rotation: a stored one, in place of the points' principal axes.
    """
    learnt = settings.prior == "learnt"
    split.require_within(len(data.train))
    _require_same_as_sources(data, design, model)
    parts = {"x": data.train} | ({"x_test": data.test} if data.test else {})
    given = [Dataset(in_memory(name, part.x), part.y) for name, part in parts.items()]
    # Scaling and rotation round, so equal rows are sought before them.
    findings = guard_points(given, data.unlabelled, split, settings.natural_repeats)

    transform = InputTransform(features_of(design, features))
    inputs: list[Any] = [part.x for part in given]
    if design.features == "scattering":
        inputs = [scattering_on_device(x) for x in inputs]
    elif transform.features or design.scale_inputs or design.rotate:
        inputs = [transform(x) for x in inputs]
    charges = design.charges() | {"design": settings.design_bits * math.log(2)}
    if design.scale_inputs:
        scaling, paid = transforms.fit_scaling(inputs[0], split, learnt)
        transform, charges = scaling._replace(features=transform.features), paid | charges
    inputs = transform.scale_and_rotate(inputs)
    example = np.asarray(inputs[0][:8])
    if design.rotate:
        axes = transforms.rotation_for(inputs[0], True if rotation is None else rotation)
        transform = transform._replace(rotation=axes)

    labels, own = [part.y for part in given], None
    if data.own_network:
        own = own_classifier(
            for_rows(data.own_network[0], data.train.x), data.own_network[1], given[0].x
        )
    if model:
        # Running statistics come from the same tree as the prior's mean, and stay as they are.
        params = model.trained if learnt and model.trained is not None else model.init_params
        network = _own_model(data, design, settings, model, params, example)
        known = find_classes(
            labels, network.classifier.outputs, classes, indices_first=indices_first
        )
    else:
        known = find_classes(labels, own.outputs if own else None, classes)
        params = built_in.initial_params(design, example.shape[1], len(known))
        network = RandomisedNetwork(built_in.relu_network, params, example)
    given = [Dataset(part.x, encode_labels(part.y, known)) for part in given]
    train, *test = (Dataset(x, part.y) for x, part in zip(inputs, given, strict=True))
    points = _take(train, split.bound)

    start, notes = None, list[str]()
    if model:
        network, start, notes, paid = _guard_weights(network, model, points, settings)
        charges |= paid
    comparison = None
    if own and data.unlabelled is not None:
        comparison = compare(own, given, known, data.unlabelled)
    return Problem(
        design,
        settings,
        network,
        params,
        jax.device_get(network.classifier.trained),
        start,
        points,
        _take(train, split.prior) if learnt and len(split.prior) else None,
        next(iter(test), None),
        known,
        split,
        transform,
        charges,
        findings,
        notes,
        comparison,
    )


def features_of(design: Design, own: Any) -> FeatureMap | None:
    """The first step of a design's `InputTransform`. `own` is the caller's feature map, if any."""
    if design.hidden is not None:
        return built_in.Flattened(feature_map(design.features, own))
    return None if design.features == "none" else feature_map(design.features, own)


def _require_same_as_sources(data: GivenData, design: Design, model: OwnModel | None) -> None:
    """Refuses an imported model that differs from its source on these points."""
    inputs = {"x": data.train.x, "x_test": data.test.x if data.test else None}
    if model and design.features == "none":
        require_same_as_source(model.apply_fn, **inputs)
    if data.own_network:
        require_same_as_source(data.own_network[0], **inputs, unlabelled=data.unlabelled)


def _own_model(
    data: GivenData,
    design: Design,
    settings: Settings,
    model: OwnModel,
    params: Params,
    example: np.ndarray,
) -> RandomisedNetwork:
    apply_fn = for_rows(model.apply_fn, data.train.x)
    network = RandomisedNetwork(apply_fn, params, example, model.statistics)
    if not settings.pretrained:
        found, source = network.classifier, source_of(model.apply_fn)
        require_untrained_model(found.trace(example[:1]), found.weights, found.statistics, source)
    if design.rotate:
        transforms.kernel_to_rotate(network)
    return network


def _guard_weights(
    network: RandomisedNetwork, model: OwnModel, points: Dataset, settings: Settings
) -> tuple[RandomisedNetwork, Weights | None, list[str], dict[str, float]]:
    """The network with weights that may be a prior's, any trained ones, notes, and charges."""
    if model.trained is None:
        network, notes, charges = trusted_prior(network, points, settings)
        return network, None, notes, charges
    trained = network.classifier.having(model.trained, "trained")
    if settings.prior == "learnt":
        # A learnt prior's mean that the caller trained has every right to classify well.
        return network, trained.trained, [], {}
    if all(np.array_equal(trained.weights[x], w) for x, w in network.classifier.trained.items()):
        raise InputError("init_params equal the trained weights: keep a copy from before training")
    network, notes, charges = trusted_prior(network, points, settings)
    initial = network.classifier.weights
    if any(not np.array_equal(trained.weights[x], initial[x]) for x in trained.statistics):
        notes.append(
            "The trained running statistics saw the points, so the initial ones were used."
        )
    return network, trained.trained, notes, charges


def _take(points: Dataset, rows: np.ndarray) -> Dataset:
    if np.array_equal(rows, np.arange(len(points.y))):
        return points
    return Dataset(_rows(points.x, rows), points.y[rows])


@jit()
def _rows(x: Any, rows: np.ndarray) -> Any:
    return x[rows]
