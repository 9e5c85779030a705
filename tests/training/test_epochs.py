import jax
import numpy as np
import optax
import pytest

from uc_jax import InputError, data, networks, training
from uc_jax.benchmark.accuracy import numpy_sgd

MODEL = networks.MLP(width=32)


def inputs(m, model=MODEL, input_dim=3):
    sample = data.sample_spheres(jax.random.key(1), m, input_dim)
    return model.init(jax.random.key(0), sample.x[0]), sample


def epoch(model, optimizer, params, sample):
    return training.train_epoch(model, optimizer, params, optimizer.init(params), sample)[0]


def assert_same_update(found, expected, start):
    for ours, theirs, first in zip(*map(jax.tree.leaves, (found, expected, start)), strict=True):
        ours, theirs, first = (np.asarray(leaf, float) for leaf in (ours, theirs, first))
        assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs - first) + 2e-7


@pytest.mark.parametrize("input_dim", [3, 20])
@pytest.mark.parametrize("m", [1, 31, 32, 33, 255, 256, 257, 700])
def test_both_forms_take_the_steps_of_backpropagation(m, input_dim):
    params, sample = inputs(m, input_dim=input_dim)
    blocked, plain = optax.sgd(0.05), PLAIN_SGD
    assert training.uses_blocked_form(blocked, params)
    assert not training.uses_blocked_form(plain, params)
    expected = numpy_sgd(params, sample, 0.05)
    for optimizer in blocked, plain:
        assert_same_update(epoch(MODEL, optimizer, params, sample), expected, params)


# The same steps, but a schedule keeps a count, which rules out the blocked form.
PLAIN_SGD = optax.sgd(optax.constant_schedule(0.05))


@pytest.mark.parametrize(("width", "input_dim"), [(9, 3), (100, 20)])
def test_the_blocked_form_with_more_layers_and_classes(width, input_dim):
    model = networks.MLP(width=width, depth=4, outputs=3)
    params, sample = inputs(77, model, input_dim)
    sample = sample._replace(y=np.arange(77) % 3)
    expected = numpy_sgd(params, sample, 0.2)
    assert_same_update(epoch(model, optax.sgd(0.2), params, sample), expected, params)


def test_an_epoch_may_be_taken_inside_a_callers_jit():
    params, sample = inputs(33)
    found = jax.jit(lambda start: epoch(MODEL, optax.sgd(0.05), start, sample))(params)
    assert_same_update(found, numpy_sgd(params, sample, 0.05), params)


def test_momentum_ignores_padding():
    params, sample = inputs(300)
    expected = numpy_sgd(params, sample, 0.01, momentum=0.5)
    assert_same_update(epoch(MODEL, optax.sgd(0.01, 0.5), params, sample), expected, params)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(0.1),
        optax.sgd(0.1, 0.9),
        optax.sign_sgd(0.1),
        optax.set_to_zero(),
        optax.chain(optax.add_decayed_weights(1e-12), optax.sgd(0.1)),
        optax.chain(optax.clip(1e9), optax.sgd(0.1)),
        optax.chain(optax.clip_by_global_norm(1e9), optax.sgd(0.1)),
        optax.partition({"a": optax.sgd(0.1), "b": optax.sgd(0.2)}, {"w": "a", "v": "b"}),
        optax.masked(optax.sgd(0.1), {"w": True, "v": False}),
    ],
)
def test_anything_but_plain_sgd_takes_the_plain_loop(optimizer):
    params = {"w": np.ones((2, 2), np.float32), "v": np.ones((2, 2), np.float32)}
    assert not training.uses_blocked_form(optimizer, params)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: (x, 2 * y - 1), "class indices"),
        (lambda x, y: (x, y[:-1]), "shapes"),
        (lambda x, y: (x * np.nan, y), "NaN"),
        (lambda x, y: (x[:, :2], y), "parameters"),
    ],
)
def test_bad_data_is_refused(change, cause):
    params, sample = inputs(20)
    with pytest.raises(InputError, match=cause):
        epoch(MODEL, optax.sgd(0.2), params, data.Dataset(*change(*sample)))


@pytest.mark.parametrize(("batch_size", "points"), [(1, 70), (300, 2500)])
def test_batches_and_the_softmax_loss_against_a_python_loop(batch_size, points):
    model, optimizer = networks.MLP(width=8), optax.sgd(0.2)
    sample = data.sample_spheres(jax.random.key(0), points, 3)
    start = expected = model.init(jax.random.key(1), sample.x[0])

    @jax.jit
    def step(params, x, y):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

        return jax.tree.map(lambda w, g: w - 0.2 * g, params, jax.grad(loss)(params))

    for first in range(0, points, batch_size):
        expected = step(expected, *(part[first : first + batch_size] for part in sample))
    options = {"loss": networks.softmax_loss, "batch_size": batch_size}
    found, _ = training.train_epoch(
        model, optimizer, start, optimizer.init(start), sample, **options
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)
