"""Real processes: two hosts on the loopback interface, shards at once, and signals."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from uc_jax import cli

SCRIPT = Path(__file__).parents[2] / "scripts" / "sweep.py"
pytestmark = [pytest.mark.whole, pytest.mark.skipif(os.name != "posix", reason="sends signals")]


@pytest.fixture
def start(sweep, as_flags):
    """Starts the small sweep on one core, and kills what is left when the test ends."""
    with contextlib.ExitStack() as stack:
        # A shell's background job ignores SIGINT, and its children would inherit that.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGINT, before)

        def run(out, *flags):
            command = [sys.executable, SCRIPT, *as_flags(sweep.config), "--cores=1", f"--out={out}"]
            direct = {key: x for key, x in os.environ.items() if "_proxy" not in key.lower()}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = stack.enter_context(subprocess.Popen([*command, *flags], env=direct, **pipes))
            stack.callback(process.kill)
            return process

        yield run


def two_hosts():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    return [["--distributed", address, "--num_processes=2", f"--process_id={i}"] for i in (0, 1)]


def wait_for(folder, pattern, process):
    while not any(folder.glob(pattern)):
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.02)


def table(folder):
    return (folder / "sweep.csv").read_bytes()


def test_two_hosts_with_no_common_disk_give_one_hosts_table(start, results_folder, tmp_path):
    # Each has runs from an earlier attempt: some are its own share, and some the other's.
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder, pattern in zip(folders, ["*validation_m100*", "*margin_m100*"], strict=True):
        (folder / "runs/sweep").mkdir(parents=True)
        for path in results_folder.glob(f"runs/sweep/{pattern}"):
            shutil.copy(path, folder / "runs/sweep")
    hosts = [start(folder, *flags) for folder, flags in zip(folders, two_hosts(), strict=True)]
    said = [host.communicate(timeout=300)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], said
    assert table(folders[0]) == table(results_folder)
    assert "sweep: 2 to run" in said[1]
    assert "The first host makes the table" in said[1]
    assert not (folders[1] / "sweep.csv").exists()


def test_two_hosts_may_share_a_folder(start, results_folder, tmp_path):
    hosts = [start(tmp_path, *flags) for flags in two_hosts()]
    said = [host.communicate(timeout=300)[0] for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], said
    assert table(tmp_path) == table(results_folder)


def test_a_host_that_dies_stops_the_other_with_a_message(start, tmp_path):
    first, second = (
        start(tmp_path / flags[-1], *flags, "--seeds=500", "--heartbeat_seconds=5")
        for flags in two_hosts()
    )
    wait_for(tmp_path, "*=1/runs/sweep/*.npz", second)
    second.kill()
    assert "heartbeat" in first.communicate(timeout=120)[0]
    assert first.returncode


def test_hosts_with_different_flags_refuse(start, tmp_path):
    hosts = [start(tmp_path, *flags, f"--seeds={n}") for n, flags in enumerate(two_hosts(), 1)]
    said = "".join(host.communicate(timeout=120)[0] for host in hosts)
    assert "host 1 has other flags or data" in said
    assert all(host.returncode for host in hosts)
    assert not list(tmp_path.iterdir())


def test_shards_that_are_stopped_by_signals_are_finished_by_the_plain_command(
    start, sweep, as_flags, results_folder, tmp_path
):
    signals = {signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGKILL: -9}
    flags = "--seeds=500", "--checkpoint_seconds=0"
    shards = [start(tmp_path, *flags, f"--shard={index}/3") for index in range(3)]
    for index, (shard, number) in enumerate(zip(shards, signals, strict=True)):
        wait_for(tmp_path, f"runs/*/**/d3_validation_m300_seed{index}.npz", shard)
        shard.send_signal(number)
    for shard, (number, status) in zip(shards, signals.items(), strict=True):
        said = shard.communicate(timeout=60)[0]
        assert shard.returncode == status
        assert ("finished runs are saved" in said) == (number != signal.SIGKILL)
    assert cli.main(["sweep", *as_flags(sweep.config), f"--out={tmp_path}"]) == 0
    assert table(tmp_path) == table(results_folder)
