"""Checks that initial weights, which a certificate takes for free, have not seen the sample."""

import math
import re
from typing import Any

import jax
import numpy as np
import pandas as pd

from uc_jax.data.inputs import Inputs, as_inputs, batches
from uc_jax.graph.dense import last_layer_input
from uc_jax.graph.program import flatten
from uc_jax.networks.function import CheckedModel, Classifier, Model, filled

PRETRAINED_HELP = (
    "Declares that the initial weights, and any other array in the model, were made without these "
    "points. Without it, certificates do not use initial weights that already fit the points, "
    "or trained running statistics, and certify refuses any array that it cannot initialise afresh."
)
LIFT = "--pretrained vouches that they never saw these points"
# Standard errors from chance. What stays under this is less than a certificate's own slack.
_SIGNIFICANT = 4
_LEAST_SHUFFLES, _MOST_SHUFFLES, _SHUFFLED_WEIGHTS, _LEAST_POINTS = 64, 2048, 2**25, 1024
# A probe of trained weights beats those of all its shuffles by this much in κ, or in correlation.
_PROBE_GAP, _PROBE_SHUFFLES, _PROBE_POINTS, _PROBE_INPUTS = 0.2, 16, 1024, 64
# Spectral normalisation keeps a random vector, and its estimate, among the statistics.
_RANDOM_AT_START = re.compile(r"kernel/(u|sigma)$")


def initial_statistics(start: CheckedModel) -> dict[str, np.ndarray]:
    """A mean of 0 or a variance of 1 for each running statistic that has moved from those."""
    arrays = {name: np.asarray(start.weights[name]) for name in start.statistics}
    return {
        name: np.full_like(array, not re.search(r"mean[^/]*(/\w+)?$|mu$", name))
        for name, array in arrays.items()
        if array.any() and (array != 1).any() and not _RANDOM_AT_START.search(name)
    }


def has_learnt(start: CheckedModel, x: Any, y: np.ndarray) -> bool:
    """Whether these weights know more about the targets than random ones would.

    Integers in `y` are class indices. Floats are values that the first outputs would follow.
    """
    x, y = as_inputs("x", x), y.reshape(len(y), -1) if y.dtype.kind == "f" else y
    return _predicts(start, x, y) or _has_trained_features(start, x, y)


