"""The columns of the sweep's table, each a measure or a certificate of the catalogue."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import flax.linen as nn
import jax
import numpy as np

from uc_jax import bounds
from uc_jax._keys import identity_key
from uc_jax.bounds.certificates import CERTIFICATES, Assumptions, Bound
from uc_jax.bounds.holdout import hold_out
from uc_jax.bounds.rows import Entry, tabulate
from uc_jax.data import Dataset
from uc_jax.data.inputs import as_inputs
from uc_jax.data.points import Points
from uc_jax.data.repeats import Repeats, find_repeats, row_ids
from uc_jax.experiments.sweep.config import SweepConfig
from uc_jax.experiments.sweep.sources import SweepSource, points_digest
from uc_jax.measures import Context, Measure, NotApplicable, terms
from uc_jax.measures.margins import QUANTILES
from uc_jax.measures.measure import joined
from uc_jax.measures.norms import KERNEL_DISTANCE, LAYER_NORMS
from uc_jax.networks import MLP, inference_fn
from uc_jax.networks.mlp import Params
from uc_jax.networks.statistics import path_name
from uc_jax.runs.digests import digest
from uc_jax.runs.folder import Record
from uc_jax.runs.grid import RunArrays
from uc_jax.runs.laws import Spheres, padded_shape
from uc_jax.runs.measuring import BATCH_SIZE, SiblingContext
from uc_jax.runs.scoring import misclassified
from uc_jax.runs.weights import OWN_MODEL
from uc_jax.training import TrainResult
from uc_jax.training.batches import padded
from uc_jax.training.steps import widened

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


ContextOf = Callable[[RunArrays, Params], Context]


class RunContext(SiblingContext):
    """The context of a run as `bounds.report` would make it. Its arrays are copies.

    Args:
        first: as for `SiblingContext`.
        seed: what the random key of the measures is derived from.
        with_test: whether it has the test points.
    """

    def __init__(
        self,
        source: SweepSource,
        first: list[Any],
        arrays: RunArrays,
        params: Params,
        seed: tuple[Any, ...],
        with_test: bool,
    ) -> None:
        def points(part: Dataset, size: int) -> Points:
            x, y = _unpadded(arrays, part, size)
            return Points(as_inputs("x", x.copy()), y.copy())

        self.source, run = source, arrays.run
        trained, initial = jax.tree.map(np.array, (params, arrays.initial))
        given = inference_fn(run.method.model), trained, points(arrays.sample, run.n_train), None
        test = points(arrays.test, run.test.size) if with_test else None
        key = identity_key(*seed)
        super().__init__(first, *given, initial, x_test=test, key=key, batch_size=BATCH_SIZE)


def record_of(
    source: SweepSource,
    context_of: ContextOf,
    bad_sample: Callable[[Dataset], Dataset] | None,
    arrays: RunArrays,
    result: TrainResult,
) -> Record:
    """A run's default columns and weights. A cell with no value is None, and `note` says why."""
    run = arrays.run
    row = {name: getattr(result, name) for name in PROGRESS} | dict.fromkeys(MEASURED)
    if result.status == "diverged":
        row["note"] = f"diverged in epoch {result.epochs}"
    else:
        row |= _measured(source, context_of, bad_sample, arrays, result)
    weights = jax.device_get({"trained": result.params, "initial": arrays.initial})
    if type(run.method.model) is MLP:
        weights = {name: variables["params"] for name, variables in weights.items()}
    else:
        weights = {OWN_MODEL: widened(nn.unbox(weights))}
    stored = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(weights)}
    stored |= {name: np.array(True) for name, applies in source.marks().items() if applies}
    if source.samplers:
        drawn = (arrays.sample, run.sample.size), (arrays.test, run.test.size)
        stored["points"] = np.array(digest(*(points_digest(_unpadded(arrays, *x)) for x in drawn)))
    return Record(row, stored)


class _Share(NamedTuple):
    """The share of so many points that are `marked`. Only `float` waits for the device."""

    marked: jax.Array
    size: int

    def __float__(self) -> float:
        return int(np.count_nonzero(np.asarray(self.marked))) / self.size


def curves_of(config: SweepConfig, context_of: ContextOf) -> dict[str, Any]:
    """The measures that the training curves follow."""
    covering = _term_at("covering", config.margin)

    def test_error(arrays: RunArrays, params: Params) -> SupportsFloat:
        size = arrays.run.test.size
        return _Share(misclassified(arrays.run.method.model, params, arrays.test, 0, size), size)

    def term(arrays: RunArrays, params: Params) -> float:
        found = covering.rows(context_of(arrays, params))[covering.name]
        return math.nan if isinstance(found, NotApplicable) else found.value

    return {"test_error": test_error, covering.name: term}


def as_measure(bound: Bound) -> Measure:
    """A certificate that is no default column, as a measure of a `RunContext`."""

    def compute(context: RunContext) -> Any:
        if reason := context.source.withheld().get(bound.name):
            raise NotApplicable(reason)
        return tabulate(context, [bound], _assumed(context.source, False))[1][bound.name]

    return Measure(bound.name, compute)


def _assumed(source: SweepSource, is_mlp: bool) -> Assumptions:
    """The source has examined its points, and an `MLP`'s initial weights come from a seed."""
    delta, natural_repeats = source.config.delta, not source.guarded
    return Assumptions(delta, natural_repeats, pretrained=is_mlp, examine_inputs=False)


