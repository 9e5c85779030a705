"""A `Model` compiles once, is never stale, and runs over any number of points."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uc_jax import bounds, losses, measures
from uc_jax.bounds.certificates import Assumptions
from uc_jax.bounds.rows import chosen, tabulate
from uc_jax.data.inputs import as_inputs
from uc_jax.measures.unlabelled_context import OutputContext, WeightContext
from uc_jax.networks.function import Model

GENERATOR = np.random.default_rng(0)
X, W = (np.float32(GENERATOR.normal(size=shape)) for shape in [(50, 3), (3, 2)])
Y = (X @ W).argmax(axis=1)
ABSOLUTE = losses.Loss(lambda z, y: jnp.minimum(abs(z[0] - y), 4), 4.0, "absolute")


def linear(w, x):
    return x @ w


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.checkpoint,
        lambda f: lambda *arguments: jax.lax.cond(True, f, f, *arguments),
    ],
    ids=["plain", "jit", "checkpoint", "cond"],
)
def test_a_report_sees_a_closed_over_array_as_it_is_now(wrap, in_place):
    held = {"signs": np.ones((1, 2), np.float32)}
    apply_fn = wrap(lambda w, x: x @ w * held["signs"])

    def errors():
        names = ["train_error", "holdout_certificate"]
        found = bounds.report(apply_fn, W, X, Y, x_test=-X, y_test=1 - Y, measures=names)
        return [found[name].value for name in names]

    assert errors() == pytest.approx([0, 1 - 0.05 ** (1 / 50)])
    held["signs"] = np.negative(held["signs"], out=held["signs"] if in_place else None)
    assert errors() == [1, 1]


def test_no_measure_compiles_again(compilations):
    def report(w):
        def apply_fn(params, x):
            return jax.nn.relu(x @ params[0]) @ params[1]

        return bounds.report(apply_fn, [w, w[:2]], X, Y, [-w, w[1:]], measures=measures.ALL)

    report(W)
    compilations.clear()
    report(W + 0.125)
    assert not compilations


def test_errors_and_margins_take_no_float64_pass():
    found = measures.Context(linear, W, X, Y)
    assert not found.losses.any()
    np.testing.assert_allclose(found.margins, abs(np.diff(X @ W)[:, 0]), atol=1e-6)
    assert not found.has_computed("graph")


@pytest.mark.parametrize(
    "form", [np.asarray, jnp.asarray, lambda x: iter(np.split(x, [16, 32, 48]))]
)
def test_per_point_outputs_and_losses_of_a_regression(form):
    model, expected = Model(linear, W[:, 0], X[:16]), X @ W[:, 0]
    np.testing.assert_allclose(model.per_point(form(X))[:, 0], expected, atol=1e-6)
    found = model.per_point(form(X), ABSOLUTE, X[:, 0])
    np.testing.assert_allclose(found, np.minimum(abs(expected - X[:, 0]), 4), atol=1e-6)


@pytest.mark.parametrize("count", [15, 16, 17, 32])
def test_inputs_that_are_read_lazily_may_fill_whole_batches(count):
    found = Model(linear, W, X[:16]).per_point(as_inputs("x", X[:count]))
    np.testing.assert_allclose(found, X[:count] @ W, atol=1e-6)


def test_the_batch_follows_the_devices_memory(monkeypatch):
    def batch_size(memory):
        monkeypatch.setattr("uc_jax.networks.function.accelerator_bytes", lambda: memory)
        return Model(lambda w, x: jnp.sin(jnp.tile(x @ w, 2**19)).sum(axis=1), W, X).batch_size

    assert [batch_size(memory) for memory in (None, 2**36)] == [8, 32]


def test_weights_need_no_data_and_outputs_no_targets():
    tree = {"kernel": W, "moving_mean": W[0]}
    assert list(WeightContext(tree).init_weights) == ["kernel"]
    found = OutputContext(lambda w, x: abs(x @ w[:, 0]), W, as_inputs("x", X)).logits
    np.testing.assert_allclose(found[:, 0], abs(X @ W[:, 0]), atol=1e-6)


@pytest.mark.parametrize("n", [50, 100_000])
def test_a_deep_chain_takes_the_float64_pass_just_if_its_certificate_is_below_one(n):
    def chain(params, x):
        return jax.nn.relu(jax.nn.relu(x @ params[0]) @ params[1]) @ params[2]

    y, identity = np.arange(n) % 2, np.eye(2, dtype=np.float32)
    found = measures.Context(chain, [identity] * 3, identity[y], y)
    assumed = Assumptions(0.05, natural_repeats=True, examine_inputs=False)
    (row,), _, _ = tabulate(found, chosen(["frobenius_certificate"]), assumed)
    assert row.vacuous == (n == 50)
    assert found.has_computed("sample") != row.vacuous
