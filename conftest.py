"""JAX's settings for the tests and the doctests. They stay in float32, as users do."""

import contextlib
import functools
import gc
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import pytest
from jax._src import lru_cache
from jax._src.interpreters import mlir

# Compiling is most of the tests' time. Their processes share a cache, which lasts between runs.
CACHE = Path(os.environ.get("UC_JAX_TEST_CACHE") or Path(__file__).parent / ".test_cache")
SETTINGS = {
    "jax_compilation_cache_dir": str(CACHE / "commands"),
    "jax_persistent_cache_min_compile_time_secs": 0,
    # With a limit, JAX locks the cache, so that no process reads half an entry.
    "jax_compilation_cache_max_size": 2**32,
    # The programs are small, so compiling them well costs more than it gains.
    "jax_disable_most_optimizations": not os.environ.get("UC_JAX_TEST_OPTIMIZED"),
}
for name, value in SETTINGS.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
jax.config.update("jax_compilation_cache_dir", str(CACHE / "tests"))
# XLA's older CPU code generator compiles small programs in half the time. XLA aborts at a flag
# that it does not know, so later releases, which may drop that generator, are not given this one.
if SETTINGS["jax_disable_most_optimizations"] and jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {os.getenv('XLA_FLAGS', '')}"
# Each worker, and each process that a test starts, would take three quarters of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A GPU's compiler picks kernels by timing them, so two processes might round differently.
if importlib.util.find_spec("jax_plugins"):
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.getenv('XLA_FLAGS', '')}"
# Before each write JAX would look at every entry, of thousands, for some to evict.
lru_cache.LRUCache._evict_if_needed = lambda *_, **__: None

# The workers inherit this. Each has one core, on which a second BLAS thread would only spin.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# Tracing makes many objects that last, and each full collection would visit them all again.
gc.set_threshold(200_000, 20, 100)

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """Turns optimisations back on for the surrogate's tests, which run long enough to repay them.

    Optimisations change the rounding. So no program of those tests may serve the others, whose
    results would then depend on the order of the tests.
    """
    heavy = "surrogate" in item.path.relative_to(item.config.rootpath).as_posix()
    name = "jax_disable_most_optimizations"
    jax.config.update(name, SETTINGS[name] and not heavy)


@contextlib.contextmanager
def in_tf32(*, always: bool) -> Iterator[None]:
    """Rounds products' factors to a GPU's 10 bits: at the default precision, or `always`."""

    def lower(rule: Any, context: Any, *factors: Any, **params: Any) -> Any:
        is_coarse = always or "HIGHEST" not in str(params["precision"])
        if is_coarse and all(x.dtype == "float32" for x in context.avals_in):
            bits = mlir.i32_attr(8), mlir.i32_attr(10)
            factors = tuple(mlir.hlo.reduce_precision(x, *bits) for x in factors)
        return rule(context, *factors, **params)

    rules = mlir._platform_specific_lowerings["cpu"]
    with mock.patch.dict(rules):
        for product in jax.lax.dot_general_p, jax.lax.conv_general_dilated_p:
            mlir.register_lowering(product, functools.partial(lower, rules[product].rule), "cpu")
        yield


@pytest.fixture
def coarse_products() -> Iterator[None]:
    """Makes the CPU a device that ignores requests for full precision."""
    from uc_jax import _jax

    if jax.local_devices()[0].platform != "cpu":
        pytest.skip("it changes the CPU's products")
    with in_tf32(always=True), _jax.fresh_traces():
        yield


def pytest_configure(config: pytest.Config) -> None:
    """With UC_JAX_TEST_AS_GPU=1, one CPU device poses as a GPU of 16 GB, with its TF32 products."""
    if not os.environ.get("UC_JAX_TEST_AS_GPU"):
        return
    from uc_jax.benchmark.instrument import posing_as_gpu

    def first(real: Any, *args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs) if args or kwargs else real()[:1]

    config.add_cleanup((stack := contextlib.ExitStack()).close)
    stack.enter_context(posing_as_gpu(16 * 10**9))
    stack.enter_context(in_tf32(always=False))
    for name, count in ("devices", "device_count"), ("local_devices", "local_device_count"):
        devices = functools.partial(first, getattr(jax, name))
        stack.enter_context(mock.patch.multiple(jax, **{name: devices, count: lambda: 1}))
