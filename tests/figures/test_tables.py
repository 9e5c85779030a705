"""From a sweep's table to its curves, slopes and LaTeX, against SciPy."""

import io
import itertools

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.text import Text
from scipy import stats

from uc_jax import InputError, experiments, figures
from uc_jax.experiments.intervals import plus_minus

ODD = "a_b$%"
COLUMN = {"figure.figsize": (3.25, 2.5), "font.size": 8}


def table_of(seeds=3, **axes):
    """Runs on a grid, with a test error, a power law in the first axis, and a signed measure."""
    axes = axes or {"m": [100, 400, 1600]}
    grid = {"input_dim": [5], "stopping": ["margin"], "m": [100], "seed": range(seeds)} | axes
    table = pd.DataFrame(itertools.product(*grid.values()), columns=list(grid))
    along = table[next(iter(axes))]
    along = along if along.dtype.kind in "if" else 1.0 + along.factorize()[0]
    noise = np.random.default_rng(0).normal(0, 0.1, (4, len(table)))
    table["status"] = "ok"
    table["train_error"], table["test_error"] = 0.1 + noise[0] / 10, 0.3 + noise[1] / 10
    table["power"], table[ODD] = (1e-3 + along) ** -0.5 * np.exp(noise[2]), noise[3] - 1
    return table


def texts(figure):
    return " ".join(" ".join(text.get_text() for text in figure.findobj(Text)).split())


def test_a_band_is_students_interval_over_the_runs_that_stopped():
    table = table_of(seeds=4)
    table.loc[0, ["status", "power"]] = "epoch_limit", 1e9
    figure = figures.figures_of(table, y="power")["power"]
    (axes,) = figure.axes
    corners = axes.collections[0].get_paths()[0].vertices
    for place, (m, runs) in enumerate(table[1:].groupby("m")):
        expected = stats.ttest_1samp(runs["power"], 0).confidence_interval()
        np.testing.assert_allclose(np.unique(corners[corners[:, 0] == m, 1]), expected)
        assert axes.lines[0].get_ydata()[place] == pytest.approx(runs["power"].mean())
    assert "95% confidence interval of the mean" in texts(figure)
    assert "1 of 12 runs" in texts(figure)


@pytest.mark.parametrize(
    ("axis", "values", "name", "fit"),
    [
        ("m", [100, 400, 1600], "power", "ln y against ln m"),
        ("width", [2, 8, 64], ODD, "y against ln width"),
        ("label_noise", [0, 0.1, 0.4], "power", "ln y against label_noise"),
    ],
)
def test_a_slope_is_the_mean_of_the_seeds_slopes(axis, values, name, fit):
    table = table_of(**{axis: values})
    x = np.log(table[axis]) if values[0] else table[axis]
    y = np.log(table[name]) if name == "power" else table[name]
    slopes = [stats.linregress(x[table.seed == s], y[table.seed == s]).slope for s in range(3)]
    found = experiments.sweep_slopes(table).set_index("measure").loc[name]
    expected = np.mean(slopes), *stats.ttest_1samp(slopes, 0).confidence_interval()
    assert list(found[["slope", "low", "high"]]) == pytest.approx(expected)
    assert (found["seeds"], found["fit"]) == (3, fit)


def test_what_the_runs_cannot_determine_is_left_empty():
    one_seed = experiments.sweep_slopes(table_of(seeds=1).assign(zero=0.0, none=np.inf))
    slopes = one_seed.set_index("measure")["slope"]
    assert one_seed["low"].isna().all()
    assert slopes["zero"] == 0
    assert np.isnan(slopes["none"])
    assert experiments.sweep_slopes(table_of(optimizer=["sgd", "adam"]))["slope"].isna().all()


def test_settings_and_joined_sweeps_never_share_a_mean():
    one = table_of(width=[2, 4, 8], label_noise=[0.0, 0.1])
    joined = pd.concat([one.assign(method="a"), one.assign(method="b", power=7.0)])
    means = experiments.sweep_means(
        joined.assign(weights=10 * joined.width), x="weights", y="power"
    )
    expected = joined.groupby(["label_noise", "method", "width"])["power"].agg(["mean", "sem"])
    found = means.sort_values(["label_noise", "method", "weights"])[["mean", "stderr"]]
    np.testing.assert_allclose(found, expected)
    with pytest.raises(InputError, match="same settings and seed"):
        experiments.sweep_means(pd.concat([one, one]))


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (lambda t: t, {"x": "widht"}, "x must name a column"),
        (lambda t: t, {"y": "tset_error"}, "such as test_error"),
        (lambda t: t, {"y": "status"}, "holds text"),
        (lambda t: t, {"y": []}, "y is empty"),
        (lambda t: t[t.m < 0], {}, "no rows"),
        (lambda t: t.drop(columns="seed"), {}, "'seed'"),
        (lambda t: 3, {"x": "m"}, "leave them out"),
    ],
)
def test_an_unusable_table_or_column_is_refused(change, options, cause):
    with pytest.raises(InputError, match=cause):
        figures.figures_of(change(table_of()), **options)


