"""A study's training against a plain loop, what it keeps, and networks that were trained before."""

import dataclasses
import shutil

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import serialization
from threadpoolctl import threadpool_info, threadpool_limits

from uc_jax import InputError, bounds, experiments, measures, networks, runs, study
from uc_jax._keys import identity_key
from uc_jax.experiments import Execution, StudyConfig, run_study
from uc_jax.experiments.study.sources import open_source
from uc_jax.runs.grid import name_of
from uc_jax.runs.resuming import RunInProgress
from uc_jax.training.batches import order_and_key

torch = pytest.importorskip("torch")
save_file = pytest.importorskip("safetensors.torch").save_file
pytestmark = pytest.mark.whole

CHEAP = ["parameter_norm", "margin_q10", "jiang_fro_dist", "frobenius"]
SMALL = StudyConfig(
    input_dim=2,
    test_size=500,
    widths=(16,),
    depths=(3,),
    learning_rates=(0.03, 0.1),
    batch_sizes=(16,),
    dropouts=(0.01, 0.05),
    sizes=(70,),
    seeds=2,
    cross_entropy=0.3,
    max_epochs=200,
)


def changed(**changes):
    return dataclasses.replace(SMALL, **changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run_study(SMALL, folder := tmp_path_factory.mktemp("study"), measures=CHEAP)
    return folder


def table(folder):
    return (folder / "study.csv").read_bytes()


def points_of(config, run):
    return [draw.on_host() for draw in open_source(config, standardise=True).draws(run)]


def stored(folder, run):
    return runs.load_weights(folder / f"runs/study/{name_of(run._asdict())}.npz")


@pytest.mark.usefixtures("numpy_semantics")
@pytest.mark.parametrize(
    ("name", "optimizer"), [("momentum", optax.sgd(0.1, 0.9)), ("adam", optax.adam(0.01))]
)
def test_a_run_is_a_plain_optax_loop_to_the_stated_loss(tmp_path, name, optimizer):
    axes = {"learning_rates": (0.1,), "dropouts": (0,), "weight_decays": (1e-3,), "seeds": 1}
    config = changed(optimizers=(name,), adaptive_factor=0.1, label_noises=(0.02,), **axes)
    (row,), (run,) = run_study(config, tmp_path, measures=CHEAP).table.itertuples(), config.runs()
    (sample, test), tree = points_of(config, run), stored(tmp_path, run)
    (x, y), params, losses = sample, tree["initial"], []
    apply_fn = networks.plain_mlp(params, "relu")[0]

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(apply_fn(params, x), y).mean()

    @jax.jit
    def step(params, state, x, y):
        gradient = jax.tree.map(lambda g, w: g + 1e-3 * w, jax.grad(loss)(params, x, y), params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for epoch in range(row.epochs):
        order, _ = order_and_key(identity_key("study", 0, "steps", 0), epoch, 70, 256, True)
        for rows in np.split(np.asarray(order)[:70], range(16, 70, 16)):
            params, state = step(params, state, x[rows], y[rows])
        losses.append(float(loss(params, x, y)))
    assert min(losses[:-1]) > 0.3 > losses[-1] == pytest.approx(row.cross_entropy, rel=1e-3)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), params, tree["trained"])
    errors = [
        np.mean(np.argmax(np.asarray(apply_fn(params, x)), 1) != y) for x, y in (sample, test)
    ]
    assert row.generalization_gap == pytest.approx(errors[1] - errors[0], abs=0.003)
    alone = bounds.report(apply_fn, tree["trained"], x, y, tree["initial"], measures=CHEAP)
    for name, value in alone.to_frame().set_index("name")["value"].items():
        assert getattr(row, name) == pytest.approx(value, rel=1e-5)


