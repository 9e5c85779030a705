"""Runs independent jobs in parallel, with a thread for each local device."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax

from uc_jax.runs.shares import balanced

Job = TypeVar("Job")
Result = TypeVar("Result")

_END = object()
# A program is compiled anew for each device, and a CPU device runs several threads' at once.
_THREADS_ON_A_CPU_DEVICE = 8


def merged(sources: Sequence[Iterable[Result]], buffer: int = 0) -> Iterator[Result]:
    """Iterates over each source in its own thread, and yields the results as they arrive.

    An exception in a source is raised here, and stops the others. The buffer is bounded: sources
    block while `buffer` results, or two for each source, are not consumed.
    """
    arrived: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(buffer or 2 * len(sources)), threading.Event()

    def drain(source: Iterable[Result]) -> None:
        try:
            for result in source:
                arrived.put((result, None))
                room.acquire()
                if stopped.is_set():
                    return
            arrived.put((_END, None))
        except BaseException as error:
            arrived.put((_END, error))

    for source in sources:
        threading.Thread(target=drain, args=(source,)).start()
    try:
        for _ in sources:
            while (item := arrived.get())[0] is not _END:
                room.release()
                yield item[0]
            if item[1]:
                raise item[1]
    finally:
        stopped.set()
        room.release(len(sources) + 1)


def on_device(device: Any, source: Iterable[Result]) -> Iterator[Result]:
    """Wraps a lazy iterable so that it is evaluated with `device` as JAX's default device."""
    with jax.default_device(device):
        yield from source


def map_on_shares(
    function: Callable[[list[str]], Iterable[Result]], costs: Mapping[str, float], buffer: int = 0
) -> Iterator[Result]:
    """Gives each local device a share of the names, of about equal cost, and merges the results."""
    devices = _devices()
    shares = zip(devices, balanced(costs, len(devices)), strict=True)
    return merged([on_device(device, function(share)) for device, share in shares], buffer)


def map_on_devices(function: Callable[[Job], Result], jobs: Sequence[Job]) -> Iterator[Result]:
    """Maps `function` over the jobs, one at a time on each local device, in order of completion.

    A device takes the next job as soon as it is free, so jobs of unequal length balance out.
    """
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)

    def taken() -> Iterator[Job]:
        with contextlib.suppress(queue.Empty):
            while True:
                yield waiting.get_nowait()

    return merged([on_device(device, map(function, taken())) for device in _devices()])


def _devices() -> list[Any]:
    """The device of each thread. There is a thread for each local device."""
    devices = jax.local_devices()
    sharing = _THREADS_ON_A_CPU_DEVICE if devices[0].platform == "cpu" else 1
    return [devices[index - index % sharing] for index in range(len(devices))]
