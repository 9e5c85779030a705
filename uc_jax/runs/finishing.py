"""Resumes a job: computes the runs that are missing from a store, on one host or many."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

from uc_jax._files import atomic_write
from uc_jax.runs.folder import Record, RunFile, Store
from uc_jax.runs.hosts import Hosts
from uc_jax.runs.pool import merged
from uc_jax.runs.shares import balanced


class Progress(Protocol):
    """A progress callback, called once for the runs already stored and then after each new one."""

    def __call__(self, done: int, total: int) -> None: ...


def finish_runs(
    store: Store,
    costs: Mapping[str, float],
    compute: Callable[[list[str]], Iterable[RunFile]],
    summarise: Callable[[str, Record], Any],
    progress: Progress | None,
    distributed: bool = False,
    is_whole: Callable[[Record], bool] = lambda record: True,
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Computes the runs that are missing from a store, and summarises all of them.

    Only summaries stay in memory.

    Args:
        store: where the runs are saved.
        costs: each run's relative cost, by name, for balancing the hosts' loads.
        compute: takes the names of the missing runs, and yields `store.save(...)` of each.
        summarise: maps a run's name and its saved record to whatever should be kept.
        progress: a progress callback, or None.
        distributed: whether to divide the runs among the hosts of `jax.distributed`.
        is_whole: whether a stored run needs no more work. One that does counts as missing.

    Returns:
        Each run's summary by its name, and the distinct environments that they were made in. With
        several hosts, only host 0 is sure to have every run.
    """
    summaries: dict[str, Any] = {}
    environments: list[dict[str, str]] = []

    def collect(header: dict[str, Any], record: Record) -> None:
        summaries[header["name"]] = summarise(header["name"], record)
        if header["environment"] not in environments:
            environments.append(header["environment"])

    hosts = None
    if distributed:
        hosts = Hosts({"settings": store.settings, "runs": [(x, store.digests(x)) for x in costs]})
    store.claim()
    for found in map(store.load, costs):
        if found and is_whole(found[1]):
            collect(*found)
    missing = [name for name in costs if name not in summaries]
    if hosts:
        # Divide all runs, not just the missing ones, so that a restarted host gets the same share.
        wanted, shares = set(hosts.from_first(missing)), balanced(costs, hosts.count)
        shares = [[name for name in share if name in wanted] for share in shares]
        missing = [name for name in shares[hosts.index] if name not in summaries]
        total = len(summaries) + len(missing) if hosts.index else len(costs)
        arriving = _among_hosts(hosts, store, shares, missing, compute(missing))
    else:
        total, arriving = len(costs), iter(compute(missing))

    tell = progress or (lambda done, total: None)
    tell(len(summaries), total)
    for header, record in arriving:
        collect(header, record)
        tell(len(summaries), total)
    return summaries, environments


def _among_hosts(
    hosts: Hosts,
    store: Store,
    shares: list[list[str]],
    missing: list[str],
    computed: Iterable[RunFile],
) -> Iterator[RunFile]:
    """Yields runs as they finish. Other hosts send their files to host 0, which stores them."""

    def received(host: int) -> Iterator[RunFile]:
        for name, content in hosts.receive(host, len(shares[host])):
            with atomic_write(store.path(name)) as file:
                file.write(content)
            yield store.read(name)

    if hosts.index == 0:
        yield from merged([computed, *map(received, range(1, hosts.count))])
    else:
        stored = map(store.read, sorted(set(shares[hosts.index]) - set(missing)))
        for number, (header, record) in enumerate(merged([stored, computed])):
            hosts.send(number, header["name"], store.path(header["name"]).read_bytes())
            yield header, record
    hosts.wait_for_all("finished")
