"""The package's `jit`, and its only use of JAX's private and experimental modules.

jaxlib 0.10.2 hands sums, with the elementwise work around them, to YNNPACK, and some of those
fusions silently give wrong numbers (github.com/jax-ml/jax/issues/39103). Single products and
convolutions are not affected, and are the only ones that matter for speed here. `jit` turns those
fusions off. Inside a caller's own `jax.jit`, which takes no such option, `separate_sums` does.

`jit` is for functions defined at the top of a module. `jit_by_jaxpr` is for closures, such as
anything that calls a user's model. `compile_ahead` compiles either while other work goes on.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.config import trace_context
from jax._src.distributed import global_state
from jax._src.interpreters import mlir
from jax.experimental import topologies
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, get_opaque_trace_state

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The CPU's option is experimental, so later releases, which have no need of it, are not given it.
_AFFECTED = jax.__version_info__ < (0, 12)
_NO_FUSED_SUMS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,"
    "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
}
_COMPILER_OPTIONS: dict[str, dict[str, Any] | None] = {
    "cpu": _NO_FUSED_SUMS if _AFFECTED else None,
    # Tuning Triton's products took `certify`'s compile time on an H100 from 8 s to 50 s.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}
_BRIEF: dict[str, Any] = {}
if jax.__version_info__ < (0, 11):
    # The CPU's older code generator, with little optimisation. Later releases may not have it.
    _BRIEF = {
        "xla_cpu_use_fusion_emitters": False,
        "xla_backend_optimization_level": 1,
        "xla_cpu_parallel_codegen_split_count": 1,
    }
_SERIAL: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
if _AFFECTED:
    # YNNPACK would share even a small product among all cores.
    _SERIAL |= dict.fromkeys(_NO_FUSED_SUMS, "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION")
# Whether what is being traced will be compiled with no fused sums. JAX's caches know it.
_GUARDED = jax.make_user_context(False)
# JAX's caches of traces are keyed by this too, so a new value makes each of them miss.
_GENERATION = jax.make_user_context(None)
# The compiled programs that `jit_by_jaxpr` keeps. A default report uses fewer than ten.
_MOST_PROGRAMS = 64
_LOOKUP = threading.Lock()
_MOST_WAITING, _SLICES = 4, 8
_COMPILERS = threading.Semaphore(min(os.cpu_count() or 1, 8))
# The programs that are being compiled ahead, each with its function and a lock for its compiler.
_PENDING: dict[Any, tuple[Any, threading.Lock]] = {}
# Parameters that only differentiation and batching read. A finished jaxpr undergoes neither.
_RULES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "remat2": {"policy"},
}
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
    *static: str, donate: str | None = None, brief: bool = False, serial: bool = False
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a function as `jax.jit` does, with these arguments static or donated.

    A `brief` program runs for less time than it takes to compile. A CPU compiles it in about half
    the time, and may run its elementwise work a third slower. A `serial` one has a long chain of
    small operations, which a CPU runs faster on one core than on several.
    """
    tuning = (_BRIEF if brief else {}) | (_SERIAL if serial else {})
    compilers = _COMPILER_OPTIONS | {"cpu": (_COMPILER_OPTIONS["cpu"] or {}) | tuning or None}

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        options: dict[str, Any] = {"static_argnames": static, "donate_argnames": donate}
        plain = jax.jit(function, **options)
        # Asking for the backend here, on import, would start it.
        by_backend = {
            backend: jax.jit(function, **options, compiler_options=chosen)
            for backend, chosen in compilers.items()
        }

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return _call(plain, by_backend, *args, **kwargs)

        vars(call)["ahead"] = functools.partial(_start, plain, by_backend)
        return call

    return decorate


