"""Optimizers that need the loss itself, against a loop as optax's guides write it."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from uc_jax import InputError, bounds, data, networks, training
from uc_jax.runs.folder import Record, Store
from uc_jax.runs.grid import Run
from uc_jax.runs.laws import PointDraw, Spheres
from uc_jax.runs.resuming import RunInProgress
from uc_jax.runs.runner import Execution, run_grid
from uc_jax.training.optimizers import is_elementwise
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Method
from uc_jax.training.trainer import Trainee, train_runs

KEY, MODEL, RULE = jax.random.key(0), networks.MLP(width=8), training.EpochStopping()
SAMPLE = data.sample_spheres(KEY, 70, 3, radii=(0.5, 1.5))
LOSS = optax.softmax_cross_entropy_with_integer_labels
BACKTRACKING = optax.chain(optax.sgd(4.0), optax.scale_by_backtracking_linesearch(10))
PLATEAU = optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau(patience=1))
ACCUMULATING = optax.MultiSteps(optax.polyak_sgd(), 2)
SAM = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=True)
EXTRAS = {
    "value": lambda value, grad, loss: {"value": value},
    "search": lambda value, grad, loss: {"value": value, "grad": grad, "value_fn": loss},
    "hessian": lambda value, grad, loss: {"obj_fn": loss},
    "gradient": lambda value, grad, loss: {"grad_fn": lambda w, _: jax.grad(loss)(w)},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def by_optax(model, optimizer, needs, params, sample, batch, epochs):
    @jax.jit
    def step(params, state, x, y):
        def loss(params):
            return LOSS(model.apply(params, x), y).mean()

        value, grad = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(grad, state, params, **EXTRAS[needs](value, grad, loss))
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        for first in [*range(0, len(sample.y), batch)] * epochs:
            params, state = step(params, state, *(x[first : first + batch] for x in sample))
    return params


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), found, expected)


@pytest.mark.parametrize(
    ("model", "optimizer", "needs", "batch"),
    [
        (MODEL, optax.polyak_sgd(0.1), "value", 1),
        slow(MODEL, optax.lbfgs(), "search", None),
        slow(MODEL, BACKTRACKING, "search", 32),
        slow(nn.Dense(2, precision="highest"), BACKTRACKING, "search", 32),
        slow(MODEL, PLATEAU, "value", 32),
        slow(MODEL, ACCUMULATING, "value", 35),
        slow(MODEL, optax.contrib.sophia(0.01), "hessian", 35),
        slow(MODEL, SAM, "gradient", 35),
    ],
)
def test_the_steps_are_those_of_a_plain_loop(model, optimizer, needs, batch):
    start = model.init(KEY, SAMPLE.x)
    options = {"loss": LOSS, "batch_size": batch, "max_epochs": 3}
    found = training.train(model, optimizer, start, SAMPLE, RULE, **options)
    assert found.status == "ok"
    assert_close(found.params, by_optax(model, optimizer, needs, start, SAMPLE, batch or 70, 3))


@pytest.mark.slow
def test_a_line_search_in_lanes_counts_no_padded_row():
    start, optimizer = jax.device_get(MODEL.init(KEY, SAMPLE.x)), optax.lbfgs()
    runs = [Trainee(x, RULE, Snapshot.initial(optimizer, start)) for x in SAMPLE.split(40)]
    list(train_runs(Method(MODEL, optimizer, LOSS, 40, 3), runs, lanes=2, input_dim=3))
    for run in runs:
        expected = by_optax(MODEL, optimizer, "search", start, run.sample, 40, 3)
        assert_close(run.snapshot.kept, expected)


@pytest.mark.slow
def test_lookahead_carries_its_slow_weights_from_epoch_to_epoch():
    optimizer, start = optax.lookahead(optax.sgd(0.5), 2, 0.5), MODEL.init(KEY, SAMPLE.x)
    gradient = jax.jit(
        jax.grad(lambda params: LOSS(MODEL.apply(params, SAMPLE.x), SAMPLE.y).mean())
    )
    both, options = optax.LookaheadParams.init_synced(start), {"loss": LOSS, "batch_size": 70}
    now = start, (state := optimizer.init(both))
    for _ in range(4):
        with jax.numpy_dtype_promotion("standard"):
            updates, state = optimizer.update(gradient(both.fast), state, both)
        both = optax.apply_updates(both, updates)
        now = training.train_epoch(MODEL, optimizer, *now, SAMPLE, **options)
    found = training.train(MODEL, optimizer, start, SAMPLE, RULE, max_epochs=4, **options)
    assert_close((found.params, now[0]), (both.slow, both.slow))


@pytest.mark.parametrize("strategy", ["single", "lanes"])
@pytest.mark.slow
def test_a_noisy_optimizer_and_a_rule_on_the_initial_weights_resume_from_a_file(
    tmp_path, monkeypatch, strategy
):
    def rule(now):
        moved = optax.tree.norm(optax.tree.sub(now.params, now.initial_params))
        return training.Decision(now.epoch == 4, score=moved)

    def finish(folder):
        store, execution = Store(tmp_path / folder, "test", {}, {}), Execution(**eager)
        store.claim()
        list(run_grid({"run": run}, ["run"], store=store, execution=execution))
        return store.load("run")[1].arrays

    def write_and_fail(self, snapshot, write=RunInProgress._write_checkpoint):
        write(self, snapshot)
        raise OSError("interrupted")

    points, start = PointDraw(Spheres(3, (0.5, 1.5)), 70, (0,)), MODEL.init(KEY, SAMPLE.x)
    eager = {"strategy": strategy, "lanes": 2, "checkpoint_seconds": 0}
    run = Run(
        name="run",
        cost=1,
        sample=points,
        test=points,
        method=Method(MODEL, optax.noisy_sgd(0.1, key=0), LOSS, 70, 9),
        initialise=lambda: start,
        rule=rule,
        measure=lambda arrays, result: Record({}, {}),
    )
    with monkeypatch.context() as patch:
        patch.setattr(RunInProgress, "_write_checkpoint", write_and_fail)
        with pytest.raises(OSError, match="interrupted"):
            finish("interrupted")
    assert (tmp_path / "interrupted/runs/unfinished/test/run.npz").exists()
    np.testing.assert_equal(finish("interrupted"), finish("whole"))


def test_only_elementwise_optimizers_may_have_their_weights_padded():
    scheduled = optax.sgd(optax.cosine_decay_schedule(0.1, 9), 0.9)
    assert all(map(is_elementwise, [optax.sgd(0.1), optax.adamw(0.1), scheduled, PLATEAU]))
    noisy = optax.noisy_sgd(0.1, key=0)
    assert not any(map(is_elementwise, [optax.adafactor(0.1), noisy, ACCUMULATING, BACKTRACKING]))


def test_an_optimizer_that_needs_something_else_is_refused():
    needy = optax.GradientTransformationExtraArgs(
        optax.identity().init, lambda *_, temperature, **others: None
    )
    with pytest.raises(InputError, match=r"optimizer's update fails.*temperature"):
        training.train(MODEL, needy, MODEL.init(KEY, SAMPLE.x), SAMPLE, RULE)


@pytest.mark.parametrize("input_dim", [3, 20])
def test_a_linear_model_on_the_squared_loss_takes_the_steps_of_least_mean_squares(input_dim):
    model, optimizer = networks.MLP(depth=1), optax.sgd(0.1)
    sample = data.sample_spheres(KEY, 70, input_dim)
    start = model.init(KEY, sample.x)
    weights = np.vstack(jax.tree.leaves(start)).astype(float)
    for x, y in zip(np.c_[np.ones(70), sample.x], sample.y, strict=True):
        weights -= 0.1 * np.outer(x, x @ weights - np.eye(2)[y])
    state, loss = optimizer.init(start), networks.squared_loss
    found, _ = training.train_epoch(model, optimizer, start, state, sample, loss=loss)
    assert_close(np.vstack(jax.tree.leaves(found)), weights)


@pytest.mark.slow
@pytest.mark.parametrize("model", [networks.MLP(depth=1), nn.Dense(1, precision="highest")])
def test_lbfgs_on_a_linear_model_reaches_least_squares_and_is_reported(model):
    x, y = SAMPLE.x, np.int32(SAMPLE.x[:, 0] > 0)
    options = {"loss": networks.squared_loss, "max_epochs": 30}
    found = training.train(
        model, optax.lbfgs(), model.init(KEY, x), data.Dataset(x, y), RULE, **options
    )
    weights, inputs = np.vstack(jax.tree.leaves(found.params)), np.c_[np.ones(70), x]
    targets = np.eye(2)[y] if weights.shape[1] == 2 else 2.0 * y[:, None] - 1
    np.testing.assert_allclose(weights, np.linalg.lstsq(inputs, targets)[0], atol=2e-3)
    report = bounds.report(model.apply, found.params, x, y)
    assert report["train_error"].value == pytest.approx(found.history.error[-1])
