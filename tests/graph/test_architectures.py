"""Each kind of layer is read for what it is, and an unknown one costs only what needs it."""

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uc_jax import bounds
from uc_jax._jax import jit
from uc_jax.graph import program
from uc_jax.graph.reading import read_graph
from uc_jax.measures import operators
from uc_jax.networks.function import Classifier

GENERATOR = np.random.default_rng(0)
X = np.float32(GENERATOR.normal(size=(8, 4, 6)))
TOKENS = GENERATOR.integers(11, size=(8, 4), dtype=np.int32)
Y = np.arange(8) % 2
W, V = (np.float32(GENERATOR.normal(size=shape)) for shape in [(6, 6), (24, 2)])

pytestmark = pytest.mark.usefixtures("numpy_semantics")


class Model(nn.Module):
    """`body(self, x)`, and a dense head."""

    body: object

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(self.body(self, x).reshape(len(x), -1))


def built(body, x=X):
    model = Model(body)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    return model.apply, jax.tree.map(
        lambda s: (
            np.float32(GENERATOR.uniform(0.1, 1, s.shape))
            * GENERATOR.choice(np.float32([-1, 1]), s.shape)
        ),
        shapes,
    )


def read(apply_fn, params, x=X):
    """Reads on half of the points, and compares on the others."""
    classifier = Classifier(apply_fn, params, x[:4])
    graph = read_graph(classifier, x[:4])
    given = classifier.logits(x[4:])
    np.testing.assert_allclose(
        graph.logits(graph.prepared(x[4:])), given, atol=1e-4 * abs(given).max()
    )
    return graph


def steps_of(graph):
    """The names of all steps but rearrangements."""
    ops = [*graph.prepare, *(node.op for node in graph.nodes[1:] if node.op not in graph.maps)]
    return [op.name for op in ops if op.index is None]


LAYER = "LayerNorm or GroupNorm"
NORMALISERS = {
    "LayerNorm": (lambda x: nn.LayerNorm(1e-4)(x), LAYER, 100),
    "two passes": (lambda x: nn.LayerNorm(1e-4, use_fast_variance=False)(x), LAYER, 100),
    "GroupNorm": (lambda x: nn.GroupNorm(3, epsilon=0.01)(x), LAYER, 10),
    "RMSNorm": (lambda x: nn.RMSNorm(0.25)(x), "RMSNorm", 2),
    "jnp.var": (
        lambda x: jax.nn.standardize(x, epsilon=0.01, variance=x.var(-1, keepdims=True)),
        LAYER,
        10,
    ),
    "softmax": (lambda x: jax.nn.softmax(x, axis=1), "row-wise softmax", 0.5),
    "exp over sum": (lambda x: jnp.exp(x - x.max()) / jnp.exp(x - x.max()).sum(), "softmax", 0.5),
    "log-softmax": (jax.nn.log_softmax, "row-wise log-softmax", math.sqrt(6)),
}


@pytest.mark.parametrize("case", NORMALISERS)
def test_a_normaliser_is_named_and_its_constant_is_the_largest_jacobians(case):
    function, name, slope = NORMALISERS[case]
    if case == "exp over sum":
        function = jax.vmap(function)
    graph = read(*built(lambda self, x: function(nn.Dense(6)(x))))
    assert steps_of(graph) == [name]
    (step,) = (node.op for node in graph.nodes if getattr(node.op, "kind", "") == "normaliser")
    assert step.lipschitz == pytest.approx(slope)
    # The steepest points: a constant input, two equal largest entries, and one largest.
    points = [np.zeros(24), 30 * np.eye(24)[0], *(30 * (np.eye(24)[0] + x) for x in np.eye(24)[1:])]
    points += list(GENERATOR.normal(size=(20, 24)) * np.geomspace(1e-3, 10, 20)[:, None])
    jacobians = [(step.apply(x + 1e-7 * np.eye(24)) - step.apply(x[None])) / 1e-7 for x in points]
    assert np.linalg.norm(jacobians, 2, (1, 2)).max() == pytest.approx(slope, rel=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 0.1),
        lambda x: x * jax.lax.rsqrt(jnp.minimum((x * x).mean(-1, keepdims=True), 1e9) + 0.1),
        lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    ],
)
def test_what_only_looks_like_a_normaliser_gets_no_constant(function):
    found = bounds.report(*built(lambda self, x: function(nn.Dense(6)(x))), X, Y, flatness=False)
    assert "no Lipschitz constant" in found["log_lipschitz"].note
    assert math.isnan(found["pac_bayes_certificate"].value)


