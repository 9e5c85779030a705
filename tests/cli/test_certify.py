"""`uc-jax certify`: what it stores, and what verification accepts."""

import contextlib
import errno
import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from uc_jax import cli, experiments, pac_bayes
from uc_jax.pac_bayes import randomised, transforms
from uc_jax.storage import ownership

pytestmark = pytest.mark.whole

SMALL = ["--steps=400", "--prior_steps=200", "--batch_size=32", "--draws=20000", "--hidden=16"]
SMALL.append("--candidates=16")
NAME = "<b>=1"
GENERATOR = np.random.default_rng(0)
# Sorted by label, with columns in unlike units.
Y = np.arange(900) // 300
X = np.float32((GENERATOR.normal(size=(900, 3)) + 5 * np.eye(3)[Y]) * [0.01, 1, 300] + [0, 80, 0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certify")
    pd.DataFrame(X).assign(label=np.array([NAME, "b", "c"])[Y]).to_csv(folder / "data.csv", sep=";")
    for prior in "data_free", "learnt":
        flags = [f"--data={folder / 'data.csv'}", f"--prior={prior}", f"--out={folder / prior}"]
        assert cli.main(["certify", *SMALL, "--prior_learning_rate=0.02", *flags]) == 0
    return folder


def verify(folder, data):
    return cli.main(["certify", f"--verify={folder}", f"--data={data}"])


@pytest.mark.parametrize(("prior", "n"), [("data_free", 870), ("learnt", 150)])
def test_the_stored_files_give_the_certificate_again(folder, prior, n, capsys):
    summary = json.loads((folder / prior / "certificate.json").read_text())
    assert summary["empirical_error"] < summary["certificate"] < 0.4
    assert (summary["n"], summary["test_error"]) == (n, None)
    assert summary["delta_pac_bayes"] + summary["delta_monte_carlo"] == pytest.approx(0.035)
    assert "input scaling" not in summary["charges"]
    page = (folder / prior / "report.html").read_text()
    assert NAME not in page
    assert "&lt;b&gt;=1" in page

    stored = experiments.load_certificate(folder / prior)
    assert set(Y[stored.split.bound]) == {0, 1, 2}
    x, y = stored.inputs(X[stored.split.bound]), Y[stored.split.bound]
    keys = jax.random.split(jax.random.key(0), 300)
    logits = jax.vmap(lambda k: stored.apply(pac_bayes.sample_weights(k, stored.posterior), x))(
        keys
    )
    errors = np.mean(np.argmax(np.asarray(logits), axis=2) != y, axis=1)
    assert errors.mean() == pytest.approx(
        summary["empirical_error"], abs=4 * stats.sem(errors) + 0.004
    )
    assert verify(folder / prior, folder / "data.csv") == 0
    assert "is confirmed" in capsys.readouterr().out


def test_the_rotated_prior_is_one_law_whatever_the_data(folder):
    stored = experiments.load_certificate(folder / "data_free")
    mean, std = (tree["params"]["Dense_0"]["kernel"] for tree in stored.prior)
    key = stored.design.seeds.key_for("layer 0")
    drawn = jax.random.normal(key, (3, 16)) * 8**-0.5
    np.testing.assert_allclose(stored.transform.rotation @ mean, drawn, atol=1e-6)
    assert np.ptp(std) == 0


def test_a_scaling_is_on_its_grid_and_paid_for():
    x = np.float32([[3, -1], [-3, 1]])
    alike, unlike = transforms.paid_scaling(x), transforms.paid_scaling(x + np.float32([0, 40.2]))
    assert (alike.shift.tolist(), alike.scale.tolist()) == ([0, 0], [4, 4])
    assert alike.nats == pytest.approx(np.log(18 * 3))
    assert (unlike.shift.tolist(), unlike.scale.tolist()) == ([0, 40.25], [4, 2])
    # The common power, the count, the usual range, the column, its power and its shift.
    assert unlike.nats == pytest.approx(np.log(18 * 9 * 18 * 2 * 9 * 1.5 * 162 * 163))
    many = np.float32(GENERATOR.normal(size=(1000, 300)) * np.append(1e-3, np.ones(299)))
    assert transforms.paid_scaling(many).nats < 30
    assert np.ptp(np.log2(many.std(axis=0) / transforms.paid_scaling(many).scale)) < 2


def test_other_data_is_rejected(folder, tmp_path, capsys):
    labels = np.array([NAME, "b", "c"])[Y]
    np.savez(tmp_path / "other.npz", x=X[1:], y=labels[1:])
    for data, cause in (tmp_path / "other.npz", "other points"), ("spheres", "not for spheres"):
        assert verify(folder / "data_free", data) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "name", "change", "fault"),
    [
        ("certificate.json", "certificate", lambda x: x - 0.001, "less than its parts"),
        ("certificate.json", "errors", lambda x: 0, "more errors"),
        ("posterior.npz", "std/params/Dense_1/kernel", lambda x: x / 2, "the KL"),
        ("prior.npz", "mean/params/Dense_1/kernel", lambda x: x + 1, "prior's mean"),
        ("split.npz", "bound", lambda x: x[:-1], "the split"),
        ("transform.npz", "rotation", lambda x: 2 * x, "not orthogonal"),
    ],
)
def test_a_changed_folder_is_rejected(folder, tmp_path, capsys, file, name, change, fault):
    path = shutil.copytree(folder / "data_free", tmp_path / "copy") / file
    if path.suffix == ".json":
        summary = json.loads(path.read_text())
        path.write_text(json.dumps(summary | {name: change(summary[name])}))
    else:
        with np.load(path) as arrays:
            changed = dict(arrays) | {name: change(arrays[name])}
        np.savez(path, **changed)
    assert verify(path.parent, folder / "data.csv") != 0
    assert fault in "".join(capsys.readouterr())


