"""Fills a template, and writes it as a folder's self-contained `report.html`."""

import base64
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2

from uc_jax.experiments.intervals import Interval
from uc_jax.storage.destination import PathLike, output_folder
from uc_jax.storage.files import write_text
from uc_jax.storage.outputs import REPORT


def report_folder(out: PathLike, command: str) -> Path:
    """Checks that `out` can be written to, and that the command's report would destroy nothing."""
    return output_folder(out, f"{command} report")


def write_page(
    folder: Path, command: str, pictures: Mapping[str, Path], page: str = REPORT, **context: Any
) -> Path:
    """Writes the command's page, with these PNG files inside it, and returns its path."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("uc_jax.figures"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    encoded = {
        name: base64.b64encode(path.read_bytes()).decode() for name, path in pictures.items()
    }
    text = templates.get_template(f"{command}.html.jinja").render(
        command=command, pictures=encoded, evidence_lines=_evidence_lines, **context
    )
    write_text(folder / page, text)
    return folder / page


def _evidence_lines(evidence: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Flattens a claim's evidence into (name, text) lines."""
    for key, value in evidence.items():
        name = prefix + key.replace("_", " ")
        if key in ("rule", "summary"):
            continue
        if not isinstance(value, dict):
            yield name, _text(value)
        elif tuple(value) == Interval._fields:
            estimate, low, high = map(_text, value.values())
            yield name, f"{estimate} [{low}, {high}]"
        else:
            yield from _evidence_lines(value, f"{name}: ")


def _text(value: Any) -> str:
    if value is None:
        return "n/a"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
