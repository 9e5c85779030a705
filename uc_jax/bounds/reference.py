"""Checks that initial weights, which a certificate takes for free, have not seen the sample."""

import math
import re
from typing import Any

import jax
import numpy as np

from uc_jax._jax import jit
from uc_jax.data.inputs import Inputs, as_inputs, batches
from uc_jax.graph.dense import last_layer_input
from uc_jax.graph.program import flatten
from uc_jax.networks.function import Classifier

PRETRAINED_HELP = (
    "Vouches that the initial weights, and any array that the model holds besides, never saw these "
    "points. Without it, a certificate does not use ones that already classify the points or "
    "trained running statistics, and certify refuses an array that it cannot draw afresh."
)
LIFT = "--pretrained vouches that they never saw these points"
# Standard errors from chance. What stays under this is less than a certificate's own slack.
_SIGNIFICANT = 4
_LEAST_SHUFFLES, _MOST_SHUFFLES, _SHUFFLED_WEIGHTS, _LEAST_POINTS = 64, 2048, 2**25, 1024
# A probe of trained weights beats those of all its shuffles by this much in κ.
_PROBE_GAP, _PROBE_SHUFFLES, _PROBE_POINTS, _PROBE_INPUTS = 0.2, 16, 1024, 64
# Spectral normalisation keeps a random vector, and its estimate, among the statistics.
_RANDOM_AT_START = re.compile(r"kernel/(u|sigma)$")


def initial_statistics(start: Classifier) -> dict[str, np.ndarray]:
    """A mean of 0 or a variance of 1 for each running statistic that has moved from those."""
    arrays = {name: np.asarray(start.weights[name]) for name in start.statistics}
    return {
        name: np.full_like(array, not re.search(r"mean[^/]*(/\w+)?$|mu$", name))
        for name, array in arrays.items()
        if array.any() and (array != 1).any() and not _RANDOM_AT_START.search(name)
    }


def has_learnt(start: Classifier, x: Any, y: np.ndarray) -> bool:
    """Whether these weights know more about the labels than random ones would."""
    x = as_inputs("x", x)
    return _classifies(start, x, y) or _has_trained_features(start, x, y)


def _classifies(start: Classifier, x: Inputs, y: np.ndarray) -> bool:
    """Whether these weights classify the points better than chance or a lucky draw explains.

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
    own, by_luck = _agreement(start, x, y)[0], []
    weights = max(sum(array.size for array in start.trained.values()), 1)
    for done in range(min(max(_SHUFFLED_WEIGHTS // weights, _LEAST_SHUFFLES), _MOST_SHUFFLES)):
        by_luck.append(_agreement(start.replacing(_shuffled(generator, start)), x, y)[0])
        # If every shuffle does well, the function itself holds what was learnt.
        if max(by_luck) >= own and min(by_luck) < own / 2:
            return False
        # Beating the first shuffles may itself be luck, unless it is by far.
        if done + 1 == _LEAST_SHUFFLES and (_stands_out(own, by_luck) or max(by_luck) >= own):
            break
    return bool(own > min(0.5, np.mean(by_luck) + 3 * np.std(by_luck) + 1e-9))


def _has_trained_features(start: Classifier, x: Inputs, y: np.ndarray) -> bool:
    """Whether a linear probe learns the labels from these weights far better than from shuffles.

    It finds a trained body under a new last layer, and a classifier with its classes reordered.
    """
    generator = np.random.default_rng(0)
    count = min(len(y), _PROBE_POINTS, max(2**24 // x[:1].size, 128))
    rows = np.sort(generator.choice(len(y), count, replace=False))
    size = min(start.batch_size, count)
    parts = [np.resize(part, (size, *part.shape[1:])) for part in batches("x", x[rows], size)]
    program = flatten(start.trace(parts[0]))

    @jit()
    def features(weights: list[jax.Array], batch: Any) -> tuple[jax.Array, jax.Array]:
        logits, hidden = start.apply(weights, batch), last_layer_input(program, [*weights, batch])
        return logits, hidden if hidden.shape[:1] == (size,) else logits

    def scores(classifier: Classifier) -> np.ndarray:
        found = [features(list(classifier.weights.values()), part) for part in parts]
        layers = (np.concatenate(layer, dtype=float)[:count] for layer in zip(*found, strict=True))
        return np.array([_probe(layer.reshape(count, -1), y[rows]) for layer in layers])

    own = scores(start)
    by_luck: list[np.ndarray] = []
    suspect = own > max(_PROBE_GAP, _SIGNIFICANT / math.sqrt(count))
    while suspect.any() and len(by_luck) < _PROBE_SHUFFLES:
        by_luck.append(scores(start.replacing(_shuffled(generator, start))))
        suspect &= own > by_luck[-1] + _PROBE_GAP
    return any(_stands_out(own[i], np.array(by_luck)[:, i]) for i in np.flatnonzero(suspect))


def _stands_out(own: float, by_luck: Any) -> bool:
    return bool(own > np.mean(by_luck) + 6 * np.std(by_luck))


def _probe(features: np.ndarray, y: np.ndarray) -> float:
    """Cohen's κ of a ridge classifier that predicts each half of the points from the other."""
    features = np.nan_to_num(features, posinf=0, neginf=0)
    features = (features - features.mean(axis=0)) / (np.ptp(features, axis=0) + 1e-300)
    if features.shape[1] > _PROBE_INPUTS:
        features = features @ np.random.default_rng(0).normal(
            size=(features.shape[1], _PROBE_INPUTS)
        )
    features = np.column_stack([features / (features.std() or 1), np.ones(len(y))])
    y, said = np.unique(y, return_inverse=True)[1], np.zeros(len(y), int)
    for fitted, scored in (np.s_[::2], np.s_[1::2]), (np.s_[1::2], np.s_[::2]):
        z, targets = features[fitted], y[fitted, None] == np.arange(y.max() + 1)
        weights = np.linalg.solve(z.T @ z + np.eye(z.shape[1]), z.T @ targets)
        said[scored] = (features[scored] @ weights).argmax(axis=1)
    return _kappa(said, y, y.max() + 1)[0]


def _agreement(classifier: Classifier, x: Inputs, y: np.ndarray) -> tuple[float, float]:
    """Cohen's κ of the predictions and the labels, and √n times its deviation by chance."""
    parts = batches("x", x, classifier.batch_size)
    said = np.concatenate([classifier.predicted(part) for part in parts])
    return _kappa(said, y, max(classifier.outputs, 2))


def _kappa(said: np.ndarray, y: np.ndarray, classes: int) -> tuple[float, float]:
    shares = (np.bincount(z, minlength=classes) / len(y) for z in (said, y))
    chance = min(float(np.dot(*shares)), 1 - 1e-12)
    kappa = (np.mean(said == y) - chance) / (1 - chance)
    return float(kappa), math.sqrt(min(chance / (1 - chance), 1))


def _shuffled(generator: np.random.Generator, start: Classifier) -> dict[str, np.ndarray]:
    shuffled = {}
    for name, array in start.trained.items():
        values = generator.permutation(np.asarray(array).ravel()).reshape(array.shape)
        shuffled[name] = np.where(generator.random(array.shape) < 0.5, values, -values)
    return shuffled
