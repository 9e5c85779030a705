import io

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text

from uc_jax import experiments, figures
from uc_jax.figures.surrogate import figure1, surrogate_errors, uniform_gap


def line(axes, label):
    (found,) = [line for line in axes.lines if line.get_label() == label]
    return found


def test_figure_1_draws_the_law_and_names_the_fitted_exponent(surrogate_results):
    by_m, by_dim = figure1(surrogate_results).axes[:2]
    m, rms = line(by_m, "exact law").get_data()
    np.testing.assert_allclose(rms, 32 * np.sqrt((np.array(m) - 1) / 1000))
    assert "fitted exponent\n+0.5" in by_m.texts[0].get_text()
    assert float(by_dim.texts[0].get_text().split()[2]) == pytest.approx(-0.5, abs=0.03)


def test_the_surrogates_errors_have_confidence_bands_of_their_means(surrogate_results):
    by_dim, rows = surrogate_errors(surrogate_results).axes[1], surrogate_results.series("vary_dim")
    np.testing.assert_allclose(line(by_dim, "negated sample").get_ydata(), rows["negated_error"])
    top = by_dim.collections[1].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx((rows["test_error"] + 1.9623 * rows["test_error_stderr"]).max())


def test_the_gap_figure_sets_the_reflected_sample_against_the_negated(surrogate_results):
    axes = uniform_gap(surrogate_results).axes[1]
    last = {bars.get_label(): bars.lines[0].get_ydata()[-1] for bars in axes.containers}
    assert last["error on the negated sample"] == 0
    assert last["error on the reflected sample"] == pytest.approx(0.12, abs=0.005)


def test_figure_4_draws_the_mean_over_seeds_of_each_rule(sweep):
    errors = figures.figures_of(sweep)["figure4"].axes[0]
    for rule, rows in sweep.table.groupby("stopping"):
        expected = rows["test_error"].to_numpy().reshape(2, 2).mean(axis=1)
        np.testing.assert_allclose(line(errors, f"{rule} stopping").get_ydata(), expected)


def test_figure_4_credits_the_published_points(sweep):
    config = experiments.SweepConfig(input_dims=(100,), sizes=(256, 512), seeds=2)
    table = sweep.table.assign(input_dim=100, m=sweep.table["m"].map({100: 256, 300: 512}))
    errors = figures.figures_of(sweep._replace(config=config, table=table))["figure4"].axes[0]
    points = line(errors, "Nagarajan and Kolter (2019): one run, margin stopping")
    assert list(points.get_ydata()) == [0.440, 0.371]


@pytest.mark.parametrize(
    "changes", [{"learning_rate": 1e6}, {"seeds": 1, "sizes": (100,), "stopping": ("margin",)}]
)
def test_a_sweep_with_little_to_show_is_still_drawn(small_sweep, tmp_path, changes):
    pictures = figures.draw_sweep(experiments.run_sweep(small_sweep(**changes), tmp_path), tmp_path)
    assert [path.read_bytes()[1:4] for path in pictures.values()] == [b"PNG"] * 3


def test_figures_are_returned_at_a_papers_size_and_embed_truetype(sweep, surrogate_results):
    before = matplotlib.rcParams["font.size"]
    drawn = figures.figures_of(sweep) | figures.figures_of(surrogate_results)
    assert len(drawn) == 8
    for figure in drawn["figure4"], drawn["figure1"]:
        figure.savefig(file := io.BytesIO(), format="pdf")
        assert b"/FontFile2" in file.getvalue()
        assert b"/Type3" not in file.getvalue()
    for figure in drawn.values():
        assert figure.get_figwidth() <= 5.5
        assert min(text.get_size() for text in figure.findobj(Text) if text.get_text()) >= 6
    assert matplotlib.rcParams["font.size"] == before