def _predicts(start: CheckedModel, x: Inputs, y: np.ndarray) -> bool:
    """Whether these weights predict the targets better than chance or a lucky draw explains.

    On easy data a random network often beats chance. But its weights are exchangeable, so the same
    numbers, shuffled and with random signs, then do as well now and again. Trained ones stand out.
    """
    generator = np.random.default_rng(0)
    kappa, spread = _agreement(start, x, y)
    if kappa <= _SIGNIFICANT * spread / math.sqrt(len(y)):
        return False
    enough = max(_LEAST_POINTS, math.ceil((4 * _SIGNIFICANT * spread / kappa) ** 2))
    rows = np.sort(generator.choice(len(y), min(enough, len(y)), replace=False))
    x, y = as_inputs("x", x[rows]), y[rows]
    own, shuffled = _agreement(start, x, y)[0], []
    weights = max(sum(array.size for array in start.trained.values()), 1)
    for done in range(min(max(_SHUFFLED_WEIGHTS // weights, _LEAST_SHUFFLES), _MOST_SHUFFLES)):
        shuffled.append(_agreement(start.replacing(_shuffled(generator, start)), x, y)[0])
        # If every shuffle does well, the function itself holds what was learnt.
        if max(shuffled) >= own and min(shuffled) < own / 2:
            return False
        # Beating the first shuffles may itself be luck, unless it is by far.
        if done + 1 == _LEAST_SHUFFLES and (_stands_out(own, shuffled) or max(shuffled) >= own):
            break
    return bool(own > min(0.5, np.mean(shuffled) + 3 * np.std(shuffled) + 1e-9))


def _has_trained_features(start: CheckedModel, x: Inputs, y: np.ndarray) -> bool:
    """Whether a linear probe learns the labels from these weights far better than from shuffles.

    It finds a trained body under a new last layer, and a classifier with its classes reordered.
    """
    generator = np.random.default_rng(0)
    count = min(len(y), _PROBE_POINTS, max(2**24 // x[:1].size, 128))
    rows = np.sort(generator.choice(len(y), count, replace=False))
    size = min(start.batch_size, count)
    parts = [filled(part, size) for part in batches("x", x[rows], size)]

    def scores(classifier: CheckedModel) -> np.ndarray:
        found = jax.device_get([classifier.run(_logits_and_features, part) for part in parts])
        layers = (np.concatenate(layer, dtype=float)[:count] for layer in zip(*found, strict=True))
        return np.array([_probe(layer.reshape(count, -1), y[rows]) for layer in layers])

    own = scores(start)
    shuffled: list[np.ndarray] = []
    suspect = own > max(_PROBE_GAP, _SIGNIFICANT / math.sqrt(count))
    while suspect.any() and len(shuffled) < _PROBE_SHUFFLES:
        shuffled.append(scores(start.replacing(_shuffled(generator, start))))
        suspect &= own > shuffled[-1] + _PROBE_GAP
    return any(_stands_out(own[i], np.array(shuffled)[:, i]) for i in np.flatnonzero(suspect))


def _logits_and_features(model: Model, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    features = last_layer_input(flatten(model.trace(x)), [*model.weights.values(), x])
    logits = model.forward(x)
    return logits, features if features.shape[:1] == x.shape[:1] else logits


def _stands_out(own: float, shuffled: Any) -> bool:
    return bool(own > np.mean(shuffled) + 6 * np.std(shuffled))


def _probe(features: np.ndarray, y: np.ndarray) -> float:
    """The `_agreement` of a ridge model that predicts each half of the points from the other."""
    features = np.nan_to_num(features, posinf=0, neginf=0)
    features = (features - features.mean(axis=0)) / (np.ptp(features, axis=0) + 1e-300)
    if features.shape[1] > _PROBE_INPUTS:
        projection = np.random.default_rng(0).normal(size=(features.shape[1], _PROBE_INPUTS))
        features = features @ projection
    features = np.column_stack([features / (features.std() or 1), np.ones(len(y))])
    if y.ndim == 1:
        y = np.unique(y, return_inverse=True)[1]
    targets = y[:, None] == np.arange(y.max() + 1) if y.ndim == 1 else _standardised(y)
    predicted = np.zeros(targets.shape)
    for fitted, scored in (np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2]):
        z = features[fitted]
        weights = np.linalg.solve(z.T @ z + np.eye(z.shape[1]), z.T @ targets[fitted])
        predicted[scored] = features[scored] @ weights
    if y.ndim > 1:
        return _correlation(predicted, y)
    return _kappa(predicted.argmax(axis=1), y, y.max() + 1)[0]


def _agreement(model: CheckedModel, x: Inputs, y: np.ndarray) -> tuple[float, float]:
    """Cohen's κ with class indices, or the correlation with values, and √n times its deviation."""
    given = batches("x", x, model.batch_size)
    if y.ndim > 1:
        count = min(model.outputs, y.shape[1])
        return _correlation(model.logits(given)[:, :count], y[:, :count]), 1 / math.sqrt(count)
    assert isinstance(model, Classifier)
    return _kappa(model.predicted(given), y, max(model.outputs, 2))


def _correlation(outputs: np.ndarray, y: np.ndarray) -> float:
    """The columns' mean correlation: of their values, or of their ranks, which outliers spare."""
    values = np.nan_to_num(outputs, posinf=0, neginf=0), y
    ranks = tuple(pd.DataFrame(z).rank().to_numpy() for z in values)
    return max(float(np.mean(_standardised(a) * _standardised(b))) for a, b in (values, ranks))


def _standardised(z: np.ndarray) -> np.ndarray:
    z = np.asarray(z, float) - z[0]
    return (z - z.mean(axis=0)) / (z.std(axis=0) + 1e-300)


def _kappa(predicted: np.ndarray, y: np.ndarray, classes: int) -> tuple[float, float]:
    shares = (np.bincount(z, minlength=classes) / len(y) for z in (predicted, y))
    chance = min(float(np.dot(*shares)), 1 - 1e-12)
    kappa = (np.mean(predicted == y) - chance) / (1 - chance)
    return float(kappa), math.sqrt(min(chance / (1 - chance), 1))


def _shuffled(generator: np.random.Generator, start: CheckedModel) -> dict[str, np.ndarray]:
    shuffled = {}
    for name, array in start.trained.items():
        values = generator.permutation(np.asarray(array).ravel()).reshape(array.shape)
        shuffled[name] = np.where(generator.random(array.shape) < 0.5, values, -values)
    return shuffled