def test_your_own_module_on_the_spheres(tmp_path, capsys):
    (tmp_path / "own.py").write_text("from uc_jax import networks\nmodel = networks.MLP(width=32)")
    model = f"--model={tmp_path / 'own.py'}:model"
    flags = [*SMALL[:4], "--steps=1500", "--input_dim=2", "--m=4000", f"--out={tmp_path}"]
    assert cli.main(["certify", model, *flags]) == 0
    found = experiments.load_certificate(tmp_path).certificate
    assert found.test_error < found.certificate < 0.3
    assert cli.main(["certify", f"--verify={tmp_path}"]) == 2
    assert "a model of your own" in capsys.readouterr().err
    assert cli.main(["certify", f"--verify={tmp_path}", model]) == 0


def test_the_curve_stands_beside_the_sweep_and_resumes(tmp_path):
    flags = ["certify", *SMALL, "--hidden=32", "--input_dim=3", "--sizes=2000", f"--out={tmp_path}"]
    assert cli.main(flags) == 0
    (row,) = pd.read_csv(tmp_path / "certificates.csv").itertuples()
    assert row.test_error < row.certificate < 0.5
    assert pd.read_csv(tmp_path / "sweep.csv")["m"].tolist() == [2000]
    assert (tmp_path / "certificate_curve.pdf").exists()
    assert cli.main([*flags, "--steps=5"]) == 2


def test_held_out_rows_are_random_and_the_split_names_rows_of_the_file(folder, tmp_path, capsys):
    flags = ["certify", *SMALL, f"--data={folder / 'data.csv'}", f"--out={tmp_path}"]
    assert cli.main([*flags, "--test_fraction=0.25", f"--classes=c,b,{NAME}"]) == 0
    assert "Read 900 rows of 3 input columns" in capsys.readouterr().out
    stored = experiments.load_certificate(tmp_path)
    held_out = np.setdiff1d(np.arange(900), [*stored.split.prior, *stored.split.bound])
    assert (stored.certificate.n, len(held_out), stored.classes) == (650, 225, ["c", "b", NAME])
    assert np.bincount(Y[held_out]).min() > 50
    logits = pac_bayes.sample_logits(
        jax.random.key(0), stored.apply, stored.posterior, stored.inputs(X[held_out].repeat(50, 0))
    )
    error = np.mean(logits.argmax(axis=1) != 2 - Y[held_out].repeat(50))
    assert stored.certificate.test_error == pytest.approx(error, abs=0.01)
    assert verify(tmp_path, folder / "data.csv") == 0
    assert cli.main([*flags, "--test_fraction=0.25", f"--test_data={folder / 'data.csv'}"]) == 2


