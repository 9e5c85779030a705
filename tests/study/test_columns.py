"""Which columns and how many networks a score may come from."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from uc_jax import InputError, study
from uc_jax.study.columns import hyperparameters_among
from uc_jax.study.restating import is_date

AXES = ["width", "rate"]


def made(seeds=4, values=3, seed=0, fitted=1.0):
    """A table, and its test errors. The share `fitted` of the networks has no training error."""
    generator = np.random.default_rng(seed)
    rows = itertools.product(range(values), range(2), range(seeds))
    table = pd.DataFrame(rows, columns=[*AXES, "seed"])
    noise = generator.normal(size=(3, len(table)))
    test = np.round(0.2 + 0.03 * table["width"] - 0.02 * table["rate"] + 0.015 * noise[0], 4)
    train = np.round(abs(0.02 * noise[1]), 3) * (table.index >= fitted * len(table))
    table["gap"] = test - train
    return table.assign(good=table["gap"] + 0.003 * noise[2]), test


FORMS = {
    "accuracy": lambda x: 1 - x,
    "per cent": lambda x: np.round(100 - 100 * x, 1),
    "coarse": lambda x: np.round(1 - x, 2),
    "count": lambda x: np.round(x * 10_000),
    "logarithm": np.log,
    "logit": special.logit,
    "rank": stats.rankdata,
    "float32": lambda x: np.float32(3 * x + 1),
}


def ranked(table):
    found = study.score(table, AXES, "gap", resamples=0)
    return list(found.index), " ".join(found.attrs["notes"])


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("fitted", [0, 1])
def test_a_column_that_restates_an_outcome_is_not_ranked(form, fitted):
    table, test = made(fitted=fitted)
    table = table if fitted else table.assign(test_error=test)
    names, notes = ranked(table.assign(top1=form(test)))
    assert names == ["good"]
    assert "restate the gap or an error: top1." in notes


@pytest.mark.parametrize("form", ["accuracy", "per cent", "logarithm"])
def test_eight_networks_can_show_it(form):
    table, test = made(seeds=2, values=2)
    assert ranked(table.assign(top1=FORMS[form](test)))[0] == ["good"]


def test_a_test_error_is_found_where_the_training_errors_vary():
    table, test = made(fitted=0)
    train = test - table["gap"]
    assert ranked(table.assign(top1=100 - 100 * test, fit=1 - train))[0] == ["good"]
    assert ranked(table.assign(top1=1 - test, train_error=train))[0] == ["good", "train_error"]
    table, test = made(fitted=0.6)
    assert ranked(table.assign(top1=1 - test))[0] == ["good"]


@pytest.mark.parametrize(("seeds", "values"), [(1, 2), (1, 4), (2, 2), (2, 3), (4, 3), (8, 4)])
def test_good_measures_are_kept(seeds, values):
    for seed in range(10):
        table, _ = made(seeds, values, seed)
        # The steps of `width` dwarf the noise, so that it orders the gaps too.
        steep = table.assign(gap=table["gap"] / 50 + 0.1 * table["width"], size=table["width"] + 1)
        assert ranked(table.assign(rough=table["good"].round(3)))[0] == ["good", "rough"]
        assert ranked(steep.drop(columns="good"))[0] == ["size"]


def test_a_column_that_is_named_is_ranked():
    table, test = made()
    found = study.score(table.assign(oracle=test), AXES, "gap", ["oracle"])
    assert found["granulated_tau"]["oracle"] == 1


DAYS = pd.Series(pd.date_range("2024-01-20 10:31:07", periods=24, freq="25h"))
FORMATS = "%F", "%FT%T", "%d.%m.%Y", "%m/%d/%y", "%b %d, %Y", "%Y%m%d-%H%M%S"


@pytest.mark.parametrize(
    "dates",
    [
        DAYS,
        DAYS.dt.date,
        DAYS.dt.strftime("%Y%m%d").astype(int),
        (DAYS - pd.Timestamp(0)).dt.total_seconds(),
        *map(DAYS.dt.strftime, FORMATS),
    ],
)
def test_a_date_is_no_measure_and_no_hyperparameter(dates):
    table, _ = made()
    expected = study.score(table, AXES, "gap", resamples=0)
    for axes in AXES, [*AXES, "when"]:
        found = study.score(table.assign(when=dates), axes, "gap", resamples=0)
        pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(
    "values", [["1024-64-10", "512-32-10"], [1.3e9, 1.35e9], [2e7, 2.05e7], ["marginal", "decay"]]
)
def test_hyperparameters_are_not_taken_for_dates(values):
    assert not is_date(pd.Series(values))


def test_a_spreadsheets_dates_are_known_by_their_name():
    table = made()[0].assign(run_date=45_311.0 + np.arange(24), update_norm=np.arange(24) % 5)
    assert ranked(table)[0] == ["good", "update_norm"]


def test_a_job_number_is_no_axis_of_a_grid_but_a_drawn_rate_is_one():
    table = made()[0].assign(job=np.arange(24) * 7 + 48211)
    assert hyperparameters_among(table, [*AXES, "job"]) == AXES
    search = pd.DataFrame(
        {"width": [1, 2] * 6, "rate": np.geomspace(1e-4, 1, 12), "seed": range(12)}
    )
    assert hyperparameters_among(search, AXES) == AXES


@pytest.mark.parametrize("wrap", [lambda x: x, pd.Categorical, lambda x: [(z, 1) for z in x]])
def test_composed_and_decomposed_text_is_one_value(wrap):
    table, _ = made()
    texts = np.where(table["rate"], "sgd", np.where(table["seed"] % 2, "\u00e9", "e\u0301"))
    found = study.score(table.assign(rate=wrap(texts.tolist())), AXES, "gap", resamples=0)
    pd.testing.assert_frame_equal(found, study.score(table, AXES, "gap", resamples=0))


@pytest.mark.parametrize(("kept", "rows"), [(3, 10), (4, 10), (3, 3), (9, 24)])
def test_a_few_networks_give_no_score(kept, rows):
    table = made(seeds=2, values=6)[0][:rows]
    found = study.score(table.assign(gap=table["gap"][:kept]), AXES, "gap")
    assert found.drop(columns=["networks", "environments"]).isna().all(axis=None)
    assert f"no scores from {kept} of {rows} networks" in " ".join(found.attrs["notes"])


def test_a_few_seeds_that_agree_give_no_interval_of_zero_width():
    table = pd.DataFrame({"width": [1, 1, 2, 2], "gap": [0.1, 0.11, 0.3, 0.32], "c": [9, 8, 2, 1]})
    found = study.score(table, ["width"], "gap")
    assert study.to_latex(found).splitlines()[4].startswith("c & $-$1.00 & $-$1.00 & 1.000 &")


def test_only_scores_are_written_as_latex():
    table, _ = made()
    scores = study.evaluate(table, AXES, "gap")
    for other in table, scores, scores.by_hyperparameter, scores.table["cmi"]:
        with pytest.raises(InputError, match="holds no scores"):
            study.to_latex(other)
    assert study.to_latex(scores.table.reset_index()) == study.to_latex(scores.table)
    assert r"good & 24 \\" in study.to_latex(scores.table[["networks"]])
