"""Checkpoints' names, as people and libraries save them."""

from pathlib import Path

import pytest

from uc_jax import InputError
from uc_jax.experiments.series.files import find_series


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def touch(*names):
        for name in names:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).touch()

    return touch


@pytest.mark.parametrize(
    ("steps", "show_a_metric"),
    [
        ({"epoch_2.pt": 2, "epoch_10.pt": 10}, False),
        ({"Epoch 2.PT": 2, "Epoch 10.PT": 10}, False),
        ({"epoch=9-step=900.ckpt": 900, "epoch=10-step=1000.ckpt": 1000}, False),
        ({"epoch=0-step=50.ckpt": 50, "epoch=0-step=100.ckpt": 100}, False),
        ({"epoch2_step100.pt": 2, "epoch10_step100.pt": 10}, False),
        ({"epoch=2-val_loss=0.91.ckpt": 2, "epoch=10-val_loss=0.35.ckpt": 10}, True),
        ({"weights.02-0.91.npz": 2, "weights.10-0.35.npz": 10}, True),
        ({"net_2_acc91.pth": 2, "net_10_acc85.pth": 10}, True),
        ({"2024-03-09_23-59-01_2.pt": 2, "2024-03-10_00-01-07_10.pt": 10}, False),
        ({"m_20240309-235901_e2.pt": 2, "m_20240310-000107_e10.pt": 10}, False),
        ({"00000900.pt": 900, "00010000.pt": 10000}, False),
        ({"s_500.pt": 500, "s_1.5k.pt": 1500, "s_10k.pt": 10**4, "s_1M.pt": 10**6}, False),
        ({"step_500.pt": 500, "step_1_000.pt": 1000, "step_1e4.pt": 10**4}, False),
        ({"resnet18_lr1e-3_2.pth.tar": 2, "resnet18_lr1e-3_10.pth.tar": 10}, False),
        ({"gpt2_124M_lr0.1_2.pt": 2, "gpt2_124M_lr0.1_10.pt": 10}, False),
        ({"ppo_v2_900_steps.pt": 900, "ppo_v2_1000_steps.pt": 1000}, False),
        ({"model.ckpt-9": 9, "model.ckpt-10": 10}, False),
        ({"ep1-ba900-rank0.pt": 900, "ep2-ba1800-rank0.pt": 1800}, False),
        ({"only_7.pt": 7}, False),
    ],
)
def test_the_order_is_that_of_the_steps(save, steps, show_a_metric):
    save(*(f"run[3]/{name}" for name in steps), "run[3]/config_1.yaml", "run[3]/last.pt")
    found = find_series("run[3]/*")
    assert [(path.name, step) for step, path in found.paths.items()] == list(steps.items())
    assert found.show_a_metric == show_a_metric
    assert [path.name for path in found.unnumbered] == ["last.pt"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("best.pt last.pt", "has no step"),
        ("seed1.pt seed2.pt", "has no step"),
        ("2024-03-09.pt 2024-03-10.pt", "has no step"),
        ("step_2.pt step_02.pt", "both of step 2"),
        ("epoch=3-step=40.ckpt epoch=3-step=40-v1.ckpt", "both of"),
        ("ema_2.pt net_2.pt ema_3.pt net_3.pt", "both of step 2"),
        ("epoch1_step9.pt epoch1_step20.pt epoch2_step9.pt", "both of epoch 1"),
        ("net_1_900.pt net_2_1800.pt", "which number"),
        ("net_1.pt net_2_1800.pt", "which number"),
        ("epoch_1.pt step_900.pt", "only one kind"),
        ("epoch_0.5.pt epoch_1.pt", "whole step"),
        ("", "no checkpoint matches"),
    ],
)
def test_a_doubtful_order_is_refused(save, names, message):
    save(*names.split())
    with pytest.raises(InputError, match=message):
        find_series("*")


def test_folders_lists_and_shards(save):
    save(*(f"hf/checkpoint-{n}/{x}" for n in (500, 1000) for x in ("model.safetensors", "a.json")))
    save("orbax/9/default/_METADATA", "orbax/10/default/_METADATA")
    save("orbax/11.orbax-checkpoint-tmp-0/default/_METADATA")
    save(*(f"big/step{n}-0000{i}-of-00002.safetensors" for n in (9, 10) for i in (1, 2)))
    for params in "hf", "hf/checkpoint-*", "hf/*/model.safetensors":
        assert list(find_series(params).paths) == [500, 1000]
    for between in ",\n":
        listed = between.join(["hf/checkpoint-1000", "hf/checkpoint-500"])
        assert list(find_series(listed).paths) == [500, 1000]
    for params in "orbax", "big", "big/*":
        assert list(find_series(params).paths) == [9, 10]


def test_one_checkpoint_is_no_series(save):
    save("net[1].pt", "net1.pt", "a,b.pt", "hf/model.safetensors", "hf/checkpoint-5/x")
    save("hf/checkpoint-9/x", "orbax/9/default/_METADATA", "orbax/9/_CHECKPOINT_METADATA")
    save("big/m-00001-of-00002.safetensors", "big/m-00002-of-00002.safetensors")
    for params in "net[1].pt", "a,b.pt", "hf", "orbax", "orbax/9", "big", "":
        assert find_series(params) is None


@pytest.mark.parametrize(
    ("name", "shows"),
    [
        ("model-100-0.93.pt", True),
        ("step_100_f1_93.pt", True),
        ("step_100_top1_93.pt", True),
        ("lr0.1_step_100.pt", False),
    ],
)
def test_one_file_alone_may_show_a_metric(name, shows, tmp_path):
    (tmp_path / name).touch()
    series = find_series(f"{tmp_path}/*.pt")
    assert ([*series.paths], series.show_a_metric) == ([100], shows)
