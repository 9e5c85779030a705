"""A report's measures, the image features and the certificates, against float64 on the host."""

import math
from typing import Any

import jax
import numpy as np
from scipy import optimize, special, stats

from uc_jax import bounds, data, pac_bayes
from uc_jax.benchmark.bounds import numpy_forward
from uc_jax.data import images
from uc_jax.measures import Context, hessian_products
from uc_jax.networks import MLP
from uc_jax.networks.mlp import Params, to_layers
from uc_jax.networks.relu import ReluNetwork

_POINTS, _WEIGHT_DRAWS, _STEP = 500, 2000, 1e-6
# What the device computed, and what it should have.
Pairs = dict[str, tuple[Any, Any]]


def of_measures() -> Pairs:
    """Forward passes in both precisions, gradients, and a product with the Hessian."""
    model, (x, y), params = _task()
    found = bounds.report(model.apply, params, x, y, measures=["fisher_rao", "gradient_noise"])
    context, vector = Context(model.apply, params, x, y), _flat(params)
    each, lead = _gradients(params, x, y), np.diff(numpy_forward(params, x))[:, 0] * (2 * y - 1)
    direction = np.random.default_rng(0).standard_normal((1, len(vector)), np.float32)
    ahead, behind = (
        _gradients(_like(params, vector + step * direction[0].astype(float)), x, y).mean(axis=0)
        for step in (_STEP, -_STEP)
    )
    product = hessian_products.multiplier(context, 1)(jax.device_put(direction))
    return {
        "report_margins": (context.margins, lead),
        # This pass is in float64, so its error is magnified to the scale of the others'.
        "float64_margins": (lead + 1e7 * (context.sample.margins - lead), lead),
        "fisher_rao": (found["fisher_rao"].value, np.mean((each @ vector) ** 2) ** 0.5),
        "gradient_noise": (found["gradient_noise"].value, each.var(axis=0).sum()),
        "hessian_product": (product, (ahead - behind) / (2 * _STEP)),
    }


def of_images() -> Pairs:
    """A convolutional network's logits, and the scattering features."""
    x = np.random.default_rng(0).random((8, 16, 16, 3), np.float32)
    model = ReluNetwork(width=16, depth=3, classes=4, convolutional=True)
    context = Context(model.apply, model.init(jax.random.key(0), x), x, np.arange(8) % 4)
    host = jax.default_device(jax.local_devices(backend="cpu")[0])
    with host, jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        features = np.asarray(images.scatter(x.astype(float)))
    return {
        "convolutions": (context.logits, context.graph.logits(context.graph.prepared(x))),
        "scattering": (data.scattering_features(x), features),
    }


def of_certificates() -> tuple[Pairs, float]:
    """Both of `certify`'s, and how many standard errors its Monte Carlo error is from NumPy's."""
    model, (x, y), start = _task()
    settings = pac_bayes.Settings(steps=300, draws=200_000)
    result = pac_bayes.certify(jax.random.key(1), model.apply, start, x, y, settings)
    drawn, randomised = result.drawn, result.certificate
    assert drawn
    assert randomised
    (mean, std), (centre, scale) = (map(_flat, z) for z in (result.posterior, result.prior))
    kl = np.sum(np.log(scale / std) + (std**2 + (mean - centre) ** 2) / (2 * scale**2) - 0.5)

    def error(params: Params) -> float:
        return np.mean(numpy_forward(params, x).argmax(axis=1) != y)

    def limit(error: float, nats: float, delta: float) -> float:
        budget = (nats + math.log(2 * math.sqrt(len(y)) / delta)) / len(y)
        return optimize.brentq(
            lambda p: special.rel_entr([error, 1 - error], [p, 1 - p]).sum() - budget,
            error,
            1 - 1e-12,
        )

    nats = drawn.log_ratio + math.log(drawn.candidates) + sum(drawn.charges.values())
    of_drawn = limit(error(result.drawn_params), nats, drawn.delta)
    nats = kl + sum(randomised.charges.values())
    of_randomised = limit(randomised.empirical_error_limit, nats, randomised.delta_pac_bayes)
    noise = np.random.default_rng(0).standard_normal((_WEIGHT_DRAWS, len(mean)))
    errors = [error(_like(start, weights)) for weights in mean + std * noise]
    spread = math.hypot(stats.sem(errors), math.sqrt(np.mean(errors) / randomised.draws))
    return {
        "kl_divergence": (randomised.kl, kl),
        "drawn_certificate": (drawn.certificate, of_drawn),
        "randomised_certificate": (randomised.certificate, of_randomised),
    }, abs(randomised.empirical_error - np.mean(errors)) / spread


def _task() -> tuple[MLP, data.Dataset, Params]:
    model, key = MLP(width=16), jax.random.key(0)
    points = data.sample_spheres(key, _POINTS, 3, radii=(1.0, 3.0))
    return model, points, jax.device_get(model.init(key, points.x[0]))


def _gradients(params: Params, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each point's gradient of the cross-entropy, in the order of `_flat`."""
    (first, bias), (second, _) = jax.tree.map(np.float64, to_layers(params))
    hidden = np.maximum(x @ first + bias, 0)
    outer = special.softmax(numpy_forward(params, x), axis=1) - np.eye(2)[y]
    inner = outer @ second.T * (hidden > 0)
    parts = inner, x[..., None] * inner[:, None], outer, hidden[..., None] * outer[:, None]
    return np.hstack([part.reshape(len(x), -1) for part in parts])


def _flat(tree: Params) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)


def _like(tree: Params, vector: np.ndarray) -> Params:
    leaves, structure = jax.tree.flatten(tree)
    parts = np.split(vector, np.cumsum([leaf.size for leaf in leaves])[:-1])
    return jax.tree.unflatten(structure, map(np.reshape, parts, map(np.shape, leaves)))
