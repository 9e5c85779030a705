import pickle
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from uc_jax import InputError, data, experiments
from uc_jax._keys import identity_key
from uc_jax.experiments.sweep.sources import SweepSource, sphere_points
from uc_jax.runs import pool

IDENTITY = ["input_dim", "stopping", "m", "seed"]


def assert_same_rows(found, expected):
    found, expected = (table.set_index(IDENTITY) for table in (found, expected))
    pd.testing.assert_frame_equal(found, expected.loc[found.index], check_exact=True)


def stored(folder, name):
    return experiments.load_run(folder / "runs" / "sweep" / f"{name}.npz")


def test_the_defaults_are_the_papers_448_runs():
    config = experiments.SweepConfig()
    assert len(config.runs()) == 448
    assert (config.width, config.depth, config.learning_rate, config.patience) == (1000, 2, 0.2, 5)


def test_the_table_has_a_row_a_run_and_the_fixed_columns(sweep, results_folder):
    table = pd.read_csv(results_folder / "sweep.csv")
    fixed = """input_dim stopping m seed status n_train epochs best_epoch train_error test_error
        witness_error median_margin distance_from_init checkpoint_certificate covering_fixed
        covering_median pac_bayes_fixed pac_bayes_median rademacher_fixed rademacher_median"""
    assert list(table.columns[:20]) == fixed.split()
    assert list(table[IDENTITY].itertuples(index=False)) == sweep.config.runs()
    assert set(table["status"]) == {"ok"}
    assert (table["checkpoint_certificate"].isna() == (table["stopping"] == "margin")).all()


