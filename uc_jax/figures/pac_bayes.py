"""A certificate's figures and report, and the certificate against the sample size."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from uc_jax.bounds.table import rounded_up
from uc_jax.experiments import CertificateCurve
from uc_jax.experiments.sweep.measurements import TERMS
from uc_jax.figures.curves import legend_with_bands, mean_curve
from uc_jax.figures.drawing import Figures, drawn, save_figures
from uc_jax.figures.losses import classes_figure, predictions_figure
from uc_jax.figures.page import report_folder, write_page
from uc_jax.figures.style import (
    BLUE,
    CERTIFICATES,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    log_y,
    panels,
    plain,
    value_axis,
)
from uc_jax.networks.function import weight_leaves
from uc_jax.pac_bayes import Certified
from uc_jax.pac_bayes.certificate import noun_for, rounded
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
    return write_page(
        folder,
        "certify",
        save_figures(certificate_figures(stored), folder),
        classes=_class_rows(stored),
        summary=stored.summary(),
        scales={f"{name} {x.shape}": f"deviation {x.max():.3g}" for name, x in deviations.items()},
        settings=settings_of(stored) | {"classes": stored.classes},
        environment=stored.environment,
    )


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


def certificate_figures(result: Certified) -> Figures:
    """Those that the result has the data for. A folder stores no predictions."""
    has_classes = result.drawn and result.drawn.per_class
    has_predictions = result.predictions is not None and result.loss
    optional = [classes] * bool(has_classes) + [predictions] * bool(has_predictions)
    return drawn(result, certificate, *optional, training)


def classes(result: Certified) -> Figure:
    found: Any = result.drawn
    return classes_figure(found.per_class, found.class_errors, found.class_counts)


def predictions(result: Certified) -> Figure:
    assert result.predictions is not None
    assert result.loss
    by_output = [rows for _, rows in result.predictions.groupby("output")]
    found, true = (np.transpose([x[name] for x in by_output]) for name in ("prediction", "target"))
    return predictions_figure(found, true, result.loss, "counted points")


def _class_rows(result: Certified) -> list[list[str]]:
    if not (found := result.drawn) or not found.per_class:
        return []
    errors, counts = found.class_errors or {}, found.class_counts or {}
    measured = {label: "n/a" if x is None else rounded(x) for label, x in errors.items()}
    return [
        [str(label), rounded_up(limit), measured[label], f"{counts[label]:,}"]
        for label, limit in found.per_class.items()
    ]


def certificate(result: Certified) -> Figure:
    """The certificate to quote beside its network's losses, and the nats that the bound pays."""
    own, drawn = result.own_network, result.drawn
    found: Any = own or drawn or result.certificate
    name, noun = next(iter(result.summary().sections)), noun_for(found)
    figure, grid = panels(f"{name}, at δ = {found.delta:g}", 1, 2, height=2.0)
    errors, costs = grid.flat
    limits = {"certificate": found.certificate, "hold-out bound": found.holdout_certificate}
    measured = {f"test {noun}": found.test_error, f"best constant's {noun}": found.baseline}
    if own:
        limits |= {"drawn network": own.drawn_certificate, "disagreement": own.disagreement_limit}
    else:
        on_points = drawn.train_error if drawn else found.empirical_error
        measured = {f"{noun} on the n {found.unit}": on_points} | measured
    for values, colour, text in (limits, ORANGE, rounded_up), (measured, BLUE, rounded):
        known = {label: x for label, x in values.items() if x is not None}
        bars = errors.barh(list(known), list(known.values()), color=colour)
        errors.bar_label(bars, list(map(text, known.values())), padding=2)
    errors.set(title="Upper limits, and measured values", xlabel=plain(found.loss_words, 60))

    if drawn:
        nats = drawn.penalties()
    else:
        confidence = math.log(2 * math.sqrt(found.n) / found.delta_pac_bayes)
        nats = {"KL": found.kl} | found.charges | {"confidence": confidence}
    costs.bar_label(costs.barh(list(nats), list(nats.values()), color=GREEN), fmt="%.1f", padding=2)
    costs.set(
        title="The drawn network's penalties" if own else "The bound's penalties", xlabel="nats"
    )
    for axes in errors, costs:
        axes.invert_yaxis()
        axes.margins(x=0.3)
        axes.grid(visible=False, axis="y")
    return figure


def training(stored: Certified) -> Figure:
    figure, grid = panels("The posterior's training", 1, 2, least=2.4)
    errors, divergence = grid.flat
    history, found = stored.history.set_index("step"), stored.certificate
    errors.plot(history["bound"], color=ORANGE, label="bound, estimated")
    shown: Any = stored.drawn or found
    noun = shown.loss_words if noun_for(shown) == "error" else "loss"
    errors.plot(history["error"], color=BLUE, label=f"{noun} on the batches")
    if found:
        label = f"certificate, {rounded_up(found.certificate)}"
        errors.axhline(found.certificate, color=ORANGE, linestyle="--", label=label)
    if found and found.test_error is not None:
        label = f"test {noun}, {rounded(found.test_error)}"
        errors.axhline(found.test_error, color=GREY, linestyle=":", label=label)
    floor, gap = min(history["error"].min(), 0), "\n" if " " in noun else " "
    errors.set(xlabel="step", ylabel=f"randomised predictor's{gap}{noun}", ylim=(floor, None))
    errors.legend()
    divergence.plot(history["kl"], color=GREEN)
    divergence.set(xlabel="step", ylabel="KL from the prior, in nats", ylim=(0, None))
    return figure


def certificate_curve(curve: CertificateCurve) -> Figure:
    paper, dimension = curve.sweep.config, curve.config.input_dim
    title = f"The spheres at dimension {dimension}"
    figure, grid = panels(title, 1, 2, height=2.1, least=2, sharex=True)
    errors, terms = grid.flat
    runs = curve.sweep.stopped(dimension, "validation")
    mean_curve(errors, curve.table, "certificate", ORANGE, "o-", "PAC-Bayes certificate")
    mean_curve(errors, curve.table, "test_error", ORANGE, "o:", "its predictor's test error")
    mean_curve(errors, runs, "checkpoint_certificate", BLUE, "^-", "SGD's checkpoint certificate")
    mean_curve(errors, runs, "test_error", BLUE, "^:", "SGD's test error")
    errors.set(
        title=f"True bounds, each at δ = {paper.delta:g}", ylim=(0, min(errors.get_ylim()[1], 1.04))
    )
    for term in TERMS:
        label, colour = CERTIFICATES[term]
        mean_curve(
            terms, runs, f"{term}_median", colour, f"{MARKERS[term]}-", label, geometric=True
        )
    terms.set_title("SGD's terms, at the median margin")
    log_y(terms)
    value_axis(errors, paper.sizes)
    for axes in errors, terms:
        axes.set_xlabel("sample size m")
    legend_with_bands(figure, curve.sweep.table, ["The terms' means are geometric"])
    return figure
