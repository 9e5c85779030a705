"""Modules of each framework give the report of the same network written as a function."""

import copy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from uc_jax import InputError, bounds, networks, pac_bayes
from uc_jax.bounds import fixed_arrays
from uc_jax.networks.frameworks import as_function

GENERATOR = np.random.default_rng(0)
X, Y = np.float32(GENERATOR.normal(size=(16, 4))), np.arange(16) % 2
ROWS = ["parameter_count", "parameter_distance", "margin_q50", "log_lipschitz", "covering_term"]

pytestmark = pytest.mark.usefixtures("numpy_semantics")


def arrays():
    shapes = {"first": (4, 4), "scale": 4, "shift": 4, "mean": 4, "var": 4, "last": (4, 2)}
    return {name: np.float32(GENERATOR.uniform(0.5, 2, shape)) for name, shape in shapes.items()}


TRAINED, START = arrays(), arrays()


def plain(p, x):
    normalised = (x @ p["first"] - p["mean"]) * jax.lax.rsqrt(p["var"] + 1e-5)
    return (x + jax.nn.relu(normalised * p["scale"] + p["shift"])) @ p["last"]


def values(*model, start, **options):
    found = bounds.report(*model, X, Y, start, margin=1, measures=ROWS, **options)
    return found.to_frame()["value"]


@pytest.fixture(scope="module")
def expected():
    with jax.numpy_rank_promotion("allow"):
        return values(plain, TRAINED, start=START, statistics=["mean", "var"])


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        hidden = nn.BatchNorm(not train)(nn.Dense(4, use_bias=False)(x))
        return nn.Dense(2, use_bias=False)(
            x + nn.Dropout(0.5, deterministic=not train)(nn.relu(hidden))
        )


def linen_variables(p):
    own = {"Dense_0": {"kernel": p["first"]}, "Dense_1": {"kernel": p["last"]}}
    own["BatchNorm_0"] = {"scale": p["scale"], "bias": p["shift"]}
    return {"params": own, "batch_stats": {"BatchNorm_0": {"mean": p["mean"], "var": p["var"]}}}


def test_a_linen_module_with_a_mode(expected):
    found = values(Linen(), linen_variables(TRAINED), start=linen_variables(START))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


class Nnx(nnx.Module):
    def __init__(self, p):
        rngs = nnx.Rngs(0)
        self.first, self.last = (
            nnx.Linear(
                *p[name].shape, use_bias=False, kernel_init=lambda *_, name=name: p[name], rngs=rngs
            )
            for name in ("first", "last")
        )
        self.odd, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.odd.scale, self.odd.bias = nnx.Param(p["scale"]), nnx.Param(p["shift"])
        self.odd.mean, self.odd.var = nnx.BatchStat(p["mean"]), nnx.BatchStat(p["var"])

    def __call__(self, x):
        return self.last(x + self.dropout(nnx.relu(self.odd(self.first(x)))))


def test_an_nnx_module_in_training_mode(expected):
    model, start = Nnx(TRAINED), Nnx(START)
    for params, initial in (None, start), (model, nnx.state(start)):
        np.testing.assert_allclose(values(model, params, start=initial), expected, rtol=1e-5)
    assert not model.dropout.deterministic
    assert sorted(networks.from_module(model)[1]["batch_stats"]) == ["odd.mean", "odd.var"]
    with pytest.raises(InputError, match=r"lack .odd\.mean"):
        values(model, None, start=nnx.state(start, nnx.Param))


@pytest.mark.whole
def test_certify_takes_only_a_modules_architecture():
    settings = pac_bayes.Settings(steps=2, draws=100, batch_size=16)
    first, second = (
        pac_bayes.certify(jax.random.key(0), Nnx(p), None, X, Y, settings).prior
        for p in (TRAINED, START)
    )
    jax.tree.map(np.testing.assert_array_equal, first, second)
    assert not first.mean["batch_stats"]["odd.mean"].any()


def equinox_model(p):
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        first: jax.Array
        norm: eqx.nn.BatchNorm
        dropout: eqx.nn.Dropout
        last: jax.Array

        def __call__(self, x, state):
            hidden, state = self.norm(x @ self.first, state)
            return (x + self.dropout(jax.nn.relu(hidden))) @ self.last, state

    norm = eqx.nn.BatchNorm(4, "batch", mode="ema")
    norm = eqx.tree_at(lambda x: (x.weight, x.bias), norm, (p["scale"], p["shift"]))
    model, state = eqx.nn.make_with_state(Model)(p["first"], norm, eqx.nn.Dropout(0.5), p["last"])
    return model, state.set(model.norm.ema_state_index, (p["mean"], p["var"]))


def test_an_equinox_module_with_a_state(expected):
    model = equinox_model(TRAINED)
    np.testing.assert_allclose(values(model, None, start=equinox_model(START)), expected, rtol=1e-5)
    with pytest.raises(InputError, match=r"give \(model, state"):
        values(model[0], None, start=None)


def test_an_equinox_modules_dropout_rate_is_no_weight():
    eqx = pytest.importorskip("equinox")
    layers = [eqx.nn.Linear(4, 2, key=jax.random.key(0)), eqx.nn.Dropout(0.5, inference=True)]
    model = eqx.nn.Sequential(layers)
    for given in (model, None), (lambda model, x: jax.vmap(model)(x), model):
        assert values(*given, start=None)[1] == 10