def _unpadded(arrays: RunArrays, points: Dataset, size: int) -> Dataset:
    """The first so many of a run's padded points, on the host."""
    x, y = jax.device_get(points)
    return Dataset(x[:size, : arrays.run.sample.point_shape[0]], y[:size])


def _measured(
    source: SweepSource,
    context_of: ContextOf,
    bad_sample: Callable[[Dataset], Dataset] | None,
    arrays: RunArrays,
    result: TrainResult,
) -> dict[str, Any]:
    config, run, n, m = source.config, arrays.run, result.n_train, arrays.run.sample.size
    model = run.method.model
    parts = {
        "train": (arrays.sample, 0, n),
        "validation": (arrays.sample, n, m),
        "test": (arrays.test, 0, run.test.size),
    }
    if bad_sample:
        bad = bad_sample(_unpadded(arrays, arrays.sample, n))
        parts["witness"] = padded(bad, padded_shape(len(bad.y), bad.x.shape[1:])[0]), 0, len(bad.y)
    # Nagarajan and Kolter's bad sample needs each label to name its sphere.
    elif isinstance(law := run.sample.law, Spheres) and not config.label_noise:
        parts["witness"] = law.swapped(arrays.sample), 0, n
    # The device counts these errors while the host computes the norms.
    wrong = {name: misclassified(model, result.params, *parts[name]) for name in parts}
    measured, notes = _from_the_catalogue(source, context_of(arrays, result.params), model)
    wrong = jax.device_get(wrong)
    for name, (_, start, stop) in parts.items():
        if start < stop:
            measured[f"{name}_error"] = float(wrong[name][start:stop].mean())

    x, y = _unpadded(arrays, arrays.sample, m)
    (ids,) = row_ids(x, natural_repeats=not source.guarded)
    repeats, twins = find_repeats(ids[:n], y[:n]), find_repeats(ids[n:], y[n:], ids[:n])
    if n < m and not source.dependent:
        limit = functools.partial(
            bounds.checkpoint_certificate, epoch=result.best_epoch, delta=config.delta
        )
        measured["checkpoint_certificate"] = twins.largest(limit, wrong["validation"][n:m])
    refuted = []
    if source.samplers or type(model) is not MLP:
        refuted = _refuted(measured, wrong["test"][: run.test.size], config.delta)
        measured |= {
            f"{name}{ending}": math.nan
            for name in refuted
            for ending in ("", "_log10")
            if f"{name}{ending}" in measured
        }
    notes = {
        f"no certificates: {source.dependent}": source.dependent,
        f"no {', '.join(refuted)}: the test points contradict it, so the points are not i.i.d. or "
        "the model has seen them": refuted,
        "the rule had not stopped at the epoch limit": result.status == "epoch_limit",
        "no checkpoint certificate: no points were held out": n == m,
        "no terms at the median margin: it is not positive": measured["median_margin"] <= 0,
        **notes,
        "no bad sample: it is for the spheres, without label noise": "witness" not in parts,
    }
    row = {name: value if math.isfinite(value) else None for name, value in measured.items()}
    guards = twins.note("validation points"), repeats.note("training points")
    return row | {"note": joined(*(note for note, applies in notes.items() if applies), *guards)}


def _from_the_catalogue(
    source: SweepSource, context: Context, model: Any
) -> tuple[dict[str, float], dict[str, Any]]:
    """The norms, terms and certificates, and notes on them, each with whether it applies."""
    margin, is_mlp = source.config.margin, type(model) is MLP
    entries: list[Entry] = [
        *([] if source.dependent else _BOUNDS),
        *_MEASURES,
        *(_term_at(name, at) for name in TERMS for at in (margin, None)),
        Measure("share_below_margin", lambda context: np.mean(context.margins < margin)),
    ]
    rows, results, _ = tabulate(context, entries, _assumed(source, is_mlp))
    measured, lacking = {}, collections.defaultdict(list)
    for row in rows:
        if isinstance(found := results[row.name], NotApplicable):
            if row.name in MEASURED and not row.name.endswith("_median"):
                lacking[found.reason].append(row.name.replace("_fixed", " term"))
            continue
        measured[row.name] = row.value
        if row.kind == "certificate":
            measured[f"{row.name}_log10"] = row.log10
    notes: dict[str, Any] = {f"no {', '.join(x)}: {reason}": True for reason, x in lacking.items()}
    if is_mlp and model.depth > 1:
        notes = {
            "no Rademacher term or certificate: they are for two layers": model.depth != 2,
            "no VC certificate: it is for two classes": model.outputs > 2,
        }
    overflows = math.inf in measured.values() or math.isnan(measured.get("covering_fixed", 0))
    return measured, notes | {"a term or norm overflowed": overflows}


def _refuted(measured: dict[str, float], wrong: np.ndarray, delta: float) -> list[str]:
    """The certificates that are below what these test errors show the true error to be."""
    least = hold_out(wrong, Repeats(*np.zeros((2, len(wrong)), bool)), delta).least
    return [x for x, value in measured.items() if x.endswith("_certificate") and value < least]


def _term_at(name: str, margin: float | None) -> Measure:
    """A term at a fixed margin, or at the median. The data radius is 1, as in the paper's plots."""
    compute = functools.partial(terms.term_value, name, margin=margin, data_radius=1.0)
    return Measure(f"{name}_{'fixed' if margin else 'median'}", compute, kind="term")
