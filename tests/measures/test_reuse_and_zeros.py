"""Matrices that are used more than once, and norms whose input is 0."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uc_jax import bounds

GENERATOR = np.random.default_rng(0)
Y = np.arange(12) % 2
ONCE = ["stable_rank", "kernel_distance", "log_sum_spectral", "jiang_fro_over_spec"]
DERIVATIVES = ["fisher_rao", "gradient_noise", "hessian_top_eigenvalue", "hessian_trace"]


def normal(*shape):
    return np.float32(GENERATOR.normal(size=shape))


def values(apply_fn, params, x, names):
    table = bounds.report(apply_fn, params, x, Y, measures=names)
    return [table[name].value for name in names]


def each_once(matrices):
    spectral, frobenius = np.array([[np.linalg.norm(x, p) for x in matrices] for p in (2, "fro")])
    ranks = (frobenius / spectral) ** 2
    distance = np.linalg.norm(frobenius)
    return [ranks.mean(), distance, np.log(spectral.sum()), np.sqrt(ranks.sum() / len(Y))]


@pytest.mark.usefixtures("numpy_semantics")
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.SimpleCell])
@pytest.mark.parametrize("steps", [3, 5])
def test_a_recurrent_network_counts_each_matrix_once(cell, steps):
    class Recurrent(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(nn.RNN(cell(4))(x)[:, -1])

    x = normal(12, steps, 3)
    shapes = jax.eval_shape(Recurrent().init, jax.random.key(0), x)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape), shapes)
    matrices = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim == 2]
    found = values(Recurrent().apply, params, x, ONCE)
    np.testing.assert_allclose(found, each_once(matrices), rtol=1e-5)


def test_a_tied_matrix_is_one_term_of_a_sum_and_a_factor_for_each_use():
    def apply_fn(w, x):
        x = jnp.tanh(jnp.tanh(x @ w["tied"]) @ w["tied"].T / 2)
        return jnp.tanh(jnp.tanh(x @ w["stack"][0]) @ w["stack"][1]) @ w["last"]

    params = {"tied": normal(3, 5), "stack": normal(2, 3, 3), "last": normal(3, 2)}
    matrices = [params["tied"], *params["stack"], params["last"]]
    product = sum(np.log(np.linalg.norm(x, 2)) for x in [*matrices, params["tied"] / 2])
    found = values(apply_fn, params, normal(12, 3), [*ONCE, "log_product_spectral"])
    np.testing.assert_allclose(found, [*each_once(matrices), product], rtol=1e-5)


def test_a_norm_of_zeros_has_the_derivatives_of_a_smooth_one():
    def model(length):
        return lambda w, x: (x @ w[0] / length(x @ w[0])[:, None]) @ w[1]

    clipped = model(lambda h: jnp.maximum(jnp.linalg.norm(h, axis=1), 1e-12))
    smooth = model(lambda h: jnp.sum(h * h, axis=1) ** 0.5)
    params, x = [normal(3, 4), normal(4, 2)], normal(12, 3)
    x[5] = 0

    def masked(w, x):
        zero = ~x.any(axis=1)[:, None]
        return jnp.where(zero, 0, smooth(w, jnp.where(zero, 1, x)))

    expected = values(masked, params, x, DERIVATIVES)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(values(clipped, params, x, DERIVATIVES), expected, rtol=1e-4)


def test_an_infinite_derivative_gives_the_reason():
    x = normal(12, 3) * np.float32(Y[:, None])
    table = bounds.report(
        lambda w, x: jnp.cbrt(x @ w), normal(3, 2), x, Y, measures=DERIVATIVES[2:3]
    )
    assert table[DERIVATIVES[2]].note.startswith(
        "does not apply: the loss has no finite derivative"
    )
