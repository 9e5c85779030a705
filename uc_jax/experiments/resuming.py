"""A run in training that goes on from its checkpoint."""

import functools
import operator
import time
from typing import Any

import jax
import numpy as np

from uc_jax.runs.backlog import Defer
from uc_jax.runs.folder import Record, Store
from uc_jax.training.lanes import Trainee
from uc_jax.training.snapshots import Snapshot


class Resumable(Trainee):
    """Starts from its checkpoint, if it has one, and writes one every `seconds`.

    Attributes:
        restored: the arrays of the checkpoint that it started from, if any.
        defer: is given the slow part of `see`, to do at once or later but in order.
    """

    def __init__(self, start: Trainee, store: Store, name: str, seconds: float) -> None:
        super().__init__(**vars(start))
        self.name, self._store, self._seconds = name, store, seconds
        self._saved_at, self.restored = time.monotonic(), dict[str, np.ndarray]()
        self.defer: Defer = operator.call
        if found := store.unfinished.load(name):
            row, self.restored = found[1]
            fresh, structure = jax.tree.flatten((self.snapshot.state, self.snapshot.kept))
            leaves = [self.restored[f"leaf/{index}"] for index in range(len(fresh))]
            state, kept = jax.tree.unflatten(structure, leaves)
            records = list(map(tuple, self.restored["records"].tolist()))
            self.snapshot = Snapshot(state, kept, row["kept_epoch"], records)

    def next_look(self, epoch: int) -> int:
        return epoch + 1 if self._is_due() else super().next_look(epoch)

    def see(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        if not snapshot.status and self._is_due():
            # The list of records goes on growing.
            frozen = snapshot._replace(records=list(snapshot.records))
            self.defer(functools.partial(self._write_checkpoint, frozen))
            self._saved_at = time.monotonic()

    def further_arrays(self) -> dict[str, Any]:
        """What else a checkpoint holds."""
        return {}

    def save(self, record: Record) -> str:
        """Stores the run, which has ended, and returns its name."""
        self._store.save(self.name, record)
        self._store.unfinished.path(self.name).unlink(missing_ok=True)
        return self.name

    def _write_checkpoint(self, snapshot: Snapshot) -> None:
        leaves = jax.device_get(jax.tree.leaves((snapshot.state, snapshot.kept)))
        arrays = {f"leaf/{index}": leaf for index, leaf in enumerate(leaves)}
        arrays |= self.further_arrays() | {"records": np.array(snapshot.records)}
        self._store.unfinished.save(self.name, Record({"kept_epoch": snapshot.kept_epoch}, arrays))

    def _is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._seconds
