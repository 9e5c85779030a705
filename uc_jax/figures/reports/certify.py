"""A certificate's figures and report."""

import dataclasses
from pathlib import Path

from flax import traverse_util

from uc_jax.experiments import (
    CertificateCurve,
    StoredCertificate,
)
from uc_jax.experiments.certify.run import require_same_data
from uc_jax.figures.drawing import drawn, save_figures
from uc_jax.figures.pac_bayes import certificate_curve, training
from uc_jax.figures.page import report_folder, write_page
from uc_jax.storage.destination import PathLike, output_folder


def write_certify_report(stored: StoredCertificate, out: PathLike) -> Path:
    """Writes a certificate's `training` figure and `report.html`.

    Args:
        stored: the outcome of `run_certify` or `load_certificate`.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = report_folder(out, "certify")
    require_same_data(folder, stored.config, stored.data_digest)
    deviations = traverse_util.flatten_dict(stored.prior.std, sep="/")
    write_page(
        folder,
        "certify",
        save_figures(drawn(stored, training), folder),
        summary=stored.summary(),
        scales={f"{name} {x.shape}": f"deviation {x.max():.3g}" for name, x in deviations.items()},
        settings=dataclasses.asdict(stored.config) | {"classes": stored.classes},
        environment=stored.environment,
    )
    return folder / "report.html"


def draw_certificate_curve(curve: CertificateCurve, out: PathLike) -> Path:
    """Draws the certificate against the sample size, as PNG and PDF.

    Args:
        curve: the outcome of `run_certificate_curve`.
        out: the folder to write to.

    Returns:
        The path of the PNG.
    """
    folder = output_folder(out, "curve figure")
    return save_figures(drawn(curve, certificate_curve), folder)["certificate_curve"]
