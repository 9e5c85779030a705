"""Everything about a certificate that is fixed before training: its data, prior and charges."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from uc_jax import losses
from uc_jax._checks import InputError
from uc_jax._jax import jit
from uc_jax.bounds.fixed_arrays import require_untrained_model
from uc_jax.data import Dataset
from uc_jax.data.images import compile_scattering, scattering_on_device
from uc_jax.data.inputs import in_memory
from uc_jax.data.labels import encode_labels, find_classes
from uc_jax.data.several import for_rows
from uc_jax.data.units import count_units
from uc_jax.losses import Loss, zero_one
from uc_jax.measures.imported import require_same_as_source
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.mlp import Params
from uc_jax.pac_bayes import built_in, feature_prior, transforms
from uc_jax.pac_bayes.design import Design, FeatureMap, feature_map
from uc_jax.pac_bayes.disagreement import Comparison, compare, own_classifier
from uc_jax.pac_bayes.given_data import GivenData
from uc_jax.pac_bayes.guards import SECOND_PRIOR_NATS, Findings, guard_points, trusted_prior
from uc_jax.pac_bayes.input_form import InputForm
from uc_jax.pac_bayes.monte_carlo import StageProgress
from uc_jax.pac_bayes.randomised import RandomisedNetwork, Weights
from uc_jax.pac_bayes.settings import Settings
from uc_jax.pac_bayes.split import Split
from uc_jax.pac_bayes.targets import TargetTransform, centre_and_scale
from uc_jax.pac_bayes.trainable import Frozen
from uc_jax.pac_bayes.transforms import InputTransform

_CONSTANT_HEAD = (
    "The prior's last layer starts from a constant: the median target of the rows that do not "
    "count in n."
)


class OwnModel(NamedTuple):
    """The caller's architecture, with the arguments of `certify` of these names.

    With `frozen`, it is that model's trainable tail.
    """

    apply_fn: ApplyFn
    init_params: Params
    trained: Params | None = None
    statistics: Sequence[str] | None = None
    frozen: Frozen | None = None

    @classmethod
    def tail_of(cls, frozen: Frozen) -> "OwnModel":
        return cls(frozen.apply_fn, frozen.params, None, (), frozen)


class Problem(NamedTuple):
    """A certificate to be trained. Verification rebuilds it, and compares it with the stored one.

    Attributes:
        design: the network, what is done to its inputs and outputs, and the loss.
        settings: how to train, and δ.
        network: the model, with its dense layers found.
        params: the tree that gives the Gaussians their structure and their fixed leaves.
        initial: the mean of a data-free prior, or where a learnt one starts.
        start: the caller's trained weights, if any.
        points: the n points that the bound is on, on the device. They have been through
            `transform`, but for its rotation. Their targets are as `loss` takes them.
        prior_points: those that a learnt prior is trained on, in the same form.
        test: the test points, in the same form.
        classes: the label of each class, or None if the targets are no classes.
        split: the training points that a learnt prior or the scaling sees, and the n others.
        transform: what is done to the inputs.
        charges: nats for each choice of prior that looked at the points, but for its scales.
        findings: the repeated rows, and what else the guards found among the points.
        notes: where a default came from, and what was done to the inputs and initial weights.
        comparison: the caller's own network, and unlabelled points to compare it on.
        loss: what is certified, on outputs that `design.targets` has restored.
        units: how many independent groups, or else rows, the bound's points are.
        target_scale: the size of a typical target about its centre, from the prior's split or
            else from the loss's cap.
        prior_groups: the group of each of `prior_points`, numbered from 0, if there are groups.
        form: what new inputs must look like.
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
    classes: np.ndarray | None
    split: Split
    transform: InputTransform
    charges: dict[str, float]
    findings: Findings
    notes: list[str]
    comparison: Comparison | None
    loss: Loss
    units: int
    target_scale: float
    prior_groups: np.ndarray | None
    form: InputForm

    def standardised(self) -> "Problem":
        """The same problem for work in float32, with targets and a loss for the raw outputs."""
        if (targets := self.design.targets).kind != "values":
            return self

        def scaled(part: Dataset) -> Dataset:
            return part._replace(y=targets.standardised(part.y))

        return self._replace(
            design=dataclasses.replace(
                self.design, targets=targets._replace(shift=None, scale=None)
            ),
            points=scaled(self.points),
            prior_points=self.prior_points and scaled(self.prior_points),
            test=self.test and scaled(self.test),
            loss=targets.standardised_loss(self.loss),
            target_scale=1.0 if targets.scale else self.target_scale,
        )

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

    def with_built_in(self, hidden: tuple[int, ...] | None) -> "Problem":
        """The same points, for the built-in network with other hidden layers."""
        design = dataclasses.replace(self.design, hidden=hidden)
        example = np.zeros((1, *self.points.x.shape[1:]), np.float32)
        params, network = _built_in(design, example, self.network.classifier.outputs, self.loss)
        initial = jax.device_get(network.classifier.trained)
        return self._replace(design=design, network=network, params=params, initial=initial)


