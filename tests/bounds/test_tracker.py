"""`bounds.Tracker` gives a report's values at each step, with a charge for each look."""

import copy
import json
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from scipy import stats

from uc_jax import InputError, bounds
from uc_jax.bounds import certificates, request
from uc_jax.measures import Measure, unlabelled_context

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
TRAIN, TEST = (X[:200], Y[:200]), {"x_test": X[200:], "y_test": Y[200:]}
HELD_OUT = "holdout_certificate", "balanced_certificate", "worst_class_certificate"


def mlp(params, x):
    return jax.nn.relu(x @ params["w"] + params["b"][None]) @ params["v"]


def weights(step):
    """They move from a random start to a network that classifies the points."""
    rng = np.random.default_rng(1)
    start = {"w": rng.normal(size=(4, 2)) / 9, "b": np.zeros(2), "v": rng.normal(size=(2, 2)) / 9}
    way = {"w": np.outer([1, 0, 0, 0], [-1, 1]), "b": np.full(2, 0.01), "v": np.eye(2)}
    return {name: np.float32(start[name] + step * way[name]) for name in start}


def assert_as_reported(logged, model, params, init, look, **options):
    """The report is at the δ of that look, so only its hold-out rows are comparable."""
    options = TEST | {"flatness": False} | options
    table = bounds.report(model, params, *TRAIN, init, 0.05 / look / (look + 1), **options)
    assert len(logged) > 3
    assert logged == pytest.approx({x: table[x].value for x in logged}, rel=1e-5, nan_ok=True)


def test_values_are_the_reports_and_a_later_log_compiles_and_guards_nothing(
    compilations, monkeypatch
):
    tracker = bounds.Tracker(mlp, *TRAIN, **TEST)
    first = tracker.log(weights(0), 0)
    assert first["parameter_distance"] == 0
    compilations.clear()
    with monkeypatch.context() as patch:
        patch.delattr(certificates, "Examination")
        patch.delattr(request, "Context")
        patch.delattr("uc_jax.measures.context.row_ids")
        logs = [tracker.log(weights(step), step) for step in (1, 2)]
    assert not compilations
    assert_as_reported(logs[-1], mlp, weights(2), weights(0), 3)
    assert {*HELD_OUT, "generalization_gap", "covering_term", "layer2_spectral"} < logs[-1].keys()
    assert not {"flatness", "vc_certificate"} & logs[-1].keys()
    for logged in first, *logs:
        assert {type(x) for x in logged.values()} == {float}
        json.dumps(logged, allow_nan=False)
    frame = tracker.to_frame()
    assert frame.index.tolist() == [0, 1, 2]
    assert frame.loc[2].to_dict() == logs[-1]
    assert frame.loc[0, "log_product_distance_spectral"] == -math.inf
    assert "which steps were logged" in frame.attrs["along training"]


def test_each_look_pays_also_at_a_repeated_step_and_after_a_restore():
    def make(**changes):
        return bounds.Tracker(mlp, *TRAIN, measures=names, **TEST | changes)

    names = ["holdout_certificate", "test_error", "parameter_distance"]
    tracker = make()
    logs = [tracker.log(weights(int(step) / 9), step) for step in (5, np.int64(5), jnp.array(2))]
    resumed = make(x_test=X[:199:-1], y_test=Y[:199:-1])
    resumed.restore(state := tracker.state())
    logs.append(resumed.log(weights(1), 9))
    for t, logged in enumerate(logs, 1):
        errors = round(100 * logged["test_error"])
        limit = stats.beta.isf(0.05 / t / (t + 1), errors + 1, 100 - errors)
        assert logged["holdout_certificate"] == pytest.approx(limit, rel=1e-6)
    assert logs[-1] == tracker.log(weights(1), 9)
    assert resumed.to_frame().equals(tracker.to_frame())
    assert resumed.to_frame().index.tolist() == [2, 5, 9]
    for other, given, message in [
        (make(y_test=1 - Y[200:]), state, "other points"),
        (make(delta=0.1), state, "δ = 0.05"),
        (make(), state[:-9], "no state"),
        (resumed, state, "before its first log"),
    ]:
        with pytest.raises(InputError, match=message):
            other.restore(given)


@pytest.mark.parametrize("init", [None, weights(0), weights(3)])
def test_a_norm_certificate_pays_nothing_and_never_measures_from_the_first_weights(init):
    names = ["pac_bayes_certificate", "rademacher_certificate", "kernel_distance"]
    tracker = bounds.Tracker(mlp, *TRAIN, init, measures=names)
    tracker.log(weights(3), 3)
    logged = tracker.log(weights(4), 4)
    table = bounds.report(mlp, weights(4), *TRAIN, init, measures=names)
    # They may be vacuous, so their sizes before the cap are compared.
    assert [x.log10 for x in tracker.rows[4][:2]] == [table[x].log10 for x in names[:2]]
    assert logged["kernel_distance"] == pytest.approx(
        8 if init is not None and init["v"][0, 0] < 1 else 2
    )


