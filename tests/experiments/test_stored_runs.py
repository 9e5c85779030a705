"""A stored run is measured as what it is, on the points that it saw."""

import dataclasses

import numpy as np
import optax
import pandas as pd
import pytest

from uc_jax import InputError, cli, experiments
from uc_jax.experiments import StudyConfig, SweepConfig, run_study
from uc_jax.experiments.sweep import sources

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(0, 7, size=(200, 3))
LABELS = np.where(X[:, 0] > 0, "cat", "dog")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("file_sweep")
    table = pd.DataFrame(X, columns=[*"abc"]).assign(kind=LABELS)
    table.to_csv(folder / "x.csv", index=False)
    table[:40].to_csv(folder / "other.csv", index=False)
    reading = {"data": folder / "x.csv", "label_column": "kind", "classes": ("dog", "cat")}
    grid = {"sizes": (60, 100), "seeds": 1, "width": 32, "max_epochs": 5, "label_noise": 0.1}
    experiments.run_sweep(SweepConfig(**reading, **grid), folder)
    return folder


def margins(run, points):
    first, last = run.params["params"].values()
    hidden = np.maximum(points.x @ first["kernel"] + first["bias"], 0)
    logits = hidden @ last["kernel"] + last["bias"]
    return (logits[:, 1] - logits[:, 0]) * (2 * points.y - 1)


def test_a_run_on_a_file_gives_back_its_own_points(folder):
    run = experiments.load_run(folder / "runs/sweep/d3_validation_m100_seed0.npz")
    training, test = (
        read(folder / "x.csv", label_column="kind") for read in (run.points, run.test_points)
    )
    assert (len(training.y), len(test.y)) == (80, 40)
    assert np.median(margins(run, training)) == pytest.approx(run.row["median_margin"], rel=1e-5)
    assert np.mean(margins(run, test) <= 0) == run.row["test_error"]


@pytest.mark.parametrize(
    ("files", "classes", "cause"),
    [
        ([], (), "name it with --data"),
        (["other.csv"], (), "does not hold this run's points"),
        (["x.csv", "other.csv"], (), "does not hold this run's points"),
        (["x.csv"], ("cat", "dog"), "another order"),
    ],
)
def test_other_points_are_refused(folder, files, classes, cause):
    run = experiments.load_run(folder / "runs/sweep/d3_margin_m60_seed0.npz")
    with pytest.raises(InputError, match=cause):
        run.points(*(folder / x for x in files), label_column="kind", classes=classes)


@pytest.mark.whole
def test_a_study_measures_a_sweeps_runs_on_their_own_points(folder, tmp_path):
    sweep = pd.read_csv(folder / "sweep.csv")
    paths = [folder / f"runs/sweep/d3_{x.stopping}_m{x.m}_seed0.npz" for x in sweep.itertuples()]
    sweep[["stopping", "m"]].assign(params=paths).to_csv(tmp_path / "runs.csv", index=False)
    config = StudyConfig(
        checkpoints=tmp_path / "runs.csv", data=folder / "x.csv", label_column="kind"
    )
    found = run_study(config, tmp_path / "out", measures=["margin_q50"]).table
    expected = sweep[["median_margin", "test_error"]]
    np.testing.assert_allclose(found[["margin_q50", "test_error"]], expected, rtol=1e-5)


