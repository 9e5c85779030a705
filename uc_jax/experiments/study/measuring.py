"""Measures many networks with shared compiled programs, and keeps the results in their rows."""

import collections
import threading
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from uc_jax._checks import InputError
from uc_jax._files import digest_of
from uc_jax.bounds import rows
from uc_jax.data.inputs import batches
from uc_jax.measures import ALL, Context, Measure, NotApplicable
from uc_jax.measures.context import once
from uc_jax.measures.margins import CROSS_ENTROPY, GAP, TEST_ERROR, TRAIN_ERROR
from uc_jax.measures.sample import stream_margins
from uc_jax.networks.function import Classifier, weight_leaves, with_weights
from uc_jax.networks.mlp import Params

# For each measure, each of its rows' value, standard error, and reason for having no value. The
# numbers are texts, since JSON has no infinity.
Results = dict[str, dict[str, list[str]]]

OUTCOMES = TRAIN_ERROR.name, TEST_ERROR.name, GAP.name, CROSS_ENTROPY.name
# That of the flatness measures, so that they need no program of their own.
_BATCH_SIZE = 256


class Wanted(NamedTuple):
    """The `built_in` measures, whose values are stored, and the user's `own`, which are not."""

    built_in: list[Measure]
    own: list[Measure]

    @classmethod
    def of(cls, measures: Iterable[str | Measure] | None) -> "Wanted":
        found = cls([], [])
        for entry in rows.chosen(ALL if measures is None else measures):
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


class Programs:
    """The latest kinds of network, each with a classifier whose compiled programs others share."""

    def __init__(self) -> None:
        self._first: collections.OrderedDict[Hashable, Classifier] = collections.OrderedDict()
        self._lock = threading.Lock()

    def classifier(self, kind: Hashable, context: Context) -> Classifier:
        with self._lock:
            if (key := (kind, context.batch_size)) not in self._first:
                self._first[key] = context.checked_classifier()
            self._first.move_to_end(key)
            # The programs of one kind take about 100 MB.
            if len(self._first) > jax.local_device_count():
                self._first.popitem(last=False)
            return self._first[key].having(context.params, "params")


class SharedContext(Context):
    """A context with no test points, so that no measure can read them.

    Networks of one `kind` have the same function, and differ only in their weights.
    """

    def __init__(self, programs: Programs, kind: Hashable, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, batch_size=_BATCH_SIZE, **options)
        self._programs, self._kind = programs, kind

    @property
    @once
    def classifier(self) -> Classifier:
        return self._programs.classifier(self._kind, self)


def fixed_leaves(params: Params) -> str:
    """A hash of the leaves that are no weights, which a compiled function holds as constants."""
    return digest_of(jax.tree.leaves(with_weights(params, dict.fromkeys(weight_leaves(params), 0))))


def outcomes(context: Context, x_test: Any, y_test: np.ndarray) -> dict[str, float]:
    """The errors, their gap, and the training loss. `y_test` are class indices."""
    classifier = context.classifier
    parts = batches("x_test", x_test, classifier.batch_size)
    test = float(np.mean(~(stream_margins(classifier.logits, "x_test", parts, y_test) > 0)))
    train = float(np.mean(~(context.margins > 0)))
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
