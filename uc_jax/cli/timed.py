"""`uc-jax`, for the benchmark: it ends by printing its peak memory, compile time and programs."""

import resource
import sys
from pathlib import Path
from typing import Any

import jax

from uc_jax.cli import dispatch


def covered(spans: list[tuple[float, float]]) -> float:
    """The length of the union of these intervals."""
    total, reached = 0.0, 0.0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _peak_gigabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, getrusage starts a child's peak from its parent's.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


def main() -> int:
    spans, programs = [], []

    def listen(event: str, start_time: float, end_time: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start_time, end_time))
            programs.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_time_span_listener(listen)
    status = dispatch.main()
    # Tracing and lowering count too, and threads that compile at once count once.
    print(_peak_gigabytes(), covered(spans), sum(programs) / jax.local_device_count())
    return status


if __name__ == "__main__":
    sys.exit(main())
