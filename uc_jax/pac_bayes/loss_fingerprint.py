"""Identifies a user's own loss by some of its values, since a function is never stored."""

import contextlib

import numpy as np

from uc_jax._checks import InputError
from uc_jax.losses import describe
from uc_jax.pac_bayes.problem import Problem

# How far the probes lie from their targets, in units of a typical target's size.
_DISTANCES = (0.01, 0.1, 0.3, 1, 3, 10, 100)
_PROBES = 512


def fingerprint_of_loss(problem: Problem) -> list[float | None] | None:
    """The mean loss of fixed outputs at each distance, or None for a built-in loss.

    An entry is None where those outputs lie outside the function's domain.
    """
    if describe(problem.loss)["built_in"]:
        return None
    y, width = np.asarray(problem.points.y), problem.network.classifier.outputs
    if problem.classes is None:
        y = y[np.linspace(0, len(y) - 1, _PROBES).astype(int)]
    else:
        y = np.resize(np.arange(len(problem.classes), dtype=y.dtype), _PROBES)
    centre = y.reshape(_PROBES, -1).mean(axis=1, keepdims=True) * (problem.loss.targets == "values")
    offsets = problem.target_scale * np.sin(np.arange(1, _PROBES * width + 1) ** 1.5)
    means: list[float | None] = [None] * len(_DISTANCES)
    for index, distance in enumerate(_DISTANCES):
        with contextlib.suppress(InputError):
            outputs = centre + distance * offsets.reshape(_PROBES, width)
            means[index] = float(problem.loss.evaluate(outputs, y).mean())
    return means


def require_same_loss(stored: list[float | None] | None, problem: Problem) -> None:
    if (fingerprint := fingerprint_of_loss(problem)) is None and stored is None:
        return
    found, expected = np.array(fingerprint, float), np.array(stored, float)
    slack = 1e-6 * np.nan_to_num(abs(expected)).max()
    if found.shape != expected.shape or not np.allclose(found, expected, 0, slack, equal_nan=True):
        raise InputError(
            f"this function gives other values than the loss {problem.loss.name} that was "
            "certified: give that one"
        )
