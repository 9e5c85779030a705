import threading

import jax
import numpy as np
import pytest

from uc_jax.runs import pool
from uc_jax.runs.pool import map_on_devices


@pytest.mark.parametrize(("sharing", "devices"), [(1, 2), (8, 1)])
def test_short_jobs_go_by_on_one_thread_while_a_long_one_holds_the_other(
    monkeypatch, sharing, devices
):
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices("cpu"))
    monkeypatch.setattr(pool, "_THREADS_ON_A_CPU_DEVICE", sharing)
    last_is_done = threading.Event()

    def work(job):
        if job == 0:
            assert last_is_done.wait(60)
        if job == 5:
            last_is_done.set()
        return job, jax.device_put(np.zeros(1)).device

    placed = dict(map_on_devices(work, range(6)))
    assert len({placed[job] for job in range(1, 6)}) == 1
    assert len(set(placed.values())) == devices


def test_a_failure_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_on_devices(lambda job: 1 / job, [1, 0, 2]))
