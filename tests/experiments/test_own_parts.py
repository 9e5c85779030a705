"""Figure 4 with a user's model, optimizer, rule, sampler, bad sample and measures."""

import math
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from uc_jax import InputError, bounds, cli, data, experiments, measures, networks, runs
from uc_jax.experiments import Execution, load_run, load_sweep_table, run_sweep
from uc_jax.experiments.sweep import run as sweep_run
from uc_jax.experiments.sweep.parts import Parts
from uc_jax.experiments.sweep.table import Layout
from uc_jax.runs.samplers import Sampler
from uc_jax.training import program

ONE = {"sizes": (100,), "seeds": 1, "stopping": ("validation",)}
FIRST = "runs/sweep/d3_validation_m100_seed0.npz"
KNOBS = {"gain": 1.0, "gap": 1.0, "rate": 0.05, "epochs": 2, "flip": -1.0}


def generator(key):
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def in_numpy(key, m, input_dim):
    rng = generator(key)
    y = rng.choice([-1, 1], m)
    return rng.normal(size=(m, input_dim)) + KNOBS["gap"] * y[:, None], y


def in_jax(key, m, input_dim):
    first, second = jax.random.split(key)
    y = jax.random.randint(first, (m,), 0, 3)
    centres = 3 * KNOBS["gap"] * jax.nn.one_hot(y, 2 * input_dim)
    return (centres + jax.random.normal(second, centres.shape)).reshape(m, 2, input_dim), y


class Net(nn.Module):
    width: int
    classes: int

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Dense(self.width, precision="highest")(x.reshape(len(x), -1))
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return KNOBS["gain"] * nn.Dense(self.classes, precision="highest")(nn.relu(x))


def after_some_epochs(progress):
    return progress.epoch >= KNOBS["epochs"]


def negated(points):
    return data.Dataset(KNOBS["flip"] * points.x, points.y)


def last_norm(context):
    return KNOBS["gain"] * np.linalg.norm(context.params["params"]["Dense_1"]["kernel"])


SCHEDULED = optax.sgd(lambda step: KNOBS["rate"])
PARTS = {
    "model": Net,
    "optimizer": SCHEDULED,
    "rule": after_some_epochs,
    "sample": in_jax,
    "bad_sample": negated,
}


@pytest.fixture
def no_training(monkeypatch):
    def refuse(grid, names, **options):
        assert not names
        return iter(())

    return lambda: monkeypatch.setattr(sweep_run, "run_grid", refuse)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    config = experiments.SweepConfig(
        input_dims=(3,), sizes=(100, 200), seeds=1, width=8, batch_size=20, test_size=500
    )
    folder = tmp_path_factory.mktemp("own")
    return config, folder, run_sweep(config, folder, **PARTS, measures=[last_norm])


