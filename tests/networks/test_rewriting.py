"""A model that gives probabilities is measured by its logits, and always at full precision."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from uc_jax import InputError, bounds, networks, pac_bayes
from uc_jax.measures import Context
from uc_jax.networks.function import MODEL_FOR, Classifier

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(60, 4)).astype(np.float32)
# The margins reach the hundreds, where a probability no longer holds them.
PARAMS = [np.float32(GENERATOR.normal(0, 8, shape)) for shape in [(4, 5), (5, 3)]]
LOGITS = np.maximum(X @ PARAMS[0], 0) @ PARAMS[1]
ROWS = ["cross_entropy", "margin_q50", "log_product_spectral"]


def mlp(params, x):
    return jax.nn.relu(x @ params[0]) @ params[1]


def by_hand(z):
    powers = jnp.exp(z - z.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def two_columns(z):
    return jnp.concatenate([1 - (p := jax.nn.sigmoid(z[:, :1])), p], axis=1)


def values(*model, x=X, y=None, rows=ROWS):
    found = bounds.report(*model, x, LOGITS.argmax(1) if y is None else y, measures=rows)
    return [found[name].value for name in rows]


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: jax.nn.softmax(mlp(p, x)),
        jax.jit(lambda p, x: jax.vmap(jax.nn.softmax)(mlp(p, x))),
        lambda p, x: by_hand(mlp(p, x)),
        lambda p, x: jnp.exp(jax.nn.log_softmax(mlp(p, x))),
        lambda p, x: jax.nn.softmax(mlp(p, x)[..., None, None], axis=1).squeeze((2, 3)),
        lambda p, x: jax.nn.sigmoid(mlp(p, x)),
    ],
)
def test_the_logits_are_taken_before_a_last_softmax_or_sigmoid(model):
    np.testing.assert_allclose(Classifier(model, PARAMS, X).logits(X), LOGITS, atol=1e-3)


def test_a_report_is_that_of_the_logits():
    for last in jax.nn.softmax, jax.nn.log_softmax:
        found = values(lambda p, x, last=last: last(mlp(p, x)), PARAMS)
        np.testing.assert_allclose(found, values(mlp, PARAMS), rtol=1e-3)


def test_one_probability_gives_one_logit():
    for last in two_columns, lambda z: jax.nn.sigmoid(z[:, 0]):
        classifier = Classifier(lambda p, x, last=last: last(mlp(p, x)), PARAMS, X)
        np.testing.assert_allclose(classifier.logits(X), LOGITS[:, :1], atol=1e-3)


def test_only_the_last_softmax_is_taken_off():
    classifier = Classifier(lambda p, x: jax.nn.softmax(jax.nn.sigmoid(mlp(p, x))), PARAMS, X)
    np.testing.assert_allclose(classifier.logits(X), special.expit(LOGITS), atol=1e-4)


def test_a_mixture_of_softmaxes_gives_its_log_probabilities():
    def mixture(params, x):
        return sum(jax.nn.softmax(mlp(params, x) / scale) for scale in (50, 100)) / 2

    expected = np.log(sum(special.softmax(LOGITS / scale, axis=1) for scale in (50, 100)) / 2)
    np.testing.assert_allclose(Classifier(mixture, PARAMS, X).logits(X), expected, atol=1e-4)


def test_a_pytorch_module_that_ends_in_a_softmax():
    nn = (torch := pytest.importorskip("torch")).nn
    module = nn.Sequential(nn.Linear(4, 5, False), nn.ReLU(), nn.Linear(5, 3, False), nn.Softmax(1))
    module.load_state_dict({f"{2 * i}.weight": torch.tensor(w.T) for i, w in enumerate(PARAMS)})
    np.testing.assert_allclose(values(module, None), values(mlp, PARAMS), rtol=1e-3)
    assert Context(module, None, X, LOGITS.argmax(1)).chain


@pytest.mark.parametrize(
    ("kind", "classes", "zipmap", "dtype"),
    [
        ("linear", 2, True, "f"),
        ("linear", 2, False, "d"),
        ("linear", 3, False, "f"),
        ("mlp", 2, False, "f"),
        ("mlp", 3, True, "f"),
    ],
)
def test_scikit_learn_through_onnx(tmp_path, kind, classes, zipmap, dtype):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import linear_model, metrics, neural_network, pipeline, preprocessing

    x, y = (5 + X).astype(dtype), LOGITS.argmax(1) % classes
    mlp = neural_network.MLPClassifier([6], solver="lbfgs", alpha=0.3, random_state=0)
    last = mlp if kind == "mlp" else linear_model.LogisticRegression()
    with warnings.catch_warnings(action="ignore"):
        fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), last).fit(x, y)
        exported = skl2onnx.to_onnx(fitted, x[:1], options={id(last): {"zipmap": zipmap}})
    (path := tmp_path / "model.onnx").write_bytes(exported.SerializeToString())
    loss, count = values(*networks.from_onnx(path), x=x, y=y, rows=[ROWS[0], "parameter_count"])
    assert loss == pytest.approx(metrics.log_loss(y, fitted.predict_proba(x)), rel=1e-3)
    arrays = last.coefs_ + last.intercepts_ if kind == "mlp" else [last.coef_, last.intercept_]
    assert dtype == "d" or count == sum(array.size for array in arrays)


def test_no_product_is_left_at_a_lower_precision():
    def model(params, x):
        def layer(hidden, _):
            return jnp.matmul(hidden, params[1] @ params[1].T, precision="default"), None

        hidden = jax.jit(lambda x: jnp.matmul(x, params[0], precision="high"))(x)
        return jax.lax.scan(layer, hidden, length=2)[0]

    tree = [{"kernel": kernel} for kernel in PARAMS]
    plain = networks.plain_mlp(tree, "relu")[0]
    for function, params in (Classifier(model, PARAMS, X).apply, PARAMS), (plain, tree):
        lines = jax.jit(function).lower(params, X).as_text().splitlines()
        products = [line for line in lines if "stablehlo.dot_general" in line]
        assert len(products) >= 2
        assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


@pytest.mark.whole
def test_certify_is_that_of_the_logits():
    settings = pac_bayes.Settings(steps=20, draws=200, candidates=0)
    start = [0.02 * kernel[::-1] for kernel in PARAMS]
    plain, squashed = (
        pac_bayes.certify(jax.random.key(0), model, start, X, LOGITS.argmax(1), settings)
        for model in (mlp, lambda p, x: jax.nn.softmax(mlp(p, x)))
    )
    for found, expected in zip(squashed.posterior.mean, plain.posterior.mean, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert not np.allclose(plain.posterior.mean[1], start[1], atol=1e-4)


@pytest.mark.parametrize("last", [jax.nn.sigmoid, jax.nn.relu, jax.nn.softplus, jax.nn.softmax])
def test_a_regression_keeps_its_last_function(last):
    found = MODEL_FOR["values"](lambda p, x: last(mlp(p, x)), PARAMS, X).logits(X)
    np.testing.assert_allclose(found, last(np.float32(LOGITS)), atol=1e-3)
    single = MODEL_FOR["values"](lambda p, x: last(mlp(p, x))[:, 0], PARAMS, X)
    np.testing.assert_allclose(single.logits(X), found[:, :1], atol=1e-6)


def test_a_large_mean_does_not_hide_a_regression_that_mixes_examples():
    with pytest.raises(InputError, match="rest of its batch"):
        MODEL_FOR["values"](lambda w, x: 1e4 + (x - x.mean(0, keepdims=True))[:, 0] * w, 1.0, X)


def test_several_labels_come_from_logits_or_sigmoids():
    found = MODEL_FOR["labels"](lambda p, x: jax.nn.sigmoid(mlp(p, x)), PARAMS, X).logits(X)
    np.testing.assert_allclose(found, LOGITS, atol=1e-3)
    for last, why in (jax.nn.softmax, "picks one class"), (jax.nn.softplus, "never changes sign"):
        with pytest.raises(InputError, match=why):
            MODEL_FOR["labels"](lambda p, x, last=last: last(mlp(p, x)), PARAMS, X)


@pytest.mark.parametrize(("kind", "values"), [("linear", 1), ("linear", 2), ("mlp", 1)])
def test_a_regressor_of_scikit_learn_through_onnx(tmp_path, kind, values):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import linear_model, neural_network

    y = LOGITS[:, :values].squeeze()
    mlp = neural_network.MLPRegressor(hidden_layer_sizes=[6], solver="lbfgs", random_state=0)
    with warnings.catch_warnings(action="ignore"):
        fitted = (mlp if kind == "mlp" else linear_model.Ridge()).fit(X, y)
        exported = skl2onnx.to_onnx(fitted, X[:1])
    (path := tmp_path / "model.onnx").write_bytes(exported.SerializeToString())
    context = Context(*networks.from_onnx(path), X, y, loss="absolute", loss_cap=1e4)
    assert context.losses.mean() == pytest.approx(abs(fitted.predict(X) - y).mean(), rel=1e-3)
