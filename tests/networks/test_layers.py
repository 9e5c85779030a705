import jax
import numpy as np
import pytest
from flax import nnx

from uc_jax import InputError, bounds, networks


def ones(*shape):
    return np.ones(shape, np.float32)


def test_dense_10_comes_after_dense_2_under_jit():
    tree = {f"Dense_{i}": {"kernel": i * ones(2, 2), "bias": ones(2)} for i in range(12)}
    kernels = jax.jit(networks.ordered_kernels)({"params": tree})
    assert [kernel[0, 0] for kernel in kernels] == list(range(12))


@pytest.mark.parametrize(
    "tree",
    [
        [ones(3, 8), ones(8, 2)],
        [(ones(3, 8), ones(8)), (ones(8, 2), ones(2))],
        {"w1": ones(3, 8), "b1": ones(1, 8), "w2": ones(8, 2), "b2": ones(1, 2)},
        {"fc1": {"weight": ones(8, 3)}, "fc2": {"weight": ones(2, 8), "bias": ones(2)}},
        {"out": {"kernel": ones(8, 2)}, "pre": {"kernel": ones(3, 8), "bias": ones(8)}},
    ],
)
def test_common_layouts(tree):
    assert [kernel.shape for kernel in networks.ordered_kernels(tree)] == [(3, 8), (8, 2)]


def test_an_nnx_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 2, rngs=rngs))
    kernels = networks.ordered_kernels(nnx.state(model, nnx.Param))
    assert [kernel.shape for kernel in kernels] == [(3, 8), (8, 2)]


@pytest.mark.parametrize(
    ("tree", "cause"),
    [
        ({"alpha": ones(4, 4), "omega": ones(4, 4)}, "do not tell the order"),
        ([ones(8, 3), ones(2, 8)], "does not feed"),
        ({"Conv_0": {"kernel": ones(3, 3, 1, 4)}}, "Conv_0/kernel"),
        ({"Dense_0": {"kernel": ones(3, 4)}, "LayerNorm_0": {"scale": ones(4)}}, "LayerNorm_0"),
        ({}, "no kernel"),
    ],
)
def test_what_cannot_be_ordered_is_refused(tree, cause):
    with pytest.raises(InputError, match=cause):
        networks.ordered_kernels(tree)


@pytest.mark.parametrize("widths", [(2, 128, 2), (10, 256, 10)])
def test_matrices_named_weight_are_out_in_though_both_ways_fit(widths):
    generator = np.random.default_rng(0)
    kernels = [np.float32(generator.normal(size=widths[i : i + 2])) for i in (0, 1)]
    tree = {f"fc{i}": {"weight": kernel.T} for i, kernel in enumerate(kernels)}
    jax.tree.map(np.testing.assert_array_equal, networks.ordered_kernels(tree), kernels)
    terms = [
        jax.jit(
            lambda x: bounds.pac_bayes_term(
                x, jax.tree.map(jax.numpy.zeros_like, x), margin=1, n=100
            )
        )(x)
        for x in (tree, kernels)
    ]
    # A GPU adds in another order for a transposed matrix.
    np.testing.assert_allclose(*terms, rtol=0 if jax.default_backend() == "cpu" else 1e-5)


@pytest.mark.parametrize(
    "tree",
    [
        {"A": ones(3, 8), "B": ones(8, 1)},
        {"W": ones(3, 8), "B": ones(8, 1)},
        {"layer_a": {"kernel": ones(3, 8)}, "layer_b": {"kernel": ones(8, 1), "bias": ones(1)}},
    ],
)
def test_a_last_kernel_of_one_column_is_no_bias(tree):
    assert [kernel.shape for kernel in networks.ordered_kernels(tree)] == [(3, 8), (8, 1)]