@pytest.mark.slow
def test_a_row_of_own_parts_can_be_recomputed_from_the_stored_run(own):
    _, folder, results = own
    assert (results.own_parts, results.measures) == (tuple(PARTS), ("last_norm",))
    assert (
        results.table[["stopping", "status", "epochs"]].to_numpy().tolist()
        == [["own", "ok", 2]] * 2
    )
    stored = load_run(path := folder / "runs/sweep/d3_own_m200_seed0.npz")
    (x, y), test = stored.points(in_jax), stored.test_points(in_jax)
    assert x.shape == (200, 2, 3)
    apply_fn = networks.inference_fn(Net(8, 3))
    report = bounds.report(apply_fn, stored.params, x, y, stored.init_params, flatness=False)
    expected = {
        "witness_error": np.mean(np.array(apply_fn(stored.params, -x)).argmax(1) != y),
        "test_error": np.mean(np.array(apply_fn(stored.params, test.x)).argmax(1) != test.y),
        "median_margin": report["margin_q50"].value,
        "covering_certificate_log10": report["covering_certificate"].log10,
        "last_norm": np.linalg.norm(stored.params["params"]["Dense_1"]["kernel"]),
    }
    assert {name: stored.row[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "no vc_certificate: " in stored.row["note"]
    jax.tree.map(np.testing.assert_array_equal, runs.load_weights(path), stored.params)
    for other, cause in [(None, "your function"), (in_numpy, "does not give the run's points")]:
        with pytest.raises(InputError, match=cause):
            stored.points(other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("knob", "part"),
    list(zip(KNOBS, ["model", "sample", "optimizer", "rule", "bad_sample"], strict=True)),
)
def test_an_edited_part_never_gets_the_old_rows(own, monkeypatch, knob, part):
    config, folder, _ = own
    monkeypatch.setitem(KNOBS, knob, 2 * KNOBS[knob])
    # The folder's runs are not even in this grid.
    other_grid = experiments.SweepConfig(**vars(config) | {"sizes": (60,)})
    with pytest.raises(InputError, match=f"for another {part} "):
        run_sweep(other_grid, folder, **PARTS)


@pytest.mark.slow
def test_renamed_parts_resume_and_missing_ones_are_refused(own, no_training):
    config, folder, results = own
    renamed = {
        "model": lambda width, classes: type("Other", (Net,), {})(width, classes),
        "optimizer": optax.sgd(lambda count: 0.05),
        "rule": lambda now: now.epoch >= 2,
        "sample": lambda key, n, d: in_jax(key, n, d),
        "bad_sample": lambda points: data.Dataset(-1.0 * points.x, points.y),
    }
    no_training()
    again = run_sweep(config, folder, **renamed, measures=[last_norm])
    pd.testing.assert_frame_equal(again.table, results.table)
    pd.testing.assert_frame_equal(load_sweep_table(folder), results.table)
    with pytest.raises(InputError, match="own_parts"):
        run_sweep(config, folder)


@pytest.mark.slow
def test_an_edited_global_reaches_training_and_lanes_and_shards_agree(own, tmp_path, monkeypatch):
    config, _, results = own
    lanes = Execution(strategy="lanes")
    shards = [
        run_sweep(config, tmp_path / "a", **PARTS, shard=(i, 2), execution=lanes) for i in (1, 0)
    ]
    found = pd.concat([shard.table for shard in shards])
    np.testing.assert_allclose(found["kernel_distance"], results.table["kernel_distance"], 1e-3)
    for knob in "gain", "rate":
        monkeypatch.setitem(KNOBS, knob, 1e-6)
        moved = run_sweep(config, tmp_path / knob, **PARTS, shard=(1, 2)).table
        history = load_run(tmp_path / knob / "runs/sweep/d3_own_m100_seed0.npz")
        kernels = (x["params"]["Dense_1"]["kernel"] for x in (history.params, history.init_params))
        assert np.abs(np.subtract(*kernels)).max() < 1e-4, moved
        monkeypatch.undo()


@pytest.mark.slow
def test_a_new_or_edited_measure_comes_from_the_stored_weights(
    sweep, results_folder, tmp_path, monkeypatch, no_training
):
    folder = shutil.copytree(results_folder, tmp_path / "copy")
    no_training()
    longest = measures.Measure("=longest", lambda context: np.linalg.norm(context.x, axis=1).sum())
    asked = [last_norm, longest, "margin_q50", "train_error", "holdout_certificate", "spectral"]
    table = run_sweep(sweep.config, folder, measures=asked).table
    pd.testing.assert_frame_equal(table[sweep.table.columns[:-1]], sweep.table.iloc[:, :-1])
    np.testing.assert_allclose(table["margin_q50"], table["median_margin"], atol=1e-4)
    assert (table["holdout_certificate"] > table["test_error"]).all()
    stored = load_run(folder / FIRST)
    assert stored.row["=longest"] == pytest.approx(np.linalg.norm(stored.points().x, axis=1).sum())
    names = [
        *["last_norm", "=longest", "margin_q50", "train_error", "holdout_certificate"],
        "layer1_spectral",
        "layer2_spectral",
    ]
    assert list(Layout.of(table).measures) == names
    assert Layout.of(pd.read_csv(folder / "sweep.csv")).measures[1] == "'=longest"

    written = (folder / FIRST).stat().st_mtime_ns
    run_sweep(sweep.config, folder, measures=asked)
    assert (folder / FIRST).stat().st_mtime_ns == written
    monkeypatch.setitem(KNOBS, "gain", 2.0)
    fewer = experiments.SweepConfig(**vars(sweep.config) | {"seeds": 1})
    edited = run_sweep(fewer, folder, measures=[last_norm]).table["last_norm"]
    np.testing.assert_allclose(edited, 2 * table["last_norm"][::2])
    np.testing.assert_array_equal(load_sweep_table(folder)["last_norm"].dropna(), edited)


def test_a_sampler_in_numpy_takes_the_defaults_programs(
    sweep, small_sweep, tmp_path, compilations, monkeypatch
):
    def spheres(key, m, input_dim):
        x, y = map(np.asarray, data.sample_spheres(key, m, input_dim))
        return x, 2 * y - 1

    execution = Execution(lanes=len(sweep.table))
    found = run_sweep(
        small_sweep(**ONE),
        tmp_path,
        sample=spheres,
        bad_sample=data.swap_spheres,
        execution=execution,
    )
    columns = [name for name in sweep.table if name != "note"]
    pd.testing.assert_frame_equal(found.table[columns], sweep.table[columns][:1], rtol=1e-3)
    run_sweep(small_sweep(**ONE), tmp_path / "a", sample=in_numpy)
    compilations.clear()
    run_sweep(small_sweep(**ONE | {"sizes": (78,)}), tmp_path / "b", sample=data.sample_spheres)
    run_sweep(small_sweep(**ONE | {"sizes": (77,)}), tmp_path / "a", sample=in_numpy)
    assert not compilations
    monkeypatch.setitem(KNOBS, "gap", 1.001)
    with pytest.raises(InputError, match="another sample"):
        run_sweep(small_sweep(**ONE), tmp_path / "a", sample=in_numpy)


def coins(key, m, input_dim, *, originals=20, noise=0.0):
    """No classifier beats 1/2 on another sample, but a sample's few originals can be learnt."""
    rng = generator(key)
    x, y, rows = (
        rng.normal(size=(originals, input_dim)),
        np.arange(originals) % 2,
        rng.integers(originals, size=m),
    )
    return x[rows] + noise * rng.normal(size=(m, input_dim)), y[rows]


DEPENDENT = {
    "copies": coins,
    "noisy copies": lambda *given: coins(*given, noise=0.1),
    "no key": lambda key, *sizes: in_numpy(jax.random.key(0), *sizes),
}


@pytest.mark.parametrize("kind", DEPENDENT)
def test_dependent_points_get_no_false_certificate(kind, small_sweep, tmp_path):
    config = small_sweep(**ONE | {"sizes": (300,)})
    (row,) = run_sweep(config, tmp_path, sample=DEPENDENT[kind]).table.to_dict("records")
    assert row["validation_error"] < 0.25
    assert not row["checkpoint_certificate"] < 1
    assert row["covering_fixed"] > 0


def test_the_test_points_refute_what_the_guards_miss(small_sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "dependence", lambda *_: "")
    config = small_sweep(**ONE | {"sizes": (300,)})
    sample = lambda *given: coins(*given, originals=8, noise=0.1)  # noqa: E731
    (row,) = run_sweep(config, tmp_path, sample=sample).table.to_dict("records")
    assert math.isnan(row["checkpoint_certificate"])
    assert "the test points contradict it" in row["note"]


def test_a_teacher_that_is_drawn_from_the_key_is_seen():
    def taught(key, m, input_dim):
        x = generator(key).normal(size=(m + 1, input_dim))
        return x[1:], x[1:] @ x[0] > 0

    assert "without the key" in Sampler(taught, 20, 500).dependence(1000, False, ())


def test_points_listed_class_by_class_are_shuffled_and_honest_ones_pass():
    def by_class(key, m, input_dim):
        x, y = in_numpy(key, m, input_dim)
        return x[np.argsort(y)], np.array(["a", "", "b"])[np.sort(y) + 1]

    for function in by_class, in_numpy:
        law = Sampler(function, 3, 500)
        assert law.shuffles == (function is by_class)
        assert 30 < law.draw(jax.random.key(0), 500).y[-100:].sum() < 70
        assert not any(law.dependence(size, False, ()) for size in (1, 5, 300))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"sample": lambda key, m, d: in_numpy(key, 7, d)}, "must give m points"),
        ({"sample": lambda key, m, d: np.zeros((m, d))}, "must return the pair"),
        (
            {"sample": lambda key, m, d: (np.ones((m, d)), np.linspace(0, 1, m))},
            "must hold classes",
        ),
        (
            {
                "sample": lambda key, m, d: (
                    np.random.default_rng().random((m, d)),
                    np.arange(m) % 2,
                )
            },
            "other points for the same key",
        ),
        ({"sample": lambda key, m, d: np.random.default_rng(key)}, "key_data"),
        ({"bad_sample": lambda points: data.Dataset(points.x, -points.y)}, "class indices"),
        ({"bad_sample": lambda points: points.x}, "must map a Dataset"),
        ({"model": "cnn"}, "must be one of mlp, linear"),
        ({"model": lambda: jnp.tanh}, "linen modules"),
        ({"optimizer": 0.1}, "cannot be a float"),
        ({"measures": [lambda context: 0]}, "needs a name"),
        ({"measures": [measures.Measure("test_error", last_norm)]}, "rename your measure"),
        ({"measures": ["path_nrom"]}, "there is no measure"),
    ],
)
def test_an_unusable_part_is_refused_before_anything_is_written(
    small_sweep, tmp_path, parts, cause
):
    with pytest.raises(InputError, match=cause):
        run_sweep(small_sweep(**ONE), tmp_path, **parts)
    assert not list(tmp_path.iterdir())


