"""The folders of a sweep's figures, which a command checks before it loads Matplotlib."""

from pathlib import Path

from uc_jax.experiments import SweepConfig
from uc_jax.storage.destination import PathLike, output_folder


def sweep_figures_folder(config: SweepConfig, out: PathLike) -> Path:
    """Checks the folder in `out` of each varied setting's figures, and returns `out`'s path."""
    folder = output_folder(out)
    for name in config.by_setting():
        output_folder(folder / name, "sweep figures")
    return folder
