"""The former home of `runs.trained`."""

from typing import Any

from uc_jax.runs import trained
from uc_jax.runs.trained import load_own_network

__all__ = ["NetworkFlags", "load_network", "load_own_network"]


class NetworkFlags(trained.NetworkFlags):
    def stored_run(self) -> None:
        self.check()


def load_network(given: NetworkFlags, stored: Any, *rest: Any) -> trained.Network:
    return trained.load_network(given, *rest)
