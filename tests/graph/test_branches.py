"""Random graphs, against every path of an explicit network and against dense Jacobians."""

import functools
import math

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from uc_jax import bounds
from uc_jax._jax import jit
from uc_jax.bounds import branched
from uc_jax.measures import Context, norms

WIDTH, POINTS = 2, 16
NAMES = ["log_path_norm_1", "log_path_norm_2", "log_lipschitz", "covering_term", "pac_bayes_term"]


def random_plan(seed):
    """Instructions on vectors of one width. Each reads the one before it, so all are used."""
    generator = np.random.default_rng(seed)
    kinds = generator.permutation(
        ["dense", "dense", "relu", "add", "sub", "concat", "shared", "half"]
    )
    kinds = ["dense", "relu", *kinds, "relu", "dense"]
    return [(kind, int(generator.integers(max(index - 1, 1)))) for index, kind in enumerate(kinds)]


def random_weights(plan, seed):
    generator, found = np.random.default_rng(seed), {}
    for index, (kind, _) in enumerate(plan):
        if kind in ("dense", "concat"):
            rows = WIDTH * (1 + (kind == "concat"))
            found[f"k{index}"] = np.float32(generator.normal(size=(rows, WIDTH)))
            found[f"b{index}"] = np.float32(generator.normal(size=(1, WIDTH)))
    return found


def layer_at(params, plan, index):
    place = 0 if plan[index][0] == "shared" else index
    return params[f"k{place}"], params[f"b{place}"]


def run(plan, params, x):
    values = [x]
    for index, (kind, other) in enumerate(plan):
        z, branch = values[-1], values[other]
        if kind in ("dense", "shared", "concat"):
            kernel, bias = layer_at(params, plan, index)
            z = (jnp.concatenate([z, branch], axis=1) if kind == "concat" else z) @ kernel + bias
        elif kind in ("add", "sub"):
            # The reversal keeps a branch from being read as part of an activation.
            z = z + branch[:, ::-1] if kind == "add" else z - branch[:, ::-1]
        else:
            z = jax.nn.relu(z) if kind == "relu" else z / 2
        values.append(z)
    return values[-1]


def all_paths(plan, params):
    """The product of the weights along each path from an input or a bias to an output."""

    @functools.cache
    def into(index, unit):
        if index < 0:
            return (1.0,)
        kind, other = plan[index]
        if kind in ("relu", "half"):
            return tuple(x / (1 + (kind == "half")) for x in into(index - 1, unit))
        if kind in ("add", "sub"):
            return into(index - 1, unit) + into(other - 1, WIDTH - 1 - unit)
        kernel, bias = layer_at(params, plan, index)
        sources = [(source, i) for source in (index - 1, other - 1) for i in range(WIDTH)]
        rows = zip(np.float64(kernel[:, unit]), sources, strict=False)
        return (float(bias[0, unit]), *(w * x for w, source in rows for x in into(*source)))

    return [x for unit in range(WIDTH) for x in into(len(plan) - 1, unit)]


def lipschitz(plan, params):
    """The limit by hand."""
    found = [1.0]
    for index, (kind, other) in enumerate(plan):
        slope = found[-1]
        if kind in ("dense", "shared", "concat"):
            slope = math.hypot(slope, found[other]) if kind == "concat" else slope
            slope *= np.linalg.norm(np.float64(layer_at(params, plan, index)[0]), 2)
        elif kind in ("add", "sub"):
            slope += found[other]
        found.append(slope / (1 + (kind == "half")))
    return found[-1]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph(seed):
    plan = random_plan(seed)
    apply_fn, params = functools.partial(run, plan), random_weights(plan, seed)
    start = random_weights(plan, seed + 100)
    x = np.float32(np.random.default_rng(seed).normal(size=(POINTS, WIDTH)))
    y = np.arange(POINTS) % 2
    found = bounds.report(apply_fn, params, x, y, start, margin=1, measures=NAMES)
    for power in 1, 2:
        exact = math.log(np.linalg.norm(all_paths(plan, params), power))
        assert found[f"log_path_norm_{power}"].value == pytest.approx(exact, abs=1e-9)
    assert found["log_lipschitz"].value == pytest.approx(math.log(lipschitz(plan, params)))
    jacobians = jax.jit(jax.vmap(jax.jacobian(lambda x: apply_fn(params, x[None])[0])))(x)
    assert np.linalg.norm(jacobians, 2, (1, 2)).max() <= math.exp(found["log_lipschitz"].value)


