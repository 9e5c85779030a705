"""The surrogate's samplers against a NumPy loop, and against each other."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from scipy import special, stats

from uc_jax.benchmark.timing import mean_seconds
from uc_jax.surrogate import Setting, min_norm, reflected_points, simulate


def numpy_loop(setting: Setting, trials: int) -> np.ndarray:
    """The direct sampler's fields, a row a trial: in float32, with the weights in closed form."""
    generator, m, signal = np.random.default_rng(0), setting.m, setting.k1**2
    std, points = math.sqrt(setting.k2_squared / setting.noise_dim), reflected_points(setting)
    normal = 1 + math.sqrt(m / points) * (np.arange(m) < points)
    rows = []
    for _ in range(trials):
        y = generator.choice(np.array([-1, 1], np.float32), m)
        noise = generator.standard_normal((m + 1, setting.noise_dim), np.float32)
        noise *= std
        w = y @ noise[:m]
        from_noise = y * (noise[:m] @ w)
        cross = from_noise - np.einsum("md,md->m", noise[:m], noise[:m])
        reflected = from_noise - 2 * normal * (normal @ from_noise) / (normal @ normal)
        train, negated, mixed = signal + from_noise, signal - from_noise, signal + reflected
        test_error = special.ndtr(-signal / (std * np.linalg.norm(w)))
        terms = cross[0], np.abs(cross).max(), noise[m] @ w, negated.mean()
        errors = np.mean(train <= 0), test_error, np.mean(negated <= 0), np.mean(mixed <= 0)
        rows.append((*terms, *errors))
    return np.array(rows)


def seconds_per_trial(setting: Setting, trials: dict[str, int], rounds: int) -> dict[str, float]:
    """The time of a trial for each of `numpy`, `direct` and `exact` that `trials` names."""
    sample = functools.partial(simulate, jax.random.key(0), setting)
    contenders = {
        name: functools.partial(numpy_loop, setting, count)
        if name == "numpy"
        else functools.partial(sample, trials=count, sampler=name)
        for name, count in trials.items()
    }
    return {name: time / trials[name] for name, time in mean_seconds(contenders, rounds).items()}


def lstsq_loop(setting: Setting, trials: int) -> np.ndarray:
    """Each minimum-norm trial's training, test, negated and reflected errors, for decay 0."""
    generator, m, k = np.random.default_rng(0), setting.m, setting.signal_dim
    std, centre = math.sqrt(setting.k2_squared / setting.noise_dim), setting.k1 / math.sqrt(k * m)
    points = reflected_points(dataclasses.replace(setting, label_noise=0))
    normal, flips = 1 + math.sqrt(m / points) * (np.arange(m) < points), setting.label_noise
    rows = []
    for _ in range(trials):
        true = generator.choice([-1.0, 1.0], m)
        y = np.where(generator.random(m) < flips, -true, true)
        x = generator.standard_normal((m, k + setting.noise_dim), np.float32)
        x *= std
        x[:, :k] = centre * true[:, None]
        w = np.linalg.lstsq(x, y.astype(np.float32))[0]
        signal, noise = y * (x[:, :k] @ w[:k]), y * (x[:, k:] @ w[k:])
        reflected = noise - 2 * normal * (normal @ noise) / (normal @ normal)
        train, *bad = (np.mean(signal + part <= 0) for part in (noise, -noise, reflected))
        clean = special.ndtr(-centre * w[:k].sum() / (std * np.linalg.norm(w[k:])))
        rows.append((train, flips + (1 - 2 * flips) * clean, *bad))
    return np.array(rows)


def min_norm_against_numpy(
    setting: Setting, trials: int, rounds: int
) -> tuple[dict[str, float], float]:
    """The seconds that each takes, and the most standard errors between their mean errors."""
    contenders: dict[str, Any] = {
        "numpy": lambda: lstsq_loop(setting, trials),
        "jax": lambda: simulate(jax.random.key(0), setting, trials=trials, learner=min_norm),
    }
    theirs, ours = contenders["numpy"](), np.array(contenders["jax"]()[-4:], float).T
    stderr = np.hypot(stats.sem(ours), stats.sem(theirs))
    # An error that is the same in every trial differs by float32's rounding.
    off = np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) / np.maximum(stderr, 1e-6)
    return mean_seconds(contenders, rounds), float(off.max())
