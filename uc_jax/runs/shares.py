"""Dividing runs among shards, hosts or devices."""

import heapq
from collections.abc import Mapping
from typing import TypeVar

from uc_jax import _checks

MAX_SHARDS = 100_000
Name = TypeVar("Name")


def balanced(costs: Mapping[Name, float], count: int) -> list[list[Name]]:
    """Splits the names into `count` lists of similar total cost (greedy, most expensive first)."""
    shares: list[list[Name]] = [[] for _ in range(count)]
    loads = [(0.0, index) for index in range(count)]
    for name in sorted(costs, key=lambda name: -costs[name]):
        load, index = loads[0]
        shares[index].append(name)
        heapq.heapreplace(loads, (load + costs[name], index))
    return shares


def shard_of(costs: Mapping[str, float], shard: tuple[int, int] | None) -> dict[str, float]:
    """The runs of shard `(i, n)` with their costs, most expensive first. None selects every run."""
    index, count = checked_shard(shard or (0, 1))
    return {name: costs[name] for name in balanced(costs, count)[index]}


def checked_shard(shard: tuple[int, int]) -> tuple[int, int]:
    count = _checks.whole("the number of shards", shard[1], 1, MAX_SHARDS)
    return _checks.whole("the shard's index", shard[0], 0, count - 1), count