@pytest.mark.parametrize("seed", range(6))
def test_no_perturbation_moves_the_logits_further_than_the_certificates_lemma_allows(seed):
    plan, generator, eta = random_plan(seed), np.random.default_rng(seed), 0.05
    # Positive weights and inputs come nearest to the limit.
    params = {name: abs(x) if seed % 2 else x for name, x in random_weights(plan, seed).items()}
    x = np.float32(abs(generator.normal(size=(POINTS, WIDTH))))
    context = Context(functools.partial(run, plan), params, x, np.arange(POINTS) % 2)
    graph, radius = context.graph, np.linalg.norm(x, axis=1).max()
    net = branched.network_sizes(graph, norms.all_spectral(context), context.references)
    with np.errstate(divide="ignore"):
        longest = math.exp(net.log_output(np.log(net.spectral), math.log(radius)))
    logits = graph.logits(np.float64(x))
    assert np.linalg.norm(logits, axis=1).max() <= longest
    for _ in range(20):
        sizes = iter(net.spectral)

        def perturbed(node, *values, sizes=sizes):
            if node.op not in graph.maps:
                return node.op.apply(*values)
            noise = generator.normal(1, 1, (node.op.inputs + 1, node.units))
            noise *= eta * next(sizes) / np.linalg.norm(noise, 2)
            return node.op.apply(*values) + values[0] @ noise[:-1] + noise[-1]

        moved = np.linalg.norm(graph.propagate(np.float64(x), perturbed) - logits, axis=1).max()
        assert 0 < moved <= longest * ((1 + eta) ** net.depth - 1)


def residual(params, x):
    first, branch, last = params
    z = x @ first
    return (z + jax.nn.sigmoid(z @ branch)) @ last


TRAINED = [np.float32(x) for x in ([[2.0]], [[0.5]], [[-1.5, 1.5]])]
START = [x + np.float32(0.02) for x in TRAINED]


def signs(n, flip):
    generator = np.random.default_rng(0)
    x = generator.uniform(0.9, 1, (n, 1)) * generator.choice([-1, 1], (n, 1))
    return np.float32(x), (x[:, 0] > 0) ^ (generator.random(n) < flip)


def test_the_terms_of_a_residual_block_by_hand():
    x, y = signs(100, 0)
    found = bounds.report(residual, TRAINED, x, y, START, margin=2, measures=NAMES)
    first, branch, last = 2, 0.5 / 4, 1.5 * math.sqrt(2)
    gains = np.array([(1 + branch) * last, first * last / 4, first * (1 + branch)])
    scale = abs(x).max() / (2 * math.sqrt(100))
    covering = scale * ((gains * [0.02, 0.02, 0.04]) ** (2 / 3)).sum() ** 1.5
    pac_bayes = scale * 3 * np.linalg.norm(gains * [0.02, 0.02, 0.02 * math.sqrt(2)])
    for name, exact in ("covering_term", covering), ("pac_bayes_term", pac_bayes):
        assert found[name].value == pytest.approx(exact, rel=1e-5)
        options = {"margin": 2, "n": 100, "data_radius": abs(x).max(), "example": x}
        term = functools.partial(getattr(bounds, name), apply_fn=residual, **options)
        assert jit()(term)(TRAINED, START) == pytest.approx(exact, rel=1e-4)


def certificate(x, y, start=START, **options):
    names = ["pac_bayes_certificate"]
    options = {"natural_repeats": True, "batch_size": 2**16} | options
    return bounds.report(residual, TRAINED, x, y, start, measures=names, **options)[names[0]]


def test_the_certificate_of_a_residual_block_is_its_stated_formula():
    x, y = signs(n := 2**16, 0.05)
    found, ratio = certificate(x, y, pretrained=True), mp.mpf("1.05")
    sizes = [2, 0.5, 1.5 * mp.sqrt(2), mp.hypot(abs(x).max(), 1)]
    powers = [mp.ceil(mp.log(size, ratio)) for size in sizes]
    s1, s2, s3, radius = (ratio**k for k in powers)
    z = s1 * (radius + 1)
    longest = s3 * (z + s2 * (z + 1) / 4 + 0.5 + 1)
    eta = mp.cbrt(1 + found.margin / (2 * mp.sqrt(2) * longest)) - 1
    kl = mp.log(2)
    for s, outputs in (s1, 1), (s2, 1), (s3, 2):
        t = mp.sqrt(2) + mp.sqrt(outputs) + mp.sqrt(2 * mp.log(6))
        kl += outputs * 0.02**2 / (2 * (eta * s / t) ** 2)
    paid = [*powers, mp.nint(mp.log(found.margin, ratio))]
    charge = mp.log(20 * mp.fprod(1.5 * (abs(k) + 1) * (abs(k) + 2) for k in paid))
    logits = np.asarray(residual(TRAINED, x))
    q = np.mean(np.where(y, 1, -1) * (logits[:, 1] - logits[:, 0]) <= found.margin)
    budget = (kl + mp.log(2 * mp.sqrt(n)) + charge) / n
    stated = mp.findroot(
        lambda p: q * mp.log(q / p) + (1 - q) * mp.log((1 - q) / (1 - p)) - budget,
        (q, 0.99),
        "anderson",
    )
    assert found.value == pytest.approx(float(stated), rel=1e-6)
    assert 0.05 < found.value < 0.07


def test_the_certificate_of_a_residual_block_keeps_the_guards():
    assert certificate(*signs(2**16, 0.5), pretrained=True).value > 0.5
    x, y = signs(2**16, 0.05)
    start = [np.float32(1.0001) * array for array in TRAINED]
    copies = certificate(*(np.resize(z[:8], z.shape) for z in (x, y)), start, natural_repeats=False)
    assert copies.value > 0.5
    assert "init_params equal params" in certificate(x, y, TRAINED).note
