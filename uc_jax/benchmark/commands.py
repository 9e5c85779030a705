"""The commands that people run, from start to exit: their times, and what a GPU would wait for."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from uc_jax.benchmark import resnet
from uc_jax.benchmark.measurement import Measurement, speedup
from uc_jax.benchmark.timing import run_command

_STUDY = (
    "--widths=64,192 --depths=2,4 --learning_rates=0.01,0.03 --batch_sizes=64 --dropouts=0,0.1 "
    "--sizes=500,1500 --label_noises=0,0.1 --seeds=1 --max_epochs=500"
)


class _Targets(NamedTuple):
    """A job's speed-up over release 0.1.0 on a CPU, and its seconds and programs on an H100."""

    speedup: float
    seconds: float | None = None
    programs: int | None = None


_TARGETS = {
    "reproduce": _Targets(1 / 1.2, 20),
    "certify_table": _Targets(3),
    "certify_images": _Targets(1.5, 15, 12),
    "resnet18": _Targets(1.5),
    "study": _Targets(2, 60, 60),
}
# A CPU would take hours over an accelerator's lanes, so their training is cut short.
_SHORTER = {
    "reproduce": ["--sampler=exact", "--seeds=2", "--max_epochs=1"],
    "study": ["--cross_entropy=1"],
}


def timed(job: str, fashion_mnist: str, release: str) -> Iterator[Measurement]:
    """A job from a cold cache, beside an earlier `release`'s, and beside the host's CPU."""
    targets, on_cpu = _TARGETS[job], jax.default_backend() == "cpu"
    with _arguments(job, fashion_mnist) as arguments:
        ours = run_command(arguments)
        limit = None if on_cpu else targets.seconds
        yield Measurement(f"{job}_time", ours.seconds, " s", "at most", limit, ours._asdict())
        yield Measurement(f"{job}_memory", ours.peak_gigabytes, " GB", "at most", 4, {})
        yield Measurement(f"{job}_programs", ours.programs, "", "at most", targets.programs, {})
        if release:
            seconds = {"release": run_command(arguments, release).seconds, "ours": ours.seconds}
            yield speedup(f"{job}_vs_release", targets.speedup, seconds)
        if not on_cpu:
            cpu = run_command(arguments, settings={"JAX_PLATFORMS": "cpu"})
            yield speedup(f"{job}_vs_cpu", 1, {"cpu": cpu.seconds, "ours": ours.seconds})


def counted(job: str, fashion_mnist: str) -> Iterator[Measurement]:
    """What sets a job's time on an accelerator. With none, the CPU takes an H100's branches."""
    on_cpu = jax.default_backend() == "cpu"
    with _arguments(job, fashion_mnist) as arguments, tempfile.TemporaryDirectory() as folder:
        options = [f"--json={folder}/profile.json"]
        if on_cpu:
            options += "--as_gpu=80", "--h100"
            arguments = [*arguments, "--cores=1", *_SHORTER.get(job, [])]
        process = run_command(arguments, options=options)
        profile = json.loads(Path(folder, "profile.json").read_text())
    host, stages = sum(profile["host"].values()), profile["stages"]
    details = {"host_seconds": host, "window_seconds": profile["window"]}
    yield Measurement(f"{job}_host", 100 * host / profile["window"], "%", "at most", 10, details)
    if seconds := profile["kinds"].get("convolutions"):
        yield Measurement(f"{job}_host_on_convolutions", seconds, " s", "at most", None, {})
    yield Measurement(f"{job}_waits_in_a_stage", max(stages.values()), "", "at most", 99, stages)
    most = _TARGETS[job].programs
    yield Measurement(f"{job}_programs_for_a_gpu", process.programs, "", "at most", most, {})
    if "h100" in profile:
        failed = {f"{name}: {x}": 1.0 for name, x in profile["h100"] if isinstance(x, str)}
        yield Measurement(f"{job}_programs_that_fail", len(failed), "", "at most", 0, failed)


@contextlib.contextmanager
def _arguments(job: str, fashion_mnist: str) -> Iterator[list[str]]:
    """A job's command line, while the files that it reads exist."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if job == "reproduce":
            yield [job]
        elif job == "resnet18":
            yield ["bounds", *resnet.write_files(folder, images=256), "--noflatness", "--margin=1"]
        elif job == "certify_table":
            yield ["certify", f"--data={_made_up(folder, (569, 30), classes=2)}"]
        else:
            is_there = Path(fashion_mnist).exists()
            path = fashion_mnist if is_there else _made_up(folder, (60_000, 28, 28), classes=10)
            flags = _STUDY.split() if job == "study" else []
            yield [job.partition("_")[0], f"--data={Path(path).absolute()}", *flags]


def _made_up(folder: Path, shape: tuple[int, ...], classes: int) -> Path:
    """A file of Gaussian classes that overlap a little."""
    generator = np.random.default_rng(0)
    y, centres = (
        generator.integers(classes, size=shape[0]),
        generator.normal(size=(classes, *shape[1:])),
    )
    centres *= 3 / np.sqrt(centres[0].size)
    x = generator.standard_normal(shape, np.float32) + centres.astype(np.float32)[y]
    np.savez(folder / "data.npz", x=x, y=y)
    return folder / "data.npz"
