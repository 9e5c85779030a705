"""`bounds.report`, on the inputs that other tools get wrong."""

import itertools
import math
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse, stats

from uc_jax import InputError, bounds, networks

GENERATOR = np.random.default_rng(0)
X = np.float32(GENERATOR.normal(size=(200, 4)))
BY_NORMS = [f"{name}_certificate" for name in ("covering", "pac_bayes", "rademacher", "frobenius")]
TERMS = [f"{name}_term" for name in ("covering", "pac_bayes", "rademacher")]


def layers(*widths):
    return [
        (np.float32(GENERATOR.normal(size=shape)), np.float32(GENERATOR.normal(0, 0.1, shape[1])))
        for shape in itertools.pairwise(widths)
    ]


def mlp(params, x, activation=jax.nn.relu):
    for index, (kernel, bias) in enumerate(params):
        x = jnp.matmul(activation(x) if index else x, kernel, precision="highest") + bias[None]
    return x


PARAMS, START = layers(4, 5, 2), layers(4, 5, 2)
Y = np.asarray(mlp(PARAMS, X)).argmax(axis=1)


def report(params=PARAMS, x=X, y=Y, *, apply_fn=mlp, **options):
    return bounds.report(apply_fn, params, x, y, **{"flatness": False} | options)


@pytest.fixture(scope="module")
def base():
    return report(init_params=START)


def same_numbers(first, second, rows="name == name"):
    frames = (found.to_frame().query(rows).drop(columns="note") for found in (first, second))
    pd.testing.assert_frame_equal(*frames, rtol=1e-11)


def test_measures_and_terms_against_numpy_and_enumerated_paths(base):
    for index, ((kernel, _), (start, _)) in enumerate(zip(PARAMS, START, strict=True), 1):
        for prefix, matrix in ("", np.float64(kernel)), ("distance_", np.float64(kernel) - start):
            names = "spectral", "frobenius", "2_1" if prefix else "norm_2_1"
            singular = np.linalg.svd(matrix, compute_uv=False)
            exact = singular[0], math.hypot(*singular), sum(math.hypot(*c) for c in matrix.T)
            found = [base[f"layer{index}_{prefix}{name}"].value for name in names]
            np.testing.assert_allclose(found, exact, rtol=1e-12)
    pair = base["layer1_frobenius"].value, base["layer2_frobenius"].value
    assert base["log_product_frobenius"].value == pytest.approx(math.log(math.prod(pair)))
    assert base["log_sum_frobenius"].value == pytest.approx(math.log(sum(pair)))
    (k1, b1), (k2, b2) = PARAMS
    paths = [*(np.vstack([k1, b1])[:, :, None] * k2).ravel(), *b2]
    for power in 1, 2:
        exact = math.log(np.linalg.norm(paths, power))
        assert base[f"log_path_norm_{power}"].value == pytest.approx(exact, rel=1e-6)
    assert base["parameter_count"].value == 37

    margin = np.median(jax.vmap(networks.margin)(mlp(PARAMS, X), Y))
    assert base["margin_q50"].value == pytest.approx(margin, rel=1e-5)
    scale = {"margin": margin, "n": 200, "data_radius": np.linalg.norm(X, axis=1).max()}
    for name in TERMS:
        exact = float(getattr(bounds, name)(PARAMS, START, **scale))
        assert base[name].value == pytest.approx(exact, rel=1e-5)


def test_the_table_says_what_each_row_is(base):
    table = base.to_frame()
    assert list(table.columns[:4]) == ["name", "kind", "value", "note"]
    assert table["name"].is_unique
    assert (table["source"] != "").all()
    assert (table.loc[table["value"].isna(), "note"] != "").all()
    certified = table[(table["kind"] == "certificate") & table["value"].notna()]
    assert len(certified) == 5
    assert (certified["delta"] == 0.05).all()
    assert (certified["value"] == np.minimum(certified["uncapped"], 1)).all()
    assert (certified["vacuous"] == (certified["value"] == 1)).all()
    for text in str(base), base._repr_html_():
        assert all(name in text for name in table["name"])
    assert max(map(len, str(base).splitlines())) <= 120


def test_a_margin_quantile_that_is_not_positive_gives_no_terms_and_valid_certificates():
    found = report(y=1 - Y)
    assert all(
        math.isnan(found[name].value) and "not positive" in found[name].note for name in TERMS
    )
    assert all(found[name].value == 1 for name in BY_NORMS)
    tied = report(jax.tree.map(np.zeros_like, PARAMS))
    assert tied["train_error"].value == 1
    assert all(1 <= tied[name].uncapped < math.inf for name in BY_NORMS)


