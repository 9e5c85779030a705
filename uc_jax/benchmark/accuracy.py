"""What the device computes, against NumPy in float64."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from scipy import special, stats

from uc_jax import bounds, data, pac_bayes, surrogate, theory, training
from uc_jax._jax import jit
from uc_jax.benchmark.bounds import numpy_forward
from uc_jax.networks import MLP
from uc_jax.networks.mlp import Params, from_layers, to_layers
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Method
from uc_jax.training.trainer import Trainee, train_runs

# Few and small steps, since SGD amplifies rounding, and a ReLU that flips is no rounding error.
_STEPS, _RATE, _DRAWS = 150, 0.02, 20_000


def numpy_sgd(params: Params, points: data.Dataset, rate: float, momentum: float = 0.0) -> Params:
    """One example a step on the sigmoid loss, with the gradient written out."""
    layers = [[np.array(part, float) for part in layer] for layer in to_layers(params)]
    weights = [part for layer in layers for part in layer]
    velocities = [0 * part for part in weights]
    for x, y in zip(*points, strict=True):
        seen = [x.astype(float)]
        for kernel, bias in layers:
            z = seen[-1] @ kernel + bias
            seen.append(np.maximum(z, 0))
        error = (special.expit(z) - (np.arange(len(z)) == y)) / len(z)
        gradients: list[np.ndarray] = []
        for (kernel, _), layer_input in zip(layers[::-1], seen[-2::-1], strict=True):
            gradients = [np.outer(layer_input, error), error, *gradients]
            error = (kernel @ error) * (layer_input > 0)
        for part, velocity, gradient in zip(weights, velocities, gradients, strict=True):
            velocity[...] = momentum * velocity + gradient
            part -= rate * velocity
    return from_layers(layers)  # type: ignore[arg-type]


def relative_errors(width: int, input_dim: int) -> dict[str, float]:
    """Products in TF32 or bfloat16 would put these near 1e-3, or above."""
    model, key = MLP(width=width), jax.random.key(0)
    points = data.sample_spheres(key, _STEPS, input_dim)
    start = jax.device_get(model.init(key, points.x[0]))
    exact = numpy_sgd(start, points, _RATE)
    # A schedule keeps a count, which rules out the blocked form.
    forms = {"blocked": optax.sgd(_RATE), "plain": optax.sgd(optax.constant_schedule(_RATE))}
    trained = {
        name: training.train_epoch(model, sgd, start, sgd.init(start), points)[0]
        for name, sgd in forms.items()
    }
    method = Method(model, forms["blocked"])
    run = Trainee(points, training.MarginStopping(), Snapshot.initial(method.optimizer, start))
    trained["lanes"] = next(
        train_runs(method, [run], lanes=2, input_dim=input_dim + 1)
    ).snapshot.kept

    def moved(params: Params) -> np.ndarray:
        return np.asarray(to_layers(params)[0][0], float) - to_layers(start)[0][0]

    pairs = {f"{name}_sgd": (moved(params), moved(exact)) for name, params in trained.items()}
    lead = np.diff(numpy_forward(start, points.x))[:, 0] * (2 * points.y - 1)
    pairs["margins"] = training.evaluate(model, start, points).margins, lead
    spectral = [np.linalg.norm(np.asarray(kernel, float), 2) for kernel, _ in to_layers(start)]
    pairs["spectral_norms"] = (
        np.array(bounds.layer_norms(start, start).spectral),
        np.array(spectral),
    )
    q, budget = np.array(np.meshgrid([0, 0.01, 0.5], [1e-9, 1e-3, 1]), np.float32)
    pairs["kl_inverse"] = jit()(theory.kl_inverse)(q, budget), theory.kl_inverse(q, budget)
    return errors_of(pairs)


def errors_of(pairs: Mapping[str, tuple[Any, Any]]) -> dict[str, float]:
    """The relative error of each pair's first array."""
    return {
        name: float(np.linalg.norm(np.asarray(found, float) - true) / np.linalg.norm(true))
        for name, (found, true) in pairs.items()
    }


def standard_errors_off() -> dict[str, float]:
    """How far each sampler's means are from their exact values, at worst."""
    key, setting, found = jax.random.key(0), surrogate.Setting(20, 200, 2, 3), {}
    laws = surrogate.exact_laws(setting)
    for sampler in "direct", "exact":
        trials = jax.device_get(surrogate.simulate(key, setting, trials=_DRAWS, sampler=sampler))
        fields = "negated_margin", "test_error", "negated_error", "reflected_error"
        found[f"{sampler}_sampler"] = max(
            _off(getattr(trials, x), getattr(laws, x)) for x in fields
        )
    kernel = np.full((4, 1), 0.5, np.float32)
    x = np.ones((_DRAWS, 4), np.float32)
    logits = pac_bayes.sample_logits(key, lambda w, x: x @ w, pac_bayes.Gaussian(kernel, kernel), x)
    return found | {"drawn_logits": _off(logits <= 0, stats.norm.cdf(-2))}


def _off(values: np.ndarray, exact: float) -> float:
    values = np.ravel(values).astype(float)
    return float(abs(values.mean() - exact) / stats.sem(values))
