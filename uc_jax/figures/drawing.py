"""Writes figures into a folder."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from uc_jax.figures.style import paper_style
from uc_jax.storage.files import output_file

# Figures and their names. Each is made when it is asked for, in the style that is then in force.
Figures = Iterator[tuple[str, Figure]]

_DOTS_PER_INCH = 200


def drawn(results: Any, *drawers: Callable[[Any], Figure]) -> Figures:
    return ((draw.__name__, draw(results)) for draw in drawers)


def save_figures(figures: Figures, folder: Path) -> dict[str, Path]:
    """Writes each figure as PNG and PDF, and returns the path of each PNG by its name."""
    pictures = {}
    with paper_style():
        for name, figure in figures:
            pictures[name] = folder / f"{name}.png"
            with output_file(pictures[name]) as file:
                figure.savefig(file, format="png", dpi=_DOTS_PER_INCH)
            # The layout is half the cost of a figure, and is the same for both formats.
            figure.set_layout_engine("none")
            with output_file(folder / f"{name}.pdf") as file:
                figure.savefig(file, format="pdf", dpi=300, metadata={"CreationDate": None})
    return pictures