def build_problem(
    data: GivenData,
    design: Design,
    settings: Settings,
    split: Split,
    model: OwnModel | None,
    *,
    loss: Loss = zero_one,
    features: Any = None,
    classes: Sequence[Any] | None = None,
    indices_first: bool = True,
    rotation: np.ndarray | None = None,
    progress: StageProgress | None = None,
) -> Problem:
    """Applies the guards, transforms the inputs, and builds the prior's mean.

    Args:
        data: the checked points.
        design: the network, and what is done to its inputs. The rest is filled in from the data.
        settings: with their defaults resolved.
        split: of the training points.
        model: the caller's architecture, or None for the built-in network.
        loss: what is certified, with its kind of targets. A default cap replaces its own.
        features: the caller's feature map, if the design has one.
        classes: the label of each logit, where the labels do not tell.
        indices_first: as for `find_classes`.
        rotation: a stored one, in place of the points' principal axes.
        progress: is told of the work of an encoder or of frozen layers.
    """
    learnt, groups = settings.prior == "learnt", data.train.groups
    targets = TargetTransform(loss.targets or "classes", data.train.y.shape[1:])
    design = dataclasses.replace(design, targets=targets, grouped=groups is not None)
    split.require_fitting(len(data.train), groups)
    if classes is not None and loss.targets != "classes":
        raise InputError(f"classes is for a loss on classes, and the loss is the {loss.name} one")
    parts, frozen = data.parts, model.frozen if model else None
    given = [Dataset(in_memory(name, part.x), part.y) for name, part in parts.items()]
    if data.train.x.missing and not design.fills_missing:
        for name, part in zip(parts, given, strict=True):
            if np.isnan(part.x.min()):
                raise InputError(
                    f"{name} holds a NaN, and features take no missing cells: fill them, or give "
                    "--features=none"
                )
    if design.features == "scattering" and not data.encoder:
        shapes = compile_scattering([part.x.shape for part in given])
        if design.rotate and rotation is None:
            transforms.compile_rotation(*shapes)
    # Scaling and rotation round, so equal rows are sought before them.
    findings = guard_points(data, given, split, loss, settings.natural_repeats)
    loss, centre, scale, notes = _fitted_to_targets(loss, data, design, split)
    if frozen or (data.encoder and not model):
        # Labels that do not fit are refused before the long work on the inputs.
        classes = _fitting_classes(data, frozen, loss, classes)
    raw = "" if not data.encoder else getattr(data.train.raw, "kind", "images")
    encoder, data = data.encoder, data.encoded(progress)
    notes += getattr(encoder, "notes", [])
    _require_same_as_sources(data, design, model)
    if frozen:
        given = [Dataset(frozen.features(x.x, progress), x.y) for x in data.parts.values()]
    elif encoder:
        given = [Dataset(in_memory(name, x.x), x.y) for name, x in data.parts.items()]
    transform, inputs, paid = _transformed(given, design, split, learnt, features, rotation)
    if frozen:
        transform, notes = transform._replace(features=frozen.features), notes + frozen.notes
    charges = paid | design.charges() | {"design": settings.design_bits * math.log(2)}
    notes += _notes_on_missing_cells(given[0].x, transform) if design.fills_missing else []
    # The built-in network needs only their shape, so the device goes on with the features.
    example = np.asarray(inputs[0][:8]) if model else np.zeros((1, *inputs[0].shape[1:]), "f4")

    labels, own, known = [part.y for part in given], None, None
    if data.own_network:
        own = own_classifier(
            for_rows(data.own_network[0], data.train.x), data.own_network[1], given[0].x
        )
    if model:
        # Running statistics come from the same tree as the prior's mean, and stay as they are.
        params = model.trained if learnt and model.trained is not None else model.init_params
        network = _own_model(data, design, settings, model, params, example)
        if targets.kind == "classes":
            outputs = network.classifier.outputs
            known = find_classes(labels, outputs, classes, indices_first=indices_first)
    else:
        if targets.kind == "classes":
            known = find_classes(labels, own.outputs if own else None, classes)
        if centre is not None:
            targets = targets._replace(shift=tuple(centre.tolist()), scale=tuple(scale.tolist()))
        outputs = math.prod(targets.shape) if known is None else len(known)
        params, network = _built_in(design, example, outputs, loss)
    if known is not None:
        given = [Dataset(part.x, encode_labels(part.y, known)) for part in given]
    loss = losses.for_model(loss, network.classifier.outputs, given[0].y)
    train, *test = (Dataset(x, part.y) for x, part in zip(inputs, given, strict=True))
    points = _take(train, split.bound)

    start = None
    if model:
        if frozen:
            is_kept = frozen.is_pretrained
        else:
            network, start, said, paid = _guard_weights(network, model, points, settings, loss)
            notes, charges = notes + said, charges | paid
            is_kept = (learnt and start is not None) or (design.given_prior and settings.pretrained)
        if centre is not None and not is_kept and (constant := _constant_head(network, centre)):
            network, notes = network.replacing(constant), [*notes, _CONSTANT_HEAD]
    comparison = None
    if own and known is not None and data.unlabelled is not None:
        comparison = compare(own, given, known, data.unlabelled)
    design = dataclasses.replace(
        design,
        rotate=transform.rotation is not None,
        loss=losses.describe(loss),
        targets=targets,
    )
    form = InputForm.of(data.train, points.x.shape[1:] if design.features == "own" else None)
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
        loss,
        count_units(len(split.bound), None if groups is None else groups[split.bound]),
        float(scale.max()),
        None if groups is None else pd.factorize(groups[split.prior])[0],
        form._replace(raw=raw),
    )


