"""One `certify` behind the command and the library, and a result that saves, loads and verifies."""

import dataclasses
import json

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

from uc_jax import InputError, cli, data, experiments, pac_bayes
from uc_jax.pac_bayes.design import Seeds
from uc_jax.pac_bayes.fresh import DISCARDED

KEY, N = jax.random.key(0), 200
QUICK = {"steps": 60, "prior_steps": 30, "batch_size": 32, "draws": 2000, "candidates": 2}
SETTINGS = pac_bayes.Settings(**QUICK)
GENERATOR = np.random.default_rng(0)
FRAME = pd.DataFrame(GENERATOR.normal(size=(N, 3)) * [1, 100, 0.01], columns=["a", "b", "c"])
X, Y = FRAME.to_numpy(np.float32), np.where(FRAME["b"] > 0, "high", "low")
IMAGES = np.float32(GENERATOR.random((N, 12, 12)))
W = np.float32(GENERATOR.normal(size=(3, 2)))


def affine(params, x):
    ((kernel, bias),) = params
    return x @ kernel + bias[None]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    FRAME.assign(label=Y).to_csv(path := tmp_path_factory.mktemp("result") / "t.csv", index=False)
    return path


@pytest.fixture(scope="module")
def result():
    return pac_bayes.certify(jax.random.key(3), x=FRAME, y=Y, settings=SETTINGS, hidden=0)


def test_the_command_stores_what_the_call_returns(result, table, tmp_path):
    config = experiments.CertifyConfig(data=table, hidden=0, root_seed=3, **QUICK)
    experiments.run_certify(config, tmp_path / "command")
    stored = experiments.load_certificate(tmp_path / "command")
    assert type(stored) is pac_bayes.Certified
    assert (stored.drawn, stored.certificate) == (result.drawn, result.certificate)
    assert (stored.design, stored.data_digest) == (result.design, result.data_digest)
    np.testing.assert_equal(stored.drawn_params, result.drawn_params)
    result.save(tmp_path / "call")
    first, second = (json.loads(x.read_text()) for x in tmp_path.glob("*/certificate.json"))
    assert first.keys() == second.keys()


def test_a_saved_result_predicts_and_the_command_verifies_it(result, table, tmp_path, capsys):
    stored = experiments.load_certificate(result.save(tmp_path))
    expected, rows = result.predict(X), result.split.bound
    assert np.sum(expected[rows] != Y[rows]) == result.drawn.errors
    np.testing.assert_array_equal(stored.predict(FRAME[["c", "b", "a"]].assign(label=Y)), expected)
    assert repr(stored) == repr(result)
    assert repr(result).startswith(result.summary().headline)
    assert repr(result).count("\n") < 6
    assert cli.main(["certify", f"--verify={tmp_path}", f"--data={table}"]) == 0
    assert "is confirmed" in capsys.readouterr().out
    with pytest.raises(InputError, match="other points"):
        stored.verify(KEY, X[1:], Y[1:])
    with pytest.raises(InputError, match="for other data"):
        dataclasses.replace(result, data_digest="0").save(tmp_path)


def test_a_second_call_of_the_same_shapes_compiles_nothing(result, caplog):
    with jax.log_compiles():
        pac_bayes.certify(jax.random.key(4), x=FRAME, y=Y, settings=SETTINGS, hidden=0)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
    assert "Compiling" in caplog.text


def test_verification_finds_a_figure_that_is_too_low(result):
    low = result.drawn._replace(certificate=result.drawn.certificate - 0.01)
    assert not result.verify(KEY, FRAME, Y).faults
    (fault,) = dataclasses.replace(result, drawn=low).verify(KEY, FRAME, Y).faults
    assert "less than its parts give" in fault


def test_a_function_of_a_list_of_weights_is_saved_with_its_transform(tmp_path):
    start, options = [(W, np.zeros(2, np.float32))], {"scale_inputs": True, "rotate": True}
    found = pac_bayes.certify(KEY, affine, start, X, Y, SETTINGS, features=np.cbrt, **options)
    stored = experiments.load_certificate(found.save(tmp_path), affine, features=np.cbrt)
    scaled = np.float32((np.cbrt(X) - found.transform.shift) / found.transform.scale)
    expected = np.array(["high", "low"])[affine(stored.drawn_params, scaled).argmax(axis=1)]
    np.testing.assert_array_equal(stored.predict(X), expected)
    verified = stored.verify(KEY, X, Y)
    assert not verified.faults
    assert verified.drawn.certificate == pytest.approx(found.drawn.certificate)
    for given, cause in [
        ({"model": affine}, "features of your own"),
        ({"features": np.cbrt}, "a model of your own"),
        ({"model": affine, "features": np.tanh}, "other logits"),
    ]:
        with pytest.raises(InputError, match=cause):
            experiments.load_certificate(tmp_path, **given).predict(X)


@pytest.mark.slow
@pytest.mark.parametrize("prior", ["data_free", "learnt"])
def test_a_linen_module_gets_its_weights_from_the_key_which_verification_repeats(prior, tmp_path):
    model, settings = nn.Dense(2), dataclasses.replace(SETTINGS, prior=prior)
    found = pac_bayes.certify(KEY, model, x=X, y=Y, settings=settings, test_fraction=0.2)
    assert len(found.split.prior) + len(found.split.bound) == 160
    assert not experiments.load_certificate(found.save(tmp_path), model).verify(KEY, X, Y).faults
    with pytest.raises(InputError, match="as the module"):
        experiments.load_certificate(tmp_path, model.apply).verify(KEY, X, Y)