def test_test_labels_get_the_same_noise_and_a_files_samples_are_nested(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.c_[:9000, :9000] ** 0.5 * [1, 0], y=np.arange(9000) // 3000)
    config = changed(data=tmp_path / "x.npz", input_dim=10, test_size=2000, sizes=(10, 4000))
    run = config.runs()[-1]
    clean, noisy = (points_of(config, run._replace(label_noise=x)) for x in (0, 0.3))
    for before, after in zip(clean, noisy, strict=True):
        assert np.mean(before.y != after.y) == pytest.approx(0.3, abs=0.03)
        assert np.bincount(before.y).min() > 500
    np.testing.assert_array_equal(points_of(config, run._replace(size=10))[0].x, clean[0].x[:10])
    pool = open_source(config, standardise=True).law.points
    assert not np.isin(clean[1].x[:, 0], pool.x[:, 0]).any()
    np.testing.assert_allclose(pool.x.std(axis=0), [1, 0], atol=1e-4)


def test_other_rates_and_seeds_compile_nothing(tmp_path, compilations):
    config = changed(learning_rates=(0.1,), dropouts=(0.05,), seeds=1)
    counts = []
    more = {"learning_rates": (0.05, 0.2), "dropouts": (0.02, 0.1), "weight_decays": (0, 1e-4)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
        for index, each in enumerate(
            [config, config, dataclasses.replace(config, **more, seeds=2)]
        ):
            compilations.clear()
            run_study(each, tmp_path / str(index), measures=[*CHEAP, "fisher_rao"])
            counts.append(len(compilations))
    assert counts[2] == counts[1] < 8


def test_a_wider_grid_and_later_measures_train_nothing_again(folder, tmp_path, monkeypatch):
    out, plans, trained = shutil.copytree(folder, tmp_path / "out"), [], []
    end = RunInProgress.finish
    monkeypatch.setattr(RunInProgress, "finish", lambda x: trained.append(x.run.name) or end(x))
    own = [
        measures.Measure("=mine", lambda context: context.margins.mean()),
        measures.Measure("cheat", lambda context: context.test_margins.mean()),
        measures.Measure("broken", lambda context: 1 / 0),
    ]
    found = run_study(
        changed(seeds=3), out, measures=[*CHEAP, "mixup_error", *own], on_plan=plans.append
    )
    assert [name[-6:] for name in trained] == ["seed=2"] * 4
    assert plans[0][:3] == (12, 4, 8)
    size = np.mean([path.stat().st_size for path in out.glob("runs/study/*")])
    assert size < plans[0].disk_bytes / 4 < size + 30_000
    assert found.table[["=mine", "mixup_error", "mixup_error_stderr"]].notna().all(axis=None)
    assert found.missing == {
        "cheat": {"does not apply: it needs test data": 12},
        "broken": {"failed with ZeroDivisionError: division by zero": 12},
    }
    assert b"'=mine" in table(out)
    assert "\n'=mine," in (out / "scores.csv").read_text()
    # A measure of the user's own may change under its name.
    again = run_study(SMALL, out, measures=[measures.Measure("=mine", lambda context: 7)])
    assert set(again.table["=mine"]) == {7}
    run_study(SMALL, out, measures=CHEAP)
    assert (table(out), len(trained)) == (table(folder), 4)


def test_a_grids_measures_get_one_blas_thread(folder, tmp_path):
    def threads(context):
        return max(x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas")

    with threadpool_limits(2, "blas"):
        found = run_study(SMALL, shutil.copytree(folder, tmp_path / "out"), measures=[threads])
        assert (set(found.table["threads"]), threads(None)) == ({1}, 2)


def test_shards_and_a_run_that_was_killed_give_the_same_table(folder, tmp_path, monkeypatch):
    see = RunInProgress.see

    def killed(own, snapshot):
        see(own, snapshot)
        if snapshot.epoch == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(RunInProgress, "see", killed)
        run_study(SMALL, tmp_path, measures=CHEAP, execution=Execution(checkpoint_seconds=0))
    assert any(tmp_path.glob("runs/unfinished/study/*.npz"))
    assert run_study(SMALL, tmp_path, measures=CHEAP[:1], shard=(1, 2)).scores is None
    assert not (tmp_path / "study.csv").exists()
    run_study(SMALL, tmp_path, measures=CHEAP)
    assert table(tmp_path) == table(folder)
    assert not any(tmp_path.glob("runs/unfinished/study/*.npz"))


def test_a_run_without_dropout_resumes_and_ends_alike_in_a_grid_with_some(tmp_path, monkeypatch):
    alone, see = changed(dropouts=(0,), learning_rates=(0.03,), seeds=1), RunInProgress.see
    expected = run_study(alone, tmp_path / "whole", measures=CHEAP).table

    def killed(own, snapshot):
        see(own, snapshot)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(RunInProgress, "see", killed)
        run_study(alone, tmp_path, measures=CHEAP, execution=Execution(checkpoint_seconds=0))
    assert any(tmp_path.glob("runs/unfinished/study/*.npz"))
    found = run_study(dataclasses.replace(alone, dropouts=(0, 0.3)), tmp_path, measures=CHEAP).table
    pd.testing.assert_frame_equal(found[:1], expected, rtol=1e-4, check_dtype=False)
    assert found["parameter_norm"].nunique() == 2


def test_runs_under_vmap_take_the_same_steps(folder, tmp_path):
    execution = Execution(strategy="lanes", lanes=3, checkpoint_seconds=0)
    found = run_study(SMALL, tmp_path, measures=CHEAP, execution=execution).table
    expected = pd.read_csv(folder / "study.csv")
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-3, atol=1e-3)
    assert found["epochs"].nunique() > 2


def test_runs_that_do_not_get_there_stay_in_the_table_and_out_of_the_scores(tmp_path):
    found = run_study(
        changed(learning_rates=(1e-6, 0.1, 1e6), max_epochs=60), tmp_path, measures=CHEAP
    )
    assert found.table["status"].tolist() == ["epoch_limit"] * 4 + ["ok"] * 4 + ["diverged"] * 4
    assert set(found.scores.table["networks"]) == {4}
    assert "8 of 12 networks did not reach" in found.scores.notes[0]
    again = study.score(pd.read_csv(tmp_path / "study.csv"), found.hyperparameters, test_size=500)
    pd.testing.assert_frame_equal(again.loc[CHEAP[:3]], found.scores.table)


def test_a_higher_epoch_limit_trains_only_the_runs_that_met_the_lower(folder, tmp_path):
    epochs, plans = pd.read_csv(folder / "study.csv")["epochs"], []
    run_study(changed(max_epochs=epochs.min()), tmp_path, measures=CHEAP)
    run_study(SMALL, tmp_path, measures=CHEAP, on_plan=plans.append)
    assert (plans[0].to_train, table(tmp_path)) == (sum(epochs > epochs.min()), table(folder))


def test_a_model_that_was_edited_is_noticed_in_any_shape_though_no_run_finished(tmp_path):
    def factory(gain):
        return lambda width: nn.Sequential([nn.Dense(2), lambda x: x * gain[width]])

    config = StudyConfig(
        widths=(1, 2, 3), learning_rates=(0.1,), sizes=(64,), seeds=1, max_epochs=1
    )
    given, gain = {"measures": CHEAP[:1]}, {1: 1, 2: 1e-3, 3: 1e20}
    statuses = [
        run_study(config, tmp_path, model=factory(x), **given).table["status"][2]
        for x in (gain, gain | {3: 1})
    ]
    assert statuses == ["diverged", "epoch_limit"]
    with pytest.raises(InputError, match="another model"):
        run_study(config, tmp_path, model=factory({1: 1, 2: 1, 3: 1}), **given)


def test_a_model_with_another_initialiser_is_another_model(tmp_path):
    config = StudyConfig(learning_rates=(0.1,), sizes=(64,), seeds=1, cross_entropy=5)
    run_study(config, tmp_path, model=nn.Dense(2), measures=CHEAP[:1])
    other = nn.Dense(2, kernel_init=nn.initializers.zeros)
    with pytest.raises(InputError, match="another model"):
        run_study(config, tmp_path, model=other, measures=CHEAP[:1])


class Shuffled(nn.Module):
    @nn.compact
    def __call__(self, x):
        def draw():
            return jax.random.permutation(self.make_rng("params"), x.shape[1])

        return nn.Dense(2)(x[:, self.variable("fixed", "order", draw).value])


def test_networks_that_differ_in_an_integer_array_share_no_function(tmp_path):
    config = StudyConfig(learning_rates=(0.1,), sizes=(64,), seeds=3, cross_entropy=5)
    found = run_study(config, tmp_path, model=Shuffled(), measures=CHEAP[:1])
    for run, loss in zip(found.config.runs(), found.table["cross_entropy"], strict=True):
        assert loss == pytest.approx(stored(tmp_path, run)["history"]["loss"][-1], rel=1e-4)


class Normalised(nn.Module):
    width: int
    classes: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, x, train):
        x = nn.relu(nn.BatchNorm(not train, momentum=0.5)(nn.Conv(self.width, (2, 2))(x)))
        return self.gain * nn.Dense(self.classes)(x.reshape(len(x), -1))


@pytest.mark.usefixtures("numpy_semantics")
@pytest.mark.parametrize("model", ["cnn", Normalised])
def test_a_cnn_or_a_factory_on_images_and_a_changed_model_is_refused(tmp_path, model):
    x = np.random.default_rng(0).normal(size=(200, 6, 6, 1))
    np.savez(tmp_path / "x.npz", x=x, y=np.where(x[:, :3].sum(axis=(1, 2, 3)) > 0, "up", "down"))
    config = StudyConfig(data=tmp_path / "x.npz", widths=(2, 4), learning_rates=(0.03,), seeds=1)
    config = dataclasses.replace(config, cross_entropy=0.1, max_epochs=100)
    found = run_study(config, tmp_path, model=model, measures=["jiang_params", "parameter_count"])
    assert set(found.table["status"]) == {"ok"}
    assert ("depth" in found.table) == (model == "cnn")
    kernels = [9 * 2 + 18 * 2, 9 * 2 + 9 * 4 + 18 * 2] if model == "cnn" else [4 * 2 + 72 * 2]
    counts = 160 * found.table.query("width == 2")["jiang_params"] ** 2
    assert counts.tolist() == pytest.approx(kernels)
    other = "mlp" if model == "cnn" else lambda width, classes: Normalised(width, classes, 2.0)
    with pytest.raises(InputError, match="choose another"):
        run_study(config, tmp_path, model=other)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"seeds": 30_000}, {}, "past the limit"),
        ({"widths": (20_000,)}, {}, "number of weights"),
        ({"widths": (9000,), "seeds": 20_000}, {}, "GB of disk"),
        ({"dropouts": (1,)}, {}, "dropouts"),
        ({}, {"model": "cnn"}, "needs images"),
        ({}, {"model": nn.Dense(2)}, "an argument named width"),
        ({}, {"model": lambda **_: torch.nn.Linear(2, 2)}, "as checkpoints"),
        ({}, {"measures": ["test_error"]}, "test data"),
        ({}, {"measures": ["holdout_certificate"]}, "a certificate"),
        ({}, {"measures": [measures.Measure("width", len)]}, "another meaning"),
        ({"checkpoints": "x.csv"}, {}, "trained already"),
    ],
)
def test_a_study_that_cannot_run_is_refused_before_it_starts(tmp_path, changes, options, cause):
    with pytest.raises(InputError, match=cause):
        run_study(changed(**changes), tmp_path, **options)
    assert not list(tmp_path.iterdir())


