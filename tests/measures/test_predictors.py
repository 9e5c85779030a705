"""The measures that a study ranks, each against NumPy, a dense derivative or a closed form."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize, special, stats

from uc_jax import bounds, measures, networks
from uc_jax.measures import Context, derivatives, folded_noise, thresholds

GENERATOR, N = np.random.default_rng(0), 150


def normal(*shape):
    return np.float32(GENERATOR.normal(size=shape))


X, PARAMS, START = normal(N, 4), *([normal(4, 6), normal(6), normal(6, 3)] for _ in range(2))


@jax.default_matmul_precision("highest")
def mlp(params, x):
    return jax.nn.tanh(x @ params[0] + params[1][None]) @ params[2]


LOGITS = np.float64(mlp(PARAMS, X))
Y = np.where(np.arange(N) < 5, LOGITS.argmin(axis=1), LOGITS.argmax(axis=1))


def found(*names, model=(mlp, PARAMS, X, Y, START)):
    # The last batch is short.
    return bounds.report(*model, measures=names, batch_size=64).results


def close(result, expected, slack=1e-4):
    room = 4 * np.nan_to_num(result.uncertainty) + slack * abs(expected)
    assert result.value == pytest.approx(expected, abs=room)


def by_the_definitions(kernels, starts, spectral, moved_spectral, margins, path, sigma, relative):
    n, depth, g = len(margins), len(kernels), np.quantile(margins, 0.1) ** 2
    moves = [np.float64(kernel) - start for kernel, start in zip(kernels, starts, strict=True)]
    f, d = (np.array([np.sum(x**2) for x in arrays]) for arrays in (kernels, moves))
    s, move = np.square(spectral), np.concatenate([x.ravel() for x in moves])
    v = {
        "params": move.size,
        "inverse_margin": 1 / g,
        "fro_over_spec": np.sum(f / s),
        "param_norm": f.sum(),
        "fro_dist": d.sum(),
        "dist_spec_init": np.sum(np.square(moved_spectral)),
        "path_norm": path,
        "path_norm_over_margin": path / g,
        "pacbayes_flatness": sigma**-2,
        "pacbayes_mag_flatness": relative**-2,
    }
    for (name, norms), (end, margin) in itertools.product(
        [("spec", s), ("fro", f)], [("", 1), ("_over_margin", g)]
    ):
        v[f"log_prod_of_{name}{end}"] = np.log(norms.prod() / margin)
        v[f"log_sum_of_{name}{end}"] = np.log(depth * (norms.prod() / margin) ** (1 / depth))
    for end, norms in ("orig", f), ("init", d):
        v[f"log_spec_{end}_main"] = np.log(s.prod() / g * np.sum(norms / s))
        v[f"pacbayes_{end}"] = norms.sum() / 4 / sigma**2 + np.log(n / sigma) + 10
        ratio = (1e-6 + (relative**2 + 1) * norms.sum() / move.size) / (
            1e-6 + (relative * move) ** 2
        )
        v[f"pacbayes_mag_{end}"] = np.log(ratio).sum() / 4 + np.log(n / relative) + 10
    return {
        f"jiang_{name}": (x - np.log(n)) / 2 if name.startswith("log") else np.sqrt(x / n)
        for name, x in v.items()
    }


def test_jiangs_measures_of_a_cnn_against_dense_jacobians():
    @jax.default_matmul_precision("highest")
    def convolve(kernel, x):
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=layout)

    @jax.default_matmul_precision("highest")
    def cnn(params, x):
        hidden = jax.nn.relu(convolve(params[0], x) + params[1][None, None, None])
        return hidden.reshape(len(x), -1) @ params[2]

    params, start = ([normal(3, 3, 2, 3), normal(3), normal(27, 3)] for _ in range(2))
    x, units = normal(N, 5, 5, 2), np.eye(50, dtype=np.float32).reshape(50, 5, 5, 2)
    logits = np.sort(cnn(params, x), axis=1)
    model = cnn, params, x, np.argmax(cnn(params, x), axis=1), start
    results = found(*measures.JIANG, "flatness", "flatness_magnitude_aware", model=model)
    sigmas = (results.pop(name).value ** -0.5 for name in ("flatness", "flatness_magnitude_aware"))
    spectral = (
        [np.linalg.norm(z, 2) for z in (convolve(first, units).reshape(50, -1), last)]
        for first, _, last in (params, jax.tree.map(np.subtract, params, start))
    )
    path = float(cnn([w**2 for w in params], np.ones_like(x[:1])).sum())
    margins = logits[:, -1] - logits[:, -2]
    expected = by_the_definitions(params[::2], start[::2], *spectral, margins, path, *sigmas)
    assert {name: x.value for name, x in results.items()} == pytest.approx(expected, rel=1e-4)
    assert all((x.uncertainty > 0) == ("pacbayes" in name) for name, x in results.items())


def test_a_margin_that_is_not_positive_leaves_only_its_own_rows_empty():
    results = found(*measures.JIANG[:18], model=(mlp, PARAMS, X, np.roll(Y, 1), START))
    for name, result in results.items():
        assert isinstance(result, measures.NotApplicable) == ("margin" in name or "main" in name)


@pytest.mark.usefixtures("numpy_semantics")
def test_batchnorm_is_folded_in_before_the_noise_too():
    model = nn.Sequential([nn.Dense(6), nn.BatchNorm(True, epsilon=0), nn.tanh, nn.Dense(3)])
    scale, mean, std, bias = np.exp(2 * normal(6)), normal(6), np.exp(normal(6)), normal(6)
    layers = {
        "layers_0": {"kernel": PARAMS[0] * std / scale, "bias": bias},
        "layers_1": {"scale": scale, "bias": PARAMS[1] - (bias - mean) * scale / std},
        "layers_3": {"kernel": PARAMS[2], "bias": np.zeros(3, np.float32)},
    }
    variables = {"params": layers, "batch_stats": {"layers_1": {"mean": mean, "var": std**2}}}
    given = networks.inference_fn(model), variables, X, Y
    folding = folded_noise.folding_of(Context(*given))
    expected = {
        "layers_0/kernel": (PARAMS[0], np.tile(std / scale, (4, 1))),
        "layers_0/bias": np.zeros((2, 6)),
        "layers_1/scale": np.zeros((2, 6)),
        "layers_1/bias": (PARAMS[1], np.ones(6)),
    }
    for name, parts in expected.items():
        np.testing.assert_allclose(folding[f"params/{name}"], parts, rtol=1e-3, atol=1e-5)
    folded = lambda p, x: mlp(p, x) + p[3], [*PARAMS, np.zeros(3, np.float32)], X, Y
    ours, theirs = (found(*measures.JIANG, model=x) for x in (given, folded))
    for name, result in ours.items():
        close(result, theirs[name].value, 1e-3 + 0.03 * ("pacbayes" in name))


@pytest.mark.usefixtures("numpy_semantics")
def test_batchnorm_in_front_of_its_layer_gives_the_folded_networks_flatness():
    model = nn.Sequential([nn.BatchNorm(True, epsilon=0), nn.Dense(6), nn.tanh, nn.Dense(3)])
    x, ones, last = X + 3, np.ones(4, np.float32), np.float32([0.01, 0.02, 0.03])
    layers = {
        "layers_0": {"scale": ones, "bias": 0 * ones},
        "layers_1": {"kernel": PARAMS[0], "bias": PARAMS[1]},
        "layers_3": {"kernel": PARAMS[2], "bias": last},
    }
    variables = {"params": layers, "batch_stats": {"layers_0": {"mean": 3 * ones, "var": ones}}}
    folded = [PARAMS[0], PARAMS[1] - 3 * PARAMS[0].sum(axis=0), PARAMS[2], last]
    names = "jiang_pacbayes_flatness", "jiang_pacbayes_mag_flatness"
    ours = found(*names, model=(networks.inference_fn(model), variables, x, Y))
    for name, result in found(*names, model=(lambda p, x: mlp(p, x) + p[3], folded, x, Y)).items():
        close(ours[name], result.value, 0.03)


def test_a_kernel_that_is_used_twice_counts_once_in_the_sums():
    w = normal(4, 4)
    model = lambda w, x: jax.nn.relu(x @ w) @ w, w, X, Y
    results = found("jiang_params", "jiang_param_norm", model=model)
    assert [N * x.value**2 for x in results.values()] == pytest.approx([16, np.sum(w**2)], rel=1e-5)


def test_entropies_and_derivatives_against_dense_ones():
    flat, unravel = ravel_pytree(PARAMS)

    def losses(w):
        return optax.softmax_cross_entropy_with_integer_labels(mlp(unravel(w), X), Y)

    gradients = np.float64(jax.jacobian(losses)(flat))
    hessian = np.float64(jax.hessian(lambda w: losses(w).mean())(flat))
    expected = {
        "cross_entropy": float(losses(flat).mean()),
        "negative_entropy": -stats.entropy(special.softmax(LOGITS, axis=1), axis=1).mean(),
        "fisher_rao": np.sqrt(np.mean((gradients @ np.float64(flat)) ** 2)),
        "gradient_noise": gradients.var(axis=0).sum(),
        "hessian_top_eigenvalue": np.linalg.eigvalsh(hessian)[-1],
        "hessian_trace": np.trace(hessian),
    }
    for name, result in found(*expected).items():
        close(result, expected[name])
        assert (0 < result.uncertainty < 0.06 * result.value) == ("hessian" in name)


def test_the_top_eigenvalue_is_the_largest_and_not_the_largest_in_size():
    # At w = 0 the loss is ln(1 + exp(-wᵀAw)), whose Hessian is -A.
    curvatures = np.float32([50, 20, -3, -1, 0.5])
    model = lambda w, x: x[:, 0] * (curvatures @ w**2), 0 * curvatures, np.ones((4, 1)), [1] * 4
    results = found("hessian_top_eigenvalue", "hessian_trace", model=model)
    assert [x.value for x in results.values()] == pytest.approx([3, -66.5], rel=1e-4)


@pytest.mark.parametrize("relative", [False, True])
def test_sharpness_of_a_linear_model_against_the_corners_of_its_box(relative):
    x, w = normal(2000, 3), np.float32([2, -1, 0.5])
    corners = np.array([*itertools.product([-1, 1], repeat=3)]) * (abs(w) + 1e-3) ** relative

    def worst(alpha):
        return np.mean((x @ (w + alpha * corners).T > 0) != (x @ w > 0)[:, None], axis=0).max()

    alpha = optimize.brentq(lambda alpha: worst(alpha) - 0.1, 0.01, 1)
    name = "sharpness" + "_magnitude_aware" * relative
    result = found(name, model=(lambda w, x: x @ w, w, x, np.int32(x @ w > 0)))[name]
    assert result.value == pytest.approx(alpha**-2, rel=0.1)


@pytest.mark.usefixtures("numpy_semantics")
def test_gradient_noise_where_a_matrix_is_used_twice_or_at_several_positions():
    def model(p, x):
        rows = jnp.tanh(jnp.stack([x, -2 * x], axis=1) @ p["rows"]).sum(axis=1)
        return jnp.tanh(jnp.tanh(rows @ p["twice"]) @ p["twice"]) @ p["last"].T

    params = {"rows": normal(X.shape[1], 4), "twice": normal(4, 4), "last": normal(3, 4)}
    flat, unravel = ravel_pytree(params)
    with jax.default_matmul_precision("highest"):
        each = jax.jacobian(
            lambda w: optax.softmax_cross_entropy_with_integer_labels(model(unravel(w), X), Y)
        )(flat)
    result = found("gradient_noise", model=(model, params, X, Y))["gradient_noise"]
    close(result, np.float64(each).var(axis=0).sum())


def test_thresholds_and_derivatives_are_the_same_for_points_that_stay_on_the_host(monkeypatch):
    names = "flatness", "sharpness", "fisher_rao"
    placed = found(*names)
    for module in thresholds, derivatives:
        monkeypatch.setattr(module, "batch_entries", lambda: 1)
    for name, result in found(*names).items():
        assert result.value == pytest.approx(placed[name].value, rel=1e-4)


def test_a_function_with_no_derivative_gets_a_reason():
    def looped(params, x):
        def step(state):
            return state[0] + 1, state[1] * params[1][0]

        return jax.lax.while_loop(lambda state: state[0] < 2, step, (0, mlp(params, x)))[1]

    for result in found("gradient_noise", "sharpness", model=(looped, PARAMS, X, Y)).values():
        assert "cannot be differentiated" in result.reason


def test_the_spectra_of_kernels_with_known_eigenvalues():
    # The quantiles of a density that falls as the third power, above a flat bulk.
    eigenvalues = np.append(((np.arange(150) + 0.5) / 150) ** -0.5, np.linspace(0.01, 0.9, 50))
    rotation = stats.ortho_group.rvs(200, random_state=0)
    params = [np.float32(rotation * np.sqrt(eigenvalues)), normal(200), normal(200, 3)]
    results = found("stable_rank", "power_law_alpha", model=(mlp, params, normal(N, 200), Y))
    ranks = [np.sum(x**2) / np.linalg.norm(x, 2) ** 2 for x in params[::2]]
    for name, rank in zip(["layer1_", "layer2_", ""], [*ranks, np.mean(ranks)], strict=True):
        close(results[f"{name}stable_rank"], rank)
    assert results["power_law_alpha"].value == pytest.approx(3, abs=0.05)
    assert results["power_law_alpha"].uncertainty == pytest.approx(2 / 150**0.5, rel=0.1)
    assert "fewer than 10" in results["layer2_power_law_alpha"].reason
    assert "no layer 3" in found("layer3_stable_rank")["layer3_stable_rank"].reason


def davies_bouldin(features, y):
    groups = [features[y == label] for label in set(y)]
    spreads = [np.linalg.norm(x - x.mean(axis=0), axis=1).mean() for x in groups]
    worst = np.zeros(len(groups))
    for i, j in itertools.permutations(range(len(groups)), 2):
        apart = np.linalg.norm(groups[i].mean(axis=0) - groups[j].mean(axis=0))
        worst[i] = max(worst[i], (spreads[i] + spreads[j]) / apart)
    return worst.mean()


def test_the_pgdl_factors_against_every_pair():
    results = found("davies_bouldin", "mixup_error")
    close(results["davies_bouldin"], davies_bouldin(np.tanh(X @ PARAMS[0] + PARAMS[1]), Y))
    errors = []
    for label in range(3):
        midpoints = np.mean([*itertools.combinations(X[label == Y], 2)], axis=1)
        errors.append(np.mean(np.argmax(mlp(PARAMS, midpoints), axis=1) != label))
    close(results["mixup_error"], np.mean(errors))
    assert results["mixup_error"].uncertainty < results["mixup_error"].value / 10


@pytest.mark.usefixtures("numpy_semantics")
def test_a_convolutions_features_are_pooled_and_tokens_have_no_midpoints():
    first, x = nn.Sequential([nn.Conv(2, (3, 3)), nn.relu]), normal(N, 9, 8, 1)
    model = nn.Sequential(
        [
            first.layers[0],
            lambda x: nn.relu(nn.max_pool(x, (2, 2), (2, 2))),
            lambda x: x.mean(axis=(1, 2)),
            nn.Dense(3),
        ]
    )
    params = model.init(jax.random.key(0), x)
    with jax.default_matmul_precision("highest"):
        pooled = nn.max_pool(first.apply(params, x), (4, 4), (4, 4))
    result = found("davies_bouldin", model=(model.apply, params, x, Y))["davies_bouldin"]
    close(result, davies_bouldin(np.reshape(pooled, (N, -1)), Y))
    tokens = lambda p, x: p[x].sum(axis=1), normal(7, 3), GENERATOR.integers(7, size=(N, 2)), Y
    assert "midpoints" in found("mixup_error", model=tokens)["mixup_error"].reason
