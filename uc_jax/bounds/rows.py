"""Picks measures and certificates by name, and computes a row for each."""

import difflib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax.bounds.certificates import CERTIFICATES, Assumptions, Bound, HeldOutLimit
from uc_jax.bounds.class_rows import CLASS_CERTIFICATES
from uc_jax.bounds.formulas import Curve
from uc_jax.bounds.table import LAYER_ROW, MEANINGS, Row
from uc_jax.measures import ALL, DEFAULT, ON_REQUEST, Context, Measure, NotApplicable, Value
from uc_jax.measures.margins import GAP, TEST_ERROR, TEST_QUANTILES, TRAIN_ERROR
from uc_jax.measures.measure import REASONS, WITH_SETTINGS, joined, with_settings
from uc_jax.measures.norms import LAYER_NORMS
from uc_jax.measures.parameters import PARAMETERS
from uc_jax.measures.spectra import SPECTRA

Entry = Measure | Bound
_ENTRIES: list[Entry] = [*CERTIFICATES, *CLASS_CERTIFICATES, *ALL, *ON_REQUEST, *TEST_QUANTILES]
_CATALOGUE = {entry.name: entry for entry in _ENTRIES}
_OF_LAYERS = LAYER_NORMS | SPECTRA


class _NoValue(NotApplicable):
    """A measure that was turned off, or that failed."""

    @property
    def note(self) -> str:
        return self.reason


def default_names(*, with_test: bool, targets: str | None = None) -> list[str]:
    """What a report computes unless it is told otherwise."""
    held_out, *others = CERTIFICATES
    entries: list[Entry] = [held_out, *CLASS_CERTIFICATES * with_test, *others, *DEFAULT]
    if targets == "tokens":
        entries = [held_out, TEST_ERROR, TRAIN_ERROR, GAP, PARAMETERS[0]]
    return [entry.name for entry in entries]


def chosen(measures: Iterable[str | Measure]) -> list[Entry]:
    """The catalogue's entry for each name, beside the caller's own measures."""
    given = [measures] if isinstance(measures, str | Measure) else list(measures)
    distinct = dict.fromkeys(map(_normalised, given))
    entries = list(dict.fromkeys(map(_entry, distinct)))
    if not entries:
        raise InputError("measures is empty: name at least one")
    names = [entry.name for entry in entries]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two different measures are named {repeated[0]!r}")
    return entries


def tabulate(
    context: Context,
    entries: Sequence[Entry],
    assumed: Assumptions,
    *,
    skipped: Mapping[Any, str] | None = None,
    forgiving: bool = False,
) -> tuple[list[Row], dict[str, Value | NotApplicable], dict[str, Curve]]:
    """The rows in the order of a report, each row's result, and the certificates' curves.

    `skipped` has the note of each measure that is not to be computed. If `forgiving`, an exception
    in a user's measure becomes the note of its row.
    """
    rows: dict[Entry, list[Row]] = {entry: [] for entry in entries}
    results: dict[str, Value | NotApplicable] = {}
    curves: dict[str, Curve] = {}
    # A user's measure runs last, so whatever it does to the context cannot reach a certificate.
    for done, entry in enumerate(sorted(entries, key=is_built_in, reverse=True)):
        context.progress(f"measures: {entry.name}", done, len(rows))
        if isinstance(entry, Bound):
            row, results[entry.name], curve = _certificate(entry, context, assumed)
            rows[entry].append(row)
            curves |= {entry.name: curve} if curve and len(curve.margins) > 1 else {}
            continue
        if skipped and entry in skipped:
            found: dict[str, Value | NotApplicable] = {entry.name: _NoValue(skipped[entry])}
        else:
            found = forgiven(entry, context) if forgiving else entry.rows(context)
        for name, result in found.items():
            if name not in results:
                results[name] = result
                rows[entry].append(_row(name, entry, result))
            elif not is_built_in(entry):
                raise InputError(f"two different measures give a row named {name!r}")

    def place(row: Row) -> tuple[int, int]:
        layer = LAYER_ROW.fullmatch(row.name)
        return list(MEANINGS).index(row.kind), int(layer[1]) if layer else 0

    return sorted(itertools.chain(*rows.values()), key=place), results, curves


class _OneLayer(Measure):
    """The row of one layer, from a built-in measure of all layers."""


