"""`uc-jax bounds` on a series of checkpoints."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from scipy import stats

from uc_jax import cli
from uc_jax.figures import tracker as figures

pytestmark = pytest.mark.whole
GENERATOR = np.random.default_rng(0)
X, FIRST, LAST, NOISE = (
    np.float32(GENERATOR.normal(size=s)) for s in [(400, 4), (5, 4), (2, 5), (5, 4)]
)
Y = (np.maximum(X @ FIRST.T, 0) @ LAST.T).argmax(axis=1)
DATA = "--data=points.npz", "--mlp=relu"
MEASURES = "--measures=holdout_certificate,test_error,parameter_distance"


def matrix(step):
    return FIRST + NOISE / np.float32(step)


def save(name, step):
    safetensors.numpy.save_file({"0.weight": matrix(step), "2.weight": LAST}, name)


def limit(step, t):
    """Clopper and Pearson's, at δ/(t(t+1))."""
    logits = np.maximum(X @ matrix(step).T, 0) @ LAST.T
    errors = np.sum(((logits[:, 1] - logits[:, 0]) * (2 * Y - 1))[100:] <= 0)
    return stats.beta.isf(0.05 / (t * (t + 1)), errors + 1, 300 - errors)


def distance(step, other):
    return np.linalg.norm(matrix(step) - matrix(other))


def run(*flags, status=0, params=("--params=run/*",)):
    assert cli.main(["bounds", *params, "--out=out", *flags]) == status
    return pd.read_csv("out/series.csv", index_col="step")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.savez("points.npz", x=X[:100], y=Y[:100], x_test=X[100:], y_test=Y[100:])
    Path("run").mkdir()
    for step in 2, 10:
        save(f"run/epoch_{step}.safetensors", step)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "save_figures", lambda *arguments: {})


def test_a_list_of_files_gives_a_table_figures_and_a_page(capsys):
    save("run/best.safetensors", 10)
    table = run(*DATA, MEASURES, params=["--params", *map(str, sorted(Path("run").iterdir()))])
    assert table.index.tolist() == [2, 10]
    np.testing.assert_allclose(table["holdout_certificate"], [limit(2, 1), limit(10, 2)], 1e-6)
    np.testing.assert_allclose(table["parameter_distance"], [0, distance(10, 2)], 1e-5)
    page = Path("out/report.html").read_text()
    assert page.count("data:image/png") == 2
    for text in page, capsys.readouterr().out:
        assert "Left out run/best.safetensors" in text
        assert "epoch 10 has the least certificate" in text
        assert "saved" in text


def test_a_resume_never_reuses_a_look(no_figures):
    first = run(*DATA, MEASURES)
    pd.testing.assert_frame_equal(run(*DATA, MEASURES), first)
    # The trainer deletes its oldest file, which is the reference.
    Path("run/epoch_2.safetensors").unlink()
    save("run/epoch_20.safetensors", 20)
    table = run(*DATA, MEASURES)
    pd.testing.assert_frame_equal(table[:2], first)
    assert table.loc[20, "parameter_distance"] == pytest.approx(distance(20, 2), 1e-5)
    save("run/epoch_10.safetensors", 11)
    save("run/epoch_1.safetensors", 1)
    table = run(*DATA, MEASURES)
    assert table["look"].to_dict() == {1: 4, 2: 1, 10: 5, 20: 3}
    expected = [limit(1, 4), limit(2, 1), limit(11, 5), limit(20, 3)]
    np.testing.assert_allclose(table["holdout_certificate"], expected, 1e-6)
    expected = [0, np.nan, distance(11, 1), distance(20, 1)]
    np.testing.assert_allclose(table["parameter_distance"], expected, 1e-5)
    assert len(list(Path("out").glob(".uc_jax.reference-*"))) == 1


def test_a_metric_in_a_name_charges_for_every_epoch(no_figures):
    run(*DATA, MEASURES)
    Path("run/epoch_2.safetensors").unlink()
    save("run/epoch_30-val_loss=0.21.safetensors", 30)
    table = run(*DATA, MEASURES)
    expected = [np.nan, limit(10, 11), limit(30, 31)]
    np.testing.assert_allclose(table["holdout_certificate"], expected, 1e-6)


