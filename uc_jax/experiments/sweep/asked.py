"""The measures that a sweep is asked for, beside its default columns.

A run's row keeps their results, and for a user's measure the hash of the code that gave them.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from uc_jax._checks import InputError
from uc_jax.bounds import rows
from uc_jax.measures import Context, Measure
from uc_jax.measures.measure import joined
from uc_jax.runs.digests import digest
from uc_jax.runs.measuring import as_measures, measured

Row = dict[str, Any]


class Asked:
    """The `measures` of `run_sweep`, checked.

    Args:
        measures: as `run_sweep` takes them.
        given: the columns that every run has. Asking for one only gives it a curve.
        reserved: the table's other columns, whose names a measure cannot have.
        certificate: makes the measure of a certificate that is not among those `given`.

    Attributes:
        names: those of all that were asked for, in order.
    """

    def __init__(
        self,
        measures: Any,
        given: Collection[str],
        reserved: Collection[str],
        certificate: Callable[[Any], Measure],
    ) -> None:
        wanted = as_measures(() if measures is None else measures)
        wanted = [x.strip().lower() if isinstance(x, str) else x for x in wanted]
        names = (x.partition(":")[0] if isinstance(x, str) else x.name for x in wanted)
        self.names = list(dict.fromkeys(names))
        self._measures: dict[str, tuple[Measure, str]] = {}
        others = [x for x in wanted if x not in given]
        for entry in rows.chosen(others) if others else ():
            is_own = not rows.is_built_in(entry)
            if entry.name in reserved or (is_own and entry.name in given):
                raise InputError(f"the table has a column {entry.name!r}: rename your measure")
            if entry.name not in given:
                measure = entry if isinstance(entry, Measure) else certificate(entry)
                self._measures[entry.name] = measure, digest(measure.compute) if is_own else ""

    def lacking(self, row: Row) -> list[Measure]:
        """Those that a stored run has no result of, or one from other code."""
        results, codes = row.get("measures", {}), row.get("measure_code", {})
        return [
            measure
            for name, (measure, code) in self._measures.items()
            if row["status"] != "diverged"
            and (name not in results or codes.get(name, [""])[0] != code)
        ]

    def added_to(self, row: Row, context: Callable[[], Context]) -> Row:
        """The row, with the results that it lacks."""
        if not (lacking := self.lacking(row)):
            return row
        found, codes = measured(context(), lacking), dict(row.get("measure_code", {}))
        for name, results in found.items():
            codes.pop(name, None)
            if code := self._measures[name][1]:
                if clash := (results.keys() - {name}) & row.keys():
                    raise InputError(f"the table has a column {min(clash)!r}: rename {name!r}")
                # A failure may pass, so the next call tries again.
                failed = any(reason.startswith("failed") for *_, reason in results.values())
                codes[name] = ["failed" if failed else code, time.time()]
        return row | {"measures": row.get("measures", {}) | found, "measure_code": codes}


def failures(stored: Iterable[Row], names: Iterable[str]) -> list[str]:
    """A sentence for each of these measures that raised an exception in some run."""
    results, found = [row["measures"] for row in stored if "measures" in row], []
    for name in names:
        reasons = [cell[2] for row in results for cell in row.get(name, {}).values()]
        if failed := [reason for reason in reasons if reason.startswith("failed")]:
            found.append(f"in {len(failed)} of {len(results)} runs, the measure {name} {failed[0]}")
    return found


def columns_of(stored: Iterable[Row], names: Iterable[str]) -> tuple[str, ...]:
    """The columns of these measures. One of each layer has none under its own name."""
    results, columns = [row.get("measures", {}) for row in stored], list[str]()
    for name in names:
        cells = [(x, cell[0]) for row in results for x, cell in row.get(name, {}).items()]
        has_values = any(value != "nan" for _, value in cells)
        columns += [x for x, value in cells if x != name or value != "nan" or not has_values]
        columns += [name] * (not cells)
    return tuple(dict.fromkeys(columns))


def with_columns(row: Row, names: Iterable[str] | None = None) -> Row:
    """A stored row as a row of the table, with the results of these measures, or of all."""
    results = row.get("measures", {})
    cells = {name: x for name, x in row.items() if name not in ("measures", "measure_code")}
    for measure in results if names is None else names:
        for name, (value, error, reason) in results.get(measure, {}).items():
            cells[name] = None if math.isnan(float(value)) else float(value)
            cells |= {f"{name}_stderr": float(error)} if error != "nan" else {}
            cells["note"] = joined(cells["note"], reason and f"{name}: {reason}")
    return cells


def from_latest_code(stored: list[Row]) -> list[Row]:
    """The rows without the results of a user's measure that was edited, and computed since."""
    entries = (entry for row in stored for entry in row.get("measure_code", {}).items())
    by_time = sorted(entries, key=lambda entry: entry[1][1])
    latest = {name: code for name, (code, _) in by_time if code != "failed"}

    def current(row: Row) -> Row:
        codes = row.get("measure_code", {})
        stale = {
            name for name, (code, _) in codes.items() if code not in (latest.get(name), "failed")
        }
        return row | {
            "measures": {x: z for x, z in row.get("measures", {}).items() if x not in stale}
        }

    return [*map(current, stored)]
