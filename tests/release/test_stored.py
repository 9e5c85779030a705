"""What each release stored opens whole, resumes, predicts and verifies."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, cli, experiments, pac_bayes, runs
from uc_jax._options import option

pytestmark = pytest.mark.whole

HERE, FIRST, LAST = Path(__file__).parent, "2d1485c", "9b2fc1f"
CERTIFICATES = [
    (path.parent.parent.name, path.parent.name)
    for path in sorted(HERE.glob("*/*/certificate.json"))
]
each_release = pytest.mark.parametrize("release", [FIRST, LAST])


def run(commands, name, *more):
    assert cli.main([*commands[name].split(), f"--out={name}", *more]) == 0


def assert_has_the_table(now, then, **options):
    then = pd.read_csv(then)
    pd.testing.assert_frame_equal(pd.read_csv(now)[then.columns], then, **options)


@pytest.mark.parametrize(
    ("release", "name"),
    [(FIRST, x) for x in ("sweep", "surrogate", "curve")]
    + [(LAST, x) for x in ("sweep", "file_sweep", "surrogate", "study")],
)
def test_the_same_command_finds_every_run_done(opened, release, name):
    released, commands = opened(release)
    run(commands, name)
    for path in (released / name).rglob("*.npz"):
        assert path.relative_to(released).read_bytes() == path.read_bytes()
    # A study's scores follow today's rules.
    for path in (released / name).glob("study.csv" if name == "study" else "*.csv"):
        assert_has_the_table(path.relative_to(released), path)


@each_release
def test_a_sweep_on_a_file_is_widened_and_keeps_its_weights(opened, release, capsys):
    released, commands = opened(release)
    run(commands, "file_sweep", "--seeds=2")
    assert "2 to run, 2 already done" in capsys.readouterr().err
    for path in released.glob("file_sweep/runs/sweep/*"):
        now, then = (experiments.load_run(x) for x in (path.relative_to(released), path))
        jax.tree.map(np.testing.assert_array_equal, now.params, then.params)
        assert now.row["test_error"] == then.row["test_error"]


def test_a_study_is_widened_and_gains_a_measure_from_its_stored_weights(opened):
    released, commands = opened(LAST)
    run(commands, "study", "--seeds=3", "--measures=parameter_norm,margin_q50,parameter_distance")
    now, then = (pd.read_csv(folder / "study/study.csv") for folder in (Path(), released))
    kept = now[now["seed"] < 2].reset_index(drop=True)
    pd.testing.assert_frame_equal(kept[then.columns], then)
    assert len(now) == 12
    assert kept["parameter_distance"].notna().equals(then["parameter_norm"].notna())


@each_release
def test_a_checkpoint_resumes(opened, release):
    released, commands = opened(release)
    (checkpoint,) = Path().glob("unfinished/runs/unfinished/sweep/*")
    with np.load(checkpoint) as arrays:
        losses = arrays["records"][:, -1]
    run(commands, "sweep", "--out=unfinished")
    assert_has_the_table("unfinished/sweep.csv", released / "sweep/sweep.csv", rtol=1e-3)
    history = experiments.load_run(f"unfinished/runs/sweep/{checkpoint.name}").history
    np.testing.assert_array_equal(history["loss"][: len(losses)], losses)
    assert not checkpoint.exists()


@each_release
def test_a_run_file_gives_its_row_weights_and_bounds(release, tmp_path):
    path = HERE / release / "sweep/runs/sweep/d2_validation_m50_seed0.npz"
    row, kernel = experiments.load_run(path).row, runs.load_weights(path, "params/Dense_0/kernel")
    assert np.linalg.norm(kernel) == pytest.approx(row["layer1_frobenius"])
    assert len(experiments.load_sweep_table(HERE / release / "sweep")) == 2
    assert cli.main(["bounds", f"--params={path}", "--noflatness", f"--out={tmp_path}"]) == 0
    found = pd.read_csv(tmp_path / "bounds.csv", index_col=0)["log10"]
    assert found["covering_certificate"] == pytest.approx(row["covering_certificate_log10"])


@pytest.mark.parametrize(("release", "rounding"), [(FIRST, 1e-6), (LAST, 1e-12)])
@pytest.mark.parametrize("name", ["sweep", "file_sweep"])
def test_a_run_gives_back_the_very_points_that_it_had(opened, release, rounding, name):
    """The last release stored its median in float64, where one bit of a point would show."""
    # Normal draws round otherwise on a GPU, or without optimizations. The option of rank promotion
    # keeps this program apart from those that other tests compiled.
    jax.config.update("jax_disable_most_optimizations", False)
    opened(release)
    for path in Path(name).glob("runs/sweep/*"):
        stored = experiments.load_run(path)
        with jax.default_device(jax.devices("cpu")[0]), jax.numpy_rank_promotion("warn"):
            x, y = stored.points("points.csv" if stored.is_on_a_file else "")
        first, last = stored.params["params"].values()
        hidden = np.maximum(x.astype(float) @ first["kernel"] + first["bias"], 0)
        margins = np.diff(hidden @ last["kernel"] + last["bias"])[:, 0] * (2 * y - 1)
        assert np.median(margins) == pytest.approx(stored.row["median_margin"], rel=rounding)


def test_the_theory_folder_is_written_again_with_the_same_tables(opened):
    released, commands = opened(FIRST)
    run(commands, "theory")
    for path in released.glob("theory/*.csv"):
        assert_has_the_table(path.relative_to(released), path, rtol=1e-4)


def holds(now, then):
    """Whether `now` has all that `then` has, at any depth."""
    if not isinstance(then, dict):
        return json.loads(json.dumps(now)) == then
    fields = now if isinstance(now, dict) else getattr(now, "_asdict", lambda: vars(now))()
    return all(name in fields and holds(fields[name], x) for name, x in then.items())


@pytest.mark.parametrize(("release", "name"), CERTIFICATES)
def test_a_certificate_opens_whole_and_verifies(record, opened, release, name, capsys):
    _, commands = opened(release)
    stored = experiments.load_certificate(name)
    summary = json.loads(Path(name, "certificate.json").read_text())
    top = {field: summary[field] for field in summary.keys() & stored.certificate._fields}
    assert holds(stored.certificate, top)
    assert holds(stored.config, summary["settings"])
    for part in "drawn", "own_network", "classes":
        assert holds(getattr(stored, part), summary.get(part))
    kl = pac_bayes.kl_divergence(stored.posterior, stored.prior)
    assert kl == pytest.approx(stored.certificate.kl)
    assert cli.main(record.verifying(name, commands[name])) == 0
    assert "is confirmed" in capsys.readouterr().out


@pytest.mark.parametrize("name", [name for release, name in CERTIFICATES if release == LAST])
def test_a_drawn_network_predicts_what_it_did(record, opened, name):
    opened(LAST)
    then = json.loads(Path("certificates.json").read_text())[name]
    assert experiments.load_certificate(name).summary().certificate == then["quoted"]
    assert list(map(str, record.predictions(name))) == then["predictions"].split()


@pytest.mark.parametrize("name", ["learnt", "learnt_x64", "own_model_x64"])
def test_a_certificate_verifies_with_64_bit_types_too(record, opened, name, jax_setting):
    _, commands = opened(LAST)
    jax_setting("jax_enable_x64", True)
    assert cli.main(record.verifying(name, commands[name])) == 0


def test_a_new_field_in_a_config_leaves_old_folders_usable(opened):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(experiments.SweepConfig):
        warm_up: int = option(5, "Changes the runs, unless it is 0.", before=0)

    opened(FIRST)
    grid = {"input_dims": (2,), "sizes": (50,), "seeds": 1}
    settings = grid | {"width": 4, "test_size": 100, "max_epochs": 20}
    assert len(experiments.run_sweep(Later(**settings, warm_up=0), "sweep").table) == 2
    with pytest.raises(InputError, match="warm_up=0, not 5"):
        experiments.run_sweep(Later(**settings), "sweep")