def _fitting_classes(data: GivenData, frozen: Frozen | None, loss: Loss, classes: Any) -> Any:
    """Each logit's label, if the targets are classes. Refuses targets that the outputs miss."""
    labels, outputs, raw = [part.y for part in data.parts.values()], None, data.train.raw
    if frozen:
        rows = frozen.features(data.sample.x[:2])
        outputs = math.prod(jax.eval_shape(frozen.apply_fn, frozen.params, rows).shape[1:])
    if loss.targets == "classes":
        if classes is None and raw is not None and outputs and frozen and frozen.is_pretrained:
            classes = raw.classes_for(outputs)
        classes = find_classes(labels, outputs, classes, indices_first=True)
        labels, outputs = [encode_labels(y, classes) for y in labels], outputs or len(classes)
    losses.for_model(loss, outputs or math.prod(labels[0].shape[1:]), labels[0])
    return classes


def _fitted_to_targets(
    loss: Loss, data: GivenData, design: Design, split: Split
) -> tuple[Loss, np.ndarray | None, np.ndarray, list[str]]:
    """The loss with any default cap, a regression's centre and scale, and a note on that cap."""
    y, notes = data.train.y[split.prior], list[str]()
    if loss.targets != "values" or not (len(y) or design.default_cap or design.hidden is not None):
        return loss, None, np.array([loss.cap / 4 if loss.cap else 1.0]), notes
    if not len(y):
        needed = "a default cap" if design.default_cap else "the target's centre and scale"
        raise InputError(
            f"{needed} must come from points that the certificate does not count, and none are set "
            "aside: raise scaling_points, or leave it out and give 4 points or more"
        )
    if design.default_cap:
        loss = losses.named(loss.name, losses.default_cap(y))
        notes.append(
            f"The cap of {loss.cap:g} was taken from the targets of {len(y):,} rows that do not "
            "count in n: --loss_cap sets your own."
        )
    return loss, *centre_and_scale(y, loss.cap), notes


def _transformed(
    given: list[Dataset],
    design: Design,
    split: Split,
    learnt: bool,
    features: Any,
    rotation: np.ndarray | None,
) -> tuple[InputTransform, list[Any], dict[str, float]]:
    """The inputs' transform, their values on the device before its rotation, and its charges."""
    transform, charges = InputTransform(features_of(design, features)), dict[str, float]()
    inputs: list[Any] = [part.x for part in given]
    if design.fills_missing:
        inputs = [np.asarray(x, np.float32).reshape(len(x), -1) for x in inputs]
        indicated, is_second = transforms.indicated_columns(inputs[0], split, learnt)
        transform = transform._replace(indicated=indicated)
        charges |= {"indicators of missing cells": SECOND_PRIOR_NATS} if is_second else {}
    elif design.features == "scattering":
        inputs = scattering_on_device(inputs)
    elif transform.features or design.scale_inputs or design.rotate:
        inputs = [transform(x) for x in inputs]
    is_shaped = design.features == "backbone" and not learnt and len(split.prior)
    if design.scale_inputs and is_shaped and inputs[0][0].size <= transforms.MAX_ROTATED:
        transform = feature_prior.shaped_to(transform, inputs[0][split.prior])
    elif design.scale_inputs:
        shift, scale, charges["input scaling"] = transforms.fit_scaling(inputs[0], split, learnt)
        transform = transform._replace(shift=shift, scale=scale)
    if design.fills_missing:
        inputs = [transform.completed(x) for x in inputs]
    inputs = transform.scale_and_rotate(inputs)
    is_new_width = transform.indicated is not None or design.features == "backbone"
    is_too_wide = is_new_width and inputs[0].shape[1] > transforms.MAX_ROTATED
    if design.rotate and not is_too_wide:
        axes = transforms.rotation_for(inputs[0], True if rotation is None else rotation)
        transform = transform._replace(rotation=axes)
    return transform, inputs, charges


