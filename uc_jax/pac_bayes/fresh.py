"""A trained model's architecture, with weights that have seen no data."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _checks
from uc_jax._tracing import host_only
from uc_jax.bounds.fixed_arrays import is_table, require_untrained_model
from uc_jax.data.several import for_one_example
from uc_jax.graph.initial import draw_weights
from uc_jax.networks import from_onnx
from uc_jax.networks.frameworks import as_function, holds_weights
from uc_jax.networks.function import ApplyFn, of_weights, trace, weight_leaves, with_weights
from uc_jax.networks.importing.source import source_of
from uc_jax.networks.linen import initialised
from uc_jax.networks.mlp import Params
from uc_jax.networks.statistics import find_statistics

DISCARDED = (
    "The model's own weights were discarded, and only its architecture was kept. To certify them, "
    "give the model as your own network, with --unlabelled points."
)


def has_weights(model: Any) -> bool:
    """Whether the model is an ONNX file's path, or a module that holds its weights."""
    return isinstance(model, str | os.PathLike) or holds_weights(model)


def untrained(
    key: jax.Array, model: Any, example: Any, *, pretrained: bool
) -> tuple[ApplyFn, Params]:
    """A model's function, with initial weights that depend on `key` alone.

    A linen module is initialised. Any other model's own weights are replaced by `fresh_weights`.
    """
    if isinstance(model, str | os.PathLike):
        apply_fn, params = from_onnx(model, example)
    elif holds_weights(model):
        apply_fn, params, _ = as_function(model, None, None, example)
    else:
        return _initialised_linen(key, model, example)
    return apply_fn, fresh_weights(key, apply_fn, params, example, pretrained=pretrained)


def _initialised_linen(key: jax.Array, model: Any, example: Any) -> tuple[ApplyFn, Params]:
    # Zeros, since a model may set its initial weights from the batch that it is given.
    zeros = jax.tree.map(lambda x: np.zeros_like(x[:1]), example)
    try:
        params = initialised(model, key, zeros)
        return as_function(model, params, None, example)[0], params
    except Exception as error:
        raise _checks.InputError(
            "with no initial weights, the model must be a module of linen, nnx, Equinox or "
            f"PyTorch, that takes inputs of shape {jax.tree.map(np.shape, zeros)}: "
            f"{_checks.first_line(error)}"
        ) from error


@host_only()
def fresh_weights(
    key: jax.Array, apply_fn: ApplyFn, params: Params, example: Any, *, pretrained: bool = False
) -> Params:
    """Draws a model's weights afresh, as the mean of a data-free prior.

    An imported model comes with trained weights, which must not enter a prior. The result depends
    on their shapes alone. Kernels are normal with variance 1/fan-in, scales and running variances
    are 1, and biases and running means are 0.

    Args:
        key: the random key.
        apply_fn: `apply_fn(params, batch)` gives logits, as from `networks.from_torch`.
        params: a tree for it.
        example: a batch of inputs. Only its shape and dtype are used.
        pretrained: vouches that the arrays that cannot be drawn afresh never saw the points.

    Returns:
        A tree like `params`, for `certify` to take as `init_params`.

    Raises:
        InputError: if the model holds an array that is no weight and may have been trained, such
            as a quantised kernel, a pruning mask, or a table among its buffers.

    Examples:
        >>> trained = {"w": np.full((3, 2), 7, np.float32), "b": np.full((1, 2), 7, np.float32)}
        >>> apply_fn, x = lambda p, x: x @ p["w"] + p["b"], np.ones((1, 3), np.float32)
        >>> fresh_weights(jax.random.key(0), apply_fn, trained, x)["b"].tolist()
        [[0.0, 0.0]]
    """
    source = source_of(apply_fn)
    apply_fn, one = for_one_example(apply_fn, example)
    weights = {name: jnp.asarray(x) for name, x in weight_leaves(params).items()}
    generator = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)).tolist())
    traced = trace(of_weights(apply_fn, params), weights, one)
    # Running statistics are vectors. Any other buffer is a table, which the architecture needs.
    buffers = find_statistics(params, weights)
    if not pretrained:
        require_untrained_model(traced, weights, buffers, source)
    tables = [name for name in buffers if is_table(weights[name])]
    drawn = draw_weights(generator, traced, weights)
    return with_weights(params, {name: x for name, x in drawn.items() if name not in tables})
