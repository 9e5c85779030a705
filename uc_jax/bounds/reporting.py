"""One call from a trained network and its data to a table of bounds."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from uc_jax import _checks, losses
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.bounds.certificates import Assumptions, Bound
from uc_jax.bounds.chance import diagnose
from uc_jax.bounds.findings import assemble, no_better_than_a_constant
from uc_jax.bounds.rows import chosen, default_names, tabulate
from uc_jax.bounds.table import WARNING, Report
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.points import as_points, as_test_points, describe_point
from uc_jax.measures import Context, Measure, NotApplicable
from uc_jax.measures.context import Progress
from uc_jax.measures.flatness import FLATNESS
from uc_jax.measures.margins import GAP, TEST_ERROR, TRAIN_ERROR
from uc_jax.measures.norms import LAYER_NORMS
from uc_jax.networks.function import ApplyFn, Classifier
from uc_jax.networks.mlp import Params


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
    loss: losses.Loss | str = "zero_one",
    loss_cap: float | None = None,
    smoothing: float | None = None,
    groups: Any = None,
    groups_test: Any = None,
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
    """Computes the measures, terms and certificates of a trained network.

    It cannot be traced. A second call on the same architecture and shapes compiles nothing.

    The certificates assume i.i.d. points, and that the architecture, the numbers written in
    `apply_fn`, and `init_params` were all fixed without looking at them. Where the data shows
    otherwise, they rise to a figure that is still safe or have none, and their notes say why
    (docs/guards.md).

    Args:
        apply_fn: `apply_fn(params, batch)` gives logits in inference mode, as a Flax model's
            `apply` does. With one logit, its sign is the class. Or a module of linen, nnx, Equinox
            or PyTorch (docs/frameworks.md). For a regression it gives the predictions, in the
            target's units, and they are scored as they are.
        params: the trained parameter tree, with any running statistics. None takes a module's own.
        x: the training inputs, of shape (n, ...), or a dict or tuple of several. Only a batch is
            read at a time, so they may be memory maps. With `y=None`, a loader of batches.
        y: class indices, -1 and 1, 1 to K, text, or one-hot rows. For a regression, numbers of
            shape (n,) or (n, k), and for `hamming`, 0s and 1s of shape (n, labels).
        init_params: the initial weights, or the module that has them. Without them, distances are
            from zero.
        delta: the probability with which each certificate, on its own, may be false.
        x_test: inputs that had no part in training or in choosing the model.
        y_test: their targets.
        loss: a `losses.Loss`, or a built-in one's name, as for `--loss`. `holdout_certificate`,
            `train_error` and `test_error` are then in its units. The certificates from the
            training points are for the 0-1 loss alone. With classes and test points, each class's
            error and the balanced error get a limit under any loss.
        loss_cap: for "absolute" and "squared", the cap on the error. By default it is taken from
            the training targets.
        smoothing: for "log", the weight of the uniform distribution. By default 0.01.
        groups: each training point's group, such as its patient. Groups, and not points, must then
            be independent. A certificate is about a new group's mean loss, and only test points
            give one.
        groups_test: each test point's group. One that shares an id or a row with the training
            data takes the loss's upper limit.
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
        InputError: if the model, the data or a name cannot be used, or if a loss of your own is
            NaN or passes its limit.

    Examples:
        >>> import numpy as np
        >>> x, y, w = np.float32([[1, 0], [0, 2], [3, 0]]), [0, 1, 1], np.eye(2, dtype=np.float32)
        >>> mean = Measure("mean_margin", lambda context: context.margins.mean())
        >>> table = report(lambda w, x: x @ w, w, x, y, measures=["train_error", mean])
        >>> print(f"{table['train_error'].value:.2f} {table['mean_margin'].value:.2f}")
        0.33 0.00
    """
    entries = chosen(default_names(with_test=x_test is not None) if measures is None else measures)
    assumed = Assumptions(_checks.real("delta", delta, 1e-300, 1), natural_repeats, pretrained)
    points = as_points(
        x, y, groups=groups, targets=losses.declared_targets(loss), keep_columns=keep_columns
    )
    certifies = any(isinstance(entry, Bound) for entry in entries)
    test = as_test_points(
        points,
        x_test,
        y_test,
        groups_test=groups_test,
        natural_repeats=natural_repeats or not certifies,
    )
    context = Context(
        apply_fn,
        params,
        points,
        None,
        init_params,
        x_test=test,
        loss=loss,
        loss_cap=loss_cap,
        smoothing=smoothing,
        classes=classes,
        margin=margin,
        margin_quantile=margin_quantile,
        key=key,
        batch_size=batch_size,
        statistics=statistics,
        progress=progress,
    )
    if certifies:
        guard_columns(context.points, context.test_points)
    # Bad input is refused here, and not in the row of whichever measure meets it first.
    _ = context.init_classifier, context.y, test is None or context.y_test, context.loss
    rows, results, curves = tabulate(
        context, entries, assumed, skipped=() if flatness else FLATNESS, forgiving=True
    )
    if measures is None:
        optional = TEST_ERROR.name, GAP.name, *LAYER_NORMS
        absent = {name for name in optional if isinstance(results.get(name), NotApplicable)}
        rows = [row for row in rows if row.name not in absent]
    facts = {"network": _describe(context)} if context.has_computed("graph") else {}
    facts["data"] = f"{context.n:,} points of shape {describe_point(context.inputs)}"
    if any(row.name == TRAIN_ERROR.name for row in rows) and (warning := _warning(context)):
        facts[WARNING] = warning
    results = {row.name: results[row.name] for row in rows}
    is_default_cap = losses.needs_cap(loss, loss_cap)
    return assemble(context, assumed, rows, results, curves, facts, is_default_cap=is_default_cap)


def _warning(context: Context) -> str:
    """Says so if the network seems not to have learnt its own training points."""
    # One that is trained for rare classes may err more often than a constant, and rightly so.
    if not context.has_classes or context.loss.is_balanced:
        return no_better_than_a_constant(context)
    model, error = context.classifier, context.errors.mean()
    assert isinstance(model, Classifier)
    return diagnose(model, context.inputs, context.y, context.classes, error) if error else ""


def _describe(context: Context) -> str:
    try:
        return context.graph.describe()
    except NotApplicable as error:
        return f"not read: {error.reason}"
