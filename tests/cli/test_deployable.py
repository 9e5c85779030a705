"""`uc-jax certify`: the stored drawn network, and a user's own network certified through it."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, cli, data, experiments, runs
from uc_jax.pac_bayes import checkpoints, predictor
from uc_jax.runs.user_code import import_model

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.whole

SMALL = ["--steps=300", "--batch_size=32", "--draws=5000", "--candidates=64"]
UNITS, LABELS = np.float32([0.01, 1, 300]), np.array(["ash", "elm", "oak"])
KERNEL = np.diag(1 / UNITS) + np.float32([[0, 0, 0], [0, 0, 0.8], [0, 0, 0]])


def table(seed, n):
    generator = np.random.default_rng(seed)
    y = generator.integers(3, size=n)
    x = np.float32((generator.normal(size=(n, 3)) + 5 * np.eye(3)[y]) * UNITS)
    return pd.DataFrame(x, columns=list("abc")).assign(label=LABELS[y])


TRAIN, MORE = table(0, 900), table(1, 600)
X, X_MORE = (frame[list("abc")].to_numpy() for frame in (TRAIN, MORE))


def own_flags(folder):
    files = {"params": "own.npz", "unlabelled": "more.csv"}
    return ["--mlp=relu", *(f"--{flag}={folder / name}" for flag, name in files.items())]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployable")
    TRAIN.to_csv(folder / "data.csv", index=False)
    MORE[list("cab")].to_csv(folder / "more.csv", index=False)
    np.savez(folder / "own.npz", **{"Dense_0/kernel": KERNEL, "Dense_0/bias": 0 * UNITS})
    flags = [f"--data={folder / 'data.csv'}", f"--out={folder / 'out'}", *own_flags(folder)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "EVERY_SECONDS", 0)
        assert cli.main(["certify", *SMALL, *flags]) == 0
    return folder


def verify(out, folder, *flags):
    return cli.main(["certify", f"--verify={out}", f"--data={folder / 'data.csv'}", *flags])


def test_the_stored_network_predicts_with_numpy_alone_and_makes_the_certified_errors(folder):
    stored, x = experiments.load_certificate(folder / "out"), X
    layers = runs.load_weights(folder / "out/drawn.npz")["params"].values()
    for index, layer in enumerate(layers):
        x = np.maximum(x, 0) if index else (x - stored.transform.shift) / stored.transform.scale
        x = x @ layer["kernel"] + layer["bias"]
    labels, rows = LABELS[x.argmax(axis=1)], stored.split.bound
    np.testing.assert_array_equal(stored.predict(X), labels)
    assert stored.drawn.errors == np.sum(labels[rows] != TRAIN["label"][rows])
    # The scaling took √900 rows, and the choice between two networks one bit.
    assert (stored.drawn.n, len(stored.split.prior)) == (870, 30)
    assert stored.drawn.charges.keys() == {"prior scales", "choice of hidden layer"}
    assert stored.drawn.charges["choice of hidden layer"] == pytest.approx(np.log(2))
    assert stored.drawn.certificate < 0.15
    assert not (folder / "out/checkpoints").exists()
    with pytest.raises(InputError, match="the built-in network"):
        stored.predict(X, model=torch.nn.Linear(3, 3))


def test_your_own_network_leads_the_page_with_its_disagreements_counted(folder, capsys):
    stored = experiments.load_certificate(folder / "out")
    more = data.load_unlabelled(folder / "more.csv", folder / "data.csv")
    differ = stored.predict(more) != LABELS[np.argmax(X_MORE @ KERNEL, axis=1)]
    assert (stored.own_network.disagreements, stored.own_network.points) == (differ.sum(), 600)
    page = (folder / "out/report.html").read_text()
    assert page.index("The true error of your own network") < page.index("The drawn network")
    assert verify(folder / "out", folder, *own_flags(folder)) == 0
    assert "not recounted" not in capsys.readouterr().out
    assert verify(folder / "out", folder) == 0
    assert "not recounted" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("part", "name", "change", "fault"),
    [
        ("drawn", "certificate", lambda x: x - 0.001, "less than its parts"),
        ("drawn", "errors", lambda x: x - 2, "more errors"),
        ("drawn", "log_ratio", lambda x: x - 0.01, "density ratio"),
        ("drawn", "candidates", lambda x: 1, "candidates"),
        ("drawn", "charges", lambda x: {}, "charges"),
        ("settings", "candidates", lambda x: 128, "not the draw"),
        ("own_network", "disagreement_limit", lambda x: x / 2, "less than its parts"),
        ("draw", "head", lambda x: x + 64, "none of the candidates"),
        ("own_network", "certificate", lambda x: x - 0.001, "less than its parts"),
        ("own_network", "disagreements", lambda x: x - 1, "disagree more often"),
        ("drawn.npz", "params/Dense_0/bias", lambda x: x * 0.99, "not the draw"),
        ("head_posterior.npz", "factor", lambda x: x * 1.1, "not the draw"),
        ("head_posterior.npz", "factor", lambda x: x.T, "no Gaussian"),
        ("head_posterior.npz", "axes", lambda x: 2 * x, "no Gaussian"),
    ],
)
def test_a_changed_folder_is_rejected(folder, tmp_path, capsys, part, name, change, fault):
    out = shutil.copytree(folder / "out", tmp_path / "copy")
    if part.endswith(".npz"):
        with np.load(out / part) as arrays:
            changed = dict(arrays) | {name: change(arrays[name])}
        np.savez(out / part, **changed)
    else:
        summary = json.loads((out / "certificate.json").read_text())
        summary[part][name] = change(summary[part][name])
        (out / "certificate.json").write_text(json.dumps(summary))
    assert verify(out, folder, *own_flags(folder)) != 0
    assert fault in "".join(capsys.readouterr())


def test_your_own_networks_figure_does_not_stand_without_the_drawn_one(folder, tmp_path):
    path = shutil.copytree(folder / "out", tmp_path / "copy") / "certificate.json"
    path.write_text(path.read_text().replace('"drawn"', '"gone"'))
    assert verify(path.parent, folder) == 2


def test_near_ties_excuse_one_miscounted_point_and_no_more(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "_CLOSE", np.inf)
    path = shutil.copytree(folder / "out", tmp_path / "copy") / "certificate.json"
    summary = json.loads(path.read_text())
    for code in 0, 1:
        summary["own_network"]["disagreements"] -= 1
        path.write_text(json.dumps(summary))
        assert verify(path.parent, folder, *own_flags(folder)) == code


@pytest.mark.usefixtures("numpy_semantics")
def test_a_pytorch_network_is_certified_through_a_drawn_model_of_your_own(folder, tmp_path):
    (source := tmp_path / "nets.py").write_text(
        "import flax.linen as nn, torch\nown = torch.nn.Linear(3, 3, bias=False)\n"
        "drawn = nn.Sequential([lambda x: x / x.dtype.type(100), nn.Dense(3)])"
    )
    np.savez(tmp_path / "own.npz", weight=KERNEL.T)
    flags = [f"--model={source}:own", f"--params={tmp_path / 'own.npz'}"]
    flags += [f"--drawn_model={source}:drawn", f"--unlabelled={folder / 'more.csv'}"]
    given = f"--data={folder / 'data.csv'}"
    assert cli.main(["certify", *SMALL, *flags, given, f"--out={tmp_path}"]) == 0
    stored, model = (
        experiments.load_certificate(tmp_path),
        import_model(f"{source}:drawn"),
    )
    labels = LABELS[np.argmax(model.apply(stored.drawn_params, X_MORE), axis=1)]
    np.testing.assert_array_equal(stored.predict(X_MORE, model), labels)
    own = LABELS[np.argmax(X_MORE @ KERNEL, axis=1)]
    assert stored.own_network.disagreements == np.sum(labels != own)
    assert verify(tmp_path, folder, *flags) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--params=own.npz"], "without --unlabelled"),
        (["--unlabelled=more.csv", "--mlp=relu"], "--params"),
        (
            ["--unlabelled=more.csv", "--params=own.npz", "--mlp=relu", "--test_fraction=0.2"],
            "give test_data",
        ),
        (["--unlabelled=more.csv", "--params=own.npz", "--init_params=own.npz"], "the prior"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(folder, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(folder)
    assert cli.main(["certify", "--data=data.csv", *flags]) == 2
    assert cause in capsys.readouterr().err
