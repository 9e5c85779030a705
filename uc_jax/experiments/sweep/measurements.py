"""The columns of the sweep's table, each a measure or a certificate of the catalogue."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from uc_jax import bounds
from uc_jax.bounds.certificates import CERTIFICATES, Assumptions
from uc_jax.bounds.rows import Entry, tabulate
from uc_jax.data.repeats import find_repeats, row_ids
from uc_jax.experiments.sweep.sources import SweepSource
from uc_jax.measures import Measure, terms
from uc_jax.measures.margins import QUANTILES
from uc_jax.measures.measure import joined
from uc_jax.measures.norms import KERNEL_DISTANCE, LAYER_NORMS
from uc_jax.networks.mlp import Params
from uc_jax.runs.folder import Record
from uc_jax.runs.grid import RunArrays
from uc_jax.runs.laws import Spheres
from uc_jax.runs.scoring import MLPContext, misclassified
from uc_jax.training import TrainResult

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
# How training went.
PROGRESS = ("status", "n_train", "epochs", "best_epoch")
_BOUNDS = [bound for bound in CERTIFICATES if bound.name != "holdout_certificate"]
# Columns that have another name in the catalogue.
_RENAMED = {
    "median_margin": next(x for x in QUANTILES if x.name == "margin_q50"),
    "distance": LAYER_NORMS["distance_frobenius"],
}
_MEASURES = [
    KERNEL_DISTANCE,
    *(LAYER_NORMS[x] for x in ("spectral", "frobenius", "distance_2_1", "init_spectral")),
    *(dataclasses.replace(measure, name=name) for name, measure in _RENAMED.items()),
]


def record_of(
    source: SweepSource, labels: dict[str, Any], arrays: RunArrays, result: TrainResult
) -> Record:
    """A run's row and weights. A cell with no value is None, and `note` says why."""
    row = labels | {name: getattr(result, name) for name in PROGRESS} | dict.fromkeys(MEASURED)
    if result.status == "diverged":
        row["note"] = f"diverged in epoch {result.epochs}"
    else:
        row |= _measured(source, arrays, result)
    weights = {"trained": result.params["params"], "initial": arrays.initial["params"]}
    marks = {name: np.array(True) for name, applies in source.marks().items() if applies}
    return Record(row, traverse_util.flatten_dict(jax.device_get(weights), sep="/") | marks)


def curves_of(source: SweepSource) -> dict[str, Any]:
    """The measures that the training curves follow."""
    covering = _term_at("covering", source.config.margin)

    def test_error(arrays: RunArrays, params: Params) -> float:
        size = arrays.run.test.size
        wrong = misclassified(arrays.run.method.model, params, arrays.test, 0, size)
        return np.count_nonzero(np.asarray(wrong)) / size

    def term(arrays: RunArrays, params: Params) -> float:
        return covering.compute(MLPContext(arrays, params)).value

    return {"test_error": test_error, covering.name: term}


def _measured(source: SweepSource, arrays: RunArrays, result: TrainResult) -> dict[str, Any]:
    config, run, n, m = source.config, arrays.run, result.n_train, arrays.run.sample.size
    parts = {
        "train": (arrays.sample, 0, n),
        "validation": (arrays.sample, n, m),
        "test": (arrays.test, 0, run.test.size),
    }
    # Nagarajan and Kolter's bad sample needs each label to name its sphere.
    if isinstance(law := run.sample.law, Spheres) and not config.label_noise:
        parts["witness"] = law.swapped(arrays.sample), 0, n
    # The device counts these errors while the host computes the norms.
    wrong = {name: misclassified(run.method.model, result.params, *parts[name]) for name in parts}

    entries: list[Entry] = [
        *([] if source.dependent else _BOUNDS),
        *_MEASURES,
        *(_term_at(name, margin) for name in TERMS for margin in (config.margin, None)),
        Measure("share_below_margin", lambda context: np.mean(context.margins < config.margin)),
    ]
    # The initial weights come from a seed, and the source has examined its points.
    assumed = Assumptions(
        config.delta, natural_repeats=not source.guarded, pretrained=True, examine_inputs=False
    )
    measured = {}
    for found in tabulate(MLPContext(arrays, result.params), entries, assumed)[0]:
        measured[found.name] = found.value
        if found.kind == "certificate":
            measured[f"{found.name}_log10"] = found.log10
    wrong = jax.device_get(wrong)
    for name, (_, start, stop) in parts.items():
        if start < stop:
            measured[f"{name}_error"] = float(wrong[name][start:stop].mean())

    x, y = jax.device_get(arrays.sample)
    (ids,) = row_ids(x[:m, : run.sample.point_shape[0]], natural_repeats=not source.guarded)
    repeats, twins = find_repeats(ids[:n], y[:n]), find_repeats(ids[n:], y[n:m], ids[:n])
    if n < m and not source.dependent:
        limit = functools.partial(
            bounds.checkpoint_certificate, epoch=result.best_epoch, delta=config.delta
        )
        measured["checkpoint_certificate"] = twins.largest(limit, wrong["validation"][n:m])
    notes = {
        f"no certificates: {source.dependent}": source.dependent,
        "the rule had not stopped at the epoch limit": result.status == "epoch_limit",
        "no checkpoint certificate: no points were held out": n == m,
        "no terms at the median margin: it is not positive": measured["median_margin"] <= 0,
        "no Rademacher term or certificate: they are for two layers": config.depth != 2,
        "no VC certificate: it is for two classes": source.classes > 2,
        "no bad sample: it is for the spheres, without label noise": "witness" not in parts,
        "a term or norm overflowed": math.inf in measured.values()
        or math.isnan(measured["covering_fixed"]),
    }
    row = {name: value if math.isfinite(value) else None for name, value in measured.items()}
    guards = twins.note("validation points"), repeats.note("training points")
    return row | {"note": joined(*(note for note, applies in notes.items() if applies), *guards)}


def _term_at(name: str, margin: float | None) -> Measure:
    """A term at a fixed margin, or at the median. The data radius is 1, as in the paper's plots."""
    compute = functools.partial(terms.term_value, name, margin=margin, data_radius=1.0)
    return Measure(f"{name}_{'fixed' if margin else 'median'}", compute, kind="term")
