import csv
import io
import json
import os
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from uc_jax import bounds, cli, experiments

NAME = '=HYPERLINK("x")<script>'
GENERATOR = np.random.default_rng(0)
X, FIRST, LAST = (np.float32(GENERATOR.normal(size=s)) for s in [(60, 4), (5, 4), (2, 5)])
Y = (np.maximum(X @ FIRST.T, 0) @ LAST.T).argmax(axis=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    safetensors.numpy.save_file(
        {f"{NAME}0.weight": FIRST, f"{NAME}2.weight": LAST}, "W.safetensors"
    )
    np.savez("Own.npz", a=FIRST, b=LAST)
    table = pd.DataFrame(X).assign(Kind=np.array([NAME, "b"])[Y])
    table[:40].to_csv("Train.csv", sep=";", index=False)
    table[40:].to_csv("Test.csv")
    source = "import jax\napply = lambda p, x: jax.nn.relu(x.reshape(-1, 4) @ p['a'].T) @ p['b'].T"
    (tmp_path / "own_model.py").write_text(source)
    return tmp_path


def run(*flags):
    given = "--data=Train.csv", "--label_column=kind", "--noflatness", "--out=out"
    return cli.main(["bounds", *given, *flags])


@pytest.mark.parametrize(
    "flags",
    [
        ["--params=W.safetensors", "--mlp=relu"],
        ["--params=Own.npz", "--model=own_model:apply", "--input_shape=2,2"],
        ["--params=Own.npz", "--model=own_model.py:apply"],
    ],
)
def test_the_command_gives_the_functions_table_and_keeps_names_as_text(folder, flags, capsys):
    assert run(*flags, "--test_data=Test.csv") == 0
    expected = bounds.report(
        lambda p, x: (x @ p[0].T).clip(0) @ p[1].T,
        [FIRST, LAST],
        *(X[:40], Y[:40]),
        x_test=X[40:],
        y_test=Y[40:],
        flatness=False,
    ).to_frame()
    table = pd.read_csv("out/bounds.csv")
    for column in "value", "uncapped":
        np.testing.assert_allclose(table[column], expected[column], rtol=1e-6)
    assert "covering_certificate" in capsys.readouterr().out
    page = (folder / "out/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert page.count("data:image/png") == 4
    rows = csv.reader((folder / "out/bounds.csv").read_text().splitlines())
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "@"))]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--params"),
        (["--params=Own.npz"], "does not state its architecture"),
        (["--params=none.npz", "--mlp=relu"], "no file or folder 'none.npz'"),
        (["--params=Own.npz", "--model=own_model:other"], "cannot import"),
        (["--params=Own.npz", "--model=own_model"], "module:function"),
        (["--params=W.safetensors", "--mlp=relu", "--input_shape=3"], "cannot have shape"),
        (["--params=W.safetensors", "--mlp=relu", "--classes=a,b"], "none of the classes"),
    ],
)
def test_refusals(folder, flags, message, capsys):
    assert run(*flags) == 2
    assert message in capsys.readouterr().err


def test_a_run_file_alone_gives_the_sweeps_own_certificates(sweep, results_folder, tmp_path):
    path = results_folder / "runs/sweep/d3_validation_m300_seed1.npz"
    names = "covering", "pac_bayes", "rademacher", "frobenius", "vc"
    measures = ",".join(["test_error", *(f"{name}_certificate" for name in names)])
    assert (
        cli.main(["bounds", f"--params={path}", f"--out={tmp_path}", f"--measures={measures}"]) == 0
    )
    table, row = pd.read_csv(tmp_path / "bounds.csv", index_col=0), experiments.load_run(path).row
    for name in names:
        found = table["log10"][f"{name}_certificate"]
        assert found == pytest.approx(row[f"{name}_certificate_log10"])
    assert table["value"]["test_error"] == row["test_error"]


@pytest.mark.parametrize("flags", [[], ["--input_shape=2,2"], ["--input_scale=2"]])
def test_an_array_of_groups_beside_the_inputs_is_found(folder, flags, capsys):
    who = np.arange(240) // 4
    x = X[who] + np.float32(np.random.default_rng(1).normal(size=(240, 4))) / 5
    np.savez("groups.npz", x=x, y=Y[who], patient=who**2)
    line = ["bounds", "--data=groups.npz", "--params=W.safetensors", "--mlp=relu", *flags]
    assert cli.main([*line, "--measures=holdout_certificate"]) == 2
    assert "'patient' in groups.npz groups the rows" in capsys.readouterr().err
    assert cli.main([*line, "--measures=holdout_certificate", "--keep_columns=patient"]) == 0


@pytest.mark.whole
def test_jaxs_default_generator_changes_nothing(folder, jax_setting):
    tables = []
    for generator in "threefry2x32", "rbg":
        jax_setting("jax_default_prng_impl", generator)
        assert run("--params=W.safetensors", "--mlp=relu", "--flatness") == 0
        tables.append((folder / "out/bounds.csv").read_text())
    assert tables[0] == tables[1]


