"""The instrument, on jobs whose programs, waits and host work are known."""

import sys
import time

import jax
import numpy as np
import pytest

from uc_jax import _jax
from uc_jax.benchmark import instrument
from uc_jax.networks import function

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's thread clocks")

PRELUDE = """
import threading, time, jax, numpy as np
from uc_jax import _jax
x = np.ones(3, np.float32)
@_jax.jit()
def step(x): return x + 1, x.sum()
def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: np.sort(np.arange(10_000)[::-1])
"""


def profiled(job):
    with instrument.Profile() as profile:
        exec(compile(PRELUDE + job, "own/job.py", "exec"), {"__name__": "__main__"})
    return profile


@pytest.mark.parametrize(
    ("job", "waits"),
    [
        ("for _ in range(7): float(step(x)[1])", 7),
        ("for _ in range(7): np.asarray(step(x)[0])", 7),
        ("for _ in range(7): np.concatenate([step(x)[0], x])", 7),
        ("for _ in range(7): step(x)[1].item()", 7),
        ("for _ in range(7): jax.block_until_ready(step(x))", 7),
        ("for _ in range(7): a, b = step(x); np.asarray(a), float(b)", 7),
        ("jax.device_get([step(x) for _ in range(7)])", 1),
        ("jax.device_get(list(_jax.paced(step(x) for _ in range(20))))", 1),
        ("for _ in range(7): x = step(x)[0]", 0),
    ],
)
def test_a_round_trip_is_one_wait(job, waits):
    summary = profiled(job).summary()
    assert summary["stages"] == ({"own/job.py": waits} if waits else {})


def test_each_shape_is_a_program_and_compiles_again_for_another_device():
    profile = profiled("step(x), step(x), step(x[:2])\nwith _jax.float64(): step(np.ones(3))")
    assert {name: len(x) for name, x in profile.summary()["programs"].items()} == {"step": 3}
    found = profile.compile_for(jax.local_devices()[-1])
    assert [type(scratch) for _, scratch in found] == [int] * 3


def test_the_hosts_work_is_every_threads_and_neither_sleep_nor_tracing():
    started = time.perf_counter()
    summary = profiled(
        "(thread := threading.Thread(target=burn, args=(0.3,))).start()\n"
        "burn(0.2), thread.join(), time.sleep(0.3)\n"
        "jax.make_jaxpr(lambda x: burn(0.3) or x)(x)"
    ).summary()
    assert sum(summary["host"].values()) == pytest.approx(0.5, abs=0.12)
    assert "own/job.py:9 burn" in next(iter(summary["host"]))
    assert 0.8 < summary["window"] < time.perf_counter() - started


def test_a_convolutions_norm_is_counted_apart():
    summary = profiled(
        "from uc_jax.measures import convolution\n"
        "kernel, end = np.ones((3, 3, 8, 8)), time.thread_time() + 0.3\n"
        "while time.thread_time() < end: convolution.conv_operator_norm(kernel, (6, 6))"
    ).summary()
    assert summary["kinds"]["convolutions"] > 0.2 > sum(summary["host"].values())


def test_the_hooks_are_undone():
    array = jax.device_put(np.ones(2), jax.local_devices(backend="cpu")[0])
    before = jax.block_until_ready, type(array).__float__, function.accelerator_bytes
    with instrument.posing_as_gpu(123):
        profiled("step(x)")
        assert function.accelerator_bytes() == _jax.accelerator_bytes() == 123
    assert before == (jax.block_until_ready, type(array).__float__, function.accelerator_bytes)
    assert memoryview(array).shape == (2,)


def test_threads_that_compile_at_once_count_once():
    assert instrument.covered([(5, 6), (1, 4), (2, 3), (3, 4.5)]) == 4.5
