"""One call from a trained network and its data to a table of bounds."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from uc_jax import _checks, losses
from uc_jax._checks import InputError
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.bounds.certificates import Assumptions, Bound
from uc_jax.bounds.chance import diagnose
from uc_jax.bounds.documents import as_documents
from uc_jax.bounds.findings import assemble, no_better_than_a_constant
from uc_jax.bounds.preparation import Prepared, prepare
from uc_jax.bounds.rows import chosen, default_names, tabulate
from uc_jax.bounds.table import WARNING, Report
from uc_jax.data.column_guards import guard_columns
from uc_jax.data.image_format import ImageFormat
from uc_jax.data.points import describe_point
from uc_jax.measures import Context, Measure, NotApplicable, norms
from uc_jax.measures.context import Progress, as_samples
from uc_jax.measures.flatness import FLATNESS
from uc_jax.measures.margins import GAP, QUANTILES, TEST_ERROR, TEST_QUANTILES, TRAIN_ERROR
from uc_jax.measures.terms import TERMS
from uc_jax.networks.function import ApplyFn, Classifier
from uc_jax.networks.importing import is_torch_module, load_state
from uc_jax.networks.mlp import Params

_COSTLY = "it takes hundreds of passes of 256 points: ask for it with --flatness"
_OF_LAYERS = (
    *TERMS.values(),
    *norms.OVER_LAYERS,
    *norms.PATH_NORMS,
    *norms.LAYER_NORMS.values(),
    norms.KERNEL_DISTANCE,
    norms.LOG_LIPSCHITZ,
)
_LEFT_OUT = (
    "the terms and the layers' norms, which are slow on a large model: name them in --measures, "
    "as with log_product_spectral"
)


@host_only("bounds.margins, bounds.path_norm or a term, such as bounds.covering_term")
@on_one_device
def report(
    apply_fn: ApplyFn | str,
    params: Params = None,
    x: Any = None,
    y: Any = None,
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
    flatness: bool | None = None,
    key: jax.Array | None = None,
    batch_size: int | None = None,
    natural_repeats: bool = False,
    pretrained: bool = False,
    statistics: Sequence[str] | None = None,
    measures: Iterable[str | Measure] | None = None,
    progress: Progress | None = None,
    keep_columns: Sequence[str | int] = (),
    max_tokens: int | None = None,
    image_size: int | tuple[int, int] | None = None,
    image_format: ImageFormat | None = None,
) -> Report:
    """Computes the measures, terms and certificates of a trained network.

    It cannot be traced. A second call on the same architecture and shapes compiles nothing.

    The certificates assume i.i.d. points, and that the architecture, the numbers written in
    `apply_fn`, and `init_params` were all fixed without looking at them. Where the data shows
    otherwise, they rise to a figure that is still safe or have none, and their notes say why
    (docs/guards.md).

    Test points alone are enough for the hold-out certificate, if the model never saw them. A row
    that needs the training points then says so.

    Args:
        apply_fn: `apply_fn(params, batch)` gives logits in inference mode, as a Flax model's
            `apply` does. With one logit, its sign is the class. Or a module of linen, nnx, Equinox
            or PyTorch (docs/frameworks.md). For a regression it gives the predictions, in the
            target's units, and they are scored as they are. Or "hf:NAME", a Hugging Face
            classifier or language model, by its name or its folder.
        params: the trained parameter tree, with any running statistics. None takes a module's own.
            For a PyTorch module it may be the path of a checkpoint, as may `init_params`.
        x: the training inputs, of shape (n, ...), or a dict or tuple of several. Only a batch is
            read at a time, so they may be memory maps. With `y=None`, a loader of batches. Or a
            list of texts, of images' paths or of PIL images. For "next_token": texts, or tokens as
            lists, as an array with negative padding, or as `input_ids` and `attention_mask`.
        y: class indices, -1 and 1, 1 to K, text, or one-hot rows. For a regression, numbers of
            shape (n,) or (n, k), and for `hamming`, 0s and 1s of shape (n, labels).
            "next_token" needs none.
        init_params: the initial weights, or the module that has them. Without them, distances are
            from zero.
        delta: the probability with which each certificate, on its own, may be false.
        x_test: inputs that had no part in training or in choosing the model.
        y_test: their targets.
        loss: a `losses.Loss`, or a built-in one's name, as for `--loss`. `holdout_certificate`,
            `train_error` and `test_error` are then in its units. The certificates from the
            training points are for the 0-1 loss alone. With classes and test points, each class's
            error and the balanced error get a limit under any loss. For "next_token" the model
            gives logits of shape (documents, tokens, vocabulary), and is tested to be causal.
        loss_cap: for "absolute" and "squared", the cap on the error. By default it is taken from
            the training targets, and with none it must be given.
        smoothing: for "log" and "next_token", the uniform distribution's weight. By default 0.01.
        groups: each training point's group, such as its patient. Groups, and not points, must then
            be independent. A certificate is about a new group's mean loss, and only test points
            give one.
        groups_test: each test point's group. One that shares an id or a row with the training
            data takes the loss's upper limit.
        classes: the label of each logit, where `y` does not tell. Text is taken in sorted order.
        margin: the γ of the terms. By default it is the training margins' `margin_quantile`.
        margin_quantile: a level from 0 to 1.
        flatness: whether to compute the two flatness measures, which are the slowest. By default
            they are computed, except for a Hugging Face model on texts or images.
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
            certificate and `measures.DEFAULT`, which for a Hugging Face model on texts or images
            leaves out the terms and the layers' norms.
        progress: is called with a stage's name, its steps that are done, and their total.
        keep_columns: columns of `x` that are real inputs or ordinary categories, though they seem
            to number, sort or group the rows: a frame's names, or a matrix's positions.
        max_tokens: the most tokens of a text or a document. By default, all that the model takes.
        image_size: what images are resized to. By default a hub model's own size, or else the
            images' if the model takes it, or one that it does take. The report says which.
        image_format: a `data.ImageFormat`, with the mean, deviation and layout of images for a
            model that brings no processor.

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
    params, init_params = (_loaded(apply_fn, each) for each in (params, init_params))
    kind = losses.declared_targets(loss)
    names = default_names(with_test=x_test is not None, targets=kind)
    entries = chosen(names if measures is None else measures)
    if measures is None and x is None and kind == "classes":
        entries = [x for x in entries if x not in QUANTILES] + [*TEST_QUANTILES]
    assumed = Assumptions(_checks.real("delta", delta, 1e-300, 1), natural_repeats, pretrained)
    certifies, keys = any(isinstance(entry, Bound) for entry in entries), ()
    if kind == "tokens":
        keys = tuple(first) if isinstance(first := x_test if x is None else x, Mapping) else ()
        x, y, x_test, y_test = as_documents(x, y, x_test, y_test)
    given = as_samples(
        *(x, y, groups, x_test, y_test, groups_test),
        natural_repeats=natural_repeats or not certifies,
        targets="none" if kind == "tokens" else kind,
        keep_columns=keep_columns,
    )
    if image_size is not None:
        image_format = dataclasses.replace(image_format or ImageFormat(), size=image_size)
    # Columns of tokens are no table's.
    if certifies and (kind != "tokens" or given.first.raw is not None):
        guard_columns(given.first, given.train and given.test)
    ready = prepare(
        apply_fn, params, given, max_tokens=max_tokens, image_format=image_format, keys=keys
    )
    if ready.hub and (kind == "classes" or given.first.y.dtype.kind == "U"):
        classes = list(ready.hub.classes_for(np.concatenate([x.y for x in given if x]), classes))
    left_out = {}
    if ready.hub and measures is None and kind != "tokens":
        entries, left_out = [x for x in entries if x not in _OF_LAYERS], {"left out": _LEFT_OUT}
    context = Context(
        ready.model,
        params,
        ready.samples,
        None,
        init_params,
        guarded=ready.guarded,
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
    # Bad input is refused here, and not in the row of whichever measure meets it first.
    _ = context.init_classifier, context.guarded_points(), context.loss
    skipped = {} if flatness or flatness is None else dict.fromkeys(FLATNESS, "not asked for")
    if flatness is None and measures is None and ready.hub and given.train:
        skipped = dict.fromkeys(FLATNESS, _COSTLY)
    rows, results, curves = tabulate(context, entries, assumed, skipped=skipped, forgiving=True)
    if measures is None:
        optional = TEST_ERROR.name, GAP.name, *norms.LAYER_NORMS
        absent = {name for name in optional if isinstance(results.get(name), NotApplicable)}
        rows = [row for row in rows if row.name not in absent]
    facts = {"network": _describe(context)} if context.has_computed("graph") else {}
    if kind != "tokens":
        count, shape = len(given.first), describe_point(context.any_inputs)
        facts["data"] = f"{count:,} {'test ' * (not given.train)}points of shape {shape}"
    measured = TRAIN_ERROR if given.train else TEST_ERROR
    if measured.name in results and (warning := _warning(context, ready)):
        facts[WARNING] = warning
    results = {row.name: results[row.name] for row in rows}
    return assemble(
        *(context, assumed, rows, results, curves, ready.facts | facts | left_out),
        is_default_cap=losses.needs_cap(loss, loss_cap),
        is_public=bool(ready.hub),
    )


def _loaded(model: Any, weights: Params) -> Params:
    if not isinstance(weights, str | os.PathLike):
        return weights
    if not is_torch_module(model):
        raise InputError(f"only a PyTorch module takes a file: give runs.load_weights({weights!r})")
    return load_state(model, weights)


def _warning(context: Context, ready: Prepared) -> str:
    """Says so if the network seems not to have learnt its training points, or else its task."""
    on_test = not context.samples.train
    # One that is trained for rare classes may err more often than a constant, and rightly so.
    if not context.has_classes or context.loss.is_balanced:
        return no_better_than_a_constant(context, on_test)
    model, y = context.classifier, context.y_test if on_test else context.y
    assert isinstance(model, Classifier)
    if not (error := np.mean(context.scores(on_test).margins <= 0)):
        return ""
    return diagnose(
        *(model, context.any_inputs, y, context.classes, error),
        encoder=ready.encoder,
        points="TEST" if on_test else "TRAINING",
    )


def _describe(context: Context) -> str:
    try:
        return context.graph.describe()
    except NotApplicable as error:
        return f"not read: {error.reason}"
