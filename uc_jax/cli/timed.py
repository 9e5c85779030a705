"""`uc-jax`, for the benchmark: it ends by printing its peak memory, compile time and programs."""

import argparse
import contextlib
import importlib
import json
import resource
import runpy
import sys
from pathlib import Path
from typing import Any

from uc_jax.cli import dispatch

_SHOWN = 15


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m uc_jax.cli.timed", allow_abbrev=False)
    parser.add_argument("--profile", action="store_true", help="list programs, waits, host work")
    parser.add_argument("--json", type=Path, help="write that profile to this file")
    parser.add_argument("--as_gpu", type=float, help="take the branches of a GPU with so many GB")
    parser.add_argument("--h100", action="store_true", help="compile each program for an H100")
    parser.add_argument("job", nargs=argparse.REMAINDER, help="a command or SCRIPT.py, and flags")
    given = parser.parse_args()
    # This is what the command does as it loads JAX, which the instrument loads first here.
    with dispatch.loading_jax():
        from uc_jax._jax import gpu_to_compile_for
        from uc_jax.benchmark.instrument import Profile, covered, posing_as_gpu

        if given.job and given.job[0] in dispatch.COMMANDS:
            importlib.import_module(f"uc_jax.cli.{given.job[0]}")
    detail, status = bool(given.profile or given.json or given.h100), 0
    pose = posing_as_gpu(int(given.as_gpu * 1e9)) if given.as_gpu else contextlib.nullcontext()
    with pose, Profile(detail) as profile:
        if given.job and given.job[0].endswith(".py"):
            sys.argv = given.job
            runpy.run_path(given.job[0], run_name="__main__")
        else:
            status = dispatch.main(given.job)
    peak, summary = _peak_gigabytes(), profile.summary()
    if given.h100 and (device := gpu_to_compile_for()):
        summary["h100"] = profile.compile_for(device)
    elif given.h100:
        print("To compile for an H100, install jax-cuda13-pjrt and set JAX_PLATFORMS=cpu.")
    if given.json:
        given.json.write_text(json.dumps(summary))
    elif detail:
        _print(summary)
    # Tracing and lowering count too, and threads that compile at once count once.
    print(peak, covered(profile.preparing), len(profile.programs))
    return status


def _print(summary: dict[str, Any]) -> None:
    def section(title: str, rows: list[str]) -> None:
        print(f"\n{title}", *rows[:_SHOWN], sep="\n  ")

    programs, host = summary["programs"], sum(summary["host"].values())
    each = [time for times in programs.values() for time in times]
    section(
        f"{len(each)} programs: {sum(each):.1f} s of compiling in {summary['compiling']:.1f} s",
        [", ".join(f"{name} ×{len(x)} {sum(x):.2f}" for name, x in programs.items())],
    )
    section(
        f"{sum(summary['waits'].values())} waits, by stage: {summary['stages']}",
        [f"{count:6} {site}" for site, count in summary["waits"].items()],
    )
    kinds = ", ".join(f"{kind} {time:.1f}" for kind, time in summary["kinds"].items())
    section(
        f"The host works {host:.1f} s in {summary['window']:.1f} s, or "
        f"{host / max(summary['window'], 1e-9):.1%}. The threads' CPU seconds: {kinds}",
        [f"{time:6.2f} {site}" for site, time in summary["host"].items()],
    )
    if found := summary.get("h100"):
        failed = [f"{name}: {x}" for name, x in found if isinstance(x, str)]
        sizes = sorted(((x, name) for name, x in found if isinstance(x, int)), reverse=True)
        scratch = [f"{size / 1e6:8.1f} MB of scratch: {name}" for size, name in sizes[:5]]
        lowered = [name for name, x in found if x is None]
        title = f"{len(failed)} of {len(found)} programs fail to compile for an H100"
        section(f"{title}. Only lowered, for want of cuSOLVER: {lowered}", failed + scratch)


def _peak_gigabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    # On Linux, getrusage starts a child's peak from its parent's.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    sys.exit(main())
