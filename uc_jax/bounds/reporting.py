"""One call from a trained network and its data to a table of bounds."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from uc_jax import _checks
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.bounds.certificates import CERTIFICATES, Assumptions, Bound
from uc_jax.bounds.chance import baseline_of, diagnose
from uc_jax.bounds.rows import chosen, tabulate
from uc_jax.bounds.table import WARNING, Report, Row
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.labels import describe_classes
from uc_jax.data.points import as_points, as_test_points, describe_point
from uc_jax.measures import DEFAULT, Context, Measure, NotApplicable
from uc_jax.measures.context import Progress
from uc_jax.measures.flatness import FLATNESS
from uc_jax.measures.margins import GAP, TEST_ERROR, TRAIN_ERROR
from uc_jax.measures.norms import LAYER_NORMS
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.mlp import Params

_ASSUMED = (
    "what the data cannot show: the points are independent draws from one law, with no hidden "
    "groups or noisy copies; the architecture, the initial weights and any scaling were fixed "
    "without them; no test point helped to train or choose the model; and whatever an option "
    "vouches for"
)


@host_only("bounds.margins, bounds.path_norm or a term, such as bounds.covering_term")
@on_one_device
def report(
    apply_fn: ApplyFn,
    params: Params,
    x: Any,
    y: Any,
    init_params: Params | None = None,
    delta: float = 0.05,
    *,
    x_test: Any = None,
    y_test: Any = None,
    classes: Sequence[Any] | None = None,
    margin: float | None = None,
    margin_quantile: float = 0.5,
    flatness: bool = True,
    key: jax.Array | None = None,
    batch_size: int | None = None,
    natural_repeats: bool = False,
    pretrained: bool = False,
    statistics: Sequence[str] | None = None,
    measures: Iterable[str | Measure] | None = None,
    progress: Progress | None = None,
    keep_columns: Sequence[str | int] = (),
) -> Report:
    """Computes the measures, terms and certificates of a trained classifier.

    It cannot be traced. A second call on the same architecture and shapes compiles nothing.

    The certificates assume i.i.d. points, and that the architecture, the numbers written in
    `apply_fn`, and `init_params` were all fixed without looking at them. Where the data shows
    otherwise, they rise to a figure that is still safe or have none, and their notes say why
    (docs/guards.md).

    Args:
        apply_fn: `apply_fn(params, batch)` gives logits in inference mode, as a Flax model's
            `apply` does. With one logit, its sign is the class. Or a module of linen, nnx, Equinox
            or PyTorch (docs/frameworks.md).
        params: the trained parameter tree, with any running statistics. None takes a module's own.
        x: the training inputs, of shape (n, ...), or a dict or tuple of several. Only a batch is
            read at a time, so they may be memory maps. With `y=None`, a loader of batches.
        y: class indices, -1 and 1, 1 to K, text, or one-hot rows.
        init_params: the initial weights, or the module that has them. Without them, distances are
            from zero.
        delta: the probability with which each certificate, on its own, may be false.
        x_test: inputs that had no part in training or in choosing the model.
        y_test: their labels.
        classes: the label of each logit, where `y` does not tell. Text is taken in sorted order.
        margin: the γ of the terms. By default it is the training margins' `margin_quantile`.
        margin_quantile: a level from 0 to 1.
        flatness: whether to compute the two flatness measures, which are the slowest.
        key: the random key of their noise.
        batch_size: the most points at a time: by default 512 on a CPU and 4096 on an accelerator.
            It changes memory, and no result beyond rounding.
        natural_repeats: vouches that equal rows are independent draws. Without it, a test point
            that equals a training point counts as an error, and copies do not add to n.
        pretrained: vouches that `init_params` never saw these points. Without it, they are no
            reference for a certificate if they classify the points or hold trained statistics.
        statistics: the names of the running statistics in `params`, or patterns such as `*/mu`.
            By default the framework's marks tell, or the names `moving_*` and `running_*`.
        measures: what to compute, and nothing else is: names from docs/measures.md, which has
            the certificates too, or your own `measures.Measure` objects. By default it is every
            certificate and `measures.DEFAULT`.
        progress: is called with a stage's name, its steps that are done, and their total.
        keep_columns: columns of `x` that are real inputs or ordinary categories, though they seem
            to number, sort or group the rows: a frame's names, or a matrix's positions.

    Returns:
        The table. A row that does not apply has no value, and its note says why. A measure of
        your own that raises an exception gets such a row too.

    Raises:
        InputError: if the model, the data or a name cannot be used.

    Examples:
        >>> x, y, w = np.float32([[1, 0], [0, 2], [3, 0]]), [0, 1, 1], np.eye(2, dtype=np.float32)
        >>> mean = Measure("mean_margin", lambda context: context.margins.mean())
        >>> table = report(lambda w, x: x @ w, w, x, y, measures=["train_error", mean])
        >>> print(f"{table['train_error'].value:.2f} {table['mean_margin'].value:.2f}")
        0.33 0.00
    """
    entries = chosen([*(x.name for x in CERTIFICATES), *DEFAULT] if measures is None else measures)
    assumed = Assumptions(_checks.real("delta", delta, 1e-300, 1), natural_repeats, pretrained)
    points = as_points(x, y, keep_columns=keep_columns)
    certifies = any(isinstance(entry, Bound) for entry in entries)
    test = as_test_points(points, x_test, y_test, natural_repeats=natural_repeats or not certifies)
    context = Context(
        apply_fn,
        params,
        points,
        None,
        init_params,
        x_test=test,
        classes=classes,
        margin=margin,
        margin_quantile=margin_quantile,
        key=key,
        batch_size=batch_size,
        statistics=statistics,
        progress=progress,
    )
    if certifies:
        guard_columns(points, test)
    # Bad input is refused here, and not in the row of whichever measure meets it first.
    _ = context.init_classifier, context.y, test is None or context.y_test
    rows, results, curves = tabulate(
        context, entries, assumed, skipped=() if flatness else FLATNESS, forgiving=True
    )
    if measures is None:
        optional = TEST_ERROR.name, GAP.name, *LAYER_NORMS
        absent = {name for name in optional if isinstance(results.get(name), NotApplicable)}
        rows = [row for row in rows if row.name not in absent]
    has_run = curves or context.has_computed("margins") or context.has_computed("losses")
    margins = context.margins.copy() if has_run else np.empty(0)
    facts = _facts(context) | reading_aids(context, rows)
    if error := next((row.value for row in rows if row.name == TRAIN_ERROR.name), 0):
        warning = diagnose(context.classifier, context.inputs, context.y, context.classes, error)
        facts |= {WARNING: warning} if warning else {}
    return Report(tuple(rows), facts, margins, curves, {x.name: results[x.name] for x in rows})


def reading_aids(context: Context, rows: Sequence[Row]) -> dict[str, str]:
    """The facts to read errors and certificates by: a constant's error, and the assumptions."""
    errors = f"{baseline_of(context.y):.4f} of the points"
    if context.test_points and context.test_inputs is not context.inputs:
        errors += f", and {baseline_of(context.y_test):.4f} of the test points"
    facts = {"baseline": f"always giving the commonest class errs on {errors}"}
    return facts | ({"assumed": _ASSUMED} if any(x.kind == "certificate" for x in rows) else {})


def _facts(context: Context) -> dict[str, str]:
    facts = {"network": _describe(context)} if context.has_computed("graph") else {}
    return facts | {
        "data": f"{context.n:,} points of shape {describe_point(context.inputs)}",
        "labels": describe_classes(context.classes, context.outputs),
    }


def _describe(context: Context) -> str:
    try:
        return context.graph.describe()
    except NotApplicable as error:
        return f"not read: {error.reason}"
