"""The trainer, alone and in lanes, against loops in NumPy and in plain optax."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from uc_jax import data, networks
from uc_jax.benchmark.accuracy import numpy_sgd
from uc_jax.benchmark.bounds import numpy_forward
from uc_jax.training import LossStopping, MarginStopping, ValidationStopping, program, train
from uc_jax.training.batches import TILE, order_and_key, padded_rows
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Method
from uc_jax.training.trainer import Trainee, train_runs

MODEL, KEY = networks.MLP(width=32), jax.random.key(0)
SGD = Method(MODEL, optax.sgd(0.05), networks.sigmoid_loss, batch_size=1, max_epochs=12)
MOMENTUM = SGD._replace(optimizer=optax.sgd(0.05, 0.9), batch_size=50, loss=networks.softmax_loss)
RULES = ValidationStopping(patience=2), MarginStopping(margin=0.05, tolerance=0.3)
NEVER, ROWS = MarginStopping(margin=1e3), 700


def trainee(method, seed, m, rule, scale=1, kind=Trainee):
    x, y = data.sample_spheres(jax.random.key(seed), m, 3, radii=(0.5, 1.5))
    start = jax.device_get(method.model.init(jax.random.key(seed), x[:2]))
    snapshot = Snapshot.initial(method.optimizer, start)
    return kind(data.Dataset(scale * x, y), rule, snapshot, jax.random.key(seed))


def in_lanes(method, runs, **options):
    return list(train_runs(method, runs, lanes=2, rows=ROWS, input_dim=5, **options))


def assert_close(found, expected, tolerance=2e-4):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), found, expected)


def by_numpy(run):
    """The kept weights, status, best epoch and history of SGD, by the rules' definitions."""
    rule, params, history = run.rule, run.snapshot.kept, []
    validates = isinstance(rule, ValidationStopping)
    m = len(run.sample.y)
    training, held_out = run.sample.split(m - round(rule.fraction * m) if validates else m)
    x, y = held_out if validates else training
    for epoch in range(1, SGD.max_epochs + 1):
        params = numpy_sgd(params, training, 0.05)
        signed = numpy_forward(params, x) * np.where(np.eye(2)[y], 1, -1)
        margins, loss = signed.sum(axis=1), np.logaddexp(0, -signed).mean()
        error = np.mean(margins <= 0)
        if isinstance(rule, MarginStopping):
            stops = (score := np.mean(margins < rule.margin)) <= rule.tolerance
        else:
            score = error if validates else loss
            stops = not validates and loss <= rule.loss
        if not validates or all(score < earlier for earlier, *_ in history):
            kept, best = params, epoch
        history.append((score, error, loss))
        if stops or (validates and epoch - best >= rule.patience):
            return kept, "ok", best, history
    return kept, "epoch_limit", best, history


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.slow
def test_runs_of_any_size_and_rule_take_numpys_steps_and_stop_where_it_does(lanes):
    rules = *RULES, LossStopping(loss=0.3)
    runs = [trainee(SGD, m, m, rule) for m in (10, 160, 257, ROWS) for rule in rules]
    expected = [by_numpy(run) for run in runs]
    assert {status for _, status, *_ in expected} == {"ok", "epoch_limit"}
    ended = in_lanes(SGD, runs) if lanes > 1 else list(train_runs(SGD, runs, rows=ROWS))
    assert len(ended) == len(runs)
    for run, (kept, status, best, history) in zip(runs, expected, strict=True):
        assert (run.snapshot.status, run.snapshot.kept_epoch) == (status, best)
        assert_close(run.snapshot.kept, kept)
        np.testing.assert_allclose(run.snapshot.records, history, atol=1e-4)


def assert_as_alone(method, runs, **options):
    """Trains the runs in lanes, and returns their statuses."""
    names = "loss", "batch_size", "max_epochs", "shuffle"
    same = {name: getattr(method, name) for name in names}
    expected = [
        train(*method[:2], run.snapshot.kept, run.sample, run.rule, key=run.key, **same)
        for run in runs
    ]
    assert len(list(train_runs(method, runs, lanes=2, **options))) == len(runs)
    for run, result in zip(runs, expected, strict=True):
        found = run.snapshot.result(result.n_train)
        assert found[1:5] == result[1:5]
        assert_close(found.params, result.params)
        if result.status != "diverged":
            np.testing.assert_allclose(found.history, result.history, atol=1e-4)
    return {result.status for result in expected}