GENERATOR = np.random.default_rng(0)
X, Y = np.float32(GENERATOR.normal(size=(160, 3))), GENERATOR.integers(2, size=160)


def linen(width):
    return nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(2)])


def pytorch(width):
    return torch.nn.Sequential(
        torch.nn.Linear(3, width), torch.nn.ReLU(), torch.nn.Linear(width, 2)
    )


@pytest.mark.usefixtures("numpy_semantics")
@pytest.mark.parametrize("model", ["mlp", linen, pytorch])
def test_trained_networks_come_from_a_table_of_files(tmp_path, model):
    np.savez(tmp_path / "x.npz", x=X[:100], y=Y[:100], x_test=X[100:], y_test=Y[100:])
    rows, expected = [], []
    for seed, width in enumerate([4, 4, 6, 6]):
        layers = [np.float32(GENERATOR.normal(size=shape)) for shape in [(3, width), (width, 2)]]
        layers[0][0, 0] *= np.nan if seed == 3 else 1
        path = tmp_path / f"Net{seed}.{'safetensors' if model is pytorch else 'msgpack'}"
        if model is pytorch:
            state = {
                f"{2 * i}.weight": torch.tensor(x.T).contiguous() for i, x in enumerate(layers)
            }
            save_file(
                state | {f"{2 * i}.bias": torch.zeros(x.shape[1]) for i, x in enumerate(layers)},
                path,
            )
        else:
            tree = {
                f"layers_{2 * i}": {"kernel": x, "bias": np.zeros_like(x[0])}
                for i, x in enumerate(layers)
            }
            path.write_bytes(serialization.to_bytes({"params": tree}))
        wrong = np.argmax(np.maximum(X @ layers[0], 0) @ layers[1], axis=1) != Y
        ties = ~np.maximum(X @ layers[0], 0).any(axis=1)
        gap = np.mean((wrong | ties)[100:]) - np.mean((wrong | ties)[:100])
        expected.append([gap, np.sqrt(sum(np.sum(x**2) for x in layers))])
        rows.append({"Weights": path.name, "Width": width, "Seed": seed, "Test accuracy": seed / 9})
    pd.DataFrame(rows).to_csv(tmp_path / "nets.csv", sep=";")
    config = StudyConfig(data=tmp_path / "x.npz", checkpoints=tmp_path / "nets.csv")
    found = run_study(config, tmp_path, model=model, measures=CHEAP)
    assert (found.hyperparameters, found.table["status"].tolist()) == (
        ["width"],
        ["ok"] * 3 + ["diverged"],
    )
    np.testing.assert_allclose(
        found.table[["generalization_gap", CHEAP[0]]][:3], expected[:3], atol=1e-5
    )
    # A file that changes under its name is measured again, and no other is.
    shutil.copy(path.with_stem("Net2"), path)
    plans = []
    again = experiments.run_study(
        config, tmp_path, model=model, measures=CHEAP, on_plan=plans.append
    )
    assert (plans[0][:3], again.table[CHEAP[0]][3]) == ((4, 0, 1), found.table[CHEAP[0]][2])


@pytest.mark.parametrize(
    ("initial", "message"), [(np.full((3, 2), np.nan), "a NaN"), (np.ones((3, 3)), "shape")]
)
def test_unusable_initial_weights_are_refused_by_their_files_name(tmp_path, initial, message):
    np.savez(tmp_path / "x.npz", x=X[:100], y=Y[:100], x_test=X[100:], y_test=Y[100:])
    np.savez(tmp_path / "end.npz", kernel=GENERATOR.normal(size=(3, 2)))
    np.savez(tmp_path / "start.npz", kernel=initial)
    (tmp_path / "nets.csv").write_text("params,init_params,rate\nend.npz,start.npz,1\n")
    config = StudyConfig(data=tmp_path / "x.npz", checkpoints=tmp_path / "nets.csv")
    with pytest.raises(InputError, match=rf"start\.npz: .*{message}"):
        run_study(config, tmp_path, model="mlp", measures=["jiang_fro_dist"])
