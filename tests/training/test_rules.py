"""Users' stopping rules, against the weights that each epoch visited."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from uc_jax import InputError, data, networks, training
from uc_jax.benchmark.bounds import numpy_forward
from uc_jax.training import Decision, EpochStopping
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.steps import Method
from uc_jax.training.traced_rule import trace_rule
from uc_jax.training.trainer import Trainee, train_runs

MODEL, SGD = networks.MLP(width=32), optax.sgd(0.05)
SAMPLE = data.sample_spheres(jax.random.key(1), 300, 3, radii=(0.5, 1.5))
START = jax.device_get(MODEL.init(jax.random.key(0), SAMPLE.x[0]))


def train(rule, sample=SAMPLE, optimizer=SGD, **options):
    """The result, and the weights after each epoch."""
    visited = {}
    options = {"max_epochs": 8, "on_epoch": visited.__setitem__} | options
    return training.train(MODEL, optimizer, START, sample, rule, **options), visited


def assert_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def flat(params):
    return np.concatenate([np.ravel(leaf).astype(float) for leaf in jax.tree.leaves(params)])


def far(limit):
    def rule(progress):
        distance = optax.tree.norm(optax.tree.sub(progress.params, progress.initial_params))
        return Decision(distance >= limit, score=distance)

    return rule


@dataclasses.dataclass
class LargestMedian:
    held: int = 45

    def held_out(self, m):
        return self.held

    def __call__(self, progress):
        score = -jnp.median(progress.margins)
        return Decision(progress.epoch == 6, (score < progress.kept_score) & (score > -3.5), score)


def test_a_rule_stops_on_the_distance_from_the_initial_weights():
    _, visited = train(EpochStopping())
    distances = [np.linalg.norm(flat(params) - flat(START)) for params in visited.values()]
    result, _ = train(far(np.mean(distances[3:5])))
    assert (result.status, result.epochs, result.best_epoch) == ("ok", 5, 5)
    np.testing.assert_allclose(result.history.score, distances[:5], rtol=1e-5)
    assert_equal(result.params, visited[5])


def test_a_rule_sees_the_margins_of_its_held_out_points_and_chooses_the_weights():
    result, visited = train(LargestMedian())
    x, y = SAMPLE.split(255)[1]
    margins = [np.diff(numpy_forward(params, x))[:, 0] * (2 * y - 1) for params in visited.values()]
    medians = np.median(margins, axis=1)
    np.testing.assert_allclose(-result.history.score, medians, atol=1e-5)
    assert (result.n_train, result.epochs) == (255, 6)
    assert 1 < result.best_epoch == np.where(medians < 3.5, medians, 0).argmax() + 1 < 6
    assert_equal(result.params, visited[result.best_epoch])


def test_the_first_epoch_is_kept_if_no_other_is_and_the_error_is_a_share():
    result, visited = train(lambda now: Decision(False, False, now.error), max_epochs=2)
    assert (result.status, result.best_epoch) == ("epoch_limit", 1)
    np.testing.assert_allclose(result.history.score, result.history.error)
    assert_equal(result.params, visited[1])


@pytest.mark.parametrize(
    ("epochs", "ending"), [(None, ("ok", 8)), (3, ("ok", 3)), (9, ("epoch_limit", 8))]
)
def test_a_fixed_number_of_epochs(epochs, ending):
    result, _ = train(EpochStopping(epochs=epochs))
    assert (result.status, result.best_epoch) == ending


def test_a_changed_closure_is_read_again_even_inside_the_users_own_jit():
    last, table = 2, np.zeros(2, np.int32)
    rule = jax.tree_util.Partial(lambda progress: late(progress.epoch))
    late = jax.jit(lambda epoch: epoch >= last + jnp.asarray(table).max())
    assert train(rule)[0].epochs == 2
    last = 3
    assert train(rule)[0].epochs == 3
    table[1] = 2
    assert train(rule)[0].epochs == 5


def test_rules_and_sizes_share_a_program_unless_they_compute_something_else():
    def programs(*rules):
        return {trace_rule(rule, START, m, 9, 512).program for rule in rules for m in (100, 300)}

    built_in = training.ValidationStopping(), training.MarginStopping(), training.LossStopping()
    assert len(programs(*built_in, EpochStopping())) == len(programs(far(1.0), far(2.0))) == 1
    assert len(programs(far(1.0), EpochStopping(), lambda now: now.margins.min() > 0)) == 4


@pytest.mark.slow
def test_in_lanes_a_rule_sees_no_padding_and_a_run_resumes_to_the_same_bits():
    def rule(progress):
        moved = optax.tree.sub(progress.params, progress.initial_params)
        score = jnp.abs(moved["params"]["Dense_0"]["kernel"]).mean()
        return Decision(progress.epoch == 5, progress.epoch < 4, score)

    def in_lanes(max_epochs, snapshots):
        method = Method(MODEL, SGD, max_epochs=max_epochs)
        runs = [
            Trainee(x, rule, now, initial=START) for x, now in zip(samples, snapshots, strict=True)
        ]
        list(train_runs(method, runs, lanes=2, rows=300, input_dim=5))
        return [run.snapshot for run in runs]

    samples = SAMPLE.split(100)
    whole, begun = (in_lanes(n, [Snapshot.initial(SGD, START) for _ in samples]) for n in (8, 2))
    assert_equal(in_lanes(8, [now._replace(status=None) for now in begun]), whole)
    for sample, found in zip(samples, whole, strict=True):
        alone, _ = train(rule, sample)
        assert (found.epoch, found.kept_epoch) == (5, 3)
        np.testing.assert_allclose(found.result(0).history, alone.history, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"optimizer": optax.polyak_sgd(), "batch_size": 100, "loss": networks.squared_loss}],
)
def test_no_epochs_weights_depend_on_the_held_out_points(options):
    held = np.arange(300) >= 255
    x = np.where(held[:, None], -2 * SAMPLE.x, SAMPLE.x)
    samples = SAMPLE, data.Dataset(x, np.where(held, 1 - SAMPLE.y, SAMPLE.y))
    (one, visited), (other, again) = (train(LargestMedian(), x, **options) for x in samples)
    assert one.best_epoch != other.best_epoch
    assert_equal(visited, again)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("margin", "is a function of a training.Progress"),
        (training.MarginStopping, "or an instance"),
        (lambda: True, "fails on a training.Progress: TypeError"),
        (lambda now: now.weights, "no attribute 'weights'"),
        (lambda now: now.epoch > 1 and now.loss < 1, "in place of and"),
        (lambda now: np.linalg.norm(now.margins) > 1, "jax.numpy"),
        (lambda now: None, "stop is a NoneType"),
        (lambda now: now.loss, "stop is a float32"),
        (lambda now: now.margins > 0, r"shape \(300,\)"),
        (lambda now: Decision(True, keep=now.params), "keep is a dict"),
        (lambda now: Decision(True, out_of=0), "out_of must be"),
        (lambda now: jax.experimental.io_callback(bool, np.True_, now.loss), "no side effect"),
        (LargestMedian(300), r"held_out\(300\) must be a whole number from 0 to 299"),
    ],
)
def test_a_malformed_rule_is_refused_in_one_line(rule, cause):
    with pytest.raises(InputError, match=cause) as caught:
        train(rule)
    assert "\n" not in str(caught.value)