def test_diverged_weights_give_nan_and_training_goes_on():
    tracker, nan = bounds.Tracker(mlp, *TRAIN, **TEST), weights(math.nan)
    assert math.isnan(tracker.log(nan, 0)["test_error"])
    good = tracker.log(weights(1), 1)
    assert good["parameter_distance"] == 0
    for step, params in enumerate([nan, weights(1e30)], 2):
        logged = tracker.log(params, step)
        assert logged.keys() == good.keys()
        assert np.isnan(list(logged.values())).all()
    assert_as_reported(tracker.log(weights(2), 4), mlp, weights(2), weights(1), 5)


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="no measure"):
        bounds.Tracker(mlp, *TRAIN, measures=["spectal"])
    with pytest.raises(TypeError, match="detla"):
        bounds.Tracker(mlp, *TRAIN, detla=0.1)
    tracker = bounds.Tracker(mlp, *TRAIN, measures=["train_error"])
    tracker.log(weights(1), 0)
    with pytest.raises(InputError, match=r"'b' has shape \(2,\) in the first weights"):
        tracker.log(weights(1) | {"b": np.zeros(3, np.float32)}, 1)
    with pytest.raises(InputError, match="step must be"):
        tracker.log(1, weights(1))
    assert tracker.looks == 1
    other = bounds.Tracker(lambda params, x: x @ params["u"], *TRAIN)
    other.restore(tracker.state())
    with pytest.raises(InputError, match="only one of these weights"):
        other.log({"u": weights(1)["w"]}, 1)


def test_zeros_at_the_start_do_not_hide_that_a_model_mixes_its_batch():
    def mixing(params, x):
        return mlp(params, x - x.mean(axis=0, keepdims=True))

    tracker = bounds.Tracker(mixing, *TRAIN, measures=["train_error"])
    tracker.log(weights(1) | {"v": np.zeros((2, 2), np.float32)}, 0)
    for _ in range(2):
        with pytest.raises(InputError, match="rest of its batch"):
            tracker.log(weights(1), 1)


def test_a_mask_or_a_type_that_changes_is_followed():
    def masked(params, x):
        x = jnp.where(params["mask"][None], x, 0).astype(params["w"].dtype)
        return jax.nn.relu(x @ params["w"]) @ params["v"]

    names = ["train_error", "test_error", "margin_q50", "parameter_distance"]
    tracker = bounds.Tracker(masked, *TRAIN, **TEST, measures=names)
    start = weights(1) | {"mask": np.ones(4, bool)}
    narrow = {name: x.astype(jnp.bfloat16) for name, x in weights(1).items()}
    tracker.log(start | narrow, 0)
    for params in start, start | {"mask": np.arange(4) > 0}:
        logged = tracker.log(params, 1)
        assert_as_reported(logged, masked, params, start | narrow, 1, measures=names)


FOLLOWED = ["train_error", "test_error", "margin_q50", "holdout_certificate"]


def test_arrays_that_a_function_closes_over_are_followed(compilations):
    statistics = {"mean": np.zeros((1, 4), np.float32)}

    def centred(params, x):
        return mlp(params, x - statistics["mean"])

    tracker = bounds.Tracker(centred, *TRAIN, **TEST, measures=FOLLOWED)
    first = tracker.log(weights(1), 0)
    statistics["mean"] += 1
    compilations.clear()
    logged = tracker.log(weights(1), 1)
    assert not compilations
    assert logged["test_error"] > first["holdout_certificate"]
    assert_as_reported(logged, centred, weights(1), None, 2, measures=FOLLOWED)
    with pytest.raises(InputError, match="fails on these weights"):
        tracker.log(None, 2)


def test_an_nnx_modules_number_and_its_states_mask_are_followed():
    class Net(nnx.Module):
        def __init__(self):
            self.w, self.shift = nnx.Param(jnp.asarray(weights(1)["w"])), 0.0
            self.mask = nnx.Variable(jnp.ones((1, 4), bool))

        def __call__(self, x):
            return (jnp.where(self.mask[...], x, 0) - self.shift) @ self.w[...]

    tracker = bounds.Tracker(model := Net(), *TRAIN, **TEST, measures=FOLLOWED)
    tracker.log(model, 0)
    model.shift = 1.0
    assert_as_reported(tracker.log(model, 1), model, None, None, 2, measures=FOLLOWED)
    model.mask[...] = jnp.arange(4)[None] > 0
    assert_as_reported(tracker.log(nnx.state(model), 2), model, None, None, 3, measures=FOLLOWED)