def test_a_measure_that_fails_is_reported_once(small_sweep, tmp_path, caplog):
    table = run_sweep(small_sweep(**ONE), tmp_path, measures={"bad": lambda _: 1 / 0}).table
    assert table["bad"].isna().all()
    assert caplog.messages == [
        "in 1 of 1 runs, the measure bad failed with ZeroDivisionError: division by zero"
    ]


def test_a_varied_setting_must_reach_its_part(small_sweep, tmp_path):
    with pytest.raises(InputError, match="varying learning_rate has no effect"):
        run_sweep(small_sweep(vary={"learning_rate": [1, 2]}), tmp_path, optimizer=SCHEDULED)


def test_the_x_axis_is_left_out_of_the_settings(small_sweep):
    vary = {"width": [1, 2, 4], "label_noise": [0, 0.2]}
    one_size, two_sizes = small_sweep(sizes=(9,), vary=vary), small_sweep(vary=vary, x_axis="width")
    assert (one_size.plotted_against(), small_sweep(vary=vary).plotted_against()) == ("width", "m")
    assert list(one_size.by_setting()) == ["label_noise=0.0", "label_noise=0.2"]
    part = two_sizes.by_setting()["m=300_label_noise=0.2"]
    assert (part.sizes, part.label_noise, part.plotted_against()) == ((300,), 0.2, "width")
    with pytest.raises(InputError, match="x_axis must be one of m, input_dim"):
        small_sweep(x_axis="width")