@pytest.mark.slow
def test_a_prior_that_fell_back_on_zero_keeps_its_charge_in_verification():
    x, trained = np.float32(np.random.default_rng(1).normal(size=(N, 40))), np.resize(W, (40, 2))
    y = (x @ trained).argmax(axis=1)
    found = pac_bayes.certify(KEY, affine, [(trained, 0 * W[0])], x, y, SETTINGS)
    assert found.drawn.charges["prior of mean zero"] == pytest.approx(np.log(5))
    verified = found.verify(KEY, x, y)
    assert not verified.faults
    assert verified.drawn.charges == found.drawn.charges


@pytest.mark.slow
@pytest.mark.parametrize("rotate", [False, True])
def test_verification_sees_trained_initial_weights_that_nobody_vouches_for(rotate):
    x, trained = np.float32(np.random.default_rng(1).normal(size=(N, 40))), np.resize(W, (40, 2))
    y, vouched = (x @ trained).argmax(axis=1), dataclasses.replace(SETTINGS, pretrained=True)
    found = pac_bayes.certify(KEY, affine, [(trained, 0 * W[0])], x, y, vouched, rotate=rotate)
    assert not found.verify(KEY, x, y).faults
    assert found.verify(KEY, x, y, pretrained=False).faults


@pytest.mark.slow
def test_predict_runs_the_network_that_was_counted_though_its_closure_changes():
    table, tokens = np.float32(np.eye(6, 3) + W[0, 0]), np.arange(N)[:, None] % 6
    settings = dataclasses.replace(SETTINGS, pretrained=True, natural_repeats=True)

    def embedded(params, x):
        return affine(params, jax.numpy.asarray(table)[x[:, 0]])

    y = tokens[:, 0] == 2
    found = pac_bayes.certify(KEY, embedded, [(0 * W, 0 * W[0])], tokens, y, settings)
    table[2:] *= -50
    assert np.sum(found.predict(tokens) != y) == found.drawn.errors


@pytest.mark.slow
def test_features_that_refuse_some_inputs_are_stored_with_a_fingerprint(tmp_path):
    def features(x):
        if (x < 0).any():
            raise ValueError("outside the domain")
        return np.log(x - 2)

    x, settings = abs(X) + 30, dataclasses.replace(SETTINGS, pretrained=True)
    found = pac_bayes.certify(KEY, x=x, y=Y, settings=settings, hidden=0, features=features)
    stored = experiments.load_certificate(found.save(tmp_path), features=features)
    np.testing.assert_array_equal(stored.predict(x), found.predict(x))
    with pytest.raises(InputError, match="other logits"):
        experiments.load_certificate(tmp_path, features=np.cos).predict(x)


@pytest.mark.slow
def test_a_tuple_of_inputs_predicts_after_loading(tmp_path):
    def joined(params, x):
        return affine(params, x[0]) + x[1][:, None]

    x = X, X[:, 0] ** 2
    found = pac_bayes.certify(KEY, joined, [(0 * W, 0 * W[0])], x, Y, SETTINGS)
    stored = experiments.load_certificate(found.save(tmp_path), joined)
    assert np.sum(stored.predict(x) != Y) == found.drawn.errors


@pytest.mark.parametrize(
    ("x", "options", "bits", "hidden", "scaled_on"),
    [
        (X, {}, {"choice of hidden layer": 1}, (), 16),
        (X, {"hidden": (4, 3)}, {}, (4, 3), 16),
        (X, {"hidden": 0, "settings": pac_bayes.Settings(design_bits=3)}, {"design": 3}, (), 16),
        (IMAGES, {}, {"scattering features": 16}, (), 0),
        (IMAGES, {"features": data.scattering_features}, {"scattering features": 16}, (), 0),
        (
            IMAGES,
            {"apply_fn": nn.Dense(2), "features": "scattering"},
            {"scattering features": 16},
            None,
            0,
        ),
        (X, {"apply_fn": nn.Dense(2)}, {}, None, 0),
    ],
)
@pytest.mark.slow
def test_a_charge_belongs_to_its_choice(problem_of, x, options, bits, hidden, scaled_on):
    problem = problem_of(KEY, x=x, y=Y, **options)
    paid = {name: nats / np.log(2) for name, nats in problem.charges.items() if nats}
    assert paid == pytest.approx(bits)
    assert (problem.design.hidden, len(problem.split.prior)) == (hidden, scaled_on)
    assert problem.design.rotate == (hidden is not None)


def test_a_module_that_holds_weights_is_told_that_they_are_discarded(problem_of, numpy_semantics):
    assert problem_of(KEY, nnx.Linear(3, 2, rngs=nnx.Rngs(0)), x=X, y=Y).notes == [DISCARDED]
    assert not problem_of(KEY, nn.Dense(2), x=X, y=Y).notes


def test_every_key_has_its_own_seeds():
    assert Seeds.of(jax.random.key(7)) == Seeds.of(jax.random.PRNGKey(7)) == (7, 0)
    assert Seeds.of(Seeds(2**63 - 1, 2**40).as_key()) == (2**63 - 1, 2**40)
    assert len({Seeds.of(key) for key in jax.random.split(KEY, 20)}) == 20


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x": None}, "give the points"),
        ({"init_params": W}, "need a model"),
        ({"apply_fn": nn.Dense(2), "hidden": 3}, "for the built-in network"),
        ({"apply_fn": affine, "init_params": 0 * W, "trained": W, "test_fraction": 0.3}, "any row"),
        ({"features": "wavelets"}, "features"),
        ({"x": {"a": X, "b": X}}, "several inputs"),
        ({"loss": "hinge"}, "loss must be"),
        ({"key": jax.random.split(KEY)}, "one random key"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        pac_bayes.certify(**{"key": KEY, "x": X, "y": Y} | options)
