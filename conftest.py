"""JAX's settings for the tests and the doctests. They stay in float32, as users do."""

import gc
import os
from pathlib import Path

import jax
import pytest
from jax._src import lru_cache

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
