"""A command as a process: its pipes, its signals, its memory and its cache."""

import os
import subprocess
import sys

import jax
import pytest

from uc_jax import cli, experiments

pytestmark = [pytest.mark.whole, pytest.mark.skipif(os.name != "posix", reason="sends signals")]


def python(script, *arguments):
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


def test_a_sweep_whose_reader_has_gone_goes_on(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    flags = (
        "--input_dims=2",
        "--sizes=50",
        "--seeds=1",
        "--width=4",
        "--max_epochs=3",
        "--shard=0/1",
    )
    command = [sys.executable, "-m", "uc_jax", "sweep", *flags, f"--out={tmp_path}"]
    with os.fdopen(writing) as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=pipe).returncode == 0
    assert len(experiments.load_sweep_table(tmp_path)) == 2


def test_an_interrupt_in_a_collectors_callback_during_start_up_stops_with_the_truth():
    done = python("""if True:
        import gc, signal, sys
        from uc_jax import cli
        signal.signal(signal.SIGINT, signal.default_int_handler)
        gc.callbacks.append(lambda *_: "numpy" in sys.modules and signal.raise_signal(2))
        cli.main(["certify", "--help"])""")
    assert (done.returncode, done.stdout) == (130, "")
    assert done.stderr.startswith(
        "uc-jax certify: interrupted: the same command goes on from its checkpoint"
    )


@pytest.mark.parametrize(
    "error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 419 GB\nmore")]
)
def test_a_lack_of_memory_gets_one_line(error, monkeypatch, tmp_path, capsys):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(experiments, "run_theory", fail)
    assert cli.main(["theory", f"--out={tmp_path}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("uc-jax theory: out of memory")


@pytest.mark.parametrize("cut", ["entry", "time"])
def test_a_cache_entry_that_a_kill_cut_short_is_dropped(tmp_path, cut):
    script = """if True:
        import os, sys, jax
        from uc_jax.cli.cache import use_cache
        jax.config.update("jax_enable_compilation_cache", True)
        use_cache(sys.argv[1])
        for name in sys.argv[2:]:
            jax.jit(getattr(jax.lax, name))(1.0)"""
    python(script, tmp_path, "sin")
    (entry,), (time,) = tmp_path.glob("*-cache"), tmp_path.glob("*-atime")
    size = entry.stat().st_size
    if cut == "entry":
        entry.write_bytes(entry.read_bytes()[: size // 2])
    else:
        time.unlink()
    done = python(script, tmp_path, "cos", "sin")
    assert (done.returncode, done.stderr) == (0, "")
    assert len(list(tmp_path.glob("*-cache"))) == 2
    assert entry.stat().st_size > 0.9 * size
