"""One call from a trained network and its data to a table of bounds."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from uc_jax import losses
from uc_jax._checks import InputError
from uc_jax._sharding import on_one_device
from uc_jax._tracing import host_only
from uc_jax.bounds.request import Request, loaded
from uc_jax.bounds.table import Report
from uc_jax.bounds.weights_alone import report_weights
from uc_jax.data.image_format import ImageFormat
from uc_jax.measures import Measure
from uc_jax.measures.context import Progress
from uc_jax.networks.function import ApplyFn
from uc_jax.networks.mlp import Params


@host_only("bounds.margins, bounds.path_norm or a term, such as bounds.covering_term")
@on_one_device
def report(
    apply_fn: ApplyFn | str | None,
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

    With no points at all, as in `report(module)` or `report(None, params)`, it measures the weights
    alone, one array at a time, and `layers()` has the result. The weights may then be "hf:NAME", or
    the path of an ONNX, safetensors or PyTorch file, of any size.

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
        >>> report(None, {"fc": {"kernel": 3 * w}}).layers()["spectral"].to_dict()
        {'fc': 3.0}
    """
    options = dict(locals())
    if all(given is None for given in (x, y, x_test, y_test)):
        own = {"key": key, "statistics": statistics, "progress": progress}
        return report_weights(apply_fn, params, init_params, measures, **own)
    if options.pop("apply_fn") is None:
        raise InputError("with data, give the model too: or leave the data out, for its weights")
    params, init_params = (loaded(apply_fn, options.pop(x)) for x in ("params", "init_params"))
    request = Request(**options)
    context, ready = request.context(apply_fn, params, init_params)
    return request.report(context, ready, request.tabulate(context, ready, request.entries))
