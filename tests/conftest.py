import contextlib
import dataclasses
import os

import filelock
import jax
import pytest

from uc_jax import experiments

# The real configs, shrunk. Tests share these shapes, since each new one is compiled anew.
SMALL_SWEEP = experiments.SweepConfig(
    input_dims=(3,), sizes=(100, 300), seeds=2, width=32, test_size=500, max_epochs=300
)
SMALL_SURROGATE = experiments.SurrogateConfig(
    trials=500,
    repeats=2,
    sampler="exact",
    sample_sizes=(20, 100, 400),
    noise_dims=(100, 5000),
    margin_dims=(1000, 100_000),
    noise_ratios=(0.105, 3.0),
)


@pytest.fixture(scope="session")
def small_sweep():
    """Makes the small sweep's config, with changes."""
    return lambda **changes: dataclasses.replace(SMALL_SWEEP, **changes)


@pytest.fixture(scope="session")
def results_folder(tmp_path_factory):
    """Where the `sweep` and `surrogate` fixtures store their runs. Copy it before changing it."""
    # The workers share it, so that one computes the runs and the other reads them.
    own = tmp_path_factory.getbasetemp()
    return (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "results"


@pytest.fixture(scope="session")
def sweep(results_folder):
    with filelock.FileLock(results_folder.with_name("sweep.lock")):
        return experiments.run_sweep(SMALL_SWEEP, results_folder)


@pytest.fixture(scope="session")
def surrogate_results(results_folder):
    # It is optimised, as the surrogate's tests are, whichever test asks for it first.
    before = jax.config.read(name := "jax_disable_most_optimizations")
    jax.config.update(name, False)
    with filelock.FileLock(results_folder.with_name("surrogate.lock")):
        results = experiments.run_surrogate(SMALL_SURROGATE, results_folder)
    jax.config.update(name, before)
    return results


@pytest.fixture(scope="session")
def as_flags():
    return lambda *configs: [
        f"--{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for config in configs
        for name, value in vars(config).items()
        if value is not None
    ]


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles, on any thread."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def jax_setting():
    """Sets one of JAX's options for every thread, until the test ends."""
    with contextlib.ExitStack() as undo:

        def change(name, value):
            undo.callback(jax.config.update, name, getattr(jax.config, name))
            jax.config.update(name, value)

        yield change


@pytest.fixture
def numpy_semantics():
    """Other libraries' layers rely on the promotions that these tests otherwise forbid."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