def test_adding_1000_to_every_bias_changes_every_norm_certificate(base):
    shifted = report([(kernel, bias + 1000) for kernel, bias in PARAMS], init_params=START)
    assert all(abs(shifted[name].log10 - base[name].log10) > 0.3 for name in BY_NORMS)


def test_a_third_layer_is_not_ignored_and_a_tanh_is_handled_or_named():
    deeper = report(layers(4, 5, 5, 3), y=np.arange(200) % 3, margin=1)
    for name in "rademacher_term", "rademacher_certificate":
        assert deeper[name].note == "does not apply: it is for two layers, not 3"
    assert "two classes, not 3" in deeper["vc_certificate"].note
    smooth = report(apply_fn=lambda p, x: mlp(p, x, jnp.tanh))
    assert all(smooth[name].value == 1 for name in BY_NORMS[:2])
    assert all("tanh" in smooth[name].note for name in [*BY_NORMS[2:], "vc_certificate"])


def test_a_residual_network_lacks_only_what_is_proved_for_a_chain():
    def residual(params, x):
        return mlp(params[1:], x + jax.nn.relu(mlp(params[:1], x)))

    params = layers(4, 4, 2)
    y = np.asarray(residual(params, X)).argmax(axis=1) ^ (np.arange(200) >= 195)
    found = report(
        params, X[:100], y[:100], apply_fn=residual, x_test=X[100:], y_test=y[100:], flatness=True
    )
    lacking = {row.name: row.note for row in found.rows if math.isnan(row.value)}
    assert lacking.keys() == {*BY_NORMS, "vc_certificate", "rademacher_term"} - {BY_NORMS[1]}
    assert all("branches meet at a sum" in note for note in lacking.values())
    assert found["generalization_gap"].value == 0.05
    assert found["holdout_certificate"].value == pytest.approx(stats.beta.ppf(0.95, 6, 95))
    assert "0.1023 " in str(found)
    assert (found["test_error"].value, found["train_error"].value) == (0.05, 0)
    assert found["flatness"].value > 0


@pytest.mark.parametrize("batch_size", [1, 33])
def test_the_batch_size_changes_only_the_rounding_of_float32_margins(base, batch_size):
    found = report(init_params=START, batch_size=batch_size)
    same_numbers(base, found, "~name.str.contains('margin|term')")
    np.testing.assert_allclose(found.margins, base.margins, rtol=0, atol=2e-6)


def test_a_deep_network_is_finite_in_logs():
    # The inputs lie where each layer is the identity, so only the norms overflow.
    params = [(np.diag(np.float32([1, 1, 1e6])), np.zeros(3, np.float32))] * 60
    found = report(params, np.float32([[2, 1, 0], [1, 2, 0]]), [0, 1])
    assert found["log_product_spectral"].value == pytest.approx(60 * math.log(1e6))
    assert found["log_path_norm_2"].value == pytest.approx(60 * math.log(1e6))
    for name in *TERMS[:2], *BY_NORMS[:2], BY_NORMS[3]:
        assert 350 < found[name].log10 < 380
    assert not np.isinf(found.to_frame().select_dtypes(float)).any(axis=None)
    assert "10^36" in str(found)


def test_layers_come_in_the_networks_order_after_jit():
    model = networks.MLP(width=4, depth=12)
    eye = np.eye(4, dtype=np.float32)
    kernels = [(i + 1) * eye for i in range(11)] + [12 * eye[:, :2]]
    params = jax.jit(lambda x: x)(networks.mlp.from_layers([(k, 0 * k[0]) for k in kernels]))
    found = report(params, apply_fn=model.apply)
    assert [round(found[f"layer{i}_spectral"].value) for i in range(1, 13)] == list(range(1, 13))


@pytest.mark.parametrize("diagonal", [[1.0] + [0.9] * 999, [1 + 2**-12] * 4])
def test_a_spectral_norm_is_exact(diagonal):
    kernel = np.diag(np.float32(diagonal))
    found = report(kernel, kernel[:2], [0, 1], apply_fn=lambda p, x: x @ p)
    assert found["layer1_spectral"].value == pytest.approx(diagonal[0], rel=1e-14)


def test_weights_at_their_start_have_terms_of_zero_and_are_no_reference_for_a_certificate():
    found, from_zero = report(init_params=PARAMS), report()
    assert found["covering_term"].value == found["distance_from_init"].value == 0
    assert all(found[name].uncapped == from_zero[name].uncapped < math.inf for name in BY_NORMS)
    assert "init_params equal params" in found["covering_certificate"].note


