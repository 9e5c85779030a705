"""A report from a model's outputs alone, for a system that cannot be imported."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import float64, jit_by_jaxpr
from uc_jax._tracing import host_only
from uc_jax.bounds.certificates import HOLD_OUT, Assumptions
from uc_jax.bounds.reporting import reading_aids
from uc_jax.bounds.rows import Entry, tabulate
from uc_jax.bounds.table import Report
from uc_jax.data.column_guards import training_sample
from uc_jax.data.formats.columns import as_numbers, column_key
from uc_jax.data.groups import require_no_groups
from uc_jax.data.inputs import Inputs, as_inputs, in_memory, to_numpy
from uc_jax.data.labels import describe_classes, flat_labels
from uc_jax.data.options import DataOptions, listed_names
from uc_jax.data.points import as_test_points
from uc_jax.data.recipe import Origin, Recipe, TableArray, as_pandas, origin_of, with_named_columns
from uc_jax.data.repeats import Repeats, find_repeats, row_ids
from uc_jax.data.sampled_columns import TableSample
from uc_jax.data.scores import are_probabilities, require_no_labels, score_recipe
from uc_jax.measures import Context
from uc_jax.measures.context import PointScores
from uc_jax.measures.margins import GAP, QUANTILES, TEST_ERROR, TRAIN_ERROR
from uc_jax.measures.sample import margins_of


class _GivenOutputs(Context):
    """The context of a function that returns its inputs."""

    @property
    def outputs(self) -> int:
        return self.inputs.shape[1]

    def score(self, name: str, x: Any, y: np.ndarray) -> PointScores:
        logits = _logits(name.replace("x", "logits"), x)
        with float64():
            losses = np.asarray(jit_by_jaxpr(self.loss)(logits, y), float)
        return PointScores(margins_of(logits, y), losses)


class _TestOutputs(_GivenOutputs):
    """The same with no training points: the test points stand in their place too."""

    def repeats(self, natural_repeats: bool) -> list[Repeats]:
        (ids,) = row_ids(self.inputs, natural_repeats=natural_repeats)
        return [find_repeats(ids, self.y)] * 2


@host_only("bounds.margins")
def report_logits(
    logits: Any = None,
    y: Any = None,
    delta: float = 0.05,
    *,
    logits_test: Any = None,
    y_test: Any = None,
    classes: Sequence[Any] | None = None,
    natural_repeats: bool = False,
    keep_columns: Sequence[str] = (),
) -> Report:
    """Computes the errors, the margins and the hold-out certificate from a model's outputs.

    Give the training points' outputs, the test points', or both. Only the test points give a
    certificate.

    A frame's columns are matched to the classes by the class in their names (`prob_Cat`, `cat`), in
    any letter case, or by the number (`logit_0`, `V1`). Beside such columns, others such as `epoch`
    or `pred` are left out, with a note, as text always is. Logits are taken before probabilities.
    Columns with other names are taken in the classes' order, and are refused if one is named like
    `epoch` or `confidence` or repeats the label, or if there are more than classes. Test rows are
    refused if a column that is left out groups them, with each other or with the training rows.

    Args:
        logits: the outputs on the training points, of shape (n, classes). With shape (n,), each
            is a logit whose sign is the class. Of rows that sum to 1, the logarithms are taken.
        y: their labels, as for `report`.
        delta: the probability with which the certificate may be false.
        logits_test: the outputs on points that had no part in training or in choosing the model.
        y_test: their labels.
        classes: the label of each logit, where the labels do not tell.
        natural_repeats: vouches that equal rows come from independent draws, as a decision tree's
            outputs do. Without it they count as repeated points (docs/guards.md).
        keep_columns: a frame's other columns that seem to group the rows, and do not.

    Returns:
        The table. Its margins are the training points'. Without those they are the test points',
        in the rows `test_margin_q00` and so on.

    Raises:
        InputError: if the arrays do not fit, if a column is no score, or if a single one holds
            probabilities.

    Examples:
        >>> table = report_logits(logits_test=np.linspace(-1, 9, 100), y_test=np.ones(100))
        >>> print(f"{table['test_error'].value:.2f} {table['holdout_certificate'].value:.3f}")
        0.10 0.164
    """
    if (logits is None) != (y is None) or (logits_test is None) != (y_test is None):
        raise InputError("each array of logits needs its labels")
    if logits is None and logits_test is None:
        raise InputError("give logits, logits_test or both")
    # A network's outputs on its training points have another law than on test points.
    delta = _checks.real("delta", delta, 1e-300, 1)
    assumed = Assumptions(delta, natural_repeats, examine_inputs=False)
    train, names, seen = _scores("logits", logits, y, classes, [], ())
    test, _, held_out = _scores("logits_test", logits_test, y_test, classes, names, keep_columns)
    if train is not None and test is not None and train.shape[1:] != test.shape[1:]:
        raise InputError(f"logits has {train.shape[1]} columns, but logits_test {test.shape[1]}")
    if held_out:
        _require_new_groups(held_out, seen)
    kind, points = (_TestOutputs, (test, y_test)) if train is None else (_GivenOutputs, (train, y))
    context = kind(lambda _, x: x, {}, *points, x_test=test, y_test=y_test, classes=classes)
    entries: list[Entry] = [HOLD_OUT, *[TEST_ERROR] * (test is not None)]
    if train is not None:
        as_test_points(context.points, context.test_points, natural_repeats=natural_repeats)
        entries += [TRAIN_ERROR, *[GAP] * (test is not None), *QUANTILES]
    else:
        context.test_inputs = context.inputs
        entries += [dataclasses.replace(x, name=f"test_{x.name}") for x in QUANTILES]
    rows, results, curves = tabulate(context, entries, assumed)
    facts = {
        "data": f"the outputs on {context.n:,} {'test' if train is None else 'training'} points",
        "labels": describe_classes(context.classes, context.outputs),
        **reading_aids(context, rows),
    }
    return Report(tuple(rows), facts, context.margins.copy(), curves, results)


def _scores(
    name: str,
    logits: Any,
    y: Any,
    classes: Sequence[Any] | None,
    known: list[str],
    keep: Sequence[str],
) -> tuple[Any, list[str], TableSample | None]:
    """One column for each class, any names that they have, and a sample with the other columns.

    Those `known` keep their order.
    """
    if logits is None:
        return None, [], None
    if np.ndim(logits) not in (1, 2):
        raise InputError(f"logits must have shape (points, classes), not {tuple(np.shape(logits))}")
    labels = flat_labels(f"the labels of {name}", y)
    # A file's columns were picked as it was read.
    if hasattr(logits, "columns"):
        logits = _of_frame(name, with_named_columns(logits), labels, classes, known, keep)
    array, origin = to_numpy(logits), origin_of(logits)
    array = array[:, None] if array.ndim == 1 else array
    keys = origin.recipe.inputs if origin and origin.recipe.named else []
    if known and set(known) == set(keys):
        array, keys = array[:, [keys.index(key) for key in known]], known
    array = as_inputs(name, array).source
    # A log-probability may be minus infinity.
    array = np.maximum(array, -1e30, dtype=float) if array.dtype.kind == "f" else array
    if len(array) != len(labels):
        return array, keys, None
    require_no_labels(name, array, labels)
    return array, keys, origin and training_sample(name, TableArray.of(array, origin), labels)


def _of_frame(
    name: str,
    frame: Any,
    y: np.ndarray,
    classes: Sequence[Any] | None,
    known: list[str],
    keep: Sequence[str],
) -> TableArray:
    keys = list(map(column_key, frame.columns))
    # Letter case counts only where it tells the columns apart.
    keys = keys if len(set(keys)) == len(keys) else list(map(str, frame.columns))
    table = as_pandas(frame).set_axis(keys, axis=1).reset_index(drop=True)
    recipe = Recipe.of(name, keys, DataOptions(keep_columns=listed_names(keep)))
    if known and set(known) <= set(keys):
        recipe = dataclasses.replace(recipe, dropped=tuple(recipe.without(known)))
    else:
        recipe = score_recipe(name, recipe, table, y, classes)
    scores = as_numbers(name, table[recipe.inputs]).to_numpy(float)
    return TableArray.of(scores, Origin(name, recipe, table[list(recipe.dropped)]))


def _require_new_groups(test: TableSample, train: TableSample | None) -> None:
    """Refuses test rows that a left-out column groups with each other, or with training rows."""
    require_no_groups(test, among=test.origin.recipe.dropped)
    if not train or train.y is None or test.y is None:
        return
    origin = test.origin._replace(where=f"{train.origin.where} and {test.origin.where}")
    places, first, second = np.intersect1d(train.places, test.places, return_indices=True)
    for name in test.cells.columns.intersection(train.cells.columns):
        # Training rows may have groups of their own.
        shared = train.cells[name].astype(str).isin(test.cells[name].astype(str)).to_numpy()
        numbers = np.vstack([train.numbers[shared][:, first], test.numbers[:, second]])
        cells = pd.concat([train.cells.loc[shared, [name]], test.cells[[name]]])
        y = np.append(train.y[shared], test.y)
        require_no_groups(TableSample(origin, numbers, places, cells, y), among=[name])


def _logits(name: str, inputs: Inputs) -> np.ndarray:
    logits = in_memory(name, Inputs(inputs.source, np.dtype(float)))
    if logits.shape[1] == 1 and 0 <= logits.min() <= logits.max() <= 1:
        raise InputError(
            f"{name} has one column, from 0 to 1, like a probability: subtract the threshold from "
            "it, or give a column for each class"
        )
    if are_probabilities(logits):
        logits = np.log(np.maximum(logits, np.finfo(np.float32).smallest_subnormal, dtype=float))
    return logits
