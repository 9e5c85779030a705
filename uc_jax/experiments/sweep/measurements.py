"""The columns of the sweep's table, each a measure or a certificate of the catalogue."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from uc_jax import bounds
from uc_jax.bounds.certificates import CERTIFICATES, Assumptions
from uc_jax.bounds.rows import Entry, tabulate
from uc_jax.data import Dataset
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.experiments.sweep.sources import Source
from uc_jax.graph.structure import Graph, mlp_graph
from uc_jax.measures import Context, Measure, terms
from uc_jax.measures.context import once
from uc_jax.measures.margins import QUANTILES, TRAIN_ERROR
from uc_jax.measures.measure import joined
from uc_jax.measures.norms import KERNEL_DISTANCE, LAYER_NORMS
from uc_jax.networks.function import weight_leaves
from uc_jax.networks.mlp import Params
from uc_jax.training import TrainResult
from uc_jax.training.evaluation import evaluate_on_host

TERMS = tuple(terms.TERMS)
CERTIFIED = (*TERMS, "frobenius", "vc")
MARGINS = ("fixed", "median")
MEASURED = (
    "train_error",
    "test_error",
    "witness_error",
    "median_margin",
    "distance_from_init",
    "checkpoint_certificate",
    *(f"{term}_{margin}" for term in TERMS for margin in MARGINS),
    "validation_error",
    "share_below_margin",
    *(f"{name}_certificate{ending}" for ending in ("", "_log10") for name in CERTIFIED),
    "kernel_distance",
)
# Larger float64 activations leave the cache, and are mapped afresh for each batch.
_BATCH = 64
_BOUNDS = [bound for bound in CERTIFICATES if bound.name != "holdout_certificate"]
# Columns that have another name in the catalogue.
_RENAMED = {
    "median_margin": next(x for x in QUANTILES if x.name == "margin_q50"),
    "distance_from_init": KERNEL_DISTANCE,
    "distance": LAYER_NORMS["distance_frobenius"],
}
_MEASURES = [
    TRAIN_ERROR,
    KERNEL_DISTANCE,
    *(LAYER_NORMS[x] for x in ("spectral", "frobenius", "distance_2_1", "init_spectral")),
    *(dataclasses.replace(measure, name=name) for name, measure in _RENAMED.items()),
]


class RunContext(Context):
    """The context of an `MLP`, whose layers are known and whose forward pass is compiled."""

    def __init__(self, source: Source, params: Params, initial: Params, training: Dataset) -> None:
        self.model, self._training = source.config.model(source.classes), training
        super().__init__(self.model.apply, params, *training, initial, batch_size=_BATCH)

    def margins_on(self, points: Dataset) -> np.ndarray:
        return evaluate_on_host(self.model, self.params, points).margins

    @property
    def y(self) -> np.ndarray:
        return self._training.y

    @property
    def margins(self) -> np.ndarray:
        return self.sample.margins

    @property
    def losses(self) -> np.ndarray:
        return (self.margins <= 0).astype(float)

    @property
    def rounding(self) -> str:
        return ""

    @property
    def weights(self) -> dict[str, Any]:
        return weight_leaves(self.params, "params")

    @property
    def init_weights(self) -> dict[str, Any]:
        return weight_leaves(self.init_params, "init_params")

    @property
    @once
    def graph(self) -> Graph:
        return mlp_graph(self.params)

    @property
    @once
    def init_graph(self) -> Graph:
        return mlp_graph(self.init_params)


def measure_network(
    source: Source, result: TrainResult, initial: Params, sample: Dataset, test: Dataset
) -> dict[str, Any]:
    """A run's row, less its identity. A cell with no value is None, and `note` says why."""
    fields = ("status", "n_train", "epochs", "best_epoch")
    row = {field: getattr(result, field) for field in fields} | dict.fromkeys(MEASURED)
    if result.status == "diverged":
        return row | {"note": f"diverged in epoch {result.epochs}"}

    config = source.config
    training, validation = sample.split(result.n_train)
    context = RunContext(source, result.params, initial, training)
    entries: list[Entry] = [
        *([] if source.dependent else _BOUNDS),
        *_MEASURES,
        *_run_measures(source, training, test),
    ]
    # The initial weights come from a seed, and the source has examined its points.
    assumed = Assumptions(
        config.delta, natural_repeats=not source.guarded, pretrained=True, examine_inputs=False
    )
    measured = {}
    for found in tabulate(context, entries, assumed)[0]:
        measured[found.name] = found.value
        if found.kind == "certificate":
            measured[f"{found.name}_log10"] = found.log10

    (ids,) = row_ids(sample.x, natural_repeats=not source.guarded)
    seen, unseen = np.split(ids, [result.n_train])
    repeats, twins = find_repeats(seen, training.y), find_repeats(unseen, validation.y, seen)
    if held_out := len(validation.y):
        limit = functools.partial(
            bounds.checkpoint_certificate, epoch=result.best_epoch, delta=config.delta
        )
        wrong = ~(context.margins_on(validation) > 0)
        measured["validation_error"] = float(wrong.mean())
        if not source.dependent:
            measured["checkpoint_certificate"] = twins.largest(limit, wrong)
    notes = {
        f"no certificates: {source.dependent}": source.dependent,
        "the rule had not stopped at the epoch limit": result.status == "epoch_limit",
        "no checkpoint certificate: no points were held out": not held_out,
        "no terms at the median margin: it is not positive": measured["median_margin"] <= 0,
        "no Rademacher term or certificate: they are for two layers": config.depth != 2,
        "no VC certificate: it is for two classes": source.classes > 2,
        "no bad sample: it is for the spheres, without label noise": "witness_error"
        not in measured,
        "a term or norm overflowed": math.inf in measured.values()
        or math.isnan(measured["covering_fixed"]),
    }
    row |= {name: value if math.isfinite(value) else None for name, value in measured.items()}
    guards = twins.note("validation points"), repeats.note("training points")
    return row | {"note": joined(*(note for note, applies in notes.items() if applies), *guards)}


def term_at(name: str, margin: float | None) -> Measure:
    """A term at a fixed margin, or at the median. The data radius is 1, as in the paper's plots."""
    compute = functools.partial(terms.term_value, name, margin=margin, data_radius=1.0)
    return Measure(f"{name}_{'fixed' if margin else 'median'}", compute, kind="term")


def _run_measures(source: Source, training: Dataset, test: Dataset) -> list[Measure]:
    """The measures that depend on a run's settings and on its other points."""
    margin = source.config.margin

    def error(points: Dataset, context: RunContext) -> float:
        return float(np.mean(~(context.margins_on(points) > 0)))

    others = {"test": test, "witness": source.bad_sample(training)}
    return [
        *(term_at(name, at) for name in TERMS for at in (margin, None)),
        Measure("share_below_margin", lambda context: np.mean(context.margins < margin)),
        *(
            Measure(f"{name}_error", functools.partial(error, points))
            for name, points in others.items()
            if points and len(points.y)
        ),
    ]