def jit_by_jaxpr(
    function: Callable[..., Result],
    place: Callable[[Any], Any] = lambda arrays: arrays,
    *,
    brief: bool = False,
) -> Callable[..., Result]:
    """Like `jit`, but all functions that trace to the same jaxpr share one compiled program.

    The result traces `function` once for each shape of its arguments, and keeps the arrays that it
    closes over as they were then. So make a new one whenever those may have changed: that costs a
    trace, and no compilation, since they are arguments of the program. Closed-over scalars are part
    of the program. One that calls back into Python is never shared.

    Args:
        function: takes pytrees of arrays, by position. Bind static arguments with a closure.
        place: moves the arrays that it closes over to other devices than the default one.
        brief: as for `jit`.

    Returns:
        The compiled function. Under another transformation it is `function` itself.
    """
    traced: dict[Hashable, tuple[Callable[..., Any], list[Any], Any]] = {}
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)

    def call(*args: Any, ahead: bool = False) -> Result:
        if not is_outermost():
            with separate_sums():
                return function(*args)
        leaves, tree = jax.tree.flatten(args)
        if (key := (tree, *map(jax.typeof, leaves), trace_context())) not in traced:
            with _GUARDED(_can_guard()):
                # JAX would remember its trace of a function that it has seen.
                closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*args)
            arrays = map(_copy, closed.consts)
            consts = place([jax.device_put(x) if isinstance(x, np.ndarray) else x for x in arrays])
            variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
            jaxpr = closed.jaxpr.replace(constvars=[], invars=variables)
            program = keyed(jaxpr, name)
            # Threads that both missed the cache would each compile their own copy.
            with _LOOKUP:
                traced[key] = _compiled(program, brief), consts, jax.tree.structure(shapes)
        compiled, consts, outputs = traced[key]
        run = vars(compiled)["ahead"] if ahead else compiled
        return jax.tree.unflatten(outputs, run(*consts, *leaves))

    vars(call)["ahead"] = functools.partial(call, ahead=True)
    return call


