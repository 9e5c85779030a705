"""What sets a job's time on an accelerator, and can be measured without one.

These hooks change the whole process, so `uc_jax.cli.timed` uses them in a process of its own.
"""

import collections
import contextlib
import ctypes
import functools
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import jax
import threadpoolctl

from uc_jax import _checks, _jax

_PERIOD = 0.005
_READS = "__array__ __bool__ __float__ __index__ __int__ block_until_ready item tolist".split()  # noqa: SIM905
# Work is the host's if the innermost frame outside these libraries is the job's own.
_HOST_LIBRARIES = {"numpy", "scipy", "pandas", "pyarrow", "sklearn", *sys.stdlib_module_names}
_GET_BUFFER = 1


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the union of these intervals."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


@contextlib.contextmanager
def posing_as_gpu(memory: int) -> Iterator[None]:
    """Makes the package take an accelerator's branches and batch sizes, on the device at hand."""
    real, real_backend = _jax.accelerator_bytes, jax.default_backend

    def backend() -> str:
        # The compiler's options are still those of the real device.
        caller = sys._getframe(1)
        compiles = caller.f_globals is vars(_jax) and caller.f_code.co_name != "as_one_kernel"
        return real_backend() if compiles else "gpu"

    def replace(old: Any, new: Any) -> None:
        for module in [x for name, x in list(sys.modules.items()) if name.startswith("uc_jax")]:
            if vars(module).get("accelerator_bytes") is old:
                vars(module)["accelerator_bytes"] = new

    replace(real, posed := lambda: memory)
    try:
        with mock.patch.object(jax, "default_backend", backend):
            yield
    finally:
        replace(posed, real)


class Profile(contextlib.ExitStack):
    """Records compiling while it is entered, and with `detail` the waits and the host's work too.

    A *wait* is a read of, or a block on, an array that was made since the thread's last wait. So
    the results of one round of dispatches cost one wait. `_jax.paced` costs none, since it leaves
    the device with work.

    The *host's work* is the CPU time of every thread in the job's own code, and in the NumPy, SciPy
    and pandas that this calls. BLAS gets one thread, so that none is missed. Tracing, other
    frameworks, imports, figures and the draws' noise are not in it. Nor are the convolutions'
    operator norms, which do not grow with the points, and are a kind of their own.

    Attributes:
        programs: the name, start and end of each compilation.
        preparing: the spans of tracing, lowering and compiling.
        waits: their number at each call site.
        host: the seconds at each call site.
        kinds: the CPU seconds of Python's threads, by the kind of work.
        window: the seconds after the imports and before the figures.
        lowered: the name, jaxpr and use of float64 of each program.
    """

    def __init__(self, detail: bool = True) -> None:
        super().__init__()
        self.programs: list[tuple[str, float, float]] = []
        self.preparing: list[tuple[float, float]] = []
        self.lowered: list[tuple[str, Any, bool]] = []
        self.waits = collections.Counter[str]()
        self.host, self.kinds = (collections.defaultdict[str, float](float) for _ in range(2))
        self.window, self._detail = 0.0, detail
        self._thread, self._first = threading.local(), threading.Lock()

    def __enter__(self) -> "Profile":
        jax.monitoring.register_event_time_span_listener(self._listen)
        self.callback(jax.monitoring.unregister_event_time_span_listener, self._listen)
        if self._detail:
            import scipy.linalg  # noqa: F401  It has a BLAS of its own.

            self.enter_context(threadpoolctl.threadpool_limits(1, "blas"))
            self._before(_jax.mlir, "lower_jaxpr_to_module", self._keep)
            self._before(jax, "block_until_ready", self._wait)
            done = threading.Event()
            sampler = threading.Thread(target=self._sample, args=(done, threading.get_ident()))
            sampler.start()
            self.callback(sampler.join)
            self.callback(done.set)
        return self

    def summary(self) -> dict[str, Any]:
        """The figures, as JSON. A stage is the file in which the package waits."""
        stages = collections.Counter[str]()
        for site, count in self.waits.items():
            stages[site.partition(":")[0]] += count
        programs = collections.defaultdict[str, list[float]](list)
        for name, start, end in self.programs:
            programs[name].append(end - start)
        return {
            "programs": dict(sorted(programs.items(), key=lambda item: -sum(item[1]))),
            "compiling": covered(span[1:] for span in self.programs),
            "stages": dict(stages.most_common()),
            "waits": dict(self.waits.most_common()),
            "window": self.window,
            "host": dict(sorted(self.host.items(), key=lambda item: -item[1])),
            "kinds": dict(self.kinds),
        }

    def compile_for(self, device: Any) -> list[tuple[str, int | str | None]]:
        """Each program's name, and its bytes of scratch memory there or else its error.

        XLA's plugin alone lacks NVIDIA's libraries. A program that calls one is only lowered for
        it, and gets None.
        """
        found: list[tuple[str, int | str | None]] = []
        placed = jax.sharding.make_single_device_sharding(device)
        for name, closed, x64 in self.lowered:
            function = functools.partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts)
            program = jax.jit(function, compiler_options=_jax._COMPILER_OPTIONS["gpu"])
            try:
                with jax.enable_x64(x64):
                    shapes = [
                        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed)
                        for x in closed.in_avals
                    ]
                    analysis: Any = program.lower(*shapes).compile().memory_analysis()
                found.append((name, analysis.temp_size_in_bytes))
            except Exception as error:
                lacks_library = "No FFI handler registered for cu" in str(error)
                found.append((name, None if lacks_library else _checks.first_line(error)))
        return found

    def _before(self, owner: Any, name: str, hook: Callable[..., None]) -> None:
        function = getattr(owner, name)

        def hooked(*args: Any, **kwargs: Any) -> Any:
            hook(*args)
            return function(*args, **kwargs)

        self.enter_context(mock.patch.object(owner, name, hooked))

    def _listen(self, event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self.preparing.append((start_time, end_time))
        if event.endswith("backend_compile_duration"):
            name = details["fun_name"].removeprefix("jit(").removesuffix(")")
            self.programs.append((name, start_time, end_time))
            # Only now is it certain that the job has configured and started the backend.
            if self._detail and self._first.acquire(blocking=False):
                self._watch_arrays()

    def _keep(self, name: str, jaxpr: Any) -> None:
        self.lowered.append((name, jaxpr, jax.config.values["jax_enable_x64"]))

    def _watch_arrays(self) -> None:
        with jax.core.eval_context():
            array = type(jax.device_put(0))
        for name in _READS:
            self._before(array, name, lambda x, *_: self._wait(x))
        # NumPy reads a CPU's array through the buffer protocol, unseen. Without that slot it calls
        # `__array__`, as it does for an accelerator's. Python 3.11 has no other way to clear it.
        get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
        slot = get_slot(("PyType_GetSlot", ctypes.pythonapi))(array, _GET_BUFFER)
        count = type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p)
        words = (ctypes.c_void_p * count).from_address(id(array))
        words[index := list(words).index(slot)] = None
        self.callback(words.__setitem__, index, slot)

    def _wait(self, tree: Any) -> None:
        known = getattr(self._thread, "known", {})
        arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
        if all(id(x) in known and known[id(x)]() is x for x in arrays):
            return
        frames = _frames(sys._getframe())
        caller = next(x for x in frames if not _module(x).startswith(("jax", __name__)))
        if caller.f_code is not _jax.paced.__code__:
            self.waits[_site(frames)] += 1
            self._thread.known = {id(x): weakref.ref(x) for x in [*jax.live_arrays(), *arrays]}

    def _sample(self, done: threading.Event, main: int) -> None:
        clocks, last, elapsed = {main: _cpu_seconds(main)}, time.perf_counter(), 0.0
        while not done.wait(_PERIOD):
            step, last = (now := time.perf_counter()) - last, now
            stacks = sys._current_frames()
            del stacks[threading.get_ident()]
            before, clocks = clocks, {thread: _cpu_seconds(thread) for thread in stacks}
            for thread, frame in stacks.items():
                spent = max(clocks[thread] - before.get(thread, 0.0), 0)
                if not spent and thread != main:
                    continue
                kind = _kind(frames := _frames(frame))
                self.kinds[kind] += spent
                if kind == "host":
                    self.host[_site(frames)] += spent
                if kind not in ("imports", "figures"):
                    elapsed += step * (thread == main)
                    self.window = elapsed if spent else self.window


