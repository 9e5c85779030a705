"""ONNX's operators in JAX.

Each is called with a node's inputs by position and its attributes by name. Many attributes became
inputs of the same name in later opsets, so one signature serves both.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _xp as xp
from uc_jax._checks import InputError
from uc_jax.networks.importing import onnx_resize
from uc_jax.networks.importing import operations as ops
from uc_jax.networks.importing.operations import Array, Sizes, Window, ints


def _pairs(pads: Any) -> ops.Padding:
    """ONNX lists every axis's start, and then every axis's end."""
    pads = ints(pads)
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))


def _halved(totals: Sizes, auto_pad: str) -> ops.Padding:
    before = [n // 2 if auto_pad == "SAME_UPPER" else n - n // 2 for n in totals]
    return [(low, n - low) for low, n in zip(before, totals, strict=True)]


def _window(
    x: Array,
    kernel_shape: Sizes,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    auto_pad: str = "",
) -> Window:
    """The settings of a convolution or a pool, from its node's attributes."""
    ones = [1] * len(kernel_shape)
    padding = _pairs(pads or [0, 0] * len(ones))
    window = Window(kernel_shape, strides or ones, padding, dilations or ones)
    if not auto_pad.startswith("SAME"):
        return window
    axes = zip(x.shape[2:], window.spans, window.stride, strict=True)
    totals = [max((n - 1) // stride * stride + span - n, 0) for n, span, stride in axes]
    return window._replace(padding=_halved(totals, auto_pad))


def _conv(x: Array, w: Array, b: Array = None, *, group: int = 1, **given: Any) -> Array:
    return ops.conv(x, w, b, _window(x, **given | {"kernel_shape": w.shape[2:]}), group)


def _conv_transpose(x: Array, w: Array, b: Array = None, *, group: int = 1, **given: Any) -> Array:
    extra, shape = given.pop("output_padding", None), given.pop("output_shape", None)
    window = _window(x, **given | {"kernel_shape": w.shape[2:]})
    extra, auto_pad = extra or [0] * len(window.size), given.get("auto_pad", "")
    if shape or auto_pad.startswith("SAME"):
        same = np.multiply(x.shape[2:], window.stride)
        full = same - window.stride + window.spans + extra
        surplus = full - (shape[-len(full) :] if shape else same)
        window = window._replace(padding=_halved(ints(surplus.clip(0)), auto_pad))
        # A stated shape that is too large is filled at the end.
        extra = ints(extra - surplus.clip(max=0)) if shape else extra
    return ops.conv_transpose(x, w, b, window, extra, group)


def _max_pool(x: Array, *, ceil_mode: int = 0, storage_order: int = 0, **given: Any) -> Array:
    return ops.max_pool(x, _window(x, **given), bool(ceil_mode))


def _average_pool(
    x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **rest: Any
) -> Array:
    return ops.average_pool(x, _window(x, **rest), bool(ceil_mode), bool(count_include_pad))


def _local_response_norm(
    x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    ones = [1] * (x.ndim - 1)
    pads = [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    means = ops.average_pool(x * x, Window([size, *ones[1:]], ones, pads, ones))
    return x * (bias + alpha * means) ** -beta


def _pad(
    x: Array, pads: Array, value: Any = None, axes: Any = None, mode: str = "constant"
) -> Array:
    axes = range(x.ndim) if axes is None else [axis % x.ndim for axis in ints(axes)]
    padding = dict(zip(axes, _pairs(pads), strict=True))
    value = 0 if value is None else xp.reshape(value, ())
    return ops.pad(x, [padding.get(axis, (0, 0)) for axis in range(x.ndim)], mode, value)


def _gemm(
    a: Array, b: Array, c: Array = None, *, alpha: float = 1, beta: float = 1, **flags: int
) -> Array:
    a = a.T if flags.get("transA") else a
    product = ops.linear(a, b) if flags.get("transB") else jnp.matmul(a, b)
    return ops.affine(
        product, None if alpha == 1 else alpha, c if beta == 1 or c is None else beta * c
    )


def _batch_norm(*arrays: Array, epsilon: float = 1e-5, training_mode: int = 0, **_: Any) -> Array:
    x, weight, bias, mean, var = arrays
    return _dropout(ops.batch_norm(x, weight, bias, mean, var, epsilon), None, training_mode)


def _group_norm(
    x: Array, weight: Array, bias: Array, num_groups: int, epsilon: float = 1e-5, **_: Any
) -> Array:
    # Before opset 21, the channels of a group share their scale and their bias.
    if (shared := x.shape[1] // len(weight)) > 1:
        weight, bias = xp.repeat(weight, shared), xp.repeat(bias, shared)
    return ops.group_norm(x, num_groups, weight, bias, epsilon)


def _linear_classifier(x: Array, w: Array, b: Array, post_transform: str = "NONE") -> list[Array]:
    """The labels, which are left out, and the scores."""
    transforms = {"NONE": ops.identity, "LOGISTIC": jax.nn.sigmoid, "SOFTMAX": ops.softmax}
    if post_transform not in transforms:
        raise InputError(f"the transform {post_transform} is not supported")
    return [None, transforms[post_transform](ops.linear(ops.cast(x, w.dtype), w, b))]


def _normalizer(x: Array, norm: str = "MAX") -> Array:
    if norm == "MAX":
        size = x.max(axis=-1, keepdims=True)
    elif norm == "L1":
        size = abs(x).sum(-1, keepdims=True)
    else:
        size = jnp.sqrt((x * x).sum(-1, keepdims=True))
    return x / jnp.maximum(size, jnp.finfo(size.dtype).tiny)


def _dropout(x: Array, ratio: Any = None, training_mode: Any = False, seed: int = 0) -> Array:
    if training_mode:
        raise InputError("it was exported in training mode: export the model in eval mode")
    return x


def _attention(q: Array, k: Array, v: Array, mask: Array = None, **options: Any) -> Array:
    is_causal, scale = bool(options.pop("is_causal", 0)), options.pop("scale", None)
    if q.ndim != 4 or any(x for name, x in options.items() if not name.endswith("num_heads")):
        raise InputError("only plain attention is supported, on inputs with an axis of heads")
    return ops.attention(q, k, v, mask, is_causal, scale)


def _flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), -1)


def _flattened(softmax: Callable[..., Array]) -> Callable[..., Array]:
    """Before opset 13, a softmax runs over `axis` and every later axis."""
    return lambda x, axis=1: softmax(_flatten(x, axis)).reshape(x.shape)


def _reduction(reduce: Callable[..., Array]) -> Callable[..., Array]:
    def call(x: Array, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        if noop_with_empty_axes and (axes is None or not len(axes)):
            return reduce(x, axis=())
        return ops.reduction(reduce)(x, axes, keepdims)

    return call


def _cumsum(x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> Array:
    if exclusive or reverse:
        raise InputError("exclusive and reverse are not supported")
    return xp.cumsum(x, axis=ints(axis)[0])


def _argmax(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    if select_last_index:
        return x.shape[axis] - 1 - _argmax(xp.flip(x, axis), axis, keepdims)
    return xp.argmax(x, axis=axis, keepdims=bool(keepdims))


def _divide(a: Array, b: Array) -> Array:
    if jnp.issubdtype(a.dtype, jnp.floating):
        return a / b
    return xp.sign(a) * xp.sign(b) * (abs(a) // abs(b))


def _power(x: Array, exponent: Array) -> Array:
    # A whole exponent as a Python int has a gradient at negative x, and at zero.
    if not isinstance(exponent, jax.Array) and exponent.ndim == 0 and exponent % 1 == 0:
        return x ** int(exponent)
    return ops.cast(x**exponent, x.dtype)


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(ints(shape))])


def _slice(x: Array, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> Array:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for limits in zip(*map(ints, (axes, starts, ends, steps)), strict=True):
        x = ops.sliced(x, *limits)
    return x


def _split(x: Array, split: Any = None, *, axis: int = 0, num_outputs: int) -> list[Array]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else ints(split)
    return ops.split(x, sizes, axis)


def _gather(x: Array, indices: Array, axis: int = 0) -> Array:
    if isinstance(indices, jax.Array) or indices.ndim:
        return xp.take(x, indices, axis=axis)
    return ops.select(x, axis, int(indices))


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    if batch_dims:
        return jax.vmap(functools.partial(_gather_nd, batch_dims=batch_dims - 1))(x, indices)
    return ops.indexed(x, list(xp.moveaxis(indices, -1, 0)))


def _folded(combine: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *arrays: functools.reduce(combine, arrays)


_AS_IN_NUMPY = """Abs Ceil Cos Equal Exp Floor Greater IsNaN Less Log MatMul Reciprocal Round Sign
    Sin Sqrt Tanh Where"""

OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(xp, name.lower()) for name in _AS_IN_NUMPY.split()},
    # Layers.
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalMaxPool": lambda x: ops.adaptive_pool(x, [1] * (x.ndim - 2), average=False),
    "GlobalAveragePool": lambda x: ops.adaptive_pool(x, [1] * (x.ndim - 2), average=True),
    "LRN": _local_response_norm,
    "Pad": _pad,
    "Resize": onnx_resize.resize,
    "Upsample": onnx_resize.upsample,
    "Gemm": _gemm,
    "Einsum": lambda *arrays, equation: jnp.einsum(equation, *arrays),
    "Attention": _attention,
    "Dropout": _dropout,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": lambda x, w, b=None, axis=-1, epsilon=1e-5, stash_type=1: ops.layer_norm(
        x, x.ndim - axis % x.ndim, w, b, epsilon
    ),
    "RMSNormalization": lambda x, w, axis=-1, epsilon=1e-5, stash_type=1: ops.rms_norm(
        x, x.ndim - axis % x.ndim, w, epsilon
    ),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, w, b, epsilon=1e-5: ops.group_norm(x, len(w), w, b, epsilon),
    # What scikit-learn's models are written in.
    "ai.onnx.ml.LinearClassifier": _linear_classifier,
    "ai.onnx.ml.LinearRegressor": lambda *x, **options: _linear_classifier(*x, **options)[1],
    "ai.onnx.ml.Normalizer": _normalizer,
    "ai.onnx.ml.Scaler": lambda x, offset, scale: (ops.cast(x, offset.dtype) - offset) * scale,
    # Activations.
    "Relu": jax.nn.relu,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: jnp.where(x >= 0, x, x * slope),
    "Elu": jax.nn.elu,
    "Celu": jax.nn.celu,
    "Selu": lambda x, alpha=1.67326324, gamma=1.05070099: gamma * jax.nn.elu(x, alpha),
    "Gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "Mish": jax.nn.mish,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(alpha * x + beta, 0, 1),
    "HardSwish": jax.nn.hard_swish,
    "Clip": lambda x, min=None, max=None: xp.clip(x, min, max),
    "Softmax": ops.softmax,
    "LogSoftmax": ops.log_softmax,
    # Arithmetic.
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _divide,
    "Mod": lambda a, b, fmod=0: xp.fmod(a, b) if fmod else a % b,
    "Neg": operator.neg,
    "Pow": _power,
    "Erf": jax.lax.erf,
    "Sum": _folded(operator.add),
    "Max": _folded(xp.maximum),
    "Min": _folded(xp.minimum),
    "And": xp.logical_and,
    "Or": xp.logical_or,
    "Not": xp.logical_not,
    "GreaterOrEqual": operator.ge,
    "LessOrEqual": operator.le,
    "CumSum": _cumsum,
    "ArgMax": _argmax,
    **{f"Reduce{x}": _reduction(getattr(xp, x.lower())) for x in ["Sum", "Prod", "Max", "Min"]},
    "ReduceMean": _reduction(ops.mean),
    "ReduceLogSumExp": _reduction(jax.nn.logsumexp),
    "ReduceL2": _reduction(jnp.linalg.vector_norm),
    # Shapes and indices.
    "Identity": ops.identity,
    "Cast": lambda x, to, **_: ops.cast(x, to),
    "CastLike": lambda x, like, **_: ops.cast(x, like.dtype),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Size": lambda x: np.array(x.size),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Transpose": lambda x, perm=None: xp.transpose(x, perm),
    "Squeeze": lambda x, axes=None: xp.squeeze(x, axis=None if axes is None else ints(axes)),
    "Unsqueeze": lambda x, axes: xp.expand_dims(x, ints(axes)),
    "Expand": lambda x, shape: xp.broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape))),
    "Tile": lambda x, repeats: xp.tile(x, ints(repeats)),
    "Concat": lambda *arrays, axis: xp.concatenate(arrays, axis=axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: ops.gather(x, axis, indices),
    "GatherND": _gather_nd,
    "Trilu": lambda x, k=0, upper=1: (xp.triu if upper else xp.tril)(x, ints(k)[0]),
    "Range": lambda *limits: np.arange(*(x.item() for x in limits), dtype=limits[0].dtype),
    "ConstantOfShape": lambda shape, value=None: np.full(
        ints(shape), np.float32(0) if value is None else value.reshape(())
    ),
}
BEFORE_OPSET_13 = {name: _flattened(OPERATIONS[name]) for name in ("Softmax", "LogSoftmax")}
