import itertools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from uc_jax import InputError, bounds, networks

KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)
LAYERS = [
    (np.float32(RANDOM.normal(size=shape)), np.float32(RANDOM.normal(size=shape[1])))
    for shape in [(2, 3), (3, 3), (3, 3)]
]
MLP, PARAMS = networks.MLP(3, 3, 3), networks.mlp.from_layers(LAYERS)
X, Y = np.float32(RANDOM.normal(size=(6, 2))), np.arange(6) % 3


def enumerated(layers, p):
    """Every path from an input or a bias, one by one, in float64."""
    total = 0.0
    for first, (kernel, bias) in enumerate(layers):
        later = [k for k, _ in layers[first + 1 :]]
        for start in [bias, *(kernel if first == 0 else [])]:
            for units in itertools.product(range(3), repeat=len(later) + 1):
                edges = (k[i, j] for k, i, j in zip(later, units, units[1:], strict=False))
                total += abs(math.prod(map(float, [start[units[0]], *edges]))) ** p
    return total ** (1 / p)


def numpy_margins(layers):
    z = np.float64(X)
    for index, (kernel, bias) in enumerate(layers):
        z = (np.maximum(z, 0) if index else z) @ kernel + bias
    return np.array([row[y] - np.delete(row, y).max() for row, y in zip(z, Y, strict=True)])


def central_differences(function, layers):
    arrays, tree = jax.tree.flatten(jax.tree.map(np.float64, layers))
    for array in arrays:
        for index in np.ndindex(array.shape):
            values, own = [], array[index]
            for array[index] in own + 1e-6, own - 1e-6, own:
                values.append(function(jax.tree.unflatten(tree, arrays)))
            yield (values[0] - values[1]) / 2e-6


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


@pytest.mark.parametrize("p", [1, 2])
def test_the_path_norm_and_its_gradient_are_those_of_the_enumerated_paths(p):
    assert bounds.path_norm(PARAMS, p=p) == pytest.approx(enumerated(LAYERS, p), rel=1e-6)
    compiled = jax.jit(jax.value_and_grad(lambda layers: bounds.path_norm(layers, p=p)))
    pruned = jax.tree.map(lambda w: w * (abs(w) > 0.5), LAYERS)
    dead = [(0 * LAYERS[0][0], 0 * LAYERS[0][1]), *LAYERS[1:]]
    for layers in LAYERS, pruned, dead, jax.tree.map(np.zeros_like, LAYERS):
        value, gradient = compiled(layers)
        assert value == pytest.approx(enumerated(layers, p), rel=1e-5)
        expected = list(central_differences(lambda w: enumerated(w, p), layers))
        np.testing.assert_allclose(flat(gradient), expected, rtol=1e-4, atol=1e-6)


def test_the_logarithm_vmaps_and_holds_where_float32_does_not():
    def scaled(scale):
        return bounds.log_path_norm([scale * kernel for kernel, _ in LAYERS])

    scales = np.float32([1e-15, 1, 1e25])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(scaled)))(scales)
    at_one = math.log(enumerated([(kernel, 0 * bias) for kernel, bias in LAYERS], 2))
    np.testing.assert_allclose(values, at_one + 3 * np.log(scales), rtol=1e-5)
    np.testing.assert_allclose(slopes * scales, 3, rtol=1e-5)


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train)(nn.Conv(2, (3, 3))(x / 2)))
        x = nn.max_pool(x + nn.Conv(2, (3, 3))(x), (2, 2), (2, 2))
        return nn.softmax(nn.Dense(3)(x.reshape(len(x), -1)))


@pytest.mark.usefixtures("numpy_semantics")
def test_a_residual_network_has_the_values_of_its_report():
    x, model = np.float32(RANDOM.normal(size=(6, 4, 4, 1))), Residual()
    shapes = jax.eval_shape(lambda: model.init(KEY, x, train=False))
    params = jax.tree.map(lambda z: np.float32(RANDOM.normal(size=z.shape)), shapes)
    params["batch_stats"] = jax.tree.map(abs, params["batch_stats"])
    report = bounds.report(model, params, x, Y, measures=["log_path_norm_1", "margin_q10"])

    @jax.jit
    def traced(params, x, y):
        norm = bounds.log_path_norm(params, p=1, apply_fn=model, example=x)
        return norm, bounds.margins(model, params, x, y)

    norm, margins = traced(params, x, Y)
    assert norm == pytest.approx(report["log_path_norm_1"].value, rel=1e-5)
    np.testing.assert_allclose(margins, report.margins, rtol=1e-4)


def test_the_margins_and_their_gradient_are_numpys():
    np.testing.assert_allclose(bounds.margins(MLP, PARAMS, X, Y), numpy_margins(LAYERS), rtol=1e-5)

    @jax.jit
    @jax.grad
    def gradient(layers):
        return bounds.margins(MLP.apply, networks.mlp.from_layers(layers), X, Y).mean()

    expected = list(central_differences(lambda w: numpy_margins(w).mean(), LAYERS))
    np.testing.assert_allclose(flat(gradient(LAYERS)), expected, rtol=1e-4, atol=1e-6)
    assert np.isfinite(flat(gradient(jax.tree.map(np.zeros_like, LAYERS)))).all()


@pytest.mark.usefixtures("numpy_semantics")
def test_a_module_differentiates_in_its_own_weights():
    def both(module):
        norm = bounds.path_norm(None, p=1, apply_fn=module, example=X)
        return norm + bounds.margins(module, None, X, 2 * (Y % 2) - 1).sum()

    module = nnx.Linear(2, 1, kernel_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    found = nnx.jit(nnx.grad(both))(module)["kernel"][...]
    np.testing.assert_allclose(found[:, 0], 1 + (2 * (Y % 2) - 1) @ X, rtol=1e-5)


def test_labels_that_are_no_classes_are_refused_or_give_nan():
    for y, cause in (Y + 1, "holds 3"), (Y - 1, "holds -1"), (np.eye(3)[Y], "6 class indices"):
        with pytest.raises(InputError, match=cause):
            bounds.margins(MLP, PARAMS, X, y)
    found = jax.jit(lambda y: bounds.margins(MLP, PARAMS, X, y))(Y + 1)
    np.testing.assert_array_equal(jnp.isnan(found), Y == 2)
