"""The path norms and the margins as pure functions of a parameter tree, for use in a loss."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from uc_jax import _checks
from uc_jax._checks import InputError
from uc_jax._jax import is_outermost, jit_by_jaxpr, separate_sums
from uc_jax._sharding import on_one_device
from uc_jax._tracing import is_traced
from uc_jax.data.several import for_one_example
from uc_jax.graph import propagation
from uc_jax.graph.reading import graph_of
from uc_jax.measures.sample import margins_of
from uc_jax.networks import ordered_kernels, plain_mlp
from uc_jax.networks.function import ApplyFn, of_weights, trace, weight_leaves, with_weights
from uc_jax.networks.mlp import Params
from uc_jax.networks.traceable import as_batch, as_traceable, logits_of


def path_norm(
    params: Params, *, p: int = 2, apply_fn: ApplyFn | None = None, example: Any = None
) -> jax.Array:
    r"""The :math:`\ell_p` norm of the weights' products along all paths through a network.

    .. math:: \Big(\sum_{\pi} \prod_{e \in \pi} |w_e|^p\Big)^{1/p}

    A path :math:`\pi` leads from an input or a bias to an output. BatchNorm is folded into its
    layer, an activation weighs as its Lipschitz constant, and max pooling counts as a sum.

    Args:
        params: the parameter tree. None takes the own weights of a module in `apply_fn`.
        p: 1 or 2.
        apply_fn: the model's function or module, from which its layers are read (docs/graphs.md).
            Without it, `params` must be a chain of dense layers, with ReLU or tanh between them.
        example: a batch of inputs, with `apply_fn`. Only its shape and dtype are used.

    Returns:
        The norm, a scalar. It jits, vmaps and differentiates, with derivative 0 at a zero weight.

    References:
        Neyshabur, Tomioka and Srebro, 2015, arXiv:1503.00036.

    Examples:
        >>> print(f"{path_norm([jnp.array([[3.0, 4.0]]), jnp.array([[2.0], [-2.0]])]):.1f}")
        10.0
    """
    return jnp.exp(log_path_norm(params, p=p, apply_fn=apply_fn, example=example))


@on_one_device
@separate_sums()
def log_path_norm(
    params: Params, *, p: int = 2, apply_fn: ApplyFn | None = None, example: Any = None
) -> jax.Array:
    """The natural logarithm of `path_norm`, finite where a deep network's overflows.

    It is a report's `log_path_norm_1` or `log_path_norm_2`.

    Args:
        params: the parameter tree. None takes the own weights of a module in `apply_fn`.
        p: 1 or 2.
        apply_fn: the model's function or module, from which its layers are read (docs/graphs.md).
            Without it, `params` must be a chain of dense layers, with ReLU or tanh between them.
        example: a batch of inputs, with `apply_fn`. Only its shape and dtype are used.

    Returns:
        The logarithm, which jits, vmaps and differentiates.
    """
    power = _checks.whole("p", p, 1, 2)
    if (apply_fn is None) != (example is None):
        raise InputError("apply_fn and example must be given together")
    if apply_fn is None:
        apply_fn, example = _as_mlp(params)
    apply_fn, params, _ = as_traceable(apply_fn, params, None, example)
    apply_fn, one = for_one_example(apply_fn, example)
    weights = weight_leaves(params)
    program = trace(of_weights(apply_fn, params), weights, one)
    # Outside a trace it is computed as in a report: on the host, in float64, with no compiling.
    graph = graph_of(program, weights, traced=not is_outermost())
    return jnp.asarray(propagation.log_path_norm(graph, power), float)


@on_one_device
def margins(apply_fn: ApplyFn, params: Params, x: Any, y: ArrayLike) -> jax.Array:
    r"""Each point's margin: its label's logit less the largest other.

    With one logit :math:`z`, it is :math:`z` for class 1 and :math:`-z` for class 0. A last softmax
    or sigmoid is taken off. These are a report's `margins`, and `jnp.quantile(margins, 0.1)` is its
    `margin_q10`. All the points run as one batch.

    Args:
        apply_fn: `apply_fn(params, batch)` gives logits, or it is a module, as for `report`.
        params: the parameter tree. None takes a module's own.
        x: inputs of shape (n, ...), or a dict or tuple of several.
        y: class indices, of shape (n,). With two classes, -1 stands for class 0 too.

    Returns:
        The margins, of shape (n,). They jit, vmap and differentiate, in the weights and the inputs.
        A traced label that is no class gives NaN.

    Examples:
        >>> margins(lambda w, x: x @ w, jnp.eye(2), jnp.array([[3.0, 1.0]]), [0]).tolist()
        [2.0]
    """
    x, points = as_batch(x)
    labels: Any = jnp.asarray(y) if is_traced(y) else np.asarray(y)
    if labels.shape != (points,) or labels.dtype.kind not in "biuf":
        raise InputError(
            f"y must be {points:,} class indices, not {labels.dtype} of shape {labels.shape}"
        )
    function, params, _ = as_traceable(apply_fn, params, None, x)

    def compute(weights: dict[str, Any], x: Any, labels: jax.Array) -> tuple[Any, Any]:
        logits = logits_of(function, with_weights(params, weights), x)
        if logits.ndim > 2:
            raise InputError(f"the logits must have shape (points, classes), not {logits.shape}")
        logits = logits.reshape(points, -1).astype(float)
        classes, own = max(logits.shape[1], 2), jnp.asarray(labels, float)
        own = jnp.where((own == -1) & (classes == 2), 0, own)
        is_class = (own >= 0) & (own < classes) & (own == own.round())
        return jnp.where(is_class, margins_of(logits, own), jnp.nan), is_class

    found, is_class = jit_by_jaxpr(compute)(weight_leaves(params), x, labels)
    if not is_traced(is_class) and not np.all(is_class):
        label = labels[np.argmin(np.asarray(is_class))]
        raise InputError(f"y holds {label}, which is no index of the model's classes")
    return found


def _as_mlp(params: Params) -> tuple[ApplyFn, np.ndarray]:
    """The function of a chain of dense layers, laid out as `ordered_kernels` reads it."""
    example = np.zeros((1, len(ordered_kernels(params)[0])), np.float32)
    for layout in "auto", "in_out":
        with contextlib.suppress(InputError):
            return plain_mlp(params, "relu", layout)[0], example
    raise InputError("the names in params do not tell each layer's bias: give apply_fn and example")