def test_a_damaged_file_is_named_and_costs_no_look(no_figures, capsys):
    Path("run/epoch_1.safetensors").write_bytes(Path("run/epoch_2.safetensors").read_bytes()[:-9])
    save("start.safetensors", 0.5)
    flags = *DATA, MEASURES, "--init_params=start.safetensors"
    assert run(*flags, status=2)["look"].to_dict() == {2: 1, 10: 2}
    assert "epoch_1.safetensors is cut short" in capsys.readouterr().err
    save("run/epoch_1.safetensors", 1)
    table = run(*flags)
    assert table["look"].to_dict() == {1: 3, 2: 1, 10: 2}
    expected = [distance(step, 0.5) for step in table.index]
    np.testing.assert_allclose(table["parameter_distance"], expected, 1e-5)


def test_other_settings_data_runs_and_formats_are_refused(no_figures, capsys):
    first = run(*DATA, MEASURES)
    np.savez("other.npz", x=X[:100], y=Y[:100], x_test=X[101:], y_test=Y[101:])
    Path("again").mkdir()
    save("again/epoch_2.safetensors", 3)
    for flag, message in [
        ("--delta=0.1", "differs in --delta"),
        ("--data=other.npz", "differs in its data"),
        ("--params=again/*", "is another file"),
    ]:
        pd.testing.assert_frame_equal(run(*DATA, MEASURES, flag, status=2), first)
        assert message in capsys.readouterr().err
    stored = json.loads(Path("out/series.json").read_text())
    Path("out/series.json").write_text(json.dumps(stored | {"looks": 0}))
    run(*DATA, MEASURES, status=2)
    assert "has changed since uc-jax wrote it" in capsys.readouterr().err


def test_with_no_data_each_checkpoint_gives_its_weights_measures(no_figures):
    table = run(params=["--params=run"])
    expected = [np.linalg.norm(matrix(step), 2) for step in (2, 10)]
    np.testing.assert_allclose(table["layer1_spectral"], expected, 1e-5)
    np.testing.assert_allclose(table["parameter_distance"], [0, distance(10, 2)], 1e-5)
    assert "holdout_certificate" not in table


def test_pytorch_checkpoints(no_figures):
    torch = pytest.importorskip("torch")
    source = "nn.Sequential(nn.Linear(4, 5, False), nn.ReLU(), nn.Linear(5, 2, False))"
    Path("net.py").write_text(f"from torch import nn\nnet = {source}")
    for step in 2, 10:
        state = {"0.weight": torch.tensor(matrix(step)), "2.weight": torch.tensor(LAST)}
        torch.save({"state_dict": state, "epoch": step}, f"run/epoch={step}-step={step}00.ckpt")
    table = run("--data=points.npz", "--model=net.py:net", MEASURES, "--params=run/*.ckpt")
    assert table.index.tolist() == [200, 1000]
    np.testing.assert_allclose(table["holdout_certificate"], [limit(2, 1), limit(10, 2)], 1e-6)
    np.testing.assert_allclose(table["parameter_distance"], [0, distance(10, 2)], 1e-5)


_MASKED = """
import equinox, jax, jax.numpy as jnp

class Net(equinox.Module):
    w: jax.Array
    mask: jax.Array

    def __call__(self, x):
        return self.w @ jnp.where(self.mask, x, 0)

net = Net(jnp.zeros((2, 4)), jnp.ones(4, bool))
"""


def test_each_equinox_checkpoint_is_scored_with_its_own_mask(no_figures):
    equinox = pytest.importorskip("equinox")
    Path("masked_net.py").write_text(_MASKED)
    w, masks, errors = LAST @ FIRST, [np.ones(4, bool), np.arange(4) > 2], []
    flags = "--data=points.npz", "--model=masked_net.py:net", MEASURES
    for step, mask in enumerate(masks):
        equinox.tree_serialise_leaves(f"run/step_{step}.eqx", (w, mask))
        errors.append(np.mean((X * mask[None] @ w.T).argmax(axis=1)[100:] != Y[100:]))
    assert errors[0] != errors[1]
    table = run(*flags, params=["--params=run/*.eqx"])
    np.testing.assert_allclose(table["test_error"], errors)
