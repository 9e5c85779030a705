"""The classical bounds' figures and report."""

import dataclasses
from pathlib import Path

from uc_jax import experiments
from uc_jax.experiments import Claim, TheoryResults
from uc_jax.figures.classical import chain, coverage, tails, tradeoffs
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.page import write_page
from uc_jax.runs import describe_environment
from uc_jax.storage.destination import PathLike, output_folder
from uc_jax.storage.files import write_json
from uc_jax.theory.simulations.coverage import WRONG_BOUNDS
from uc_jax.theory.simulations.thresholds import FLIP
from uc_jax.theory.simulations.tradeoffs import DESIGN, NOISE_STD


def write_theory_report(results: TheoryResults, out: PathLike) -> list[Claim]:
    """Writes the classical bounds' figures, `claims.json` and `report.html`.

    Args:
        results: the outcome of `run_theory`.
        out: the folder to write to.

    Returns:
        The claims, with their verdicts.
    """
    folder = output_folder(out, "theory report", "theory figures")
    claims = experiments.theory_claims(results)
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
