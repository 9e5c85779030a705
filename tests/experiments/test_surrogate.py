import dataclasses

import jax.numpy as jnp
import matplotlib
import numpy as np
import pandas as pd
import pytest

from uc_jax import InputError, cli, experiments, figures, surrogate


def test_the_default_grids_are_the_papers():
    config = experiments.SurrogateConfig()
    series = config.series()
    assert (config.trials, config.repeats, config.signal_dim) == (200, 5, 10)
    assert [(s.m, s.noise_dim) for s in series["vary_m"]] == [
        (m, 1000) for m in (10, 100, 200, 300, 400, 500)
    ]
    assert [(s.m, s.noise_dim) for s in series["vary_dim"]] == [
        (100, dim) for dim in (10, 100, 1000, 2000, 3000, 4000, 5000)
    ]


@pytest.mark.parametrize(
    "name", ["cross_term_rms", "test_term_rms", "negated_margin", "negated_margin_std"]
)
def test_standard_errors_describe_the_distance_from_the_exact_laws(surrogate_results, name):
    rows = surrogate_results.table.drop_duplicates(["m", "noise_dim", "k1"])
    scores = (rows[name] - rows[f"{name}_exact"]) / rows[f"{name}_stderr"]
    assert np.abs(scores).max() < 4
    assert 0.4 < scores.std() < 1.8


def test_repeats_are_independent(surrogate_results, results_folder):
    with np.load(next((results_folder / "runs" / "surrogate").iterdir())) as run:
        assert run["cross_term"].shape == (2, 500)
        assert abs(np.corrcoef(run["cross_term"])[0, 1]) < 0.2


def test_a_setting_does_not_depend_on_the_grid_or_the_global_generator(
    surrogate_results, tmp_path, jax_setting
):
    jax_setting("jax_default_prng_impl", "rbg")
    config = dataclasses.replace(surrogate_results.config, sample_sizes=(100,), noise_dims=(5000,))
    found, expected = (
        results.table.set_index(["series", "m", "noise_dim", "k1"])
        for results in (experiments.run_surrogate(config, tmp_path), surrogate_results)
    )
    pd.testing.assert_frame_equal(found, expected.loc[found.index], check_exact=True)


@pytest.mark.parametrize("sampler", ["auto", "direct"])
def test_each_row_names_its_sampler(tmp_path, sampler):
    sizes = {"fixed_m": 2, "sample_sizes": (2,), "fixed_noise_dim": 5, "noise_dims": (5,)}
    config = experiments.SurrogateConfig(
        trials=2, repeats=1, sampler=sampler, margin_dims=(500_001,), noise_ratios=(1,), **sizes
    )
    experiments.run_surrogate(config, tmp_path)
    table = pd.read_csv(tmp_path / "surrogate.csv")
    large = "exact" if sampler == "auto" else "direct"
    assert list(table["sampler"]) == list(np.where(table["noise_dim"] > 5, large, "direct"))


def test_another_number_of_trials_does_not_mix(surrogate_results, results_folder):
    with pytest.raises(InputError, match="trials=500, not 7"):
        experiments.run_surrogate(
            dataclasses.replace(surrogate_results.config, trials=7), results_folder
        )


TINY = {"fixed_m": 6, "sample_sizes": (6,), "fixed_noise_dim": 5, "noise_dims": (5,)}
OWN_PARTS = """
import jax

def learner(x, y):
    return {sign} * (y @ x)

def skewed(key, shape):
    return jax.random.exponential(key, shape) - 1
"""


def test_built_in_functions_count_by_name_and_only_the_papers_model_has_its_curves():
    papers = experiments.SurrogateConfig(learner=surrogate.one_step, noise="Gaussian")
    assert papers == experiments.SurrogateConfig()
    for change in {"learner": "logistic"}, {"noise": "student"}, {"decay": 1}, {"label_noise": 0.1}:
        assert list(experiments.SurrogateConfig(**change).series()) == ["vary_m", "vary_dim"]


@pytest.mark.whole
def test_a_users_parts_get_no_law_of_the_paper_and_no_old_rows(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = (
        "surrogate --learner=Own.py:learner --noise=Own.py:skewed --k1=30 --trials=20 --repeats=1 "
        "--fixed_m=6 --sample_sizes=6 --fixed_noise_dim=5 --noise_dims=5"
    )

    def run(sign, note=""):
        (tmp_path / "Own.py").write_text(OWN_PARTS.format(sign=sign) + note)
        assert cli.main(command.split()) == 0
        return capsys.readouterr()

    printed = run(1).out
    assert "verdict" not in printed
    assert "There is no negated sample" in printed
    assert [path.name for path in tmp_path.glob("results/*.png")] == ["surrogate_errors.png"]
    assert "0 to run" in run(1, "# A comment changes no program.").err
    assert "Writing to results-2" in run(-1).out
    right, wrong = (pd.read_csv(f"{out}/surrogate.csv") for out in ("results", "results-2"))
    assert list(right.filter(regex="error$|exact|gap|ratio")) == ["train_error", "test_error"]
    assert (right["test_error"][0], wrong["test_error"][0]) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.slow
def test_an_edit_that_shows_at_one_shape_alone_is_run_again(tmp_path):
    config = experiments.SurrogateConfig(trials=20, repeats=1, k1=30, **TINY)

    def run(sign):
        def learner(x, y):
            return (sign if len(y) == 6 else 1) * (y @ x)

        return experiments.run_surrogate(config, tmp_path, learner=learner)

    right, wrong = run(1), run(-1)
    assert (right.table["train_error"][0], wrong.table["train_error"][0]) == (0, 1)
    assert experiments.surrogate_claims(wrong) == []
    with matplotlib.rc_context({"figure.figsize": (3.25, 2.5)}):
        assert list(figures.figures_of(wrong)) == ["surrogate_errors"]


def test_a_broken_learner_is_refused_before_it_claims_the_folder(tmp_path):
    config = experiments.SurrogateConfig(**TINY)
    with pytest.raises(InputError, match=r"weights of shape \(15,\)"):
        experiments.run_surrogate(config, tmp_path, learner=lambda x, y: jnp.ones(3))
    assert not list(tmp_path.iterdir())
