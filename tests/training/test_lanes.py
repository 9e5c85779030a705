"""Runs in lanes against the same runs one at a time."""

import jax
import numpy as np
import optax
import pytest

from uc_jax import data, networks
from uc_jax.training import MarginStopping, ValidationStopping, lane_program, lanes, train
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Recipe

MODEL = networks.MLP(width=32)
SGD = Recipe(MODEL, optax.sgd(0.05), networks.sigmoid_loss, batch_size=1, max_epochs=12)
# A schedule keeps a count, which rules out the blocked form.
PLAIN = SGD._replace(optimizer=optax.sgd(optax.constant_schedule(0.05)))
MOMENTUM = SGD._replace(optimizer=optax.sgd(0.05, 0.9), batch_size=50, loss=networks.softmax_loss)
RULES = ValidationStopping(patience=2), MarginStopping(margin=0.05, tolerance=0.3)
ROWS = 1300


def trainee(recipe, seed, m, rule, scale=1):
    x, y = data.sample_spheres(jax.random.key(seed), m, 3, radii=(0.5, 1.5))
    start = jax.device_get(MODEL.init(jax.random.key(seed), x[0]))
    return lanes.Trainee(
        data.Dataset(scale * x, y), rule, Snapshot.initial(recipe.optimizer, start)
    )


def in_lanes(recipe, runs):
    return list(lanes.train_in_lanes(recipe, (lanes.entry_of(run, ROWS, 5) for run in runs), 2))


@pytest.mark.parametrize(("recipe", "oracle"), [(SGD, PLAIN), (MOMENTUM, MOMENTUM)])
def test_each_run_takes_the_plain_loops_steps_and_stops_where_it_does(recipe, oracle):
    runs = [trainee(recipe, m, m, rule) for m in (10, 160, 257, ROWS) for rule in RULES]
    runs += [trainee(recipe, 0, 100, MarginStopping()), trainee(recipe, 0, 100, RULES[0], 1e9)]
    options = {name: getattr(oracle, name) for name in ("loss", "batch_size", "max_epochs")}
    expected = [
        train(*oracle[:2], run.snapshot.kept, run.sample, run.rule, **options) for run in runs
    ]
    assert len(in_lanes(recipe, runs)) == len(runs)
    assert {result.status for result in expected} == {"ok", "epoch_limit", "diverged"}
    for run, result in zip(runs, expected, strict=True):
        found = run.snapshot.result(result.n_train)
        assert found[1:5] == result[1:5]
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4), found.params, result.params
        )
        if result.status != "diverged":
            np.testing.assert_allclose(found.history, result.history, atol=1e-4)


def test_a_run_is_the_same_in_any_lane_and_a_finished_ones_lane_is_taken():
    def runs():
        long = trainee(SGD, 0, ROWS, MarginStopping(margin=1e3))
        return [long, *(trainee(SGD, seed, 100, RULES[0]) for seed in range(4))]

    first, second = runs(), runs()
    assert [len(run.sample.y) for run in in_lanes(SGD, first)] == [100] * 4 + [ROWS]
    in_lanes(SGD, second[::-1])
    for one, other in zip(first, second, strict=True):
        jax.tree.map(np.testing.assert_array_equal, one.snapshot, other.snapshot)


@pytest.mark.slow
def test_a_history_longer_than_the_devices_log_is_whole():
    recipe, epochs = SGD._replace(max_epochs=300), 300
    assert epochs > lane_program.RECORDS
    run = trainee(recipe, 0, 10, MarginStopping(margin=1e3))
    expected = train(*recipe[:2], run.snapshot.kept, run.sample, run.rule, max_epochs=epochs)
    in_lanes(recipe, [run])
    np.testing.assert_allclose(run.snapshot.result(10).history, expected.history, atol=1e-4)
