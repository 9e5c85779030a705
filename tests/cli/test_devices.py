import pytest

from uc_jax.cli.devices import Devices, idle_gpus


@pytest.mark.parametrize(
    ("tasks", "node", "seen", "advice"),
    [
        ("", 0, 4, ""),
        ("4(x2)", 1, 1, ""),
        ("1(x2)", 1, 4, ""),
        ("4(x2),1", 1, 1, ""),
        ("4(x2),1", 2, 1, "--ntasks-per-node=4"),
        ("1(x12)", 11, 1, "sees 1 of the 4 GPUs"),
        ("4", 0, 0, "cuda13"),
    ],
)
def test_gpus_that_no_task_sees_are_told_of(tasks, node, seen, advice):
    slurm = {"GPUS_ON_NODE": "4", "STEP_TASKS_PER_NODE": tasks, "NODEID": str(node)}
    warning = idle_gpus({f"SLURM_{name}": value for name, value in slurm.items()}, seen)
    assert advice in warning
    assert bool(warning) == bool(advice)


def test_a_command_warns_only_on_a_node_with_gpus(monkeypatch, capsys):
    monkeypatch.setattr("uc_jax.cli.devices.use_cache", lambda folder: None)
    monkeypatch.delenv("SLURM_GPUS_ON_NODE", raising=False)
    Devices().start()
    assert not capsys.readouterr().err
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1000")
    Devices().start()
    assert "of the 1000 GPUs" in capsys.readouterr().err
