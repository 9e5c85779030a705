"""A certificate's figures and report."""

from pathlib import Path

from uc_jax.experiments import CertificateCurve
from uc_jax.figures.drawing import drawn, save_figures
from uc_jax.figures.pac_bayes import certificate, certificate_curve, training
from uc_jax.figures.page import report_folder, write_page
from uc_jax.networks.function import weight_leaves
from uc_jax.pac_bayes import Certified
from uc_jax.pac_bayes.folder import require_room, settings_of
from uc_jax.storage.destination import PathLike, output_folder


def write_certify_report(stored: Certified, out: PathLike) -> Path:
    """Writes a certificate's figures and `report.html`.

    Args:
        stored: the outcome of `certify`, `run_certify` or `load_certificate`.
        out: the folder to write to.

    Returns:
        The path of the page.
    """
    folder = report_folder(out, "certify")
    require_room(folder, settings_of(stored), stored.data_digest)
    deviations = weight_leaves(stored.prior.std)
    write_page(
        folder,
        "certify",
        save_figures(drawn(stored, certificate, training), folder),
        summary=stored.summary(),
        scales={f"{name} {x.shape}": f"deviation {x.max():.3g}" for name, x in deviations.items()},
        settings=settings_of(stored) | {"classes": stored.classes},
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
