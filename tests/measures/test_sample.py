"""The pass over the data is the model in float64, and its program is shared."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uc_jax import InputError
from uc_jax._jax import float64, jit
from uc_jax.graph.structure import mlp_graph
from uc_jax.measures import Context, sample
from uc_jax.networks.mlp import from_layers

GENERATOR = np.random.default_rng(0)


def normal(*shape):
    return np.float32(GENERATOR.normal(size=shape))


def two_layers():
    return [(normal(3, 5), normal(5)), (normal(5, 4), normal(4))]


def by_hand(params, start, x, y):
    x, ((first, bias), (last, shift)) = np.float64(x), params
    logits = np.maximum(x @ first + bias, 0) @ last + shift
    margins = [
        row[label] - np.delete(row, label).max() for row, label in zip(logits, y, strict=True)
    ]
    hidden = np.maximum(x @ start[0][0] + start[0][1], 0)
    return margins, (x**2).sum(1), (hidden**2).sum(1)


def measured(params, start, x, y, batch):
    batches = np.split(x, range(batch, len(x), batch))
    graph, initial = (mlp_graph(from_layers(each)) for each in (params, start))
    found = sample.measure_sample(graph, batches, y, initial.maps[0])
    return found.margins, found.squares, found.reference_squares


def test_all_sizes_and_weights_share_one_program_in_float64(compilations):
    for index, (n, batch) in enumerate([(1, 1), (256, 256), (700, 100), (5000, 3000)]):
        case = two_layers(), two_layers(), normal(n, 3), GENERATOR.integers(4, size=n)
        np.testing.assert_allclose(measured(*case, batch), by_hand(*case), rtol=0, atol=1e-12)
        # The third has a batch for each device, which takes a second program.
        assert index in (0, 2) or not compilations
        compilations.clear()


def test_a_point_without_a_finite_margin_is_named():
    x = normal(300, 3)
    x[270, 1] = np.nan
    with pytest.raises(InputError, match="at point 270 of x"):
        measured(two_layers(), two_layers(), x, np.zeros(300, int), 100)


def compiled_logits(graph, x):
    with float64():
        return np.asarray(jit()(lambda x: graph.logits(graph.prepared(x)))(x))


class Everything(nn.Module):
    """Each kind of layer and step that is computed in float64 from the weights as they are."""

    @nn.compact
    def __call__(self, x):
        x = jnp.pad(x[:, ::-1], [(0, 0), (1, 0), (0, 1), (0, 0)])
        x = nn.max_pool(nn.Conv(4, (3, 2), (2, 1))(x), (2, 3), (1, 2), "SAME")
        x = nn.ConvTranspose(4, (3, 2), (2, 1))(nn.gelu(x, approximate=False))
        x = x.reshape(len(x), -1, 4)
        x += nn.Conv(4, (2,), kernel_dilation=2, feature_group_count=2)(nn.softplus(x))
        x = jnp.concatenate([nn.softmax(x, axis=1), nn.Dense(2)(x) ** 2], axis=2)
        return nn.Dense(3)(x.sum(1) * nn.sigmoid(x.max(1)))


@pytest.mark.usefixtures("numpy_semantics")
def test_every_kind_of_step_is_the_models_own_in_float64():
    model, x = Everything(), normal(6, 5, 4, 2)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    params = jax.tree.map(lambda like: normal(*like.shape) / 2, shapes)
    with float64():
        exact = np.asarray(jit()(model.apply)(*jax.tree.map(np.float64, (params, x))))
    graph = Context(model.apply, params, x, np.arange(6) % 3).graph
    for found in compiled_logits(graph, x), graph.logits(graph.prepared(x)):
        np.testing.assert_allclose(found, exact, rtol=0, atol=1e-12 * abs(exact).max())
    np.testing.assert_allclose(
        sample.input_squares(graph, [x]), (np.float64(x) ** 2).sum((1, 2, 3))
    )


@pytest.mark.usefixtures("numpy_semantics")
def test_tokens_normalisers_and_opaque_steps_are_traced_too():
    def apply_fn(params, tokens):
        x = jax.nn.standardize(params[0][tokens], epsilon=0.01)
        return jnp.sort(x @ x.swapaxes(1, 2)).reshape(len(x), -1) @ params[1]

    tokens = GENERATOR.integers(7, size=(6, 3), dtype=np.int32)
    context = Context(apply_fn, [normal(7, 4), normal(9, 2)], tokens, np.arange(6) % 2)
    found = compiled_logits(context.graph, tokens)
    np.testing.assert_allclose(found, context.logits, atol=1e-5 * abs(found).max())
