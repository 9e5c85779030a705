"""Writes each experiment's figures into a folder."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from matplotlib.figure import Figure

from uc_jax._files import atomic_write
from uc_jax.bounds import Report
from uc_jax.experiments import (
    CertificateCurve,
    StoredCertificate,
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
from uc_jax.figures.surrogate import figure1, figure2, figure3
from uc_jax.figures.sweep import figure4
from uc_jax.figures.sweep_certificates import sweep_certificates
from uc_jax.runs.folder import PathLike, writable_folder

Results = TypeVar("Results")


def draw_surrogate(results: SurrogateResults, out: PathLike) -> dict[str, Path]:
    """Draws `figure1` to `figure3` and `uniform_gap`, as PNG and PDF.

    Args:
        results: the outcome of `run_surrogate`.
        out: the folder to write to.

    Returns:
        The path of each PNG, by its name.
    """
    return _save([figure1, figure2, figure3, uniform_gap], results, out)


def draw_sweep(results: SweepResults, out: PathLike) -> dict[str, Path]:
    """Draws `figure4`, `training_curves` and `sweep_certificates`, as PNG and PDF.

    Args:
        results: the outcome of `run_sweep`.
        out: the folder to write to. Each varied setting gets a folder in it, such as `width=100`.

    Returns:
        The path of each PNG, by its name.
    """
    drawers = [figure4, training_curves, sweep_certificates]
    return {
        f"{setting}/{name}" if setting else name: path
        for setting, part in results.by_setting().items()
        for name, path in _save(drawers, part, Path(out) / setting).items()
    }


def draw_theory(results: TheoryResults, out: PathLike) -> dict[str, Path]:
    """Draws `tails`, `chain`, `tradeoffs` and `coverage`, as PNG and PDF.

    Args:
        results: the outcome of `run_theory`.
        out: the folder to write to.

    Returns:
        The path of each PNG, by its name.
    """
    return _save([tails, chain, tradeoffs, coverage], results, out)


def draw_bounds(report: Report, out: PathLike) -> dict[str, Path]:
    drawers = [margins] * bool(len(report.margins)) + [certificates] * bool(report.curves)
    return _save(drawers + [depth] * bool(layer_norms(report)), report, out)


def draw_training(stored: StoredCertificate, out: PathLike) -> dict[str, Path]:
    return _save([training], stored, out)


def draw_certificate_curve(curve: CertificateCurve, out: PathLike) -> Path:
    """Draws the certificate against the sample size, as PNG and PDF.

    Args:
        curve: the outcome of `run_certificate_curve`.
        out: the folder to write to.

    Returns:
        The path of the PNG.
    """
    return _save([certificate_curve], curve, out)["certificate_curve"]


def _save(
    drawers: Sequence[Callable[[Results], Figure]], results: Results, out: PathLike
) -> dict[str, Path]:
    folder = writable_folder(out)
    pictures = {draw.__name__: folder / f"{draw.__name__}.png" for draw in drawers}
    for draw, picture in zip(drawers, pictures.values(), strict=True):
        figure = draw(results)
        with atomic_write(picture) as file:
            figure.savefig(file, format="png", dpi=120)
        # The layout is half the cost of a figure, and is the same for both formats.
        figure.set_layout_engine("none")
        with atomic_write(picture.with_suffix(".pdf")) as file:
            figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return pictures
