"""Resumes a job: computes the runs that are missing from a store, on one host or many."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from uc_jax._files import atomic_write
from uc_jax.runs.folder import Record, Store
from uc_jax.runs.hosts import Hosts
from uc_jax.runs.pool import merged
from uc_jax.runs.shares import balanced


class Progress(Protocol):
    """A progress callback, called once for the runs already stored and then after each new one."""

    def __call__(self, done: int, total: int) -> None: ...


class Finished(NamedTuple):
    """The result of `finish_runs`.

    Attributes:
        summaries: the summary of each run, by the run's name.
        environments: the distinct `describe_environment()` values that the runs were made with.
    """

    summaries: dict[str, Any]
    environments: list[dict[str, str]]


def finish_runs(
    store: Store,
    costs: Mapping[str, float],
    compute: Callable[[list[str]], Iterable[str]],
    summarise: Callable[[str, Record], Any],
    progress: Progress | None,
    distributed: bool = False,
    is_whole: Callable[[Record], bool] = lambda record: True,
) -> Finished:
    """Computes the runs that are missing from a store, and summarises all of them.

    Only summaries stay in memory. They are always made from the saved file, so a resumed job gives
    the same table as an uninterrupted one.

    Args:
        store: where the runs are saved.
        costs: each run's relative cost, by name, for balancing the hosts' loads.
        compute: takes the names of the missing runs, saves each to `store`, and yields its name.
        summarise: maps a run's name and its saved record to whatever should be kept.
        progress: a progress callback, or None.
        distributed: whether to divide the runs among the hosts of `jax.distributed`.
        is_whole: whether a stored run needs no more work. One that does counts as missing.

    Returns:
        The summaries and environments. With several hosts, only host 0 is sure to have every run.
    """
    finished = Finished({}, [])

    def collect(name: str) -> bool:
        if (found := store.load(name)) is None or not is_whole(found[1]):
            return False
        header, record = found
        finished.summaries[name] = summarise(name, record)
        if header["environment"] not in finished.environments:
            finished.environments.append(header["environment"])
        return True

    hosts = Hosts({"settings": store.settings, "runs": list(costs)}) if distributed else None
    store.claim()
    missing = [name for name in costs if not collect(name)]
    if hosts:
        # Divide all runs, not just the missing ones, so that a restarted host gets the same share.
        wanted, shares = set(hosts.from_first(missing)), balanced(costs, hosts.count)
        shares = [[name for name in share if name in wanted] for share in shares]
        missing = [name for name in shares[hosts.index] if name not in finished.summaries]
        total = len(finished.summaries) + len(missing) if hosts.index else len(costs)
        arriving = _among_hosts(hosts, store, shares, missing, compute(missing))
    else:
        total, arriving = len(costs), iter(compute(missing))

    tell = progress or (lambda done, total: None)
    tell(len(finished.summaries), total)
    for name in arriving:
        if not collect(name):
            raise OSError(f"the run {name} cannot be read back from {store.directory}")
        tell(len(finished.summaries), total)
    return finished


def _among_hosts(
    hosts: Hosts, store: Store, shares: list[list[str]], missing: list[str], computed: Iterable[str]
) -> Iterator[str]:
    """Yields runs as they finish. Other hosts send their files to host 0, which stores them."""

    def received(host: int) -> Iterator[str]:
        for name, content in hosts.receive(host, len(shares[host])):
            with atomic_write(store.path(name)) as file:
                file.write(content)
            yield name

    if hosts.index == 0:
        yield from merged([computed, *map(received, range(1, hosts.count))])
    else:
        stored = sorted(set(shares[hosts.index]) - set(missing))
        for number, name in enumerate(merged([stored, computed])):
            hosts.send(number, name, store.path(name).read_bytes())
            yield name
    hosts.wait_for_all("finished")