CONVOLUTIONS = {
    "1-D, causal": (lambda x: nn.Conv(3, (3,), padding="CAUSAL", kernel_dilation=2)(x), X),
    "1-D, circular": (lambda x: nn.Conv(3, (3,), padding="CIRCULAR")(x), X),
    "3-D": (lambda x: nn.Conv(2, (2, 1, 2), (1, 1, 2))(x), X.reshape(8, 2, 2, 3, 2)),
    "transposed": (lambda x: nn.ConvTranspose(2, (3, 2), (2, 3))(x), X.reshape(8, 4, 3, 2)),
    "frames": (lambda x: nn.Conv(2, (2,))(x), X.reshape(8, 4, 3, 2)),
    "a kernel for each position": (lambda x: nn.Einsum((4, 6, 3), "bpi,pio->bpo")(x), X),
    "upsampling": (lambda x: nn.Dense(2)(jnp.repeat(x, 3, axis=1)), X),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_a_linear_networks_lipschitz_limit_and_path_norms_are_its_jacobians(case):
    layer, x = CONVOLUTIONS[case]
    model = nn.compact(lambda self, x: layer(x).reshape(len(x), -1))
    model = type("Layer", (nn.Module,), {"__call__": model})()
    generator = np.random.default_rng(0)
    params = jax.tree.map(
        lambda s: np.float32(generator.uniform(0.1, 1, s.shape)),
        jax.eval_shape(model.init, jax.random.key(0), x),
    )
    params = jax.tree.map_with_path(lambda path, w: w * (path[-1].key != "bias"), params)
    with jax.default_matmul_precision("highest"):
        basis = np.eye(24, dtype=np.float32).reshape(24, *x.shape[1:])
        matrix = np.float64(jit()(model.apply)(params, basis))
    names = ["log_lipschitz", "spectral", "frobenius", "log_path_norm_1"]
    found = bounds.report(model.apply, params, x, Y, measures=names)
    # Flax pads a causal layer's input itself, and the layer's matrix has rows for those zeros.
    if "causal" not in case:
        assert found["layer1_frobenius"].value == pytest.approx(np.linalg.norm(matrix), rel=1e-6)
    assert found["log_path_norm_1"].value == pytest.approx(math.log(matrix.sum()), rel=1e-6)
    # Padding that is a step of its own costs a little: up to √2, where it copies units.
    slack = found["log_lipschitz"].value - math.log(np.linalg.norm(matrix, 2))
    assert -1e-6 <= slack <= (math.log(2) / 2 if "1-D" in case else 1e-6)


def transformer(self, tokens):
    x = nn.Embed(11, 6, name="tokens")(tokens)
    first = jnp.tile(self.param("first", nn.initializers.zeros, (1, 1, 6)), (len(x), 1, 1))
    x = jnp.concatenate([first, x], axis=1)
    mask = nn.make_causal_mask(x[..., 0])
    x += nn.MultiHeadAttention(2, name="attend")(nn.LayerNorm(name="norm")(x), mask=mask)
    return x + nn.Dense(6, name="down")(nn.glu(nn.Dense(8, name="up")(nn.RMSNorm(name="rms")(x))))


def test_a_transformers_layers_have_the_norms_and_names_of_its_kernels():
    apply_fn, params = built(transformer, TOKENS)
    start = jax.tree.map(lambda x: x / 2, params)
    found = bounds.report(apply_fn, params, TOKENS, Y, start, flatness=False)
    rows = [row for row in found.rows if row.name.startswith("layer") and "from" in row.note]
    spectral = {
        row.note.split("'")[1]: row.value for row in rows if row.name.split("_", 1)[1] == "spectral"
    }
    moved = {row.note.split("'")[1]: row.value for row in rows if "distance_spectral" in row.name}
    own = params["params"]
    matrices = {f"{name}/kernel": own[name]["kernel"] for name in ("up", "down", "head")}
    matrices |= {
        f"attend/{x}/kernel": own["attend"][x]["kernel"].reshape(6, 6) for x in own["attend"]
    }
    matrices |= {f"{name}/scale": np.diag(own[name]["scale"]) for name in ("norm", "rms")}
    matrices["tokens/embedding"] = own["tokens"]["embedding"]
    assert spectral.keys() == {f"params/{name}" for name in matrices}
    for name, matrix in matrices.items():
        assert spectral[f"params/{name}"] == pytest.approx(np.linalg.norm(matrix, 2), rel=1e-6)
        assert moved[f"params/{name}"] == pytest.approx(np.linalg.norm(matrix, 2) / 2, rel=1e-6)
    for name in "log_lipschitz", "covering_term", "pac_bayes_certificate":
        assert all(
            word in found[name].note for word in ("embedding", "attention", "attend", "gate")
        )
    assert "LayerNorm" in found["log_path_norm_2"].note
    assert math.isfinite(found["log_product_distance_spectral"].value)
    assert "layer1_" not in str(found)
    assert "60 rows of single layers" in str(found)


def test_paths_start_at_an_embeddings_one_hot_tokens():
    def looked_up(params, tokens):
        return jax.nn.relu(params[0][tokens]).mean(1) @ params[1]

    def one_hot(params, x):
        return jax.nn.relu(x @ params[0]).mean(1) @ params[1]

    params, names = [V.reshape(8, 6), W[:, :2]], ["log_path_norm_1", "log_path_norm_2", "norm_2_1"]
    first = bounds.report(looked_up, params, TOKENS % 8, Y, measures=names)
    second = bounds.report(
        one_hot, params, np.eye(8, dtype=np.float32)[TOKENS % 8], Y, measures=names
    )
    np.testing.assert_allclose(first.to_frame()["value"], second.to_frame()["value"])


def test_a_scan_under_remat_is_its_loop():
    stack = np.float32(GENERATOR.normal(size=(3, 6, 6)))

    def block(x, kernel):
        return x + jnp.tanh(x @ kernel), x[:, 0]

    def scanned(params, x):
        x, firsts = jax.lax.scan(jax.checkpoint(block), x, params[0], reverse=True)
        return (x + firsts[0][:, None]).reshape(len(x), -1) @ params[1]

    def looped(params, x):
        for kernel in params[0][::-1]:
            x, first = block(x, kernel)
        return (x + first[:, None]).reshape(len(x), -1) @ params[1]

    first, second = (bounds.report(f, [stack, V], X, Y, flatness=False) for f in (scanned, looped))
    assert first["layer1_spectral"].value == pytest.approx(np.linalg.norm(stack[2], 2))
    np.testing.assert_allclose(first.to_frame()["value"], second.to_frame()["value"], rtol=1e-5)


def test_a_recurrent_network_has_a_layer_for_each_step_and_a_long_one_is_opaque(monkeypatch):
    apply_fn, params = built(lambda self, x: nn.RNN(nn.GRUCell(3))(x))
    assert {"a gate", "sigmoid", "tanh"} <= set(steps_of(graph := read(apply_fn, params)))
    assert sum(layer.name.endswith("ir/kernel") for layer in graph.layers) == 4
    monkeypatch.setattr(program, "MAX_SCAN_LENGTH", 3)
    found = bounds.report(apply_fn, params, X, Y, flatness=False)
    assert "head" in found["layer1_spectral"].note
    assert "some weights are in no layer, but in `scan`" in found["log_product_spectral"].note


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (jnp.sort, "`sort`"),
        (lambda x: jnp.cumsum(x, axis=1), "`cumsum`"),
        (lambda x: jnp.fft.fft(x).real, "`fft`"),
        (lambda x: x * (x.argmax(-1, keepdims=True) > 2), "`argmax`"),
        (lambda x: jnp.where(np.arange(6) < 3, x, -1e9).clip(-1), "`select_n`"),
    ],
)
def test_an_unknown_operation_costs_only_the_rows_that_need_it(function, name):
    def apply_fn(params, x):
        with jax.named_scope("middle"):
            return function(x @ params["in"]).reshape(len(x), -1) @ params["out"]

    found = bounds.report(apply_fn, {"in": W, "out": V}, X, Y, flatness=False)
    assert found["layer2_spectral"].value == pytest.approx(np.linalg.norm(V, 2))
    assert "'out'" in found["layer2_distance_2_1"].note
    both = math.log(np.linalg.norm(W, 2) * np.linalg.norm(V, 2))
    assert found["log_product_spectral"].value == pytest.approx(both)
    for row in "log_lipschitz", "log_path_norm_1", "covering_term", "covering_certificate":
        assert f"{name} in middle" in found[row].note
        assert math.isnan(found[row].value)