def test_batches_with_momentum_in_lanes_are_those_of_a_run_alone():
    runs = [trainee(MOMENTUM, m, m, rule) for m in (160, 257, ROWS) for rule in RULES]
    runs += [trainee(MOMENTUM, 0, 100, NEVER), trainee(MOMENTUM, 0, 100, RULES[0], 1e9)]
    statuses = assert_as_alone(MOMENTUM, runs, rows=ROWS, input_dim=5)
    assert statuses == {"ok", "epoch_limit", "diverged"}


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(not train)(nn.Conv(4, (2,), use_bias=False)(x[..., None]))
        return nn.Dense(2)(nn.Dropout(0.3, deterministic=not train)(x.reshape(len(x), -1) ** 2))


@pytest.mark.slow
def test_any_module_trains_in_lanes_as_alone_with_shuffling_and_a_short_last_batch():
    method = Method(Normalised(), optax.sgd(0.02), networks.softmax_loss, 16, 3, shuffle=True)
    runs = [trainee(method, m, m, NEVER) for m in (21, 165, 21)]
    with jax.default_matmul_precision("highest"):
        assert assert_as_alone(method, runs, rows=165) == {"epoch_limit"}


def test_a_shuffle_takes_each_point_once_and_does_not_depend_on_the_padding():
    def order(epoch, rows):
        return np.asarray(order_and_key(KEY, epoch, 70, rows, True)[0])[:70].tolist()

    assert sorted(order(0, 256)) == list(range(70)) != order(0, 256)
    assert order(0, 70) == order(0, 256) != order(1, 256)


def test_a_run_is_the_same_in_any_lane_and_a_finished_ones_lane_is_taken():
    def runs():
        return [trainee(SGD, 0, ROWS, NEVER), *(trainee(SGD, x, 100, RULES[0]) for x in range(3))]

    first, second = runs(), runs()
    assert [len(run.sample.y) for run in in_lanes(SGD, first)] == [100] * 3 + [ROWS]
    in_lanes(SGD, second[::-1])
    for one, other in zip(first, second, strict=True):
        jax.tree.map(np.testing.assert_array_equal, one.snapshot, other.snapshot)


@dataclasses.dataclass
class Looking(Trainee):
    seen: list = dataclasses.field(default_factory=list)

    def next_look(self, epoch):
        return 2 * epoch or 1

    def see(self, snapshot):
        super().see(snapshot)
        self.seen.append(snapshot._replace(records=list(snapshot.records)))


@pytest.mark.parametrize("rule", [ValidationStopping(patience=9), NEVER])
def test_a_run_is_seen_when_it_asks_and_goes_on_from_there_to_the_same_bits(rule):
    run = trainee(SGD, 0, 160, rule, kind=Looking)
    in_lanes(SGD, [trainee(SGD, 1, ROWS, NEVER), run])
    assert [snapshot.epoch for snapshot in run.seen[:-1]] == [1, 2, 4, 8]
    (resumed,) = in_lanes(SGD, [Trainee(run.sample, rule, run.seen[2])])
    jax.tree.map(np.testing.assert_array_equal, resumed.snapshot, run.snapshot)


def test_runs_that_end_at_about_one_time_share_a_wait_for_the_device():
    efforts = []
    in_lanes(SGD, [trainee(SGD, 0, m, NEVER) for m in (128, 128)], on_effort=efforts.append)
    assert efforts == [(12, 12)]
    runs = [trainee(SGD, 0, 128, rule) for rule in (NEVER, LossStopping(loss=10))]
    in_lanes(SGD._replace(max_epochs=5), runs, on_effort=efforts.append)
    assert efforts[1:] == [(5, 5)]


@pytest.mark.slow
def test_a_history_longer_than_the_devices_log_is_whole():
    method = SGD._replace(max_epochs=program.RECORDS + 44)
    runs = [trainee(method, 0, 10, NEVER)]
    assert assert_as_alone(method, runs, rows=ROWS, input_dim=5) == {"epoch_limit"}
    assert np.diff(runs[0].snapshot.result(10).history.loss).all()


def test_sizes_share_a_shape_and_a_large_sample_gets_little_padding():
    assert {padded_rows(m, d) for m in (1, 300, 2**14) for d in (2, 100, 128)} == {2**14}
    for points in 1, 257, 20_000, 60_000, 2**20 + 1:
        for entries in 3, 784, 10**6:
            rows = padded_rows(points, entries)
            assert rows % TILE == 0
            assert points <= rows <= max(1.125 * points + TILE, 2**22 / entries)