def _notes_on_missing_cells(x: np.ndarray, transform: InputTransform) -> list[str]:
    if not (count := np.isnan(x).sum()):
        return []
    columns = 0 if transform.indicated is None else len(transform.indicated)
    return [
        f"Missing cells were filled: {count:,}. Columns with an indicator of them: {columns:,}."
    ]


def features_of(design: Design, own: Any) -> FeatureMap | None:
    """The first step of a design's `InputTransform`. `own` is the caller's feature map, if any."""
    if design.hidden is not None:
        return built_in.Flattened(feature_map(design.features, own))
    return None if design.features in ("none", "backbone") else feature_map(design.features, own)


def _require_same_as_sources(data: GivenData, design: Design, model: OwnModel | None) -> None:
    """Refuses an imported model that differs from its source on these points."""
    inputs = {"x": data.train.x, "x_test": data.test.x if data.test else None}
    if model and model.frozen:
        model.frozen.require_same_as_source(**inputs)
    elif model and not features_of(design, np.asarray):
        require_same_as_source(model.apply_fn, **inputs)
    if data.own_network:
        require_same_as_source(data.own_network[0], **inputs, unlabelled=data.unlabelled)


def _built_in(
    design: Design, example: np.ndarray, outputs: int, loss: Loss
) -> tuple[Params, RandomisedNetwork]:
    # Stored certificates of the error on independent rows have a prior with no biases.
    biased = loss != zero_one or design.grouped
    params = built_in.initial_params(design, example.shape[1], outputs, biased=biased)
    kind = design.targets.kind
    return params, RandomisedNetwork(
        built_in.relu_network, params, example, None, kind, trial=False
    )


def _constant_head(network: RandomisedNetwork, centre: np.ndarray) -> Weights:
    """A last layer that always gives `centre`, or no weights if the model has no such layer."""
    head, weights = network.head(), network.classifier.weights
    if not (head and head.bias and weights[head.bias].size == len(centre)):
        return {}
    matrix = np.zeros_like(head.joined(weights))
    matrix[-1] = centre
    return {name: x.astype(weights[name].dtype) for name, x in head.parted(matrix, weights).items()}


def _own_model(
    data: GivenData,
    design: Design,
    settings: Settings,
    model: OwnModel,
    params: Params,
    example: np.ndarray,
) -> RandomisedNetwork:
    apply_fn = model.apply_fn if model.frozen else for_rows(model.apply_fn, data.train.x)
    network = RandomisedNetwork(apply_fn, params, example, model.statistics, design.targets.kind)
    if not (settings.pretrained or model.frozen):
        found, source = network.classifier, source_of(model.apply_fn)
        require_untrained_model(found.trace(example[:1]), found.weights, found.statistics, source)
    if design.rotate:
        transforms.kernel_to_rotate(network)
    return network


def _guard_weights(
    network: RandomisedNetwork, model: OwnModel, points: Dataset, settings: Settings, loss: Loss
) -> tuple[RandomisedNetwork, Weights | None, list[str], dict[str, float]]:
    """The network with weights that may be a prior's, any trained ones, notes, and charges."""
    if model.trained is None:
        network, notes, charges = trusted_prior(network, points, settings, loss)
        return network, None, notes, charges
    trained = network.classifier.having(model.trained, "trained")
    if settings.prior == "learnt":
        # A learnt prior's mean that the caller trained has every right to predict well.
        return network, trained.trained, [], {}
    if all(np.array_equal(trained.weights[x], w) for x, w in network.classifier.trained.items()):
        raise InputError("init_params equal the trained weights: keep a copy from before training")
    network, notes, charges = trusted_prior(network, points, settings, loss)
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