def _cpu_seconds(thread: int) -> float:
    """The CPU time of a thread, or 0 if it has ended. Only Linux has these clocks."""
    native = next((x.native_id for x in threading.enumerate() if x.ident == thread), None)
    with contextlib.suppress(OSError):
        # This is the clock of `pthread_getcpuclockid`, which may crash on a thread that has ended.
        return time.clock_gettime(~native << 3 | 6) if native else 0.0
    return 0.0


def _frames(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)]


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _kind(frames: list[FrameType]) -> str:
    names = [f"{_module(frame)}:{frame.f_code.co_name}" for frame in frames]
    if any(name.endswith(":_find_and_load") for name in names):
        return "imports"
    if any(name.startswith(("uc_jax.figures", "matplotlib")) for name in names):
        return "figures"
    outside = (x for x in names if x.partition(":")[0].partition(".")[0] not in _HOST_LIBRARIES)
    caller = next(outside, "")
    if caller.startswith(("jax", "uc_jax._jax", __name__)) or ":trace_to_jaxpr" in "".join(names):
        return "jax"
    if caller.startswith("uc_jax.pac_bayes.draws") and "noise" in caller:
        return "noise"
    if any(name.startswith("uc_jax.measures.convolution:") for name in names):
        return "convolutions"
    return "host" if caller.startswith(("uc_jax", "__main__")) else "other"


def _site(frames: list[FrameType]) -> str:
    """The job's innermost line, and the function that called it."""
    own = [x for x in frames if _module(x).startswith(("uc_jax", "__main__"))]
    own = [x for x in own if not _module(x).startswith(("uc_jax._", __name__))]
    places = [
        f"{Path(*Path(x.f_code.co_filename).parts[-2:])}:{x.f_lineno} {x.f_code.co_name}"
        for x in own
    ]
    return " < ".join(places[:2])
