"""The certificates against their statements in mpmath, and against a known true error."""

import itertools

import jax
import mpmath as mp
import numpy as np
import pytest

from uc_jax import bounds
from uc_jax.bounds import formulas
from uc_jax.bounds.augmented import Augmented
from uc_jax.bounds.formulas import vc_dimension_bound
from uc_jax.graph.chain import chain_of
from uc_jax.graph.reading import read_graph
from uc_jax.graph.structure import mlp_graph
from uc_jax.measures.operators import references
from uc_jax.measures.sample import measure_sample
from uc_jax.networks.function import Classifier
from uc_jax.networks.mlp import from_layers

NAMES = ["covering", "pac_bayes", "rademacher", "frobenius", "vc"]
FLIP, RATIO = 0.05, mp.mpf("1.05")


def sign_network(outputs):
    """relu(x) - relu(-x), a little moved, and a start near it."""
    generator = np.random.default_rng(0)
    last = np.array([[1.0], [-1.0]]) * ([-1, 1] if outputs == 2 else 1)
    exact = [(np.array([[1.0, -1.0]]), np.zeros(2)), (last, np.zeros(outputs))]
    return [jax.tree.map(lambda x: x + generator.normal(0, 0.02, x.shape), exact) for _ in range(2)]


def draw(seed, n, flip=FLIP):
    """The sign network is right but for the flipped labels, so its true error is `flip`."""
    generator = np.random.default_rng(seed)
    x = generator.uniform(0.9, 1, (n, 1)) * generator.choice([-1, 1], (n, 1))
    return np.float32(x), (x[:, 0] > 0) ^ (generator.random(n) < flip)


def certify(layers, start, x, y):
    graph, initial = mlp_graph(from_layers(layers)), mlp_graph(from_layers(start)).layers
    sample = measure_sample(graph, [x], y.astype(int), initial[0])
    problem = formulas.MarginData.of(Augmented(chain_of(graph), initial), sample, 0.05)
    return {
        name: getattr(formulas, name.replace("rademacher", "two_layers"))(problem) for name in NAMES
    }


def matrices(layers):
    stacked = [np.vstack(layer) for layer in layers]
    return [np.column_stack([k, np.eye(len(k))[-1]]) for k in stacked[:-1]] + stacked[-1:]


def stated(layers, start, x, y, gamma):
    """docs/certificates.md, line by line, on explicit matrices."""
    norm, n, inputs = np.linalg.norm, len(y), np.column_stack([np.float64(x), np.ones(len(y))])
    ks, k0s = matrices(layers), matrices(start)
    logits = np.maximum(inputs @ ks[0], 0) @ ks[1]
    c = logits.shape[1]
    margins = np.where(y, 1, -1) * (logits @ ([-1, 1] if c == 2 else [1]))
    kappa, g = (mp.sqrt(2), 2 * mp.sqrt(c)) if c == 2 else (1, 1)
    ramp, data = np.clip(1 - margins / gamma, 0, 1).mean(), norm(inputs)

    def rounded(*radii):
        powers = [mp.ceil(mp.log(radius, RATIO)) for radius in radii]
        paid = [*powers, mp.nint(mp.log(gamma, RATIO))]
        charge = mp.log(20 * mp.fprod(1.5 * (abs(k) + 1) * (abs(k) + 2) for k in paid))
        return *(RATIO**k for k in powers), charge

    def master(complexity, charge):
        return ramp + 2 * complexity + 3 * mp.sqrt(charge / (2 * n))

    moves, spectral = [k - k0 for k, k0 in zip(ks, k0s, strict=True)], [norm(k, 2) for k in ks]
    s1, s2, b1, b2, charge = rounded(*spectral, *(norm(d, axis=0).sum() for d in moves))
    spread = (mp.cbrt(b1 * s2) ** 2 + mp.cbrt(b2 * s1) ** 2) ** 1.5
    size = mp.sqrt(2) * kappa * data * spread * mp.sqrt(mp.log(2 * 3**2)) / gamma
    dudley = min(4 * a + 12 * size / n * mp.log(1 / a) for a in np.geomspace(1e-5, 1, 5000))
    yield master(dudley, charge)

    s1, s2, radius, charge = rounded(*spectral, norm(inputs, axis=1).max())
    eta = mp.sqrt(1 + gamma / (2 * kappa * radius * s1 * s2)) - 1
    widths = [sum(map(mp.sqrt, [*k.shape, 2 * mp.log(4)])) for k in ks]
    sigmas = [eta * s / t for s, t in zip((s1, s2), widths, strict=True)]
    kl = sum(norm(d) ** 2 / (2 * sigma**2) for d, sigma in zip(moves, sigmas, strict=True))
    budget, q = (kl + mp.log(2) + mp.log(2 * mp.sqrt(n)) + charge) / n, np.mean(margins <= gamma)
    yield mp.findroot(
        lambda p: q * mp.log(q / p) + (1 - q) * mp.log((1 - q) / (1 - p)) - budget,
        (q, 0.99),
        "anderson",
    )

    a, b, charge = rounded(norm(ks[1]), norm(moves[0]))
    hidden = 2 * b * data + norm(np.maximum(inputs @ k0s[0], 0))
    yield master(mp.sqrt(2) * g * a * hidden / (gamma * n), charge + 2 * mp.log(mp.binomial(6, 3)))

    product, charge = rounded(norm(ks[0]) * norm(ks[1]))
    peeling = 1 + mp.sqrt(4 * mp.log(2) + 2 * (c == 2))
    yield master(g * peeling * product * data / (gamma * n), charge)

    d = 2 + (4 + 7) * mp.log(4 * mp.e * 4 * mp.log(2 * mp.e * 4, 2), 2)
    yield (
        np.mean(margins <= 0)
        + mp.sqrt(2 * d * mp.log(mp.e * n / d) / n)
        + mp.sqrt(mp.log(20) / 2 / n)
    )