def compile_ahead(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Starts to compile `function` in another thread, so that a later call compiles nothing.

    It is traced and lowered here, under this thread's settings, so errors in tracing are raised
    here. The compiler's are raised by the later call, which waits for its own program only. The
    interpreter's exit waits for the programs that have begun to compile, and drops the others.

    Args:
        function: what `jit` or `jit_by_jaxpr` returned. No transformation may be tracing.
        *args: those of the later call. A `jax.ShapeDtypeStruct` may stand for any array, and has
            a sharding only if the array will be committed to its devices.
        **kwargs: likewise.

    Returns:
        The shapes of the results, which may stand for another function's arguments.
    """
    return vars(function)["ahead"](*args, **kwargs)


@contextlib.contextmanager
def fresh_traces(version: Hashable = None) -> Iterator[None]:
    """Makes `jit`, `scan`, `cond` and `checkpoint` trace again.

    They remember a trace by the identity of their function, and with it whatever that closed over
    at the time. An operation that runs here is compiled again, but only once for each `version`.
    """
    with _GENERATION(object() if version is None else version):
        yield


def trace_afresh(function: Callable[..., Any], *args: Any) -> ClosedJaxpr:
    """The jaxpr of a user's function as it is now."""
    with fresh_traces(), _GUARDED(_GUARDED.value or _can_guard()):
        return jax.make_jaxpr(function)(*args)


def map_equations(rule: Callable[[JaxprEqn], JaxprEqn], part: Any) -> Any:
    """A copy of a jaxpr and of its NumPy arrays, with `rule` applied to equations at any depth."""

    @functools.cache
    def of_jaxpr(jaxpr: Any) -> Any:
        # From jax 0.11 on, a closed jaxpr is its own `jaxpr`.
        if (bare := getattr(jaxpr, "jaxpr", jaxpr)) is jaxpr:
            equations = [*map(of_equation, jaxpr.eqns)]
            mapped = jaxpr.replace(eqns=equations, outvars=[*map(of_atom, jaxpr.outvars)])
        else:
            mapped = of_jaxpr(bare)
        if isinstance(jaxpr, ClosedJaxpr):
            return ClosedJaxpr(mapped, [*map(_copy, jaxpr.consts)])
        return mapped

    def of_equation(equation: JaxprEqn) -> JaxprEqn:
        params = {name: of_part(x) for name, x in equation.params.items()}
        return rule(equation.replace(invars=[*map(of_atom, equation.invars)], params=params))

    def of_atom(x: Any) -> Any:
        # A literal that is no Python number may be a view of the caller's array.
        is_view = isinstance(x, Literal) and not getattr(x.aval, "weak_type", False)
        return Literal(_copy(x.val), x.aval) if is_view else x

    def of_part(part: Any) -> Any:
        if isinstance(part, Jaxpr | ClosedJaxpr):
            return of_jaxpr(part)
        return tuple(map(of_part, part)) if type(part) is tuple else part

    return of_part(part)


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


def paced(results: Iterable[Result]) -> Iterator[Result]:
    """Yields results as they are dispatched, and keeps the host at most a few ahead of the device.

    The device always has work waiting, and the inputs that wait with it take little memory.
    """
    waiting = collections.deque[Result]()
    for result in results:
        waiting.append(result)
        if len(waiting) > _MOST_WAITING:
            jax.block_until_ready(waiting.popleft())
        yield result


def folded(step: Callable[[Result, Any], Result], parts: Iterable[Any], start: Result) -> Result:
    """`functools.reduce` for a compiled step, `paced`. It does not wait for the last result."""
    return collections.deque(paced(itertools.accumulate(parts, step, initial=start)), 1).pop()


def unfused(compute: Callable[[], jax.Array]) -> jax.Array:
    """Computes an array once. Left alone, XLA repeats a random generator inside each consumer.

    On a CPU it fuses through a barrier, but not through a branch that it cannot predict.
    """
    result = jax.eval_shape(compute)
    always = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(always, compute, lambda: jnp.zeros_like(result))


def reduced(combine: Any, x: jax.Array) -> jax.Array:
    """Reduces the last axis by `jnp.add`, or by `jnp.maximum` if no entry is negative.

    A CPU would store all of `x` first, and then not vectorise. So a few slices are combined first.
    """
    length = x.shape[-1] // _SLICES
    if length < 32:
        return combine.reduce(x, -1, initial=0)
    *slices, rest = jnp.split(x, length * np.arange(1, _SLICES + 1), -1)
    return combine(
        *(combine.reduce(z, -1, initial=0) for z in (functools.reduce(combine, slices), rest))
    )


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


def distributed_state() -> Any:
    """The `process_id`, `num_processes` and key-value `client` of `jax.distributed`."""
    return global_state


def _call(plain: Any, by_backend: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    compiled = by_backend.get(jax.default_backend(), plain) if is_outermost() else plain
    with _GUARDED(True) if _can_guard() else separate_sums():
        if any(owner is compiled for owner, _ in _PENDING.copy().values()) and is_outermost():
            program = compiled.lower(*args, **kwargs)._lowering
            if pending := _PENDING.get(program):
                with pending[1]:
                    program.compile()
        return compiled(*args, **kwargs)


def _start(plain: Any, by_backend: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    compiled = by_backend.get(jax.default_backend(), plain)
    with _GUARDED(True) if _can_guard() else separate_sums():
        traced = compiled.trace(*args, **kwargs)
        # JAX keeps one of these for each program, and keeps the executable in it.
        program = traced.lower()._lowering
    if _PENDING.setdefault(program, entry := (compiled, threading.Lock())) is entry:
        threading.Thread(target=_compile, args=(program,), daemon=False).start()
    return traced.out_info


def _compile(program: Any) -> None:
    # The call that needs the program meets any error again.
    with _COMPILERS, _PENDING[program][1], contextlib.suppress(Exception):
        if threading.main_thread().is_alive():
            program.compile()
    del _PENDING[program]


def _can_guard() -> bool:
    return _AFFECTED and is_outermost() and jax.default_backend() == "cpu"


def is_outermost() -> bool:
    """Whether no transformation is tracing. JAX takes compiler options only then."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current == get_opaque_trace_state()


@dataclasses.dataclass(frozen=True)
class KeyedJaxpr:
    """A jaxpr that equals any other that computes the same. Profiles show its `name`."""

    key: Hashable
    jaxpr: Jaxpr = dataclasses.field(compare=False)
    name: str = dataclasses.field(compare=False)


def keyed(jaxpr: Jaxpr, name: str) -> KeyedJaxpr:
    return KeyedJaxpr(_key_of(jaxpr, {}), jaxpr, name)


@functools.lru_cache(_MOST_PROGRAMS)
def _compiled(keyed: KeyedJaxpr, brief: bool) -> Callable[..., Any]:
    # It is lowered again for each device, when the caller may have written into its arrays.
    jaxpr = map_equations(lambda equation: equation, keyed.jaxpr)

    def run(*args: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr, [], *args)

    run.__name__ = keyed.name
    return jit(brief=brief)(run)


def _copy(x: Any) -> Any:
    return np.array(x) if isinstance(x, np.ndarray) else x


def _key_of(part: Any, known: dict[int, Hashable]) -> Hashable:
    """All that a jaxpr, or a parameter in it, says. Numbers count by their bits."""
    if isinstance(part, Jaxpr | ClosedJaxpr):
        if id(part) not in known:
            consts, bare = (
                (part.consts, part.jaxpr) if isinstance(part, ClosedJaxpr) else ([], part)
            )
            known[id(part)] = _key_of(consts, known), *_equation_keys(bare, known)
        return known[id(part)]
    if isinstance(part, tuple | list):
        return type(part), *(_key_of(x, known) for x in part)
    if isinstance(part, Mapping):
        return _key_of(list(part.items()), known)
    if isinstance(part, jax.Array) and jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
        return part.dtype, _key_of(jax.random.key_data(part), known)
    if isinstance(part, float | complex | np.generic) or hasattr(part, "__array__"):
        array = np.asarray(part)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    return (type(part), part) if isinstance(part, Hashable) else object()


def _equation_keys(jaxpr: Jaxpr, known: dict[int, Hashable]) -> Iterator[Hashable]:
    numbers: dict[Any, int] = {}

    def variables(atoms: Any) -> Hashable:
        return tuple(
            (_key_of(x.val, known), x.aval)
            if isinstance(x, Literal)
            else (numbers.setdefault(x, len(numbers)), x.aval)
            for x in atoms
        )

    yield variables(jaxpr.constvars), variables(jaxpr.invars)
    for equation in jaxpr.eqns:
        rules = _RULES.get(equation.primitive.name, ())
        params = {name: x for name, x in equation.params.items() if name not in rules}
        # What a Python function will do cannot be read from it.
        if any(
            callable(x) and not isinstance(x, type | jax.sharding.Mesh) for x in params.values()
        ):
            yield object()
        yield equation.primitive, equation.ctx, _key_of(params, known)
        yield variables(equation.invars), variables(equation.outvars)
    yield variables(jaxpr.outvars)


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


def _lower_high_word(rule: Any, context: Any, x: Any, y: Any) -> Any:
    """JAX's `rule` for Philox's `mulhi`, which jaxlib 0.10.2 cannot compile under `shard_map`."""
    is_mapped = getattr(context.module_context.axis_context, "manual_axes", None)
    if not is_mapped or context.avals_out[0].dtype != np.uint32:
        return rule(context, x, y)
    with jax.enable_x64(True):
        wide = mlir.lower_fun(lambda x, y: [jnp.uint32(jnp.uint64(x) * jnp.uint64(y) >> 32)])
        return wide(context, x, y)


if _AFFECTED:
    _rule = functools.partial(_lower_high_word, mlir._lowerings[jax.lax.mulhi_p].rule)
    mlir.register_lowering(jax.lax.mulhi_p, _rule)
    for _name in "sum", "max", "min", "window_sum", "window_max", "window_min":
        _reduction = getattr(jax.lax, f"reduce_{_name}_p")
        _rule = functools.partial(_lower_apart, mlir._lowerings[_reduction].rule)
        mlir.register_lowering(_reduction, _rule, platform="cpu")