def _normalised(wanted: Any) -> Any:
    if not isinstance(wanted, str | Measure):
        raise InputError(f"measures takes names and Measure objects, not {wanted!r}")
    return wanted.strip().lower() if isinstance(wanted, str) else wanted


def _entry(wanted: str | Measure) -> Entry:
    if isinstance(wanted, Measure):
        return wanted
    if wanted in _CATALOGUE:
        return _CATALOGUE[wanted]
    if WITH_SETTINGS.fullmatch(wanted):
        name, *settings = wanted.split(":")
        return with_settings(_entry(name), settings)
    if (row := LAYER_ROW.fullmatch(wanted)) and (measure := _OF_LAYERS.get(row[2])):
        missing = NotApplicable(f"there is no layer {row[1]}")

        def compute(context: Context) -> Value | NotApplicable:
            found = measure.rows(context)
            # A single row is the reason why no layer has a value.
            otherwise = missing if len(found) > 1 else found.get(measure.name, missing)
            return found.get(wanted, otherwise)

        return _OneLayer(wanted, compute, source=measure.source)
    known = [*_CATALOGUE, *(f"layer1_{name}" for name in _OF_LAYERS)]
    near = difflib.get_close_matches(wanted, known, 5) or [x for x in known if wanted in x][:5]
    advice = f"the nearest are {', '.join(near)}" if near else "docs/measures.md lists them all"
    raise InputError(f"there is no measure {wanted!r}: {advice}")


def is_built_in(entry: Entry) -> bool:
    return isinstance(entry, Bound | _OneLayer) or entry in _ENTRIES


def forgiven(measure: Measure, context: Context) -> dict[str, Value | NotApplicable]:
    """The measure's rows. An exception in a user's measure becomes the note of its row."""
    try:
        return measure.rows(context)
    except Exception as error:
        if is_built_in(measure):
            raise
        return {measure.name: _NoValue(f"failed with {_checks.first_line(error)}")}


def _row(name: str, measure: Measure, result: Value | NotApplicable) -> Row:
    row = Row(name, measure.kind, note=result.note, source=measure.source)
    if isinstance(result, NotApplicable):
        return row
    if not math.isnan(result.uncertainty) and "±" not in row.note:
        row = row._replace(note=joined(f"± {result.uncertainty:.2g}", row.note))
    if math.isnan(result.value) and not row.note:
        row = row._replace(note="it gave NaN")
    return row._replace(value=result.value, log10=result.log10, margin=result.margin)


def _certificate(
    bound: Bound, context: Context, assumed: Assumptions
) -> tuple[Row, Value | NotApplicable, Curve | None]:
    row = Row(bound.name, "certificate", source=bound.source)
    try:
        if bound.of_test_points:
            row = _held_out_row(row, bound.of_test_points(context, assumed), assumed.delta)
            return row, Value(row.value, row.note, log10=row.log10), None
        curve, note = bound.compute(context, assumed)
    except REASONS as error:
        reason = NotApplicable(str(error))
        return row._replace(note=reason.note), reason, None
    best = int(curve.log_sizes.argmin())
    log, margin = float(curve.log_sizes[best]), float(curve.margins[best]) or math.nan
    at_margin = "" if math.isnan(margin) else f"at γ = {margin:.3g}"
    row = row._replace(
        value=math.exp(min(log, 0)),
        note=joined("vacuous" * (log >= 0), at_margin, note),
        delta=assumed.delta,
        uncapped=math.exp(log) if log < 709 else math.nan,
        log10=log / math.log(10),
        vacuous=log >= 0,
        margin=margin,
    )
    return row, Value(row.value, row.note, log10=row.log10, margin=margin), curve


def _held_out_row(row: Row, limit: HeldOutLimit, delta: float) -> Row:
    """It is in its loss's units, so it may be above 1, or not positive."""
    value, vacuous = float(limit.value), bool(limit.value >= limit.upper)
    return row._replace(
        value=value,
        note=joined("vacuous" * vacuous, limit.note),
        source=row.source if limit.is_binomial else "after Jang, Jun, Kuzborskij and Orabona 2023",
        delta=delta,
        uncapped=value,
        log10=math.log10(value) if value > 0 else math.nan,
        vacuous=vacuous,
    )
