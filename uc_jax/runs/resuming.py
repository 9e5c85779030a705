"""A run in training: its checkpoints, its curves, and its file."""

import functools
import operator
import time
from typing import Any, SupportsFloat

import jax
import numpy as np

from uc_jax._keys import identity_key
from uc_jax.networks.mlp import Params
from uc_jax.networks.relu import RATES
from uc_jax.runs.backlog import Backlog, Defer
from uc_jax.runs.folder import Record, RunFile, Store
from uc_jax.runs.grid import RunArrays
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.stopping import MAX_EPOCHS
from uc_jax.training.trainer import Trainee

# A point on a curve costs more than a small run's epoch, so their epochs thin out by this factor.
_CURVE_GROWTH = 1.25


class RunInProgress(Trainee):
    """Starts from its checkpoint, if it has one, and writes one every `seconds`.

    Attributes:
        defer: does a slow task: at once, or with a `backlog` on another thread, but in order.
    """

    def __init__(
        self, arrays: RunArrays, store: Store, seconds: float, backlog: Backlog | None
    ) -> None:
        self.run = run = arrays.run
        self._arrays, self._store, self._seconds = arrays, store, seconds
        self._saved_at, self._curve = time.monotonic(), dict[int, list[SupportsFloat]]()
        start = Snapshot.initial(run.method.optimizer, arrays.initial)
        if rates := {name: np.float32(rate) for name, rate in run.rates.items()}:
            start = start._replace(
                state=(arrays.initial, start.state[1]._replace(hyperparams=rates))
            )
        if found := store.unfinished.load(run.name):
            start = self._restored(start, found[1])
        key = identity_key(*run.seed) if run.seed else None
        super().__init__(arrays.sample, run.rule, start, key, run.sample.size, arrays.initial)
        self._last_on_curve = max(self._curve, default=0)
        held = jax.tree.leaves((arrays.sample, arrays.initial, start.state, start.kept))
        self.defer: Defer = backlog.line(sum(x.nbytes for x in held)) if backlog else operator.call

    def next_look(self, epoch: int) -> int:
        return epoch + 1 if self._is_due() else max(epoch + 1, self._next_on_curve())

    def see(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        if snapshot.status != "diverged" and snapshot.epoch >= self._next_on_curve():
            self._last_on_curve = snapshot.epoch
            self.defer(functools.partial(self._add_to_curve, snapshot.epoch, snapshot.state[0]))
        if not snapshot.status and self._is_due():
            # The list of records goes on growing.
            frozen = snapshot._replace(records=list(snapshot.records))
            self.defer(functools.partial(self._write_checkpoint, frozen))
            self._saved_at = time.monotonic()

    def finish(self) -> RunFile:
        """Measures and saves the run, which has ended, and deletes its checkpoint."""
        run, result = self.run, self.snapshot.result(self.run.n_train)
        row, arrays = run.measure(self._arrays, result)
        history = result.history._asdict()
        if run.curves and result.status != "diverged":
            self._add_to_curve(result.best_epoch, result.params)
            self._add_to_curve(result.epochs, self.snapshot.state[0])
            columns = np.full((len(run.curves), result.epochs), np.nan)
            for epoch, values in self._curve.items():
                columns[:, epoch - 1] = [*map(float, values)]
            history |= zip(run.curves, columns, strict=True)
        arrays |= {f"history/{name}": column for name, column in history.items()}
        saved = self._store.save(run.name, Record(row, arrays))
        self._store.unfinished.path(run.name).unlink(missing_ok=True)
        return saved

    def _next_on_curve(self) -> int:
        return int(_CURVE_GROWTH * self._last_on_curve) if self.run.curves else MAX_EPOCHS + 1

    def _add_to_curve(self, epoch: int, params: Params) -> None:
        if epoch not in self._curve:
            self._curve[epoch] = [at(self._arrays, params) for at in self.run.curves.values()]

    def _is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._seconds

    def _write_checkpoint(self, snapshot: Snapshot) -> None:
        leaves = jax.tree.leaves((snapshot.state, snapshot.kept))
        leaves = [leaves[place] for place in _saved_places(snapshot)]
        leaves = jax.device_get([jax.random.key_data(x) if _is_key(x) else x for x in leaves])
        arrays = {f"leaf/{index}": leaf for index, leaf in enumerate(leaves)}
        arrays["records"] = np.array(snapshot.records)
        arrays["curve"] = np.array([(epoch, *map(float, x)) for epoch, x in self._curve.items()])
        row = {"kept_epoch": snapshot.kept_epoch}
        self._store.unfinished.save(self.run.name, Record(row, arrays))

    def _restored(self, start: Snapshot, checkpoint: Record) -> Snapshot:
        row, arrays = checkpoint
        leaves, structure = jax.tree.flatten((start.state, start.kept))
        for index, place in enumerate(_saved_places(start)):
            fresh, leaves[place] = leaves[place], arrays[f"leaf/{index}"]
            if _is_key(fresh):
                impl = jax.random.key_impl(fresh)
                leaves[place] = jax.random.wrap_key_data(leaves[place], impl=impl)
        state, kept = jax.tree.unflatten(structure, leaves)
        self._curve = {int(epoch): values for epoch, *values in arrays.get("curve", ())}
        records = list(map(tuple, arrays["records"].tolist()))
        return Snapshot(state, kept, row["kept_epoch"], records)


def _saved_places(snapshot: Snapshot) -> list[int]:
    """Those of the leaves in a checkpoint. A dropout rate of 0 exists only in some grids."""
    return [
        place
        for place, (path, leaf) in enumerate(jax.tree.leaves_with_path(snapshot[:2]))
        if not jax.tree_util.keystr(path).endswith(f"['{RATES}']['dropout']") or np.any(leaf)
    ]


def _is_key(leaf: Any) -> bool:
    """An optimizer that adds noise has a random key in its state, which NumPy cannot store."""
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
