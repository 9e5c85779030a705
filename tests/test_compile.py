"""The package's jit keeps clear of the CPU compiler's fused sums, and still composes."""

import re
from concurrent import futures
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uc_jax
from uc_jax import networks
from uc_jax._jax import jit, separate_sums


def squared_lengths(rows):
    return jax.vmap(lambda row: jnp.sum((jnp.eye(3) @ row) ** 2))(rows)


def less_projection(rows):
    normal = 1 + jnp.arange(9.0)
    return jax.vmap(lambda row: row - normal * jnp.sum(normal * row))(rows)


@pytest.mark.parametrize(
    ("function", "shape"), [(squared_lengths, (32_769, 3)), (less_projection, (7000, 9))]
)
@pytest.mark.whole
def test_fused_sums_equal_their_operations_run_one_by_one(function, shape):
    rows = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    with futures.ThreadPoolExecutor(1) as other_thread:
        found = other_thread.submit(jit()(function), rows).result()
    np.testing.assert_allclose(found, function(rows), rtol=1e-4, atol=1e-3)
    for safe in jit()(function), separate_sums()(function):
        np.testing.assert_allclose(jax.jit(safe)(rows), found, rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="its fusions are right")
def test_no_sum_in_a_users_gradient_is_fused_with_other_work():
    rows, labels = jnp.ones((7000, 9)), jnp.zeros(7000, int)

    def fused(loss):
        gradients = jax.jit(jax.vmap(jax.grad(loss))).lower(rows, labels).compile().as_text()
        names = re.findall(r"kind=kCustom, calls=(\S+),", gradients)
        bodies = [x for x in gradients.split("\n\n") if x.strip().partition(" ")[0] in names]
        return [x for x in bodies if " reduce(" in x and re.search("multiply|subtract|divide", x)]

    assert not fused(networks.softmax_loss)
    assert fused(networks.softmax_loss.__wrapped__)


def test_it_works_under_other_transformations():
    cube = jit()(lambda x: x**3)
    assert jax.jit(cube)(2.0) == 8
    assert jax.grad(cube)(2.0) == 12
    assert jax.vmap(cube)(jnp.array([2.0])).tolist() == [8]
    assert jax.jit(lambda: cube(2.0))() == 8
    assert jax.lax.fori_loop(0, 2, lambda _, x: cube(x), 2.0) == 512


def test_only_the_benchmark_uses_jax_jit_itself():
    package = Path(uc_jax.__file__).parent
    users = {
        source.relative_to(package).as_posix()
        for source in package.rglob("*.py")
        if re.search(
            r"^(?!.*>>>).*(@jax\.jit|jax\.jit(\(|, static))", source.read_text(), re.MULTILINE
        )
    }
    # `roots` only traces a call, to put it into another program.
    assert users == {"_jax.py", "benchmark/launches.py", "benchmark/training.py", "graph/roots.py"}