def test_a_function_of_an_equinox_module_stays_when_a_setting_changes():
    equinox = pytest.importorskip("equinox")

    class Net(equinox.Module):
        w: jax.Array
        shift: float
        inference: bool = False

        def __call__(self, x):
            return (x - self.shift) @ self.w

    def flipped(net, x):
        return -net(x)

    first, second = (Net(jnp.asarray(weights(1)["w"]), shift) for shift in (0.0, 1.0))
    for model in flipped, first:
        tracker = bounds.Tracker(model, *TRAIN, **TEST, measures=FOLLOWED)
        tracker.log(first, 0)
        same = flipped if model is flipped else second
        assert_as_reported(tracker.log(second, 1), same, second, None, 2, measures=FOLLOWED)
    arrays = equinox.filter(second, equinox.is_array)
    assert_as_reported(tracker.log(arrays, 2), second, None, None, 3, measures=FOLLOWED)


@pytest.mark.slow
def test_what_a_pytorch_modules_state_lacks_is_followed(monkeypatch):
    torch = pytest.importorskip("torch")
    prune = pytest.importorskip("torch.nn.utils.prune")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.scale = prune.identity(torch.nn.Linear(4, 2), "weight"), 1.0
            self.register_buffer("mean", torch.zeros(4), persistent=False)

        def forward(self, x):
            return self.scale * self.fc(x - self.mean)

    def check(given, module):
        with torch.no_grad():
            logits = module(torch.tensor(TRAIN[0])).numpy()
        margins = (logits[:, 1] - logits[:, 0]) * (2 * TRAIN[1] - 1)
        assert tracker.log(given, 0)["margin_q50"] == pytest.approx(np.median(margins), abs=1e-5)

    tracker = bounds.Tracker(module := Net(), *TRAIN, measures=["margin_q50"])
    check(module, module)
    with monkeypatch.context() as patch:
        patch.delattr(torch.export, "export")
        module.eval().fc.weight_orig.data += torch.eye(2, 4)
        check(module, module)
    module.mean += 1
    check(module.state_dict(), module)
    other = Net()
    other.scale, other.mean = -3.0, module.mean
    check(other, other)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "brier"},
        {"groups": np.arange(200) // 2, "groups_test": 100 + np.arange(100) // 2, "batch_size": 64},
    ],
)
def test_a_reports_options_with_streamed_points_and_a_users_measure(options, monkeypatch):
    monkeypatch.setattr(unlabelled_context, "_HOST_BYTES", 8)
    monkeypatch.setattr(unlabelled_context, "accelerator_bytes", lambda: None)
    monkeypatch.delattr(unlabelled_context, "_on_device")
    own = Measure("own", lambda context: context.params["v"].sum() + 0 * random.random())
    options |= {"measures": [*HELD_OUT, "train_error", own]}
    tracker, state = bounds.Tracker(mlp, *TRAIN, **TEST, **options), random.getstate()
    logs = [tracker.log(weights(step), step) for step in (0, 1)]
    assert random.getstate() == state
    assert_as_reported(logs[1], mlp, weights(1), None, 2, **options)


def test_a_regression():
    names = ["holdout_certificate", "train_error", "test_error", "parameter_norm"]
    options = {"x_test": X[200:], "y_test": X[200:, :2], "loss": "squared", "measures": names}
    tracker = bounds.Tracker(mlp, X[:200], X[:200, :2], **options)
    logged = [tracker.log(weights(step), step) for step in (0, 1)][1]
    table = bounds.report(mlp, weights(1), X[:200], X[:200, :2], None, 0.05 / 6, **options)
    assert logged == pytest.approx({name: table[name].value for name in names}, rel=1e-5)


def test_test_points_alone():
    tracker = bounds.Tracker(mlp, **TEST)
    logged = [tracker.log(weights(step), step) for step in (0, 1)][1]
    table = bounds.report(mlp, weights(1), None, None, weights(0), 0.05 / 6, **TEST)
    assert logged == pytest.approx({name: table[name].value for name in logged})
    assert {"holdout_certificate", "test_margin_q50", "layer1_spectral"} < logged.keys()


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(3)(x))
        return linen.Dense(2)(linen.Dropout(0.5, deterministic=not train)(linen.relu(x)))


