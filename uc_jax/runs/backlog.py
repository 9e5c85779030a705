"""Host work that runs beside a device: ahead of it, or behind it."""

import collections
import itertools
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from uc_jax.storage.environment import usable_cores

Job = TypeVar("Job")
Result = TypeVar("Result")
Defer = Callable[[Callable[[], Any]], Any]

# More threads would only queue for the GIL.
_THREADS = 8
_HELD_BYTES = 2**31


def prefetched(
    function: Callable[[Job], Result], jobs: Iterable[Job], ahead: int
) -> Generator[Result, None, None]:
    """Maps `function` over the jobs in order, with the next `ahead` under way on other threads."""
    device = jax.config.values["jax_default_device"]
    with ThreadPoolExecutor(min(usable_cores(), _THREADS, ahead)) as pool:
        futures = (pool.submit(_on, device, function, job) for job in jobs)
        started = collections.deque(itertools.islice(futures, ahead))
        while started:
            started.extend(itertools.islice(futures, 1))
            yield started.popleft().result()


class Backlog:
    """Threads that take chores off a device's driver, which waits only if memory runs short."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(usable_cores(), _THREADS))
        self._held, self._room = 0, threading.Condition()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def line(self, size: int) -> Defer:
        """A function that submits chores, which run in order, and each hold `size` bytes till then.

        It returns a chore's future. An error in one chore is raised by all the later ones, and by
        any later call of the function.
        """
        last: Future[Any] | None = None

        def submit(chore: Callable[[], Result]) -> Future[Result]:
            nonlocal last
            if last and last.done():
                last.result()
            device = jax.config.values["jax_default_device"]
            with self._room:
                self._room.wait_for(lambda: not self._held or self._held + size <= _HELD_BYTES)
                last = self._pool.submit(_on, device, _after, last, chore)
                self._held += size
            last.add_done_callback(lambda _: self._release(size))
            return last

        return submit

    def _release(self, size: int) -> None:
        with self._room:
            self._held -= size
            self._room.notify_all()


def _after(earlier: Future[Any] | None, chore: Callable[[], Result]) -> Result:
    """The pool starts chores in order, so the earlier one has a thread: no deadlock."""
    if earlier:
        earlier.result()
    return chore()


def _on(device: Any, function: Callable[..., Result], *arguments: Any) -> Result:
    with jax.default_device(device):
        return function(*arguments)