@pytest.mark.slow
def test_a_linear_model_with_the_squared_loss_ends_at_least_squares(small_sweep, tmp_path):
    settings = {"stopping": ("epochs",), "max_epochs": 30, "loss": "squared"}
    found = run_sweep(
        small_sweep(**ONE | settings),
        tmp_path,
        model="linear",
        sample=in_numpy,
        optimizer=optax.lbfgs(),
    )
    assert found.table[["status", "epochs"]].to_numpy().tolist() == [["ok", 30]]
    stored = load_run(tmp_path / "runs/sweep/d3_epochs_m100_seed0.npz")
    (x, y), layer = stored.points(in_numpy), stored.params["params"]["Dense_0"]
    expected = np.linalg.lstsq(np.c_[x, np.ones(100)], np.eye(2)[y])[0]
    np.testing.assert_allclose(np.vstack([layer["kernel"], layer["bias"]]), expected, atol=2e-3)


@pytest.mark.whole
def test_the_command_takes_every_part_and_bounds_takes_its_run(tmp_path, capsys):
    own = f"{shutil.copy(__file__, tmp_path / 'Own.py')}:"
    named = (
        f"--model={own}Net --data={own}in_jax --measures={own}last_norm --bad_sample={own}negated"
    )
    named += f" --optimizer={own}SCHEDULED --stopping={own}after_some_epochs --out={tmp_path}/out"
    grid = "--input_dims=3 --sizes=100 --seeds=1 --vary=width=4,8 --batch_size=20 --test_size=500"
    assert cli.main(["sweep", *named.split(), *grid.split()]) == 0
    table = pd.read_csv(tmp_path / "out/sweep.csv")
    assert Layout.of(table) == ("width", ("last_norm",), tuple(PARTS))
    assert (tmp_path / "out/figure4.png").exists()
    run = [
        f"--params={tmp_path}/out/runs/sweep/d3_own_m100_seed0_width=8.npz",
        f"--data={own}in_jax",
    ]
    run += [f"--out={tmp_path}/bounds", "--measures=margin_q50"]
    assert cli.main(["bounds", *run]) == 2
    assert "does not state its architecture" in capsys.readouterr().err
    with (tmp_path / "Own.py").open("a") as file:
        file.write("\nNET = Net(8, 3)\n")
    assert cli.main(["bounds", *run, f"--model={own}NET"]) == 0
    found = pd.read_csv(tmp_path / "bounds/bounds.csv")["value"][0]
    assert found == pytest.approx(table["median_margin"][1], rel=1e-4)


@pytest.mark.slow
def test_full_batch_epochs_in_one_program_are_those_taken_one_by_one(
    small_sweep, tmp_path, monkeypatch
):
    config, histories = small_sweep(**ONE, batch_size=0, width=8), []
    for limit in program._SMALL_STEP, 0:
        monkeypatch.setattr(program, "_SMALL_STEP", limit)
        run_sweep(config, tmp_path / str(limit), model=Net, sample=in_jax)
        histories.append(load_run(tmp_path / str(limit) / FIRST).history)
    assert len(histories[0]) > 5
    pd.testing.assert_frame_equal(*histories, rtol=1e-4)


def test_an_edit_reaches_a_bad_sample_that_jax_has_compiled(monkeypatch):
    points = data.Dataset(np.ones((2, 3), np.float32), np.arange(2, dtype=np.int32))
    bad_sample = jax.jit(lambda given: data.Dataset(KNOBS["flip"] * given.x, given.y))
    for flip in -1.0, 2.0:
        monkeypatch.setitem(KNOBS, "flip", flip)
        assert (Parts(bad_sample=bad_sample).bad_points(points, 2).x == flip).all()
