"""ATen's operations in JAX, with ATen's order of arguments.

PyTorch decomposes whatever is not listed here. The interpreter casts each result to the dtype that
PyTorch recorded, so no entry takes a dtype.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from uc_jax import _xp as xp
from uc_jax._checks import InputError
from uc_jax.networks.importing import operations as ops
from uc_jax.networks.importing.onnx_resize import resize
from uc_jax.networks.importing.operations import Array, Sizes, Window, ints


def _window(rank: int, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1) -> Window:
    """One number stands for every spatial axis."""
    settings = size, stride or size, padding, dilation
    size, stride, padding, dilation = (ints(np.broadcast_to(x, rank)) for x in settings)
    return Window(size, stride, [(n, n) for n in padding], dilation)


def _convolution(x: Array, kernel: Array, bias: Array, *settings: Any) -> Array:
    stride, padding, dilation, transposed, extra, groups = settings
    window = _window(x.ndim - 2, kernel.shape[2:], stride, padding, dilation)
    if not transposed:
        return ops.conv(x, kernel, bias, window, groups)
    return ops.conv_transpose(x, kernel, bias, window, _window(x.ndim - 2, extra).size, groups)


def _of_rank(rank: int) -> dict[str, Callable[..., Any]]:
    """The operations whose names say how many spatial axes there are."""

    def max_pool(x: Array, *settings: Any) -> Array:
        return ops.max_pool(x, _window(rank, *settings[:4]), *settings[4:])

    def average_pool(x: Array, *settings: Any) -> Array:
        return ops.average_pool(x, _window(rank, *settings[:3]), *settings[3:])

    def adaptive(x: Array, sizes: Any, average: bool = True) -> Array:
        return ops.adaptive_pool(x, _window(rank, sizes).size, average=average)

    def adaptive_max(x: Array, sizes: Any) -> list[Array]:
        return [adaptive(x, sizes, average=False)]

    def nearest(x: Array, sizes: Any, scales: Any) -> Array:
        return _resize(x, sizes, None, scales)

    return {
        f"max_pool{rank}d": max_pool,
        f"avg_pool{rank}d": average_pool,
        f"adaptive_avg_pool{rank}d": adaptive,
        f"adaptive_max_pool{rank}d": adaptive_max,
        f"upsample_nearest{rank}d.vec": nearest,
    }


def _pad(x: Array, sizes: Sizes, mode: str = "constant", value: Any = None) -> Array:
    padding = list(zip(sizes[::2], sizes[1::2], strict=True))[::-1]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return ops.pad(x, padding, mode, value or 0)


def _resize(x: Array, sizes: Any, corners: bool | None, scales: Any) -> Array:
    """Interpolates linearly, or takes the nearest entry if `corners` is None."""
    for i, n in enumerate(x.shape[2:]):
        size = sizes[i] if sizes else int(n * scales[i])
        # In float32, as PyTorch has it, since the rounding decides which entry is nearest.
        step, steps = np.float32(n / size if sizes else 1 / scales[i]), np.arange(size, dtype="f")
        if corners is None:
            x = ops.interpolate(x, 2 + i, steps * step)
            continue
        places = np.linspace(0, n - 1, size) if corners else (steps + 0.5) * step - 0.5
        places = places.clip(0, n - 1).astype("f")
        taps, share = np.array([np.floor(places), np.ceil(places)]), places % 1
        x = ops.interpolate(x, 2 + i, taps, np.array([1 - share, share]))
    return x


def _bicubic(x: Array, sizes: Any, corners: bool, scales: Any, **options: Any) -> Array:
    mapping = "align_corners" if corners else "half_pixel"
    options |= {"axes": (2, 3), "mode": "cubic", "coordinate_transformation_mode": mapping}
    return resize(x, None, scales and np.float32(scales), sizes, **options)


def _embedding(table: Array, ids: Array, *_: Any) -> Array:
    if isinstance(ids, np.ndarray) and ids.max(initial=0) >= len(table):
        raise InputError(f"it has {len(table)} positions, not {ids.max() + 1}: cut the texts")
    return jnp.take(table, ids, axis=0)


def _instance_norm(
    x: Array, weight: Array, bias: Array, mean: Array, var: Array, *rest: Any
) -> Array:
    from_input, _, eps, _ = rest
    if from_input:
        return ops.group_norm(x, x.shape[1], weight, bias, eps)
    return ops.batch_norm(x, weight, bias, mean, var, eps)


def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    return _dropout(ops.attention(query, key, value, mask, causal, scale), dropout, True)


def _dropout(x: Array, rate: float, train: bool) -> Array:
    if train and rate:
        raise InputError("dropout stays on in eval mode: pass it training=self.training")
    return x


def _batch_statistics(*_: Any) -> Array:
    raise InputError("BatchNorm uses the batch's own statistics, even in eval mode")


def _variance(x: Array, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Array:
    ddof = 1 if correction is None else correction
    return ops.reduction(functools.partial(jnp.var, ddof=ddof))(x, dim, keepdim)


def _norm(x: Array, order: Any = 2, dim: Any = None, keepdim: bool = False) -> Array:
    return ops.reduction(functools.partial(jnp.linalg.vector_norm, ord=order))(x, dim, keepdim)


def _extreme(name: str) -> Callable[..., Any]:
    return lambda x, dim, keepdim=False: [
        getattr(xp, each)(x, axis=dim, keepdims=keepdim) for each in (name, f"arg{name}")
    ]


def _divide(a: Array, b: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return a // b
    return xp.trunc(a / b) if rounding_mode else a / b


def _scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor


def _expand(x: Array, sizes: Sizes, implicit: bool = False) -> Array:
    return xp.broadcast_to(
        x, [x.shape[i] if n == -1 else n for i, n in enumerate(sizes, -len(sizes))]
    )


def _slice_scatter(
    x: Array, part: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    return jnp.asarray(x).at[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)].set(part)


def _index_put(x: Array, indices: list[Array], values: Array, accumulate: bool = False) -> Array:
    first = indices[0]
    if len(indices) == 1 and first.dtype == bool and values.size == 1 and not accumulate:
        # How many entries a mask picks is not known under jit.
        return xp.where(first.reshape(*first.shape, *[1] * (x.ndim - first.ndim)), values, x)
    place = jnp.asarray(x).at[tuple(slice(None) if i is None else i for i in indices)]
    return place.add(values) if accumulate else place.set(values)


def _householder_product(a: Array, tau: Array) -> Array:
    """Used by an orthogonal parametrisation. JAX's own version has no derivative."""
    product = jnp.eye(len(a), a.shape[1], dtype=a.dtype)
    vectors = jnp.tril(a, -1) + product
    for i in reversed(range(len(tau))):
        product -= tau[i] * jnp.outer(vectors[:, i], vectors[:, i] @ product)
    return product


