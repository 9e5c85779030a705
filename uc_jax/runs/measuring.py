"""Computes the catalogue's measures for a run, and keeps the results in its row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax.bounds import rows
from uc_jax.measures import ALL, DEFAULT, JIANG, Context, Measure, NotApplicable
from uc_jax.measures.context import once
from uc_jax.measures.margins import CROSS_ENTROPY, GAP, TEST_ERROR, TRAIN_ERROR
from uc_jax.networks.function import CheckedModel, weight_leaves
from uc_jax.runs.folder import Record

# For each measure, each of its rows' value, standard error, and reason for having no value. The
# numbers are texts, since JSON has no infinity.
Results = dict[str, dict[str, list[str]]]

OUTCOMES = TRAIN_ERROR.name, TEST_ERROR.name, GAP.name, CROSS_ENTROPY.name
# That of the flatness measures, so that they need no program of their own.
BATCH_SIZE = 256
_FAMILIES = {"all": ALL, "default": DEFAULT, "jiang": JIANG}


def as_measures(given: Any) -> list[str | Measure]:
    """Names and `Measure` objects, from those, families, plain functions and nested lists.

    A function gives its name to its measure. A dict names its functions.
    """
    if isinstance(given, str):
        return list(_FAMILIES.get(given.strip().lower(), [given]))
    if isinstance(given, Measure):
        return [given]
    if isinstance(given, Mapping):
        return [Measure(name, compute) for name, compute in given.items()]
    if isinstance(given, Iterable):
        return [measure for each in given for measure in as_measures(each)]
    if not callable(given):
        raise InputError(f"measures takes names, Measure objects and functions, not {given!r}")
    if not (name := getattr(given, "__name__", "")).isidentifier():
        raise InputError("a measure needs a name: give measures.Measure(name, function)")
    return [Measure(name, given)]


class Wanted(NamedTuple):
    """The `built_in` measures, whose values are stored, and the user's `own`, which are not."""

    built_in: list[Measure]
    own: list[Measure]

    @classmethod
    def of(cls, measures: Iterable[str | Measure] | None) -> "Wanted":
        found = cls([], [])
        for entry in rows.chosen(as_measures(ALL if measures is None else measures)):
            if not isinstance(entry, Measure):
                raise InputError(
                    f"{entry.name} is a certificate, and a study ranks measures and terms"
                )
            if entry not in (TEST_ERROR, GAP):
                (found.built_in if rows.is_built_in(entry) else found.own).append(entry)
        if not (found.built_in or found.own):
            raise InputError("nothing computed from test data is ranked: name another measure")
        return found

    def lacking(self, row: dict[str, Any]) -> list[Measure]:
        """Those that a stored run still needs. One that did not finish needs none."""
        done = row.get("measures", {})
        return [x for x in self.built_in if x.name not in done and row["status"] == "ok"]

    def added_to(self, record: Record, context: Context) -> Record:
        """The record, with the built-in measures that it lacks."""
        found = record.row.get("measures", {}) | measured(context, self.lacking(record.row))
        return record._replace(row=record.row | {"measures": found})


class SiblingContext(Context):
    """The context of one of many networks that differ only in their weights, and trace only once.

    Args:
        first: a list that they share, in which the first of them leaves its classifier.
    """

    def __init__(self, first: list[CheckedModel], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # A leaf that is no weight, such as a permutation, is a constant of the traced function.
        is_shared = len(weight_leaves(self.params)) == len(jax.tree.leaves(self.params))
        self._first = first if is_shared else []

    @property
    @once
    def classifier(self) -> CheckedModel:
        if not self._first:
            self._first.append(super().classifier)
        return self._first[0].having(self.params, "params")


def outcomes(context: Context, x_test: Any, y_test: np.ndarray) -> dict[str, float]:
    """The errors, their gap, and the training loss. `y_test` are class indices."""
    train = float(context.losses.mean())
    test = float(context.score("x_test", x_test, y_test).losses.mean())
    # Equal gaps must tie, whatever the rounding of the subtraction.
    values = train, test, round(test - train, 12), float(CROSS_ENTROPY.compute(context))
    return dict(zip(OUTCOMES, values, strict=True))


def measured(context: Context, measures: Sequence[Measure]) -> Results:
    def cells(result: Any) -> list[str]:
        if isinstance(result, NotApplicable):
            return ["nan", "nan", result.note]
        # A term that overflows is still larger than every other.
        overflows = np.isnan(result.value) and result.log10 > 0
        return ["inf" if overflows else repr(result.value), repr(result.uncertainty), ""]

    return {
        measure.name: {name: cells(x) for name, x in rows.forgiven(measure, context).items()}
        for measure in measures
    }
