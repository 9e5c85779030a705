"""A report from a model's outputs alone, for a system that cannot be imported."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uc_jax import _checks, losses
from uc_jax._checks import InputError
from uc_jax._tracing import host_only
from uc_jax.bounds.certificates import HOLD_OUT, Assumptions
from uc_jax.bounds.class_rows import CLASS_CERTIFICATES
from uc_jax.bounds.findings import assemble
from uc_jax.bounds.rows import Entry, tabulate
from uc_jax.bounds.table import Report
from uc_jax.data.column_guards import training_sample
from uc_jax.data.formats.columns import as_numbers, column_key
from uc_jax.data.groups import require_no_groups
from uc_jax.data.inputs import Inputs, as_inputs, in_memory, to_numpy
from uc_jax.data.options import DataOptions, listed_names
from uc_jax.data.prediction_columns import prediction_recipe
from uc_jax.data.recipe import Origin, Recipe, TableArray, as_pandas, origin_of, with_named_columns
from uc_jax.data.sampled_columns import TableSample
from uc_jax.data.scores import are_probabilities, require_no_labels, score_recipe
from uc_jax.data.targets import as_targets
from uc_jax.data.units import as_groups
from uc_jax.losses.targets import refuse_probabilities
from uc_jax.measures import Context
from uc_jax.measures.context import PointScores, as_samples
from uc_jax.measures.margins import GAP, QUANTILES, TEST_ERROR, TEST_QUANTILES, TRAIN_ERROR


class _GivenOutputs(Context):
    """The context of a function that returns its inputs."""

    @property
    def outputs(self) -> int:
        return self.any_inputs.shape[1]

    def score(self, name: str, x: Any, y: np.ndarray) -> PointScores:
        name = name.replace("x", "logits")
        return self._score_outputs(name, _outputs(name, x, self.targets), y)


@host_only("bounds.margins")
def report_logits(
    logits: Any = None,
    y: Any = None,
    delta: float = 0.05,
    *,
    logits_test: Any = None,
    y_test: Any = None,
    loss: losses.Loss | str = "zero_one",
    loss_cap: float | None = None,
    smoothing: float | None = None,
    groups: Any = None,
    groups_test: Any = None,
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

    For a regression, or for several labels, the outputs are the predictions or each label's logit,
    in the target's shape. In a frame they are the columns named like `prediction`, or else all that
    hold numbers. Several are matched to the targets by name (`pred_x`, `pred_y`) or by number.

    Args:
        logits: the outputs on the training points, of shape (n, classes). With shape (n,), each
            is a logit whose sign is the class. Of rows that sum to 1, the logarithms are taken.
        y: their labels, as for `report`.
        delta: the probability with which the certificate may be false.
        logits_test: the outputs on points that had no part in training or in choosing the model.
        y_test: their labels.
        loss: the loss of the errors and of the certificate, as for `report`.
        loss_cap: the cap of "absolute" or "squared". With no training points it must be given.
        smoothing: that of "log".
        groups: each training point's group, or the name of the frame's column that holds them.
        groups_test: the same for the test points. A name in `groups` serves for both.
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
    first, targets = (logits_test, y_test) if logits is None else (logits, y)
    if np.ndim(first) not in (1, 2):
        raise InputError(f"logits must have shape (points, classes), not {tuple(np.shape(first))}")
    kind = losses.declared_targets(loss) or ("classes" if classes is not None else None)
    kind = kind or losses.kind_of_targets(loss, targets, math.prod(np.shape(first)[1:]))
    if isinstance(groups, str) and groups_test is None and logits_test is not None:
        groups, groups_test = None if logits is None else groups, groups
    train = _read("logits", logits, y, groups, kind, classes, [], ())
    known = train.names if train else []
    test = _read(
        "logits_test", logits_test, y_test, groups_test, kind, classes, known, keep_columns
    )
    if train and test and (own := train.x.shape[1]) != test.x.shape[1]:
        raise InputError(f"logits has {own} columns, but logits_test {test.x.shape[1]}")
    if test and test.sample:
        _require_new_groups(test.sample, train and train.sample)
    if kind == "classes" and any(are_probabilities(part.x) for part in (train, test) if part):
        refuse_probabilities(loss)
    if isinstance(loss, losses.Loss):
        loss = dataclasses.replace(loss, targets=kind)
    arrays: list[Any] = [*(train or [None] * 3)[:3], *(test or [None] * 3)[:3]]
    samples = as_samples(*arrays, natural_repeats=natural_repeats, targets=kind)
    options: Any = {"loss": loss, "loss_cap": loss_cap, "smoothing": smoothing, "classes": classes}
    context = _GivenOutputs(lambda _, x: x, {}, samples, **options)
    entries: list[Entry] = [HOLD_OUT, *CLASS_CERTIFICATES, TEST_ERROR] if test else [HOLD_OUT]
    entries += [TRAIN_ERROR, *[GAP] * bool(test), *QUANTILES] if train else TEST_QUANTILES
    rows, results, curves = tabulate(context, entries, assumed)
    count = len(samples.first)
    facts = {"data": f"the outputs on {count:,} {'training' if train else 'test'} points"}
    is_default_cap = losses.needs_cap(loss, loss_cap)
    return assemble(context, assumed, rows, results, curves, facts, is_default_cap=is_default_cap)


class _Outputs(NamedTuple):
    """The outputs `x`, with any `names` that they have, and a `sample` with the other columns."""

    x: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None
    names: list[str]
    sample: TableSample | None


def _read(
    name: str,
    logits: Any,
    y: Any,
    groups: Any,
    kind: str,
    classes: Sequence[Any] | None,
    known: list[str],
    keep: Sequence[str],
) -> _Outputs | None:
    """One column for each class, label or value. Those `known` keep their order."""
    if logits is None:
        if groups is not None:
            raise InputError(f"there are groups for {name}, which is not given")
        return None
    if np.ndim(logits) not in (1, 2):
        raise InputError(f"logits must have shape (points, classes), not {tuple(np.shape(logits))}")
    targets = as_targets(f"the labels of {name}", y, kind)
    if hasattr(logits, "columns"):
        table, groups = _without_groups(name, with_named_columns(logits), groups)
        recipe = Recipe.of(name, list(table), DataOptions(keep_columns=listed_names(keep)))
        if known and set(known) <= set(table):
            recipe = dataclasses.replace(recipe, dropped=tuple(recipe.without(known)))
        elif kind == "classes":
            recipe = score_recipe(name, recipe, table, targets, classes)
        else:
            names = list(map(str, getattr(y, "columns", ())))
            recipe = prediction_recipe(name, recipe, table, targets, names)
        scores = as_numbers(name, table[recipe.inputs]).to_numpy(float)
        logits = TableArray.of(scores, Origin(name, recipe, table[list(recipe.dropped)]))
    array, origin = to_numpy(logits), origin_of(logits)
    array = array[:, None] if array.ndim == 1 else array
    keys = origin.recipe.inputs if origin and origin.recipe.named else []
    if known and set(known) == set(keys):
        array, keys = array[:, [keys.index(key) for key in known]], known
    array = as_inputs(name, array).source
    if len(array) != len(targets):
        raise InputError(f"{name} has {len(array):,} points, but its labels {len(targets):,}")
    groups = None if groups is None else as_groups(f"the groups of {name}", groups, len(array))
    if kind == "classes":
        # A log-probability may be minus infinity.
        array = np.maximum(array, -1e30, dtype=float) if array.dtype.kind == "f" else array
        require_no_labels(name, array, targets)
    sample = origin and training_sample(name, TableArray.of(array, origin), targets, groups)
    return _Outputs(array, targets, groups, keys, sample)


def _without_groups(name: str, frame: Any, groups: Any) -> tuple[pd.DataFrame, Any]:
    """The frame under its columns' keys, and the groups, whose column is taken out of it."""
    keys = list(map(column_key, frame.columns))
    # Letter case counts only where it tells the columns apart.
    key_of: Any = column_key if len(set(keys)) == len(keys) else str
    table = as_pandas(frame).set_axis(list(map(key_of, frame.columns)), axis=1)
    table = table.reset_index(drop=True)
    column = groups if isinstance(groups, str) else getattr(groups, "name", None)
    if isinstance(column, str) and key_of(column) in table:
        ids = table[key_of(column)] if isinstance(groups, str) else groups
        return table.drop(columns=key_of(column)), ids
    if isinstance(groups, str):
        raise InputError(f"{name} has no column {groups!r} for the groups")
    return table, groups