_AS_IN_NUMPY = """abs ceil cos exp expm1 floor log log1p log2 maximum minimum sign sin sqrt tanh
    isinf isnan logical_and logical_not logical_or bitwise_and bitwise_not bitwise_or
    matmul reciprocal remainder tril triu where"""
_REDUCTIONS = "all amax amin any prod sum"
_AS_IN_PYTHON = "eq ge gt le lt mul ne neg pow"

# A key is an operation's name, or `name.overload` where the overloads differ.
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(xp, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(operator, name) for name in _AS_IN_PYTHON.split()},
    **dict.fromkeys(["alias", "clone", "detach", "lift_fresh_copy", "_to_copy"], ops.identity),
    # Layers. Those that return a list leave out the later results, which only training needs.
    "linear": ops.linear,
    "mm": xp.matmul,
    "bmm": xp.matmul,
    "addmm": lambda c, a, b, beta=1, alpha=1: _scaled(xp.matmul(a, b), alpha) + _scaled(c, beta),
    "einsum": lambda equation, arrays, path=None: jnp.einsum(equation, *arrays),
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    "native_dropout": lambda *args: [_dropout(*args)],
    "convolution": _convolution,
    **{name: function for rank in (1, 2, 3) for name, function in _of_rank(rank).items()},
    **{f"upsample_{name}.vec": _resize for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d.vec": _bicubic,
    "_upsample_bicubic2d_aa.vec": functools.partial(
        _bicubic, antialias=1, exclude_outside=1, cubic_coeff_a=-0.5
    ),
    "pad": _pad,
    "constant_pad_nd": lambda x, sizes, value=0: _pad(x, sizes, value=value),
    "_native_batch_norm_legit_no_training": lambda x, w, b, mean, var, _, eps: [
        ops.batch_norm(x, w, b, mean, var, eps)
    ],
    "_native_batch_norm_legit": _batch_statistics,
    "_native_batch_norm_legit_functional": _batch_statistics,
    "native_layer_norm": lambda x, shape, *rest: [ops.layer_norm(x, len(shape), *rest)],
    "native_group_norm": lambda x, w, b, *rest: [ops.group_norm(x, rest[-2], w, b, rest[-1])],
    "instance_norm": _instance_norm,
    "rms_norm": lambda x, shape, weight=None, eps=None: ops.rms_norm(
        x, len(shape), weight, 2.0**-23 if eps is None else eps
    ),
    # Activations.
    "relu": jax.nn.relu,
    "leaky_relu": jax.nn.leaky_relu,
    "prelu": lambda x, slope: jnp.where(x >= 0, x, x * ops.by_channel(slope, x)),
    "elu": lambda x, alpha=1, scale=1, inner=1: _scaled(
        jnp.where(x > 0, x, jax.nn.elu(_scaled(x, inner), alpha)), scale
    ),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "silu": jax.nn.silu,
    "mish": jax.nn.mish,
    "sigmoid": jax.nn.sigmoid,
    "log_sigmoid": jax.nn.log_sigmoid,
    "softplus": lambda x, beta=1, threshold=20: jnp.where(
        x * beta > threshold, x, jax.nn.softplus(x * beta) / beta
    ),
    "hardsigmoid": jax.nn.hard_sigmoid,
    "hardswish": jax.nn.hard_swish,
    "hardtanh": lambda x, low=-1, high=1: xp.clip(x, low, high),
    "clamp": lambda x, low=None, high=None: xp.clip(x, low, high),
    "_softmax": lambda x, dim, _: ops.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: ops.log_softmax(x, dim),
    # Arithmetic.
    "add": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "div": _divide,
    "erf": jax.lax.erf,
    "rsqrt": lambda x: jax.lax.rsqrt(x * 1.0),
    "round.default": xp.round,
    "cumsum": lambda x, dim: xp.cumsum(x, axis=dim),
    **{name: ops.reduction(getattr(xp, name)) for name in _REDUCTIONS.split()},
    "mean": ops.reduction(ops.mean),
    "var.correction": _variance,
    "linalg_vector_norm": _norm,
    "linalg_householder_product": _householder_product,
    "linalg_solve": jnp.linalg.solve,
    "linalg_matrix_exp": jax.scipy.linalg.expm,
    "max.default": xp.max,
    "min.default": xp.min,
    "max.dim": _extreme("max"),
    "min.dim": _extreme("min"),
    "argmax": lambda x, dim=None, keepdim=False: xp.argmax(x, axis=dim, keepdims=keepdim),
    # Shapes and indices.
    "sym_size": lambda x, dim: x.shape[dim],
    "sym_numel": lambda x: x.size,
    "view.default": xp.reshape,
    "permute": xp.transpose,
    "expand": _expand,
    "squeeze.dims": lambda x, dims: xp.squeeze(x, axis=tuple(dims)),
    "unsqueeze": xp.expand_dims,
    "cat": lambda arrays, dim=0: xp.concatenate([x for x in arrays if x.shape != (0,)], axis=dim),
    "split_with_sizes": ops.split,
    "slice": lambda x, dim=0, *limits: ops.sliced(x, dim, *limits),
    "select": ops.select,
    "slice_scatter": _slice_scatter,
    "select_scatter": lambda x, part, dim, i: _slice_scatter(
        x, xp.expand_dims(part, dim), dim, i, i + 1 or None
    ),
    "copy": lambda x, source, *_: xp.broadcast_to(source, x.shape),
    "index.Tensor": ops.indexed,
    "index_put": _index_put,
    "index_select": lambda x, dim, index: xp.take(x, index, axis=dim),
    "gather": ops.gather,
    "diagonal": xp.diagonal,
    "flip": lambda x, dims: xp.flip(x, tuple(dims)),
    "roll": lambda x, shifts, dims=(): xp.roll(x, tuple(shifts), tuple(dims) or None),
    "repeat": xp.tile,
    # New arrays.
    "arange": np.arange,
    "scalar_tensor": np.asarray,
    "empty": np.zeros,
    "full": np.full,
    "full_like": lambda x, value: np.full(x.shape, value),
}
