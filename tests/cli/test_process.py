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


@pytest.mark.parametrize("given", ["", "mine"])
def test_compiled_programs_are_kept_in_the_cache(tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", "home")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    script = """if True:
        import sys, jax
        from uc_jax.cli.devices import use_cache
        use_cache(sys.argv[1])
        jax.jit(jax.lax.sin)(1.0)"""
    done = python(script, given)
    assert (done.returncode, done.stderr) == (0, "")
    assert len(list((tmp_path / (given or "home/uc_jax")).glob("jit_sin-*-cache"))) == 1


@pytest.mark.parametrize(("given", "expected"), [(None, "20"), ("26", "26")])
def test_blas_loads_with_a_short_spin_unless_the_user_chose_one(monkeypatch, given, expected):
    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT", raising=False)
    if given:
        monkeypatch.setenv("OPENBLAS_THREAD_TIMEOUT", given)
    done = python("""if True:
        import os, sys
        def at_numpy(event, arguments):
            if event == "import" and arguments[0] == "numpy":
                print(os.environ.get("OPENBLAS_THREAD_TIMEOUT"), file=sys.stderr)
        sys.addaudithook(at_numpy)
        from uc_jax import cli
        cli.main(["theory", "--help"])""")
    assert set(done.stderr.split()) == {expected}