@pytest.mark.parametrize("method", ["model", "transformation", "loss_function", "rule", "radii"])
def test_a_sweeps_config_with_its_own_method_is_refused(method, tmp_path):
    own = type("Own", (SweepConfig,), {method: lambda self, *_: optax.sgd(1.0)})
    own.__post_init__ = lambda self: None
    with pytest.raises(InputError, match=rf"Own overrides {method}\(\)"):
        experiments.run_sweep(type("Own", (own,), {})(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_studys_config_with_its_own_method_is_refused(tmp_path):
    class Own(StudyConfig):
        def runs(self):
            return super().runs()[:1]

    with pytest.raises(InputError, match=r"Own overrides runs\(\)"):
        run_study(Own(), tmp_path)


def test_a_subclass_may_change_defaults_and_add_methods(sweep, results_folder):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Narrow(SweepConfig):
        width: int = 32

        def title(self):
            return "narrow"

    given = {name: x for name, x in vars(sweep.config).items() if name != "width"}
    pd.testing.assert_frame_equal(
        experiments.run_sweep(Narrow(**given), results_folder).table, sweep.table
    )


@pytest.fixture
def checkpoints(tmp_path):
    """Six linear networks, and the config of a table that lists them with further columns."""
    y, errors = LABELS == "dog", []
    np.savez(tmp_path / "x.npz", x=X[:103], y=y[:103], x_test=X[103:], y_test=y[103:])
    for index, kernel in enumerate(np.random.default_rng(1).normal(size=(6, 3, 2))):
        np.savez(tmp_path / f"{index}.npz", kernel=kernel)
        errors.append(np.mean((X @ kernel).argmax(axis=1)[103:] != y[103:]))

    def config(**columns):
        table = pd.DataFrame({"params": [f"{x}.npz" for x in range(6)], "errors": errors})
        table = table.assign(**columns).drop(columns="errors")
        table.to_csv(tmp_path / "nets.csv", index=False)
        return StudyConfig(data=tmp_path / "x.npz", checkpoints=tmp_path / "nets.csv")

    return config


def test_checkpoints_with_no_architecture_are_refused(checkpoints, tmp_path):
    with pytest.raises(InputError, match=r"0\.npz does not state its architecture"):
        run_study(checkpoints(rate=range(6)), tmp_path / "out")


def test_dates_names_and_outcomes_are_no_hyperparameters_of_checkpoints(checkpoints, tmp_path):
    config = checkpoints(
        rule=["\u00e9lan", "e\u0301lan"] * 2 + ["sgd"] * 2,
        made=["2024-03-01"] * 3 + ["2024-03-02"] * 3,
        tag=[f"brisk-fox-{x}" for x in range(6)],
        top1=lambda table: np.round(100 * (1 - table["errors"]), 1),
    )
    found = run_study(config, tmp_path / "out", model="mlp", measures=["parameter_norm"])
    assert (found.hyperparameters, found.table["rule"].nunique()) == (["rule"], 2)
    assert "made, tag, top1" in found.scores.notes[0]


def dependent_rows(kind):
    """Rows with coin labels that a network can learn, since they come from a few originals."""
    generator = np.random.default_rng(0)
    origin = np.arange(900) % 30
    x, y = generator.normal(size=(30, 12))[origin], origin % 2
    if kind == "patient_id":
        noisy = pd.DataFrame(x + generator.normal(0, 0.1, x.shape)).add_prefix("f")
        return noisy.assign(patient_id=origin, label=y), {"drop_columns": ("patient_id",)}
    shares, others = generator.random((900, 1)) * (np.arange(900) >= 30)[:, None], np.roll(x, 2, 0)
    return pd.DataFrame(x + shares * (others - x)).add_prefix("f").assign(label=y), {}


@pytest.mark.parametrize("kind", ["patient_id", "SMOTE"])
def test_a_sweep_on_dependent_rows_has_terms_but_no_certificates(kind, tmp_path, monkeypatch):
    table, reading = dependent_rows(kind)
    table.to_csv(tmp_path / "x.csv", index=False)
    grid = {"sizes": (700,), "stopping": ("validation",), "seeds": 1, "width": 32, "max_epochs": 9}
    config = SweepConfig(data=tmp_path / "x.csv", **grid, **reading)
    with monkeypatch.context() as unguarded:
        unguarded.setattr(sources, "_dependence", lambda *_: "")
        stored = experiments.run_sweep(config, tmp_path / "resumed").table
    assert stored["checkpoint_certificate"][0] < 0.5
    for name in "resumed", "fresh":
        found = experiments.run_sweep(config, tmp_path / name).table
        assert found.filter(like="certificate").isna().all(axis=None)
        assert found["covering_fixed"][0] == stored["covering_fixed"][0]
        assert kind in found["note"][0]


@pytest.mark.whole
def test_the_commands_take_a_run_on_a_file_with_its_own_points_or_not_at_all(
    folder, tmp_path, capsys
):
    path = folder / "runs/sweep/d3_validation_m100_seed0.npz"
    run = [f"--params={path}", f"--out={tmp_path}", "--label_column=kind"]
    own, other = (f"{folder / name}" for name in ("x.csv", "other.csv"))
    assert cli.main(["bounds", *run, f"--data={other}"]) == 2
    np.save(folder / "more.npy", np.random.default_rng(1).normal(0, 7, size=(200, 3)))
    assert cli.main(["certify", *run, f"--data={own}", f"--unlabelled={folder}/more.npy"]) == 2
    assert "that its sweep scaled" in capsys.readouterr().err
    assert cli.main(["bounds", *run, f"--data={own}", "--noflatness"]) == 0
    table, row = pd.read_csv(tmp_path / "bounds.csv", index_col=0), experiments.load_run(path).row
    assert table["value"]["margin_q50"] == pytest.approx(row["median_margin"])
    assert table["value"]["test_error"] == row["test_error"]
    assert "holdout_certificate" not in table.index
