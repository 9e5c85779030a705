"""The package's jit keeps clear of the CPU compiler's fused sums, and still composes."""

import functools
import gc
import re
import threading
from concurrent import futures
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

import uc_jax
from uc_jax import _jax, networks
from uc_jax._jax import compile_ahead, jit, jit_by_jaxpr, separate_sums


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
    np.testing.assert_allclose(jit(brief=True)(function)(rows), found, rtol=1e-4, atol=1e-3)
    for safe in jit()(function), separate_sums()(function):
        np.testing.assert_allclose(jax.jit(safe)(rows), found, rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="its fusions are right")
def test_no_sum_in_a_users_gradient_is_fused_with_other_work():
    arrays = np.ones((7000, 9), np.float32), np.zeros(7000, np.int32)
    rows, labels = jax.device_put(arrays, jax.devices("cpu")[0])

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
            r"^(?!.*>>>).*(@jax\.jit|\bjax\.jit(\(|, static))", source.read_text(), re.MULTILINE
        )
    }
    # `roots` only traces a call, to put it into another program.
    baselines = {
        f"benchmark/{name}.py" for name in ("instrument", "launches", "tracker", "training")
    }
    assert users == {"_jax.py", "graph/roots.py", *baselines}


X = np.float32([0.5, -1, 2])


def test_closures_with_one_jaxpr_share_a_program_and_keep_their_own_arrays(compilations):
    def scaling(by):
        return jit_by_jaxpr(lambda x: {"y": jax.nn.relu(jnp.tanh(x) * by) + 0.0625})

    by = np.float32([1, 2, 3])
    first = scaling(by)
    expected = np.maximum(np.tanh(X) * by, 0) + 0.0625
    np.testing.assert_allclose(first(X)["y"], expected, rtol=1e-6)
    compilations.clear()
    by *= -1
    np.testing.assert_allclose(scaling(by)(X)["y"], [0.0625, 1.5857, 0.0625], atol=1e-4)
    np.testing.assert_allclose(first(X)["y"], expected, rtol=1e-6)
    assert not compilations


def with_slope(slope):
    function = jax.custom_jvp(lambda x: x)
    function.defjvp(lambda x, dx: (x[0], slope * dx[0]))
    return jax.grad(lambda x: function(x).sum())


def with_cotangent(slope):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, dy: (slope * dy,))
    return jax.grad(lambda x: function(x).sum())


def long_array(number):
    """Arrays that differ only in the middle, which printing leaves out."""
    return np.float32(np.where(np.arange(2001) == 1000, number, 0))


@pytest.mark.parametrize(
    "family",
    [
        lambda c: lambda x: x * np.float32(c),
        lambda c: lambda x: 1 / (x * (0.0 if c == 1 else -0.0)),
        lambda c: jax.jit(lambda x: x * jnp.sum(long_array(c))),
        lambda c: lambda x: jax.lax.map(jax.jit(lambda z: z * jnp.sum(long_array(c))), x),
        lambda c: lambda x: jax.lax.cond(x[0] > 0, lambda: x * c, lambda: x),
        lambda c: lambda x: jax.pure_callback(lambda z: z * np.float32(c), x, x),
        lambda c: lambda x: (x - 2 * x) if c == 1 else (2 * x - x),
        with_slope,
        with_cotangent,
    ],
)
def test_functions_that_differ_never_share_a_program(family):
    functions = [family(c) for c in (1.0, 1 + 2**-23)]
    found = [jit_by_jaxpr(function)(X).tolist() for function in functions]
    assert found == [function(jnp.asarray(X)).tolist() for function in functions]
    assert found[0] != found[1]


def test_settings_that_change_a_trace_get_their_own_program(compilations):
    function = jit_by_jaxpr(lambda x: (x @ x).astype(float) / 3)
    assert function(X).dtype == np.float32
    with jax.enable_x64(True):
        assert function(X).dtype == np.float64
    compilations.clear()
    with jax.default_matmul_precision("highest"):
        function(X)
    assert len(compilations) == 1


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_kept_program_does_not_follow_its_first_callers_array(shape):
    def scaling(by):
        return jit_by_jaxpr(jax.jit(lambda x: jnp.cos(x) * by))

    first, second = np.full(shape, 3, np.float32), np.full(shape, 3, np.float32)
    expected = scaling(first)(X).tolist()
    first[...] = 0
    # Another setting makes JAX lower the kept jaxpr again.
    with jax.default_matmul_precision("highest"):
        assert scaling(second)(X).tolist() == expected


def test_the_oldest_programs_are_freed(monkeypatch):
    monkeypatch.setattr(_jax, "_compiled", functools.lru_cache(2)(_jax._compiled.__wrapped__))

    def programs_after(numbers):
        for number in numbers:
            jit_by_jaxpr(lambda x, number=number: jax.nn.relu(x) + number)(X)
        gc.collect()
        return len(get_backend().live_executables())

    assert programs_after([1.5, 2.5]) >= programs_after([3.5, 4.5, 5.5])


def test_a_gpu_gets_its_own_compiler_options_except_under_a_transformation(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert jit()(jnp.negative)(2.0) == -2
    monkeypatch.setitem(_jax._COMPILER_OPTIONS, "gpu", {"xla_no_such_option": False})
    negative = jit()(jnp.negative)
    assert jax.jit(negative)(2.0) == -2
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
        negative(2.0)


@pytest.mark.parametrize("wrap", [jit(), jit_by_jaxpr])
@pytest.mark.parametrize("finished", [False, True])
def test_a_program_compiled_ahead_is_compiled_once_with_the_callers_settings(
    wrap, finished, compilations
):
    by, rows = np.float64([1, 2, 3 + finished]), np.float64([1, 1, 1 + 2**-40])
    function = wrap(lambda x, n: {"y": (x @ by) * n + 0.375 * finished})
    before = set(threading.enumerate())
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        for _ in range(2):
            shapes = compile_ahead(function, jax.ShapeDtypeStruct((3,), np.float64), 1)
        if finished:
            for thread in set(threading.enumerate()) - before:
                thread.join()
            assert len(compilations) == 1
        assert float(function(rows, 2)["y"]) == rows @ by * 2 + 0.375 * finished
    assert (shapes["y"].shape, shapes["y"].dtype) == ((), np.float64)
    assert len(compilations) == 1


def test_an_error_in_compiling_ahead_is_raised_by_the_call(monkeypatch):
    platform = jax.local_devices()[0].platform
    monkeypatch.setitem(_jax._COMPILER_OPTIONS, platform, {"xla_no_such": False})
    compile_ahead(negative := jit()(jnp.negative), 2.0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such"):
        negative(2.0)


@pytest.mark.parametrize("length", [0, 5, 256, 263])
def test_a_reduction_in_slices_misses_no_entry(length):
    rows = np.random.default_rng(0).integers(1, 1000, (40, length)).astype(np.float32)
    sums, largest = jit()(lambda x: [_jax.reduced(z, x) for z in (jnp.add, jnp.maximum)])(rows)
    np.testing.assert_array_equal([sums, largest], [rows.sum(1), rows.max(1, initial=0)])
