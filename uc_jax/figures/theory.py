"""The figures and page of `uc-jax theory`: bounds against exact values and simulations."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uc_jax.experiments import Claim, TheoryResults, theory_claims
from uc_jax.experiments.intervals import Z
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.page import write_page
from uc_jax.figures.style import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    POINTS,
    PURPLE,
    ink,
    log_x,
    log_y,
    name_ticks,
    panels,
    scaled,
    shared_legend,
)
from uc_jax.runs import describe_environment
from uc_jax.storage.destination import PathLike, output_folder
from uc_jax.storage.files import write_json
from uc_jax.theory.simulations.coverage import WRONG_BOUNDS
from uc_jax.theory.simulations.thresholds import FLIP
from uc_jax.theory.simulations.tradeoffs import DESIGN, NOISE_STD

_BARS = "Bars are 95% confidence intervals"
_TAILS = {
    "markov": ("Markov", GREY, ":"),
    "chebyshev": ("Chebyshev", GREY, "--"),
    "chebyshev_lemma": ("Chebyshev's lemma, φ = x⁴", PURPLE, "--"),
    "hoeffding": ("Hoeffding", BLUE, "-"),
    "bernoulli": ("Hoeffding, for coins", BLUE, "-"),
    "mcdiarmid": ("McDiarmid", BLUE, "-"),
    "bernstein": ("Bernstein", GREEN, "--"),
    "chernoff": ("Chernoff, best λ", ORANGE, "-"),
    "chernoff_upper": ("multiplicative Chernoff", PURPLE, "-."),
    "chernoff_lower": ("multiplicative Chernoff", PURPLE, "-."),
    "mill": ("Mill", GREEN, "--"),
}


def write_theory_report(results: TheoryResults, out: PathLike) -> list[Claim]:
    """Writes the classical bounds' figures, `claims.json` and `report.html`.

    Args:
        results: the outcome of `run_theory`.
        out: the folder to write to.

    Returns:
        The claims, with their verdicts.
    """
    folder = output_folder(out, "theory report", "theory figures")
    claims = theory_claims(results)
    write_json(folder / "claims.json", [claim._asdict() for claim in claims])
    write_page(
        folder,
        "theory",
        draw_theory(results, folder),
        claims=claims,
        config=dataclasses.asdict(results.config),
        coverage=results.coverage.to_dict("records"),
        wrong=list(WRONG_BOUNDS),
        flip=FLIP,
        design_points=len(DESIGN),
        noise_std=NOISE_STD,
        environment=describe_environment(),
    )
    return claims


def draw_theory(results: TheoryResults, out: PathLike) -> dict[str, Path]:
    """Draws `tails`, `chain`, `tradeoffs` and `coverage`, as PNG and PDF.

    Args:
        results: the outcome of `run_theory`.
        out: the folder to write to.

    Returns:
        The path of each PNG, by its name.
    """
    return save_figures(theory_figures(results), output_folder(out, "theory figures"))


def theory_figures(results: TheoryResults) -> Figures:
    return drawn(results, tails, chain, tradeoffs, coverage)


def tails(results: TheoryResults) -> Figure:
    """Each tail bound against the exact tail probability, a panel for each distribution."""
    title = f"Tail bounds against the exact tail, n = {results.config.n}"
    figure, grid = panels(title, 3, 2, height=1.9, least=2.4)
    for axes, (law, rows) in zip(grid.flat, results.tails.groupby("law", sort=False), strict=True):
        for bound, curve in rows.groupby("bound", sort=False):
            label, colour, dashes = _TAILS[bound]
            axes.plot(curve["epsilon"], curve["tail"], dashes, color=colour, label=label)
        axes.plot(curve["epsilon"], curve["exact"], ".", color=ink(), label="exact")
        axes.set(title=law, xlabel="ε", ylabel="P(deviation ≥ ε)")
        log_y(axes)
        axes.legend(loc="lower left")
    return figure


def chain(results: TheoryResults) -> Figure:
    """The true gap and the Rademacher, growth-function and VC bounds, against the sample size."""
    rows, delta = results.chain, results.config.delta
    title = f"Thresholds on noisy labels, δ = {delta:g}\n{_BARS}"
    figure, grid = panels(title, 1, 2, height=2.3, least=2)
    bounds, complexity = grid.flat
    for name, label, colour, dashes in [
        ("vc", "VC bound", PURPLE, "s-"),
        ("growth", "growth bound", ORANGE, "^-"),
        ("empirical_rademacher", "Rademacher bound from the sample", BLUE, "o--"),
        ("rademacher", "Rademacher bound", BLUE, "o-"),
    ]:
        bounds.plot(rows["n"], rows[name], dashes, color=colour, label=label)
    _points(bounds, rows["n"], rows, "gap_quantile", ink(), "largest gap, 1 − δ quantile")
    bounds.plot(rows["n"], rows["gap_mean"], "o:", color=GREY, label="largest gap, mean")
    bounds.set(title="The chain of bounds", ylabel="true error − empirical error")

    complexity.plot(rows["n"], rows["complexity"], color=GREEN, label="complexity, exact")
    estimates = rows["n"], rows["complexity_estimate"], Z * rows["complexity_stderr"]
    large = {"markersize": scaled(1.4)["markersize"]}
    complexity.errorbar(
        *estimates, fmt="x", **large, color=ink(), label="complexity, by Monte Carlo"
    )
    complexity.set(title="Rademacher complexity of the losses")
    for axes in grid.flat:
        axes.set(xlabel="sample size n")
        log_x(axes)
        log_y(axes)
    shared_legend(figure)
    return figure


def tradeoffs(results: TheoryResults) -> Figure:
    """The bias-variance and approximation-estimation trade-offs, against the model's size."""
    title = f"What a larger model gains and loses\n{_BARS} of the mean"
    figure, grid = panels(title, 1, 2, height=2.3, least=2.4)
    squared, excess = grid.flat
    rows = results.bias_variance
    for name, label, colour in [
        ("error", "squared error", ink()),
        ("bias_squared", "bias²", BLUE),
        ("variance", "variance", ORANGE),
        ("noise", "noise", GREY),
    ]:
        squared.plot(rows["degree"], rows[f"{name}_exact"], color=colour)
        _points(squared, rows["degree"], rows, name, colour, label)
    squared.set(title="Polynomial regression; lines are exact", xlabel="degree")

    rows = results.estimation
    total = rows["approximation"] + rows["estimation"]
    excess.plot(rows["bins"], total, "o-", color=ink(), label="error above the Bayes error")
    excess.plot(rows["bins"], rows["approximation"], "o-", color=BLUE, label="approximation")
    excess.plot(rows["bins"], rows["estimation"], color=ORANGE)
    _points(excess, rows["bins"], rows, "estimation", ORANGE, "estimation")
    excess.set(title=f"ERM over histograms, n = {results.config.n}", xlabel="bins")
    log_x(excess)
    for axes in grid.flat:
        axes.margins(y=0.1)
        axes.legend()
    return figure


