"""Measures of all the weights as one vector. They need no structure."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from uc_jax.measures.context import Context, lasting, once
from uc_jax.measures.measure import Measure, Value
from uc_jax.measures.parametrisations import Parametrisations, find_parametrisations
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.statistics import describe_statistics

JIANG = "Jiang et al. 2020"
COST = "a sum over the weights"


def _total(context: Context, amounts: Mapping[str, Any]) -> float:
    """Adds up a number for each weight, as often as the model holds that weight."""
    source = source_of(context.apply_fn)
    copies = source.copies if source else {}
    return sum(x * copies.get(name.removeprefix("params/"), 1) for name, x in amounts.items())


def _frozen(context: Context) -> set[str]:
    """The weights that PyTorch marks as not trained, and those that equal their initial values."""
    source, weights = source_of(context.apply_fn), context.weights
    marked = {f"params/{name}" for name in source.frozen} if source else set()
    start = {} if context.init_params is None else context.init_weights
    unmoved = {name for name, x in start.items() if np.array_equal(x, weights[name])}
    # A whole model is frozen for inference, which says nothing about its training.
    return set().union(*(names for names in (marked, unmoved) if weights.keys() - names))


def _count(context: Context) -> Value:
    sizes, notes = {name: x.size for name, x in context.weights.items()}, []
    if frozen := _frozen(context):
        trained = _total(context, {name: n for name, n in sizes.items() if name not in frozen})
        notes.append(f"{round(trained):,} are trained, and the others frozen")
    if (source := source_of(context.apply_fn)) and source.counted:
        notes.append(source.counted)
    notes.append(
        f"without running statistics: {describe_statistics(context.classifier.statistics)}"
    )
    return Value(round(_total(context, sizes)), "; ".join(notes))


@once
def _parametrisations(context: Context) -> Parametrisations:
    # Whether a factor is a mask depends on its values, so any that were found are read again.
    first = context.cached(_first_parametrisations)
    return find_parametrisations(context.classifier, first.example) if first.variables else first


@lasting()
def _first_parametrisations(context: Context) -> Parametrisations:
    return find_parametrisations(context.classifier, context.any_inputs[:1])


def _length(context: Context, start: Mapping[str, Any] | None = None, note: str = "") -> Value:
    """The distance from `start`, or else from zero, of the weights that the layers use."""
    found, start = _parametrisations(context), start or {}
    squares = {
        name: np.sum((np.asarray(x, float) - np.asarray(start.get(name, 0), float)) ** 2)
        for name, x in found.used(context.classifier).items()
    }
    if found.variables:
        note += f"; as the model uses them: {describe_statistics(list(found.variables))}"
    return Value(math.sqrt(_total(context, squares)), f"l2, with biases{note}")


@once
def _distance(context: Context) -> Value:
    if context.init_classifier is None:
        return _length(context, note="; the reference is zero")
    return _length(context, _parametrisations(context).used(context.init_classifier))


DISTANCE = Measure(
    "parameter_distance", _distance, formula=r"$\lVert w - w^0\rVert_2$", cost=COST, source=JIANG
)
PARAMETERS = (
    Measure("parameter_count", _count, formula="the length of $w$", cost="none"),
    Measure("parameter_norm", _length, formula=r"$\lVert w\rVert_2$", cost=COST, source=JIANG),
    dataclasses.replace(
        DISTANCE, name="distance_from_init", formula="the same as `parameter_distance`"
    ),
    DISTANCE,
)