def pytorch_model(p):
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self, p):
            super().__init__()
            own = {name: torch.tensor(array) for name, array in p.items()}
            self.first, self.last = (torch.nn.Parameter(own[name]) for name in ("first", "last"))
            self.odd = torch.nn.BatchNorm1d(4)
            names = {
                "weight": "scale",
                "bias": "shift",
                "running_mean": "mean",
                "running_var": "var",
            }
            self.odd.load_state_dict({key: own[name] for key, name in names.items()})

        def forward(self, x):
            return (
                x + torch.dropout(self.odd(x @ self.first).relu(), 0.5, self.training)
            ) @ self.last

    return Model(p)


@pytest.mark.whole
def test_a_pytorch_module_and_its_state_dict(expected):
    model, initial = pytorch_model(TRAINED), pytorch_model(START)
    for start in initial, copy.deepcopy(initial.state_dict()):
        np.testing.assert_allclose(values(model, None, start=start), expected, rtol=1e-5)


def onnx_model(p, folder):
    onnx = pytest.importorskip("onnx")
    header = '<ir_version: 10, opset_import: ["": 18]> net (float[N,4] x) => (float[N,2] y)'
    nodes = "h = MatMul(x, first) r = Relu(h) y = MatMul(r, last)"
    model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(p[x], x) for x in ("first", "last"))
    onnx.save(model, folder / "net.onnx")
    return networks.from_onnx(folder / "net.onnx")


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda p, _: (Linen(), linen_variables(p)), id="linen"),
        pytest.param(lambda p, _: (Nnx(p), None), id="nnx"),
        pytest.param(lambda p, _: (equinox_model(p), None), id="equinox"),
        pytest.param(lambda p, _: (lambda w, x: plain(p | w, x), {"last": p["last"]}), id="lambda"),
        pytest.param(onnx_model, id="onnx"),
        pytest.param(lambda p, _: (pytorch_model(p), None), id="torch", marks=pytest.mark.whole),
    ],
)
def test_a_second_report_compiles_nothing(build, compilations, tmp_path):
    def report(p, start):
        model, params = build(start, tmp_path)
        initial = model if params is None else params
        return bounds.report(*build(p, tmp_path), X, Y, initial, x_test=-X, y_test=Y)

    first = report(TRAINED, START)
    compilations.clear()
    second = report(START, TRAINED)
    assert not compilations
    assert first["margin_q90"].value != second["margin_q90"].value


def test_fresh_weights_owe_nothing_to_the_trained_ones():
    first, second = (
        pac_bayes.fresh_weights(jax.random.key(0), plain, p, X) for p in (TRAINED, START)
    )
    jax.tree.map(np.testing.assert_array_equal, first, second)
    for name, value in {"scale": 1, "var": 1, "shift": 0, "mean": 0}.items():
        assert (first[name] == value).all()
    wide = {"table": np.ones((50, 400), np.float32), "kernel": np.ones((400, 30), np.float32)}
    drawn = pac_bayes.fresh_weights(
        jax.random.key(0),
        lambda p, x: p["table"][x[:, 0]] @ p["kernel"],
        wide,
        np.zeros((1, 1), int),
    )
    assert [x.std() for x in drawn.values()] == pytest.approx([1 / 20] * 2, rel=0.03)


@pytest.mark.parametrize(
    ("array", "fixed"),
    [
        *[(np.float32(x), True) for x in (1e-5, 1 / 255, 96**-0.5, 0.044715, 2**0.5, 0, -np.inf)],
        (np.arange(512)[None], True),
        (np.int64([-1, 12, 64]), True),
        (np.triu(np.full((1, 5, 5), -np.inf, np.float32), 1), True),
        (np.float32(1.3127841), False),
        (np.float32([0.3127841, -np.inf]), False),
        (GENERATOR.random((5, 5)) < 0.5, False),
        (GENERATOR.permutation(50), False),
    ],
)
def test_which_constants_are_taken_for_untrained(array, fixed):
    assert fixed_arrays._is_written_by_hand(np.asarray(array)) == fixed


@pytest.mark.parametrize(
    "held",
    [
        lambda w: nnx.Variable(np.int8(100 * w)),
        lambda w: nnx.Variable(w < 0),
        nnx.Variable,
        lambda w: nnx.static(lambda: w),
    ],
)
def test_a_trained_array_that_is_no_weight_is_refused_or_vouched_for_and_kept(held):
    class Model(nnx.Module):
        def __init__(self):
            self.scale, self.held = nnx.Param(np.ones(2, np.float32)), held(X[:4, :2])

        def __call__(self, x):
            kernel = self.held[...] if isinstance(self.held, nnx.Variable) else self.held()
            return x @ kernel.astype(np.float32) * self.scale[...]

    apply_fn, params = networks.from_module(Model())
    with pytest.raises(InputError, match="cannot be drawn afresh"):
        pac_bayes.fresh_weights(jax.random.key(0), apply_fn, params, X)
    drawn = pac_bayes.fresh_weights(jax.random.key(0), apply_fn, params, X, pretrained=True)
    np.testing.assert_allclose(apply_fn(drawn, X), apply_fn(params, X), rtol=1e-5)


@pytest.mark.parametrize("form", [lambda x: x, nnx.state, lambda x: nnx.to_pure_dict(nnx.state(x))])
def test_weights_with_another_mask_are_not_run_under_the_models_own(form):
    class Masked(nnx.Module):
        def __init__(self, mask):
            self.kernel = nnx.Param(jnp.eye(2))
            self.mask = nnx.Variable(jnp.array(mask))

        def __call__(self, x):
            return jnp.where(self.mask[...][None], x @ self.kernel[...], 0)

    x, model = np.float32([[1, 2]]), Masked([True, False])
    apply_fn, params, _ = as_function(model, form(Masked([True, False])), None, x)
    np.testing.assert_array_equal(apply_fn(params, x), [[1, 0]])
    with pytest.raises(InputError, match="'mask' is no weight"):
        as_function(model, form(Masked([False, True])), None, x)