def _require_new_groups(test: TableSample, train: TableSample | None) -> None:
    """Refuses test rows that a left-out column groups with each other, or with training rows."""
    require_no_groups(test, among=test.origin.recipe.dropped)
    if not train or train.y is None or test.y is None:
        return
    origin = test.origin._replace(where=f"{train.origin.where} and {test.origin.where}")
    places, first, second = np.intersect1d(train.places, test.places, return_indices=True)
    # A declared group that is on both sides takes the upper limit instead.
    for name in test.cells.columns.intersection(train.cells.columns).difference(
        [origin.recipe.group]
    ):
        # Training rows may have groups of their own.
        shared = train.cells[name].astype(str).isin(test.cells[name].astype(str)).to_numpy()
        numbers = np.vstack([train.numbers[shared][:, first], test.numbers[:, second]])
        cells = pd.concat([train.cells.loc[shared, [name]], test.cells[[name]]])
        y = np.concatenate([train.y[shared], test.y])
        require_no_groups(TableSample(origin, numbers, places, cells, y), among=[name])


def _outputs(name: str, inputs: Inputs, kind: str) -> np.ndarray:
    logits = in_memory(name, Inputs(inputs.source, np.dtype(float)))
    if kind == "labels" and 0 <= logits.min() <= logits.max() <= 1:
        raise InputError(
            f"{name} runs from 0 to 1, like probabilities, and a label holds where its output is "
            "positive: subtract the threshold, such as 0.5"
        )
    if kind != "classes":
        return logits
    if logits.shape[1] == 1 and 0 <= logits.min() <= logits.max() <= 1:
        raise InputError(
            f"{name} has one column, from 0 to 1, like a probability: subtract the threshold from "
            "it, or give a column for each class"
        )
    if are_probabilities(logits):
        logits = np.log(np.maximum(logits, np.finfo(np.float32).smallest_subnormal, dtype=float))
    return logits
