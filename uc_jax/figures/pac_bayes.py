"""PAC-Bayes figures: a posterior's training curves, and the certificate against the sample size."""

from matplotlib.figure import Figure

from uc_jax.bounds.table import rounded_up
from uc_jax.experiments import CertificateCurve, StoredCertificate
from uc_jax.experiments.sweep.measurements import TERMS
from uc_jax.figures.style import (
    BLUE,
    CERTIFICATES,
    GREEN,
    GREY,
    MARKERS,
    ORANGE,
    log_y,
    panels,
    shared_legend,
    size_axis,
)
from uc_jax.figures.sweep import band


def training(stored: StoredCertificate) -> Figure:
    figure, grid = panels("The posterior's training", 1, 2)
    errors, divergence = grid.flat
    history, found = stored.history.set_index("step"), stored.certificate
    errors.plot(history["bound"], color=ORANGE, label="bound, estimated")
    errors.plot(history["error"], color=BLUE, label="error on the batches")
    label = f"certificate, {rounded_up(found.certificate)}"
    errors.axhline(found.certificate, color=ORANGE, linestyle="--", label=label)
    if found.test_error is not None:
        label = f"test error, {found.test_error:.4f}"
        errors.axhline(found.test_error, color=GREY, linestyle=":", label=label)
    errors.set(xlabel="step", ylabel="randomised predictor's error", ylim=(0, None))
    errors.legend()
    divergence.plot(history["kl"], color=GREEN)
    divergence.set(xlabel="step", ylabel="KL from the prior, in nats", ylim=(0, None))
    return figure


def certificate_curve(curve: CertificateCurve) -> Figure:
    paper, dimension = curve.sweep.config, curve.config.input_dim
    title = f"The spheres at dimension {dimension}: the mean and range of {paper.seeds} seeds"
    figure, grid = panels(title, 1, 2, height=2.1, sharex=True)
    errors, terms = grid.flat
    runs = curve.sweep.stopped(dimension, "validation")
    band(errors, curve.table, "certificate", ORANGE, "o-", "PAC-Bayes certificate")
    band(errors, curve.table, "test_error", ORANGE, "o:", "its predictor's test error")
    band(errors, runs, "checkpoint_certificate", BLUE, "^-", "SGD's checkpoint certificate")
    band(errors, runs, "test_error", BLUE, "^:", "SGD's test error")
    errors.set(title=f"True bounds, each at δ = {paper.delta:g}", ylim=(0, None))
    for term in TERMS:
        label, colour = CERTIFICATES[term]
        band(terms, runs, f"{term}_median", colour, f"{MARKERS[term]}-", label, geometric=True)
    terms.set_title("SGD's terms, at the median margin")
    log_y(terms)
    size_axis(errors, paper.sizes)
    for axes in errors, terms:
        axes.set_xlabel("sample size m")
    shared_legend(figure)
    return figure
