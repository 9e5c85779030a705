"""Writes figures into a folder."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import matplotlib
from fontTools import subset
from matplotlib.figure import Figure

from uc_jax.figures.fitting import fit, freeze_layout
from uc_jax.figures.style import is_set, paper_style
from uc_jax.storage.files import output_file
from uc_jax.storage.ownership import is_ours

# Figures and their names. Each is made when it is asked for, in the style that is then in force.
Figures = Iterator[tuple[str, Figure]]

_PNG_DPI, _PDF_DPI = 200, 300


def drawn(results: Any, *drawers: Callable[[Any], Figure]) -> Figures:
    return ((draw.__name__, draw(results)) for draw in drawers)


def save_figures(figures: Figures, folder: Path) -> dict[str, Path]:
    """Writes each figure as PNG and PDF, and returns the path of each PNG by its name."""
    pictures = {}
    png, pdf = (None, None) if is_set("savefig.dpi") else (_PNG_DPI, _PDF_DPI)
    # Small text is measured in whole dots, so it is measured as finely as it is saved.
    with paper_style(), matplotlib.rc_context({"figure.dpi": _PNG_DPI}), _without_layout_tables():
        for name, figure in figures:
            fit(figure)
            # The layout is half the cost of a figure, and is the same for both formats.
            freeze_layout(figure)
            pictures[name] = folder / f"{name}.png"
            with output_file(pictures[name]) as file:
                figure.savefig(file, format="png", dpi=png)
            with output_file(folder / f"{name}.pdf") as file:
                figure.savefig(file, format="pdf", dpi=pdf, metadata={"CreationDate": None})
    return pictures


def _without_layout_tables() -> AbstractContextManager[Any]:
    """A PDF places each glyph itself. Cutting down a font's rules for that would be slow."""
    dropped = [*subset.Options().drop_tables, "GPOS", "GSUB", "GDEF"]
    return mock.patch.object(subset.Options, "_drop_tables_default", dropped, create=True)


def remove_others(pictures: Mapping[str, Path], names: str) -> None:
    """Deletes earlier figures beside these whose names match, if they were not redrawn."""
    drawn_now = set(pictures.values())
    for folder in {path.parent for path in drawn_now}:
        for path in folder.iterdir():
            is_stale = path.with_suffix(".png") not in drawn_now
            if re.fullmatch(rf"({names})\.(png|pdf)", path.name) and is_stale and is_ours(path):
                path.unlink()
