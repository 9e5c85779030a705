"""Every kind of figure is legible in a column of a two-column paper."""

from pathlib import Path

import matplotlib.style
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from uc_jax import bounds, experiments, figures, networks, study

COLUMN = {"figure.figsize": (3.25, 2.5), "font.size": 8}


@pytest.fixture
def paper_sweep(sweep):
    """The small sweep's table, at the paper's four input dimensions and its largest sizes."""
    table = sweep.table.assign(m=sweep.table["m"].map({100: 8192, 300: 16_384}))
    return pd.concat([table.assign(input_dim=dim) for dim in (2, 10, 32, 100)])


@pytest.fixture
def scores():
    generator, names = np.random.default_rng(0), [f"log_product_of_norms_{i}" for i in range(14)]
    grid = pd.MultiIndex.from_product([[1, 2, 4]] * 3, names=["width", "learning_rate", "depth"])
    table = pd.DataFrame(generator.random((27, 15)), grid, ["gap", *names]).reset_index()
    return study.evaluate(table, list(grid.names), "gap")


@pytest.fixture
def theory(tmp_path):
    return experiments.run_theory(
        experiments.TheoryConfig(trials=100, sizes=(10, 20), n=10), tmp_path
    )


@pytest.fixture
def certificate():
    return experiments.load_certificate(Path(__file__).parents[1] / "release/9b2fc1f/learnt")


@pytest.fixture
def report(sweep, results_folder):
    run = experiments.load_run(results_folder / "runs/sweep/d3_margin_m100_seed0.npz")
    x = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    labels, model = (x[:, 0] > 0).astype(np.int32), networks.MLP(width=32)
    return bounds.report(model, run.params, x, labels, init_params=run.init_params, flatness=False)


@pytest.fixture
def curve(sweep):
    table = sweep.table.query("stopping == 'margin'").assign(certificate=0.5)
    return experiments.CertificateCurve(experiments.CertifyConfig(input_dim=3), table, sweep)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["sweep", "paper_sweep", "scores", "theory", "certificate", "report", "curve"]
)
def test_no_text_is_clipped_or_tiny_and_no_line_is_lost_in_the_dark(kind, request, flaws):
    results = request.getfixturevalue(kind)
    with matplotlib.style.context(["dark_background", COLUMN]):
        drawn = figures.figures_of(results)
    for name, figure in drawn.items():
        assert figure.get_figwidth() == 3.25
        assert not flaws(figure), name
        assert all(max(to_rgb(x.get_color())) > 0.4 for axes in figure.axes for x in axes.lines)


def test_the_check_finds_each_flaw(flaws):
    figure = Figure((1, 1))
    for x, size in (0.1, 5), (0.1, 8), (0.9, 8):
        figure.text(x, 0.5, "text", size=size)
    assert {flaw[0] for flaw in flaws(figure)} == {"tiny", "overlap", "clipped"}