def test_a_row_can_be_recomputed_from_the_stored_weights(sweep, results_folder):
    row, params, initial, *_ = stored(results_folder, "d3_validation_m300_seed1")
    sample = data.sample_spheres(identity_key("sweep", 0, 3, 1, "sample", 300), 300, 3)
    test = data.sample_spheres(identity_key("sweep", 0, 3, 1, "test"), 500, 3)
    first, last = (params["params"][f"Dense_{i}"] for i in (0, 1))
    starts = [initial["params"][f"Dense_{i}"]["kernel"] for i in (0, 1)]

    def margins(x, y):
        hidden = np.maximum(x.astype(float) @ first["kernel"] + first["bias"], 0)
        return np.diff(hidden @ last["kernel"] + last["bias"])[:, 0] * (2 * y - 1)

    (x, y), validation = sample.split(240)
    norm, median, errors = np.linalg.norm, np.median(margins(x, y)), sum(margins(*validation) <= 0)
    rademacher = norm(last["kernel"]) * (norm(first["kernel"] - starts[0]) + norm(starts[0], 2))
    level = 0.05 / (row["best_epoch"] * (row["best_epoch"] + 1))
    expected = {
        "n_train": 240,
        "train_error": np.mean(margins(x, y) <= 0),
        "validation_error": errors / 60,
        "test_error": np.mean(margins(*test) <= 0),
        "witness_error": np.mean(margins(x * np.where(y, 1 / 1.2, 1.2)[:, None], 1 - y) <= 0),
        "median_margin": median,
        "distance_from_init": np.hypot(
            norm(first["kernel"] - starts[0]), norm(last["kernel"] - starts[1])
        ),
        "checkpoint_certificate": stats.beta.isf(level, errors + 1, 60 - errors),
        "rademacher_fixed": rademacher / 4 / 240**0.5,
        "rademacher_median": rademacher / median / 240**0.5,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_one_initialization_serves_every_size_of_a_seed(sweep, results_folder):
    names = "d3_margin_m100_seed0", "d3_validation_m300_seed0", "d3_margin_m100_seed1"
    kernels = [stored(results_folder, n).init_params["params"]["Dense_0"]["kernel"] for n in names]
    assert np.array_equal(kernels[0], kernels[1])
    assert not np.array_equal(kernels[0], kernels[2])


def test_a_run_does_not_depend_on_the_rest_of_the_grid(sweep, small_sweep, tmp_path):
    # An accelerator rounds by its number of lanes, which is the whole grid's here.
    execution = experiments.Execution(lanes=len(sweep.table))
    config = small_sweep(sizes=(300,), stopping=("margin",))
    alone = experiments.run_sweep(config, tmp_path, execution=execution)
    assert_same_rows(alone.table, sweep.table)


def test_the_global_random_generator_changes_nothing(sweep, tmp_path, jax_setting):
    jax_setting("jax_default_prng_impl", "rbg")
    jax_setting("jax_threefry_partitionable", False)
    assert_same_rows(experiments.run_sweep(sweep.config, tmp_path).table, sweep.table)


def test_the_root_seed_changes_every_run(sweep, small_sweep, tmp_path):
    other = experiments.run_sweep(small_sweep(root_seed=1), tmp_path).table
    assert (other["distance_from_init"] != sweep.table["distance_from_init"]).all()


def test_new_sizes_compile_nothing(sweep, small_sweep, tmp_path, compilations):
    experiments.run_sweep(sweep.config, tmp_path)
    compilations.clear()
    experiments.run_sweep(small_sweep(sizes=(77, 4500)), tmp_path)
    assert not compilations
    SweepSource(small_sweep(width=5)).initial_weights(3, 0)
    assert compilations


def test_the_same_call_again_does_only_what_is_missing(sweep, results_folder, tmp_path):
    folder = shutil.copytree(results_folder, tmp_path / "copy")
    missing, damaged, *intact = sorted((folder / "runs" / "sweep").iterdir())
    missing.unlink()
    damaged.write_bytes(damaged.read_bytes()[:999])
    written, told = [path.stat().st_mtime_ns for path in intact], []
    experiments.run_sweep(sweep.config, folder, progress=lambda *counts: told.append(counts))
    assert told == [(6, 8), (7, 8), (8, 8)]
    assert [path.stat().st_mtime_ns for path in intact] == written
    assert (folder / "sweep.csv").read_bytes() == (results_folder / "sweep.csv").read_bytes()


def test_shards_divide_the_runs_also_among_devices(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "_THREADS_ON_A_CPU_DEVICE", 1)
    parts = [experiments.run_sweep(sweep.config, tmp_path, shard=(i, 3)).table for i in range(3)]
    assert [len(part) for part in parts] == [2, 3, 3]
    assert not (tmp_path / "sweep.csv").exists()
    assert len(list((tmp_path / "runs" / "sweep").iterdir())) == 8
    assert_same_rows(pd.concat(parts), sweep.table)


def test_other_settings_change_nothing_in_a_folder(sweep, small_sweep, results_folder):
    before = {path: path.stat().st_mtime_ns for path in results_folder.rglob("*.*[cnvz]")}
    with pytest.raises(InputError, match=r"learning_rate=0.2, not 0.1"):
        experiments.run_sweep(small_sweep(learning_rate=0.1), results_folder)
    assert before == {path: path.stat().st_mtime_ns for path in results_folder.rglob("*.*[cnvz]")}


def test_diverged_runs_are_marked_and_have_no_values(small_sweep, tmp_path):
    results = experiments.run_sweep(small_sweep(learning_rate=1e6), tmp_path)
    assert list(results.table["status"]) == ["diverged"] * 8
    assert results.table.loc[:, "train_error":"rademacher_median"].isna().all(axis=None)
    assert {claim.verdict for claim in experiments.sweep_claims(results)} == {"inconclusive"}


def test_runs_at_the_epoch_limit_are_marked_and_the_others_go_on(sweep, small_sweep, tmp_path):
    limit = int(sweep.table["epochs"].median())
    table = experiments.run_sweep(small_sweep(max_epochs=limit), tmp_path).table
    late = sweep.table["epochs"] > limit
    assert 0 < late.sum() < len(late)
    assert list(table["status"]) == list(np.where(late, "epoch_limit", "ok"))
    assert_same_rows(table[~late], sweep.table)


def test_a_deeper_network_with_another_optimizer_has_no_two_layer_term(
    small_sweep, tmp_path, jax_setting
):
    jax_setting("jax_numpy_dtype_promotion", "standard")  # optax's Adam needs it
    config = small_sweep(
        depth=3,
        optimizer="adam",
        learning_rate=0.01,
        sizes=(300,),
        stopping=("validation",),
        seeds=1,
    )
    row = experiments.run_sweep(config, tmp_path).table.iloc[0]
    assert row["status"] == "ok"
    assert row["covering_fixed"] > 0
    assert np.isnan(row["rademacher_fixed"])
    assert "they are for two layers" in row["note"]


def test_a_median_margin_that_is_not_positive_gives_no_term_and_says_why(small_sweep, tmp_path):
    config = small_sweep(learning_rate=1e-9, stopping=("validation",), seeds=4)
    table = experiments.run_sweep(config, tmp_path).table
    wrong = table["median_margin"] <= 0
    assert 0 < wrong.sum() < len(wrong)
    assert (table["covering_median"].isna() == wrong).all()
    assert (table["note"].str.contains("not positive") == wrong).all()
    assert table["checkpoint_certificate"].notna().all()


@pytest.mark.whole
def test_the_papers_network_meets_the_published_points(tmp_path):
    config = experiments.SweepConfig(input_dims=(100,), sizes=(256, 512), stopping=("margin",))
    compared = experiments.compare_with_published(experiments.run_sweep(config, tmp_path))
    assert len(compared) == 8
    assert compared["agrees"].all()


def test_another_network_is_not_compared_with_the_published_points(sweep):
    moved = sweep._replace(table=sweep.table.assign(input_dim=100, m=256))
    assert experiments.compare_with_published(moved).empty
    assert not experiments.compare_with_published(moved._replace(config=experiments.SweepConfig()))[
        "agrees"
    ].any()


@pytest.mark.slow
def test_any_setting_can_be_an_axis_and_its_runs_are_those_of_that_setting(
    small_sweep, sweep, tmp_path
):
    grid = {"sizes": (100,), "seeds": 1, "stopping": ("validation",)}
    config = small_sweep(**grid, vary={"patience": [5, 1], "learning_rate": [0.2, 0.05]})
    assert config == small_sweep(**grid, vary=["Learning_rate=0.2", "5e-2", "patience=5", "1"])
    found = experiments.run_sweep(config, tmp_path)
    axes = found.table[["learning_rate", "patience"]]
    assert axes.to_numpy().tolist() == [[0.2, 5], [0.2, 1], [0.05, 5], [0.05, 1]]
    assert (found.table["epochs"] - found.table["best_epoch"]).tolist() == [5, 1, 5, 1]
    first = found.table[:1].drop(columns=[*axes.columns, "x_axis"])
    pd.testing.assert_frame_equal(first, sweep.table[:1])
    assert found.table["kernel_distance"][2] != found.table["kernel_distance"][0]

    part = found.by_setting()["patience=1"]
    assert (part.x_axis, part.config.patience, len(part.table)) == ("learning_rate", 1, 2)
    assert list(part.curves) == part.config.runs()
    name = "learning_rate=0.05_patience=1"
    stored = experiments.load_run(tmp_path / f"runs/sweep/d3_validation_m100_seed0_{name}.npz")
    assert stored.settings["learning_rate"] == 0.05
    assert pickle.loads(pickle.dumps(found)).config.runs()[-1].patience == 1

    experiments.run_sweep(small_sweep(**grid, vary={"patience": [5, 1]}), tmp_path)
    assert len(experiments.load_sweep_table(tmp_path)) == 6


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        ({"widht": [1]}, "must be one of"),
        ({"width": [0]}, "width must be"),
        (["width=4", "four"], "must be a number"),
        (["width=4", "4.0"], "repeats a value"),
        (["4"], "must start with a name"),
    ],
)
def test_a_bad_axis_is_refused(small_sweep, vary, cause):
    with pytest.raises(InputError, match=cause):
        small_sweep(vary=vary)


@pytest.mark.parametrize("input_dim", [2, 127, 130])
def test_one_program_draws_the_weights_that_each_dimensions_own_would(input_dim):
    config = experiments.SweepConfig(width=20)
    key = identity_key("sweep", 0, input_dim, 5, "weights")
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-7),
        SweepSource(config).initial_weights(input_dim, 5),
        config.model().init(key, np.zeros(input_dim, np.float32)),
    )


def test_certify_gets_the_points_of_a_default_sweep():
    seeds = {300: ("sample", 300), 8192: ("test",)}
    for points, (size, seed) in zip(sphere_points(7, 3, 300, 1), seeds.items(), strict=True):
        expected = data.sample_spheres(identity_key("sweep", 7, 3, 1, *seed), size, 3)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), points, expected)
