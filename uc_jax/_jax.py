"""The package's `jit`, and its only use of JAX's private and experimental modules.

jaxlib 0.10.2 hands sums, with the elementwise work around them, to YNNPACK, and some of those
fusions silently give wrong numbers (github.com/jax-ml/jax/issues/39103). Single products and
convolutions are not affected, and are the only ones that matter for speed here. `jit` turns those
fusions off. Inside a caller's own `jax.jit`, which takes no such option, `separate_sums` does.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.distributed import global_state
from jax._src.interpreters import mlir
from jax.experimental import topologies
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import get_opaque_trace_state

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_NO_FUSED_SUMS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,"
    "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
}
# The option is experimental, so later releases, which have no need of it, are not given it.
_AFFECTED = jax.__version_info__ < (0, 12)
# Whether what is being traced will be compiled with that option. JAX's caches tell the two apart.
_GUARDED = jax.make_user_context(False)
_SEPARATE = "uc_jax_separate_sums"
# Assumed for an accelerator that does not report its memory.
_SMALL_MEMORY = 2**32
# The figures of an H100 SXM, as XLA's `GpuTargetConfigProto`.
_H100 = """
    platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }
    gpu_device_info {
        cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        registers_per_block_limit: 65536 registers_per_core_limit: 65536
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
        shared_memory_per_core: 233472
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    }"""


def jit(
    *static: str, donate: str | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a function as `jax.jit` does, with these arguments static or donated."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        options: dict[str, Any] = {"static_argnames": static, "donate_argnames": donate}
        plain = jax.jit(function, **options)
        guarded = jax.jit(function, **options, compiler_options=_NO_FUSED_SUMS)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return _call(plain, guarded, *args, **kwargs)

        return call

    return decorate


@contextlib.contextmanager
def separate_sums() -> Iterator[None]:
    """Keeps the reductions traced here, and in their derivatives, out of the faulty fusions.

    Each function that a user may compile is decorated with `@separate_sums()`, unless it has `jit`.
    """
    needed = _AFFECTED and not _GUARDED.value
    with set_xla_metadata(**{_SEPARATE: "true"} if needed else {}):
        yield


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Lets JAX compute in float64: on the default device, or on the host's CPU beside a TPU."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        if jax.default_backend() == "tpu":
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        yield


def unfused(compute: Callable[[], jax.Array]) -> jax.Array:
    """Computes an array once. Left alone, XLA repeats a random generator inside each consumer.

    On a CPU it fuses through a barrier, but not through a branch that it cannot predict.
    """
    result = jax.eval_shape(compute)
    always = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(always, compute, lambda: jnp.zeros_like(result))


def as_one_kernel(loop: Callable[..., Result], *arguments: Any) -> Result:
    """Asks the CPU compiler for one kernel, where it would dispatch each small operation alone."""
    if jax.default_backend() != "cpu":
        return loop(*arguments)
    with set_xla_metadata(xla_cpu_small_call="true", inlineable="false"):
        return jax.jit(loop)(*arguments)


def accelerator_bytes() -> int | None:
    """The memory that JAX may use on a local device, or None on a CPU.

    It is the limit and not what is free, so that shapes, and with them roundings, repeat.
    """
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return None
    return (device.memory_stats() or {}).get("bytes_limit", _SMALL_MEMORY)


def gpu_to_compile_for() -> Any:
    """A local GPU, else a stand-in for an H100 if XLA's CUDA plugin has loaded, else None."""
    if jax.default_backend() == "gpu":
        return jax.local_devices()[0]
    try:
        topology = topologies.get_topology_desc("", "cuda", target_config=_H100, topology="1x1x1")
    except NotImplementedError:
        return None
    return topology.devices[0]


def shareable_copy(x: np.ndarray) -> np.ndarray:
    """A copy that starts at a multiple of 64 bytes, so `jax.device_put` on a CPU makes no other."""
    buffer = np.empty(x.nbytes + 64, np.uint8)
    copy = buffer[-buffer.ctypes.data % 64 :][: x.nbytes].view(x.dtype).reshape(x.shape)
    copy[:] = x
    return copy


def distributed_state() -> Any:
    """The `process_id`, `num_processes` and key-value `client` of `jax.distributed`."""
    return global_state


def _call(plain: Any, guarded: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _AFFECTED and is_outermost() and jax.default_backend() == "cpu":
        with _GUARDED(True):
            return guarded(*args, **kwargs)
    with separate_sums():
        return plain(*args, **kwargs)


def is_outermost() -> bool:
    """Whether no transformation is tracing. JAX takes compiler options only then."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


def _lower_apart(rule: Any, context: Any, x: Any, **params: Any) -> Any:
    """JAX's `rule` for a reduction. One under `separate_sums` stands between two fences."""
    dtype = context.avals_out[0].dtype
    marks = getattr(context.jaxpr_eqn_ctx, "xla_metadata", None) or {}
    if _SEPARATE not in marks or not jnp.issubdtype(dtype, jnp.floating):
        return rule(context, x, **params)
    # Rounding to a type's own precision changes nothing, and YNNPACK does not fuse across it.
    bits = mlir.i32_attr(jnp.finfo(dtype).nexp), mlir.i32_attr(jnp.finfo(dtype).nmant)
    (result,) = rule(context, mlir.hlo.reduce_precision(x, *bits), **params)
    return [mlir.hlo.reduce_precision(result, *bits)]


if _AFFECTED:
    for _name in "sum", "max", "min", "window_sum", "window_max", "window_min":
        _reduction = getattr(jax.lax, f"reduce_{_name}_p")
        _rule = functools.partial(_lower_apart, mlir._lowerings[_reduction].rule)
        mlir.register_lowering(_reduction, _rule, platform="cpu")