@pytest.mark.slow
def test_scaled_bytes_are_never_all_held_as_floats(folder):
    x = GENERATOR.integers(256, size=(40_000, 1000), dtype=np.uint8)
    np.savez("bytes.npz", x=x, y=x[:, 0] > 127)
    np.savez("linear.npz", kernel=np.eye(1000, 1, dtype=np.float32), bias=np.float32([-0.5]))
    tracemalloc.start()
    try:
        assert (
            run("--params=linear.npz", "--mlp=relu", "--data=bytes.npz", "--input_scale=0.00392")
            == 0
        )
        assert tracemalloc.get_traced_memory()[1] < 4 * x.size
    finally:
        tracemalloc.stop()
    assert pd.read_csv("out/bounds.csv", index_col=0)["value"]["train_error"] == 0


def test_its_network_has_seen_every_row_so_none_can_be_held_out(folder, capsys):
    assert run("--params=W.safetensors", "--mlp=relu", "--test_fraction=0.2") == 2
    assert "test_fraction" in capsys.readouterr().err
    assert not (folder / "out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems want UTF-8 names")
def test_a_cp1252_terminal_and_a_file_name_in_latin_1(folder, monkeypatch):
    name = os.fsdecode("données.safetensors".encode("latin-1"))
    (folder / "W.safetensors").rename(name)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert (
        run(
            f"--params={name}",
            "--mlp=relu",
            "--measures=holdout_certificate",
            "--test_data=Test.csv",
        )
        == 0
    )
    assert b"delta = 0.05" in printed.getvalue()
    assert "donn" in (folder / "out/report.html").read_text()


@pytest.mark.whole
def test_a_regression_with_groups_from_a_network_or_from_its_predictions(folder, capsys):
    predicted = (np.maximum(X @ FIRST.T, 0) @ LAST.T)[:, 0]
    table = pd.DataFrame(X).assign(kind=predicted + np.tile([3, -9], 30), who=np.arange(60) // 2)
    table[:20].to_csv("Train.csv", index=False)
    table[20:].to_csv("Test.csv", index=False)
    table.assign(prediction=predicted)[20:].to_csv("saved.csv", index=False)
    np.savez("Own.npz", a=FIRST, b=LAST[:1])
    (folder / "own_loss.py").write_text(
        "from uc_jax import losses\n"
        "capped = losses.Loss(lambda z, y: abs(z[0] - y).clip(0, 7), 7, 'capped')"
    )
    network = "--data=Train.csv", "--test_data=Test.csv", "--params=Own.npz", "--noflatness"
    common, found = ["bounds", "--label_column=kind", "--group_column=who", "--out=out"], []
    for flags in [
        (*network, "--model=own_model.py:apply", "--loss=own_loss.py:capped"),
        ("--test_logits=saved.csv", "--loss=absolute", "--loss_cap=7"),
    ]:
        assert cli.main([*common, *flags]) == 0
        assert "on a new group" in capsys.readouterr().out
        found.append(json.loads((folder / "out/bounds.json").read_text()))
        assert (found[-1]["n"], found[-1]["at_upper"]) == (20, 0.5)
        assert found[-1]["test_error"] == pytest.approx(5)
    first, second = (x["holdout_certificate"] for x in found)
    assert 5 < first == pytest.approx(second)
    assert cli.main([*common, *network, "--model=own_model.py:apply", "--loss_cap=7"]) != 0
    assert "--loss_cap is for" in capsys.readouterr().err


def test_saved_predictions_are_read_exactly_beside_text_and_gaps(tmp_path, capsys):
    generator = np.random.default_rng(0)
    target = 10**7 + generator.permutation(10_000)[:40] * 100
    table = {"site": generator.choice(["north", "south"], 40), "label": target}
    table |= {"age": np.where(np.arange(40) % 7, generator.random(40), np.nan)}
    pd.DataFrame(table | {"prediction": target + 0.25}).to_csv(tmp_path / "saved.csv", index=False)
    flags = f"--test_logits={tmp_path / 'saved.csv'}", "--loss=absolute", "--loss_cap=1"
    assert cli.main(["bounds", *flags, f"--out={tmp_path / 'out'}"]) == 0
    found = json.loads((tmp_path / "out/bounds.json").read_text())
    assert found["holdout_certificate"] > found["test_error"] == 0.25
    assert "uncapped" not in capsys.readouterr().out
    pd.DataFrame(table | {"prediction": "12 kg"}).to_csv(tmp_path / "saved.csv", index=False)
    assert cli.main(["bounds", *flags, f"--out={tmp_path / 'out'}"]) == 2
    assert "'prediction'" in capsys.readouterr().err