def test_a_function_that_rounds_to_bfloat16_is_not_certified_as_its_exact_self():
    def rounding(w, x):
        return x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)

    x, w = np.float32([[1001, 1000], [1000, 1001], [900, 0]]), np.eye(2, dtype=np.float32)
    found = report(w, x, [0, 1, 0], apply_fn=rounding)
    assert found["train_error"].value == 2 / 3
    assert "rounds to bfloat16" in found["vc_certificate"].note
    stored = report(
        w.astype(jnp.bfloat16), x, [0, 1, 0], apply_fn=lambda w, x: x @ jnp.float32(w.T)
    )
    assert (stored["train_error"].value, stored["vc_certificate"].value) == (0, 1)


def test_a_dense_layer_at_many_positions_and_tiny_initial_logits_are_read():
    def pooled(params, x):
        return jax.nn.log_softmax(jax.nn.relu(x @ params[0]).mean((1, 2)) @ params[1])

    params = [kernel for kernel, _ in PARAMS]
    x = np.float32(GENERATOR.normal(size=(2, 72, 72, 4)))
    found = report(params, x, [0, 1], apply_fn=pooled, init_params=[1e-3 * k for k in params])
    assert found["layer1_spectral"].value == pytest.approx(np.linalg.norm(params[0], 2))


def centred_in_bfloat16(params, x):
    return mlp(params, jnp.float32((x - x.mean(0, keepdims=True)).astype(jnp.bfloat16)))


def test_batchnorm_is_folded_in_and_closed_over_statistics_are_no_reference():
    model = nn.Sequential(
        [nn.Conv(2, (3, 3), use_bias=False), nn.BatchNorm(True), lambda x: x.mean((1, 2))]
    )
    x = np.float32(GENERATOR.normal(size=(6, 28, 28, 1)))
    variables = jax.device_get(model.init(jax.random.key(0), x))
    variables["params"]["layers_0"]["kernel"] = np.ones((3, 3, 1, 2), np.float32)
    variables["batch_stats"]["layers_1"]["var"] = np.float32([8, 8])
    before = jax.tree.map(np.copy, variables)
    whole = report(variables, x, Y[:6], apply_fn=model.apply, init_params=variables)
    assert whole["layer1_spectral"].value == pytest.approx(8.93 / 2, rel=1e-3)
    assert whole["layer1_distance_spectral"].value == 0
    assert whole["parameter_count"].value == 22
    jax.tree.map(np.testing.assert_array_equal, before, variables)

    def closing(params, x):
        return model.apply(variables | {"params": params}, x)

    part = report(variables["params"], x, Y[:6], apply_fn=closing, init_params=variables["params"])
    assert part["layer1_distance_spectral"].value == part["layer1_spectral"].value
    assert "reference is zero in layer 1" in part["log_sum_distance_2_1"].note
    assert "reference is zero" in report()["covering_certificate"].note


def test_flatness_of_a_linear_model_against_the_gaussian_law():
    generator = np.random.default_rng(0)
    x, w = np.float32(generator.normal(size=(1000, 300))), np.float32(generator.normal(0, 3, 300))
    found = report(w, x, x @ w > 0, apply_fn=lambda w, x: x @ w, flatness=True, batch_size=300)
    for name, weights in ("flatness", np.ones(300)), ("flatness_magnitude_aware", w**2):
        z = abs(x @ w) / np.sqrt(x**2 @ weights)
        sigma = optimize.brentq(lambda s, z=z: stats.norm.sf(z / s).mean() - 0.1, 1e-3, 1e3)
        assert found[name].value ** -0.5 == pytest.approx(sigma, rel=0.1)


