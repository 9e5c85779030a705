"""`uc-jax study`: its page, a user's own table, and two hosts."""

import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from uc_jax import cli, figures, measures, study

pytestmark = pytest.mark.whole

SMALL = ["study", "--input_dim=2", "--widths=16", "--depths=3", "--learning_rates=0.1"]
SMALL += ["--sizes=70,90", "--batch_sizes=16", "--cross_entropy=0.3", "--test_size=500"]
NAME = "<b>$a_{$ & =1"


def test_every_measure_is_ranked_and_its_table_scores_the_same_again(tmp_path, capsys):
    assert cli.main([*SMALL, "--dry_run", f"--out={tmp_path / 'out'}"]) == 0
    assert "8 runs: 8 to train" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
    assert cli.main([*SMALL, f"--out={tmp_path / 'out'}"]) == 0
    scores = pd.read_csv(tmp_path / "out/scores.csv", index_col="measure")
    wanted = {x.name for x in measures.ALL} - {"test_error", "generalization_gap"}
    assert wanted - set(scores.index) == set(measures.norms.LAYER_NORMS)
    assert set(scores.index) - wanted == {"epochs", "steps"}
    assert "8 networks; does not apply" in (tmp_path / "out/report.html").read_text()
    given = f"--table={tmp_path / 'out/study.csv'}"
    assert cli.main(["study", given, f"--out={tmp_path}"]) == 0
    again = pd.read_csv(tmp_path / "scores.csv", index_col="measure")
    pd.testing.assert_frame_equal(again.sort_index(), scores.sort_index())


def own_table():
    generator, width = np.random.default_rng(0), np.repeat([8, 16, 32], 8)
    gap = np.round(width / 100 + generator.normal(0, 0.03, 24), 3)
    columns = {"width": width, "optimizer": ["adam", "none"] * 12, "gap": gap, "testacc": 1 - gap}
    table = pd.DataFrame(columns | {NAME: np.round(gap + generator.normal(0, 0.1, 24), 4)})
    return table.mask((table.index == 5)[:, None] & (table.columns == NAME))


def test_a_table_as_a_spreadsheet_saves_it_and_a_users_names_stay_text(tmp_path):
    table = own_table()
    typed = table.rename(columns=str.title)
    typed.loc[2, "Optimizer"] = " Adam"
    text = typed.to_csv(sep=";", decimal=",", na_rep="NA")
    (tmp_path / "own.csv").write_text(f"My runs\n\n{text}\n;;;0,19;0,8;0,2\n")
    flags = f"--table={tmp_path / 'own.csv'}", "--hyperparameters=Width,optimizer", "--gap=GAP"
    assert cli.main(["study", *flags, f"--out={tmp_path}"]) == 0
    expected = study.score(table, ["width", "optimizer"], "gap")
    found = pd.read_csv(tmp_path / "scores.csv", index_col="measure")
    pd.testing.assert_frame_equal(found, expected)
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page
    assert "&lt;b&gt;$a_{$" in page
    assert "test data: testacc" in page
    assert "assume 10,000 test points" in page
    assert page.count("<img") == 4
    assert r"$<$b$>$\$a\_\{\$ \& =1 &" in (tmp_path / "scores.tex").read_text()


def test_the_figures_show_the_scores():
    scores = study.evaluate(own_table(), ["width", "optimizer"], "gap")
    drawn, row = figures.figures_of(scores), scores.table.iloc[0]
    points = [axes.lines[0].get_xdata()[0] for axes in drawn["ranking"].axes]
    assert points == [row["granulated_tau"], row["kendall_tau"], row["cmi"]]
    mesh = drawn["by_hyperparameter"].axes[0].collections[0].get_array().ravel()
    assert mesh.tolist() == [row["granulated_tau_width"], row["granulated_tau_optimizer"]]
    marks = [line.get_xdata()[0] for line in drawn["sign_errors"].axes[0].lines]
    assert marks == [row[f"sign_error_{name}"] for name in ("mean", "p90", "max")]
    x, y = drawn["against_gap_1"].axes[0].lines[0].get_data()
    np.testing.assert_array_equal(x[np.argsort(y)][:3], own_table().sort_values("gap")[NAME][:3])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--table=own.csv", "--gap=gap"], "--hyperparameters"),
        (["--table=own.csv", "--hyperparameters=width"], "no column 'generalization_gap'"),
        (["--table=own.csv", "--widths=3"], "no meaning with --table"),
        (["--gap=gap"], "without --table"),
        (["--mlp=relu"], "without --checkpoints"),
        (["--checkpoints=own.csv"], "column 'params'"),
        (["--measures=flatnes"], "the nearest are flatness"),
    ],
)
def test_what_would_be_ignored_or_misread_is_refused(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    own_table().to_csv("own.csv")
    assert cli.main(["study", *flags]) == 2
    assert cause in capsys.readouterr().err


def test_two_hosts_with_no_common_disk_give_one_hosts_table(tmp_path):
    flags = [*SMALL, "--measures=parameter_norm", "--cores=1"]
    assert cli.main([*flags, f"--out={tmp_path}"]) == 0
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        "-m",
        "uc_jax",
        *flags,
        "--distributed",
        address,
        "--num_processes=2",
    ]
    direct = {key: x for key, x in os.environ.items() if "_proxy" not in key.lower()}
    hosts = [
        subprocess.Popen([*command, f"--process_id={i}", f"--out={tmp_path / str(i)}"], env=direct)
        for i in (0, 1)
    ]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert (tmp_path / "0/study.csv").read_bytes() == (tmp_path / "study.csv").read_bytes()
    assert len(list(tmp_path.glob("1/runs/study/*"))) == 4