def test_verification_takes_the_same_points_in_another_form(folder, tmp_path):
    pd.DataFrame(X).assign(y=np.array([NAME, "b", "c"])[Y]).to_csv(tmp_path / "x.csv", header=False)
    reading = "--noheader", "--label_column=-1", "--drop_columns=0"
    assert (
        cli.main(["certify", f"--verify={folder / 'learnt'}", f"--data={tmp_path}/x.csv", *reading])
        == 0
    )


def test_explicit_draws_expose_a_sampler_with_the_wrong_law(folder, tmp_path, monkeypatch, capsys):
    deviation = randomised._deviation
    monkeypatch.setattr(randomised, "_deviation", lambda *given: 1e-3 * deviation(*given))
    assert cli.main(["certify", *SMALL, f"--data={folder / 'data.csv'}", f"--out={tmp_path}"]) == 0
    capsys.readouterr()
    assert verify(tmp_path, folder / "data.csv") == 1
    said = capsys.readouterr().out
    assert "rejected: explicit draws" in said
    assert "the true error is at most 1\n" in said


def test_a_folder_from_before_the_guards_is_rejected_if_it_rests_on_copies(tmp_path, capsys):
    np.savez(data := tmp_path / "copies.npz", x=X[::30].repeat(30, 0), y=Y[::30].repeat(30))
    flags = ["certify", f"--data={data}", "--natural_repeats"]
    assert cli.main([*flags, *SMALL, f"--out={tmp_path}"]) == 0
    summary = json.loads((tmp_path / "certificate.json").read_text())
    del summary["settings"]["natural_repeats"], summary["settings"]["guarded"], summary["notes"]
    (tmp_path / "certificate.json").write_text(json.dumps(summary))
    assert experiments.load_certificate(tmp_path).config.natural_repeats
    assert verify(tmp_path, data) == 1
    assert "rests on repeated rows" in capsys.readouterr().out
    assert cli.main([*flags, f"--verify={tmp_path}"]) == 0


@pytest.mark.parametrize("failing", range(21))
def test_a_save_that_stops_at_any_rename_leaves_one_whole_certificate(
    folder, tmp_path, monkeypatch, failing
):
    out = shutil.copytree(folder / "data_free", tmp_path / "out")
    first, second = (experiments.load_certificate(folder / x) for x in ("data_free", "learnt"))
    renames = itertools.count()

    def or_fail(rename):
        def renamed(*paths):
            if next(renames) == failing:
                raise OSError(errno.ENOSPC, "No space left on device", str(paths[0]))
            return rename(*paths)

        return renamed

    with monkeypatch.context() as patch:
        for name in "rename", "replace":
            patch.setattr(Path, name, or_fail(getattr(Path, name)))
        with pytest.raises(OSError, match=str(out)) if failing < 20 else contextlib.nullcontext():
            second.save(out)
    # Eight files are staged and recorded, and the twelfth rename decides.
    found, expected = experiments.load_certificate(out), second if failing > 11 else first
    assert (found.certificate, found.drawn) == (expected.certificate, expected.drawn)
    np.testing.assert_equal(found.drawn_params, expected.drawn_params)
    np.testing.assert_equal(
        *((x.prior, x.posterior, x.transform.arrays()) for x in (found, expected))
    )
    assert (out / "report.html").exists() == (failing <= 11)
    first.save(out)
    assert experiments.load_certificate(out).certificate == first.certificate
    assert {path.name for path in out.glob(".*")} <= {ownership.LOCK, ownership.RECORD}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--input_dim=2", "--m=100", "--learning_rate=1e4"], "lower its rate"),
        (["--m=70000", "--hidden=200000", "--batch_size=65536"], "past the limit"),
        (["--data=none.csv"], "no file"),
        (["--test_fraction=0.1"], "needs data"),
    ],
)
def test_a_refused_command_writes_nothing(tmp_path, capsys, flags, cause):
    assert cli.main(["certify", *SMALL, *flags, f"--out={tmp_path / 'out'}"]) == 2
    assert cause in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