def test_the_latex_table_has_means_and_standard_errors():
    table = table_of().assign(**{ODD: [1, 2, 3, -1e-6, -3e-6, np.nan, *[np.nan] * 3]})
    assert experiments.sweep_latex(table, y=ODD).splitlines()[2:7] == [
        r"m & seeds & a\_b\$\% \\",
        r"\midrule",
        r"100 & 3 & 2.00 ${\pm}$ 0.58 \\",
        r"400 & 3 & ($-$2.0 ${\pm}$ 1.0)${\times}$10$^{-6}$ (2) \\",
        r"1600 & 3 & n/a \\",
    ]


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [(0, 0, "0 ± 0"), (1234.6, 99.7, "1235 ± 100"), (0.5, 1e-17, "0.500000 ± 0.000000")],
)
def test_a_mean_has_sensible_digits(value, error, text):
    assert plus_minus(value, error) == text


def test_a_stored_table_gives_the_curves_of_its_results(sweep, results_folder):
    expected = figures.figures_of(sweep, y="test_error")["test_error"].axes[0]
    for table in (
        experiments.load_sweep_table(results_folder),
        pd.read_csv(results_folder / "sweep.csv"),
    ):
        drawn = figures.figures_of(table[table.stopping == "margin"], y="test_error")
        (line,) = drawn["test_error"].axes[0].lines
        np.testing.assert_allclose(line.get_xydata(), expected.lines[1].get_xydata())


@pytest.mark.parametrize(
    "axes", [{"weight_decay": [0, 1e-4, 1e-2, 1], "stopping": ["loss", "own"]}, {"optimizer": "ab"}]
)
def test_any_setting_is_an_x_axis_and_each_measure_has_a_curve(axes, flaws):
    table = table_of(**axes).assign(none=np.nan, a_very_long_name_for_a_measure_of_mine=0.0)
    with matplotlib.rc_context(COLUMN):
        drawn = figures.figures_of(table)
    assert list(drawn) == ["errors", "figure4", "measures_1"]
    assert drawn["errors"].axes[0].get_xlabel() == next(iter(axes))
    assert "training error" in texts(drawn["errors"])
    assert [x.get_ylabel() for x in drawn["figure4"].axes[1:]] == ["power", r"a_b\$%", "none"]
    for figure in drawn.values():
        assert figure.get_figwidth() == 3.25
        assert not flaws(figure)


def test_a_figure_follows_the_callers_settings_and_leaves_them():
    style = COLUMN | {"font.size": 10, "font.family": "serif", "lines.linewidth": 3}
    style |= {"axes.prop_cycle": "cycler(color=['#123456'])", "savefig.dpi": 40}
    with matplotlib.rc_context(style):
        before = dict(dict.items(matplotlib.rcParams))
        figure = figures.figures_of(table_of(), y="test_error")["test_error"]
        figure.savefig(file := io.BytesIO(), format="raw")
        assert dict(dict.items(matplotlib.rcParams)) == before
    (axes,) = figure.axes
    figure.draw_without_rendering()
    assert to_hex(axes.collections[0].get_facecolor()[0]) == "#123456"
    assert len(file.getvalue()) == 130 * 100 * 4
    assert (to_hex(axes.lines[0].get_color()), axes.lines[0].get_linewidth()) == ("#123456", 3)
    assert (axes.xaxis.label.get_size(), axes.xaxis.label.get_family()) == (10, ["serif"])


def test_labels_are_escaped_for_latex():
    with matplotlib.rc_context({"text.usetex": True}):
        found = texts(figures.figures_of(table_of(), y=ODD)[ODD])
    assert r"a\_b\$\%" in found
    assert r"95\% confidence" in found
    assert found.isascii() or found.replace("−", "").isascii()


@pytest.mark.slow
def test_the_page_gives_slopes_and_no_verdict_on_a_users_parts(sweep, tmp_path):
    own = {ODD: sweep.table["m"] ** 2.0, "measures": f'["{ODD}"]', "own_parts": '["model"]'}
    table = sweep.table.drop(columns=sweep.table.filter(like="certificate")).assign(**own)
    page = figures.write_sweep_report(sweep._replace(table=table), tmp_path).read_text()
    assert f"<td>{ODD}</td><td>margin</td><td>+2.00 ± 0.00</td>" in page
    assert "no verdict" in page
    slopes = pd.read_csv(tmp_path / "slopes.csv")
    assert slopes.loc[slopes["measure"] == ODD, "slope"].tolist() == pytest.approx([2, 2])
    assert r"a\_b\$\%" in (tmp_path / "sweep.tex").read_text()
