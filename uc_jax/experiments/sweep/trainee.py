"""One run of the network experiment: its data, its checkpoints, and what is stored of it."""

from typing import Any

import jax
import numpy as np
from flax import traverse_util

from uc_jax.experiments.resuming import Resumable
from uc_jax.experiments.sweep.config import Run
from uc_jax.experiments.sweep.measurements import RunContext, measure_network, term_at
from uc_jax.experiments.sweep.sources import Source
from uc_jax.experiments.sweep.stored import CURVE_SEED, draw_inputs, guard_mark
from uc_jax.networks.mlp import Params
from uc_jax.runs.folder import Record, Store
from uc_jax.training.lanes import Trainee
from uc_jax.training.snapshots import Snapshot
from uc_jax.training.stopping import MAX_EPOCHS

# Test error during training costs more than small runs do, so its epochs thin out by this factor.
_CURVE_GROWTH = 1.25


class RunInProgress(Resumable):
    """It also records the curves of test error and a term."""

    def __init__(self, source: Source, run: Run, store: Store, seconds: float) -> None:
        self._source, self._run = source, run
        self._initial, sample, self._test = draw_inputs(source, run)
        start = Snapshot.initial(source.config.transformation(), self._initial)
        trainee = Trainee(sample, source.config.rule(run.stopping), start)
        super().__init__(trainee, store, run.name, seconds)
        self._n_train = run.m - self.rule.held_out(run.m)
        self._curve = {
            int(epoch): (error, term) for epoch, error, term in self.restored.get("curve", ())
        }
        self._last_on_curve = max(self._curve, default=0)

    def next_look(self, epoch: int) -> int:
        return min(super().next_look(epoch), max(epoch + 1, self._next_on_curve()))

    def see(self, snapshot: Snapshot) -> None:
        if snapshot.status != "diverged" and snapshot.epoch >= self._next_on_curve():
            self._last_on_curve = epoch = snapshot.epoch
            self.defer(lambda: self._curve.update({epoch: self._point(snapshot.state[0])}))
        super().see(snapshot)

    def held_bytes(self) -> int:
        held = self.sample, self._test, self._initial, self.snapshot.state, self.snapshot.kept
        return sum(array.nbytes for array in jax.tree.leaves(held))

    def further_arrays(self) -> dict[str, Any]:
        return {"curve": [(epoch, *point) for epoch, point in self._curve.items()]}

    def finish(self) -> str:
        """Measures and saves the run, which has ended, and returns its name."""
        result, curve = self.snapshot.result(self._n_train), self._curve
        measured = measure_network(self._source, result, self._initial, self.sample, self._test)
        row, history = self._run._asdict() | measured, result.history._asdict()
        if curve and result.status != "diverged":
            curve[result.best_epoch] = row["test_error"], row["covering_fixed"]
            if result.epochs not in curve:
                curve[result.epochs] = self._point(self.snapshot.state[0])
            points = [curve.get(epoch + 1, (np.nan, np.nan)) for epoch in range(result.epochs)]
            history["test_error"], history["covering_fixed"] = np.array(points, float).T
        tree = {"trained": result.params["params"], "initial": self._initial["params"]}
        arrays = traverse_util.flatten_dict(jax.device_get(tree | {"history": history}), sep="/")
        return self.save(Record(row, arrays | guard_mark(self._source)))

    def _next_on_curve(self) -> int:
        if self._run.seed != CURVE_SEED:
            return MAX_EPOCHS + 1
        return int(_CURVE_GROWTH * self._last_on_curve)

    def _point(self, params: Params) -> tuple[float, float]:
        """The test error and the covering term, for the training curves."""
        context = RunContext(
            self._source, params, self._initial, self.sample.split(self._n_train)[0]
        )
        term = term_at("covering", self._source.config.margin).compute(context)
        return float(np.mean(~(context.margins_on(self._test) > 0))), term.value
