"""Certifies a fixed posterior, and sets the test error and the hold-out bounds beside it."""

import functools
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from uc_jax.bounds.chance import baseline_of
from uc_jax.bounds.holdout import hold_out
from uc_jax.pac_bayes import scales
from uc_jax.pac_bayes.certificate import Certificate, finish_certificate, sentences
from uc_jax.pac_bayes.disagreement import OwnNetworkCertificate
from uc_jax.pac_bayes.disintegrated import DrawnCertificate
from uc_jax.pac_bayes.gaussians import Gaussian, kl_divergence
from uc_jax.pac_bayes.monte_carlo import StageProgress, errors_by_point
from uc_jax.pac_bayes.problem import Problem

AnyCertificate = TypeVar("AnyCertificate", Certificate, DrawnCertificate, OwnNetworkCertificate)

_TEST_DRAWS = 100_000


class PosteriorEvaluation(NamedTuple):
    """The certificate, and each point's `errors` in so many `passes`, before any guard.

    By the test points, the true error is all but surely at least `least`.
    """

    certificate: Certificate
    errors: np.ndarray
    passes: int
    least: float


def all_charges(problem: Problem, prior: Gaussian) -> dict[str, float]:
    """The nats for each choice of prior: the problem's, and the scales that training chose."""
    learnt = problem.settings.prior == "learnt"
    usual = scales.usual_powers(prior.mean, problem.network.last, learnt=learnt)
    return {"prior scales": scales.scale_charge(prior.std, usual)} | problem.charges


def evaluate_posterior(
    key: jax.Array,
    problem: Problem,
    prior: Gaussian,
    posterior: Gaussian,
    progress: StageProgress | None,
) -> PosteriorEvaluation:
    """Counts the posterior's errors, and certifies it. `key` must have had no part in training."""
    network, points, test = problem.network, problem.points, problem.test
    settings, findings, loss = problem.settings, problem.findings, problem.loss
    for_bound, for_test, for_holdout = jax.random.split(key, 3)
    learnt, delta = settings.prior == "learnt", settings.delta
    paid, kl = all_charges(problem, prior), kl_divergence(posterior, prior)
    errors, passes = errors_by_point(
        for_bound, network, posterior, points, settings.draws, progress, loss, beside=test
    )
    counted = np.where(findings.bound.twins, passes * loss.upper, errors)
    figures = (
        finish_certificate(int(counted[rows].sum()), passes * len(rows), kl, len(rows), delta, paid)
        for rows in findings.bound.samples()
    )
    found = max(figures, key=lambda figure: figure.certificate)
    found = found._replace(baseline=baseline_of(points.y), notes=notes_on_the_data(problem))
    if learnt:
        fixed = Gaussian(prior.mean, jax.tree.map(np.zeros_like, prior.mean))
        losses, _ = errors_by_point(for_holdout, network, fixed, points, 1, loss=loss, beside=test)
        limit = hold_out(losses, findings.bound, delta, loss=loss).limit
        found = found._replace(prior_holdout_certificate=limit)
    once, test_error = None, None
    if test:
        on_test = functools.partial(errors_by_point, loss=loss, beside=points)
        totals, rounds = on_test(
            for_test, network, posterior, test, min(settings.draws, _TEST_DRAWS)
        )
        # The hold-out bound needs independent losses, so it takes one draw for each point.
        once, _ = on_test(for_holdout, network, posterior, test, 1)
        test_error = float(totals.mean() / rounds)
    unrefuted = found.certificate
    found, least = beside_the_test(found, problem, once, test_error)
    if unrefuted < least:
        found = found._replace(prior_holdout_certificate=None)
    if (found.prior_holdout_certificate or 1) < found.certificate:
        remark = "The prior's plain hold-out bound is tighter, on the same points."
        found = found._replace(notes=(*found.notes, remark))
    return PosteriorEvaluation(found, errors, passes, least)


def notes_on_the_data(problem: Problem) -> tuple[str, ...]:
    repeats = problem.findings.bound.note("points", "a point that the prior saw")
    return *problem.notes, *sentences([repeats])


def beside_the_test(
    found: AnyCertificate,
    problem: Problem,
    losses: np.ndarray | None,
    test_error: float | None = None,
) -> tuple[AnyCertificate, float]:
    """Adds the test error and its hold-out bound, which replaces a limit that it refutes.

    Args:
        found: a certificate.
        problem: with what the guards found among the test points.
        losses: the predictor's loss on each test point, or None if there are none.
        test_error: a more precise estimate than their mean.

    Returns:
        The certificate, and a value that the true error is all but surely above.
    """
    notes: list[str] = []
    least, findings = 0.0, problem.findings
    if losses is not None and findings.test:
        held_out = hold_out(losses, findings.test, found.delta, findings.against_test, problem.loss)
        limit, contradiction = held_out.settled(found.certificate)
        test_error = float(losses.mean()) if test_error is None else test_error
        found = found._replace(
            certificate=limit, test_error=test_error, holdout_certificate=held_out.limit
        )
        notes, least = [held_out.note, contradiction], held_out.least
        if held_out.tighter_than(limit):
            notes.append("the hold-out bound on the test points is tighter, but it needs them")
    if found.certificate >= 1:
        notes.append("the certificate is vacuous")
    return found._replace(notes=(*found.notes, *sentences(notes))), least