def coverage(results: TheoryResults) -> Figure:
    """Each bound's simulated failure rate, against the δ that it promises."""
    config, rows = results.config, results.coverage.sort_values("rate", kind="stable")
    title = f"How often each bound fails, in {config.trials:,} samples with n = {config.n}"
    figure, grid = panels(title, 1, 1, height=3.6)
    axes, place, area = grid[0, 0], np.arange(len(rows)), scaled(1.2)["markersize"] ** 2
    colours = np.where(rows["bound"].isin([*WRONG_BOUNDS]), ORANGE, BLUE)
    seen = (rows["failures"] > 0).to_numpy()
    axes.hlines(place[seen], rows["rate_low"][seen], rows["rate_high"][seen], colours[seen])
    axes.scatter(rows["rate"][seen], place[seen], area, colours[seen], label="failure rate")
    label = "no failure: the interval's upper end"
    axes.scatter(rows["rate_high"][~seen], place[~seen], 1.4 * area, GREY, marker="<", label=label)
    axes.axvline(config.delta, color=ink(), linestyle="--", label=f"δ = {config.delta:g}")
    names = [name + (" (wrong)" if name in WRONG_BOUNDS else "") for name in rows["bound"]]
    name_ticks(axes.yaxis, names)
    axes.set_ylim(-0.7, len(names) - 0.3)
    axes.set(xlabel="share of samples on which it is false, with a 95% confidence interval")
    log_x(axes)
    shared_legend(figure)
    return figure


def _points(
    axes: Axes, x: pd.Series, rows: pd.DataFrame, name: str, colour: str, label: str
) -> None:
    axes.vlines(x, rows[f"{name}_low"], rows[f"{name}_high"], colour)
    axes.plot(x, rows[name], color=colour, label=label, **POINTS)
