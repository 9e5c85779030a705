"""Makes each experiment's figures, and writes them into a folder."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from uc_jax._checks import InputError
from uc_jax._files import atomic_write
from uc_jax.bounds import Report
from uc_jax.experiments import (
    CertificateCurve,
    StoredCertificate,
    StudyResults,
    SurrogateResults,
    SweepResults,
    TheoryResults,
)
from uc_jax.figures.classical import chain, coverage, tails, tradeoffs
from uc_jax.figures.curves import training_curves
from uc_jax.figures.depth import depth, layer_norms
from uc_jax.figures.gap import uniform_gap
from uc_jax.figures.margins import certificates, margins
from uc_jax.figures.pac_bayes import certificate_curve, training
from uc_jax.figures.study import study_figures
from uc_jax.figures.style import paper_style
from uc_jax.figures.surrogate import figure1, figure2, figure3
from uc_jax.figures.sweep import figure4
from uc_jax.figures.sweep_certificates import sweep_certificates
from uc_jax.runs.folder import PathLike, writable_folder
from uc_jax.study import Scores

_DOTS_PER_INCH = 200


def figures_of(results: Any) -> dict[str, Figure]:
    """Makes the figures that a command would write, for you to restyle and save.

    Each has the width of a paper's column, with its text at the printed size. Its `savefig` embeds
    TrueType fonts. `figure.suptitle("")` removes the title, for a caption to take its place.

    Args:
        results: the outcome of `run_surrogate`, `run_sweep`, `run_theory`, `run_study`,
            `run_certify`, `run_certificate_curve`, `study.evaluate` or `bounds.report`.

    Returns:
        Matplotlib figures, by their files' names.
    """
    with paper_style():
        return dict(_figures(results))


def draw_surrogate(results: SurrogateResults, out: PathLike) -> dict[str, Path]:
    """Draws `figure1` to `figure3` and `uniform_gap`, as PNG and PDF.

    Args:
        results: the outcome of `run_surrogate`.
        out: the folder to write to.

    Returns:
        The path of each PNG, by its name.
    """
    return save_figures(results, out)


def draw_sweep(results: SweepResults, out: PathLike) -> dict[str, Path]:
    """Draws `figure4`, `training_curves` and `sweep_certificates`, as PNG and PDF.

    Args:
        results: the outcome of `run_sweep`.
        out: the folder to write to. Each varied setting gets a folder in it, such as `width=100`.

    Returns:
        The path of each PNG, by its name.
    """
    return save_figures(results, out)


def draw_theory(results: TheoryResults, out: PathLike) -> dict[str, Path]:
    """Draws `tails`, `chain`, `tradeoffs` and `coverage`, as PNG and PDF.

    Args:
        results: the outcome of `run_theory`.
        out: the folder to write to.

    Returns:
        The path of each PNG, by its name.
    """
    return save_figures(results, out)


def draw_certificate_curve(curve: CertificateCurve, out: PathLike) -> Path:
    """Draws the certificate against the sample size, as PNG and PDF.

    Args:
        curve: the outcome of `run_certificate_curve`.
        out: the folder to write to.

    Returns:
        The path of the PNG.
    """
    return save_figures(curve, out)["certificate_curve"]


def save_figures(results: Any, out: PathLike) -> dict[str, Path]:
    """Writes each figure as PNG and PDF, and returns the path of each PNG by its name."""
    folder, pictures = writable_folder(out), {}
    with paper_style():
        for name, figure in _figures(results):
            pictures[name] = folder / f"{name}.png"
            with atomic_write(pictures[name]) as file:
                figure.savefig(file, format="png", dpi=_DOTS_PER_INCH)
            # The layout is half the cost of a figure, and is the same for both formats.
            figure.set_layout_engine("none")
            with atomic_write(folder / f"{name}.pdf") as file:
                figure.savefig(file, format="pdf", dpi=300, metadata={"CreationDate": None})
    return pictures


def _figures(results: Any) -> Iterator[tuple[str, Figure]]:
    drawers: list[Any]
    parts = {"": results}
    match results:
        case StudyResults(scores=Scores() as scores) | (Scores() as scores):
            yield from study_figures(scores)
            return
        case SurrogateResults():
            drawers = [figure1, figure2, figure3, uniform_gap]
        case SweepResults():
            drawers, parts = [figure4, training_curves, sweep_certificates], results.by_setting()
        case TheoryResults():
            drawers = [tails, chain, tradeoffs, coverage]
        case Report():
            drawers = [margins] * bool(len(results.margins)) + [certificates] * bool(results.curves)
            drawers += [depth] * bool(layer_norms(results))
        case StoredCertificate():
            drawers = [training]
        case CertificateCurve():
            drawers = [certificate_curve]
        case _:
            raise InputError(f"there are no figures of this {type(results).__name__}")
    for (setting, part), draw in itertools.product(parts.items(), drawers):
        yield f"{setting}/{draw.__name__}".lstrip("/"), draw(part)
