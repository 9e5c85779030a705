import contextlib
import threading

import jax
import pytest

from uc_jax.runs import backlog


@pytest.fixture
def chores():
    with contextlib.closing(backlog.Backlog()) as made:
        yield made


def test_a_lines_chores_run_in_order_and_none_follows_an_error(chores):
    defer, done, go = chores.line(1), [], threading.Event()
    defer(lambda: done.append(go.wait(10)))
    defer(lambda: done.append("second"))
    defer(lambda: 1 / 0)
    last = defer(lambda: done.append("too late"))
    go.set()
    with pytest.raises(ZeroDivisionError):
        last.result()
    assert done == [True, "second"]
    with pytest.raises(ZeroDivisionError):
        defer(int)


def test_a_chore_that_a_closed_backlog_refuses_holds_no_room(chores):
    chores.close()
    with pytest.raises(RuntimeError):
        chores.line(5)(int)
    assert chores._held == 0


def test_the_driver_waits_only_when_the_chores_hold_too_much_memory(chores):
    defer, go = chores.line(backlog._HELD_BYTES // 2), threading.Event()
    for _ in range(2):
        defer(lambda: go.wait(10))
    third = threading.Thread(target=defer, args=(int,))
    third.start()
    third.join(0.1)
    assert third.is_alive()
    go.set()
    third.join()
    assert chores.line(2 * backlog._HELD_BYTES)(lambda: "too large, but alone").result()


def test_prefetching_keeps_the_order_and_the_device_and_stays_a_few_jobs_ahead():
    jobs, device = iter(range(100)), jax.local_devices()[-1]
    with jax.default_device(device):
        results = backlog.prefetched(lambda job: (job, jax.config.jax_default_device), jobs, 3)
        assert [next(results), next(results)] == [(0, device), (1, device)]
    results.close()
    assert next(jobs) == 5
