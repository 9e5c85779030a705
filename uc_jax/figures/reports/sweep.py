"""The network experiment's figures."""

from pathlib import Path

from uc_jax.experiments import SweepResults
from uc_jax.figures.curves import training_curves
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.folders import sweep_figures_folder
from uc_jax.figures.sweep import figure4
from uc_jax.figures.sweep_certificates import sweep_certificates
from uc_jax.storage.destination import PathLike


def draw_sweep(results: SweepResults, out: PathLike) -> dict[str, Path]:
    """Draws `figure4`, `training_curves` and `sweep_certificates`, as PNG and PDF.

    Args:
        results: the outcome of `run_sweep`.
        out: the folder to write to. Each varied setting gets a folder in it, such as `width=100`.

    Returns:
        The path of each PNG, by its name.
    """
    return save_figures(sweep_figures(results), sweep_figures_folder(results.config, out))


def sweep_figures(results: SweepResults) -> Figures:
    for setting, part in results.by_setting().items():
        for name, figure in drawn(part, figure4, training_curves, sweep_certificates):
            yield f"{setting}/{name}".lstrip("/"), figure
