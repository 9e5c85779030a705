"""The surrogate model's figures."""

from pathlib import Path

from uc_jax.experiments import SurrogateResults
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.gap import uniform_gap
from uc_jax.figures.surrogate import figure1, figure2, figure3
from uc_jax.storage.destination import PathLike, output_folder


def draw_surrogate(results: SurrogateResults, out: PathLike) -> dict[str, Path]:
    """Draws `figure1` to `figure3` and `uniform_gap`, as PNG and PDF.

    Args:
        results: the outcome of `run_surrogate`.
        out: the folder to write to.

    Returns:
        The path of each PNG, by its name.
    """
    return save_figures(surrogate_figures(results), output_folder(out, "surrogate figures"))


def surrogate_figures(results: SurrogateResults) -> Figures:
    return drawn(results, figure1, figure2, figure3, uniform_gap)