def donated(tree):
    """A step of training that deletes the arrays that it was given."""
    moved = jax.tree.map(lambda x: jnp.asarray(np.asarray(x) * 1.5 + 0.1), tree)
    for array in jax.tree.leaves(tree):
        array.delete()
    return moved


def test_linen_with_donated_weights():
    variables = Linen().init(jax.random.key(0), X[:2], train=False)
    start = jax.tree.map(np.array, variables)
    trackers = [bounds.Tracker(Linen(), *TRAIN, init, **TEST) for init in (None, variables)]
    trackers[0].log(variables, 0)
    variables = donated(variables)
    for look, tracker in zip((2, 1), trackers, strict=True):
        assert_as_reported(tracker.log(variables, 1), Linen(), variables, start, look)


def test_nnx_trains_in_place_and_keeps_its_mode_and_its_keys(compilations):
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.relu, nnx.Linear(3, 2, rngs=rngs))
    start, tracker = nnx.clone(model), bounds.Tracker(model, *TRAIN, **TEST)
    tracker.log(model, 0)
    start = jax.tree.map(lambda x: x.copy(), start)
    model(X)
    nnx.update(model, donated(nnx.state(model, nnx.Param)))
    count = int(layers[2].rngs.count[...])
    compilations.clear()
    logs = [tracker.log(given, 1) for given in (model, None, nnx.state(model))]
    assert not compilations
    assert (layers[2].deterministic, layers[2].rngs.count[...]) == (False, count)
    for look, logged in enumerate(logs, 2):
        assert_as_reported(logged, model, None, start, look)


def test_equinox_whose_first_model_is_donated():
    equinox = pytest.importorskip("equinox")
    model, start = (equinox.nn.MLP(4, 2, 3, 1, key=jax.random.key(0)) for _ in range(2))
    tracker = bounds.Tracker(model, *TRAIN, model, **TEST)
    params, static = equinox.partition(model, equinox.is_array)
    params = donated(params)
    model = equinox.combine(params, static)
    for look, given in enumerate([model, params], 1):
        assert_as_reported(tracker.log(given, look), model, None, start, look)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pytorch_is_imported_once_and_left_as_it_was(dtype, compilations, monkeypatch, tmp_path):
    torch = pytest.importorskip("torch")
    nn, data, dtype = torch.nn, torch.utils.data, getattr(torch, dtype)
    layers = nn.Linear(4, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Dropout().eval(), nn.Linear(3, 2)
    module = nn.Sequential(*layers).to(dtype)
    start, x, y = copy.deepcopy(module), *map(torch.tensor, TRAIN)
    own = torch.Generator()
    loader = data.DataLoader(data.TensorDataset(x, y), 50, shuffle=True, generator=own)

    def state():
        tensors = [torch.get_rng_state(), own.get_state(), *module.state_dict().values()]
        tensors += [p.grad for p in module.parameters() if p.grad is not None]
        return [z.tolist() for z in tensors], [layer.training for layer in module.modules()]

    before = state()
    tracker = bounds.Tracker(module, loader, **TEST)
    tracker.log(module, 0)
    assert state() == before
    nn.functional.cross_entropy(module(x.to(dtype)), y).backward()
    torch.optim.SGD(module.parameters(), 1).step()
    torch.save(module.state_dict(), path := tmp_path / "step.pt")
    before = state()
    compilations.clear()
    with monkeypatch.context() as patch:
        patch.delattr(torch.export, "export")
        logs = [tracker.log(given, 1) for given in (module, module.state_dict(), None, path)]
    assert not compilations
    assert state() == before
    assert_as_reported(logs[0], module, None, start, 2)
    assert len({logged["parameter_distance"] for logged in logs}) == 1


@pytest.mark.slow
def test_the_best_step_holds_on_coins_and_fails_without_the_charge():
    """The labels are coins, so every network's true error is one half."""

    def linear(w, x):
        return x @ w

    rng, runs, delta, failures = np.random.default_rng(0), 30, 0.1, np.zeros(2)
    for _ in range(runs):
        x, y = rng.normal(size=(64, 32)).astype(np.float32), rng.integers(2, size=64)
        names = ["holdout_certificate", "test_error"]
        tracker = bounds.Tracker(linear, x_test=x, y_test=y, measures=names, delta=delta)
        for step in range(30):
            tracker.log(rng.normal(size=(32, 2)).astype(np.float32), step)
        limit, errors = tracker.to_frame().min()[names] * [1, 64]
        failures += np.less([limit, stats.beta.isf(delta, errors + 1, 64 - errors)], 0.5)
    assert failures[0] <= stats.binom.isf(1e-3, runs, delta) < failures[1] / 2
