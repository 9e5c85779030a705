"""`uc-jax certify` with another loss, groups of rows and missing cells."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from uc_jax import cli, experiments

pytestmark = pytest.mark.whole

SMALL = ["--steps=300", "--batch_size=64", "--draws=10000", "--hidden=0", "--candidates=16"]
OWN_LOSS = """
import jax.numpy as jnp
from uc_jax import losses

def late(prediction, target):
    return jnp.clip(target - prediction[0], 0, 5) + jnp.clip(prediction[0] - target, 0, 5) / 4

loss = losses.Loss(late, 5.0, "late")
"""


def patients(seed, count):
    """One to five visits each. The target's noise is the patient's own."""
    generator = np.random.default_rng(seed)
    ids = np.repeat(np.arange(count), generator.integers(1, 6, count))
    dose, age = generator.normal(size=(2, len(ids)))
    table = pd.DataFrame({"patient": [f"p{seed}-{x}" for x in ids], "dose": dose, "age": age})
    table["label"] = 100 + 4 * dose + generator.normal(size=count)[ids]
    return table.assign(age=table["age"].mask(generator.random(len(ids)) < 0.1))


def certify(*flags):
    assert cli.main(["certify", *SMALL, "--data=data.csv", "--out=out", *flags]) == 0
    return json.loads(Path("out/certificate.json").read_text()).get("drawn")


def verify(*flags):
    return cli.main(["certify", "--verify=out", "--data=data.csv", *flags])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_regression_on_groups_with_missing_cells(capsys):
    patients(0, 400).to_csv("data.csv", index=False)
    drawn = certify("--loss=absolute", "--loss_cap=10", "--group_column=patient")
    said = " ".join(capsys.readouterr().out.split())
    assert "capped at 10" in said
    assert "new group" in said
    assert drawn["n"] == 380
    new = patients(1, 20_000)
    errors = abs(experiments.load_certificate("out").predict(new) - new["label"]).clip(upper=10)
    assert errors.groupby(new["patient"]).mean().mean() < drawn["certificate"] < drawn["baseline"]
    assert "Predictions against targets" in Path("out/report.html").read_text()
    assert verify() == 0


def test_verification_says_that_a_test_files_bound_goes_unchecked(capsys):
    patients(0, 400).to_csv("data.csv", index=False)
    patients(1, 100).to_csv("test.csv", index=False)
    certify("--loss=absolute", "--loss_cap=10", "--group_column=patient", "--test_data=test.csv")
    assert verify() == 0
    assert "hold-out bounds were not checked" in capsys.readouterr().out


def test_the_balanced_error_replaces_a_folders_figures():
    table = patients(0, 400).drop_duplicates("patient").drop(columns="patient")
    table.assign(label=np.where(table["label"] > 104, "<rare>", "usual")).to_csv(
        "data.csv", index=False
    )
    drawn = certify("--loss=balanced")
    assert drawn["certificate"] == drawn["balanced"] < drawn["baseline"] == pytest.approx(0.5)
    assert drawn["per_class"].keys() == {"<rare>", "usual"}
    assert "<td>&lt;rare&gt;</td>" in Path("out/report.html").read_text()
    assert verify() == 0
    assert Path("out/classes.png").exists()
    certify("--candidates=0")
    assert not Path("out/classes.png").exists()


def test_your_own_loss_is_given_again_and_never_imported_from_the_folder(capsys):
    patients(0, 400).drop_duplicates("patient").drop(columns="patient").to_csv(
        "data.csv", index=False
    )
    Path("mine.py").write_text(OWN_LOSS)
    drawn = certify("--loss=mine.py:loss")
    assert (drawn["loss"], drawn["upper"]) == ("late", 5)
    assert verify("--loss=mine.py:loss") == 0
    Path("mine.py").write_text("raise SystemExit('this file was run')")
    capsys.readouterr()
    assert verify() == 2
    assert "late" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=data.csv", "--loss_cap=3"], "--loss_cap is for"),
        (["--data=data.csv", "--loss=hinge"], "hinge"),
        (["--data=data.csv", "--drop_columns=patient"], "--loss=absolute"),
        (["--loss=brier", "--sizes=100,200"], "leave out the loss"),
        (["--group_column=patient"], "group_column needs data"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, capsys):
    patients(0, 400).to_csv("data.csv", index=False)
    assert cli.main(["certify", *flags]) == 2
    assert message in capsys.readouterr().err