def test_batchnorm_is_not_folded_into_a_layer_that_a_shortcut_reads_too():
    def body(self, x):
        x = nn.Dense(6, name="stem")(x)
        return x + nn.Dense(6)(nn.relu(nn.BatchNorm(True, name="norm")(x)))

    apply_fn, params = built(body)
    params["batch_stats"] = jax.tree.map(abs, params["batch_stats"])
    stem, norm, *_ = read(apply_fn, params).layers
    assert operators.spectral(stem) == pytest.approx(
        np.linalg.norm(params["params"]["stem"]["kernel"], 2)
    )
    scale = params["params"]["norm"]["scale"] / np.sqrt(params["batch_stats"]["norm"]["var"] + 1e-5)
    assert operators.spectral(norm) == pytest.approx(abs(scale).max())


def test_the_lipschitz_limit_includes_the_preprocessing_and_a_final_log_softmax():
    def apply_fn(kernel, x):
        return jax.nn.log_softmax((x / 4).reshape(len(x), -1) @ kernel)

    found = bounds.report(apply_fn, V, X, Y, measures=["log_lipschitz"])["log_lipschitz"].value
    assert found == pytest.approx(math.log(np.linalg.norm(V, 2) / 4 * math.sqrt(2)))


def test_a_bare_shift_and_an_interpolation_are_no_layers_but_count_in_the_limits():
    def apply_fn(params, x):
        z = jax.image.resize(x @ params["in"], (len(x), 8, 6), "linear")[:, ::2]
        return ((x + z) + params["shift"]).sum(1) @ params["out"] + x[:, 0, :2]

    params = {"in": W, "out": V[:6], "shift": W[None, :4]}
    start = jax.tree.map(lambda x: x / 2, params)
    found = bounds.report(apply_fn, params, X, Y, start, margin=1, flatness=False)
    assert "layer3_spectral" not in found.results
    exact = np.linalg.norm(W, 2) * np.linalg.norm(V[:6], 2) / 4
    assert found["log_product_distance_spectral"].value == pytest.approx(math.log(exact))
    jacobian = jit()(jax.jacobian(lambda x: apply_fn(params, x[None])[0]))(X[0]).reshape(2, -1)
    assert math.log(np.linalg.norm(jacobian, 2)) <= found["log_lipschitz"].value
    options = {"margin": 1, "n": 8, "data_radius": np.linalg.norm(X, axis=(1, 2)).max()}
    term = functools.partial(bounds.pac_bayes_term, apply_fn=apply_fn, example=X, **options)
    assert jit()(term)(params, start) == pytest.approx(found["pac_bayes_term"].value, rel=1e-4)


@pytest.mark.parametrize("index", [[2, 0, 1, 5, 4, 3], [0, 0, 0, 0, 1, 2]])
def test_indexing_by_an_array_costs_only_the_certificates(index):
    def apply_fn(kernel, x):
        return x[:, 0][:, np.array(index)] @ kernel

    found = bounds.report(apply_fn, V[:6], X, Y, flatness=False)
    exact = np.linalg.norm(V[:6], 2) * math.sqrt(index.count(0))
    assert found["log_lipschitz"].value == pytest.approx(math.log(exact))
    assert all("may depend on the sample" in row.note for row in found.rows[1:6])


def test_whole_numbers_beside_floats_cost_no_row():
    def apply_fn(kernel, x):
        return jnp.hstack([x[0], x[1] / 4]) @ kernel

    found = bounds.report(apply_fn, V[:10], (X[:, 0], TOKENS), Y, flatness=False)
    assert found["log_path_norm_1"].value == pytest.approx(
        math.log(abs(V[:6]).sum() + abs(V[6:10]).sum() / 4)
    )
