"""The report of a network's weights, with no data."""

import dataclasses
import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from uc_jax._checks import InputError
from uc_jax.bounds.certificates import Assumptions, Bound
from uc_jax.bounds.rows import chosen, default_names, is_built_in, tabulate
from uc_jax.bounds.table import LAYER_ROW, WARNING, WEIGHTS_ALONE, Report, Row
from uc_jax.measures import Measure, NotApplicable, norms
from uc_jax.measures.spectra import SPECTRA
from uc_jax.measures.weights_alone import NEEDS_DATA, NORMS, RESHAPED, StoredContext, survey
from uc_jax.networks.frameworks import holds_weights
from uc_jax.networks.statistics import describe_statistics
from uc_jax.pretrained.files import open_arrays

_OF_STRUCTURE = *norms.OVER_LAYERS, *norms.PATH_NORMS, norms.KERNEL_DISTANCE, norms.LOG_LIPSCHITZ
_NO_STRUCTURE = f"{NEEDS_DATA}: the network's structure is read by running it on an input"
_CONVOLUTIONS = (
    "with no input size, a convolution's figures are those of its kernel, reshaped to a matrix "
    f"with a row for each output channel. {RESHAPED}spectral is not the layer's operator norm"
)


def report_weights(
    model: Any, params: Any, init_params: Any, measures: Iterable[Any] | None, **options: Any
) -> Report:
    """`report` with no points. The `options` are those of a `WeightContext`."""
    if params is None and not (holds_weights(model) or isinstance(model, str | os.PathLike)):
        raise InputError(
            "with no data, give a module that holds its weights, as in report(module), or the "
            "weights, as in report(None, params)"
        )
    defaults = [x for x in default_names(with_test=False) if x not in norms.LAYER_NORMS]
    defaults += [*NORMS[: 2 if init_params is None else 4], *SPECTRA]
    given = [measures] if isinstance(measures, str | Measure) else measures
    wanted = defaults if given is None else given
    entries = chosen(x.replace(RESHAPED, "") if isinstance(x, str) else x for x in wanted)
    sources = (_opened(x) for x in (model if params is None else params, init_params))
    context = StoredContext(*sources, **options)
    own = {x.name: _of_all_layers(x.name) for x in entries if is_built_in(x)}
    found = survey(context, own.values())
    known, rows, results = [], [], dict[str, Any]()
    for entry in entries:
        if not is_built_in(entry):
            known.append(entry)
        elif own[entry.name] in found.results:
            names = [own[entry.name], *[RESHAPED + own[entry.name]] * (own[entry.name] in NORMS)]
            known += [_constant(entry, name, found.results[name]) for name in names]
        else:
            is_structural = entry in _OF_STRUCTURE or own[entry.name] in norms.LAYER_NORMS
            results[entry.name] = why = NotApplicable(
                _NO_STRUCTURE if is_structural else NEEDS_DATA
            )
            kind: Any = "certificate" if isinstance(entry, Bound) else entry.kind
            rows.append(Row(entry.name, kind, note=why.note, source=entry.source))
    measured, values, *_ = tabulate(context, known, Assumptions(0.05), forgiving=True)  # type: ignore[arg-type]
    results |= values
    # A dense layer has no reshaped kernel.
    measured = [x for x in measured if not (RESHAPED in x.name and math.isnan(x.value))]
    rows = sorted(
        measured + rows, key=lambda row: ("certificate", "term", "measure").index(row.kind)
    )
    facts = {
        WEIGHTS_ALONE: f"{len(found.layers):,} matrices, among {len(context.arrays):,} arrays",
        "left out": context.others
        and f"{len(context.others):,} running statistics, masks or other arrays that are no "
        f"weights, such as {describe_statistics(context.others[:2])}",
        "convolutions": _CONVOLUTIONS * any(RESHAPED in x.name for x in measured),
        WARNING: "; ".join(f"{name!r} {why}" for name, why in list(found.faults.items())[:3])
        + f"; and {len(found.faults) - 3} more arrays have no values" * (len(found.faults) > 3),
    }
    return Report(
        tuple(rows),
        {name: str(fact) for name, fact in facts.items() if fact},
        np.empty(0),
        {},
        {row.name: results[row.name] for row in rows},
        layer_details=tuple(found.layers),
    )


def _of_all_layers(name: str) -> str:
    return row[2] if (row := LAYER_ROW.fullmatch(name)) else name


def _constant(entry: Any, name: str, result: Any) -> Measure:
    """The catalogue's measure, or its row of one layer, with a result that is already known."""
    if row := LAYER_ROW.fullmatch(entry.name):
        missing = NotApplicable(f"there is no layer {row[1]}")
        name, result = f"layer{row[1]}_{name}", [*result.values[int(row[1]) - 1 :], missing][0]
    return dataclasses.replace(entry, name=name, compute=lambda context: result)


def _opened(source: Any) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    if (arrays := open_arrays(source)) is None:
        raise InputError(f"give that file's weights as runs.load_weights({str(source)!r})")
    return arrays