@pytest.mark.parametrize(
    "labels",
    [
        {"y": 2 * Y - 1},
        {"y": Y + 1.0},
        {"y": Y[:, None] > 0},
        {"y": np.eye(2)[Y]},
        {"y": pd.Series(np.array(["Cat", "dog"])[Y]), "x": pd.DataFrame(X)},
        {"y": np.array(["z", "a"])[Y], "classes": ["z", "a"]},
    ],
)
def test_labels_as_people_store_them(base, labels):
    same_numbers(base, report(init_params=START, **labels))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": Y[1:]}, "200 points, but y has 199"),
        ({"y": Y + 2}, "from 2 to 3, which is out of range"),
        ({"y": Y / 2}, "must hold classes, not 0.5"),
        ({"y": np.where(Y, 1, np.nan)}, "no label for point"),
        ({"y": np.array(list("abc"))[np.arange(200) % 3]}, "3 values .* 2 classes"),
        ({"x": X[:, :3]}, r"fails on .* shape \(200, 3\)"),
        ({"x": X[:0], "y": Y[:0]}, "x must be numbers"),
        ({"x": np.vstack([X[:199], [[0, 0, 0, 1e60]]]), "batch_size": 50}, "in point 199"),
        ({"init_params": layers(4, 6, 2)}, r"'0/0' has shape \(4, 5\) in params, but has shape"),
        ({"init_params": START[:1]}, "is missing in init_params"),
        ({"x_test": X}, "together"),
        ({"x_test": X[:50], "y_test": Y[:50]}, "repeats points"),
        ({"delta": 1}, "delta"),
        ({"margin": -1}, "margin"),
        ({"apply_fn": lambda p, x: nn.sigmoid(x + mlp(p, x)[:, :1])[:, 0]}, "ends in a sigmoid"),
        ({"apply_fn": centred_in_bfloat16}, "rest of its batch"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        report(**changes)


@pytest.mark.parametrize(
    "squash",
    [
        lambda z: 1 / (1 + jnp.exp(-z)),
        lambda z: jnp.clip(jax.nn.sigmoid(z), 1e-6, 1 - 1e-6),
        lambda z: (1 + jnp.tanh(z)) / 2,
        jax.nn.log_sigmoid,
    ],
)
def test_one_output_that_is_a_probability_is_refused_however_it_is_written(squash):
    with pytest.raises(InputError, match="sigmoid"):
        report(layers(4, 5, 1), apply_fn=lambda params, x: squash(mlp(params, x)))


def test_one_logit_that_is_positive_on_all_the_data_is_taken():
    params = [(np.ones((4, 1), np.float32), np.float32([50]))]
    assert report(params)["train_error"].value == np.mean(Y == 0)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, ">i8"])
def test_integers_past_32_bits_give_the_result_of_floats(dtype):
    x = 2**31 + 2**24 * np.arange(-100, 100)[:, None]
    params = [(np.ones((1, 1), np.float32), np.float32([2**23 - 2**31]))]
    with jax.numpy_dtype_promotion("standard"):
        found = report(params, x.astype(dtype), x[:, 0] >= 2**31, keep_columns=[0])
    assert found["train_error"].value == 0


class Tensor:
    """What `uc_jax` uses of a PyTorch tensor that needs gradients."""

    dtype = "torch.float32"

    def __init__(self, array):
        self.numpy = lambda: array
        self.detach = self.cpu = self.to_dense = lambda: self


@pytest.mark.parametrize(
    "container",
    [
        lambda x: x.astype(">f4"),
        lambda x: x.tolist(),
        lambda x: x.astype(object),
        lambda x: pd.DataFrame(x).astype({3: bool}),
        lambda x: pd.DataFrame(x).astype("Float32"),
        np.ma.masked_array,
        sparse.coo_array,
        jnp.asarray,
        Tensor,
    ],
)
def test_inputs_in_any_container_give_the_plain_arrays_result(container):
    x = np.float32(np.c_[X[:, :3], X[:, 3] > 0])
    labels = np.array(["é".encode(), "ü".encode()])[Y]
    found = report(x=container(x), y=labels).to_frame()["value"]
    np.testing.assert_allclose(found, report(x=x).to_frame()["value"], rtol=1e-6)


@pytest.mark.parametrize(
    ("names", "listed", "count"),
    [
        (("mean", "var"), None, 10),
        (("running_mean", "running_var"), None, 2),
        (("moving_mean", "moving_variance"), None, 2),
        (("mu", "nu"), ["?u"], 2),
        (("running_mean", "running_var"), [], 10),
    ],
)
def test_running_statistics_are_told_by_their_names_or_by_the_caller(names, listed, count):
    def apply_fn(params, x):
        return ((x - params[names[0]]) * params[names[1]])[:, :2] * params["w"]

    params = dict.fromkeys(names, np.ones((1, 4), np.float32)) | {"w": np.float32([[1, 2]])}
    row = report(params, apply_fn=apply_fn, statistics=listed)["parameter_count"]
    assert row.value == count
    assert (names[0] in row.note) == (count == 2)


@pytest.mark.slow
def test_flatness_of_a_cnn_agrees_between_keys_within_the_uncertainty_that_it_shows():
    model = nn.Sequential(
        [nn.Conv(2, (2, 2)), nn.relu, lambda x: x.reshape(len(x), -1), nn.Dense(2)]
    )
    x = X.reshape(-1, 2, 2, 1)
    params = model.init(jax.random.key(1), x)
    y = np.asarray(model.apply(params, x)).argmax(axis=1)
    rows = [
        report(
            params,
            x,
            y,
            apply_fn=model.apply,
            flatness=True,
            measures=["flatness"],
            key=jax.random.key(seed),
        )["flatness"]
        for seed in range(3)
    ]
    assert np.std(np.log([row.value for row in rows]), ddof=1) < 0.1
    assert all(re.match(r"± [1-5]% ", row.note) for row in rows)