@pytest.mark.parametrize("outputs", [1, 2])
def test_each_certificate_is_its_stated_formula(outputs):
    layers, start = sign_network(outputs)
    x, y = draw(0, 20_000)
    curves = certify(layers, start, x, y)
    found = [np.exp(curves[name].log_sizes[-8:][0]) for name in NAMES]
    expected = [float(x) for x in stated(layers, start, x, y, curves["covering"].margins[-8])]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert all(np.greater(found[1:], expected[1:]))


@pytest.mark.parametrize(
    ("units", "weights"),
    [([1, 1], [2, 2]), ([1000, 1], [3000, 1001]), ([9, 9, 9, 1], [900, 90, 90, 10])],
)
def test_past_the_vc_bound_there_are_fewer_sign_patterns_than_labellings(units, weights):
    m = int(vc_dimension_bound(units, weights)) + 1
    layers = enumerate(zip(units, itertools.accumulate(weights), strict=True), 1)
    assert mp.fprod(2 * (2 * mp.e * m * k * i / w) ** w for i, (k, w) in layers) < mp.mpf(2) ** m


def test_the_vc_dimension_of_the_papers_network():
    assert vc_dimension_bound([1000, 1], [3000, 1001]) == pytest.approx(119333.7, abs=0.05)


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.slow
def test_with_much_data_each_is_below_chance_and_holds_over_repeated_draws(outputs):
    layers, start = sign_network(outputs)
    for seed in range(10):
        curves = certify(layers, start, *draw(seed, 400_000))
        for name in NAMES:
            assert FLIP < np.exp(curves[name].log_sizes.min()) < 0.5, name


def test_on_random_labels_none_is_below_chance_even_for_a_network_that_fits_them():
    for n, seed in itertools.product([20, 100_000], range(3)):
        curves = certify(*sign_network(2), *draw(seed, n, flip=0.5))
        assert all(np.exp(curves[name].log_sizes.min()) > 0.5 for name in NAMES)
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(200, 10)), generator.random(200) < 0.5
    first = generator.normal(size=(10, 400)), np.zeros(400)
    fit = np.linalg.lstsq(np.maximum(x @ first[0], 0), 2.0 * y[:, None] - 1)[0]
    layers, start = [first, (fit, np.zeros(1))], [first, (0 * fit, np.zeros(1))]
    assert np.array_equal(mlp_graph(from_layers(layers)).logits(x)[:, 0] > 0, y)
    assert all(curve.log_sizes.min() > 0 for curve in certify(layers, start, x, y).values())


def test_a_links_slope_and_offset_move_into_the_matrices():
    """sigmoid(z) is 1/2 plus a 1-Lipschitz function of z/4 that is 0 at 0, as tanh is."""
    (k1, b1), (k2, b2) = jax.tree.map(np.float32, sign_network(2)[0])
    x = draw(0, 4)[0]

    def norms(function, params):
        def apply_fn(p, x):
            return function(x @ p[0] + p[1][None]) @ p[2] + p[3][None]

        graph = read_graph(Classifier(apply_fn, params, x), x)
        net = Augmented(chain_of(graph), references(graph, None))
        return net.inputs, net.outputs, net.spectral, net.frobenius, net.distance, net.distance_2_1

    as_tanh = [k1 / 4, b1 / 4, k2, b2 + k2.sum(axis=0) / 2]
    np.testing.assert_allclose(
        norms(jax.nn.sigmoid, [k1, b1, k2, b2]), norms(jax.nn.tanh, as_tanh), 1e-5
    )


def test_a_convolution_is_certified_as_its_matrix():
    generator = np.random.default_rng(0)
    x, y = np.float32(generator.normal(size=(50, 1, 4, 4))), generator.integers(2, size=50)
    kernel, bias, last = (
        np.float32(generator.normal(size=s)) for s in [(2, 1, 3, 3), (1, 2, 1, 1), (32, 2)]
    )

    def first(kernel, bias, x):
        return (jax.lax.conv(x, kernel, (1, 1), "SAME") + bias).reshape(len(x), -1)

    with jax.default_matmul_precision("highest"):
        matrix = first(kernel, 0 * bias, np.eye(16, dtype=np.float32).reshape(16, 1, 4, 4))
    models = [
        (lambda p, x: jax.nn.relu(first(*p[:2], x)) @ p[2], [kernel, bias, last]),
        (
            lambda p, x: jax.nn.relu(x.reshape(-1, 16) @ p[0] + p[1]) @ p[2],
            [matrix, first(0 * kernel, bias, x[:1]), last],
        ),
    ]
    conv, dense = (bounds.report(*model, x, y, flatness=False) for model in models)
    for name in "rademacher_certificate", "frobenius_certificate":
        assert conv[name].uncapped == pytest.approx(dense[name].uncapped, rel=1e-5)
    for name in "covering_certificate", "pac_bayes_certificate":
        assert 0.9999 <= conv[name].uncapped / dense[name].uncapped < 1.5
    for name in "log_path_norm_1", "log_path_norm_2", "log_product_spectral":
        assert conv[name].value == pytest.approx(dense[name].value, rel=1e-5)
